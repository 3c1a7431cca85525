"""Parse numbers from text. Each cell's value depends only on that cell and the arguments."""

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evofit.tables.conventions import make_number_pattern
from evofit.utils.arrays import Array

# Each has one group: a short word, a symbol, or a bracketed footnote beside a number.
PREFIX_PATTERN = re.compile(
    r"^[-−+(]?\s*([^\W\d]{1,3}[.$]?|[^\w\s.,(+−-]=?)\s*(?=[-−+(]?[$€£¥]?[.,]?\d)"
)
SUFFIX_PATTERN = re.compile(
    r"(?<=[\d%:])\s*([^\W\d]{1,12}\.?|[^\w\s.,)%-]{1,3}|[(\[][\w.]{1,12}[)\]])"
    r"(?=\)?$| ?[$€£¥円]$| [A-Z]{3}$)"
)
DURATION_PATTERN = re.compile(
    r"(-?)(?:(\d{1,9}) days?,? \+?)?(\d{1,9}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"
)

_SUPERSCRIPT = re.compile(r"([⁰¹²³⁴-⁹]+)[)⁾]?$")
_FLOAT_LITERAL = re.compile(r"[-+]?\d+\.\d+(e[-+]?\d+)?", re.IGNORECASE)
_VALID_PATTERNS = {s: f"^[-+]?({make_number_pattern(s)}|inf(inity)?)$" for s in ".,"}
_REPLACEMENTS = (
    ("[−–]", "-"),
    (r" ?([$€£¥₹₩円]|\b(usd|eur|gbp|jpy|chf)\b) ?", ""),
    (r"^\((.*)\)$", r"-\1"),
    (r"^([\d.,]+)-$", r"-\1"),
)


def normalize_width(texts: list[str]) -> list[str]:
    """Convert full-width digits, no-break spaces and the like to ASCII."""
    if all(map(str.isascii, texts)):
        return texts
    # A footnote's superscript must not become one more digit.
    return [unicodedata.normalize("NFKC", _SUPERSCRIPT.sub(r"(\1)", text)) for text in texts]


def parse_by_separator(texts: list[str]) -> dict[str, Array]:
    """Return the values of `texts` under each decimal separator; NaN where invalid."""
    cells = pc.utf8_lower(pa.array(texts, pa.string()))
    for pattern, replacement in _REPLACEMENTS:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    divisors = np.where(pc.ends_with(cells, "%").to_numpy(zero_copy_only=False), 100, 1)
    cells = pc.utf8_trim_whitespace(pc.replace_substring_regex(cells, "%$", ""))
    parsed = {}
    for separator, pattern in _VALID_PATTERNS.items():
        valid = pc.if_else(pc.match_substring_regex(cells, pattern), cells, "nan")
        digits = pc.replace_substring_regex(valid, "[, '’]" if separator == "." else "[. '’]", "")
        values = pc.replace_substring(digits, ",", ".").cast(pa.float64())
        parsed[separator] = values.to_numpy() / divisors
    return parsed


def select_values(parsed: dict[str, Array], separator: str | None) -> Array:
    """Return the values under `separator`, or under the other one where only that is valid."""
    chosen, other = (parsed[s] for s in (",." if separator == "," else ".,"))
    return np.where(np.isnan(chosen), other, chosen)


def strip_affixes(text: str, affixes: Mapping[str, int]) -> str:
    """Remove the prefix and suffixes in `affixes`, which maps each to a power of ten."""
    while (match := SUFFIX_PATTERN.search(text, max(len(text) - 20, 0))) and match[1] in affixes:
        exponent = f"e{affixes[match[1]]}" if affixes[match[1]] else ""
        text = text[: match.start()] + exponent + text[match.end() :]
    if (match := PREFIX_PATTERN.match(text)) and affixes.get(match[1]) == 0:
        text = text[: match.start(1)].strip() + text[match.end() :]
    return text


def convert_duration(text: str, unit_seconds: int) -> str:
    """Rewrite a duration in seconds. With two fields, the second counts `unit_seconds`."""
    if not (match := DURATION_PATTERN.fullmatch(text)):
        return text
    sign, days, first, second, third = match.groups()
    seconds = (60 * int(first) + int(second)) * (60 if third else unit_seconds) + float(third or 0)
    # As Python prints them, negative days are followed by a positive time.
    total = int(sign + days) * 86_400 + seconds if days else -seconds if sign else seconds
    return _remove_point(repr(total))


def protect_typed_numbers(
    cells: pd.Series, codes: Array, texts: list[str], is_literal: bool
) -> list[str]:
    """Rewrite, without a decimal separator, the `texts` that were numbers and not strings.

    Args:
        codes, texts: the result of `factorize_strings(cells)`.
        is_literal: whether a file reader formatted this column's numbers as strings.
    """
    is_typed = np.full(len(texts), is_literal)
    if not isinstance(cells.dtype, pd.StringDtype):
        is_typed[codes] = [not isinstance(cell, str) for cell in cells.tolist()]
    if not is_typed.any():
        return texts
    pairs = zip(texts, is_typed.tolist(), strict=True)
    return [_remove_point(text) if typed else text for text, typed in pairs]


def _remove_point(text: str) -> str:
    """Rewrite a float literal such as 1.125 as 1125e-3, which no convention affects."""
    if not _FLOAT_LITERAL.fullmatch(text):
        return text
    sign, digits, exponent = Decimal(text).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"
