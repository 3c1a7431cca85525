"""Check a whole file against a model's columns, before any of its chunks is predicted."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evofit.tables.cells import count_unparsed, describe_unparsed
from evofit.tables.columns import Column, DateColumn, NumberColumn
from evofit.tables.conventions import (
    DATE_ORDER,
    DECIMAL_SEPARATOR,
    MIN_EVIDENCE_AT_PREDICT,
    Convention,
    Evidence,
)
from evofit.tables.frames import ParseOptions, normalize_name

type IterateChunks = Callable[[], Iterable[pd.DataFrame]]


def resolve_parse_options(
    iterate_chunks: IterateChunks, columns: Sequence[Column], options: ParseOptions
) -> ParseOptions:
    """Return `options` with defaults for the columns that learned no convention.

    Raises:
        EvofitError: if a cell contradicts a convention on which another cell's value depends.
    """
    numbers: dict[Hashable, Evidence[str]] = {}
    dates: dict[Hashable, Evidence[bool]] = {}
    dotted_dates: dict[Hashable, Evidence[bool]] = {}
    separators: dict[Hashable, str | None] = {}
    orders: dict[Hashable, bool | None] = {}
    by_label: dict[Hashable, Column] = {}
    for chunk in iterate_chunks():
        by_label = by_label or _match_text_columns(columns, chunk)
        for label, column in by_label.items():
            cells = pa.array(chunk[label].array)
            if isinstance(column, NumberColumn) and not options.decimal_separator:
                separators[label] = column.decimal_separator
                # Only the other separator can contradict, and most files do not contain it.
                other = (
                    "." if (column.decimal_separator or options.default_separator) == "," else ","
                )
                if pc.any(pc.match_substring(cells, other)).as_py():
                    _add_evidence(numbers, label, DECIMAL_SEPARATOR, cells, options)
            elif isinstance(column, DateColumn) and options.day_first is None:
                orders[label] = column.day_first
                if not column.is_dotted:  # then dates with dots are day-first
                    has_dots = pc.match_substring_regex(cells, r"^\s*\d+\.")
                    _add_evidence(dotted_dates, label, DATE_ORDER, cells.filter(has_dots), options)
                    cells = cells.filter(pc.invert(has_dots))
                _add_evidence(dates, label, DATE_ORDER, cells, options)
    _resolve_default(dotted_dates, dict.fromkeys(dotted_dates, True), None)
    if _may_contradict(numbers, separators, options.default_separator):
        numbers = {}
        for chunk in iterate_chunks():
            for label in separators:
                cells = pa.array(chunk[label].array)
                _add_evidence(numbers, label, DECIMAL_SEPARATOR, cells, options)
    return options._replace(
        default_separator=_resolve_default(numbers, separators, options.default_separator),
        default_day_first=_resolve_default(dates, orders, None),
    )


class UnparsedCellCounter:
    """Counts the cells that become missing values in the columns that allow unparsed text."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = [c for c in columns if getattr(c, "allows_unparsed", False)]
        self._counts: dict[tuple[Hashable, str], Counter[str]] = defaultdict(Counter)

    def add_chunk(self, chunk: pd.DataFrame, options: ParseOptions) -> None:
        for label, column in _match_text_columns(self._columns, chunk).items():
            assert isinstance(column, NumberColumn | DateColumn)
            is_null = pd.isna(column.parse(chunk[label], options))
            self._counts[label, column.STORED_NAME] += count_unparsed(chunk[label], is_null)

    def format_notes(self) -> list[str]:
        return [
            f"Column {label!r}: {describe_unparsed(counts, type_name)}."
            for (label, type_name), counts in self._counts.items()
            if counts
        ]


def _match_text_columns(columns: Sequence[Column], chunk: pd.DataFrame) -> dict[Hashable, Column]:
    """Return the `columns` that are text in `chunk`, by label. Unnamed ones are x0, x1, ..."""
    labels = chunk.columns.tolist()
    indices = {f"x{j}": j for j in range(len(labels))}
    indices |= {normalize_name(str(label)): j for j, label in enumerate(labels)}
    indices |= {str(label): j for j, label in enumerate(labels)}
    is_usable = ~chunk.columns.duplicated(keep=False)
    is_usable &= [isinstance(dtype, pd.StringDtype) for dtype in chunk.dtypes]
    matches = ((indices.get(c.name, indices.get(normalize_name(c.name))), c) for c in columns)
    return {labels[j]: column for j, column in matches if j is not None and is_usable[j]}


def _add_evidence[Choice](
    evidence: dict[Hashable, Evidence[Choice]],
    label: Hashable,
    convention: Convention[Choice],
    cells: pa.Array,
    options: ParseOptions,
) -> None:
    if label in options.literal_columns:  # typed numbers follow no convention
        cells = cells.filter(pc.invert(pc.match_substring_regex(cells, r"^-?\d+\.\d+(e.\d+)?$")))
    evidence[label] = evidence.get(label, Evidence(convention)) + convention.collect_evidence(cells)


def _may_contradict(
    evidence: Mapping[Hashable, Evidence[str]],
    learned: Mapping[Hashable, str | None],
    default: str | None,
) -> bool:
    return any(
        column.counts[DECIMAL_SEPARATOR.get_other_choice(learned[label] or default or ".")]
        for label, column in evidence.items()
    )


def _resolve_default[Choice](
    evidence: Mapping[Hashable, Evidence[Choice]],
    learned: Mapping[Hashable, Choice | None],
    default: Choice | None,
) -> Choice | None:
    """Return the choice for columns that learned none, after checking every column's choice."""
    if not evidence:
        return default
    convention = next(iter(evidence.values())).convention
    unlearned = (column for label, column in evidence.items() if learned[label] is None)
    inferred = sum(unlearned, Evidence(convention)).infer_choice(MIN_EVIDENCE_AT_PREDICT)
    default = default if inferred is None else inferred
    choices = {label: default if learned[label] is None else learned[label] for label in evidence}
    # A contradiction in one column casts doubt on all the columns with the same choice.
    ambiguous = {choices[x]: e.examples[None] for x, e in evidence.items() if e.counts[None]}
    for label, column in evidence.items():
        if (choice := choices[label]) is None:
            if column.counts[None] and len(column.examples) > 1:
                column.check_choice(None, str(label))
        elif choice in ambiguous and column.counts[convention.get_other_choice(choice)]:
            example = column.examples.get(None, ambiguous[choice])
            raise column.make_contradiction_error(choice, str(label), example)
    return default
