"""90% prediction intervals, against a constant band and LightGBM's quantile objective.

python -m benchmarks.decisions.intervals [TABLE ...]
"""

import sys

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import mean_pinball_loss
from sklearn.model_selection import GroupShuffleSplit, train_test_split

from benchmarks.automl.tables import get_split_kind
from benchmarks.common import compute_cached, compute_geometric_mean, print_table
from benchmarks.decisions.models import load_table_and_model

TABLES = ["abalone", "ames-house-prices", "bike-sharing", "california-housing", "concrete"]
TABLES += ["diamonds", "employee-salaries", "gas-turbine", "insteval", "protein"]
TABLES += ["medical-costs", "chicago-ridership", "flights"]
TEST_ROWS = 5000
LEVELS = [0.05, 0.5, 0.95]


def predict_lightgbm_quantiles(table, encoder, X_test):
    """A model a level on evofit's encoding. A fifth of the rows choose its size; then all train."""
    X, y, rows = encoder.transform(table.X).values, table.y.to_numpy(), np.arange(len(table.y))
    if table.groups is None:
        shuffle = get_split_kind(table.name) != "time"
        train, valid = train_test_split(rows, test_size=0.2, shuffle=shuffle, random_state=0)
    else:
        splitter = GroupShuffleSplit(1, test_size=0.2, random_state=0)
        train, valid = next(splitter.split(X, groups=table.groups[-len(y) :]))
    categories = np.flatnonzero(encoder.level_counts).tolist()

    def make_dataset(indices):
        return lightgbm.Dataset(X[indices], y[indices], categorical_feature=categories)

    def predict(level):
        tried = []
        for leaves in (7, 31):
            settings = {"objective": "quantile", "alpha": level, "num_leaves": leaves}
            settings |= {"learning_rate": 0.05, "num_threads": 1, "verbose": -1}
            stopping = [lightgbm.early_stopping(50, verbose=False)]
            booster = lightgbm.train(
                settings, make_dataset(train), 1000, [make_dataset(valid)], callbacks=stopping
            )
            tried.append(
                (booster.best_score["valid_0"]["quantile"], booster.best_iteration, settings)
            )
        _, rounds, settings = min(tried, key=lambda attempt: attempt[0])
        return lightgbm.train(settings, make_dataset(rows), rounds).predict(
            encoder.transform(X_test).values
        )

    return [predict(level).tolist() for level in LEVELS]


def compute_pinball_loss(y, quantiles, levels):
    chosen = [(quantiles[:, LEVELS.index(level)], level) for level in levels]
    return np.mean([mean_pinball_loss(y, values, alpha=level) for values, level in chosen])


def compute_coverage(y, quantiles):
    return np.mean((quantiles[:, 0] <= y) & (y <= quantiles[:, -1]))


def measure_table(name):
    table, model = load_table_and_model(name)
    X, y = table.X_test[:TEST_ROWS], table.test[table.target].to_numpy()[:TEST_ROWS]
    quantiles = model.predict_quantiles(X, LEVELS)
    peer_quantiles = compute_cached(
        f"decisions/{name}", lambda: predict_lightgbm_quantiles(table, model.model_.encoder, X)
    )
    peer_quantiles = np.transpose(peer_quantiles)
    # The band is fitted on the test rows themselves, so that its coverage is exactly equal.
    band = 2 * np.quantile(np.abs(y - model.predict(X)), compute_coverage(y, quantiles))
    return {
        "split": get_split_kind(name),
        "test rows": len(y),
        "coverage, %": 100 * compute_coverage(y, quantiles),
        "LightGBM's, %": 100 * compute_coverage(y, peer_quantiles),
        "width / constant band": np.mean(quantiles[:, -1] - quantiles[:, 0]) / band,
        "pinball / LightGBM, ends": compute_pinball_loss(y, quantiles, LEVELS[::2])
        / compute_pinball_loss(y, peer_quantiles, LEVELS[::2]),
        "median": compute_pinball_loss(y, quantiles, [0.5])
        / compute_pinball_loss(y, peer_quantiles, [0.5]),
    }


if __name__ == "__main__":
    results = pd.DataFrame.from_dict({n: measure_table(n) for n in sys.argv[1:] or TABLES}, "index")
    print_table("90% intervals", results)
    ratios = results[results["split"] == "random"].iloc[:, -3:]
    print(
        "\nGeometric means over the random splits:", compute_geometric_mean(ratios, axis=0).round(3)
    )
