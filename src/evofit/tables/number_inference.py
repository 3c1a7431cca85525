"""Distinguish a numeric column, in any notation, from codes and words."""

import re
import unicodedata
from collections import defaultdict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evofit.tables.cells import MISSING_MARKERS, cast_to_float, factorize_strings, is_placeholder
from evofit.tables.columns import NumberColumn
from evofit.tables.conventions import DECIMAL_SEPARATOR
from evofit.tables.frames import ParseOptions
from evofit.tables.numbers import (
    DURATION_PATTERN,
    PREFIX_PATTERN,
    SUFFIX_PATTERN,
    parse_by_separator,
    select_values,
    strip_affixes,
)
from evofit.utils.arrays import Array

_CODE = r"0\d+"  # a leading zero marks a code, such as a postcode
_NUMBER_LIKE = re.compile(r"\D{0,6}\d[-+\deE\W]*\D{0,14}")
_WITH_UNIT = re.compile(r"[-+−]?[\d.,' ]*\d\s?((?:°|[^\W\d_])[^\s,.]{0,9})")
_SEPARATED_DIGITS = re.compile(r"\d[.,]\d")
_SAMPLE_SIZE = 1000
_MAX_LABEL_COUNT = 10  # up to this many distinct numbers may be labels
# Other text is allowed in this fraction of the rows, or with this many distinct values.
_MAX_UNPARSED_FRACTION, _MAX_UNPARSED_VALUES = 0.02, 3
_MAX_WORD_FRACTION = 0.2  # the same for text with no digit, such as "withheld"
_MAX_FLAG_COUNT = 30
_MIN_BARE_FRACTION = 0.05  # of the distinct numbers; with fewer, a suffix is a unit and no flag
# Suffixes by their power of ten. The weak ones are magnitudes only beside a strong one or money.
_MAGNITUDES = {
    suffix: power
    for power, suffixes in {
        3: "k K thousand 千",
        4: "万",
        6: "M mn Mn Mio Mio. million",
        8: "億 亿",
        9: "B bn Bn Mrd Mrd. billion",
        12: "trillion",
    }.items()
    for suffix in suffixes.split()
}
_WEAK_MAGNITUDES = {"m": 6, "MM": 6, "b": 9, "G": 9, "T": 12, "tn": 12}
# ISO 4217. Only integers need it: JPY 1042 is an amount, and INV 1042 is a code.
_CURRENCY_CODES = """
AED AFN ALL AMD AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTN BWP BYN BZD CAD
CDF CHF CLP CNY COP CRC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GNF
GTQ GYD HKD HNL HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KPW KRW KWD KYD KZT LAK
LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN MYR MZN NAD NGN NIO NOK NPR NZD
OMR PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR SBD SCR SDG SEK SGD SHP SLE SOS SRD SSP STN
SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD UYU UZS VES VND VUV WST XAF XCD XOF XPF YER
ZAR ZMW
"""


