"""`evofit reproduce`."""

from argparse import Namespace
from pathlib import Path

import pandas as pd

from evofit.cli.common import REPORT_FILENAME, check_run_directory, format_frame
from evofit.cli.inputs import drop_columns, pop_column, read_input
from evofit.tables.frames import FileTable, get_column_names
from evofit.tables.targets import parse_target
from evofit.utils.concurrency import resolve_n_jobs
from evofit.utils.errors import EvofitError


def run_command(args: Namespace) -> None:
    directory = args.out or Path(args.paper + "-quick" * args.quick)
    check_run_directory(directory, print)
    settings = {"quick": args.quick, "seed": args.seed, "workers": resolve_n_jobs(args.jobs)}
    if args.paper == "okada":
        from evofit.papers import okada

        if args.data and len(args.data) > 1:
            raise EvofitError("--data takes one file for okada: optdigits.tra.")
        table = _read_data(args.data[0], args).frame if args.data else None
        page = okada.run_experiment(table, args.loss, directory, **settings)
    else:
        from evofit.papers import makino

        page = makino.run_experiment(*_load_regression_data(args), directory, **settings)
    page.write_html(directory / REPORT_FILENAME)
    print(*page.lead, sep="\n")
    for block in page.blocks:
        if "rows" in block:
            print(f"\n{block['title']}\n{format_frame(pd.DataFrame(block['rows']))}")
    print(f"\nWrote {directory / REPORT_FILENAME}.")


def _read_data(path: Path, args: Namespace) -> FileTable:
    table = read_input(path, args, [args.target] if args.target else [])
    get_column_names(table.frame)  # raises for repeated names
    for note in table.notes:
        print(note)
    return table


def _load_regression_data(args: Namespace) -> tuple[FileTable, pd.Series]:
    if not args.data:
        from sklearn.datasets import load_diabetes

        X, y = load_diabetes(return_X_y=True, as_frame=True)
        return FileTable(X), y
    if not args.target:
        raise EvofitError("Name the column to predict, with --target.")
    tables = [_read_data(path, args) for path in args.data]
    if any(set(table.frame) != set(tables[0].frame) for table in tables):
        raise EvofitError("The files of --data must have the same columns.")
    frame = pd.concat([table.frame for table in tables], ignore_index=True)
    joined = FileTable(frame, tables[0].options)
    drop_columns(joined, args.drop)
    y, _, _ = parse_target(pop_column(joined, args.target), joined.options, is_classification=False)
    return joined, y
