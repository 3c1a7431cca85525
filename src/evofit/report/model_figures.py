"""The plots of a fitted AutoML model: importance, effects, ensemble and feature search."""

from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from evofit.automl.summary import FitSummary
from evofit.ensemble.model import EncodedRows
from evofit.inspection import importance as effects
from evofit.inspection.background import get_background_table
from evofit.inspection.histograms import load_histograms
from evofit.loading import load
from evofit.report.plotting import (
    BLUE,
    ORANGE,
    apply_style,
    draw_bars,
    format_tick,
    get_summary,
    get_target_records,
    make_figure,
    require_data,
    truncate_label,
)
from evofit.storage import RunRecords
from evofit.utils.errors import EvofitError

_MAX_PERMUTED_COLUMNS = 30
_MAX_EFFECTS, _MAX_LEVELS, _MAX_CLASSES = 6, 5, 4
_MAX_HEAT_MAP_ROWS = {"columns": 7, "operators": 5}
_MIN_IMPORTANCE = 0.005


def load_estimator(source: Any) -> Any:
    """Return None if there is no model yet, or if loading it needs `trusted`."""
    if hasattr(source, "model_"):
        return source
    with suppress(EvofitError):
        return None if isinstance(source, RunRecords) else load(source)
    return None


def compute_column_importances(records: RunRecords, estimator: Any) -> dict[str, float]:
    """Return permutation importances, as recorded or else computed on the background rows."""
    if record := records.get_latest_record("importances"):
        return dict(record["shares"])
    if not _has_background(estimator):
        return {}
    model = estimator.model_
    columns = effects.rank_columns(
        estimator.model_, estimator.summary_.univariate_scores, _MAX_PERMUTED_COLUMNS
    )
    return dict(
        effects.compute_importances(model, EncodedRows(get_background_table(model)), columns, 1)
    )


def _has_background(estimator: Any) -> bool:
    model = getattr(estimator, "model_", None)
    return model is not None and model.background is not None and not model.reads_frame


@apply_style
def plot_importance(source: Any) -> Figure:
    """Plot each column's permutation importance or, if unavailable, its univariate score.

    Args:
        source: a fitted AutoML model, or its run directory.

    Example:
        >>> report.plot_importance(regressor).savefig("importance.png")
    """
    importances = compute_column_importances(get_target_records(source), load_estimator(source))
    return draw_importance(get_summary(source), importances)


@apply_style
def draw_importance(summary: FitSummary, importances: dict[str, float]) -> Figure:
    label = "permutation importance" if importances else "univariate score"
    figure = draw_bars(importances or summary.univariate_scores, label)
    figure.axes[0].xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


@apply_style
def plot_effects(source: Any) -> Figure:
    """Plot partial dependence on the most important numeric and categorical columns.

    Args:
        source: a fitted AutoML model, or its run directory.

    Example:
        >>> report.plot_effects(regressor).savefig("effects.png")
    """
    records, estimator = get_target_records(source), load_estimator(source)
    return draw_effects(estimator, compute_column_importances(records, estimator))


@apply_style
def draw_effects(estimator: Any, importances: dict[str, float]) -> Figure:
    histograms = load_histograms(estimator.summary_.profile) if _has_background(estimator) else []
    usable = [
        each
        for each in sorted(histograms, key=lambda each: -importances.get(each.column, 0))
        if each.kind in ("number", "category") and importances.get(each.column, 0) > _MIN_IMPORTANCE
    ]
    selected = require_data(usable[:_MAX_EFFECTS], "model for partial dependence")
    curves = [effects.compute_partial_dependence(estimator.model_, each) for each in selected]
    summary = get_summary(estimator)
    classes = summary.classes
    outputs = [summary.positive_index if classes else 0]
    if len(classes) > 2:
        outputs = np.argsort(summary.baseline_prediction or [])[::-1][:_MAX_CLASSES].tolist()
    rows, legend = (len(curves) + 1) // 2, 0.25 * (len(outputs) > 1)
    height = 1.15 * rows + 0.1 + legend
    figure = Figure(figsize=(4.8, height))
    margins = {"left": 0.12, "right": 0.98, "top": 1 - (0.22 + legend) / height}
    grid = figure.add_gridspec(rows, 2, **margins, bottom=0.3 / height, hspace=0.85, wspace=0.08)
    for index, curve in enumerate(curves):
        axes = figure.add_subplot(grid[index], sharey=figure.axes[0] if index else None)
        _draw_curve(axes, curve, outputs)
        axes.tick_params(labelsize=6.5, labelleft=index % 2 == 0)
        axes.yaxis.set_major_formatter(PercentFormatter(1) if classes else format_tick)
    if legend:
        names = [truncate_label(classes[k], 14) for k in outputs]
        figure.legend(figure.axes[0].lines, names, loc="upper center", ncols=4, fontsize=7)
    return figure


