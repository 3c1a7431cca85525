"""Dense features of a text: its SVD components, and ridge regression scores for the target.

The scores generalize from "Senior Nurse" to "Senior Nurse II", which no category encoding can.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from evofit.features.generator import FeatureBatch, IndexedMatrix, Labels
from evofit.features.text.embeddings import SentenceEmbedder
from evofit.features.text.ngrams import NgramVectorizer
from evofit.features.text.ridge import RidgeSolver
from evofit.preprocessing.base import compress_targets
from evofit.preprocessing.preprocessor import is_covered_by_one_hot
from evofit.utils.arrays import Array, make_rng
from evofit.utils.errors import EvofitError
from evofit.utils.serialization import deserialize_fields, serialize_fields

_MAX_COMPONENTS, _MAX_TOTAL_COMPONENTS, _MAX_SVD_TEXTS = 12, 24, 5000
_MAX_SCORES = 4  # per vectorizer; more classes are projected onto these
_PENALTY = 0.5
_SATURATION_ROWS = 4.0  # the weight of one distinct text approaches this many rows
_SOLVER_MULTIPLICATIONS, _ITERATION_RANGE = 6e7, (4, 16)
_MAX_EMBEDDING_FRACTION = 0.6  # of the time budget
_COMPONENTS_SEED_LABEL = "text components"


@dataclass
class TextFeatures:
    """Vectorizer i reads text column `column_indices[i]`; `projections[i]` maps that to features.

    During training the projections have only the SVD components, and `training_matrices` has each
    vectorizer's (sorted text hashes, matrix) of the training texts.
    """

    column_indices: list[int]
    vectorizers: list[NgramVectorizer | SentenceEmbedder]
    projections: list[Array]
    training_matrices: dict[int, tuple[Array, Any]] = field(default_factory=dict)

    @classmethod
    def fit(
        cls, texts: Array, model: str | None, seconds: float | None, thread_count: int, seed: int
    ) -> Self | None:
        """Return None if no text yields a feature. `seconds` is the time budget."""
        features = cls([], [], [])
        distinct = [_factorize_texts(column)[:2] for column in texts.T]
        embedder = SentenceEmbedder.from_model(model) if model else None
        if embedder and seconds:
            _check_time(
                sum(embedder.estimate_seconds(x, thread_count) for x, _ in distinct), seconds
            )
        for column_index, (strings, hashes) in enumerate(distinct):
            pairs: list[tuple[Any, Any]] = [NgramVectorizer.fit(strings)]
            if embedder:
                pairs.append((embedder, embedder.transform(strings, thread_count)))
            for vectorizer, matrix in (pair for pair in pairs if pair[0].feature_count):
                features.training_matrices[len(features.vectorizers)] = hashes, matrix
                features.column_indices.append(column_index)
                features.vectorizers.append(vectorizer)
        matrices = [matrix for _, matrix in features.training_matrices.values()]
        count = min(_MAX_COMPONENTS, _MAX_TOTAL_COMPONENTS // max(len(matrices), 1))
        features.projections = [_fit_components(matrix, count, seed) for matrix in matrices]
        return features if matrices else None

    def vectorize(self, texts: Array) -> tuple[IndexedMatrix, ...]:
        matrices = []
        for i, vectorizer in enumerate(self.vectorizers):
            strings, hashes, indices = _factorize_texts(texts[:, self.column_indices[i]])
            cached = self.training_matrices.get(i)
            if cached and np.isin(hashes, cached[0]).all():
                matrices.append(IndexedMatrix(cached[1], cached[0].searchsorted(hashes)[indices]))
            else:
                matrices.append(IndexedMatrix(vectorizer.transform(strings), indices))
        return tuple(matrices)

    def generate_features(self, batch: FeatureBatch) -> Array:
        pairs = zip(batch.text_matrices, self.projections, strict=True)
        return np.hstack([matrix.multiply(projection) for matrix, projection in pairs])

    def select_features(self, features: Array, selection: tuple[int, ...]) -> Array:
        return features

    def fit_target_scores(self, matrices: tuple[IndexedMatrix, ...], labels: Labels) -> Self:
        """Return the generator for prediction, with the regression appended to each projection."""
        slopes = [_fit_scores(matrix, labels, cross_fit=False)[0] for matrix in matrices]
        projections = list(map(np.hstack, zip(self.projections, slopes, strict=True)))
        return type(self)(self.column_indices, self.vectorizers, projections)

    def to_data(self) -> dict[str, Any]:
        """Of the training matrices it keeps only embeddings, which are slow to compute again."""
        is_slow = [isinstance(vectorizer, SentenceEmbedder) for vectorizer in self.vectorizers]
        return {
            "columns": self.column_indices,
            "readers": list(map(serialize_fields, self.vectorizers)),
            "mixes": self.projections,
            "known": [[i, *pair] for i, pair in self.training_matrices.items() if is_slow[i]],
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        vectorizers: list[Any] = [
            deserialize_fields(SentenceEmbedder if "model" in stored else NgramVectorizer, stored)
            for stored in data["readers"]
        ]
        matrices = {i: (hashes, matrix) for i, hashes, matrix in data["known"]}
        return cls(data["columns"], vectorizers, data["mixes"], matrices)


def transform_text_fold(
    matrices: tuple[IndexedMatrix, ...], projections: list[Array], labels: Labels, valid_rows: Array
) -> tuple[Array, Array]:
    """Return the cross-fitted features of the training rows, and the features of `valid_rows`."""
    train, valid = [], []
    for matrix, projection in zip(matrices, projections, strict=True):
        slopes, train_scores = _fit_scores(matrix, labels, cross_fit=True)
        components, indices = np.asarray(matrix.matrix @ projection), matrix.row_indices
        train += [components[indices[labels.rows]], train_scores]
        valid += [components[indices[valid_rows]], matrix.take_rows(valid_rows).multiply(slopes)]
    return np.hstack(train), np.hstack(valid)


def count_text_features(projections: list[Array], output_count: int) -> int:
    score_count = 1 if output_count == 2 else min(output_count, _MAX_SCORES)
    return sum(projection.shape[1] + score_count for projection in projections)


def _fit_scores(texts: IndexedMatrix, labels: Labels, cross_fit: bool) -> tuple[Array, Array]:
    """Return the coefficients from all labelled rows, and those rows' scores."""
    (matrix, indices), folds = texts.take_rows(labels.rows), labels.inner_folds
    centered = folds.center_by_fold(compress_targets(labels.targets, _MAX_SCORES), labels.weights)
    text_count, width, fold_count = matrix.shape[0], centered.shape[1], len(folds.visibility)
    if folds.is_temporal and is_covered_by_one_hot(texts.row_indices):
        # The expanding scores of a few frequent texts would tell a tree each row's period.
        return np.zeros((matrix.shape[1], width), np.float32), np.zeros_like(centered, np.float32)
    # One regression on all rows, then one for each inner fold.
    masks = np.vstack([np.ones((1, fold_count)), *[folds.visibility] * cross_fit]).astype(
        np.float32
    )
    pair_indices = folds.fold_ids * text_count + indices
    by_fold = IndexedMatrix(np.empty((fold_count * text_count, 0)), pair_indices)
    sums = by_fold.sum_by_row(labels.weights[:, None] * np.insert(centered, 0, 1, axis=1))
    sums = np.tensordot(masks, sums.reshape(fold_count, text_count, -1), 1).transpose(1, 0, 2)
    mass = np.repeat(sums[..., 0], width, axis=1)
    means = sums[..., 1:].reshape(text_count, -1) / (mass + 1e-12)

    solver = RidgeSolver([IndexedMatrix(matrix, np.arange(text_count))], [_PENALTY], mass.shape[1])
    iteration_cost = matrix.size * width * (fold_count + 1) + 1
    iterations = int(np.clip(_SOLVER_MULTIPLICATIONS / iteration_cost, *_ITERATION_RANGE))
    solver.solve(means, mass / (1 + mass / _SATURATION_ROWS), iterations, precondition=False)
    scores = solver.predictions.reshape(text_count, len(masks), width)
    return solver.coefficients[0][:, :width], scores[indices, (folds.fold_ids + 1) * cross_fit]


