"""Infer each column's type from its cells, without the target."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from evofit.tables.cells import (
    BOOLEAN_DIGITS,
    MAX_EXACT_INTEGER,
    count_unparsed,
    describe_unparsed,
    factorize_strings,
    is_missing_marker,
    is_placeholder,
    normalize_code,
    normalize_level,
    normalize_value,
    subtract_origin,
)
from evofit.tables.columns import (
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    TextColumn,
    tokenize_text,
)
from evofit.tables.conventions import DATE_ORDER
from evofit.tables.dates import (
    is_serial_date,
    match_date_patterns,
    parse_compact_dates,
    parse_dates,
    parse_serial_dates,
)
from evofit.tables.frames import DEFAULT_PARSE_OPTIONS, ParseOptions
from evofit.tables.identifiers import is_row_identifier
from evofit.tables.number_inference import infer_number_column
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError
from evofit.utils.formatting import format_list

# The column, or None if it is dropped, and a note for the user.
type InferredColumn = tuple[Column | None, str]

DECLARED_TYPE_NOTE = "its type was given"
CONSTANT_NOTE = "it is constant"
_EMPTY_NOTE = "it is empty"
_MAX_VOCABULARY_SIZE = 200
_SAMPLE_SIZE = 200
# A category's text is used only with more levels than this, of at most this median frequency.
_MIN_TEXT_LEVELS, _MAX_TEXT_LEVEL_FREQUENCY = 30, 20
_MIN_DATE_FRACTION = 0.8  # of the distinct cells
# Phrases are names, not free text, if they are this short and this fraction of the rows repeat.
_MAX_NAME_WORDS, _MIN_REPEATED_FRACTION = 8, 1 / 3
_MIN_COMPACT_DATES = 10  # distinct values, unless the name says "date"
_RECENT_SERIALS = (36_526, 51_136)  # the years 2000 to 2039
_DATE_NAME = re.compile(r"(?i)(^|[\W_])date($|[\W_])")


@dataclass
class TypeInferrer:
    """The inference rules. Each is a method, so that a migration can restore an earlier one."""

    options: ParseOptions
    drops_identifiers: bool

    def infer_column(self, name: str, cells: pd.Series) -> InferredColumn:
        if cells.dtype.kind == "c":
            raise EvofitError(f"Complex data not supported: split column {name!r} into two.")
        if _has_date_dtype(cells):
            return self.fit_date(name, cells)
        if cells.dtype.kind == "b" or isinstance(cells.dtype, pd.CategoricalDtype):
            return self.fit_category(name, *factorize_strings(cells))
        numeric = self.parse_as_numbers(name, cells)
        if numeric and (inferred := self.infer_from_numbers(*numeric, cells)):
            return inferred
        codes, texts = factorize_strings(cells)
        if self._are_dates(name, texts):
            return self.fit_date(name, cells, allow_unparsed=True)
        if numeric and not _are_booleans(texts):
            return self.fit_number(*numeric, cells)
        return self._fit_text(name, codes, texts) or self.fit_category(name, codes, texts)

    def parse_as_numbers(self, name: str, cells: pd.Series) -> tuple[NumberColumn, Array] | None:
        return infer_number_column(name, cells, self.options)

    def infer_from_numbers(
        self, column: NumberColumn, values: Array, cells: pd.Series
    ) -> InferredColumn | None:
        """Choose between a number, a date and a code; None if some cells are unparsed."""
        if _are_compact_dates(column.name, values):
            return self.fit_date(column.name, cells, allow_unparsed=True)
        if column.allows_unparsed:
            return None
        if _DATE_NAME.search(column.name) and (is_serial_date(values) | np.isnan(values)).all():
            return self.fit_date(column.name, cells)
        inferred = self.fit_number(column, values, cells)
        if inferred[0] and _may_be_rounded(values[np.isfinite(values)], cells):
            # Repeated long integers are a category if float64 would merge some of them.
            codes, texts = factorize_strings(cells)
            encoded = column.encode(cells, self.options)
            integers = {normalize_value(text) for text in texts if text[-1:].isdigit()}
            if len(np.unique(encoded[~np.isnan(encoded)])) < len(integers) <= len(cells) / 2:
                return self.fit_category(column.name, codes, texts)
        return inferred

    def choose_origin(self, finite_values: Array, cells: pd.Series) -> int:
        if not _may_be_rounded(finite_values, cells):
            return 0
        median = np.sort(finite_values)[len(finite_values) // 2]
        return int(median) if abs(median) >= MAX_EXACT_INTEGER else 0

    def fit_number(self, column: NumberColumn, values: Array, cells: pd.Series) -> InferredColumn:
        finite = values[np.isfinite(values)]
        if not len(finite):
            return None, _EMPTY_NOTE
        column.origin = self.choose_origin(finite, cells)
        if column.origin:
            values = subtract_origin(column.origin, cells, values)
            finite = values[np.isfinite(values)]
        column.low, column.high = float(finite.min()), float(finite.max())
        half_range = column.high / 2 - column.low / 2
        if not half_range and len(finite) == len(values):
            return None, CONSTANT_NOTE
        if self.drops_identifiers and is_row_identifier(column.name, values):
            return None, "it is a row identifier"
        if abs(column.low) > 1000 * half_range:
            column.shift = column.low
        if half_range and not 1e-6 < half_range < 1e12:
            column.scale = half_range
        return column, self._describe_number(column, values, cells)

    def _describe_number(self, column: NumberColumn, values: Array, cells: pd.Series) -> str:
        if cells.dtype.kind == "O" and (unparsed := count_unparsed(cells, np.isnan(values))):
            return describe_unparsed(unparsed, "number")
        if ignored := [affix for affix, power in column.affixes.items() if not power]:
            return f"read as numbers, ignoring {format_list(ignored, 5)}"
        if column.affixes:
            return "read as numbers with magnitudes, such as K for thousands and M for millions"
        if column.duration_unit and cells.dtype.kind != "m":
            return "read as durations, in seconds"
        if column.unit:
            return f"read as numbers of {column.unit!r}"
        if _RECENT_SERIALS[0] <= column.low < column.high <= _RECENT_SERIALS[1]:
            return "read as numbers; if they are a spreadsheet's dates, give it the type date"
        is_file = self.options.source != DEFAULT_PARSE_OPTIONS.source
        is_text = pd.api.types.infer_dtype(cells) == "string"
        return "text read as numbers" if is_text and not is_file else ""

    def match_dates(self, sample: list[str], texts: list[str]) -> Array:
        """Return a mask of `sample`. Serial numbers match if `texts` has other dates."""
        is_date, is_serial = match_date_patterns(sample), ~np.isnat(parse_serial_dates(sample))
        if is_serial.any() and (is_date.any() or match_date_patterns(texts).any()):
            return np.asarray(is_date | is_serial)
        return is_date

    def _are_dates(self, name: str, texts: list[str]) -> bool:
        sample = texts[:_SAMPLE_SIZE]
        if not any(re.search(r"\d\d", text) for text in sample):
            return False
        is_filled = ~is_missing_marker(sample)
        is_date = self.match_dates(sample, texts)
        if not is_filled.any() or is_date[is_filled].mean() <= _MIN_DATE_FRACTION:
            return False
        # Versions such as 10.45.20 match the patterns too. Either field order will do here.
        is_unparsed = np.isnat(parse_dates(sample, day_first=True).local_times)
        return bool(is_unparsed[is_filled].mean() < 1 - _MIN_DATE_FRACTION)

    def make_date_column(self, name: str, cells: pd.Series, time_zone: str | None) -> DateColumn:
        return DateColumn(name, time_zone=time_zone, resolution="us")

    def fit_date(self, name: str, cells: pd.Series, allow_unparsed: bool = False) -> InferredColumn:
        if _has_date_dtype(cells):
            column, note = self.make_date_column(name, cells, _get_time_zone(cells)), ""
        else:
            column, note = self._fit_date_format(name, cells)
            column.allows_unparsed &= allow_unparsed
        timestamps = column.parse(cells, self.options)
        valid = timestamps[~np.isnat(timestamps)]
        if not len(valid) or valid.min() == valid.max():
            return None, CONSTANT_NOTE if len(valid) else _EMPTY_NOTE
        column.origin = float(valid.min().astype("datetime64[D]").astype(np.int64))
        return column, note

    def _fit_date_format(self, name: str, cells: pd.Series) -> tuple[DateColumn, str]:
        (codes, texts), explicit = factorize_strings(cells), self.options.day_first
        is_dotted = any(re.match(r"\d\d?\. ?\d", text) for text in texts[:_SAMPLE_SIZE])
        evidence = DATE_ORDER.collect_evidence(texts)
        if explicit is None and evidence.counts[True] and evidence.counts[False]:
            raise EvofitError(
                f"Column {name!r} mixes day-first dates ({evidence.examples[True]!r}) with "
                f"month-first ones ({evidence.examples[False]!r}). {DATE_ORDER.remedy}."
            )
        day_first = evidence.infer_choice() if explicit is None else explicit
        if day_first is None and is_dotted:
            day_first = True
        evidence.check_choice(day_first, name, is_explicit=explicit is not None)
        dates = parse_dates(texts, bool(day_first), day_first is not False or not is_dotted)
        column = self.make_date_column(name, cells, dates.find_modal_zone())
        column.day_first, column.is_dotted = day_first, is_dotted
        unparsed = count_unparsed(cells, np.isnat(dates.local_times)[codes])
        column.allows_unparsed = not all(map(is_placeholder, unparsed))
        return column, describe_unparsed(unparsed, "date") if unparsed else "read as dates"

    def are_names(self, words_per_cell: float, repeated_count: int, filled_count: int) -> bool:
        is_repetitive = repeated_count >= _MIN_REPEATED_FRACTION * filled_count
        return words_per_cell <= _MAX_NAME_WORDS and is_repetitive

    def _fit_text(self, name: str, codes: Array, texts: list[str]) -> InferredColumn | None:
        counts = _count_levels(codes, texts)
        filled_count = len(codes) - counts[""]
        if len(counts) <= max(20, filled_count / 4):
            return None
        sample = _sample_tokens(texts)
        words_per_cell = sum(map(len, sample)) / len(sample)
        repeated_count = sum(count for level, count in counts.items() if level and count > 1)
        if words_per_cell < 1.5 or self.are_names(words_per_cell, repeated_count, filled_count):
            return None
        words = _select_vocabulary(sample)
        return (TextColumn(name, words), "read as free text") if words else None

    def merge_equal_levels(self, counts: Counter[str]) -> Counter[str]:
        """Count "true", "1" and "1.0" together, under the most frequent of them."""
        spellings: dict[str, str] = {}
        merged: Counter[str] = Counter()
        for level, count in counts.most_common():
            merged[spellings.setdefault(normalize_value(level), level)] += count
        return merged

    def fit_category(self, name: str, codes: Array, texts: list[str]) -> InferredColumn:
        counts = self.merge_equal_levels(_count_levels(codes, texts))
        if len(counts) < 2:
            return None, _EMPTY_NOTE if "" in counts else CONSTANT_NOTE
        column = _make_category_column(name, counts)
        if not set(column.levels) - {""} and len(counts) > 2:
            return None, "no value occurs twice, as in an identifier"
        return column.add_spellings(texts), ""

    def has_informative_text(self, column: Column, cells: pd.Series) -> bool:
        """Return whether the n-grams of the cells may add to the column's own features."""
        if not isinstance(column, CategoryColumn):
            return isinstance(column, TextColumn)
        codes, texts = factorize_strings(cells)
        if np.median(np.bincount(codes)) > _MAX_TEXT_LEVEL_FREQUENCY:
            return False
        texts = texts[:-1]
        sample = texts[:: max(1, len(texts) // _SAMPLE_SIZE)]
        return len(texts) > _MIN_TEXT_LEVELS and sum(map(_is_alphabetic, sample)) > len(sample) / 2


def fit_declared_column(
    name: str, type_name: str, cells: pd.Series, options: ParseOptions
) -> InferredColumn:
    """Fit a column of the type that the user gave. It is never dropped."""
    inferrer = TypeInferrer(options, drops_identifiers=False)
    column: Column
    if type_name == "number":
        numeric = infer_number_column(name, cells, options)
        number = numeric[0] if numeric else NumberColumn(name, low=0, high=1)  # parses booleans
        column = inferrer.fit_number(number, number.parse(cells, options), cells)[0] or number
    elif type_name == "date":
        column = inferrer.fit_date(name, cells)[0] or DateColumn(name)
    elif type_name == "text":
        column = TextColumn(name, _select_vocabulary(_sample_tokens(factorize_strings(cells)[1])))
    else:
        codes, texts = factorize_strings(cells)
        counts = inferrer.merge_equal_levels(_count_levels(codes, texts))
        column = _make_category_column(name, counts).add_spellings(texts)
    return column, DECLARED_TYPE_NOTE


def _has_date_dtype(cells: pd.Series) -> bool:
    return isinstance(cells.dtype, pd.PeriodDtype) or cells.dtype.kind == "M"


def _are_compact_dates(name: str, values: Array) -> bool:
    """Return whether the numbers are dates such as 20240301, apart from sentinels such as 0."""
    sample = values[:: max(1, len(values) // 1000)]
    if not (sample >= 190_001).any() or (np.floor(sample) < sample).any():
        return False
    distinct = np.unique(sample[np.isfinite(sample)])
    texts = [f"{value:.0f}" for value in distinct]
    if sum(text.startswith(("19", "20")) for text in texts) < max(len(texts) - 2, 1):
        return False
    date_count = (~np.isnat(parse_compact_dates(texts))).sum()
    min_count = 2 if _DATE_NAME.search(name) else _MIN_COMPACT_DATES
    return bool(date_count >= max(min_count, len(texts) - 2, _MIN_DATE_FRACTION * len(texts)))


def _get_time_zone(cells: pd.Series) -> str | None:
    zone = getattr(getattr(cells.dtype, "pyarrow_dtype", cells.dtype), "tz", None)
    # Arrow converts the tzinfo of any library to a name that pandas accepts.
    return None if zone is None else str(pa.timestamp("s", zone).tz)


def _may_be_rounded(finite_values: Array, cells: pd.Series) -> bool:
    """Return whether the cells may be integers that float64 has rounded."""
    is_long = MAX_EXACT_INTEGER <= np.abs(finite_values).max() < 1e40
    return cells.dtype.kind not in "fm" and bool(is_long)


def _are_booleans(texts: list[str]) -> bool:
    """Return whether "true" or "false" occurs, and no number but 0 and 1."""
    levels = [normalize_level(text) for text in texts[:_SAMPLE_SIZE]]
    numbers = {normalize_value(level) for level in levels if level[:1].isdigit()}
    return not BOOLEAN_DIGITS.keys().isdisjoint(levels) and numbers <= {"0", "1"}


def _count_levels(codes: Array, texts: list[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True):
        if count:
            counts[normalize_level(text)] += count
    return counts


def _make_category_column(name: str, counts: Counter[str]) -> CategoryColumn:
    levels = sorted((x for x in counts if counts[x] > 1), key=lambda x: (-counts[x], x))
    codes = set(map(normalize_code, levels))
    rare_levels = [x for x in counts if counts[x] == 1 and normalize_code(x) in codes]
    return CategoryColumn(name, levels, sorted(rare_levels))


def _sample_tokens(texts: list[str]) -> list[set[str]]:
    sample = texts[:: max(1, len(texts) // 5000)]
    return [{word for word in tokenize_text(text) if not word.isdigit()} for text in sample]


def _select_vocabulary(sample: list[set[str]]) -> list[str]:
    counts = Counter(word for words in sample for word in words)
    words = [word for word, count in counts.items() if 3 <= count < 0.95 * len(sample)]
    return sorted(words, key=lambda word: (-counts[word], word))[:_MAX_VOCABULARY_SIZE]


def _is_alphabetic(text: str) -> bool:
    """Return whether `text` is mostly letters. An ASCII text needs at least three."""
    letter_count = sum(map(str.isalpha, text))
    return letter_count > max(2 * text.isascii(), 2 * sum(map(str.isdigit, text)))
