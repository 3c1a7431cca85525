"""CMA-ES from the `cmaes` library. Discrete genes are treated as continuous."""

from dataclasses import dataclass, field

import numpy as np
from cmaes import CMA

from evofit.optimizers.base import Algorithm, GenerationalOptimizer
from evofit.optimizers.ranking import rank_outcomes
from evofit.space import GeneSpace
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as


@dataclass(frozen=True)
class CMAES(Algorithm):
    """`sigma` is the initial step size, as a fraction of the range. It restarts on convergence."""

    STORED_NAME = "CMAES"
    sigma: float = field(default=0.2, metadata=stored_as("sigma"))

    def create_optimizer(self, genes: GeneSpace, seed: int) -> GenerationalOptimizer:
        return _CMAOptimizer(self.sigma, genes, seed)


class _CMAOptimizer(GenerationalOptimizer):
    def __init__(self, sigma: float, genes: GeneSpace, seed: int) -> None:
        super().__init__(genes, seed, 0)
        self._sigma = sigma * (genes.high - genes.low)
        self._restart_search(np.full(genes.size, (genes.low + genes.high) / 2))
        self.population_size = self._cma.population_size

    def _restart_search(self, mean: Array) -> None:
        bounds = np.tile([self.genes.low, self.genes.high], (self.genes.size, 1))
        self._cma = CMA(mean, self._sigma, bounds, seed=int(self.rng.integers(2**31)))

    def _select_parents(self, genomes: Array, outcomes: Array) -> None:
        self.parents = genomes[rank_outcomes(outcomes)[: self.population_size]]
        # A distant external genome can overflow the step size, which triggers a restart.
        with np.errstate(over="ignore"):
            self._cma.tell([(genome, float(rank)) for rank, genome in enumerate(self.parents)])
        if self._cma.should_stop():
            self._restart_search(self.genes.sample_genomes(self.rng, 1)[0])

    def _breed_offspring(self) -> Array:
        return np.array([self._cma.ask() for _ in range(self.population_size)])

    _sample_population = _breed_offspring
