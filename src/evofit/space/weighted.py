"""A gene space of categorical genes with non-uniform priors."""

import numpy as np

from evofit.space.space import GeneSpace
from evofit.utils.arrays import Array, Rng


class WeightedGeneSpace(GeneSpace):
    """Each gene is an index, sampled in proportion to that gene's `weights`."""

    def __init__(self, weights: list[Array]) -> None:
        super().__init__(len(weights), dtype=np.int64)
        self._cdfs = [np.cumsum(each / each.sum())[:-1] for each in weights]

    def sample_genomes(self, rng: Rng, count: int) -> Array:
        return np.column_stack([cdf.searchsorted(rng.random(count)) for cdf in self._cdfs])
