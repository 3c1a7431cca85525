"""Find the rows that are sums of the rows above them. Labels are ignored: Total is also a brand.

Totals partition a column: the last is the sum of a section, the row above that section is again
a total, and so on to the first row. Such a chain is accepted if chance is unlikely to produce it.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import compress

import numpy as np
import pandas as pd
import pyarrow as pa

from evofit.io.records import get_row, get_width
from evofit.tables.cells import STRING_DTYPE, cast_to_float
from evofit.tables.frames import ParseOptions
from evofit.tables.number_inference import infer_number_column
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError

_AMOUNT = re.compile(r"(?![A-Z]\d+$)\D{0,5}\d+([.,'\s]\d{2,3}\b)*([.,]\d*)?([eE].?\d+)?\D{0,5}")
_DOTTED_DATE = re.compile(r"\d+\.\d\d?\.\d+")
_MAX_COLUMNS = 8
_TAIL_LENGTH = 1000  # a longer column is parsed only if this many last rows suggest a total
# The last total is among this many last rows, or among this many largest values.
_END_COUNT, _PEAK_COUNT = 5, 3
_MAX_RELATIVE_ERROR = 1e-3  # cells may show fewer digits than were summed
_MAX_CHANCE, _MIN_TERMS = 1e-4, 3


def find_total_rows(
    last_block: pa.Table, iterate_blocks: Callable[[], Iterable[pa.Table]], options: ParseOptions
) -> Array:
    """Return the indices of the totals, counted from the end: -1 is the last row.

    `iterate_blocks` yields all the rows. It is called only if `last_block` may end in a total.
    """
    tail = last_block.slice(max(len(last_block) - _TAIL_LENGTH, 0))
    ends = range(-1, -min(_END_COUNT, len(tail) - 2) - 1, -1)
    rows = [get_row(tail, end) for end in ends]
    is_sparse = _find_sparse_rows(tail)
    columns = [j for row in rows for j in range(len(row))[::-1] if _is_amount(row[j][:50])]
    columns = list(dict.fromkeys(columns))[:_MAX_COLUMNS]
    if len(tail) == _TAIL_LENGTH and not is_sparse[-1]:
        columns = [j for j in columns if _may_have_total(_parse_column(tail, j, options))]
    if not columns:
        return np.zeros(0, int)
    parsed = [[_parse_column(block, j, options) for j in columns] for block in iterate_blocks()]
    chances: dict[tuple[int, ...], list[float]] = {}
    for values in map(np.concatenate, zip(*parsed, strict=True)):
        recent = values[-len(tail) :]
        step, is_unsigned = _find_step(recent), values.min() >= 0
        for end in {*ends, *(np.argsort(np.abs(recent))[-_PEAK_COUNT:] - len(recent)).tolist()}:
            if is_unsigned and end > -len(values) and 1.01 * values[end] < values[end - 1]:
                continue  # a sum is at least its last term
            indices, chance, _ = _trace_totals(values[: len(values) + end + 1], step)
            if chance < 1:
                chance *= 1 if end == -1 else len(recent)  # any row might have been the last total
                chances.setdefault(tuple(i - len(values) for i in indices), []).append(chance)
    for chain in sorted(chances, key=len, reverse=True):
        # Columns may be proportional, so their agreement is not independent evidence.
        chance = min(chances[chain]) * 0.1 ** (len(chances[chain]) - 1)
        if np.mean([is_sparse[i] for i in chain if i >= -len(tail)]) > 0.5:
            chance *= 0.01
        if chance < _MAX_CHANCE:
            # Sparse rows that end the table after a total are summaries, such as an average.
            summaries = [i for i in ends if -_END_COUNT <= chain[0] < i and is_sparse[i]]
            return np.sort([*chain, *summaries])
    return np.zeros(0, int)


def _is_amount(cell: str) -> bool:
    return bool(_AMOUNT.fullmatch(cell)) and not _DOTTED_DATE.fullmatch(cell)


def _find_sparse_rows(block: pa.Table) -> Array:
    """Return a mask of the rows that are empty in a column which most rows fill."""
    is_sparse = np.zeros(len(block), bool)
    for cells in block.columns[: get_width(block)]:
        if 0 < cells.null_count <= max(_END_COUNT, len(block) / 4):
            is_sparse |= cells.is_null().to_numpy()
    return is_sparse


def _parse_column(block: pa.Table, index: int, options: ParseOptions) -> Array:
    """Return a column's numbers, with 0 for any other cell."""
    cells = pd.Series(block.column(index), dtype=STRING_DTYPE)
    values = cast_to_float(cells, options.default_separator or ".")
    with suppress(EvofitError):  # an ambiguous column is reported only if it is used
        if values is None and (numeric := infer_number_column("", cells, options)):
            values = numeric[1]
    return np.zeros(len(block)) if values is None else np.where(np.abs(values) < 1e100, values, 0.0)


