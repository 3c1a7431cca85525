"""Extract the table from a grid of cells. Cells stay text: the column types give them meaning."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa

from evofit.io.header import find_column_labels, find_header
from evofit.io.records import LAYOUT_HINT, RecordReader
from evofit.io.row_filter import RowFilter
from evofit.io.table_file import ReadOptions, TableFile, make_no_rows_error
from evofit.io.totals import find_total_rows
from evofit.tables.cells import STRING_DTYPE
from evofit.tables.frames import find_columns
from evofit.tables.limits import check_memory, check_shape
from evofit.utils.arrays import Array

_MEMORY_PER_BYTE = 4  # the cells, their offsets, and their parsed values


class GridFile(TableFile):
    """Delimited text or a worksheet. `preserve_rows` is as in `RowFilter`."""

    def __init__(
        self,
        reader: RecordReader,
        expected_names: Sequence[str],
        options: ReadOptions,
        preserve_rows: bool,
    ) -> None:
        super().__init__(reader.path)
        if not any(map(any, reader.head)):
            raise make_no_rows_error(self.path)
        check_shape(0, max(map(len, reader.head)))
        self._reader, self._expected_names = reader, expected_names
        self._preserve_rows, self._is_detected = preserve_rows, options.header_rows is None
        self._total_rows: Array | None = None
        self._header = header = find_header(
            reader.head,
            expected_names,
            preserve_rows=preserve_rows,
            starts_at_top=options.skip_rows is not None or options.header_rows is not None,
            row_count=options.header_rows,
        )
        if self._is_detected:
            self._check_header_end()
        if header.names is None:
            self._names = [f"column_{j + 1}" for j in range(header.width)]
            if preserve_rows:  # a missing column would shift all those after it
                find_columns(expected_names, self._names, f"{self.path.name}, which has no header")
        else:
            self._names = [name or f"Unnamed: {j}" for j, name in enumerate(header.names)]
        literal_columns, duration_columns = (
            frozenset(self._names[j] for j in reader.find_typed_columns(header.start, cell_type))
            for cell_type in (float, timedelta)
        )
        self.options = self.options._replace(
            default_separator=reader.default_separator,
            literal_columns=literal_columns,
            duration_columns=duration_columns,
        )

    def _check_header_end(self) -> None:
        """Raise if the first data row has a label above every number, as a header row has."""
        header, head = self._header, self._reader.head
        rows = [(row + [""] * header.width)[: header.width] for row in head[header.start :]]
        labels = find_column_labels(rows) if len(rows) > 1 else {}
        min_count = 3 if self._preserve_rows and len(header.rows) == 1 else 2
        if len(labels) >= min_count and (len(header.rows) > 1 or len(set(labels.values())) > 1):
            raise self._reader.make_parse_error(
                self._reader.head_lines[header.start],
                f"has text above the numbers, as a header has: {','.join(rows[0])!r:.80}. "
                f"{LAYOUT_HINT}",
            )

    def _make_row_filter(self) -> RowFilter:
        return RowFilter(self._reader, self._header, preserve_rows=self._preserve_rows)

    def _iterate_blocks(self) -> Iterator[pa.Table]:
        row_filter = self._make_row_filter()
        yield from row_filter.iterate_blocks()
        self.notes = self._reader.notes + self._describe_header() + row_filter.notes

    def _describe_header(self) -> list[str]:
        header, notes = self._header, []
        if titles := header.titles:
            first = next(filter(None, titles[0]))
            more = f" and {len(titles) - 1} more" * (len(titles) > 1)
            notes.append(f"Skipped a title above the table: {first!r:.60}{more}.")
        if header.names is None:
            notes.append(
                "There is no header, so the columns are called column_1, column_2 and so on."
            )
        if self._is_detected and len(header.rows) - header.has_units > 1:
            notes.append("The column names were taken from two rows.")
        if header.has_units:
            line = self._reader.head_lines[header.start - 1]
            notes.append(f"Skipped a row of units: {self._reader.position_name} {line}.")
        return notes

    def _drop_totals(self, block: pa.Table, indices: Array) -> pa.Table:
        """Drop the rows at the negative `indices`, with a note."""
        if not len(indices):
            return block
        is_total = np.isin(np.arange(-len(block), 0), indices)
        lines = ", ".join(map(str, block["line"].filter(is_total).to_pylist()[:10]))
        rows = f"{len(indices):,} rows of totals" if len(indices) > 1 else "a row of totals"
        self.notes.append(f"Skipped {rows}: {self._reader.position_name} {lines}.")
        return block.filter(~is_total)

    def _read_frame(self) -> pd.DataFrame:
        operation = f"Reading {self.path}"
        if self.path.is_file():
            check_memory(_MEMORY_PER_BYTE * self.path.stat().st_size, operation)
        blocks, row_count, byte_count = [], 0, 0
        for block in self._iterate_blocks():  # the size of a compressed table is not known before
            blocks.append(block)
            row_count += len(block)
            byte_count += block.get_total_buffer_size()
            check_shape(row_count, 0)
            check_memory(byte_count, operation)
        if not row_count:
            return pd.DataFrame()
        table = pa.concat_tables(blocks)
        table = self._drop_totals(table, find_total_rows(table, lambda: [table], self.options))
        has_values = [cells.null_count < len(table) for cells in table.columns]
        return self._convert_block(table, self._select_columns(has_values))

    def _iterate_chunks(self) -> Iterator[pd.DataFrame]:
        head = self._reader.head[self._header.start :]
        has_values = [any(any(row[j : j + 1]) for row in head) for j in range(self._header.width)]
        columns = self._select_columns(has_values)
        last_blocks: list[pa.Table] = []  # two, since the last may be too short to show a total
        is_whole = True
        for block in self._iterate_blocks():
            if len(last_blocks) == 2:
                is_whole = False
                yield self._convert_block(last_blocks.pop(0), columns)
            last_blocks.append(block)
        if last_blocks:
            block = self._drop_last_totals(pa.concat_tables(last_blocks), is_whole)
            yield self._convert_block(block, columns)

    def _drop_last_totals(self, block: pa.Table, is_whole: bool) -> pa.Table:
        """Drop the totals that end the table. Subtotals stay, so that results align with it."""
        if self._total_rows is None:
            iterate = (lambda: [block]) if is_whole else self._make_row_filter().iterate_blocks
            self._total_rows = find_total_rows(block, iterate, self.options)
        is_last = self._total_rows == np.arange(-len(self._total_rows), 0)
        if count := int((~is_last).sum()):
            self.notes.append(
                f"Kept {count:,} subtotal row{'s' * (count > 1)}, so that results align."
            )
        return self._drop_totals(block, self._total_rows[is_last])

    def _select_columns(self, has_values: list[bool]) -> list[int]:
        """Return all columns but those with no name and no value, as after a trailing delimiter."""
        written_names = self._header.names or [""] * self._header.width
        indices = [
            j
            for j, name in enumerate(self._names)
            if written_names[j] or has_values[j] or name in self._expected_names
        ]
        return indices if self._header.names else list(range(max(indices, default=0) + 1))

    def _convert_block(self, block: pa.Table, columns: list[int]) -> pd.DataFrame:
        frame = block.select(columns).to_pandas(types_mapper={pa.string(): STRING_DTYPE}.get)
        return frame.set_axis([self._names[j] for j in columns], axis=1)
