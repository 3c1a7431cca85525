"""Detect covariate shift: columns whose distribution differs from that in training."""

from typing import NamedTuple

import numpy as np

from evofit.inspection.histograms import ColumnHistogram, format_encoded_value
from evofit.tables.columns import Column
from evofit.tables.encoder import TableEncoder
from evofit.utils.arrays import Array

_MIN_STABILITY_INDEX = 0.1  # the conventional threshold of a moderate shift
_FAMILYWISE_ERROR_RATE = 0.001
_MIN_BIN_FRACTION = 1e-4


class ShiftWarning(UserWarning):
    """Some columns' values differ from those that the model was fitted on."""


class ColumnShift(NamedTuple):
    """`shift` is the population stability index, and `change` describes the difference."""

    column: str
    shift: float
    change: str


def detect_shifted_columns(
    histograms: list[ColumnHistogram], encoder: TableEncoder, values: Array, time_column: str | None
) -> list[ColumnShift]:
    """Return the shifts that are both large and significant, largest first.

    For dates and the `time_column`, only the fraction of missing values is compared.
    """
    columns, shifts = {column.name: column for column in encoder.columns}, []
    for histogram in histograms if len(values) else ():
        train = np.array(histogram.counts)
        test = np.bincount(histogram.assign_bins(values), minlength=len(train))
        if histogram.kind == "date" or histogram.column == time_column:
            train, test = _merge_present_bins(train), _merge_present_bins(test)
        old, new = (np.maximum(x / x.sum(), _MIN_BIN_FRACTION) for x in (train, test))
        index = ((new - old) * np.log(new / old)).sum()
        alpha = _FAMILYWISE_ERROR_RATE / len(histograms)
        if index > _MIN_STABILITY_INDEX and _compute_g_test_p_value(train, test) < alpha:
            change = _describe_change(histogram, columns[histogram.column], old, new)
            shifts.append(ColumnShift(histogram.column, index, change))
    return sorted(shifts, key=lambda each: -each.shift)


def _merge_present_bins(counts: Array) -> Array:
    merged = np.zeros_like(counts)
    merged[0], merged[-1] = counts[:-1].sum(), counts[-1]
    return merged


def _compute_g_test_p_value(first_counts: Array, second_counts: Array) -> float:
    from scipy.special import chdtrc, xlogy

    counts = np.array([first_counts, second_counts])[:, first_counts + second_counts > 0]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    return float(chdtrc(counts.shape[1] - 1, 2 * xlogy(counts, counts / expected).sum()))


def _describe_change(histogram: ColumnHistogram, column: Column, old: Array, new: Array) -> str:
    """Name the bin that gained most, unless the missing rate or an upper tail changed more."""
    gains = (new - old) * np.abs(np.log(new / old))
    index, missing_index = int(gains.argmax()), len(old) - 1
    if histogram.kind != "category" and np.abs(gains).argmax() == missing_index:
        index = missing_index
    condition, before, after = histogram.describe_bin(index), old[index], new[index]
    if histogram.kind == "number" and 0 < index < missing_index - 1:
        old_tail, new_tail = (x[:-1].sum() - x[:-2].cumsum() for x in (old, new))
        edge = int(np.abs(new_tail - old_tail).argmax())
        if abs(new_tail[edge] - old_tail[edge]) > after - before:
            value = format_encoded_value(column, histogram.edges[edge])
            condition = f"{histogram.column} is above {value}"
            before, after = old_tail[edge], new_tail[edge]
    return f"{condition} in {after:.0%} of rows, against {before:.0%} at fit."