def _may_have_total(tail: Array) -> bool:
    is_dominant = np.abs(tail[-_END_COUNT:]).max() > 2 * np.abs(tail[:-_END_COUNT]).max()
    return bool(is_dominant) or _trace_totals(tail, _find_step(tail))[2] < len(tail) / 2


def _find_step(values: Array) -> float:
    """Return the unit of the last digit that the values show, such as 0.01."""
    scaled = values[:, None] * 10.0 ** np.arange(7)
    is_integer = (np.abs(scaled - scaled.round()) <= 1e-3).all(axis=0)
    return float(10.0 ** -np.append(is_integer, True).argmax())


def _trace_totals(values: Array, step: float) -> tuple[list[int], float, int]:
    """Follow the chain of totals upwards from the last of `values`.

    Returns:
        The totals' indices, an estimate of the probability of such a chain by chance, and the
        index of the first row that they cover, which is 0 if the chain is complete.
    """
    sums, sample = np.concatenate([[0.0], np.cumsum(values)]), values[-_TAIL_LENGTH:]
    chain: list[int] = []
    sections: dict[float, tuple[int, Array]] = {}  # of two or more terms, by their total
    row = len(values) - 1
    while row > 0 and values[row] and len(chain) <= 3 * len(sections) + 10:
        start = _find_section(sums, row, values[row], step)
        # Subtotals, and their own subtotals, double or triple the sum above a higher total.
        above = (_find_section(sums, row - 1, k * values[row - 1], step) for k in (1, 2))
        wider = (_find_section(sums, row, k * values[row], step, start is not None) for k in (2, 3))
        if start != 0 and any(x is not None for x in wider) and any(x is not None for x in above):
            start = row
        if start is None:
            break
        if len(terms := values[start:row][values[start:row] != 0]) > 1:
            sections[values[row]] = start, terms
        chain.append(row)
        row = start - 1
        while row >= 0 and not values[row]:
            row -= 1
    if row >= 0:
        return chain, 1.0, row + 1
    # Repeated rows, cycles such as 1, 2, 3, and powers of two are sums, but not totals.
    is_doubling = len(values) > 3 and np.allclose(values[-2:], 2 * values[-3:-1], 0, step)
    is_short = np.count_nonzero(values) - len(chain) < _MIN_TERMS
    if is_doubling or is_short or len(chain) > 2 * len(sections) + 1:
        return chain, 1.0, 0
    # Round numbers, and the values that the data rows have too, match by chance more often.
    spacing = step * np.gcd.reduce((sample / step).clip(-1e18, 1e18).round().astype(np.int64))
    is_novel = ~np.isin([*sections], np.delete(values, chain))
    chances = [
        _estimate_chance(x, *sections[x], step, spacing) for x in compress(sections, is_novel)
    ]
    return chain, float(np.prod(chances)), 0


def _estimate_chance(total: float, start: int, terms: Array, step: float, spacing: float) -> float:
    """Estimate the probability that a multiple of `spacing` equals the sum of rows above it."""
    error = spacing + 2 * float(_compute_tolerance(total, len(terms), step))
    if start:  # any first row would do, and a signed sum passes the same value many times
        crossing_count = np.sqrt(start + len(terms)) if terms.min() < 0 < terms.max() else 1
        return min(1.0, float(crossing_count * error / np.abs(terms).mean()))
    # Even with a Pareto tail, few rows are several times the largest of the others.
    ratio = abs(total) / np.abs(terms).max()
    rarity = len(terms) * ratio if ratio > 1 else 1
    return min(1.0, float(error / max(abs(total), float(np.linalg.norm(terms))) / rarity))


def _compute_tolerance(total: float, term_count: Array | int, step: float) -> Array:
    """Return the largest error that rounding the terms to multiples of `step` can explain."""
    rounding = np.minimum(step * (1 + np.sqrt(term_count)), _MAX_RELATIVE_ERROR * abs(total))
    return np.asarray(rounding + 1e-9 * abs(total))


def _find_section(
    sums: Array, row: int, total: float, step: float, from_top: bool = False
) -> int | None:
    """Return the `start` for which the rows from `start` to `row` - 1 sum to `total`, or None."""
    if abs(sums[row] - total) <= _compute_tolerance(total, row, step):
        return 0
    for window in () if from_top or not row else (64, 4096, row):
        starts = np.arange(row - 1, max(row - window, 0) - 1, -1)
        errors = np.abs(sums[row] - sums[starts] - total)
        if errors.min() <= _compute_tolerance(total, row - starts[errors.argmin()], step):
            return int(starts[errors.argmin()])
        if window >= row:
            break
    return None
