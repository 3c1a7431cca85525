import numpy as np
import pandas as pd
import pytest

import evofit as ef
from evofit.autoencoder.column_roles import classify_labels, classify_numbers
from evofit.tables.columns import CategoryColumn

RNG, COUNT = np.random.default_rng(0), 400
SERIAL = np.arange(COUNT, dtype=float)


def make_orders(start, seed):
    """Return 400 orders from day `start` on, whose identifiers and times all grow with it."""
    rng = np.random.default_rng(seed)
    days = start + np.sort(rng.uniform(0, 90, COUNT))
    ordered = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D").round("s")
    items = rng.integers(1, 20, COUNT)
    table = pd.DataFrame(
        {
            "invoice": [f"A{100 * start + max(i, 1)}" for i in range(COUNT)],
            "customer_id": 10 * start + rng.integers(60, size=COUNT),
            "ordered": ordered,
            "delivered": ordered + pd.to_timedelta(rng.integers(48, 96, COUNT), "h"),
            "logged": ordered.as_unit("s").astype("int64"),
            "billing": ordered.to_period("Q").astype(str),
            "items": items,
            "total": 25.0 * items + rng.normal(0, 5, COUNT),
        }
    )
    return table.mask(rng.random(table.shape) < 0.03)


def fit_detector(X, **options):
    return ef.Autoencoder(generations=1, random_state=0, n_jobs=1, **options).fit(X)


@pytest.fixture(scope="module")
def detector():
    return fit_detector(make_orders(0, 0))


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("ticket", RNG.permutation(SERIAL.clip(5)) + 7000, "identifier"),
        ("x0", RNG.integers(1, 5, COUNT).cumsum(), "identifier"),
        ("receipt", np.repeat(SERIAL[:150], 3), "identifier"),
        ("customerId", RNG.integers(50, size=COUNT), "identifier"),
        ("store_id", RNG.integers(5, size=COUNT), "value"),
        ("created", 1.7e12 + RNG.uniform(0, 1e10, COUNT), "time"),
        ("OrderDate", RNG.integers(20240101, 20240131, COUNT), "time"),
        ("fiscal_year", np.full(COUNT, 2024), "time"),
        ("elapsed_time", SERIAL / 10, "time"),
        ("response_time", RNG.exponential(size=COUNT), "value"),
        ("yearly_income", RNG.integers(30_000, 60_000, COUNT), "value"),
        ("age", np.sort(RNG.integers(18, 90, COUNT)), "value"),
        ("price", np.sort(RNG.lognormal(6, 1, COUNT).round()), "value"),
        ("revenue", RNG.uniform(7e8, 2e9, COUNT).round(), "value"),
    ],
)
def test_classify_numbers(name, values, expected):
    values = values.astype(float)
    assert classify_numbers(name, values, lambda: values) == expected


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("reference", [f"R{i % 300}" for i in range(COUNT)], "identifier"),
        ("account", [f"C{i % 40}" for i in range(COUNT)], "identifier"),
        ("contact", [f"user{i % 50}@example.com" for i in range(COUNT)], "identifier"),
        ("last_name", [f"person {i % 50}" for i in range(COUNT)], "identifier"),
        ("city_name", [f"city {i % 80}" for i in range(COUNT)], "value"),
        ("booked", ["2024-W01", "Q3 2024", "FY2025"], "time"),
        ("Month", ["Jan", "Feb"], "time"),
    ],
)
def test_classify_labels(name, cells, expected):
    column = CategoryColumn(name, sorted({cell for cell in cells if cells.count(cell) > 1}))
    assert classify_labels(column, pd.Series(cells)) == expected


def test_scores_of_complete_rows_do_not_depend_on_absolute_time_or_identifiers(detector):
    now, later = (make_orders(start, 1).dropna() for start in (0, 700))
    assert detector.score_samples(later) == pytest.approx(detector.score_samples(now))
    assert (detector.predict(make_orders(700, 2)) == -1).mean() <= 0.02


def test_reconstruction_score_does_not_depend_on_absolute_time():
    model = fit_detector(make_orders(0, 0), anomaly_score="reconstruction", contamination=0.01)
    now, later = (make_orders(start, 1).dropna() for start in (0, 700))
    assert model.score_samples(later) == pytest.approx(model.score_samples(now))


def test_delay_between_later_dates_is_scored_explained_and_filled(detector):
    later = make_orders(700, 1).dropna()[:2]
    expected = later["delivered"].copy()
    later["delivered"] = [expected.iloc[0] + pd.Timedelta(days=40), pd.NaT]
    assert detector.predict(later).tolist() == [-1, 1]
    reason = detector.explain(later[:1], top=1).iloc[0]
    assert reason["column"] == "delivered"
    assert abs(reason["expected"] - expected.iloc[0]) < pd.Timedelta(days=3)
    assert abs(detector.fill(later)["delivered"] - expected).iloc[1] < pd.Timedelta(days=3)


def test_hour_and_weekend_are_not_scored_if_training_covers_one_morning():
    times = pd.Series(pd.date_range("2024-03-04 08:00", periods=200, freq="min"))
    table = pd.DataFrame({"at": times, "level": np.random.default_rng(0).normal(size=200)})
    model, saturday_night = fit_detector(table), table.assign(at=times + pd.Timedelta("5D12h"))
    assert model.score_samples(saturday_night) == pytest.approx(model.score_samples(table))


def test_time_of_day_without_a_date_is_scored():
    table = pd.DataFrame({"login": [f"{9 + i % 2}:{i % 60:02}" for i in range(200)]})
    assert fit_detector(table).predict(pd.DataFrame({"login": ["9:30", "23:30"]})).tolist() == [
        1,
        -1,
    ]


def test_identifiers_are_not_stored_or_filled_unless_their_type_is_declared(detector):
    table = make_orders(0, 0)
    names = ["invoice", "customer_id"]
    assert detector.fill(table)[names].equals(table[names])
    assert detector.columns_.query("type == 'dropped'")["column"].tolist() == names
    assert "A1" not in str(detector.inputs_.to_data())
    declared = fit_detector(table, column_types={"customer_id": "category"})
    assert declared.fill(table)["customer_id"].notna().all()


def test_onnx_matches_on_later_rows_with_missing_values(detector, tmp_path):
    import onnxruntime

    detector.to_onnx(tmp_path / "model.onnx")
    session, later = onnxruntime.InferenceSession(tmp_path / "model.onnx"), make_orders(700, 3)
    feeds = {name: later[name].to_numpy(float) for name in ("logged", "items", "total")}
    feeds["billing"] = later["billing"].fillna("").to_numpy(object)
    for name in ("ordered", "delivered"):
        feeds[name] = (later[name] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    (scores,) = session.run(["anomaly_score"], feeds)
    assert scores == pytest.approx(-detector.score_samples(later), rel=1e-4)
