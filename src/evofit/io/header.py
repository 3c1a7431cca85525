"""Find the column names among the first records of a file."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from itertools import accumulate, pairwise

from evofit.tables.cells import is_placeholder
from evofit.tables.frames import normalize_name

NUMBER_PATTERN = re.compile(r"[-+]?(?=[.,]*\d)[\d.,]+([eE][-+]?\d+)?")
VALUE_PATTERN = re.compile(r"[^\w\[]{0,3}\d")  # the start of a number or a date, in any notation

_MAX_SAMPLED_COLUMNS = 500
_MAX_HEADER_CANDIDATES = 30
_GENERATED_NAME = re.compile(r"column_\d+")
_YEAR = re.compile(r"(19|20)\d\d")
_BRACKETED = re.compile(r"\[.*\]|\(\D.*\)")

type Rows = list[list[str]]


@dataclass
class Header:
    start: int  # the index of the first record below the header
    width: int
    names: list[str] | None  # None if the file has no header
    titles: Rows  # the records above the header
    rows: Rows = field(default_factory=list)  # the header's records, as written
    name_row: int = 0  # the index in `rows` of the record with the names
    has_units: bool = False
    value_columns: list[int] = field(default_factory=list)  # mostly numbers or dates
    text_columns: list[int] = field(default_factory=list)  # no numbers


@lru_cache(maxsize=1)
def _normalize_names(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(normalize_name, names))


def count_matching_names(row: Sequence[str], expected_names: Sequence[str]) -> int:
    if not expected_names:
        return 0
    return len(_normalize_names(tuple(expected_names)).intersection(map(normalize_name, row)))


def find_name_row(rows: Iterable[Sequence[str]], expected_names: Sequence[str]) -> tuple[int, int]:
    """Return the index of the first row with the most `expected_names`, and their count."""
    best_index, best_count = 0, 0
    for index, row in enumerate(rows):
        if (count := count_matching_names(row, expected_names)) > best_count:
            best_index, best_count = index, count
        if best_count == len(expected_names):
            break
    return best_index, best_count


def find_header(
    head: Rows,
    expected_names: Sequence[str],
    *,
    preserve_rows: bool,
    starts_at_top: bool,
    row_count: int | None,
) -> Header:
    """Locate the header in the first records of a file.

    Args:
        preserve_rows: whether a row that may be data must not be taken for part of the header.
        starts_at_top: whether the first record that is not blank belongs to the table.
        row_count: the number of header rows, or None to detect it.
    """
    lengths = Counter(len(row) for row in head if any(row))
    modal_length = max(lengths, key=lambda length: (lengths[length] * min(length, 3), length))
    if starts_at_top:
        top = next(i for i, row in enumerate(head) if any(row))
    else:
        top = _find_top_row(head, modal_length, expected_names)
    width = max(modal_length, *map(len, head[top : top + (row_count or 1)]))
    rows = [(row + [""] * width)[:width] for row in head]
    expects_none = bool(expected_names) and all(map(_GENERATED_NAME.fullmatch, expected_names))
    if row_count is None and not count_matching_names(rows[top], expected_names):
        row_count = 0 if expects_none or _is_data_row(rows[top], rows[top + 1 :]) else None
    if row_count == 0:
        while top and _may_be_data(head[top - 1], modal_length, expects_none):
            top -= 1  # sparse rows of data are not titles
        width = max([width] + [length for length, count in lengths.items() if count > 1])
        header = Header(top, width, None, [row for row in head[:top] if any(row)])
    elif row_count:
        own_rows = rows[top : top + row_count]
        candidates = _generate_namings(own_rows)
        names = max(candidates, key=lambda names: count_matching_names(names, expected_names))
        header = Header(top + row_count, width, names, [], own_rows, len(own_rows) - 1)
    else:
        header = _detect_header_rows(rows, top, expected_names, preserve_rows)
        header.rows[header.name_row] = head[top]
    body = [row for row in rows[header.start :] if any(row)]
    header.value_columns = _find_columns(body, VALUE_PATTERN)
    # One number is allowed, because it may be the very cell that is misaligned.
    header.text_columns = [
        j
        for j, cells in _enumerate_columns(body)
        if sum(map(bool, cells)) > 4 and sum(map(bool, map(NUMBER_PATTERN.fullmatch, cells))) < 2
    ]
    return header


def _find_top_row(head: Rows, modal_length: int, expected_names: Sequence[str]) -> int:
    """Return the row with the most expected names, or else the first that is nearly full."""
    filled = [sum(map(bool, row)) for row in head]
    half = max(filled) / 2
    candidates = [
        i
        for i, row in enumerate(head)
        if filled[i] > half or (len(row) == modal_length and not row[0] and row[-1])
    ][:_MAX_HEADER_CANDIDATES]
    index, name_count = find_name_row((head[i] for i in candidates), expected_names)
    if name_count:
        return candidates[index]
    return ([i for i in candidates if len(head[i]) >= modal_length - 1] or candidates)[0]


def _may_be_data(row: list[str], modal_length: int, allow_blank: bool) -> bool:
    has_number = any(map(NUMBER_PATTERN.fullmatch, row))
    return len(row) == modal_length and (has_number or (allow_blank and not any(row)))


def _is_data_row(row: list[str], below: Rows) -> bool:
    """Return whether `row` has numbers wherever `below` has, other than consecutive integers."""
    cells = [row[j] for j in _find_columns(below, NUMBER_PATTERN) if not is_placeholder(row[j])]
    if not cells or not all(map(NUMBER_PATTERN.fullmatch, cells)):
        return False
    are_integers = len(cells) > 2 and all(cell.isdecimal() and len(cell) < 20 for cell in cells)
    return not (are_integers and all(int(b) - int(a) == 1 for a, b in pairwise(cells)))


def _detect_header_rows(
    rows: Rows, top: int, expected_names: Sequence[str], preserve_rows: bool
) -> Header:
    """Extend the header at `top` by a row of groups above or names below, and a row of units."""
    first, last, names = top, top, rows[top]
    match_count = count_matching_names(names, expected_names)
    is_complete = preserve_rows and 0 < match_count == len(set(expected_names))
    if top and sum(map(bool, rows[top - 1])) > 1 and _disambiguates(rows[top - 1], names):
        joined = _join_names(rows[top - 1], names)
        if count_matching_names(joined, expected_names) >= match_count:
            first, names = top - 1, joined
    elif not is_complete and _is_second_name_row(names, rows[top + 1 :]):
        last, names = top + 1, _join_names(names, rows[top + 1])
    has_units = _is_unit_row(rows[last + 1 :], preserve_rows)
    start = last + 1 + has_units
    titles = [row for row in rows[:first] if any(row)]
    return Header(start, len(names), names, titles, rows[first:start], top - first, has_units)


def _disambiguates(other: list[str], names: list[str]) -> bool:
    """Return whether `other` has text in a column whose name is empty or repeated."""
    counts = Counter(names)
    return any(text and (not n or counts[n] > 1) for text, n in zip(other, names, strict=True))


def _is_second_name_row(names: list[str], rows: Rows) -> bool:
    if len(rows) < 2 or not _disambiguates(rows[0], names):
        return False
    if any(map(NUMBER_PATTERN.fullmatch, rows[0])):
        cells = set(rows[0]) - {""}
        return len(cells) > 1 and all(map(_YEAR.fullmatch, cells)) and not rows[0][0]
    labels = find_column_labels(rows)
    is_under_name = [bool(names[j]) and names.count(names[j]) == 1 for j in labels]
    return len(labels) > 1 and not all(is_under_name)


def _join_names(upper: list[str], lower: list[str]) -> list[str]:
    """Return the lower names, each after its group's name if it is repeated."""
    # A merged cell is written once, in its first column.
    groups: Iterator[str] = accumulate(upper, lambda left, name: name or left)
    counts = Counter(lower)
    return [
        f"{group} {name}".strip() if name and counts[name] > 1 else name or above
        for group, above, name in zip(groups, upper, lower, strict=True)
    ]


