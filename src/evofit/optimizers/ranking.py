"""Ranking of results that may have failed, violated a constraint, or have several objectives.

An *outcome* is a row that holds a penalty followed by the losses. The penalty is 0 for a complete
trial and infinite for a failure.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from evofit.utils.arrays import Array


def make_outcomes(losses: ArrayLike, penalties: ArrayLike) -> Array:
    table = np.asarray(losses, dtype=float)
    table = table.reshape(len(table), -1)
    outcomes = np.empty((len(table), 1 + table.shape[1]))
    outcomes[:, 0], outcomes[:, 1:] = penalties, table
    if (is_failed := np.isnan(outcomes)).any():
        outcomes[is_failed.any(axis=1)] = np.inf
    return outcomes


def concatenate_outcomes(parts: Sequence[Array]) -> Array:
    """A failure may have a single loss, which is repeated for each objective."""
    width = max(part.shape[1] for part in parts)
    padded = [p if p.shape[1] == width else p[:, [0] + [1] * (width - 1)] for p in parts]
    return np.concatenate(padded)


def rank_outcomes(outcomes: Array) -> Array:
    """Return indices, best first: by penalty, then by loss or by Pareto rank and crowding."""
    losses = outcomes[:, 1:]
    if losses.shape[1] == 1:
        return np.lexsort((losses[:, 0], outcomes[:, 0]))
    pareto_ranks, crowding = np.zeros(len(losses), np.intp), np.zeros(len(losses))
    remaining = np.flatnonzero(outcomes[:, 0] == 0)
    while len(remaining):
        on_front = find_pareto_front(losses[remaining])
        crowding[remaining[on_front]] = _compute_crowding_distances(losses[remaining[on_front]])
        remaining = remaining[~on_front]
        pareto_ranks[remaining] += 1
    return np.lexsort((-crowding, pareto_ranks, outcomes[:, 0]))


def find_pareto_front(losses: Array) -> Array:
    """Return a mask of the non-dominated rows of (n, objectives) `losses`."""
    mask = np.zeros(len(losses), bool)
    remaining = np.lexsort(losses.T[::-1])
    if losses.shape[1] == 2 and len(remaining):
        # In lexicographic order, a row is on the front if its second loss is a new minimum.
        ranked = losses[remaining]
        is_minimum = np.append(True, ranked[1:, 1] < np.minimum.accumulate(ranked[:-1, 1]))
        is_new = np.append(True, (ranked[1:] != ranked[:-1]).any(axis=1))
        mask[remaining] = is_minimum[is_new][is_new.cumsum() - 1]  # duplicates follow the first
        return mask
    while len(remaining):
        # No remaining row can dominate the first in lexicographic order.
        first, rest = remaining[0], losses[remaining[1:]]
        mask[first] = True
        dominated = (losses[first] <= rest).all(axis=1) & (losses[first] < rest).any(axis=1)
        remaining = remaining[1:][~dominated]
    return mask


def _compute_crowding_distances(losses: Array) -> Array:
    """As in NSGA-II (Deb et al., 2002), for the points of one front."""
    distances = np.zeros(len(losses))
    for column in np.clip(losses, -1e300, 1e300).T:
        order = column.argsort()
        ranked = column[order]
        distances[order[1:-1]] += (ranked[2:] - ranked[:-2]) / (ranked[-1] - ranked[0] or 1.0)
        distances[order[[0, -1]]] = np.inf
    return distances


def scalarize_outcomes(outcomes: Array) -> Array:
    """Return (n,) finite values that sort as `rank_outcomes` does: the losses, where possible."""
    if outcomes.shape[1] > 2:
        return rank_outcomes(outcomes).argsort().astype(float)
    losses = outcomes[:, 1]
    if not outcomes[:, 0].any() and np.abs(losses).max() < 1e300:
        return losses
    regular = (outcomes[:, 0] == 0) & (np.abs(losses) < 1e300)
    low, high = (losses[regular].min(), losses[regular].max()) if regular.any() else (0.0, 1.0)
    margin = (high - low or abs(high) or 1.0) / len(losses)
    rest = outcomes[~regular]
    ranks = 1 + np.unique(rest, axis=0, return_inverse=True)[1].ravel()
    scalars: Array = losses.copy()
    is_negative_infinity = (rest[:, 0] == 0) & (rest[:, 1] < 0)
    scalars[~regular] = np.where(is_negative_infinity, low - margin, high + margin * ranks)
    return scalars
