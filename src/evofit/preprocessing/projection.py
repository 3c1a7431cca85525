"""Linear projections of numeric features, which a tree cannot represent by itself."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from evofit.onnx_export import Tensor, hstack
from evofit.preprocessing.base import TrainingRows, Transformer
from evofit.preprocessing.selection import select_top_features
from evofit.utils.arrays import Array, Rng, sample_indices
from evofit.utils.serialization import stored_as

_MAX_INPUTS, _MAX_OUTPUTS, _MAX_RIDGE_ROWS = 64, 16, 30_000
_MAX_SUBSET_SIZE = 11
_MAX_MAGNITUDE = 1e18
_MIN_VARIANCE = 1e-10  # a component with less is rounding error, which scaling would magnify
_EXTRAPOLATION_RANGE = 3  # multiples of the most extreme training value


@dataclass
class Projection(Transformer):
    """Standardized terms, clipped to ± `limit`, times `coefficients`; with a `bias`, then tanh.

    The last `len(floors)` terms are log(max(value, floor) + shift). `exact` sums in float64, so
    that no tree split depends on the order of summation.
    """

    STORED_NAME: ClassVar = "Projection"
    reads_encoded_table: ClassVar[bool] = False
    column_indices: Array = field(metadata=stored_as("columns"))
    floors: Array = field(metadata=stored_as("floors"))
    shifts: Array = field(metadata=stored_as("shifts"))
    center: Array = field(metadata=stored_as("centre"))
    scale: Array = field(metadata=stored_as("spread"))
    limit: float = field(metadata=stored_as("limit"))
    coefficients: Array = field(metadata=stored_as("mix"))
    bias: Array | None = field(default=None, metadata=stored_as("bias"))
    exact: bool = field(default=True, metadata=stored_as("exact"))

    @classmethod
    def fit_rotation(cls, rows: TrainingRows, X: Array, targets: Array) -> Self | None:
        """Fit principal components to the sample `X`, and the directions of ridge regressions.

        One regression has all terms. The others have random subsets, as in a rotation forest.
        """
        if len(inputs := _select_inputs(X, targets)) < 2:
            return None
        minimum, mean, median = (f(X[:, inputs], axis=0) for f in (np.min, np.mean, np.median))
        skewed = (minimum > 0) & (mean > 1.1 * median)
        projection = cls._fit_scaling(X, np.append(inputs, inputs[skewed]), minimum[skewed], 1e6)
        z = projection._standardize_terms(X).astype(float)
        correlation = z.T @ z / len(z)
        variances, axes = np.linalg.eigh(correlation)
        axes = axes[:, variances > _MIN_VARIANCE][:, -min(_MAX_OUTPUTS, len(inputs)) :]
        if not rows.inner_folds.is_temporal:  # the regression would leak later labels
            moments, width = z.T @ (targets - targets.mean(axis=0)) / len(z), z.shape[1]

            def solve_ridge(terms: Array) -> Array:
                penalty = (1e-3 + len(terms) / len(z)) * np.eye(len(terms))
                slopes, gram = np.zeros_like(moments), correlation[np.ix_(terms, terms)] + penalty
                slopes[terms] = np.linalg.solve(gram, moments[terms])
                return np.asarray(slopes)

            max_size = np.clip(width // 2, 2, _MAX_SUBSET_SIZE)
            sizes = rows.rng.integers(2, max_size + 1, min(_MAX_OUTPUTS, width * (width - 1) // 2))
            subsets = (rows.rng.choice(width, size, replace=False) for size in sizes)
            partial = [solve_ridge(x)[:, i % moments.shape[1]] for i, x in enumerate(subsets)]
            axes = np.column_stack([solve_ridge(np.arange(width)), axes, *partial])
        projection.coefficients = axes.astype(np.float32)
        return projection

    @classmethod
    def fit_ridge(cls, X: Array, targets: Array, weights: Array, rng: Rng) -> Self | None:
        """Fit a ridge regression. Trees that start from it can extrapolate a trend or a tail."""
        sample = sample_indices(len(X), _MAX_RIDGE_ROWS, rng)
        X, targets, weights = X[sample], targets[sample], weights[sample, None]
        if not len(inputs := _select_inputs(X, targets)):
            return None
        projection = cls._fit_scaling(X, inputs, np.empty(0, np.float32), np.inf)
        z = projection._standardize_terms(X).astype(float)
        gram = z.T @ (weights * z) + (1e-3 * len(z) + z.shape[1]) * np.eye(z.shape[1])
        slopes = np.linalg.solve(gram, z.T @ (weights * (targets - targets.mean(axis=0))))
        projection.coefficients = slopes.astype(np.float32)
        projection.limit = _EXTRAPOLATION_RANGE * float(np.abs(z).max())
        return projection

    @classmethod
    def fit_autoencoder(cls, rows: TrainingRows, X: Array, targets: Array) -> Self | None:
        """Fit the hidden layer of an evolved autoencoder."""
        from evofit.autoencoder.trainers.loop import evolve_encoder

        if len(inputs := _select_inputs(X, targets)) < 2:
            return None
        projection = cls._fit_scaling(X, inputs, np.empty(0, np.float32), 3.0)
        z, width = projection._standardize_terms(X), min(len(inputs) // 2, _MAX_OUTPUTS)
        coefficients, projection.bias = evolve_encoder(z, width, rows.rng)
        projection.coefficients = coefficients.astype(np.float32)
        return projection

    @classmethod
    def _fit_scaling(cls, X: Array, inputs: Array, floors: Array, limit: float) -> Self:
        empty = np.zeros(0, np.float32)
        projection = cls(inputs, floors, np.zeros_like(floors), empty, empty, limit, empty)
        terms = projection._compute_terms(X)
        projection.center = terms.mean(axis=0, dtype=float).astype(np.float32)
        projection.scale = (terms.std(axis=0, dtype=float) + 1e-30).astype(np.float32)
        return projection

    @property
    def _dtype(self) -> type:
        return np.float64 if self.exact else np.float32

    def _compute_terms(self, X: Array) -> Array:
        terms: Array = X.take(self.column_indices, axis=1)
        if log_count := len(self.floors):
            shifted = np.maximum(terms[:, -log_count:], self.floors) + self.shifts
            terms[:, -log_count:] = np.log(np.maximum(shifted, 1e-30), dtype=self._dtype)
        return terms

    def _standardize_terms(self, X: Array) -> Array:
        z = (self._compute_terms(X) - self.center) / self.scale
        return np.asarray(np.clip(z, -self.limit, self.limit))

    def transform(self, X: Array) -> Array:
        z: Array = self._standardize_terms(X).astype(self._dtype, copy=False)
        sums = z @ self.coefficients
        if self.bias is not None:
            return np.asarray(np.tanh(sums + self.bias), np.float32)
        return np.asarray(np.clip(sums, -_MAX_MAGNITUDE, _MAX_MAGNITUDE), np.float32)

    def export(self, X: Tensor) -> Tensor:
        plain, logged = np.split(self.column_indices, [len(self.column_indices) - len(self.floors)])
        terms = X.take(plain, axis=1)
        if len(logged):
            shifted = X.take(logged, axis=1).maximum(self.floors) + self.shifts
            terms = hstack([terms, shifted.maximum(1e-30).astype(float).log()], np.float32)
        z = ((terms - self.center) / self.scale).clip(-self.limit, self.limit)
        sums = z.astype(float) @ self.coefficients
        if self.bias is not None:
            return (sums + self.bias).tanh()
        return sums.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)


def _select_inputs(X: Array, targets: Array) -> Array:
    varying = np.flatnonzero(X.std(axis=0, dtype=float) > 0)
    selected = select_top_features(X[:, varying], np.zeros(len(varying)), targets, _MAX_INPUTS)
    return np.asarray(varying[selected])
