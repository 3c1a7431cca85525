"""Argument types, and the options that several subcommands share."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

type AddArgument = Callable[..., object]  # a parser's `add_argument`

TABLE_HELP = "CSV, TSV, JSON Lines, Parquet or a spreadsheet; may be compressed"


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def parse_positive(text: str) -> float:
    if not 0 < (value := _parse_float(text)) < math.inf:
        raise ArgumentTypeError(f"must be a number > 0; got {text!r}")
    return value


def parse_probability(text: str) -> float:
    if not 0 < (value := _parse_float(text)) < 1:
        raise ArgumentTypeError(f"must be a number between 0 and 1; got {text!r}")
    return value


def _parse_row_count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"must be an integer >= 0; got {text!r}")
    return int(text)


def _parse_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError, ValueError:
        message = f"unknown encoding {name!r}; try one such as utf-8, cp1252 or cp932"
        raise ArgumentTypeError(message) from None
    return name


def parse_direction(text: str) -> tuple[str, int]:
    column, _, sign = text.rpartition("=")
    if not column or sign not in ("1", "+1", "-1"):
        raise ArgumentTypeError(f"{text!r} must be COLUMN=1 or COLUMN=-1")
    return column, int(sign)


def _parse_column_type(text: str) -> tuple[str, str]:
    name, _, type_name = text.rpartition("=")
    if not name:
        raise ArgumentTypeError(f"must be COLUMN=TYPE, as in store=category; got {text!r}")
    return name, type_name


def add_jobs_option(add: AddArgument) -> None:
    add("--jobs", type=int, metavar="N", help="cores to use (default: all)")


def add_read_options(add: AddArgument) -> None:
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',', if 1,234 is ambiguous")
    add("--dates", choices=["dmy", "mdy"], help="the field order, if 01/02/2024 is ambiguous")
    add(
        "--encoding",
        type=_parse_encoding,
        metavar="NAME",
        help="of a text file, such as cp1252 or cp932 (default: detected)",
    )
    for option, meaning in (("skip", "lines above the header"), ("header", "rows of column names")):
        help_text = f"the number of {meaning} (default: detected)"
        add(f"--{option}-rows", type=_parse_row_count, metavar="N", help=help_text)
    add_jobs_option(add)


def add_type_option(add: AddArgument) -> None:
    add(
        "--type",
        type=_parse_column_type,
        nargs="+",
        default=[],
        metavar="COLUMN=TYPE",
        help="number, category, date or text, instead of the inferred type",
    )


def add_schema_option(add: AddArgument) -> None:
    add("--schema", type=Path, metavar="FILE", help="a TOML file that lists the related tables")


def add_keep_option(add: AddArgument) -> None:
    add(
        "--keep",
        nargs="+",
        default=[],
        metavar="COLUMN",
        help="columns, such as an ID, to copy to the output unchanged",
    )


def add_search_options(add: AddArgument) -> None:
    add("--optimizer", default="auto", help="auto, sse, ga, es, cmaes, tpe or random")
    add("--trial-timeout", type=parse_positive, metavar="SECONDS", help="kill a slower trial")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers")


def add_model_options(add: AddArgument) -> None:
    """Add a saved model, and the options that set its decision threshold."""
    add("model", type=Path, help="a model file, or its run directory")
    add("--trust", nargs="+", default=[], metavar="TYPE", help="estimator types that may be loaded")
    add("--threshold", type=float, metavar="P", help="predict the positive class above this")
    for error_type in ("positive", "negative"):
        add(
            f"--false-{error_type}-cost",
            type=parse_positive,
            metavar="COST",
            help=f"of a false {error_type} (default: 1); the two costs set the threshold",
        )


def add_training_options(add: AddArgument) -> None:
    add(
        "--out",
        type=Path,
        metavar="DIRECTORY",
        help="the run directory (default: run); a run in it is resumed",
    )
    add("--drop", nargs="+", default=[], metavar="COLUMN", help="columns to ignore")
    add("--seed", type=int, default=0, help="default: 0")
    add("--quiet", action="store_true", help="print only errors")
    add_read_options(add)
