"""A value has the same encoding in every dtype and container, at fit and at predict."""

import datetime as dt
import json
from decimal import Decimal
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest
from dateutil import tz
from scipy import sparse

from evofit import EvofitError
from evofit.persistence.migrations.format2_columns import Format2TypeInferrer
from evofit.tables.encoder import TableEncoder
from evofit.tables.frames import to_frame


def fit_encoder(X, column_types=None, **options):
    encoder = TableEncoder.fit(to_frame(X), column_types, **options)
    return TableEncoder.from_data(json.loads(json.dumps(encoder.to_data())))


def encode_table(encoder, X):
    return encoder.transform(to_frame(X)).values


def list_types(encoder):
    return [row["type"] for row in encoder.summarize_columns()]


LONG = [2**60 + step for step in (0, 1, 2, 7)]
LONG_TABLES = [
    {"x": LONG},
    {"x": np.array(LONG, np.uint64)},
    {"x": pd.array([*LONG, None], "Int64")},
    {"x": [*map(str, LONG), "NA"]},
    {"x": [*map(Decimal, LONG), None]},
    [{"x": x} for x in [*LONG, None]],
    pl.DataFrame({"x": [*LONG, None]}),
]


def test_long_integers_stay_exact():
    for first, second in product(LONG_TABLES, repeat=2):
        actual = encode_table(fit_encoder(first), second)[:4, 0].astype(np.float32)
        assert np.diff(actual).tolist() == [1, 1, 5]
    rows = [[x, 0.5 * j] for j, x in enumerate(LONG)]
    assert np.diff(encode_table(fit_encoder(rows), rows)[:, 0]).tolist() == [1, 1, 5]


def test_huge_sentinel_does_not_merge_other_numbers():
    X = {"x": ["-9223372036854775808", "0.25", "0.5", "1.5"]}
    assert len(set(encode_table(fit_encoder(X), X)[:, 0])) == 4


def test_long_codes_that_floats_would_merge_are_categories():
    X = {"store": [5, 6, 2**62, 2**62 + 1] * 3}
    assert (
        list_types(fit_encoder(X)) == ["category"]
        and len(set(encode_table(fit_encoder(X), X)[:, 0])) == 4
    )


BOOLEANS = [
    [True, False],
    [1, 0],
    [1.0, 0.0],
    ["true", "false"],
    ["TRUE", "False"],
    ["1", "0"],
    ["1.0", "0.0"],
    pd.Categorical([1, 0]),
    np.array([True, False], object),
]


def test_true_and_one_share_a_level():
    for first, second in product(BOOLEANS, repeat=2):
        encoder = fit_encoder(pd.concat([pd.DataFrame({"x": first})] * 3))
        assert np.array_equal(
            encode_table(encoder, {"x": second}), encode_table(encoder, {"x": first})
        )
    for mixed in ([True, 1, 1.0, "true", "1.0", 0, "False"], ["true", *[1] * 4, *[0] * 99]):
        actual = encode_table(fit_encoder({"x": mixed}), {"x": mixed})[:, 0]
        assert len(set(actual[:5])) == len(set(actual[5:])) == 1 and actual[0] != actual[-1]


@pytest.mark.parametrize("cells", [[True, False], ["yes", "no"], ["0150", "0"]])
def test_unseen_and_blank_values_get_the_last_code(cells):
    encoder = fit_encoder({"x": cells * 2})
    assert (
        encode_table(encoder, {"x": [None, "", " ", "maybe", 2, np.nan]})[:, 0].tolist() == [2] * 6
    )


def test_numbered_columns_match_by_label_and_arrays_by_position():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 3)))
    for order in ([0, 1, 2], [2, 0, 1]):
        encoder, expected = fit_encoder(X[order]), X[order].to_numpy()
        for declared in (X, X[[1, 2, 0]], X[[1, 2, 0]].rename(columns=str), expected):
            assert np.array_equal(encode_table(encoder, declared), expected)
            assert np.array_equal(encoder.select_columns(to_frame(declared)), expected)
    assert np.array_equal(encode_table(fit_encoder(X[[1, 2]]), X), X[[1, 2]])
    with pytest.raises(EvofitError, match="No column 'x0'"):
        encode_table(fit_encoder(X), X.set_axis([2, 1, 5], axis=1))


def test_timestamp_encoding_is_independent_of_its_zone_and_dtype():
    tokyo = pd.Series(pd.date_range("2023-03-25", periods=5, freq="7h", tz="Asia/Tokyo"))
    forms = [
        tokyo,
        tokyo.dt.tz_convert(tz.gettz("Europe/Berlin")),
        tokyo.dt.tz_convert(dt.timezone(-dt.timedelta(hours=3.5))),
        tokyo.dt.tz_convert("UTC").dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
        tokyo.dt.tz_convert("Europe/Berlin").astype(str),
        tokyo.dt.tz_convert("America/St_Johns").dt.strftime("%d %b %Y %H:%M %z"),
        tokyo.astype("timestamp[us, tz=Asia/Tokyo][pyarrow]"),
        tokyo.astype(object),
    ]
    for first in forms:
        encoder = fit_encoder({"x": first})
        expected = encode_table(encoder, {"x": tokyo})
        assert all(np.array_equal(encode_table(encoder, {"x": form}), expected) for form in forms)
    assert encode_table(fit_encoder({"x": forms[-1]}), {"x": forms[3]})[:, 3].tolist() == [
        0,
        7,
        14,
        21,
        4,
    ]


def test_date_column_keeps_microseconds():
    timestamps = pd.Series(pd.date_range("2024-03-01 12:00", periods=4, freq="1us"))
    for cells in (timestamps, timestamps.astype(str)):
        steps = np.diff(encode_table(fit_encoder({"x": cells}), {"x": cells})[:, 0])
        assert steps * 86_400e6 == pytest.approx(1, rel=1e-3)


