"""What a model stores about its related tables: column types and aggregates, but no rows."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from evofit.features.expressions import mask_overflow
from evofit.features.temporal.as_of import Function, Window
from evofit.relational.aggregates import (
    Aggregate,
    AggregateEvaluator,
    ColumnName,
    Combination,
    Feature,
    Term,
    combine_values,
    deserialize_feature,
    list_aggregates,
)
from evofit.relational.joins import (
    MAIN,
    SAMPLE_SIZE,
    JoinedTables,
    SourceTable,
    factorize_keys,
    read_sources,
)
from evofit.relational.relation import Relation, sort_relations
from evofit.relational.times import NUMBERS
from evofit.tables.columns import COLUMN_TYPES, Column, DateColumn, NumberColumn
from evofit.tables.encoder import TableEncoder
from evofit.tables.frames import normalize_name
from evofit.tables.identifiers import has_identifier_name
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError
from evofit.utils.serialization import deserialize_fields, serialize_fields

_CUMULATIVE = set(Function) - {Function.MEAN, Function.LAST, Function.STD, Function.TREND}
_MAX_DEFAULT_AGGREGATES = 200  # of columns; count, recency and age are always included
_MAX_LAST_LEVELS = 50  # the last value of a category with more levels is no default
_MIN_MATCH_RATE, _MIN_KEYS_FOR_WARNING = 0.05, 50
_STALE_SPAN_FRACTION, _STALE_DAYS = 0.02, 14


@dataclass
class RelationalFeatures:
    """Turns related tables into columns of the main table.

    Attributes:
        lookups: the tables whose columns are joined rather than aggregated.
        column_types: the parser of each usable column; None for categories and text.
        time_unit: "days" for dates, and "time units" for numbers.
        evolved: the aggregates that the search added to the `defaults`, with their gains.
        day_first: how each table's time column wrote ambiguous dates at fit.
        max_lags: per table, the time from its last row to a cutoff above which it is stale.
        match_rates: the fraction of the parent's keys that each table had at fit.
        key_counts: the number of keys at fit, of each table with an adjusted term.
    """

    relations: list[Relation]
    time_column: str | None
    lookups: list[str]
    time_unit: str = "days"
    column_types: dict[ColumnName, Column | None] = field(default_factory=dict)
    defaults: list[Feature] = field(default_factory=list)
    evolved: dict[Feature, float] = field(default_factory=dict)
    day_first: dict[str, bool | None] = field(default_factory=dict)
    max_lags: dict[str, float] = field(default_factory=dict)
    match_rates: dict[str, float] = field(default_factory=dict)
    key_counts: dict[str, int] = field(default_factory=dict)

    @classmethod
    def fit(
        cls, X: Any, tables: Any, relations: object, time_column: str | None
    ) -> tuple[Self, AggregateEvaluator]:
        """Check and join the tables, infer their column types, and list the default aggregates."""
        ordered = sort_relations(relations)
        sources = read_sources(X, tables, ordered)
        for relation in ordered:
            _check_relation(relation, sources, time_column)
        lookups = [x.table for x in ordered if not x.time_column and _has_unique_keys(x, sources)]
        joined = JoinedTables.from_sources(sources, ordered, time_column, lookups, {})
        fitted = cls(ordered, time_column, lookups)
        for relation in ordered:
            _check_matches(relation, joined)
            fitted.column_types |= _infer_column_types(relation, ordered, joined)
        if joined.times and joined.times[MAIN].kind == NUMBERS:
            fitted.time_unit = "time units"
        fitted.day_first = {name: times.day_first for name, times in joined.times.items()}
        fitted.max_lags = {name: _compute_max_lag(name, joined) for name in joined.times if name}
        fitted.match_rates = {name: rate for name, (rate, _) in joined.match_rates.items()}
        evaluator = AggregateEvaluator(joined, fitted.column_types)
        fitted.defaults = fitted._list_defaults(evaluator)
        return fitted, evaluator

    def add_evolved(self, gains: dict[Feature, float], joined: JoinedTables) -> None:
        self.evolved = gains
        vars(self).pop("names", None)
        for aggregate in (x for feature in gains for x in list_aggregates(feature)):
            if aggregate.term and aggregate.term.operator == "adjusted":
                self.key_counts[aggregate.table] = joined.factorize_keys(aggregate.table).key_count

    @cached_property
    def names(self) -> list[str]:
        """The names of the columns of `transform`."""
        names = [".".join(name) for name in self.column_types if self._joins_main_table(name[0])]
        return names + [x.describe(self.time_unit) for x in (*self.defaults, *self.evolved)]

    def list_default_names(self) -> list[str]:
        return [aggregate.describe(self.time_unit) for aggregate in self.defaults]

    def list_cumulative_names(self) -> list[str]:
        """Return the features that shift merely because the history grows."""
        return [
            feature.describe(self.time_unit)
            for feature in (*self.defaults, *self.evolved)
            if any(
                x.window == Window() and x.function in _CUMULATIVE for x in list_aggregates(feature)
            )
        ]

    def _joins_main_table(self, table: str) -> bool:
        parent = next(x.parent for x in self.relations if x.table == table)
        return table in self.lookups and (parent is None or self._joins_main_table(parent))

    def list_columns(self, table: str, joined: JoinedTables, numeric: bool) -> list[ColumnName]:
        """Return the numeric or the categorical columns of an event table and its lookups."""
        return [
            name
            for name, parser in self.column_types.items()
            if name[0] in joined.events[table].rows and (parser is not None) == numeric
        ]

    def _list_defaults(self, evaluator: AggregateEvaluator) -> list[Feature]:
        joined, of_columns = evaluator.joined, []
        defaults: list[Feature] = []
        for table, events in joined.events.items():
            functions = [Function.COUNT] + [Function.RECENCY, Function.AGE] * events.is_timed
            defaults += [Aggregate(table, function) for function in functions]
            functions = [Function.MEAN, Function.SUM, Function.MAX] + [
                Function.LAST
            ] * events.is_timed
            for column in self.list_columns(table, joined, numeric=True):
                of_columns += [Aggregate(table, x, Term("number", column)) for x in functions]
            for column in self.list_columns(table, joined, numeric=False):
                level_count = joined.count_sampled_levels(table, column)
                if level_count <= _MAX_LAST_LEVELS and events.is_timed:
                    of_columns.append(Aggregate(table, Function.LAST, Term("level", column)))
                if level_count == 2:  # its mean, as of a boolean
                    level = max(evaluator.factorize_levels(table, column)[1])
                    of_columns.append(
                        Aggregate(table, Function.MEAN, Term("is", column, constant=level))
                    )
        if len(of_columns) > _MAX_DEFAULT_AGGREGATES:
            priority = [Function.MEAN, Function.LAST, Function.SUM, Function.MAX]
            of_columns.sort(key=lambda aggregate: priority.index(aggregate.function))
        return defaults + list(of_columns[:_MAX_DEFAULT_AGGREGATES])

    def join_tables(self, X: Any, tables: Any) -> AggregateEvaluator:
        """Join current tables to new rows, and warn about tables that look stale or unrelated."""
        sources = read_sources(X, tables, self.relations)
        joined = JoinedTables.from_sources(
            sources, self.relations, self.time_column, self.lookups, self.day_first
        )
        self._check_tables(joined)
        for message in self._list_warnings(joined):
            warnings.warn(message, stacklevel=5)
        return AggregateEvaluator(joined, self.column_types)

    def _check_tables(self, joined: JoinedTables) -> None:
        if joined.times and (joined.times[MAIN].kind == NUMBERS) == (self.time_unit == "days"):
            raise EvofitError(
                f"The time columns hold {joined.times[MAIN].kind}, unlike at fit. Convert them."
            )
        for name, fit_count in self.key_counts.items():
            (rate, parent_count), count = (
                joined.match_rates[name],
                joined.factorize_keys(name).key_count,
            )
            if count < fit_count / 2 and 0 < count == round(rate * parent_count):
                raise EvofitError(
                    f"Table {name!r} has only the {count:,} keys of the rows to predict, against "
                    f"{fit_count:,} at fit. This model adjusts its values by the rows of other "
                    "keys, so pass the whole table."
                )

    def _list_warnings(self, joined: JoinedTables) -> Iterator[str]:
        for name, (rate, key_count) in joined.match_rates.items():
            expected_rate = self.match_rates[name]
            if (
                rate < _MIN_MATCH_RATE * expected_rate
                and key_count * expected_rate >= _MIN_KEYS_FOR_WARNING
            ):
                yield (
                    f"Only {rate:.1%} of the keys occur in table {name!r}, against "
                    f"{expected_rate:.0%} at fit. Check that it is the right table."
                )
        for name, max_lag in self.max_lags.items():
            ticks, cutoffs = joined.ticks[name][~joined.times[name].is_missing], joined.ticks[MAIN]
            if len(ticks) and len(cutoffs):
                lag = (cutoffs.max() - ticks.max()) / joined.ticks_per_unit
                if lag > max_lag:
                    yield (
                        f"Table {name!r} ends {lag:,.4g} {self.time_unit} before the last cutoff, "
                        "so its aggregates may be out of date. Pass the current table."
                    )

    def transform(self, evaluator: AggregateEvaluator) -> pd.DataFrame:
        """Return the columns of the main table's lookups, and then the aggregates."""
        joined, columns = evaluator.joined, {}
        for (table, name), parser in self.column_types.items():
            if table in joined.lookup_rows:
                source = joined.sources[table]
                cells = source.get_column(name, joined.lookup_rows[table])
                if isinstance(parser, NumberColumn | DateColumn):
                    cells = parser.parse(cells, source.data.options)
                columns[f"{table}.{name}"] = cells
        columns |= self.compute_columns([*self.defaults, *self.evolved], evaluator)
        index = joined.sources[MAIN].data.frame.index
        return pd.DataFrame(columns, index=pd.RangeIndex(len(index)), copy=False).set_axis(index)

    def compute_columns(
        self, features: list[Feature], evaluator: AggregateEvaluator
    ) -> dict[str, Any]:
        """Return the values of `features` by description."""
        # In this order, consecutive aggregates share their filtered events and their prefix sums.
        aggregates = {x for feature in features for x in list_aggregates(feature)}
        ordered = sorted(aggregates, key=lambda x: repr((x.table, x.condition, x.term)))
        values: dict[Feature, Any] = {}
        for aggregate in ordered:
            values[aggregate] = result = evaluator.compute_aggregate(aggregate)
            term = aggregate.term
            if term and term.operator == "level" and aggregate.function == Function.LAST:
                levels = evaluator.factorize_levels(aggregate.table, term.column)[1]
                codes = np.nan_to_num(result, nan=-1).astype(np.intp)
                values[aggregate] = pd.Categorical.from_codes(codes, levels)
        for x in features:
            if isinstance(x, Combination):
                values[x] = mask_overflow(
                    combine_values(x.operator, values[x.left], values[x.right])
                )
        return {feature.describe(self.time_unit): values[feature] for feature in features}

    def to_data(self) -> dict[str, Any]:
        return {
            "relations": [relation.to_data() for relation in self.relations],
            "time_column": self.time_column,
            "lookups": self.lookups,
            "time_unit": self.time_unit,
            "column_types": [
                [name, parser and [parser.STORED_NAME, serialize_fields(parser)]]
                for name, parser in self.column_types.items()
            ],
            "defaults": self.defaults,
            "evolved": list(self.evolved.items()),
            "day_first": list(self.day_first.items()),
            "max_lags": list(self.max_lags.items()),
            "match_rates": list(self.match_rates.items()),
            "key_counts": list(self.key_counts.items()),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        column_types = {
            (table, name): parser and deserialize_fields(COLUMN_TYPES[parser[0]], parser[1])
            for (table, name), parser in data["column_types"]
        }
        return cls(
            list(map(Relation.from_data, data["relations"])),
            data["time_column"],
            data["lookups"],
            data["time_unit"],
            column_types,
            list(map(deserialize_feature, data["defaults"])),
            {deserialize_feature(feature): gain for feature, gain in data["evolved"]},
            dict(data["day_first"]),
            dict(data["max_lags"]),
            dict(data["match_rates"]),
            dict(data["key_counts"]),
        )


def _fit_encoder(source: SourceTable, rows: Array, excluded: list[str]) -> TableEncoder:
    frame, keys = source.data.frame, set(map(normalize_name, excluded))
    kept = [normalize_name(str(label)) not in keys for label in frame.columns]
    sample = frame.iloc[rows[:: 1 + len(rows) // SAMPLE_SIZE], kept].rename(columns=str)
    return TableEncoder.fit(sample, None, source.data.options)


def _check_relation(
    relation: Relation, sources: dict[str, SourceTable], cutoff: str | None
) -> None:
    name, source = relation.table, sources[relation.table]
    for parent_key, key in relation.key_pairs:
        sources[relation.parent or MAIN].get_column(parent_key)
        source.get_column(key)
    if not len(source.data):
        raise EvofitError(f"Table {name!r} has no rows to learn from.")
    if relation.time_column and cutoff is None:
        raise EvofitError(
            f"Table {name!r} has time_column={relation.time_column!r}, but the main table has no "
            "cutoff to compare it with. Pass time_column (--time-column): the main table's column "
            "with the time of each prediction."
        )
    if not (relation.time_column or relation.static):
        keys = [key for _, key in relation.key_pairs]
        columns = _fit_encoder(source, np.arange(len(source.data)), keys).columns
        if dates := [column.name for column in columns if isinstance(column, DateColumn)]:
            raise EvofitError(
                f"Table {name!r} has dates in column {dates[0]!r} but no time_column, so rows from "
                f"after the cutoff could leak into the model. Declare time_column={dates[0]!r} if "
                "that is when a row became known, or static=True (in a schema file, static = true) "
                "if every row is known before every cutoff."
            )


def _has_unique_keys(relation: Relation, sources: dict[str, SourceTable]) -> bool:
    codes = factorize_keys(sources[relation.table], relation)
    return bool(np.count_nonzero(codes.child >= 0) == codes.key_count)


def _check_matches(relation: Relation, joined: JoinedTables) -> None:
    name, (rate, key_count) = relation.table, joined.match_rates[relation.table]
    if rate < _MIN_MATCH_RATE:
        parent, child = (
            pd.concat([joined.sources[table].get_column(key) for key in keys], axis=1).dropna()
            for table, keys in zip(
                (relation.parent or MAIN, name), zip(*relation.key_pairs, strict=True), strict=True
            )
        )
        # A table of rare events has few of the parent's keys, but most of its own keys match.
        if rate * key_count <= _MIN_MATCH_RATE * len(child.drop_duplicates()):
            examples = [frame.head(1).to_dict("records") for frame in (parent, child)]
            raise EvofitError(
                f"Only {round(rate * key_count):,} of the parent's {key_count:,} keys occur in "
                f"table {name!r}. The parent has keys like {examples[0]}, and the table like "
                f"{examples[1]}. Check `on`, and that both write their keys the same way."
            )
    if name in joined.events and not len(joined.events[name].join.events.times):
        raise EvofitError(
            f"No row of table {name!r} is before the cutoff of a row with its key. Check its "
            "time_column, and the main table's."
        )


def _infer_column_types(
    relation: Relation, relations: list[Relation], joined: JoinedTables
) -> dict[ColumnName, Column | None]:
    """Infer from the joined rows alone. Of event tables, dates are unusable: they may be later
    than the cutoff, as the date of an order's return is."""
    name = relation.table
    is_main_lookup = name in joined.lookup_rows
    owners = [joined.lookup_rows, *(events.rows for events in joined.events.values())]
    rows = next(owner[name] for owner in owners if name in owner)
    rows = np.unique(rows[rows >= 0]) if name not in joined.events else rows
    excluded = [key for _, key in relation.key_pairs] + [relation.time_column or ""]
    child_keys = {normalize_name(a) for x in relations if x.parent == name for a, _ in x.key_pairs}
    types: dict[ColumnName, Column | None] = {}
    for column in _fit_encoder(joined.sources[name], rows, excluded).columns:
        is_code = normalize_name(column.name) in child_keys or has_identifier_name(column.name)
        if isinstance(column, DateColumn) and not is_main_lookup:
            continue
        types[name, column.name] = None
        if isinstance(column, DateColumn | NumberColumn) and (is_main_lookup or not is_code):
            allows_unparsed = column.allows_unparsed or len(rows) >= SAMPLE_SIZE
            types[name, column.name] = replace(column, allows_unparsed=allows_unparsed)
    return types


def _compute_max_lag(name: str, joined: JoinedTables) -> float:
    """Return twice the longest time from the table's latest row to a training cutoff, or more."""
    cutoffs = np.unique(joined.ticks[MAIN])
    times = np.sort(joined.events[name].join.events.times)
    previous = times.searchsorted(cutoffs) - 1
    lags = (cutoffs - times[previous])[previous >= 0] / joined.ticks_per_unit
    floor = _STALE_SPAN_FRACTION * (cutoffs[-1] - times[0]) / joined.ticks_per_unit
    if joined.times[MAIN].kind != NUMBERS:
        floor = min(floor, _STALE_DAYS)
    return float(max(2 * lags.max(initial=0), floor))
