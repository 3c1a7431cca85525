"""One self-contained HTML page of sentences, plots and tables."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import jinja2
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure

from evofit.report.plotting import NothingToPlotError, render_svg
from evofit.storage import write_atomically
from evofit.storage.files import PathLike

_MAX_ROWS = 200


@dataclass
class Page:
    title: str
    lead: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sections: list[dict[str, Any]] = field(default_factory=lambda: [{"blocks": []}])

    def add_section(self, title: str, text: str = "", *, collapsed: bool = False) -> None:
        """Start a section for the blocks that follow. An empty section is not rendered."""
        self.sections.append({"title": title, "text": text, "collapsed": collapsed, "blocks": []})

    @property
    def blocks(self) -> list[dict[str, Any]]:
        return cast(list[dict[str, Any]], self.sections[-1]["blocks"])

    def add_plot[T](
        self, title: str, draw: Callable[[T], Figure], source: T, text: str = ""
    ) -> None:
        """Add `draw(source)`, unless the run has no data for it."""
        with suppress(NothingToPlotError):
            figure = draw(source)
            # Matplotlib escapes the text in its SVG.
            block = {"svg": Markup(render_svg(figure)), "wide": figure.get_figwidth() > 6}
            self.blocks.append({"title": title, "text": text, **block})

    def add_table(
        self,
        title: str,
        rows: list[dict[str, Any]],
        text: str = "",
        *,
        wrap_last: bool = False,
        wide: bool = True,
    ) -> None:
        """With `wrap_last`, the last column holds sentences, which wrap to fit a narrow screen."""
        if len(rows) > _MAX_ROWS:
            text = f"{text} The first {_MAX_ROWS} of {len(rows):,} are shown."
        if rows:
            block = {"rows": rows[:_MAX_ROWS], "wide": wide, "wrap_last": wrap_last}
            self.blocks.append({"title": title, "text": text, **block})

    def write_html(self, path: PathLike) -> None:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("evofit.report", ""), autoescape=True
        )
        environment.filters["cell"] = _format_cell
        with write_atomically(path) as file:
            html = environment.get_template("page.html").render(vars(self))
            file.write(html.encode(errors="replace"))


def _format_cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={_format_cell(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_cell, value))
    if isinstance(value, float):
        return (
            "" if np.isnan(value) else f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
        )
    return str(value)[:500]
