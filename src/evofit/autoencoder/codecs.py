"""Map each typed column to network features, and features back to the user's values.

Cells are parsed by `tables.columns`; a codec only selects and one-hot encodes the result.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from evofit.onnx_export import NotExportableError, Tensor, hstack, lookup, where
from evofit.tables import onnx_ops
from evofit.tables.cells import MAX_EXACT_INTEGER, factorize_strings, is_missing_marker
from evofit.tables.columns import CategoryColumn, Column, DateColumn, NumberColumn
from evofit.tables.frames import ParseOptions
from evofit.tables.onnx_ops import SECONDS_PER_DAY
from evofit.utils.arrays import Array

MAX_ONE_HOT_LEVELS = 50  # rarer levels share one feature, so that no column dominates the loss
_MAX_WORDS = 16
_TIME_OF_DAY_ORIGIN = 10_957  # 2000-01-01, the date that `tables.dates` gives a bare time


class Codec(ABC):
    column: Column
    width: int

    @abstractmethod
    def encode(self, cells: pd.Series, options: ParseOptions) -> Array:
        """Return features of shape (n_rows, width), all NaN for a missing value."""

    @abstractmethod
    def export(self, cells: Tensor) -> Tensor:
        """Return `encode` in ONNX, for cells of shape (n_rows, 1)."""

    @abstractmethod
    def decode(self, features: Array) -> pd.Series:
        """Return the values that `features` represent."""

    def find_empty_cells(self, cells: pd.Series) -> Array:
        """Return which of `cells` hold no value. A cell that merely cannot be parsed holds one."""
        if cells.dtype.kind in "iufbmM":
            return np.asarray(cells.isna())
        codes, strings = factorize_strings(cells)
        return np.asarray(is_missing_marker(strings)[codes])

    def insert_values(
        self, cells: pd.Series, indices: Array, values: pd.Series, options: ParseOptions
    ) -> pd.Series:
        """Return a copy of `cells` with decoded `values` at the positions `indices`."""
        if _holds_strings(cells):
            values = self._format_values(values, cells, options)
        else:
            values = self._cast_values(values, cells)
        if isinstance(cells.dtype, pd.CategoricalDtype):
            absent = pd.Index(values.dropna().unique()).difference(cells.cat.categories)
            cells = cells.cat.add_categories(absent)
        cells = cells.copy()
        try:
            cells.iloc[indices] = values.to_numpy(object if cells.dtype == object else None)
        except TypeError, ValueError:  # the dtype cannot hold them, as for 2.5 in an integer column
            are_numbers = cells.dtype.kind in "iuf" and values.dtype.kind == "f"
            is_exact = are_numbers and not (cells.abs() >= MAX_EXACT_INTEGER).any()
            cells = cells.astype(float if is_exact else object)
            cells.iloc[indices] = values.to_numpy(cells.dtype)
        return cells

    def _format_values(
        self, values: pd.Series, cells: pd.Series, options: ParseOptions
    ) -> pd.Series:
        """Return decoded values as strings that parse under the same rules as the `cells`."""
        return values.map(str, na_action="ignore")

    def _cast_values(self, values: pd.Series, cells: pd.Series) -> pd.Series:
        return values

    def to_data(self) -> dict[str, Any]:
        return {}


@dataclass
class NumberCodec(Codec):
    column: NumberColumn
    is_duration: bool
    width = 1

    def encode(self, cells: pd.Series, options: ParseOptions) -> Array:
        values = self.column.parse(cells, options)
        return np.where(np.isinf(values), np.clip(values, *self._limits), values)[:, None]

    def export(self, cells: Tensor) -> Tensor:
        return where(cells.isinf(), cells.clip(*self._limits), cells)

    @property
    def _limits(self) -> tuple[float, float]:
        """Substitutes for infinities, far enough outside the training range to be anomalous."""
        origin = float(self.column.origin)
        low, high = self.column.low + origin, self.column.high + origin
        margin = high - low or 1.0
        return low - margin, high + margin

    def decode(self, features: Array) -> pd.Series:
        values = pd.Series(features[:, 0], dtype=float)
        return pd.to_timedelta(values, unit="s") if self.is_duration else values

    def _format_values(
        self, values: pd.Series, cells: pd.Series, options: ParseOptions
    ) -> pd.Series:
        if self.is_duration:
            values = values.dt.total_seconds()
        if self.column.duration_unit:
            return values.round().astype(int).map(_format_duration)
        separator, suffix = self.column.get_cast_separator(cells, options), self.column.unit
        if cells.dropna().head(100).astype(str).str.endswith("%").mean() > 0.5:
            values, suffix = 100 * values, "%"
        digits = values.map(
            partial(np.format_float_positional, precision=10, fractional=False, trim="-")
        )
        return digits.str.replace(".", separator) + (f" {suffix}" if suffix.isalpha() else suffix)

    def _cast_values(self, values: pd.Series, cells: pd.Series) -> pd.Series:
        if pd.api.types.infer_dtype(cells) == "boolean":
            return values > 0.5
        if cells.dtype.kind == "m":
            return pd.to_timedelta(values, unit="s").dt.as_unit(cells.dt.unit)
        return values.astype(cells.dtype) if cells.dtype.kind == "f" else values

    def to_data(self) -> dict[str, Any]:
        return {"duration": self.is_duration}


@dataclass
class CategoryCodec(Codec):
    """One-hot features for the most frequent levels, and one feature for all others.

    `codes` are all repeated levels' codes in `column`, and `labels` their original cell values.
    """

    column: CategoryColumn
    codes: list[int]
    labels: list[Any]

    def __post_init__(self) -> None:
        self._one_hot_codes = np.array(self.codes[:MAX_ONE_HOT_LEVELS])
        self.width = len(self._one_hot_codes) + 1

    @classmethod
    def fit(cls, column: CategoryColumn, cells: pd.Series, options: ParseOptions) -> CategoryCodec:
        cells = cells[~_find_blank_cells(cells)]
        codes, first_indices = np.unique(column.encode(cells, options), return_index=True)
        # Codes are in descending order of frequency; the last is for rare levels.
        count = (codes < len(column.levels)).sum()
        labels = cells.iloc[first_indices[:count]].tolist()
        labels = [value if isinstance(value, str | int | float) else str(value) for value in labels]
        return cls(column, codes[:count].astype(int).tolist(), labels)

    def encode(self, cells: pd.Series, options: ParseOptions) -> Array:
        one_hot = self.column.encode(cells, options) == self._one_hot_codes
        features = np.column_stack([one_hot, ~one_hot.any(axis=1)]).astype(float)
        features[_find_blank_cells(cells)] = np.nan
        return features

    def export(self, cells: Tensor) -> Tensor:
        one_hot = CategoryColumn.export([self.column], cells).equals(self._one_hot_codes)
        features = hstack([one_hot, ~one_hot.any(axis=1).expand_dims(1)], float)
        levels = {onnx_ops.fold_case(level) for level in self.column.levels if level}
        markers = dict.fromkeys(sorted({"", *onnx_ops.ONNX_MISSING_STRINGS} - levels), 1)
        return where(lookup(onnx_ops.export_fold_case(cells, 1), markers, 0) > 0, np.nan, features)

    def decode(self, features: Array) -> pd.Series:
        labels = pd.Series(self.labels[:MAX_ONE_HOT_LEVELS] or [None])
        return labels[features[:, : len(labels)].argmax(axis=1)].reset_index(drop=True)

    def find_empty_cells(self, cells: pd.Series) -> Array:
        return _find_blank_cells(cells)

    def encode_levels(self, cells: pd.Series, options: ParseOptions) -> Array:
        """Return each cell's index in `labels`, or NaN for a missing value or an unknown level."""
        indices = np.full(len(self.column.levels) + 1, np.nan)
        indices[self.codes] = np.arange(len(self.codes))
        return np.asarray(indices[self.column.encode(cells, options)[:, 0].astype(int)])

    def to_data(self) -> dict[str, Any]:
        return {"codes": self.codes, "labels": self.labels}


