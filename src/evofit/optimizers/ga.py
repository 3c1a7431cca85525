"""Okada's genetic algorithm: elitism, tournament selection, blend crossover, uniform mutation."""

from dataclasses import dataclass, field

import numpy as np

from evofit.optimizers.base import Algorithm, GenerationalOptimizer
from evofit.optimizers.ranking import rank_outcomes
from evofit.space import GeneSpace
from evofit.utils.arrays import Array, Rng
from evofit.utils.errors import EvofitError, check_count, check_fraction, check_positive
from evofit.utils.serialization import stored_as


@dataclass(frozen=True)
class GA(Algorithm):
    """A real-coded genetic algorithm. The defaults are the paper's.

    Args:
        population: the number of individuals per generation.
        elites: the number of best individuals that are copied unchanged.
        tournament: the tournament size for selecting each parent.
        alpha: BLX-α extends the parents' interval by this fraction of its length on both sides.
            A categorical gene is copied from one parent.
        mutation_rate: the probability that a gene is resampled; None is 1 / genome length.

    Example:
        >>> import evofit as ef
        >>> optimizer = ef.GA(population=20, tournament=3)
        >>> ef.minimize(lambda p: p["n"], {"n": ef.Int(1, 9)}, optimizer=optimizer, verbose=0)
        Result(9 trials, best 1 at {'n': 1})
    """

    STORED_NAME = "GA"
    population: int = field(default=100, metadata=stored_as("population"))
    elites: int = field(default=2, metadata=stored_as("elites"))
    tournament: int = field(default=10, metadata=stored_as("tournament"))
    alpha: float = field(default=0.5, metadata=stored_as("alpha"))
    mutation_rate: float | None = field(default=None, metadata=stored_as("mutation_rate"))

    def __post_init__(self) -> None:
        check_count("population", self.population, 2)
        check_count("elites", self.elites, 0)
        check_count("tournament", self.tournament)
        check_positive("alpha", self.alpha or None, optional=True)
        check_fraction("mutation_rate", self.mutation_rate or 0)
        if self.elites >= self.population:
            raise EvofitError(f"elites must be < population={self.population}; got {self.elites}.")

    def create_optimizer(self, genes: GeneSpace, seed: int) -> GenerationalOptimizer:
        return _GAOptimizer(self, genes, seed)


def sample_tournament_winners(rng: Rng, population: int, size: int, count: int) -> Array:
    """Return the winners' ranks in `count` tournaments of `size`, sampled with replacement.

    The minimum of `size` uniform numbers is distributed as 1 - u^(1/size), so one draw suffices.
    """
    return (population * (1 - (1 - rng.random(count)) ** (1 / size))).astype(np.intp)


class _GAOptimizer(GenerationalOptimizer):
    def __init__(self, settings: GA, genes: GeneSpace, seed: int) -> None:
        super().__init__(genes, seed, settings.population)
        self._settings = settings

    def _breed_offspring(self) -> Array:
        from evofit.optimizers.operators import apply_blend_crossover

        settings, genes, rng, parents = self._settings, self.genes, self.rng, self.parents
        ranked = rank_outcomes(self.outcomes)
        n = self.population_size - settings.elites
        winners = sample_tournament_winners(rng, len(ranked), settings.tournament, 2 * n)
        pairs = ranked[winners].reshape(n, 2)

        generation = np.empty((self.population_size, genes.size), genes.dtype)
        generation[: settings.elites] = parents[ranked[: settings.elites]]
        out = generation[settings.elites :]
        apply_blend_crossover(out, parents, pairs, settings.alpha, genes, rng, self.thread_count)
        if len(categorical := genes.categorical_indices):
            donors = np.where(rng.random((n, len(categorical))) < 0.5, pairs[:, :1], pairs[:, 1:])
            out[:, categorical] = parents[donors, categorical]

        rate = 1 / genes.size if settings.mutation_rate is None else settings.mutation_rate
        mutation_count = rng.binomial(out.size, rate)
        mutated = rng.choice(out.size, mutation_count, replace=False, shuffle=False)
        out.reshape(-1)[mutated] = rng.uniform(*genes.sampling_range, mutation_count)
        return generation
