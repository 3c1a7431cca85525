"""Compiled kernels of additive boosting.

All terms' tables are concatenated: term t has the cells from `starts[t]` to `starts[t + 1]`, and
`cells[t, row]` is a row's cell within it. A direction is a weighted mean of the Newton steps of all
stumps of a term, with weights proportional to gain ** `greediness`.
"""

import numpy as np

from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel


@compile_kernel()
def fill_histograms(cells: Array, starts: Array, values: Array, sums: Array) -> None:
    """Set `sums`, (outputs, cells), to the sums of `values`, (outputs, rows), in each cell."""
    for k in range(len(values)):
        row_values = values[k]
        for i in range(sums.shape[1]):
            sums[k, i] = 0
        for t in range(len(cells)):
            table, indices = sums[k, starts[t] :], cells[t]
            for row in range(len(indices)):
                table[indices[row]] += row_values[row]


@compile_kernel()
def add_lookups(cells: Array, starts: Array, tables: Array, scores: Array) -> None:
    """Add to `scores`, (outputs, rows), each row's value in every term's table."""
    for k in range(len(scores)):
        row_scores = scores[k]
        for t in range(len(cells)):
            table, indices = tables[k, starts[t] :], cells[t]
            for row in range(len(indices)):
                row_scores[row] += table[indices[row]]


@compile_kernel(inline=True)
def _raise_to_power_of_two(value: float, exponent: int) -> float:
    """`exponent` is 0, 1, 2, 4 or 8. Selects, unlike a loop or `pow`, vectorize."""
    value = value * value if exponent > 1 else value
    value = value * value if exponent > 2 else value
    value = value * value if exponent > 4 else value
    return value if exponent else 1.0


@compile_kernel()
def _find_main_direction(
    g: Array, h: Array, table: Array, sign: int, l2: float, greediness: int, out: Array
) -> float:
    """For a numeric feature, whose bin 0 is for missing values. Return the mean gain.

    With a `sign`, stumps that would break the monotonicity of `table` are left out.
    """
    g_total, h_total = 0.0, 1e-12
    for i in range(1, len(g)):
        g_total += g[i]
        h_total += h[i]
    g_left = h_left = weight_sum = gain_sum = level = mean = 0.0
    out[1] = 0
    for i in range(1, len(g) - 1):
        g_left += g[i]
        h_left += h[i]
        h_right = max(h_total - h_left, 0.0)
        scale = h_left * h_right / h_total
        surplus = g_left - g_total * h_left / h_total
        step = surplus / (scale + l2)
        if sign * step < 0 and sign * (table[i + 1] - table[i]) < 1e-9:
            step = 0.0
        gain = step * surplus
        weight = _raise_to_power_of_two(gain, greediness) if gain > 0 else 0.0
        weight_sum += weight
        gain_sum += weight * gain
        level += weight * step
        mean += h[i + 1] * level
        out[i + 1] = level
    factor = 1 / (weight_sum + 1e-300)
    missing_surplus = (g_total * h[0] - g[0] * h_total) / (h_total + h[0])
    missing_step = missing_surplus / (h[0] + l2 + 0.1 * h_total)
    for i in range(1, len(g)):
        out[i] = (out[i] - mean / h_total) * factor - missing_step * h[0] / (h_total + h[0])
    out[0] = missing_step * h_total / (h_total + h[0])
    return float(gain_sum * factor + missing_step * missing_surplus)


@compile_kernel()
def _find_category_direction(g: Array, h: Array, penalty: float, out: Array) -> float:
    """A ridge step whose penalty is `penalty` times the total Hessian. Return its gain."""
    g_total, h_total, gain = 0.0, 1e-12, 0.0
    for i in range(len(g)):
        g_total += g[i]
        h_total += h[i]
    for i in range(len(g)):
        surplus = g_total * h[i] / h_total - g[i]
        out[i] = surplus / (h[i] + penalty * h_total)
        gain += out[i] * surplus
    return gain


@compile_kernel()
def _accumulate_grid(grid: Array, width: int, out: Array) -> None:
    """Set `out` to the two-dimensional prefix sums of a flat grid."""
    for first in range(0, len(grid), width):
        total = 0.0
        for i in range(first, first + width):
            total += grid[i]
            out[i] = total + (out[i - width] if first else 0.0)


@compile_kernel()
def _find_pair_direction(
    g: Array, h: Array, width: int, l2: float, greediness: int, out: Array, work: Array
) -> float:
    """A stump is the interaction contrast of the four quadrants of a cut. Return the mean gain."""
    size, last = len(g), len(g) - width
    g_sums, h_sums, corners = work[0], work[1], work[2]
    _accumulate_grid(g, width, g_sums)
    _accumulate_grid(h, width, h_sums)
    for i in range(size):
        corners[i] = 0
    weight_sum = gain_sum = 0.0
    for first in range(0, last, width):
        g_top, h_top = g_sums[first + width - 1], h_sums[first + width - 1]
        for j in range(width - 1):
            g00, h00 = g_sums[first + j], h_sums[first + j]
            g10, h10 = g_sums[last + j] - g00, h_sums[last + j] - h00
            g01, h01 = g_top - g00, h_top - h00
            g11, h11 = g_sums[size - 1] - g_top - g10, h_sums[size - 1] - h_top - h10
            v00, v01, v10, v11 = 1 / (h00 + l2), 1 / (h01 + l2), 1 / (h10 + l2), 1 / (h11 + l2)
            contrast = g00 * v00 - g01 * v01 - g10 * v10 + g11 * v11
            step = contrast / (v00 + v01 + v10 + v11)
            weight = _raise_to_power_of_two(step * contrast, greediness)
            weight_sum += weight
            gain_sum += weight * step * contrast
            # The quadrants' values, as differences whose prefix sums restore them.
            step *= weight
            corners[0] -= step * v00
            corners[j + 1] += step * (v00 + v01)
            corners[first + width] += step * (v00 + v10)
            corners[first + width + j + 1] -= step * (v00 + v01 + v10 + v11)
    factor = 1 / (weight_sum + 1e-300)
    for i in range(size):
        corners[i] *= factor
    _accumulate_grid(corners[:size], width, out)
    return gain_sum * factor


@compile_kernel()
def find_directions(
    terms: Array, histograms: Array, tables: Array, settings: Array, out: Array, gains: Array
) -> None:
    """Set the descent directions `out`, (outputs, cells), and their `gains`, (outputs, terms).

    Args:
        terms: each term's first cell, end, width and monotonic sign. The width is 0 for a
            categorical feature, 1 for a numeric one, and the second axis's size for a pair.
        histograms: the gradients and the Hessians, (2, outputs, cells).
        settings: the L2 penalty, the greediness of features and of pairs, the category penalty.
    """
    l2, greediness, pair_greediness = settings[0], int(settings[1]), int(settings[2])
    work = np.empty((3, tables.shape[1]))
    for k in range(len(tables)):
        for t in range(len(terms)):
            start, end, width, sign = terms[t, 0], terms[t, 1], terms[t, 2], terms[t, 3]
            g, h, steps = (
                histograms[0, k, start:end],
                histograms[1, k, start:end],
                out[k, start:end],
            )
            if width == 0:
                gains[k, t] = _find_category_direction(g, h, settings[3], steps)
            elif width == 1:
                table = tables[k, start:end]
                gains[k, t] = _find_main_direction(g, h, table, sign, l2, greediness, steps)
            else:
                gains[k, t] = _find_pair_direction(g, h, width, l2, pair_greediness, steps, work)
