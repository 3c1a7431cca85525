"""Find identifier-like columns that do not help, so that no model stores their values.

A column is tested on the residuals of a baseline model that does not read it: each row's residual
is predicted from other rows with the same value, similar numbers or the same words. The rows that
it may use come from the validation plan, so groups, duplicates and time are respected.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evofit.model_selection.temporal import find_series_keys
from evofit.model_selection.validation import ValidationPlan
from evofit.tables.columns import CategoryColumn, Column, NumberColumn, TextColumn
from evofit.tables.encoded import EncodedTable
from evofit.tables.encoder import TableEncoder
from evofit.tables.personal_data import (
    MIN_IDENTIFIER_LEVELS,
    has_personal_values,
    is_personal_column,
)
from evofit.utils.arrays import Array, make_rng, sample_indices
from evofit.utils.concurrency import limit_blas_threads
from evofit.utils.statistics import run_paired_test

_TOKEN = re.compile(r"[^\W\d_]+|\d+")
_MIN_LEVELS, _MAX_ROWS_PER_LEVEL = 30, 20  # of a category that is like an identifier by its counts
# Standard errors. The first test of a column is the likely one; there are up to ten others.
_MIN_Z_SCORE, _MIN_SECONDARY_Z_SCORE = 3.0, 4.0
_SHRINKAGE_ROWS, _MIN_GROUPS, _MIN_Z_TEST_SIZE = 3, 10, 100
_MAX_ROWS, _MAX_TRAINING_ROWS, _MAX_TEXT_ROWS, _MAX_FEATURES = 100_000, 10_000, 10_000, 60
_MAX_CLASSES, _MAX_BOOSTED_TARGETS, _INTERACTION_COUNT, _BIN_COUNT = 3, 10, 3, 16
_MAX_SPLINE_FEATURES, _SPLINE_KNOTS = 8, (-2, -1.2, -0.4, 0.4, 1.2, 2)
_SEED_LABEL = "identifier screening"


class ScreeningTarget(NamedTuple):
    """Each array has one entry per row of the table."""

    y: Array
    weights: Array
    is_labeled: Array
    is_classification: bool


def find_useless_identifiers(
    encoder: TableEncoder,
    table: EncodedTable,
    targets: Sequence[ScreeningTarget],
    plan: ValidationPlan,
    exempt_names: Collection[str] = (),
) -> list[int]:
    """Return the indices into `encoder.columns` of those that help with no target."""
    sources = encoder.source_column_indices
    useless = [
        j
        for j, column in enumerate(encoder.columns)
        if column.name not in exempt_names
        and _is_identifier_like(column, table.values[:, sources.searchsorted(j)])
    ]
    if useless and plan.time_ranks is not None and not plan.is_grouped:
        # The keys of a panel also serve its trends, so only addresses and the like are tested.
        keys = sources[find_series_keys(table.values, encoder.feature_specs, plan.time_ranks) or []]
        useless = [j for j in useless if j not in keys or has_personal_values(encoder.columns[j])]
    features = np.flatnonzero(~np.isin(sources, useless))
    for target in targets:
        rows = np.flatnonzero(target.is_labeled & ~plan.holdout_mask)
        if not useless or not len(rows):
            continue
        rows = rows[sample_indices(len(rows), _MAX_ROWS, make_rng(plan.seed, _SEED_LABEL))]
        with limit_blas_threads():
            test = _ResidualTest(table.values, features, target, rows, plan, len(targets))
            useless = [j for j in useless if not _does_help(j, encoder, table, rows, test)]
    return useless


def _is_identifier_like(column: Column, values: Array) -> bool:
    if isinstance(column, CategoryColumn):
        counts = np.bincount(values.astype(np.intp), minlength=len(column.levels) + 1)
        # Each row of the last code has a value that occurs once.
        sizes = np.append(counts[:-1], np.ones(counts[-1]))
        is_sparse = len(sizes) > _MIN_LEVELS and np.median(sizes) <= _MAX_ROWS_PER_LEVEL
        return bool(is_sparse) or is_personal_column(column)
    if not is_personal_column(column):
        return False
    return isinstance(column, TextColumn) or len(np.unique(values)) >= MIN_IDENTIFIER_LEVELS


def _make_outputs(y: Array, is_classification: bool) -> Array:
    """Return (rows, outputs): indicators of the most frequent classes, or the clipped values."""
    if not is_classification:
        return np.asarray(np.clip(y, *np.quantile(y, [0.001, 0.999])))[:, None]
    classes, counts = np.unique(y, return_counts=True)
    selected = classes[(-counts).argsort(kind="stable")][: 1 if len(classes) == 2 else _MAX_CLASSES]
    return np.asarray(y[:, None] == selected, float)


def _does_help(
    index: int, encoder: TableEncoder, table: EncodedTable, rows: Array, test: _ResidualTest
) -> bool:
    column = encoder.columns[index]
    values = table.values[rows, encoder.source_column_indices.searchsorted(index)]
    texts = None
    if index in encoder.text_column_indices:
        texts = table.texts[rows, encoder.text_column_indices.index(index)]

    def is_predictable(residuals: Array) -> bool:
        scores = test.iterate_z_scores(column, values, texts, residuals)
        return any(z > test.get_threshold(is_first=not i) for i, z in enumerate(scores))

    # The linear baseline is fast, and suffices to keep a column with nothing personal in it.
    if not is_personal_column(column) and is_predictable(test.linear_residuals):
        return True
    return is_predictable(test.boosted_residuals)


class _ResidualTest:
    """A target's baseline residuals on `rows`, given `features`, and tests on them."""

    def __init__(
        self,
        values: Array,
        features: Array,
        target: ScreeningTarget,
        rows: Array,
        plan: ValidationPlan,
        target_count: int,
    ) -> None:
        self._weights = target.weights[rows] / target.weights[rows].mean()
        self._seed, self._target_count = plan.seed, target_count
        self._folds, self._halves = plan.make_inner_folds(rows), plan.assign_blocks(rows, 2)
        outputs = _make_outputs(target.y[rows], target.is_classification)
        self._targets = np.column_stack(list(map(_standardize_values, outputs.T)))
        step = 1 + len(rows) // _MAX_TRAINING_ROWS
        sample, sampled_targets = rows[::step], self._targets[::step]
        scores = [
            abs(_standardize_values(values[sample, j]) @ sampled_targets).max() for j in features
        ]
        strongest = features[np.argsort(np.negative(scores), kind="stable")[:_MAX_FEATURES]]
        columns = [_standardize_values(values[rows, j]) for j in strongest]
        self._X = np.column_stack([*columns, np.empty((len(rows), 0))])

    def get_threshold(self, is_first: bool) -> float:
        """Return the z-score to exceed, with a Bonferroni correction for several targets."""
        z_score = _MIN_Z_SCORE if is_first else _MIN_SECONDARY_Z_SCORE
        return float(np.sqrt(z_score**2 + 2 * np.log(self._target_count)))

    @cached_property
    def linear_residuals(self) -> Array:
        """The residuals of a ridge regression, which is piecewise linear in the first features."""
        strongest = self._X[:, : min(len(self._X) // 100, _MAX_SPLINE_FEATURES)]
        hinges = [np.maximum(strongest - knot, 0) for knot in _SPLINE_KNOTS]
        X = np.hstack([self._X, *hinges, np.ones((len(self._X), 1))])
        coefficients = np.linalg.solve(X.T @ X + np.eye(X.shape[1]), X.T @ self._targets)
        return np.asarray(self._targets - X @ coefficients)

    @cached_property
    def boosted_residuals(self) -> Array:
        """The linear residuals, less what boosted trees from the other half of the rows predict."""
        residuals = self.linear_residuals.copy()
        is_small = not self._X.shape[1] or np.bincount(self._halves, minlength=2).min() < 50
        if is_small or self._target_count > _MAX_BOOSTED_TARGETS:
            return residuals
        import lightgbm

        settings = {"num_leaves": 12, "learning_rate": 0.2, "max_bin": 63, "num_threads": 1}
        settings |= {"verbose": -1, "deterministic": True, "force_col_wise": True}
        for half in (0, 1):
            train, valid = np.flatnonzero(self._halves != half), self._halves == half
            rng = make_rng(self._seed, _SEED_LABEL, 1)
            train = train[sample_indices(len(train), _MAX_TRAINING_ROWS, rng)]
            for k, target in enumerate(self.linear_residuals.T):
                model = lightgbm.train(
                    settings, lightgbm.Dataset(self._X[train], target[train]), 20
                )
                predicted = np.asarray(model.predict(self._X[valid], num_threads=1))
                # Where the trees only fit noise, this factor is near 0.
                factor = np.clip(predicted @ target[valid] / (predicted @ predicted + 1e-12), 0, 1)
                residuals[valid, k] -= factor * predicted
        return residuals

    def iterate_z_scores(
        self, column: Column, values: Array, texts: Array | None, residuals: Array
    ) -> Iterator[float]:
        """Yield a z-score for each way in which the column may predict `residuals`."""
        residuals = self._folds.center_by_fold(residuals, self._weights)
        if not isinstance(column, TextColumn):
            codes = np.unique(values, return_inverse=True)[1]
            # Numbers may grow with time, and a level's frequency may matter by itself.
            ranks = codes if isinstance(column, NumberColumn) else np.bincount(codes)[codes]
            bins = np.quantile(ranks, np.linspace(0, 1, _BIN_COUNT + 1)[1:-1]).searchsorted(ranks)
            if isinstance(column, CategoryColumn):  # a rare or missing value identifies nobody
                is_missing = values == [*column.levels, ""].index("")
                is_unique = is_missing | (values == len(column.levels))
                bins = np.where(is_missing, _BIN_COUNT, bins)
                codes = np.where(is_unique, codes.max() + is_unique.cumsum(), codes)
            interactions = residuals[:, :1] * self._X[:, :_INTERACTION_COUNT]
            for target in self._folds.center_by_fold(
                np.hstack([residuals, interactions]), self._weights
            ).T:
                yield self._compute_z_score(target, self._predict_by_code(target, codes))
            for target in residuals.T:
                yield self._compute_z_score(target, self._predict_by_code(target, bins))
        if texts is not None:
            rows, tokens = _index_tokens(texts)
            for target in residuals.T:
                predicted = self._predict_by_code(target, tokens, rows)
                yield self._compute_z_score(target, np.bincount(rows, predicted, len(target)))

    def _predict_by_code(self, target: Array, codes: Array, rows: Array | None = None) -> Array:
        """Return each entry's shrunk mean of `target` over the visible entries with its code."""
        rows = np.arange(len(target)) if rows is None else rows
        folds, size, weights = (
            self._folds.select_rows(rows),
            codes.max(initial=0) + 1,
            self._weights[rows],
        )
        sums = folds.compute_sums(codes, size, weights * target[rows])[1]
        return np.asarray(sums / (folds.compute_sums(codes, size, weights)[1] + _SHRINKAGE_ROWS))

    def _compute_z_score(self, target: Array, predicted: Array) -> float:
        """Two rows that predict each other give the same product twice, unless time orders them."""
        products = self._weights * target * predicted
        groups = np.unique(self._folds.group_ids, return_inverse=True)[1]
        sums = np.bincount(groups, products) if groups.max() >= _MIN_GROUPS else products
        test = run_paired_test(sums)
        # The z-score is robust to skew, but cannot exceed the square root of the sample size.
        is_small = len(sums) < _MIN_Z_TEST_SIZE
        z_score = test.mean / (test.standard_error + 1e-30) if is_small else test.z_score
        return z_score if self._folds.is_temporal else z_score / 2**0.5


def _standardize_values(values: Array) -> Array:
    """Return finite z-scores within ±5; a missing value is 0."""
    is_finite = np.isfinite(values)
    finite = values[is_finite] if is_finite.any() else np.zeros(1)
    centered = np.where(is_finite, values - finite.mean(), 0)
    centered /= np.abs(centered).max() or 1  # so that the squares cannot overflow
    return np.asarray(np.clip(centered / (centered.std() or 1), -5, 5))


def _index_tokens(texts: Array) -> tuple[Array, Array]:
    """Return (entries,) row indices and token codes: words, and their first and last letters."""
    codes: dict[str, int] = {}
    cache: dict[str, list[int]] = {}
    rows = np.arange(0, len(texts), 1 + len(texts) // _MAX_TEXT_ROWS)
    for text in texts[rows]:
        if text not in cache:
            words = _TOKEN.findall(text[:200].casefold())
            tokens = {token for word in words for token in (word, f"{word[:3]}<", f">{word[-2:]}")}
            cache[text] = [codes.setdefault(token, len(codes)) for token in sorted(tokens)]
    by_row = [cache[text] for text in texts[rows]]
    flat = np.array([code for row in by_row for code in row], np.intp)
    return rows.repeat(list(map(len, by_row))), flat
