"""The validation plan. Every split derives from it, so all respect groups, duplicates and time."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from evofit.utils.arrays import Array, Rng, make_rng
from evofit.utils.serialization import deserialize_fields, serialize_fields, stored_as

type SplitList = list[tuple[Array, Array]]  # training and validation row indices

HOLDOUT_ROLE = 2  # of a validation row; 0 and 1 are the two halves of early stopping
_INNER_SEED_LABEL, _FOLD_SEED_LABEL = "inner splits", "folds"
_INNER_FOLD_COUNT, _TIME_BLOCK_COUNT = 5, 20
_MIN_HALF_FRACTION = 0.2
_MIN_MINORITY_ROWS = 400  # outside the majority class, for losses to be comparable


def draw_stratified_ranks(strata: Array, group_ids: Array | None, rng: Rng) -> Array:
    """Return (rows,) random ranks in [0, 1), equal within a group and uniform within a stratum."""
    if group_ids is not None:
        # A group's stratum is its rarest class, so that rare classes reach every fold.
        order = np.bincount(strata)[strata].argsort(kind="stable")
        _, first, inverse = np.unique(group_ids[order], return_index=True, return_inverse=True)
        ranks = np.empty(len(group_ids))
        ranks[order] = draw_stratified_ranks(strata[order[first]], None, rng)[inverse]
        return ranks
    order = rng.permutation(len(strata))
    order = order[strata[order].astype(np.int16).argsort(kind="stable")]
    counts, stratum = np.bincount(strata), strata[order]
    positions = np.arange(len(strata)) - (counts.cumsum() - counts)[stratum]
    ranks = np.empty(len(strata))
    ranks[order] = (positions + rng.random(len(counts))[stratum]) / counts[stratum]
    return ranks


def partition_ranks(ranks: Array, count: int) -> Array:
    """Return each row's index among `count` partitions of consecutive distinct `ranks`."""
    distinct, dense_ranks = np.unique(ranks, return_inverse=True)
    return np.asarray(dense_ranks * count // max(len(distinct), 1))


class Split(NamedTuple):
    train: Array
    valid: Array
    roles: Array  # of each validation row


class InnerFolds(NamedTuple):
    """Cross-fitting folds: which rows' labels a training row's features may use.

    Attributes:
        visibility: (folds, folds) mask; rows of fold i may use the labels of fold j.
        group_ids: (rows,) equal for the rows of one group, and for duplicates.
        is_exchangeable: there are neither groups nor times, so leave-one-out is valid too.
    """

    fold_ids: Array
    visibility: Array
    group_ids: Array
    is_exchangeable: bool
    is_temporal: bool

    def select_rows(self, rows: Array) -> InnerFolds:
        return self._replace(fold_ids=self.fold_ids[rows], group_ids=self.group_ids[rows])

    def center_by_fold(self, targets: Array, weights: Array) -> Array:
        """Subtract each fold's own mean, so that neither a trend nor later labels leak in."""
        totals = np.bincount(self.fold_ids, weights) + 1e-12
        means = [np.bincount(self.fold_ids, column * weights) / totals for column in targets.T]
        return np.asarray(targets - np.column_stack(means)[self.fold_ids])

    def compute_sums(self, codes: Array, size: int, values: Array | None) -> tuple[Array, Array]:
        """Sum `values` by code: (size,) over all rows, and (rows,) over each row's visible rows."""
        count, indices = len(self.visibility), self.fold_ids * size + codes
        sums = np.bincount(indices, values, count * size).reshape(count, size).astype(np.float32)
        return sums.sum(axis=0), (self.visibility.astype(np.float32) @ sums).take(indices)

    def compute_counts(self, codes: Array, size: int) -> tuple[Array, Array]:
        """Count as `compute_sums` does, with each row's count scaled up to the size of all rows."""
        totals, visible = self.compute_sums(codes, size, None)
        visible_rows = self.visibility @ np.bincount(self.fold_ids, None, len(self.visibility))
        return totals, visible * len(visible) / np.maximum(visible_rows, 1)[self.fold_ids]


@dataclass
class ValidationPlan:
    """The first `fold_count` of `partition_count` random folds, or the `fixed_splits`.

    Attributes:
        strata: (rows,) class indices; zeros for regression.
        group_ids: (rows,) rows with equal IDs stay on one side of every split. They are the user's
            groups if `is_grouped`, and else duplicates.
        time_ranks: (rows,) ascending, if every fold validates on later rows than it trains on.
            Rows with equal ranks stay on one side.
        oof_indices: the rows whose out-of-fold predictions are kept.
        holdout_mask: (rows,) the rows that no selection step uses, on which `score_` is measured.
    """

    seed: int = field(metadata=stored_as("seed"))
    strata: Array = field(metadata=stored_as("strata"))
    group_ids: Array | None = field(metadata=stored_as("units"))
    is_grouped: bool = field(metadata=stored_as("grouped"))
    time_ranks: Array | None = field(metadata=stored_as("moments"))
    partition_count: int = field(metadata=stored_as("parts"))
    fold_count: int = field(metadata=stored_as("count"))
    fixed_splits: SplitList | None = field(default=None, metadata=stored_as("given"))
    oof_indices: Array = field(default_factory=lambda: np.arange(0), metadata=stored_as("scored"))
    holdout_mask: Array = field(
        default_factory=lambda: np.empty(0, bool), metadata=stored_as("audit")
    )

    def __post_init__(self) -> None:
        self._fold_ids: dict[int, Array] = {}

    @property
    def is_temporal(self) -> bool:
        return self.time_ranks is not None

    @property
    def can_repeat(self) -> bool:
        """Whether reshuffled folds would validate the same rows."""
        return self.fixed_splits is None and self.fold_count == self.partition_count

    @property
    def needs_refit(self) -> bool:
        """Whether some rows are missing from the training rows of every kept fold model."""
        return self.is_temporal or self.fold_count == 1

    @cached_property
    def group_ranks(self) -> Array:
        rng = make_rng(self.seed, _INNER_SEED_LABEL)
        return draw_stratified_ranks(self.strata, self.group_ids, rng)

    @cached_property
    def row_ranks(self) -> Array:
        """Ranks that ignore the groups, for when those are too few to partition."""
        if self.is_temporal:
            return np.arange(len(self.strata))
        return draw_stratified_ranks(self.strata, None, make_rng(self.seed, _INNER_SEED_LABEL))

    @property
    def _block_ranks(self) -> Array:
        """Ranks that can be cut between any two distinct values."""
        if self.time_ranks is None or self._has_persistent_groups:
            return self.group_ranks
        return self.time_ranks

    @cached_property
    def _has_persistent_groups(self) -> bool:
        """Whether some group has rows at several times."""
        if self.group_ids is None or self.time_ranks is None:
            return False
        last_ranks = np.zeros(self.group_ids.max() + 1, self.time_ranks.dtype)
        last_ranks[self.group_ids] = self.time_ranks
        return bool((last_ranks[self.group_ids] != self.time_ranks).any())

    def get_fold_indices(self, fold: int, repeat: int = 0) -> tuple[Array, Array]:
        """Return the training and validation rows. Each `repeat` reshuffles the random folds."""
        if self.fixed_splits is not None:
            return self.fixed_splits[fold]
        if repeat not in self._fold_ids:
            rng = make_rng(self.seed, _FOLD_SEED_LABEL, repeat)
            ranks = draw_stratified_ranks(self.strata, self.group_ids, rng)
            self._fold_ids[repeat] = partition_ranks(ranks, self.partition_count).astype(np.int32)
        is_valid = self._fold_ids[repeat] == fold
        return np.flatnonzero(~is_valid), np.flatnonzero(is_valid)

    def make_split(self, fold: int, repeat: int = 0) -> Split:
        return self._assign_roles(*self.get_fold_indices(fold, repeat))

    def make_refit_split(self) -> Split:
        """Train on all rows. The last fold's validation rows only serve to count the steps."""
        return self.make_split(self.fold_count - 1)._replace(train=np.arange(len(self.strata)))

    def _assign_roles(self, train: Array, valid: Array) -> Split:
        is_selection = ~self.holdout_mask[valid]
        halves = self.assign_blocks(valid[is_selection], 2)
        if len(halves) and not _MIN_HALF_FRACTION <= halves.mean() <= 1 - _MIN_HALF_FRACTION:
            # Too few groups. All are unseen by the model, so the halves may share them.
            halves = partition_ranks(self.row_ranks[valid[is_selection]], 2)
        roles = np.full(len(valid), HOLDOUT_ROLE)
        roles[is_selection] = halves
        return Split(train, valid, roles)

    def list_validation_rows(self) -> Array:
        is_validated = np.zeros(len(self.strata), bool)
        for fold in range(self.fold_count):
            is_validated[self.get_fold_indices(fold)[1]] = True
        return np.flatnonzero(is_validated)

    def assign_blocks(self, rows: Array, count: int) -> Array:
        """Return each row's index among `count` blocks, for cross-fitting or resampling."""
        return partition_ranks(self._block_ranks[rows], count)

    def make_inner_folds(self, rows: Array) -> InnerFolds:
        group_ids = rows if self.group_ids is None else self.group_ids[rows]
        other_folds = ~np.eye(_INNER_FOLD_COUNT, dtype=bool)
        if self.time_ranks is None:
            fold_ids = partition_ranks(self.group_ranks[rows], _INNER_FOLD_COUNT)
            return InnerFolds(fold_ids, other_folds, group_ids, not self.is_grouped, False)
        count = _TIME_BLOCK_COUNT // 2 if self._has_persistent_groups else _TIME_BLOCK_COUNT
        fold_ids = partition_ranks(self.time_ranks[rows], count)
        visibility = np.tri(count, k=-1, dtype=bool)
        if self._has_persistent_groups:  # earlier rows of other groups
            group_folds = partition_ranks(self.group_ranks[rows], _INNER_FOLD_COUNT)
            fold_ids = fold_ids * _INNER_FOLD_COUNT + group_folds
            visibility = np.kron(visibility, other_folds)
        return InnerFolds(fold_ids, visibility, group_ids, is_exchangeable=False, is_temporal=True)

    def scale_sample_size(self, row_count: int) -> int:
        """Return `row_count`, increased if necessary to hold enough minority-class rows."""
        counts = np.bincount(self.strata)
        minority = 1 - counts.max() / counts.sum()
        return max(row_count, int(_MIN_MINORITY_ROWS / minority)) if minority else row_count

    def to_data(self) -> dict[str, Any]:
        return serialize_fields(self)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> ValidationPlan:
        return deserialize_fields(cls, data)
