"""Wider intervals for rows with a missing value or with a level that training did not have.

Where validation had enough such rows, their residuals give a multiplier. Otherwise the interval
gets an extra variance: that of the change in the model's predictions when the value is withheld.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from evofit.onnx_export import Tensor, hstack
from evofit.preprocessing.encoding import export_find_indices, find_indices
from evofit.tables.encoded import FeatureKind, FeatureSpec
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

_MIN_ROWS = 20  # with and without a value, to compare their residuals
_MIN_Z_SCORE = 3.0

# From a feature's index to (background rows,) changes of the prediction when it is withheld.
type EffectFunction = Callable[[int], Array]


@dataclass
class UnseenValueScale:
    """One entry per column, for its first feature.

    Attributes:
        unknown_codes: a category's code for unseen levels; NaN for other features.
        multipliers: of the error scale of a row with no usable value; NaN if not measured.
        known_codes: (entry, sorted values) for numeric features that are read as codes.
    """

    feature_indices: Array = field(metadata=stored_as("features"))
    unknown_codes: Array = field(metadata=stored_as("unknown_codes"))
    multipliers: Array = field(metadata=stored_as("multipliers"))
    known_codes: list[tuple[int, Array]] = field(metadata=stored_as("known_codes"))

    @classmethod
    def fit(
        cls, specs: list[FeatureSpec], X: Array, deviations: Array, codes: dict[int, Array]
    ) -> UnseenValueScale:
        """Fit on out-of-fold rows and their (rows,) scaled absolute residuals.

        Args:
            X: encoded as each row's fold saw it: with unseen levels unknown, unseen codes NaN.
            codes: by feature index, the training values of numeric features that are codes.
        """
        first = np.unique([spec.column_index for spec in specs], return_index=True)[1].tolist()
        indices = [j for j in first if specs[j].kind not in (FeatureKind.WORD, FeatureKind.LENGTH)]
        unknown = np.array([specs[j].level_count - 1 for j in indices], float)
        unknown[unknown < 0] = np.nan
        known = [(entry, codes[j]) for entry, j in enumerate(indices) if j in codes]
        scale = cls(np.array(indices, np.intp), unknown, np.full(len(indices), np.nan), known)
        is_unseen, deviations = scale.find_unseen(X), deviations.copy()
        for entry in np.flatnonzero(is_unseen.sum(axis=0) >= _MIN_ROWS):
            unseen, seen = deviations[is_unseen[:, entry]], deviations[~is_unseen[:, entry]]
            scale.multipliers[entry] = 1.0
            if len(seen) >= _MIN_ROWS and seen.mean() > 0:
                error = deviations.std() * np.sqrt(1 / len(unseen) + 1 / len(seen))
                if unseen.mean() - seen.mean() > _MIN_Z_SCORE * error:
                    scale.multipliers[entry] = unseen.mean() / seen.mean()
                    # Columns that are missing together must not count twice.
                    deviations[is_unseen[:, entry]] /= scale.multipliers[entry]
        return scale

    def find_unseen(self, X: Array) -> Array:
        """Return a (rows, entries) mask of the missing values and unseen levels."""
        values = X.take(self.feature_indices, axis=1)
        is_unseen: Array = np.isnan(values) | (values == self.unknown_codes)
        for entry, codes in self.known_codes:
            indices = find_indices(codes, values[:, entry].astype(codes.dtype))
            is_unseen[:, entry] = indices == len(codes)
        return is_unseen

    def compute_multipliers(self, is_unseen: Array) -> Array:
        entries = np.flatnonzero(self.multipliers > 1)
        return np.asarray(np.exp(is_unseen[:, entries] @ np.log(self.multipliers[entries])))

    def compute_variances(self, is_unseen: Array, get_effects: EffectFunction) -> Array:
        """Return (rows,) extra variances. Effects are summed first, as they may be correlated."""
        entries = np.flatnonzero(is_unseen.any(axis=0) & np.isnan(self.multipliers))
        variances = np.zeros(len(is_unseen))
        if not len(entries):
            return variances
        effects = np.array([get_effects(j) for j in self.feature_indices[entries].tolist()])
        rows = np.flatnonzero(is_unseen[:, entries].any(axis=1))
        variances[rows] = np.square(is_unseen[rows][:, entries] @ effects).mean(axis=1)
        return variances

    def export(self, X: Tensor, get_effects: EffectFunction) -> tuple[Tensor, Tensor]:
        """Return the (rows,) multipliers and extra variances."""
        values = X.take(self.feature_indices, axis=1)
        unknown = np.nan_to_num(self.unknown_codes, nan=-np.inf)
        blocks, entries = [values.isnan() | values.equals(unknown)], np.arange(len(unknown))
        for position, (entry, codes) in enumerate(self.known_codes):
            found = export_find_indices(codes, values.take([entry], axis=1).astype(codes.dtype))
            blocks.append(found.equals(len(codes)))
            entries[entry] = len(unknown) + position
        is_unseen = hstack(blocks, float).take(entries, axis=1)
        logs = np.nan_to_num(np.log(self.multipliers))
        effects = np.array([get_effects(j) for j in self.feature_indices.tolist()])
        changes = is_unseen @ (effects * np.isnan(self.multipliers)[:, None])
        return (is_unseen * logs).sum(axis=1).exp(), (changes * changes).mean(axis=1)
