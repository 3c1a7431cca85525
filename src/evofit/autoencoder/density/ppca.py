"""Probabilistic PCA (Tipping and Bishop, 1999): one component of a mixture."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from evofit.onnx_export import Tensor, loop_while, make_constant, where
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

_MAX_CG_ITERATIONS = 12  # conjugate gradients are exact for up to this many missing values
_CG_TOLERANCE = 1e-3  # approximately the remaining decrease in a squared distance


@dataclass
class ProbabilisticPCA:
    """A Gaussian whose covariance is low-rank plus diagonal: a linear autoencoder in closed form.

    Attributes:
        mean, noise_std: (n_features,). A residual divided by `noise_std` is "whitened".
        axes: (n_features, rank), orthonormal, or zero where unused; float32 halves the file size.
        variances: (rank,), of whitened residuals along the axes; at least 1.
    """

    mean: Array = field(metadata=stored_as("centre"))
    noise_std: Array = field(metadata=stored_as("noise"))
    axes: Array = field(metadata=stored_as("axes"))
    variances: Array = field(metadata=stored_as("variances"))

    @classmethod
    def fit(cls, rows: Array, max_rank: int, ridge: float, floor: Array) -> ProbabilisticPCA:
        """Set the noise variance to `ridge` times the mean feature variance, plus `floor`."""
        row_count, feature_count = rows.shape
        mean = rows.mean(axis=0)
        Z = rows - mean
        noise_std = np.sqrt((ridge + 1 / row_count) * np.vdot(Z, Z) / Z.size + floor)
        Z /= noise_std * row_count**0.5
        if feature_count <= max_rank:
            variances, axes = np.linalg.eigh(Z.T @ Z)
            return cls(mean, noise_std, axes.astype(np.float32, "C"), 1 + np.maximum(variances, 0))
        # One step of subspace iteration, started from the first rows, is accurate enough.
        basis = np.linalg.qr(Z.T @ (Z @ Z[:max_rank].T))[0]
        codes = Z @ basis
        variances, rotation = np.linalg.eigh(codes.T @ codes)
        residual_variance = (np.vdot(Z, Z) - variances.sum()) / (feature_count - len(variances))
        variances = np.maximum((1 + variances) / (1 + residual_variance), 1)
        # With fewer rows than `max_rank`, padding gives all components of a mixture one shape.
        padding = (0, max_rank - len(variances))
        axes = np.pad(basis @ rotation, ((0, 0), padding)).astype(np.float32)
        variances = np.pad(variances, padding, constant_values=1)
        return cls(mean, noise_std * (1 + residual_variance) ** 0.5, axes, variances)

    @cached_property
    def log_determinant(self) -> float:
        return float(2 * np.log(self.noise_std).sum() + np.log(self.variances).sum())

    @cached_property
    def marginal_variances(self) -> Array:
        return np.asarray(self.noise_std**2 * (1 + self.axes**2 @ (self.variances - 1)))

    @cached_property
    def _scaled_axes(self) -> Array:
        """The matrix A for which the whitened precision matrix is I - A @ A.T."""
        return np.asarray(self.axes * np.sqrt(1 - 1 / self.variances))

    @cached_property
    def _precisions(self) -> Array:
        """The diagonal of the whitened precision matrix."""
        return np.asarray(1 - compute_squared_norms(self._scaled_axes))

    def compute_distances(self, rows: Array) -> Array:
        """Return the squared Mahalanobis distances, of shape (n_rows,)."""
        Z = rows - self.mean
        Z /= self.noise_std
        return np.asarray(compute_squared_norms(Z) - compute_squared_norms(Z @ self._scaled_axes))

    def compute_distance_reductions(self, rows: Array, starts: Array) -> Array:
        """Return (n_rows, n_columns): the decrease in distance if one column were set optimally.

        Column j consists of the features from `starts[j]` up to `starts[j + 1]`.
        """
        gradients = self._apply_precision((rows - self.mean) / self.noise_std)
        reductions = gradients[:, starts] ** 2 / self._precisions[starts]
        widths = np.diff(starts, append=rows.shape[1])
        for j in np.flatnonzero(widths > 1):
            block = slice(starts[j], starts[j] + widths[j])
            precision = np.eye(widths[j]) - self._scaled_axes[block] @ self._scaled_axes[block].T
            newton_steps = gradients[:, block] @ np.linalg.inv(precision)
            reductions[:, j] = _dot_rows(newton_steps, gradients[:, block])
        return np.asarray(reductions)

    def compute_conditional_residuals(self, rows: Array) -> Array:
        """Return each value minus its conditional mean given the rest of its row."""
        Z = (rows - self.mean) / self.noise_std
        return np.asarray(self._apply_precision(Z) * (self.noise_std / self._precisions))

    def _apply_precision(self, Z: Array) -> Array:
        return np.asarray(Z - (Z @ self._scaled_axes) @ self._scaled_axes.T)

    def impute_rows(self, rows: Array, missing: Array) -> tuple[Array, Array]:
        """Return `rows` with conditional means where `missing`, and each row's log determinant.

        The solver is Jacobi-preconditioned conjugate gradients. A log determinant is that of the
        observed features' covariance: exact for one missing value, and approximate for more.
        """
        Z = np.where(missing, 0, (rows - self.mean) / self.noise_std)
        preconditioner = missing / self._precisions
        residual = -self._apply_precision(Z)
        direction = residual * preconditioner
        norm = _dot_rows(residual, direction)
        for _ in range(_MAX_CG_ITERATIONS):
            if not (active := norm > _CG_TOLERANCE).any():
                break
            product = self._apply_precision(direction)
            step = _divide_or_zero(norm, _dot_rows(direction, product)) * active
            Z += step[:, None] * direction
            residual -= step[:, None] * product
            descent = residual * preconditioner
            norm, previous_norm = _dot_rows(residual, descent), norm
            direction = descent + _divide_or_zero(norm, previous_norm)[:, None] * direction
        missing_terms = missing @ np.log(self.noise_std**2 / self._precisions)
        return self.mean + Z * self.noise_std, self.log_determinant - missing_terms


class OnnxComponents:
    """`ProbabilisticPCA` in ONNX for all `components`, or those at `indices`, along axis 0."""

    def __init__(self, components: list[ProbabilisticPCA], indices: Tensor | None = None) -> None:
        def stack_values(get_value: Callable[[ProbabilisticPCA], Array | float]) -> Tensor:
            values = make_constant([np.atleast_2d(get_value(each)) for each in components])
            return values if indices is None else values.take(indices, axis=0)

        self._mean = stack_values(lambda c: c.mean)
        self._noise_std = stack_values(lambda c: c.noise_std)
        shrinkage = stack_values(lambda c: np.sqrt(1 - 1 / c.variances))
        self._axes = stack_values(lambda c: c.axes) * shrinkage
        self._precisions = stack_values(lambda c: c._precisions)
        self._log_determinant = stack_values(lambda c: c.log_determinant)

    def compute_distances(self, rows: Tensor) -> Tensor:
        Z = (rows - self._mean) / self._noise_std
        return Z.sum_squares(axis=2) - (Z @ self._axes).sum_squares(axis=2)

    def impute_row(self, row: Tensor, missing: Tensor) -> tuple[Tensor, Tensor]:
        preconditioner = missing / self._precisions

        def apply_precision(Z: Tensor) -> Tensor:
            codes = (Z @ self._axes).reshape(0, -1, 1)
            return Z - (self._axes @ codes).reshape(0, 1, -1)

        def dot_rows(left: Tensor, right: Tensor) -> Tensor:
            return (left * right).sum(axis=2, keepdims=True)

        def divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
            return where(denominator > 1e-24, numerator / denominator, 0)

        def run_step(norm: Tensor, Z: Tensor, residual: Tensor, direction: Tensor) -> list[Tensor]:
            product = apply_precision(direction)
            step = divide_or_zero(norm, dot_rows(direction, product)) * (norm > _CG_TOLERANCE)
            Z, residual = Z + step * direction, residual - step * product
            descent = residual * preconditioner
            next_norm = dot_rows(residual, descent)
            return [next_norm, Z, residual, descent + divide_or_zero(next_norm, norm) * direction]

        def is_active(norm: Tensor, *_: Tensor) -> Tensor:
            return (norm > _CG_TOLERANCE).reshape(-1).any(axis=0)

        Z = where(missing, 0, (row - self._mean) / self._noise_std)
        residual = -apply_precision(Z)
        direction = residual * preconditioner
        state = [dot_rows(residual, direction), Z, residual, direction]
        Z = loop_while(run_step, state, is_active, _MAX_CG_ITERATIONS)[1]
        variances = self._noise_std * self._noise_std / self._precisions
        log_determinants = self._log_determinant - dot_rows(missing, variances.log())
        return self._mean + Z * self._noise_std, log_determinants.reshape(-1, 1)


def compute_squared_norms(rows: Array) -> Array:
    return _dot_rows(rows, rows)


def _dot_rows(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", left, right))


def _divide_or_zero(numerator: Array, denominator: Array) -> Array:
    zeros = np.zeros_like(numerator)
    return np.asarray(np.divide(numerator, denominator, out=zeros, where=denominator > 1e-24))
