"""Two objectives: the hypervolume of LCBench's final loss and training time.

python -m benchmarks.search.tradeoffs [--run auto optuna-tpe] [--tuning]
"""

import numpy as np
import pandas as pd

from benchmarks.common import print_table
from benchmarks.search import lcbench
from benchmarks.search.runs import find_cost_to_reach, gather_results, make_parser, run_search

OPTIMIZERS = ["auto", "optuna-tpe"]
BUDGETS = [25, 50, 100, 200]


def run_task(optimizer, task, seed):
    def objective(params):
        return tuple(
            lcbench.evaluate_final_epoch(task, params)[[lcbench.LOSS, lcbench.TIME]].tolist()
        )

    return run_search(optimizer, objective, lcbench.SPACE, seed, BUDGETS[-1], objectives=2)[
        "values"
    ]


def compute_hypervolumes(task, values):
    """After each trial: the dominated fraction of the box from the best values to the medians."""
    best, median = np.array(
        [lcbench.get_reference_values(task)[name] for name in ("loss", "time")]
    ).T
    points = np.clip((np.array(values) - best) / (median - best), 0, 1)
    order = points[:, 0].argsort()
    widths = np.diff(points[order, 0], append=1)
    seen = order <= np.arange(BUDGETS[-1])[:, None]
    return (1 - np.minimum.accumulate(np.where(seen, points[order, 1], 1), axis=1)) @ widths


def main():
    parser = make_parser(__doc__, OPTIMIZERS, seeds=20)
    parser.add_argument("--tuning", action="store_true", help="the tasks that chose the defaults")
    args = parser.parse_args()
    tasks = lcbench.TUNING if args.tuning else lcbench.HELD_OUT
    results = gather_results(
        "tradeoffs", OPTIMIZERS, {t: lcbench.TASKS.index(t) for t in tasks}, args, run_task
    )
    means = {
        optimizer: np.mean(
            [compute_hypervolumes(t, values) for t in tasks for values in by_task[t]], 0
        )
        for optimizer, by_task in results.items()
        if len(by_task) == len(tasks)
    }
    rows = {optimizer: {m: mean[m - 1] for m in BUDGETS} for optimizer, mean in means.items()}
    if means.keys() >= set(OPTIMIZERS):
        goals = rows["optuna-tpe"]
        rows["trials to match TPE"] = {
            m: find_cost_to_reach(-means["auto"], -goals[m]) for m in BUDGETS
        }
    print_table("Mean hypervolume after trials", pd.DataFrame(rows).T)


if __name__ == "__main__":
    main()
