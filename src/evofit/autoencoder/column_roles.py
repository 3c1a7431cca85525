"""Recognise the columns that identify a row or place it in time. Neither is evidence of anomaly.

Their values in new rows differ from all training values by construction.
"""

import re
from collections.abc import Callable
from typing import Literal

import numpy as np
import pandas as pd

from evofit.tables.cells import factorize_strings
from evofit.tables.columns import Column, TextColumn
from evofit.tables.identifiers import has_identifier_name, is_row_identifier
from evofit.tables.personal_data import has_personal_values, is_personal_column
from evofit.utils.arrays import Array

type ColumnRole = Literal["value", "identifier", "time", "time of day"]

_MAX_CATEGORY_LEVELS = 20  # a column such as store_id with this few values is an ordinary category
_CALENDAR_WORDS = {"date", "year", "yr", "quarter", "month", "week", "day", "period", "season"}
_TIME_WORDS = _CALENDAR_WORDS | {"time", "timestamp", "datetime", "ts", "t", "step", "epoch"}
_TIME_WORDS |= {"hour", "minute", "second", "seconds", "elapsed"}
# Years, YYYYMM, YYYYMMDD, YYYYMMDDhhmmss, and a spreadsheet's serial dates.
_CALENDAR_RANGES = [(1800 * scale, 2200 * scale) for scale in (1, 1e2, 1e4, 1e10)] + [(3e4, 6e4)]
_UNIX_TIME_RANGES = [(6e8 * scale, 2.5e9 * scale) for scale in (1, 1e3, 1e6, 1e9)]
_PERSON_NAME = re.compile(
    r"(?i)(^|first|last|full|sur|given|family|user|customer|client|patient|employee|contact)"
    r"[\W_]?name"
)
_PERIOD_LABEL = re.compile(r"(?i)(fy|[a-z]{1,3}\d?\W)?\W?(19|20)\d\d(\W?[a-z]{0,3}\d{0,2})")


def classify_numbers(name: str, sample: Array, get_values: Callable[[], Array]) -> ColumnRole:
    """Classify a numeric column by an evenly spaced `sample`; `get_values` returns all of it."""
    sample = sample[np.isfinite(sample)]
    if not len(sample):
        return "value"
    steps = np.diff(sample)
    is_sorted = len(steps) >= 10 and steps.any() and not (steps.min() < 0 < steps.max())
    if _is_absolute_time(name, sample, bool(is_sorted)):
        return "time"
    if (sample % 1).any() or (count := len(np.unique(sample))) < _MAX_CATEGORY_LEVELS:
        return "value"
    if has_identifier_name(name) and count > _MAX_CATEGORY_LEVELS:
        return "identifier"
    if is_sorted or count > len(sample) / 2:
        values = get_values()
        values = values[np.isfinite(values)]
        if is_row_identifier(name, values) or _is_serial_number(values, bool(is_sorted)):
            return "identifier"
    return "value"


def classify_labels(column: Column, cells: pd.Series) -> ColumnRole:
    """Classify a column of categories or of free text."""
    name, is_free_text = column.name, isinstance(column, TextColumn)
    if has_personal_values(column) or (is_personal_column(column) and not _is_thing_name(name)):
        return "identifier"
    codes, strings = factorize_strings(cells)
    counts = np.bincount(codes, minlength=len(strings))[np.array(strings, object) != ""]
    if len(counts) > _MAX_CATEGORY_LEVELS:
        is_mostly_unique = (counts == 1).sum() > counts.sum() / 3 and not is_free_text
        if is_mostly_unique or has_identifier_name(name):
            return "identifier"
    labels = [string for string in strings[:100] if string]
    is_period = bool(labels) and all(map(_PERIOD_LABEL.fullmatch, labels))
    return "time" if is_period or name.lower() in _CALENDAR_WORDS else "value"


def _is_thing_name(name: str) -> bool:
    """Return whether `name` is like city_name, whose values are levels and identify nobody."""
    return name.lower().endswith("name") and not _PERSON_NAME.search(name)


def _is_absolute_time(name: str, values: Array, is_sorted: bool) -> bool:
    words = set(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)))
    is_named = not words.isdisjoint(_TIME_WORDS)
    if name.lower() in _CALENDAR_WORDS or (is_named and is_sorted):
        return True
    if not is_named and np.median(values) < _UNIX_TIME_RANGES[0][0]:
        return False
    low, high = np.quantile(values, [0.02, 0.98])
    ranges = _UNIX_TIME_RANGES if is_named or is_sorted or high < 1.25 * low else []
    if words & _CALENDAR_WORDS and not (values % 1).any():
        ranges = ranges + _CALENDAR_RANGES
    return any(start <= low and high <= end for start, end in ranges)


def _is_serial_number(values: Array, is_sorted: bool) -> bool:
    """Return whether integers count upwards, or repeat far less often than measurements would."""
    distinct = np.unique(values)
    is_consecutive = np.mean(np.diff(distinct) == 1) > 0.99
    if is_sorted and is_consecutive and len(distinct) > max(100, len(values) / 20):
        return True
    # The birthday problem gives the number of repeats among independent draws from the range.
    width = 2 * np.ptp(np.quantile(values, [0.25, 0.75])) + 1
    expected = len(values) + width * np.expm1(-len(values) / width)
    repeats = len(values) - len(distinct)
    return bool(repeats < min(expected / 4, expected - 4 * abs(expected) ** 0.5))
