"""Sentences about a fit, for the terminal, notebooks and the report."""

import math
import re
from collections import Counter
from functools import partial
from typing import Any

import pandas as pd

from evofit.automl.summary import FitSummary
from evofit.ensemble.naive import NAIVE_FORECASTS
from evofit.inspection.drift import ColumnShift
from evofit.inspection.histograms import format_number
from evofit.tables.cells import format_cell
from evofit.utils.formatting import format_list

_MAX_CELL_LENGTH = 40
_MAX_LISTED_FEATURES = 3
_MAX_MAJORITY_FRACTION = 0.9  # above it, accuracy is misleading
_METRIC_DESCRIPTIONS = {
    "rmse": "the root mean squared error, in the target's units",
    "mae": "the mean absolute error, in the target's units",
    "mape": "the mean absolute error as a fraction of the true value",
    "rmsle": "the root mean squared error of log(1 + value), roughly a relative error",
    "r2": "the fraction of the target's variance that the model explains",
    "poisson": "the mean Poisson deviance, an error for counts",
    "pinball": "the mean absolute error, weighted asymmetrically by the quantile",
    "log_loss": "the mean negative log probability of the true class",
    "brier": "the mean squared error of the probabilities",
    "accuracy": "the fraction of correct predictions",
    "balanced_accuracy": "the recall, averaged over the classes",
    "auc": "the probability that a positive row is ranked above a negative one",
    "average_precision": "the precision, averaged over all thresholds",
    "f1": "the harmonic mean of precision and recall",
}


def describe_result(summary: FitSummary, threshold: float | None = None) -> list[str]:
    """`threshold` is the model's current one, if it may have changed since the fit."""
    threshold = summary.threshold if threshold is None else threshold
    decision = [] if threshold is None else [describe_threshold(summary, threshold)]
    return [*describe_score(summary), *decision, describe_ensemble(summary)]


def describe_score(summary: FitSummary) -> list[str]:
    if math.isnan(summary.score):
        return [
            f"There are too few rows for a holdout. The cross-validation {summary.metric} is "
            f"{summary.selection_score:.5g}, which is optimistic because it selected the model."
        ]
    low, high = summary.score_interval
    show = partial(format_number, digits=_count_digits(summary.score, high - low))
    interval = "" if math.isnan(low) else f", 95% interval {show(low)} to {show(high)}"
    rows = {"time": "later rows", "groups": "new groups"}.get(summary.split_kind, "new rows")
    return [
        f"Expected {summary.metric} on {rows}: {show(summary.score)}{interval}"
        f"{_format_secondary_score(summary)}.",
        f"Measured on {summary.holdout['rows']:,} holdout rows. The baseline, which always "
        f"predicts {summary.baseline_name}, scores {show(summary.baseline_score)}."
        + "".join(f" {describe_naive_score(k, show(x))}" for k, x in summary.naive_scores.items()),
        *_describe_horizon(summary),
    ]


def describe_naive_score(key: str, score: str) -> str:
    return f"The {NAIVE_FORECASTS[key]} forecast scores {score}."


def _describe_horizon(summary: FitSummary) -> list[str]:
    if (horizon := summary.horizon) is None:
        return []

    def format_range(distance: list[float]) -> str:
        return " to ".join(dict.fromkeys(format_number(x, 3) for x in distance))

    unit = horizon["unit"]
    text = f"The holdout was predicted {format_range(horizon['distance'])} {unit} ahead."
    for last in horizon["scores"][-1:]:
        text += (
            f" On the latest rows, {summary.metric} is {format_number(last['near_score'], 3)} at "
            f"{format_range(last['near_distance'])} {unit} ahead, and "
            f"{format_number(last['score'], 3)} at {format_range(last['distance'])}."
        )
    return [text]


def _count_digits(score: float, interval_width: float) -> int:
    """Return just enough significant digits to distinguish the ends of the score's interval."""
    if not (0 < interval_width < math.inf and 0 < abs(score) < math.inf):
        return 4
    return min(max(math.ceil(math.log10(abs(score) / interval_width)) + 2, 3), 6)


def _format_secondary_score(summary: FitSummary) -> str:
    holdout, class_counts = summary.holdout, Counter[int]()
    if not summary.classes:
        return f" (R² {holdout['r2']:.3f})"
    for true_class, _, count in holdout["confusion"]:
        class_counts[true_class] += count
    is_imbalanced = max(class_counts.values()) > _MAX_MAJORITY_FRACTION * holdout["rows"]
    return "" if is_imbalanced else f" (accuracy {holdout['accuracy']:.1%})"


