"""One sheet of an xlsx, xlsb, xls or ods workbook."""

import io
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from evofit.io.header import find_name_row
from evofit.io.records import HEAD_ROW_COUNT, RecordReader, make_block
from evofit.io.streams import ZIP_SIGNATURE, peek_bytes
from evofit.tables.cells import format_cell
from evofit.tables.limits import check_memory, check_shape
from evofit.utils.errors import EvofitError

_CELLS_PER_BLOCK = 500_000
_MAX_COVER_ROWS = 20
_MEMORY_PER_BYTE = 60  # a workbook is compressed, and is read whole


class SheetReader(RecordReader):
    """Reads the visible sheet with the most `expected_names`, or else the first long one."""

    position_name, default_separator = "row", "."

    def __init__(
        self, path: Path, stream: IO[bytes], expected_names: Sequence[str], skip_rows: int
    ) -> None:
        self.path, self.notes = path, []
        check_memory(_MEMORY_PER_BYTE * stream.seek(0, io.SEEK_END), f"Reading {path}")
        try:
            sheets, sheet_count = _load_sheets(stream)
        except CalamineError as error:
            raise EvofitError(f"Cannot read {path}: {error}") from error
        if not sheets:
            raise EvofitError(f"{path} has no visible worksheet.")
        sheet = max(sheets, key=lambda sheet: _score_sheet(sheet, expected_names, skip_rows))
        if sheet_count > 1:
            self.notes.append(
                f"Of the {sheet_count} sheets in {path.name}, {sheet.name!r} was read."
            )
        check_shape(sheet.height, sheet.width)
        empty_row_count = (sheet.start or (0, 0))[0]
        self._rows = sheet.to_python()[max(skip_rows - empty_row_count, 0) :]
        self._first_line = max(empty_row_count, skip_rows) + 1
        head = _format_rows(self._rows[:HEAD_ROW_COUNT])
        self.head = [[cell.strip() for cell in row] for row in head]
        self.head_lines = [self._first_line + i for i in range(len(head))]

    def iterate_blocks(
        self, start: int, width: int, value_columns: Sequence[int]
    ) -> Iterator[pa.Table]:
        step = max(_CELLS_PER_BLOCK // width, HEAD_ROW_COUNT)
        for first in range(start, len(self._rows), step):
            rows, line = _format_rows(self._rows[first : first + step]), self._first_line + first
            yield make_block(rows, range(line, line + len(rows)), width)

    def find_typed_columns(self, start: int, cell_type: type) -> set[int]:
        rows = self._rows[start : start + HEAD_ROW_COUNT if cell_type is timedelta else None]
        return {j for j in range(len(self.head[0])) if any(type(r[j]) is cell_type for r in rows)}


def _load_sheets(stream: IO[bytes]) -> tuple[list[CalamineSheet], int]:
    """Return the visible worksheets, and the number of all sheets."""
    stream.seek(0)
    if peek_bytes(stream).startswith(ZIP_SIGNATURE):
        with suppress(CalamineError):
            return _parse_workbook(stream)
        stream = _rewrite_zip(stream)
    return _parse_workbook(stream)


def _parse_workbook(stream: IO[bytes]) -> tuple[list[CalamineSheet], int]:
    book = CalamineWorkbook.from_filelike(stream)
    names = [
        sheet.name
        for sheet in book.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
    ]
    sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    return sheets, len(book.sheet_names)


def _rewrite_zip(stream: IO[bytes]) -> IO[bytes]:
    """Return a canonical copy. Calamine rejects local headers that differ from the directory."""
    copy = io.BytesIO()
    with zipfile.ZipFile(stream) as source, zipfile.ZipFile(copy, "w") as target:
        check_memory(3 * sum(member.file_size for member in source.infolist()), "This workbook")
        for name in dict.fromkeys(source.namelist()):
            with source.open(name) as reader, target.open(name, "w", force_zip64=True) as writer:
                shutil.copyfileobj(reader, writer)
    copy.seek(0)
    return copy


def _score_sheet(
    sheet: CalamineSheet, expected_names: Sequence[str], skip_rows: int
) -> tuple[int, int]:
    rows = _format_rows(sheet.to_python(nrows=skip_rows + HEAD_ROW_COUNT))
    name_count = find_name_row(rows, expected_names)[1]
    return name_count, min(sheet.height, 2 if name_count else _MAX_COVER_ROWS)


def _format_rows(rows: list[list[Any]]) -> list[list[str]]:
    return [[cell if type(cell) is str else _format_value(cell) for cell in row] for row in rows]


def _format_value(value: object) -> str:
    """Format a typed cell. A duration is written as the sheet shows it, such as 36:15:00."""
    if type(value) is float and not value.is_integer():  # the common case, inlined for speed
        return repr(value)
    if not isinstance(value, timedelta):
        return format_cell(value)
    hours, rest = divmod(abs(value), timedelta(hours=1))
    return f"{'-' if value < timedelta(0) else ''}{hours}:{str(rest).removeprefix('0:')}"
