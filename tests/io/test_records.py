"""Every record of a file is read, skipped with a note, or named in an error."""

import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
import xlsxwriter

from evofit import EvofitError
from evofit.io import delimited
from evofit.io.reader import open_table, read_table
from evofit.io.table_file import ReadOptions
from evofit.tables.encoder import TableEncoder

ROWS = [f"{('Esso', 'Shell', 'BP')[i % 3]},{20 + i % 37},{i % 11}.5" for i in range(300)]
NAMES = ["brand", "age", "y"]


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "_MAX_BLOCK_SIZE", 700)


@pytest.fixture
def save_csv(tmp_path):
    def write_lines(*lines, encoding="utf-8", end="\n"):
        (tmp_path / "a.csv").write_bytes(("\n".join(lines) + end).encode(encoding))
        return tmp_path / "a.csv"

    return write_lines


def list_cells(frame):
    return frame.fillna("").to_numpy().tolist()


def read_for_fit(path, expected=("y",)):
    table = read_table(path, expected)
    return [",".join(row) for row in list_cells(table.frame)], " ".join(table.notes)


def read_for_predict(path, expected=NAMES):
    with open_table(path, expected, preserve_rows=True) as file:
        return [",".join(row) for row in list_cells(pd.concat(file.iterate_chunks()))], " ".join(
            file.notes
        )


@pytest.mark.parametrize("read", [read_for_fit, read_for_predict])
@pytest.mark.parametrize(
    ("lines", "note"),
    [
        (
            ["Fuel", "", "brand,age,y", *ROWS[:150], "", "Fuel", "", "brand,age,y", *ROWS[150:]],
            "155",
        ),
        (["2023,,", "brand,age,y", *ROWS[:200], "Year 2024,,", "BRAND,AGE,Y", *ROWS[200:]], "203"),
        (["brand,age,y", *ROWS[:9], "\ufeffbrand,age,y", *ROWS[9:]], "line 11"),
        (["brand,age,y", ",years,$", *ROWS], "units: line 2"),
        (["Who,,What", "brand,age,y", *ROWS], "'Who'"),
        (["brand,Figures,", ",age,y", *ROWS], "two rows"),
        (["brand,age,y", *ROWS, "", "Taken from the till", "* rounded"], "line 303 and 1 more"),
        (["brand,age,y", *ROWS, *[",,"] * 500], "line 302 and 499 more"),
        (["```csv", "brand,age,y", *ROWS, "```"], "notes under"),
    ],
)
def test_non_data_rows_are_skipped_with_a_note(read, lines, note, save_csv):
    rows, notes = read(save_csv(*lines))
    assert rows == ROWS and note in notes


@pytest.mark.parametrize("read", [read_for_fit, read_for_predict])
@pytest.mark.parametrize(
    "rows",
    [
        ["Aral,unknown,", *ROWS],
        [ROWS[0], "Aral,unknown,refused", *ROWS],
        ["Esso,unknown,unknown", *ROWS[:3]],
        [*ROWS, "Total,40,2.5"],
        [*ROWS[:3], "Total,20,0.5", *ROWS[3:], "Total,,1.5"],
        ["'n/a',1,2", *ROWS, "'90s,3,4"],
        [*ROWS, 'a 5" pipe,1,2', *ROWS],
        [*ROWS, "New York,,"],
        ["x" * 300_000 + ",1,2", *ROWS],
    ],
)
def test_unusual_data_rows_are_kept(read, rows, save_csv):
    assert read(save_csv("brand,age,y", *rows))[0] == rows


def test_total_rows_are_recognized_by_their_sums(save_csv):
    lines = ["brand,age,y", "a,11,2", "b,30,4", "Subtotal,41,", "c,5,6", "d,7,8", "Subtotal,12,"]
    rows, notes = read_for_fit(save_csv(*lines, "Total,53,5"))
    assert len(rows) == 4 and "line 4, 7, 8" in notes
    assert read_for_predict(save_csv(*lines))[0] == lines[1:-1]


def test_empty_records_keep_their_index_at_predict(save_csv):
    path = save_csv("brand,age,y", ",,", ROWS[0], "", ",,", ",,", ROWS[1], ",,", "")
    assert read_for_predict(path)[0] == [",,", ROWS[0], ",,", ",,", ROWS[1], ",,"]
    assert read_for_fit(path) == (ROWS[:2], "Skipped a row with no values: line 2 and 3 more.")
    assert read_for_predict(save_csv("y", "1", "", "y", '""', '""', ""), ["y"])[0] == [
        "1",
        "",
        "y",
        "",
        "",
    ]


