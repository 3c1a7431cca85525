"""A panel with the keys of its series."""

import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from evofit.forecasting.panel import Panel
from evofit.tables.cells import factorize_strings, format_cell
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError
from evofit.utils.serialization import (
    check_arrays,
    check_integrity,
    deserialize_fields,
    serialize_fields,
)


def _format_key(value: Any) -> str:
    return unicodedata.normalize("NFC", format_cell(value))


def factorize_series(frame: pd.DataFrame, names: list[str], source: str) -> tuple[Array, Array]:
    """Return each row's series, in the order of the keys, and one row index for each series."""
    codes = np.zeros(len(frame), np.int32)
    for position, name in enumerate(names):
        cells, texts = factorize_strings(frame[name])
        texts = [_format_key(text) for text in texts]
        levels = sorted(set(texts), key=lambda text: (text.isdecimal() * len(text), text))
        ranks = pd.Index(levels).get_indexer(texts).astype(np.int32)[cells]
        if not ranks.all():  # the empty text sorts first
            raise EvofitError(
                f"Series column {name!r} is empty in {(ranks == 0).sum():,} rows of {source}, "
                f"first in row {ranks.argmin() + 1:,}. Fill or remove those rows."
            )
        del cells
        if position:
            ranks = pd.factorize(codes * np.int64(len(levels)) + ranks, sort=True)[0] + 1
        codes = (ranks - 1).astype(np.int32)
    rows = np.empty(codes.max() + 1, np.int64)
    rows[codes] = np.arange(len(codes), dtype=np.int32)
    return codes, rows


def format_keys(keys: pd.DataFrame) -> list[tuple[str, ...]]:
    """Return each row's key as text, so that 7, 7.0 and "7" are one series."""
    return [tuple(map(_format_key, row)) for row in keys.to_numpy(object)]


def find_similar_keys(keys: pd.DataFrame) -> Array:
    """Return the rows of `keys` that differ from another only in letter case or width."""
    folded = [unicodedata.normalize("NFKC", "\0".join(key)).casefold() for key in format_keys(keys)]
    return np.flatnonzero(pd.Series(folded, dtype=object).duplicated(keep=False))


def describe_series(keys: pd.DataFrame, index: int) -> str:
    (key,) = format_keys(keys.iloc[[index]])
    pairs = zip(keys.columns, key, strict=True)
    return ", ".join(f"{name}={text:.60}" for name, text in pairs) or "the series"


@dataclass
class History:
    """`keys` has a row for each series of `panel`, and a column for each series column."""

    keys: pd.DataFrame
    panel: Panel

    def find_series(self, keys: pd.DataFrame) -> Array:
        """Return the index of each row of `keys`, or -1."""
        indices = {key: index for index, key in enumerate(format_keys(self.keys))}
        return np.array([indices.get(key, -1) for key in format_keys(keys)], np.int64)

    def compute_origin_periods(self) -> Array:
        """Return the first period of each series' forecast.

        It follows the series' last value. But if most series end together, one that ends up to a
        horizon earlier only lacks its latest values, and is forecast with the others.
        """
        ends = self.panel.end_periods
        gaps = ends.max() - ends
        is_late = (gaps <= self.panel.horizon) & (np.mean(gaps == 0) >= 0.5)
        return np.where(is_late, ends.max(), ends)

    def to_data(self) -> dict[str, Any]:
        keys = {
            name: [v if type(v) in (str, int, float, bool) else format_cell(v) for v in cells]
            for name, cells in self.keys.items()
        }
        return {"keys": list(keys.items()), "panel": serialize_fields(self.panel)}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> History:
        sizes = check_arrays(
            data["panel"],
            offsets="int64 boundaries",
            first_periods="int64 series",
            values="float64 cells",
            known="float32 known cells",
            past="float32 past cells",
            static="float32 static series",
        )
        panel = deserialize_fields(Panel, data["panel"])
        # The compiled loops index by the offsets, without bounds checks.
        ends = panel.offsets[0], panel.offsets[-1], sizes["boundaries"]
        is_tiled = ends == (0, sizes["cells"], sizes["series"] + 1) and panel.horizon > 0
        check_integrity(is_tiled and (panel.lengths > 0).all(), "its series overlap")
        return cls(pd.DataFrame(dict(data["keys"]), pd.RangeIndex(sizes["series"])), panel)
