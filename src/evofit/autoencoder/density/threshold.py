"""The automatic anomaly threshold, which bounds the false positive rate on any clean table.

A fence on the scores assumes one light-tailed population. Rare levels, zero-inflated columns and
small segments all break that, so the threshold is also at least an upper quantile of the scores.
Only rows that are plainly corrupt are left out of that quantile, so that there may be many.
"""

import numpy as np
from scipy.special import bdtr

from evofit.autoencoder.density.neighbors import compute_squared_distances
from evofit.autoencoder.density.scaling import RobustScaler
from evofit.utils.arrays import Array

_INNER_FENCE, _OUTER_FENCE = 1.5, 3.0  # Tukey's, in interquartile ranges above the upper quartile
_RATE_LIMIT, _RATE_LIMIT_RISK = 0.02, 0.02  # the false positive rate, and P(new rows exceed it)
_MAX_TRAINING_RATE, _MAX_OUTER_RATE = 0.0125, 0.01
_MAX_CORRUPT_FRACTION = 0.12
_PEER_RANK, _MIN_ISOLATION_RATIO, _MIN_ISOLATION_DISTANCE = 5, 2.0, 1.5
_MIN_EXTREME_Z, _MIN_GAP_RATIO, _MIN_EXTREME_COUNT = 20.0, 3.0, 5


def compute_threshold(scores: Array, rows: Array, scaler: RobustScaler, scored: Array) -> float:
    """Return the threshold for the training `rows` with these `scores`.

    `scored` (n_features,) selects the features that count in the score.
    """
    lower, upper = np.quantile(scores, [0.25, 0.75])
    inner, outer = (upper + factor * (upper - lower) for factor in (_INNER_FENCE, _OUTER_FENCE))
    # A rare level or a rare nonzero amount is isolated by nature, so indicators do not count.
    continuous = scored & (scaler.is_indicator == 0)
    is_extreme = _find_extreme_rows((np.abs(rows - scaler.median) / scaler.scale)[:, continuous])
    is_isolated = _find_isolated_rows(scaler.transform(rows)[:, continuous], scores > outer)
    is_corrupt = is_isolated | (is_extreme & (scores > inner))
    if is_corrupt.mean() > _MAX_CORRUPT_FRACTION:  # so many rows are a segment of the population
        is_corrupt[:] = False
    descending = np.sort(scores[~is_corrupt])[::-1]
    # A distribution-free tolerance limit: the number of rows that may exceed the threshold.
    risks = bdtr(np.arange(int(_MAX_TRAINING_RATE * len(scores)) + 1), len(scores), _RATE_LIMIT)
    safe_count = max(int((risks <= _RATE_LIMIT_RISK).sum()) - 1, 0)
    # A small table has a low count, and should still flag a row that is past the outer fence.
    outer_limit = max(outer, descending[int(_MAX_OUTER_RATE * len(scores))])
    return add_rounding_margin(max(inner, min(descending[safe_count], outer_limit)))


def add_rounding_margin(threshold: float) -> float:
    """Keep duplicate rows whose score equals the threshold on one side of it, in any batch."""
    return float(threshold + 1e-7 * abs(threshold) + 1e-12)


def _find_extreme_rows(z_scores: Array) -> Array:
    """Return the rows beyond a wide gap in a column's far tail, as after a unit error."""
    is_extreme = np.zeros(len(z_scores), bool)
    for column in z_scores.T[z_scores.max(axis=0) > _MIN_EXTREME_Z]:
        tail = np.sort(column)[len(column) * 3 // 4 : 1 - _MIN_EXTREME_COUNT]
        above_gap = tail[1:][tail[1:] > np.maximum(_MIN_GAP_RATIO * tail[:-1], _MIN_EXTREME_Z)]
        is_extreme |= column >= above_gap.min(initial=np.inf)
    return is_extreme


def _find_isolated_rows(scaled: Array, candidates: Array) -> Array:
    """Return the `candidates` that are far from every small group of rows, including each other."""
    is_isolated = np.zeros(len(scaled), bool)
    if not (candidates.any() and scaled.size and len(scaled) > _PEER_RANK):
        return is_isolated

    def compute_peer_distances(rows: Array) -> Array:
        squares = [
            np.partition(compute_squared_distances(block, scaled), _PEER_RANK)[:, _PEER_RANK].copy()
            for block in np.array_split(rows, 1 + len(rows) // 100)
        ]
        return np.asarray(np.sqrt(np.concat(squares).clip(0)))

    sample = np.unique(scaled[:: 1 + len(scaled) // 300], axis=0)
    typical = np.quantile(compute_peer_distances(sample), 0.8)
    limit = max(_MIN_ISOLATION_RATIO * typical, _MIN_ISOLATION_DISTANCE)
    is_isolated[candidates] = compute_peer_distances(scaled[candidates]) > limit
    return is_isolated
