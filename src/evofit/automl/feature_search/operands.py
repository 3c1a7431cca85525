"""The numbers and keys that expressions are built from, and features to evaluate in any case."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np

from evofit.features.expressions import (
    Expression,
    Operation,
    is_target_mean,
    iterate_subexpressions,
)
from evofit.features.group_aggregates import GroupAggregator
from evofit.preprocessing.selection import select_top_features
from evofit.tables.encoded import FeatureKind, FeatureSpec
from evofit.utils.arrays import Array

_MAX_COLUMNS = 120
_MAX_OPERAND_NODES = 9  # of a feature that others may build on, so that formulas stay readable
_MAX_KEY_CARDINALITY = 0.5  # of an integer key, as a fraction of the rows
_MAX_FRACTIONAL_KEY_VALUES = 32
_LATITUDE, _LONGITUDE = re.compile(r"(?i)lat(itude)?"), re.compile(r"(?i)lon(g(itude)?)?|lng")


@dataclass
class Operands:
    """`suggestions` are complete features, which get a fitness without being evolved."""

    numbers: list[Expression]
    keys: list[Expression]
    suggestions: list[Expression]

    @classmethod
    def from_table(
        cls,
        aggregator: GroupAggregator,
        specs: list[FeatureSpec],
        targets: Array,
        existing_features: Sequence[Expression],
        is_temporal: bool,
    ) -> Self:
        """Under time splits, an instant is only ever subtracted from another."""
        excluded = FeatureKind.WORD, FeatureKind.UNUSED
        columns = [j for j, spec in enumerate(specs) if spec.kind not in excluded]
        if len(columns) > _MAX_COLUMNS:
            X = aggregator.X[::3].take(columns, axis=1)
            level_counts = np.array([specs[j].level_count for j in columns])
            top = select_top_features(X, level_counts, targets[::3], _MAX_COLUMNS)
            columns = [columns[i] for i in top]
        numbers: list[Expression] = []
        keys: list[Expression] = []
        for j in columns:
            kind, values = specs[j].kind, aggregator.factorize_key(j)[0]
            if len(values) < 2 or (kind == FeatureKind.INSTANT and is_temporal):
                continue
            if kind == FeatureKind.INSTANT:
                numbers.append(j)
                keys.append(Operation("day", j))
                continue
            values = values[np.isfinite(values)]
            is_integer = not (values % 1).any()
            limit = max(
                is_integer * _MAX_KEY_CARDINALITY * len(targets), _MAX_FRACTIONAL_KEY_VALUES
            )
            if kind == FeatureKind.CATEGORY or len(values) <= limit:
                keys.append(j)
            if kind != FeatureKind.CATEGORY and len(values) > 1:
                numbers.append(Operation("minutes", j) if is_integer and _is_hhmm(values) else j)
            if kind == FeatureKind.DAY_OF_YEAR:
                keys.append(Operation("week", j))
        instants = [j for j in columns if specs[j].kind == FeatureKind.INSTANT]
        durations = [Operation("-", a, b) for a, b in combinations(instants[:8], 2)]
        row_aggregates = _suggest_row_aggregates(aggregator, specs, columns)
        suggestions: list[Expression] = [*durations, *_suggest_distances(specs), *row_aggregates]
        numbers += [*durations, *filter(_is_operand, existing_features)]
        return cls(list(dict.fromkeys(numbers)), keys, suggestions)


def _is_operand(expression: Expression) -> bool:
    node_count = len(list(iterate_subexpressions(expression)))
    return not is_target_mean(expression) and node_count <= _MAX_OPERAND_NODES


def _is_hhmm(values: Array) -> bool:
    """Whether sorted values are times such as 1430: many, and none ending in 60 to 99."""
    return len(values) >= 40 and 0 <= values[0] < 1200 < values[-1] <= 2400 > 40 * max(values % 100)


def _suggest_distances(specs: list[FeatureSpec]) -> Iterator[Operation]:
    """Pair coordinates by their names, such as pickup_lat and pickup_lon."""
    names = [(j, spec.name) for j, spec in enumerate(specs) if spec.kind == FeatureKind.NUMBER]
    latitudes, longitudes = (
        {pattern.sub("", name): j for j, name in names if pattern.search(name)}
        for pattern in (_LATITUDE, _LONGITUDE)
    )
    points = [(latitudes[name], longitudes[name]) for name in latitudes if name in longitudes]
    return (Operation("distance", *a, *b) for a, b in combinations(points[:6], 2))


def _suggest_row_aggregates(
    aggregator: GroupAggregator, specs: list[FeatureSpec], columns: list[int]
) -> Iterator[Operation]:
    """Aggregate columns whose names differ only in digits, all 0/1 columns, and all numbers."""
    numbers = {
        j: aggregator.factorize_key(j)[0] for j in columns if specs[j].kind == FeatureKind.NUMBER
    }
    families = defaultdict(list)
    for j in numbers:
        families[re.sub(r"\d+", "0", specs[j].name)].append(j)
    for group in dict.fromkeys(map(tuple, [*families.values(), list(numbers)])):
        if len(group) > 2:
            yield from (Operation(name, *group) for name in ("total", "highest", "lowest", "range"))
    if len(binary := [j for j, values in numbers.items() if values.tolist() == [0, 1]]) > 2:
        yield Operation("total", *binary)
    if len(incomplete := [j for j, values in numbers.items() if np.isinf(values[-1])]) > 2:
        yield Operation("gaps", *incomplete)
