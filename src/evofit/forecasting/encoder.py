"""Convert a long table, with one row for each series and period, to a `History`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from evofit.forecasting.covariates import CovariateEncoder
from evofit.forecasting.features import Calendar
from evofit.forecasting.frequency import DAY, Frequency, Times, infer_frequency, parse_times
from evofit.forecasting.history import History, describe_series, factorize_series, find_similar_keys
from evofit.forecasting.panel import Panel
from evofit.tables.cells import factorize_strings
from evofit.tables.columns import DateColumn, NumberColumn
from evofit.tables.frames import ParseOptions, find_columns, get_parse_options, to_frame
from evofit.tables.limits import check_memory
from evofit.tables.number_inference import infer_number_column
from evofit.utils.arrays import Array, make_rng, sample_indices
from evofit.utils.errors import EvofitError
from evofit.utils.serialization import deserialize_fields, serialize_fields, stored_as

_SAMPLE_ROWS = 300_000
_CHUNK_ROWS = 1_000_000
_MAX_ABSENT_FRACTION = 0.8


@dataclass(frozen=True)
class TableSchema:
    """The roles of a table's columns, and the rules for irregular rows."""

    target: str = field(metadata=stored_as("target"))
    time_column: str = field(metadata=stored_as("time_column"))
    series_columns: list[str] = field(metadata=stored_as("series_columns"))
    known_columns: list[str] = field(metadata=stored_as("known_columns"))
    horizon: int = field(metadata=stored_as("horizon"))
    absent_periods: str = field(metadata=stored_as("absent_periods"))
    duplicates: str = field(metadata=stored_as("duplicates"))


class Rows(NamedTuple):
    """A table's rows. `series` indexes `keys` and `series_rows`; `time_indices` indexes `times`."""

    frame: pd.DataFrame
    options: ParseOptions
    series: Array
    series_rows: Array
    keys: pd.DataFrame
    time_indices: Array
    times: Times


def select_columns(table: Any, names: list[str], source: str) -> tuple[pd.DataFrame, ParseOptions]:
    """Return the columns or index levels `names` of `table`. Errors call a frame `source`."""
    frame, options = to_frame(table), get_parse_options(table)
    if options.source == ParseOptions().source:
        options = options._replace(source=source)
    if levels := [name for name in frame.index.names if name in names and name not in frame]:
        frame = frame.reset_index(levels)
    indices = find_columns(names, [str(label) for label in frame], options.source)
    if not len(frame):
        raise EvofitError(f"There are no rows in {options.source}.")
    return frame.iloc[:, indices].set_axis(names, axis=1), options


def read_rows(
    frame: pd.DataFrame,
    options: ParseOptions,
    schema: TableSchema,
    date_format: DateColumn | None = None,
) -> Rows:
    series, series_rows = factorize_series(frame, schema.series_columns, options.source)
    keys = frame[schema.series_columns].iloc[series_rows].reset_index(drop=True)
    time_indices, times = parse_times(frame[schema.time_column], options, date_format)
    return Rows(frame, options, series, series_rows, keys, time_indices, times)


def format_examples(indices: Array, describe_item: Callable[[int], str]) -> str:
    """Describe the first three of `indices`, and count the rest."""
    rest = f"; and {len(indices) - 3:,} more" if len(indices) > 3 else ""
    return "; ".join(describe_item(int(index)) for index in indices[:3]) + rest


