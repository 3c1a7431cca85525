"""One-hot and target encoding of categories, and of numeric columns that hold codes."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from evofit.model_selection.validation import InnerFolds
from evofit.onnx_export import Tensor, lookup, make_constant
from evofit.preprocessing.base import TrainingRows, Transformer
from evofit.preprocessing.selection import compute_between_group_squares
from evofit.tables.encoded import FeatureKind
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

MAX_LEAVE_ONE_OUT_COUNT = 6
_DEFAULT_SMOOTHING = 5.0  # the overall mean's weight, in rows
_MAX_IN_SAMPLE_LEVELS = 20  # with 20 rows each, a row's own label hardly moves its level's mean
_MAX_CODE_FEATURES, _BIN_COUNT = 24, 16
_MIN_ROUGHNESS = 3.0  # standard errors
_MIN_CODE_GAIN = 0.002  # fraction of the target's variance


@dataclass
class OneHotEncoder(Transformer):
    """One indicator for each pair of `column_indices` and `codes`."""

    STORED_NAME: ClassVar = "OneHot"
    column_indices: Array = field(metadata=stored_as("columns"))
    codes: Array = field(metadata=stored_as("codes"))

    @classmethod
    def fit(cls, rows: TrainingRows, column_indices: Array, max_levels: int) -> Self:
        """Encode up to `max_levels` of each column's levels: the most frequent in `rows`."""
        pairs = []
        for j in column_indices:
            count = rows.level_counts[j] - 1  # the last code is for rare and unseen values
            codes = rows.X[:, j].astype(np.intp)
            frequencies = np.bincount(codes, minlength=count + 1)
            selected = np.flatnonzero(frequencies[:-1])
            if len(selected) > max_levels:  # codes are ordered by counts that include other rows
                first_rows = np.unique(codes, return_index=True)[1][: len(selected)]
                ranked = np.lexsort((first_rows, -frequencies[selected]))
                selected = np.sort(selected[ranked[:max_levels]])
            is_binary = count == 2 and not frequencies[-1]
            pairs += [(j, code) for code in selected[: 1 if is_binary else None]]
        column_indices, codes = np.array(pairs, np.intp).reshape(-1, 2).T
        return cls(column_indices, codes.astype(np.float32))

    def transform(self, X: Array) -> Array:
        return np.asarray(X.take(self.column_indices, axis=1) == self.codes)

    def export(self, X: Tensor) -> Tensor:
        return X.take(self.column_indices, axis=1).equals(self.codes)


@dataclass
class TargetEncoder(Transformer):
    """`encodings` has the target means and log count of each sorted category, then of any other."""

    STORED_NAME: ClassVar = "TargetMeans"
    column_index: int = field(metadata=stored_as("column"))
    categories: Array = field(metadata=stored_as("values"))
    encodings: Array = field(metadata=stored_as("table"))

    @classmethod
    def fit(cls, rows: TrainingRows, column_index: int, targets: Array) -> tuple[Self, Array]:
        """Return the encoder, and the cross-fitted features of the training rows."""
        values, folds = rows.X[:, column_index], rows.inner_folds
        if level_count := rows.level_counts[column_index]:
            # The unknown code is no category: pooled, it would mean "this level never recurs".
            categories = np.arange(level_count - 1, dtype=values.dtype)
            codes = values.astype(np.intp)
        else:
            categories = np.unique(values[~np.isnan(values)])
            codes = categories.searchsorted(values)
        count = len(categories)
        means, row_means = compute_smoothed_means(codes, count + 1, targets, rows.weights, folds)
        counts, row_counts = compute_cross_fitted_counts(codes, count + 1, folds)
        is_coarse = count <= min(_MAX_IN_SAMPLE_LEVELS, len(codes) / _MAX_IN_SAMPLE_LEVELS)
        if folds.is_exchangeable and is_coarse:
            row_means, row_counts = means[codes], counts[codes]
        encodings = np.column_stack([means, np.log1p(counts)]).astype(np.float32)
        features = np.column_stack([row_means, np.log1p(row_counts)]).astype(np.float32)
        encodings[-1] = features[codes == count] = 0
        return cls(column_index, categories, encodings), features

    @property
    def input_indices(self) -> Array:
        return np.array([self.column_index])

    def transform(self, X: Array) -> Array:
        indices = find_indices(self.categories, X[:, self.column_index])
        return np.asarray(self.encodings.take(indices, axis=0))

    def export(self, X: Tensor) -> Tensor:
        indices = export_find_indices(self.categories, X.take(self.column_index, axis=1))
        return make_constant(self.encodings).take(indices, axis=0)


def find_indices(keys: Array, queries: Array) -> Array:
    """Return each query's index in the sorted `keys`, or `len(keys)` if it is absent."""
    indices = keys.searchsorted(queries)
    if len(queries) == 1 and (index := indices.item()) < len(keys):  # fast path for one row
        return indices if keys.item(index) == queries.item() else np.array([len(keys)])
    found = keys.take(indices, mode="clip") == queries if len(keys) else False
    return np.where(found, indices, len(keys))


