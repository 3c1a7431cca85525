"""Parse dates from text. Each cell's value depends only on that cell and the arguments."""

import re
import warnings
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evofit.tables.cells import STRING_DTYPE
from evofit.utils.arrays import Array

_TIME_OF_DAY = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?"
_TIME = rf"([ t,]+{_TIME_OF_DAY})?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(st|nd|rd|th|\.)?"
_YEAR_FIRST = rf"\d{{4}}([-/.]\d\d?[-/.]\d\d?{_TIME}|-(0\d|1[0-2]))"
_YEAR_LAST = rf"(\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d){_TIME}"
_NAMED = rf"([a-z]+,? )?({_DAY}[- ]{_MONTH}|{_MONTH} {_DAY})[-, ]+\d\d(\d\d)?{_TIME}"
_ANY_DATE = f"({_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}|{_TIME_OF_DAY})"
_OFFSET = r"(:\d\d(?:\.\d+)?(?: ?[ap]m)?) ?(z|utc|gmt|(?:utc|gmt)?[-+]\d\d(?::?\d\d)?)$"
# Rewrite other spellings as one of the patterns above.
_RESPELLINGS = (
    (r"^(\d{1,4})\. ?(\d\d?)\. ?(\d{1,4})\.?( |$)", r"\1.\2.\3\4"),  # 2024. 3. 1.
    (r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일]", r"\1-\2-\3"),
    (r"^(\d{4})(\d\d)(\d\d)([ t]\d\d?:)", r"\1-\2-\3\4"),  # 20240301 08:30
    (r"^(\d\d?)([a-z]{3})(\d{4})(?:[: ]|$)", r"\1 \2 \3 "),  # 01MAR2024
    (r"^([a-z]{3,9})\.?[- ](\d{4})$", r"1 \1 \2"),  # Mar 2024
    (r"^(\d{4})[/m](\d\d)$", r"\1-\2"),  # 2024/03
    (r"^(\d\d?)[-/](\d{4})$", r"\2-\1-1"),  # 03/2024
    (r"^(\d\d)(\d\d)((19|20)\d\d)$", r"\1/\2/\3"),  # 01032024
    (r"(\d{4} \d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3"),  # 1.3.2024 8.30.00
    (r"(\d{4} \d\d?)\.(\d\d)$", r"\1:\2"),
)
_COMPACT_TIMESTAMP = r"^(\d{4})(\d\d)(\d\d)[ t_-](\d\d)(\d\d)(\d\d)"
_COMPACT_FORMATS = {length: "%Y%m%d%H%M%S"[: length - 2] for length in range(6, 15, 2)}
ISO_PATTERN = re.compile(
    r"(19|20)\d\d-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d:[0-5]\d)?)?"
)
# Spreadsheets count days from this epoch. Only 1970 to 2099 is accepted, to exclude other numbers.
_SERIAL_EPOCH, _SERIAL_RANGE = np.datetime64("1899-12-30", "us"), (25_569, 73_051)
_NAT = np.datetime64("NaT", "us")

# Called directly, because the `.str` methods of pandas analyze each pattern in Python.
_match_cells, _replace_text = pc.match_substring_regex, pc.replace_substring_regex


class ParsedDates(NamedTuple):
    local_times: Array  # datetime64[us] as written; NaT where the text is not a date
    offsets: Array  # minutes ahead of UTC; NaN where the text has no offset

    def convert_to_zone(self, time_zone: str | None) -> Array:
        """Return the local times in `time_zone`. A time with no offset is already in it."""
        is_aware = ~np.isnan(self.offsets)
        if time_zone is None or not is_aware.any():
            return self.local_times
        times = self.local_times.copy()
        utc = times[is_aware] - self.offsets[is_aware].astype("timedelta64[m]")
        times[is_aware] = pd.DatetimeIndex(utc, tz="UTC").tz_convert(time_zone).tz_localize(None)
        return times

    def find_modal_zone(self) -> str | None:
        offsets, counts = np.unique(self.offsets[~np.isnan(self.offsets)], return_counts=True)
        if not len(offsets):
            return None
        offset = int(offsets[counts.argmax()])
        return f"{'-' if offset < 0 else '+'}{abs(offset) // 60:02}:{abs(offset) % 60:02}"


def _normalize_dates(texts: list[str], respell: bool = True) -> tuple[pa.Array, Array]:
    """Return the dates in lower case without offsets (null for other text), and the offsets."""
    cells, offsets = pc.utf8_lower(pa.array(texts, pa.string())), np.full(len(texts), np.nan)
    is_date = _match_cells(cells, f"^{_ANY_DATE}$")
    if is_date.true_count < len(texts) - texts.count(""):
        cells = _replace_text(cells, r"(\d+)年(\d+)月(\d+)日", r"\1-\2-\3")
        if respell:
            cells = _replace_text(cells, _COMPACT_TIMESTAMP, r"\1-\2-\3t\4:\5:\6")
        if not (local := _replace_text(cells, _OFFSET, r"\1")).equals(cells):
            zones = _replace_text(cells, f"^.*?{_OFFSET}|^.*$", r"\2").dictionary_encode()
            offsets = np.array(list(map(_parse_offset, zones.dictionary.to_pylist())))[
                zones.indices
            ]
        cells, is_date = local, _match_cells(local, f"^{_ANY_DATE}$")
    if respell and is_date.true_count < len(texts) - texts.count(""):
        others = cells.filter(pc.invert(is_date))
        for pattern, replacement in _RESPELLINGS:
            others = _replace_text(others, pattern, replacement)
        cells = pc.replace_with_mask(cells, pc.invert(is_date), pc.utf8_trim_whitespace(others))
        is_date = _match_cells(cells, f"^{_ANY_DATE}$")
    return pc.if_else(is_date, cells, None), offsets


