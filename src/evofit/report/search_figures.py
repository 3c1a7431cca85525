"""The plots of searches, including AutoML's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from evofit.optimizers.ranking import find_pareto_front
from evofit.report.analysis import compute_parameter_importance, get_complete_trials, get_losses
from evofit.report.plotting import (
    BLUE,
    GREY,
    ORANGE,
    apply_style,
    draw_bars,
    get_target_records,
    make_figure,
    require_data,
    truncate_label,
)
from evofit.search.comparison import Comparison
from evofit.search.trial import Trial
from evofit.utils.arrays import Array

_MAX_POINTS = 1500


def _thin_points(values: Array) -> Array:
    return values[:: 1 + len(values) // _MAX_POINTS]


@apply_style
def plot_progress(source: Any) -> Figure:
    """Plot every trial's score, and the best so far, against time.

    Args:
        source: a search's result, a fitted AutoML model or `SearchCV`, or a run directory.

    Example:
        >>> report.plot_progress(result).savefig("progress.png")
    """
    records = get_target_records(source)
    trials = require_data(get_complete_trials(records), "complete trials")
    losses = get_losses(records, trials)[:, 0]
    sign = 1 if records.settings["directions"][0] == "minimize" else -1
    times = np.array([trial.get("elapsed", trial["number"]) for trial in trials])
    x = "seconds" if "elapsed" in trials[0] else "trial"
    figure, axes = make_figure(x, truncate_label(records.settings.get("metric", "value")))
    best = np.minimum.accumulate(losses)
    steps = np.append(np.unique(best, return_index=True)[1][::-1], len(best) - 1)
    axes.plot(
        _thin_points(times), sign * _thin_points(losses), ".", color=GREY, ms=4, label="trial"
    )
    axes.step(times[steps], sign * best[steps], where="post", color=BLUE, label="best so far")
    # Clip the worst 10% of trials, which would flatten the others.
    finite = np.sort(losses[np.isfinite(losses)])
    if len(finite) > 8 and (top := finite[int(0.9 * (len(finite) - 1))]) > finite.min():
        margin = 0.1 * (top - finite.min())
        axes.set_ylim(*sorted([sign * (finite.min() - margin), sign * (top + margin)]))
    if (
        0
        < (portfolio_size := records.get_latest_record("summary").get("recipes", 0))
        <= trials[-1]["number"]
    ):
        portfolio_end = min(
            t for t, x in zip(times, trials, strict=True) if x["number"] >= portfolio_size
        )
        axes.axvline(portfolio_end, color=ORANGE, lw=1, label="end of the initial portfolio")
    axes.legend()
    return figure


@apply_style
def plot_parameter_importance(source: Any) -> Figure:
    """Plot each parameter's main effect, as a fraction of the variance in trial ranks.

    Args:
        source: a search's result, a fitted AutoML model or `SearchCV`, or a run directory.
            It needs 12 complete trials.

    Example:
        >>> report.plot_parameter_importance(result).savefig("parameter_importance.png")
    """
    return draw_bars(
        compute_parameter_importance(get_target_records(source)), "fraction of variance explained"
    )


@apply_style
def plot_pareto_front(source: Any) -> Figure:
    """Plot every trial by its first two objectives, with the Pareto front marked.

    Args:
        source: the result of a search with several objectives, or its run directory.

    Example:
        >>> both = ef.minimize(lambda p: (objective(p), -p["n"]), space, 9, verbose=0)
        >>> report.plot_pareto_front(both).savefig("pareto_front.png")
    """
    records = get_target_records(source)
    trials = require_data(
        [t for t in get_complete_trials(records) if np.size(t["value"]) > 1], "second objective"
    )
    values = np.array([trial["value"] for trial in trials])
    front = find_pareto_front(get_losses(records, trials))
    figure, axes = make_figure("value_0", "value_1")
    axes.plot(*_thin_points(values[~front]).T[:2], ".", color=GREY, label="trial")
    axes.plot(*_thin_points(values[front]).T[:2], "o", color=ORANGE, ms=4, label="Pareto front")
    axes.legend()
    return figure


@apply_style
def plot_comparison(
    comparison: Comparison, measure: Callable[[Trial], Any] | None = None, name: str = "best value"
) -> Figure:
    """Plot the mean curves of `evofit.compare`, with 95% intervals.

    Args:
        comparison: what `evofit.compare` returned.
        measure: a function of the best trial so far, to plot in place of its value.
        name: the label of the vertical axis.

    Example:
        >>> found = ef.compare(objective, space, ["es", "random"], n_trials=9, repeats=3, verbose=0)
        >>> report.plot_comparison(found).savefig("comparison.png")
    """
    figure, axes = make_figure("trials", name, height=3.4)
    for optimizer, curve in comparison.curves(measure).groupby("optimizer", sort=False):
        axes.plot(curve["trials"], curve["mean"], label=truncate_label(optimizer, 30))
        axes.fill_between(curve["trials"], curve["low"], curve["high"], alpha=0.15, lw=0)
    axes.legend(fontsize=7)
    return figure
