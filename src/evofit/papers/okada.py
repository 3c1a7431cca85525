"""Okada's comparison of a GA and an ES at training autoencoders on handwritten digits."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from evofit.autoencoder.estimator import Autoencoder
from evofit.papers.batch import run_tasks
from evofit.report.page import Page
from evofit.report.plotting import BLUE, ORANGE, apply_style, make_figure
from evofit.storage import RunDirectory, compute_fingerprint
from evofit.utils.arrays import Array, make_rng, resolve_seed
from evofit.utils.errors import EvofitError

_RNG_LABEL = "images"
FULL, QUICK = (10, 10_000), (2, 500)  # runs and generations
PERCENTS = range(10, 100, 10)
SIZES = [math.ceil(64 * percent / 100) for percent in PERCENTS]
TABLE_1 = {
    "GA mean": [18.27, 17.89, 17.78, 16.73, 17.92, 14.68, 17.02, 10.59, 12.38],
    "GA best": [18.20, 14.87, 12.18, 10.32, 10.90, 8.53, 8.44, 8.10, 8.00],
    "ES mean": [13.80, 12.86, 11.63, 11.01, 10.34, 9.41, 8.74, 8.40, 7.90],
    "ES best": [13.10, 12.31, 11.38, 10.76, 9.99, 8.87, 8.50, 7.98, 7.33],
}
TABLE_2 = {"GA": {7: 18.61, 32: 12.40, 58: 9.30}, "ES": {7: 14.34, 32: 10.99, 58: 8.07}}


def sample_images(table: pd.DataFrame | None, seed: int) -> tuple[Array, Array]:
    """Return (100, 64) training and test images in [0, 1]: ten random ones of each digit."""
    if table is None:
        from sklearn.datasets import load_digits

        pixels, digits = load_digits(return_X_y=True)
    else:
        values = table.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
        if values.shape[1] != 65 or not np.isin(values, range(17)).all():
            raise EvofitError(
                "--data must be optdigits.tra: 64 counts from 0 to 16, then the digit."
            )
        pixels, digits = values[:, :64], values[:, 64]
    if any((digits == digit).sum() < 20 for digit in range(10)):
        raise EvofitError("--data must have at least 20 images of each digit.")
    rng = make_rng(resolve_seed(seed), _RNG_LABEL)
    rows = np.array(
        [rng.choice(np.flatnonzero(digits == digit), 20, replace=False) for digit in range(10)]
    )
    return pixels[rows[:, :10].ravel()] / 16, pixels[rows[:, 10:].ravel()] / 16


def _fit_and_reconstruct(train: Array, test: Array, params: dict[str, Any]) -> dict[str, Any]:
    model = Autoencoder(**params, init_range=5, early_stopping=False, n_jobs=1).fit(train)
    return {
        name: model.inverse_transform(model.transform(X))
        for name, X in (("train", train), ("test", test))
    }


def run_experiment(
    table: pd.DataFrame | None, loss: str, path: Path, *, quick: bool, seed: int, workers: int
) -> Page:
    train, test = sample_images(table, seed)
    runs, generations = QUICK if quick else FULL
    tasks = {
        f"{algorithm}-{size}-{run}": {
            "optimizer": algorithm.lower(),
            "n_hidden": size,
            "loss": loss,
            "generations": generations,
            "random_state": 1000 * seed + run,
        }
        for run in range(runs)
        for size in reversed(SIZES)
        for algorithm in TABLE_2
    }
    with RunDirectory(path, "Okada's experiment") as run_directory:
        settings = {"loss": loss, "generations": generations, "seed": seed}
        run_directory.begin_run({"data": compute_fingerprint(train, test)} | settings)
        results = run_tasks(
            partial(_fit_and_reconstruct, train, test), tasks, run_directory, workers
        )

    rows = []
    for name, reconstructed in results.items():
        errors: dict[str, float] = {}
        for split, X in (("train", train), ("test", test)):
            mse = float(np.mean((reconstructed[split] - X) ** 2))
            mae = float(np.abs(reconstructed[split] - X).mean())
            values = {"MAE": mae, "MSE": mse, "RMSE": mse**0.5}
            errors |= {f"{split} {metric}": 100 * value for metric, value in values.items()}
        rows.append({"name": name, "algorithm": name[:2], "M": tasks[name]["n_hidden"], **errors})
    scores = pd.DataFrame(rows).sort_values("train MAE")
    best = scores.groupby(["algorithm", "M"]).first()
    mean = scores.groupby(["algorithm", "M"]).mean(numeric_only=True)

    images = "scikit-learn's digits" if table is None else "optdigits"
    page = Page("Okada: a GA against an ES for training autoencoders")
    page.lead = [
        f"{runs} runs of {generations:,} generations for each size, on {images}, with {loss} as "
        f"the fitness.",
        "The paper defines its error as MSE, but its figures fit MAE, so they are set beside MAE "
        "here.",
    ]
    page.add_table("Table 1: training error (%)", _build_training_table(mean, best))
    page.add_table("Table 2: test error (%) of the best run", _build_test_table(best))
    page.add_plot("Training error against hidden units", _plot_errors, mean)
    for split, X in (("train", train), ("test", test)):
        grids = {f"{split} images": X} | {
            f"{algorithm}, M = {size}": results[best.loc[(algorithm, size), "name"]][split]
            for algorithm in TABLE_2
            for size in TABLE_2[algorithm]
        }
        page.add_plot(
            f"The {split} images and the best runs' reconstructions", _plot_image_grids, grids
        )
    return page


def _build_training_table(mean: pd.DataFrame, best: pd.DataFrame) -> list[dict[str, Any]]:
    rows = []
    for row, published in TABLE_1.items():
        algorithm, statistic = row.split()
        measured = (mean if statistic == "mean" else best).loc[algorithm]
        lines = {"paper": published} | {
            error: measured[f"train {error}"].round(2) for error in ("MAE", "MSE", "RMSE")
        }
        for source, values in lines.items():
            rows.append(
                {"": row, "error": source}
                | {f"M={m}": v for m, v in zip(SIZES, values, strict=True)}
            )
    return rows


def _build_test_table(best: pd.DataFrame) -> list[dict[str, Any]]:
    return [
        {"": algorithm, "M": size, "paper": published}
        | {
            error: round(best.loc[(algorithm, size), f"test {error}"], 2)
            for error in ("MAE", "MSE", "RMSE")
        }
        for algorithm, by_size in TABLE_2.items()
        for size, published in by_size.items()
    ]


@apply_style
def _plot_errors(mean: pd.DataFrame) -> Figure:
    figure, axes = make_figure("hidden units, M", "mean training MAE (%)")
    for algorithm, color in (("GA", ORANGE), ("ES", BLUE)):
        axes.plot(SIZES, mean.loc[algorithm]["train MAE"], "o-", color=color, label=algorithm)
        axes.plot(
            SIZES, TABLE_1[f"{algorithm} mean"], "x--", color=color, label=f"{algorithm}, paper"
        )
    axes.set_ylim(bottom=0)
    axes.legend(ncols=2)
    return figure


@apply_style
def _plot_image_grids(grids: dict[str, Array]) -> Figure:
    figure = Figure(figsize=(8, 4.4))
    for index, (title, images) in zip((0, 1, 2, 3, 5, 6, 7), grids.items(), strict=True):
        axes = figure.add_axes(
            (index % 4 / 4 + 0.005, 0.5 - index // 4 / 2, 0.24, 0.44), title=title
        )
        mosaic = images.reshape(10, 10, 8, 8).transpose(0, 2, 1, 3).reshape(80, 80)
        axes.imshow(mosaic, "gray_r", vmin=0, vmax=1, interpolation="nearest")
        axes.set_axis_off()
    return figure
