"""Long tables as panels: order, absent periods, duplicates, roles and the future table."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from evofit import EvofitError
from evofit.forecasting.future import make_future, read_future

ROLES = {"series_columns": "shop", "known_columns": "price"}


def test_row_order_and_text_cells_give_the_same_panel(prepare_data, past):
    expected = prepare_data(past, **ROLES).history.panel
    for table in (past.sample(frac=1, random_state=0), past.astype(str), past.set_index("day")):
        panel = prepare_data(table, **ROLES).history.panel
        for name in ("values", "known", "past", "static", "first_periods"):
            assert_allclose(getattr(panel, name), getattr(expected, name), atol=1e-6)


def test_columns_get_their_roles(prepare_data, past):
    table = past.assign(currency="EUR")
    roles = {
        r["column"]: r["role"] for r in prepare_data(table, **ROLES).encoder.summarize_columns()
    }
    expected = {"price": "known", "visits": "past-only", "region": "static", "currency": "dropped"}
    assert roles == expected


def test_several_series_columns_keep_their_types(prepare_data):
    keys = pd.MultiIndex.from_product(
        [[10, 2], ["b", "a"], range(5)], names=["store", "item", "day"]
    )
    table = keys.to_frame(index=False).assign(units=range(20))
    data = prepare_data(table, series_columns=["store", "item"], horizon=1)
    future = make_future(data.encoder, data.history).keys
    assert future.to_numpy().tolist() == [[2, "a", 5], [2, "b", 5], [10, "a", 5], [10, "b", 5]]
    assert data.history.panel.values[data.history.panel.starts].tolist() == [15, 10, 5, 0]


def test_unicode_forms_of_a_key_are_one_series_and_letter_cases_are_reported(prepare_data):
    shops = ["caf\u00e9", "cafe\u0301", "caf\u00e9", "Caf\u00e9"]
    table = pd.DataFrame({"shop": shops, "day": range(4), "units": 1})
    data = prepare_data(table, series_columns="shop")
    assert data.history.panel.lengths.tolist() == [1, 3]
    assert data.warnings == ["These similar keys are separate series: shop=Café; shop=café."]


def test_absent_period_rules(prepare_data, past):
    table = past.drop(index=[3, 202])  # the second is the first shop's last row
    data = prepare_data(table, **ROLES)
    assert np.isnan(data.history.panel.values[3])
    assert "shop=shop 0 at 2024-01-04. They count as missing" in data.warnings[0]
    data = prepare_data(table, absent_periods="zero", **ROLES)
    assert data.history.panel.values[[3, 202]].tolist() == [0, 0]
    assert not data.warnings
    with pytest.raises(EvofitError, match="have no row: shop=shop 0 at 2024-01-04"):
        prepare_data(table, absent_periods="error", **ROLES)


def test_empty_target_is_missing_even_if_absent_periods_are_zero(prepare_data, past):
    table = past.assign(units=past["units"].mask(past.index == 3))
    assert np.isnan(prepare_data(table, absent_periods="zero", **ROLES).history.panel.values[3])


@pytest.mark.parametrize(("rule", "divisor"), [("sum", 1), ("mean", 2)])
def test_duplicate_rules(prepare_data, past, rule, divisor):
    table = pd.concat([past, past.loc[[5]].assign(units=1000)])
    panel = prepare_data(table, duplicates=rule, **ROLES).history.panel
    assert panel.values[5] == (past.loc[5, "units"] + 1000) / divisor
    assert len(np.unique(panel.known[0, :200])) == 2
    with pytest.raises(EvofitError, match="more than one row for shop=shop 0 at 2024-01-06"):
        prepare_data(table, **ROLES)


def test_ended_series_has_its_own_origin_and_late_series_the_common_one(prepare_data, past, future):
    is_cut = (past["shop"] == "shop 0") & (past["day"] >= "2024-05-01")
    data = prepare_data(past[~is_cut].drop(index=210 + 202), **ROLES)
    origins = make_future(data.encoder, data.history).keys.groupby("shop")["day"].min()
    assert origins.tolist() == [pd.Timestamp("2024-05-01"), *[future["day"].min()] * 5]
    current = future[future["shop"] != "shop 0"]
    assert_array_equal(read_future(data.encoder, data.history, current).series, range(1, 6))
    with pytest.raises(EvofitError, match="forecast from 2024-05-01 to 2024-05-07"):
        read_future(data.encoder, data.history, future)


@pytest.mark.parametrize(
    ("edit_table", "message"),
    [
        (lambda t: t.drop(columns="price"), "No column 'price' in future"),
        (lambda t: t[t["shop"] != "shop 2"], "no rows for the series shop=shop 2"),
        (lambda t: t.iloc[1:], "no row for shop=shop 0 at 2024-07-22"),
        (lambda t: pd.concat([t, t[:1]]), "more than one row for shop=shop 0 at 2024-07-22"),
        (lambda t: t.replace("shop 1", "shop 9"), "series with no history: shop=shop 9"),
        (lambda t: t.assign(day=t["day"] + pd.Timedelta(days=1)), "outside the horizon.*07-29"),
        (lambda t: t.assign(price=t["price"].shift()), "'price' of future has no value for shop"),
        (lambda t: t.assign(day=1), "must hold dates, as at fit"),
        (lambda t: t[:0], "no rows in future"),
    ],
)
def test_wrong_future_table_is_described(prepare_data, past, future, edit_table, message):
    data = prepare_data(past, **ROLES)
    with pytest.raises(EvofitError, match=message):
        read_future(data.encoder, data.history, edit_table(future))


@pytest.mark.parametrize(
    ("changes", "params", "message"),
    [
        ({}, {"horizon": 0}, "horizon must be an integer >= 1"),
        ({}, {"horizon": 10**9}, "horizon must be <= 10,000"),
        ({}, {"known_columns": "units"}, "'units' is named 2 times"),
        ({}, {"series_columns": "shops"}, "Did you mean 'shop'"),
        ({}, {"series_columns": None}, "Name every column that identifies a series"),
        ({}, {"series_columns": ["shop", "units_id"]}, "No column 'units_id'"),
        ({}, {"season_lengths": [2, 3, 4]}, "at most two"),
        ({}, {"learners": ["arima"]}, "learner 'arima'"),
        ({"units": np.inf}, {}, "must be finite"),
        ({"units": np.nan}, {}, "has no value"),
        ({"units": "many"}, {}, "'many'"),
        ({"shop": None}, {}, "Series column 'shop' is empty"),
    ],
)
def test_invalid_training_input_is_described(prepare_data, past, changes, params, message):
    with pytest.raises(EvofitError, match=message):
        prepare_data(past.assign(**changes), **ROLES | params)
