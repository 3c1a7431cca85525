"""Ridge regression by conjugate gradients, where many rows share a row of a sparse matrix."""

from collections.abc import Sequence

import numpy as np

from evofit.features.generator import IndexedMatrix
from evofit.utils.arrays import Array


class RidgeSolver:
    """Solves for several outputs at once, each with its own row weights. `solve` starts from the
    previous solution. `penalties` has a scalar or a column vector for each block of features."""

    def __init__(
        self, blocks: Sequence[IndexedMatrix], penalties: Sequence[float | Array], output_count: int
    ) -> None:
        self._blocks = blocks
        widths = [block.matrix.shape[1] for block in blocks]
        self._ends = np.cumsum(widths)[:-1]
        columns = [np.broadcast_to(x, (n, 1)) for x, n in zip(penalties, widths, strict=True)]
        self._penalty: Array = np.vstack(columns).astype(np.float32)
        self._solution = np.zeros((sum(widths), output_count), np.float32)
        self.predictions = np.zeros((len(blocks[0].row_indices), output_count), np.float32)

    @property
    def coefficients(self) -> list[Array]:
        return np.split(self._solution, self._ends)

    def solve(
        self, response: Array, weights: Array, max_iterations: int, precondition: bool
    ) -> None:
        """Without preconditioning, frequent n-grams converge first, which suits few iterations."""
        weights, scale = weights.astype(np.float32), np.ones_like(self._penalty)
        if precondition:
            squares = [IndexedMatrix(block.matrix**2, block.row_indices) for block in self._blocks]
            scale = 1 / (_multiply_transposed(squares, weights) + self._penalty)
        residual = _multiply_transposed(self._blocks, weights * (response - self.predictions))
        residual -= self._penalty * self._solution
        direction: Array = scale * residual
        norm = initial_norm = _dot_columns(residual, direction)
        for _ in range(max_iterations):
            pairs = zip(self._blocks, np.split(direction, self._ends), strict=True)
            change = sum(block.multiply(part) for block, part in pairs)
            product = (
                _multiply_transposed(self._blocks, weights * change) + self._penalty * direction
            )
            step = norm / (_dot_columns(direction, product) + 1e-30)
            self._solution += step * direction
            self.predictions += step * change
            residual -= step * product
            previous_norm, norm = norm, _dot_columns(residual, scale * residual)
            if (norm <= 1e-7 * initial_norm).all():
                break
            direction = scale * residual + norm / (previous_norm + 1e-30) * direction


def _multiply_transposed(blocks: Sequence[IndexedMatrix], values: Array) -> Array:
    return np.vstack([block.matrix.T @ block.sum_by_row(values) for block in blocks])


def _dot_columns(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", a, b))