def test_rows_may_omit_their_empty_last_cells(save_csv):
    rows, notes = read_for_fit(save_csv("y;b;c", "1;2;", "3;4;x", *["5,5;6"] * 50, end=""))
    assert rows == ["1,2,", "3,4,x", *["5,5,6,"] * 50] and "line 4 and 49 more" in notes


@pytest.mark.parametrize("read", [read_for_fit, read_for_predict])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({200: '"Esso,1,2'}, "Line 202 .* quote"),
        ({299: 'Esso,1,"2'}, "Line 301 .* quote"),
        ({5: '"Esso,1,2', 250: '"BP,1,2'}, "Line 7 .* quote"),
        ({150: '"Esso,1,2', 153: 'pipe 5",1,2'}, "Line 152 .* quote"),
        ({100: '"two\nlines",1,2', 200: "Esso, Oslo,1,2"}, "Line 203 .* 4 cells"),
        ({200: "Esso, Oslo,1,"}, "Line 202 .* do not fit"),
        ({200: "31,2.5"}, "Line 202 .* do not fit"),
        ({299: "Ess"}, "Line 301 .* truncated"),
        ({200: "age,brand,y"}, "Line 202 .* another order"),
    ],
)
def test_malformed_record_error_names_its_line(read, changes, message, save_csv):
    rows = [changes.get(i, row) for i, row in enumerate(ROWS)]
    with pytest.raises(EvofitError, match=message):
        read(save_csv("brand,age,y", *rows, end=""))


def test_truncated_row_is_not_taken_for_a_footer(save_csv):
    with pytest.raises(EvofitError, match="truncated"):
        read_for_predict(save_csv("brand,age,y", *(f"#{row}" for row in ROWS), "#Es", end=""))


def test_multiline_quoted_cell_gets_a_note(save_csv):
    rows, notes = read_for_predict(save_csv("brand,age,y", *ROWS, '",1,2', '",3,4'))
    assert len(rows) == 301 and notes.endswith("several lines, the first at line 302.")


def test_single_column_may_hold_commas(save_csv):
    assert read_for_predict(save_csv("w", "1,25", "2,5"), ["w"])[0] == ["1,25", "2,5"]


def test_row_equal_to_the_header_may_be_data(save_csv):
    rows = ["yes,y", "no,a", "y,a"]
    assert read_for_predict(save_csv("y,a", *rows), ["y", "a"])[0] == rows


def test_padded_and_single_quotes_are_parsed(save_csv):
    assert read_for_fit(save_csv("a, y", '"x, z", 1', 'v, "2"'))[0] == ["x, z,1", "v,2"]
    assert read_for_fit(save_csv("'a','y'", "'x, z',1", "'v',2"))[0] == ["x, z,1", "v,2"]


def test_two_row_header_is_joined(save_csv):
    frame = read_table(save_csv("id,age,,y,", ",min,max,min,max", "a,1,2,3,4", "b,5,6,7,8")).frame
    assert frame.columns.tolist() == ["id", "age min", "age max", "y min", "y max"]
    frame = read_table(save_csv("id,sales,,y", ",2022,2023,", "a,1,2,3", "b,5,6,7")).frame
    assert frame.columns.tolist() == ["id", "2022", "2023", "y"] and len(frame) == 2


def test_headerless_columns_keep_their_indices(save_csv):
    expected = ["column_1", "column_2", "column_3"]
    assert read_for_predict(save_csv("Esso,,2"), expected)[0] == ["Esso,,2"]
    with pytest.raises(EvofitError, match="has no header"):
        read_for_predict(save_csv("Esso,2"), expected)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(("cp1252", text) for text in ("£12", "20 °C", "5 µm", "Köln")),
        ("cp932", "渋谷"),
        ("cp949", "서울특별시"),
        ("gb18030", "北京"),
        ("utf-16-le", "Köln"),
        ("utf-8", "Köln"),
    ],
)
def test_encoding_is_detected(encoding, text, save_csv):
    rows, notes = read_for_fit(save_csv("brand,age,y", *ROWS, f"{text},1,2", encoding=encoding))
    assert rows[-1] == f"{text},1,2" and ("--encoding" in notes) != encoding.startswith("utf")