def test_date_column_accepts_serial_numbers_and_typos():
    days = pd.date_range("2024-01-01", periods=40)
    expected = encode_table(fit_encoder({"x": days}), {"x": days})
    serials = [str(45292 + j) for j in range(40)]
    for count in (1, 20, 39):
        cells = serials[:count] + days.strftime("%Y-%m-%d").tolist()[count:]
        assert np.array_equal(encode_table(fit_encoder({"x": cells}), {"x": cells}), expected)
    assert list_types(fit_encoder({"sale date": serials, "price": serials})) == ["date", "number"]
    cells[5] = "2.0.7"
    encoder = fit_encoder({"x": cells})
    assert "'2.0.7'" in encoder.notes[0] and np.isnan(encode_table(encoder, {"x": cells})[5, 0])


def test_month_first_dates_with_dots_are_read_as_learned():
    encoder = fit_encoder({"x": ["12.31.2024", "01.02.2024"]})
    assert encode_table(encoder, {"x": "01.02.2024"})[0, 1] == 1


def test_number_column_strips_a_shared_unit():
    encoder = fit_encoder({"x": [f"{j}.5 kg" for j in range(20)]})
    assert encode_table(encoder, {"x": ["3.5 kg", "4kg", "5"]})[:, 0].tolist() == [3.5, 4, 5]
    with pytest.raises(EvofitError, match="'3 g'"):
        encode_table(encoder, {"x": "3 g"})


def test_repeated_names_are_categories_with_their_text():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefgh"), 5)) for _ in range(20)]
    word_indices = rng.integers(20, size=(600, 2))
    X = {
        "shop": [f"{words[i]} {words[j]}" for i, j in word_indices],
        "code": [f"P{i}{j:03}" for i, j in word_indices],
        "review": [" ".join(rng.choice(words, 5)) for _ in word_indices],
    }
    encoder = fit_encoder(X)
    assert list_types(encoder) == [
        "category",
        "category",
        "text",
    ] and encoder.text_column_indices == [
        0,
        2,
    ]
    table = encoder.transform(to_frame({"shop": "new shop", "code": "P1", "review": None}))
    assert table.texts.tolist() == [["new shop", ""]] and len(table[np.array([0, 0])]) == 2
    assert list_types(fit_encoder(X, inferrer_class=Format2TypeInferrer)) == [
        "text",
        "category",
        "text",
    ]


def test_column_types_override_inference_and_dropping():
    n = np.arange(40)
    X = {"store": n % 4, "id": n, "zip": [f"0{j}" for j in n], "day": 45292 + n, "flag": n > 9}
    declared = {"Store": "category", 1: "number", "zip": "number", "day": "date", "flag": "number"}
    encoder = fit_encoder(X, declared)
    assert list_types(encoder) == list(declared.values())
    assert encode_table(encoder, X)[10, [0, 1, 2, 3, 4, -1]].tolist() == [2, 10, 10, 10, 10, 1]
    compact = {"day": [20240301, 20240317]}
    assert encode_table(fit_encoder(compact, {"day": "date"}), compact)[:, 0].tolist() == [0, 16]
    for kind in ("number", "category", "date", "text"):
        assert list_types(fit_encoder({"x": [None] * 3}, {"x": kind})) == [kind]


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"stor": "category"}, "Did you mean 'store'"),
        ({"store": "categorical"}, "Did you mean 'category'"),
        ({"store": int}, "Unknown column type"),
        ({2: "text"}, "position 2"),
        ({"store": "text", 0: "date"}, "two types"),
        (["store"], "must map columns to types"),
        ({"store": "number"}, "should hold numbers, but has 'a'"),
        ({"store": "date"}, "should hold dates, but has 'a'"),
    ],
)
def test_invalid_column_types_raise(declared, message):
    with pytest.raises(EvofitError, match=message):
        fit_encoder({"store": ["a", "b"] * 2}, declared)


def test_to_frame_accepts_a_dict_or_series_as_one_row():
    X = pd.DataFrame({"a": [1.5, 2, 3, 4], "b": list("xyxy"), "c": [True, False] * 2})
    encoder = fit_encoder(X)
    for row in (X.iloc[1], X.iloc[1].to_dict(), X.iloc[1][::-1]):
        assert np.array_equal(encode_table(encoder, row), encode_table(encoder, X[1:2]))
    with pytest.raises(EvofitError, match="Expected a 2D table"):
        to_frame(X["a"])


def test_encoder_accepts_sparse_matrices_and_decimals():
    dense = np.array([[0, 1.125], [2.125, 0]])
    assert np.array_equal(
        encode_table(fit_encoder(sparse.csr_array(dense)), sparse.coo_matrix(dense)), dense
    )
    with pytest.raises(EvofitError, match="GB of memory"):
        to_frame(sparse.coo_array((10**7, 50_000)))
    cells = [Decimal("1.125"), Decimal("2.250")]
    for X in ({"x": cells}, pl.DataFrame({"x": cells}).to_pandas(use_pyarrow_extension_array=True)):
        assert encode_table(fit_encoder(X), X)[:, 0].tolist() == [1.125, 2.25]


def test_repeated_names_matter_only_among_the_columns_used():
    encoder = fit_encoder({"a": [1, 2]})
    assert encode_table(encoder, pd.DataFrame([[0, 3, 0]], columns=list("nan"))).tolist() == [[3]]
    with pytest.raises(EvofitError, match="2 columns are called 'a'"):
        encode_table(encoder, pd.DataFrame([[0, 3, 0]], columns=list("ana")))