def _generate_namings(rows: Rows) -> Iterator[list[str]]:
    """Yield the ways to name columns from several header rows, the default first."""
    for end in range(len(rows), 0, -1):
        yield reduce(lambda lower, upper: _join_names(upper, lower), reversed(rows[:end]))
    yield [" ".join(filter(None, cells)) for cells in zip(*rows, strict=True)]


def _enumerate_columns(rows: Rows) -> Iterator[tuple[int, tuple[str, ...]]]:
    return enumerate(zip(*(row[:_MAX_SAMPLED_COLUMNS] for row in rows), strict=True))


def _find_columns(rows: Rows, pattern: re.Pattern[str]) -> list[int]:
    """Return the columns in which most cells, other than missing values, match `pattern`."""
    match = pattern.fullmatch if pattern is NUMBER_PATTERN else pattern.match
    indices = []
    for j, cells in _enumerate_columns(rows):
        others = [cell for cell in cells if not match(cell)]
        if len(cells) - len(others) > sum(not is_placeholder(cell) for cell in others):
            indices.append(j)
    return indices


def find_column_labels(rows: Rows) -> dict[int, str]:
    """Return the text that `rows[0]` has above numbers or dates, by column.

    The result is empty if that row also has a value, or if such a text recurs in its column.
    """
    first, below = rows[0], rows[1:]
    if sum(map(bool, map(VALUE_PATTERN.match, first))) > len(first) / 2:
        return {}
    columns = _find_columns(below, VALUE_PATTERN)
    labels = {j: first[j] for j in columns if not is_placeholder(first[j])}
    recurs = any(row[j] == label for row in below for j, label in labels.items())
    return {} if recurs or any(map(VALUE_PATTERN.match, labels.values())) else labels


def _is_unit_row(rows: Rows, preserve_rows: bool) -> bool:
    """Return whether `rows[0]` has labels above the numbers, and no value in any other column."""
    if len(rows) < 2 or not (labels := find_column_labels(rows)):
        return False
    cells = [cell for cell in rows[0][:_MAX_SAMPLED_COLUMNS] if not is_placeholder(cell)]
    if all(map(_BRACKETED.fullmatch, cells)):
        return True
    # Among numbers alone, one word such as "unknown" may be a row of missing values.
    is_one_word = len(set(cells)) == 1 and len(cells[0]) > 4
    has_text_column = len(_find_columns(rows[1:], VALUE_PATTERN)) < len(rows[0])
    may_be_data = preserve_rows and is_one_word and not has_text_column
    return len(cells) == len(labels) and not may_be_data
