"""Expanding-window splits for rows in time order, and the features that only index time."""

import math
from itertools import combinations, pairwise

import numpy as np

from evofit.model_selection.validation import SplitList, ValidationPlan
from evofit.tables.encoded import FeatureKind, FeatureSpec
from evofit.utils.arrays import Array, make_rng
from evofit.utils.errors import EvofitError

DAYS_PER_YEAR = 365.25
PERIOD_COUNT = 4  # blocks of validation rows that count as independent evidence
_GROUP_SEED_LABEL = "held groups"
_MAX_SERIES_ROWS, _MAX_KEY_CANDIDATES = 50_000, 12
_MIN_UNIQUE_FRACTION = 0.95  # of the rows, that no other row shares a series and a time with
_MIN_ROWS_PER_SERIES, _MIN_CYCLE_DATES = 4, 14
_MIN_NUMERIC_KEY_DENSITY = 0.5  # of all pairs of a value and a time, so that a quantity is no key


def compute_time_ranks(times: Array, group_ids: Array | None) -> Array:
    """Return (rows,) dense ranks of ascending `times`. Consecutive groups get one rank each."""
    is_new = np.append(False, times[1:] != times[:-1])
    if group_ids is not None:
        rows, last_rows = np.arange(len(times)), np.zeros(group_ids.max() + 1, np.intp)
        last_rows[group_ids] = rows
        are_groups_closed = np.maximum.accumulate(last_rows[group_ids]) == rows
        merged = np.cumsum(is_new & np.roll(are_groups_closed, 1))
        if np.bincount(merged).max() <= len(rows) / 2 and merged[-1] >= group_ids.max() // 4:
            return merged
    return np.cumsum(is_new)


def make_expanding_windows(time_ranks: Array, strata: Array, count: int) -> SplitList:
    """Return `count` windows over the last 40% of the rows (20% for one), trained on all before."""
    if not time_ranks[-1]:
        raise EvofitError("Time splits require at least two different times; got 1.")
    fractions = [0.8] if count == 1 else np.linspace(0.6, 1, count, endpoint=False)
    starts = np.unique([max(_find_time_rank(time_ranks, strata, x), 1) for x in fractions])
    edges = np.append(time_ranks.searchsorted(starts), len(time_ranks))
    return [(np.arange(start), np.arange(start, end)) for start, end in pairwise(edges)]


def _find_time_rank(time_ranks: Array, strata: Array, fraction: float) -> int:
    """Return the rank at `fraction` of the rows, or of the rare classes' rows if that is lower."""
    minority = time_ranks[strata != np.bincount(strata).argmax()]
    rare = minority if 0 < len(minority) < 0.1 * len(time_ranks) else time_ranks
    return int(min(ranks[int(fraction * len(ranks))] for ranks in (time_ranks, rare)))


def purge_groups(train: Array, valid: Array, group_ids: Array) -> Array:
    """Return `train` without the groups that occur in `valid`."""
    return np.asarray(train[~np.isin(group_ids[train], group_ids[valid])])


