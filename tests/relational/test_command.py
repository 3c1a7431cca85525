"""`--schema` in `evofit fit`, `predict` and `evaluate`."""

import pandas as pd
import pytest

import evofit as ef
from evofit.cli import main

SCHEMA = """
[orders]
path = "tables/orders.csv"
on = "customer_id"
time_column = "ordered_at"

[lines]
path = "tables/lines.parquet"
on = "order_id"
parent = "orders"

[stores]
path = "tables/stores.csv"
on = { home_store = "store_id" }
"""


@pytest.fixture
def files(shop, tmp_path, monkeypatch):
    """The tables as different programs write them, with the schema in a subdirectory."""
    X, y, tables, _ = shop
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data" / "tables").mkdir(parents=True)
    (tmp_path / "data" / "schema.toml").write_text(SCHEMA)
    X.join(y).to_csv("customers.csv", index=False)
    orders = tables["orders"].assign(customer_id=lambda x: x["customer_id"].map("{:04}".format))
    orders.to_csv(
        "data/tables/orders.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"
    )
    tables["lines"].to_parquet("data/tables/lines.parquet")
    tables["stores"].to_csv("data/tables/stores.csv", index=False)
    return tmp_path


def test_files_give_the_same_aggregates_as_frames(shop, files, capsys):
    X, _, tables, _ = shop
    options = "--max-trials 1 --learners linear --cv 2 --jobs 1 --seed 0 --groups customer_id"
    schema = "--schema data/schema.toml"
    main(f"fit customers.csv --target refunds --time-column cutoff {schema} {options}".split())
    assert "days before the cutoff" in (files / "run" / "report.html").read_text()
    X[::50].to_csv("new.csv", index=False)
    main(f"predict run new.csv {schema} --explain 1 --out predicted.csv".split())
    predicted = pd.read_csv("predicted.csv")
    expected = ef.load("run").predict(X[::50], tables=tables)
    assert predicted["prediction"].tolist() == pytest.approx(expected, abs=1e-3)
    assert predicted["reason_1"].str.contains("of orders").any()
    main(f"evaluate run customers.csv {schema} --baseline run".split())
    assert "Scored 1,000 rows" in capsys.readouterr().out

    (files / "data" / "other.toml").write_text(SCHEMA.replace('"ordered_at"', '"shipped_at"'))
    for option, message in (("", "--schema"), ("--schema data/other.toml", "only in its path")):
        with pytest.raises(SystemExit, match=message):
            main(f"predict run customers.csv {option}".split())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("time_column", "time", "time_column"),
        ('time_column = "ordered_at"', "", "static = true"),
        ("tables/stores.csv", "stores.csv", "stores.csv"),
        ('on = "order_id"', "", "with a path and a key"),
        ("[orders]", "[orders", "Cannot read --schema"),
    ],
)
def test_invalid_schema_is_rejected_before_any_work(files, old, new, message):
    (files / "data" / "schema.toml").write_text(SCHEMA.replace(old, new))
    with pytest.raises(SystemExit, match=message):
        main(
            [
                "fit",
                "customers.csv",
                "--target=refunds",
                "--time-column=cutoff",
                "--schema=data/schema.toml",
            ]
        )
    assert not (files / "run").exists()


def test_dropping_a_key_is_rejected(files):
    with pytest.raises(SystemExit, match="which the joins need"):
        main(
            [
                "fit",
                "customers.csv",
                "--target=refunds",
                "--schema=data/schema.toml",
                "--drop=customer_id",
            ]
        )
