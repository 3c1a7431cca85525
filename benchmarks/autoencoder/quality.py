"""The default optimiser's error beside PCA's and backpropagation's.

python -m benchmarks.autoencoder.quality small | large | rough | paper-es
"""

import sys
import time

import numpy as np
import pandas as pd
from scipy.ndimage import zoom
from sklearn.decomposition import PCA

import evofit as ef
from benchmarks.common import DATA, ResourceMonitor, print_table
from evofit.papers.okada import sample_images


def load_optdigits(name="optdigits.tra"):
    return pd.read_csv(DATA / "papers" / name, header=None)


def fit_and_time(model, X):
    started = time.perf_counter()
    model.fit(X)
    return lambda rows: model.inverse_transform(
        model.transform(rows)
    ), time.perf_counter() - started


def compute_absolute_error(X, reconstructed):
    return abs(X - reconstructed)


def compute_squared_error(X, reconstructed):
    return (X - reconstructed) ** 2


def score_result(result, loss, train, test):
    reconstruct, seconds = result
    errors = {
        name: 100 * float(loss(X, reconstruct(X)).mean())
        for name, X in (("train", train), ("test", test))
    }
    return errors | {"seconds": seconds}


def benchmark_small_table():
    """The paper's 100 + 100 images, in three draws that the defaults were not chosen on."""
    from benchmarks.autoencoder.peers import train_by_backpropagation

    rows = []
    for seed in (101, 102, 103):
        train, test = sample_images(load_optdigits(), seed)
        for m in (7, 32, 58):
            autoencoder = ef.Autoencoder(m, loss="mae", random_state=seed)
            results = {
                "evofit, default": fit_and_time(autoencoder, train),
                "backpropagation, same regulariser": train_by_backpropagation(
                    train, m, compute_absolute_error, steps=3000, rate=0.02, swap_rate=0.15
                ),
                "PCA": fit_and_time(PCA(m), train),
            }
            if m == 58:
                generations = 1_000_000 // (2 * m + 2)
                autoencoder = ef.Autoencoder(
                    m, loss="mae", early_stopping=False, generations=generations, random_state=seed
                )
                results["evofit, a million evaluations"] = fit_and_time(autoencoder, train)
                results["backpropagation, as many steps"] = train_by_backpropagation(
                    train, m, compute_absolute_error, steps=generations, rate=0.02
                )
            rows += [
                {"": f"M = {m}, {name}"} | score_result(r, compute_absolute_error, train, test)
                for name, r in results.items()
            ]
    print_table("MAE (%)", pd.DataFrame(rows).groupby("", sort=False).mean())


def make_enlarged_digits(name, count):
    """Digits enlarged to 20 × 20, and shifted at random within 28 × 28."""
    rng = np.random.default_rng(0)
    images = zoom(
        load_optdigits(name).to_numpy()[:, :64].reshape(-1, 8, 8) / 16, (1, 2.5, 2.5), order=1
    )
    out = np.zeros((count, 28, 28), np.float32)
    for canvas, (i, j) in zip(out, rng.integers(9, size=(count, 2)), strict=True):
        canvas[i : i + 20, j : j + 20] = images[rng.integers(len(images))]
    return out.reshape(count, -1).clip(0, 1)


def benchmark_large_table():
    train, test = (
        make_enlarged_digits("optdigits.tra", 60_000),
        make_enlarged_digits("optdigits.tes", 5000),
    )
    autoencoder = ef.Autoencoder(64, time_budget=59, random_state=0)
    with ResourceMonitor() as watch:
        results = {"evofit": fit_and_time(autoencoder, train)}
    print(f"Peak memory: {watch.peak / 1e9:.2f} GB")
    for count in (2000, 60_000):
        history = ef.Autoencoder(64, generations=300, random_state=0).fit(train[:count]).history_
        print(f"{count:,} rows: {1000 * np.ptp(history['seconds']) / 299:.2f} ms a generation")

    from benchmarks.autoencoder.peers import train_by_backpropagation

    trials = {
        r: train_by_backpropagation(train, 64, compute_squared_error, seconds=4, rate=r)
        for r in (0.003, 0.01, 0.03)
    }
    rate = min(trials, key=lambda r: compute_squared_error(test, trials[r][0](test)).mean())
    results[f"backpropagation, rate {rate}"] = train_by_backpropagation(
        train, 64, compute_squared_error, seconds=60, rate=rate
    )
    results["PCA"] = fit_and_time(PCA(64), train)
    rows = {
        name: score_result(result, compute_squared_error, train[:5000], test)
        for name, result in results.items()
    }
    print_table("MSE (%)", pd.DataFrame(rows).T)


def benchmark_nondifferentiable():
    """Binary codes and a loss that counts misses: neither has a useful gradient."""
    from benchmarks.autoencoder.peers import train_by_backpropagation

    train, test = (
        load_optdigits(name).to_numpy()[:, :64] / 16 for name in ("optdigits.tra", "optdigits.tes")
    )
    rows = {}
    for bits in (4, 8, 16, 32):
        autoencoder = ef.Autoencoder(
            bits, activation="step", generations=10_000, early_stopping=False, random_state=0
        )
        rows[f"{bits} bits, evofit"] = score_result(
            fit_and_time(autoencoder, train), compute_squared_error, train, test
        )
        peer_results = [
            train_by_backpropagation(
                train, bits, compute_squared_error, steps=10_000, rate=r, binary=True
            )
            for r in (0.003, 0.01, 0.03)
        ]
        best = min(
            (score_result(result, compute_squared_error, train, test) for result in peer_results),
            key=lambda row: row["test"],
        )
        rows[f"{bits} bits, straight-through"] = best
    print_table("MSE (%); straight-through has the best of three rates", pd.DataFrame(rows).T)

    def count_misses(X, reconstructed):
        return abs(X - reconstructed) > 0.1

    autoencoder = ef.Autoencoder(
        8, loss=count_misses, generations=3000, early_stopping=False, random_state=0
    )
    rows = {
        "evofit, on that loss": score_result(
            fit_and_time(autoencoder, train), count_misses, train, test
        )
    }
    for loss in (compute_squared_error, compute_absolute_error):
        result = train_by_backpropagation(train, 8, loss, steps=10_000)
        rows[f"backpropagation, on {loss.__name__.split('_')[1]} error"] = score_result(
            result, count_misses, train, test
        )
    print_table("Pixels off by more than 0.1 (%), M = 8", pd.DataFrame(rows).T)


def benchmark_paper_es():
    """Which change to the paper's ES gives the paper's figures: 13.8% at M = 7, 7.9% at M = 58."""
    train, test = sample_images(load_optdigits(), 0)
    rows = {}
    for loss, start, sigma in (
        ("mae", 5, 0.1),
        ("mae", 0.1, 0.1),
        ("mae", 5, 0.03),
        ("mae", 0.1, 0.01),
    ):
        row = rows[f"{loss}, start ±{start}, σ = {sigma}"] = {}
        for m in (7, 58):
            settings = {"init_range": start, "generations": 10_000, "early_stopping": False}
            model = ef.Autoencoder(
                m, loss=loss, optimizer=ef.ES(sigma=sigma), random_state=0, **settings
            )
            row[f"M = {m}"] = score_result(
                fit_and_time(model, train), compute_absolute_error, train, test
            )["train"]
    print_table("Training MAE (%), one run each", pd.DataFrame(rows).T)


if __name__ == "__main__":
    {
        "small": benchmark_small_table,
        "large": benchmark_large_table,
        "rough": benchmark_nondifferentiable,
        "paper-es": benchmark_paper_es,
    }[sys.argv[1]]()
