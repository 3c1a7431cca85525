"""Build the validation plan from `cv`, the groups, the duplicates and the times."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from evofit.model_selection import temporal
from evofit.model_selection.sampling import SamplingPlan
from evofit.model_selection.validation import SplitList, ValidationPlan, partition_ranks
from evofit.utils.arrays import Array, make_rng, sample_indices
from evofit.utils.errors import EvofitError, check_count

HOLDOUT_PARTITION_COUNT, MIN_ROWS_FOR_HOLDOUT = 5, 50
MAX_OOF_VALUES = 60_000  # rows × outputs kept per candidate; more would not change the weights
_SAMPLE_SEED_LABEL = "kept"
_MIN_GROUPS_FOR_HOLDOUT = 20
_DEFAULT_WINDOW_COUNT = 4


def is_splitter(cv: Any) -> bool:
    """Return whether `cv` supplies its own splits. An invalid `cv` raises `EvofitError`."""
    if cv is None or (isinstance(cv, str) and cv == "time"):
        return False
    if isinstance(cv, Integral):
        check_count("cv", cv, 2)
        return False
    if isinstance(cv, str) or not (hasattr(cv, "split") or hasattr(cv, "__iter__")):
        raise EvofitError(
            f'cv must be a number of folds, "time", a splitter or a list of splits; got {cv!r}.'
        )
    return True


def resolve_user_splits(
    cv: Any, frame: pd.DataFrame, y: Array, groups: Array | None, order: Array | None
) -> SplitList:
    """Return `cv`'s splits as indices into `frame`. A splitter sees the rows in time `order`."""
    rows = np.arange(len(frame))
    if hasattr(cv, "split"):
        if order is not None:
            rows, frame, y = order, frame.iloc[order], y[order]
        cv = cv.split(frame, y, None if groups is None else groups[rows])
    return [(rows[train], rows[valid]) for train, valid in cv]


def reindex_splits(splits: SplitList, used_rows: Array, row_count: int) -> SplitList:
    """Convert indices into a table of `row_count` rows to indices into `used_rows`."""
    indices = np.full(row_count, -1)
    indices[used_rows] = np.arange(len(used_rows))
    pairs = [[np.unique(x[x >= 0]) for x in (indices[a], indices[b])] for a, b in splits]
    return [(train, valid) for train, valid in pairs]


def make_validation_plan(
    cv: int | SplitList | None,
    sampling: SamplingPlan,
    strata: Array,
    *,
    groups: Array | None = None,
    duplicates: Array | None = None,
    times: Array | None = None,
    seed: int,
) -> ValidationPlan:
    """`cv` is a fold count or fixed splits. Ascending (rows,) `times` select time splits."""
    group_ids = duplicates if groups is None else groups
    group_count = len(strata) if group_ids is None else len(np.unique(group_ids))
    if group_count < 2:
        unit = "rows" if groups is None else "groups"
        raise EvofitError(f"Cross-validation requires at least 2 {unit}; got 1 sample.")
    splits, time_ranks = None, None
    if isinstance(cv, list):
        splits = _validate_splits(cv, groups, duplicates)
        if all(train.max() < valid.min() for train, valid in splits):
            times = np.arange(len(strata)) if times is None else times
            time_ranks = temporal.compute_time_ranks(times, group_ids)
    elif times is not None:
        time_ranks = temporal.compute_time_ranks(times, group_ids)
        window_count = cv or min(sampling.fold_count, _DEFAULT_WINDOW_COUNT)
        windows = temporal.make_expanding_windows(time_ranks, strata, window_count)
        splits = _drop_empty_splits(
            [temporal.separate_groups(*x, group_ids, seed) for x in windows]
        )
    if splits is not None:
        counts = [len(splits)] * 2
    else:
        counts = [
            min(int(cv if isinstance(cv, Integral) else x), group_count) for x in sampling[1:]
        ]
    is_grouped = groups is not None
    plan = ValidationPlan(seed, strata, group_ids, is_grouped, time_ranks, counts[0], counts[1])
    plan.fixed_splits = splits
    validation_rows = plan.list_validation_rows()
    plan.oof_indices = sample_oof_indices(plan, validation_rows)
    plan.holdout_mask = np.zeros(len(strata), bool)
    if len(plan.oof_indices) >= MIN_ROWS_FOR_HOLDOUT:
        plan.holdout_mask[_select_holdout_rows(plan, validation_rows)] = True
    return plan


def sample_oof_indices(plan: ValidationPlan, validation_rows: Array) -> Array:
    max_count = plan.scale_sample_size(max(MAX_OOF_VALUES // (plan.strata.max() + 1), 2000))
    rng = make_rng(plan.seed, _SAMPLE_SEED_LABEL)
    return np.asarray(validation_rows[sample_indices(len(validation_rows), max_count, rng)])


def _validate_splits(
    splits: SplitList, groups: Array | None, duplicates: Array | None
) -> SplitList:
    for train, valid in splits:
        if np.intersect1d(train, valid, assume_unique=True).size:
            raise EvofitError("cv gives a split whose training and validation rows overlap.")
        if groups is not None and np.intersect1d(groups[train], groups[valid]).size:
            raise EvofitError(
                "cv puts rows of one group on both sides of a split. Use a group splitter, or "
                "omit cv."
            )
    if duplicates is not None:
        splits = [(temporal.purge_groups(*split, duplicates), split[1]) for split in splits]
    return _drop_empty_splits(splits)


def _drop_empty_splits(splits: SplitList) -> SplitList:
    if splits := [(train, valid) for train, valid in splits if len(train) and len(valid)]:
        return splits
    raise EvofitError("cv gives no split with rows on both sides.")


def _select_holdout_rows(plan: ValidationPlan, rows: Array) -> Array:
    """Return a fifth of the validation `rows`, leaving every fold some for early stopping."""
    folds = [plan.get_fold_indices(fold)[1] for fold in range(plan.fold_count)]
    count, ranks = HOLDOUT_PARTITION_COUNT, plan.time_ranks
    if ranks is not None:
        # The end of every window, because a single period says little about the next.
        ends = [temporal.select_window_end(x, ranks, plan.strata, 1 - 1 / count) for x in folds]
        return np.concatenate(ends)
    ranks = plan.group_ranks[rows]
    holdout = rows[partition_ranks(ranks, count) == count - 1]
    is_balanced = max(np.isin(valid, holdout).mean() for valid in folds) < 2 / 3
    if not plan.is_grouped or (len(np.unique(ranks)) >= _MIN_GROUPS_FOR_HOLDOUT and is_balanced):
        return np.asarray(holdout)
    return np.asarray(rows[partition_ranks(plan.row_ranks[rows], count) == 0])
