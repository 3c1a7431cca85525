"""The column types. Each encodes its cells in the same way at fit and at predict."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from evofit.onnx_export import NotExportableError, Tensor, hstack, lookup, where
from evofit.tables import onnx_ops
from evofit.tables.cells import (
    BOOLEAN_DIGITS,
    cast_to_float,
    factorize_strings,
    format_cell,
    is_placeholder,
    normalize_code,
    normalize_level,
    normalize_value,
    subtract_origin,
)
from evofit.tables.conventions import DATE_ORDER, DECIMAL_SEPARATOR, MIN_EVIDENCE_AT_PREDICT
from evofit.tables.dates import ISO_PATTERN, ParsedDates, parse_dates
from evofit.tables.encoded import FeatureKind, FeatureSpec
from evofit.tables.frames import LayoutError, ParseOptions
from evofit.tables.numbers import (
    convert_duration,
    normalize_width,
    parse_by_separator,
    protect_typed_numbers,
    select_values,
    strip_affixes,
)
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError
from evofit.utils.serialization import stored_as

_MAX_MAGNITUDE = 1e18  # its square is finite in float32
_UNSPACED_SCRIPTS = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"([^\W_{_UNSPACED_SCRIPTS}]+)|(?=([{_UNSPACED_SCRIPTS}]{{2}}))")


@dataclass
class Column(ABC):
    STORED_NAME: ClassVar[str]

    name: str = field(metadata=stored_as("name"))

    @abstractmethod
    def get_feature_specs(self, index: int) -> list[FeatureSpec]:
        """Describe the output of `encode`, for the column at `index` in the encoder."""

    @abstractmethod
    def encode(self, cells: pd.Series, options: ParseOptions) -> Array:
        """Return (rows, features). Missing numbers are NaN; categories are codes from 0."""

    def encode_scalar(self, cell: object) -> float | None:
        """Encode one cell without pandas, or return None if it needs `encode`."""
        return None

    @classmethod
    def export(cls, columns: Sequence[Self], cells: Tensor) -> Tensor:
        """Build `encode` in ONNX for `cells` of shape (rows, len(columns))."""
        raise NotExportableError.from_component(f"The free text in column {columns[0].name!r}")

    def _check_unparsed(self, texts: list[str], is_unparsed: Array, expected: str) -> None:
        for i in np.flatnonzero(is_unparsed).tolist():
            if not is_placeholder(texts[i]):
                is_at_top = i == 0 and not is_unparsed[:-1].all()
                raise (LayoutError if is_at_top else EvofitError)(
                    f"Column {self.name!r} should hold {expected}, but has {texts[i]!r:.60}. "
                    "Correct that cell or leave it empty."
                )


@dataclass
class NumberColumn(Column):
    """One feature: `(value - origin - shift) / scale`.

    Attributes:
        allows_unparsed: whether text that is not a number is a missing value, and not an error.
        low, high: the training range, less `origin`. They replace infinities.
        shift, scale: keep extreme values distinct in float32.
        origin: subtracted exactly from integers that float64 would round.
        unit: a suffix of the cells, such as "kg".
        affixes: currency codes, flags and magnitudes, each with the power of ten that it implies.
        duration_unit: 60 if 25:30 means hours and minutes, 1 if minutes and seconds, and 0 if the
            cells are not durations. Durations are parsed to seconds.
    """

    STORED_NAME = "number"

    decimal_separator: str | None = field(default=None, metadata=stored_as("decimal"))
    allows_unparsed: bool = field(default=False, metadata=stored_as("has_words"))
    low: float = field(default=-np.inf, metadata=stored_as("low"))
    high: float = field(default=np.inf, metadata=stored_as("high"))
    shift: float = field(default=0.0, metadata=stored_as("shift"))
    scale: float = field(default=1.0, metadata=stored_as("scale"))
    origin: int = field(default=0, metadata=stored_as("origin"))
    unit: str = field(default="", metadata=stored_as("unit"))
    affixes: dict[str, int] = field(default_factory=dict, metadata=stored_as("affixes"))
    duration_unit: int = field(default=0, metadata=stored_as("duration_unit"))

    def get_feature_specs(self, index: int) -> list[FeatureSpec]:
        return [FeatureSpec(self.name, index, FeatureKind.NUMBER, 0)]

    def get_cast_separator(self, cells: pd.Series, options: ParseOptions) -> str:
        """Return the decimal separator for `cast_to_float`, the fast path of `parse`."""
        separator = options.decimal_separator or self.decimal_separator or options.default_separator
        return "." if cells.name in options.literal_columns else separator or "."

    def normalize_cells(self, cells: pd.Series, options: ParseOptions) -> tuple[Array, list[str]]:
        """Return `factorize_strings(cells)`, with the texts rewritten as plain numbers."""
        codes, texts = factorize_strings(cells)
        texts = protect_typed_numbers(cells, codes, texts, cells.name in options.literal_columns)
        if self.unit:
            texts = [text.removesuffix(self.unit) for text in texts]
        if self.low >= 0 and self.high <= 1:
            texts = [BOOLEAN_DIGITS.get(text.lower(), text) for text in texts]
        texts = normalize_width(texts)
        if self.duration_unit:
            texts = [convert_duration(text, self.duration_unit) for text in texts]
        if self.affixes:
            texts = [strip_affixes(text, self.affixes) for text in texts]
        return codes, texts

    def parse(self, cells: pd.Series, options: ParseOptions) -> Array:
        """Return the values in the user's units, as float64 of shape (rows,)."""
        if (values := cast_to_float(cells, self.get_cast_separator(cells, options))) is not None:
            return values
        codes, texts = self.normalize_cells(cells, options)
        parsed = parse_by_separator(texts)
        separator = options.decimal_separator or self._choose_separator(texts, parsed, options)
        numbers = select_values(parsed, separator)
        if not self.allows_unparsed:
            self._check_unparsed(texts, np.isnan(numbers), "numbers")
        return np.asarray(numbers[codes])

    def _choose_separator(
        self, texts: list[str], parsed: dict[str, Array], options: ParseOptions
    ) -> str | None:
        """Return the learned separator, or raise if the ambiguous cells may not follow it."""
        is_ambiguous = (parsed["."] < parsed[","]) | (parsed["."] > parsed[","])
        if not is_ambiguous.any():
            return None
        evidence = DECIMAL_SEPARATOR.collect_evidence(texts)
        separator = self.decimal_separator or options.default_separator
        separator = separator or evidence.infer_choice(MIN_EVIDENCE_AT_PREDICT)
        if separator is None and not any("," in text for text in texts):
            separator = "."
        evidence.check_choice(separator, self.name)
        if separator and not self.origin and not evidence.counts[separator]:
            # A decimal separator that is read as grouping multiplies the value by 1000.
            bound, other = max(-self.low, self.high), DECIMAL_SEPARATOR.get_other_choice(separator)
            is_inflated = (np.abs(parsed[separator]) > 10 * bound) & (
                np.abs(parsed[other]) <= bound
            )
            if is_inflated.any():
                i = int(is_inflated.argmax())
                raise EvofitError(
                    f"Column {self.name!r} has {texts[i]!r:.40}, which is {parsed[separator][i]:g} "
                    f"with the expected decimal separator ({separator!r}), but its training values "
                    f"reach only {bound:g}. Convert it to numbers, or pass "
                    f"{DECIMAL_SEPARATOR.format_options()}."
                )
        return separator

    def encode(self, cells: pd.Series, options: ParseOptions) -> Array:
        values = self.parse(cells, options)
        if self.origin:
            values = subtract_origin(self.origin, cells, values)
        if np.isinf(values).any():
            values = np.where(np.isinf(values), np.clip(values, self.low, self.high), values)
        if self.shift or self.scale != 1:
            values = (values - self.shift) / self.scale
        return np.asarray(np.minimum(np.maximum(values, -_MAX_MAGNITUDE), _MAX_MAGNITUDE)[:, None])

    def encode_scalar(self, cell: object) -> float | None:
        if not (type(cell) is int or type(cell) is float) or self.origin:
            return None
        if abs(cell) > _MAX_MAGNITUDE:
            return None
        value = (float(cell) - self.shift) / self.scale
        return None if abs(value) > _MAX_MAGNITUDE else value

    @classmethod
    def export(cls, columns: Sequence[Self], cells: Tensor) -> Tensor:
        parameters = [(c.origin, c.low, c.high, c.shift, c.scale) for c in columns]
        origin, low, high, shift, scale = np.array(parameters, float).T
        values = cells - origin
        values = where(values.isinf(), values.clip(low, high), values)
        scaled = ((values - shift) / scale).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        return where(cells.isnan(), cells, scaled)


