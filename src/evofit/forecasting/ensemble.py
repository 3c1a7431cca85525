"""Combine candidates' quantiles: one weighted mean of their medians, another of their spreads."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit, softmax

from evofit.forecasting.backtest import Backtest, compute_pinball_losses
from evofit.forecasting.candidates import Candidate
from evofit.forecasting.features import Calendar
from evofit.forecasting.learners import DECILES, LEVELS, MEDIAN_INDEX, compute_step_groups
from evofit.forecasting.panel import Panel
from evofit.utils.arrays import Array, make_rng, sample_indices
from evofit.utils.serialization import check_arrays, deserialize_fields, serialize_fields, stored_as

_MAX_WEIGHTING_ROWS = 20_000
_SHRINKAGE = 0.8
_CALIBRATION_PRIOR = 20.0  # the evidence at which half of a measured correction is applied


class Combination(NamedTuple):
    """How candidates' quantiles become the ensemble's.

    Attributes:
        median_weights, spread_weights: (candidates,), each summing to 1.
        factors: (horizon, levels), the calibration of each quantile's distance from the median.
    """

    median_weights: Array
    spread_weights: Array
    factors: Array

    def combine_quantiles(self, forecasts: list[Array], lower_bounds: Array) -> Array:
        """Return sorted quantiles (origins, horizon, levels), at or above `lower_bounds`."""
        medians = np.array([quantiles[..., [MEDIAN_INDEX]] for quantiles in forecasts])
        spreads = np.zeros(forecasts[0].shape)
        for weight, quantiles, median in zip(self.spread_weights, forecasts, medians, strict=True):
            spreads += weight * (quantiles - median)
        center = _average_medians(medians, self.median_weights, lower_bounds == 0)
        return clip_quantiles(np.sort(center + self.factors * spreads), lower_bounds)


def _average_medians(medians: Array, weights: Array, is_nonnegative: Array) -> Array:
    """Average `medians` (candidates, origins, horizon, 1): geometrically for nonnegative series.

    One forecast that is far too high then does less harm. A tenth of the arithmetic mean is added
    first, and subtracted afterwards, so that a forecast of 0 does not make the result 0.
    """
    mean = medians[0] + np.tensordot(weights, medians - medians[0], 1)
    is_geometric = is_nonnegative[:, None, None] & (mean > 0)
    shifted = np.where(is_geometric, 1.1 * mean, 1)
    logs = np.log1p(np.where(is_geometric, medians - mean, 0) / shifted)
    return np.asarray(mean + shifted * np.expm1(np.tensordot(weights, logs, 1)))


def clip_quantiles(quantiles: Array, lower_bounds: Array) -> Array:
    return np.asarray(np.maximum(quantiles, lower_bounds[:, None, None]))


@dataclass(frozen=True)
class Support:
    """The target's range. `is_signed`: negative values are usual. `is_count`: all are integers."""

    is_signed: bool = field(metadata=stored_as("is_signed"))
    is_count: bool = field(metadata=stored_as("is_count"))

    @classmethod
    def from_panel(cls, panel: Panel) -> Support:
        values = panel.values[~np.isnan(panel.values)]
        return cls(bool(np.mean(values < 0) > 0.02), bool((values == values.round()).all()))

    def compute_lower_bounds(self, panel: Panel) -> Array:
        """Return 0 for each series with no negative value, unless negative values are usual."""
        return np.where(panel.find_negative_series() | self.is_signed, -np.inf, 0.0)

    def snap_to_zero(self, quantiles: Array) -> Array:
        """A count has no value between 0 and 1, so a quantile near 0 is 0."""
        return np.where(np.abs(quantiles) < 0.5, 0.0, quantiles) if self.is_count else quantiles


def fit_weights(backtest: Backtest, forecasts: list[Array], prior: Array) -> Array:
    """Return the weights of the medians and of the spreads, shape (2, candidates).

    Each minimises the backtest's loss plus its Kullback-Leibler divergence from `prior`.
    The penalty grows as the backtest's evidence shrinks.
    """
    penalty = _SHRINKAGE / np.sqrt(backtest.evidence)
    origins, steps = _sample_rows(backtest)
    actuals, scales = backtest.actuals[origins, steps], backtest.scales[origins]
    levels = [2, 4, MEDIAN_INDEX, 8, 10]
    errors = np.array([actuals - forecast[origins, steps][:, levels].T for forecast in forecasts])
    errors = (errors / scales).clip(-1e6, 1e6).astype(np.float32)
    median_errors = errors[:, [2]]
    median_weights = _minimize_loss(median_errors, LEVELS[[MEDIAN_INDEX]], prior, penalty)
    errors += np.tensordot(median_weights.astype(np.float32), median_errors, 1) - median_errors
    spread_weights = _minimize_loss(
        errors[:, [0, 1, 3, 4]], LEVELS[[2, 4, 8, 10]], prior, penalty / 3
    )
    return np.array([median_weights, spread_weights])


def _sample_rows(backtest: Backtest) -> tuple[Array, Array]:
    origins, steps = np.nonzero(~np.isnan(backtest.actuals))
    rows = sample_indices(len(steps), _MAX_WEIGHTING_ROWS, make_rng(0, "forecast weights"))
    return origins[rows], steps[rows]


