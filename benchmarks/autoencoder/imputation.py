"""Imputation error, compared with KNNImputer's.

python -m benchmarks.autoencoder.imputation
"""

import time
from functools import partial

import numpy as np
import pandas as pd
from sklearn.impute import KNNImputer

import evofit as ef
from benchmarks.common import DATA, compute_cached, print_table

TABLES = ["concrete", "vehicle", "segment", "california-housing", "diamonds", "credit-g", "adult"]
MAX_ROWS, MASKED_FRACTION = 10_000, 0.1
NEIGHBOURS = [(5, "uniform"), (5, "distance"), (10, "distance"), (30, "distance")]


def load_masked_table(name):
    """Return the table with standardised numbers, and a copy with 10% of its cells masked."""
    table = pd.read_csv(DATA / "tables" / f"{name}.csv.gz").dropna()
    table = table.sample(min(MAX_ROWS, len(table)), random_state=0, ignore_index=True)
    table = table.loc[:, table.nunique() > 1]
    numbers = table.select_dtypes("number")
    table[numbers.columns] = (numbers - numbers.mean()) / numbers.std()
    return table, table.mask(np.random.default_rng(0).random(table.shape) < MASKED_FRACTION)


def compute_errors(filled, table, masked):
    numeric = table.columns.isin(table.select_dtypes("number").columns)
    missing, estimates, truth = masked.isna().to_numpy(), np.asarray(filled), table.to_numpy()
    squared = (estimates[missing & numeric] - truth[missing & numeric]) ** 2
    wrong = estimates[missing & ~numeric] != truth[missing & ~numeric]
    return {"RMSE": squared.mean() ** 0.5, "wrong": wrong.mean() if len(wrong) else np.nan}


def evaluate_knn_imputer(table, masked, k, weights):
    """Impute one-hot encoded categories, and decode them by argmax."""
    started, numbers = time.process_time(), masked.select_dtypes("number")
    one_hot = {
        name: pd.get_dummies(cells, dtype=float).mask(cells.isna())
        for name, cells in masked.drop(columns=numbers.columns).items()
    }
    wide = pd.concat({"": numbers} | one_hot, axis=1)
    wide[:] = KNNImputer(n_neighbors=k, weights=weights).fit_transform(wide.to_numpy())
    filled = wide[""].assign(**{name: wide[name].idxmax(axis=1) for name in one_hot})
    seconds = time.process_time() - started
    return compute_errors(filled[table.columns], table, masked) | {"seconds": seconds}


def main():
    ef.Autoencoder(generations=1).fit(np.eye(3).repeat(9, axis=0))
    rows = {}
    for name in TABLES:
        table, masked = load_masked_table(name)
        started = time.process_time()
        model = ef.Autoencoder(random_state=0).fit(masked)
        filled, seconds = model.fill(masked), time.process_time() - started
        reconstructed = model.inverse_transform(model.transform(masked))
        knn_results = pd.DataFrame(
            compute_cached(
                f"imputation/{name}-{k}-{weights}",
                partial(evaluate_knn_imputer, table, masked, k, weights),
            )
            for k, weights in NEIGHBOURS
        )
        results = {
            "fill": compute_errors(filled, table, masked) | {"seconds": seconds},
            "inverse_transform": compute_errors(reconstructed, table, masked),
            "KNNImputer": knn_results.iloc[0].to_dict(),
            "best KNNImputer": knn_results[["RMSE", "wrong"]].min().to_dict(),
        }
        rows[name] = pd.DataFrame(results).stack().dropna()
    for metric in ("RMSE", "wrong", "seconds"):
        print_table(metric, pd.DataFrame(rows).loc[metric].T)


if __name__ == "__main__":
    main()
