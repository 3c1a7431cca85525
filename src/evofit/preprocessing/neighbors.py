"""Target means of a row's nearest training rows, as features for any learner.

Distance uses at most six features, so that a k-d tree is fast. Neighborhood components analysis
(NCA) selects and weights them. With only the two heaviest, such as a map's coordinates, the
neighbors are so near that their other features describe the row's surroundings.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from evofit.onnx_export import Tensor, hstack, make_constant
from evofit.onnx_export.nearest import find_nearest_points
from evofit.preprocessing.base import TrainingRows, Transformer
from evofit.preprocessing.selection import select_top_features
from evofit.utils.arrays import Array, Rng, make_rng, sample_indices
from evofit.utils.serialization import check_arrays, stored_as

if TYPE_CHECKING:
    from scipy.spatial import KDTree

_MAX_INPUTS, _MAX_AXES, _MAX_ROWS = 64, 6, 50_000
_PLANE_AXES = 2
_NEIGHBOR_COUNTS = (2, 6, 16)
_EXTRA_NEIGHBORS = 3  # queried in addition, since a row and its duplicates are excluded
_NCA_STEPS, _NCA_BATCH_SIZE, _NCA_ROWS = 30, 96, 4000
_APPROXIMATE_EPS = 0.5  # relative distance error allowed in an approximate query
_JITTER = 1e-6  # breaks ties, so that every exact search returns the same neighbors
_JITTER_SEED_LABEL = "ties"


@dataclass
class NeighborFeatures(Transformer):
    """`values` has, for each of `points`, its targets and their residuals from a linear fit.

    In a plane, it also has the features that are not axes. Unless `exact`, queries for new rows
    are approximate.
    """

    STORED_NAME: ClassVar = "Neighbours"
    reads_encoded_table: ClassVar[bool] = False
    fit_seconds_per_row: ClassVar[float] = 1e-5
    column_indices: Array = field(metadata=stored_as("columns"))
    center: Array = field(metadata=stored_as("centre"))
    scale: Array = field(metadata=stored_as("spread"))
    axis_weights: Array = field(metadata=stored_as("stretch"))
    points: Array = field(metadata=stored_as("points"))
    values: Array = field(metadata=stored_as("values"))
    exact: bool = field(default=True, metadata=stored_as("exact"))

    @classmethod
    def fit(
        cls, rows: TrainingRows, X: Array, targets: Array, *, in_plane: bool = False
    ) -> tuple[Self, Array]:
        """Return the transformer, and the cross-fitted features of the training rows."""
        folds, stored = rows.inner_folds, sample_indices(len(X), _MAX_ROWS, rows.rng)
        # In time, the earliest quarter of the rows fits the metric, and gets no features itself.
        early = folds.fold_ids < len(folds.visibility) / 4
        train = stored[early[stored]] if folds.is_temporal and early[stored].any() else stored
        sample = train[:: 1 + len(train) * X.shape[1] // 2_000_000]
        inputs = select_top_features(X[sample], np.zeros(X.shape[1]), targets[sample], _MAX_INPUTS)
        z = X.take(inputs, axis=1)
        center = z[train].mean(axis=0, dtype=float).astype(np.float32)
        scale = z[train].std(axis=0, dtype=float).astype(np.float32)
        scale[scale == 0] = 1
        z = np.clip((z - center) / scale, -5, 5)
        targets = (targets - targets[train].mean(axis=0)).astype(np.float32)

        z_train, y_train = z[train], targets[train]
        group_ids = folds.fold_ids if folds.is_temporal else folds.group_ids
        weights = _fit_nca_weights(z_train, y_train, group_ids[train], rows.rng)
        heaviest = (-weights).argsort(kind="stable")[:_MAX_AXES]
        axes, others = np.split(heaviest, [_PLANE_AXES if in_plane else _MAX_AXES])
        axes = np.sort(axes[weights[axes] >= 1e-3 * weights.max()])
        # Residuals exclude the other features' linear effects, which would confound local means.
        gram = z_train.T @ z_train + 1e-2 * len(train) * np.eye(len(inputs))
        residuals = targets[stored] - z[stored] @ np.linalg.solve(gram, z_train.T @ y_train)
        values = np.hstack([targets[stored], residuals, z[stored][:, others]]).astype(np.float32)
        axis_weights = np.sqrt(weights[axes])
        points = z[:, axes] * axis_weights
        fitted = cls(inputs[axes], center[axes], scale[axes], axis_weights, points[stored], values)
        if folds.is_exchangeable:
            return fitted, fitted._query_means(points, (folds.group_ids, folds.group_ids[stored]))
        features = np.zeros((len(X), fitted._query_means(points[:1]).shape[1]), np.float32)
        for fold, visible in enumerate(folds.visibility[:, folds.fold_ids[stored]]):
            queries = (folds.fold_ids == fold) & ~(early & folds.is_temporal)
            if queries.any() and visible.any():
                subset = replace(fitted, points=fitted.points[visible], values=values[visible])
                features[queries] = subset._query_means(points[queries])
        return fitted, features

    @cached_property
    def _tree(self) -> KDTree:
        from scipy.spatial import KDTree

        check_arrays(self.to_data(), points="floating n axes", values="floating n outputs")
        return KDTree(self._jitter_points(), leafsize=24, balanced_tree=False)

    def _jitter_points(self) -> Array:
        jitter = _JITTER * make_rng(0, _JITTER_SEED_LABEL).random(self.points.shape)
        return np.asarray(self.points + jitter * self.exact)

    def transform(self, X: Array) -> Array:
        z = (X.take(self.column_indices, axis=1) - self.center) / self.scale
        points = np.clip(z, -5, 5) * self.axis_weights
        return self._query_means(points, eps=0 if self.exact else _APPROXIMATE_EPS)

    def export(self, X: Tensor) -> Tensor:
        z = (X.take(self.column_indices, axis=1) - self.center) / self.scale
        points = (z.clip(-5, 5) * self.axis_weights).astype(float)
        count = min(_NEIGHBOR_COUNTS[-1], len(self.points))
        distances, nearest = find_nearest_points(points, self._jitter_points(), count)
        included = np.arange(count) < np.array(_NEIGHBOR_COUNTS)[:, None]
        weights = included / (distances.expand_dims(1) + 0.3)
        totals = weights.sum(axis=2, keepdims=True) + 1e-6
        means = weights @ make_constant(self.values).take(nearest, axis=0) / totals
        return hstack([means.reshape(0, -1), totals.take(-1, axis=1).log()])

    def _query_means(
        self,
        points: Array,
        groups: tuple[Array, Array] | None = None,
        eps: float = _APPROXIMATE_EPS,
    ) -> Array:
        """`groups` has the queries' and the stored rows' group IDs; a neighbor's must differ."""
        count = _NEIGHBOR_COUNTS[-1] + _EXTRA_NEIGHBORS * (groups is not None)
        ranks, features = 1 + np.arange(min(count, len(self.points))), []
        for start in range(0, len(points), _MAX_ROWS):
            batch = slice(start, start + _MAX_ROWS)
            distances, nearest = self._tree.query(points[batch], ranks, eps=eps)
            if groups is not None:
                distances[groups[1][nearest] == groups[0][batch, None]] = np.inf
                order = distances.argsort(axis=1, kind="stable")
                distances, nearest = (np.take_along_axis(x, order, 1) for x in (distances, nearest))
            features.append(_average_neighbors(distances, self.values[nearest], self.exact))
        return np.vstack(features)


