"""Scale a fit to its budget: how many rows to use, and how many folds."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from evofit.tables.cells import cast_to_float, factorize_strings
from evofit.utils.arrays import Array, make_rng, sample_indices

_ROWS_SEED_LABEL = "rows"
_STARTUP_SECONDS = 1.0  # to prepare the table, and to load the libraries and kernels
_MIN_ROWS_PER_CLASS = 20
# In all validation folds together. A fifth of them are holdout rows.
_MIN_VALIDATION_ROWS, _MAX_VALIDATION_ROWS, _MIN_MINORITY_ROWS = 800, 30_000, 350


class SamplingPlan(NamedTuple):
    """It depends on the budget and the cores, so a resumed run keeps the one that it began with."""

    row_count: int
    partition_count: int
    fold_count: int  # how many of the partitions are used for validation


def plan_sampling(
    frame: pd.DataFrame, strata: Array, time_limit: float | None, core_count: float
) -> SamplingPlan:
    rows, counts = len(strata), np.bincount(strata)
    if time_limit is not None:
        # Under 4 s, fixed costs leave a smaller fraction for preparing rows.
        seconds = 0.15 * time_limit * min(time_limit / 4, 1)
        rows = min(rows, max(2000, int(seconds / _estimate_seconds_per_row(frame))))
    # Core-seconds per unit of work. Many folds pay only if many candidates still fit the budget.
    core_seconds = max((time_limit or 60) - _STARTUP_SECONDS, 0.3) * core_count
    work = rows * (min(frame.shape[1], 300) + 20) * max(len(counts) - 1, 1) ** 0.7 * 1e-6
    ratio, minority_rows = core_seconds / work, rows * (1 - counts.max() / counts.sum())
    # On few rows, the rows that a fold leaves out cost accuracy. On many, more candidates pay more.
    levels = [(1200, 10), (400, 8), (50 if rows < 2000 else 170, 6)] if rows < 5000 else []
    for min_ratio, fold_count in (*levels, (22, 4)):
        if ratio > min_ratio:
            return SamplingPlan(rows, fold_count, fold_count)
    # With less time, only some partitions are validated, if they hold enough rows.
    for fold_count, min_partitions, max_ratio in ((1, 6, 4), (2, 7, math.inf)):
        partition_count = max(min_partitions, fold_count * rows // _MAX_VALIDATION_ROWS)
        fraction = fold_count / partition_count
        lacks_minority = 0 < fraction * minority_rows < _MIN_MINORITY_ROWS
        if ratio <= max_ratio and fraction * rows >= _MIN_VALIDATION_ROWS and not lacks_minority:
            return SamplingPlan(rows, partition_count, fold_count)
    return SamplingPlan(rows, 4, 4)


def _estimate_seconds_per_row(frame: pd.DataFrame) -> float:
    """Estimate the time to infer types and encode one row. Distinct strings cost the most."""
    is_numeric = np.array([dtype.kind in "iufb" for dtype in frame.dtypes])
    seconds = 3e-8 * float(is_numeric.sum())
    for _, cells in frame.iloc[:: max(1, len(frame) // 200), ~is_numeric].items():
        if cells.dtype.kind == "M" or cast_to_float(cells) is not None:
            seconds += 1.5e-7
            continue
        strings = factorize_strings(cells)[1]
        is_varied = len(strings) > 0.9 * len(cells)
        seconds += 4e-6 + 2e-7 * sum(map(len, strings)) / len(strings) if is_varied else 2e-7
    return seconds


def sample_rows(strata: Array, count: int, is_temporal: bool, seed: int) -> Array:
    """Return a sample that includes every class, or the last `count` rows if `is_temporal`."""
    total = len(strata)
    if count >= total or is_temporal:
        return np.arange(max(total - count, 0), total)
    is_sampled = np.zeros(total, bool)
    is_sampled[sample_indices(total, count, make_rng(seed, _ROWS_SEED_LABEL))] = True
    is_rare = np.bincount(strata)[strata] <= _MIN_ROWS_PER_CLASS * total / count
    rank_in_class = np.asarray(pd.Series(strata).groupby(strata).cumcount())
    return np.flatnonzero(is_sampled | is_rare & (rank_in_class < _MIN_ROWS_PER_CLASS))
