"""Blend weights for later rows, where the evidence is a few periods and not many rows.

A blend that minimizes the validation loss pairs members whose biases cancelled in one period, or
bets on the member that happened to extrapolate well. Exponential weights avoid both. Their
temperature is the standard error, over periods, of the differences between the members' losses.
"""

import numpy as np

from evofit.ensemble.meta_learner import OutOfFoldData
from evofit.model_selection.temporal import PERIOD_COUNT
from evofit.utils.arrays import Array

# The constants were set with `benchmarks/automl/temporal.py`, outside its `HELD_OUT`.
DISTANT_FRACTION = 0.15  # all distant predictions share one origin, so they are one draw of a trend
_TEMPERATURE = 2.0  # standard errors
_SPREAD_INFLATION, _MAX_INFLATED_SPREAD = 4, 0.2
_STABLE_SPREAD = 0.3  # of log losses; with less, errors that cancel will go on cancelling
_LOSS_FLOOR = 0.05  # of the best member's mean loss, so that an easy period does not dominate
_MIXING_WEIGHT, _STEP_SIZE, _ITERATION_COUNT = 0.1, 0.5, 40
_MAX_MEMBERS, _MIN_WEIGHT = 6, 0.03


def select_temporal_weights(data: OutOfFoldData) -> Array:
    """Return each member's weight, from its losses both near and far ahead of its training rows.

    The weights minimize a mix of the blend's log loss and the members' mean log loss, less their
    entropy times the temperature. `data` must have `periods`, and may have `distant_predictions`.
    """
    objective, y, predictions = data.objective, data.y, data.predictions
    averages, importances = _compute_period_weights(data)
    period_count = averages.shape[1]
    if data.distant_predictions is not None:
        predictions = np.concatenate([predictions, data.distant_predictions], axis=1)
        y, averages = np.tile(y, 2), np.kron(np.eye(2), averages)
        distant = np.full(period_count, DISTANT_FRACTION / period_count)
        importances = np.append((1 - DISTANT_FRACTION) * importances, distant)
    values = objective.select_loss_inputs(y, predictions)
    losses = objective.compute_pointwise_losses(y, values) @ averages
    floor = _LOSS_FLOOR * (losses @ importances).min() + 1e-12
    log_losses = np.log(losses + floor)
    totals = log_losses @ importances
    leaders = totals.argsort()[: max(3, len(totals) // 2)]
    spread = _estimate_interaction_spread(log_losses[leaders, :period_count])
    # The leaders of a long search resemble each other, so a small spread understates the risk.
    spread = max(spread, min(_SPREAD_INFLATION * spread, _MAX_INFLATED_SPREAD))
    temperature = _TEMPERATURE * spread / np.sqrt(PERIOD_COUNT) + 1e-4
    caution = spread / (spread + _STABLE_SPREAD)

    # Mirror descent. A step is never larger than the loss's curvature allows.
    log_weights = np.zeros(len(values))
    rate = _STEP_SIZE / (temperature + np.ptp(totals[leaders]) / 4 + 0.01)
    for _ in range(_ITERATION_COUNT):
        blend = _normalize(log_weights) @ values
        mixed = objective.compute_pointwise_losses(y, blend + _MIXING_WEIGHT * (values - blend))
        slopes = np.log(mixed @ averages + floor) @ importances / _MIXING_WEIGHT
        gradient = caution * totals + (1 - caution) * slopes + temperature * log_weights
        log_weights -= rate * (gradient - gradient.min())
    result = _normalize(log_weights)
    result[(-result).argsort(kind="stable")[_MAX_MEMBERS:]] = 0
    result[result < _MIN_WEIGHT * result.sum()] = 0
    return np.asarray(result / result.sum())


def _compute_period_weights(data: OutOfFoldData) -> tuple[Array, Array]:
    """Return a (rows, periods) matrix that averages within each period, and the periods' weights.

    A later period counts more: its models were trained on rows more like the final model's.
    """
    assert data.periods is not None
    periods = np.unique(data.periods)
    row_weights = (data.periods[:, None] == periods) * data.weights[:, None]
    masses = row_weights.sum(axis=0) + 1e-30
    importances = masses * (1 + periods)
    return row_weights / masses, importances / importances.sum()


def _estimate_interaction_spread(log_losses: Array) -> float:
    """Return the residual standard deviation of a two-way layout of members and periods."""
    residuals = log_losses - log_losses.mean(axis=0)
    residuals -= residuals.mean(axis=1, keepdims=True)
    freedom = (residuals.shape[0] - 1) * (residuals.shape[1] - 1)
    squares = np.square(residuals).sum()
    return float(np.sqrt(squares / freedom)) if freedom else _MAX_INFLATED_SPREAD


def _normalize(log_weights: Array) -> Array:
    weights = np.exp(log_weights - log_weights.max())
    return np.asarray(weights / weights.sum())
