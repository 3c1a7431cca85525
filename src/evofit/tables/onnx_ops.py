"""The ONNX subgraphs that normalize strings, parse long integers and compute calendar features."""

from collections.abc import Iterable
from functools import cache, reduce
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from evofit.onnx_export import Tensor, hstack, loop_while, make_constant, where
from evofit.utils.arrays import Array

SECONDS_PER_DAY = 86_400.0
MAX_EPOCH_SECONDS = (
    5e11  # past the year 17000; milliseconds since 1986, passed by mistake, exceed it
)
YEAR_10000_SECONDS = 253_402_300_800.0
WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
ONNX_MISSING_STRINGS = ("nan", "none", "<na>")  # onnxruntime calls str() on a null object
_CYCLE_MONTHS = np.arange("1970-01", "2370-02", dtype="datetime64[M]")  # one Gregorian cycle
_MONTH_STARTS = _CYCLE_MONTHS.astype("datetime64[D]").astype(float)
_YEAR_STARTS = _CYCLE_MONTHS.astype("datetime64[Y]").astype("datetime64[D]").astype(float)
# Unix times of every fifth day. Zone rules repeat after the last 400 years of them.
_ZONE_DAYS = 86_400 * np.arange("1800", "2500", 5, dtype="datetime64[D]").astype(np.int64)
_START_MARK, _END_MARK = "\ufdd0", "\ufdd1"  # Unicode noncharacters
_MAX_PADDING, _MAX_EXACT_DIGITS = 10_000, 15


def fold_case(text: str) -> str:
    """Apply `export_strip` and `export_fold_case` to one string."""
    return text.strip().encode(errors="replace").lower().decode()


def export_fold_case(cells: Tensor, column_count: int) -> Tensor:
    """Lower-case ASCII letters. Other letters would need an installed locale."""
    lowered = cells.reshape(-1).apply("StringNormalizer", case_change_action="LOWER", locale="C")
    return lowered.reshape(-1, column_count)


def export_strip(cells: Tensor) -> Tensor:
    """Apply `str.strip`. Only spaces have an operator, so a loop that rarely runs does the rest."""

    def strip_spaces(texts: Tensor) -> Tensor:
        return _split_strings(texts, maxsplit=0)[0]

    def find_padded(texts: Tensor) -> Tensor:
        return _match_regex(texts, f"(?s)[{WHITESPACE}].*|.*[{WHITESPACE}]")

    def strip_once(texts: Tensor) -> list[Tensor]:
        marked = _concatenate_strings(_START_MARK, texts, _END_MARK)
        for character in WHITESPACE:
            marked = _replace_first(marked, _START_MARK + character, _START_MARK)
            marked = _replace_first(marked, character + _END_MARK, _END_MARK)
        unmarked = _replace_first(_replace_first(marked, _START_MARK, ""), _END_MARK, "")
        return [where(find_padded(texts), strip_spaces(unmarked), texts)]

    flat = [strip_spaces(cells.reshape(-1))]
    (stripped,) = loop_while(strip_once, flat, lambda x: find_padded(x).any(axis=0), _MAX_PADDING)
    return stripped.apply("Reshape", cells.apply("Shape", dtype=np.int64))