@dataclass
class PanelEncoder:
    """Holds what was learned about a table's layout at fit."""

    schema: TableSchema
    frequency: Frequency
    date_format: DateColumn | None
    target_format: NumberColumn
    known: CovariateEncoder
    past: CovariateEncoder
    static: CovariateEncoder
    includes_year: bool = False

    @classmethod
    def fit(
        cls, rows: Rows, schema: TableSchema, frequency: str | int | None, types: dict[str, str]
    ) -> PanelEncoder:
        """Infer the frequency, and whether each column without a role is static or past-only."""
        frame, options = rows.frame, rows.options
        stride = min(len(frame) // _SAMPLE_ROWS + 1, len(rows.keys))
        sample = np.flatnonzero(rows.series % stride == 0)
        series, time_indices = rows.series[sample], rows.time_indices[sample]
        order = np.lexsort((rows.times.ticks[time_indices], series))
        is_gap, time_indices = np.diff(series[order]) == 0, time_indices[order]
        gaps = time_indices[:-1][is_gap], time_indices[1:][is_gap]
        grid = infer_frequency(rows.times, gaps, frequency, schema.time_column)

        named = {schema.target, schema.time_column, *schema.series_columns, *schema.known_columns}
        others = [name for name in frame if name not in named]
        static = [name for name in others if _is_static(frame[name], rows)]
        past = [name for name in others if name not in static]
        # A key with few values, such as a store, lets a model learn that value's own behaviour.
        keys = [name for name in schema.series_columns if 1 < rows.keys[name].nunique() <= 64]
        indices = sample_indices(len(frame), _SAMPLE_ROWS, make_rng(0, "forecast covariates"))
        sampled, per_series = frame.iloc[indices], frame.iloc[rows.series_rows]
        static_types = types | dict.fromkeys(keys, "category")
        return cls(
            schema,
            grid,
            rows.times.date_format,
            _fit_target_format(frame[schema.target], options),
            CovariateEncoder.fit(sampled[schema.known_columns], types, options, 12),
            CovariateEncoder.fit(sampled[past], types, options, 4),
            CovariateEncoder.fit(per_series[keys + static], static_types, options, 64),
            includes_year=bool(np.ptp(rows.times.ticks) > 540 * DAY),
        )

    @property
    def history_columns(self) -> list[str]:
        schema, covariates = self.schema, (self.known, self.past, self.static)
        names = [*schema.series_columns, schema.time_column, schema.target]
        return list(dict.fromkeys(names + [name for c in covariates for name in c.names]))

    def compute_periods(self, rows: Rows) -> Array:
        """Return each row's period."""
        name = self.schema.time_column
        periods, is_on_grid = self.frequency.compute_periods(rows.times, name)
        if not is_on_grid.all():
            cells = rows.frame[name]
            examples = format_examples(
                np.flatnonzero(~is_on_grid[rows.time_indices]),
                lambda row: f"{describe_series(rows.keys, rows.series[row])} at {cells.iloc[row]}",
            )
            raise EvofitError(
                f"time_column {name!r} of {rows.options.source} has times off the grid of "
                f"frequency {self.frequency.alias!r}: {examples}. Correct them, set frequency, "
                "or resample the table."
            )
        return np.asarray(periods[rows.time_indices])

    def describe_period(self, keys: pd.DataFrame, series: int, period: int) -> str:
        return f"{describe_series(keys, series)} at {self.frequency.format_period(period)}"

    def describe_cells(self, history: History, cells: Array) -> str:
        def describe_cell(cell: int) -> str:
            panel = history.panel
            series = int(np.searchsorted(panel.offsets, cell, "right")) - 1
            period = panel.first_periods[series] + cell - panel.starts[series]
            return self.describe_period(history.keys, series, period)

        return format_examples(cells, describe_cell)

    def encode_history(
        self, rows: Rows, earlier: History | None = None, *, check_density: bool = False
    ) -> tuple[History, list[str]]:
        """Return the history, and warnings about it.

        A series that `rows` begins within or just after `earlier` is continued from it.
        `check_density` rejects a table in which most periods are absent.
        """
        horizon, periods, warnings = self.schema.horizon, self.compute_periods(rows), []
        if len(similar := find_similar_keys(rows.keys)):
            examples = format_examples(similar, lambda series: describe_series(rows.keys, series))
            warnings.append(f"These similar keys are separate series: {examples}.")
        values = self._parse_target(rows)
        firsts, ends = _find_period_ranges(rows.series, periods, ~np.isnan(values), len(rows.keys))
        if not (has_values := ends > firsts).all():
            empty = np.flatnonzero(~has_values)
            examples = format_examples(empty, lambda series: describe_series(rows.keys, series))
            if not has_values.any():
                raise EvofitError(f"target {self.schema.target!r} has no value for {examples}.")
            warnings.append(f"Series with no target value are not forecast: {examples}.")
        keys, firsts, ends = rows.keys[has_values], firsts[has_values], ends[has_values]
        if self.schema.absent_periods == "zero":
            ends[:] = ends.max()
        row_firsts, continued, sources = firsts.copy(), np.zeros(0, int), np.zeros(0, int)
        if earlier is not None:
            sources = earlier.find_series(keys)
            is_near = firsts <= earlier.panel.end_periods[sources] + horizon
            continued = np.flatnonzero((sources >= 0) & is_near)
            sources = sources[continued]
            firsts[continued] = np.minimum(firsts[continued], earlier.panel.first_periods[sources])
        self._check_size(rows, keys, firsts, ends, check_density=check_density)
        widths = self.known.feature_count, self.past.feature_count, self.static.feature_count
        panel = Panel.make_empty(horizon, firsts, ends, widths)
        history = History(keys.reset_index(drop=True), panel)
        # Cells that need no row: those after the history, and those that `earlier` covers.
        is_covered = np.zeros(len(panel.values), bool)
        is_covered[panel.final_origins.cells[:, None] + np.arange(horizon)] = True
        if earlier is not None:
            panel.copy_history(earlier.panel, continued, sources, row_firsts[continued])
            limits = np.minimum(row_firsts[continued], earlier.panel.end_periods[sources])
            counts = limits - firsts[continued]
            for start, count in zip(panel.starts[continued], counts, strict=True):
                is_covered[start : start + count] = True
        series = (np.cumsum(has_values, dtype=np.int32) - 1)[rows.series]
        is_kept = has_values[rows.series] & (periods >= row_firsts[series])
        is_kept &= periods < ends[series]
        periods += (panel.starts - firsts)[series]
        del series
        kept = slice(None) if is_kept.all() else np.flatnonzero(is_kept)
        self._write_rows(history, rows.frame.iloc[kept], rows.options, periods[kept], values[kept])
        is_covered[periods[kept]] = True
        per_series = rows.frame.iloc[rows.series_rows[has_values]]
        panel.static[:] = self.static.encode_frame(per_series, rows.options)
        return history, warnings + self._handle_absent(history, np.flatnonzero(~is_covered))

    def _parse_target(self, rows: Rows) -> Array:
        name = self.schema.target
        values = self.target_format.parse(rows.frame[name], rows.options)
        if (is_huge := np.abs(values) > 1e100).any():
            raise EvofitError(
                f"target {name!r} must be finite, and below 1e100 in size; got "
                f"{values[is_huge][0]} in row {is_huge.argmax() + 1:,} of {rows.options.source}."
            )
        return values

    def _check_size(
        self, rows: Rows, keys: pd.DataFrame, firsts: Array, ends: Array, *, check_density: bool
    ) -> None:
        longest, count = int(np.argmax(ends - firsts)), float((ends - firsts).sum(dtype=float))
        first, last = (self.frequency.format_period(p[longest]) for p in (firsts, ends - 1))
        extent = (
            f"At frequency {self.frequency.alias!r}, {len(rows.frame):,} rows span {count:,.0f} "
            f"periods; {describe_series(keys, longest)} runs from {first} to {last}."
        )
        if check_density and len(rows.frame) < (1 - _MAX_ABSENT_FRACTION) * count:
            raise EvofitError(
                f"Most periods are absent. {extent} Correct any wrong time; or set frequency; or, "
                "if an absent period means zero, set absent_periods='zero'."
            )
        cell_bytes = 20 + 4 * (self.known.feature_count + self.past.feature_count)
        cell_count = count + len(ends) * self.schema.horizon
        check_memory(int(cell_bytes * cell_count), f"{extent} Holding them and the horizon")

    def _write_rows(
        self,
        history: History,
        frame: pd.DataFrame,
        options: ParseOptions,
        cells: Array,
        values: Array,
    ) -> None:
        """Write the targets and covariates of `frame` to `cells`, combining duplicates."""
        panel, counts = history.panel, None
        is_written = np.zeros(len(panel.values), bool)
        is_written[cells], panel.values[cells] = True, values
        if is_written.sum() < len(cells):
            counts = np.bincount(cells)
            if self.schema.duplicates == "error":
                raise EvofitError(
                    f"{options.source} has more than one row for "
                    f"{self.describe_cells(history, np.flatnonzero(counts > 1))}. "
                    "Name every column that identifies a series in series_columns; or set "
                    "duplicates='sum' or 'mean'; or, if daylight saving repeats an hour, give the "
                    "times a time zone."
                )
            groups = pd.Series(values).groupby(cells)
            combined = groups.sum(min_count=1) if self.schema.duplicates == "sum" else groups.mean()
            panel.values[combined.index] = combined
        for encoder, target in ((self.known, panel.known), (self.past, panel.past)):
            target[:, cells] = 0
            for start in range(0, len(cells) * bool(len(target)), _CHUNK_ROWS):
                chunk = slice(start, start + _CHUNK_ROWS)
                features = encoder.encode_frame(frame.iloc[chunk], options)
                if counts is None:
                    target[:, cells[chunk]] = features
                else:
                    np.add.at(target.T, cells[chunk], (features / counts[cells[chunk]]).T)

    def _handle_absent(self, history: History, cells: Array) -> list[str]:
        rule = self.schema.absent_periods
        if rule == "zero":
            history.panel.values[cells] = 0
        if rule == "zero" or not len(cells):
            return []
        problem = (
            f"{len(cells):,} of {history.panel.lengths.sum():,} periods of frequency "
            f"{self.frequency.alias!r} have no row: {self.describe_cells(history, cells)}."
        )
        if rule == "error":
            raise EvofitError(f"{problem} Add them, or set absent_periods='missing' or 'zero'.")
        return [f"{problem} They count as missing. If they mean zero, set absent_periods='zero'."]

    def make_calendar(self, panel: Panel) -> Calendar:
        firsts, ends = panel.first_periods, panel.end_periods + panel.horizon
        is_dense = ends.max() - firsts.min() <= len(panel.values)
        periods = np.arange(firsts.min(), ends.max()) if is_dense else panel.compute_periods()
        periods = periods if is_dense else np.unique(periods)
        values = self.frequency.compute_calendar(periods, include_year=self.includes_year)
        return Calendar(periods, values)

    def summarize_columns(self) -> list[dict[str, str]]:
        roles = {"known": self.known, "past-only": self.past, "static": self.static}
        rows = [row for role, encoder in roles.items() for row in encoder.summarize_columns(role)]
        return [row for row in rows if row["column"] not in self.schema.series_columns]

    def to_data(self) -> dict[str, Any]:
        return {
            "schema": serialize_fields(self.schema),
            "frequency": serialize_fields(self.frequency),
            "date_format": self.date_format and serialize_fields(self.date_format),
            "target_format": serialize_fields(self.target_format),
            "covariates": [encoder.to_data() for encoder in (self.known, self.past, self.static)],
            "includes_year": self.includes_year,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> PanelEncoder:
        known, past, static = map(CovariateEncoder.from_data, data["covariates"])
        schema = deserialize_fields(TableSchema, data["schema"])
        frequency = deserialize_fields(Frequency, data["frequency"])
        date_format = data["date_format"] and deserialize_fields(DateColumn, data["date_format"])
        target_format = deserialize_fields(NumberColumn, data["target_format"])
        return cls(
            schema,
            frequency,
            date_format,
            target_format,
            known,
            past,
            static,
            data["includes_year"],
        )


def _fit_target_format(cells: pd.Series, options: ParseOptions) -> NumberColumn:
    """Learn the separators and units of a target of text. Any other text is an error."""
    inferred = cells.dtype.kind not in "biuf" and infer_number_column(
        str(cells.name), cells, options
    )
    return (
        replace(inferred[0], allows_unparsed=False) if inferred else NumberColumn(str(cells.name))
    )


def _is_static(cells: pd.Series, rows: Rows) -> bool:
    is_numeric = isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf"
    values = cells.to_numpy() if is_numeric else factorize_strings(cells)[0]
    return np.array_equal(values, values[rows.series_rows][rows.series], equal_nan=True)


def _find_period_ranges(
    series: Array, periods: Array, is_observed: Array, series_count: int
) -> tuple[Array, Array]:
    """Return each series' first observed period, and the one after its last."""
    if not is_observed.all():
        series, periods = series[is_observed], periods[is_observed]
    firsts, lasts = np.full(series_count, 2**62), np.full(series_count, -(2**62))
    np.minimum.at(firsts, series, periods)
    np.maximum.at(lasts, series, periods)
    return firsts, lasts + 1
