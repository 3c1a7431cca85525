"""Numbers and dates keep their type in the notations of real exports, and codes stay codes."""

import json

import numpy as np
import pandas as pd
import pytest

from evofit import EvofitError
from evofit.tables.encoder import TableEncoder
from evofit.tables.frames import ParseOptions
from evofit.tables.targets import parse_target

VALUES = np.random.default_rng(0).uniform(5, 3000, 60).round(2)


def fit_and_encode(cells, name="x"):
    frame = pd.DataFrame({name: cells})
    encoder = TableEncoder.from_data(json.loads(json.dumps(TableEncoder.fit(frame).to_data())))
    return encoder, encoder.transform(frame).values


@pytest.mark.parametrize(
    "templates",
    [
        ["CNY {:.2f}"],
        ["SEK{:,.2f}", "NOK{:,.2f}"],
        ["{:.2f} PLN", "{:.2f} CZK"],
        ["R$ {:.2f}"],
        ["{:.2f} ₽", "{:.2f}"],
        ["Rs. {:,.2f}"],
        ["{}", "{} p", "{} be"],
        ["{}", "{}", "{}E", "{}*", "{} (est.)", "{}[1]", "{}²"],
        ["{}", "{}", "<{}", "~{}"],
    ],
)
def test_currencies_and_flags_are_ignored_with_a_note(templates):
    cells = [templates[i % len(templates)].format(value) for i, value in enumerate(VALUES)]
    encoder, features = fit_and_encode(cells)
    assert features[:, 0].tolist() == VALUES.tolist() and "ignoring" in encoder.notes[0]


@pytest.mark.parametrize(
    ("templates", "scales"),
    [
        (["{}", "{}K", "{}K"], [1, 1e3, 1e3]),
        (["{}K", "{}M", "{}B"], [1e3, 1e6, 1e9]),
        (["£{}m", "-£{}bn"], [1e6, -1e9]),
        (["{}K SEK", "{} million SEK"], [1e3, 1e6]),
        (["{}", "{}万"], [1, 1e4]),
        (["{} K"], [1]),
        (["{}m"], [1]),
    ],
)
def test_magnitudes_scale_and_shared_units_do_not(templates, scales):
    cells = [templates[i % len(templates)].format(value) for i, value in enumerate(VALUES)]
    encoder, _ = fit_and_encode(cells)
    actual = encoder.columns[0].parse(pd.Series(cells), ParseOptions())
    assert actual == pytest.approx(VALUES * np.resize(scales, 60))


def test_unlearned_affix_raises_at_predict():
    encoder, _ = fit_and_encode([f"JPY {int(value)}" for value in VALUES])
    with pytest.raises(EvofitError, match="'KRW 5'"):
        encoder.transform(pd.DataFrame({"x": ["JPY 5", "KRW 5"]}))


@pytest.mark.parametrize(
    "cells",
    [
        [f"INV {1000 + i}" for i in range(30)],
        [f"{i}{'ABC'[i % 3]}" for i in range(1, 31)],
        [f"{20000 + i}{'A' * (i % 5 == 0)}" for i in range(30)],
        [f"{'EJ'[i % 2]}{10 + i}.{i % 9}" for i in range(30)],
        [f"v1.{i}" for i in range(30)],
        [f"{i + 1} {('kg', 'g')[i % 2]}" for i in range(30)],
        [f"{i + 1}{(' kg', ' lb', '')[i % 3]}" for i in range(30)],
        ["0", "*", "**", "***"],
    ],
)
def test_codes_stay_categories(cells):
    assert fit_and_encode(cells * 3)[0].summarize_columns()[0]["type"] == "category"


@pytest.mark.parametrize(
    "others", [[":"], ["..", "…", "#REF!", "***"], ["lost", "withheld", "x", "pending", "n.d."]]
)
def test_unparsed_cells_are_missing_and_counted(others):
    encoder, features = fit_and_encode([*map(str, VALUES), *others * 2])
    np.testing.assert_array_equal(features[:, 0], [*VALUES, *[np.nan] * 2 * len(others)])
    assert encoder.notes[0].startswith(f"{2 * len(others)} cells, such as {others[0]!r}")


def test_numeric_target_accepts_flags_and_placeholders():
    cells = pd.Series([*map(str, VALUES), "7.5 p", ":", ": c"], name="y")
    y, is_classification, _ = parse_target(cells, ParseOptions(), None)
    np.testing.assert_array_equal(y, [*VALUES, 7.5, np.nan, np.nan])
    assert not is_classification


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["36:15:00", "0:00:01.125"], [130_500, 1.125]),
        (["36:15", "-0:30"], [130_500, -1800]),
        (["59:30", "1:02:03"], [3570, 3723]),
        (["1 day, 2:00:00", "-1 days +23:00:00"], [93_600, -3600]),
    ],
)
def test_durations_are_seconds(cells, expected):
    assert fit_and_encode(cells)[1][:, 0].tolist() == expected


DAYS = pd.date_range("2023-11-01", periods=40, freq="MS") + pd.to_timedelta(np.arange(40) % 20, "D")


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y%m%d", "%Y%m%d%H%M%S", "%Y%m%dT%H%M%SZ", "%Y%m%d %H:%M", "%d%b%Y", "%d%m%Y"),
        *("%Y.%m.%d.", "%Y. %m. %d.", "%d. %m. %Y", "%d.%m.%Y.", "%Y년 %m월 %d일"),
    ],
)
def test_compact_and_dotted_dates_are_dates(date_format):
    actual = fit_and_encode([day.strftime(date_format) for day in DAYS])[1]
    np.testing.assert_array_equal(actual, fit_and_encode(DAYS)[1])


def test_integers_are_dates_only_if_nearly_all_are_valid():
    integers = DAYS.strftime("%Y%m%d").astype(int).to_numpy()
    features = fit_and_encode([*integers, 0])[1]
    np.testing.assert_array_equal(features[:-1], fit_and_encode(DAYS)[1])
    assert np.isnan(features[-1, 0])
    assert fit_and_encode(integers // 100)[0].summarize_columns()[0]["type"] == "date"
    assert fit_and_encode(20_230_001 + 7 * np.arange(40))[1].shape[1] == 1
