"""Season lengths, from the calendar and from the series' own variogram."""

from collections.abc import Sequence

import numpy as np

from evofit.forecasting.panel import Panel
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError, check_count

MAX_SEASON_LENGTH = 10_080  # a week of minutes
_MAX_INFERRED_LENGTH = 2016  # a week of five-minute periods
_MAX_DETECTED_LENGTH = 400
_MIN_CYCLES = 1.5


def validate_seasons(season_lengths: int | Sequence[int]) -> list[int]:
    """Return the user's `season_lengths`, sorted and without 1, which means no season."""
    lengths = list(np.atleast_1d(np.array(season_lengths, object)))
    for length in lengths:
        check_count("season_lengths", length)
    seasons = sorted({int(length) for length in lengths} - {1})
    if len(seasons) > 2 or max(seasons, default=1) > MAX_SEASON_LENGTH:
        raise EvofitError(
            f"season_lengths must have at most two lengths, each <= {MAX_SEASON_LENGTH}; "
            f"got {season_lengths!r}."
        )
    return seasons


def infer_seasons(panel: Panel, calendar_seasons: list[int]) -> list[int]:
    """Return up to two season lengths that the history is long enough for, shortest first."""
    length = panel.typical_length
    limit = min(length / _MIN_CYCLES, _MAX_INFERRED_LENGTH)
    seasons = [season for season in calendar_seasons if season <= limit][:2]
    variogram, count = _compute_variogram(panel, int(min(length // 4, _MAX_DETECTED_LENGTH)))
    if len(variogram) < 3:
        return seasons
    # A season is a lag at which values are much closer than at some shorter lag.
    drops = 1 - variogram / np.maximum.accumulate(variogram).clip(1e-12)
    drops[variogram > 1.3 * variogram[1] + 0.1 * variogram.max()] = 0
    drops[0] = 0
    is_peak = (drops >= np.roll(drops, 1)) & (drops >= np.roll(drops, -1))
    detected = int(np.argmax(is_peak & (drops >= 0.7 * drops.max())))
    explained = max((drops[season] for season in seasons if season < len(drops)), default=0)
    threshold = 0.1 + 3.5 / np.sqrt(max(count, 1))  # above what sampling noise gives
    if drops[detected] < threshold or explained > drops[detected] / 3:
        return seasons
    return sorted({detected, *seasons[:1]})


def _compute_variogram(panel: Panel, max_lag: int) -> tuple[Array, int]:
    """Return the mean absolute difference at lags 0 to `max_lag`, summed over scaled series, and
    the number of nonzero differences behind each."""
    variogram, count = np.zeros(max_lag + 1), 0
    eligible = np.flatnonzero(panel.lengths >= max(3 * max_lag, 4))
    ends = panel.final_origins.cells
    for series in eligible[:: len(eligible) // 24 + 1]:
        values = panel.values[max(panel.starts[series], ends[series] - 1600) : ends[series]]
        windows = np.lib.stride_tricks.sliding_window_view(values, max_lag + 1)
        differences = np.abs(windows - windows[:, :1])
        means = np.nansum(differences, axis=0) / (~np.isnan(differences)).sum(axis=0).clip(1)
        variogram += means / (means.mean() or 1)
        count += int((differences > 0).sum(axis=0).max())
    return variogram, count
