"""Make the models invariant to index features: absolute time and identifiers."""

from dataclasses import dataclass, field

import numpy as np

from evofit.onnx_export import Tensor, where
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

_MAX_RELATIVE_SPREAD = 0.8  # of a difference of two times; independent times give more than 1
_MIN_SPAN_DAYS, _MIN_DISTINCT_DAYS = 2, 20  # for the hour and the weekend to be representative


@dataclass
class IndexFeatures:
    """An index feature is an anchor, which is not scored, or is scored relative to its anchor.

    So the delay between two dates counts, and neither date does. All shapes are (n_features,).

    Attributes:
        is_index: whether the feature is an index feature.
        anchors: the index of its anchor; its own index for an anchor or an ordinary feature.
        low, median, high: statistics of the training values; 0 for an ordinary feature.
    """

    is_index: Array = field(metadata=stored_as("is_index"))
    anchors: Array = field(metadata=stored_as("anchors"))
    low: Array = field(metadata=stored_as("low"))
    median: Array = field(metadata=stored_as("median"))
    high: Array = field(metadata=stored_as("high"))

    @classmethod
    def fit(cls, matrix: Array, kinds: Array) -> IndexFeatures:
        """`kinds` is `InputEncoder.feature_kinds`. A date's hour and weekend follow its day."""
        is_index, anchors = np.isin(kinds, ("time", "label")), np.arange(len(kinds))
        sample = matrix[:: 1 + len(matrix) // 5000]
        for j in np.flatnonzero(kinds == "hour"):
            days = sample[~np.isnan(sample[:, j - 1]), j - 1]
            is_index[j] = not len(days) or np.ptp(days) < _MIN_SPAN_DAYS
            is_index[j + 1] = len(np.unique(np.floor(days))) < _MIN_DISTINCT_DAYS
        times = sorted(np.flatnonzero(kinds == "time"), key=lambda j: np.isnan(sample[:, j]).sum())
        candidates: list[int] = []
        for j in times:
            spreads = [_compute_relative_spread(sample[:, j], sample[:, k]) for k in candidates]
            if min(spreads, default=1) < _MAX_RELATIVE_SPREAD:
                anchors[j] = candidates[np.argmin(spreads)]
            else:
                candidates.append(int(j))
        statistics = np.zeros((3, len(kinds)))
        for j in np.flatnonzero(is_index):
            if len(values := matrix[~np.isnan(matrix[:, j]), j]):
                statistics[:, j] = np.quantile(values, [0, 0.5, 1])
        return cls(is_index, anchors, *statistics)

    @classmethod
    def make_empty(cls, feature_count: int) -> IndexFeatures:
        zeros = np.zeros(feature_count)
        return cls(zeros.astype(bool), np.arange(feature_count), zeros, zeros, zeros)

    @property
    def scored_mask(self) -> Array:
        return np.asarray(~self.is_index | (self.anchors != np.arange(len(self.anchors))))

    def center_rows[T: (Array, Tensor)](self, rows: T) -> T:
        """Move each anchor to its training median, and its dependent features along with it."""
        if not self.is_index.any():
            return rows
        anchors = rows.take(self.anchors, axis=1) * self.is_index
        result: T = rows - anchors + self.median[self.anchors]
        return result

    def propagate_missing[T: (Array, Tensor)](self, missing: T) -> T:
        """Return the missing value mask of the centred rows."""
        return missing | missing.take(self.anchors, axis=1) if self.is_index.any() else missing

    def compute_shifts(self, matrix: Array) -> Array:
        """Return what must be subtracted from `matrix` to move it into the training period."""
        excess = (matrix - matrix.clip(self.low, self.high)) * self.is_index
        first, second = excess[:, self.anchors], excess[:, self._get_substitutes()]
        return np.asarray(np.nan_to_num(np.where(np.isnan(first), second, first)))

    def export_shifts(self, matrix: Tensor) -> Tensor:
        excess = (matrix - matrix.clip(self.low, self.high)) * self.is_index
        first, second = (excess.take(j, axis=1) for j in (self.anchors, self._get_substitutes()))
        shifts = where(first.isnan(), second, first)
        return where(shifts.isnan(), 0, shifts)

    def _get_substitutes(self) -> Array:
        """Return, per feature, the feature that gives the time if its anchor is missing."""
        substitutes = np.arange(len(self.anchors))
        dependents = np.flatnonzero(self.anchors != substitutes)
        substitutes[self.anchors[dependents]] = dependents
        return np.asarray(substitutes[self.anchors])


def _compute_relative_spread(first: Array, second: Array) -> float:
    """Return the interdecile range of the difference, relative to the larger one of the terms."""
    rows = np.column_stack([first - second, first, second])
    if len(rows := rows[~np.isnan(rows[:, 0])]) < 10:
        return 1.0
    spreads = np.ptp(np.quantile(rows, [0.1, 0.9], axis=0), axis=0)
    return float(spreads[0] / spreads[1:].max()) if spreads[1:].any() else 1.0
