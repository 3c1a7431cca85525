"""A target's movement over time: removed before a learner is fitted, and then extrapolated.

The model is a smooth path that all rows share, plus a local level for each series. It is
estimated jointly with a linear model of the other features and an annual season. Those two stay in
the target, for the learner to fit; they only keep their effects out of the trend.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from evofit.model_selection.temporal import DAYS_PER_YEAR
from evofit.onnx_export import Tensor, make_constant, where
from evofit.preprocessing.base import TrainingRows
from evofit.preprocessing.encoding import export_find_indices, find_indices
from evofit.preprocessing.preprocessor import fit_preprocessor
from evofit.tables.encoded import FeatureKind
from evofit.utils.arrays import Array, sample_indices
from evofit.utils.serialization import (
    check_arrays,
    deserialize_fields,
    serialize_fields,
    stored_as,
)

# The constants were set with `benchmarks/automl/temporal.py`, outside its `HELD_OUT`.
_MAX_KNOTS, _MIN_KNOTS = 24, 4
_MAX_SAMPLE_ROWS, _MAX_COVARIATES = 20_000, 48
_LOG_SHIFT = 0.05  # of the mean target, so that zero has a logarithm
_WEIGHT_POWER = 1.5  # an error in the logarithm of a large target costs more than in a small one's
_MIN_SEASONAL_YEARS, _HARMONIC_COUNT = 1.4, 3
_PRIOR_FREEDOM = 10  # of the noise that all periods share, in each period's estimate
_SIGNAL_TO_NOISE_RATIOS = (0, 0.002, 0.006, 0.02, 0.06, 0.2, 0.6, 2)


@dataclass
class Detrender:
    """The effect of time, linear between knots that lie `spacing` apart from the time `start`.

    Beyond a table's first or last knot, its effect is constant.

    Attributes:
        end: the last training time, which also stands in for a missing time.
        path: (knots,) the effect that all rows share. Its second half is a forecast.
        series: for each key that identifies a series: its feature index, its sorted values, and
            (values + 1, past knots) local levels, whose last row is for any other value.
        origin: None if the effect is added to the target. Otherwise the target's distance from
            `origin` is multiplied by the exponential of the effect.
    """

    time_index: int = field(metadata=stored_as("time"))
    start: float = field(metadata=stored_as("start"))
    end: float = field(metadata=stored_as("end"))
    spacing: float = field(metadata=stored_as("spacing"))
    path: Array = field(metadata=stored_as("path"))
    series: list[tuple[int, Array, Array]] = field(metadata=stored_as("series"))
    origin: float | None = field(metadata=stored_as("origin"))

    @classmethod
    def fit(
        cls, rows: TrainingRows, time_index: int, key_indices: list[int], origin: float | None
    ) -> Self | None:
        """Return None if the rows have too few distinct times, or no effect to remove.

        `rows.feature_specs` must mark every feature that only tells the time as unused, except
        that a date at `time_index` keeps its kind.
        """
        times = rows.X[:, time_index].astype(float)
        distinct = np.unique(times[~np.isnan(times)])
        if (knot_count := min(_MAX_KNOTS, len(distinct), len(times) // 10)) < _MIN_KNOTS:
            return None
        start, end = float(distinct[0]), float(distinct[-1])
        spacing = (end - start) / (knot_count - 1)
        self = cls(time_index, start, end, spacing, np.zeros(knot_count), [], origin)
        target, weights = rows.targets[:, 0].astype(float), rows.weights
        if origin is not None:
            distance = np.maximum(target - origin, 0)
            distance += _LOG_SHIFT * distance.mean() + 1e-12
            target = np.log(distance)
            weights = weights * np.minimum(distance, np.quantile(distance, 0.9)) ** _WEIGHT_POWER
        is_date = rows.feature_specs[time_index].kind == FeatureKind.INSTANT
        residuals = self._fit_path(rows, key_indices, target, weights)
        for index in key_indices:
            residuals = self._fit_series(rows, index, residuals - residuals.mean())
        drift = _estimate_drift(self.path)
        self.path = np.append(self.path, _forecast_path(self.path, drift))
        if not drift and is_date and end - start < _MIN_SEASONAL_YEARS * DAYS_PER_YEAR:
            # The path may be the season, which other features can explain and which will return.
            self.path[:] = 0
        return self if self.series or self.path.any() else None

    def _fit_path(
        self, rows: TrainingRows, key_indices: list[int], target: Array, weights: Array
    ) -> Array:
        """Set `path` by penalized least squares, and return the residuals of all rows."""
        sample = sample_indices(len(target), _MAX_SAMPLE_ROWS, rows.rng)
        date_column = rows.feature_specs[self.time_index].column_index
        specs = list(rows.feature_specs)
        is_season = [
            (x.column_index, x.kind) == (date_column, FeatureKind.DAY_OF_YEAR) for x in specs
        ]
        for index in (self.time_index, *key_indices, *np.flatnonzero(is_season).tolist()):
            specs[index] = specs[index]._replace(kind=FeatureKind.UNUSED)
        X, weights = rows.X[sample], weights[sample] / weights[sample].mean()
        inner_folds = rows.inner_folds.select_rows(sample)
        sampled = TrainingRows(X, specs, target[sample, None], weights, inner_folds, rows.rng)
        preprocessor = fit_preprocessor({"columns": _MAX_COVARIATES}, sampled, needs_scaling=True)[
            0
        ]
        knot_count = len(self.path)
        years = self.spacing * (knot_count - 1) / DAYS_PER_YEAR
        has_season = any(is_season) and years > _MIN_SEASONAL_YEARS

        def make_design(values: Array) -> Array:
            position = self._locate(values)[:, None]
            angles = 2 * np.pi * position * self.spacing / DAYS_PER_YEAR
            angles = angles * np.arange(1, 1 + _HARMONIC_COUNT * has_season)
            hats = np.maximum(1 - np.abs(position - np.arange(knot_count)), 0)
            covariates = np.sin(angles), np.cos(angles), preprocessor.transform(values)
            return np.hstack([hats, position / knot_count, *covariates])

        design = make_design(X)
        # Deviations from each series' mean, so that series which start or end are not a trend.
        groups = np.unique(np.nan_to_num(X[:, key_indices]), axis=0, return_inverse=True)[1]
        totals = np.bincount(groups, weights) + 1e-12
        for column in design.T:
            column -= (np.bincount(groups, weights * column) / totals)[groups]
        penalty = np.diag(np.full(design.shape[1], 1 + 1e-3 * len(X)))
        differences = np.diff(np.eye(knot_count, knot_count + 1), axis=0)
        penalty[: knot_count + 1, : knot_count + 1] = (
            len(X) / knot_count * (differences.T @ differences + 1e-6 * np.eye(knot_count + 1))
        )
        weighted = design.T * weights
        solution = np.linalg.solve(weighted @ design + penalty, weighted @ target[sample])
        path = solution[:knot_count] + solution[knot_count] * np.arange(knot_count) / knot_count
        self.path = path - path[-1]
        if not key_indices:
            return target
        blocks = np.array_split(rows.X, 1 + len(target) // _MAX_SAMPLE_ROWS)
        return np.asarray(target - np.concatenate([make_design(x) @ solution for x in blocks]))

    def _fit_series(self, rows: TrainingRows, index: int, residuals: Array) -> Array:
        """Add the local levels of one key, and return the residuals that they leave."""
        values = np.unique(rows.X[:, index])
        values = values[~np.isnan(values)]
        position = self._locate(rows.X)
        shape = len(values) + 1, len(self.path)
        codes = find_indices(values, rows.X[:, index])
        cells = codes * shape[1] + np.rint(position).astype(np.intp)
        counts, sums = (
            np.bincount(cells, x, shape[0] * shape[1])
            for x in (rows.weights, rows.weights * residuals)
        )
        means = sums / np.maximum(counts, 1e-12)
        knots, means, counts = cells % shape[1], means.reshape(shape), counts.reshape(shape)
        squares = np.bincount(
            knots, rows.weights * (residuals - means.ravel()[cells]) ** 2, shape[1]
        )
        freedom = np.bincount(knots, minlength=shape[1]) - (counts > 0).sum(axis=0)
        noise = residuals.var() / 4 + 1e-12
        if freedom.sum() > 0.2 * len(cells):
            noise = squares.sum() / freedom.sum() + 1e-12
            # A volatile period, such as a holiday week, says less about a series' lasting level.
            local_noise = (squares + _PRIOR_FREEDOM * noise) / (freedom + _PRIOR_FREEDOM)
            counts = counts * np.minimum(noise / local_noise, 1)
        levels = _smooth_local_levels(means, counts, noise)
        levels[-1] = 0
        self.series.append((index, values, levels.astype(np.float32)))
        alone = replace(self, path=0 * self.path, series=self.series[-1:])
        return np.asarray(residuals - alone.compute_effect(rows.X)[:, 0])

    def _locate(self, X: Array) -> Array:
        """Return each row's position among the knots."""
        times = X[:, self.time_index].astype(float)
        return np.asarray((np.where(np.isnan(times), self.end, times) - self.start) / self.spacing)

    def compute_effect(self, X: Array) -> Array:
        """Return the (rows, 1) effect for encoded rows."""
        position = self._locate(X)
        effect = np.interp(position, np.arange(len(self.path)), self.path)
        for index, values, levels in self.series:
            codes, past = find_indices(values, X[:, index]), position.clip(0, levels.shape[1] - 1)
            left = np.minimum(past.astype(np.intp), levels.shape[1] - 2)
            low, high = levels[codes, left], levels[codes, left + 1]
            effect += low + (past - left) * (high - low)
        return np.asarray(effect[:, None])

    def compute_total_drift(self, level: float) -> float:
        """Return the forecast's last slope times the training period, for a target at `level`."""
        change = float(self.path[-1] - self.path[-2]) * (self.end - self.start) / self.spacing
        return change if self.origin is None else change * (level - self.origin)

    def remove_trend(self, effect: Array, y: Array) -> Array:
        return self.restore_trend(-effect[:, 0], y)

    def restore_trend(self, effect: Array, predicted: Array) -> Array:
        if self.origin is None:
            return np.asarray(predicted + effect)
        return np.asarray((predicted - self.origin) * np.exp(effect) + self.origin)

    def export_restore_trend(self, X: Tensor, predicted: Tensor) -> Tensor:
        times, predicted = X.take(self.time_index, axis=1).astype(float), predicted.astype(float)
        position = (where(times.isnan(), self.end, times) - self.start) / self.spacing

        def interpolate(table: Array, codes: Tensor | int) -> Tensor:
            knot_count, flat = table.shape[-1], make_constant(table.ravel().astype(float))
            clipped = position.clip(0.0, knot_count - 1.0)
            left = clipped.floor().minimum(knot_count - 2.0)
            cells = left.astype(np.int64) + codes * knot_count
            low, high = flat.take(cells, axis=0), flat.take(cells + 1, axis=0)
            return low + (clipped - left) * (high - low)

        effect = interpolate(self.path, 0)
        for index, values, levels in self.series:
            effect += interpolate(levels, export_find_indices(values, X.take(index, axis=1)))
        if self.origin is None:
            return predicted + effect.expand_dims(1)
        return (predicted - self.origin) * effect.expand_dims(1).exp() + self.origin

    @property
    def input_indices(self) -> Array:
        return np.array([self.time_index, *(index for index, _, _ in self.series)])

    def to_data(self) -> dict[str, Any]:
        return serialize_fields(self)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        for _, values, levels in data["series"]:
            arrays = {"values": values, "levels": levels[:-1]}
            check_arrays(arrays, values="floating n", levels="floating n k")
        return deserialize_fields(cls, data)


