"""Local forecasts at many origins: seasonal decomposition, then Theta and damped-trend smoothing.

Each origin is computed from the values before it alone, and has no stored parameter: a grid of
smoothing parameters is averaged, weighted by its in-sample errors. An origin takes about 10 µs,
so these forecasts can be features of every training row.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel

_ALPHAS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.55, 0.8, 1.0)
# Rows: alpha, beta, phi, and the drift as a fraction of the regression slope. The first half of
# the columns is simple smoothing with drift (Theta); the second half is Holt's damped trend.
_GRID = np.array(
    [(alpha, 0, 1, drift) for alpha in _ALPHAS for drift in (0, 0.5, 0.9)]
    + [
        (alpha, alpha * beta, phi, 0)
        for alpha in _ALPHAS
        for beta, phi in ((0.02, 0.99), (0.08, 0.95), (0.3, 0.85))
    ],
    float32,
).T.copy()
_MAX_CONTEXT = 6000  # periods; more only to hold two cycles of the longest season
_MIN_SMOOTHED_SEASON = 200  # a second season this long has too few cycles for a raw profile


class LocalForecasts(NamedTuple):
    """Arrays are (origins, steps) for forecasts, and (origins, 1) for statistics.

    Attributes:
        seasonal: (2, origins, steps), the component of each season.
        trends: (4, origins, steps): Theta, then the damped trend, each selected first on one-step
            errors and then on multi-step errors.
        strengths: (2, origins, 1), the shrinkage factor of each seasonal profile, from 0 to 1.
        errors, alphas: (2, origins, 1), Theta's in-sample MAE and mean alpha, for both selections.
    """

    theta: Array
    ets: Array
    seasonal: Array
    trends: Array
    strengths: Array
    errors: Array
    alphas: Array
    maximum: Array


def compute_context_length(seasons: list[int], window: int, decay: float) -> int:
    """Return the number of periods before an origin that `compute_local_forecasts` reads."""
    short, long = [*seasons, 1, 1][:2]
    long_cycles = 4 if long > _MIN_SMOOTHED_SEASON else 8
    length = max(window, int(min(10, 2.5 / (1 - decay)) * short), long_cycles * long)
    return min(length, max(_MAX_CONTEXT, 2 * short, 2 * long))


def compute_local_forecasts(
    values: Array,
    starts: Array,
    ends: Array,
    steps: Array,
    *,
    horizon: int,
    seasons: list[int],
    window: int,
    decay: float,
) -> LocalForecasts:
    """Forecast `steps` (origins, steps), counted from 1, from each `values[start:end]`.

    `window` is the number of periods that are smoothed. `decay` is the weight of a seasonal cycle
    relative to the next one.
    """
    lengths = np.array([*seasons, 1, 1][:2])
    components, statistics = np.empty((6, *steps.shape)), np.empty((7, len(ends)))
    context = compute_context_length(seasons, window, decay)
    buffers = np.empty((3, context + 1)), np.empty((3, lengths.max()))
    state = np.empty((4, _GRID.shape[1]), float32)
    starts, lead = np.maximum(starts, ends - context), max(horizon // 2, 1) + 1
    _forecast_origins(
        values, starts, ends, steps, lengths, window, decay, lead, _GRID, state, *buffers,
        components, statistics,
    )  # fmt: skip
    seasonal, trends = components[:2], components[2:]
    mix = np.minimum((steps - 1) / max(horizon / 2, 1), 1)
    theta, ets = seasonal.sum(axis=0) + trends[::2] + mix * (trends[1::2] - trends[::2])
    columns = statistics[..., None]
    return LocalForecasts(
        theta, ets, seasonal, trends, columns[:2], columns[2:4], columns[4:6], columns[6]
    )


@compile_kernel()
def fill_missing(values: Array, offsets: Array, lag: int) -> None:
    """Replace each NaN by the value `lag` periods earlier, or else the previous one, or else 0."""
    for series in range(len(offsets) - 1):
        start = offsets[series]
        for i in range(start, offsets[series + 1]):
            if values[i] != values[i]:
                source = i - lag if i - lag >= start else i - 1
                values[i] = values[source] if source >= start else 0.0


@compile_kernel(inline=True)
def _subtract_trend(values: Array, count: int, season: int, sums: Array, result: Array) -> None:
    """Subtract a centred moving average over one cycle, extended linearly at both ends."""
    half = season // 2
    last = count - 1 - half
    sums[0] = 0.0
    for i in range(count):
        sums[i + 1] = sums[i] + values[i]
    edge_weight = 0.5 * (1 - season % 2)
    for i in range(half, last + 1):
        edges = edge_weight * (values[i - half] + values[i + half])
        result[i] = (sums[i + half + 1] - sums[i - half] - edges) / season
    reach = min(season, last - half)
    first_slope = (result[half + reach] - result[half]) / season
    last_slope = (result[last] - result[last - reach]) / season
    for i in range(half):
        result[i] = result[half] - first_slope * (half - i)
    for i in range(last + 1, count):
        result[i] = result[last] + last_slope * (i - last)
    for i in range(count):
        result[i] = values[i] - result[i]


@compile_kernel(inline=True)
def _remove_season(
    scratch: Array, count: int, season: int, decay: float, radius: int, profile: Array, means: Array
) -> float:
    """Subtract a robust, shrunk seasonal profile from `scratch[0, :count]`; return the shrinkage.

    `profile[p]` belongs to index `count + p`. It is averaged over `radius` phases on either side.
    """
    for phase in range(season):
        profile[phase] = 0.0
    if season < 2 or count < season + max(2, season // 4):
        return 0.0
    values, sums, detrended = scratch[0], scratch[1], scratch[2]
    _subtract_trend(values, count, season, sums, detrended)
    total = squares = deviation = 0.0
    for phase in range(season):
        weight, weights, mean = 1.0, 0.0, 0.0
        for i in range(count - season + phase, -1, -season):
            mean += weight * detrended[i]
            weights += weight
            squares += weight * weight
            weight *= decay
        means[phase], sums[phase], weight = mean / weights, weights, 1.0
        total += weights
        for i in range(count - season + phase, -1, -season):
            deviation += weight * abs(detrended[i] - means[phase])
            weight *= decay
    limit, noise, center = 2.5 * deviation / total, 0.0, 0.0
    for phase in range(season):  # one Huber step
        weight, shift = 1.0, 0.0
        for i in range(count - season + phase, -1, -season):
            residual = min(max(detrended[i] - means[phase], -limit), limit)
            shift += weight * residual
            noise += weight * residual * residual
            weight *= decay
        means[phase] += shift / sums[phase]
        center += means[phase] / season
    signal, width = 1e-30, 2.0 * radius + 1
    for phase in range(season):
        for neighbor in range(phase - radius, phase + radius + 1):
            profile[phase] += (means[neighbor % season if radius else phase] - center) / width
        signal += profile[phase] * profile[phase] / season
    cycle_count = total * total / squares / season
    strength = max(0.0, 1 - noise / total / max(cycle_count - 1, 0.1) / np.sqrt(width) / signal)
    for phase in range(season):
        profile[phase] *= strength
        for i in range(count - season + phase, -1, -season):
            values[i] -= profile[phase]
    return float(strength)


@compile_kernel(inline=True)
def _run_smoothers(
    values: Array, sums: Array, lead: int, forgetting: float32, grid: Array, state: Array
) -> tuple[float, float]:
    """Fill `state` with each grid column's level, slope, one-step error and `lead`-step error.

    Return the regression slope, and the total weight of the errors.
    """
    count, moment = len(values), 0.0
    sums[0] = 0.0
    for i in range(count):
        sums[i + 1] = sums[i] + values[i]
        moment += (i - (count - 1) / 2) * values[i]
    line = float32(moment / max(count * (count * count - 1.0) / 12, 0.5))
    alpha, beta, phi, drift = grid[0], grid[1], grid[2], grid[3]
    level, slope, short_error, long_error = state[0], state[1], state[2], state[3]
    for g in range(len(alpha)):
        level[g], slope[g] = values[0], line * (beta[g] > 0)
        short_error[g] = long_error[g] = 0
    total = 1e-9
    for i in range(1, count):
        span = min(lead, count - i)
        value, ahead = float32(values[i]), float32((sums[i + span] - sums[i]) / span)
        mean_step, min_gain = float32((span + 1) / 2), float32(1 / (i + 1))
        total = total * float(forgetting) + 1
        for g in range(len(alpha)):
            growth = slope[g] * phi[g] + drift[g] * line
            error = value - level[g] - growth
            short_error[g] = short_error[g] * forgetting + abs(error)
            long_error[g] = long_error[g] * forgetting + abs(ahead - level[g] - mean_step * growth)
            level[g] += growth + max(alpha[g], min_gain) * error
            slope[g] = slope[g] * phi[g] + beta[g] * error
    return float(line), total


@compile_kernel()
def _forecast_origins(
    values: Array,
    starts: Array,
    ends: Array,
    steps: Array,
    seasons: Array,
    window: int,
    decay: float,
    max_lead: int,
    grid: Array,
    state: Array,
    scratch: Array,
    profiles: Array,
    components: Array,
    statistics: Array,
) -> None:
    context, half = scratch[0], grid.shape[1] // 2
    for origin in range(len(ends)):
        start, count = starts[origin], ends[origin] - starts[origin]
        center, scale, maximum = values[start + count - 1], 1e-150, 0.0
        for i in range(count):
            context[i] = values[start + i] - center
            scale += abs(context[i])
            maximum = max(maximum, abs(values[start + i]))
        statistics[6, origin], scale = maximum, scale / count
        for i in range(count):
            context[i] /= scale
        for k in range(2):
            radius = 3 * k * (seasons[k] > _MIN_SMOOTHED_SEASON)
            cycle_decay = np.sqrt(decay) if k else decay
            statistics[k, origin] = _remove_season(
                scratch, count, seasons[k], cycle_decay, radius, profiles[k], profiles[2]
            )
            for j in range(steps.shape[1]):
                components[k, origin, j] = scale * profiles[k, (steps[origin, j] - 1) % seasons[k]]
        recent = context[max(0, count - window) : count]
        lead = max(1, min(max_lead, len(recent) // 5))
        forgetting = float32(1 - 1.5 / window)
        line, total = _run_smoothers(recent, scratch[1], lead, forgetting, grid, state)
        for variant in range(4):
            errors, first = state[2 + variant % 2], variant // 2 * half
            best = 1e30
            for g in range(first, first + half):
                best = min(best, errors[g] + 1e-9)
            # A tempered Laplace likelihood. Multi-step errors overlap, so they count for less.
            sharpness = 0.5 * total / (np.sqrt(lead) if variant % 2 else 1.0)
            weights = level = slope = alpha = phi = 0.0
            for g in range(first, first + half):
                weight = np.exp(-sharpness * max((errors[g] + 1e-9) / best - 1, 0.0))
                weights += weight
                level += weight * state[0, g]
                slope += weight * (state[1, g] + grid[3, g] * line)
                alpha += weight * grid[0, g]
                phi += weight * grid[2, g]
            phi /= weights
            if variant < 2:
                statistics[2 + variant, origin] = scale * (best - 1e-9) / total
                statistics[4 + variant, origin] = alpha / weights
            for j in range(steps.shape[1]):
                reach = float(steps[origin, j])
                if variant >= 2:
                    reach = phi * (1 - np.exp(reach * np.log(phi))) / (1 - phi)
                trend = (level + slope * reach) / weights
                components[2 + variant, origin, j] = center + scale * trend