def _average_neighbors(distances: Array, values: Array, exact: bool) -> Array:
    weights, features = (1 / (distances + 0.3)).astype(float if exact else np.float32), []
    for count in _NEIGHBOR_COUNTS:
        total = weights[:, :count].sum(axis=1, keepdims=True) + 1e-6
        features.append((weights[:, None, :count] @ values[:, :count])[:, 0] / total)
    return np.hstack([*features, np.log(total)], dtype=np.float32)


def _fit_nca_weights(z: Array, targets: Array, group_ids: Array, rng: Rng) -> Array:
    """Return a weight per feature, by Adam on the squared error of a softmax over neighbors."""
    rows = sample_indices(len(z), _NCA_ROWS, rng)
    z, targets, group_ids = z[rows], targets[rows], group_ids[rows]
    basis = np.hstack([z, z * z])
    log_weights = np.full(z.shape[1], np.log(20 / z.shape[1]), np.float32)
    momentum, mean_square = np.zeros_like(log_weights), np.zeros_like(log_weights)
    for step in range(1, _NCA_STEPS + 1):
        weights, batch = np.exp(log_weights), rng.integers(len(z), size=_NCA_BATCH_SIZE)
        queries = z[batch]
        scores = np.hstack([2 * queries * weights, np.tile(-weights, (len(batch), 1))]) @ basis.T
        scores[group_ids[batch, None] == group_ids] = -1e30
        scores -= scores.max(axis=1, keepdims=True)
        np.exp(np.maximum(scores, -30, out=scores), out=scores)
        scores /= scores.sum(axis=1, keepdims=True)
        predicted = scores @ targets
        errors = predicted - targets[batch]
        scores *= errors @ targets.T - (errors * predicted).sum(axis=1, keepdims=True)
        linear, quadratic = np.hsplit(scores @ basis, 2)
        gradient = (2 * queries * linear - quadratic).sum(axis=0) * weights
        momentum += 0.3 * (gradient - momentum)
        mean_square += (gradient * gradient - mean_square) / min(step, 10)
        log_weights -= 0.7 * (1.1 - step / _NCA_STEPS) * momentum / (np.sqrt(mean_square) + 1e-12)
    return np.asarray(np.exp(log_weights))
