"""A small Gaussian process over mixed, conditional genomes."""

import numpy as np
from scipy.linalg import lapack

from evofit.space import GeneSpace
from evofit.utils.arrays import Array

_MAX_ONE_HOT = 64
_PRIOR_WEIGHT_SUM = 10.0  # of the genes' inverse squared length scales
# Standard deviations of the log-normal priors.
_GENE_STD, _SHARED_STD, _NOISE_STD = 1.8, 1.5, 3.0
_HARMONICS = (1, 2, 3)  # of a gene's main effect; a fourth would carry 0.4% of its variance


class Kernel:
    """Matérn 5/2 with a length scale per gene, plus additive main effects.

    `log_parameters` is (genes + 2,): inverse squared length scales, signal and noise variance.
    """

    def __init__(self, genes: GeneSpace) -> None:
        self._genes, categorical = genes, genes.categorical_indices
        self._ordinal = np.setdiff1d(np.arange(genes.size), categorical)
        widths = np.minimum(genes.level_counts[categorical], _MAX_ONE_HOT).astype(np.intp)
        self._one_hot_genes = np.repeat(categorical, widths)
        self._one_hot_levels = np.array([level for width in widths for level in range(width)])
        self._feature_genes = np.concatenate([self._ordinal, self._one_hot_genes])
        log_weights = np.full(genes.size, np.log(_PRIOR_WEIGHT_SUM / genes.size))
        self._prior_mean = np.append(log_weights, [0.0, -5.0])
        self.log_parameters: Array = self._prior_mean.copy()

    def encode_genomes(self, genomes: Array) -> Array:
        """Return (n, features): ordinal genes in [0, 1] (0.5 if inactive), then one-hot ones."""
        genes, one_hot = self._genes, self._one_hot_genes
        rows = (genes.canonicalize_genomes(genomes) - genes.low) / (genes.high - genes.low)
        ordinal = rows[:, self._ordinal]
        ordinal[np.isnan(ordinal)] = 0.5
        if not len(one_hot):
            return ordinal
        levels = np.floor(rows[:, one_hot] * genes.level_counts[one_hot]) % _MAX_ONE_HOT
        return np.hstack([ordinal, 0.5 * (levels == self._one_hot_levels)])

    @property
    def length_scales(self) -> Array:
        scales: Array = np.exp(-self.log_parameters[:-2] / 2)
        return scales

    def scale_features(self, features: Array) -> Array:
        scaled: Array = features / self.length_scales[self._feature_genes]
        return scaled

    def compute_main_effects(self, features: Array) -> Array:
        """Return single-gene basis functions, whose inner products are the additive kernel.

        They let evidence about one gene generalise to distant trials.
        """
        ordinal, one_hot = np.hsplit(features, [len(self._ordinal)])
        cosines = [np.cos(k * np.pi * ordinal) / k**2 for k in _HARMONICS]
        return np.asarray(np.hstack([*cosines, 2 * one_hot]) / np.sqrt(self._genes.size))

    def compute_correlation(self, a: Array, b: Array) -> Array:
        """Return (len(a), len(b)) correlations under the Matérn part alone."""
        return _evaluate_matern(_compute_distances(self.scale_features(a), self.scale_features(b)))

    def fit(self, features: Array, y: Array, steps: int, variances: Array | float = 0.0) -> None:
        """Maximise the log posterior by Rprop. `variances` add to the noise of each of `y`."""
        sizes, previous = np.full(len(self.log_parameters), 0.4), np.zeros(len(self.log_parameters))
        for _ in range(steps):
            signs = np.sign(self._compute_gradient(features, y, variances))
            sizes *= np.where(signs * previous < 0, 0.5, 1.2)
            self.log_parameters = (self.log_parameters + np.minimum(sizes, 1) * signs).clip(-14, 9)
            previous = signs

    def _compute_gradient(self, features: Array, y: Array, variances: Array | float) -> Array:
        points = self.scale_features(features - features.mean(axis=0))
        signal, noise = np.exp(self.log_parameters[-2:])
        r = _compute_distances(points, points)
        covariance = signal * _evaluate_matern(r)
        effects = self.compute_main_effects(features)
        root = invert_cholesky_factor(covariance + effects @ effects.T, noise + variances)
        precision = root.T @ root
        alpha = precision @ (y - _estimate_mean(precision.sum(axis=0), y))
        w = np.outer(alpha, alpha) - precision  # 2 × d(log likelihood) / d(covariance)
        by_distance = w * (1 + r) * np.exp(-r) * (-5 / 6 * signal)
        by_feature = by_distance.sum(axis=1) @ points**2 - (points * (by_distance @ points)).sum(0)
        by_gene = np.bincount(self._feature_genes, by_feature, self._genes.size)
        gradient = np.append(by_gene, [(w * covariance).sum() / 2, noise * np.trace(w) / 2])
        # A hierarchical prior: each gene's weight is shrunk towards the mean of all.
        offset = self.log_parameters - self._prior_mean
        shared = offset[:-2].mean()
        penalty = np.append(
            (offset[:-2] - shared) / _GENE_STD**2 + shared / _SHARED_STD**2 / self._genes.size,
            offset[-2:] / np.array([_SHARED_STD, _NOISE_STD]) ** 2,
        )
        return np.asarray(gradient - penalty)


