"""The two anomaly scores behind one interface, and their attribution to columns.

Methods take imputed `rows` and the mask `missing`, both of shape (n_rows, n_features).
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pandas as pd

from evofit.autoencoder import network
from evofit.autoencoder.density.index_features import IndexFeatures
from evofit.autoencoder.density.models import DensityModels
from evofit.autoencoder.inputs import InputEncoder
from evofit.autoencoder.network import Layer, Loss, ReconstructionLoss, map_row_blocks
from evofit.tables.frames import get_parse_options, to_frame
from evofit.utils.arrays import Array
from evofit.utils.concurrency import limit_blas_threads


class Scorer(ABC):
    """Subclasses receive rows whose index features are centred, except in `compute_scores`."""

    _index: IndexFeatures

    @abstractmethod
    def compute_scores(self, rows: Array, missing: Array) -> Array:
        """Return (n_rows,), higher for a more anomalous row."""

    @abstractmethod
    def _compute_weights(self, rows: Array, starts: Array) -> Array:
        """Return attribution weights (n_rows, n_used_columns); column j begins at `starts[j]`."""

    @abstractmethod
    def _predict_masked(self, rows: Array, masked: Array) -> Array:
        """Return `rows` with the expected values where `masked`."""

    def _get_scored_mask(self) -> Array:
        return self._index.scored_mask

    def _estimate_masked(self, rows: Array, masked: Array) -> Array:
        centered = self._index.center_rows(rows)
        estimates = self._predict_masked(centered, masked) + (rows - centered)
        return np.where(self._get_scored_mask(), estimates, rows)

    def compute_contributions(self, inputs: InputEncoder, rows: Array, missing: Array) -> Array:
        """Return (n_rows, n_columns), whose rows sum to the scores."""
        starts, index = inputs.column_starts, self._index
        with limit_blas_threads():
            weights = map_row_blocks(
                lambda block: self._compute_weights(index.center_rows(block), starts), rows
            )
        counted = self._get_scored_mask() & ~index.propagate_missing(missing)
        # The epsilon splits a score evenly if all its weights are zero.
        weights = (weights + 1e-100) * np.logical_or.reduceat(counted, starts, axis=1)
        fractions = np.zeros((len(rows), len(inputs.names)))
        totals = np.maximum(weights.sum(axis=1, keepdims=True), 1e-100)
        fractions[:, list(inputs.codecs)] = weights / totals
        return np.asarray(fractions * self.compute_scores(rows, missing)[:, None])

    def list_reasons(
        self, inputs: InputEncoder, X: Any, rows: Array, missing: Array, top: int
    ) -> pd.DataFrame:
        """Return one line for each of the `top` largest contributions of each row of `X`."""
        frame, sources = to_frame(X), inputs.source_indices
        contributions = self.compute_contributions(inputs, rows, missing)
        ranked = np.argsort(-np.abs(contributions), axis=1, kind="stable")[:, :top]
        row, rank = np.nonzero(np.take_along_axis(contributions, ranked, axis=1))
        column = ranked[row, rank]
        values, expected = np.empty((2, len(row)), object)
        if len(row):
            with limit_blas_threads():
                masked = missing[row] | (sources == column[:, None])
                estimates = map_row_blocks(self._estimate_masked, rows[row], masked)
        for j, position in inputs.locate_columns(frame, get_parse_options(X)).items():
            if (selected := column == j).any():
                values[selected] = frame.iloc[row[selected], position].to_numpy(object)
                features = estimates[selected][:, sources == j]
                expected[selected] = inputs.decode_estimates(j, features, X, row[selected]).astype(
                    object
                )
        lines = {"column": np.array(inputs.names)[column], "part": contributions[row, column]}
        lines |= {"value": values, "expected": expected}
        return pd.DataFrame(lines).infer_objects().set_axis(frame.index[row])


class DensityScorer(Scorer):
    """The score of anomaly_score="population"."""

    def __init__(self, models: DensityModels, thread_count: int) -> None:
        self._models, self._index, self._thread_count = models, models.index_features, thread_count

    def _get_scored_mask(self) -> Array:
        return self._models.scorer.scored_mask

    def compute_scores(self, rows: Array, missing: Array) -> Array:
        return self._models.compute_scores(rows, missing, self._thread_count)

    def _compute_weights(self, rows: Array, starts: Array) -> Array:
        return self._models.scorer.compute_attribution_weights(rows, starts)

    def _predict_masked(self, rows: Array, masked: Array) -> Array:
        return self._models.scorer.predict_masked(rows, masked)


class ReconstructionScorer(Scorer):
    """The score of anomaly_score="reconstruction": the network's loss on each row."""

    def __init__(self, layers: list[Layer], loss: Loss, index: IndexFeatures) -> None:
        self._index = index
        self._layers, self._loss = layers, ReconstructionLoss(loss, layers[0])

    def compute_scores(self, rows: Array, missing: Array) -> Array:
        def compute_losses(block: Array) -> Array:
            rows = self._index.center_rows(block)
            return self._loss.compute_row_losses(*network.reconstruct_scaled(self._layers, rows))

        return map_row_blocks(compute_losses, rows)

    def _compute_weights(self, rows: Array, starts: Array) -> Array:
        scaled, reconstructed = network.reconstruct_scaled(self._layers, rows)
        losses = self._loss(scaled, reconstructed)
        errors = np.abs(losses) if losses.ndim == 2 else (scaled - reconstructed) ** 2
        return np.asarray(np.add.reduceat(errors, starts, axis=1))

    def _predict_masked(self, rows: Array, masked: Array) -> Array:
        return network.apply_decoders(self._layers, network.apply_encoders(self._layers, rows))
