"""Aggregates of event tables: their specification, description and values."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from evofit.features.expressions import OPERATORS, mask_overflow
from evofit.features.temporal.as_of import AsOfJoin, EventColumn, Function, Window, WindowKind
from evofit.relational.adjustment import adjust_values
from evofit.relational.joins import MAIN, JoinedTables
from evofit.tables.cells import factorize_strings, normalize_level, normalize_value
from evofit.tables.columns import Column, NumberColumn
from evofit.utils.arrays import Array

type ColumnName = tuple[str, str]  # (table, column)
type Feature = Aggregate | Combination

_MAX_CACHED_VALUES = 4_000_000  # per cache
_CONDITIONS = {"is": "is", "is not": "is not", ">": "is above", "<=": "is at most"}
_TEMPLATES = {
    Function.COUNT: "count of {table}",
    Function.RECENCY: "{unit} since the last row of {table}",
    Function.AGE: "{unit} since the first row of {table}",
    Function.SUM: "sum of {term}",
    Function.MEAN: "mean of {term}",
    Function.MAX: "maximum of {term}",
    Function.MIN: "minimum of {term}",
    Function.LAST: "last value of {term}",
    Function.STD: "standard deviation of {term}",
    Function.TREND: "trend of {term}",
    Function.DISTINCT: "distinct count of {term}",
}


class Term(NamedTuple):
    """A value per event.

    | `operator` | Value |
    |---|---|
    | "number", "level" | `column`, as a number or as the code of a category |
    | "-", "*", "/" | Arithmetic on `column` and `other` |
    | "is", "is not", ">", "<=" | 1 or 0: `column` compared with the level or number `constant` |
    | "adjusted" | `column` less the effect of the category `other`; see `adjustment` |
    | "interval" | The time since the key's previous event |
    | "day" | The code of the event's day |
    """

    operator: str
    column: ColumnName = ("", "")
    other: ColumnName = ("", "")
    constant: str | float = ""

    @classmethod
    def from_data(cls, data: Sequence[Any]) -> Self:
        return cls(data[0], tuple(data[1]), tuple(data[2]), data[3])

    @property
    def is_condition(self) -> bool:
        return self.operator in _CONDITIONS

    def describe(self, table: str, unit: str) -> str:
        column, other = ".".join(self.column), ".".join(self.other)
        if self.is_condition:
            constant = self.constant if isinstance(self.constant, str) else f"{self.constant:.10g}"
            column = column.removeprefix(f"{table}.")
            return f"{column} {_CONDITIONS[self.operator]} {constant or 'missing'}"
        if self.operator in OPERATORS and self.operator != "day":
            return f"({OPERATORS[self.operator].template.format(column, other)})"
        if self.operator == "adjusted":
            return f"({column} adjusted for {self.other[1]})"
        texts = {"interval": f"the {unit} between rows of {table}", "day": f"days in {table}"}
        return texts.get(self.operator, column)


class Aggregate(NamedTuple):
    """`function` of `term`, over the events of `table` that meet `condition`, in `window`."""

    table: str
    function: Function
    term: Term | None = None
    window: Window = Window()
    condition: Term | None = None

    def describe(self, unit: str) -> str:
        """`unit` is "days" for dates, and else "time units"."""
        term = self.term.describe(self.table, unit) if self.term else ""
        window = _describe_window(self.window, unit)
        if self.term and self.term.is_condition:
            return f"share of {self.table}{window} where {term}"
        text = _TEMPLATES[self.function].format(table=self.table, term=term, unit=unit) + window
        return (
            f"{text}, where {self.condition.describe(self.table, unit)}" if self.condition else text
        )


class Combination(NamedTuple):
    """The difference or ratio of two aggregates."""

    operator: str
    left: Aggregate
    right: Aggregate

    def describe(self, unit: str) -> str:
        operands = (f"({aggregate.describe(unit)})" for aggregate in (self.left, self.right))
        return OPERATORS[self.operator].template.format(*operands)


def _describe_window(window: Window, unit: str) -> str:
    size = window.size
    if window.kind in (WindowKind.LAST_EVENTS, WindowKind.EVENT_DECAY):
        unit = "rows"
    elif unit == "days" and size < 1:
        scales = ((24, "hours"), (1440, "minutes"), (86_400, "seconds"))
        size, unit = next(((size * n, name) for n, name in scales if size * n > 0.99), (size, unit))
    length = f"{size:g} {unit.removesuffix('s') if f'{size:g}' == '1' else unit}"
    if window.is_decay:
        return f" with a half-life of {length}"
    if window.kind == WindowKind.DURATION:
        return f" in the {length} before the cutoff"
    return f" in the last {length}" if window.kind == WindowKind.LAST_EVENTS else ""


def list_aggregates(feature: Feature) -> tuple[Aggregate, ...]:
    return (feature,) if isinstance(feature, Aggregate) else (feature.left, feature.right)


def deserialize_feature(data: Sequence[Any]) -> Feature:
    """Return the feature whose tuples JSON has turned into lists."""
    if len(data) == len(Combination._fields):
        return Combination(data[0], *map(_deserialize_aggregate, data[1:]))
    return _deserialize_aggregate(data)


def _deserialize_aggregate(data: Sequence[Any]) -> Aggregate:
    table, function, term, (kind, size), condition = data
    term, condition = (each and Term.from_data(each) for each in (term, condition))
    return Aggregate(table, Function(function), term, Window(WindowKind(kind), size), condition)


def combine_values(operator: str, left: Array, right: Array) -> Array:
    evaluate = OPERATORS[operator].evaluate
    assert evaluate is not None
    with np.errstate(all="ignore"):
        return np.asarray(evaluate(left, right))


def _cache_results[*Arguments, Result](
    method: Callable[[AggregateEvaluator, *Arguments], Result],
) -> Callable[[AggregateEvaluator, *Arguments], Result]:
    """An LRU cache per evaluator. Unlike `lru_cache`, it is freed as soon as the evaluator is."""

    def get_result(evaluator: AggregateEvaluator, /, *arguments: *Arguments) -> Result:
        cache = evaluator.caches[method]
        result: Result = (
            cache.pop(arguments) if arguments in cache else method(evaluator, *arguments)
        )
        if len(cache) >= evaluator.cache_size:
            del cache[next(iter(cache))]
        cache[arguments] = result
        return result

    return get_result


class AggregateEvaluator:
    """Computes aggregates for the rows of `joined`, and caches what they have in common."""

    def __init__(
        self, joined: JoinedTables, column_types: Mapping[ColumnName, Column | None]
    ) -> None:
        self.joined, self._column_types = joined, column_types
        sizes = [max(len(x.join.events.times), len(x.row_keys)) for x in joined.events.values()]
        self.max_table_size = max([1, *sizes])
        self.cache_size = max(_MAX_CACHED_VALUES // self.max_table_size, 1)
        self.caches: defaultdict[object, dict[object, Any]] = defaultdict(dict)

    def compute_feature(self, feature: Feature) -> Array:
        """Return a float32 per row."""
        values = list(map(self.compute_aggregate, list_aggregates(feature)))
        if isinstance(feature, Aggregate):
            return values[0]
        return mask_overflow(combine_values(feature.operator, *values))

    @_cache_results
    def compute_aggregate(self, aggregate: Aggregate) -> Array:
        table, function, term, window, condition = aggregate
        column = term and self._get_column(table, term, condition)
        join = self._get_events(table, condition)[0]
        return mask_overflow(join.aggregate(function, window, column))

    @_cache_results
    def _get_events(self, table: str, condition: Term | None) -> tuple[AsOfJoin, Array | slice]:
        join = self.joined.events[table].join
        if condition is None:
            return join, slice(None)
        indices = np.flatnonzero(self._compute_term(table, condition) == 1)
        return join.select_events(indices), indices

    @_cache_results
    def _get_column(self, table: str, term: Term, condition: Term | None) -> EventColumn:
        join, indices = self._get_events(table, condition)
        if term.operator == "interval":
            values = join.intervals
        elif term.operator == "day":
            values = pd.factorize(join.events.times // int(join.ticks_per_unit))[0].astype(float)
        else:
            values = self._compute_term(table, term)[indices]
        return EventColumn(values, join.events)

    def _compute_term(self, table: str, term: Term) -> Array:
        if term.operator in ("level", "is", "is not"):
            codes, levels = self.factorize_levels(table, term.column)
            if term.operator == "level":
                return np.asarray(np.where(levels == "", np.nan, np.arange(len(levels)))[codes])
            return np.asarray(((levels == term.constant) == (term.operator == "is"))[codes], float)
        if term.operator == "adjusted":
            return self._get_adjusted(table, term)
        values = self.parse_numbers(table, term.column)
        if term.operator == "number":
            return values
        if term.is_condition:
            is_met = (values > term.constant) == (term.operator == ">")
            return np.where(np.isnan(values), np.nan, is_met)
        other = self.parse_numbers(table, term.other)
        return _mask_infinite(combine_values(term.operator, values, other))

    @_cache_results
    def _get_adjusted(self, table: str, term: Term) -> Array:
        """Unlike other terms, it reads the rows of all keys."""
        joined, ticks = self.joined, self.joined.ticks[table]
        is_earlier = ticks < joined.ticks[MAIN].max(initial=0)
        rows = np.flatnonzero(is_earlier & ~joined.times[table].is_missing)
        rows = rows[ticks[rows].argsort(kind="stable")]
        values, levels = self._parse_rows(term.column, rows), self._factorize_rows(term.other, rows)
        adjusted = np.empty(len(ticks))
        adjusted[rows] = adjust_values(values, self._get_keys(table)[rows], levels[0])
        return np.asarray(adjusted[joined.events[table].rows[table]])

    @_cache_results
    def parse_numbers(self, table: str, column: ColumnName) -> Array:
        return self._parse_rows(column, self.joined.events[table].rows[column[0]])

    @_cache_results
    def _get_keys(self, table: str) -> Array:
        return self.joined.factorize_keys(table).child

    def _parse_rows(self, column: ColumnName, rows: Array) -> Array:
        parser, source = self._column_types[column], self.joined.sources[column[0]]
        assert isinstance(parser, NumberColumn)
        return _mask_infinite(parser.parse(source.get_column(column[1], rows), source.data.options))

    @_cache_results
    def factorize_levels(self, table: str, column: ColumnName) -> tuple[Array, Array]:
        return self._factorize_rows(column, self.joined.events[table].rows[column[0]])

    def _factorize_rows(self, column: ColumnName, rows: Array) -> tuple[Array, Array]:
        """Return each row's index among the normalized levels, and those; "" is missing."""
        codes, texts = factorize_strings(self.joined.sources[column[0]].get_column(column[1], rows))
        normalized = np.array([normalize_value(normalize_level(text)) for text in texts], object)
        merged, levels = pd.factorize(normalized)
        return merged[codes], levels


def _mask_infinite(values: Array) -> Array:
    """One infinite or huge value would otherwise spoil all later prefix sums of its key."""
    return np.where(np.abs(values) < 1e30, values, np.nan)
