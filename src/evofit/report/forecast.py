"""The plots and report page of a `Forecaster`."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from evofit.report.page import Page
from evofit.report.plotting import (
    BLUE,
    GREY,
    ORANGE,
    apply_style,
    format_tick,
    get_records,
    make_figure,
    require_data,
    truncate_label,
)
from evofit.storage import RunRecords
from evofit.utils.arrays import Array
from evofit.utils.errors import check_name


def _get_summary_item(source: Any, key: str) -> Any:
    return require_data(get_records(source).get_latest_record("summary").get(key), "forecast yet")


@apply_style
def plot_forecasts(source: Any, series: str = "typical") -> Figure:
    """History, and the median with 40% and 80% bands, for up to three series.

    Args:
        source: a fitted `Forecaster`, or its run directory.
        series: "typical" or "worst", by the loss in the last backtest window.

    Example:
        >>> figure = report.plot_forecasts(forecaster)
    """
    check_name("series", series, ("typical", "worst"))
    examples = require_data(_get_summary_item(source, "examples")[series], f"{series} series")
    height = 1.9 * len(examples) + 0.2
    figure = Figure(figsize=(9.6, height))
    figure.subplots_adjust(0.07, 0.45 / height, 0.98, 1 - 0.3 / height, hspace=0.5)
    for index, example in enumerate(examples):
        _draw_series(figure.add_subplot(len(examples), 1, index + 1), example)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="upper right", ncols=3)
    return figure


def _draw_series(axes: Axes, example: dict[str, Any]) -> None:
    values, times = np.array(example["values"], float), np.array(example["times"])
    if times.dtype.kind == "U":
        times = times.astype("datetime64[us]")
        axes.xaxis.set_major_locator(locator := AutoDateLocator())  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    axes.plot(times[: len(values)], values, color="black", linewidth=1, label="actual")
    _draw_bands(axes, times[example["backtest_start"] :], example["backtest"], ORANGE, "backtest")
    if example["forecast"]:
        _draw_bands(axes, times[len(values) :], example["forecast"], BLUE, "forecast")
    axes.yaxis.set_major_formatter(format_tick)
    title = f"{truncate_label(example['name'], 60)} (loss {example['loss']:.3g})"
    axes.set_title(title, loc="left", size=9)


def _draw_bands(axes: Axes, times: Array, quantiles: list[Any], color: str, label: str) -> None:
    low, inner_low, median, inner_high, high = np.array(quantiles, float).T
    times = times[: len(median)]
    for band in ((low, high), (inner_low, inner_high)):
        axes.fill_between(times, *band, color=color, alpha=0.2, linewidth=0)
    if len(median) == 1:  # a band of one step has no area
        axes.vlines(times, low, high, color=color, alpha=0.3, linewidth=6)
    axes.plot(times, median, color=color, marker="." if len(median) < 20 else "", label=label)


def _average_backtest(source: Any, by: str) -> pd.DataFrame:
    table = pd.DataFrame(_get_summary_item(source, "backtest"))
    weighted = table.drop(columns=["window", "step", "count"]).mul(table["count"], axis=0)
    return weighted.groupby(table[by]).sum().div(table["count"].groupby(table[by]).sum(), axis=0)


@apply_style
def plot_error_by_step(source: Any) -> Figure:
    """The backtest's scaled quantile loss at each step of the horizon, beside seasonal naive's.

    Args:
        source: a fitted `Forecaster`, or its run directory.

    Example:
        >>> figure = report.plot_error_by_step(forecaster)
    """
    means = _average_backtest(source, "step")
    figure, axes = make_figure("step", "scaled quantile loss")
    marker = "." if len(means) < 40 else ""
    axes.plot(means["naive_quantile_loss"], color=GREY, marker=marker, label="seasonal naive")
    axes.plot(means["quantile_loss"], color=BLUE, marker=marker, label="model")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_ylim(bottom=0)
    axes.legend()
    return figure


@apply_style
def _plot_coverage_by_step(source: Any) -> Figure:
    figure, axes = make_figure("step", "coverage")
    axes.axhline(0.8, color=GREY, linestyle="--")
    axes.plot(_average_backtest(source, "step")["coverage"], color=BLUE, marker=".")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_ylim(0, 1.02)
    return figure


def build_forecast_page(records: RunRecords) -> Page:
    page, summary = Page("Forecast"), records.get_latest_record("summary")
    if not summary:
        count = len(records.select_records("trial"))
        page.lead.append(f"The run has no model yet, after {count} trials. Resume it to finish.")
        return page
    page.lead += summary["description"]
    page.notes += summary["warnings"] + summary["notes"]
    caption = "The bands are the 40% and 80% intervals. The backtest is its last window."
    page.add_plot("Typical series", plot_forecasts, records, caption)
    page.add_plot("Worst series", partial(plot_forecasts, series="worst"), records)
    page.add_plot("Error by step", plot_error_by_step, records)
    page.add_plot("Coverage of the 80% interval", _plot_coverage_by_step, records)
    page.add_table("Covariates", summary["columns"])
    page.add_section("Details", collapsed=True)
    windows = _average_backtest(records, "window").reset_index().to_dict("records")
    page.add_table("Backtest windows", windows, "The earliest is first.")
    page.add_table("Candidates", summary["leaderboard"], wrap_last=True)
    return page
