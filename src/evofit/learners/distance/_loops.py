"""Compiled kernels on squared distances."""

import numpy as np
from numpy import float32

from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel


@compile_kernel()
def apply_matern(squares: Array, slope: float32) -> None:
    """Compute (1 + slope × r) × exp(-r) in place: Matérn 1/2 for slope 0, and 3/2 for 1."""
    for i in range(len(squares)):
        # The cap avoids subnormal numbers, which are slow.
        r = np.sqrt(min(squares[i], float32(600)))
        # A Padé approximant of exp(-r / 8), squared three times. Unlike exp, it vectorizes.
        x = r * float32(1 / 8)
        s = x * x
        even = float32(1680) + s * (float32(180) + s)
        odd = x * (float32(840) + s * float32(20))
        decay = (even - odd) / (even + odd)
        decay *= decay
        decay *= decay
        squares[i] = decay * decay * (float32(1) + slope * r)


@compile_kernel()
def select_nearest(squares: Array, nearest: Array) -> None:
    """Fill each row of `nearest` with the indices of that row's smallest `squares`, in order."""
    k = nearest.shape[1]
    lowest = np.empty(k, squares.dtype)
    for i in range(len(squares)):
        row, indices = squares[i], nearest[i]
        lowest[:], indices[:], cutoff = np.inf, 0, float32(np.inf)
        for j in range(len(row)):
            if row[j] < cutoff:  # rarely, once a few near rows are known
                rank = k - 1
                while rank and lowest[rank - 1] > row[j]:
                    lowest[rank], indices[rank] = lowest[rank - 1], indices[rank - 1]
                    rank -= 1
                lowest[rank], indices[rank] = row[j], j
                cutoff = lowest[k - 1]
