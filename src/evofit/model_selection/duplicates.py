"""Detect duplicated rows and repeated identifiers, both of which bias a random split's score.

A duplicate, as from a join or from oversampling, would be predicted from itself across a split.
But where rows coincide naturally, new rows will too, and grouping them would hide real signal.
"""

import re

import numpy as np

from evofit.tables.columns import CategoryColumn
from evofit.tables.encoder import TableEncoder
from evofit.tables.identifiers import has_identifier_name
from evofit.utils.arrays import Array, Rng, make_rng, sample_indices

_DUPLICATE_SEED_LABEL, _HASH_SEED_LABEL = "copies", "hash"
_MAX_COLLISION_RATE = 0.01  # if more rows coincide by chance, repeats count as natural
_MAX_MEAN_REPEATS = 5  # above this, unevenly repeated rows are recurring entities
_MAX_SAMPLED_ROWS, _MAX_SAMPLED_FEATURES = 50_000, 100
_MIN_DISTINCT_IDENTIFIERS = 12


def find_duplicate_rows(X: Array, y: Array, seed: int) -> Array | None:
    """Return (rows,) IDs that are equal among duplicates, or None if there are no duplicates."""
    rng, hashes = make_rng(seed, _DUPLICATE_SEED_LABEL), _hash_rows(X)
    if not X.shape[1] or (np.diff(np.sort(hashes)) > 0).all():
        return None
    _, first_rows, row_ids = np.unique(hashes, return_index=True, return_inverse=True)

    def count_conflicts(labels: Array) -> int:
        return len(np.unique(row_ids[labels != labels[first_rows][row_ids]]))

    # Duplicates agree on the target. Coinciding rows do so little more often than by chance.
    if count_conflicts(y) > 0.1 * count_conflicts(rng.permutation(y)):
        return None
    repeats = np.bincount(row_ids) - 1
    is_underdispersed = repeats.var() < 0.25 * repeats.mean()
    if not is_underdispersed and (
        repeats.mean() + 1 > _MAX_MEAN_REPEATS
        or _estimate_collision_rate(X[first_rows], rng) > _MAX_COLLISION_RATE
    ):
        return None
    return np.asarray(row_ids)


def _hash_rows(X: Array) -> Array:
    bits, rng = np.ascontiguousarray(X).view(f"u{X.itemsize}"), make_rng(0, _HASH_SEED_LABEL)
    factors = rng.integers(2**63, size=X.shape[1], dtype=np.uint64) * 2 + 1
    blocks = np.array_split(bits, 1 + X.size // 1_000_000)
    # Round floats end in zero bits, which would collide under multiplication alone.
    return np.concatenate([(block ^ (block >> 4 * X.itemsize)) @ factors for block in blocks])


def _estimate_collision_rate(distinct_rows: Array, rng: Rng) -> float:
    """Return the fraction of repeated rows in a table with these marginals and no dependence."""
    rows = sample_indices(len(distinct_rows), _MAX_SAMPLED_ROWS, rng)
    # A continuous value does not recur exactly, so only integers are drawn with replacement.
    columns = [
        rng.permutation(column) if (column % 1 > 0).any() else rng.choice(column, len(column))
        for column in distinct_rows[rows, :_MAX_SAMPLED_FEATURES].T
    ]
    return 1 - len(np.unique(_hash_rows(np.column_stack(columns)))) / len(rows)


def find_repeated_identifier(X: Array, encoder: TableEncoder) -> int | None:
    """Return the index of the identifier-like feature with the most values, if most rows repeat."""
    value_counts: dict[int, int] = {}
    for j, spec in enumerate(encoder.feature_specs):
        column = encoder.columns[spec.column_index]
        if isinstance(column, CategoryColumn):
            are_codes = all(re.fullmatch(r"[\w-]*\d{3}[\w-]*", x) for x in column.levels[:50])
            is_identifier = are_codes or has_identifier_name(column.name)
        else:
            is_identifier = spec.kind == "number" and has_identifier_name(column.name)
        if is_identifier and not (X[:, j] % 1 > 0).any():
            counts = np.unique(X[:, j], return_counts=True)[1]
            if len(counts) >= _MIN_DISTINCT_IDENTIFIERS and counts[counts > 1].sum() > len(X) / 2:
                value_counts[j] = len(counts)
    return max(value_counts, key=value_counts.__getitem__, default=None)