@dataclass
class CategoryColumn(Column):
    """One feature: the index in `levels`, or `len(levels)` for a rare or unseen value.

    Attributes:
        levels: normalized, in descending order of frequency. "" is the level of missing values.
        rare_levels: values seen once that `normalize_code` would confuse with a level.
        spellings: training cells that the ONNX graph could not match to their level by case.
    """

    STORED_NAME = "category"

    levels: list[str] = field(default_factory=list, metadata=stored_as("known"))
    rare_levels: list[str] = field(default_factory=list, metadata=stored_as("rare"))
    spellings: list[str] = field(default_factory=list, metadata=stored_as("spellings"))

    def get_feature_specs(self, index: int) -> list[FeatureSpec]:
        return [FeatureSpec(self.name, index, FeatureKind.CATEGORY, len(self.levels) + 1)]

    @cached_property
    def _code_tables(self) -> tuple[dict[str, int], ...]:
        """Codes by level, `normalize_value` and `normalize_code`. Frequent levels win a tie."""
        exact = dict.fromkeys(self.rare_levels, len(self.levels))
        exact |= {level: code for code, level in enumerate(self.levels)}
        by_value = {normalize_value(x): exact[x] for x in reversed(self.levels + self.rare_levels)}
        return exact, by_value, {normalize_code(x): exact[x] for x in reversed(self.levels)}

    def _get_code(self, text: str) -> int:
        level = normalize_level(text)
        exact, by_value, by_code = self._code_tables
        if level in exact:
            return exact[level]
        if (value := normalize_value(level)) in by_value:
            return by_value[value]
        return by_code.get(normalize_code(level), len(self.levels))

    def encode(self, cells: pd.Series, options: ParseOptions) -> Array:
        text_indices, texts = factorize_strings(cells)
        return np.asarray(np.array([self._get_code(text) for text in texts])[text_indices, None])

    def encode_scalar(self, cell: object) -> float | None:
        return self._get_code(format_cell(cell)) if type(cell) in (str, int) else None

    def add_spellings(self, texts: list[str]) -> CategoryColumn:
        """Return a copy with the `spellings` among the distinct training cells `texts`."""
        levels, fold_case = set(self.levels), onnx_ops.fold_case
        pairs = ((text, normalize_level(text)) for text in texts)
        spellings = [text for text, x in pairs if x in levels and fold_case(text) != fold_case(x)]
        return replace(self, spellings=sorted(spellings))

    @classmethod
    def export(cls, columns: Sequence[Self], cells: Tensor) -> Tensor:
        folded = onnx_ops.export_fold_case(cells, len(columns))
        codes = [
            column._export_codes(cells.take([j], axis=1), folded.take([j], axis=1))
            for j, column in enumerate(columns)
        ]
        return hstack(codes).astype(float)

    def _export_codes(self, cells: Tensor, folded: Tensor) -> Tensor:
        """Look up the case-folded cell, or the cell itself where its case decides the code."""
        keys = self.levels + self.rare_levels
        keys = [*keys, *map(normalize_value, keys), *map(normalize_code, keys), *BOOLEAN_DIGITS, ""]
        texts = sorted(onnx_ops.generate_spellings(keys) | set(self.spellings))
        codes = {text: self._get_code(text.strip()) for text in texts}
        by_folded = dict.fromkeys(onnx_ops.ONNX_MISSING_STRINGS, codes[""])
        for text in sorted(codes, key=codes.__getitem__, reverse=True):
            by_folded[onnx_ops.fold_case(text)] = codes[text]
        exact = {t: code for t, code in codes.items() if by_folded[onnx_ops.fold_case(t)] != code}
        folded_codes = lookup(folded, by_folded, len(self.levels))
        if not exact:
            return folded_codes
        return where(lookup(cells, exact, -1) < 0, folded_codes, lookup(cells, exact, -1))


