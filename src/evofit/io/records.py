"""A grid of text cells, in which the header and the data rows are not yet identified."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError

HEAD_ROW_COUNT = 100
LAYOUT_HINT = "If the header was misread, pass --skip-rows and --header-rows."
_METADATA_COLUMNS = ("line", "length", "overflows")


class RecordReader(ABC):
    """Reads a file as blocks of records.

    A block is an Arrow table with a string column per cell, null where the cell is empty, and:

    - `line`: the line or row number at which the record begins.
    - `length`: the number of cells written; 0 for a blank line.
    - `overflows`: whether it has values beyond the last column, to which they are appended.
    """

    path: Path
    position_name: str  # "line" or "row"
    head: list[list[str]]  # the first records, with stripped cells
    head_lines: list[int]
    notes: list[str]
    default_separator: str | None
    unterminated_line: int | None = None  # the last record's, if it has no line ending

    @abstractmethod
    def iterate_blocks(
        self, start: int, width: int, value_columns: Sequence[int]
    ) -> Iterator[pa.Table]:
        """Yield the records from index `start`. `value_columns` mostly hold numbers or dates."""

    def find_typed_columns(self, start: int, cell_type: type) -> set[int]:
        """Return the columns in which the format itself gives some cell `cell_type`."""
        return set()

    def make_parse_error(self, line: int, problem: str) -> EvofitError:
        return EvofitError(f"{self.position_name.capitalize()} {line} of {self.path} {problem}")


def make_block(rows: list[list[str]], lines: Sequence[int], width: int) -> pa.Table:
    """Convert records of any lengths to a block of `width` columns."""
    lengths, overflows = np.array([len(row) for row in rows]), np.zeros(len(rows), bool)
    for i in np.flatnonzero(lengths != width).tolist():
        row = rows[i]
        overflows[i] = any(map(str.strip, row[width:]))
        last = ",".join(row[width - 1 :] if overflows[i] else row[width - 1 : width])
        rows[i] = [*(row + [""] * width)[: width - 1], last]
    columns = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
    null = pa.scalar(None, pa.string())
    columns = [pc.if_else(pc.equal(cells, ""), null, cells) for cells in columns]
    cells = pa.table(columns, names=make_column_labels(width))
    return append_metadata(cells, np.array(lines), lengths, overflows)


def make_column_labels(width: int) -> list[str]:
    return [str(j) for j in range(width)]


def append_metadata(cells: pa.Table, lines: Array, lengths: Array, overflows: Array) -> pa.Table:
    for name, values in zip(_METADATA_COLUMNS, (lines, lengths, overflows), strict=True):
        cells = cells.append_column(name, pa.array(values))
    return cells


def get_width(block: pa.Table) -> int:
    return int(block.num_columns) - len(_METADATA_COLUMNS)


def get_row(block: pa.Table, index: int) -> list[str]:
    """Return the stripped cells of one record."""
    cells = (block.column(j)[index].as_py() for j in range(get_width(block)))
    return [(cell or "").strip().lstrip("\ufeff") for cell in cells]


def find_blank_rows(block: pa.Table, column_indices: Sequence[int]) -> Array:
    """Return a mask of the records that are blank in all of `column_indices`."""
    rows = np.arange(len(block))
    for j in column_indices:  # each column narrows the rows that the next must test
        if not len(rows):
            break
        cells = block.column(j) if len(rows) == len(block) else block.column(j).take(rows)
        rows = rows[pc.equal(pc.utf8_trim_whitespace(cells), "").fill_null(True).to_numpy()]
    is_blank = np.zeros(len(block), bool)
    is_blank[rows] = True
    return is_blank
