import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest

from evofit import EvofitError
from evofit.io.reader import read_table
from evofit.io.writer import write_table
from evofit.tables.encoder import TableEncoder
from evofit.tables.frames import ParseOptions
from evofit.tables.targets import parse_target

CLEAN = """size,kind,code,sold,price
1.5,None,007,2024-03-01,1200.25
2.25,"café, bar",012,2024-03-17,950
,None,007,2024-12-31,3
4.125,"café, bar",012,2025-01-02,40.5
"""
EUROPEAN = """size;kind;code;sold;price
1,5;None;007;01.03.2024;1.200,25
2,25;café, bar;012;17.03.2024;950
;None;007;31.12.2024;3
4,125;café, bar;012;02.01.2025;40,5
"""
LINES = CLEAN.splitlines(keepends=True)
VARIANTS = {
    "semicolons.csv": EUROPEAN.encode(),
    "windows.csv": EUROPEAN.replace("\n", "\r\n").encode("cp1252"),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "excel.txt": EUROPEAN.replace(";", "\t").encode("utf-16"),
    "old-mac.csv": CLEAN.replace("\n", "\r").encode(),
    "hint.csv": f"sep=;\n{EUROPEAN}".encode(),
    "title.csv": f"Sales, 2024\n\n{CLEAN}".encode(),
    "padded-title.csv": f"Sales,,,,\nExported:,today,,,\n,,,,\n{CLEAN}".encode(),
    "empty-rows.csv": "".join([*LINES[:2], "\n,,,,\n  \n", *LINES[2:], "\n\n"]).encode(),
    "units.csv": "".join([LINES[0], "m,,,,$\n", *LINES[1:]]).encode(),
    "joined.csv": "".join([*LINES[:3], LINES[0], *LINES[3:]]).encode(),
    "footer.csv": f"{CLEAN}Total,,,,2193.75\n\nSource: the till\n".encode(),
    "trailing.csv": CLEAN.replace("\n", ",\n").encode(),
    "zipped.csv.gz": gzip.compress(CLEAN.encode()),
}


def encode_file(path):
    table = read_table(path, ["price"])
    encoder = TableEncoder.fit(table.frame, options=table.options)
    types = [(row["column"], row["type"]) for row in encoder.summarize_columns()]
    return (
        types,
        [getattr(c, "levels", 0) for c in encoder.columns],
        np.nan_to_num(
            encoder.transform(table.frame, options=table.options).values, nan=-1
        ).tolist(),
    )


@pytest.fixture
def expected(tmp_path):
    (tmp_path / "clean.csv").write_bytes(CLEAN.encode())
    return encode_file(tmp_path / "clean.csv")


def test_read_table_types_a_clean_csv(expected):
    types, levels, features = expected
    assert [kind for _, kind in types] == ["number", "category", "category", "date", "number"]
    assert levels[1:3] == [["café, bar", "none"], ["007", "012"]]
    assert [(row[0], row[-1]) for row in features] == [
        (1.5, 1200.25),
        (2.25, 950),
        (-1, 3),
        (4.125, 40.5),
    ]


@pytest.mark.parametrize("name", VARIANTS)
def test_read_table_gives_the_same_features_for_csv_variants(name, expected, tmp_path):
    (tmp_path / name).write_bytes(VARIANTS[name])
    assert encode_file(tmp_path / name) == expected


def test_read_table_gives_the_same_features_for_xlsx_and_parquet(expected, tmp_path):
    options = {"keep_default_na": False, "na_values": [""], "parse_dates": ["sold"]}
    typed = pd.read_csv(tmp_path / "clean.csv", dtype={"code": str}, **options)
    typed.to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx", engine="openpyxl") as workbook:
        pd.DataFrame({"notes": ["read me", "first"]}).to_excel(workbook, sheet_name="about")
        typed.to_excel(workbook, sheet_name="data", index=False, startrow=3, startcol=1)
        workbook.sheets["data"]["A1"] = "Sales"
    assert encode_file(tmp_path / "a.parquet") == encode_file(tmp_path / "a.xlsx") == expected


def test_read_table_decodes_shift_jis(tmp_path):
    (tmp_path / "a.csv").write_bytes("面積,駅,価格\n25,新宿,100\n40,渋谷,200\n".encode("cp932"))
    assert read_table(tmp_path / "a.csv").frame.to_dict("list")["駅"] == ["新宿", "渋谷"]


def test_read_table_keeps_the_first_row_without_a_header(tmp_path):
    (tmp_path / "a.csv").write_bytes("".join(LINES[1:]).encode())
    frame = read_table(tmp_path / "a.csv").frame
    assert frame["column_5"].tolist() == ["1200.25", "950", "3", "40.5"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no rows"),
        (b"a,b\n", "no rows"),
        (b"a,b\n1,2\n3,4,5\n6,7\n8,9\n", "Line 3 .*'3,4,5'"),
        (b"a,b,c\n1,2,3\n4,5,6\n7,8", "'7,8'"),
        (bytes(range(256)) * 4, "not a text table"),
    ],
)
def test_read_table_names_the_defect_of_a_malformed_file(content, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(EvofitError, match=message):
        read_table(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["yes", "Yes ", "no", "yes"], ["yes", "yes", "no", "yes"]),
        (["None", "01", "1", ""], ["None", "01", "1", None]),
        (["0", "1.0", "NA", "1"], [0, 1, None, 1]),
        (["0.5", "1,5", "2,25"], [0.5, 1.5, 2.25]),
    ],
)
def test_parse_target_infers_labels_or_numbers(cells, expected):
    y, is_classification, _ = parse_target(pd.Series(cells, name="y"), ParseOptions(), None)
    assert y.tolist() == expected
    assert is_classification == (not isinstance(expected[0], float))


def test_write_table_never_writes_a_formula(tmp_path):
    labels = ["=1+1", "@SUM(A1)", "{=A1}", "-1", "+cmd|x", "<=50K"]
    frame = pd.DataFrame({"=name": labels, "x": -1.5})
    write_table(frame, tmp_path / "a.xlsx")
    cells = next(openpyxl.load_workbook(tmp_path / "a.xlsx").active.columns)
    assert [(cell.value, cell.data_type) for cell in cells] == [
        (x, "s") for x in ["=name", *labels]
    ]
    with pytest.warns(UserWarning, match="Escaped 4 cells, such as '=name'"):
        write_table(frame, tmp_path / "a.csv")
    written = pd.read_csv(tmp_path / "a.csv").to_dict("list")
    assert written == {
        "'=name": ["'=1+1", "'@SUM(A1)", "{=A1}", "-1", "'+cmd|x", "<=50K"],
        "x": [-1.5] * 6,
    }


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.gz", "a.csv.zip", "a.csv.xz"])
def test_write_table_round_trips_numbers(name, tmp_path):
    frame = pd.DataFrame({"x": [0.1, 1e-300, -1 / 3, 1e22], "n": [1, 2, 3, 2**62]})
    write_table(frame, tmp_path / name)
    separator = "\t" if name.endswith("tsv") else ","
    written = pd.read_csv(tmp_path / name, sep=separator, converters={0: float})
    assert written.to_dict("list") == {"x": frame["x"].tolist(), "n": frame["n"].tolist()}
