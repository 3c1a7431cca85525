"""The plots of a fitted AutoML model's errors, on holdout and out-of-fold predictions."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from evofit.automl.summary import FitSummary
from evofit.report.plotting import (
    BLUE,
    GREY,
    ORANGE,
    apply_style,
    format_tick,
    get_summary,
    make_figure,
    require_data,
    truncate_label,
)

_MAX_CLASSES = 12


@apply_style
def plot_residuals(source: Any) -> Figure:
    """Plot the median and the central 80% of holdout residuals against the prediction.

    Args:
        source: a fitted `AutoRegressor`, or its run directory.

    Example:
        >>> report.plot_residuals(regressor).savefig("residuals.png")
    """
    predicted, low, median, high = np.transpose(
        require_data(get_summary(source).holdout.get("residuals"), "residuals")
    )
    figure, axes = make_figure("predicted", "true value − predicted")
    axes.fill_between(predicted, low, high, color=BLUE, alpha=0.2, lw=0, label="middle 80% of rows")
    axes.plot(predicted, median, "o-", color=BLUE, ms=3, label="median")
    axes.axhline(0, color=GREY, lw=1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(format_tick)
    axes.legend()
    return figure


@apply_style
def plot_confusion(source: Any) -> Figure:
    """Plot the confusion matrix of the holdout rows, for the 12 most frequent classes.

    Args:
        source: a fitted `AutoClassifier`, or its run directory.

    Example:
        >>> report.plot_confusion(classifier).savefig("confusion.png")
    """
    summary = get_summary(source)
    actual, predicted, count = np.transpose(
        require_data(summary.holdout.get("confusion"), "class predictions")
    )
    table = np.zeros((len(summary.classes),) * 2, int)
    table[actual, predicted] = count
    shown = np.sort((-table.sum(axis=1)).argsort()[:_MAX_CLASSES])
    table, names = table[np.ix_(shown, shown)], [summary.classes[i] for i in shown]
    figure, axes = make_figure("predicted", "true", left=0.28)
    fractions = table / table.sum(axis=1, keepdims=True).clip(1)  # so that a rare class shows too
    axes.imshow(fractions, "Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(
        range(len(names)), [truncate_label(name, 44 // len(names)) for name in names], size=8
    )
    axes.set_yticks(range(len(names)), [truncate_label(name, 14) for name in names], size=8)
    for i, j in np.argwhere((table > 0) | (len(table) == 2)):
        color = "white" if fractions[i, j] > 0.5 else "black"
        axes.text(j, i, str(table[i, j]), ha="center", va="center", color=color, size=8)
    return figure


@apply_style
def plot_calibration(source: Any) -> Figure:
    """Plot observed frequency against predicted probability on the holdout rows.

    Args:
        source: a fitted `AutoClassifier`, or its run directory.

    Example:
        >>> report.plot_calibration(classifier).savefig("calibration.png")
    """
    predicted, observed = np.transpose(
        require_data(get_summary(source).holdout.get("calibration"), "probabilities")
    )
    figure, axes = make_figure("predicted probability", "observed frequency")
    top = min(1.1 * max(predicted.max(), observed.max()), 1)  # rare events need no more room
    axes.plot([0, top], [0, top], color=GREY, lw=1)
    axes.plot(predicted, observed, "o-", color=BLUE, ms=4)
    return figure


@apply_style
def plot_precision_recall(source: Any) -> Figure:
    """Plot the precision-recall curve of the positive class, with the threshold marked.

    Args:
        source: a fitted `AutoClassifier`, or its run directory.

    Example:
        >>> report.plot_precision_recall(classifier).savefig("precision_recall.png")
    """
    return draw_precision_recall(get_summary(source), getattr(source, "threshold_", None))


def interpolate_precision_recall(summary: FitSummary, threshold: float) -> tuple[float, float]:
    """Precision is NaN if no row is above the threshold."""
    thresholds, precision, recall = np.transpose(summary.errors["precision_recall"])
    return (
        float(np.interp(threshold, thresholds, precision, right=np.nan)),
        float(np.interp(threshold, thresholds, recall, right=0)),
    )


@apply_style
def draw_precision_recall(summary: FitSummary, threshold: float | None) -> Figure:
    curve = require_data(summary.errors.get("precision_recall"), "precision and recall")
    threshold = (summary.threshold or 0.0) if threshold is None else threshold
    figure, axes = make_figure("recall", "precision")
    _, precision, recall = np.transpose(curve)
    axes.plot(recall, precision, color=BLUE)
    axes.axhline(precision[0], color=GREY, lw=1, label="baseline")
    others = [x for x in (0.02, 0.1, 0.25, 0.5, 0.9) if abs(x - threshold) > 0.3 * x]
    labelled = [interpolate_precision_recall(summary, threshold)[::-1]]
    axes.plot(*labelled[0], "o", color=ORANGE, zorder=3, label=f"threshold {threshold:.3g}")
    for other in others:
        point = interpolate_precision_recall(summary, other)[::-1]
        if not any(np.abs(np.subtract(point, earlier)).max() < 0.07 for earlier in labelled):
            labelled.append(point)
            axes.plot(*point, ".", color=BLUE)
            axes.annotate(f"{other:g}", point, (3, 3), textcoords="offset points", size=7)
    axes.set(xlim=(-0.02, 1.06), ylim=(-0.02, 1.08))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure


@apply_style
def plot_error_over_time(source: Any) -> Figure:
    """Plot the out-of-fold error in periods of equal row count.

    Args:
        source: a fitted AutoML model, or its run directory. It needs time splits or a date column.

    Example:
        >>> report.plot_error_over_time(classifier).savefig("error_over_time.png")
    """
    summary = get_summary(source)
    periods = require_data(summary.errors.get("over_time"), "dates or time splits")
    figure, axes = make_figure("period starting", get_error_name(summary))
    axes.plot([period["error"] for period in periods], "o-", color=BLUE, ms=3)
    axes.axhline(summary.errors["mean"], color=GREY, lw=1, label="all rows")
    ticks = range(0, len(periods), (len(periods) + 3) // 4)
    axes.set_xticks(ticks, [periods[tick]["from"] for tick in ticks], size=8)
    axes.set_ylim(0, 1.15 * max(period["error"] for period in periods) or 1)
    if summary.classes:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower right")
    return figure


@apply_style
def plot_error_by_horizon(source: Any) -> Figure:
    """Plot each validation window's score when predicted from just before it, and from far back.

    Args:
        source: a fitted AutoML model, or its run directory. It needs time splits.

    Example:
        >>> report.plot_error_by_horizon(classifier).savefig("error_by_horizon.png")
    """
    summary = get_summary(source)
    horizon = require_data(summary.horizon, "time splits")
    figure, axes = make_figure(truncate_label(f"{horizon['unit']} ahead"), summary.metric)
    for index, window in enumerate(require_data(horizon["scores"], "second window"), 2):
        distances = np.mean([window["near_distance"], window["distance"]], axis=1)
        scores = window["near_score"], window["score"]
        axes.plot(distances, scores, "o-", ms=3, label=f"window {index}")
    axes.set_xlim(left=0)
    axes.legend(fontsize=7)
    return figure


def get_error_name(summary: FitSummary) -> str:
    return "error rate" if summary.classes else "mean error"
