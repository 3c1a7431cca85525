"""Random search."""

from dataclasses import dataclass

from evofit.optimizers.base import Algorithm, Optimizer
from evofit.space import GeneSpace
from evofit.utils.arrays import Array, make_rng

_SAMPLING_STREAM = "random search"


@dataclass(frozen=True)
class RandomSearch(Algorithm):
    STORED_NAME = "RandomSearch"

    def create_optimizer(self, genes: GeneSpace, seed: int) -> Optimizer:
        return _RandomOptimizer(genes, seed)


class _RandomOptimizer(Optimizer):
    is_replayable = True
    ready_count = 32

    def __init__(self, genes: GeneSpace, seed: int) -> None:
        super().__init__(genes, seed)
        self._rng = make_rng(seed, _SAMPLING_STREAM)

    def _propose_genomes(self, count: int) -> Array:
        return self.genes.sample_genomes(self._rng, count)

    def _record_outcomes(self, ids: Array, genomes: Array, outcomes: Array) -> None:
        """Random search ignores results."""