def _draw_curve(axes: Axes, curve: dict[str, Any], outputs: list[int]) -> None:
    values, predicted = curve["values"], curve["predicted"][:, outputs]
    axes.set_prop_cycle(color=[BLUE, ORANGE, "#2f855a", "#805ad5"])
    if values and isinstance(values[0], str):
        values = values[:_MAX_LEVELS]
        axes.plot(predicted[: len(values)], "o", ms=4)
        axes.set_xticks(range(len(values)), [truncate_label(x, 38 // len(values)) for x in values])
        axes.set_xlim(-0.5, len(values) - 0.5)
    else:
        axes.plot(values, predicted, ".-", ms=4)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.xaxis.set_major_formatter(format_tick)
    axes.grid(axis="y", color="#edf2f7")
    axes.set_title(truncate_label(curve["column"], 30), size=8, pad=3)


@apply_style
def plot_breeding(source: Any) -> Figure:
    """Plot, by generation, the fraction of top features that use each column and operator.

    Args:
        source: a fitted AutoML model, or its run directory.

    Example:
        >>> report.plot_breeding(regressor).savefig("breeding.png")
    """
    generations = require_data(get_summary(source).feature_search_history, "feature search")
    names, strips = [], []
    for kind, max_count in _MAX_HEAT_MAP_ROWS.items():
        used = dict.fromkeys(name for each in generations for name in each[kind])
        frequencies = {name: [each[kind].get(name, 0) for each in generations] for name in used}
        top_names = sorted(frequencies, key=lambda name: -sum(frequencies[name]))[:max_count]
        names += [*top_names, ""]
        strips += [*(frequencies[name] for name in top_names), [np.nan] * len(generations)]
    figure, axes = make_figure("generation", left=0.3)
    axes.set_position((0.3, 0.17, 0.57, 0.75))
    extent = (0.5, len(generations) + 0.5, len(strips) - 1.5, -0.5)
    mappable = axes.imshow(
        strips[:-1], "YlGnBu", vmin=0, vmax=1, aspect="auto", interpolation="none", extent=extent
    )
    axes.set_yticks(range(len(names) - 1), [truncate_label(x, 20) for x in names[:-1]], size=8)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    rounds = [each["round"] for each in generations]
    for start in np.flatnonzero(np.diff(rounds)):
        axes.axvline(start + 1.5, color="black", lw=0.8)
    bar = figure.colorbar(mappable, figure.add_axes((0.885, 0.17, 0.02, 0.75)))
    bar.set_ticks([0, 0.5, 1], labels=["0%", "50%", "100%"], size=7)
    return figure


@apply_style
def plot_stack(source: Any) -> Figure:
    """Plot the ensemble's weights, numbered as in the leaderboard.

    Args:
        source: a fitted AutoML model, or its run directory.

    Example:
        >>> report.plot_stack(regressor).savefig("stack.png")
    """
    candidates = enumerate(get_summary(source).leaderboard[1:], 1)
    weights = {f"{i}. {row['model']}": row["weight"] for i, row in candidates if row["weight"]}
    return draw_bars(weights, "weight")


@apply_style
def plot_latency(source: Any) -> Figure:
    """Plot score against the latency of predicting one row.

    Args:
        source: a fitted AutoML model, or its run directory. The fit needs a budget of 10 s or more.

    Example:
        >>> report.plot_latency(regressor).savefig("latency.png")
    """
    summary = get_summary(source)
    timed = [row for row in summary.leaderboard if row["predict_ms"] > 0]
    ensemble, *candidates = require_data(timed, "timings")
    figure, axes = make_figure("milliseconds for one row", truncate_label(summary.metric))
    for name in dict.fromkeys(row["model"] for row in candidates):
        points = [(row["predict_ms"], row["score"]) for row in candidates if row["model"] == name]
        axes.plot(*zip(*points, strict=True), "o", ms=4, label=truncate_label(name))
    axes.plot(ensemble["predict_ms"], ensemble["score"], "k*", ms=11, label="ensemble")
    axes.set_xlim(left=0)
    axes.legend(fontsize=7, ncols=2)
    return figure
