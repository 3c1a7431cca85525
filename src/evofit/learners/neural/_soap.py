"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradient covariance.

Tabular features are strongly correlated, which slows Adam far more than the rotations cost.
"""

import numpy as np
from numpy import float32

from evofit.utils.arrays import Array
from evofit.utils.numerics import Adam, split_into_views

_MAX_ROTATED_SIZE = 300  # a longer axis is not rotated
_COVARIANCE_PERIOD, _EIGENVECTOR_PERIOD = 4, 40


class Soap:
    """Optimizes one flat vector of parameters with `shapes`. `rotated` indexes its matrices."""

    def __init__(
        self, shapes: list[tuple[int, ...]], rotated: list[int], lr_multipliers: Array, decay: Array
    ) -> None:
        self._adam = Adam(lr_multipliers, np.zeros_like(lr_multipliers), beta2=0.95)
        self._gradient, self._update = np.zeros_like(lr_multipliers), np.zeros_like(lr_multipliers)
        vectors = self._gradient, self._adam.moments[0], self._update
        matrices = list(zip(*(split_into_views(x, shapes) for x in vectors), strict=True))
        self._bases = [_Eigenbasis(*matrices[i]) for i in rotated]
        self._decay, self._next_update = decay, 1

    def update_weights(self, weights: Array, gradient: Array, learning_rate: float) -> None:
        self._gradient[:], self._update[:] = gradient, 0
        steps = self._adam.step_count
        for basis in self._bases:
            if steps % _COVARIANCE_PERIOD == 0 or steps < 20:
                basis.update_covariances()
            if steps == self._next_update:
                basis.update_eigenvectors()
            basis.rotate(basis.gradient)
        if steps == self._next_update:  # often at first, while they still change
            self._next_update += min(steps + 2, _EIGENVECTOR_PERIOD + steps // 20)
        self._adam.update_weights(self._update, self._gradient, learning_rate)
        for basis in self._bases:
            basis.rotate_back(basis.update)
        weights += self._update - float32(learning_rate) * self._decay * weights


class _Eigenbasis:
    """The eigenvectors of one matrix, and views of its gradient, first moment and update."""

    def __init__(self, gradient: Array, mean: Array, update: Array) -> None:
        self.gradient, self._mean, self.update = gradient, mean, update
        sides = [side for side in (0, 1) if 1 < gradient.shape[side] <= _MAX_ROTATED_SIZE]
        self._axes = {side: np.eye(gradient.shape[side], dtype=float32) for side in sides}
        self._covariances = {side: 1e-20 * axes for side, axes in self._axes.items()}

    def update_covariances(self) -> None:
        for side, covariance in self._covariances.items():
            gradient = self.gradient.T if side else self.gradient
            covariance += float32(0.05) * (gradient @ gradient.T - covariance)

    def update_eigenvectors(self) -> None:
        self.rotate_back(self._mean)
        self._axes = {side: np.linalg.eigh(x)[1] for side, x in self._covariances.items()}
        self.rotate(self._mean)

    def rotate(self, matrix: Array) -> None:
        for side, axes in self._axes.items():
            matrix[:] = matrix @ axes if side else axes.T @ matrix

    def rotate_back(self, matrix: Array) -> None:
        for side, axes in self._axes.items():
            matrix[:] = matrix @ axes.T if side else axes @ matrix
