"""Intervals for rows that are unlike the training rows: later, unseen or newly missing."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import evofit as ef
from evofit.cli import main

QUICK = {"max_trials": 1, "learners": ["linear"], "n_jobs": 1, "verbose": 0, "random_state": 0}
STORE_EFFECTS = 5 * np.random.default_rng(0).normal(size=40)
AGENT_EFFECTS = 4 * np.random.default_rng(1).normal(size=60)


def make_sales(row_count, seed, missing_fraction=0.0):
    rng = np.random.default_rng(seed)
    stores, agents = rng.integers(40, size=row_count), rng.integers(60, size=row_count)
    X = pd.DataFrame({"x": rng.normal(size=row_count), "idle": rng.normal(size=row_count)})
    X = X.assign(store=[f"s{code}" for code in stores], agent=agents)
    y = 4 * X["x"] + STORE_EFFECTS[stores] + AGENT_EFFECTS[agents] + rng.normal(size=row_count)
    return X.assign(x=X["x"].mask(rng.random(row_count) < missing_fraction)), y


def make_random_walks(seed, step_std):
    """Return 20 stores over 280 days. Each store's level takes its own random walk."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=280).repeat(20)})
    X = X.assign(store=np.tile([f"s{code}" for code in range(20)], 280), x=rng.normal(size=5600))
    levels = rng.normal(0, step_std, (280, 20)).cumsum(axis=0).ravel()
    return X, X["x"] + levels + rng.normal(size=5600)


def compute_coverage(model, X, y):
    low, high = model.predict_interval(X).T
    return np.mean((low <= y) & (y <= high))


@pytest.fixture(scope="module")
def sales_model():
    return ef.AutoRegressor(cv=3, **QUICK).fit(*make_sales(2000, 2))


@pytest.fixture(scope="module")
def temporal_model():
    X, y = make_random_walks(0, 0.3)
    return ef.AutoRegressor(time_column="day", **QUICK).fit(X[:4000], y[:4000])


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"store": "new"},
        {"store": None},
        {"agent": 1000},
        {"x": np.nan},
        {"idle": np.nan},
        {"store": "new", "x": np.nan},
    ],
    ids=str,
)
def test_intervals_cover_unseen_levels_and_newly_missing_values(sales_model, change):
    X, y = make_sales(2000, 3)
    assert 0.84 < compute_coverage(sales_model, X.assign(**change), y) < 0.97


def test_interval_of_a_row_ignores_the_other_rows_and_survives_saving(sales_model, tmp_path):
    X = make_sales(3, 4)[0].assign(store=["s1", "new", "s2"], x=[0.5, 0.5, np.nan])
    sales_model.save(tmp_path / "model.evofit")
    loaded = ef.load(tmp_path / "model.evofit")
    one_by_one = np.vstack([loaded.predict_interval(X[row : row + 1]) for row in range(3)])
    assert one_by_one == pytest.approx(sales_model.predict_interval(X), abs=1e-4)


def test_intervals_cover_values_that_were_sometimes_missing():
    model = ef.AutoRegressor(cv=3, **QUICK).fit(*make_sales(2000, 2, missing_fraction=0.03))
    X, y = make_sales(2000, 3)
    assert 0.8 < compute_coverage(model, X.assign(x=np.nan), y) < 0.98
    assert 0.87 < compute_coverage(model, X, y) < 0.94


def test_intervals_under_groups_do_not_widen_twice_for_a_new_group():
    X, y = make_sales(2000, 2)
    model = ef.AutoRegressor(cv=4, **QUICK).fit(X, y, groups=X["store"])
    X, y = make_sales(2000, 3)
    assert 0.85 < compute_coverage(model, X.assign(store="new"), y) < 0.96


def test_intervals_are_not_clipped_at_a_round_number():
    rng = np.random.default_rng(0)
    x, x_new = rng.uniform(20, 95, (500, 1)), rng.uniform(101, 104, (500, 1))
    model = ef.AutoRegressor(cv=3, **QUICK).fit(x, x[:, 0] + rng.normal(size=500))
    assert compute_coverage(model, x_new, x_new[:, 0] + rng.normal(size=500)) > 0.8


def test_intervals_widen_with_the_distance_from_the_training_period(temporal_model):
    X, y = make_random_walks(0, 0.3)
    widths = np.diff(temporal_model.predict_interval(X[4000:])).reshape(4, -1).mean(axis=1)
    assert (np.diff(widths) > 0).all()
    assert compute_coverage(temporal_model, X[-800:], y[-800:]) > 0.8
    horizon = temporal_model.summary_.horizon
    assert horizon["unit"] == "days" and horizon["distance"] == [17, 20]
    assert horizon["scores"][-1]["distance"] == [61, 80]
    assert horizon["scores"][-1]["score"] > horizon["scores"][-1]["near_score"]


def test_quantiles_stay_calibrated_without_drift():
    X = make_random_walks(0, 0)[0]
    y = X["x"] + np.random.default_rng(1).exponential(size=len(X))
    model = ef.AutoRegressor(time_column="day", **QUICK).fit(X[:4000], y[:4000])
    is_below = y[4000:].to_numpy()[:, None] < model.predict_quantiles(X[4000:], [0.5, 0.9])
    assert is_below.mean(axis=0) == pytest.approx([0.5, 0.9], abs=0.04)


def test_onnx_intervals_match_predict_interval(sales_model, temporal_model, tmp_path):
    X = make_sales(4, 5)[0].assign(store=["s1", "new", "s2", "s3"], agent=[1, 2, 1000, 3])
    X.loc[3, "x"] = np.nan
    sales_model.to_onnx(tmp_path / "model.onnx", coverage=0.8)
    inputs = {name: X[name].to_numpy(object if name == "store" else float) for name in X}
    actual = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["lower", "upper"], inputs)
    assert np.column_stack(actual) == pytest.approx(sales_model.predict_interval(X, 0.8), abs=1e-3)

    X = make_random_walks(0, 0.3)[0][3000::400]
    temporal_model.save(tmp_path / "later.evofit")
    main(["export", str(tmp_path / "later.evofit"), "--interval", "0.9"])
    inputs = {"day": X["day"].to_numpy("datetime64[s]").astype(float), "x": X["x"].to_numpy()}
    inputs["store"] = X["store"].to_numpy(object)
    actual = onnxruntime.InferenceSession(tmp_path / "later.onnx").run(["lower", "upper"], inputs)
    assert np.column_stack(actual) == pytest.approx(temporal_model.predict_interval(X), abs=1e-3)


def test_onnx_coverage_requires_a_regressor(tmp_path):
    X, y = make_sales(100, 0)
    with pytest.raises(ef.EvofitError, match="coverage"):
        ef.AutoClassifier(cv=2, **QUICK).fit(X, y > 0).to_onnx(tmp_path / "m.onnx", coverage=0.9)


def test_intervals_keep_a_bias_that_every_window_shows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(700, 1))
    y = x[:, 0] + np.arange(700) / 100 + rng.normal(size=700)  # no column reveals the trend
    model = ef.AutoRegressor(cv="time", **QUICK).fit(x[:600], y[:600])
    assert compute_coverage(model, x[600:], y[600:]) > 0.75