def infer_number_column(
    name: str, cells: pd.Series, options: ParseOptions, *, allow_affixes: bool = True
) -> tuple[NumberColumn, Array] | None:
    """Return the column and its values, or None if the cells are not numbers.

    Without `allow_affixes`, units, magnitudes, flags and durations are ordinary text.
    """
    if cells.dtype.kind in "bcM":
        return None
    if cells.dtype.kind in "iuf":
        return NumberColumn(name), cells.to_numpy(float, na_value=np.nan)
    is_text = isinstance(cells.dtype, pd.StringDtype)
    sample = cells.iloc[:: max(1, len(cells) // _SAMPLE_SIZE)]
    column = NumberColumn(name, duration_unit=60 if cells.dtype.kind == "m" else 0)
    cast_separator = column.get_cast_separator(cells, options)
    if (values := cast_to_float(cells, cast_separator)) is not None:
        strings = pa.array(sample.array) if is_text else None
        if is_text and pc.any(pc.match_substring_regex(strings, f"^{_CODE}$")).as_py():
            return None
        if is_text and (cast_separator == "," or pc.any(pc.match_substring(strings, ".")).as_py()):
            column.decimal_separator = cast_separator
        return column, values
    sampled = factorize_strings(sample)[1]
    if any(re.fullmatch(_CODE, text) for text in sampled):
        return None
    if allow_affixes:
        column.unit = _find_unit(sampled)
        column.duration_unit = _find_duration_unit(sampled, cells.name in options.duration_columns)
    is_number_like = any(_NUMBER_LIKE.fullmatch(text[:100]) for text in sampled)
    if not (column.unit or column.duration_unit or is_number_like):
        return None
    if len(sample) < len(cells):  # a long column of other text is rejected from its sample
        _, texts, parsed = _fit_affixes(column, sample, options, allow_affixes)
        if np.isnan(select_values(parsed, None)).sum() > max(len(texts) / 2, 20):
            return None
    codes, texts, parsed = _fit_affixes(column, cells, options, allow_affixes)
    is_number = ~np.isnan(select_values(parsed, None))
    others = {i: texts[i] for i in np.flatnonzero(~is_number).tolist()}
    unparsed = _select_unparsed(others, int(is_number.sum()), allow_affixes)
    fraction = np.bincount(codes, minlength=len(texts))[list(unparsed)].sum() / len(codes)
    if not _is_mostly_numeric(
        int(is_number.sum()), list(unparsed.values()), fraction, allow_affixes
    ):
        return None
    evidence, explicit = DECIMAL_SEPARATOR.collect_evidence(texts), options.decimal_separator
    separator = explicit or evidence.infer_choice() or options.default_separator
    evidence.check_choice(separator, name, is_explicit=bool(explicit))
    column.decimal_separator, column.allows_unparsed = separator, bool(unparsed)
    return column, select_values(parsed, separator)[codes]


def _select_unparsed(
    texts: dict[int, str], number_count: int, allow_symbols: bool
) -> dict[int, str]:
    """Return the `texts` that are not missing values. Among few numbers, symbols are ratings."""
    texts = {i: text for i, text in texts.items() if text.lower() not in MISSING_MARKERS}
    words = {i: text for i, text in texts.items() if not is_placeholder(text)}
    if not allow_symbols:
        return {i: text for i, text in texts.items() if i in words or not text.startswith("#")}
    return words if len(texts) - len(words) < number_count else texts


def _is_mostly_numeric(
    number_count: int, unparsed: list[str], unparsed_fraction: float, allow_words: bool
) -> bool:
    if unparsed_fraction <= _MAX_UNPARSED_FRACTION:
        return number_count > 0
    if number_count <= _MAX_LABEL_COUNT:
        return False
    are_words = allow_words and not any(re.search(r"\d", text) for text in unparsed)
    are_rare = unparsed_fraction <= _MAX_WORD_FRACTION and 5 * len(unparsed) < number_count
    return len(unparsed) <= _MAX_UNPARSED_VALUES or (are_words and are_rare)


def _find_unit(texts: list[str]) -> str:
    """Return the suffix of most of `texts`, unless it is a magnitude that some numbers lack."""
    units = [match[1] for text in texts if (match := _WITH_UNIT.fullmatch(text[:100]))]
    if len(units) <= max(_MAX_LABEL_COUNT, len(texts) / 2) or len(set(units)) > 1:
        return ""
    has_bare = any(text[-1:].isdigit() for text in texts)
    return "" if has_bare and units[0] in _MAGNITUDES else units[0]


def _find_duration_unit(texts: list[str], is_declared: bool) -> int:
    """Return `NumberColumn.duration_unit`. Text that fits in one day is a time of day."""
    matches = [match for text in texts if (match := DURATION_PATTERN.fullmatch(text))]
    exceeds_day = any(match[1] or match[2] or int(match[3]) > 24 for match in matches)
    if not (is_declared or exceeds_day) or 2 * len(matches) < len(texts) - 1:
        return 0
    field_counts = {3 if match[5] else 2 for match in matches}
    return 1 if len(field_counts) > 1 and not is_declared else 60  # as in 59:30 and 1:02:03


def _fit_affixes(
    column: NumberColumn, cells: pd.Series, options: ParseOptions, allow_affixes: bool
) -> tuple[Array, list[str], dict[str, Array]]:
    """Set `column.affixes`, and return the codes, normalized texts and `parse_by_separator`."""
    column.affixes = {}
    codes, texts = column.normalize_cells(cells, options)
    parsed = parse_by_separator(texts)
    separator = options.decimal_separator or options.default_separator
    values = select_values(parsed, separator)
    affixed = [texts[i] for i in np.flatnonzero(np.isnan(values)) if 1 < len(texts[i]) < 50]
    if allow_affixes and affixed and not column.unit:
        bare_values = values[np.isfinite(values)]
        column.affixes = _infer_affixes(affixed, bare_values, texts, len(cells), separator)
    if column.affixes:
        texts = [strip_affixes(text, column.affixes) for text in texts]
        parsed = parse_by_separator(texts)
    return codes, texts, parsed


def _infer_affixes(
    affixed: list[str], bare_values: Array, texts: list[str], row_count: int, separator: str | None
) -> dict[str, int]:
    """Return the currencies, magnitudes and flags in `affixed`, the `texts` that did not parse."""
    prefixes, suffixes = defaultdict(list), defaultdict(list)
    for text in affixed:
        if match := PREFIX_PATTERN.match(text):
            prefixes[match[1]].append(text)
        for candidate in dict.fromkeys([text, SUFFIX_PATTERN.sub("", text)]):  # as in 1.2M SEK
            if match := SUFFIX_PATTERN.search(candidate):
                suffixes[match[1]].append(text)
    # Separators distinguish measurements from codes such as 12B or INV 1042.
    has_fractions = any(map(_SEPARATED_DIGITS.search, texts))
    affixes = dict.fromkeys(_find_currencies(prefixes, suffixes, has_fractions), 0)
    if len(texts) <= _MAX_LABEL_COUNT + 1:
        return affixes
    others, magnitudes = suffixes.keys() - affixes.keys(), _MAGNITUDES | _WEAK_MAGNITUDES
    has_strong = bool(others & _MAGNITUDES.keys()) and (has_fractions or others != {"B"})
    if others and others <= magnitudes.keys() and (affixes or has_strong):
        return magnitudes | affixes
    flags = {x: cells for x, cells in prefixes.items() if not x[0].isupper()} | suffixes
    if len(bare_values) <= _MIN_BARE_FRACTION * len(texts) or len(flags) > _MAX_FLAG_COUNT:
        return affixes
    # Flags combine, as "be" does. Several other words, such as kg and lb, are mixed units.
    words = [x for x in others if x.isalpha() and len(x) > 1 and not set(x) <= others]
    may_be_codes = not has_fractions and (
        len(texts) < row_count / 2 or any(map(str.isupper, others))
    )
    low, high = np.min(bare_values), np.max(bare_values)
    for flag, cells in flags.items():
        stripped = [strip_affixes(text, {flag: 0} | affixes) for text in cells[:_SAMPLE_SIZE]]
        values = select_values(parse_by_separator(stripped), separator)
        values = values[np.isfinite(values)]
        # Unlike another unit, a flag leaves its numbers on the scale of the others.
        is_on_scale = not len(values) or 2 * low - high <= np.median(values) <= 2 * high - low
        is_code = may_be_codes and flag[0].isalpha() and " " not in cells[0]
        if is_on_scale and not is_code and not (flag in words and len(words) > 1):
            affixes[flag] = 0
    return affixes


def _find_currencies(
    prefixes: dict[str, list[str]], suffixes: dict[str, list[str]], has_fractions: bool
) -> list[str]:
    """Return the currency symbols, and the codes such as CNY or Rs. that accompany amounts."""
    symbols = [x for x in (*prefixes, *suffixes) if unicodedata.category(x[-1]) == "Sc"]
    codes = [x for x in (*prefixes, *suffixes) if re.fullmatch("[A-Z]{3}", x)]
    if len(prefixes) == 1 and not symbols:
        ((prefix, cells),) = prefixes.items()
        is_spaced = has_fractions and all(f"{prefix} " in cell for cell in cells)
        has_cents = len(prefix) > 1 and all(re.search(r"[.,]\d\d\)?$", cell) for cell in cells)
        if prefix[0].isalpha() and len(cells) > 2 and (has_cents or is_spaced):
            return [prefix, *codes]
    are_standard = all(code in _CURRENCY_CODES for code in codes)
    return symbols + (codes if are_standard or (has_fractions and len(codes) == 1) else [])
