"""The best finished training after so many epochs in all, on LCBench and on a real network.

python -m benchmarks.search.pruning [--run auto tpe-median dehb ...] [--tasks tuning]
"""

from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.common import compute_geometric_mean, print_table
from benchmarks.search import lcbench, network, peers
from benchmarks.search.runs import (
    BudgetExhausted,
    find_cost_to_reach,
    gather_results,
    make_parser,
    minimize,
)

BUDGETS = [10, 20, 25, 50]  # in full trainings
GOALS = [20, 50]
TASKS = {"held-out": lcbench.HELD_OUT, "tuning": lcbench.TUNING, "network": ["network"]}


def run_evofit(train, space, seed, epochs, *, prune=True):
    def objective(params, monitor):
        for loss in train(params):
            if prune:
                monitor.report(loss)
        return loss

    minimize(objective, space, BUDGETS[-1] * epochs, seed=seed)


OPTIMIZERS = {
    "auto": run_evofit,
    "auto-unpruned": partial(run_evofit, prune=False),
    "tpe-median": partial(peers.run_optuna_pruned, "median"),
    "tpe-hyperband": partial(peers.run_optuna_pruned, "hyperband"),
    "dehb": peers.run_dehb,
}


def get_source(task):
    return network if task == "network" else lcbench


def run_task(optimizer, task, seed):
    """For each training that reached its last epoch: the epochs spent by then, and its loss."""
    source, spent, finished = get_source(task), 0, []
    curve = network.iterate_curve if source is network else partial(lcbench.iterate_curve, task)

    def train(params):
        nonlocal spent
        for epoch, loss in enumerate(curve(params), 1):
            spent += 1
            if spent > BUDGETS[-1] * source.EPOCHS:
                raise BudgetExhausted
            if epoch == source.EPOCHS:
                finished.append((spent, loss))
            yield loss

    with suppress(BudgetExhausted):
        OPTIMIZERS[optimizer](train, source.SPACE, seed, source.EPOCHS)
    return finished


def compute_gaps(task, finished):
    """After each epoch, the best regret; for the network, its loss. At most 1."""
    curve = np.ones(BUDGETS[-1] * get_source(task).EPOCHS)
    for spent, loss in finished:
        gap = loss if task == "network" else lcbench.compute_regret(task, loss)
        curve[spent - 1 :] = np.minimum(curve[spent - 1], gap)
    return curve


def main():
    parser = make_parser(__doc__, list(OPTIMIZERS), seeds=20)
    parser.add_argument("--tasks", choices=TASKS, default="held-out")
    args = parser.parse_args()
    tasks = TASKS[args.tasks]
    epochs = get_source(tasks[0]).EPOCHS
    seeds = {task: [*lcbench.TASKS, "network"].index(task) for task in tasks}
    curves = {
        optimizer: [compute_gaps(task, finished) for task in tasks for finished in by_task[task]]
        for optimizer, by_task in gather_results(
            "pruning", OPTIMIZERS, seeds, args, run_task
        ).items()
        if len(by_task) == len(tasks)
    }
    for title, average in {"Geometric mean": compute_geometric_mean, "Mean": np.mean}.items():
        means = {optimizer: average(runs, axis=0) for optimizer, runs in curves.items()}
        rows = {o: {m: mean[m * epochs - 1] for m in BUDGETS} for o, mean in means.items()}
        for row in rows.values() if "auto" in means else ():
            for goal in GOALS:
                row[f"auto matches {goal} in"] = (
                    find_cost_to_reach(means["auto"], row[goal]) / epochs
                )
        print_table(f"{title} after full trainings", pd.DataFrame(rows).T)


if __name__ == "__main__":
    main()
