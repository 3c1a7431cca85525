"""Training beside a busy process: all cores against one thread, in wall time.

python -m benchmarks.autoencoder.load [THREADS]
"""

import subprocess
import sys
import time

import numpy as np
import pandas as pd

import evofit as ef
from benchmarks.common import CORES, print_table
from evofit.papers.okada import sample_images

GENERATIONS, REPEATS = 300, 3


def measure_generation_ms(X, optimizer, threads):
    settings = {"generations": GENERATIONS, "early_stopping": False, "random_state": 0}
    started = time.perf_counter()
    ef.Autoencoder(58, optimizer=optimizer, n_jobs=threads, **settings).fit(X)
    return 1000 * (time.perf_counter() - started) / GENERATIONS


def compare_thread_counts(X, threads):
    """Interleave the thread counts, so that both are exposed to the same noise."""
    rows = {}
    for optimizer in ("auto", "es", "ga"):
        timings = [
            [measure_generation_ms(X, optimizer, n) for n in (1, threads)] for _ in range(REPEATS)
        ]
        one, many = np.median(timings, axis=0)
        rows[optimizer] = {"1 thread": one, f"{threads} threads": many, "ratio": many / one}
    return pd.DataFrame(rows).T


def main(threads=CORES):
    X = sample_images(None, 0)[0].astype(np.float32)
    print_table("Milliseconds per generation, alone", compare_thread_counts(X, threads))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            print_table("Beside one busy process", compare_thread_counts(X, threads))
        finally:
            busy.kill()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
