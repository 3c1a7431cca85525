"""`evofit fit`."""

import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from evofit.automl.messages import describe_features, describe_result
from evofit.automl.multioutput.summary import describe_multioutput_result
from evofit.automl.summary import FitSummary
from evofit.cli.common import (
    MODEL_FILENAME,
    REPORT_FILENAME,
    Printer,
    check_run_directory,
    connect_scheduler,
    finalize_run,
    format_frame,
    make_printer,
    write_shape_functions,
)
from evofit.cli.demo import DEMO_SECONDS, DEMO_TARGET, describe_gains, make_demo_table
from evofit.cli.inputs import (
    drop_columns,
    make_column_mapping,
    pop_column,
    read_input,
    select_columns,
)
from evofit.cli.schema import Schema
from evofit.estimators.automl import AutoClassifier, AutoMixed, AutoRegressor, BaseAutoML
from evofit.estimators.mixins import has_multiple_targets
from evofit.objectives.metrics import is_classification_metric
from evofit.report import write_report
from evofit.tables.cells import is_placeholder
from evofit.tables.columns import NumberColumn
from evofit.tables.frames import FileTable, normalize_name
from evofit.tables.targets import parse_target
from evofit.utils.errors import EvofitError
from evofit.utils.formatting import format_list


class _Target(NamedTuple):
    y: pd.Series
    task: str
    reason: str


def run_command(args: Namespace) -> None:
    print_lines = make_printer(args)
    schema = Schema.from_file(args.schema) if args.schema else None
    table = _load_demo(args) if args.demo else _read_training_table(args)
    print_lines(*table.notes)
    names = select_columns(table, args.target).columns
    targets = [_pop_target(table, str(name), args) for name in names]
    estimator_class = _choose_estimator_class(targets, args)
    y = targets[0].y if len(targets) == 1 else pd.concat([t.y for t in targets], axis=1)
    keys = set(map(normalize_name, schema.list_main_keys())) if schema else set()
    if dropped_keys := [name for name in args.drop if normalize_name(name) in keys]:
        raise EvofitError(
            f"--drop {dropped_keys[0]!r} is a key in --schema, which the joins need. Omit it: a "
            "key is dropped as a feature unless it helps."
        )
    groups = None
    if args.groups:  # a key stays in the table, for the joins
        is_key = normalize_name(args.groups) in keys
        groups = (
            select_columns(table, [args.groups]).iloc[:, 0]
            if is_key
            else pop_column(table, args.groups)
        )
    weights = None
    if args.weights:
        weights = NumberColumn(args.weights).parse(pop_column(table, args.weights), table.options)
    drop_columns(table, args.drop, [*args.target, args.groups, args.weights])
    if not (column_count := table.frame.shape[1]):
        raise EvofitError(f"There is no column to predict {format_list(args.target, 5)} from.")
    print_lines(f"{len(table):,} rows, {column_count:,} columns. {_describe_tasks(targets, args)}")
    print_lines(*_describe_suspect_classes(targets))

    tables = schema.read_tables(args) if schema else None
    directory = args.out or Path("demo-run" if args.demo else "run")
    check_run_directory(directory, print_lines)
    with connect_scheduler(args.scheduler) as executor:
        model = estimator_class(
            args.time or (DEMO_SECONDS if args.demo and not args.max_trials else None),
            max_trials=args.max_trials,
            metric=args.metric,
            pos_label=args.pos_label,
            exposure_column=args.exposure,
            cv=args.cv,
            time_column=args.time_column,
            relations=schema.relations if schema else None,
            column_types=make_column_mapping(args.type, "--type"),
            optimizer=args.optimizer,
            learners=args.learners,
            text_model=args.text_model,
            exportable=args.exportable,
            monotonic_constraints=make_column_mapping(args.monotonic, "--monotonic"),
            additive=args.additive,
            breed_features=not args.no_breeding,
            max_predict_ms=args.max_predict_ms,
            n_jobs=args.jobs,
            executor=executor,
            trial_timeout=args.trial_timeout,
            run_dir=directory,
            random_state=args.seed,
            verbose=int(not args.quiet),
        )
        table.load_seconds = time.monotonic() - args.start_time
        model.fit(table, y, sample_weight=weights, groups=groups, tables=tables)
    summary = model.summary_
    gains = describe_gains(summary) if args.demo and isinstance(summary, FitSummary) else []
    report_model(model, table, directory, print_lines, tables, gains)


