"""Each optimiser's own cost per trial on 10 floats, through the function that users call.

python -m benchmarks.search.overhead
"""

import math
import time
import timeit

import optuna
import pandas as pd
import rustuna

import evofit as ef
from benchmarks.common import print_table

NAMES = [f"x{j}" for j in range(10)]


def make_evofit_runner(optimizer):
    space = dict.fromkeys(NAMES, ef.Float(-5, 5))
    return lambda n: ef.minimize(
        lambda p: math.hypot(*p.values()), space, n, optimizer=optimizer, seed=0, verbose=0
    )


def make_peer_runner(library, sampler):
    def objective(trial):
        return math.hypot(*[trial.suggest_float(name, -5, 5) for name in NAMES])

    return lambda n: library.create_study(sampler=sampler(seed=0)).optimize(objective, n)


def measure_microseconds(run, trials, repeats):
    run(250 if repeats > 1 else 20)  # imports and compiled code are loaded before the clock starts
    seconds = timeit.repeat(lambda: run(trials), "gc.enable()", time.process_time, repeats, 1)
    return 1e6 * min(seconds) / trials


def main():
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    slow = {
        "auto": make_evofit_runner("auto"),
        "Optuna TPE": make_peer_runner(optuna, optuna.samplers.TPESampler),
    }
    rows = {name: [measure_microseconds(run, 1000, 1), math.nan] for name, run in slow.items()}
    fast = {name: make_evofit_runner(name) for name in ("sse", "ga", "es", "random")}
    fast["Rustuna NSGA-II"] = make_peer_runner(rustuna, rustuna.samplers.NSGAIISampler)
    for name, run in fast.items():
        long_run = math.nan if "Rustuna" in name else measure_microseconds(run, 100_000, 1)
        rows[name] = [measure_microseconds(run, 1000, 9), long_run]
    print_table(
        "CPU microseconds per trial", pd.DataFrame(rows, ["1,000 trials", "100,000 trials"]).T, 4
    )


if __name__ == "__main__":
    main()
