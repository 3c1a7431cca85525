"""The surrogate model and its acquisition function.

It has one Gaussian process per objective, and one that classifies regular and penalised results.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import ndtr

from evofit.optimizers.gaussian_process import Kernel, Posterior
from evofit.optimizers.ranking import (
    concatenate_outcomes,
    find_pareto_front,
    rank_outcomes,
    scalarize_outcomes,
)
from evofit.space import GeneSpace
from evofit.utils.arrays import Array, Rng

if TYPE_CHECKING:
    from evofit.optimizers.learning_curves import LearningCurves

_MIN_REGULAR = 3  # results, to model them separately from the penalised ones
_PENALTY_GAP_RATIO = 100  # losses above a gap this many times the range below it are penalties
_PENALTY_TIE_FRACTION = 0.15  # a high loss that this fraction of results share is a penalty
# Pruning makes bad trials cheap. Where it is common, up to this fraction of trials explore: they
# count only improvements beyond a margin, in standard deviations of the losses.
_MAX_EXPLORATION_RATE, _EXPLORATION_MARGIN = 0.75, 0.3
_FEASIBILITY_KEY = -1  # of the classifier's kernel; the objectives have 0, 1 and so on
_SLICE_COUNT = 48
# The hypervolume's box extends beyond both ends of the front by this many standard deviations, so
# that extending the front counts as well as filling it.
_BOX_MARGIN = 0.5


def compute_expected_improvement(best: Array, mean: Array, std: Array) -> Array:
    z = (best - mean) / std
    return np.asarray(std * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi)))


class HypervolumeImprovement:
    """The expected increase in the volume that the Pareto front of `losses` dominates.

    It is exact along the last objective, and sampled in slices over the others. With one
    objective, it equals the expected improvement.
    """

    def __init__(self, losses: Array, rng: Rng) -> None:
        self._slices = np.empty((0, 1))
        self._bounds = losses.min(axis=0)
        if losses.shape[1] > 1:
            front = losses[find_pareto_front(losses)]
            low, high = front.min(axis=0) - _BOX_MARGIN, front.max(axis=0) + _BOX_MARGIN
            strata = rng.permuted(np.tile(np.arange(_SLICE_COUNT), (len(low) - 1, 1)), axis=1)
            fractions = (strata + rng.random(strata.shape)) / _SLICE_COUNT
            self._slices = low[:-1, None] + fractions * (high - low)[:-1, None]
            dominates = (front[:, :-1, None] <= self._slices).all(axis=1)
            self._bounds = np.where(dominates, front[:, -1:], high[-1]).min(axis=0)

    def __call__(self, means: Array, stds: Array) -> Array:
        """Both arguments are (objectives, candidates)."""
        gains = compute_expected_improvement(self._bounds[:, None], means[-1], stds[-1])
        for slices, mean, std in zip(self._slices, means[:-1], stds[:-1], strict=True):
            gains *= ndtr((slices[:, None] - mean) / std)
        return np.asarray(gains.mean(axis=0))


class SurrogateTargets(NamedTuple):
    regular_mask: Array  # (results,): neither failures nor penalties
    values: Array  # (regular results, objectives), standardised
    variances: Array  # of `values`: 0 except for forecasts of pruned trials

    def scalarize_losses(self, rng: Rng) -> Array:
        """Return (results,) losses: an augmented Chebyshev scalarisation with random weights."""
        excess = self.values - self.values.min(axis=0)
        if excess.shape[1] > 1:
            excess *= rng.dirichlet(np.ones(excess.shape[1]))
        losses = np.full(len(self.regular_mask), 2 * excess.max() + 1)
        losses[self.regular_mask] = excess.max(axis=1) + 0.05 * excess.sum(axis=1)
        return losses


class Surrogate:
    """Keeps at most `max_history` results, the best and the latest, which bounds its cost."""

    def __init__(self, genes: GeneSpace, max_history: int) -> None:
        self._genes, self._max_history = genes, max_history
        self._kernels: dict[int, Kernel] = defaultdict(lambda: Kernel(genes))
        self.genomes: Array = np.empty((0, genes.size))
        self.outcomes: Array = np.empty((0, 2))

    def add_result(self, genome: Array, outcome: Array) -> None:
        self.genomes = np.vstack([self.genomes, genome])
        self.outcomes = concatenate_outcomes([self.outcomes, outcome])
        if len(self.genomes) > self._max_history:
            # Evict the worst of the older results; recent bad ones mark regions to avoid.
            order = rank_outcomes(self.outcomes)
            evicted = order[order < self._max_history - self._max_history // 3][-1]
            self.genomes = np.delete(self.genomes, evicted, axis=0)
            self.outcomes = np.delete(self.outcomes, evicted, axis=0)

    def compute_tie_fraction(self) -> float:
        """Return the fraction of results that duplicate the best outcome."""
        best = self.outcomes[np.lexsort(self.outcomes.T[::-1])[0]]
        return float((self.outcomes == best).all(axis=1).sum() - 1) / len(self.outcomes)

    def compute_targets(self, curves: LearningCurves | None) -> SurrogateTargets:
        outcomes, upper = self.outcomes.copy(), self.outcomes.copy()
        forecast = curves and curves.forecast_final_losses(self._genes.make_keys(self.genomes))
        if forecast:
            rows, means, bounds = forecast
            if means.shape[1] == outcomes.shape[1] - 1:
                outcomes[rows, 0], outcomes[rows, 1:], upper[rows, 1:] = 0, means, bounds
        regular = (outcomes[:, 0] == 0) & (np.abs(outcomes[:, 1:]) < 1e300).all(axis=1)
        if regular.sum() >= _MIN_REGULAR:
            is_penalty = [_detect_penalty_losses(column) for column in outcomes[regular, 1:].T]
            regular[regular] = ~np.any(is_penalty, axis=0)
        if regular.sum() < _MIN_REGULAR:  # too few losses, so model the ranks of all results
            ranks = np.unique(scalarize_outcomes(outcomes), return_inverse=True)[1].astype(float)
            values = _fit_warping(ranks)(ranks)[:, None]
            return SurrogateTargets(np.ones(len(ranks), bool), values, np.zeros_like(values))
        warps = [(j, _fit_warping(outcomes[regular, j])) for j in range(1, outcomes.shape[1])]
        values = np.column_stack([warp(outcomes[regular, j]) for j, warp in warps])
        bounds = np.column_stack([warp(upper[regular, j]) for j, warp in warps])
        return SurrogateTargets(regular, values, (bounds - values) ** 2)

    def fit(self, targets: SurrogateTargets) -> None:
        X, regular = self._kernels[0].encode_genomes(self.genomes), targets.regular_mask
        for j, values in enumerate(targets.values.T):
            self._kernels[j].fit(X[regular], values, steps=8, variances=targets.variances[:, j])
        if not regular.all():
            self._kernels[_FEASIBILITY_KEY].fit(X, np.where(regular, 1.0, -1.0), steps=8)

    def make_acquisition_function(
        self, targets: SurrogateTargets, pending: Array, rng: Rng
    ) -> Callable[[Array], Array]:
        """Return a function from (n, genes) genomes to their (n,) expected improvements."""
        encode, regular = self._kernels[0].encode_genomes, targets.regular_mask
        X = encode(self.genomes)
        # Like pending trials, penalised ones have no value but should not be sampled again.
        visited = np.vstack([X[~regular], encode(pending[-self._max_history :])])
        posteriors = [
            Posterior(self._kernels[j], X[regular], values, visited, targets.variances[:, j])
            for j, values in enumerate(targets.values.T)
        ]
        fitted = np.column_stack([posterior.fitted_means for posterior in posteriors])
        penalised_rows = np.arange(len(targets.values), len(X))
        improvement = HypervolumeImprovement(np.delete(fitted, penalised_rows, axis=0), rng)
        pruned_rate = targets.variances.any(axis=1).mean()
        explores = pruned_rate > 0 and rng.random() < min(2 * pruned_rate, _MAX_EXPLORATION_RATE)
        margin = _EXPLORATION_MARGIN if explores else 0.0
        feasibility = None
        if not regular.all():
            labels = np.where(regular, 1.0, -1.0)
            feasibility = Posterior(self._kernels[_FEASIBILITY_KEY], X, labels, X[:0])

        def score_genomes(genomes: Array) -> Array:
            candidates = encode(genomes)
            means, stds = np.array([p.predict(candidates) for p in posteriors]).swapaxes(0, 1)
            gains = improvement(means + margin, stds)
            if feasibility is not None:
                mean, std = feasibility.predict(candidates)
                gains *= ndtr(mean / std) ** 2
            return gains

        return score_genomes


def _detect_penalty_losses(losses: Array) -> Array:
    """Return a mask of the losses that are sentinel values for a bad region."""
    distinct, inverse, counts = np.unique(losses, return_inverse=True, return_counts=True)
    is_penalty = counts >= max(3, _PENALTY_TIE_FRACTION * len(losses))
    is_penalty[: (len(distinct) + 1) // 2] = False
    gaps = np.flatnonzero(np.diff(distinct) > _PENALTY_GAP_RATIO * (distinct[:-1] - distinct[0]))
    if len(gaps := gaps[gaps >= _MIN_REGULAR - 1]):
        is_penalty[gaps[-1] + 1 :] = True
    return np.asarray(is_penalty[inverse])


def _fit_warping(losses: Array) -> Callable[[Array], Array]:
    """Return a standardising log1p transform: linear for low losses, logarithmic for high ones."""
    minimum = losses.min()
    scale = np.median(losses - minimum) or losses.max() - minimum or 1.0
    logs = np.log1p((losses - minimum) / scale)
    mean, std = logs.mean(), logs.std() or 1.0
    return lambda values: (np.log1p((values - minimum) / scale) - mean) / std
