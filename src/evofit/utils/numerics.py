"""Compiled kernels shared by the autoencoder and the MLP. LLVM vectorises loops over them."""

import numpy as np
from numpy import float32

from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel


@compile_kernel(inline=True)
def sigmoid(z: float32) -> float32:
    """A minimax rational approximation with error below 1e-6. It has no exp, so it vectorises."""
    x = min(max(z, float32(-14)), float32(14))
    s = x * x
    tail = float32(3.5577608942e-05) + s * float32(1.5351206358e-08)
    numerator = x * (float32(2.4999892158e-01) + s * (float32(7.6888489345e-03) + s * tail))
    tail = float32(1.3170048403e-03) + s * float32(2.2241946693e-06)
    return float32(0.5) + numerator / (float32(1) + s * (float32(1.1408501616e-01) + s * tail))


class Adam:
    """AdamW with beta1 = 0.9 on a flat float32 vector. Both array arguments are (weights,)."""

    def __init__(self, lr_multipliers: Array, weight_decay: Array, beta2: float) -> None:
        self._lr_multipliers, self._weight_decay, self._beta2 = lr_multipliers, weight_decay, beta2
        self.moments: Array = np.zeros((2, len(lr_multipliers)), float32)
        self.step_count = 0

    def update_weights(self, weights: Array, gradient: Array, learning_rate: float) -> None:
        self.step_count = t = self.step_count + 1
        corrected_rate = learning_rate * (1 - self._beta2**t) ** 0.5 / (1 - 0.9**t)
        mean, square = self.moments
        arrays = weights, gradient, mean, square, self._lr_multipliers, self._weight_decay
        _apply_adam(*arrays, float32(corrected_rate), float32(learning_rate), float32(self._beta2))


@compile_kernel()
def _apply_adam(
    weights: Array,
    gradient: Array,
    mean: Array,
    square: Array,
    lr_multipliers: Array,
    weight_decay: Array,
    corrected_rate: float32,
    learning_rate: float32,
    beta2: float32,
) -> None:
    for j in range(len(weights)):
        # The epsilon terms keep the moments of unused weights out of the slow subnormal range.
        g = gradient[j] + float32(1e-16)
        mean[j] += float32(0.1) * (g - mean[j])
        square[j] += (float32(1) - beta2) * (g * g + float32(1e-20) - square[j])
        step = corrected_rate * lr_multipliers[j] * mean[j] / (np.sqrt(square[j]) + float32(1e-8))
        weights[j] -= step + learning_rate * weight_decay[j] * weights[j]


def split_into_views(flat: Array, shapes: list[tuple[int, ...]]) -> list[Array]:
    """Return consecutive views of `flat` with the given shapes."""
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
    parts = np.split(flat, ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
