"""Matches the key columns of a table with those of its parent."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype

from evofit.tables.cells import MAX_EXACT_INTEGER, STRING_DTYPE
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError

_NUMBER_TYPES = {"integer", "floating", "mixed-integer-float", "decimal", "boolean"}
_DATE_TYPES = {"datetime64", "datetime", "date"}


class KeyColumn(NamedTuple):
    """`label` names it in errors. Text from a file `is_untyped`: it also matches numbers."""

    cells: pd.Series
    label: str
    is_untyped: bool


class KeyCodes(NamedTuple):
    """Each row's index among the parent's `key_count` distinct keys; -1 if missing or absent."""

    parent: Array
    child: Array
    key_count: int


def match_keys(pairs: list[tuple[KeyColumn, KeyColumn]]) -> KeyCodes:
    """Match a key of one or several (parent, child) columns."""
    codes = _match_column(*pairs[0])
    for pair in pairs[1:]:
        other = _match_column(*pair)
        parent, child = (
            np.where((a < 0) | (b < 0), -1, a * other.key_count + b)
            for a, b in ((codes.parent, other.parent), (codes.child, other.child))
        )
        keys = pd.Index(pd.unique(parent[parent >= 0]))
        codes = KeyCodes(keys.get_indexer(parent), keys.get_indexer(child), len(keys))
    return codes


def _match_column(parent: KeyColumn, child: KeyColumn) -> KeyCodes:
    (parent_codes, parent_keys), (child_codes, child_keys) = map(_factorize_keys, (parent, child))
    if len(parent_keys) and len(child_keys):
        parent_keys, child_keys = _unify_types(parent, parent_keys, child, child_keys)
    merged, distinct = pd.factorize(parent_keys)
    matches = pd.Index(distinct).get_indexer(child_keys)
    parent_codes = np.append(merged, -1).take(parent_codes)
    return KeyCodes(parent_codes, np.append(matches, -1).take(child_codes), len(distinct))


def _factorize_keys(column: KeyColumn) -> tuple[Array, pd.Index]:
    codes, keys = pd.factorize(column.cells)
    if isinstance(keys, pd.CategoricalIndex):
        keys = keys.astype(keys.categories.dtype)
    keys = keys.infer_objects()
    if keys.dtype.kind == "f" and len(keys):
        limit = MAX_EXACT_INTEGER if keys.dtype.itemsize == 8 else 2**24
        if (largest := np.abs(keys).max()) > limit:
            raise EvofitError(
                f"The key {column.label} has floats as large as {largest:.0f}, which have lost "
                "digits. Read it as text or as integers (dtype 'Int64')."
            )
    return codes, keys


def _get_key_type(keys: pd.Index) -> str:
    inferred = infer_dtype(keys)
    return (
        "numbers" if inferred in _NUMBER_TYPES else "dates" if inferred in _DATE_TYPES else "text"
    )


def _unify_types(
    parent: KeyColumn, parent_keys: pd.Index, child: KeyColumn, child_keys: pd.Index
) -> tuple[pd.Index, pd.Index]:
    types = _get_key_type(parent_keys), _get_key_type(child_keys)
    if types == ("numbers", "numbers"):
        return parent_keys, child_keys
    if types == ("dates", "dates"):
        parent_keys, child_keys = pd.DatetimeIndex(parent_keys), pd.DatetimeIndex(child_keys)
        if (parent_keys.tz is None) == (child_keys.tz is None):
            return parent_keys, child_keys
        types = "dates", "dates that differ in having a time zone"
    elif types == ("text", "text") or (parent if types[0] == "text" else child).is_untyped:
        texts = [_normalize_texts(keys) for keys in (parent_keys, child_keys)]
        # A spreadsheet strips the leading zeros of one file's keys, and may leave the other's.
        with suppress(pa.ArrowInvalid):
            integers = [text.cast(pa.int64()) for text in texts]
            if all(
                len(a.unique()) == len(b.unique()) for a, b in zip(texts, integers, strict=True)
            ):
                texts = [each.cast(pa.string()) for each in integers]
        return pd.Index(texts[0], dtype=STRING_DTYPE), pd.Index(texts[1], dtype=STRING_DTYPE)
    raise EvofitError(
        f"The keys have different types: {parent.label} holds {types[0]}, such as "
        f"{parent_keys[:1].tolist()[0]!r:.40}, and {child.label} holds {types[1]}, such as "
        f"{child_keys[:1].tolist()[0]!r:.40}. Convert one of them."
    )


def _normalize_texts(keys: pd.Index) -> pa.Array:
    """Strip spaces, and the ".0" of integers that were written as floats. Empty text is missing."""
    texts = pc.utf8_trim_whitespace(pa.array(keys.astype(STRING_DTYPE)))
    texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0$", r"\1")
    return pc.if_else(pc.equal(texts, ""), None, texts)
