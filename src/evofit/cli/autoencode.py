"""`evofit autoencode`."""

from argparse import Namespace
from pathlib import Path

import pandas as pd

from evofit.autoencoder.estimator import Autoencoder
from evofit.autoencoder.reporting import format_reasons, make_examples_record, take_rows
from evofit.automl.messages import describe_columns
from evofit.cli.common import (
    CODES_FILENAME,
    MODEL_FILENAME,
    REPORT_FILENAME,
    check_run_directory,
    finalize_run,
    has_run,
    make_printer,
)
from evofit.cli.inputs import (
    drop_columns,
    make_column_mapping,
    prepend_columns,
    read_input,
    select_columns,
)
from evofit.io.writer import write_table
from evofit.persistence.migrations.format2_columns import adapt_autoencoder_input
from evofit.tables.frames import FileTable
from evofit.utils.errors import EvofitError

_ANOMALIES_FILENAME, _FILLED_FILENAME = "anomalies.csv", "filled.csv"
_MAX_PRINTED_ANOMALIES = 3
_RESULT_COLUMNS = ["reconstruction_error", "anomaly_score", "anomaly", "data_row", "why"]


def run_command(args: Namespace) -> None:
    print_lines = make_printer(args)
    table = read_input(args.file, args)
    print_lines(*table.notes)
    full_table, kept = FileTable(table.frame, table.options), select_columns(table, args.keep)
    prepend_columns(kept[:0], pd.DataFrame(columns=_RESULT_COLUMNS))  # fails before the training
    drop_columns(table, args.drop)
    directory = args.out or Path("run")
    for path in (directory / n for n in [_ANOMALIES_FILENAME] + [_FILLED_FILENAME] * args.fill):
        if path.exists() and (not has_run(directory) or path.samefile(args.file)):
            raise EvofitError(f"{path} exists and would be overwritten. Choose another --out.")
    check_run_directory(directory, print_lines)
    print_lines(f"{len(table):,} rows, {table.frame.shape[1]:,} columns.")
    model = _make_autoencoder(args, directory).fit(adapt_autoencoder_input(table, directory))
    print_lines(*describe_columns(model.columns_.to_dict("records")))

    result = score_rows(model, table)
    outputs = {CODES_FILENAME: prepend_columns(kept, result)}
    if "anomaly" in result:
        outputs[_ANOMALIES_FILENAME] = _list_anomalies(model, table, result, kept)
    if args.fill:
        outputs[_FILLED_FILENAME] = model.fill(full_table if model.inputs_.has_names else table)
    for filename, frame in outputs.items():
        write_table(frame, directory / filename)
    examples = make_examples_record(model, table, result, kept)
    finalize_run(directory, "autoencoder", examples)
    if "anomalies" in examples:
        print_lines(f"Anomalies: {examples['anomalies']:,} of {len(table):,} rows.")
        printed = examples["worst"][: min(examples["anomalies"], _MAX_PRINTED_ANOMALIES)]
        print_lines(*(f"  row {anomaly['row']}: {anomaly['why']}" for anomaly in printed))
    print_lines(
        f"Mean reconstruction error: {examples['error']:.4g} ({args.loss} on scaled columns). "
        f"Baseline (the column means): {examples['baseline']:.4g}.",
        f"Wrote {', '.join([MODEL_FILENAME, *outputs])} and {REPORT_FILENAME} in {directory}.",
    )


def score_rows(model: Autoencoder, table: FileTable, reason_count: int = 0) -> pd.DataFrame:
    """Return each row's codes and scores, and up to `reason_count` contributing columns."""
    result = model.assess(table).reset_index(drop=True)
    return result.assign(why=format_reasons(model, table, reason_count)) if reason_count else result


def _make_autoencoder(args: Namespace, directory: Path) -> Autoencoder:
    return Autoencoder(
        args.hidden,
        column_types=make_column_mapping(args.type, "--type"),
        contamination=args.contamination or "auto",
        loss=args.loss,
        activation=args.activation,
        optimizer=args.optimizer,
        generations=args.generations,
        time_budget=args.time,
        n_jobs=args.jobs,
        run_dir=directory,
        random_state=args.seed,
        verbose=int(not args.quiet),
    )


def _list_anomalies(
    model: Autoencoder, table: FileTable, result: pd.DataFrame, kept: pd.DataFrame
) -> pd.DataFrame:
    """Return the flagged rows, in descending order of score."""
    scores = result["anomaly_score"][result["anomaly"] == 1]
    rows = scores.sort_values(ascending=False, kind="stable").index.to_numpy()
    columns = {
        "data_row": rows + 1,
        "anomaly_score": scores[rows].to_numpy(),
        "why": format_reasons(model, take_rows(table, rows)),
    }
    return prepend_columns(kept.iloc[rows].reset_index(drop=True), pd.DataFrame(columns))
