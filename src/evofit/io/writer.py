"""Write a table, whole or in chunks, in the format that its file name gives. No value changes."""

import datetime as dt
import json
import math
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evofit.io.streams import COMPRESSIONS
from evofit.storage import write_atomically
from evofit.utils.errors import EvofitError

_PARQUET_SUFFIXES = (".parquet", ".pq")
_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS, _MAX_SHEET_CELL_LENGTH = 1_048_575, 16_384, 32_767
_MAX_SHEET_INTEGER = 10**15  # a spreadsheet keeps 15 digits
_FIRST_SHEET_DATE = (1900, 3, 1)  # spreadsheet programs disagree about earlier serial numbers
_FORMULA = r"(?s)^([\t\r]|\s*[-=+@].)"
_SIGNED_NUMBER = r"^\s*[-+][\d.,]+([eE][-+]?\d+)?\s*$"
_CELLS_PER_CHUNK = 1_000_000


def write_table(frame: pd.DataFrame, path: Path) -> None:
    step = max(_CELLS_PER_CHUNK // max(frame.shape[1], 1), 1)
    chunks = (frame.iloc[start : start + step] for start in range(0, len(frame) or 1, step))
    # Parquet takes the type of an object column from the first chunk.
    write_chunks([frame] if path.suffix.lower() in _PARQUET_SUFFIXES else chunks, path)


def write_chunks(chunks: Iterable[pd.DataFrame], path: Path) -> int:
    """Write atomically, and return the number of rows."""
    row_count = 0

    def count_rows() -> Iterator[pd.DataFrame]:
        nonlocal row_count
        for chunk in chunks:
            row_count += len(chunk)
            yield chunk

    with write_atomically(path) as file, _compress_output(file, path) as (stream, suffix):
        if suffix in _PARQUET_SUFFIXES:
            _write_parquet(count_rows(), stream)
        elif suffix == ".xlsx":
            _write_sheet(count_rows(), stream)
        elif suffix in (".jsonl", ".ndjson"):
            _write_json_lines(count_rows(), stream)
        else:
            write_csv(count_rows(), stream, "\t" if suffix == ".tsv" else ",")
    return row_count


@contextmanager
def _compress_output(file: IO[bytes], path: Path) -> Iterator[tuple[IO[bytes], str]]:
    """Yield the stream to write the table to, and the suffix that names the table's format."""
    suffix, inner_suffix = path.suffix.lower(), Path(path.stem).suffix.lower()
    if suffix == ".zip":
        with (
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
            archive.open(path.stem, "w", force_zip64=True) as stream,
        ):
            yield stream, inner_suffix
    elif suffix in COMPRESSIONS:
        level = {"compresslevel": 6} if suffix == ".gz" else {}
        with import_module(COMPRESSIONS[suffix][0]).open(file, "wb", **level) as stream:
            yield stream, inner_suffix
    else:
        yield file, suffix


def write_csv(chunks: Iterable[pd.DataFrame], file: IO[bytes], delimiter: str = ",") -> None:
    """Write UTF-8 text, and warn if cells were escaped for spreadsheets.

    pandas writes numbers at a tenth of this speed, and Arrow's writer quotes every string.
    """
    escaped_count, first_escaped = 0, None

    def escape_text(text: pa.Array) -> pa.Array:
        nonlocal escaped_count, first_escaped
        is_formula = pc.and_not(
            pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _SIGNED_NUMBER)
        )
        if count := is_formula.true_count:
            escaped_count += count
            first_escaped = first_escaped or text.filter(is_formula)[0].as_py()
            text = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        return pc.if_else(pc.match_substring_regex(text, f'["\r\n{delimiter}]'), quoted, text)

    for chunk_index, chunk in enumerate(chunks):
        if not chunk_index:
            names = escape_text(pa.array(map(str, chunk.columns), pa.string()))
            file.write(f"{delimiter.join(names.to_pylist())}\n".encode())
        if len(chunk):
            columns = [
                _format_column(cells) if _is_numeric(cells) else escape_text(_format_column(cells))
                for _, cells in chunk.items()
            ]
            lines = pc.binary_join_element_wise(*columns, delimiter)
            if len(columns) == 1:  # most readers skip a blank line
                lines = pc.if_else(pc.equal(lines, ""), '""', lines)
            text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
            file.write(text[0].as_buffer())
            file.write(b"\n")
    if escaped_count:
        warnings.warn(
            f"Escaped {escaped_count:,} cell{'s' * (escaped_count > 1)}, such as "
            f"{first_escaped!r:.40}, with a leading apostrophe, so that spreadsheets run no "
            "formula. Parquet, xlsx and JSON Lines keep such text unchanged.",
            stacklevel=2,
        )


def _is_numeric(cells: pd.Series) -> bool:
    return cells.dtype.kind in "iuf"


