"""The Stochastic Schemata Exploiter (Aizawa, 1994), as extended by Makino and Kita."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from evofit.optimizers.base import Algorithm, GenerationalOptimizer
from evofit.optimizers.ranking import scalarize_outcomes
from evofit.optimizers.schemata import Schemata
from evofit.space import GeneSpace
from evofit.utils.arrays import Array
from evofit.utils.errors import check_count, check_fraction, check_name
from evofit.utils.serialization import stored_as


@dataclass(frozen=True)
class SSE(Algorithm):
    """The Stochastic Schemata Exploiter, as published.

    Args:
        population: M, the number of individuals and of schemata per generation.
        mutation_rate: Pm for "normal" mutation, Pmax for "rank".
        mutation: with "rank", offspring of better schemata mutate less; with "normal", all equally.

    Example:
        >>> import evofit as ef
        >>> optimizer = ef.SSE(population=10)
        >>> ef.minimize(lambda p: p["n"], {"n": ef.Int(1, 9)}, optimizer=optimizer, verbose=0)
        Result(9 trials, best 1 at {'n': 1})
    """

    STORED_NAME = "SSE"
    population: int = field(default=20, metadata=stored_as("population"))
    mutation_rate: float = field(default=0.1, metadata=stored_as("mutation_rate"))
    mutation: Literal["rank", "normal"] = field(default="rank", metadata=stored_as("mutation"))

    def __post_init__(self) -> None:
        check_count("population", self.population)
        check_fraction("mutation_rate", self.mutation_rate)
        check_name("mutation", self.mutation, ("rank", "normal"))

    def create_optimizer(self, genes: GeneSpace, seed: int) -> GenerationalOptimizer:
        return _SSEOptimizer(self, genes, seed)


def compute_mutation_rates(settings: SSE) -> Array:
    """Return (population,) rates (Makino and Kita, eq. 1). By rank, the best schema's is 0."""
    n = settings.population
    scale = np.arange(n) / n if settings.mutation == "rank" else np.ones(n)
    return scale * settings.mutation_rate


class _SSEOptimizer(GenerationalOptimizer):
    def __init__(self, settings: SSE, genes: GeneSpace, seed: int) -> None:
        super().__init__(genes, seed, settings.population)
        self._mutation_rates = compute_mutation_rates(settings)[:, None]

    def _select_parents(self, genomes: Array, outcomes: Array) -> None:
        losses, size = scalarize_outcomes(outcomes), self.population_size
        order = losses.argsort(kind="stable")[:size]
        self.parents = genomes[order]
        self.schemata.append(Schemata.from_ranked_genomes(self.parents, losses[order], size))

    def _breed_offspring(self) -> Array:
        offspring = self.schemata[-1].sample_offspring(self.rng)
        is_mutated = self.rng.random(offspring.shape) < self._mutation_rates
        return np.where(is_mutated, self._sample_population(), offspring)
