"""Separate the data rows from repeated headers, blank rows and the footer, and validate them."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evofit.io.header import NUMBER_PATTERN, VALUE_PATTERN, Header
from evofit.io.records import HEAD_ROW_COUNT, LAYOUT_HINT, RecordReader, find_blank_rows, get_row
from evofit.tables.cells import is_placeholder
from evofit.tables.frames import normalize_name
from evofit.utils.arrays import Array

_NOTE_MARK = re.compile(r"[^\w\s]|_|[^\W\d][^:]*(:\s|:$|：)")  # a leading symbol, or "Label: "
_DATE_START = re.compile(r"\d+([-/:]|\.\d\d?\.)\d")
_REFERENCE_ROW_COUNT = 20  # the data rows that a possible note is compared with
_MAX_SUSPECT_FRACTION = 0.05  # ragged rows this rare may have lost or gained a cell


class RowFilter:
    """One pass over the records below the header.

    With `preserve_rows`, a row of empty cells is data, so that results align with the file.
    """

    def __init__(self, reader: RecordReader, header: Header, *, preserve_rows: bool) -> None:
        self._reader, self._header, self._preserve_rows = reader, header, preserve_rows
        named_columns = [j for j, name in enumerate(header.names or []) if name]
        self._named_width = named_columns[-1] + 1 if named_columns else header.width
        self._min_length: int | None = None  # of the data rows so far
        first_rows = [row for row in reader.head[header.start :][:10] if any(row[1:])]
        self._are_marks_data = any(_NOTE_MARK.match(row[0]) for row in first_rows)  # as in #1042
        self._date_columns = {
            j for row in first_rows for j, cell in enumerate(row) if _DATE_START.match(cell)
        }
        self._first_line_and_count: dict[str, tuple[int, int]] = {}

    @property
    def notes(self) -> list[str]:
        position = self._reader.position_name
        return [
            f"{message}: {position} {line}{f' and {count - 1:,} more' * (count > 1)}."
            for message, (line, count) in self._first_line_and_count.items()
        ]

    def _add_note(self, message: str, block: pa.Table, mask: Array) -> None:
        if mask.any():
            line = block["line"][int(mask.argmax())].as_py()
            line, count = self._first_line_and_count.get(message, (line, 0))
            self._first_line_and_count[message] = line, count + int(mask.sum())

    def iterate_blocks(self) -> Iterator[pa.Table]:
        header, pending = self._header, None
        if header.start >= len(self._reader.head):
            return
        for block in self._reader.iterate_blocks(header.start, header.width, header.value_columns):
            if pending is not None:
                # The last rows are held back: the next block may show them to be titles or notes.
                ready_count = max(self._find_content_end(pending) - HEAD_ROW_COUNT, 0)
                yield self._select_data(pending.slice(0, ready_count))
                block = pa.concat_tables([pending.slice(ready_count), block])
            pending = self._drop_repeated_headers(block)
        if pending is not None:
            yield self._select_data(self._drop_footer(pending))

    def _find_content_end(self, block: pa.Table) -> int:
        """Return the index after the last record that is not blank."""
        filled = np.flatnonzero(~find_blank_rows(block, range(self._header.width)))
        return int(filled[-1]) + 1 if len(filled) else 0

    def _drop_repeated_headers(self, block: pa.Table) -> pa.Table:
        """Drop the headers, titles and footers between the parts of a concatenated file."""
        header, indices = self._header, self._find_repeated_headers(block)
        if not indices:
            return block
        is_dropped = np.zeros(len(block), bool)
        for index in indices:
            for i, written in enumerate(header.rows, index - header.name_row):
                if 0 <= i < len(block):
                    is_equal = _drop_empty(get_row(block, i)) == _drop_empty(written)
                    is_dropped[i] = i == index or is_equal
            top = index - int(is_dropped[max(index - header.name_row, 0) : index].sum())
            for title in reversed(header.titles):
                above = max(top - HEAD_ROW_COUNT, 0)
                i = above + self._find_content_end(block.slice(above, top - above)) - 1
                if i < 0 or (self._is_data(block, i) and get_row(block, i)[0] != title[0]):
                    break
                top = i
            is_dropped[self._find_footer(block, top) : index] = True
        message = "Skipped a repeat of the header or titles"
        self._add_note(message, block, is_dropped & _has_cells(block))
        return block.filter(~is_dropped)

    def _find_repeated_headers(self, block: pa.Table) -> list[int]:
        header = self._header
        names = header.rows[header.name_row] if header.rows else []
        columns = [j for j, name in enumerate(names) if name and not NUMBER_PATTERN.fullmatch(name)]
        if not columns or header.width == 1:
            return []
        probe = next((j for j in columns if j in header.value_columns), columns[0])
        cells = pc.utf8_lower(pc.utf8_trim(block.column(probe), " \ufeff"))
        is_name = pc.is_in(cells, pa.array([name.lower() for name in names if name]))
        keys, is_ordered_by_index = [normalize_name(name) for name in _drop_empty(names)], {}
        for i in np.flatnonzero(is_name.to_numpy()).tolist():
            row = [normalize_name(cell) for cell in _drop_empty(get_row(block, i))]
            if sorted(row) == sorted(keys):
                is_ordered_by_index[i] = row == keys
        # A name cannot be a value among numbers. Elsewhere it is one if it recurs in its column.
        if is_ordered_by_index and probe not in header.value_columns:
            counts = (pc.sum(pc.equal(block.column(j), names[j])).as_py() or 0 for j in columns)
            if max(counts) > len(is_ordered_by_index):
                return []
        for i, is_ordered in is_ordered_by_index.items():
            if not is_ordered:
                problem = "repeats the header in another order. Give the parts one column order."
                raise self._reader.make_parse_error(block["line"][i].as_py(), problem)
        return list(is_ordered_by_index)

    def _is_marked(self, cell: str) -> bool:
        is_value = 0 in self._header.value_columns and NUMBER_PATTERN.fullmatch(cell.strip("$€£()"))
        return bool(_NOTE_MARK.match(cell)) and not is_value and not self._are_marks_data

    def _match_values(self, row: list[str]) -> list[bool]:
        """Return whether each filled cell in a value column is a number or date, as its column."""
        return [
            bool(VALUE_PATTERN.match(row[j]))
            and (j in self._date_columns or not _DATE_START.match(row[j]))
            for j in self._header.value_columns
            if not is_placeholder(row[j])
        ]

    def _is_data(self, block: pa.Table, index: int) -> bool:
        """Return whether a record fits the table well enough that it cannot be part of a note."""
        row, length = get_row(block, index), block["length"][index].as_py()
        if not self._header.value_columns and len(row) == 1:
            return True
        if self._is_marked(row[0]) or block["overflows"][index].as_py():
            return False
        if not self._header.value_columns:
            return len(_drop_empty(row)) > 1
        matches = self._match_values(row)
        is_aligned = length >= self._named_width or all(matches)
        return any(matches) and is_aligned and 2 * length > self._named_width

    def _list_note_traits(self, block: pa.Table, index: int) -> set[str]:
        """Return the ways in which a record resembles a note."""
        row, length = get_row(block, index), block["length"][index].as_py()
        text = next(filter(None, row), "")
        word_count = len(text.split()) if any(map(str.isalpha, text)) else 0
        follows_blank = len(row) > 1 and index > 0 and not any(get_row(block, index - 1))
        is_alone = len(row) > 1 and len(_drop_empty(row)) == 1 and not VALUE_PATTERN.match(text)
        traits = {
            "marked": self._is_marked(text) or bool(re.fullmatch(r"[\W_]{3,}", text)),
            "ragged": not self._named_width <= length <= len(row),
            "separated": follows_blank,
            "alone": is_alone,
            "phrase": word_count >= 3,
            "sentence": word_count >= 6,
            "mistyped": set(self._match_values(row)) == {False},
        }
        return {trait for trait, is_present in traits.items() if is_present and text}

    def _find_footer(self, block: pa.Table, end: int) -> int:
        """Return the index of the first note among the records before `end`, or else `end`.

        A footer follows the last data row, and begins with a record that has two traits of a note
        which the data rows lack.
        """
        start = end
        while start > max(end - HEAD_ROW_COUNT, 0) and not self._is_data(block, start - 1):
            start -= 1
        if start in (0, end):
            return end
        reference = range(max(start - _REFERENCE_ROW_COUNT, 0), start)
        data_traits = set().union(*(self._list_note_traits(block, i) for i in reference))
        if "phrase" in data_traits:  # the first column is free text
            data_traits |= {"marked", "sentence"}
        heading = None  # a lone cell directly above a note, such as "Notes", belongs to it
        for i in range(start, end):
            traits = self._list_note_traits(block, i) - data_traits
            if block["line"][i].as_py() == self._reader.unterminated_line:
                traits -= {"ragged"} if traits <= {"ragged", "alone"} else set()  # truncated
            if len(traits) >= 2:
                return i if heading is None else heading
            heading = i if "alone" in traits else None
        return end

    def _drop_footer(self, block: pa.Table) -> pa.Table:
        """Drop the notes and the blank rows at the end of the last block."""
        content_end, indices = self._find_content_end(block), np.arange(len(block))
        footer_start, has_cells = self._find_footer(block, content_end), _has_cells(block)
        if footer_start < content_end:
            is_filled = ~find_blank_rows(block, range(self._header.width))
            is_note = (indices >= footer_start) & is_filled
            self._add_note("Skipped notes under the table", block, is_note)
            return block.slice(0, self._find_content_end(block.slice(0, footer_start)))
        is_padding = (indices >= content_end) & has_cells
        # Spreadsheets leave runs of bare delimiters under a table. A single such row is a record.
        if content_end and is_padding.sum() > 1 and self._header.width > 1:
            self._add_note("Skipped empty rows under the table", block, is_padding)
            return block.slice(0, content_end)
        return block.slice(0, int(np.flatnonzero(has_cells).max(initial=-1)) + 1)

    def _select_data(self, block: pa.Table) -> pa.Table:
        is_blank = find_blank_rows(block, range(self._header.width))
        self._check_lengths(block, is_blank)
        # In a table of one column, a blank line is a missing value.
        is_record = _has_cells(block) | (self._header.width == 1)
        message = "Skipped a row with no values"
        if self._preserve_rows:
            message = "Kept a row with no values, so that results align"
        self._add_note(message, block, is_blank & is_record)
        is_kept = is_record if self._preserve_rows else ~is_blank
        return block if is_kept.all() else block.filter(is_kept)

    def _check_lengths(self, block: pa.Table, is_blank: Array) -> None:
        header, lengths = self._header, block["length"].to_numpy()
        name_count = len(header.rows[header.name_row]) if header.rows else header.width
        is_long = ~find_blank_rows(block, range(name_count, header.width))
        if (is_long := is_long | block["overflows"].to_numpy()).any():
            remedy = f"Quote cells that contain the delimiter, or delete that row. {LAYOUT_HINT}"
            raise self._make_length_error(block, int(is_long.argmax()), "", remedy)
        is_short = ~is_blank & (lengths < self._named_width)
        ragged = np.flatnonzero(is_short | (~is_blank & (lengths > header.width))).tolist()
        for i in ragged if len(ragged) <= max(2, _MAX_SUSPECT_FRACTION * len(block)) else ():
            if self._is_misaligned(get_row(block, i)):
                raise self._make_length_error(block, i, ", and they do not fit their columns")
        is_unterminated = block["line"].to_numpy() == self._reader.unterminated_line
        if len(complete_lengths := lengths[~is_blank & ~is_unterminated]):
            self._min_length = int(complete_lengths.min(initial=self._min_length or lengths.max()))
        is_truncated = is_unterminated & is_short & (lengths < (self._min_length or 0))
        if is_truncated.any():
            reason = ", so the file seems to be truncated"
            raise self._make_length_error(block, int(is_truncated.argmax()), reason)
        self._add_note("Took the last cells of a short row to be empty", block, is_short)

    def _is_misaligned(self, row: list[str]) -> bool:
        """Return whether `row` has text in a numeric column, or a number in a text column."""
        values = [row[j] for j in self._header.value_columns if not is_placeholder(row[j])]
        has_text = any(not re.search(r"\d", cell) for cell in values)
        return has_text or any(NUMBER_PATTERN.fullmatch(row[j]) for j in self._header.text_columns)

    def _make_length_error(
        self, block: pa.Table, index: int, reason: str, remedy: str = "Correct or delete that row."
    ) -> Exception:
        length = block["length"][index].as_py()
        return self._reader.make_parse_error(
            block["line"][index].as_py(),
            f"has {length} cell{'s' * (length > 1)} where the table has {self._named_width}"
            f"{reason}: {','.join(get_row(block, index)[:length])!r:.80}. {remedy}",
        )


def _has_cells(block: pa.Table) -> Array:
    """Return a mask of the records that are more than a blank line."""
    return np.asarray(block["length"].to_numpy() > 0)


def _drop_empty(row: list[str]) -> list[str]:
    return [cell for cell in row if cell]
