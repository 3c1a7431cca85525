"""Convert a column of any dtype to strings or floats, and normalize category levels."""

import re
import unicodedata
from collections import Counter
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype

from evofit.utils.arrays import Array

STRING_DTYPE = pd.StringDtype("pyarrow")
# Missing values in a column of numbers or dates. In a category they are ordinary levels.
MISSING_MARKERS = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "missing", "\\n", "<na>"}
    | {"?", "-", "--", "–", "—", "."}
)
BOOLEAN_DIGITS = {"true": "1", "false": "0"}
MAX_EXACT_INTEGER = 2**53  # in float64

_NUMBER_OBJECTS = ("integer", "integer-na", "floating", "mixed-integer-float", "decimal", "empty")
_SPREADSHEET_ERROR = re.compile(r"#(n/a|[a-z/0_]+[!?])", re.IGNORECASE)
_INTEGER = re.compile(r"([-+]?\d{1,40})(\.0*)?")
_ZERO_FRACTION = re.compile(r"^(-?\d+)\.0+$")


def format_cell(value: object) -> str:
    """Return a cell as a stripped string, which is the same for 1, 1.0 and "1"."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    return str(value).strip()


def factorize_strings(cells: pd.Series) -> tuple[Array, list[str]]:
    """Return each row's code and the distinct cells as strings. The last, "", is for nulls."""
    if len(cells) == 1 and type(cell := cells.array[0]) is str:  # the fast path for one row
        return np.zeros(1, np.intp), [cell.strip(), ""]
    if isinstance(cells.dtype, pd.ArrowDtype):
        cells = _convert_arrow(cells)
    try:
        codes, values = pd.factorize(cells)
    except TypeError, NotImplementedError:  # unhashable cells, such as lists
        codes, values = pd.factorize(cells.astype(object).map(str, na_action="ignore").to_numpy())
    format_value = str.strip if isinstance(cells.dtype, pd.StringDtype) else format_cell
    texts = list(map(format_value, np.asarray(values, object)))
    return np.where(codes < 0, len(texts), codes), [*texts, ""]


def _convert_arrow(cells: pd.Series) -> pd.Series:
    """Convert the Arrow types that pandas cannot factorize, or cannot convert to objects."""
    array = pa.array(cells)
    if array.type == pa.time64("ns"):
        return pd.Series(array.cast(pa.time64("us"), safe=False).to_pandas())
    is_unsupported = pa.types.is_nested(array.type) or pa.types.is_null(array.type)
    return pd.Series(array.to_pandas()) if is_unsupported else cells


def is_placeholder(text: str) -> bool:
    """Return whether `text` stands for a missing number: NA, punctuation, or an error code."""
    if text[-1:].isalnum() and not text.startswith("#"):
        return text.lower() in MISSING_MARKERS
    marks = (text.strip("$€£¥ ") or text)[:20]  # accountants write "$ -"
    is_punctuation = all(unicodedata.category(c)[0] in "PZ" and c not in "%‰" for c in marks)
    return (
        is_punctuation
        or text.lower() in MISSING_MARKERS
        or bool(_SPREADSHEET_ERROR.fullmatch(text))
    )


def is_missing_marker(texts: list[str]) -> Array:
    return np.array([is_placeholder(text) for text in texts], dtype=bool)


def count_unparsed(cells: pd.Series, is_null: Array) -> Counter[str]:
    """Count the cells that were parsed as null, other than the usual markers such as NA."""
    if not is_null.any():
        return Counter()
    codes, texts = factorize_strings(cells[is_null])
    counts = zip(texts, np.bincount(codes).tolist(), strict=False)
    return Counter({text: count for text, count in counts if text.lower() not in MISSING_MARKERS})


def describe_unparsed(counts: Counter[str], expected: str) -> str:
    """Describe the result of `count_unparsed`, in a column of `expected` values."""
    example = f"{counts.most_common(1)[0][0]!r:.40}"
    if counts.total() == 1:
        return f"1 cell, {example}, is not a {expected} and counts as missing"
    return f"{counts.total():,} cells, such as {example}, are not {expected}s and count as missing"


def has_number_objects(cells: pd.Series) -> bool:
    """Return whether an object column holds only Python numbers, Decimals and nulls."""
    return cells.dtype.kind == "O" and infer_dtype(cells) in _NUMBER_OBJECTS


def cast_to_float(cells: pd.Series, separator: str = ".") -> Array | None:
    """Return numbers, durations (in seconds) or float literals as floats; None for other cells."""
    if cells.dtype.kind in "iufb":
        is_numpy = isinstance(cells.dtype, np.dtype)
        return np.asarray(
            cells.to_numpy(float) if is_numpy else cells.to_numpy(float, na_value=np.nan)
        )
    if cells.dtype.kind == "m":
        return np.asarray(cells.dt.total_seconds().to_numpy(float, na_value=np.nan))
    if isinstance(cells.dtype, pd.StringDtype):
        array = pa.array(cells.array)
        with suppress(pa.ArrowInvalid):
            if len(array) > 1000:  # Arrow is slow to fail on a long column
                _cast_strings(array[:20], separator)
            return _cast_strings(array, separator)
    elif has_number_objects(cells):
        with suppress(OverflowError):
            return np.asarray(cells.astype(object).where(cells.notna(), np.nan).to_numpy(float))
    return None


def _cast_strings(array: pa.Array, separator: str) -> Array:
    if separator == ",":  # a point may then be grouping, so it must make the cast fail
        array = pc.replace_substring(pc.replace_substring(array, ".", "?"), ",", ".")
    return np.asarray(array.cast(pa.float64()).to_numpy(zero_copy_only=False))


def subtract_origin(origin: int, cells: pd.Series, rounded: Array) -> Array:
    """Return `cells - origin`, exactly for integers. `rounded` holds the cells as floats."""
    if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "iu":
        return np.asarray((cells.to_numpy().astype(object) - origin).astype(float))
    codes, texts = factorize_strings(cells)
    matches = map(_INTEGER.fullmatch, texts)
    exact = np.array([float(int(match[1]) - origin) if match else np.nan for match in matches])
    return np.where(np.isnan(exact[codes]), rounded - float(origin), exact[codes])


def normalize_level(text: str) -> str:
    """Fold case, width and spacing. Codes of up to three characters (Aa, AA) keep their case."""
    text = unicodedata.normalize("NFKC", text)
    folded = " ".join(text.split()).casefold().removesuffix(".")
    return folded if len(folded) > 3 or folded in ("yes", "no") else text


def normalize_value(level: str) -> str:
    """Map the normalized levels "true", "1" and "1.0" to one string."""
    if level in BOOLEAN_DIGITS:
        return BOOLEAN_DIGITS[level]
    return _ZERO_FRACTION.sub(r"\1", level) if level.endswith("0") else level


def normalize_code(level: str) -> str:
    """Also undo what spreadsheets do to a code: 007, 7, 7,0 and '7' map to one string."""
    value = normalize_value(level.casefold().strip("'") or level)
    return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", value)
