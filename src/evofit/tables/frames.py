"""Convert the user's table to a pandas frame, and find its columns by name."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_list_like

from evofit.tables.cells import MAX_EXACT_INTEGER
from evofit.tables.limits import check_memory, check_shape
from evofit.utils.errors import EvofitError, suggest_name

# By default Arrow converts integers with nulls to floats, which rounds long ones.
NULLABLE_INTEGER_DTYPES = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
# Marks the column labels of a converted array, which the user did not choose.
POSITIONAL_AXIS_NAME = "position"


class LayoutError(EvofitError):
    """An error that a misread header may cause, such as an absent or repeated column."""


class ParseOptions(NamedTuple):
    """What is known of a table's number and date formats, beyond its cells."""

    decimal_separator: str | None = None  # from --decimal
    day_first: bool | None = None  # from --dates
    source: str = "the table"  # its name in messages
    # Inferred from the whole file, for the columns that have no convention of their own.
    default_separator: str | None = None
    default_day_first: bool | None = None
    # The labels of text columns in which the file had typed numbers, or typed durations.
    literal_columns: frozenset[Hashable] = frozenset()
    duration_columns: frozenset[Hashable] = frozenset()


DEFAULT_PARSE_OPTIONS = ParseOptions()


@dataclass
class FileTable:
    """A file's cells, their parse options, and notes for the user. Estimators take it as `X`."""

    frame: pd.DataFrame
    options: ParseOptions = DEFAULT_PARSE_OPTIONS
    notes: list[str] = field(default_factory=list)
    load_seconds: float = 0.0  # spent on imports and reading; it counts towards `time_budget`

    def __len__(self) -> int:
        return len(self.frame)


def get_parse_options(table: object) -> ParseOptions:
    return table.options if isinstance(table, FileTable) else DEFAULT_PARSE_OPTIONS


def to_frame(table: Any) -> pd.DataFrame:
    """Convert any supported table to pandas, and check its shape."""
    if isinstance(table, FileTable):
        table = table.frame
    if hasattr(table, "collect_schema") and hasattr(table, "collect"):  # a lazy polars frame
        table = table.collect()
    if type(table).__module__.startswith(("polars.dataframe", "pyarrow")):
        table = table.to_pandas(types_mapper=NULLABLE_INTEGER_DTYPES.get)
    elif hasattr(table, "to_pandas"):
        table = table.to_pandas()
    if not isinstance(table, pd.DataFrame):
        table = _convert_container(table)
    check_shape(*table.shape)
    if not table.shape[1]:
        raise EvofitError(
            f"The table has 0 feature(s) (shape={table.shape}) while a minimum of 1 is required."
        )
    return table


def _convert_container(table: Any) -> pd.DataFrame:
    if hasattr(table, "toarray"):  # before Mapping, because SciPy's DOK matrix is a dict
        row_count, column_count = table.shape[0], table.shape[-1]
        check_shape(row_count, column_count)
        # Three float64 copies exist during encoding.
        check_memory(24 * row_count * column_count, "Making this sparse matrix dense")
        table = table.toarray()
    if isinstance(table, pd.Series) and not _is_column(table):
        return _convert_rows([table.to_dict()]).set_axis(table.index, axis=1)
    if isinstance(table, Mapping):
        has_columns = all(map(is_list_like, table.values()))
        return _convert_columns(table) if has_columns else _convert_rows([table])
    if isinstance(table, list) and table and isinstance(table[0], Mapping):
        return _convert_rows(table)
    return _convert_array(table)


def _is_column(cells: pd.Series) -> bool:
    """Tell a frame's column (a string name, a numeric or date index) from one of its rows."""
    return isinstance(cells.name, str) and cells.index.dtype.kind in "iuM"


def _convert_rows(rows: list[Any]) -> pd.DataFrame:
    return _infer_dtypes(pd.DataFrame(rows, dtype=object))


def _infer_dtypes(objects: pd.DataFrame) -> pd.DataFrame:
    """Apply `infer_objects`, except where a null would round long integers to floats."""
    frame = objects.infer_objects()
    for j, dtype in enumerate(frame.dtypes if len(frame) > 1 else ()):
        if dtype.kind == "f" and frame.iloc[:, j].abs().max() >= MAX_EXACT_INTEGER:
            frame.isetitem(j, objects.iloc[:, j])
    return frame


def _convert_columns(columns: Mapping[Any, Any]) -> pd.DataFrame:
    if len(lengths := {len(cells) for cells in columns.values()}) > 1:
        raise EvofitError(f"The columns of a dict must have equal lengths; got {sorted(lengths)}.")
    return pd.DataFrame(dict(columns))


def _convert_array(table: Any) -> pd.DataFrame:
    array = np.asarray(table)
    kind, is_list = array.dtype.kind, isinstance(table, list)
    if is_list and (kind == "U" or (kind == "f" and (array > MAX_EXACT_INTEGER).any())):
        array = np.array(table, object)  # the common dtype has altered some cells
    if array.ndim != 2:
        raise EvofitError(
            f"Expected a 2D table, got {array.ndim}D input of shape {array.shape}. Reshape your "
            "data with reshape(-1, 1) for one column, or reshape(1, -1) for one row."
        )
    labels = pd.RangeIndex(array.shape[1], name=POSITIONAL_AXIS_NAME)
    if array.dtype == object:
        return _infer_dtypes(pd.DataFrame(array, columns=labels, dtype=object))
    return pd.DataFrame(array, columns=labels, copy=False)


def get_column_names(frame: pd.DataFrame) -> list[str] | None:
    """Return the unique column names, or None if the labels are 0, 1, 2, ..."""
    labels = frame.columns.tolist()
    if labels == list(range(len(labels))):
        return None
    names = [str(label) for label in labels]
    _check_unique(names, names)
    return names


def _check_unique(requested_names: Sequence[str], names: Sequence[str]) -> None:
    counts = Counter(names)
    for name in requested_names:
        if counts[name] > 1:
            raise LayoutError(
                f"{counts[name]} columns are called {name!r}. Give each its own name."
            )


def normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_columns(requested_names: Sequence[str], names: Sequence[str], source: str) -> list[int]:
    """Return each requested name's index in `names`, matched exactly or by `normalize_name`."""
    indices = {name: j for j, name in enumerate(names)}
    if len(indices) < len(names):
        _check_unique(requested_names, names)
    requested, by_key = set(requested_names), defaultdict(list)
    other_names = [name for name in names if name not in requested]
    for name in other_names:
        by_key[normalize_name(name)].append(name)
    for name in requested_names:
        if name not in indices:
            matches = by_key[normalize_name(name)]
            _check_unique(matches, matches)
            if len(matches) != 1:
                hint = (
                    suggest_name(name, other_names, "The other columns are") if other_names else ""
                )
                error_class = EvofitError if "Did you mean" in hint else LayoutError
                raise error_class(f"No column {name!r} in {source}. {hint}".strip())
            indices[name] = indices[matches[0]]
    return [indices[name] for name in requested_names]
