"""Joins related tables to the rows of the main table, as of each row's cutoff.

A lookup adds columns to its parent. Any other table is flattened to one timeline per key of the
main table: a row of a second hop takes its parent row's key, and the later of the two rows' times.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from evofit.features.temporal.as_of import AsOfJoin, Timeline
from evofit.relational.keys import KeyCodes, KeyColumn, match_keys
from evofit.relational.relation import Relation
from evofit.relational.times import Times, convert_to_ticks, parse_times
from evofit.tables.cells import factorize_strings
from evofit.tables.frames import FileTable, find_columns, get_parse_options, to_frame
from evofit.tables.limits import check_memory
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError

MAIN = ""  # the main table's name
SAMPLE_SIZE = 20_000  # rows, for inferring types and levels
_BYTES_PER_JOINED_ROW = 80


class SourceTable(NamedTuple):
    name: str
    data: FileTable
    is_from_file: bool

    @classmethod
    def from_argument(cls, name: str, table: Any) -> Self:
        options = get_parse_options(table)
        if not (is_from_file := isinstance(table, FileTable)):
            options = options._replace(source=f"table {name!r}" if name else "the main table")
        return cls(name, FileTable(to_frame(table), options), is_from_file)

    def get_label(self, column: str) -> str:
        return repr(f"{self.name}.{column}" if self.name else column)

    def get_column(self, column: str, rows: Array | None = None) -> pd.Series:
        """Return a column, or its `rows`, of which -1 gives a missing value."""
        frame = self.data.frame
        names = [str(label) for label in frame.columns.tolist()]
        cells = frame.iloc[:, find_columns([column], names, self.data.options.source)[0]]
        if rows is None:
            return cells
        if (has_missing := rows.min(initial=0) < 0) and cells.dtype.kind in "iub":
            cells = cells.convert_dtypes()  # floats would round long integers
        return pd.Series(
            cells.array.take(rows, allow_fill=has_missing), name=cells.name, copy=False
        )

    def get_key(self, column: str, rows: Array | None = None) -> KeyColumn:
        cells = self.get_column(column, rows)
        is_untyped = self.is_from_file and isinstance(cells.dtype, pd.StringDtype)
        return KeyColumn(cells, self.get_label(column), is_untyped)

    def parse_times(self, column: str, learned_day_first: bool | None) -> Times:
        cells, label = self.get_column(column), self.get_label(column)
        return parse_times(cells, label, self.data.options, learned_day_first)


def read_sources(X: Any, tables: Any, relations: list[Relation]) -> dict[str, SourceTable]:
    names = [relation.table for relation in relations]
    if not isinstance(tables, Mapping) or not set(names) <= set(tables):
        given = f"the keys {list(tables)}" if isinstance(tables, Mapping) else f"{tables!r:.40}"
        raise EvofitError(
            f"tables (--schema) must be a dict with the related tables {names}; got {given}."
        )
    sources = {name: SourceTable.from_argument(name, tables[name]) for name in names}
    return {MAIN: SourceTable.from_argument(MAIN, X)} | sources


@dataclass
class EventTable:
    """The events that are visible to at least one row of the main table, in timeline order.

    `rows` has each event's row index in its own table and in each of that table's lookups.
    `row_keys` and `cutoffs` are per row of the main table.
    """

    join: AsOfJoin
    rows: dict[str, Array]
    row_keys: Array
    cutoffs: Array
    is_timed: bool

    def select_rows(self, main_rows: Array | slice) -> Self:
        keys, cutoffs = self.row_keys[main_rows], self.cutoffs[main_rows]
        join = AsOfJoin.from_rows(self.join.events, keys, cutoffs, self.join.ticks_per_unit)
        visible = join.find_visible_events()
        rows = {name: indices[visible] for name, indices in self.rows.items()}
        return type(self)(join.select_events(visible), rows, keys, cutoffs, self.is_timed)


@dataclass
class JoinedTables:
    """`lookup_rows` has, per lookup of the main table, each main row's index in it, or -1.

    `match_rates` has the fraction of each table's parent keys that occur in it, and their number.
    """

    sources: dict[str, SourceTable]
    relations: dict[str, Relation]
    times: dict[str, Times]
    ticks: dict[str, Array]
    ticks_per_unit: float
    lookup_rows: dict[str, Array] = field(default_factory=dict)
    events: dict[str, EventTable] = field(default_factory=dict)
    match_rates: dict[str, tuple[float, int]] = field(default_factory=dict)

    @classmethod
    def from_sources(
        cls,
        sources: dict[str, SourceTable],
        relations: list[Relation],
        time_column: str | None,
        lookups: Collection[str],
        day_first: Mapping[str, bool | None],
    ) -> Self:
        columns = {MAIN: time_column} | {x.table: x.time_column for x in relations}
        times = {
            name: sources[name].parse_times(column, day_first.get(name))
            for name, column in columns.items()
            if column is not None and any(x.time_column for x in relations)
        }
        ticks, ticks_per_unit = convert_to_ticks(list(times.values())) if times else ([], 1.0)
        if times and (missing_count := times[MAIN].is_missing.sum()):
            raise EvofitError(
                f"Every row needs a cutoff, but {times[MAIN].label} is missing in "
                f"{missing_count:,} of them. Fill it in, or leave those rows out."
            )
        joined = cls(
            sources,
            {x.table: x for x in relations},
            times,
            dict(zip(times, ticks, strict=True)),
            ticks_per_unit,
        )
        for relation in relations:
            joined._join_table(relation, relation.table in lookups)
        return joined

    def factorize_keys(self, table: str) -> KeyCodes:
        return factorize_keys(self.sources[table], self.relations[table])

    def count_sampled_levels(self, table: str, column: tuple[str, str]) -> int:
        """Return the number of distinct values of a (table, column) in a sample of the events."""
        rows = self.events[table].rows[column[0]]
        cells = self.sources[column[0]].get_column(column[1], rows[:: 1 + len(rows) // SAMPLE_SIZE])
        return len(factorize_strings(cells)[1]) - 1

    def select_rows(self, main_rows: Array) -> Self:
        """Return the event tables of some rows of the main table."""
        events = {name: table.select_rows(main_rows) for name, table in self.events.items()}
        return replace(self, events=events)

    def _join_table(self, relation: Relation, is_lookup: bool) -> None:
        name, parent = relation.table, relation.parent or MAIN
        base = next((table for table in self.events.values() if parent in table.rows), None)
        base_rows = self.lookup_rows if base is None else base.rows
        codes = match_keys(
            [
                (
                    self.sources[parent].get_key(a, base_rows.get(parent)),
                    self.sources[name].get_key(b),
                )
                for a, b in relation.key_pairs
            ]
        )
        rows = np.flatnonzero(codes.child >= 0)
        counts = np.bincount(codes.child[rows], minlength=codes.key_count)
        self.match_rates[name] = np.count_nonzero(counts) / max(len(counts), 1), len(counts)
        if not is_lookup:
            self.events[name] = self._join_events(name, base, codes, rows)
            return
        if counts.max(initial=0) > 1:
            row = (codes.child == counts.argmax()).argmax()
            key = {b: self.sources[name].get_column(b).tolist()[row] for _, b in relation.key_pairs}
            raise EvofitError(
                f"Table {name!r} had one row per key at fit, but now has {counts.max()} with "
                f"{key}. Remove the duplicates."
            )
        row_by_key = np.full(codes.key_count + 1, -1)
        row_by_key[codes.child[rows]] = rows
        base_rows[name] = row_by_key[codes.parent]

    def _join_events(
        self, name: str, parent: EventTable | None, codes: KeyCodes, rows: Array
    ) -> EventTable:
        """Join the table's `rows` to the events of `parent`, or else to the main table."""
        if is_timed := name in self.times:
            rows = rows[~self.times[name].is_missing[rows]]
        if parent is None:
            row_keys, keys, key_count = codes.parent, codes.child[rows], codes.key_count
        else:
            rows, parent_rows = _pair_rows(name, codes, rows)
            offsets, parent_times = parent.join.events
            row_keys, key_count = parent.row_keys, len(offsets) - 1
            keys = np.arange(key_count).repeat(np.diff(offsets))[parent_rows]
        times = self.ticks[name][rows] if is_timed else np.zeros(len(rows), np.int64)
        if parent and parent.is_timed:
            inherited = parent_times[parent_rows]
            times, is_timed = np.maximum(times, inherited) if is_timed else inherited, True
        cutoffs = self.ticks[MAIN] if is_timed else np.ones(len(row_keys), np.int64)
        # Events that no row can see are dropped here, so they cannot even affect type inference.
        last_cutoffs = np.full(key_count + 1, cutoffs.min() if len(cutoffs) else 0)
        np.maximum.at(last_cutoffs, row_keys, cutoffs)
        keys[times >= last_cutoffs[keys]] = -1
        timeline, order = Timeline.from_unsorted(keys, times, key_count)
        join = AsOfJoin.from_rows(timeline, row_keys, cutoffs, self.ticks_per_unit)
        return EventTable(join, {name: rows[order]}, row_keys, cutoffs, is_timed)


def factorize_keys(source: SourceTable, relation: Relation) -> KeyCodes:
    """Return the codes of all of a table's keys, whether or not its parent has them."""
    keys = [source.get_key(key) for _, key in relation.key_pairs]
    return match_keys([(key, key) for key in keys])


def _pair_rows(name: str, codes: KeyCodes, rows: Array) -> tuple[Array, Array]:
    """Return the (child, parent) row indices of an inner join."""
    (offsets, _), order = Timeline.from_unsorted(codes.parent, codes.parent * 0, codes.key_count)
    keys = codes.child[rows]
    if len(order) == codes.key_count:
        return rows, order[keys]
    counts = np.diff(offsets)[keys]
    job = f"Table {name!r} joins its parent many-to-many, in {counts.sum():,} pairs of rows, which"
    check_memory(_BYTES_PER_JOINED_ROW * counts.sum(), job, "Check its `on`, or aggregate it first")
    starts = (offsets[keys] - counts.cumsum() + counts).repeat(counts)
    return rows.repeat(counts), order[starts + np.arange(len(starts))]
