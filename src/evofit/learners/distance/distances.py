"""Squared Euclidean distances to stored rows."""

from collections.abc import Callable

import numpy as np

from evofit.onnx_export import Tensor, make_constant
from evofit.utils.arrays import Array


def compute_squared_distances(a: Array, b: Array) -> Array:
    return make_squared_distance_function(b)(a)


def make_squared_distance_function(b: Array, margin: float = 0.0) -> Callable[[Array], Array]:
    """Use one matrix product, in the dtype of `b`, with |a|² and |b|² as two extra columns.

    Those are reduced by the fraction `margin`, so that equal rows have distance 0 after rounding.
    """
    factors = np.full(len(b), 1 - margin, b.dtype)
    right = np.column_stack([b, factors, factors * np.einsum("ij,ij->i", b, b)])

    def compute_distances(a: Array) -> Array:
        a = a.astype(b.dtype, copy=False)
        left = np.column_stack([-2 * a, np.einsum("ij,ij->i", a, a), np.ones(len(a), a.dtype)])
        squares = left @ right.T
        squares = np.maximum(squares, 0, out=squares) if margin else np.abs(squares, out=squares)
        return np.asarray(squares)

    return compute_distances


def export_squared_distances(a: Tensor, b: Array, precision: type, margin: float = 0.0) -> Tensor:
    a, b_norms = a.astype(precision), np.einsum("ij,ij->i", b, b, dtype=precision)
    if precision is np.float32:
        products = a @ make_constant(-2 * b.T)
    else:  # onnxruntime would copy a right-hand matrix of doubles on every call
        products = (make_constant(-2 * b) @ a.expand_dims(2)).reshape(0, -1)
    a_norms = (1 - margin) * a.sum_squares(axis=1, keepdims=True)
    return (products + make_constant((1 - margin) * b_norms) + a_norms).maximum(0)


def apply_in_blocks(function: Callable[[Array], Array], X: Array, stored_row_count: int) -> Array:
    """Apply `function` to blocks of rows whose distance matrix fits in the CPU cache."""
    step = max(64, 500_000 // stored_row_count)
    return np.concatenate([function(X[i : i + step]) for i in range(0, len(X), step)])
