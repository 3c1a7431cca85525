"""Formats are recognized by content, and copied values survive every output format."""

import bz2
import datetime as dt
import gzip
import io
import json
import lzma
import tarfile
import uuid
import zipfile
from compression import zstd
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from evofit import EvofitError
from evofit.io import json_records, parquet
from evofit.io.reader import open_table, read_table
from evofit.io.writer import write_chunks
from evofit.tables.encoder import TableEncoder

FRAME = pd.DataFrame({"city": ["Köln", "Lima"] * 3, "y": [1.125, 2.5, np.nan, 4, 5, 6]})


def zip_files(*contents):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("__MACOSX/._0.csv", b"\0")
        for i, content in enumerate(contents):
            archive.writestr(f"data/{i}.csv", content)
    return buffer.getvalue()


def tar_file(content):
    buffer, member = io.BytesIO(), tarfile.TarInfo("a.csv")
    member.size = len(content)
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def make_workbook(frame):
    buffer = io.BytesIO()
    frame.to_excel(buffer, index=False)
    return buffer.getvalue()


def change_local_timestamps(content):
    changed = bytearray(content)
    for member in zipfile.ZipFile(io.BytesIO(content)).infolist():
        changed[member.header_offset + 10] ^= 1
    return bytes(changed)


def encode_table(table):
    encoder = TableEncoder.fit(table.frame, options=table.options)
    return encoder.transform(table.frame, options=table.options).values


def read_chunks(path):
    with open_table(path, preserve_rows=True) as file:
        yield from file.iterate_chunks()


SERIALIZERS = {
    "tsv": lambda frame: frame.to_csv(index=False, sep="\t").encode("utf-16"),
    "jsonl": lambda frame: frame.to_json(orient="records", lines=True).encode(),
    "json": lambda frame: frame.to_json(orient="records", indent=1).encode("utf-8-sig"),
    "parquet": lambda frame: frame.to_parquet(),
    "xlsx": make_workbook,
    "irregular xlsx": lambda frame: change_local_timestamps(make_workbook(frame)),
}


@pytest.mark.parametrize("name", SERIALIZERS)
def test_format_and_compression_are_recognized_by_content(name, tmp_path):
    content, path = SERIALIZERS[name](FRAME), tmp_path / "export.xls"
    expected = TableEncoder.fit(FRAME).transform(FRAME).values
    compressors = (gzip.compress, bz2.compress, lzma.compress, zstd.compress)
    for wrap in (bytes, zip_files, tar_file, *compressors):
        path.write_bytes(wrap(content))
        np.testing.assert_array_equal(encode_table(read_table(path, ["y"])), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zip_files(b"a\n1\n", b"a\n2\n"), r"must hold one file; got 2: \['data/0.csv'"),
        (zip_files(b"a\n1\n")[:-30], "Cannot read"),
        (lzma.compress(b"a\n1\n" * 99)[:-20], "Cannot read"),
        (b"<html><table><tr><td>1</td></tr></table>", "is HTML"),
        (b'{"a": 1}\n\n{"a": 2', "Line 3 .* not a JSON object"),
        (b'[{"a": 1},\n 5]', "not a JSON object"),
    ],
)
def test_unreadable_container_raises_with_the_cause(content, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(EvofitError, match=message):
        read_table(tmp_path / "a.csv")


def test_json_keys_may_be_nested_late_or_of_varying_type(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "_RECORDS_PER_CHUNK", 1)
    records = [{"id": 2**64 + 1, "at": {"x": 1.5}}, {"tags": [1, "é"], "id": "007", "ok": True}]
    (tmp_path / "a").write_text("\n".join(map(json.dumps, records)))
    for frame in (read_table(tmp_path / "a").frame, pd.concat(read_chunks(tmp_path / "a"))):
        assert frame.fillna("").to_dict("list") == {
            "id": [str(2**64 + 1), "007"],
            "at.x": ["1.5", ""],
            "tags": ["", '[1, "é"]'],
            "ok": ["", "true"],
        }


@pytest.mark.parametrize("last_hour", [12, 60])
def test_spreadsheet_durations_are_seconds(last_hour, tmp_path):
    hours = np.linspace(0.25, last_hour, 48)
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "elapsed")
        sheet.write_column(1, 0, hours / 24, book.add_format({"num_format": "[h]:mm"}))
    table = read_table(tmp_path / "a.xlsx")
    assert table.frame["elapsed"].iloc[-1] == f"{last_hour}:00:00"
    assert encode_table(table)[:, 0] == pytest.approx(3600 * hours)


