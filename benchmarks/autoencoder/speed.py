"""Whole GA and ES runs beside compiled JAX and pymoo. Compilation is timed for no one.

python -m benchmarks.autoencoder.speed
"""

import timeit

import jax
import numpy as np
import pandas as pd

import evofit as ef
from benchmarks.autoencoder.peers import compile_jax_run, run_pymoo
from benchmarks.common import print_table
from evofit.papers.okada import sample_images

GENERATIONS = 300


def measure_generation_ms(algorithm, X, m):
    """Milliseconds per generation. JAX gets the faster of its two random generators."""

    def run_evofit():
        settings = {"generations": GENERATIONS, "init_range": 5, "early_stopping": False}
        ef.Autoencoder(m, loss="mae", optimizer=algorithm, random_state=0, **settings).fit(X)

    def time_best_run(function, generations=GENERATIONS, repeat=2):
        return 1000 * min(timeit.repeat(function, number=1, repeat=repeat)) / generations

    def time_jax_run(generator):
        key = jax.random.key(0, impl=generator)
        run = compile_jax_run(algorithm, X.shape[1], m, GENERATIONS).lower(key, X).compile()
        return time_best_run(lambda: run(key, X).block_until_ready(), repeat=1)

    row = {
        "evofit": time_best_run(run_evofit),
        "JAX": min(map(time_jax_run, ("threefry2x32", "rbg"))),
    }
    row["pymoo"] = time_best_run(lambda: run_pymoo(algorithm, X, m, 8), 8, 1)
    return row | {"JAX / evofit": row["JAX"] / row["evofit"]}


def main():
    digits = sample_images(None, 0)[0].astype(np.float32)
    unaligned = np.random.default_rng(0).random((203, 91), np.float32)
    shapes = [(digits, 7), (digits, 32), (digits, 58), (unaligned[:77, :37], 11), (unaligned, 21)]
    rows = {
        f"{algorithm.upper()}, {len(X)} × {X.shape[1]}, M = {m}": measure_generation_ms(
            algorithm, X, m
        )
        for algorithm in ("es", "ga")
        for X, m in shapes
    }
    print_table("Milliseconds per generation", pd.DataFrame(rows).T)


if __name__ == "__main__":
    main()