def _parse_offset(zone: str) -> float:
    digits = zone.lstrip("zutcgm+-").replace(":", "") or "0"
    if not zone or not digits.isdecimal() or int(digits[:2]) > 23:
        return np.nan
    return (-1 if "-" in zone else 1) * (60 * int(digits[:2]) + min(int(digits[2:] or 0), 59))


def match_date_patterns(texts: list[str], *, respell: bool = True) -> Array:
    """Return a mask of the texts that are written like a date, other than as digits alone."""
    return np.asarray(_normalize_dates(texts, respell)[0].is_valid())


def is_serial_date(numbers: Array) -> Array:
    return np.asarray((numbers >= _SERIAL_RANGE[0]) & (numbers < _SERIAL_RANGE[1]))


def parse_serial_dates(texts: list[str]) -> Array:
    """Parse the day numbers of spreadsheets, such as 45352.5; NaT for other text."""
    cells = pd.Series(texts, dtype=STRING_DTYPE)
    numbers = cells.where(cells.str.fullmatch(r"[0-9]{5}([.,][0-9]+)?")).str.replace(",", ".")
    days = numbers.astype(float).to_numpy()
    is_valid = is_serial_date(days)
    seconds = np.round(np.where(is_valid, days, 0) * 86_400).astype("timedelta64[s]")
    return np.where(is_valid, _SERIAL_EPOCH + seconds, _NAT)


def parse_compact_dates(texts: list[str]) -> Array:
    """Parse digits such as 202403, 20240301 or 20240301083000; NaT for other text."""
    cells = pd.Series(texts, dtype=STRING_DTYPE).str.replace(r"\.0$", "", regex=True)
    lengths = cells.str.len().where(cells.str.fullmatch(r"(19|20)[0-9]+|9999[0-9]{4}"), 0)
    dates = np.full(len(texts), _NAT)
    for length, date_format in _COMPACT_FORMATS.items():
        if (mask := (lengths == length).to_numpy(bool)).any():
            parsed = pd.to_datetime(cells[mask], format=date_format, errors="coerce")
            dates[mask] = parsed.to_numpy("datetime64[us]")
    return dates


def parse_dates(texts: list[str], day_first: bool, dotted_day_first: bool = True) -> ParsedDates:
    """Parse `texts`. The flags order ambiguous dates: 01/02/2024 and 01.02.2024 respectively."""
    if texts[1:] == [""] and ISO_PATTERN.fullmatch(texts[0]):  # pandas takes milliseconds
        with suppress(ValueError):
            return _parse_iso_date(texts[0])
    array, offsets = _normalize_dates(texts)
    if (is_year_last := _match_cells(array, f"^{_YEAR_LAST}$")).true_count:
        array = pc.if_else(is_year_last, _reorder_fields(array, day_first, dotted_day_first), array)
    array = pc.utf8_upper(_replace_text(array, rf"^({_TIME_OF_DAY})$", r"2000-01-01 \1"))
    cells = pd.Series(array, dtype=STRING_DTYPE)
    parsed = pd.to_datetime(cells, format="ISO8601", errors="coerce")
    dates = parsed.to_numpy("datetime64[us]").copy()
    if (is_other := np.isnat(dates) & cells.notna().to_numpy()).any():
        with warnings.catch_warnings(action="ignore"):
            parsed = pd.to_datetime(cells[is_other], format="mixed", errors="coerce")
        dates[is_other] = parsed.to_numpy("datetime64[us]")
    if indices := [i for i in np.flatnonzero(np.isnat(dates)) if texts[i][:5].isdigit()]:
        digits = [texts[i] for i in indices]
        compact = parse_compact_dates(digits)
        dates[indices] = np.where(np.isnat(compact), parse_serial_dates(digits), compact)
    return ParsedDates(dates, offsets)


def _parse_iso_date(text: str) -> ParsedDates:
    timestamp = datetime.fromisoformat(text)
    offset = timestamp.utcoffset()
    minutes = np.nan if offset is None else offset.total_seconds() / 60
    local_times = np.array([timestamp.replace(tzinfo=None), _NAT], "datetime64[us]")
    return ParsedDates(local_times, np.array([minutes, np.nan]))


def _reorder_fields(cells: pa.Array, day_first: bool, dotted_day_first: bool) -> pa.Array:
    """Rewrite year-last dates as year-month-day. A field above 12 is the day in any order."""
    # Two-digit years follow POSIX: 69 to 99 are in the 1900s.
    for years, century in ((r"69|[7-9]\d", "19"), (r"\d\d", "20")):
        cells = _replace_text(cells, rf"^(\d+\D\d+)\D({years})\b", rf"\1-{century}\2")
    above_12, fields = r"(1[3-9]|[2-9]\d)\D", r"^(\d+)\D(\d+)\D(\d+)"
    is_day_first = pc.if_else(_match_cells(cells, r"^\d+\."), dotted_day_first, day_first)
    is_day_first = pc.and_not(is_day_first, _match_cells(cells, rf"^\d+\D{above_12}"))
    is_day_first = pc.or_(is_day_first, _match_cells(cells, f"^{above_12}"))
    reordered = (_replace_text(cells, fields, order) for order in (r"\3-\2-\1", r"\3-\1-\2"))
    return pc.if_else(is_day_first, *reordered)
