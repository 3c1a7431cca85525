"""`evofit predict`. The file is read, predicted and written one chunk at a time."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pandas as pd
from sklearn.base import is_classifier

from evofit.cli.common import check_output_path, get_model_path, load_model
from evofit.cli.inputs import (
    apply_parse_options,
    make_read_options,
    prepend_columns,
    select_columns,
)
from evofit.io.reader import open_table
from evofit.io.table_file import TableFile
from evofit.io.writer import write_chunks, write_csv
from evofit.tables.columns import Column
from evofit.tables.file_scan import UnparsedCellCounter, resolve_parse_options
from evofit.tables.frames import FileTable
from evofit.utils.errors import EvofitError, check_count

# Computes some columns of the result, with one row per row of the table.
type Output = Callable[[FileTable], pd.DataFrame]

# Of features and outputs together. A model holds several copies of them per ensemble member.
_CELLS_PER_BATCH = 1_000_000
_MAX_NARROW_FEATURES = 1000


def run_command(args: Namespace) -> None:
    model = load_model(args, accept_forecaster=True)
    if hasattr(model, "make_future_frame"):
        from evofit.cli.forecast import write_forecast

        write_forecast(model, args)
        return
    if args.history or args.mean:
        raise EvofitError(f"--history and --mean need a Forecaster; got {type(model).__name__}.")
    if args.file is None:
        raise EvofitError("Name the table to predict, as in `evofit predict run/ new.csv`.")
    check_output_path(args.out, [get_model_path(args), args.file])
    outputs = _make_outputs(model, args)
    expected_names = list(getattr(model, "feature_names_in_", []))

    def predict_batch(table: FileTable) -> pd.DataFrame:
        kept = select_columns(table, args.keep)
        return prepend_columns(kept, pd.concat([output(table) for output in outputs], axis=1))

    with open_table(args.file, expected_names, make_read_options(args), preserve_rows=True) as file:
        results = map(predict_batch, _iterate_batches(file, model, args))
        if args.out is None:
            write_csv(results, sys.stdout.buffer)
        else:
            row_count = write_chunks(results, args.out)
            print(f"Wrote {row_count:,} rows to {args.out}.", file=sys.stderr)


def _make_outputs(model: Any, args: Namespace) -> list[Output]:
    """Return the outputs that `args` requests, in the order of the result's columns."""
    if hasattr(model, "estimators_"):
        return [_make_multioutput(model, args)]
    if args.probabilities and not hasattr(model, "predict_proba"):
        raise EvofitError(f"--probabilities needs a classifier; got {type(model).__name__}.")
    if (args.interval or args.quantiles) and not hasattr(model, "predict_quantiles"):
        raise EvofitError(
            f"--interval and --quantiles need a regressor; got {type(model).__name__}."
        )
    check_count("--explain", args.explain, optional=True)
    if args.direction and not (args.explain and hasattr(model, "reasons")):
        raise EvofitError("--direction needs --explain, and a model that has a target.")
    if hasattr(model, "transform"):
        from evofit.cli.autoencode import score_rows

        return [partial(score_rows, model, reason_count=args.explain or 0)]
    predict = _predict_probabilities if args.probabilities else _predict_values
    outputs: list[Output] = [partial(predict, model)]
    levels = {f"quantile_{level}": level for level in args.quantiles or ()}
    if args.interval:
        levels = {"lower": (1 - args.interval) / 2, "upper": (1 + args.interval) / 2} | levels
    if levels:
        outputs.append(partial(_predict_quantiles, model, levels))
    if args.explain:
        outputs.append(partial(model.reasons, count=args.explain, direction=args.direction))
    return outputs


def _make_multioutput(model: Any, args: Namespace) -> Output:
    """Prefix each column with its target's name. An option applies to the targets that it suits."""
    from evofit.estimators.mixins import encode_once, get_target_estimators

    is_mixed = len({is_classifier(estimator) for estimator in model.estimators_}) > 1
    outputs = {}
    for name, estimator in get_target_estimators(model).items():
        ignored = ("interval", "quantiles") if is_classifier(estimator) else ("probabilities",)
        options = vars(args) | (dict.fromkeys(ignored) if is_mixed else {})
        outputs[name] = _make_outputs(estimator, Namespace(**options))

    def predict_targets(table: FileTable) -> pd.DataFrame:
        table = encode_once(model, table)
        parts = [out(table).add_prefix(f"{name}_") for name in outputs for out in outputs[name]]
        return pd.concat(parts, axis=1)

    return predict_targets


def _predict_values(model: Any, table: FileTable) -> pd.DataFrame:
    return pd.DataFrame({"prediction": model.predict(table)})


def _predict_quantiles(model: Any, levels: dict[str, float], table: FileTable) -> pd.DataFrame:
    return pd.DataFrame(model.predict_quantiles(table, [*levels.values()]), columns=[*levels])


def _predict_probabilities(model: Any, table: FileTable) -> pd.DataFrame:
    probabilities = model.predict_proba(table)
    result = pd.DataFrame(probabilities, columns=[f"probability_{c}" for c in model.classes_])
    result.insert(0, "prediction", model.decide(probabilities))
    return result


def _iterate_batches(file: TableFile, model: Any, args: Namespace) -> Iterator[FileTable]:
    """Yield batches of rows, after a first pass that finds a malformed row before any output."""
    columns, estimators = _get_model_columns(model), getattr(model, "estimators_", [model])
    options = apply_parse_options(file.options, args)
    options = resolve_parse_options(file.iterate_chunks, columns, options)
    for note in file.notes:
        print(note, file=sys.stderr)
    feature_count = sum(len(column.get_feature_specs(0)) for column in columns)
    output_count = sum(len(getattr(estimator, "classes_", [0])) for estimator in estimators)
    # Encoding has a fixed cost per column and batch, so a wide table gets more cells per batch.
    width = min(feature_count, max(_MAX_NARROW_FEATURES, feature_count // 5)) + output_count
    step = max(_CELLS_PER_BATCH // width, 1)
    counter = UnparsedCellCounter(columns)
    chunks = file.iterate_chunks()
    if args.schema or getattr(model, "relations", None):
        from evofit.cli.schema import join_schema_tables

        # One join for all rows, because each join sorts the events.
        whole = FileTable(pd.concat(chunks, ignore_index=True), options)
        chunks = iter([join_schema_tables(model, whole, args).frame])
    for chunk in chunks:
        counter.add_chunk(chunk, options)
        for start in range(0, len(chunk), step):
            yield FileTable(chunk.iloc[start : start + step].reset_index(drop=True), options)
    for note in counter.format_notes():
        print(note, file=sys.stderr)


def _get_model_columns(model: Any) -> list[Column]:
    if hasattr(model, "transform"):
        return list(model.inputs_.columns)
    estimators = getattr(model, "estimators_", [model])
    return list({c.name: c for e in estimators for c in e.model_.encoder.columns}.values())
