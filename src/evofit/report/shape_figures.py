"""The plots of an additive model's lookup tables, and the report's account of constraints."""

import math
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from evofit.inspection.shape_functions import MISSING
from evofit.report.model_figures import load_estimator
from evofit.report.page import Page
from evofit.report.plotting import (
    BLUE,
    GREY,
    ORANGE,
    apply_style,
    format_tick,
    get_target_records,
    require_data,
    truncate_label,
)
from evofit.utils.formatting import format_list

_GRID_COLUMNS, _MAX_TERMS, _MAX_LEVELS, _MAX_CLASSES = 4, 40, 8, 6
_TAIL_FRACTION = 0.005  # of the rows, outside the axis at each end
_SUMS = {
    "identity": "the prediction",
    "log": "the logarithm of the prediction",
    "log1p": "the logarithm of 1 plus the prediction",
    "logit": "the log odds of the positive class",
    "softmax": "a score for each class, whose softmax is the probabilities",
}


def add_constraint_sections(page: Page, estimator: Any) -> None:
    constraints = getattr(estimator, "monotonic_constraints", None) or {}
    for sign, verb in ((1, "falls"), (-1, "rises")):
        if names := [str(name) for name, value in constraints.items() if value == sign]:
            subject = (
                "positive class's probability" if hasattr(estimator, "classes_") else "prediction"
            )
            page.lead.append(
                f"The {subject} never {verb} as {format_list(names, last=' or ')} rises."
            )
    if (shapes := getattr(estimator, "shape_functions_", None)) is None:
        return
    text = (
        f"An intercept and one contribution from each term sum to {_SUMS[shapes.attrs['link']]}. "
        "The exact tables are in shape_functions_, which evofit fit writes to shape_functions.csv."
    )
    page.add_section("The additive model", text)
    count = shapes.loc[shapes["feature_2"].isna(), "feature"].nunique()
    text = "By descending variance, on one scale. A dashed line marks a missing value."
    text += f" The first {_MAX_TERMS} of {count} are shown." * (count > _MAX_TERMS)
    page.add_plot("Shape functions", _draw_shape_functions, shapes, text)
    text = "Red adds to the features' own contributions, and blue subtracts. "
    text += "The first feature is horizontal, and both axes are in quantiles."
    text += " Each shows the class that it affects most." * ("class" in shapes)
    page.add_plot("Pairs", _draw_interactions, shapes, text)


def plot_shape_functions(source: Any) -> Figure:
    """Plot each feature's contribution to an additive model.

    Args:
        source: a model fitted with `additive=True`, or its run directory.

    Example:
        >>> additive = ef.AutoRegressor(max_trials=1, additive=True, cv=2, verbose=0).fit(X, y)
        >>> report.plot_shape_functions(additive).savefig("shapes.png")
    """
    return _draw_shape_functions(_load_shape_functions(source))


def plot_interactions(source: Any) -> Figure:
    """Plot each pair's contribution to an additive model, as a heat map.

    Args:
        source: a model fitted with `additive=True`, or its run directory.

    Example:
        >>> additive = ef.AutoRegressor(max_trials=1, additive=True, cv=2, verbose=0).fit(X, y)
        >>> report.plot_interactions(additive).savefig("pairs.png")
    """
    return _draw_interactions(_load_shape_functions(source))


def _load_shape_functions(source: Any) -> pd.DataFrame:
    get_target_records(source)  # raises for several targets
    return require_data(getattr(load_estimator(source), "shape_functions_", None), "additive model")


@apply_style
def _draw_shape_functions(shapes: pd.DataFrame) -> Figure:
    shapes = shapes[shapes["feature"].notna() & shapes["feature_2"].isna()]
    figure, panels = _make_panels(require_data(shapes, "additive terms"), row_height=1.75)
    for axes, rows in panels:
        by_class = [x for _, x in rows.groupby("class", sort=False)] if "class" in rows else [rows]
        for index, each in enumerate(by_class[:_MAX_CLASSES]):
            style = {"color": BLUE}
            if len(by_class) > 1:
                style = {"color": f"C{index}", "label": f" {truncate_label(each['class'].iloc[0])}"}
            (_draw_steps if each["lower"].notna().any() else _draw_levels)(axes, each, style)
        axes.axhline(0, color=GREY, lw=0.5, zorder=0)
        axes.yaxis.set(major_locator=MaxNLocator(3), major_formatter=format_tick)
    limits = np.array([axes.get_ylim() for axes, _ in panels])
    for axes, _ in panels:
        axes.set_ylim(limits.min(), limits.max())
    if "class" in shapes:
        figure.legend(
            *panels[0][0].get_legend_handles_labels(), loc="lower center", ncols=6, fontsize=7
        )
    return figure


