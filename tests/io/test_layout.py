"""Totals, footers and headers are recognized by general rules, not by their wording."""

import numpy as np
import pandas as pd
import pytest

from evofit import EvofitError
from evofit.io import delimited
from evofit.io.reader import open_table, read_table
from evofit.io.table_file import ReadOptions

AMOUNTS = np.random.default_rng(0).integers(100, 9000, 60)
ROWS = [f"2024-03-{i % 28 + 1:02},shop {i % 7},{amount}" for i, amount in enumerate(AMOUNTS)]
HEADER, NAMES = "day,shop,amount", ["day", "shop", "amount"]


@pytest.fixture
def save_csv(tmp_path):
    def write_lines(*lines):
        (tmp_path / "a.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
        return tmp_path / "a.csv"

    return write_lines


def join_cells(frame):
    return [",".join(row) for row in frame.fillna("").to_numpy().tolist()]


def read_for_fit(path, names=("amount",), **options):
    table = read_table(path, names, ReadOptions(**options))
    return join_cells(table.frame), " ".join(table.notes)


def read_for_predict(path, names=("amount",), **options):
    with open_table(path, names, ReadOptions(**options), preserve_rows=True) as file:
        return join_cells(pd.concat(file.iterate_chunks())), " ".join(file.notes)


@pytest.mark.parametrize("read", [read_for_fit, read_for_predict])
@pytest.mark.parametrize(
    "total", ["Payments Total,,{}", ",,{}", "Итого,все,{}", '2024-03-31,all,"${:,}.00"', ",,{:e}"]
)
def test_last_row_that_sums_a_column_is_skipped(read, total, save_csv):
    rows, notes = read(save_csv(HEADER, *ROWS, total.format(AMOUNTS.sum())))
    assert rows == ROWS and "a row of totals: line 62" in notes


@pytest.mark.parametrize("read", [read_for_fit, read_for_predict])
@pytest.mark.parametrize("count", [40, 3000])
def test_total_of_signed_and_rounded_amounts_is_skipped(read, count, save_csv, monkeypatch):
    monkeypatch.setattr(delimited, "_MAX_BLOCK_SIZE", 9000)
    amounts = np.random.default_rng(1).normal(0, 500, count)
    data = [f"item {i},{amount:.2f}" for i, amount in enumerate(amounts)]
    assert read(save_csv("name,amount", *data, f"Net,{amounts.sum():.2f}"))[0] == data


def test_nested_subtotals_are_skipped_at_fit_and_kept_at_predict(save_csv):
    lines = []
    for start in range(0, 60, 10):
        lines += [*ROWS[start : start + 10], f"{start},sum,{AMOUNTS[start : start + 10].sum()}"]
        if start in (20, 50):
            lines.append(f"half,sum,{AMOUNTS[start - 20 : start + 10].sum()}")
    path = save_csv(HEADER, *lines, f"all,sum,{AMOUNTS.sum()}")
    assert read_for_fit(path)[0] == ROWS
    rows, notes = read_for_predict(path)
    assert rows == lines[:-2] and "Kept 6 subtotal rows" in notes


def test_total_above_later_rows_is_skipped(save_csv):
    total = f"So far,,{AMOUNTS[:30].sum()}"
    assert read_for_fit(save_csv(HEADER, *ROWS[:30], total, *ROWS[30:]))[0] == ROWS


def test_summary_row_after_a_total_is_skipped(save_csv):
    summaries = f"Sum,,{AMOUNTS.sum()}", f"Mean,,{AMOUNTS.mean():.1f}"
    assert read_for_fit(save_csv(HEADER, *ROWS, *summaries))[0] == ROWS


@pytest.mark.parametrize(
    "values",
    [
        [1, 2, 3],
        [517.25] * 3,
        [500, 500, 1000, 2000, 1000, 3000, 500, 1500, 2000],
        [1, 2, 3] * 30,
        [10, 20, 30] * 30,
        [2**k for k in range(20)],
        [1, *(2**k for k in range(20))],
        np.repeat(AMOUNTS, 2),
        [0] * 30 + [517, 517],
    ],
)
def test_patterns_that_contain_sums_are_data(values, save_csv):
    rows = [f"a,{value}" for value in values]
    assert read_for_fit(save_csv("name,amount", *rows))[0] == rows


def test_random_tables_lose_no_row(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(25):
        count = int(rng.choice([4, 10, 30, 200]))
        columns = rng.poisson(2, count), rng.integers(-3, 4, count), rng.lognormal(3, 2, count)
        frame = pd.DataFrame(dict(zip("abc", columns, strict=True))).round(1).assign(amount=1)
        frame.mask(rng.random(frame.shape) < 0.05).to_csv(tmp_path / "a.csv", index=False)
        assert len(read_table(tmp_path / "a.csv", ["amount"])) == count


@pytest.mark.parametrize("read", [read_for_fit, read_for_predict])
@pytest.mark.parametrize(
    "footer",
    [
        ["__________", '"Provisional', "", 'New method since 2005."', "© Office, 2024"],
        ["Source: the till, the ledger, the bank, and others"],
        ["These figures are not audited,,"],
        [",,", "Confidential,,", "Exported by,Kim,"],
        ["", "Rows:,60"],
        ["Confidential"],
        [",,", "Generated,,2024-01-01", "Page 1 of 1,,"],
        ["(60 rows affected)"],
        ["注：速報値です"],
        ["", "1) Estimate", "2) Revised"],
    ],
)
def test_footer_is_skipped(read, footer, save_csv):
    rows, notes = read(save_csv(HEADER, *ROWS, *footer))
    assert rows == ROWS and "notes under the table" in notes


def test_unlabelled_free_text_at_the_end_is_not_a_footer(save_csv):
    rows = [f"the item number {i} was fine,{i % 5}" for i in range(30)]
    rows += ["Update: it broke after a week,", "*** would not buy it again,"]
    assert read_for_predict(save_csv("review,amount", *rows))[0] == rows


THREE_ROW_HEADER = ["Sales,Sales,Sales", "When,Where,Value", "day,shop,amount"]


@pytest.mark.parametrize("read", [read_for_fit, read_for_predict])
@pytest.mark.parametrize(
    ("header", "options"),
    [
        (THREE_ROW_HEADER, {"header_rows": 3}),
        (THREE_ROW_HEADER, {"skip_rows": 2}),
        (['a "title', "", "x;y;z;w", *THREE_ROW_HEADER], {"skip_rows": 3, "header_rows": 3}),
        (["Sales,,", HEADER, "date,text,EUR"], {"header_rows": 3}),
        (["1,2,3"] * 150 + [HEADER], {"skip_rows": 150}),
        ([HEADER, ",,furlongs"], {}),
    ],
)
def test_layout_options_locate_the_header(read, header, options, save_csv):
    path = save_csv(*header, *ROWS)
    assert read(path, NAMES, **options)[0] == ROWS
    assert read_table(path, NAMES, ReadOptions(**options)).frame.columns.tolist() == NAMES


def test_header_rows_zero_keeps_a_first_row_of_text(save_csv):
    frame = read_table(save_csv("a,b", "c,d"), options=ReadOptions(header_rows=0)).frame
    assert frame.to_dict("list") == {"column_1": ["a", "c"], "column_2": ["b", "d"]}


def test_undetected_header_row_raises_with_the_options(save_csv):
    with pytest.raises(EvofitError, match=r"Line 3 .*--skip-rows and --header-rows"):
        read_table(save_csv("Sales,Sales,Sales", "When,Where,Value", HEADER, *ROWS))
