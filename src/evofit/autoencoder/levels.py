"""Predict the level of a category that has too many levels for one-hot features."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

_MAX_PREDICTORS, _MAX_PAIRS = 8, 2000
_MIN_STRENGTH = 0.1  # the fraction of a predictor's dissimilarity that the level must explain
_BLOCK_CELL_COUNT = 1_000_000


@dataclass
class LevelClassifier:
    """Naive Bayes with one prototype per level, on the most informative other columns.

    Its input is a matrix with one value per column: a number, or a level's index; NaN if missing.

    Attributes:
        counts: (n_levels,), the training rows of each level.
        predictors, is_categorical: (n_predictors,), column indices and their kinds.
        prototypes: (n_levels, n_predictors), each level's median number or most frequent level.
        parameters: (n_predictors,), a number's variance within a level, or the log likelihood
            ratio of matching a category.
    """

    counts: Array = field(metadata=stored_as("counts"))
    predictors: Array = field(metadata=stored_as("predictors"))
    is_categorical: Array = field(metadata=stored_as("is_categorical"))
    prototypes: Array = field(metadata=stored_as("prototypes"))
    parameters: Array = field(metadata=stored_as("parameters"))

    @classmethod
    def fit(cls, values: Array, is_categorical: Array, target: int) -> LevelClassifier:
        rows = np.flatnonzero(~np.isnan(values[:, target]))
        rows = rows[values[rows, target].argsort(kind="stable")]
        levels = values[rows, target].astype(int)
        # Pairs of rows that share a level are compared with pairs that mostly do not.
        starts = np.flatnonzero(np.diff(levels) == 0)
        starts = starts[:: 1 + len(starts) // _MAX_PAIRS]
        first, second = values[rows[starts]], values[rows[starts + 1]]
        within = _compute_dissimilarity(first, second, is_categorical)
        between = _compute_dissimilarity(
            first, np.roll(second, len(second) // 3, 0), is_categorical
        )
        ratios = np.divide(within, between, out=np.ones_like(within), where=between > 0)
        ratios[target] = 1
        predictors = ratios.argsort(kind="stable")[:_MAX_PREDICTORS]
        predictors = predictors[ratios[predictors] < 1 - _MIN_STRENGTH]
        kinds, ratios = is_categorical[predictors], ratios[predictors].clip(1e-6)
        match_rate = np.where(kinds, 1 - between[predictors], 1).clip(1e-6)
        log_ratios = np.log1p((1 / ratios - 1) / match_rate)
        variances = (ratios * between[predictors]) ** 2 * np.pi / 4  # for a normal distribution
        counts = np.bincount(levels)
        prototypes = np.empty((len(counts), len(predictors)))
        for column, j in zip(prototypes.T, predictors, strict=True):
            column[:] = _compute_prototypes(levels, values[rows, j], is_categorical[j])
        return cls(counts, predictors, kinds, prototypes, np.where(kinds, log_ratios, variances))

    def predict(self, values: Array) -> Array:
        """Return the index of each row's most probable level."""
        size = max(1, _BLOCK_CELL_COUNT // len(self.counts))
        blocks = np.split(values[:, self.predictors], range(size, len(values), size))
        return np.concat([self._compute_log_posteriors(block).argmax(axis=1) for block in blocks])

    def _compute_log_posteriors(self, values: Array) -> Array:
        total = np.tile(np.log(self.counts), (len(values), 1))
        for j, parameter in enumerate(self.parameters):
            differences = values[:, j, None] - self.prototypes[:, j]
            if self.is_categorical[j]:
                total += parameter * (differences == 0)
                continue
            # Student's t with 3 degrees of freedom. A level with no prototype gets the mean loss.
            losses = 2 * np.log1p(differences**2 / (3 * parameter * (1 + 1 / self.counts)))
            is_known = ~np.isnan(losses)
            means = np.nansum(losses, axis=1) / np.maximum(is_known.sum(axis=1), 1)
            total -= np.where(is_known, losses, means[:, None])
        return total


def _compute_dissimilarity(first: Array, second: Array, is_categorical: Array) -> Array:
    """Return each column's mean absolute difference, or mismatch rate; 0 with under 10 pairs."""
    differences = np.abs(first - second)
    differences = np.where(is_categorical, np.sign(differences), differences)
    counts = (~np.isnan(differences)).sum(axis=0)
    return np.asarray(np.nansum(differences, axis=0) / np.maximum(counts, 1) * (counts >= 10))


def _compute_prototypes(levels: Array, values: Array, is_categorical: bool) -> Array:
    """Return each level's mode or median of `values`, or NaN if all of them are missing."""
    groups = pd.Series(values).groupby(levels)
    prototypes = np.full(levels.max() + 1, np.nan)
    if is_categorical:
        modes = groups.value_counts().index.to_frame().drop_duplicates(0).to_numpy()
        prototypes[modes[:, 0].astype(int)] = modes[:, 1]
    else:
        prototypes[np.unique(levels)] = groups.median()
    return prototypes
