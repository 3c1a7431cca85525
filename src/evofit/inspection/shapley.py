"""Shapley values of the input columns, against the background rows.

A permutation turns a background row into the explained row one column at a time, and attributes
each change to its column, so the values always sum to the prediction. A permutation and its reverse
(antithetic sampling) are together exact for main effects and pairwise interactions. Each background
row has its own permutations, so averaging over the background also averages out the rest.

In a row with hundreds of columns, only those with the largest effects are permuted one by one. The
others move together, and their joint value is divided by their slopes on the background.
"""

from collections.abc import Callable
from functools import cache, partial
from math import comb
from typing import NamedTuple

import numpy as np

from evofit.ensemble.model import EncodedRows, Model
from evofit.inspection.background import BackgroundMasker, list_input_columns
from evofit.inspection.screening import ColumnEffects, measure_column_effects
from evofit.objectives.metrics import predict_class_indices
from evofit.utils.arrays import Array, make_rng

_SEED_LABEL = "walks"
_MAX_EXACT_COLUMNS = 5
_MAX_UNPOOLED_COLUMNS, _LEADING_COLUMN_COUNT = 200, 32  # per permutation count
_CELLS_PER_BATCH = 1_000_000
_MIN_CELLS_PER_ROW = 25  # a masked row takes at least this much memory

# From row indices, background row indices and (rows, columns) coalitions to the explained output.
type ValueFunction = Callable[[Array, Array, Array], Array]


class Explanation(NamedTuple):
    """`values` (rows, columns) and `baselines` (rows,) sum to the outputs at `output_indices`."""

    column_names: list[str]
    values: Array
    baselines: Array
    output_indices: Array


