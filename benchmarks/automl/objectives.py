"""Each objective at 15 s, beside LightGBM trained for it and stopped early on held-out rows.

python -m benchmarks.automl.objectives
"""

import warnings
from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.model_selection import GroupShuffleSplit

from benchmarks.automl import tables
from benchmarks.automl.systems import fit_evofit
from benchmarks.common import compute_cached, get_code_version, print_table

# LightGBM's settings, and the error.
OBJECTIVES = {
    "poisson": ({"objective": "poisson"}, metrics.mean_poisson_deviance),
    "tweedie": (
        {"objective": "tweedie"},
        lambda y, p: metrics.mean_tweedie_deviance(y, p, power=1.5),
    ),
    "gamma": ({"objective": "gamma"}, metrics.mean_gamma_deviance),
    "rmsle": ({"objective": "l2"}, metrics.root_mean_squared_log_error),
    "mae": ({"objective": "l1"}, metrics.mean_absolute_error),
    "mape": ({"objective": "mape"}, metrics.mean_absolute_percentage_error),
    "pinball:0.9": (
        {"objective": "quantile", "alpha": 0.9},
        lambda y, p: metrics.mean_pinball_loss(y, p, alpha=0.9),
    ),
}


def select_positive_rows(table):
    """The gamma deviance and MAPE have no value at zero."""
    train, test = (rows[rows[table.target] > 0] for rows in (table.train, table.test))
    groups = None if table.groups is None else table.groups[train.index]
    return replace(table, train=train, test=test, groups=groups)


def predict_with_lightgbm(table, name):
    transform, inverse_transform = (
        (np.log1p, np.expm1) if name == "rmsle" else (np.asarray, np.asarray)
    )
    X, y = pd.get_dummies(pd.concat([table.X, table.X_test])).to_numpy(float), transform(table.y)
    groups = np.arange(len(y)) if table.groups is None else table.groups
    splitter, y = GroupShuffleSplit(1, test_size=0.2, random_state=0), np.asarray(y)
    train, valid = next(splitter.split(y, groups=groups))
    settings = OBJECTIVES[name][0] | {"learning_rate": 0.05, "verbose": -1}
    trial = lightgbm.train(
        settings,
        lightgbm.Dataset(X[train], y[train]),
        3000,
        [lightgbm.Dataset(X[valid], y[valid])],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    final = lightgbm.train(settings, lightgbm.Dataset(X[: len(y)], y), trial.best_iteration)
    return np.maximum(inverse_transform(final.predict(X[len(y) :])), 0)


def compute_error_ratio(table_name, name):
    table = tables.load_table(table_name)
    table = select_positive_rows(table) if name in ("gamma", "mape") else table
    error, truth = OBJECTIVES[name][1], table.test[table.target]
    predicted = fit_evofit(table, 15, metric=name)(table.X_test)
    return float(error(truth, predicted) / error(truth, predict_with_lightgbm(table, name)))


def main():
    warnings.simplefilter("ignore")
    ratios = {
        table: {
            name: compute_cached(
                f"objectives@{get_code_version()}/{table}/{name.replace(':', '-')}",
                lambda table=table, name=name: compute_error_ratio(table, name),
            )
            for name in OBJECTIVES
        }
        for table in ("medical-costs", "bike-sharing")
    }
    print_table("Test error, relative to LightGBM's", pd.DataFrame(ratios).T, 4)


if __name__ == "__main__":
    main()
