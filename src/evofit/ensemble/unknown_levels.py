"""Predict for an unknown category level by averaging over the known levels.

A learner that had no unknown level in training cannot do so: a tree sends the row down one branch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from evofit.onnx_export import Tensor, hstack, make_constant, where
from evofit.preprocessing.preprocessor import MAX_ONE_HOT_LEVELS
from evofit.tables.encoded import FeatureSpec
from evofit.utils.arrays import Array, make_rng
from evofit.utils.serialization import stored_as

_SEED_LABEL = "unknown levels"
_DRAW_COUNT = 16
_MIN_ROWS_TO_LEARN = 10  # with this many unknown training rows, learners handle the code


@dataclass
class UnknownLevelMarginalizer:
    """`draws` (draws, features) replace `unknown_codes` in the features at `feature_indices`."""

    feature_indices: Array = field(metadata=stored_as("columns"))
    unknown_codes: Array = field(metadata=stored_as("unknown"))
    draws: Array = field(metadata=stored_as("draws"))

    @classmethod
    def fit(cls, X: Array, feature_specs: list[FeatureSpec]) -> UnknownLevelMarginalizer:
        indices, draws, rng = [], [], make_rng(0, _SEED_LABEL)
        for j, spec in enumerate(feature_specs):
            # A feature with more levels is target-encoded, which maps unknown to the mean.
            if 2 < spec.level_count <= MAX_ONE_HOT_LEVELS + 1:
                counts = np.bincount(X[:, j].astype(np.intp), minlength=spec.level_count)
                if counts[-1] < _MIN_ROWS_TO_LEARN:
                    positions = (np.arange(_DRAW_COUNT) + 0.5) / _DRAW_COUNT * counts[:-1].sum()
                    indices.append(j)
                    draws.append(rng.permutation(counts[:-1].cumsum().searchsorted(positions)))
        codes = np.array([feature_specs[j].level_count - 1 for j in indices], np.intp)
        draw_matrix = np.array(draws, np.intp).reshape(-1, _DRAW_COUNT).T
        return cls(np.array(indices, np.intp), codes, draw_matrix)

    def predict_marginal(self, X: Array, predict: Callable[[Array, Array | slice], Array]) -> Array:
        """`predict` takes encoded values, and the indices of the rows of `X` that they replace."""
        columns, draw_count = self.feature_indices, len(self.draws)
        is_unknown = X.take(columns, axis=1) == self.unknown_codes
        predicted = predict(X, slice(None))
        affected = np.flatnonzero(is_unknown.any(axis=1))
        step = max(len(X) // draw_count, 16)
        for rows in (affected[i : i + step] for i in range(0, len(affected), step)):
            repeated = np.tile(rows, draw_count)
            filled, drawn = X[repeated], self.draws.repeat(len(rows), axis=0)
            filled[:, columns] = np.where(is_unknown[repeated], drawn, filled[:, columns])
            outputs = predict(filled, repeated)
            # `mean` sums in another order for one row, which would break monotonic constraints.
            predicted[rows] = sum(outputs.reshape(draw_count, len(rows), -1)) / len(self.draws)
        return predicted

    def export(self, X: Tensor, width: int, predict: Callable[[Tensor], Tensor]) -> Tensor:
        """Append the substituted rows to `X` (rows, `width`), so that `predict` runs once."""
        if not len(columns := self.feature_indices):
            return predict(X)
        codes, draws = np.full(width, -np.inf, X.dtype), np.zeros((len(self.draws), width), X.dtype)
        codes[columns], draws[:, columns] = self.unknown_codes, self.draws
        affected = X.equals(codes).any(axis=1).flatnonzero()
        rows = X.take(affected, axis=0).expand_dims(1)
        filled = where(rows.equals(codes), draws, rows).apply("Flatten", axis=2)
        outputs = predict(hstack([X, filled], axis=0))
        ranks = make_constant(0).apply("Range", affected.get_length().reshape(), 1)
        indices = X.get_length() + np.arange(len(draws)) + len(draws) * ranks.expand_dims(1)
        means = outputs.take(indices, axis=0).mean(axis=1)
        direct = outputs.slice(0, X.get_length(), axis=0)
        return direct.apply("ScatterND", affected.expand_dims(1), means)
