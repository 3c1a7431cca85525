"""Keys and times as users have them, and the errors for those that cannot be joined."""

import numpy as np
import pandas as pd
import pytest

import evofit as ef
from evofit.relational.features import RelationalFeatures

X = pd.DataFrame({"id": [1, 2, 3], "cutoff": pd.to_datetime(["2024-03-05"] * 3)})
ORDERS = pd.DataFrame(
    {
        "id": [1, 1, 2, 2, 9],
        "at": pd.to_datetime(
            ["2024-03-01", "2024-03-04", "2024-02-20", "2024-03-05", "2024-03-04"]
        ),
        "total": [1.0, 2.0, 4.0, 8.0, 16.0],
    }
)
TIMED = ef.Relation("orders", on="id", time_column="at")


def transform_tables(X=X, orders=ORDERS, relations=(TIMED,), time_column="cutoff", **tables):
    features, evaluator = RelationalFeatures.fit(
        X, {"orders": orders} | tables, relations, time_column
    )
    return features.transform(evaluator)


@pytest.mark.parametrize(
    ("convert_main", "convert_child"),
    [
        (lambda x: x, lambda x: x.astype(float)),
        (lambda x: x.astype("Int64"), lambda x: x.astype("uint8")),
        (lambda x: x.astype("category"), lambda x: x.astype(object)),
        (lambda x: x + 2**60, lambda x: (x + 2**60).astype("int64[pyarrow]")),
        (lambda x: x.map("{:03}".format), lambda x: x.map(" {}.0".format).astype("category")),
        (lambda x: x.map("C{}".format), lambda x: x.map("C{} ".format).astype(object)),
        (lambda x: pd.to_datetime(x, unit="D"), lambda x: pd.to_datetime(x, unit="D").dt.date),
    ],
)
def test_equal_keys_match_in_any_dtype(convert_main, convert_child):
    main, child = X.assign(id=convert_main(X["id"])), ORDERS.assign(id=convert_child(ORDERS["id"]))
    assert transform_tables(main, child)["sum of orders.total"].tolist() == [3, 4, 0]


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.dt.date,
        lambda x: x.astype(str),
        lambda x: x.astype(str).astype("category"),
        lambda x: x.astype("datetime64[s]"),
        lambda x: x.astype("timestamp[ms][pyarrow]"),
        lambda x: x.dt.strftime("%d.%m.%Y"),
        lambda x: x.dt.strftime("%b %d, %Y"),
        lambda x: x.dt.strftime("%Y%m%d").astype(int),
    ],
)
def test_times_are_compared_in_any_format(convert):
    columns = transform_tables(
        X.assign(cutoff=convert(X["cutoff"])), ORDERS.assign(at=convert(ORDERS["at"]))
    )
    assert columns["days since the last row of orders"][:2].tolist() == [1, 14]


def test_time_zones_are_compared_as_instants():
    main = X.assign(cutoff=X["cutoff"].dt.tz_localize("Europe/Paris"))
    times = ["2024-03-04T22:59:59Z", "2024-03-04T18:00:00-05:00", "2024-03-05T07:59:00+09:00"]
    columns = transform_tables(main, pd.DataFrame({"id": [1, 2, 3], "at": times}))
    assert columns["count of orders"].tolist() == [1, 0, 1]


def test_integer_times_keep_full_precision():
    orders = pd.DataFrame({"id": [1, 2, 3], "at": 2**60 + np.array([-1, 0, 1])})
    assert transform_tables(X.assign(cutoff=2**60), orders)["count of orders"].tolist() == [1, 0, 0]


def test_lookups_chain_and_lead_to_events():
    stores = pd.DataFrame(
        {"id": [2, 1], "region": ["n", "s"], "opened": ["2001-01-01", "2002-02-02"]}
    )
    regions = pd.DataFrame({"region": ["s", "n"], "size": [5.5, 7.0]})
    relations = [
        ef.Relation("regions", on="region", parent="stores"),
        ef.Relation("orders", on="region", parent="stores", time_column="at"),
        ef.Relation("stores", on="id", static=True),
    ]
    orders = ORDERS.assign(region=list("nsnnn")).drop(columns="id")
    columns = transform_tables(X, orders, relations, stores=stores, regions=regions)
    assert columns["regions.size"].tolist() == pytest.approx([5.5, 7, np.nan], nan_ok=True)
    assert columns["stores.opened"].dt.year[:2].tolist() == [2002, 2001]
    assert columns["sum of orders.total"].tolist() == [2, 21, 0]


