"""Expressions on the training table. Each row gets the value that it would get as a new row.

Unsupervised aggregates are computed once, on the whole table, so that a count means the same to
every fold's model. Target means are computed per fold, from its training rows alone. Under time
splits so are all aggregates: a deployed model has no rows from between training and prediction.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from evofit.features.expression_features import ExpressionFeatures, compute_group_codes
from evofit.features.expressions import (
    MAX_MAGNITUDE,
    Evaluator,
    Expression,
    Operation,
    encode_key_values,
    is_target_mean,
    iterate_operations,
    mask_overflow,
)
from evofit.features.generator import Labels
from evofit.model_selection.validation import InnerFolds
from evofit.preprocessing.encoding import (
    MAX_LEAVE_ONE_OUT_COUNT,
    compute_cross_fitted_counts,
    compute_smoothed_means,
)
from evofit.tables.encoded import FeatureSpec
from evofit.utils.arrays import Array

_MAX_GROUP_CODE = 2**62
_MAX_GROUPS_WITH_SINGLETONS = 200_000  # above it, groups of one row are not worth storing
_MAX_CACHED_VALUES = 5e7


class Groups(NamedTuple):
    """`indices` has each row's index in `codes`, or `len(codes)` for a row in no group."""

    indices: Array
    codes: Array

    @property
    def size(self) -> int:
        return len(self.codes) + 1


