"""`evofit forecast`, and `evofit predict` for a saved `Forecaster`."""

import sys
import time
from argparse import Namespace
from pathlib import Path

import pandas as pd

from evofit.cli.common import (
    MODEL_FILENAME,
    REPORT_FILENAME,
    check_output_path,
    check_run_directory,
    connect_scheduler,
    get_model_path,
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
from evofit.forecasting.config import ForecastConfig
from evofit.forecasting.encoder import TableSchema
from evofit.forecasting.estimator import Forecaster, fit_prepared_data
from evofit.forecasting.future import read_future
from evofit.io.writer import write_chunks, write_csv
from evofit.tables.frames import FileTable
from evofit.utils.errors import EvofitError

FORECAST_FILENAME, TEMPLATE_FILENAME = "forecast.csv", "future_template.csv"


def run_command(args: Namespace) -> None:
    from evofit.report import write_report

    print_lines, directory = make_printer(args), args.out or Path("run")
    table = read_input(args.file, args, [args.target, args.time_column, *args.series, *args.known])
    print_lines(*table.notes)
    drop_columns(table, args.drop)
    has_forecast = bool(args.future or not args.known)
    output_path = directory / (FORECAST_FILENAME if has_forecast else TEMPLATE_FILENAME)
    check_output_path(output_path, [path for path in (args.file, args.future) if path])
    if output_path.exists() and not has_run(directory):
        raise EvofitError(f"{output_path} exists and would be overwritten. Choose another --out.")
    check_run_directory(directory, print_lines)
    with connect_scheduler(args.scheduler) as executor:
        forecaster = Forecaster(
            args.horizon,
            args.time_column,
            args.series,
            args.known,
            args.time,
            max_trials=args.max_trials,
            frequency=args.frequency,
            season_lengths=args.season_lengths,
            absent_periods=args.absent_periods,
            duplicates=args.duplicates,
            column_types=make_column_mapping(args.type, "--type"),
            learners=args.learners,
            optimizer=args.optimizer,
            n_jobs=args.jobs,
            executor=executor,
            run_dir=directory,
            random_state=args.seed,
            verbose=int(not args.quiet),
        )
        config = ForecastConfig.from_params(forecaster.get_params(deep=False))
        table.load_seconds = time.monotonic() - args.start_time
        data = config.prepare_data(table, args.target)
        del table
        future = args.future and _read_future_file(args.future, args, data.encoder.schema)
        if future is not None:  # so that a wrong table costs no search
            read_future(data.encoder, data.history, future)
        fit_prepared_data(forecaster, data, config)
    print_lines("", *forecaster.summary_["description"])
    if has_forecast:
        result = forecaster.predict(future, quantiles=args.quantiles, include_mean=args.mean)
    else:
        result = forecaster.make_future_frame()
        result = result.assign(**dict.fromkeys(data.encoder.schema.known_columns, ""))
    write_chunks(iter([_convert_dates(result)]), output_path)
    write_report(forecaster, directory / REPORT_FILENAME)
    model_path, report_path = directory / MODEL_FILENAME, directory / REPORT_FILENAME
    print_lines(f"Wrote {output_path}, {model_path} and {report_path}.")
    if not has_forecast:
        print_lines(f"Fill in a copy of {output_path}, and run `evofit predict {directory} COPY`.")


def _convert_dates(result: pd.DataFrame) -> pd.DataFrame:
    """Return `result` with dates for timestamps that are all at midnight."""
    columns = result.select_dtypes("datetime").items()
    dates = {name: t.astype("date32[pyarrow]") for name, t in columns if t.dt.normalize().equals(t)}
    return result.assign(**dates)


def _read_future_file(path: Path, args: Namespace, schema: TableSchema) -> FileTable:
    names = [*schema.series_columns, schema.time_column, *schema.known_columns]
    return _read_file(path, args, names)


def _read_file(path: Path, args: Namespace, expected_names: list[str]) -> FileTable:
    table = read_input(path, args, expected_names)
    for note in table.notes:
        print(note, file=sys.stderr)
    return table


def write_forecast(forecaster: Forecaster, args: Namespace) -> None:
    """Run `evofit predict`, whose `file` is the future table."""
    for option in ("probabilities", "explain"):
        if getattr(args, option):
            raise EvofitError(f"--{option} does not apply to a Forecaster.")
    if args.keep and args.file is None:
        raise EvofitError("--keep needs a table of future rows to copy the columns from.")
    inputs = [path for path in (get_model_path(args), args.file, args.history) if path]
    check_output_path(args.out, inputs)
    encoder, future, history = forecaster.encoder_, None, None
    if args.file:
        future = _read_future_file(args.file, args, encoder.schema)
    if args.history:
        history = _read_file(args.history, args, encoder.history_columns)
    levels = {f"quantile_{level}": level for level in args.quantiles or ()}
    if args.interval:
        levels = {"lower": (1 - args.interval) / 2, "upper": (1 + args.interval) / 2} | levels
    forecast = forecaster.predict(
        future, history=history, quantiles=list(levels.values()), include_mean=args.mean
    ).reset_index(drop=True)
    quantiles = {name: forecast[f"quantile_{level:.12g}"] for name, level in levels.items()}
    names = [name for name in forecast if not name.startswith("quantile_")]
    result = pd.concat([forecast[names], pd.DataFrame(quantiles)], axis=1)
    if future is not None:
        kept = select_columns(future, args.keep)
        keys = [*encoder.schema.series_columns, encoder.schema.time_column]
        result = prepend_columns(kept.drop(columns=keys, errors="ignore"), result)
    result = _convert_dates(result)
    if args.out is None:
        write_csv(iter([result]), sys.stdout.buffer)
    else:
        row_count = write_chunks(iter([result]), args.out)
        print(f"Wrote {row_count:,} rows to {args.out}.", file=sys.stderr)
