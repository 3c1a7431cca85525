"""How often `fit` points out a leak: in tables as they are, with lags, and with planted leaks.

    python -m benchmarks.decisions.leaks

Each fit is one LightGBM trial on at most 4,000 rows.
"""

import re
import warnings
from functools import partial

import numpy as np
import pandas as pd

import evofit as ef
from benchmarks.automl.tables import NAMES, load_table
from benchmarks.common import DATA, compute_cached, get_code_version, print_table

ROW_COUNT = 4000
OPTIONS = {"max_trials": 1, "learners": ["lightgbm"], "n_jobs": 1, "random_state": 0, "verbose": 0}
SERIES_INDEX = pd.read_csv(DATA / "forecasting" / "index.csv", index_col="name")


def find_alarms(X, y, task, **options):
    estimator_type = ef.AutoRegressor if task == "regression" else ef.AutoClassifier
    notes = estimator_type(**OPTIONS | options).fit(X, y).summary_.notes
    return [re.match("Column '(.*?)'", note)[1] for note in notes if "a leak" in note]


def plant_leak(y, task, rng):
    """Return a noisy copy of a value, or an amount that follows 70% of the rarest class."""
    if task == "regression":
        return y + 0.1 * y.std() * rng.normal(size=len(y))
    counts = y.value_counts()
    is_present = (y == counts[counts >= 50].idxmin()) & (rng.random(len(y)) < 0.7)
    return is_present * rng.gamma(2, 100, len(y))


def measure_table(name):
    table, rng = load_table(name), np.random.default_rng(0)
    rows = np.sort(rng.permutation(len(table.train))[:ROW_COUNT])
    X, y = table.X.iloc[rows], table.y.iloc[rows]
    leaky = X.assign(planted=plant_leak(y, table.task, rng))
    found = "planted" in find_alarms(leaky, y, table.task, cv=2)
    return {"alarms": ", ".join(find_alarms(X, y, table.task, cv=2)), "planted leak found": found}


def measure_series(name):
    """Give the table its series' ID, its time, three lags and a rolling mean."""
    frame = pd.read_csv(DATA / "forecasting" / f"{name}.csv.gz")
    series, time, target = "series_id", "timestamp", "target"
    frame = frame[frame[series].isin(frame[series].unique()[:20])]
    frame = frame.groupby(series).tail(ROW_COUNT // frame[series].nunique())
    history = frame.groupby(series)[target]
    for lag in {1, 2, SERIES_INDEX.season_length[name]}:
        frame[f"lag_{lag}"] = history.shift(lag)
    frame["mean_4"] = history.transform(lambda y: y.shift().rolling(4).mean())
    y, options = frame.pop(target), {"time_column": time, "cv": 2}
    # It is as noisy as a tenth of the change from one period to the next.
    noise = (
        0.1 * y.groupby(frame[series]).diff().std() * np.random.default_rng(0).normal(size=len(y))
    )
    found = "planted" in find_alarms(frame.assign(planted=y + noise), y, "regression", **options)
    return {
        "alarms": ", ".join(find_alarms(frame, y, "regression", **options)),
        "planted leak found": found,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    groups = (
        ("Tables", NAMES, measure_table),
        ("Series with lags", SERIES_INDEX.index, measure_series),
    )
    for title, names, measure in groups:
        results = {
            x: compute_cached(f"leaks/{get_code_version()}-{x}", partial(measure, x)) for x in names
        }
        print_table(title, pd.DataFrame(results).T)
