"""`evofit evaluate`."""

import math
import sys
import warnings
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.base import is_classifier

from evofit.automl.messages import describe_threshold
from evofit.cli.common import check_output_path, get_model_path, load_model
from evofit.cli.inputs import read_input, select_columns
from evofit.cli.schema import read_related_tables
from evofit.ensemble.naive import NAIVE_FORECASTS
from evofit.estimators.mixins import Tables, get_target_estimators, has_multiple_targets
from evofit.inspection.comparison import COMPARISON_SUFFIXES
from evofit.inspection.drift import ShiftWarning
from evofit.inspection.evaluation import INTERVAL_COVERAGE, METRIC_SUFFIXES
from evofit.inspection.histograms import format_number
from evofit.io.writer import write_table
from evofit.objectives.metrics import Metric
from evofit.tables.cells import factorize_strings
from evofit.tables.columns import NumberColumn
from evofit.tables.file_scan import UnparsedCellCounter, resolve_parse_options
from evofit.tables.frames import FileTable, find_columns, normalize_name
from evofit.tables.targets import parse_target
from evofit.utils.errors import EvofitError

_MAX_PRINTED_SHIFTS = 15


def run_command(args: Namespace) -> None:
    model = load_model(args)
    if not hasattr(model, "evaluate"):
        raise EvofitError(f"{args.model} has no target to be scored on. Use `evofit predict`.")
    check_output_path(args.out, [get_model_path(args), args.file])
    models, baseline = _select_estimators(model, args), None
    if args.baseline:  # the threshold options apply to both models
        baseline_args = Namespace(**vars(args) | {"model": args.baseline})
        check_output_path(args.out, [get_model_path(baseline_args)])
        baseline = load_model(baseline_args)
    expected_names = [*getattr(model, "feature_names_in_", []), *filter(None, models)]
    table = read_input(args.file, args, expected_names)
    for note in table.notes:
        print(note, file=sys.stderr)
    select_columns(table, list(filter(None, models)))  # fails before any output
    tables = read_related_tables([model, baseline], args)
    results: dict[str | None, pd.DataFrame] = {}
    for target, estimator in models.items():
        inputs = replace(table)
        if len(models) > 1:
            print("\n" * (target != next(iter(models))) + f"Target {target!r}.")
            if not any(factorize_strings(select_columns(table, [str(target)]).iloc[:, 0])[1]):
                print("It has no values in this file, so it is not scored.")
                continue
        results[target] = _evaluate_target(estimator, inputs, target, baseline, tables, args)
        scored = estimator, inputs
    if not results:
        raise EvofitError(f"{args.file} has no value of any of the model's targets.")
    print(*_describe_shifts(*scored, tables), sep="\n")
    if args.out:
        metrics = pd.concat(results, names=["target"]).reset_index(level=0)
        write_table(metrics if len(models) > 1 else next(iter(results.values())), args.out)


def _select_estimators(model: Any, args: Namespace) -> dict[str | None, Any]:
    """Return the estimators to score, by the name of their target if it is known."""
    if not has_multiple_targets(model):
        return {args.target or model.summary_.get("target"): model}
    models = get_target_estimators(model)
    names = list(models)
    indices = find_columns([args.target] if args.target else names, names, "the model's targets")
    return {names[j]: models[names[j]] for j in indices}


def _evaluate_target(
    model: Any, table: FileTable, target: str | None, baseline: Any, tables: Tables, args: Namespace
) -> pd.DataFrame:
    """Print one target's scores, and return them."""
    target = target or _infer_target_name(table, model.model_.encoder.names, args)
    y, weights, groups = _extract_labels(table, model, target, args)
    with warnings.catch_warnings(action="ignore", category=ShiftWarning):
        scores = model.evaluate(
            table, y, sample_weight=weights, groups=groups, baseline=baseline, tables=tables
        )
    metrics = _tabulate_scores(scores)
    print(
        _describe_rows(scores, len(table), target, model),
        "",
        _format_metrics(
            metrics.drop(columns=[x[1:] for x in COMPARISON_SUFFIXES], errors="ignore")
        ),
        "",
        sep="\n",
    )
    print(*_describe_details(scores, model), sep="\n")
    if baseline is not None:
        print("", *_describe_comparison(scores, metrics, model, args.baseline), "", sep="\n")
    return metrics


def _infer_target_name(table: FileTable, inputs: list[str], args: Namespace) -> str:
    """Return the only column that is not an input, for a model with an unnamed target."""
    used_names = {normalize_name(name) for name in (*inputs, args.weights, args.groups) if name}
    other_names = [str(name) for name in table.frame if normalize_name(str(name)) not in used_names]
    if len(other_names) != 1:
        raise EvofitError("Name the column of true values, with --target COLUMN.")
    return other_names[0]


