"""Genomes of the aggregates of one event table.

Each gene selects one part, so that schemata such as "any statistic of the total in the last 30
days" or "anything about returned orders" can take over a population.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from evofit.features.temporal.as_of import Function, Window, WindowKind
from evofit.relational.aggregates import (
    Aggregate,
    AggregateEvaluator,
    ColumnName,
    Combination,
    Feature,
    Term,
)
from evofit.relational.features import RelationalFeatures
from evofit.relational.joins import SAMPLE_SIZE, JoinedTables
from evofit.space.weighted import WeightedGeneSpace
from evofit.tables.frames import normalize_name
from evofit.utils.arrays import Array, Rng

_FUNCTION_WEIGHTS = {
    Function.COUNT: 3.0,
    Function.RECENCY: 1.0,
    Function.AGE: 0.5,
    Function.SUM: 2.0,
    Function.MEAN: 6.0,
    Function.MAX: 1.0,
    Function.MIN: 1.0,
    Function.LAST: 0.7,
    Function.STD: 0.6,
    Function.TREND: 0.5,
    Function.DISTINCT: 1.0,
}
_TIME_FUNCTIONS = Function.RECENCY, Function.AGE, Function.LAST, Function.TREND
_DECAY_FUNCTIONS = Function.COUNT, Function.SUM, Function.MEAN
_SAME_UNITS = (
    {Function.RECENCY, Function.AGE},
    {Function.MEAN, Function.MAX, Function.MIN, Function.LAST},
)
# An aggregate alone, or against itself in another window, without its condition, in a table with
# the same columns, or against another statistic.
_FORM_WEIGHTS = {"plain": 8.0, "window": 1.0, "condition": 0.5, "twin": 6.0, "statistic": 1.5}
_DAYS = (1 / 1440, 1 / 144, 1 / 24, 1 / 4, 1, 3, 7, 14, 30, 60, 90, 180, 365, 730, 1460, 3650)
_EVENT_COUNTS = (2, 3, 5, 10, 20, 50, 100, 300, 1000)
_MAX_LEVELS, _MIN_LEVEL_FRACTION = 8, 0.01
_MAX_IDENTIFIER_EVENTS = 300_000
_MAX_PAIRED_COLUMNS, _MAX_ADJUSTED_ROWS = 8, 1_000_000
_SAMPLE_SIZE, _MAX_NEIGHBORS = 5000, 20


class AggregateSpace(WeightedGeneSpace):
    """The genes are form, operator, condition, and twice (function, number, level, window)."""

    REFINED_GENES = 0, 3, 6, 2, 4, 3, 6

    def __init__(
        self, table: str, features: RelationalFeatures, evaluator: AggregateEvaluator
    ) -> None:
        self.table, self._evaluator = table, evaluator
        joined = evaluator.joined
        is_timed = joined.events[table].is_timed
        numbers, categories = (features.list_columns(table, joined, x) for x in (True, False))
        if len(joined.events[table].join.events.times) > _MAX_IDENTIFIER_EVENTS:
            limit = SAMPLE_SIZE / 3  # levels are normalized one by one
            categories = [x for x in categories if joined.count_sampled_levels(table, x) < limit]
        signatures = {name: _make_signature(features, joined, name) for name in joined.events}
        self._twins = [x for x in signatures if x != table and signatures[x] == signatures[table]]
        conditions = [x for column in categories for x in self._list_level_conditions(column)]
        conditions += [x for column in numbers for x in self._list_number_conditions(column)]
        pairs = list(combinations(numbers[:_MAX_PAIRED_COLUMNS], 2))
        groups = [
            (4.0, [Term("number", column) for column in numbers]),
            (1.0, [Term("-", *pair) for pair in pairs if self._have_same_unit(*pair)]),
            (0.7, [Term(operator, *pair) for pair in pairs for operator in "*/"]),
            (2.0, conditions),
            (1.5, self._list_adjusted_terms(numbers, categories)),
            (0.5, [Term("interval")] * is_timed),
        ]
        self._numbers = [term for _, terms in groups for term in terms]
        has_dates = is_timed and features.time_unit == "days"
        self._levels = [Term("level", column) for column in categories] + [Term("day")] * has_dates
        self._conditions = [None, *conditions]
        self._windows = [Window(), *(self._list_windows(features.time_unit) if is_timed else ())]
        self._functions = [x for x in _FUNCTION_WEIGHTS if is_timed or x not in _TIME_FUNCTIONS]
        forms = _FORM_WEIGHTS | ({} if self._twins else {"twin": 0.0})
        part = [
            np.array([_FUNCTION_WEIGHTS[function] for function in self._functions]),
            np.array([weight / len(terms) for weight, terms in groups for _ in terms] or [1.0]),
            np.ones(max(len(self._levels), 1)),
            _favor_first(len(self._windows), 0.2),
        ]
        common = [
            np.array([*forms.values()]),
            np.ones(2),
            _favor_first(len(self._conditions), 0.65),
        ]
        self._gene_weights = common + part + part
        super().__init__(self._gene_weights)

    def vary_gene(self, genome: Array, gene: int, rng: Rng) -> Array:
        """Return copies of `genome` with each value of `gene`, or with a sample of many."""
        weights = self._gene_weights[gene]
        count = min(int(np.count_nonzero(weights)), _MAX_NEIGHBORS)
        neighbors = np.tile(genome, (count, 1))
        neighbors[:, gene] = rng.choice(len(weights), count, False, weights / weights.sum())
        return neighbors

    def _have_same_unit(self, first: ColumnName, second: ColumnName) -> bool:
        """Guess from a shared word, as in due_day and paid_day, or from similar values."""
        if set(normalize_name(first[1]).split()) & set(normalize_name(second[1]).split()):
            return True
        a, b = (
            self._evaluator.parse_numbers(self.table, x)[:_SAMPLE_SIZE] for x in (first, second)
        )
        is_known = ~np.isnan(a + b)
        a, b = a[is_known], b[is_known]
        return len(a) > 1 and bool(np.mean((a - b) ** 2) < 0.7 * (a.var() + b.var()))

    def _list_adjusted_terms(
        self, numbers: list[ColumnName], categories: list[ColumnName]
    ) -> list[Term]:
        joined = self._evaluator.joined
        relation, row_count = joined.relations[self.table], len(joined.sources[self.table].data)
        if relation.parent or not relation.time_column or row_count > _MAX_ADJUSTED_ROWS:
            return []
        return [
            Term("adjusted", number, category)
            for category in categories[:_MAX_PAIRED_COLUMNS]
            if len(self._evaluator.factorize_levels(self.table, category)[1]) > _MAX_LEVELS
            for number in numbers[:_MAX_PAIRED_COLUMNS]
            if number[0] == category[0] == self.table
        ]

    def _list_level_conditions(self, column: ColumnName) -> list[Term]:
        codes, levels = self._evaluator.factorize_levels(self.table, column)
        fractions = np.bincount(codes) / len(codes)
        # A level that has died out, such as last term's exam, says nothing about new rows.
        times = self._evaluator.joined.events[self.table].join.events.times
        early, late = np.quantile(
            times[:: 1 + len(times) // _SAMPLE_SIZE], [0.6, 0.8], method="nearest"
        )
        for period in (codes[times <= early], codes[times >= late]):
            fractions *= np.bincount(period, minlength=len(fractions)) > 0.2 * fractions * len(
                period
            )
        top = (-fractions).argsort(kind="stable")[:_MAX_LEVELS]
        top = top[(fractions[top] >= _MIN_LEVEL_FRACTION) & (fractions[top] < 1)]
        conditions = [Term("is", column, constant=str(levels[code])) for code in top]
        return conditions + [x._replace(operator="is not") for x in conditions[: len(top) > 2]]

    def _list_number_conditions(self, column: ColumnName) -> list[Term]:
        values = self._evaluator.parse_numbers(self.table, column)
        values = values[:: 1 + len(values) // _SAMPLE_SIZE]
        if not len(values := values[~np.isnan(values)]):
            return []
        quantiles = np.quantile(values, [0.1, 0.5, 0.9], method="lower")
        thresholds = sorted({float(f"{x:.3g}") for x in quantiles})
        return [
            Term(operator, column, constant=threshold)
            for threshold in thresholds
            for operator, fraction in (
                (">", (values > threshold).mean()),
                ("<=", (values <= threshold).mean()),
            )
            if 0 < fraction < 0.75
        ]

    def _list_windows(self, time_unit: str) -> list[Window]:
        """Return windows from the shortest recencies to the longest histories."""
        count, recency, age = (
            self._evaluator.compute_aggregate(Aggregate(self.table, function))
            for function in (Function.COUNT, Function.RECENCY, Function.AGE)
        )
        has_events = count > 0
        low, high = np.quantile(recency[has_events], 0.05), np.quantile(age[has_events], 0.9)
        ladder = (
            _DAYS
            if time_unit == "days"
            else [float(f"{a}e{b}") for b in range(-9, 19) for a in (1, 3)]
        )
        durations = [size for size in ladder if max(low, high / 3000) <= size <= high]
        counts = [size for size in _EVENT_COUNTS if size < np.quantile(count[has_events], 0.95)]
        kinds: dict[WindowKind, Sequence[float]] = {
            WindowKind.DURATION: durations,
            WindowKind.TIME_DECAY: durations,
            WindowKind.LAST_EVENTS: counts,
            WindowKind.EVENT_DECAY: [1, *counts],
        }
        return [Window(kind, size) for kind, sizes in kinds.items() for size in sizes]

    def decode_genome(self, genome: list[int]) -> Feature | None:
        form, operator = list(_FORM_WEIGHTS)[genome[0]], "-/"[genome[1]]
        condition, first, second = self._conditions[genome[2]], genome[3:7], genome[7:]
        if (left := self._decode_aggregate(first, condition)) is None or form == "plain":
            return left
        if form == "twin":
            twin = _move_aggregate(left, self._twins[second[-1] % len(self._twins)])
            return left if twin == left else Combination("-", left, twin)
        if form == "window":
            right = self._decode_aggregate([*first[:-1], second[-1]], condition)
        elif form == "condition":
            right = self._decode_aggregate(first, None)
        else:
            right = self._decode_aggregate([*second[:-1], first[-1]], condition)
        if right is None or right == left:
            return left
        has_same_unit = left.term == right.term and (
            left.function == right.function
            or any({left.function, right.function} <= x for x in _SAME_UNITS)
        )
        return Combination(operator if has_same_unit else "/", left, right)

    def _decode_aggregate(self, genes: list[int], condition: Term | None) -> Aggregate | None:
        """Return the canonical form, in which genes without an effect make no difference."""
        function, window, term = self._functions[genes[0]], self._windows[genes[3]], None
        if function not in (Function.COUNT, Function.RECENCY, Function.AGE):
            is_distinct = function == Function.DISTINCT
            if not (terms := self._levels if is_distinct else self._numbers):
                return None
            term = terms[genes[2 if is_distinct else 1]]
        if term and term.is_condition:
            function, condition = Function.MEAN, None
        if window.is_decay and function not in _DECAY_FUNCTIONS:
            is_time = window.kind == WindowKind.TIME_DECAY
            window = window._replace(
                kind=WindowKind.DURATION if is_time else WindowKind.LAST_EVENTS
            )
        counts_events = window.kind in (WindowKind.LAST_EVENTS, WindowKind.EVENT_DECAY)
        if counts_events and function in (Function.COUNT, Function.SUM):
            function = Function.MEAN if term else Function.AGE
            window = window if term else window._replace(kind=WindowKind.LAST_EVENTS)
        if function in (Function.RECENCY, Function.LAST) or window == (WindowKind.LAST_EVENTS, 1):
            window = Window()
        return Aggregate(self.table, function, term, window, condition)


def _move_aggregate(aggregate: Aggregate, table: str) -> Aggregate:
    """Return the same aggregate of a table with the same columns, unless it reads a lookup."""
    owners = {"": "", aggregate.table: table}
    terms = aggregate.term, aggregate.condition
    if any(name[0] not in owners for x in terms if x for name in (x.column, x.other)):
        return aggregate
    term, condition = (
        x
        and x._replace(
            column=(owners[x.column[0]], x.column[1]), other=(owners[x.other[0]], x.other[1])
        )
        for x in terms
    )
    return aggregate._replace(table=table, term=term, condition=condition)


def _make_signature(features: RelationalFeatures, joined: JoinedTables, table: str) -> object:
    """Two tables with equal signatures are taken for one table in two roles."""
    types = features.column_types.items()
    is_numeric = {name: parser is not None for (owner, name), parser in types if owner == table}
    return list(joined.sources[table].data.frame.columns), is_numeric, joined.events[table].is_timed


def _favor_first(count: int, probability: float) -> Array:
    return np.append(probability, np.full(count - 1, (1 - probability) / max(count - 1, 1)))