def _draw_steps(axes: Axes, rows: pd.DataFrame, style: dict[str, Any]) -> None:
    missing, rows = rows.iloc[0], rows[1:]
    if missing["fraction"]:
        color = style["color"] if "label" in style else ORANGE
        axes.axhline(missing["contribution"], color=color, lw=0.8, ls="--")
    below = (rows["fraction"].cumsum() / (rows["fraction"].sum() or 1))[:-1].to_numpy()
    edges = rows["upper"][:-1].to_numpy() if len(rows) > 1 else np.zeros(1)
    central = (
        edges[(below > _TAIL_FRACTION) & (below < 1 - _TAIL_FRACTION)] if len(below) else edges
    )
    central = central if len(central) else edges
    margin = max(np.ptp(central) / 20, np.ptp(central) / len(central)) or abs(central[0]) or 1
    low, high = central[0] - margin, central[-1] + margin
    bounds = np.clip([*rows["lower"], np.inf], low, high)
    axes.stairs(rows["contribution"], bounds, baseline=None, lw=1.2, **style)
    axes.set_xlim(low, high)
    is_date = len(rows) > 1 and rows["value"].str.match(r"\[\d{4}-\d\d-").iloc[-1]
    formatter = (lambda days, _: str(np.datetime64(round(days), "D"))) if is_date else format_tick
    axes.xaxis.set(major_locator=MaxNLocator(2 if is_date else 4), major_formatter=formatter)


def _draw_levels(axes: Axes, rows: pd.DataFrame, style: dict[str, Any]) -> None:
    """Show the most frequent levels."""
    rows = rows[rows["fraction"] > 0].nlargest(_MAX_LEVELS, "fraction")
    axes.plot(range(len(rows)), rows["contribution"], "o", ms=3.5, **style)
    labels = [truncate_label(value, 9) for value in rows["value"]]
    axes.set_xticks(range(len(rows)), labels, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_xlim(-0.5, len(rows) - 0.5)


@apply_style
def _draw_interactions(shapes: pd.DataFrame) -> Figure:
    shapes = require_data(shapes[shapes["feature_2"].notna()], "pairs of features")
    figure, panels = _make_panels(shapes, row_height=2.1)
    for axes, rows in panels:
        suffix = ""
        if "class" in rows:
            label = (
                (rows["contribution"] ** 2 * rows["fraction"]).groupby(rows["class"]).sum().idxmax()
            )
            rows, suffix = rows[rows["class"] == label], f", class {truncate_label(label, 12)}"
        shape = -1, rows["value_2"].nunique()
        grid, fractions = (rows[x].to_numpy().reshape(shape) for x in ("contribution", "fraction"))
        limit = np.abs(grid[fractions > 0]).max() or 1
        seen = [fractions.any(axis=1), fractions.any(axis=0)]
        style: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "origin": "lower"}
        axes.imshow(grid[np.ix_(*seen)].T, aspect="auto", interpolation="none", **style)
        for axis, column, is_seen in zip(
            (axes.xaxis, axes.yaxis), ("value", "value_2"), seen, strict=True
        ):
            values = rows[column].unique()[is_seen]
            ticks = np.unique(np.linspace(0.1, 0.9, 3) * len(values) // 1).astype(int)
            axis.set_ticks(ticks, [_format_cell_label(value) for value in values[ticks]])
        axes.set_xlabel(
            f"color range ±{format_tick(float(f'{limit:.2g}'))}{suffix}", size=6, labelpad=1
        )
    return figure


def _format_cell_label(value: str) -> str:
    """Shorten a range to a bound."""
    if value != MISSING and value.startswith("[") and value.endswith(")") and ", " in value:
        lower, _, upper = value[1:-1].partition(", ")
        value = f"<{upper}" if lower == "-inf" else lower
    return truncate_label(value, 9)


def _make_panels(
    shapes: pd.DataFrame, row_height: float
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """Return a figure with titled axes for each term, and each term's rows."""
    terms = list(shapes.groupby("term", sort=False))[:_MAX_TERMS]
    row_count = math.ceil(len(terms) / _GRID_COLUMNS)
    height = row_height * row_count + 0.25
    figure, panels = Figure(figsize=(9.8, height)), []
    margins = {"left": 0.06, "right": 0.985, "top": 1 - 0.4 / height, "bottom": 0.7 / height}
    grid = figure.add_gridspec(row_count, _GRID_COLUMNS, **margins, hspace=0.85, wspace=0.33)
    for index, (name, rows) in enumerate(terms):
        axes = figure.add_subplot(grid[index])
        axes.set_title(textwrap.fill(truncate_label(name, 70), 36), size=7.5, pad=3)
        axes.tick_params(labelsize=6.5, pad=1)
        panels.append((axes, rows))
    return figure, panels