@dataclass
class DateColumn(Column):
    """Five features: days since `origin`, day of the year, day of the month, hour and weekday.

    Attributes:
        time_zone: timestamps with an offset are converted to local time in this zone.
        origin: the first training date, in days since 1970.
        resolution: a NumPy datetime unit, to which timestamps are truncated.
        is_dotted: whether `day_first` was learned from dates such as 12.31.2024.
        allows_unparsed: whether text that is not a date is a missing value, and not an error.
    """

    STORED_NAME = "date"

    day_first: bool | None = field(default=None, metadata=stored_as("day_first"))
    time_zone: str | None = field(default=None, metadata=stored_as("zone"))
    origin: float = field(default=0.0, metadata=stored_as("origin"))
    resolution: str = field(default="s", metadata=stored_as("resolution"))
    is_dotted: bool = field(default=False, metadata=stored_as("dotted"))
    allows_unparsed: bool = field(default=False, metadata=stored_as("has_words"))

    def get_feature_specs(self, index: int) -> list[FeatureSpec]:
        return [
            FeatureSpec(self.name, index, FeatureKind.INSTANT, 0),
            FeatureSpec(f"day of year of {self.name}", index, FeatureKind.DAY_OF_YEAR, 0),
            FeatureSpec(f"day of month of {self.name}", index, FeatureKind.DAY_OF_MONTH, 0),
            FeatureSpec(f"hour of {self.name}", index, FeatureKind.HOUR, 0),
            FeatureSpec(f"weekday of {self.name}", index, FeatureKind.CATEGORY, 8),
        ]

    def parse(self, cells: pd.Series, options: ParseOptions) -> Array:
        """Return the local times, as datetime64 of shape (rows,)."""
        dtype = f"datetime64[{self.resolution}]"
        if isinstance(cells.dtype, pd.PeriodDtype):
            cells = cells.dt.to_timestamp()
        if isinstance(cells.dtype, pd.DatetimeTZDtype):
            cells = cells.dt.tz_convert(self.time_zone) if self.time_zone else cells
            cells = cells.dt.tz_localize(None)
        if isinstance(cells.dtype, np.dtype) and cells.dtype.kind == "M":
            return np.asarray(cells.to_numpy().astype(dtype))
        codes, texts = factorize_strings(cells)
        dates = self.parse_texts(texts, options)
        if not self.allows_unparsed:
            self._check_unparsed(texts, np.isnat(dates.local_times), "dates")
        return np.asarray(dates.convert_to_zone(self.time_zone).astype(dtype)[codes])

    def parse_texts(self, texts: list[str], options: ParseOptions) -> ParsedDates:
        return parse_dates(texts, *self._choose_orders(texts, options))

    def _choose_orders(self, texts: list[str], options: ParseOptions) -> tuple[bool, bool]:
        """Return the flags of `parse_dates`, or raise if ambiguous cells may not follow them."""
        if options.day_first is not None:
            return options.day_first, options.day_first
        if len(texts) <= 2 and ISO_PATTERN.fullmatch(texts[0]):  # the fast path for one row
            return True, True
        day_first = options.default_day_first if self.day_first is None else self.day_first
        evidence = DATE_ORDER.collect_evidence(texts)
        if evidence.counts[None] and not self.is_dotted:  # no locale writes month.day.year
            dotted = {text for text in texts if "." in text[:3]}
            DATE_ORDER.collect_evidence(sorted(dotted)).check_choice(True, self.name)
            if dotted:
                evidence = DATE_ORDER.collect_evidence([x for x in texts if x not in dotted])
        if day_first is None:
            day_first = evidence.infer_choice(MIN_EVIDENCE_AT_PREDICT)
        evidence.check_choice(day_first, self.name)
        return bool(day_first), day_first is not False or not self.is_dotted

    def _count_days(self, timestamps: Array) -> Array:
        day = np.timedelta64(1, "D")
        if self.resolution == "s":
            return np.asarray((timestamps - np.datetime64(0, "s")) / day - self.origin)
        # Subtracting before the division preserves microseconds.
        return np.asarray((timestamps - np.datetime64(int(self.origin), "D")) / day)

    def encode(self, cells: pd.Series, options: ParseOptions) -> Array:
        timestamps, day = self.parse(cells, options), np.timedelta64(1, "D")
        dates = timestamps.astype("datetime64[D]")
        weekdays = (dates.astype(np.int64) + 3) % 7  # 1970-01-01 was a Thursday
        return np.column_stack(
            [
                self._count_days(timestamps),
                (dates - timestamps.astype("datetime64[Y]")) / day,
                (dates - timestamps.astype("datetime64[M]")) / day,
                (timestamps - dates) / np.timedelta64(1, "h"),
                np.where(np.isnat(timestamps), 7, weekdays),
            ]
        )

    def export_ticks(self, seconds: Tensor) -> Tensor:
        """Convert Unix time in seconds to local time in whole units of `resolution`."""
        if self.time_zone:
            seconds = seconds + onnx_ops.export_zone_offsets(seconds, self.time_zone)
        microseconds_per_tick = 1e6 * onnx_ops.SECONDS_PER_DAY / self.ticks_per_day
        return (seconds * 1e6).apply("Round") // microseconds_per_tick

    @property
    def ticks_per_day(self) -> float:
        return float(np.timedelta64(1, "D") / np.array(1, f"timedelta64[{self.resolution}]"))

    @classmethod
    def export(cls, columns: Sequence[Self], cells: Tensor) -> Tensor:
        return hstack([c._export_features(cells.take([j], axis=1)) for j, c in enumerate(columns)])

    def _export_features(self, seconds: Tensor) -> Tensor:
        is_valid, day = abs(seconds) < onnx_ops.MAX_EPOCH_SECONDS, self.ticks_per_day
        ticks = self.export_ticks(where(is_valid, seconds, 0.0))
        dates = ticks // day
        is_fine = self.resolution != "s"
        days = (ticks - self.origin * day) / day if is_fine else ticks / day - self.origin
        hours = (ticks - dates * day) / (day / 24)
        features = hstack([days, *onnx_ops.export_calendar(dates), hours, (dates + 3) % 7])
        return where(is_valid, features, np.array([np.nan] * 4 + [7]))


