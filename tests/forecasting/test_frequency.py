"""The grid that is inferred from a time column, against pandas' own date ranges."""

import numpy as np
import pandas as pd
import pytest

from evofit import EvofitError
from evofit.forecasting.future import make_future


@pytest.fixture
def make_next_times(prepare_data):
    def make(times, **params):
        table = pd.DataFrame({"day": times, "units": np.arange(len(times))})
        data = prepare_data(table.sample(frac=1, random_state=0), **params)
        assert data.history.panel.values[: len(times)].tolist() == list(range(len(times)))
        assert not data.warnings
        return make_future(data.encoder, data.history).keys["day"].tolist(), data

    return make


@pytest.mark.parametrize(
    "alias",
    ["15min", "h", "6h", "D", "B", "W-FRI", "2W-MON", "4W-SUN", "MS", "ME", "BMS", "BME", "2MS",
     "QS", "QE", "YS", "YE"],
)  # fmt: skip
@pytest.mark.parametrize("is_given", [False, True])
def test_future_times_continue_a_pandas_range(make_next_times, alias, is_given):
    times = pd.date_range("1999-12-25", periods=47, freq=alias)
    actual, data = make_next_times(times[:40], frequency=alias if is_given else None)
    assert actual == times[40:].tolist()
    assert data.encoder.frequency.alias == alias


@pytest.mark.parametrize("alias", ["30min", "h", "D", "W-SUN", "MS"])
@pytest.mark.parametrize("end", ["2024-03-31", "2024-10-27", "2024-11-01"])
@pytest.mark.parametrize("as_text", [False, True])
def test_daylight_saving_adds_and_removes_no_period(make_next_times, alias, end, as_text):
    first = pd.date_range(end=end, periods=300, freq=alias, tz="Europe/Berlin")[0]
    times = pd.date_range(first, periods=307, freq=alias)
    actual, _ = make_next_times(times[:300].astype(str) if as_text else times[:300])
    is_local = as_text and alias not in ("30min", "h")  # text names no zone for later dates
    assert actual == (times.tz_localize(None) if is_local else times)[300:].tolist()


def test_opening_hours_are_consecutive_periods(make_next_times):
    hours = pd.date_range("2024-01-01", "2024-03-01 23:00", freq="h")
    times = hours[(hours.hour >= 9) & (hours.hour < 17) & (hours.day_of_week < 6)]
    actual, data = make_next_times(times[:-12])
    assert actual == times[-12:-5].tolist()
    assert data.seasons == [8, 48]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (range(1990, 2020), 2020),
        ([str(step) for step in range(0, 100, 5)], 100),
        ([202310, 202311, 202312, 202401], pd.Timestamp("2024-02-01")),
        ([20240130, 20240131, 20240201], pd.Timestamp("2024-02-02")),
        (["2023Q3", "2023Q4", "2024Q1"], pd.Timestamp("2024-04-01")),
        (["30/01/2024", "31/01/2024", "01/02/2024"], pd.Timestamp("2024-02-02")),
        (["2023-11-30", "2023-12-30", "2024-01-30"], pd.Timestamp("2024-02-29")),
        (pd.period_range("2023-01", periods=5, freq="M"), pd.Timestamp("2023-06-01")),
        (pd.date_range("2024-01-01", periods=4).date, pd.Timestamp("2024-01-05")),
    ],
)
def test_time_column_types(make_next_times, times, expected):
    assert make_next_times(list(times))[0][0] == expected


def test_weekly_date_moved_by_a_holiday_keeps_its_period(make_next_times):
    times = pd.date_range("2024-01-05", periods=30, freq="W-FRI").tolist()
    times[12] -= pd.Timedelta(days=1)
    assert make_next_times(times)[1].encoder.frequency.alias == "W-FRI"


@pytest.mark.parametrize(
    ("cell", "params", "message"),
    [
        ("2024-01-20 12:00", {}, "off the grid of frequency 'D': the series at 2024-01-20 12:00"),
        ("soon", {}, "'day' should hold dates, but has 'soon'"),
        (None, {}, "'day' is empty in 1 rows of the table, first in row 41"),
        ("1924-01-01", {}, "Most periods are absent.* runs from 1924-01-01"),
        ("2024-02-10 00:00+01:00", {}, "mixes times with a UTC offset"),
        ("2024-02-10", {"frequency": "fortnight"}, "frequency must be a pandas frequency"),
        ("2024-02-10", {"frequency": "B"}, "off the grid of frequency 'B'"),
    ],
)
def test_invalid_times_are_named(prepare_data, cell, params, message):
    times = [*pd.date_range("2024-01-01", periods=40).astype(str), cell]
    with pytest.raises(EvofitError, match=message):
        prepare_data(pd.DataFrame({"day": times, "units": 1.0}), **params)


@pytest.mark.parametrize("season", [4, 10, 30])
def test_season_of_integer_times_is_detected(prepare_data, season):
    rng, steps = np.random.default_rng(season), np.arange(400)
    values = np.sin(2 * np.pi * steps / season) + rng.normal(0, 0.3, 400) + steps / 100
    assert prepare_data(pd.DataFrame({"day": steps, "units": values})).seasons == [season]


@pytest.mark.parametrize("seed", range(5))
def test_noise_and_random_walks_have_no_season(prepare_data, seed):
    noise = np.random.default_rng(seed).normal(size=200)
    for values in (noise, noise.cumsum()):
        assert prepare_data(pd.DataFrame({"day": range(200), "units": values})).seasons == []
