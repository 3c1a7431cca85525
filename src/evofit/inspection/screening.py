"""Each column's effect on the background, by which a wide row's minor columns are pooled."""

from typing import NamedTuple

import numpy as np

from evofit.inspection.background import BackgroundMasker
from evofit.utils.arrays import Array

_BASE_ROW_COUNT = 2


class ColumnEffects(NamedTuple):
    """Per (column, output), from setting the column to its extremes in a few background rows.

    Attributes:
        sizes: the mean absolute change; infinite for a constant column, whose effect is unknown.
        slopes: the change per unit of a numeric column; 0 for any other.
    """

    sizes: Array
    slopes: Array


def measure_column_effects(
    masker: BackgroundMasker, reference: Array, batch_size: int
) -> ColumnEffects:
    """`masker` has the background as its rows too, and `reference` is their predictions."""
    keys, is_numeric = masker.get_column_keys()
    keys = np.nan_to_num(keys[: len(reference)])
    columns = np.flatnonzero(masker.find_differences()[0].any(axis=0))
    bases = np.linspace(0, len(reference) - 1, 2 + _BASE_ROW_COUNT).astype(np.intp)[1:-1]
    extremes = np.array([keys.argmin(axis=0), keys.argmax(axis=0)])[:, columns]
    rows, donors, masked = (
        x.ravel() for x in np.broadcast_arrays(bases[:, None, None], extremes, columns)
    )
    predicted = np.empty((len(rows), reference.shape[1]))
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        keep = masked[batch, None] != np.arange(keys.shape[1])
        predicted[batch] = masker.predict_masked(rows[batch], donors[batch], keep)
    changes = (predicted - reference[rows]).reshape(len(bases), 2, len(columns), reference.shape[1])
    sizes = np.full((keys.shape[1], reference.shape[1]), np.inf)
    sizes[columns], slopes = np.abs(changes).mean(axis=(0, 1)), np.zeros_like(sizes)
    ranges = np.ptp(keys[:, columns], axis=0)
    ranges = np.where(is_numeric[columns] & (ranges > 0), ranges, np.inf)
    slopes[columns] = (changes[:, 1] - changes[:, 0]).mean(axis=0) / ranges[:, None]
    return ColumnEffects(sizes, slopes)
