"""Scores a feature by how well it predicts the blend's residuals, prequentially.

Rows come in blocks, which keep groups whole and follow time. A feature sorts rows into bins, and
each block's residuals are predicted from the same bins of earlier blocks, so no label predicts
itself. Out-of-fold residuals do share labels, since each fold's model is trained on the others, but
that correlates the residuals of a bin negatively, and the test is one-sided. The first blocks
select features, and the last ones confirm them.
"""

import math
from typing import NamedTuple

import numpy as np

from evofit.automl.feature_search import _kernels
from evofit.utils.arrays import Array, Rng

BLOCK_COUNT, SELECTION_BLOCK_COUNT = 12, 8
_QUANTILE_ROW_COUNT = 160
_MAX_OUTPUTS = 8
_L2_PENALTY = 4  # in rows, since the Hessian averages 1
_CLIPPED_FRACTION = 0.002  # of the residuals, the largest, so that a few rows do not dominate
_LEARNING_RATE = 0.7  # below 1, it admits other features that express the same effect


class Partition(NamedTuple):
    """Each row's bin, where `bin_count` means none. `output` restricts the feature to one class."""

    bins: Array
    bin_count: int
    output: int | None = None


def compile_kernels() -> None:
    """Call each kernel once, or compiling it would use up the time of a first round."""
    values, bins, edges = np.zeros(1, np.float32), np.zeros(1, np.int32), np.zeros(1, np.intp)
    _kernels.bin_values(values, values, bins)
    _kernels.predict_newton_steps(bins, np.ones((1, 2), np.float32), values, values, edges, values)
    _kernels.compute_score_statistic(values, values, values)


class ResidualScorer:
    """`gradient` and `hessian` are weighted, of shape (outputs, rows), and sorted by `blocks`."""

    def __init__(
        self, gradient: Array, hessian: Array, blocks: Array, group_ids: Array, rng: Rng
    ) -> None:
        self._edges = blocks.searchsorted(np.arange(BLOCK_COUNT + 1))
        self._selection_count = count = int(self._edges[SELECTION_BLOCK_COUNT])
        self._group_ids = np.unique(group_ids[count:], return_inverse=True)[1]
        worst_first = (-np.square(gradient).sum(axis=1)).argsort(kind="stable")
        self.outputs = [1] if len(gradient) == 2 else sorted(worst_first[:_MAX_OUTPUTS].tolist())
        self._gradient, self._hessian, self._variance = {}, {}, {}
        for k in self.outputs:
            limit = np.quantile(np.abs(gradient[k]), 1 - _CLIPPED_FRACTION)
            g, h = np.clip(gradient[k], -limit, limit), hessian[k] / hessian[k].mean() + 1e-6
            # Remove each block's intercept, which no feature should get credit for.
            g = g - h * (np.bincount(blocks, g) / (np.bincount(blocks, h) + 1e-12))[blocks]
            g = g / (np.abs(gradient).mean() + 1e-30)
            self._gradient[k], self._hessian[k] = g.astype(np.float32), h.astype(np.float32)
            # The mean of the model-based and the empirical variance; neither is robust alone.
            self._variance[k] = ((h * np.mean(g * g) + g * g) / 2).astype(np.float32)
        # Quantiles are weighted by the Hessian, so that bins are narrow where the blend is unsure.
        weights = sum(self._hessian.values(), np.zeros(len(blocks)))[:count]
        self._sample_rows = rng.choice(count, _QUANTILE_ROW_COUNT, p=weights / weights.sum())
        self._steps = np.empty(len(blocks), np.float32)

    def bin_values(self, values: Array) -> Partition:
        values, bins = np.ascontiguousarray(values, np.float32), np.zeros(len(values), np.int32)
        sample = values[self._sample_rows]
        _kernels.bin_values(values, np.sort(sample[np.isfinite(sample)]), bins)
        return Partition(bins, _kernels.BIN_COUNT + 1)

    def compute_fitness(self, partition: Partition) -> float:
        """Return the z-score on the selection rows."""
        total = variance = 0.0
        for k in self._get_outputs(partition):
            steps = self._predict_steps(partition, k, SELECTION_BLOCK_COUNT)
            pair = _kernels.compute_score_statistic(steps, self._gradient[k], self._variance[k])
            total, variance = total + pair[0], variance + pair[1]
        return total / math.sqrt(variance + 1e-30)

    def compute_confirmation(self, partition: Partition) -> tuple[float, float]:
        """Return the z-score and the R² of the residuals, on the confirmation rows."""
        rows = slice(self._selection_count, None)
        products, variance, step_squares = np.zeros(len(self._group_ids)), 0.0, 1e-30
        for k in self._get_outputs(partition):
            steps = self._predict_steps(partition, k, BLOCK_COUNT)[rows]
            products += steps * self._gradient[k][rows]
            variance += float(steps**2 @ self._variance[k][rows])
            step_squares += float(steps @ steps)
        # Cluster-robust variance: the rows of one group are not independent.
        by_group = np.bincount(self._group_ids, products)
        variance += max(0.0, float(by_group @ by_group - products @ products))
        squares = sum(float(g[rows] @ g[rows]) for g in self._gradient.values()) + 1e-30
        total = float(products.sum())
        return total / math.sqrt(variance + 1e-30), total**2 / step_squares / squares

    def subtract_effect(self, partition: Partition) -> None:
        """Take a boosting step on a selected feature, so that the next must add information."""
        rows = slice(self._selection_count)
        for k in self._get_outputs(partition):
            steps = self._predict_steps(partition, k, BLOCK_COUNT)
            changes = steps * self._hessian[k]
            size = steps[rows] @ self._gradient[k][rows] / (steps[rows] @ changes[rows] + 1e-30)
            self._gradient[k] -= _LEARNING_RATE * np.clip(size, 0, 2) * changes

    def _get_outputs(self, partition: Partition) -> list[int]:
        return self.outputs if partition.output is None else [partition.output]

    def _predict_steps(self, partition: Partition, k: int, block_count: int) -> Array:
        edges, steps = self._edges[: block_count + 1], self._steps
        sums = np.zeros((partition.bin_count + 1, 2), np.float32)
        sums[:, 1] = _L2_PENALTY
        _kernels.predict_newton_steps(
            partition.bins, sums, self._gradient[k], self._hessian[k], edges, steps
        )
        return steps[: edges[-1]]