def _format_column(cells: pd.Series) -> pa.Array:
    """Return the cells as strings, with "" for a missing value."""
    if _is_numeric(cells) or isinstance(cells.dtype, pd.StringDtype):
        array = pa.array(cells, from_pandas=True)
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        return array.cast(pa.string()).fill_null("")
    texts = ["" if value is None else _format_value(value) for value in _list_values(cells)]
    return pa.array(texts, pa.string())


def _list_values(cells: pd.Series) -> list[Any]:
    """Return the cells as Python objects, with None for a missing value."""
    if isinstance(cells.dtype, pd.ArrowDtype):
        array = pa.array(cells)
        is_fine_time = array.type == pa.time64("ns")  # datetime.time has no nanoseconds
        return list((array.cast(pa.string()) if is_fine_time else array).to_pylist())
    return list(cells.astype(object).where(cells.notna(), None))


def _format_value(value: object) -> str:
    """Format a cell as text. Bytes that are not printable UTF-8 are written in hexadecimal."""
    if isinstance(value, bytes):
        text = value.decode(errors="surrogateescape")
        return text if text.isprintable() else f"0x{value.hex()}"
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_format_value)
    return str(value)


def _iterate_rows(chunk: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    return zip(*(_list_values(cells) for _, cells in chunk.items()), strict=True)


def _write_json_lines(chunks: Iterable[pd.DataFrame], file: IO[bytes]) -> None:
    encoder = json.JSONEncoder(ensure_ascii=False, default=_format_value)
    for chunk in chunks:
        names = [str(label) for label in chunk.columns]
        records = (dict(zip(names, row, strict=True)) for row in _iterate_rows(chunk))
        file.write("".join(f"{encoder.encode(record)}\n" for record in records).encode())


def _write_parquet(chunks: Iterable[pd.DataFrame], file: IO[bytes]) -> None:
    from pyarrow.parquet import ParquetWriter

    writer = None
    with ExitStack() as stack:
        for chunk in chunks:
            try:
                table = pa.Table.from_pandas(chunk, preserve_index=False)
                if writer is None:
                    writer = stack.enter_context(ParquetWriter(file, _widen_schema(table.schema)))
                writer.write_table(table.cast(writer.schema))
            except (pa.ArrowException, ValueError) as error:
                raise EvofitError(
                    f"Parquet cannot hold this table ({error}). Write CSV."
                ) from error


def _widen_schema(schema: pa.Schema) -> pa.Schema:
    """Replace the types that a later chunk could outgrow: dictionaries, and the null type."""
    fields = (
        f.with_type(f.type.value_type) if pa.types.is_dictionary(f.type) else f for f in schema
    )
    return pa.schema(f.with_type(pa.string()) if pa.types.is_null(f.type) else f for f in fields)


def _write_sheet(chunks: Iterable[pd.DataFrame], file: IO[bytes]) -> None:
    import xlsxwriter  # type: ignore[import-untyped]

    options = {"constant_memory": True, "use_zip64": True}
    with xlsxwriter.Workbook(
        file, options | {"default_date_format": "yyyy-mm-dd hh:mm:ss"}
    ) as book:
        sheet, row_index = book.add_worksheet(), 0
        for chunk in chunks:
            if row_index + len(chunk) > _MAX_SHEET_ROWS or chunk.shape[1] > _MAX_SHEET_COLUMNS:
                raise EvofitError(
                    f"A spreadsheet holds at most {_MAX_SHEET_ROWS:,} rows and "
                    f"{_MAX_SHEET_COLUMNS:,} columns. Write CSV or Parquet."
                )
            if not row_index:
                _write_sheet_row(sheet, 0, chunk.columns.tolist())
            for row in _iterate_rows(chunk):
                row_index += 1
                _write_sheet_row(sheet, row_index, row)


def _write_sheet_row(sheet: Any, row_index: int, cells: Iterable[Any]) -> None:
    for column_index, cell in enumerate(cells):
        if _has_sheet_type(cell):
            sheet.write(row_index, column_index, cell)
        elif cell is not None:
            if len(text := _format_value(cell)) > _MAX_SHEET_CELL_LENGTH:
                raise EvofitError(
                    f"A spreadsheet cell holds at most {_MAX_SHEET_CELL_LENGTH:,} characters; "
                    f"got {len(text):,}. Write CSV or Parquet."
                )
            sheet.write_string(row_index, column_index, text)  # `write` makes formulas and links


def _has_sheet_type(cell: object) -> bool:
    """Return whether a spreadsheet's number, boolean or date can hold `cell`."""
    if isinstance(cell, int | float):
        return math.isfinite(cell) if isinstance(cell, float) else abs(cell) < _MAX_SHEET_INTEGER
    if not isinstance(cell, dt.date) or (cell.year, cell.month, cell.day) < _FIRST_SHEET_DATE:
        return False
    # A spreadsheet has no time zones, and keeps milliseconds.
    is_fine = getattr(cell, "microsecond", 0) % 1000 or getattr(cell, "nanosecond", 0)
    return not is_fine and getattr(cell, "tzinfo", None) is None
