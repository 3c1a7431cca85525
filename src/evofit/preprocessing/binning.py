"""Bin indices of features, with short decimal edges that a reader can use."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from evofit.onnx_export import Tensor, make_constant, where
from evofit.preprocessing.base import Transformer
from evofit.utils.arrays import Array
from evofit.utils.serialization import check_arrays, stored_as

MAX_EDGES = 255  # one less than a power of two, for the binary search in ONNX


@dataclass
class Binner(Transformer):
    """Bin 0 is for missing values. A category's bin is its code plus 1.

    Attributes:
        edges: (columns, MAX_EDGES), sorted and padded with infinity. A value at an edge belongs to
            the bin above it.
        level_counts: (columns,), 0 for a numeric column.
    """

    STORED_NAME: ClassVar = "Binner"
    column_indices: Array = field(metadata=stored_as("columns"))
    edges: Array = field(metadata=stored_as("edges"))
    level_counts: Array = field(metadata=stored_as("level_counts"))

    @classmethod
    def from_edges(cls, columns: list[int], edges: list[Array], level_counts: list[int]) -> Self:
        padded = np.full((len(columns), MAX_EDGES), np.inf)
        for row, values in zip(padded, edges, strict=True):
            row[: len(values)] = values
        return cls(np.array(columns, np.intp), padded, np.array(level_counts, np.intp))

    @property
    def bin_counts(self) -> Array:
        numeric_counts = np.isfinite(self.edges).sum(axis=1) + 1
        return np.asarray(1 + np.where(self.level_counts, self.level_counts, numeric_counts))

    def get_edges(self, index: int) -> Array:
        return np.asarray(self.edges[index, np.isfinite(self.edges[index])])

    def transform(self, X: Array) -> Array:
        check_arrays(vars(self), edges="float64 n k", level_counts="integer n")
        values, edges = X.take(self.column_indices, axis=1), self.edges.astype(X.dtype)
        if len(X) == 1:  # a call for each column would be most of the work
            bins = (edges <= values.T).sum(axis=1)[None]
        else:
            bins = np.empty(values.shape, np.intp)
            for j, row in enumerate(edges):
                bins[:, j] = row.searchsorted(values[:, j], "right")
        bins = np.where(self.level_counts, values, bins) + 1
        return np.where(np.isnan(values), 0, bins).astype(np.float32)

    def export(self, X: Tensor) -> Tensor:
        values, edges = (
            X.take(self.column_indices, axis=1),
            make_constant(self.edges.ravel(), X.dtype),
        )
        starts = np.arange(len(self.edges)) * MAX_EDGES
        position, step = make_constant(starts), (MAX_EDGES + 1) // 2
        while step:
            is_above = values >= edges.take(position + (step - 1), axis=0)
            position, step = position + is_above.astype(np.int64) * step, step // 2
        codes = where(
            make_constant(self.level_counts > 0), values, (position - starts).astype(X.dtype)
        )
        return where(values.isnan(), 0, codes + 1).astype(np.float32)


def compute_bin_edges(values: Array, max_bins: int) -> Array:
    """Return edges near the quantiles of `values`: each a short decimal between two neighbors."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    above = np.arange(1, len(distinct))
    if len(distinct) > max_bins:
        # A frequent value counts for one bin at most, so that the others keep their resolution.
        mass = np.minimum(counts, counts.sum() / max_bins).cumsum()
        quantiles = np.arange(1, max_bins) / max_bins * mass[-1]
        above = np.unique(mass.searchsorted(quantiles).clip(0, len(distinct) - 2)) + 1
    low, high = distinct[above - 1].astype(float), distinct[above].astype(float)
    edges = high.copy()
    finest = np.floor(np.log10((high - low) / 2))
    for exponent in (finest, finest + 1):
        scale, unit = 10 ** np.maximum(-exponent, 0), 10 ** np.maximum(exponent, 0)
        rounded = np.round((low + high) / 2 * scale / unit) * unit / scale
        stored = rounded.astype(values.dtype)
        edges = np.where((low < stored) & (stored < high), rounded, edges)
    return edges


def coarsen_edges(edges: Array, values: Array, max_bins: int) -> Array:
    """Return the subset of `edges` that is nearest to the quantiles of `values`."""
    bins = edges.searchsorted(values[~np.isnan(values)], "right").astype(float)
    return np.asarray(edges[np.ceil(compute_bin_edges(bins, max_bins)).astype(int) - 1])
