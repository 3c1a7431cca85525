"""ROC AUC and CPU seconds of anomaly detection, beside scikit-learn's detectors.

python -m benchmarks.autoencoder.anomalies [adbench] [tuning] [held-out] [corrupted]

Peers get one-hot categories and median-imputed numbers. Their results are cached.
"""

import sys
import time
from functools import partial

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import scale

import evofit as ef
from benchmarks.autoencoder.datasets import iterate_sets
from benchmarks.common import compute_cached, print_table

GROUPS = ["adbench", "tuning", "held-out", "corrupted"]
NEIGHBOR_COUNTS, SEED_COUNT = [5, 20, 50, 100], 3


def encode_table(table):
    """Return standardised numbers and one-hot categories."""
    numbers = table.select_dtypes("number")
    blocks = [scale(numbers.fillna(numbers.median()))] if numbers.size else []
    blocks += [pd.get_dummies(table[name]) for name in table.columns.drop(numbers.columns)]
    return np.hstack(blocks).astype(float)


def score_with_evofit(table):
    """The score does not depend on the network, so one generation is enough."""
    models = (ef.Autoencoder(generations=1, random_state=seed) for seed in range(SEED_COUNT))
    return [-model.fit(table).score_samples(table) for model in models]


def score_with_isolation_forest(table):
    X = encode_table(table)
    models = (IsolationForest(n_estimators=300, random_state=seed) for seed in range(SEED_COUNT))
    return [-model.fit(X).score_samples(X) for model in models]


def score_with_neighbors(table):
    distances = NearestNeighbors(n_neighbors=100).fit(encode_table(table)).kneighbors()[0]
    return [distances[:, count - 1] for count in NEIGHBOR_COUNTS]


def measure_detector(score_rows, table, labels):
    start_time = time.process_time()
    runs = score_rows(table)
    seconds = time.process_time() - start_time
    return {"auc": [roc_auc_score(labels, scores) for scores in runs], "seconds": seconds}


def measure_set(name, table, labels):
    own = measure_detector(score_with_evofit, table, labels)
    forest, neighbors = (
        compute_cached(
            f"anomalies/{name}-{peer.__name__}", partial(measure_detector, peer, table, labels)
        )
        for peer in (score_with_isolation_forest, score_with_neighbors)
    )
    return {
        "evofit": np.mean(own["auc"]),
        "Isolation Forest": np.mean(forest["auc"]),
        **{
            f"{k} neighbours": auc for k, auc in zip(NEIGHBOR_COUNTS, neighbors["auc"], strict=True)
        },
        "evofit, s": own["seconds"] / SEED_COUNT,
        "Isolation Forest, s": forest["seconds"] / SEED_COUNT,
    }


def main(groups):
    score_with_evofit(np.eye(3).repeat(20, axis=0))  # excludes imports and compilation
    for group in groups:
        rows = {name: measure_set(f"{group}/{name}", X, y) for name, X, y in iterate_sets(group)}
        results = pd.DataFrame(rows).T
        results.loc["mean"] = results.mean()
        print_table(f"ROC AUC and CPU seconds: {group}", results)


if __name__ == "__main__":
    main(sys.argv[1:] or GROUPS)
