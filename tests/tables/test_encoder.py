import datetime as dt
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from evofit import EvofitError
from evofit.tables import limits
from evofit.tables.encoder import TableEncoder
from evofit.tables.frames import to_frame


def fit_encoder(**columns):
    return TableEncoder.fit(pd.DataFrame(columns))


def encode_columns(encoder, **columns):
    stored = TableEncoder.from_data(json.loads(json.dumps(encoder.to_data())))
    return stored.transform(pd.DataFrame(columns)).values


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-2", None],
        [" 1,234.5 ", "−2", "N/A"],
        ["1.234,5", "-2,0", ""],
        ["1 234,5", "(2)", "?"],
        ["$1,234.50", "-$2.00", "-"],
        ["123450%", "-200%", "null"],
        ["１２３４.５", "2-", "#N/A"],
        [Decimal("1234.5"), Decimal(-2), None],
        pd.array([1234.5, -2, None], "Float64"),
        pd.array([1234.5, -2, None], "float64[pyarrow]"),
        pd.arrays.SparseArray([1234.5, -2, np.nan]),
        pd.to_timedelta([1234.5, -2, None], "s"),
    ],
)
def test_number_column_parses_every_notation_and_dtype(cells):
    np.testing.assert_array_equal(
        encode_columns(fit_encoder(x=cells), x=cells)[:, 0], [1234.5, -2, np.nan]
    )


TIMESTAMPS = pd.to_datetime(["2024-03-01 08:30", "2024-03-17 21:00", "2025-12-31 00:00"])


@pytest.mark.parametrize(
    "cells",
    [
        TIMESTAMPS,
        TIMESTAMPS.tz_localize("Asia/Tokyo"),
        TIMESTAMPS.to_period("min"),
        pd.Series(TIMESTAMPS.to_pydatetime(), dtype=object),
        pd.Series(TIMESTAMPS).astype("timestamp[ns][pyarrow]"),
        *(
            TIMESTAMPS.strftime(date_format)
            for date_format in (
                "%Y-%m-%dT%H:%M:%S+09:00",
                "%Y/%m/%d %H:%M",
                "%d.%m.%Y %H:%M",
                "%d/%m/%y %H:%M",
                "%m/%d/%Y %I:%M %p",
                "%d-%b-%Y %H:%M",
                "%B %d, %Y %H:%M",
                "%Y年%m月%d日 %H:%M",
            )
        ),
    ],
)
def test_date_column_parses_every_format_and_dtype(cells):
    encoder = fit_encoder(x=cells)
    features = encode_columns(encoder, x=cells)
    assert features[:, 1:].tolist() == [[60, 0, 8.5, 4], [76, 16, 21, 6], [364, 30, 0, 2]]
    # Alone, the first row would be ambiguous in some of these forms.
    assert np.array_equal(encode_columns(encoder, x=cells[:1]), features[:1])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], "--dates"),
        (["1,234", "950"], "--decimal"),
        (["13/02/2024", "02/13/2024"], "mixes"),
    ],
)
def test_ambiguous_cells_raise_with_the_option(cells, message):
    with pytest.raises(EvofitError, match=message):
        fit_encoder(x=cells)


def test_category_column_matches_normalized_levels():
    encoder = fit_encoder(
        x=["None", "007", "7", "", "Oslo", "OSLO ", "Aa", "AA"] * 2, zip=["0150", "0270"] * 8
    )
    codes = encode_columns(
        encoder, x=["None", "007", "7", None, "ｏｓｌｏ.", "Aa", "AA", "new"], zip=[150, 270.0] * 4
    )
    assert len(set(codes[:, 0])) == 8 and codes[-1, 0] == 7
    assert codes[:, 1].tolist() == [0, 1] * 4


def test_category_column_ignores_unicode_composition():
    encoder = fit_encoder(x=["Malm\u00f6", "Lima"] * 2)
    decomposed, composed, new = encode_columns(encoder, x=["Malmo\u0308", "Malm\u00f6", "Pune"])[
        :, 0
    ]
    assert decomposed == composed != new


