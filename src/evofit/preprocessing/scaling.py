"""Scaling of numeric features, which every learner except the trees needs."""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np

from evofit.onnx_export import Tensor
from evofit.preprocessing.base import Transformer
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

DEFAULT_CLIP_LIMIT, _EXTRAPOLATION_CLIP_LIMIT = 5.0, 200.0  # multiples of the scale
_PROBABILITIES = np.linspace(0.002, 0.998, 41)
_NORMAL_SCORES = np.array([NormalDist().inv_cdf(p) for p in _PROBABILITIES])
_MIN_EXTRAPOLATION_GAIN = 0.02  # in R²


def _compute_quantiles(X: Array) -> Array:
    return np.asarray(np.sort(X.T, axis=1)[:, np.rint(_PROBABILITIES * (len(X) - 1)).astype(int)])


def _compute_r2(X: Array, targets: Array) -> Array:
    """Return the R² of a linear regression on each column alone."""
    X, targets = X - X.mean(axis=0, dtype=float), targets - targets.mean(axis=0)
    norms = np.square(X).sum(axis=0) * np.square(targets).sum() + 1e-30
    return np.asarray(np.square(targets.T @ X).sum(axis=0) / norms)


@dataclass
class SoftClipScaler(Transformer):
    """Standardizes each column, and compresses outliers smoothly towards ± `limit`."""

    STORED_NAME: ClassVar = "Standardise"
    reads_encoded_table: ClassVar[bool] = False
    center: Array = field(metadata=stored_as("centre"))
    scale: Array = field(metadata=stored_as("spread"))
    limit: Array = field(metadata=stored_as("limit"))

    @classmethod
    def fit(cls, X: Array, *, robust: bool, targets: Array | None) -> Self:
        """Pass `targets` for a learner that should extrapolate to extreme values."""
        quantiles, scale = _compute_quantiles(X), X.std(axis=0, dtype=float)
        if robust:
            # The interquartile range resists outliers, but is 0 for a mostly constant column.
            wide_scale = (quantiles[:, 39] - quantiles[:, 1]) / 3
            min_scale = np.minimum(scale / 4, np.where(wide_scale > 0, wide_scale, np.inf))
            scale = np.maximum((quantiles[:, 30] - quantiles[:, 10]) / 1.35, min_scale)
        center, scale = quantiles[:, 20].copy(), np.where(scale > 0, scale, 1).astype(np.float32)
        scaler = cls(center, scale, np.full(len(center), DEFAULT_CLIP_LIMIT, np.float32))
        if targets is not None:
            # A column with outliers stays clipped, unless the target followed them linearly.
            is_bounded = np.abs(X - center).max(axis=0, initial=0) < DEFAULT_CLIP_LIMIT * scale
            raw_r2, clipped_r2 = (_compute_r2(each, targets) for each in (X, scaler.transform(X)))
            is_linear = raw_r2 > clipped_r2 + _MIN_EXTRAPOLATION_GAIN
            scaler.limit[is_bounded | is_linear] = _EXTRAPOLATION_CLIP_LIMIT
        return scaler

    def transform(self, X: Array) -> Array:
        z = np.clip((X - self.center) / self.scale, -1e6, 1e6)
        return np.asarray(z / np.sqrt(1 + np.square(z / self.limit)))

    def export(self, X: Tensor) -> Tensor:
        z = ((X - self.center) / self.scale).clip(-1e6, 1e6)
        ratio = z / self.limit
        return z / (1 + ratio * ratio).sqrt()


@dataclass
class QuantileNormalizer(Transformer):
    """Maps each column's `quantiles`, shape (columns, 41), to normal `scores`."""

    STORED_NAME: ClassVar = "NormalScores"
    reads_encoded_table: ClassVar[bool] = False
    quantiles: Array = field(metadata=stored_as("marks"))
    scores: Array = field(metadata=stored_as("scores"))

    @classmethod
    def fit(cls, X: Array) -> Self:
        quantiles = _compute_quantiles(X)
        # Tied quantiles share their mean score.
        scores = [_NORMAL_SCORES @ (tied := q[:, None] == q) / tied.sum(axis=0) for q in quantiles]
        return cls(quantiles, np.array(scores, np.float32).reshape(quantiles.shape))

    def transform(self, X: Array) -> Array:
        if len(X) == 1:  # the overhead of one call per column would dominate
            return np.asarray(self._sum_segments(X[:, None].astype(float)), np.float32)
        scaled = np.empty(X.shape, np.float32)
        for j, (quantiles, scores) in enumerate(zip(self.quantiles, self.scores, strict=True)):
            scaled[:, j] = np.interp(X[:, j], quantiles, scores)
        return scaled

    def export(self, X: Tensor) -> Tensor:
        scaled: Tensor = self._sum_segments(X.astype(float).expand_dims(1))
        return scaled.astype(np.float32)

    def _sum_segments(self, X: Any) -> Any:
        """Interpolate an array or tensor of shape (rows, 1, columns) as a sum of clipped ramps."""
        starts, ends, slopes = self._segments
        return ((X.clip(starts, ends) - starts) * slopes).sum(axis=1) + self.scores[:, 0]

    @cached_property
    def _segments(self) -> tuple[Array, Array, Array]:
        knots, scores = (x.T.astype(float, "C") for x in (self.quantiles, self.scores))
        widths = np.diff(knots, axis=0)
        return knots[:-1], knots[1:], np.diff(scores, axis=0) / np.where(widths > 0, widths, 1)
