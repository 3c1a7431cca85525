"""Read a subcommand's table, and select the columns that its options name."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from evofit.io.reader import read_table
from evofit.io.table_file import ReadOptions
from evofit.tables.frames import FileTable, ParseOptions, find_columns
from evofit.utils.errors import EvofitError


def read_input(path: Path, args: Namespace, expected_names: Sequence[str] = ()) -> FileTable:
    """Read a whole file with the read options in `args`. The caller prints its `notes`."""
    table = read_table(path, expected_names, make_read_options(args))
    table.options = apply_parse_options(table.options, args)
    return table


def make_read_options(args: Namespace) -> ReadOptions:
    return ReadOptions(args.encoding, args.skip_rows, args.header_rows)


def apply_parse_options(options: ParseOptions, args: Namespace) -> ParseOptions:
    day_first = None if args.dates is None else args.dates == "dmy"
    return options._replace(decimal_separator=args.decimal, day_first=day_first)


def select_columns(table: FileTable, names: Sequence[str]) -> pd.DataFrame:
    """Return the named columns unparsed, each once. They stay in `table`."""
    indices = find_columns(names, [str(label) for label in table.frame], table.options.source)
    return table.frame.iloc[:, list(dict.fromkeys(indices))].reset_index(drop=True)


def pop_column(table: FileTable, name: str) -> pd.Series:
    return table.frame.pop(select_columns(table, [name]).columns[0])


def drop_columns(
    table: FileTable, names: Sequence[str], popped_names: Sequence[str | None] = ()
) -> None:
    """Remove every column that has one of `names`, except those removed as `popped_names`."""
    names = [name for name in names if name not in popped_names]
    labels = list(dict.fromkeys(table.frame.columns))
    indices = find_columns(names, [str(label) for label in labels], table.options.source)
    table.frame = table.frame.drop(columns=[labels[j] for j in indices])


def prepend_columns(kept: pd.DataFrame, result: pd.DataFrame) -> pd.DataFrame:
    """Return the columns of `--keep`, followed by the `result` for the same rows."""
    if conflicts := [name for name in kept if name in result]:
        raise EvofitError(f"--keep {conflicts[0]!r} has the name of a result. Rename that column.")
    return pd.concat([kept, result], axis=1)


def make_column_mapping[T](pairs: list[tuple[str, T]], option: str) -> dict[str, T] | None:
    """Convert the (column, value) pairs of an `option` such as `--type` to a dict."""
    values = dict(pairs)
    for name, value in pairs:
        if values[name] != value:
            raise EvofitError(f"{option} makes {name!r} both {value} and {values[name]}.")
    return values or None
