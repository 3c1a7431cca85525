"""`Forecaster`, through its public interface."""

import os
import pickle
import signal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import evofit as ef
from evofit.forecasting import prediction, trainer
from evofit.report import write_report
from evofit.storage import read_archive, read_run, write_archive

ROLES = {"series_columns": "shop", "known_columns": "price"}


def make_series(values):
    return pd.DataFrame({"day": pd.date_range("2024-01-01", periods=len(values)), "units": values})


def test_forecast_beats_seasonal_naive_and_covers(forecaster, past, future):
    forecast = forecaster.predict(future, quantiles=[0.1, 0.9])
    naive = past.groupby("shop").tail(7)["units"].to_numpy()
    errors = [
        np.abs(values / future["units"] - 1).mean() for values in (forecast["prediction"], naive)
    ]
    assert errors[0] < 0.5 * errors[1]
    assert future["units"].between(forecast["quantile_0.1"], forecast["quantile_0.9"]).mean() > 0.6
    assert set(forecaster.leaderboard_["learner"]) >= {"mlp", "lightgbm", "linear", "theta", "ets"}


def test_backtest_table_averages_to_the_score_and_shows_the_leading_indicator(forecaster):
    table = forecaster.backtest_
    assert np.average(table["quantile_loss"], weights=table["count"]) == pytest.approx(
        forecaster.score_
    )
    by_step = table.groupby("step")[["mase", "naive_mase"]].mean()
    assert (by_step["mase"] < by_step["naive_mase"]).all()
    assert by_step.loc[:3, "mase"].max() < 0.8 * by_step.loc[4:, "mase"].min()  # visits lead by 3


def test_result_follows_the_order_and_index_of_future(forecaster, future):
    shuffled = future.sample(frac=1, random_state=0)
    forecast = forecaster.predict(shuffled, quantiles=np.arange(0.1, 0.4, 0.1)[:3])
    quantile_names = ["quantile_0.1", "quantile_0.2", "quantile_0.3"]
    assert list(forecast) == ["shop", "day", "prediction", *quantile_names]
    assert_frame_equal(forecast.iloc[:, :3], forecaster.predict(future).loc[shuffled.index])
    assert_frame_equal(
        forecaster.make_future_frame(), future[["shop", "day"]].reset_index(drop=True)
    )


def test_quantiles_never_cross(forecaster, future):
    levels = [0.0001, *np.linspace(0.01, 0.99, 50), 0.9999]
    quantiles = forecaster.predict(future, quantiles=levels).filter(like="quantile").to_numpy()
    assert (np.diff(quantiles) >= 0).all()
    assert quantiles.min() >= 0


def test_only_known_columns_of_future_are_read(forecaster, future):
    expected = forecaster.predict(future)
    assert_frame_equal(forecaster.predict(future.assign(units=0, visits=9.0)), expected)
    cheap, dear = (forecaster.predict(future.assign(price=p))["prediction"] for p in (2.0, 3.0))
    assert (cheap / dear).mean() == pytest.approx(1.5, abs=0.15)
    with pytest.raises(ef.EvofitError, match=r"future is required.*\['price'\]"):
        forecaster.predict()


def test_latest_rows_continue_the_stored_history(forecaster, sales, future):
    plan = forecaster.make_future_frame(future).assign(price=3.0)
    assert plan["day"].min() == sales["day"].max() + pd.Timedelta(days=1)
    expected = forecaster.predict(plan, history=sales)
    assert_frame_equal(forecaster.predict(plan, history=future), expected)


def test_chunks_and_other_series_do_not_change_a_forecast(forecaster, past, future, monkeypatch):
    expected = forecaster.predict(future)["prediction"]
    alone = forecaster.predict(future[-7:], history=past[past["shop"] == "shop 5"])
    assert_allclose(alone["prediction"], expected[-7:], rtol=1e-5)
    monkeypatch.setattr(prediction, "_CHUNK_CELLS", 100)
    assert_allclose(forecaster.predict(future)["prediction"], expected, rtol=1e-5)


@pytest.mark.parametrize("length", [1, 3, 10])
def test_new_series_with_little_history_has_a_plausible_interval(forecaster, past, length):
    history = past.tail(length).assign(shop="new", region="west")
    plan = forecaster.make_future_frame(history).assign(price=3.0)
    forecast = forecaster.predict(plan, history=history, quantiles=[0.1, 0.9])
    assert forecast["prediction"].between(400, 2500).all()
    assert (forecast["quantile_0.9"] > 1.15 * forecast["quantile_0.1"]).all()


def test_intermittent_demand_has_zero_quantiles_and_a_positive_mean(make_forecaster):
    table = make_series(np.random.default_rng(1).poisson(0.25, 500))
    forecaster = make_forecaster(max_trials=3).fit(table, "units")
    forecast = forecaster.predict(quantiles=[0.1, 0.95], include_mean=True)
    assert (forecast[["quantile_0.1", "prediction"]] == 0).all(axis=None)
    assert (forecast["quantile_0.95"] > 0.5).all()
    assert forecast["mean"].mean() == pytest.approx(table["units"][-150:].mean(), abs=0.1)