class GroupAggregator(Evaluator):
    def __init__(self, X: Array, feature_specs: list[FeatureSpec], folds: InnerFolds) -> None:
        super().__init__(X)
        self._feature_specs, self._folds = feature_specs, folds
        self._keys: dict[Expression, tuple[Array, Array]] = {}
        self._groups: dict[Operation, Groups] = {}

    def transform_fold(
        self, expressions: Sequence[Expression], labels: Labels, valid_rows: Array
    ) -> tuple[Array, Array]:
        """Return the features of the training rows, and those of `valid_rows`."""
        train = np.empty((len(expressions), len(labels.rows)), np.float32)
        valid = np.empty((len(expressions), len(valid_rows)), np.float32)
        past = None
        for i, expression in enumerate(expressions):
            if is_target_mean(expression):
                means, train[i] = self._compute_target_means(expression, labels)
                valid[i] = means[self.get_groups(expression.grouping).indices[valid_rows]]
            elif self._folds.is_temporal and any(
                map(_is_aggregate, iterate_operations(expression))
            ):
                past = past or GroupAggregator(
                    self.X[labels.rows], self._feature_specs, labels.inner_folds
                )
                train[i] = mask_overflow(past(expression))
                valid[i] = past.fit([expression], labels).transform(self.X[valid_rows])[:, 0]
            else:
                values = self.evaluate_cached(expression)
                train[i], valid[i] = (mask_overflow(values[x]) for x in (labels.rows, valid_rows))
        return train.T, valid.T

    def fit(self, expressions: Sequence[Expression], labels: Labels) -> ExpressionFeatures:
        operations = dict.fromkeys(x for each in expressions for x in iterate_operations(each))
        keys: dict[Expression, Array] = {}
        codes: dict[Expression, Array] = {}
        tables: list[tuple[Expression, Array]] = []
        for aggregate in filter(_is_aggregate, operations):
            if aggregate.name == "target":
                values = self._compute_target_means(aggregate, labels)[0]
            else:
                values = self._compute_unsupervised(aggregate)[0]
            groups = self.get_groups(aggregate.grouping)
            order = groups.codes.argsort()
            keys |= {key: self.factorize_key(key)[0] for key in aggregate.grouping.operands}
            codes[aggregate.grouping] = groups.codes[order]
            tables.append((aggregate, np.append(values[order], values[-1]).astype(np.float32)))
        return ExpressionFeatures(
            list(expressions), list(keys.items()), list(codes.items()), tables
        )

    def evaluate_cached(self, expression: Expression) -> Array:
        values = self(expression)
        if len(self.cache) * len(self.X) < _MAX_CACHED_VALUES:
            self.cache[expression] = values
        return values

    def evaluate_aggregate(self, aggregate: Operation) -> Array:
        return self._compute_unsupervised(aggregate)[1].astype(np.float32)

    def factorize_key(self, key: Expression) -> tuple[Array, Array]:
        """Return the key's sorted values, and each row's index among them."""
        if key not in self._keys:
            if isinstance(key, int) and (level_count := self._feature_specs[key].level_count):
                values, digits = np.arange(level_count - 1, dtype=self.X.dtype), self(key)
            else:
                digits, values = pd.factorize(encode_key_values(self(key)), sort=True)
            self._keys[key] = values, digits.astype(np.int32)
        return self._keys[key]

    def can_combine_keys(self, keys: Sequence[Expression]) -> bool:
        return math.prod(len(self.factorize_key(key)[0]) + 1 for key in keys) < _MAX_GROUP_CODE

    def get_groups(self, grouping: Operation) -> Groups:
        if (groups := self._groups.get(grouping)) is None:
            if len(self._groups) * len(self.X) > _MAX_CACHED_VALUES:
                self._groups = {}
            groups = self._groups[grouping] = self._combine_keys(grouping.operands)
        return groups

    def _combine_keys(self, keys: Sequence[Expression]) -> Groups:
        values, digits = zip(*map(self.factorize_key, keys), strict=True)
        sizes = list(map(len, values))
        codes = compute_group_codes(list(digits), sizes)
        for digit, size in zip(digits, sizes, strict=True):
            codes[digit == size] = -1
        indices, codes = pd.factorize(codes)
        kept = codes >= 0
        if len(codes) > _MAX_GROUPS_WITH_SINGLETONS:
            kept &= np.bincount(indices) > 1
        renumbered = np.where(kept, kept.cumsum() - 1, kept.sum()).astype(np.int32)
        return Groups(renumbered.take(indices), codes[kept])

    def _compute_target_means(self, aggregate: Operation, labels: Labels) -> tuple[Array, Array]:
        groups = self.get_groups(aggregate.grouping)
        indices, targets = groups.indices[labels.rows], labels.targets[:, [aggregate.constant]]
        by_group, by_row = compute_smoothed_means(
            indices, groups.size, targets, labels.weights, labels.inner_folds
        )
        by_group[-1] = by_row[indices == groups.size - 1] = 0
        return by_group[:, 0], by_row[:, 0]

    def _compute_unsupervised(self, aggregate: Operation) -> tuple[Array, Array]:
        """Return the aggregate per group, and cross-fitted per row."""
        name, operand = aggregate.name, aggregate.operands[0]
        indices, size = (groups := self.get_groups(aggregate.grouping)).indices, groups.size
        with np.errstate(all="ignore"):
            if name == "count":
                by_group, by_row = compute_cross_fitted_counts(indices, size, self._folds)
            elif name == "distinct":
                pairs = self.get_groups(Operation("by", *aggregate.grouping.operands, operand))
                fractions = 1 / np.bincount(pairs.indices)[pairs.indices]
                fractions[pairs.indices == pairs.size - 1] = 0
                by_group = np.bincount(indices, fractions, size).round()
                by_row = by_group[indices] - (fractions == 1) * _is_left_out(groups)
                if not self._folds.is_exchangeable:  # count each pair where it first occurs
                    is_first = ~pd.Series(pairs.indices).duplicated().to_numpy() & (fractions > 0)
                    by_row = self._folds.compute_sums(indices, size, is_first)[1]
                    by_row[by_row == 0] = np.nan  # as for a group that is new
            else:
                by_group, by_row = self._compute_moments(self(operand), groups, name == "spread")
        by_group[-1] = by_row[indices == size - 1] = 0 if name == "count" else np.nan
        return by_group, by_row

    def _compute_moments(self, values: Array, groups: Groups, is_std: bool) -> tuple[Array, Array]:
        present = np.abs(values) < MAX_MAGNITUDE
        # Centering avoids catastrophic cancellation under a large offset.
        sample = values[present][:: 1 + len(values) // 100]
        center = float(np.median(sample)) if len(sample) else 0.0
        values = np.where(present, values.astype(float) - center, 0)
        sums = [self._compute_sums(groups, present * values**power) for power in range(2 + is_std)]
        results = []
        for count, total, *squares in zip(*sums, strict=True):
            mean = np.where(count > 0.5, total / count, np.nan)
            variance = np.maximum(squares[0] / count - mean**2, 0) if is_std else 0
            results.append(np.sqrt(variance) if is_std else mean + center)
        return results[0], results[1]

    def _compute_sums(self, groups: Groups, values: Array) -> tuple[Array, Array]:
        if not self._folds.is_exchangeable:
            return self._folds.compute_sums(groups.indices, groups.size, values)
        sums = np.bincount(groups.indices, values, groups.size)
        return sums, sums[groups.indices] - values * _is_left_out(groups)


def _is_aggregate(operation: Operation) -> bool:
    return not operation.operator.evaluate and operation.name != "by"


def _is_left_out(groups: Groups) -> Array:
    """Only small groups exclude the row itself: a tree identifies a large group by its value."""
    return np.asarray((np.bincount(groups.indices) <= MAX_LEAVE_ONE_OUT_COUNT)[groups.indices])
