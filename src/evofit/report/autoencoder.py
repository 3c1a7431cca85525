"""The plots and the report page of an autoencoder."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from evofit.report.page import Page
from evofit.report.plotting import (
    BLUE,
    ORANGE,
    apply_style,
    get_target_records,
    make_figure,
    require_data,
)
from evofit.storage import RunRecords
from evofit.tables.frames import to_frame
from evofit.utils.errors import EvofitError

_MIN_LOG_SCALE_RATIO = 100  # a loss that falls further would look flat on a linear axis


@apply_style
def plot_loss(source: Any) -> Figure:
    """Plot an autoencoder's training and validation loss.

    Args:
        source: a fitted `Autoencoder`, or its run directory.

    Example:
        >>> report.plot_loss(autoencoder).savefig("loss.png")
    """
    evaluations = require_data(get_target_records(source).select_records("loss"), "loss history")
    figure, axes = make_figure("generation", "loss")
    for layer in sorted({record["layer"] for record in evaluations}):
        # A resumed run repeats the evaluations since its last checkpoint.
        latest = {each["generation"]: each for each in evaluations if each["layer"] == layer}
        for key, name, style in (("loss", "training", "-"), ("validation_loss", "validation", ":")):
            if np.isfinite(values := [each[key] for each in latest.values()]).any():
                label = f"layer {layer + 1}, {name}"
                axes.plot(list(latest), values, style, color=f"C{layer}", label=label)
    losses = [record["loss"] for record in evaluations]
    if 0 < _MIN_LOG_SCALE_RATIO * min(losses) < max(losses):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    else:
        axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    axes.legend()
    return figure


@apply_style
def plot_reconstructions(source: Any, X: Any = None) -> Figure:
    """Plot rows above their reconstructions, on the network's scale.

    Args:
        source: a fitted `Autoencoder`, or the run directory of `evofit autoencode`.
        X: for a model, a table whose first eight rows are shown.

    Example:
        >>> report.plot_reconstructions(autoencoder, X).savefig("rows.png")
    """
    if X is None:
        examples = require_data(get_target_records(source).get_latest_record("examples"), "rows")
        rows, reconstructed = np.array(examples["rows"]), np.array(examples["reconstructions"])
    else:
        from evofit.autoencoder.reporting import compute_scaled_reconstructions

        rows, reconstructed = compute_scaled_reconstructions(source, X[:8])
    figure, axes = make_figure("network feature", left=0.22)
    spacers = np.full_like(rows, np.nan)
    image = np.stack([rows, reconstructed, spacers], axis=1).reshape(-1, rows.shape[1])[:-1]
    axes.imshow(image, "viridis", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    ticks = [i for i in range(len(image)) if i % 3 < 2]
    axes.set_yticks(ticks, ["input", "reconstruction"] * len(rows), size=7)
    return figure


@apply_style
def plot_scores(source: Any, X: Any = None) -> Figure:
    """Plot a histogram of the anomaly scores, and the threshold.

    Args:
        source: a fitted `Autoencoder`, or the run directory of `evofit autoencode`.
        X: for a model, the table to score.

    Example:
        >>> report.plot_scores(autoencoder, X).savefig("scores.png")
    """
    if X is None:
        examples = get_target_records(source).get_latest_record("examples")
    else:
        from evofit.autoencoder.reporting import make_scores_record

        examples = make_scores_record(source, source.assess(X))
    histogram = require_data(examples.get("histogram", {}), "anomaly scores")
    figure, axes = make_figure("anomaly score", "rows")
    axes.stairs(histogram["counts"], histogram["edges"], fill=True, color=BLUE)
    axes.set_yscale("symlog", linthresh=1)  # so that a single row shows
    axes.yaxis.set_major_formatter("{x:,.0f}")
    if "threshold" in examples:
        axes.axvline(examples["threshold"], color=ORANGE, label="threshold")
        axes.legend()
    return figure


def add_examples_record(model: Any, X: Any) -> RunRecords:
    """Return a fitted autoencoder's records, with the most anomalous rows of `X`."""
    from evofit.autoencoder.estimator import Autoencoder
    from evofit.autoencoder.reporting import make_examples_record

    if not isinstance(model, Autoencoder):
        raise EvofitError("X is only accepted if source is a fitted Autoencoder.")
    index, records = to_frame(X).index, model.records_
    is_range = index.equals(pd.RangeIndex(len(index)))
    labels = pd.DataFrame({} if is_range else {"index": index.to_flat_index()}, range(len(index)))
    examples = make_examples_record(model, X, model.assess(X), labels)
    return RunRecords(records.job, records.settings, [*records.journal, examples])


def build_autoencoder_page(records: RunRecords) -> Page:
    page, examples = Page("Autoencoder"), records.get_latest_record("examples")
    network, caption = _describe_network(records), "Rows are numbered from 1."
    if "anomalies" in examples:
        rows = sum(examples["histogram"]["counts"])
        page.lead.append(f"Anomalies: {examples['anomalies']:,} of {rows:,} rows.")
        page.lead.append("An anomaly is unusual for this table, which does not make it wrong.")
        caption += f" A score above {examples['threshold']:.4g} makes a row an anomaly."
    else:
        page.lead, network = network, []
    page.add_table("Most anomalous rows", examples.get("worst", []), caption, wrap_last=True)
    page.add_plot("Anomaly scores", plot_scores, records)
    page.add_plot("Reconstructions", plot_reconstructions, records, "In order of error.")
    page.add_plot("Loss", plot_loss, records, " ".join(network))
    columns = sorted(examples.get("columns", []), key=lambda column: not column["note"])
    page.add_table("Column types", columns)
    return page


def _describe_network(records: RunRecords) -> list[str]:
    sentences = []
    if examples := records.get_latest_record("examples"):
        sentences.append(
            f"Mean reconstruction error on these rows: {examples['error']:.4g} "
            f"({records.settings['loss']}, on columns scaled to 0 to 1). "
            f"Baseline (the mean row): {examples['baseline']:.4g}."
        )
    if last := records.get_latest_record("loss"):
        sizes = " → ".join(str(layer[0]) for layer in records.settings["layers"])
        sentences.append(
            f"The network has {sizes} hidden units, trained for {last['generation']:,} generations "
            f"in {last['seconds']:.0f} s."
        )
    return sentences
