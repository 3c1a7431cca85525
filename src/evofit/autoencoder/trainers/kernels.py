"""Compiled forward pass and loss, for a population and for one network's perturbed units.

The kernels share a file because Numba's cache misses changes to a callee in another file.
"""

from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import prange
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32

from evofit.autoencoder.network import ACTIVATIONS
from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel
from evofit.utils.numerics import sigmoid

SIGMOID, TANH, RELU, STEP, LINEAR = range(len(ACTIVATIONS))


def get_activation_code(name: str) -> int:
    return list(ACTIVATIONS).index(name)


def _get_cpu_features() -> str:
    if numba.config.CPU_FEATURES is not None:
        return str(numba.config.CPU_FEATURES)
    return str(llvmlite.binding.get_host_cpu_features().flatten())


# LLVM splits a vector that is wider than the machine's, so 8 suits AVX2, SSE and NEON alike.
LANES = 16 if "+avx512f" in _get_cpu_features() else 8


def _make_tile_intrinsic(unit_count: int, vector_count: int) -> Any:
    """Return an intrinsic that computes one tile of out = weights @ x + bias in registers.

    Vectors run along the table's rows and weights are broadcast, so no layer size needs padding.
    A tile that extends past the last unit recomputes that unit.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        weights, bias, x, out = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:4], args[:4], strict=True)
        )
        unit, column = args[4:]
        index, vector = unit.type, ir.VectorType(ir.FloatType(), LANES)
        input_count, width = cgutils.unpack_tuple(builder, x.shape, 2)
        last = builder.sub(bias.nitems, index(1))
        requested = [builder.add(unit, index(u)) for u in range(unit_count)]
        rows = [builder.select(builder.icmp_signed("<", u, last), u, last) for u in requested]

        def load_broadcast(array: Any, offset: Any) -> Any:
            scalar = builder.load(builder.gep(array.data, [offset]))
            first = builder.insert_element(vector(None), scalar, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

        def get_address(array: Any, row: Any, v: int) -> Any:
            offset = builder.add(builder.mul(row, width), builder.add(column, index(v * LANES)))
            return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())

        sums = [
            [
                cgutils.alloca_once_value(builder, load_broadcast(bias, row))
                for _ in range(vector_count)
            ]
            for row in rows
        ]
        with cgutils.for_range(builder, input_count) as loop:
            values = [
                builder.load(get_address(x, loop.index, v), align=4) for v in range(vector_count)
            ]
            for row, totals in zip(rows, sums, strict=True):
                weight = load_broadcast(
                    weights, builder.add(builder.mul(row, input_count), loop.index)
                )
                for value, total in zip(values, totals, strict=True):
                    product = builder.fmul(weight, value, flags=["contract"])
                    builder.store(
                        builder.fadd(builder.load(total), product, flags=["contract"]), total
                    )
        for row, totals in zip(rows, sums, strict=True):
            for v, total in enumerate(totals):
                builder.store(builder.load(total), get_address(out, row, v), align=4)

    def infer_signature(
        _: Any, weights: Any, bias: Any, x: Any, out: Any, unit: Any, column: Any
    ) -> Any:
        return numba.void(weights, bias, x, out, numba.intp, numba.intp), generate_code

    return intrinsic(infer_signature)


# Twelve sums, three inputs and a weight fill AVX2's sixteen registers.
_multiply_wide_tile, _multiply_narrow_tile = _make_tile_intrinsic(4, 3), _make_tile_intrinsic(8, 1)


@compile_kernel(inline=True)
def _activate_scalar(z: float32, kind: int) -> float32:
    if kind == SIGMOID:
        return sigmoid(z)
    if kind == TANH:
        return float32(2) * sigmoid(z + z) - float32(1)
    if kind == RELU:
        return max(z, float32(0))
    return (float32(1) if z > 0 else float32(0)) if kind == STEP else z


@compile_kernel(inline=True)
def _compute_loss(error: float32, squared: bool) -> float32:
    return error * error if squared else abs(error)


@compile_kernel()
def activate_in_place(values: Array, kind: int) -> None:
    if kind == SIGMOID:  # the default gets a branch-free loop
        for i in range(len(values)):
            values[i] = sigmoid(values[i])
    else:
        for i in range(len(values)):
            values[i] = _activate_scalar(values[i], kind)


@compile_kernel()
def _apply_dense(weights: Array, bias: Array, x: Array, out: Array) -> None:
    wide = x.shape[1] // (3 * LANES) * (3 * LANES)
    for column in range(0, wide, 3 * LANES):
        for unit in range(0, len(bias), 4):
            _multiply_wide_tile(weights, bias, x, out, unit, column)
    for column in range(wide, x.shape[1], LANES):
        for unit in range(0, len(bias), 8):
            _multiply_narrow_tile(weights, bias, x, out, unit, column)


@compile_kernel()
def _sum_block_loss(z: Array, x: Array, mask: Array, kind: int, squared: bool) -> float32:
    total = float32(0)
    if kind == SIGMOID:
        for i in range(len(z)):
            total += _compute_loss(sigmoid(z[i]) - x[i], squared) * mask[i]
    else:
        for i in range(len(z)):
            total += _compute_loss(_activate_scalar(z[i], kind) - x[i], squared) * mask[i]
    return total


@compile_kernel()
def _sum_genome_loss(
    genome: Array, blocks: Array, masks: Array, m: int, kinds: tuple[int, int], squared: bool
) -> float:
    count, n, width = blocks.shape
    hidden, output = np.empty((m, width), float32), np.empty((n, width), float32)
    decoder = genome[m * n + m :]
    total = 0.0
    for b in range(count):
        _apply_dense(genome, genome[m * n : m * n + m], blocks[b], hidden)
        activate_in_place(hidden.ravel(), kinds[0])
        _apply_dense(decoder, decoder[m * n :], hidden, output)
        mask = masks[int(b == count - 1)]
        total += float(_sum_block_loss(output.ravel(), blocks[b].ravel(), mask, kinds[1], squared))
    return total


@compile_kernel(parallel=True)
def compute_population_losses(
    genomes: Array,
    blocks: Array,
    masks: Array,
    n_hidden: int,
    hidden_kind: int,
    output_kind: int,
    squared: bool,
    out: Array,
) -> None:
    """Write each genome's summed loss to `out`. One thread per genome keeps it deterministic.

    Args:
        blocks: (n_blocks, n_inputs, width), transposed row blocks; `width` is a multiple of LANES.
        masks: (2, n_inputs * width), 0 for padding: of a full block, and of the last block.
    """
    for i in prange(len(genomes)):
        out[i] = _sum_genome_loss(
            genomes[i], blocks, masks, n_hidden, (hidden_kind, output_kind), squared
        )


@compile_kernel()
def _diff_row(
    z: Array, x: Array, weights: Array, up: float32, down: float32, kind: int, squared: bool
) -> float32:
    """Return the row's loss with a hidden unit shifted by `up`, minus that with `down`."""
    total = float32(0)
    if kind == SIGMOID:
        for j in range(len(z)):
            total += _compute_loss(sigmoid(z[j] + up * weights[j]) - x[j], squared)
            total -= _compute_loss(sigmoid(z[j] + down * weights[j]) - x[j], squared)
    else:
        for j in range(len(z)):
            total += _compute_loss(_activate_scalar(z[j] + up * weights[j], kind) - x[j], squared)
            total -= _compute_loss(_activate_scalar(z[j] + down * weights[j], kind) - x[j], squared)
    return total


