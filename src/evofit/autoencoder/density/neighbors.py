"""A nearest-neighbour anomaly score, measured against prototypes so that no row is stored."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from evofit.autoencoder.density.ppca import compute_squared_norms
from evofit.onnx_export import Tensor
from evofit.utils.arrays import Array, Rng
from evofit.utils.serialization import stored_as

_MAX_PROTOTYPES = 384
_ROWS_PER_PROTOTYPE, _MAX_SOURCE_ROWS = 3, 2000
_MIN_NEIGHBORS = 4
_BLOCK_ROW_COUNT = 256  # keeps a block's distances in the L2 cache


@dataclass
class NeighborScorer:
    """The log of a row's mean squared distance to its `neighbor_count` nearest prototypes.

    Attributes:
        feature_weights: (n_features,), multiplied with a row. They include the unit of distance.
        prototypes: (n_prototypes, n_features), weighted; each is the mean of a few adjacent rows.
    """

    feature_weights: Array = field(metadata=stored_as("feature_weights"))
    prototypes: Array = field(metadata=stored_as("prototypes"))
    neighbor_count: int = field(metadata=stored_as("neighbor_count"))

    @classmethod
    def fit(cls, rows: Array, weights: Array, fraction: float, rng: Rng) -> NeighborScorer:
        """`fraction` is the part of the prototypes that are a row's neighbours."""
        rows = rows[rng.permutation(len(rows))[:_MAX_SOURCE_ROWS]] * weights
        distances = compute_squared_distances(rows[:_MAX_PROTOTYPES], rows)
        size = min(_ROWS_PER_PROTOTYPE, len(rows))
        prototypes = rows[distances.argpartition(size - 1, axis=1)[:, :size]].mean(axis=1)
        count = min(len(prototypes), max(_MIN_NEIGHBORS, round(fraction * len(prototypes))))
        return cls(weights, prototypes.astype(np.float32), count)

    @cached_property
    def _terms(self) -> tuple[Array, Array]:
        """The linear and constant terms of the squared distance to each prototype."""
        prototypes = self.prototypes.astype(float)
        return np.ascontiguousarray(-2 * prototypes.T), compute_squared_norms(prototypes)

    def compute_scores(self, rows: Array) -> Array:
        rows, (linear, constant), count = (
            rows * self.feature_weights,
            self._terms,
            self.neighbor_count,
        )
        distances = compute_squared_norms(rows)
        for start in range(0, len(rows), _BLOCK_ROW_COUNT):
            terms = rows[start : start + _BLOCK_ROW_COUNT] @ linear
            terms += constant
            terms.partition(count - 1, axis=1)
            distances[start : start + _BLOCK_ROW_COUNT] += terms[:, :count].mean(axis=1)
        return np.asarray(np.log1p(np.maximum(distances, 0)))

    def export_scores(self, rows: Tensor) -> Tensor:
        rows, (linear, constant) = rows * self.feature_weights, self._terms
        terms = (rows @ linear + constant).select_smallest(self.neighbor_count)[0]
        return (1 + (rows.sum_squares(axis=1) + terms.mean(axis=1)).maximum(0)).log()


def compute_squared_distances(rows: Array, points: Array) -> Array:
    """Return (n_rows, n_points). Rounding can make a distance slightly negative."""
    distances = rows @ (-2 * points.T)
    distances += compute_squared_norms(points)
    distances += compute_squared_norms(rows)[:, None]
    return np.asarray(distances)
