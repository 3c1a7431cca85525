"""Compiled crossover and Gaussian mutation, for genomes of many thousand genes.

The random numbers are counter-based: a hash of the child's key and the gene's index. There is no
generator state, so the loops vectorise and give the same offspring on any number of threads.
"""

import numpy as np
from numba import prange
from numpy import float32, int32, uint32

from evofit.space import GeneSpace
from evofit.utils.arrays import Array, Rng
from evofit.utils.jit import KernelThreadScope, compile_kernel


def apply_blend_crossover(
    out: Array, parents: Array, pairs: Array, alpha: float, genes: GeneSpace, rng: Rng, threads: int
) -> None:
    """Fill (n, genes) `out` by BLX-α. (n, 2) `pairs` indexes `parents`."""
    cast, keys = genes.dtype.type, _sample_keys(rng, len(out))
    with KernelThreadScope(threads):
        _blend_rows(out, parents, pairs, cast(alpha), cast(genes.low), cast(genes.high), keys)


def apply_gaussian_mutation(
    out: Array, parents: Array, rows: Array, sigma: float, genes: GeneSpace, rng: Rng, threads: int
) -> None:
    """Fill (n, genes) `out` with `parents[rows]` plus `sigma` × standard normal noise."""
    cast, keys = genes.dtype.type, _sample_keys(rng, len(out))
    with KernelThreadScope(threads):
        _mutate_rows(out, parents, rows, cast(sigma), cast(genes.low), cast(genes.high), keys)


def _sample_keys(rng: Rng, count: int) -> Array:
    return np.asarray(rng.bit_generator.random_raw(count)).view(uint32).reshape(-1, 2)


@compile_kernel(inline=True)
def _hash_index(index: int, start: uint32, stride: uint32) -> uint32:
    """Return 32 random bits: start + index × stride, mixed by two xorshift-multiply rounds."""
    x = uint32(start + uint32(uint32(index) * uint32(stride | uint32(1))))
    x = uint32(uint32(x ^ (x >> uint32(16))) * uint32(0x85EBCA6B))
    x = uint32(uint32(x ^ (x >> uint32(13))) * uint32(0xC2B2AE35))
    return uint32(x ^ (x >> uint32(16)))


@compile_kernel(inline=True)
def _make_normal_pair(bits: uint32) -> tuple[float32, float32]:
    """The Box-Muller transform: 20 bits give the radius (up to 5.4σ) and 12 the angle."""
    # ln(u) is the float's exponent plus a polynomial in its mantissa.
    raw = float32(float32(int32(bits >> uint32(12))) + float32(0.5)).view(int32)
    exponent = float32(int32(int32(raw >> int32(23)) - int32(127 + 20)))
    m = int32(int32(raw & int32(0x7FFFFF)) | int32(0x3F800000)).view(float32) - float32(1)
    tail = float32(0.28947478) + m * (float32(-0.13606275) + m * float32(0.03215845))
    log = exponent * float32(0.69314718) + m * (
        float32(0.99949556) + m * (float32(-0.49190896) + m * tail)
    )
    radius = np.sqrt(abs(float32(-2) * log))
    # Series for half the angle, which lies in (-π/2, π/2), then the double-angle formulas.
    half = (float32(int32(bits & uint32(0xFFF))) - float32(2047.5)) * float32(np.pi / 4096)
    h2 = half * half
    sin = half * (float32(0.9996949) + h2 * (float32(-0.1656700) + h2 * float32(0.0075134)))
    cos = float32(0.9999933) + h2 * (
        float32(-0.4999125) + h2 * (float32(0.0414877) + h2 * float32(-0.0012712))
    )
    return radius * (cos * cos - sin * sin), radius * float32(2) * sin * cos


@compile_kernel()
def _mutate_row(
    out: Array, parent: Array, sigma: float, low: float, high: float, key: Array
) -> None:
    half = len(out) // 2
    start, stride = key[0], key[1]
    upper, parent_upper = out[half:], parent[half:]
    for j in range(half):
        first, second = _make_normal_pair(_hash_index(j, start, stride))
        out[j] = min(max(parent[j] + sigma * first, low), high)
        upper[j] = min(max(parent_upper[j] + sigma * second, low), high)
    if len(out) % 2:
        first, _ = _make_normal_pair(_hash_index(half, start, stride))
        out[-1] = min(max(parent[-1] + sigma * first, low), high)


@compile_kernel(parallel=True)
def _mutate_rows(
    out: Array, parents: Array, rows: Array, sigma: float, low: float, high: float, keys: Array
) -> None:
    for i in prange(len(out)):
        _mutate_row(out[i], parents[rows[i]], sigma, low, high, keys[i])


@compile_kernel()
def _blend_row(
    out: Array, first: Array, second: Array, alpha: float, low: float, high: float, key: Array
) -> None:
    start, stride = key[0], key[1]
    scale = (float32(1) + alpha + alpha) * float32(2.0**-24)
    for j in range(len(out)):
        weight = float32(int32(_hash_index(j, start, stride) >> uint32(8))) * scale - alpha
        out[j] = min(max(first[j] + weight * (second[j] - first[j]), low), high)


@compile_kernel(parallel=True)
def _blend_rows(
    out: Array, parents: Array, pairs: Array, alpha: float, low: float, high: float, keys: Array
) -> None:
    for i in prange(len(out)):
        _blend_row(out[i], parents[pairs[i, 0]], parents[pairs[i, 1]], alpha, low, high, keys[i])