def test_many_to_many_hop_counts_every_pair():
    orders = ORDERS.assign(product=["a", "a", "b", "b", "a"])
    tags = pd.DataFrame({"product": ["a", "a", "b"], "score": [1, 10, 100]})
    relations = [TIMED, ef.Relation("tags", on="product", parent="orders")]
    columns = transform_tables(X, orders, relations, tags=tags)
    assert columns["sum of tags.score"].tolist() == [22, 100, 0]


def test_other_dates_of_an_event_are_not_used():
    orders = ORDERS.assign(
        returned_at=ORDERS["at"].mask(ORDERS["total"] == 2) + pd.Timedelta(days=30)
    )
    assert not any("returned_at" in name for name in transform_tables(X, orders))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"relations": [ef.Relation("order", "id")]}, r"related tables \['order'\]; got the keys"),
        ({"relations": [TIMED, TIMED]}, "under two names"),
        ({"relations": TIMED}, "must be a list of ef.Relation"),
        ({"relations": [ef.Relation("orders", "id", parent="main")]}, "omitted for the main table"),
        ({"relations": [ef.Relation("orders", "id", parent="orders")]}, "form a cycle"),
        ({"relations": [ef.Relation("orders", "id")]}, "time_column='at' .* or static=True"),
        ({"relations": [ef.Relation("orders", {"key": "id"})]}, "No column 'key' in the main"),
        ({"orders": ORDERS.drop(columns="id")}, "No column 'id' in table 'orders'"),
        ({"orders": ORDERS.drop(columns="at")}, "No column 'at' in table 'orders'"),
        ({"orders": ORDERS[:0]}, "has no rows"),
        ({"orders": ORDERS.astype({"id": str})}, "'id' holds numbers.* 'orders.id' holds text"),
        ({"orders": ORDERS.assign(id=ORDERS["id"] + 100)}, "Only 0 of the parent's 3 keys"),
        ({"orders": ORDERS.assign(id=2.0**60)}, "lost digits"),
        ({"orders": ORDERS.assign(at=ORDERS["at"].dt.tz_localize("UTC"))}, "both a time zone"),
        ({"orders": ORDERS.assign(at=["2024-03-01T00:00Z", *["2024-03-01"] * 4])}, "mixes times"),
        ({"orders": ORDERS.assign(at=range(5))}, "'orders.at' holds numbers"),
        ({"orders": ORDERS.assign(at=["soon", *["2024-03-01"] * 4])}, "'orders.at' .* 'soon'"),
        ({"orders": ORDERS.assign(at=pd.Timestamp("2030"))}, "No row of table 'orders' is before"),
        ({"time_column": None}, "no cutoff to compare it with"),
        ({"X": X.assign(cutoff=X["cutoff"][:2])}, "missing in 1 of them"),
    ],
)
def test_invalid_tables_are_rejected(arguments, message):
    with pytest.raises(ef.EvofitError, match=message):
        transform_tables(**arguments)


def test_lookup_with_new_duplicates_is_rejected_at_predict():
    stores = pd.DataFrame({"id": [1, 2], "size": [5.5, 7.0]})
    features, _ = RelationalFeatures.fit(X, {"stores": stores}, [ef.Relation("stores", "id")], None)
    with pytest.raises(ef.EvofitError, match=r"now has 2 with \{'id': 1\}"):
        features.join_tables(X, {"stores": pd.concat([stores, stores[:1]])})


def test_empty_table_at_predict_gives_no_events():
    features, _ = RelationalFeatures.fit(X, {"orders": ORDERS}, [TIMED], "cutoff")
    columns = features.transform(
        features.join_tables(X, {"orders": pd.DataFrame(columns=ORDERS.columns)})
    )
    assert not columns["count of orders"].any() and columns["mean of orders.total"].isna().all()
