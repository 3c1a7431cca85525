"""Test error on the relational tasks, as a fraction of each task's reference error.

taskset -c 0 python -m benchmarks.relational.quality --seconds 60 [--defaults-only]
"""

import argparse
import json
import time
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

import evofit as ef
from benchmarks.common import (
    DATA,
    compute_cached,
    compute_geometric_mean,
    get_code_version,
    print_table,
)
from evofit.automl import aggregate_search

# RMSE or log loss. Each is the better of AutoGluon at 60 s on getML FastProp's features, and of a
# five-fold bagged LightGBM on the default aggregates and up to 48 unconfirmed, evolved ones.
REFERENCE_ERRORS = {
    "cdnow_repeat": 0.4870,
    "f1_finish_position": 4.809,
    "football_outcome": 0.8832,
    "online_retail_reorder": 0.5218,
    "oulad_result": 1.0588,
    "stats_engagement": 0.3000,
}


def load_task(name):
    """Return the task's description, its main table, its related tables and their relations."""
    directory = DATA / "relational" / name
    task = json.loads((directory / "task.json").read_text())
    relations = [
        ef.Relation(
            each["table"],
            each["on"],
            time_column=each["time_column"],
            parent=None if each["parent"] == "main" else each["parent"],
            static=each["time_column"] is None,
        )
        for each in task["relations"]
    ]
    tables = {x.table: pd.read_csv(directory / f"{x.table}.csv.gz") for x in relations}
    return task, pd.read_csv(directory / "main.csv.gz"), tables, relations


def measure_error(name, seconds, seed, defaults_only):
    task, X, tables, relations = load_task(name)
    y, is_regression = X.pop(task["target"]), task["task"] == "regression"
    train, test = np.split(np.arange(len(X)), [int(0.7 * len(X))])
    if task["split"] == "random":
        train, test = train_test_split(np.arange(len(X)), test_size=0.3, random_state=0, stratify=y)
    model = (ef.AutoRegressor if is_regression else ef.AutoClassifier)(
        seconds, time_column="cutoff", relations=relations, n_jobs=1, random_state=seed, verbose=0
    )
    max_count = 0 if defaults_only else aggregate_search.MAX_EVOLVED_AGGREGATES
    with mock.patch.object(aggregate_search, "MAX_EVOLVED_AGGREGATES", max_count):
        start_time = time.perf_counter()
        model.fit(X.iloc[train], y.iloc[train], tables=tables)
        fit_seconds = time.perf_counter() - start_time
    if is_regression:
        error = root_mean_squared_error(y.iloc[test], model.predict(X.iloc[test], tables=tables))
    else:
        error = log_loss(y.iloc[test], model.predict_proba(X.iloc[test], tables=tables))
    return {"error": error, "score_": model.score_, "seconds": fit_seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--tasks", nargs="+", default=list(REFERENCE_ERRORS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--defaults-only", action="store_true", help="evolve no aggregate")
    args = parser.parse_args()
    options, results = (args.seconds, args.seed, args.defaults_only), {}
    for name in args.tasks:
        key = "-".join(map(str, ("relational", get_code_version(), name, *options)))
        results[name] = compute_cached(key, lambda name=name: measure_error(name, *options))
    frame = pd.DataFrame(results).T
    frame["ratio"] = frame["error"] / frame.index.map(REFERENCE_ERRORS)
    print_table(
        f"Geometric mean of the ratios: {compute_geometric_mean(frame['ratio']):.4f}", frame, 4
    )


if __name__ == "__main__":
    main()
