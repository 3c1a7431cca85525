"""Median imputation, and indicators of missing values."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from evofit.onnx_export import Tensor, where
from evofit.preprocessing.base import TrainingRows, Transformer
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as


@dataclass
class MedianImputer(Transformer):
    """It also clips each column to its `bounds`, a (2, columns) array, if there are any."""

    STORED_NAME: ClassVar = "Numbers"
    column_indices: Array = field(metadata=stored_as("columns"))
    medians: Array = field(metadata=stored_as("medians"))
    bounds: Array | None = field(default=None, metadata=stored_as("bounds"))

    @classmethod
    def fit(cls, rows: TrainingRows, column_indices: Array, margin: float | None = None) -> Self:
        """The bounds lie `margin` times the training range beyond each end of that range."""
        sample = rows.X[rows.sample_rows].take(column_indices, axis=1)
        imputer = cls(column_indices, compute_medians(sample).astype(np.float32))
        if margin is not None:
            low, high = (f.reduce(rows.X)[column_indices].astype(float) for f in (np.fmin, np.fmax))
            bounds = np.array([low - margin * (high - low), high + margin * (high - low)])
            imputer.bounds = np.nan_to_num(bounds.astype(np.float32))
        return imputer

    def transform(self, X: Array) -> Array:
        values: Array = X.take(self.column_indices, axis=1).astype(np.float32, copy=False)
        np.copyto(values, self.medians, where=np.isnan(values))
        return values if self.bounds is None else values.clip(*self.bounds, out=values)

    def export(self, X: Tensor) -> Tensor:
        values = X.take(self.column_indices, axis=1).astype(np.float32)
        values = where(values.isnan(), self.medians.astype(np.float32), values)
        return values if self.bounds is None else values.clip(*self.bounds)


def compute_medians(X: Array) -> Array:
    """Return each column's lower median, or 0 if it is all NaN. Faster than `np.nanmedian`."""
    counts = (~np.isnan(X)).sum(axis=0)
    medians = np.sort(X.T, axis=1)[np.arange(X.shape[1]), np.maximum(counts - 1, 0) // 2]
    return np.asarray(np.nan_to_num(medians))


@dataclass
class MissingIndicator(Transformer):
    STORED_NAME: ClassVar = "Gaps"
    column_indices: Array = field(metadata=stored_as("columns"))

    @classmethod
    def fit(cls, rows: TrainingRows, column_indices: Array) -> Self:
        sample = rows.X[rows.sample_rows].take(column_indices, axis=1)
        return cls(column_indices[np.isnan(sample).any(axis=0)])

    def transform(self, X: Array) -> Array:
        return np.asarray(np.isnan(X.take(self.column_indices, axis=1)))

    def export(self, X: Tensor) -> Tensor:
        return X.take(self.column_indices, axis=1).isnan()
