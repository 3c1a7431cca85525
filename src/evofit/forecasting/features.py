"""Features of (series, origin, step) rows, from the values before the origin.

Targets and features are centred on a local forecast and divided by a local scale. A model that
predicts zero therefore gives that local forecast, which is what a short table falls back on.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evofit.features.temporal.prefix_sums import PrefixSums
from evofit.forecasting.panel import Origins, Panel
from evofit.forecasting.smoothing import LocalForecasts, compute_local_forecasts, fill_missing
from evofit.forecasting.target_transform import TargetTransform
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

LOCAL_LEARNERS = ("seasonal_naive", "theta", "ets")
_FEATURE_LIMIT = 30.0  # in units of the local scale
_ALL_PERIODS = 2**40


class Calendar(NamedTuple):
    """`values` is (features, periods), for the sorted `periods`."""

    periods: Array
    values: Array


@dataclass(frozen=True)
class FeatureConfig:
    """Everything that fixes a candidate's features.

    Attributes:
        window, decay: as in `compute_local_forecasts`.
        lag_count, cycle_count: the recent values, and the cycles of each season, that are read.
        scale_mix: the weight of seasonal differences in the scale; the rest is in-sample error.
        typical_change: the scale of a series with no history, relative to its level.
        fill_lag: a missing value is replaced by the one so many periods earlier.
        known_indices, past_indices: the covariates that are used.
        past_leads: the periods by which each past-only covariate leads the target.
    """

    learner: str = field(metadata=stored_as("learner"))
    transform: str = field(metadata=stored_as("transform"))
    transform_offset: float = field(metadata=stored_as("transform_offset"))
    seasons: list[int] = field(metadata=stored_as("seasons"))
    window: int = field(metadata=stored_as("window"))
    decay: float = field(metadata=stored_as("decay"))
    lag_count: int = field(metadata=stored_as("lag_count"))
    cycle_count: list[int] = field(metadata=stored_as("cycle_count"))
    scale_mix: float = field(metadata=stored_as("scale_mix"))
    typical_change: float = field(metadata=stored_as("typical_change"))
    fill_lag: int = field(metadata=stored_as("fill_lag"))
    has_zeros: bool = field(metadata=stored_as("has_zeros"))
    use_calendar: bool = field(metadata=stored_as("use_calendar"))
    use_static: bool = field(metadata=stored_as("use_static"))
    known_indices: list[int] = field(metadata=stored_as("known_indices"))
    past_indices: list[int] = field(metadata=stored_as("past_indices"))
    past_leads: list[int] = field(metadata=stored_as("past_leads"))


class FeatureBatch:
    """The rows of `origins` × `steps`. Arrays broadcast to `steps.shape`, (origins, steps).

    Attributes:
        baseline, scale: the local forecast and scale, in the transformed target's units.
        is_linear: per feature, whether it is a signed effect that a linear model can use.
    """

    baseline: Array
    scale: Array
    local: LocalForecasts

    def __init__(self, panel: Panel, origins: Origins, steps: Array) -> None:
        self.series, self.steps = origins.series, steps
        self.starts, self.ends = panel.starts[origins.series, None], origins.cells[:, None]
        self.targets = self.ends + steps - 1
        self.is_linear: list[bool] = []
        self._columns: list[Array] = []

    def get_values(self, values: Array, cells: Array) -> Array:
        """Return `values[cells]`, with a series' first value for cells before its start."""
        return np.asarray(values.take(np.maximum(cells, self.starts)))

    def compute_mean(self, sums: PrefixSums, length: int, ends: Array | None = None) -> Array:
        """Return the mean of the `length` periods before `ends`, by default the origins."""
        ends = self.ends if ends is None else np.maximum(ends, self.starts + 1)
        return sums.compute_mean(np.maximum(ends - length, self.starts), ends)

    def add_feature(self, values: Array, *, is_linear: bool = False) -> None:
        column = np.empty(values.shape, np.float32)
        self._columns.append(values.clip(-_FEATURE_LIMIT, _FEATURE_LIMIT, out=column))
        self.is_linear.append(is_linear)

    def add_difference(self, difference: Array) -> None:
        self.add_feature(difference / self.scale, is_linear=True)

    def add_dispersion(self, dispersion: Array) -> None:
        self.add_feature(np.log(np.abs(dispersion) / self.scale + 0.05))

    def make_matrix(self) -> Array:
        """Return the features, shape (features, origins × steps)."""
        matrix = np.empty((len(self._columns), *self.steps.shape), np.float32)
        for row, column in zip(matrix, self._columns, strict=True):
            row[:] = column
        return matrix.reshape(len(matrix), self.steps.size)


