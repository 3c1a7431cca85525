"""Each column's training distribution in about a dozen bins, stored as JSON in the fit summary."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from evofit.tables.columns import CategoryColumn, Column, DateColumn, NumberColumn, TextColumn
from evofit.tables.encoder import TableEncoder
from evofit.utils.arrays import Array
from evofit.utils.serialization import deserialize_fields, stored_as

_EDGE_QUANTILES = np.array([0.001, *np.arange(1, 10) / 10, 0.999])
_MAX_NAMED_LEVELS = 10


@dataclass
class ColumnHistogram:
    """Numeric bins end at `edges`, followed by one for missing values. Categorical bins are the
    most frequent levels, then the other known levels, then unknown ones.

    Attributes:
        kind: the column's type.
        feature_index: the encoded feature that is binned: a date's instant, or a text's length.
        typical_values: one encoded value per bin; NaN if no single value represents the bin.
        counts: the expected rows per bin, for new rows from the training distribution.
    """

    column: str = field(metadata=stored_as("column"))
    kind: str = field(metadata=stored_as("kind"))
    feature_index: int = field(metadata=stored_as("field"))
    edges: list[float] = field(metadata=stored_as("edges"))
    labels: list[str] = field(metadata=stored_as("labels"))
    typical_values: list[float] = field(metadata=stored_as("typical"))
    counts: list[int] = field(metadata=stored_as("counts"))

    def assign_bins(self, values: Array) -> Array:
        """Return (rows,) bin indices for (rows, features) encoded values."""
        feature = values[:, self.feature_index]
        bins = np.searchsorted(self.edges, feature)
        return np.where(np.isnan(feature), len(self.edges) + 1, bins)

    def describe_bin(self, index: int) -> str:
        """Return a phrase such as "area is 30 to 45"."""
        subject = f"the length of {self.column}" if self.kind == "text" else self.column
        return f"{subject} is {self.labels[index]}"


def load_histograms(records: list[dict[str, Any]] | None) -> list[ColumnHistogram]:
    return [deserialize_fields(ColumnHistogram, record) for record in records or ()]


def compute_histogram(
    encoder: TableEncoder, feature_index: int, values: Array, sample: Array, cells: pd.Series
) -> ColumnHistogram:
    """Bin the column whose first feature is `feature_index`, on the rows `sample` of `values`.

    `cells` are the original cells of those rows, from which the levels take their spelling.
    """
    column = encoder.columns[encoder.feature_specs[feature_index].column_index]
    if isinstance(column, CategoryColumn):
        codes = values[:, feature_index].astype(np.intp)
        return _bin_levels(column, feature_index, codes, sample, cells)
    if isinstance(column, TextColumn):
        feature_index += len(column.words)
    return _bin_numbers(column, feature_index, values[sample, feature_index].astype(float))


def _bin_levels(
    column: CategoryColumn, feature_index: int, codes: Array, sample: Array, cells: pd.Series
) -> ColumnHistogram:
    level_count, sampled = len(column.levels), codes[sample]
    named_count, labels = min(level_count, _MAX_NAMED_LEVELS), []
    for code in range(named_count):
        rows = np.flatnonzero(sampled == code)
        label = str(cells.iloc[rows[0]]).strip() if len(rows) else column.levels[code]
        labels.append(label if column.levels[code] else "missing")
    edges = [*range(named_count), level_count - 1]
    # A level is known from two occurrences, so leaving one row out makes a pair's level unknown.
    is_rare = (np.bincount(codes)[sampled] <= 2) & (sampled >= named_count)
    bins = np.searchsorted(edges, np.where(is_rare, level_count, sampled))
    return ColumnHistogram(
        column.name,
        column.STORED_NAME,
        feature_index,
        [float(edge) for edge in edges],
        [*labels, "a less common value", "a new or rare value"],
        [*map(float, range(named_count)), np.nan, np.nan],
        np.bincount(bins, minlength=named_count + 2).tolist(),
    )


def _bin_numbers(column: Column, feature_index: int, values: Array) -> ColumnHistogram:
    present = np.sort(values[~np.isnan(values)])
    header = column.name, column.STORED_NAME, feature_index
    if not len(present):
        return ColumnHistogram(*header, [], ["present", "missing"], [np.nan] * 2, [0, len(values)])
    quantiles = present[(_EDGE_QUANTILES * len(present)).astype(np.intp)]
    # A frequent minimum, such as 0, gets a bin of its own.
    edges = np.unique([np.nextafter(quantiles[0], -np.inf), *quantiles[1:]])
    ends = present.searchsorted(edges, side="right")
    labels, typical_values = [f"below {format_encoded_value(column, quantiles[0])}"], [np.nan]
    for start, end in pairwise(ends):
        first, last = (format_encoded_value(column, present[i]) for i in (start, end - 1))
        labels.append(first if first == last else f"{first} to {last}")
        typical_values.append(float(present[(start + end) // 2]))
    return ColumnHistogram(
        *header,
        edges.tolist(),
        [*labels, f"above {format_encoded_value(column, quantiles[-1])}", "missing"],
        [*typical_values, np.nan, np.nan],
        [*np.diff(ends, prepend=0, append=len(present)).tolist(), len(values) - len(present)],
    )


def decode_value(column: Column, encoded: float) -> float:
    if isinstance(column, NumberColumn):
        return encoded * column.scale + column.shift + column.origin
    return encoded


def format_encoded_value(column: Column, encoded: float) -> str:
    if isinstance(column, DateColumn):
        return str(np.datetime64(int(np.floor(encoded + column.origin)), "D"))
    return format_number(decode_value(column, encoded))


def format_number(value: float, digits: int = 4) -> str:
    return f"{value:.0f}" if 10**digits - 1 <= abs(value) < 1e15 else f"{value:.{digits}g}"