@compile_kernel()
def diff_outputs(z: Array, x: Array, steps: Array, kind: int, squared: bool, out: Array) -> None:
    """Write each output's loss at `z + steps` minus that at `z - steps`. All arrays are 1-D."""
    for j in range(len(z)):
        upper = _compute_loss(_activate_scalar(z[j] + steps[j], kind) - x[j], squared)
        out[j] = upper - _compute_loss(_activate_scalar(z[j] - steps[j], kind) - x[j], squared)


@compile_kernel(parallel=True)
def diff_by_row(
    X: Array,
    Z: Array,
    decoder: Array,
    ups: Array,
    downs: Array,
    kind: int,
    squared: bool,
    out: Array,
) -> None:
    """Write to `out` (n_rows, n_hidden) the loss difference of each antithetic pair.

    Args:
        Z: (n_rows, n_outputs), the output pre-activations.
        decoder: (n_hidden, n_outputs).
        ups, downs: (n_rows, n_hidden), each hidden unit's change under its two perturbations.
    """
    for r in prange(len(X)):
        z, x = Z[r], X[r]
        for unit in range(len(decoder)):
            up, down = ups[r, unit], downs[r, unit]
            is_flat = up == down  # a step or a ReLU that the perturbation did not change
            out[r, unit] = 0 if is_flat else _diff_row(z, x, decoder[unit], up, down, kind, squared)


@compile_kernel()
def _add_output_diffs(
    z: Array,
    x: Array,
    weight: float32,
    ups: Array,
    downs: Array,
    kind: int,
    squared: bool,
    out: Array,
) -> None:
    """Add, per row, one output's loss with a hidden unit shifted by `ups` minus with `downs`."""
    if kind == SIGMOID:
        for r in range(len(z)):
            upper = _compute_loss(sigmoid(z[r] + ups[r] * weight) - x[r], squared)
            out[r] += upper - _compute_loss(sigmoid(z[r] + downs[r] * weight) - x[r], squared)
    else:
        for r in range(len(z)):
            upper = _compute_loss(_activate_scalar(z[r] + ups[r] * weight, kind) - x[r], squared)
            out[r] += upper - _compute_loss(
                _activate_scalar(z[r] + downs[r] * weight, kind) - x[r], squared
            )


@compile_kernel(parallel=True)
def diff_by_unit(
    X: Array,
    Z: Array,
    decoder: Array,
    ups: Array,
    downs: Array,
    kind: int,
    squared: bool,
    out: Array,
) -> None:
    """Compute `diff_by_row` vectorised over rows, for rows too short to fill a SIMD register."""
    x, z = X.T.copy(), Z.T.copy()
    for unit in prange(len(decoder)):
        up, down = ups[:, unit].copy(), downs[:, unit].copy()
        totals = np.zeros(len(X), float32)
        for j in range(len(z)):
            _add_output_diffs(z[j], x[j], decoder[unit, j], up, down, kind, squared, totals)
        for r in range(len(X)):
            out[r, unit] = 0 if up[r] == down[r] else totals[r]
