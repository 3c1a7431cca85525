"""The time and the accuracy of `refit`, against the search that it follows.

    python -m benchmarks.decisions.refit --seconds 15 --tables credit-g churn

The search sees the first 80% of the training rows, and the refit the last 80%.
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd

import evofit as ef
from benchmarks.automl.tables import load_table
from benchmarks.common import CORES, compute_cached, get_code_version, print_table

TABLES = ["churn", "adult", "california-housing", "store-sales"]


def measure_refit(name, seconds):
    table = load_table(name)
    X, y, count = table.X, table.y, int(0.8 * len(table.train))
    is_regression = table.task == "regression"
    estimator_type = ef.AutoRegressor if is_regression else ef.AutoClassifier
    start_time = time.perf_counter()
    model = estimator_type(seconds, n_jobs=CORES, random_state=0, verbose=0).fit(
        X[:count], y[:count]
    )
    search_end = time.perf_counter()
    updated = model.refit(X[-count:], y[-count:])
    refit_seconds = time.perf_counter() - search_end
    old, new = (
        table.compute_error((x.predict if is_regression else x.predict_proba)(table.X_test))
        for x in (model, updated)
    )
    is_changed = model.predict(table.X_test) != updated.predict(table.X_test)
    return {
        "search, s": search_end - start_time,
        "refit, s": refit_seconds,
        "ratio": refit_seconds / (search_end - start_time),
        "members": len(model.model_.members),
        "folds": f"{model.summary_.fold_count}, {updated.summary_.fold_count}",
        "test error": old,
        "after refit": new,
        "its score_": updated.score_,
        "changed, %": np.nan if is_regression else 100 * is_changed.mean(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=TABLES)
    parser.add_argument("--seconds", type=float, default=15)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {
        name: compute_cached(
            f"refit/{get_code_version()}-{name}-{args.seconds:g}",
            partial(measure_refit, name, args.seconds),
        )
        for name in args.tables
    }
    print_table("Search and refit", pd.DataFrame(results).T, digits=4)
