"""Fits on rows in time order, judged on later rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import evofit as ef
from evofit.automl.candidate_cache import CandidateCache
from evofit.automl.genome import CandidateConfig, make_default_config
from evofit.automl.jobs import FoldJob
from evofit.ensemble.bagging import make_fold_predictor
from evofit.ensemble.meta_learner import OutOfFoldData, select_greedy_weights
from evofit.ensemble.temporal_blend import select_temporal_weights
from evofit.model_selection.temporal import find_series_keys, list_distant_rows
from evofit.objectives.losses import SquaredError
from evofit.tables.encoded import FeatureKind

OPTIONS = {"n_jobs": 1, "random_state": 0, "verbose": 0, "breed_features": False}


def make_panel(month_count=96, growth=0.01, seed=0):
    """Return monthly sales of 12 stores, sorted by store, that grow by `growth` a month."""
    rng, months = np.random.default_rng(seed), np.tile(np.arange(month_count), 12)
    X = pd.DataFrame(
        {
            "store": np.repeat(list("ABCDEFGHIJKL"), month_count),
            "month": np.tile(pd.date_range("2010-01-01", periods=month_count, freq="MS"), 12),
            "price": rng.normal(size=len(months)),
        }
    )
    log_sales = np.repeat(rng.normal(5, 0.7, 12), month_count) + growth * months - 0.1 * X["price"]
    return X, np.exp(log_sales + rng.normal(0, 0.02, len(X))), months


def fit_fold(data, learner, fold, **genes):
    config = make_default_config(data.learners[learner], data.shape)
    config.params |= {f"prep.{name}": value for name, value in genes.items()}
    return config, data(FoldJob(config, fold, 0.1))


def test_growing_panel_is_extrapolated_after_load_and_in_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    X, y, months = make_panel()
    is_train = months < 72
    model = ef.AutoRegressor(max_trials=2, learners=["linear", "lightgbm"], **OPTIONS)
    model.fit(X[is_train], y[is_train]).save(tmp_path / "model.evofit")
    assert model.summary_["splits"] == "time"  # though the rows are sorted by store
    later = X[~is_train].reset_index(drop=True)
    predicted = ef.load(tmp_path / "model.evofit").predict(later)
    # The last training level would be 12% too low on average.
    assert np.abs(predicted / y[~is_train] - 1).mean() < 0.04

    later.loc[0, "store"], later.loc[1, "month"] = "new", pd.Timestamp("2200-01-01")
    later.loc[2, "month"] = pd.NaT
    assert model.predict(later)[1] < 3 * predicted[1]  # the drift ends
    model.to_onnx(tmp_path / "model.onnx")
    feeds = {"store": later["store"].to_numpy(object), "price": later["price"].to_numpy()}
    feeds["month"] = (later["month"] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["prediction"], feeds)[0]
    assert exported == pytest.approx(model.predict(later), rel=1e-4)


@pytest.mark.parametrize("kind", ["additive", "multiplicative"])
def test_detrender_sees_no_later_labels(make_worker_data, kind):
    X, y, _ = make_panel(60)
    data = make_worker_data(X, y, time_column="month")
    train = data.plan.get_fold_indices(0)[0]
    changed = make_worker_data(X, y, time_column="month")
    changed.y[len(train) :] += 5
    effects = [x.fit_detrender(kind, train).compute_effect(x.rows.values) for x in (data, changed)]
    assert np.array_equal(*effects) and np.ptp(effects[0]) > 0


def test_detrender_estimates_the_growth_rate(make_worker_data):
    data = make_worker_data(*make_panel(growth=0.01)[:2], time_column="month")
    trend = data.fit_detrender("multiplicative", np.arange(len(data.y)))
    monthly_steps = np.diff(trend.path) / trend.spacing * 365.25 / 12
    assert monthly_steps.mean() == pytest.approx(0.01, rel=0.15)


def test_part_of_a_season_is_no_trend_and_its_calendar_is_unused(make_worker_data):
    days = pd.date_range("2023-07-01", periods=300)
    y = (
        100
        + 40 * np.cos(np.arange(300) / 365 * 2 * np.pi)
        + np.random.default_rng(0).normal(size=300)
    )
    data = make_worker_data(pd.DataFrame({"day": days}), y, time_column="day")
    assert data.fit_detrender("multiplicative", np.arange(300)) is None
    kinds = {spec.kind for spec in data.get_feature_specs(exclude_time_index=False)}
    assert FeatureKind.INSTANT in kinds and FeatureKind.DAY_OF_YEAR not in kinds


@pytest.mark.parametrize("learner", ["linear", "mlp"])
def test_inputs_far_outside_the_training_range_are_bounded(make_worker_data, learner):
    X, y, _ = make_panel(40)
    data = make_worker_data(X, y, time_column="month")
    predict = make_fold_predictor(data.learners[learner], fit_fold(data, learner, 0)[1].model)
    batch = data.rows[np.zeros(2, int)]
    batch.values[:, [x.name for x in data.feature_specs].index("price")] = [20, 2000]
    assert predict(batch)[0] == pytest.approx(predict(batch)[1])


def test_first_fold_predicts_the_later_windows_and_a_bad_refit_is_rejected(make_worker_data):
    data = make_worker_data(*make_panel(40)[:2], time_column="month")
    configs, results = zip(*(fit_fold(data, "linear", fold) for fold in range(3)), strict=True)
    predict = make_fold_predictor(data.learners["linear"], results[0].model)
    expected = predict(data.rows[list_distant_rows(data.plan)])
    assert results[0].distant_predictions == pytest.approx(expected, abs=1e-4)

    cache = CandidateCache(data)
    candidate = cache.assemble_candidate(configs[0], dict(enumerate(results)), 0.1)
    refit = fit_fold(data, "linear", data.plan.make_refit_split())[1]
    assert cache.is_refit_sound(candidate, refit)
    for broken in (refit.out_of_fold + 1, refit.out_of_fold * np.nan):
        assert not cache.is_refit_sound(candidate, refit._replace(out_of_fold=broken))


def make_oof_data(biases, distant_biases=None, noise=(1, 1, 1)):
    """`biases` is (members, periods)."""
    rng, periods = np.random.default_rng(0), np.repeat(np.arange(4), 2000)
    errors = rng.normal(size=len(periods)) * np.array(noise)[:, None]
    near, distant = (
        None if x is None else (errors + np.array(x)[:, periods])[..., None]
        for x in (biases, distant_biases)
    )
    y = np.zeros(len(periods))
    return OutOfFoldData(SquaredError(), near, y, y + 1, periods, distant)


def test_temporal_weights_do_not_bet_on_one_period():
    data = make_oof_data([[0, 0, 0, 1.4], [0.9, 0.9, 0.9, 0], [1, 0, 1, 1]])
    assert select_temporal_weights(data).max() < min(0.6, select_greedy_weights(data).max())


def test_one_origins_distant_error_does_not_exclude_a_member_that_is_better_nearby():
    data = make_oof_data([[0.3, 0, 0.2, 0], [0.5] * 4], [[0.3, 0.6, 0.9, 1.2], [0.5] * 4], (1, 1))
    assert select_temporal_weights(data)[0] > 0.5


@pytest.mark.parametrize(("growth", "expected"), [(0.0, [0, 1, 3]), (0.02, [0, 3])])
def test_leaders_include_a_trend_and_exclude_flat_models_under_a_dominant_drift(
    growth, expected, make_worker_data
):
    data = make_worker_data(*make_panel(40, growth)[:2], time_column="month")
    cache, flat = CandidateCache(data), CandidateConfig("knn", {"prep.trend": "none"})
    configs, results = zip(*(fit_fold(data, "linear", fold) for fold in range(3)), strict=True)
    detrended = cache.assemble_candidate(configs[0], dict(enumerate(results)), 0.1)
    candidates = [replace(detrended, config=flat, loss=loss, models=[]) for loss in (-3, -2, -1)]
    assert cache.select_leaders([*candidates, detrended]).tolist() == expected


def test_temporal_weights_follow_consistent_and_distant_evidence():
    zeros = np.zeros((3, 4))
    assert select_temporal_weights(make_oof_data(zeros, noise=(1, 1.1, 1.2)))[0] > 0.95
    assert select_temporal_weights(make_oof_data(zeros, [[0, 2, 2, 2], [0] * 4, [0] * 4]))[0] < 0.1


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (["store"], ["store"]),
        (["code"], ["code"]),
        (["region", "item"], ["item", "region"]),
        ([], None),
    ],
)
def test_series_keys_are_found(make_worker_data, columns, expected):
    X, y, _ = make_panel(30)
    code = X["store"].map(ord)
    X = X.assign(code=code * 7, region=(code % 4).map(str) + "r", item=(code % 3).map(str) + "i")
    data = make_worker_data(X[["month", "price", *columns]], y, time_column="month")
    keys = find_series_keys(data.rows.values, data.feature_specs, data.plan.time_ranks)
    assert (keys and [data.feature_specs[j].name for j in keys]) == expected


def test_time_splits_of_a_sampled_panel_keep_its_latest_dates():
    from evofit.automl.config import AutoMLConfig, FitRequest
    from evofit.automl.dataset import Dataset
    from evofit.automl.prepared_dataset import prepare_dataset
    from evofit.model_selection.sampling import SamplingPlan

    X, y, months = make_panel()
    dataset = Dataset.from_arguments(X, y, None, None, classify=False)
    request = FitRequest.resolve(AutoMLConfig(cv="time", random_state=0, n_jobs=1), dataset)
    prepared, _ = prepare_dataset(request, SamplingPlan(240, 3, 3))
    assert months[prepared.rows].tolist() == np.repeat(np.arange(76, 96), 12).tolist()


def test_shuffled_dates_keep_random_splits(make_worker_data):
    X, y, _ = make_panel(40)
    order = np.random.default_rng(0).permutation(len(X))
    assert not make_worker_data(X.iloc[order], y.iloc[order]).plan.is_temporal


@pytest.mark.parametrize(("frequency", "is_extended"), [("D", False), ("MS", True)])
def test_trees_extend_the_last_month_but_not_the_last_day(make_worker_data, frequency, is_extended):
    dates = pd.date_range("2000-01-01", periods=400, freq=frequency).repeat(10)
    y = 10.0 * (dates == dates[-1]) + np.random.default_rng(0).normal(0, 0.1, len(dates))
    data = make_worker_data(pd.DataFrame({"date": dates}), y, time_column="date")
    config = make_default_config(data.learners["lightgbm"], data.shape)
    config.params |= {"prep.start": "mean", "min_data_in_leaf": 2, "feature_fraction": 1.0}
    data.feature_specs[1:] = [x._replace(kind=FeatureKind.UNUSED) for x in data.feature_specs[1:]]
    result = data(FoldJob(config, data.plan.make_refit_split(), 1.0, fixed_step=50))
    assert (data.objective.decode(result.out_of_fold[-1]) > 3) == is_extended


def test_series_levels_ignore_a_spike_in_the_last_period(make_worker_data):
    """Every year ends with a week in which each store sells twice as much."""
    rng, weeks, sizes = np.random.default_rng(0), np.arange(104), np.linspace(10, 100, 20)
    levels = sizes + rng.normal(0, 0.5, (len(weeks), len(sizes))).cumsum(axis=0)
    sales = levels * np.where(weeks % 52 == 51, 2, 1)[:, None] + rng.normal(size=levels.shape)
    dates = pd.Timestamp("2022-01-07") + pd.to_timedelta(7 * weeks.repeat(len(sizes)), "D")
    X = pd.DataFrame({"week": dates, "store": np.tile([f"s{i}" for i in range(20)], len(weeks))})
    data = make_worker_data(X, sales.ravel(), time_column="week")
    trend = data.fit_detrender("additive", np.arange(len(X)))
    effects = data.objective.scale * trend.compute_effect(data.rows.values[-len(sizes) :])[:, 0]
    assert np.polyfit(levels[-1], effects, 1)[0] == pytest.approx(1, abs=0.1)


def test_refit_is_not_stopped_by_its_planned_time(make_worker_data, houses, monkeypatch):
    data, clock = make_worker_data(*houses), iter(range(10**6))
    config = make_default_config(data.learners["lightgbm"], data.shape)
    monkeypatch.setattr("time.monotonic", lambda: next(clock))  # each reading takes a second
    fold, refit = (data(FoldJob(config, 0, 0.5, 1000, step)) for step in (None, 50))
    assert fold.timed_out and not refit.timed_out and refit.best_step == 50
