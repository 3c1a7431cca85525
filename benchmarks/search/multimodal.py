"""Long searches on BBOB's functions with many local optima, against CMA-ES with restarts.

python -m benchmarks.search.multimodal [--run auto ipop-cmaes] [--tuning]
"""

import pandas as pd

from benchmarks.common import compute_geometric_mean, print_table
from benchmarks.search import problems
from benchmarks.search.runs import gather_results, make_parser, run_search

OPTIMIZERS = ["auto", "ipop-cmaes"]
TRIALS = 3000
# Functions 15 to 24, each in 5 and in 10 dimensions. The defaults were chosen on one of the two.
TUNING = [f"bbob-{number}-{5 if number % 2 else 10}" for number in range(15, 25)]
HELD_OUT = [f"bbob-{number}-{10 if number % 2 else 5}" for number in range(15, 25)]


def run_problem(optimizer, name, seed):
    problem = problems.load_problem(name)

    def is_solved(loss):
        return loss <= problem.compute_gap(0)

    result = run_search(
        optimizer, problem.objective, problem.space, seed, TRIALS, is_solved=is_solved
    )
    return float(problem.compute_gap(min(result["values"])))


def main():
    parser = make_parser(__doc__, OPTIMIZERS, seeds=20)
    parser.add_argument("--tuning", action="store_true", help="those that chose the defaults")
    args = parser.parse_args()
    names = TUNING if args.tuning else HELD_OUT
    seeds = {name: seed for seed, name in enumerate(names)}
    results = gather_results("multimodal", OPTIMIZERS, seeds, args, run_problem)
    table = pd.DataFrame(
        {
            o: {name: compute_geometric_mean(runs) for name, runs in by.items()}
            for o, by in results.items()
        }
    )
    table.loc["all"] = compute_geometric_mean(table, axis=0)
    print_table(f"Geometric mean regret after {TRIALS:,} trials", table)


if __name__ == "__main__":
    main()
