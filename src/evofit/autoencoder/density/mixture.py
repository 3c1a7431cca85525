"""A Student's t mixture of probabilistic PCA components, fitted by trimmed hard EM."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from evofit.autoencoder.density.ppca import OnnxComponents, ProbabilisticPCA, compute_squared_norms
from evofit.onnx_export import Tensor, make_constant, where
from evofit.utils.arrays import Array, Rng
from evofit.utils.serialization import deserialize_fields, serialize_fields

_DEGREES_OF_FREEDOM = 5  # heavy tails bound the influence of one distant row
_EM_ITERATIONS = 3  # more did not improve the benchmarks
_ROWS_PER_COMPONENT = 40
_MAX_MEAN_CELLS = 4000  # components times features, which bounds the file size for wide tables
_MAX_IMPUTING_COMPONENTS = 4  # per row; the others would get negligible weight


class MixtureConfig(NamedTuple):
    """Hyperparameters of one mixture.

    Attributes:
        max_components: reduced if there are too few rows or too many features.
        max_rank, ridge: see `ProbabilisticPCA.fit`.
        inlier_fraction: the fraction of rows, by lowest loss, that later iterations fit.
        min_relative_size: a component smaller than this fraction of an equal split is removed.
    """

    max_components: int
    max_rank: int
    ridge: float
    inlier_fraction: float = 1.0
    min_relative_size: float = 0.25


@dataclass
class Mixture:
    """`weights` are the fractions of the rows that the `components` were fitted to."""

    components: list[ProbabilisticPCA]
    weights: Array

    @classmethod
    def fit(cls, rows: Array, config: MixtureConfig, floor: Array, rng: Rng) -> Mixture:
        """Fit to median-centred `rows`. `floor` is each feature's minimum noise variance."""
        rows = rng.permutation(rows)
        limit = min(len(rows) // _ROWS_PER_COMPONENT, _MAX_MEAN_CELLS // rows.shape[1])
        seeds = rows[: max(1, min(config.max_components, limit))]
        labels = (compute_squared_norms(seeds) - 2 * rows @ seeds.T).argmin(axis=1)
        row_losses = np.zeros(len(rows))
        cutoff_rank = int(config.inlier_fraction * (len(rows) - 1))
        for remaining in reversed(range(_EM_ITERATIONS)):
            inliers = row_losses <= np.sort(row_losses)[cutoff_rank]
            sizes = np.bincount(labels[inliers])
            retained = np.flatnonzero(sizes >= config.min_relative_size * sizes.sum() / len(seeds))
            clusters = (rows[inliers & (labels == label)] for label in retained)
            components = [
                ProbabilisticPCA.fit(cluster, config.max_rank, config.ridge, floor)
                for cluster in clusters
            ]
            mixture = cls(components, sizes[retained] / sizes.sum())
            if remaining:
                losses = mixture.compute_losses(rows)
                labels, row_losses = losses.argmin(axis=0), losses.min(axis=0)
        return mixture

    def compute_losses(self, rows: Array, multipliers: Array | float = 1.0) -> Array:
        """Return (n_components, n_rows): the negative log likelihood per feature, shifted to >= 0.

        `multipliers` scale each row's squared distance.
        """
        distances = np.array([each.compute_distances(rows) for each in self.components])
        return np.asarray(_compute_t_loss(distances * multipliers) + self._offsets[:, None])

    def export_losses(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        distances = OnnxComponents(self.components).compute_distances(rows)
        return _export_t_loss(distances * multipliers) + self._offsets[:, None]

    @cached_property
    def _offsets(self) -> Array:
        """Each component's loss at its mean, from its log determinant and its weight."""
        log_determinants = np.array([each.log_determinant for each in self.components])
        exponent = len(self.components[0].mean) + _DEGREES_OF_FREEDOM
        offsets = (log_determinants - 2 * np.log(self.weights)) / exponent
        return np.asarray(offsets - offsets.min())

    def compute_loss_reductions(self, rows: Array, starts: Array) -> Array:
        """Return (n_rows, n_columns): the decrease in loss if one column were set optimally."""
        corrected = np.full((len(rows), len(starts)), np.inf)
        # The corrected row may belong to another component than the original.
        for component, offset in zip(self.components, self._offsets, strict=True):
            reductions = component.compute_distance_reductions(rows, starts)
            distances = component.compute_distances(rows)[:, None] - reductions
            corrected = np.minimum(corrected, _compute_t_loss(distances) + offset)
        return np.asarray(self.compute_losses(rows).min(axis=0)[:, None] - corrected)

    def impute_rows(self, rows: Array, missing: Array) -> Array:
        """Return the components' conditional means, weighted by posterior probability."""
        deviances = self._compute_diagonal_deviances(np.where(missing, 0, rows), missing)
        count = min(_MAX_IMPUTING_COMPONENTS, len(self.components))
        selected = deviances.argpartition(count - 1, axis=1)[:, :count]
        means, likelihoods = np.empty((*selected.shape, rows.shape[1])), np.empty(selected.shape)
        exponents = (rows.shape[1] - missing.sum(axis=1) + _DEGREES_OF_FREEDOM) / 2
        for index in np.unique(selected):
            component, (i, rank) = self.components[index], np.nonzero(selected == index)
            imputed, log_determinants = component.impute_rows(rows[i], missing[i])
            losses = _compute_t_loss(component.compute_distances(imputed))
            means[i, rank] = imputed
            likelihoods[i, rank] = -log_determinants / 2 - exponents[i] * losses
        posterior = softmax(likelihoods + np.log(self.weights)[selected], axis=1)
        return np.asarray(np.einsum("rk,rki->ri", posterior, means))

    def export_imputation(self, row: Tensor, missing: Tensor) -> Tensor:
        """Return `impute_rows` for one row, of shape (n_features,)."""
        deviances = self._compute_diagonal_deviances(where(missing, 0, row), missing)
        selected = deviances.select_smallest(min(_MAX_IMPUTING_COMPONENTS, len(self.components)))[1]
        components = OnnxComponents(self.components, selected)
        means, log_determinants = components.impute_row(row, missing)
        exponent = ((~missing).sum(axis=0) + _DEGREES_OF_FREEDOM) / 2
        losses = _export_t_loss(components.compute_distances(means))
        likelihoods = (-log_determinants / 2 - exponent * losses).reshape(-1)
        log_priors = make_constant(np.log(self.weights)).take(selected, axis=0)
        return (likelihoods + log_priors).softmax() @ means.reshape(0, -1)

    def _compute_diagonal_deviances[T: (Array, Tensor)](self, observed: T, missing: T) -> T:
        """Return (n_rows, n_components): the deviance if the features were independent."""
        means = np.array([each.mean for each in self.components]).T
        variances = np.array([each.marginal_variances for each in self.components]).T
        deviances = (observed * observed) @ (1 / variances) - 2 * observed @ (means / variances)
        result: T = deviances + ~missing @ (means**2 / variances + np.log(variances))
        return result

    def to_data(self) -> dict[str, Array]:
        stored = [serialize_fields(component) for component in self.components]
        stacked = {key: np.array([each[key] for each in stored]) for key in stored[0]}
        return stacked | {"shares": self.weights}

    @classmethod
    def from_data(cls, data: dict[str, Array]) -> Mixture:
        keys = [key for key in data if key != "shares"]
        components = [
            deserialize_fields(ProbabilisticPCA, dict(zip(keys, arrays, strict=True)))
            for arrays in zip(*(data[key] for key in keys), strict=True)
        ]
        return cls(components, data["shares"])


def _compute_t_loss(distances: Array) -> Array:
    """Return Student's t log kernel. Rounding can make a squared distance slightly negative."""
    return np.asarray(np.log1p(np.maximum(distances, 0) / _DEGREES_OF_FREEDOM))


def _export_t_loss(distances: Tensor) -> Tensor:
    return (1 + distances.maximum(0) / _DEGREES_OF_FREEDOM).log()