def _extract_labels(
    table: FileTable, model: Any, target: str, args: Namespace
) -> tuple[pd.Series, Any, Any]:
    """Return (y, weights, groups), and prepare `table` as the input of `predict`."""
    encoder, is_classification = model.model_.encoder, is_classifier(model)
    names_by_role = {"y": target, "weights": args.weights, "groups": args.groups}
    cells = {
        role: select_columns(table, [name]).iloc[:, 0]
        for role, name in names_by_role.items()
        if name
    }
    table.options = resolve_parse_options(lambda: [table.frame], encoder.columns, table.options)
    counter = UnparsedCellCounter(encoder.columns)
    counter.add_chunk(table.frame, table.options)
    for note in counter.format_notes():
        print(note, file=sys.stderr)
    y = parse_target(cells["y"], table.options, is_classification)[0]
    weights = None
    if args.weights:
        weights = NumberColumn(args.weights).parse(cells["weights"], table.options)
    if not encoder.has_names:  # its inputs are found by position
        table.frame = table.frame.drop(columns=[column.name for column in cells.values()])
    return y, weights, cells.get("groups")


def _tabulate_scores(scores: pd.Series) -> pd.DataFrame:
    names = [name for name in scores.index if name + METRIC_SUFFIXES[-1] in scores]
    suffixes = METRIC_SUFFIXES + COMPARISON_SUFFIXES * ("is_significant" in scores)
    suffixes += tuple(f"_{key}" for key in NAIVE_FORECASTS if f"{names[0]}_{key}" in scores)
    rows = [[name, *(scores[name + suffix] for suffix in suffixes)] for name in names]
    return pd.DataFrame(rows, columns=["metric", *(x[1:] or "score" for x in suffixes)])


def _format_score(value: float) -> str:
    return "-" if math.isnan(value) else format_number(value)


def _format_metrics(metrics: pd.DataFrame) -> str:
    intervals = [
        "-" if math.isnan(low) else f"{_format_score(low)} to {_format_score(high)}"
        for low, high in zip(metrics["low"], metrics["high"], strict=True)
    ]
    formatted = metrics.drop(columns=["metric", "low", "high"]).map(_format_score)
    formatted.index = metrics["metric"].tolist()
    formatted.insert(1, "95% interval", intervals)
    return str(formatted.to_string(col_space=10))


def _describe_rows(scores: pd.Series, total_count: int, target: str, model: Any) -> str:
    rows, summary = int(scores["rows"]), model.summary_
    line = f"Scored {rows:,} row{'s' * (rows != 1)} against {target!r}."
    if rows < total_count:
        line += f" Left out {total_count - rows:,} with no target or no weight."
    if not math.isnan(summary["score"]):
        line += f" At fit, the holdout {summary['metric']} was {_format_score(summary['score'])}."
    return line


def _describe_details(scores: pd.Series, model: Any) -> list[str]:
    summary = model.summary_
    lines = [f"The baseline always predicts {summary.get('baseline_name', 'the average')}."]
    if "interval_coverage" in scores:
        lines.append(
            f"The {INTERVAL_COVERAGE:.0%} prediction intervals cover "
            f"{scores['interval_coverage']:.1%} of these rows, with a mean width of "
            f"{_format_score(scores['interval_width'])}."
        )
    if "false_positives" in scores:
        lines.append(
            f"{describe_threshold(summary, model.threshold_)} "
            f"False positives: {_format_score(scores['false_positives'])}. "
            f"False negatives: {_format_score(scores['false_negatives'])}."
        )
    return lines


def _describe_comparison(
    scores: pd.Series, metrics: pd.DataFrame, model: Any, path: Path
) -> list[str]:
    names = {"metric": "metric", "difference": "difference", "baseline_model": "its score"}
    names |= {"difference_low": "low", "difference_high": "high"}
    text = _format_metrics(metrics[list(names)].rename(columns=names))
    metric = Metric.resolve(model.metric, model.model_.objective.n_classes)
    verdict = f"The difference in {metric.name} is within chance."
    if scores["is_significant"]:
        quality = "better" if metric.sign * scores[f"{metric.name}_difference"] > 0 else "worse"
        verdict = f"This model's {metric.name} is {quality}, beyond chance."
    if "changed_decisions" in scores:
        count, fraction = scores["changed_decisions"], scores["changed_fraction"]
        change = f"Decisions that change: {count:,.0f} ({fraction:.1%})."
    else:
        change = (
            f"Predictions change by {_format_score(scores['mean_absolute_change'])} on average."
        )
    return [f"Compared with {path}:", "", text, "", f"{verdict} {change}"]


def _describe_shifts(model: Any, table: FileTable, tables: Tables) -> list[str]:
    if model.summary_.profile is None:
        return ["The model was saved by an earlier evofit, so shifted columns cannot be found."]
    changes = model.shifted_columns(table, tables=tables if model.relations else None)[
        "change"
    ].tolist()
    if not changes:
        return ["No column shows a clear shift since the fit."]
    more = [f"  And {len(changes) - _MAX_PRINTED_SHIFTS:,} more."] * (
        len(changes) > _MAX_PRINTED_SHIFTS
    )
    lines = [f"  {change}" for change in changes[:_MAX_PRINTED_SHIFTS]]
    return ["", "Columns that have shifted since the fit:", *lines, *more]