@dataclass
class DateCodec(Codec):
    """Days since the first training date, the hour, and a weekend indicator.

    Decoded values are rounded to `resolution_seconds`: a day, unless the column has times.
    """

    column: DateColumn
    resolution_seconds: int
    width = 3

    @classmethod
    def fit(cls, column: DateColumn, cells: pd.Series, options: ParseOptions) -> DateCodec:
        hours = cls(column, 1).encode(cells, options)[:, 1]
        return cls(column, 1 if (hours > 0).any() else int(SECONDS_PER_DAY))

    def encode(self, cells: pd.Series, options: ParseOptions) -> Array:
        days = (self.column.parse(cells, options) - np.datetime64(0, "s")) / np.timedelta64(1, "D")
        weekday = (np.floor(days) + 3) % 7  # 1970-01-01 was a Thursday
        return np.column_stack([days - self.column.origin, days % 1 * 24, weekday // 5])

    def export(self, cells: Tensor) -> Tensor:
        days = self.column.export_ticks(cells) / self.column.ticks_per_day
        features = hstack([days - self.column.origin, days % 1 * 24, (days.floor() + 3) % 7 // 5])
        return where(abs(cells) < onnx_ops.MAX_EPOCH_SECONDS, features, np.nan)

    def decode(self, features: Array) -> pd.Series:
        # The hour feature gives the time of day far more precisely than the day count does.
        time_of_day = features[:, 1].clip(0, 24) / 24
        days = np.round(features[:, 0] + self.column.origin - time_of_day) + time_of_day
        ticks = np.round(days * SECONDS_PER_DAY / self.resolution_seconds).astype(np.int64)
        return self._localize_times((ticks * self.resolution_seconds).astype("datetime64[s]"))

    def _format_values(
        self, values: pd.Series, cells: pd.Series, options: ParseOptions
    ) -> pd.Series:
        if cells.dropna().head(100).astype(str).str.match(r"\s*\d\d?:").mean() > 0.5:
            return values.dt.strftime("%H:%M:%S")
        return (values.dt.date if self.resolution_seconds == SECONDS_PER_DAY else values).map(str)

    def _cast_values(self, values: pd.Series, cells: pd.Series) -> pd.Series:
        if cells.dtype.kind in "iuf" and cells.notna().any():
            if cells.max() < 100_000:  # a spreadsheet's serial dates
                return (values - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
            digit_count = len(f"{cells.max():.0f}")
            return values.dt.strftime("%Y%m%d%H%M%S").str[:digit_count].astype(int)
        if isinstance(cells.dtype, pd.PeriodDtype):
            return values.dt.to_period(cells.dt.freq)
        if cells.dtype.kind == "M" and bool(zone := cells.dt.tz) != bool(self.column.time_zone):
            return values.dt.tz_localize(zone, ambiguous=False, nonexistent="shift_forward")
        kind = pd.api.types.infer_dtype(cells)
        return values.dt.date if kind == "date" else values.dt.time if kind == "time" else values

    def is_time_of_day(self, days: Array) -> bool:
        """Return whether the day features are those of times without a date."""
        return self.column.origin == _TIME_OF_DAY_ORIGIN and not (days >= 1).any()

    def _localize_times(self, times: Array) -> pd.Series:
        return pd.Series(times).dt.tz_localize(
            self.column.time_zone, ambiguous=np.zeros(len(times), bool), nonexistent="shift_forward"
        )

    def to_data(self) -> dict[str, Any]:
        return {"step": self.resolution_seconds}


class TextCodec(Codec):
    """Indicators of the most frequent words, and the length. Text cannot be decoded from them."""

    def __init__(self, column: Column) -> None:
        word_count = len(column.get_feature_specs(0)) - 1
        self.column, self._indices = column, [*range(min(word_count, _MAX_WORDS)), word_count]
        self.width = len(self._indices)

    def encode(self, cells: pd.Series, options: ParseOptions) -> Array:
        return self.column.encode(cells, options)[:, self._indices]

    def export(self, cells: Tensor) -> Tensor:
        component = f"The free text in column {self.column.name!r}"
        remedy = "Fit without that column, or give it the type category."
        raise NotExportableError.from_component(component, remedy)

    def decode(self, features: Array) -> pd.Series:
        return pd.Series([None] * len(features), dtype=object)


def fit_codec(column: Column, cells: pd.Series, options: ParseOptions) -> Codec:
    match column:
        case NumberColumn():
            return NumberCodec(column, cells.dtype.kind == "m")
        case CategoryColumn():
            return CategoryCodec.fit(column, cells, options)
        case DateColumn():
            return DateCodec.fit(column, cells, options)
    return TextCodec(column)


def deserialize_codec(column: Column, data: dict[str, Any]) -> Codec:
    match column:
        case NumberColumn():
            return NumberCodec(column, data["duration"])
        case CategoryColumn():
            return CategoryCodec(column, data["codes"], data["labels"])
        case DateColumn():
            return DateCodec(column, data["step"])
    return TextCodec(column)


def _find_blank_cells(cells: pd.Series) -> Array:
    codes, strings = factorize_strings(cells)
    return np.asarray(np.array([not string for string in strings])[codes])


def _holds_strings(cells: pd.Series) -> bool:
    values = cells.cat.categories if isinstance(cells.dtype, pd.CategoricalDtype) else cells
    return bool(pd.api.types.infer_dtype(values) == "string" and cells.notna().any())


def _format_duration(seconds: int) -> str:
    minutes, remainder = divmod(abs(seconds), 60)
    return f"{'-' * (seconds < 0)}{minutes // 60}:{minutes % 60:02}:{remainder:02}"