def export_find_indices(keys: Array, queries: Tensor) -> Tensor:
    indices = {key: index for index, key in enumerate(keys.tolist())}
    return lookup(queries.astype(np.result_type(keys, queries.dtype)), indices, len(keys))


def compute_smoothed_means(
    codes: Array, code_count: int, targets: Array, weights: Array, folds: InnerFolds
) -> tuple[Array, Array]:
    """Return the smoothed means of the centered targets: per code, and cross-fitted per row."""
    centered = folds.center_by_fold(targets, weights).T
    mass, row_mass = folds.compute_sums(codes, code_count, weights)
    pairs = (folds.compute_sums(codes, code_count, column * weights) for column in centered)
    sums, row_sums = zip(*pairs, strict=True)
    smoothing = _DEFAULT_SMOOTHING
    if not folds.is_temporal:
        total_squares = sum(float(column * column @ weights) for column in centered)
        smoothing = _estimate_smoothing(np.array(sums), mass, total_squares, len(codes))
    return (
        np.column_stack(sums) / (mass + smoothing)[:, None],
        np.column_stack(row_sums) / (row_mass + smoothing)[:, None],
    )


def compute_cross_fitted_counts(
    codes: Array, code_count: int, folds: InnerFolds
) -> tuple[Array, Array]:
    """Return each code's count, and the count that each row would get as a new row."""
    if not folds.is_exchangeable:
        return folds.compute_counts(codes, code_count)
    counts = np.bincount(codes, minlength=code_count)
    # A tree identifies a code by a large count, which must therefore be the same for new rows.
    return counts, counts[codes] - (counts[codes] <= MAX_LEAVE_ONE_OUT_COUNT)


def _estimate_smoothing(sums: Array, mass: Array, total_squares: float, row_count: int) -> float:
    """Return the empirical Bayes prior weight: within-code over between-code variance."""
    seen = mass > 0
    explained = float((sums[:, seen] ** 2 / mass[seen]).sum())
    within = (total_squares - explained) / max(row_count - int(seen.sum()), 1)
    between = (explained - seen.sum() * within) / row_count
    return float(np.clip(within / between, 0.3, 20)) if between > 0 else 20.0


def detect_code_columns(rows: TrainingRows, column_indices: Array, targets: Array) -> Array:
    """Return the numeric columns whose repeated values have effects that no smooth curve fits."""
    is_number = [rows.feature_specs[j].kind == FeatureKind.NUMBER for j in column_indices]
    column_indices = column_indices[np.array(is_number, bool)]
    # One row per group; otherwise any column that is constant within groups looks like a code.
    group_ids = rows.inner_folds.group_ids[rows.sample_rows]
    sample = rows.sample_rows[np.unique(group_ids, return_index=True)[1]]
    X, targets = rows.X[sample].take(column_indices, axis=1).T, targets[sample]
    n, variance = len(targets), float(targets.var(axis=0).sum())
    distinct = 1 + (np.diff(np.sort(X, axis=1), axis=1) > 0).sum(axis=1)
    gains = np.zeros(len(column_indices))
    for i in np.flatnonzero((distinct > _BIN_COUNT) & (distinct < 0.6 * n) & (variance > 0)):
        # A value that belongs to one period, such as a daily rate, is not seen again.
        if rows.inner_folds.is_temporal and not _recurs_later(X[i][sample.argsort()]):
            continue
        _, codes, counts = np.unique(X[i], return_inverse=True, return_counts=True)
        bins = ((counts.cumsum() - counts) * _BIN_COUNT // n)[codes]
        by_value, by_bin, overall = (
            compute_between_group_squares(groups, targets) for groups in (codes, bins, bins * 0)
        )
        degrees = len(counts) - len(np.unique(bins))
        noise = (n * variance + overall - by_value) / (n - len(counts))
        # An F test of one mean per value against one per bin, less four standard errors.
        gains[i] = by_value - by_bin - noise * (degrees + 4 * (2 * degrees) ** 0.5)
        gains[i] *= _compute_roughness(codes, targets, noise) > _MIN_ROUGHNESS
    best = (-gains).argsort(kind="stable")[: max(_MAX_CODE_FEATURES // targets.shape[1], 3)]
    selected: Array = column_indices[best[gains[best] > _MIN_CODE_GAIN * n * variance]]
    return np.sort(selected)


def _recurs_later(values: Array) -> bool:
    """Test whether most of the last quarter of `values` occur in the earlier ones."""
    earlier, later = np.split(values, [len(values) * 3 // 4])
    return bool(np.isin(later, earlier).mean() > 0.7)


def _compute_roughness(codes: Array, targets: Array, noise: float) -> float:
    """Return the z-score of the means' second differences, which is low for a steep curve."""
    counts = np.bincount(codes)
    means = np.array([np.bincount(codes, column) / counts for column in targets.T])
    variances = noise * np.convolve(1 / counts, [1, 4, 1], "valid") + 1e-12
    ratios = np.square(np.diff(means, 2)).sum(axis=0) / variances
    return float((ratios.mean() - 1) / np.sqrt(4 / len(ratios)))
