"""Naive forecasts as baselines, against pandas."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error

import evofit as ef
from evofit.automl.messages import describe_score
from evofit.cli import main
from evofit.report import write_report

QUICK = {"max_trials": 1, "learners": ["linear"], "n_jobs": 1, "verbose": 0, "random_state": 0}


def make_panel(frequency, season_length, period_count):
    """Each of 6 stores has its own season, which a linear model cannot represent."""
    rng = np.random.default_rng(0)
    times = pd.date_range("2015-01-05", periods=period_count, freq=frequency)
    table = pd.DataFrame({"time": times.repeat(6), "store": np.tile(list("ABCDEF"), period_count)})
    phases = np.arange(period_count) % season_length
    sales = rng.normal(0, 5, (season_length, 6))[phases] + rng.normal(size=(period_count, 6))
    return table.assign(phase=phases.repeat(6), sales=sales.ravel())


def compute_naive_rmse(train, test, keys):
    forecasts = test[keys].merge(train.groupby(keys)["sales"].last().reset_index(), how="left")
    return root_mean_squared_error(test["sales"], forecasts["sales"])


@pytest.mark.parametrize(
    ("frequency", "season_length", "period_count"),
    [("h", 168, 500), ("D", 7, 100), ("W", 52, 200), ("MS", 12, 100), ("QE", 4, 60)],
)
def test_evaluate_scores_the_last_value_and_the_last_season(frequency, season_length, period_count):
    table = make_panel(frequency, season_length, period_count)
    train, test, columns = table[:-120], table[-120:], ["time", "store"]
    model = ef.AutoRegressor(time_column="time", **QUICK).fit(train[columns], train["sales"])
    scores = model.evaluate(test[columns], test["sales"])
    assert scores["rmse_last_value"] == pytest.approx(compute_naive_rmse(train, test, ["store"]))
    expected = compute_naive_rmse(train, test, ["store", "phase"])
    assert scores["rmse_seasonal_naive"] == pytest.approx(expected)
    assert "rmse_last_value" not in model.evaluate(train[columns], train["sales"])


def test_fit_report_and_command_show_the_naive_forecasts(tmp_path, capsys):
    table = make_panel("D", 7, 120)
    train, columns = table[:600], ["time", "store"]
    model = ef.AutoRegressor(time_column="time", cv=2, **QUICK).fit(train[columns], train["sales"])
    # The holdout is the last fifth of each window: of days 60 to 79, and of days 80 to 99.
    errors = [
        compute_naive_rmse(table[: 6 * start], table[6 * (start + 16) :][:24], ["store", "phase"])
        for start in (60, 80)
    ]
    expected = np.sqrt(np.mean(np.square(errors)))
    assert model.summary_.naive_scores["seasonal_naive"] == pytest.approx(expected)
    assert "seasonal naive forecast beats the model" in model.summary_.notes[0]
    assert "17 to 20 days ahead" in " ".join(describe_score(model.summary_))
    write_report(model, tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "The last value forecast scores" in report and "Error by horizon" in report

    model.save(tmp_path / "model.evofit")
    table[600:].to_csv(tmp_path / "new.csv", index=False)
    main(["evaluate", str(tmp_path / "model.evofit"), str(tmp_path / "new.csv")])
    assert "seasonal_naive" in capsys.readouterr().out


def test_random_splits_have_no_naive_forecast():
    table = make_panel("D", 7, 30)
    model = ef.AutoRegressor(cv=2, **QUICK).fit(table[["time", "store"]], table["sales"])
    assert not model.summary_.naive_scores and model.summary_.horizon is None
