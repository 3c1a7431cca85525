"""Open a table file, whose format is recognized by its content and not by its name."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from evofit.io.delimited import DelimitedReader
from evofit.io.json_records import JsonFile, is_json
from evofit.io.layout import GridFile
from evofit.io.streams import ZIP_SIGNATURE, TextFile, open_binary, peek_bytes
from evofit.io.table_file import ReadOptions, TableFile, translate_read_errors
from evofit.tables.frames import FileTable
from evofit.utils.errors import EvofitError

DEFAULT_READ_OPTIONS = ReadOptions()
_PARQUET_SIGNATURE = re.compile(rb"PAR1[\x00-\x08\x0e-\x1f]")  # a CSV header may start with PAR1
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
_MARKUP_START = re.compile(r"(?i)\s*<(\?xml|!doctype|html|head|meta|style|table)\b")


def read_table(
    path: Path, expected_names: Sequence[str] = (), options: ReadOptions = DEFAULT_READ_OPTIONS
) -> FileTable:
    """Read training rows into memory. `expected_names` are columns that locate the header."""
    with open_table(path, expected_names, options, preserve_rows=False) as file:
        frame = file.read_frame()
        return FileTable(frame, file.options, file.notes)


@contextmanager
def open_table(
    path: Path,
    expected_names: Sequence[str] = (),
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    *,
    preserve_rows: bool,
) -> Iterator[TableFile]:
    """Open a table. With `preserve_rows`, empty rows are kept, so that results align with it."""
    if path.is_dir():
        raise EvofitError(f"{path} is a directory, not a table.")
    if not path.exists():
        raise EvofitError(f"No file {path}.")
    with _copy_if_pipe(path) as stored_path:
        with translate_read_errors(path):
            file = _open_format(path, stored_path, expected_names, options, preserve_rows)
        yield file


def _open_format(
    path: Path,
    stored_path: Path,
    expected_names: Sequence[str],
    options: ReadOptions,
    preserve_rows: bool,
) -> TableFile:
    with open_binary(stored_path) as stream:
        signature = peek_bytes(stream)
        if _PARQUET_SIGNATURE.match(signature):
            from evofit.io.parquet import ParquetFile

            _check_no_layout(path, options, "Parquet")
            return ParquetFile(path, stored_path, stream)
        if signature.startswith((ZIP_SIGNATURE, _XLS_SIGNATURE)):
            from evofit.io.excel import SheetReader

            sheet = SheetReader(path, stream, expected_names, options.skip_rows or 0)
            return GridFile(sheet, expected_names, options, preserve_rows)
    text = TextFile(path, stored_path, options.encoding, options.skip_rows or 0)
    with text.open() as characters:
        start = characters.read(4096)
    if is_json(start):
        _check_no_layout(path, ReadOptions(header_rows=options.header_rows), "JSON")
        return JsonFile(text, is_chunked=preserve_rows)
    if _MARKUP_START.match(start):
        raise EvofitError(
            f"{path} is HTML or XML. Open it in a spreadsheet program, and save it as xlsx or CSV."
        )
    return GridFile(DelimitedReader(text, expected_names), expected_names, options, preserve_rows)


def _check_no_layout(path: Path, options: ReadOptions, format_name: str) -> None:
    if options.skip_rows or options.header_rows not in (None, 1):
        raise EvofitError(
            f"--skip-rows and --header-rows apply to delimited text and spreadsheets; "
            f"{path} is {format_name}."
        )


@contextmanager
def _copy_if_pipe(path: Path) -> Iterator[Path]:
    """Yield a path that can be read more than once."""
    if path.is_file():
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory) / path.name
        with path.open("rb") as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        yield copy
