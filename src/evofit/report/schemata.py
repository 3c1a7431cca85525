"""Makino and Kita's heat map of a search: each gene's value distribution by generation."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from evofit.report.analysis import GeneHistory, compute_gene_histories
from evofit.report.plotting import apply_style, get_target_records, require_data, truncate_label

MAX_GENES = 40
_ROW_INCHES = 0.115


@apply_style
def plot_schemata(source: Any, max_genes: int = MAX_GENES) -> Figure:
    """Plot, per gene and generation, the probability that an offspring inherits each value.

    Args:
        source: a search's result, a fitted AutoML model or `SearchCV`, or a run directory.
            Its optimiser must be based on SSE.
        max_genes: the maximum number of genes to show.

    Example:
        >>> report.plot_schemata(result).savefig("schemata.png")
    """
    return draw_histories(compute_gene_histories(get_target_records(source), max_genes))


@apply_style
def draw_histories(histories: list[GeneHistory]) -> Figure:
    require_data(histories, "schemata: only the optimisers based on SSE record them")
    # Bins of a range take half a row each, and only the ends are labelled.
    strips = [gene.probabilities.repeat(1 if gene.is_binned else 2, axis=0) for gene in histories]
    spacer = np.full((1, strips[0].shape[1]), np.nan)
    image = np.vstack([part for strip in strips for part in (strip, spacer)][:-1])
    height = len(image) * _ROW_INCHES / 2 + 1.0
    figure = Figure(figsize=(8, height))
    axes = figure.add_axes(
        (0.26, 0.45 / height, 0.63, 1 - 1.0 / height), xlabel="generation", yticks=[]
    )
    generations = histories[0].generations
    extent = (generations[0] - 0.5, generations[-1] + 0.5, len(image), 0)
    mappable = axes.imshow(
        image, "YlGnBu", vmin=0, vmax=1, aspect="auto", interpolation="nearest", extent=extent
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines["left"].set_visible(False)
    draw_text, top = partial(axes.text, va="center", transform=axes.get_yaxis_transform()), 0
    for gene, strip in zip(histories, strips, strict=True):
        draw_text(-0.01, top + len(strip) / 2, truncate_label(gene.name, 32), ha="right", size=8)
        labels = [gene.labels[0], gene.labels[-1]] if gene.is_binned else gene.labels
        for offset, value in zip(np.linspace(1, len(strip) - 1, len(labels)), labels, strict=True):
            draw_text(1.01, top + offset, truncate_label(_format_switch(value), 14), size=7)
        top += len(strip) + 1
    bar = figure.add_axes((0.26, 1 - 0.4 / height, 0.63, 0.08 / height))
    figure.colorbar(mappable, bar, location="top").ax.tick_params(labelsize=7)
    figure.text(0.25, 1 - 0.4 / height, "probability in offspring", ha="right", size=8)
    return figure


def _format_switch(value: Any) -> Any:
    return ("on" if value else "off") if isinstance(value, bool) else value


def describe_convergence(histories: list[GeneHistory]) -> str:
    """Return a sentence on the first genes to converge, switches before others."""
    # A switch that was never on is untried, and has not converged to off.
    tried = [g for g in histories if g.labels[0] is not False or g.probabilities[1:].any()]
    converged = [(gene, found) for gene in tried if (found := gene.find_convergence())][:6]
    clauses = []
    for gene, (generation, value) in sorted(converged, key=lambda entry: entry[1][0]):
        preposition = "near " if gene.is_binned else "" if isinstance(value, bool) else "at "
        label = truncate_label(_format_switch(value))
        clauses.append(f"{gene.name} {preposition}{label} from generation {generation}")
    if not clauses:
        return "No gene has converged to one value."
    return f"The search converged to {'; '.join(clauses)}."