def separate_groups(
    train: Array, valid: Array, group_ids: Array | None, seed: int
) -> tuple[Array, Array]:
    """Return the window with no group on both sides."""
    if group_ids is None:
        return train, valid
    if len(purge_groups(train, valid, group_ids)) < len(train) / 2:
        # The groups persist over time, as stores do, so validate on a quarter of them.
        rng = make_rng(seed, _GROUP_SEED_LABEL, len(train))
        present = rng.permutation(np.unique(group_ids[valid]))
        valid = valid[np.isin(group_ids[valid], present[: max(1, len(present) // 4)])]
    return purge_groups(train, valid, group_ids), valid


def select_window_end(window: Array, time_ranks: Array, strata: Array, fraction: float) -> Array:
    """Return the rows of `window` after the first `fraction`, keeping times whole if possible."""
    ranks = time_ranks[window]
    end = window[ranks >= _find_time_rank(ranks, strata[window], fraction)]
    return end if len(end) < 2 / 3 * len(window) else window[math.ceil(fraction * len(window)) :]


def find_time_index_features(X: Array, specs: list[FeatureSpec], plan: ValidationPlan) -> set[int]:
    """Return the features for which most validation rows lie outside the training range."""
    last_fold = plan.get_fold_indices(plan.fold_count - 1)
    train, valid = (X[rows[:: 1 + len(rows) // 2000]] for rows in last_fold)
    outside = ((valid > np.fmax.reduce(train)) | (valid < np.fmin.reduce(train))).mean(axis=0)
    indices = {j for j in np.flatnonzero(outside > 0.5).tolist() if not specs[j].level_count}
    return indices if (time := find_time_feature(X, specs)) is None else indices | {time}


def find_incomplete_cycles(X: Array, specs: list[FeatureSpec], time_indices: set[int]) -> set[int]:
    """Return the days of the year and of the month, of time indices that span less than a year.

    Each of their values then identifies a few dates, and recurs only with another meaning. So do
    the weekdays and the days of the month of an index with few dates, such as monthly snapshots.
    """
    dates = [j for j in time_indices if specs[j].kind == FeatureKind.INSTANT]
    sparse = {
        specs[j].column_index for j in dates if len(np.unique(X[:, j] // 1)) < _MIN_CYCLE_DATES
    }
    spans = {specs[j].column_index: np.nanmax(X[:, j]) - np.nanmin(X[:, j]) for j in dates}
    return {
        j
        for j, spec in enumerate(specs)
        if spec.kind in (FeatureKind.DAY_OF_YEAR, FeatureKind.DAY_OF_MONTH)
        and spans.get(spec.column_index, np.inf) < DAYS_PER_YEAR - 7
    } | {
        j
        for j, spec in enumerate(specs)
        if spec.kind in (FeatureKind.CATEGORY, FeatureKind.DAY_OF_MONTH)
        and spec.column_index in sparse
    }


def find_time_feature(X: Array, specs: list[FeatureSpec]) -> int | None:
    """Return the date, or else the finest number, that never decreases over rows in time order."""
    scores = {}
    for j, spec in enumerate(specs):
        if spec.kind in (FeatureKind.INSTANT, FeatureKind.NUMBER):
            values = X[:: 1 + len(X) // _MAX_SERIES_ROWS, j]
            steps = np.diff(values[~np.isnan(values)])
            if len(steps) > len(values) / 2 and steps.min() >= 0 and steps.any():
                scores[j] = spec.kind == FeatureKind.INSTANT, np.count_nonzero(steps)
    return max(scores, key=scores.__getitem__, default=None)


def find_series_keys(X: Array, specs: list[FeatureSpec], time_ranks: Array) -> list[int] | None:
    """Return the one or two features that identify a series with at most one row per time.

    The list is empty if the table is a single series, and None if it is not made of series.
    """
    X, times = X[-_MAX_SERIES_ROWS:], time_ranks[-_MAX_SERIES_ROWS:].astype(np.int64)
    time_count = len(np.unique(times))
    if time_count >= _MIN_UNIQUE_FRACTION * len(times):
        return []
    dates = {spec.column_index for spec in specs if spec.kind == FeatureKind.INSTANT}
    max_count = len(X) / min(_MIN_ROWS_PER_SERIES, max(time_count - 1, 2))
    keys = {}
    for j, spec in enumerate(specs):
        is_number = spec.kind == FeatureKind.NUMBER and not (X[:100, j] % 1).any()
        if is_number or (spec.kind == FeatureKind.CATEGORY and spec.column_index not in dates):
            codes = np.unique(X[:, j], return_inverse=True)[1]
            count = int(codes.max()) + 1
            is_dense = len(np.unique(times * count + codes)) >= (
                _MIN_NUMERIC_KEY_DENSITY * count * time_count
            )
            if 1 < count <= max_count and (is_dense or not is_number):
                keys[j] = count, codes
    ranked = sorted(keys, key=lambda j: keys[j][0])
    pairs = combinations(ranked[-_MAX_KEY_CANDIDATES:], 2)
    for indices in (*([j] for j in ranked), *map(list, pairs)):
        series = np.zeros(len(X), np.int64)
        for j in indices:
            series = series * keys[j][0] + keys[j][1]
        series = np.unique(series, return_inverse=True)[1]
        unique_count = len(np.unique(times * (series.max() + 1) + series))
        if series.max() < max_count and unique_count >= _MIN_UNIQUE_FRACTION * len(X):
            return indices
    return None


def list_distant_rows(plan: ValidationPlan) -> Array:
    """Return the later folds' validation rows, which the first fold's models also predict."""
    if not plan.is_temporal or plan.is_grouped or plan.fold_count < 2:
        return np.empty(0, np.intp)
    first, *later = (plan.get_fold_indices(fold) for fold in range(plan.fold_count))
    rows = np.unique(np.concatenate([valid for _, valid in later]))
    return np.asarray(rows[rows > first[0].max(initial=-1)])