@pytest.mark.parametrize(("encoding", "words"), [("cp932", "男女"), ("cp949", "남여")])
def test_encoding_is_detected_from_a_few_repeated_words(encoding, words, save_csv):
    rows = [f"{words[i % 2]},{i},2" for i in range(300)]
    assert read_for_fit(save_csv("sex,age,y", *rows, encoding=encoding))[0] == rows


def test_encoding_option_overrides_detection(save_csv):
    path = save_csv("город,y", "Москва,1", encoding="cp1251")
    assert read_table(path, options=ReadOptions("cp1251")).frame["город"].tolist() == ["Москва"]
    with pytest.raises(EvofitError, match="--encoding"):
        read_table(path, options=ReadOptions("utf-8"))


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for i, row in enumerate(rows):
                sheet.write_row(i, 0, row)
            sheet.hide() if name == "hidden" else sheet.activate()
    return path


def test_sheet_with_the_expected_names_is_selected(tmp_path):
    path = write_workbook(
        tmp_path / "a.xlsx", hidden=[["y"], [1]], empty=[["y"]], data=[["y"], [2]]
    )
    assert read_for_fit(path) == (["2"], "Of the 3 sheets in a.xlsx, 'data' was read.")
    write_workbook(path, cover=[["About"], ["Sales"]], data=[["x"], [1], [2]])
    assert read_for_fit(path, ())[0] == ["1", "2"]
    with pytest.raises(EvofitError, match="no rows of data"):
        read_for_fit(write_workbook(path, data=[["x", "y"]]))


@pytest.mark.parametrize("invalid", ["1/0/1900", "13/13/2020", "99/01/2020"])
@pytest.mark.parametrize("style", ["%Y-%m-%d", "%m/%d/%Y"])
def test_date_invalid_in_both_orders_is_missing(invalid, style):
    days = pd.DataFrame({"day": [*pd.date_range("2021", periods=60).strftime(style), invalid]})
    counts = TableEncoder.fit(days).transform(days).values[:, 0]
    np.testing.assert_array_equal(counts, [*range(60), np.nan])


def generate_csv(rng):
    fragments = ["a", "Total", "é", "東", " ", ",", ";", "\t", '"', "'", "\n", "\r\n", "#", "7"]
    names = [f"c{j}" for j in range(rng.integers(2, 5))]
    rows = [
        [str(i), *("".join(rng.choice(fragments, rng.integers(4))) for _ in names[1:])]
        for i in range(rng.integers(1, 250))
    ]
    text = io.StringIO(newline="")
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]).item()
    csv.writer(text, delimiter=rng.choice(list(",;\t|")), quoting=quoting).writerows([names, *rows])
    return names, rows, text.getvalue().encode()


def test_csv_module_output_round_trips(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(16):
        names, rows, content = generate_csv(rng)
        (tmp_path / "a.csv").write_bytes(content)
        with open_table(tmp_path / "a.csv", names, preserve_rows=True) as file:
            assert list_cells(pd.concat(file.iterate_chunks())) == rows


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet", "a.xlsx"])
def test_corrupt_files_are_read_or_raise_evofit_error(name, tmp_path):
    rng, path, error_count = np.random.default_rng(1), tmp_path / name, 0
    text = "\n".join(["brand,age,y", *ROWS[:30]]).encode()
    frame = pd.read_csv(io.BytesIO(text))
    original = {
        "a.csv": lambda: text,
        "a.csv.gz": lambda: gzip.compress(text, mtime=0),
        "a.parquet": frame.to_parquet,
        "a.xlsx": lambda: write_workbook(path, data=[NAMES, *list_cells(frame)]).read_bytes(),
    }[name]()
    for _ in range(25):
        content = bytearray(original)
        for index in rng.integers(len(original), size=rng.integers(1, 4)):
            noise = rng.choice([*b'",;\n\r\0 ', rng.integers(256)], rng.integers(3)).tolist()
            content[index : index + rng.integers(3)] = noise
        path.write_bytes(content[: len(content) if rng.random() < 0.8 else index])
        try:
            table = read_table(path, ["y"])
            TableEncoder.fit(table.frame, options=table.options)
            with open_table(path, preserve_rows=True) as file:
                assert sum(map(len, file.iterate_chunks())) >= len(table)
        except EvofitError:
            error_count += 1
    assert error_count
