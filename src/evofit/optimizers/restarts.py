"""Stagnation detection, and a CMA-ES restart that escapes small local optima."""

from collections import deque

import numpy as np

from evofit.optimizers.ranking import concatenate_outcomes, rank_outcomes
from evofit.space import GeneSpace
from evofit.utils.arrays import Array, Rng

_MIN_IMPROVEMENT = 0.01  # a fraction of the best loss, or of the total improvement if smaller
_MIN_CONTINUOUS_LEVELS = 30  # a gene with this many values is treated as continuous
_SIGMA = 0.2  # a fraction of the range, large enough to leave the initial basin
_POPULATION_FACTOR = 2  # times CMA-ES's default. A larger population averages over more basins
_MAX_DOUBLINGS = 4  # beyond which one generation would exceed most budgets
_STAGNATION_GENERATIONS = 10  # without improvement, plus one per gene, end the restart


class StagnationDetector:
    """Tracks whether the best loss has improved materially in the last `window` outcomes."""

    def __init__(self, window: int) -> None:
        self._history: deque[tuple[float, float]] = deque(maxlen=window + 1)
        self._first_loss: float | None = None
        self._best = (np.inf, np.inf)  # penalty and loss

    def add_outcome(self, outcome: Array) -> None:
        penalty, loss = outcome[0, :2].tolist()
        if self._first_loss is None and not penalty:
            self._first_loss = loss
        self._best = min(self._best, (penalty, loss))
        self._history.append(self._best)

    def reset_window(self) -> None:
        self._history.clear()

    @property
    def is_stagnant(self) -> bool:
        if len(self._history) != self._history.maxlen:
            return False
        (old_penalty, old_loss), (penalty, loss) = self._history[0], self._best
        if penalty or old_penalty or self._first_loss is None:
            return penalty == old_penalty
        return not old_loss - loss > _MIN_IMPROVEMENT * min(abs(loss), self._first_loss - loss)


def find_continuous_genes(genes: GeneSpace, genome: Array) -> Array:
    """Return the indices of the genome's active genes that are continuous or on a fine grid."""
    mask = (genes.level_counts == 0) | (genes.level_counts >= _MIN_CONTINUOUS_LEVELS)
    mask[genes.categorical_indices] = False
    return np.flatnonzero(mask & ~np.isnan(genes.canonicalize_genomes(genome[None])[0]))


class CMARestart:
    """CMA-ES on the continuous genes of `start`. The population doubles with each `attempt`."""

    def __init__(self, genes: GeneSpace, start: Array, attempt: int) -> None:
        from cmaes import CMA

        self._genes, self._start, self._indices = genes, start, find_continuous_genes(genes, start)
        size = len(self._indices)
        factor = _POPULATION_FACTOR * 2 ** min(attempt, _MAX_DOUBLINGS)
        self._cma = CMA(
            start[self._indices],
            _SIGMA * (genes.high - genes.low),
            np.tile([genes.low, genes.high], (size, 1)),
            n_max_resampling=10,
            population_size=factor * (4 + int(3 * np.log(size))),
        )
        self._results: list[tuple[Array, Array]] = []
        self._stagnation = StagnationDetector(_STAGNATION_GENERATIONS + size)
        self.is_stagnant = False

    def sample_candidates(self, rng: Rng, count: int) -> Array:
        self._cma.reseed_rng(int(rng.integers(2**31)))
        genomes = np.tile(self._start, (count, 1))
        genomes[:, self._indices] = [self._cma.ask() for _ in range(count)]
        return self._genes.snap_to_grid(genomes)

    def add_result(self, genome: Array, outcome: Array) -> None:
        self._results.append((genome[0, self._indices], outcome))
        if len(self._results) < self._cma.population_size:
            return
        outcomes = concatenate_outcomes([outcome for _, outcome in self._results])
        order = rank_outcomes(outcomes)
        # An external genome, such as a starting point, can overflow the step size.
        with np.errstate(over="ignore"):
            self._cma.tell([(self._results[i][0], float(rank)) for rank, i in enumerate(order)])
        self._results = []
        # The lower quartile measures progress, because an early outlier would be hard to beat.
        self._stagnation.add_outcome(outcomes[order[len(order) // 4], None])
        self.is_stagnant = self._stagnation.is_stagnant or self._cma.should_stop()
