import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import evofit as ef


def fit_imputer(X, **options):
    return ef.Autoencoder(generations=1, random_state=0, n_jobs=1, **options).fit(X)


def test_fill_changes_only_empty_cells_in_columns_of_any_dtype():
    x = np.random.default_rng(0).uniform(1, 9, 120)
    days = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta((30 * x).round(), "D"))
    table = pd.DataFrame(
        {
            "lead": ["<0.5", *(f"{value:.2f}" for value in x[1:])],
            "mass": [f"{value:.1f} kg".replace(".", ",") for value in x],
            "due": ["pending", *days[1:].dt.strftime("%d/%m/%Y")],
            "born": [day.date() for day in days],
            "paid": days.dt.as_unit("s"),
            "cost": [Decimal(f"{value:.2f}") for value in x],
            "ratio": x.astype(np.float32),
            "count": pd.array(x.astype(int), "Int64"),
            "large": pd.array(2**60 + x.astype(int), "Int64"),
            "wait": pd.to_timedelta((x * 1e15).astype(int) + 1, "ns"),
            "valid": pd.array(x > 5, "boolean"),
            "grade": pd.Categorical(np.where(x > 5, "high", "low")),
        }
    )
    is_empty = np.eye(*table.shape, -10, bool)
    incomplete = table.mask(is_empty)
    filled = fit_imputer(incomplete).fill(incomplete)
    assert filled.notna().all(axis=None)
    assert filled.to_numpy(object)[~is_empty].tolist() == table.to_numpy(object)[~is_empty].tolist()
    assert filled.columns[filled.dtypes != incomplete.dtypes].tolist() == ["count"]
    assert float(filled["lead"][10]) == pytest.approx(x[10], abs=0.5)
    assert float(filled["mass"][11].removesuffix(" kg").replace(",", ".")) == pytest.approx(
        x[11], abs=0.5
    )
    assert abs(pd.Timestamp(filled["due"][12]) - days[12]).days < 15
    assert type(filled["born"][13]) is datetime.date and filled["valid"][20] == (x[20] > 5)


@pytest.mark.parametrize("predictor", ["number", "category"])
def test_fill_and_explain_can_return_any_known_level(predictor, tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.integers(90, size=900)
    cities = pd.Series([f"city {code}" for code in codes])
    clue = (
        rng.permutation(90)[codes] + 0.5
        if predictor == "number"
        else cities.str.replace("city", "area")
    )
    table = pd.DataFrame(
        {"city": cities.mask(cities.index < 90), "clue": clue, "noise": rng.normal(size=900)}
    )
    fit_imputer(table).save(tmp_path / "model")
    model = ef.load(tmp_path / "model")
    assert (model.fill(table)["city"] == cities)[:90].mean() > 0.95
    reasons = model.explain(table[90:180], top=3).query("column == 'city'")
    assert (reasons["expected"] == reasons["value"]).mean() > 0.95


def test_fractional_n_hidden_keeps_the_weight_count_bounded_on_wide_tables():
    table = pd.DataFrame(np.arange(100)[:, None] // 2 + np.zeros(40, int)).map("level {}".format)
    model = fit_imputer(table)
    assert model.transform(table).shape[1] == 2**19 // (40 * 51)


def test_filled_cells_are_written_in_their_columns_notation_and_parse_again():
    x = np.random.default_rng(0).integers(10, 90, 100)
    days = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(x, "D"))
    table = pd.DataFrame(
        {
            "rate": [f"{value}%" for value in x],
            "lap": [f"1:{value // 2:02}:30" for value in x],
            "shift": [f"{value}:00:00" for value in x],
            "order_date": days.dt.strftime("%Y%m%d").astype(int),
            "due": days.dt.strftime("%d/%m/%Y"),
        }
    )
    incomplete = table.mask(np.eye(*table.shape, dtype=bool))
    model = fit_imputer(incomplete)
    filled = model.fill(incomplete)
    assert float(filled["rate"][0].removesuffix("%")) == pytest.approx(x[0], abs=3)
    assert abs(pd.Timedelta(filled["lap"][1]) - pd.Timedelta(table["lap"][1])).seconds < 120
    assert abs(pd.Timestamp(f"{filled['order_date'][3]:.0f}") - days[3]).days <= 3
    assert model.transform(filled) == pytest.approx(model.transform(incomplete), abs=0.05)