UUID = uuid.UUID(int=2**127 + 5)
KEPT_VALUES = {
    "binary": (pa.array([b"ID-1"]), "ID-1"),
    "hash": (pa.array([b"\x00\xff"], pa.binary(2)), "0x00ff"),
    "uuid": (pa.array([UUID.bytes], pa.uuid()), str(UUID)),
    "time": (pa.array([34_200_000_000_001], pa.time64("ns")), "09:30:00.000000001"),
    "old": (pa.array([dt.date(1850, 5, 1)]), "1850-05-01"),
    "zoned": (pa.array([0], pa.timestamp("ms", "Asia/Tokyo")), "1970-01-01 09:00:00+09:00"),
    "fine": (pa.array([1], pa.timestamp("ns")), "1970-01-01 00:00:00.000000001"),
    "decimal": (pa.array([Decimal("12345678901234567.10")]), "12345678901234567.10"),
    "struct": (pa.array([{"id": 2**62 + 1}]), f'{{"id": {2**62 + 1}}}'),
    "level": (pa.array(["a"]).dictionary_encode(), "a"),
}


def test_parquet_values_are_copied_exactly_after_a_null_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_CELLS_PER_CHUNK", 1)
    columns = {n: pa.concat_arrays([pa.nulls(100, a.type), a]) for n, (a, _) in KEPT_VALUES.items()}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    for suffix in ("csv", "xlsx", "parquet", "jsonl"):
        assert write_chunks(read_chunks(tmp_path / "in.parquet"), tmp_path / f"a.{suffix}") == 101
    expected = [text for _, text in KEPT_VALUES.values()]
    assert pd.read_csv(tmp_path / "a.csv", dtype=str).iloc[-1].tolist() == expected
    assert [
        cell.value for cell in openpyxl.load_workbook(tmp_path / "a.xlsx").active[102]
    ] == expected
    last_record = json.loads((tmp_path / "a.jsonl").read_text().splitlines()[-1])
    assert last_record == dict(zip(columns, expected, strict=True)) | {"struct": {"id": 2**62 + 1}}
    copy = pq.read_table(tmp_path / "a.parquet")
    for name, cells in columns.items():
        assert copy[name].cast(cells.type).combine_chunks().equals(cells), name
    TableEncoder.fit(read_table(tmp_path / "in.parquet").frame)


@pytest.mark.parametrize("timestamp", ["9999-12-31", "1500-01-01", "2024-01-01T00:00:00.000000001"])
def test_int96_timestamps_keep_their_value(timestamp, tmp_path):
    expected = np.array([timestamp], "datetime64[ns]" if "T" in timestamp else "datetime64[us]")
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"at": expected}), tmp_path / "a.parquet", **options)
    assert read_table(tmp_path / "a.parquet").frame["at"].to_numpy() == expected


def test_parquet_periods_stay_periods(tmp_path):
    frame = pd.DataFrame({"month": pd.period_range("2020-01", periods=2, freq="M")})
    frame.to_parquet(tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet").frame.equals(frame)


def test_stale_pandas_metadata_adds_no_column(tmp_path):
    table = pa.Table.from_pandas(pd.DataFrame({"x": range(4)}, pd.RangeIndex(10, 14, name="id")))
    indexed = pa.Table.from_pandas(pd.DataFrame({"x": [0, 1]}, pd.Index([7, 3], name="id")))
    for stored, expected in (
        (table, {"id": [10, 11, 12, 13], "x": [0, 1, 2, 3]}),
        (table.take([1, 3]), {"x": [1, 3]}),
        (indexed, {"id": [7, 3], "x": [0, 1]}),
        (indexed.select(["x"]), {"x": [0, 1]}),
    ):
        pq.write_table(stored, tmp_path / "a.parquet")
        assert read_table(tmp_path / "a.parquet").frame.to_dict("list") == expected
