"""The default threshold's false positive rate on clean tables, and its recall on corrupted ones.

python -m benchmarks.autoencoder.false_positives [ROWS ...]
"""

import sys

import numpy as np
import pandas as pd

import evofit as ef
from benchmarks.common import print_table

NEW_ROW_COUNT, SEED_COUNT = 3000, 2


def draw_levels(rng, count, probabilities):
    weights = np.asarray(probabilities, float)
    return np.char.add(
        "level ", rng.choice(len(weights), count, p=weights / weights.sum()).astype(str)
    )


def draw_correlated(rng, count, width):
    loadings = np.random.default_rng(0).normal(size=(3, width))
    return rng.normal(size=(count, 3)) @ loadings + 0.3 * rng.normal(size=(count, width))


def draw_clusters(rng, count):
    centers = np.random.default_rng(0).uniform(-10, 10, (3, 5))
    return centers[rng.choice(3, count, p=[0.8, 0.15, 0.05])] + rng.normal(size=(count, 5))


def draw_orders(rng, count):
    """A time-ordered table with identifiers, so that its last rows are later than its first."""
    ordered = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(count) * 3, "h")
    items = rng.poisson(3, count) + 1
    table = {
        "order": 5000 + rng.integers(1, 4, count).cumsum(),
        "customer_id": np.arange(count) // 10 + rng.integers(50, size=count),
        "ordered": ordered,
        "shipped": ordered + pd.to_timedelta(rng.exponential(1, count), "D"),
        "logged": ordered.as_unit("s").astype("int64"),
        "quarter": ordered.to_period("Q").astype(str),
        "items": items,
        "total": items * rng.lognormal(3, 0.5, count),
        "discount": rng.uniform(5, 50, count) * (rng.random(count) < 0.07),
        "method": draw_levels(rng, count, [80, 15, 4, 1]),
    }
    return pd.DataFrame(table).mask(rng.random((count, len(table))) < 0.02)


CLEAN_TABLES = {
    "normal, 1 column": lambda rng, n: rng.normal(size=(n, 1)),
    "normal, 60 columns": lambda rng, n: rng.normal(size=(n, 60)),
    "correlated": lambda rng, n: draw_correlated(rng, n, 10),
    "30% missing": lambda rng, n: np.where(
        rng.random((n, 8)) < 0.3, np.nan, draw_correlated(rng, n, 8)
    ),
    "lognormal": lambda rng, n: rng.lognormal(0, 1.5, (n, 5)),
    "Pareto": lambda rng, n: rng.pareto(1.5, (n, 3)),
    "Student's t(2)": lambda rng, n: rng.standard_t(2, (n, 8)),
    "counts": lambda rng, n: rng.poisson([0.05, 0.3, 1, 8], (n, 4)),
    "zero-inflated": lambda rng, n: (
        rng.lognormal(size=(n, 4)) * (rng.random((n, 4)) < [0.03, 0.1, 0.2, 0.5])
    ),
    "sparse binary": lambda rng, n: rng.random((n, 20)) < 0.05,
    "80% identical": lambda rng, n: rng.normal(size=(n, 3)) * (rng.random((n, 1)) < 0.2),
    "clusters of 80, 15 and 5%": draw_clusters,
    "two categories": lambda rng, n: {
        "a": draw_levels(rng, n, [80, 15, 5]),
        "b": draw_levels(rng, n, [1, 1]),
    },
    "Zipf categories": lambda rng, n: {
        f"c{k}": draw_levels(rng, n, 1 / np.arange(1, k) ** 1.5) for k in (5, 30, 200)
    },
    "orders, with later new rows": draw_orders,
}
CORRUPTIONS = {
    "uniform noise": lambda rng, rows: rng.uniform(-8, 8, rows.shape),
    "one column times 1000": lambda rng, rows: rows * np.r_[1000, np.ones(rows.shape[1] - 1)],
    "one cell shifted by 6 SD": lambda rng, rows: (
        rows + 10 * np.eye(10)[rng.integers(10, size=len(rows))]
    ),
}


def fit_detector(X, seed):
    return ef.Autoencoder(generations=1, random_state=seed, n_jobs=1).fit(X)


def measure_false_positives(draw_table, row_count, seed):
    """Return the percentages of flagged training rows and of flagged new rows."""
    table = pd.DataFrame(draw_table(np.random.default_rng(seed), row_count + NEW_ROW_COUNT))
    flagged = fit_detector(table[:row_count], seed).predict(table) == -1
    return 100 * flagged[:row_count].mean(), 100 * flagged[row_count:].mean()


def measure_recall(corrupt, row_count, fraction):
    rng, count = np.random.default_rng(0), max(1, int(fraction * row_count))
    X = draw_correlated(rng, row_count, 10)
    X[:count] = corrupt(rng, X[:count])
    return 100 * (fit_detector(X, 0).predict(X[:count]) == -1).mean()


def main(row_counts):
    rates = {name: {} for name in CLEAN_TABLES}
    for name, draw_table in CLEAN_TABLES.items():
        for count in row_counts:
            runs = [measure_false_positives(draw_table, count, seed) for seed in range(SEED_COUNT)]
            rates[name][f"{count} rows"], rates[name][f"{count}: new"] = np.max(runs, axis=0)
    print_table(f"Flagged rows (%), worst of {SEED_COUNT} seeds", pd.DataFrame(rates).T, 2)
    recalls = {
        name: {
            f"{fraction:.0%} of {count}": measure_recall(corrupt, count, fraction)
            for count in row_counts
            for fraction in (0.01, 0.05)
        }
        for name, corrupt in CORRUPTIONS.items()
    }
    print_table("Recall (%)", pd.DataFrame(recalls).T)


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [100, 500, 3000])
