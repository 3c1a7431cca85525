"""Time series as flat arrays on a regular grid. Workers import this, so it does not use pandas."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as


class Origins(NamedTuple):
    """Forecast origins. `cells` indexes the first forecast step of each; both are (origins,)."""

    series: Array
    cells: Array


@dataclass
class Panel:
    """Series `i` occupies cells `offsets[i]:offsets[i + 1]`: its history, then `horizon` more.

    Attributes:
        first_periods: (series,) the period of each series' first cell.
        values: (cells,) the target; NaN where it is missing, and after the history.
        known, past: (features, cells) covariates; NaN for an absent period.
        static: (features, series).
    """

    horizon: int = field(metadata=stored_as("horizon"))
    offsets: Array = field(metadata=stored_as("offsets"))
    first_periods: Array = field(metadata=stored_as("first_periods"))
    values: Array = field(metadata=stored_as("values"))
    known: Array = field(metadata=stored_as("known"))
    past: Array = field(metadata=stored_as("past"))
    static: Array = field(metadata=stored_as("static"))

    @classmethod
    def make_empty(
        cls, horizon: int, first_periods: Array, end_periods: Array, widths: tuple[int, int, int]
    ) -> Panel:
        """Return a panel of NaN. `widths` counts the known, past-only and static features."""
        offsets = np.append(0, np.cumsum(end_periods - first_periods + horizon))
        known, past = (np.full((width, offsets[-1]), np.nan, np.float32) for width in widths[:2])
        static = np.zeros((widths[2], len(first_periods)), np.float32)
        values = np.full(offsets[-1], np.nan)
        return cls(horizon, offsets, first_periods, values, known, past, static)

    @property
    def series_count(self) -> int:
        return len(self.first_periods)

    @property
    def starts(self) -> Array:
        return self.offsets[:-1]

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets) - self.horizon

    @property
    def typical_length(self) -> int:
        """The median over cells of their series' length, so that new series count for little."""
        return int(np.quantile(self.lengths, 0.5, weights=self.lengths, method="inverted_cdf"))

    @property
    def end_periods(self) -> Array:
        """The first period after each series' history."""
        return np.asarray(self.first_periods + self.lengths)

    @property
    def final_origins(self) -> Origins:
        return Origins(np.arange(self.series_count), self.offsets[1:] - self.horizon)

    def repeat_per_cell(self, per_series: Array) -> Array:
        return np.repeat(per_series, np.diff(self.offsets))

    def compute_periods(self) -> Array:
        """Return the period of every cell."""
        return np.arange(len(self.values)) + self.repeat_per_cell(self.first_periods - self.starts)

    def find_negative_series(self) -> Array:
        """Return whether each series has a negative value."""
        return np.logical_or.reduceat(self.values < 0, self.starts)

    def compute_differences(self, values: Array, lag: int) -> Array:
        """Return `values[t] - values[t - lag]` for each cell; NaN in a series' first `lag`."""
        differences = np.full(len(values), np.nan)
        differences[lag:] = values[lag:] - values[:-lag]
        differences[np.arange(len(values)) - lag < self.repeat_per_cell(self.starts)] = np.nan
        return differences

    def compute_series_means(self, values: Array) -> Array:
        """Return each series' mean of per-cell `values`, skipping NaN; 0 if it has none."""
        counts = np.add.reduceat(~np.isnan(values), self.starts, dtype=np.int64)
        return np.asarray(np.add.reduceat(np.nan_to_num(values), self.starts) / counts.clip(1))

    def copy_history(
        self, source: Panel, series: Array, source_series: Array, end_periods: Array
    ) -> None:
        """Fill `series` from `source_series` of `source`, for periods before `end_periods`."""
        firsts = np.maximum(self.first_periods[series], source.first_periods[source_series])
        counts = np.minimum(end_periods, source.end_periods[source_series]) - firsts
        starts = (self.starts - self.first_periods)[series] + firsts
        source_starts = (source.starts - source.first_periods)[source_series] + firsts
        for start, source_start, count in zip(starts, source_starts, counts.clip(0), strict=True):
            cells, copied = slice(start, start + count), slice(source_start, source_start + count)
            self.values[cells] = source.values[copied]
            self.known[:, cells] = source.known[:, copied]
            self.past[:, cells] = source.past[:, copied]
        self.static[:, series] = source.static[:, source_series]

    def select_history(self, series: Array, first_periods: Array, end_periods: Array) -> Panel:
        """Return a copy of `series` over other periods, with nothing at or after `end_periods`."""
        widths = len(self.known), len(self.past), len(self.static)
        panel = Panel.make_empty(self.horizon, first_periods, end_periods, widths)
        panel.copy_history(self, np.arange(len(series)), series, end_periods)
        return panel