def describe_metric(summary: FitSummary) -> str:
    better = "higher" if summary.direction == "maximize" else "lower"
    if description := _METRIC_DESCRIPTIONS.get(summary.metric.partition(":")[0]):
        return f"The score is {description}; {better} is better."
    return f"A {better} score is better."


def describe_threshold(summary: FitSummary, threshold: float) -> str:
    return f"The model predicts {summary.positive_class!r} at a probability above {threshold:.3g}."


def describe_positive_classes(summaries: list[FitSummary]) -> list[str]:
    """Return a line that names the positive class of each binary target, if there are any."""
    targets: dict[str, list[str | None]] = {}
    for summary in summaries:
        if summary.positive_class is not None:
            targets.setdefault(summary.positive_class, []).append(summary.target_name)
    suffix = " for {}" * (len(summaries) > 1)
    texts = [repr(label) + suffix.format(format_list(x, 5)) for label, x in targets.items()]
    line = f"Positive class: {'; '.join(texts)}. To change it, set pos_label (--pos-label)."
    return [line] if texts else []


def format_learner_weights(summary: FitSummary) -> str:
    """Return text such as "lightgbm 70%, mlp 30%"; empty for a constant model."""
    weights: Counter[str] = Counter()
    for row in summary.leaderboard[1:]:
        name = "shared " * ("shared" in row["params"]) + row["model"]
        weights[name] += row["weight"]  # type: ignore[assignment]
    return ", ".join(f"{name} {x / weights.total():.0%}" for name, x in (+weights).most_common())


def describe_ensemble(summary: FitSummary) -> str:
    if not (learners := format_learner_weights(summary)):
        return f"No column helped, so the model always predicts {summary.baseline_name}."
    learners = f"ensemble of {learners}" if ", " in learners else learners.removesuffix(" 100%")
    if summary.search_seconds is not None:
        return f"Model: {learners} (refitted in {summary.seconds:.0f} s)."
    trials = f"{summary.trial_count} trial{'s' * (summary.trial_count != 1)}"
    return f"Model: {learners} ({trials} in {summary.seconds:.0f} s)."


def describe_features(summary: FitSummary) -> list[str]:
    """Return lines with the formulas of the first few generated features."""
    formulas = [feature["formula"] for feature in summary.generated_features]
    if not formulas:
        return []
    listed = formulas[:_MAX_LISTED_FEATURES]
    title = f"Generated features ({len(listed)} of {len(formulas)}):"
    return [title, *(f"  {formula}" for formula in listed)]


def describe_columns(columns: list[dict[str, str]]) -> list[str]:
    """Return one line for each reason that columns were dropped or converted."""
    names_by_reason: dict[tuple[str, str], list[str]] = {}
    for column in columns:
        if column["note"]:
            prefix = "Dropped" if column["type"] == "dropped" else "Column"
            names_by_reason.setdefault((prefix, column["note"]), []).append(column["column"])
    return [
        f"{prefix} {format_list(names, max_items=5)}: "
        f"{re.sub('^it ', 'each ', note) if len(names) > 1 else note}."
        for (prefix, note), names in names_by_reason.items()
    ]


def describe_contribution(column: str, cell: Any, contribution: float, label: Any) -> str:
    """Describe a column's `contribution` to a prediction, or to the probability of `label`.

    The text starts with a fixed word, so that no spreadsheet evaluates it as a formula.
    """
    text = "" if pd.isna(cell) is True else " ".join(format_cell(cell).split())
    if isinstance(cell, float) and text and not cell.is_integer():
        text = f"{cell:.6g}"
    text = text if len(text) <= _MAX_CELL_LENGTH else f"{text[: _MAX_CELL_LENGTH - 1]}…"
    direction, size = "up" if contribution > 0 else "down", abs(contribution)
    reason = f"because {column} is {text or 'missing'}"
    if label is None:
        return f"{direction.title()} {format_number(size, 3)} {reason}"
    points = format(100 * size, ".1f" if size >= 0.001 else ".1g")
    return f"Chance of {label} {direction} {points} points {reason}"


def describe_shifts(shifts: list[ColumnShift]) -> str:
    names = format_list([shift.column for shift in shifts], max_items=10)
    return (
        f"The values of {names} have shifted since the fit. Most of all, {shifts[0].change} "
        "See `shifted_columns`."
    )
