"""Anomaly scores from an ensemble of Gaussian mixtures and nearest-neighbour scorers.

Fitting has two stages. Nearest neighbours screen out the most anomalous training rows, and every
member is then fitted to a subsample of the rest. benchmarks/autoencoder/anomalies.py set the
constants, on its "adbench" and "tuning" sets.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from evofit.autoencoder.density.index_features import IndexFeatures
from evofit.autoencoder.density.mixture import Mixture, MixtureConfig
from evofit.autoencoder.density.neighbors import NeighborScorer
from evofit.autoencoder.density.scaling import RobustScaler
from evofit.onnx_export import Tensor
from evofit.utils.arrays import Array, make_rng
from evofit.utils.serialization import deserialize_fields, serialize_fields

_RNG_LABEL = "detector"
_MAX_FIT_ROWS = 4000
_SCREENING_NEIGHBOR_FRACTION = 0.08
# Hyperparameters cannot be selected without labels, so the members span a grid.
_INLIER_FRACTIONS = (0.65, 0.8, 0.9)
_MIXTURE_SIZES = ((3, 600), (3, 600), (6, 600), (6, 600), (12, 1200))  # components and rows
_RIDGE, _TRIMMED_FRACTION, _MIN_RELATIVE_SIZE = 0.003, 0.9, 0.5
_NEIGHBOR_CONFIGS = (("std", 0.04, 0.8), ("range", 0.08, 0.8))  # scaling, neighbours, inliers
_NEIGHBOR_WEIGHT = 0.5  # of each, relative to the mixtures' mean
_DISTANCE_UNIT = 0.02  # of the total variance; the score is logarithmic above it
_MIN_INDICATOR_VARIANCE = 0.01


@dataclass
class AnomalyScorer:
    """Scores imputed rows by their observed values, in the features that `scored_mask` selects."""

    scaler: RobustScaler
    scored_mask: Array
    mixtures: list[Mixture]
    neighbor_scorers: list[NeighborScorer]
    neighbor_weight: float = _NEIGHBOR_WEIGHT

    @classmethod
    def fit(
        cls, rows: Array, missing: Array, variances: Array | float, index: IndexFeatures, seed: int
    ) -> AnomalyScorer:
        """`rows` are imputed and centred; imputation removed the `variances` (n_features,)."""
        scaler, rng = RobustScaler.fit(np.where(missing, np.nan, rows)), make_rng(seed, _RNG_LABEL)
        # A nearly constant delay is scaled by its rare deviations, which would hide them.
        is_fixed_delay = index.is_index & index.scored_mask & (scaler.is_indicator > 0)
        limits = np.maximum(rows[:, is_fixed_delay].std(axis=0), 0.5)
        scaler.scale[is_fixed_delay] = np.minimum(scaler.scale[is_fixed_delay], limits)
        scorer = cls(scaler, index.scored_mask, [], [])
        scaled = scorer._scale_rows(rows[rng.permutation(len(rows))[:_MAX_FIT_ROWS]])
        weights = _compute_feature_weights(scaled, scaler.is_indicator > 0)
        inliers = scaled
        for _ in range(2):  # the second pass is not masked by clusters of anomalies
            screen = NeighborScorer.fit(
                inliers, weights["range"], _SCREENING_NEIGHBOR_FRACTION, rng
            )
            scaled = scaled[screen.compute_scores(scaled).argsort(kind="stable")]
            inliers = _take_first(scaled, 0.75)
        # An indicator that is constant within a component would make its other value anomalous.
        # With this floor, that value's loss grows with its rarity in the whole table.
        indicator_floor = np.maximum(scaled.std(axis=0), _MIN_INDICATOR_VARIANCE)
        floor = np.where(scaler.is_indicator, indicator_floor, scaler.variance_floor) + variances
        rank = 40 if rows.shape[1] <= 500 else 20  # bounds the file size for wide tables
        for fraction, (count, size) in product(_INLIER_FRACTIONS, _MIXTURE_SIZES):
            inliers = _take_first(scaled, fraction)
            subsample = inliers[_take_first(rng.permutation(len(inliers)), 0.8)[:size]]
            config = MixtureConfig(count, rank, _RIDGE, _TRIMMED_FRACTION, _MIN_RELATIVE_SIZE)
            scorer.mixtures.append(Mixture.fit(subsample, config, floor, rng))
        scorer.neighbor_scorers = [
            NeighborScorer.fit(_take_first(scaled, fraction), weights[scaling], neighbors, rng)
            for scaling, neighbors, fraction in _NEIGHBOR_CONFIGS
        ]
        return scorer

    def _scale_rows(self, rows: Array) -> Array:
        return np.asarray(self.scaler.transform(rows) * self.scored_mask)

    def compute_scores(self, rows: Array, missing: Array) -> Array:
        """Return (n_rows,) scores, which are >= 0 and higher for a more anomalous row."""
        scaled, observed_count = self._scale_rows(rows), (self.scored_mask & ~missing).sum(axis=1)
        # An imputed value adds no distance, so the observed ones are weighted up.
        multipliers = self.scored_mask.sum() / np.maximum(observed_count, 1)
        losses = [each.compute_losses(scaled, multipliers).min(axis=0) for each in self.mixtures]
        distances = sum(each.compute_scores(scaled) for each in self.neighbor_scorers)
        scores = np.mean(losses, axis=0) + self.neighbor_weight * distances
        return np.asarray(scores * (observed_count > 0))

    def export_scores(self, rows: Tensor, missing: Tensor) -> Tensor:
        scaled = self.scaler.export_transform(rows) * self.scored_mask
        observed_count = (~missing & self.scored_mask).sum(1)
        multipliers = float(self.scored_mask.sum()) / observed_count.maximum(1)
        first, *others = (m.export_losses(scaled, multipliers).min(axis=0) for m in self.mixtures)
        distances = (self.neighbor_weight * n.export_scores(scaled) for n in self.neighbor_scorers)
        return sum(distances, sum(others, first) / len(self.mixtures)) * (observed_count > 0)

    def compute_attribution_weights(self, rows: Array, starts: Array) -> Array:
        """Return (n_rows, n_columns): the squared decrease in mixture loss per corrected column.

        A wrong value also makes correlated columns look wrong; squaring singles it out.
        """
        scaled = self._scale_rows(rows)
        total = sum(each.compute_loss_reductions(scaled, starts) for each in self.mixtures)
        return np.asarray((total / len(self.mixtures)) ** 2)

    def predict_masked(self, rows: Array, masked: Array) -> Array:
        """Return `rows` with conditional means where `masked`."""
        scaled = self._scale_rows(rows)
        mean = np.mean([each.impute_rows(scaled, masked) for each in self.mixtures], axis=0)
        return self.scaler.inverse_transform(mean)

    def to_data(self) -> dict[str, Any]:
        return {
            "scale": serialize_fields(self.scaler),
            "members": [mixture.to_data() for mixture in self.mixtures],
            "scored": self.scored_mask,
            "neighbors": [serialize_fields(each) for each in self.neighbor_scorers],
            "neighbor_weight": self.neighbor_weight,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> AnomalyScorer:
        scaler = deserialize_fields(RobustScaler, data["scale"])
        mixtures = [Mixture.from_data(mixture) for mixture in data["members"]]
        neighbors = [deserialize_fields(NeighborScorer, each) for each in data["neighbors"]]
        return cls(scaler, data["scored"], mixtures, neighbors, data["neighbor_weight"])


def _take_first(rows: Array, fraction: float) -> Array:
    return rows[: int(np.ceil(fraction * len(rows)))]


def _compute_feature_weights(scaled: Array, is_indicator: Array) -> dict[str, Array]:
    """Return weights that give the features an equal "std", and weights for an equal "range"."""
    std = np.maximum(scaled.std(axis=0), 0.1)
    width = np.ptp(np.quantile(scaled, [0.002, 0.998], axis=0), axis=0)
    is_binary = ((scaled == scaled.min(axis=0)) | (scaled == scaled.max(axis=0))).all(axis=0)
    # An indicator's step is 2 in scaled units. The floors keep a rare one from dominating.
    divisors = {
        "std": np.maximum(std, 1.4 * is_binary),
        "range": np.maximum(width, np.where(is_indicator, 6.0, 1.0)),
    }
    units = {name: _DISTANCE_UNIT * ((std / each) ** 2).sum() for name, each in divisors.items()}
    return {name: 1 / divisors[name] / np.sqrt(unit) for name, unit in units.items()}
