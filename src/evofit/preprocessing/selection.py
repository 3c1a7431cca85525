"""Univariate feature selection for wide tables."""

import numpy as np

from evofit.preprocessing.imputation import compute_medians
from evofit.utils.arrays import Array


def compute_between_group_squares(codes: Array, targets: Array, prior_count: int = 0) -> float:
    """Return Σ sum² / (count + prior_count) over the groups and the columns of `targets`.

    For centered `targets`, shape (rows, outputs), it is ANOVA's between-group sum of squares.
    """
    counts = np.maximum(np.bincount(codes) + prior_count, 1)
    return float(sum((np.bincount(codes, column) ** 2 / counts).sum() for column in targets.T))


def select_top_features(X: Array, level_counts: Array, targets: Array, count: int | None) -> Array:
    """Return the `count` columns that explain most variance, a quarter or more of them numeric."""
    if count is None or count >= X.shape[1]:
        return np.arange(X.shape[1])
    centered = (targets - targets.mean(axis=0)).astype(np.float32)
    scores = np.zeros(X.shape[1])
    z = np.nan_to_num(X - compute_medians(X[:500]), copy=False).astype(np.float32, copy=False)
    for view in (z, np.abs(z)):
        view = view - view.mean(axis=0)
        norms = np.einsum("ij,ij->j", view, view, dtype=float) + 1e-30
        scores = np.maximum(scores, ((centered.T @ view).astype(float) ** 2).sum(axis=0) / norms)
    variance = float(centered.var(axis=0).sum())
    for j in np.flatnonzero(level_counts):
        codes = X[:, j].astype(np.intp)
        expected_by_chance = variance * (np.count_nonzero(np.bincount(codes)) - 2)
        scores[j] = compute_between_group_squares(codes, centered) - expected_by_chance
    order = (-scores).argsort(kind="stable")
    numeric = order[level_counts[order] == 0][: (count + 3) // 4]
    return np.union1d(numeric, order[~np.isin(order, numeric)][: count - len(numeric)])
