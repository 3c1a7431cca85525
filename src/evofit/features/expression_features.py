"""Fitted expression features, for new rows. All candidates of a model share them."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import ClassVar

import numpy as np

from evofit.features.expressions import (
    MAX_MAGNITUDE,
    Evaluator,
    Expression,
    Operation,
    deserialize_expressions,
    encode_key_values,
    get_input_indices,
    mask_overflow,
)
from evofit.features.generator import FeatureBatch
from evofit.onnx_export import Tensor, hstack, make_constant, where
from evofit.preprocessing.base import Transformer
from evofit.preprocessing.encoding import export_find_indices, find_indices
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as


@dataclass
class ExpressionFeatures(Transformer):
    """One feature for each of `expressions`.

    Attributes:
        key_values: each key's sorted values. A value's index among them is its digit.
        group_codes: each grouping's sorted codes, which have one digit per key.
        aggregates: each aggregate's value in every known group, and last in any other.
    """

    STORED_NAME: ClassVar = "BredFeatures"
    expressions: list[Expression] = field(metadata=stored_as("expressions"))
    key_values: list[tuple[Expression, Array]] = field(metadata=stored_as("keys"))
    group_codes: list[tuple[Expression, Array]] = field(metadata=stored_as("cells"))
    aggregates: list[tuple[Expression, Array]] = field(metadata=stored_as("tables"))

    def __post_init__(self) -> None:
        self.expressions = list(deserialize_expressions(self.expressions))

    @cached_property
    def arrays(self) -> dict[Expression, Array]:
        pairs = self.key_values + self.group_codes + self.aggregates
        return {deserialize_expressions([key])[0]: array for key, array in pairs}

    @property
    def input_indices(self) -> Array:
        indices = [j for expression in self.expressions for j in get_input_indices(expression)]
        return np.unique(indices).astype(np.intp)

    def generate_features(self, batch: FeatureBatch) -> Array:
        return self.transform(batch.values)

    def select_features(self, features: Array, selection: tuple[int, ...]) -> Array:
        return features[:, list(selection)]

    def transform(self, X: Array) -> Array:
        features = np.empty((len(self.expressions), len(X)))
        evaluator = _LookupEvaluator(X, self.arrays)
        with np.errstate(all="ignore"):
            for row, expression in zip(features, self.expressions, strict=True):
                row[:] = evaluator.cache[expression] = evaluator(expression)
        return mask_overflow(features).T

    def export(self, X: Tensor) -> Tensor:
        @cache
        def export_value(expression: Expression) -> Tensor:
            if isinstance(expression, int):
                return X.take([expression], axis=1)
            if not (operator := expression.operator).export:
                indices = export_groups(expression.grouping)
                return make_constant(self.arrays[expression]).take(indices, axis=0)
            operands = list(map(export_value, expression.operands))
            if operator.has_constant:
                return operator.export(operands[0].astype(X.dtype), float(expression.constant))
            return operator.export(*operands).astype(X.dtype)

        @cache
        def export_groups(grouping: Operation) -> Tensor:
            codes = export_digits(grouping.operands[0])
            for key in grouping.operands[1:]:
                codes = codes * (len(self.arrays[key]) + 1) + export_digits(key)
            return export_find_indices(self.arrays[grouping], codes)

        @cache
        def export_digits(key: Expression) -> Tensor:
            values = export_value(key)
            return export_find_indices(self.arrays[key], where(values.isnan(), np.inf, values))

        features = hstack(list(map(export_value, self.expressions)))
        return where(abs(features) < MAX_MAGNITUDE, features, np.nan).astype(np.float32)


def compute_group_codes(digits: list[Array], sizes: list[int]) -> Array:
    """Return mixed-radix codes. A digit equal to its size is an unseen value, in no known group."""
    codes = digits[0].astype(np.int64)
    for digit, size in zip(digits[1:], sizes[1:], strict=True):
        codes *= size + 1
        codes += digit
    return codes


class _LookupEvaluator(Evaluator):
    def __init__(self, X: Array, arrays: dict[Expression, Array]) -> None:
        super().__init__(X)
        self._arrays = arrays
        self._indices: dict[Expression, Array] = {}

    def evaluate_aggregate(self, aggregate: Operation) -> Array:
        if (grouping := aggregate.grouping) not in self._indices:
            sizes = [len(self._arrays[key]) for key in grouping.operands]
            codes = compute_group_codes(list(map(self._find_digits, grouping.operands)), sizes)
            self._indices[grouping] = find_indices(self._arrays[grouping], codes)
        return np.asarray(self._arrays[aggregate].take(self._indices[grouping]))

    def _find_digits(self, key: Expression) -> Array:
        if key not in self._indices:
            self._indices[key] = find_indices(self._arrays[key], encode_key_values(self(key)))
        return self._indices[key]
