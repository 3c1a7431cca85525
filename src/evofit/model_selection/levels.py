"""Category levels as a fold sees them.

The table's encoder knows a level if it occurs twice in all rows, so a level's code tells whether it
occurs in validation or later rows. Each fold therefore decides again, from its training rows alone.
"""

import numpy as np

from evofit.tables.encoded import FeatureSpec
from evofit.utils.arrays import Array

_MIN_LEVEL_COUNT = 2  # as in the encoder


def mask_rare_levels(specs: list[FeatureSpec], X_train: Array, X_valid: Array) -> None:
    """In place, give the unknown code to each level with fewer than two rows in `X_train`."""
    for j, spec in enumerate(specs):
        if spec.level_count:
            counts = np.bincount(X_train[:, j].astype(np.intp), minlength=spec.level_count)
            is_rare = counts < _MIN_LEVEL_COUNT
            for X in (X_train, X_valid) if is_rare[:-1].any() else ():
                X[is_rare[X[:, j].astype(np.intp)], j] = spec.level_count - 1