@pytest.mark.parametrize(
    "cycle",
    [[0] * 7, [5.5] * 7, [3, 1, 4, 1, 5, 9, 2], [-3, 1, -4, 1, -5, 9, -2], [1e15 + 8, 1e15]],
)
def test_exactly_periodic_series_is_continued(make_forecaster, cycle):
    values = np.resize(cycle, 77)
    forecaster = make_forecaster(max_trials=3).fit(make_series(values[:70]), "units")
    assert_allclose(forecaster.predict()["prediction"] - values[70:], 0, atol=0.2)


def test_history_shorter_than_the_horizon_uses_local_learners(make_forecaster):
    forecaster = make_forecaster(horizon=20).fit(make_series([5, 7, 6, 8, 7, 9, 8, 9]), "units")
    assert forecaster.predict()["prediction"].between(5, 20).all()
    assert "too short" in forecaster.summary_["notes"][0]
    with pytest.raises(ef.EvofitError, match="at least 4 periods; the longest has 3"):
        make_forecaster().fit(make_series([1, 2, 3]), "units")


def test_saved_forecaster_predicts_the_same(forecaster, future, tmp_path):
    forecaster.save(tmp_path / "model.evofit")
    for loaded in (ef.load(tmp_path / "model.evofit"), pickle.loads(pickle.dumps(forecaster))):
        assert_frame_equal(loaded.predict(future), forecaster.predict(future), check_exact=True)
        assert_frame_equal(loaded.make_future_frame(), forecaster.make_future_frame())
        assert_frame_equal(loaded.backtest_, forecaster.backtest_)


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: content["history"]["panel"]["offsets"].put(2, 10**9),
        lambda content: content["ensemble"]["candidates"][0]["config"].update(seasons=[-7]),
        lambda content: content["ensemble"].update(factors=np.ones((3, 13))),
    ],
)
def test_inconsistent_model_file_is_rejected(forecaster, tmp_path, corrupt_content):
    forecaster.save(path := tmp_path / "model.evofit")
    corrupt_content(content := read_archive(path))
    write_archive(path, content)
    with pytest.raises(ef.EvofitError, match="is damaged"):
        ef.load(path)


def test_interrupted_run_resumes_to_the_same_model(
    make_forecaster, past, future, tmp_path, monkeypatch
):
    params = ROLES | {"learners": ["theta", "linear"], "max_trials": 3}
    expected = make_forecaster(**params).fit(past, "units").predict(future)
    resumable, fit_candidate = make_forecaster(**params, run_dir=tmp_path), trainer.fit_candidate

    def interrupt_linear_fit(params, *args, **kwargs):
        if params["learner"] == "linear":
            os.kill(os.getpid(), signal.SIGINT)
        return fit_candidate(params, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Interrupted"):
        patch.setattr(trainer, "fit_candidate", interrupt_linear_fit)
        assert resumable.fit(past, "units").predict(future)["prediction"].notna().all()
    assert_frame_equal(resumable.fit(past, "units").predict(future), expected)
    monkeypatch.setattr(trainer, "fit_candidate", None)  # a finished run fits nothing
    assert_frame_equal(resumable.fit(past[::-1], "units").predict(future), expected)
    assert len(read_run(tmp_path).select_records("trial")) == 3
    with pytest.raises(ef.EvofitError, match="holds a different run: data"):
        resumable.fit(past.assign(units=past["units"] + 1), "units")


def test_exhausted_time_budget_gives_seasonal_naive(make_forecaster, past, future):
    forecaster = make_forecaster(**ROLES, time_budget=1e-3, max_trials=None).fit(past, "units")
    assert_allclose(forecaster.predict(future)["prediction"], past.groupby("shop").tail(7)["units"])
    assert "No trial finished" in forecaster.summary_["notes"][0]


def test_dask_gives_the_same_model(make_forecaster, past, future):
    distributed = pytest.importorskip("distributed")
    expected = make_forecaster(**ROLES).fit(past, "units").predict(future)
    options = {"n_workers": 1, "threads_per_worker": 1, "protocol": "tcp"}
    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(processes=False, **options) as client:
        forecaster = make_forecaster(**ROLES, executor=client).fit(past, "units")
    assert_frame_equal(forecaster.predict(future), expected)


def test_report_plots_series_and_escapes_their_names(make_forecaster, past, tmp_path):
    table = past.assign(shop="<b>" + past["shop"])
    write_report(make_forecaster(series_columns="shop").fit(table, "units"), tmp_path / "r.html")
    html = (tmp_path / "r.html").read_text()
    assert html.count("<svg") == 4
    assert all(text in html for text in ("Worst series", "seasonal naive", "&lt;b&gt;shop"))
    assert "<b>shop" not in html