class Posterior:
    """The process conditioned on results `y`, and on `pending` features with no result yet."""

    def __init__(
        self, kernel: Kernel, X: Array, y: Array, pending: Array, variances: Array | float = 0.0
    ) -> None:
        self._kernel = kernel
        self._centre = X.mean(axis=0)
        visited = np.vstack([X, pending])
        self._points = kernel.scale_features(visited - self._centre)
        self._effects = kernel.compute_main_effects(visited)
        self._signal, noise = np.exp(kernel.log_parameters[-2:])
        covariance = self._compute_covariance(self._points, self._effects)
        noises = np.full(len(covariance), noise)
        noises[: len(y)] += variances
        self._root = invert_cholesky_factor(covariance, noises)
        # Pending points reduce the variance around them, and leave the mean unchanged.
        root = self._root[: len(y), : len(y)]
        self._mean = _estimate_mean(root.sum(axis=1) @ root, y)
        self._whitened = root @ (y - self._mean)
        self.fitted_means: Array = self._mean + covariance[:, : len(y)] @ (self._whitened @ root)

    def _compute_covariance(self, points: Array, effects: Array) -> Array:
        covariance = self._signal * _evaluate_matern(_compute_distances(self._points, points))
        covariance += self._effects @ effects.T
        return np.asarray(covariance)

    def predict(self, features: Array) -> tuple[Array, Array]:
        """Return the (n,) mean and standard deviation."""
        points = self._kernel.scale_features(features - self._centre)
        effects = self._kernel.compute_main_effects(features)
        projected = self._root @ self._compute_covariance(points, effects)
        mean = self._mean + self._whitened @ projected[: len(self._whitened)]
        explained = np.einsum("ij,ij->j", projected, projected)
        prior = self._signal + np.einsum("ij,ij->i", effects, effects)
        return mean, np.sqrt(np.maximum(prior - explained, 1e-12))


def _compute_distances(a: Array, b: Array) -> Array:
    """Return √5 × the pairwise Euclidean distances, the argument of Matérn 5/2."""
    squares = a @ (-10 * b.T)
    squares += 5 * np.einsum("ij,ij->i", a, a)[:, None]
    squares += 5 * np.einsum("ij,ij->i", b, b)
    distances: Array = np.sqrt(np.abs(squares, out=squares), out=squares)
    return distances


def _evaluate_matern(r: Array) -> Array:
    covariance: Array = r * r
    covariance *= 1 / 3
    covariance += r
    covariance += 1
    covariance /= np.exp(np.minimum(r, 50))
    return covariance


def invert_cholesky_factor(covariance: Array, noise: Array | float) -> Array:
    """Return the inverse of the lower Cholesky factor of covariance + diag(noise)."""
    noisy = covariance.copy()
    noisy.flat[:: len(noisy) + 1] += noise + 1e-8 * covariance[0, 0]
    factor, _ = lapack.dpotrf(noisy.T, lower=True, overwrite_a=True)
    root: Array = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    return root


def _estimate_mean(weights: Array, y: Array) -> float:
    """Return the generalised least squares mean, in which a cluster of points counts once."""
    return float(weights @ y / weights.sum())