def _factorize_texts(texts: Array) -> tuple[list[str], Array, Array]:
    """Return the distinct texts in the order of their hashes, the hashes, and each row's index."""
    import pandas as pd

    hashes = pd.util.hash_array(texts, categorize=len(texts) > 100)
    hashes, first, indices = np.unique(hashes, return_index=True, return_inverse=True)
    return texts[first].tolist(), hashes, indices


def _fit_components(matrix: Any, count: int, seed: int) -> Array:
    from sklearn.utils.extmath import randomized_svd

    sample = matrix[:: math.ceil(matrix.shape[0] / _MAX_SVD_TEXTS)]
    if not (count := min(count, *sample.shape)):
        return np.empty((matrix.shape[1], 0), np.float32)
    state = int(make_rng(seed, _COMPONENTS_SEED_LABEL).integers(2**31))
    axes = randomized_svd(sample, count, n_oversamples=4, n_iter=2, random_state=state)[2]
    return np.ascontiguousarray(axes.T, np.float32)


def _check_time(required_seconds: float, time_budget: float) -> None:
    if required_seconds > _MAX_EMBEDDING_FRACTION * time_budget:
        raise EvofitError(
            f"text_model needs about {required_seconds:.0f} s, which leaves too little "
            f"of time_budget={time_budget:g}. Allow {2 * required_seconds + 10:.0f} s, or omit it."
        )
