"""Local forecasts, features, the backtest and the ensemble's weights."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn.metrics import mean_pinball_loss

from evofit.forecasting.backtest import Backtest
from evofit.forecasting.ensemble import (
    Combination,
    compute_means,
    fit_combination,
    fit_weights,
    interpolate_quantiles,
)
from evofit.forecasting.features import FeatureExtractor
from evofit.forecasting.learners import LEVELS
from evofit.forecasting.panel import Origins, Panel
from evofit.forecasting.smoothing import compute_local_forecasts
from evofit.forecasting.target_transform import TRANSFORM_NAMES, TargetTransform


def compute_forecasts(values, seasons, horizon):
    steps, starts, ends = np.arange(1, horizon + 1)[None], np.array([0]), np.array([len(values)])
    settings = {"horizon": horizon, "seasons": seasons, "window": 60, "decay": 0.8}
    return compute_local_forecasts(values, starts, ends, steps, **settings)


@pytest.mark.parametrize("seasons", [[7], [12], [6, 30]])
def test_local_forecasts_continue_seasons_and_trend(seasons):
    rng, steps = np.random.default_rng(0), np.arange(312)
    values = 100 + 0.1 * steps + sum(rng.normal(0, 5, size)[steps % size] for size in seasons)
    local = compute_forecasts(values[:300], seasons, 12)
    assert_allclose(local.theta[0], values[300:], atol=0.5)
    assert_allclose(local.ets[0], values[300:], atol=0.5)


@pytest.mark.parametrize("length", [1, 2, 8, 9, 50])
def test_local_forecast_of_a_constant_is_that_constant(length):
    assert_allclose(compute_forecasts(np.full(length, 3.5), [7], 4).ets, 3.5)


@pytest.mark.parametrize("name", TRANSFORM_NAMES)
def test_target_transform_is_invertible_for_any_sign(name):
    transform, values = TargetTransform.fit(name, np.array([1.0, 5, 9])), np.linspace(-50, 50, 11)
    assert_allclose(transform.invert_values(transform.transform_values(values)), values)


@pytest.mark.parametrize("length", [1, 5, 9, 40, 150])
def test_features_ignore_targets_and_past_only_values_from_the_origin_on(forecaster, length):
    panel = forecaster.history_.panel
    config = next(c.config for c in forecaster.ensemble_.candidates if c.config.past_indices)
    config = replace(config, seasons=[7, 28], cycle_count=[4, 2], has_zeros=True, fill_lag=7)
    cells = np.arange(len(panel.values))
    panel = replace(panel, values=np.where(cells % 11 == 3, np.nan, panel.values))
    is_later = cells >= panel.repeat_per_cell(panel.starts + length)
    changed = replace(panel, values=np.where(is_later, 0, panel.values), past=panel.past + is_later)
    origins, steps = Origins(np.arange(6), panel.starts + length), np.tile(np.arange(1, 8), (6, 1))
    calendar = forecaster.encoder_.make_calendar(panel)
    first, second = (
        FeatureExtractor(config, source, calendar).compute_batch(origins, steps)
        for source in (panel, changed)
    )
    assert np.isfinite(first.make_matrix()).all()
    assert_array_equal(first.make_matrix(), second.make_matrix())
    assert_array_equal(first.baseline + first.scale, second.baseline + second.scale)


@pytest.fixture(scope="module")
def backtest():
    """Of 300 series of standard normal noise."""
    panel = Panel.make_empty(4, np.zeros(300, int), np.full(300, 100), (0, 0, 0))
    panel.values.reshape(300, -1)[:, :100] = np.random.default_rng(0).normal(size=(300, 100))
    return Backtest.from_panel(panel, 1)


def make_forecast(backtest, mean, std):
    return np.broadcast_to(norm.ppf(LEVELS, mean, std), (*backtest.actuals.shape, len(LEVELS)))


def test_backtest_loss_matches_scikit_learn(backtest):
    scaled = (backtest.actuals / backtest.scales[:, None]).ravel()
    losses = [
        mean_pinball_loss(scaled, (norm.ppf(level) / backtest.scales).repeat(4), alpha=level)
        for level in np.arange(1, 10) / 10
    ]
    assert backtest.compute_loss(make_forecast(backtest, 0, 1)) == pytest.approx(
        2 * np.mean(losses)
    )


def test_weights_take_median_and_spread_from_different_candidates(backtest):
    forecasts = [make_forecast(backtest, 0, 5), make_forecast(backtest, 3, 1)]
    median_weights, spread_weights = fit_weights(backtest, forecasts, np.ones(2))
    assert median_weights[0] > 0.85
    assert spread_weights[1] > 0.85


@pytest.mark.parametrize("std", [0.5, 2])
def test_calibration_restores_the_spread(backtest, std):
    bounds = np.full(len(backtest.actuals), -np.inf)
    forecasts = [make_forecast(backtest, 0, std)]
    combination = fit_combination(backtest, forecasts, np.ones((2, 1)), bounds)
    upper = combination.combine_quantiles(forecasts, bounds)[0, :, -3]
    assert_allclose(upper, norm.ppf(0.9), rtol=0.3)


def test_medians_of_nonnegative_series_are_averaged_geometrically():
    combination = Combination(np.full(2, 0.5), np.full(2, 0.5), np.ones((1, len(LEVELS))))
    forecasts = [np.full((2, 1, len(LEVELS)), value) for value in (10.0, 190.0)]
    medians = combination.combine_quantiles(forecasts, np.array([0, -np.inf]))[:, 0, 0]
    assert_allclose(medians, [np.sqrt(20 * 200) - 10, 100])


def test_interpolation_and_mean_match_a_normal_distribution():
    quantiles, levels = norm.ppf(LEVELS, 10, 2), np.array([0.005, 0.025, 0.25, 0.5, 0.975])
    assert_allclose(interpolate_quantiles(quantiles, levels), norm.ppf(levels, 10, 2), atol=0.1)
    assert compute_means(quantiles) == pytest.approx(10)
