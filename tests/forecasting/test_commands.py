"""`evofit forecast`, `evofit predict` on its model, and the demand example."""

import io
import runpy
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from evofit.cli import main

FORECAST = (
    "forecast sales.csv --target units --time-column day --series shop --known price --horizon 7 "
    "--max-trials 2 --jobs 1"
)


@pytest.fixture(autouse=True)
def write_files(past, future, tmp_path, monkeypatch):
    """As a European spreadsheet saves them."""
    monkeypatch.chdir(tmp_path)
    options = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "index": False}
    past.to_csv("sales.csv", **options)
    future.to_csv("plan.csv", **options)


def test_forecast_and_predict_match_the_estimator(make_forecaster, past, future, capsysbinary):
    main(f"{FORECAST} --future plan.csv".split())
    assert b"seasonal naive" in capsysbinary.readouterr().out
    forecaster = make_forecaster(series_columns="shop", known_columns="price").fit(past, "units")
    expected = forecaster.predict(future, quantiles=[0.1, 0.5, 0.9])
    written = pd.read_csv("run/forecast.csv")
    assert list(written) == list(expected)
    assert_allclose(written.iloc[:, 2:], expected.iloc[:, 2:], rtol=1e-5)

    main(["predict", "run", "plan.csv", "--interval", "0.8", "--keep", "region", "shop"])
    printed = pd.read_csv(io.BytesIO(capsysbinary.readouterr().out))
    assert list(printed) == ["region", "shop", "day", "prediction", "lower", "upper"]
    assert_allclose(printed["upper"], expected["quantile_0.9"], rtol=1e-5)

    later = forecaster.make_future_frame(future).assign(price=2.0)
    later.to_csv("later.csv", index=False)
    main(["predict", "run", "later.csv", "--history", "plan.csv", "--out", "new.csv"])
    expected = forecaster.predict(later, history=future)["prediction"]
    assert_allclose(pd.read_csv("new.csv")["prediction"], expected, rtol=1e-5)
    for command in ("evaluate run plan.csv", "export run"):
        with pytest.raises(SystemExit, match="Forecaster"):
            main(command.split())


def test_forecast_without_future_writes_a_template():
    main(f"{FORECAST} --learners theta".split())
    lines = Path("run/future_template.csv").read_text(encoding="utf-8-sig").splitlines()
    assert lines[:2] == ["shop,day,price", "shop 0,2024-07-22,"]
    with pytest.raises(SystemExit, match=r"'price' of future_template\.csv has no value"):
        main(["predict", "run", "run/future_template.csv"])


def test_wrong_future_is_rejected_before_the_search(future):
    future[1:].to_csv("plan.csv", index=False)
    with pytest.raises(SystemExit, match=r"plan\.csv has no row for shop=shop 0 at 2024-07-22"):
        main(f"{FORECAST} --future plan.csv".split())
    assert not Path("run").exists()


def test_demand_example_covers_later_days():
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/demand.py"))
    assert 0.85 < names["inside"].mean() < 0.96
    assert "Error by step" in Path("demand.html").read_text(encoding="utf-8")
