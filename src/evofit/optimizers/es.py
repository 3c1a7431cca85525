"""Okada's (μ + λ) evolution strategy."""

from dataclasses import dataclass, field

import numpy as np

from evofit.optimizers.base import Algorithm, GenerationalOptimizer
from evofit.optimizers.ranking import concatenate_outcomes, rank_outcomes
from evofit.space import GeneSpace
from evofit.utils.arrays import Array
from evofit.utils.errors import check_count, check_fraction, check_positive
from evofit.utils.serialization import stored_as


@dataclass(frozen=True)
class ES(Algorithm):
    """A (μ + λ) evolution strategy. The defaults are the paper's.

    Args:
        parents: μ, the number of individuals that survive a generation.
        offspring: λ, the number of offspring per generation.
        sigma: the standard deviation of each gene's mutation: in weight units for a network, and
            as a fraction of the parameter's range in a search space.
        label_rate: the probability that a categorical gene is resampled; None is 1 / genome length.

    Example:
        >>> import evofit as ef
        >>> optimizer = ef.ES(parents=3, offspring=12)
        >>> ef.minimize(lambda p: p["n"], {"n": ef.Int(1, 9)}, optimizer=optimizer, verbose=0)
        Result(9 trials, best 1 at {'n': 1})
    """

    STORED_NAME = "ES"
    parents: int = field(default=10, metadata=stored_as("parents"))
    offspring: int = field(default=100, metadata=stored_as("offspring"))
    sigma: float = field(default=0.1, metadata=stored_as("sigma"))
    label_rate: float | None = field(default=None, metadata=stored_as("label_rate"))

    def __post_init__(self) -> None:
        check_count("parents", self.parents)
        check_count("offspring", self.offspring)
        check_positive("sigma", self.sigma)
        check_fraction("label_rate", self.label_rate or 0)

    def create_optimizer(self, genes: GeneSpace, seed: int) -> GenerationalOptimizer:
        return _ESOptimizer(self, genes, seed)


class _ESOptimizer(GenerationalOptimizer):
    def __init__(self, settings: ES, genes: GeneSpace, seed: int) -> None:
        super().__init__(genes, seed, settings.offspring)
        self._settings = settings

    def _select_parents(self, genomes: Array, outcomes: Array) -> None:
        # Offspring come first, so that ties move the population along a plateau.
        combined = concatenate_outcomes([outcomes, self.outcomes])
        survivors = rank_outcomes(combined)[: self._settings.parents]
        n = len(genomes)
        rows = [genomes[i] if i < n else self.parents[i - n] for i in survivors.tolist()]
        self.parents, self.outcomes = np.array(rows), combined[survivors]

    def _breed_offspring(self) -> Array:
        from evofit.optimizers.operators import apply_gaussian_mutation

        settings, genes, rng, parents = self._settings, self.genes, self.rng, self.parents
        chosen = (rng.random(self.population_size) * len(parents)).astype(np.intp)
        out = np.empty((self.population_size, genes.size), genes.dtype)
        apply_gaussian_mutation(out, parents, chosen, settings.sigma, genes, rng, self.thread_count)
        if len(categorical := genes.categorical_indices):
            rate = 1 / genes.size if settings.label_rate is None else settings.label_rate
            inherited = parents[chosen[:, None], categorical]
            resampled = rng.uniform(*genes.sampling_range, inherited.shape)
            out[:, categorical] = np.where(rng.random(inherited.shape) < rate, resampled, inherited)
        return out