def tokenize_text(text: str) -> set[str]:
    """Return the case-folded words, or character bigrams in scripts that have no spaces."""
    return {word or bigram for word, bigram in _TOKEN.findall(text.casefold())}


@dataclass
class TextColumn(Column):
    """An indicator feature for each of the most frequent `words`, then the length."""

    STORED_NAME = "text"

    words: list[str] = field(default_factory=list, metadata=stored_as("words"))

    def get_feature_specs(self, index: int) -> list[FeatureSpec]:
        names = [f"{word!r} in {self.name}" for word in self.words]
        indicators = [FeatureSpec(name, index, FeatureKind.WORD, 0) for name in names]
        return [*indicators, FeatureSpec(f"length of {self.name}", index, FeatureKind.LENGTH, 0)]

    def encode(self, cells: pd.Series, options: ParseOptions) -> Array:
        codes, texts = factorize_strings(cells)
        word_indices = {word: j for j, word in enumerate(self.words)}
        features = np.zeros((len(texts), len(word_indices) + 1), np.float32)
        for row, text in zip(features, texts, strict=True):
            row[[word_indices[word] for word in tokenize_text(text) & word_indices.keys()]] = 1
            row[-1] = len(text)
        return np.asarray(features[codes])


COLUMN_TYPES: dict[str, type[Column]] = {
    cls.STORED_NAME: cls for cls in (NumberColumn, CategoryColumn, DateColumn, TextColumn)
}
