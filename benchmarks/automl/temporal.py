"""Error and 90% intervals on later rows, relative to the better AutoGluon preset at 60 s.

python -m benchmarks.automl.run autogluon --tables ...   # and autogluon-v150
python -m benchmarks.automl.temporal --seconds 15 60 --seeds 0 1 2
"""

import argparse
import json
import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from sklearn.metrics import mean_pinball_loss

import evofit as ef
from benchmarks.automl.tables import TEMPORAL_INDEX, load_table
from benchmarks.common import (
    CACHE,
    CORES,
    compute_cached,
    compute_geometric_mean,
    get_code_version,
    print_table,
)

TIME_COLUMNS = {**TEMPORAL_INDEX.time_column, "chicago-ridership": "date", "flights": "time_hour"}
HELD_OUT = ["flights"]
QUANTILE_LEVELS = [0.05, 0.95]


def measure_fit(name, seconds, seed):
    table = load_table(name)
    model = ef.AutoRegressor(
        seconds, time_column=TIME_COLUMNS[name], n_jobs=CORES, random_state=seed, verbose=0
    ).fit(table.X, table.y)
    actual = table.test[table.target].to_numpy()
    quantiles = model.predict_quantiles(table.X_test, QUANTILE_LEVELS).T
    losses = [
        mean_pinball_loss(actual, values, alpha=level)
        for values, level in zip(quantiles, QUANTILE_LEVELS, strict=True)
    ]
    return {
        "error": table.compute_error(model.predict(table.X_test)),
        "score": model.score_,
        "coverage": float(np.mean((quantiles[0] <= actual) & (actual <= quantiles[1]))),
        "pinball": float(np.mean(losses)),
    }


def load_reference_error(name):
    paths = CACHE.glob(f"automl/autogluon*/60/{name}.json")
    return min((json.loads(path.read_text())["error"] for path in paths), default=np.nan)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TIME_COLUMNS, default=list(TIME_COLUMNS))
    parser.add_argument("--seconds", nargs="+", type=int, default=[15, 60])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    version, rows = get_code_version(), []
    for seed, seconds, name in product(args.seeds, args.seconds, args.tables):
        key = f"temporal@{version}/{name}-{seconds}-{seed}"
        result = compute_cached(key, partial(measure_fit, name, seconds, seed))
        ratio = result["error"] / load_reference_error(name)
        rows.append({"table": name, "seconds": seconds, "seed": seed, "ratio": ratio} | result)
    for seconds, results in pd.DataFrame(rows).groupby("seconds"):
        by_table = results.groupby("table")
        means = by_table[["ratio", "error", "score", "coverage", "pinball"]].mean()
        print_table(f"{seconds} s, means over seeds", means.assign(worst=by_table.ratio.max()), 4)
        held_out = results.ratio[results.table.isin(HELD_OUT)]
        print(f"\nGeometric mean {compute_geometric_mean(results.ratio):.3f}", end="; ")
        print(f"held out {compute_geometric_mean(held_out):.3f}", end="; ")
        print(f"coverage {results.coverage.mean():.1%}")


if __name__ == "__main__":
    main()
