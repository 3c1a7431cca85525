"""How good the best trial is after 25 to 200 trials, for evofit's optimisers and their peers.

python -m benchmarks.search.quality [--run auto optuna-tpe] [--problems NAME ...] [--trials 100]
"""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks.common import compute_geometric_mean, print_table
from benchmarks.search import problems
from benchmarks.search.runs import (
    accumulate_best,
    find_cost_to_reach,
    gather_results,
    make_parser,
    run_search,
)

OPTIMIZERS = ["auto", "optuna-tpe", "optuna-gp", "smac", "hebo", "cmaes", "sse", "random"]
BUDGETS = [25, 50, 100, 200]
GROUPS = {
    "held-out-grids": [name for name in problems.GRIDS if name in problems.HELD_OUT],
    "tuning-grids": [name for name in problems.GRIDS if name not in problems.HELD_OUT],
    "held-out-functions": [name for name in problems.FUNCTIONS if name in problems.HELD_OUT],
    "tuning-functions": [name for name in problems.FUNCTIONS if name not in problems.HELD_OUT],
}


def run_problem(optimizer, name, seed, trials):
    problem = problems.load_problem(name)

    def is_solved(loss):
        return problem.compute_gap(loss) <= problem.compute_gap(-np.inf)

    result = run_search(
        optimizer, problem.objective, problem.space, seed, trials, is_solved=is_solved
    )
    return {
        "gaps": problem.compute_gap(accumulate_best(result["values"], trials)).tolist(),
        "cost": result["cost"],
    }


def summarize_results(results, names, budgets):
    """Geometric means over seeds and problems, and the trials that "auto" needs to match TPE."""
    rows, means = {}, {}
    for optimizer, by_problem in results.items():
        if by_problem.keys() >= set(names):
            runs = [result for name in names for result in by_problem[name]]
            means[optimizer] = compute_geometric_mean([result["gaps"] for result in runs], axis=0)
            rows[optimizer] = {budget: means[optimizer][budget - 1] for budget in budgets}
            rows[optimizer]["ms a trial"] = 1000 * np.median([result["cost"] for result in runs])
    if {"auto", "optuna-tpe"} <= means.keys():
        goals = rows["optuna-tpe"]
        rows["trials to match TPE"] = {
            m: find_cost_to_reach(means["auto"], goals[m]) for m in budgets
        }
    return pd.DataFrame(rows).T


def main():
    parser = make_parser(__doc__, OPTIMIZERS, seeds=20)
    add = parser.add_argument
    add("--problems", nargs="+", default=["held-out-grids"], choices=[*GROUPS, *problems.NAMES])
    add("--trials", type=int, default=BUDGETS[-1], choices=BUDGETS)
    args = parser.parse_args()
    names = [name for given in args.problems for name in GROUPS.get(given, [given])]
    seeds = {name: problems.NAMES.index(name) for name in names}
    one_run = partial(run_problem, trials=args.trials)
    results = gather_results(f"quality-{args.trials}", OPTIMIZERS, seeds, args, one_run)
    budgets = [budget for budget in BUDGETS if budget <= args.trials]
    for title, group in {**{name: [name] for name in names}, "All": names}.items():
        print_table(title, summarize_results(results, group, budgets))


if __name__ == "__main__":
    main()
