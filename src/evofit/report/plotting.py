"""What all plots share: access to a run's records, the style, and SVG rendering."""

import io
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sized
from functools import cache, wraps
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evofit.automl.multioutput import MULTIOUTPUT_JOB as SEVERAL
from evofit.automl.summary import FitSummary
from evofit.storage import RunRecords, read_run
from evofit.utils.errors import EvofitError

BLUE, ORANGE, GREY = "#2b6cb0", "#dd6b20", "#a0aec0"
_MAX_BARS = 15
_JAPANESE_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "Yu Gothic", "Meiryo", "IPAexGothic")


class NothingToPlotError(EvofitError):
    """The run has no records of this kind."""


def require_data[T: Sized](value: T | None, description: str) -> T:
    if value is None or not len(value):
        raise NothingToPlotError(f"This run has no {description}.")
    return value


def get_target_records(source: Any) -> RunRecords:
    """Return the records of a search, an autoencoder or a single-target model."""
    if (records := get_records(source)).job == SEVERAL:
        raise EvofitError(
            "A plot needs one target. Pass model.named_estimators_[target], or that target's "
            "subdirectory of the run directory."
        )
    return records


def get_records(source: Any) -> RunRecords:
    if isinstance(source, str | os.PathLike):
        return read_run(source)
    source = getattr(source, "result_", source)
    records = getattr(source, "records_", None) or getattr(source, "records", source)
    if not isinstance(records, RunRecords):
        raise EvofitError(
            f"source must be a fitted model, a result or a run directory; got {source!r:.80}."
        )
    return records


def get_summary(source: Any) -> FitSummary:
    records = get_target_records(source)
    if records.job == "forecast":
        raise NothingToPlotError("This plot needs an AutoML model; got a Forecaster.")
    record = records.get_latest_record("summary")
    return FitSummary.from_data(require_data(record, "final model yet"))


@cache
def _get_style() -> dict[Any, Any]:
    installed = set(font_manager.get_font_names())
    return {
        "text.parse_math": False,  # a $ in a name is a dollar sign
        "svg.fonttype": "none",  # the browser draws the text, in fonts that it has
        "font.family": [
            "DejaVu Sans",
            *(name for name in _JAPANESE_FONTS if name in installed),
            "sans-serif",
        ],
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }


def apply_style[**P](draw: Callable[P, Figure]) -> Callable[P, Figure]:
    @wraps(draw)
    def draw_with_style(*args: P.args, **kwargs: P.kwargs) -> Figure:
        with matplotlib.rc_context(_get_style()):
            return draw(*args, **kwargs)

    return draw_with_style


def make_figure(
    x_label: str = "", y_label: str = "", *, left: float = 0.16, height: float = 3.0
) -> tuple[Figure, Axes]:
    """Use fixed margins, because automatic layout doubles the drawing time."""
    figure = Figure(figsize=(4.8, height))
    axes = figure.add_axes(
        (left, 0.5 / height, 0.96 - left, 1 - 0.6 / height), xlabel=x_label, ylabel=y_label
    )
    return figure, axes


def draw_bars(values: Mapping[str, float], label: str) -> Figure:
    names = sorted(require_data(values, label), key=values.__getitem__, reverse=True)[:_MAX_BARS]
    figure, axes = make_figure(label, left=0.38)
    axes.barh(range(len(names)), [values[name] for name in names], color=BLUE)
    axes.set_yticks(range(len(names)), [truncate_label(name) for name in names], size=8)
    axes.set_ylim(max(len(names), 5) - 0.4, -0.6)
    return figure


def format_tick(value: float, _position: object = None) -> str:
    """Return a tick label such as 250k. Years are not abbreviated."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def truncate_label(name: object, length: int = 24) -> str:
    """Truncate to the width of about `length` Latin letters, without control characters."""
    text = f"{name:.3g}" if isinstance(name, float) else re.sub(r"[\x00-\x1f]", " ", str(name))
    length = length if text.isascii() else length * 2 // 3
    return text if len(text) <= length else text[: length - 1] + "…"


def render_svg(figure: Figure) -> str:
    buffer = io.StringIO()
    with matplotlib.rc_context(_get_style()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(
            buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    svg = buffer.getvalue()
    return svg[svg.index("<svg") :]
