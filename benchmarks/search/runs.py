"""One search by any optimiser: its budget accounting and its cached result."""

import argparse
import time
from contextlib import suppress

import numpy as np

import evofit as ef
from benchmarks.common import CACHE, compute_cached
from benchmarks.search.peers import PEERS

# evofit never evaluates a configuration twice, so peers' repeats are free too. The limit ends a
# search that does nothing but repeat itself.
MAX_PROPOSALS_PER_TRIAL = 3


class BudgetExhausted(BaseException):
    """Not an Exception, so that no optimiser records it as a failed trial."""


def minimize(*arguments, **options):
    """A search that was interrupted must not be cached as complete."""
    if ef.minimize(*arguments, **options, verbose=0).stopped == "interrupted":
        raise KeyboardInterrupt


def run_search(
    optimizer, objective, space, seed, trials, *, is_solved=lambda loss: False, **options
):
    """The value of each new configuration, and the optimiser's own CPU seconds per proposal."""
    values, called, returned = {}, [], []

    def evaluate_once(params):
        called.append(time.process_time())
        if (key := tuple(params.items())) not in values:
            values[key] = objective(params)
        stuck = len(called) == MAX_PROPOSALS_PER_TRIAL * trials
        if len(values) == trials or stuck or is_solved(values[key]):
            raise BudgetExhausted
        returned.append(time.process_time())
        return values[key]

    with suppress(BudgetExhausted):
        if optimizer in PEERS:
            PEERS[optimizer](evaluate_once, space, seed, trials, **options)
        else:
            minimize(evaluate_once, space, trials, optimizer=optimizer, seed=seed)
    own_seconds = sum(called[1:]) - sum(returned[: len(called) - 1])
    return {"values": list(values.values()), "cost": own_seconds / len(called)}


def accumulate_best(losses, length):
    best = np.minimum.accumulate(losses)[:length]
    return np.pad(best, (0, length - len(best)), "edge")


def find_cost_to_reach(curve, goal):
    reached = np.flatnonzero(curve <= goal)
    return float(reached[0] + 1) if len(reached) else np.nan


def make_parser(description, optimizers, seeds):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--run", nargs="*", default=optimizers[:1], help=f"of {optimizers}; others are from cache")
    add("--seeds", type=int, default=seeds, help=f"per problem (default: {seeds})")
    add("--fresh", action="store_true", help="run again what is cached")
    return parser


def gather_results(benchmark, optimizers, problems, args, run):
    """{optimizer: {problem: a run per seed}}, of those that have every seed of that problem.

    No two problems share a seed, so a few runs of each do not all begin at the same points.
    """
    results = {}
    for repeat in range(args.seeds):
        for optimizer in dict.fromkeys([*optimizers, *args.run]):
            for name, seed in problems.items():
                key = f"search/{benchmark}/{optimizer}/{name}/{repeat}"
                is_requested = optimizer in args.run
                if is_requested or (CACHE / f"{key}.json").exists():
                    arguments = optimizer, name, 100 * seed + repeat
                    result = compute_cached(
                        key, lambda a=arguments: run(*a), fresh=is_requested and args.fresh
                    )
                    results.setdefault(optimizer, {}).setdefault(name, []).append(result)
    return {
        optimizer: complete
        for optimizer, by_problem in results.items()
        if (
            complete := {name: runs for name, runs in by_problem.items() if len(runs) == args.seeds}
        )
    }
