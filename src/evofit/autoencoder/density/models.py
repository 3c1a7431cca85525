"""The imputer, the anomaly scorer and its threshold, fitted lazily to one sample of rows."""

from functools import cached_property
from typing import Any

import numpy as np

from evofit.autoencoder.density.imputer import MixtureImputer
from evofit.autoencoder.density.index_features import IndexFeatures
from evofit.autoencoder.density.scorer import AnomalyScorer
from evofit.autoencoder.density.threshold import compute_threshold
from evofit.autoencoder.network import map_row_blocks
from evofit.onnx_export import Tensor, where
from evofit.utils.arrays import Array, make_rng, sample_indices
from evofit.utils.concurrency import limit_blas_threads
from evofit.utils.serialization import deserialize_fields, serialize_fields

_RNG_LABEL = "norms"
_MAX_ROWS, _MIN_ROWS, _MAX_CELLS = 10_000, 1000, 1_000_000


class DensityModels:
    """Each model is fitted on first use, so a caller that needs only codes does not pay for it.

    Saving or pickling fits all of them, and does not store the sample.
    """

    def __init__(self, matrix: Array, feature_kinds: Array, seed: int) -> None:
        size = int(np.clip(_MAX_CELLS // matrix.shape[1], _MIN_ROWS, _MAX_ROWS))
        indices = sample_indices(len(matrix), size, make_rng(seed, _RNG_LABEL))
        unobserved = np.isnan(matrix[indices]).all(axis=0)
        indices = np.union1d(indices, np.isnan(matrix[:, unobserved]).argmin(axis=0))
        self._sample, self._seed = matrix[indices].astype(float), seed
        self.index_features = IndexFeatures.fit(matrix, feature_kinds)

    @cached_property
    def imputer(self) -> MixtureImputer:
        with limit_blas_threads():
            return MixtureImputer.fit(self._sample, self._seed)

    @cached_property
    def _imputed_sample(self) -> Array:
        return self._impute_uncached(self._sample)

    @cached_property
    def scorer(self) -> AnomalyScorer:
        index, missing = self.index_features, np.isnan(self._sample)
        rows = index.center_rows(self._imputed_sample)
        # The imputer's variances are on the scale of absolute time, not of a delay.
        variances = self.imputer.missing_variances * ~index.is_index if missing.any() else 0.0
        with limit_blas_threads():
            missing = index.propagate_missing(missing)
            return AnomalyScorer.fit(rows, missing, variances, index, self._seed)

    @cached_property
    def threshold(self) -> float:
        """The score above which a row is an anomaly, for contamination="auto"."""
        scores = self.compute_scores(self._imputed_sample, np.isnan(self._sample))
        rows, scorer = self.index_features.center_rows(self._imputed_sample), self.scorer
        with limit_blas_threads():
            return compute_threshold(scores, rows, scorer.scaler, scorer.scored_mask)

    def impute_rows(self, matrix: Array) -> Array:
        """Return `matrix` without NaN. The result may be shared, and must not be modified."""
        if has_missing_values(matrix) and np.array_equal(matrix, self._sample, equal_nan=True):
            return self._imputed_sample
        return self._impute_uncached(matrix)

    def _impute_uncached(self, matrix: Array) -> Array:
        if not has_missing_values(matrix):
            return matrix
        incomplete, imputed = np.isnan(matrix).any(axis=1), matrix.astype(float)
        with limit_blas_threads():
            imputed[incomplete] = map_row_blocks(self._impute_block, matrix[incomplete])
        return imputed

    def _impute_block(self, rows: Array) -> Array:
        """Impute a row from a later period as if it were at the end of the training period."""
        if not self.index_features.is_index.any():
            return self.imputer.impute_rows(rows)
        shifts = self.index_features.compute_shifts(rows)
        return np.where(np.isnan(rows), self.imputer.impute_rows(rows - shifts) + shifts, rows)

    def export_imputation(self, matrix: Tensor) -> Tensor:
        if not self.index_features.is_index.any():
            return self.imputer.export_imputation(matrix)
        shifts = self.index_features.export_shifts(matrix)
        return where(
            matrix.isnan(), self.imputer.export_imputation(matrix - shifts) + shifts, matrix
        )

    def compute_scores(self, imputed: Array, missing: Array, thread_count: int = 1) -> Array:
        index, scorer = self.index_features, self.scorer

        def score_block(rows: Array, mask: Array) -> Array:
            return scorer.compute_scores(index.center_rows(rows), index.propagate_missing(mask))

        with limit_blas_threads():
            return map_row_blocks(score_block, imputed, missing, thread_count=thread_count)

    def export_scores(self, imputed: Tensor, missing: Tensor) -> Tensor:
        index = self.index_features
        return self.scorer.export_scores(
            index.center_rows(imputed), index.propagate_missing(missing)
        )

    def to_data(self) -> dict[str, Any]:
        return {
            "filler": self.imputer.to_data(),
            "detector": self.scorer.to_data(),
            "fence": self.threshold,
            "index_features": serialize_fields(self.index_features),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> DensityModels:
        models = cls.__new__(cls)
        models._sample = np.empty((0, 0))
        models.index_features = deserialize_fields(IndexFeatures, data["index_features"])
        models.imputer = MixtureImputer.from_data(data["filler"])
        models.scorer, models.threshold = AnomalyScorer.from_data(data["detector"]), data["fence"]
        return models

    def __reduce__(self) -> tuple[Any, ...]:
        return DensityModels.from_data, (self.to_data(),)


def has_missing_values(matrix: Array) -> bool:
    return bool(np.isnan(matrix.min()))  # allocates no array of the matrix's size