def compute_shapley_values(
    model: Model,
    rows: EncodedRows,
    background: EncodedRows,
    *,
    output_index: int | None,
    permutation_count: int,
    thread_count: int,
) -> Explanation:
    """Explain one output, or with `output_index=None` each row's predicted class."""
    names, row_count = list_input_columns(model), len(rows.table)
    predicted = model.decode_outputs(model.predict_encoded(rows, thread_count))
    reference = model.decode_outputs(model.predict_encoded(background, thread_count))
    if output_index is None:
        outputs = predict_class_indices(predicted, model.decision_weights)
    else:
        outputs = np.full(row_count, output_index)
    ends, starts = predicted[np.arange(row_count), outputs], reference.T[outputs]

    column_count, sampled_count = len(names), 2 * len(names) * permutation_count
    is_exact = column_count <= _MAX_EXACT_COLUMNS or 2**column_count <= sampled_count
    width = max(len(model.encoder.feature_specs), model.objective.output_count, _MIN_CELLS_PER_ROW)
    batch_size = _CELLS_PER_BATCH // width
    evaluations_per_row = len(reference) * (2**column_count if is_exact else sampled_count)
    step, values = max(batch_size // evaluations_per_row, 1), np.zeros((row_count, column_count))
    max_unpooled = _MAX_UNPOOLED_COLUMNS * permutation_count
    step = 1 if column_count > max_unpooled else step

    @cache
    def get_effects() -> ColumnEffects:
        masker = BackgroundMasker(model, background, background, thread_count)
        return measure_column_effects(masker, reference, batch_size)

    for start in range(0, row_count if column_count else 0, step):
        batch = slice(start, start + step)
        masker = BackgroundMasker(model, rows.select_rows(batch), background, thread_count)
        evaluate = partial(_evaluate_coalitions, masker, outputs[batch])
        game = evaluate, masker.find_differences(), starts[batch], ends[batch]
        if is_exact:
            values[batch] = _enumerate_coalitions(*game)
        elif game[1].sum(axis=2).mean() > max_unpooled:
            effects = ColumnEffects(*(x[:, outputs[start]] for x in get_effects()))
            keys = masker.get_column_keys()[0]
            offsets = np.nan_to_num(keys[0] - keys[1:]).mean(axis=0)
            values[start] = _sample_with_pooling(
                *game, effects, offsets, permutation_count, batch_size
            )
        else:
            values[batch] = _sample_permutations(*game, permutation_count, batch_size)
    return Explanation(names, values, starts.mean(axis=1), outputs)


def _evaluate_coalitions(
    masker: BackgroundMasker, outputs: Array, rows: Array, background_rows: Array, keep: Array
) -> Array:
    predicted = masker.predict_masked(rows, background_rows, keep)
    return np.asarray(predicted[np.arange(len(rows)), outputs[rows]])


def _enumerate_coalitions(
    evaluate: ValueFunction, differences: Array, starts: Array, ends: Array
) -> Array:
    """Return exact (rows, columns) Shapley values. A coalition is numbered by its bit mask."""
    count = differences.shape[2]
    bits, coalitions = 1 << np.arange(count), np.arange(2**count)
    masks = (coalitions[:, None] & bits) > 0
    full = (differences @ bits)[..., None]
    reduced = coalitions & full  # a cell that equals the background's needs no evaluation
    payoffs = np.where(reduced == full, ends[:, None, None], starts[..., None])
    is_required = (reduced == coalitions) & (coalitions > 0) & (coalitions != full)
    rows, background_rows, required = np.nonzero(is_required)
    payoffs[rows, background_rows, required] = evaluate(rows, background_rows, masks[required])
    means = np.take_along_axis(payoffs, reduced, axis=2).mean(axis=1)

    weights = np.array([1 / (count * comb(count - 1, size)) for size in range(count)])
    values = np.empty((len(ends), count))
    for j, bit in enumerate(bits):
        without = coalitions[~masks[:, j]]
        gains = means[:, without | bit] - means[:, without]
        values[:, j] = gains @ weights[masks[without].sum(axis=1)]
    return values


def _sample_permutations(
    evaluate: ValueFunction,
    differences: Array,
    starts: Array,
    ends: Array,
    permutation_count: int,
    batch_size: int,
) -> Array:
    """Return estimated (rows, columns) Shapley values. All rows use the same permutations."""
    row_count, background_count, count = differences.shape
    draws = make_rng(0, _SEED_LABEL).random((background_count * permutation_count, count))
    orders = np.vstack([draws.argsort(axis=1), draws.argsort(axis=1)[:, ::-1]])
    origins = np.tile(np.arange(background_count), 2 * permutation_count)
    positions = orders.argsort(axis=1)
    changes = differences[:, origins[:, None], orders]  # (rows, permutations, steps)
    change_counts = changes.cumsum(axis=2)
    rows, order, step = np.nonzero(changes)
    after = ends[rows]
    intermediate = np.flatnonzero(change_counts[changes] < change_counts[rows, order, -1])
    for start in range(0, len(intermediate), batch_size):
        batch = intermediate[start : start + batch_size]
        keep = positions[order[batch]] <= step[batch, None]
        after[batch] = evaluate(rows[batch], origins[order[batch]], keep)
    before = np.where(change_counts[changes] == 1, starts[rows, origins[order]], np.roll(after, 1))
    sums = np.bincount(rows * count + orders[order, step], after - before, row_count * count)
    return sums.reshape(row_count, count) / len(orders)


def _sample_with_pooling(
    evaluate: ValueFunction,
    differences: Array,
    starts: Array,
    ends: Array,
    effects: ColumnEffects,
    offsets: Array,
    permutation_count: int,
    batch_size: int,
) -> Array:
    """Return one row's (columns,) values. `offsets` are its cells less the background's mean."""
    candidates = np.flatnonzero(differences[0].any(axis=0))
    ranked = candidates[(-effects.sizes[candidates]).argsort(kind="stable")]
    # Columns of unknown effect come first, and do not displace the known ones.
    count = _LEADING_COLUMN_COUNT * permutation_count
    count += min(int(np.isinf(effects.sizes[ranked]).sum()), _MAX_UNPOOLED_COLUMNS // 2)
    leading, pooled = ranked[:count], ranked[count:]
    players = np.full(differences.shape[2], count)
    players[leading] = np.arange(count)

    def evaluate_players(rows: Array, background_rows: Array, keep: Array) -> Array:
        return evaluate(rows, background_rows, keep.take(players, axis=1))

    changes = np.dstack([differences[..., leading], differences[..., pooled].any(axis=2)])
    (totals,) = _sample_permutations(
        evaluate_players, changes, starts, ends, permutation_count, batch_size
    )
    values = np.zeros(len(players))
    values[leading], values[pooled] = totals[:-1], (effects.slopes * offsets)[pooled]
    shares = np.minimum(effects.sizes[pooled], np.abs(totals).max()) + 1e-300
    values[pooled] += (totals[-1] - values[pooled].sum()) * shares / shares.sum()
    return values