def _minimize_loss(errors: Array, levels: Array, prior: Array, penalty: float) -> Array:
    """Return convex weights for `errors`, shape (candidates, levels, rows)."""
    levels = np.repeat(levels, errors.shape[2]).astype(np.float32)
    errors, log_prior = errors.reshape(len(errors), -1), np.log(prior / prior.sum())
    losses = compute_pinball_losses(errors, levels).mean(axis=1) + 1e-12

    def compute_objective(logits: Array) -> tuple[float, Array]:
        weights = softmax(logits)
        slopes = levels - (weights.astype(np.float32) @ errors < 0)
        gradient = 2 * (errors @ slopes).astype(float) / (len(slopes) * losses.min())
        gradient += penalty * (np.log(weights + 1e-300) - log_prior)
        value = float(weights @ gradient)  # both terms are the weighted mean of their gradients
        return value, weights * (gradient - value)

    start = log_prior - np.minimum((losses / losses.min() - 1) / (10 * penalty), 10)
    result = minimize(compute_objective, start, jac=True, method="L-BFGS-B", options={"maxfun": 40})
    return np.asarray(softmax(result.x))


def fit_combination(
    backtest: Backtest, forecasts: list[Array], weights: Array, lower_bounds: Array
) -> Combination:
    """Calibrate the spread for each group of steps: the deciles, then each pair of tails."""
    horizon = backtest.actuals.shape[1]
    combination = Combination(weights[0], weights[1], np.ones((horizon, len(LEVELS))))
    origins, steps = _sample_rows(backtest)
    quantiles = combination.combine_quantiles(forecasts, lower_bounds)[origins, steps]
    scales, medians = backtest.scales[origins, None], quantiles[:, [MEDIAN_INDEX]]
    errors = (backtest.actuals[origins, steps, None] - medians) / scales
    spreads, groups = (quantiles - medians) / scales, compute_step_groups(steps + 1)
    for levels in (DECILES, [1, -2], [0, -1]):
        centers, log_factors = [], []
        overall = _fit_log_factor(errors, spreads[:, levels], LEVELS[levels])
        overall *= backtest.evidence / (backtest.evidence + _CALIBRATION_PRIOR)
        for group in np.unique(groups):
            rows = groups == group
            own = _fit_log_factor(errors[rows], spreads[rows][:, levels], LEVELS[levels])
            evidence = backtest.evidence * np.sqrt(rows.mean())
            centers.append(steps[rows].mean())
            log_factors.append(overall + (own - overall) * evidence / (evidence + 50))
        factors = np.exp(np.interp(np.arange(horizon), centers, log_factors))
        # The backtest also chose the candidates, so its errors are slightly too small.
        combination.factors[:, levels] = factors[:, None] * (1 + 0.5 / np.sqrt(backtest.evidence))
    return combination


def _fit_log_factor(errors: Array, spreads: Array, levels: Array) -> float:
    """Return the log of the multiple of `spreads` with the least pinball loss: a weighted quantile
    of the ratios `errors / spreads`."""
    is_used = np.abs(spreads) > 1e-9
    if not is_used.any():
        return 0.0
    weights = np.abs(spreads[is_used])
    level = np.average(np.where(spreads > 0, levels, 1 - levels)[is_used], weights=weights)
    ratios = np.broadcast_to(errors, spreads.shape)[is_used] / spreads[is_used]
    factor = np.quantile(ratios, level, weights=weights, method="inverted_cdf")
    return float(np.log(np.clip(factor, 0.4, 2.5)))


def interpolate_quantiles(quantiles: Array, levels: Array) -> Array:
    """Return `quantiles` (..., LEVELS) at other `levels`: linear in the logit, beyond them too."""
    positions, knots = logit(levels), logit(LEVELS)
    lower = (np.searchsorted(knots, positions + 1e-12) - 1).clip(0, len(knots) - 2)
    fractions = (positions - knots[lower]) / np.diff(knots)[lower]
    low, high = quantiles[..., lower], quantiles[..., lower + 1]
    return np.asarray(low + fractions.round(9) * (high - low))


def compute_means(quantiles: Array) -> Array:
    """Return the integral of the interpolated quantile function."""
    weights = interpolate_quantiles(np.eye(len(LEVELS)), (np.arange(200) + 0.5) / 200).mean(axis=1)
    return np.asarray(quantiles @ weights)


@dataclass
class Ensemble:
    """The fitted model."""

    candidates: list[Candidate]
    combination: Combination
    support: Support

    def predict_quantiles(self, panel: Panel, calendar: Calendar) -> Array:
        """Return the quantiles after each series' end, shape (series, horizon, levels)."""
        lower_bounds = self.support.compute_lower_bounds(panel)
        forecasts = [
            clip_quantiles(c.predict_quantiles(panel, calendar, panel.final_origins), lower_bounds)
            for c in self.candidates
        ]
        return self.support.snap_to_zero(
            self.combination.combine_quantiles(forecasts, lower_bounds)
        )

    def to_data(self) -> dict[str, Any]:
        return {
            "candidates": [candidate.to_data() for candidate in self.candidates],
            "weights": np.array(self.combination[:2]),
            "factors": self.combination.factors,
            "support": serialize_fields(self.support),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Ensemble:
        check_arrays(data, weights="float64 kinds candidates", factors="float64 steps levels")
        median_weights, spread_weights = data["weights"]
        combination = Combination(median_weights, spread_weights, data["factors"])
        candidates = [Candidate.from_data(candidate) for candidate in data["candidates"]]
        return cls(candidates, combination, deserialize_fields(Support, data["support"]))
