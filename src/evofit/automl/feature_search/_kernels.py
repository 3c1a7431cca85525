"""Compiled loops that score one feature. They allocate nothing, which would slow compilation."""

from typing import Any

import numpy as np

from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel

BIN_COUNT = 16


@compile_kernel()
def bin_values(values: Array, sample: Array, bins: Array) -> None:
    """Add to `bins` by the quantiles of the sorted `sample`. Missing values go to `BIN_COUNT`."""
    previous = np.float32(-np.inf)
    for j in range(1, BIN_COUNT if len(sample) else 0):
        edge = sample[j * len(sample) // BIN_COUNT]
        # A value that fills a whole bin, as an exact 0 may, is separated from those just above it.
        threshold = np.nextafter(edge, np.float32(np.inf)) if edge == previous else edge
        previous = edge
        for i in range(len(bins)):
            bins[i] += values[i] >= threshold
    for i in range(len(bins)):
        bins[i] = bins[i] if -np.inf < values[i] < np.inf else BIN_COUNT


@compile_kernel()
def predict_newton_steps(
    bins: Array, sums: Array, gradient: Array, hessian: Array, edges: Array, steps: Array
) -> None:
    """Fill `steps` with the Newton step of each row's bin, from earlier blocks of rows alone.

    `sums` has each bin's initial (gradient, hessian), and its last row is for rows with no bin.
    `edges` are the block boundaries.
    """
    for block in range(len(edges) - 1):
        start, end = edges[block], edges[block + 1]
        sums[len(sums) - 1, 0] = 0
        for i in range(start, end):
            steps[i] = sums[bins[i], 0] / sums[bins[i], 1]
        for i in range(start, end):
            sums[bins[i], 0] += gradient[i]
            sums[bins[i], 1] += hessian[i]


@compile_kernel()
def compute_score_statistic(steps: Array, gradient: Array, variance: Array) -> tuple[Any, Any]:
    """Return the dot product of `steps` and `gradient`, and its variance under the null."""
    total, null_variance = np.float32(0), np.float32(0)
    for i in range(len(steps)):
        total += steps[i] * gradient[i]
        null_variance += steps[i] * steps[i] * variance[i]
    return total, null_variance
