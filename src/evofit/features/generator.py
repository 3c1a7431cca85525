"""The protocol of a fitted table-wide feature generator, and the inputs of one."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from evofit.model_selection.validation import InnerFolds
from evofit.utils.arrays import Array

if TYPE_CHECKING:
    import pandas as pd


class IndexedMatrix(NamedTuple):
    """Row i is row `row_indices[i]` of `matrix`, which is a dense or sparse array."""

    matrix: Any
    row_indices: Array

    def take_rows(self, rows: Array | slice) -> IndexedMatrix:
        return IndexedMatrix(self.matrix, self.row_indices[rows])

    def multiply(self, weights: Array) -> Array:
        return np.asarray(self.matrix @ weights).take(self.row_indices, axis=0)

    def sum_by_row(self, values: Array) -> Array:
        """Sum `values`, shape (rows, outputs), by row of `matrix`."""
        sums = [np.bincount(self.row_indices, column, self.matrix.shape[0]) for column in values.T]
        return np.array(sums, np.float32).T


@dataclass
class FeatureBatch:
    """Rows in each form that a learner reads: encoded `values`, the user's `frame` if a learner
    needs it, and one matrix per text vectorizer."""

    values: Array
    frame: pd.DataFrame | None = None
    text_matrices: tuple[IndexedMatrix, ...] = ()

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Array | slice) -> FeatureBatch:
        frame = None if self.frame is None else self.frame.iloc[rows]
        matrices = tuple(matrix.take_rows(rows) for matrix in self.text_matrices)
        return FeatureBatch(self.values[rows], frame, matrices)

    def append_features(self, *features: Array) -> FeatureBatch:
        if not any(block.size for block in features):
            return self
        return replace(self, values=np.hstack([self.values, *features], dtype=self.values.dtype))


class Labels(NamedTuple):
    """What a supervised feature is fitted on: the indices `rows`, with their own inner folds."""

    rows: Array
    targets: Array
    weights: Array
    inner_folds: InnerFolds


class FeatureGenerator(Protocol):
    def generate_features(self, batch: FeatureBatch) -> Array:
        """Return float32 features of shape (rows, features)."""

    def select_features(self, features: Array, selection: tuple[int, ...]) -> Array:
        """Return the columns of `features` for a model with this selection of expressions."""

    def to_data(self) -> dict[str, Any]: ...
