"""Reads cutoffs and event times at full precision, on one common scale."""

from contextlib import suppress
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from evofit.tables.cells import (
    MAX_EXACT_INTEGER,
    cast_to_float,
    factorize_strings,
    format_cell,
    is_missing_marker,
)
from evofit.tables.columns import DateColumn
from evofit.tables.dates import parse_compact_dates
from evofit.tables.frames import ParseOptions
from evofit.tables.inference import fit_declared_column
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError

NUMBERS, NAIVE, AWARE = "numbers", "dates without a time zone", "dates with a time zone"
_MAX_NANOSECOND_MICROSECONDS = 2**62 // 1000  # so that differences of nanoseconds cannot overflow


class Times(NamedTuple):
    """`values` are datetime64, in UTC if `kind` is `AWARE`, or else numbers."""

    values: Array
    kind: str
    label: str
    day_first: bool | None = None

    @property
    def is_missing(self) -> Array:
        return np.asarray(~np.isfinite(self.values))


def parse_times(
    cells: pd.Series, label: str, options: ParseOptions, day_first: bool | None
) -> Times:
    """`day_first` is the order that dates such as 01/02/2024 had at fit, if any."""
    if isinstance(cells.dtype, pd.PeriodDtype):
        raise EvofitError(
            f"The time column {label} holds periods, which do not say when a row became known. "
            "Convert them with .dt.to_timestamp(how='end') for events, or 'start' for cutoffs."
        )
    if cells.dtype.kind == "M":
        index = pd.DatetimeIndex(cells)
        naive = index if index.tz is None else index.tz_convert(None)
        return Times(naive.to_numpy(), NAIVE if index.tz is None else AWARE, label)
    if (numbers := cast_to_float(cells)) is not None and not _are_compact_dates(numbers):
        if np.fmax.reduce(np.abs(numbers), initial=0) > MAX_EXACT_INTEGER and not cells.hasnans:
            with suppress(ValueError, OverflowError):  # nanoseconds since 1970 need int64
                numbers = cells.astype(np.int64).to_numpy()
        return Times(numbers, NUMBERS, label)
    if isinstance(cells.dtype, pd.StringDtype):
        with suppress(pa.ArrowInvalid):  # the fast path for ISO 8601, which also keeps nanoseconds
            dates = pa.array(cells).cast(pa.timestamp("ns"))
            return Times(dates.to_numpy(zero_copy_only=False), NAIVE, label)
    return _parse_texts(cells, label, options, day_first)


def _are_compact_dates(numbers: Array) -> bool:
    """Whether they are like 20240301, whose differences are not durations."""
    sample = numbers[:: 1 + len(numbers) // 1000]
    sample = np.unique(sample[np.isfinite(sample)])
    if not (len(sample) and 19e6 < sample[0] < 21e6):
        return False
    return not np.isnat(parse_compact_dates(list(map(format_cell, sample)))).any()


def _parse_texts(
    cells: pd.Series, label: str, options: ParseOptions, day_first: bool | None
) -> Times:
    codes, texts = factorize_strings(cells)
    parser = DateColumn(label.strip("'"), day_first=day_first)
    if day_first is None:
        sample = pd.Series(texts[:: 1 + len(texts) // 5000])
        parser = cast(DateColumn, fit_declared_column(parser.name, "date", sample, options)[0])
    dates = parser.parse_texts(texts, options)
    is_date, is_aware = ~np.isnat(dates.local_times), ~np.isnan(dates.offsets)
    if (unparsed := ~is_date & ~is_missing_marker(texts)).any():
        raise EvofitError(
            f"The time column {label} must hold dates or numbers; got "
            f"{texts[unparsed.argmax()]!r:.40}. Correct that value."
        )
    if is_aware.any() and (is_naive := is_date & ~is_aware).any():
        raise EvofitError(
            f"The time column {label} mixes times with a time zone ({texts[is_aware.argmax()]!r}) "
            f"and without one ({texts[is_naive.argmax()]!r}). Give all of them a time zone."
        )
    kind = AWARE if is_aware.any() else NAIVE
    return Times(dates.convert_to_zone("UTC")[codes], kind, label, parser.day_first)


def convert_to_ticks(columns: list[Times]) -> tuple[list[Array], float]:
    """Return the columns in one numeric dtype, and its ticks per day (1 for numbers).

    The first column has the cutoffs. The ticks of a missing time are arbitrary.
    """
    cutoffs = columns[0]
    for times in columns[1:]:
        if times.kind != cutoffs.kind and not times.is_missing.all():
            remedy = (
                "Convert one" if NUMBERS in (times.kind, cutoffs.kind) else "Give both a time zone"
            )
            raise EvofitError(
                f"The times cannot be compared: {cutoffs.label} holds {cutoffs.kind}, and "
                f"{times.label} holds {times.kind}. {remedy}."
            )
    arrays = [
        x.values if x.kind == cutoffs.kind else np.zeros(len(x.values), cutoffs.values.dtype)
        for x in columns
    ]
    if cutoffs.kind == NUMBERS:
        # Integers stay exact beyond 2 ** 53, as nanoseconds since 1970 need.
        is_large = np.abs(arrays[0]).max(initial=0) > MAX_EXACT_INTEGER
        dtype = np.result_type(*arrays) if is_large else float
        return [array.astype(dtype, copy=False) for array in arrays], 1.0
    if not any(map(_has_nanoseconds, arrays)):
        return [array.astype("M8[us]", copy=False).view(np.int64) for array in arrays], 864e8
    return list(map(_convert_to_nanoseconds, arrays)), 864e11


def _has_nanoseconds(dates: Array) -> bool:
    return dates.dtype == "M8[ns]" and bool((dates[~np.isnat(dates)].view(np.int64) % 1000).any())


def _convert_to_nanoseconds(dates: Array) -> Array:
    """Dates outside 1823 to 2116, such as the placeholder 9999-12-31, saturate."""
    limit = _MAX_NANOSECOND_MICROSECONDS
    if dates.dtype == "M8[ns]":
        return dates.view(np.int64).clip(-1000 * limit, 1000 * limit)
    return np.asarray(1000 * dates.astype("M8[us]").view(np.int64).clip(-limit, limit))