class _Covariate(NamedTuple):
    """A filled covariate, with sums of it, of its squared changes, and of those × the target's."""

    values: Array
    sums: PrefixSums
    variances: PrefixSums
    covariances: PrefixSums


class FeatureExtractor:
    """Computes feature batches at any origins of one panel."""

    def __init__(self, config: FeatureConfig, panel: Panel, calendar: Calendar) -> None:
        self.config, self._panel, self._calendar = config, panel, calendar
        self.target_transform = TargetTransform(config.transform, config.transform_offset)
        self._season = [*config.seasons, 1][0]
        self._cycle = max(self._season, 4)
        self._cell_starts = panel.repeat_per_cell(panel.starts)
        filled = self._fill_missing(panel.values, config.fill_lag)
        self._values = self.target_transform.transform_values(filled)
        self._seasonal_changes = self._make_sums(np.abs(self._subtract_lag(self._season)))
        self._sums = self._make_sums(self._values)
        if config.learner not in LOCAL_LEARNERS:
            self._changes = self._make_sums(np.abs(self._subtract_lag(1)))
            self._zeros = self._make_sums(1.0 * (filled == 0)) if config.has_zeros else None
            self._known = [self._make_covariate(panel.known[j]) for j in config.known_indices]
            self._past = [self._make_covariate(panel.past[j]) for j in config.past_indices]

    def _fill_missing(self, values: Array, lag: int) -> Array:
        filled = values.astype(float)
        fill_missing(filled, self._panel.offsets, lag)
        return filled

    def _make_sums(self, values: Array) -> PrefixSums:
        return PrefixSums(values, self._panel.offsets)

    def _subtract_lag(self, lag: int, values: Array | None = None) -> Array:
        values = self._values if values is None else values
        cells = np.maximum(np.arange(-lag, len(values) - lag), self._cell_starts)
        return np.asarray(values - values.take(cells))

    def _make_covariate(self, values: Array) -> _Covariate:
        values = self._fill_missing(values, 1)
        # Differencing at the longest well-observed season removes level and seasonality.
        cycles = zip(self.config.seasons, self.config.cycle_count, strict=True)
        lag = max([1, *(season for season, count in cycles if count >= 4)])
        changes = self._subtract_lag(lag, values)
        products = values, changes * changes, changes * self._subtract_lag(lag)
        return _Covariate(values, *map(self._make_sums, products))

    def compute_batch(self, origins: Origins, steps: Array) -> FeatureBatch:
        """Return the features of `steps` (origins, steps), which count from 1."""
        config, batch = self.config, FeatureBatch(self._panel, origins, steps)
        batch.local = local = compute_local_forecasts(
            self._values,
            batch.starts[:, 0],
            origins.cells,
            steps,
            horizon=self._panel.horizon,
            seasons=config.seasons,
            window=config.window,
            decay=config.decay,
        )
        batch.scale = self._compute_scale(batch)
        if config.learner == "seasonal_naive":
            cells = batch.targets - ((steps - 1) // self._season + 1) * self._season
            batch.baseline = self._values[np.where(cells < batch.starts, batch.ends - 1, cells)]
        elif config.learner in LOCAL_LEARNERS:
            batch.baseline = local.theta if config.learner == "theta" else local.ets
        else:
            batch.baseline = (local.theta + local.ets) / 2
            self._add_level_features(batch)
            for season, cycle_count in zip(config.seasons, config.cycle_count, strict=True):
                self._add_seasonal_features(batch, season, cycle_count)
            self._add_dispersion_features(batch)
            self._add_covariate_features(batch)
            self._add_time_features(batch)
        return batch

    def _compute_scale(self, batch: FeatureBatch) -> Array:
        config, changes = self.config, self._seasonal_changes
        recent = batch.compute_mean(changes, max(3 * self._cycle, self._panel.horizon))
        scale = config.scale_mix * recent + (1 - config.scale_mix) * batch.local.errors.mean(axis=0)
        scale += 0.05 * batch.compute_mean(changes, _ALL_PERIODS)
        if config.has_zeros:  # a run of zeros has no scale, but may end with a small value
            small = self.target_transform.transform_values(np.array(config.transform_offset))
            maximum = batch.local.maximum
            scale += 0.15 * np.where(maximum > 0, np.minimum(maximum, small), small)
        level = 1.0 if config.transform == "log" else batch.local.maximum
        # The first few periods say little about a series' scale, so other series' stands in.
        prior_weight = np.maximum(np.exp((batch.starts + 1 - batch.ends) / 3), 1e-5)
        return np.asarray(np.maximum(scale + prior_weight * config.typical_change * level, 1e-100))

    def _add_level_features(self, batch: FeatureBatch) -> None:
        local, cycle, sums = batch.local, self._cycle, self._sums
        level = batch.compute_mean(sums, cycle)
        batch.add_difference(level - batch.baseline)
        batch.add_difference(local.theta - local.ets)
        for difference in local.trends[::2] - local.trends[1::2]:
            batch.add_difference(difference)
        for index in range(len(self.config.seasons)):
            batch.add_difference(local.seasonal[index])
            batch.add_feature(local.strengths[index])
        for lag in range(1, self.config.lag_count + 1):
            batch.add_difference(batch.get_values(self._values, batch.ends - lag) - level)
        for length in (cycle // 2, 2 * cycle, 4 * cycle, 12 * cycle):
            batch.add_difference(batch.compute_mean(sums, length) - level)
        progress = batch.steps / max(self._panel.horizon, cycle)
        for length in (cycle, 2 * cycle):
            earlier = batch.compute_mean(sums, length, batch.ends - length)
            batch.add_difference((batch.compute_mean(sums, length) - earlier) * progress)
        batch.add_dispersion(np.ones(1) if self.config.transform == "log" else level)
        if self._zeros is not None:
            for length in (1, cycle, 4 * cycle):
                batch.add_feature(batch.compute_mean(self._zeros, length))
            batch.add_difference(batch.baseline)
            batch.add_feature(np.log(batch.scale + 0.01) / 2)

    def _add_seasonal_features(self, batch: FeatureBatch, season: int, cycle_count: int) -> None:
        """Add the target's phase in earlier cycles, and how the level has changed since each."""
        values, nearest = self._values, (batch.steps - 1) // season + 1
        lengths = 1, max(2, min(season // 6, 14)), self._season
        levels = [batch.compute_mean(self._sums, length) for length in lengths]
        # Steps in one cycle share their earlier levels, which are computed once for each cycle.
        cycle_indices = np.arange(1, nearest.max() + cycle_count)
        earlier_ends = batch.ends - cycle_indices * season
        growths = [
            (level - batch.compute_mean(self._sums, length, earlier_ends)).ravel()
            for level, length in zip(levels, lengths, strict=True)
        ]
        first_indices = nearest - 1 + len(cycle_indices) * np.arange(len(nearest))[:, None]
        lags = np.empty((cycle_count, *batch.steps.shape))
        adjusted, counts = np.zeros((len(lengths), *batch.steps.shape)), np.zeros(lags.shape[1:])
        for cycle in range(cycle_count):
            distance = (nearest + cycle) * season
            cells = batch.targets - distance
            lag = batch.get_values(values, cells) - batch.baseline
            lags[cycle] = np.where(cells >= batch.starts, lag, lags[cycle - 1] if cycle else 0)
            batch.add_difference(lags[cycle])
            is_available = batch.ends - distance > batch.starts
            counts += is_available
            for total, growth in zip(adjusted, growths, strict=True):
                change = growth.take(first_indices + cycle) * is_available
                total += change + lags[cycle] * is_available
                if cycle < 2:
                    batch.add_difference(change)
        for total in adjusted:
            batch.add_difference(total / np.maximum(counts, 1))
        batch.add_feature(counts / cycle_count)
        if cycle_count > 1:
            batch.add_difference(np.median(lags, axis=0))
            batch.add_difference((lags[0] - lags[1]) * nearest)
            batch.add_dispersion(np.abs(lags - lags.mean(axis=0)).mean(axis=0))
        self._add_neighbor_features(batch, batch.targets - nearest * season, season)

    def _add_neighbor_features(self, batch: FeatureBatch, cells: Array, season: int) -> None:
        """Add the shape of the series around `cells`, one cycle before the targets."""

        def get_neighbors(shift: int) -> Array:
            return batch.get_values(self._values, np.minimum(cells + shift, batch.ends - 1))

        is_available, short = cells > batch.starts, self._season
        for shift in (-1, 1):
            if season == short:
                difference = get_neighbors(shift) - get_neighbors(0)
            else:  # the anomaly 364 and 365 days earlier, say: a holiday by weekday or by date
                shift = min(shift, 0)
                typical = (get_neighbors(shift - short) + get_neighbors(shift + short)) / 2
                difference = get_neighbors(shift) - typical
            batch.add_difference(difference * is_available)
        if season == short:
            ends = np.minimum(cells + 2, batch.ends)
            batch.add_dispersion(batch.compute_mean(self._seasonal_changes, 3, ends))

    def _add_dispersion_features(self, batch: FeatureBatch) -> None:
        for length in (2, self._cycle, 3 * self._cycle, _ALL_PERIODS):
            batch.add_dispersion(batch.compute_mean(self._seasonal_changes, length))
        for length in (self._cycle, 4 * self._cycle):
            batch.add_dispersion(batch.compute_mean(self._changes, length))
        for error, alpha in zip(batch.local.errors, batch.local.alphas, strict=True):
            batch.add_dispersion(error)
            batch.add_feature(alpha)

    def _add_covariate_features(self, batch: FeatureBatch) -> None:
        config, length = self.config, max(3 * self._cycle, self._panel.horizon)
        last_targets = batch.ends + self._panel.horizon - 1
        for covariate in self._known:
            value = covariate.values[batch.targets]
            deviation = value - batch.compute_mean(covariate.sums, length)
            variance = batch.compute_mean(covariate.variances, _ALL_PERIODS)
            covariance = batch.compute_mean(covariate.covariances, _ALL_PERIODS)
            ridge = 3 / (batch.ends - batch.starts) * np.minimum(10 * variance, 1) + 1e-12
            batch.add_difference(covariance / (variance + ridge) * deviation)
            references = [
                batch.compute_mean(covariate.sums, 1),
                batch.compute_mean(covariate.sums, self._cycle),
                covariate.values[batch.targets - 1],
                covariate.values[np.minimum(batch.targets + 1, last_targets)],
                *(
                    batch.get_values(covariate.values, batch.targets - cycles * season)
                    for season in config.seasons
                    for cycles in [(batch.steps - 1) // season + 1]
                ),
            ]
            relative = np.clip(deviation / np.sqrt(variance + 1e-12), -5, 5)
            for feature in (value, deviation, relative, *(value - other for other in references)):
                batch.add_feature(feature, is_linear=True)
        for covariate, lead in zip(self._past, config.past_leads, strict=True):
            mean = batch.compute_mean(covariate.sums, length)
            spread = np.sqrt(batch.compute_mean(covariate.variances, _ALL_PERIODS) + 1e-12)
            leading = np.minimum(batch.targets - lead, batch.ends - 1)
            for deviation in (
                (batch.get_values(covariate.values, leading) - mean) * (batch.steps <= lead),
                batch.get_values(covariate.values, batch.ends - 1 - lead) - mean,
                batch.compute_mean(covariate.sums, 1) - mean,
                batch.compute_mean(covariate.sums, self._cycle) - mean,
            ):
                batch.add_feature(np.clip(deviation / spread, -5, 5), is_linear=True)
        if config.use_static:
            for values in self._panel.static:
                batch.add_feature(values[batch.series, None])

    def _add_time_features(self, batch: FeatureBatch) -> None:
        panel, steps = self._panel, batch.steps
        batch.add_feature(np.log(np.minimum((batch.ends - batch.starts) / (8 * self._cycle), 1)))
        batch.add_feature(2 * steps / panel.horizon - 1)
        batch.add_feature(1 / steps)
        if 1 < self._season < panel.horizon:
            batch.add_feature((steps - 1) % self._season / self._season)
        if self.config.use_calendar:
            periods = panel.first_periods[batch.series, None] + batch.targets - batch.starts
            indices = np.searchsorted(self._calendar.periods, periods)
            for values in self._calendar.values:
                batch.add_feature(values.take(indices))