def report_model(
    model: Any,
    table: FileTable,
    directory: Path,
    print_lines: Printer,
    tables: Any = None,
    notes: Sequence[str] = (),
) -> None:
    """Print the result of a fit to `table`, and write its report."""
    if has_multiple_targets(model):
        scores = format_frame(model.scores_.reset_index())
        print_lines("", scores, "", *describe_multioutput_result(model.summary_))
        write_report(model, directory / REPORT_FILENAME)
    else:
        print_lines(
            "", *describe_result(model.summary_), *describe_features(model.summary_), *notes
        )
        importances = model.importances(table, tables=tables).to_dict()
        finalize_run(directory, "automl", {"kind": "importances", "shares": importances})
    write_shape_functions(model, directory, print_lines)
    print_lines(f"Wrote {directory / MODEL_FILENAME} and {directory / REPORT_FILENAME}.")


def _read_training_table(args: Namespace) -> FileTable:
    if args.file is None:
        raise EvofitError("Name a table to fit, or try `evofit fit --demo`.")
    table = read_input(args.file, args, args.target or [])
    if args.target is None:
        raise EvofitError(
            f"Name the column to predict, as in --target {table.frame.columns[-1]!r}."
        )
    return table


def _load_demo(args: Namespace) -> FileTable:
    if args.file is not None:
        raise EvofitError("Give a table or --demo, not both.")
    args.target = args.target or [DEMO_TARGET]
    return FileTable(make_demo_table())


def _pop_target(table: FileTable, name: str, args: Namespace) -> _Target:
    implied = is_classification_metric(args.metric) if args.metric else None
    reason_text = f"the metric is {args.metric}"
    if implied is None and args.exposure:
        implied, reason_text = False, "it has an exposure"
    requested = args.task != "regression" if args.task else implied
    y, is_classification, reason = parse_target(pop_column(table, name), table.options, requested)
    if args.task == "binary" and y.nunique() > 2:
        raise EvofitError(f"--task binary needs two classes, but {name!r} has {y.nunique()}.")
    task = "regression"
    if is_classification:
        task = f"{'binary' if y.nunique() == 2 else 'multiclass'} classification"
    return _Target(y, task, reason if implied is None else reason_text)


def _choose_estimator_class(targets: list[_Target], args: Namespace) -> type[BaseAutoML]:
    is_regression = {target.task == "regression" for target in targets}
    if len(is_regression) == 1:
        return AutoRegressor if is_regression.pop() else AutoClassifier
    if args.metric:
        raise EvofitError(f"--metric {args.metric} cannot score both numbers and labels.")
    return AutoMixed


def _describe_tasks(targets: list[_Target], args: Namespace) -> str:
    hint = "" if args.task else " (--task overrides this)"
    if len(targets) == 1:
        reason = "" if args.task else f", because {targets[0].reason}"
        return f"Task: {targets[0].task}{reason}{hint}."
    names_by_task: dict[str, list[str]] = {}
    for target in targets:
        names_by_task.setdefault(target.task, []).append(str(target.y.name))
    tasks = (f"{task} for {format_list(names, 5)}" for task, names in names_by_task.items())
    return f"Tasks: {'; '.join(tasks)}{hint}."


def _describe_suspect_classes(targets: list[_Target]) -> list[str]:
    """Return a line for each class label, such as NA, that may mean a missing value."""
    return [
        f"{label!r} counts as a class of {target.y.name!r}, in {count:,} rows. "
        "If it means a missing value, leave those cells empty."
        for target in targets
        if target.task != "regression"
        for label, count in target.y.value_counts().items()
        if is_placeholder(str(label))
    ]
