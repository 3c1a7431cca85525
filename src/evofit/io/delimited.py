"""CSV, TSV and similar text. Arrow parses regular blocks, and the `csv` module the others."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from evofit.io.header import VALUE_PATTERN, find_name_row
from evofit.io.records import (
    HEAD_ROW_COUNT,
    RecordReader,
    append_metadata,
    make_block,
    make_column_labels,
)
from evofit.io.streams import TextFile
from evofit.tables.conventions import DECIMAL_SEPARATOR, MIN_EVIDENCE_AT_PREDICT

_DELIMITERS = ",;\t|"
_MAX_CELL_LENGTH = 1 << 25
# In characters. A block of a wide table needs some hundred rows to amortize the work per column.
_MIN_BLOCK_SIZE, _BLOCK_SIZE_PER_COLUMN, _MAX_BLOCK_SIZE = 1 << 21, 1 << 12, 1 << 25
_MULTILINE_NOTE = "Some quoted cells span several lines"
# The lines of a quoted cell are taken for rows if this fraction of them fit the table, and they
# have more cells than a two-line address could have by chance.
_MIN_ROW_FRACTION, _MAX_CHANCE_CELLS = 0.8, 6


class DelimitedReader(RecordReader):
    position_name = "line"

    def __init__(self, text: TextFile, expected_names: Sequence[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
        self.path, self._text, self.notes = text.path, text, list(text.notes)
        with text.open() as file:
            lines = list(islice(file, HEAD_ROW_COUNT))
            self._delimiter = _detect_delimiter(lines, expected_names)
            self._quote = _detect_quote(lines, self._delimiter)
            records = list(self._parse_records(lines, file, text.first_line, None))
        self.head = [[cell.strip() for cell in row] for row, _, _ in records]
        self.head_lines = [line for _, line, _ in records]
        cells = [cell[:50] for row in self.head[1:] or self.head for cell in row[:200]]
        inferred = DECIMAL_SEPARATOR.collect_evidence(cells).infer_choice(MIN_EVIDENCE_AT_PREDICT)
        self.default_separator = inferred or ("." if self._delimiter == "," else None)

    def iterate_blocks(
        self, start: int, width: int, value_columns: Sequence[int]
    ) -> Iterator[pa.Table]:
        size = min(max(_MIN_BLOCK_SIZE, _BLOCK_SIZE_PER_COLUMN * width), _MAX_BLOCK_SIZE)
        with self._text.open() as file:
            line = self.head_lines[start]
            for _ in range(self._text.first_line, line):
                file.readline()
            while lines := file.readlines(size):
                if not lines[-1].endswith(("\n", "\r")):
                    self.unterminated_line = line + len(lines) - 1
                block = self._parse_regular_block(lines, line, width)
                if block is None:
                    records = list(self._parse_records(lines, file, line, (width, value_columns)))
                    rows, first_lines = [r[0] for r in records], [r[1] for r in records]
                    block, line = make_block(rows, first_lines, width), records[-1][2]
                else:
                    line += len(lines)
                yield block

    def _has_space_before_quote(self, text: str) -> bool:
        delimiter, quote = re.escape(self._delimiter), self._quote
        pattern = rf"{delimiter} +{quote}[^{quote}{delimiter}\r\n]"
        return quote in text and re.search(pattern, text) is not None

    def _parse_regular_block(
        self, lines: list[str], first_line: int, width: int
    ) -> pa.Table | None:
        """Parse with Arrow, or return None unless every line is one record of `width` cells."""
        text, labels, count = "".join(lines), make_column_labels(width), len(lines)
        if self._has_space_before_quote(text):
            return None
        # Arrow accepts an unclosed quote at the end. It would consume this sentinel row.
        data = f"{text}\n{self._delimiter * (width - 1)}x\n".encode()
        try:
            cells = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    column_names=labels, block_size=len(data) + 1, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter, quote_char=self._quote, newlines_in_values=True
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(labels, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(cells) != count + 1:
            return None
        metadata = first_line + np.arange(count), np.full(count, width), np.zeros(count, bool)
        return append_metadata(cells.slice(0, count), *metadata)

    def _parse_records(
        self,
        lines: list[str],
        file: IO[str],
        first_line: int,
        layout: tuple[int, Sequence[int]] | None,
    ) -> Iterator[tuple[list[str], int, int]]:
        """Yield (cells, line, next record's line) for each record that begins in `lines`.

        A record may continue in `file`. `layout` is the table's (width, value columns), if known.
        """
        record_lines: list[str] = []

        def iterate_lines() -> Iterator[str]:
            for text in chain(lines, file, ["\n"]):  # the last is reached only inside a quote
                record_lines.append(text)
                yield text

        dialect: dict[str, Any] = {"delimiter": self._delimiter, "quotechar": self._quote}
        dialect["skipinitialspace"] = self._has_space_before_quote("".join(lines))
        reader = csv.reader(iterate_lines(), **dialect)
        while reader.line_num < len(lines):
            line = first_line + reader.line_num
            try:
                row = next(reader)
                if len(record_lines) > 1:
                    next(csv.reader(record_lines, strict=True, **dialect))
            except csv.Error:
                raise self._make_quote_error(line, record_lines[0]) from None
            if len(record_lines) > 1 and layout:
                if self._are_table_rows(record_lines, *layout):
                    raise self._make_quote_error(line, record_lines[0])
                # Two stray quotes can make valid CSV, so the first such record is reported.
                if not any(note.startswith(_MULTILINE_NOTE) for note in self.notes):
                    self.notes.append(f"{_MULTILINE_NOTE}, the first at line {line}.")
            if len(row) == 1 and not record_lines[0].strip(" \t\r\n\x1a"):
                row = []
            record_lines.clear()
            yield row, line, first_line + reader.line_num

    def _make_quote_error(self, line: int, text: str) -> Exception:
        return self.make_parse_error(
            line,
            f"opens a quote ({self._quote}) that is not closed where its cell ends: "
            f"{text.strip()!r:.80}. Close or delete that quote.",
        )

    def _are_table_rows(self, lines: list[str], width: int, value_columns: Sequence[int]) -> bool:
        """Return whether the `lines` of one quoted cell are rows between two stray quotes."""
        rows = [line.replace(self._quote, "").split(self._delimiter) for line in lines]
        full = [row for row in rows if len(row) == width]
        if len(full) <= _MIN_ROW_FRACTION * len(rows) or len(full) * width <= _MAX_CHANCE_CELLS:
            return False
        if not value_columns:
            return min(width, len(rows)) > 2
        matches = [bool(VALUE_PATTERN.match(row[j])) for row in full for j in value_columns]
        return sum(matches) > _MIN_ROW_FRACTION * len(matches)


def _split_lines(lines: Iterable[str], delimiter: str, quote: str = '"') -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True))
    except csv.Error:
        return []


def _detect_delimiter(lines: list[str], expected_names: Sequence[str]) -> str:
    """Return the delimiter that yields the most `expected_names`, or else CleverCSV's choice."""
    if not lines:
        return ","
    if directive := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):
        return directive[1] if directive[1] in _DELIMITERS else ","
    if expected_names:
        scores = {d: _score_rows(_split_lines(lines, d), expected_names) for d in _DELIMITERS}
        best = max(scores, key=scores.__getitem__)
        if scores[best][0]:
            return best
    from clevercsv import Detector

    sample = "".join(lines[:60])[:20_000].replace("'", "").replace("\0", "")
    dialect = Detector().detect(sample, delimiters=list(_DELIMITERS))
    detected = dialect and dialect.delimiter  # none if the rows differ in length
    return detected or max(_DELIMITERS, key=lambda d: sum(d in line for line in lines))


def _score_rows(rows: list[list[str]], expected_names: Sequence[str]) -> tuple[int, int, bool]:
    """Return the most expected names in a row, that row's length, and whether it is the longest."""
    index, name_count = find_name_row(rows[:30], expected_names)
    width = len(rows[index]) if rows else 0
    return name_count, width, all(len(row) <= width for row in rows)


def _detect_quote(lines: list[str], delimiter: str) -> str:
    """Return an apostrophe only if it encloses the column names or makes the rows regular."""
    if any('"' in line for line in lines) or not any("'" in line for line in lines):
        return '"'
    plain, quoted = ([row for row in _split_lines(lines, delimiter, q) if row] for q in "\"'")
    if len(plain) != len(quoted) or len({len(row) for row in quoted}) != 1:
        return '"'
    enclosed_names = [cell for cell in plain[0] if re.fullmatch(r"'.+'", cell.strip())]
    is_required = any(len(row) != len(quoted[0]) for row in plain)
    return "'" if is_required or len(enclosed_names) > len(plain[0]) / 2 else '"'
