"""Several targets in one fit, against one fit for each.

    python -m benchmarks.automl.multioutput --tables yeast --seconds 70 --how apart together

`--seconds` is the time for all of a table's targets. With no `--how`, it prints what is cached.
"""

import argparse
import time
import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupShuffleSplit, ShuffleSplit

import evofit as ef
from benchmarks.automl.tables import BUSINESS_INDEX
from benchmarks.common import CACHE, DATA, compute_cached, print_table

TABLES = [name for name, task in BUSINESS_INDEX.task.items() if task.startswith("multi-")]


def load_split(name, seed):
    """Return X, Y and groups to fit, and X and Y to test on: 30% of the rows, or of the groups."""
    metadata = BUSINESS_INDEX.loc[name]
    X = pd.read_csv(DATA / "business" / f"{name}.csv.gz")
    Y = pd.concat([X.pop(target) for target in metadata.target.split(";")], axis=1)
    groups = X.pop(metadata.group) if metadata.split == "group" else None
    splitter = ShuffleSplit if groups is None else GroupShuffleSplit
    train, test = next(splitter(1, test_size=0.3, random_state=seed).split(X, groups=groups))
    fit = X.iloc[train], Y.iloc[train], None if groups is None else groups.iloc[train]
    return fit, (X.iloc[test], Y.iloc[test])


def measure_fit(name, how, seconds, seed):
    """Return each target's test error (RMSE or log loss), and the constant baseline's."""
    (X, Y, groups), (X_test, Y_test) = load_split(name, seed)
    labels = BUSINESS_INDEX.task[name] == "multi-label"
    estimator_type = ef.AutoClassifier if labels else ef.AutoRegressor

    def fit_model(y, budget):
        return estimator_type(budget, random_state=seed, verbose=0).fit(X, y, groups=groups)

    def compute_error(y, predicted):
        return log_loss(y, predicted) if labels else float(np.sqrt(np.mean((y - predicted) ** 2)))

    started = time.perf_counter()
    if how == "together":
        models = fit_model(Y, seconds).estimators_
    else:
        models = [fit_model(Y[target], seconds / Y.shape[1]) for target in Y]
    elapsed = time.perf_counter() - started
    predictions = [m.predict_proba(X_test)[:, 1] if labels else m.predict(X_test) for m in models]
    return {
        "table": name,
        "how": how,
        "budget": seconds,
        "seed": seed,
        "seconds": elapsed,
        "errors": [
            compute_error(Y_test[t], predicted) for t, predicted in zip(Y, predictions, strict=True)
        ],
        "constant": [compute_error(Y_test[t], np.full(len(Y_test), Y[t].mean())) for t in Y],
    }


def print_summary():
    paths = sorted((CACHE / "targets").glob("*.json"))
    runs = pd.DataFrame([compute_cached(f"targets/{path.stem}", None) for path in paths])
    runs["error"] = runs.errors.map(np.mean)
    runs["constant"] = runs.constant.map(np.mean)
    by_setting = runs.groupby(["table", "how", "budget"])
    table = by_setting[["seconds", "error", "constant"]].mean().assign(seeds=by_setting.size())
    print_table("Mean over targets and seeds", table.reset_index(["how", "budget"]), digits=4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=TABLES, choices=TABLES)
    parser.add_argument("--how", nargs="+", default=[], choices=["apart", "together"])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name, how, seed in product(args.tables, args.how, args.seeds):
        run = partial(measure_fit, name, how, args.seconds, seed)
        compute_cached(f"targets/{name}-{how}-{args.seconds:g}-{seed}", run, fresh=True)
    print_summary()