def _estimate_drift(path: Array) -> float:
    """Return the mean step, shrunk to zero unless it is large beside its standard error."""
    steps = np.diff(path)
    correlation = min(_compute_autocorrelation(steps), 0.8)
    variance = steps.var(ddof=1) / len(steps) * (1 + correlation) / (1 - correlation)
    return float(steps.mean()) * max(0.0, float(1 - variance / (steps.mean() ** 2 + 1e-30)))


def _forecast_path(path: Array, drift: float) -> Array:
    """Return as many knots again: the drift, around which the last deviation decays as an AR(1)."""
    knots = np.arange(len(path))
    deviations = path - drift * knots
    persistence = _compute_autocorrelation(deviations)
    decay = (deviations[-1] - deviations.mean()) * (1 - persistence ** knots[1:])
    return np.asarray(path[-1] + drift * knots[1:] - decay)


def _compute_autocorrelation(values: Array) -> float:
    """At lag 1, and not below 0."""
    centered = values - values.mean()
    return max(float(centered[1:] @ centered[:-1] / (centered @ centered + 1e-30)), 0.0)


def _smooth_local_levels(means: Array, counts: Array, noise: float) -> Array:
    """Return (series, knots) levels from a Kalman smoother, with the likeliest step variance.

    `means` are those of `counts` rows, each of which has the variance `noise`.
    """
    totals = counts.sum(axis=1)
    prior = np.mean(((means * counts).sum(axis=1)[totals > 0] / totals[totals > 0]) ** 2) + 1e-12
    steps = noise * np.array(_SIGNAL_TO_NOISE_RATIOS)[:, None]
    level, variance = np.zeros((len(steps), len(means))), np.full((len(steps), len(means)), prior)
    deviance, levels, variances = np.zeros(len(steps)), [], []
    for mean, count in zip(means.T, counts.T, strict=True):
        variance = variance + steps
        total = variance + noise / np.maximum(count, 1e-30)
        deviance += (np.log(total) + (mean - level) ** 2 / total)[:, count > 0].sum(axis=1)
        level, variance = (
            level + variance / total * (mean - level),
            variance * (1 - variance / total),
        )
        levels.append(level)
        variances.append(variance)
    best = deviance.argmin()
    smoothed, filtered = np.array(levels)[:, best], np.array(variances)[:, best]
    for knot in reversed(range(len(smoothed) - 1)):
        gain = filtered[knot] / (filtered[knot] + steps[best] + 1e-30)
        smoothed[knot] += gain * (smoothed[knot + 1] - smoothed[knot])
    return np.asarray(smoothed.T)
