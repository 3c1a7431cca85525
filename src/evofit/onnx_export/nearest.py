"""Exact nearest neighbor search in ONNX, over the leaves of a k-d tree."""

import numpy as np

from evofit.onnx_export.functions import map_rows
from evofit.onnx_export.tensor import Tensor, make_constant
from evofit.utils.arrays import Array

_MAX_LEAF_SIZE = 128  # a leaf has at least half as many points
_PADDING_VALUE = 1e30


def find_nearest_points(rows: Tensor, points: Array, count: int) -> tuple[Tensor, Tensor]:
    """Return the distances and indices of each row's `count` <= 64 nearest points."""
    leaves = _build_kd_leaves(points)
    point_indices = np.full((len(leaves), len(leaves[0])), len(points))
    for row, leaf in zip(point_indices, leaves, strict=True):
        row[: len(leaf)] = leaf
    padded = np.vstack([points, np.full(points.shape[1], _PADDING_VALUE)])
    stored = make_constant(padded[point_indices].transpose(0, 2, 1))
    low, high = (np.array([f(points[leaf], axis=0) for leaf in leaves]).T for f in (np.min, np.max))

    def search_row(row: Tensor) -> list[Tensor]:
        bounds = (row.clip(low, high) - row).sum_squares(axis=0)
        # The nearest leaf has enough points to bound the search radius.
        first = stored.take((-bounds).argmax(axis=0), axis=0)
        radius = (first - row).sum_squares(axis=0).select_smallest(count)[0].take(-1, axis=0)
        near = (bounds <= radius).flatnonzero()
        squares = (stored.take(near, axis=0) - row).sum_squares(axis=1)
        distances, indices = squares.reshape(-1).select_smallest(count)
        candidates = make_constant(point_indices, np.int32).take(near, axis=0).reshape(-1)
        return [distances, candidates.take(indices, axis=0)]

    squares, indices = map_rows(search_row, rows.expand_dims(2))
    return squares.sqrt(), indices


def _build_kd_leaves(points: Array) -> list[Array]:
    """Return the point indices in each leaf of a balanced k-d tree. The first is the largest."""
    leaves = [np.arange(len(points))]
    while len(leaves[0]) > _MAX_LEAF_SIZE:
        ordered = (c[points[c, np.ptp(points[c], axis=0).argmax()].argsort()] for c in leaves)
        leaves = [half for leaf in ordered for half in np.array_split(leaf, 2)]
    return leaves