def test_uninformative_columns_are_dropped_with_a_note():
    n = np.arange(60)
    encoder = fit_encoder(
        empty=[None] * 60,
        same=1,
        customer_id=n[::-1] * 7,
        ref=[f"R{i}" for i in n],
        count=n,
        year=1960 + n,
        day=n,
        size=n * 3,
    )
    kept = {row["column"] for row in encoder.summarize_columns() if row["type"] != "dropped"}
    assert kept == {"year", "day", "size"}
    assert all(row["note"] for row in encoder.summarize_columns() if row["type"] == "dropped")
    assert encode_columns(encoder, year=[1970], day=[3], size=[9]).tolist() == [[1970, 3, 9]]


def test_number_column_keeps_extreme_values_distinct():
    columns = {
        "far": 1e15 + np.arange(4.0),
        "huge": [1e300, -1e300, 0, 5e299],
        "tiny": np.arange(4) * 1e-200,
    }
    features = encode_columns(fit_encoder(**columns), **columns)
    assert np.isfinite(features).all() and all(len(set(column)) == 4 for column in features.T)
    assert encode_columns(fit_encoder(x=[1, 5, np.inf]), x=[np.inf, -np.inf, 9])[:, 0].tolist() == [
        5,
        1,
        9,
    ]


@pytest.mark.parametrize(
    ("phrase", "word"), [("order {} was late", "late"), ("注文{}は遅れた", "遅れ")]
)
def test_text_column_encodes_word_indicators(phrase, word):
    cells = [phrase.format(i) if i % 2 else f"all {i} is fine now" for i in range(60)]
    encoder = fit_encoder(x=cells)
    assert (
        encode_columns(encoder, x=cells)[:, encoder.columns[0].words.index(word)].tolist()
        == [0, 1] * 30
    )


def test_every_polars_type_gives_distinct_features():
    pairs = {
        "list": [[1], [2, 3]],
        "struct": [{"a": 1}, {"a": 2}],
        "bytes": [b"a", b"\xff"],
        "time": [dt.time(1), dt.time(14, 30)],
        "date": [dt.date(2020, 1, 1), dt.date(2021, 5, 5)],
        "span": [dt.timedelta(1), dt.timedelta(2)],
        "decimal": [Decimal("1.5"), Decimal("2.5")],
        "flag": [True, None],
        "enum": pl.Series(["a", "b"], dtype=pl.Enum(["b", "a"])),
    }
    frame = to_frame(pl.concat([pl.DataFrame(pairs)] * 2).lazy())
    encoder = TableEncoder.fit(frame)
    features = encoder.transform(frame).values
    assert np.array_equal(features[:2], features[2:])
    assert set(encoder.source_column_indices[features[0] != features[1]]) == set(range(len(pairs)))


def test_columns_are_found_by_name_at_predict():
    encoder = fit_encoder(**{"Floor Area": [1, 2], "b": [3, 5]})
    assert encode_columns(encoder, extra=[0], b=[3], floor_area=[9]).tolist() == [[9, 3]]
    with pytest.raises(EvofitError, match=r"No column 'Floor Area'.*Did you mean 'Flor Area'"):
        encode_columns(encoder, **{"b": [3], "Flor Area": [9]})
    with pytest.raises(EvofitError, match="'b' should hold numbers, but has 'three'"):
        encode_columns(encoder, b=["three"], floor_area=[9])


def test_size_limits_raise_before_allocation():
    with pytest.raises(EvofitError, match="limit is 50,000"):
        to_frame(np.zeros((1, 50_001)))
    with pytest.raises(EvofitError, match="GB of memory"):
        limits.check_memory(1e15, "This")
    with pytest.raises(EvofitError, match="2 columns are called 'a'"):
        TableEncoder.fit(pd.DataFrame([[1, 2]], columns=["a", "a"]))
