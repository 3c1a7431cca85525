"""Fit one system on the tables and cache its test error, fit time and prediction time.

python -m benchmarks.automl.run evofit --seconds 60

evofit is fitted with three seeds on the small tables.
"""

import argparse
import statistics
import time
import timeit
import warnings
from functools import partial
from pathlib import Path

from benchmarks.automl import tables
from benchmarks.automl.systems import SYSTEMS
from benchmarks.common import compute_cached, get_code_version


def get_cache_name(system):
    return f"{system}@{get_code_version()}" if system.startswith("evofit") else system


def measure_trial_costs(model):
    """The seconds of a fit on every fold, and of the trials after the portfolio."""
    trials = [
        [record for key, record in (trial.get("details") or {}).items() if key != "rounds"]
        for trial in model.records_.select_records("trial")
    ]
    full = [x["seconds"] for trial in trials for x in trial if x["state"] == "complete"]
    bred = [sum(x["seconds"] for x in trial) for trial in trials[model.summary_.portfolio_size :]]
    if not (bred := [seconds for seconds in bred if seconds]):
        return {}
    return {
        "full_fit_seconds": statistics.mean(full),
        "mean_trial_seconds": statistics.mean(bred),
        "median_trial_seconds": statistics.median(bred),
    }


def measure_system(system, name, seconds, seed=0, models=None):
    table = tables.load_table(name)
    start = time.perf_counter()
    predict = SYSTEMS[system](table, seconds, *[seed] * bool(seed))
    result = {"fit_seconds": time.perf_counter() - start}
    result["error"] = table.compute_error(predict(table.X_test))
    if system.startswith("evofit"):
        result["trials"] = predict.__self__.summary_.trial_count
        result |= measure_trial_costs(predict.__self__)
    if system == "evofit":
        members = predict.__self__.leaderboard_[1:].groupby("model")[["fit_seconds", "weight"]]
        result["learners"] = (members.sum() / members.sum().sum()).to_dict("index")
        result["features"] = len(predict.__self__.features_)
        if models:
            predict.__self__.save(models / f"{name}.evofit")
    if seconds == 60 and system != "flaml":
        one = table.X_test.head(1)
        many = table.X_test.sample(10_000, replace=True, random_state=0, ignore_index=True)
        result["one_row_ms"] = 1000 * min(timeit.repeat(lambda: predict(one), number=1, repeat=5))
        result["many_rows_seconds"] = timeit.timeit(lambda: predict(many), number=1)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument(
        "--tables", nargs="+", choices=tables.NAMES, default=tables.CLASSIC + tables.BUSINESS
    )
    parser.add_argument("--fresh", action="store_true", help="ignore cached results")
    parser.add_argument("--models", type=Path, help="a directory to keep evofit's models in")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.tables:
        for seed in range(3 if args.system.startswith("evofit") and name in tables.SMALL else 1):
            key = f"automl/{get_cache_name(args.system)}/{args.seconds}/{name}"
            measure = partial(measure_system, args.system, name, args.seconds, seed, args.models)
            result = compute_cached(key + f"@{seed}" * bool(seed), measure, fresh=args.fresh)
            print(args.system, name, result, flush=True)


if __name__ == "__main__":
    main()