def _split_strings(texts: Tensor, **attributes: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Split (n,) `texts`. Return each one's first two parts, "" if absent, and its part count."""
    parts = texts.apply("StringSplit", outputs=2, **attributes)
    # The result has only as many columns as the text with the most parts.
    blanks = make_constant([["", ""]]).apply(
        "Expand", texts.reshape(-1, 1).apply("Shape", dtype=np.int64)
    )
    padded = hstack([parts, blanks])
    return padded.take(0, axis=1), padded.take(1, axis=1), parts.get_output(1, np.int64)


def _replace_first(texts: Tensor, old: str, new: str) -> Tensor:
    before, after, count = _split_strings(texts, delimiter=old, maxsplit=1)
    return where(count > 1, _concatenate_strings(before, new, after), texts)


def _concatenate_strings(*parts: Tensor | str) -> Tensor:
    tensors = [make_constant(part) if isinstance(part, str) else part for part in parts]
    return reduce(lambda left, right: left.apply("StringConcat", right), tensors)


def _match_regex(texts: Tensor, pattern: str) -> Tensor:
    return texts.apply("RegexFullMatch", dtype=bool, pattern=pattern)


class LongInteger(Tensor):
    """The nearest double to an integer. `rounding_error` is the integer less that double."""

    def __init__(self, rounded: Tensor, rounding_error: Tensor) -> None:
        super().__init__("Identity", float, [rounded])
        self.rounding_error = rounding_error


def export_parse_integer(texts: Tensor, magnitude: float) -> LongInteger:
    """Parse decimal strings of up to about `magnitude`. Anything but a number is NaN.

    No integer type is wide enough for all, so the last digits are read by regular expressions.
    """
    # Exponents have two digits at most, because Cast raises an error on overflow.
    is_number = _match_regex(
        texts, r"(?i)[-+]?((\d{1,99}\.?\d*|\.\d{1,99})(e[-+]?\d\d?)?|inf(inity)?)"
    )
    rounded = where(is_number, texts, make_constant("nan")).astype(float)
    digit_count = min(int(np.log10(np.spacing(float(magnitude)))) + 3, _MAX_EXACT_DIGITS)
    modulus, last_digits = 10.0**digit_count, make_constant(0.0)
    for position, bit in product(range(digit_count), range(4)):
        digits = "".join(str(digit) for digit in range(10) if digit >> bit & 1)
        has_bit = _match_regex(texts, rf"[-+]?\d*[{digits}]\d{{{position}}}(\.0*)?")
        last_digits = last_digits + has_bit.astype(float) * (2**bit * 10.0**position)
    error = last_digits - abs(rounded).apply("Mod", make_constant(modulus), fmod=1)
    error = (error - modulus * (error / modulus).apply("Round")) * rounded.apply("Sign")
    is_integer = _match_regex(texts, r"[-+]?\d{1,40}(\.0*)?")
    return LongInteger(rounded, where(is_integer, error, 0.0))


def generate_spellings(levels: Iterable[str]) -> set[str]:
    """Return `levels` and their common variants that `fold_case` does not undo."""
    cased = {text for x in levels for text in (x, x.upper(), x.title(), x.capitalize())}
    return cased | {f"{text}.0" for text in cased if text.lstrip("-").isdecimal()}


def export_calendar(days: Tensor) -> tuple[Tensor, Tensor]:
    """Return the zero-based day of the year and of the month, for whole days since 1970."""
    cycle_length = float(_MONTH_STARTS[-1])
    cycle_days = days % cycle_length
    # With the mean month length and a 10-day offset, the estimate is the month or the next.
    estimate = ((cycle_days + 10) / (cycle_length / (len(_CYCLE_MONTHS) - 1))).astype(np.int64)
    month_starts, year_starts = make_constant(_MONTH_STARTS), make_constant(_YEAR_STARTS)
    month = estimate - (month_starts.take(estimate, axis=0) > cycle_days).astype(np.int64)
    day_of_year = cycle_days - year_starts.take(month, axis=0)
    return day_of_year, cycle_days - month_starts.take(month, axis=0)


def export_zone_offsets(seconds: Tensor, time_zone: str) -> Tensor:
    """Return the UTC offset in seconds, for Unix times of shape (rows, 1)."""
    times, changes = _find_transitions(time_zone)
    cycle = SECONDS_PER_DAY * _MONTH_STARTS[-1]
    seconds = seconds - cycle * ((seconds - (_ZONE_DAYS[-1] - cycle)) // cycle).maximum(0.0)
    has_passed: Tensor = (seconds >= times).astype(float)
    return has_passed @ changes[:, None]


@cache
def _find_transitions(time_zone: str) -> tuple[Array, Array]:
    """Return the Unix times at which the offset changes, from -inf, and each change in seconds."""
    offsets = _compute_offsets(_ZONE_DAYS, time_zone)
    transitions = np.flatnonzero(np.diff(offsets))
    before, after = _ZONE_DAYS[transitions], _ZONE_DAYS[transitions + 1]
    while (after - before > 1).any():  # bisect each transition to the second
        middle = (before + after) // 2
        is_after = _compute_offsets(middle, time_zone) != offsets[transitions]
        before, after = np.where(is_after, before, middle), np.where(is_after, middle, after)
    return np.append(-np.inf, after), np.append(offsets[0], np.diff(offsets)[transitions])


def _compute_offsets(seconds: Array, time_zone: str) -> Array:
    utc = pd.DatetimeIndex(seconds.astype("datetime64[s]"))
    local = utc.tz_localize("UTC").tz_convert(time_zone).tz_localize(None)
    return np.asarray((local - utc).total_seconds())
