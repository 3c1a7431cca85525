"""The rows to forecast: make them, or check the user's table against the history."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from evofit.forecasting.encoder import (
    PanelEncoder,
    Rows,
    format_examples,
    read_rows,
    select_columns,
)
from evofit.forecasting.history import History, describe_series
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError


class Future(NamedTuple):
    """The rows to forecast.

    Attributes:
        keys: their series and time columns.
        series, origin_periods: the sorted indices of their series, and each one's first period.
        positions: each row's index in the flattened (series, horizon) grid.
        known: (features, series, horizon), the known covariates.
    """

    keys: pd.DataFrame
    series: Array
    origin_periods: Array
    positions: Array
    known: Array


def make_future(encoder: PanelEncoder, history: History) -> Future:
    """Return `horizon` rows for every series, with no known covariates."""
    horizon, series = history.panel.horizon, np.arange(history.panel.series_count)
    origins = history.compute_origin_periods()
    periods, indices = np.unique(origins[:, None] + np.arange(horizon), return_inverse=True)
    keys = history.keys.take(series.repeat(horizon)).reset_index(drop=True)
    keys[encoder.schema.time_column] = encoder.frequency.make_timestamps(periods)[indices.ravel()]
    known = np.zeros((0, len(series), horizon), np.float32)
    return Future(keys, series, origins, np.arange(len(keys)), known)


def read_future(encoder: PanelEncoder, history: History, table: Any) -> Future:
    """Return the rows of `table`, which must cover the horizon of every series that is current."""
    schema, horizon = encoder.schema, history.panel.horizon
    key_names = [*schema.series_columns, schema.time_column]
    frame, options = select_columns(table, key_names + schema.known_columns, "future")
    rows = read_rows(frame, options, schema, encoder.date_format)
    periods, indices = encoder.compute_periods(rows), _match_series(history, rows)
    series, row_series = np.unique(indices[rows.series], return_inverse=True)
    # A series that lacks its latest values may be forecast from its own end, or from the table's.
    ends, table_end = history.panel.end_periods[series], history.panel.end_periods.max()
    firsts = np.full(len(series), 2**62)
    np.minimum.at(firsts, row_series, periods)
    is_allowed = (firsts == ends) | ((firsts == table_end) & (table_end - ends <= horizon))
    origins = np.where(is_allowed, firsts, history.compute_origin_periods()[series])
    steps = periods - origins[row_series]

    def describe_row(row: int) -> str:
        return encoder.describe_period(history.keys, series[row_series[row]], periods[row])

    def describe_position(position: int) -> str:
        index, step = divmod(position, horizon)
        return encoder.describe_period(history.keys, series[index], origins[index] + step)

    if len(outside := np.flatnonzero((steps < 0) | (steps >= horizon))):
        origin = origins[row_series[outside[0]]]
        first, last = (encoder.frequency.format_period(origin + step) for step in (0, horizon - 1))
        raise EvofitError(
            f"{options.source} has rows outside the horizon: "
            f"{format_examples(outside, describe_row)}. The first of those series is forecast from "
            f"{first} to {last}. Remove the rows, or pass a later history."
        )
    positions = row_series * horizon + steps
    counts = np.bincount(positions, minlength=len(series) * horizon)
    for is_wrong, problem in ((counts > 1, "has more than one row"), (counts == 0, "has no row")):
        if is_wrong.any():
            raise EvofitError(
                f"{options.source} {problem} for "
                f"{format_examples(np.flatnonzero(is_wrong), describe_position)}. It needs one "
                f"for each of the {horizon} periods of the horizon, as make_future_frame gives."
            )
    values, is_missing = encoder.known.parse_columns(frame, options)
    for name, mask, is_expected in zip(
        encoder.known.names, is_missing, encoder.known.has_missing, strict=True
    ):
        if mask.any() and not is_expected:
            raise EvofitError(
                f"Known column {name!r} of {options.source} has no value for "
                f"{format_examples(np.flatnonzero(mask), describe_row)}. Fill those cells."
            )
    known = encoder.known.encode_values(values)[:, np.argsort(positions)]
    known = known.reshape(len(known), len(series), horizon)
    return Future(frame[key_names], series, origins, positions, known)


def _match_series(history: History, rows: Rows) -> Array:
    """Return the index in `history` of each series of `rows`."""
    indices, source = history.find_series(rows.keys), rows.options.source
    if len(unknown := np.flatnonzero(indices < 0)):
        raise EvofitError(
            f"{source} has series with no history: "
            f"{format_examples(unknown, lambda index: describe_series(rows.keys, index))}. "
            "Remove their rows, or pass a history that has at least one value for each."
        )
    ends = history.panel.end_periods
    if len(missing := np.setdiff1d(np.flatnonzero(ends == ends.max()), indices)):
        raise EvofitError(
            f"{source} has no rows for the series "
            f"{format_examples(missing, lambda index: describe_series(history.keys, index))}. "
            "Add them, or pass a history of only the series to forecast."
        )
    return indices
