"""The default optimiser: steady-state SSE breeds many offspring, and a surrogate selects one."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from evofit.optimizers.base import Algorithm, Optimizer
from evofit.optimizers.ranking import make_outcomes, rank_outcomes, scalarize_outcomes
from evofit.optimizers.restarts import CMARestart, StagnationDetector, find_continuous_genes
from evofit.optimizers.schemata import Schemata
from evofit.optimizers.surrogate import Surrogate
from evofit.space import GeneSpace
from evofit.utils.arrays import Array, Rng, make_rng
from evofit.utils.concurrency import limit_blas_threads
from evofit.utils.serialization import stored_as

_PROPOSAL_STREAM = "pick"
_REFINEMENT_ROUNDS = 2
_MAX_STEP = 0.25  # a fraction of a gene's range
_STAGNATION_TRIALS, _STAGNATION_TRIALS_PER_GENE = 20, 3  # without improvement, end a search
_MIN_TRIALS_TO_RESTART = 120  # a shorter search gains more from its existing surrogate
_GUIDED_RESTARTS = 2  # between CMA-ES restarts, which take far more trials


@dataclass(frozen=True)
class SurrogateSSE(Algorithm):
    """The settings of `optimizer="auto"`.

    Args:
        startup_trials: the number of random trials before the surrogate is used.
        population: the number of best trials that schemata are built from.
        offspring_count: the number of candidates bred per trial.
        max_history: the number of trials that the surrogate keeps. It bounds the cost per trial.
    """

    STORED_NAME = "SurrogateSSE"
    startup_trials: int = field(default=6, metadata=stored_as("warm_up"))
    population: int = field(default=16, metadata=stored_as("population"))
    offspring_count: int = field(default=256, metadata=stored_as("brood"))
    max_history: int = field(default=112, metadata=stored_as("memory"))

    def create_optimizer(self, genes: GeneSpace, seed: int) -> Optimizer:
        return _SurrogateOptimizer(self, genes, seed)


class _SurrogateOptimizer(Optimizer):
    """The main search receives every result. While it stagnates, a restart makes the proposals.

    All state is a function of the results told, so a resumed run equals an uninterrupted one.
    """

    def __init__(self, settings: SurrogateSSE, genes: GeneSpace, seed: int) -> None:
        super().__init__(genes, seed)
        self._settings = settings
        self._seen_keys: set[bytes] = set()
        self._result_count = self._restart_count = 0
        self._main = _GuidedSearch(settings, self)
        self._restart: _GuidedSearch | CMARestart | None = None

    def tell_approximate(self, genomes: Array, losses: ArrayLike, penalties: ArrayLike) -> None:
        for genome, outcome in zip(genomes, make_outcomes(losses, penalties), strict=True):
            self._add_result(genome[None], outcome[None])

    def _record_outcomes(self, ids: Array, genomes: Array, outcomes: Array) -> None:
        for i, key in enumerate(self.genes.make_keys(genomes)):
            if key not in self._seen_keys:
                self._seen_keys.add(key)
                self._add_result(self.genes.snap_to_grid(genomes[i : i + 1]), outcomes[i : i + 1])

    def _add_result(self, genome: Array, outcome: Array) -> None:
        main, restart = self._main, self._restart
        self._result_count += 1
        main.add_result(genome, outcome, refit=restart is None)
        if self._result_count % self._settings.population == 0:
            self.schemata.append(main.build_schemata(scalarize_outcomes(main.surrogate.outcomes)))
        if restart is None:
            min_trials = max(_MIN_TRIALS_TO_RESTART, self._settings.startup_trials)
            if main.is_stagnant and self._result_count > min_trials:
                self._restart = self._create_restart()
        else:
            restart.add_result(genome, outcome)
            if restart.is_stagnant:
                self._restart = None
                main.stagnation.reset_window()

    def _create_restart(self) -> _GuidedSearch | CMARestart:
        attempt, phase = divmod(self._restart_count, 1 + _GUIDED_RESTARTS)
        self._restart_count += 1
        surrogate = self._main.surrogate
        best = surrogate.genomes[rank_outcomes(surrogate.outcomes)[0]]
        if phase == _GUIDED_RESTARTS and len(find_continuous_genes(self.genes, best)) > 1:
            return CMARestart(self.genes, best, attempt)
        return _GuidedSearch(self._settings, self)

    def _propose_genomes(self, count: int) -> Array:
        pending = self._get_pending_genomes()
        with limit_blas_threads():
            for _ in range(count):
                pending = np.vstack([pending, self._select_genome(pending)])
        return pending[len(pending) - count :]

    def _select_genome(self, pending: Array) -> Array:
        rng = make_rng(self.seed, _PROPOSAL_STREAM, self._result_count + len(pending))
        if not self._result_count and not len(pending):
            return self._make_central_genome(rng)
        pending_keys = set(self.genes.make_keys(pending))
        for candidates in self._iterate_candidates(pending, rng):
            for genome, key in zip(candidates, self.genes.make_keys(candidates), strict=True):
                if key not in self._seen_keys and key not in pending_keys:
                    return np.asarray(genome)
        return np.asarray(candidates[0])

    def _make_central_genome(self, rng: Rng) -> Array:
        """Users centre their ranges on the values they expect, so the midpoint is a good prior."""
        genes = self.genes
        genome = genes.sample_genomes(rng, 1)
        ordinal = np.setdiff1d(np.arange(genes.size), genes.categorical_indices)
        genome[0, ordinal] = (genes.low + genes.high) / 2
        return np.asarray(genes.snap_to_grid(genome)[0])

    def _iterate_candidates(self, pending: Array, rng: Rng) -> Iterator[Array]:
        """Yield batches, each best first. The next is needed only if all so far are duplicates."""
        if isinstance(self._restart, CMARestart):
            yield self._restart.sample_candidates(rng, 1)
            yield self._restart.sample_candidates(rng, 16)
        search = self._restart if isinstance(self._restart, _GuidedSearch) else self._main
        yield search.rank_candidates(pending, rng)


class _GuidedSearch:
    """Surrogate-guided SSE, from random initial trials until it stagnates."""

    def __init__(self, settings: SurrogateSSE, optimizer: Optimizer) -> None:
        self._settings, self._optimizer, self.genes = settings, optimizer, optimizer.genes
        self.surrogate = Surrogate(self.genes, settings.max_history)
        self._result_count, self._next_fit = 0, settings.startup_trials
        n = int((self.genes.level_counts != 1).sum())
        self.stagnation = StagnationDetector(_STAGNATION_TRIALS + _STAGNATION_TRIALS_PER_GENE * n)

    @property
    def is_stagnant(self) -> bool:
        """Never with several objectives, where the Pareto front maintains diversity."""
        return self.surrogate.outcomes.shape[1] == 2 and self.stagnation.is_stagnant

    def add_result(self, genome: Array, outcome: Array, *, refit: bool = True) -> None:
        self._result_count += 1
        self.surrogate.add_result(genome, outcome)
        self.stagnation.add_outcome(outcome)
        if refit and self._result_count >= self._next_fit:
            self._next_fit = self._result_count + min(1 + self._result_count // 8, 20)
            with limit_blas_threads():
                self.surrogate.fit(self.surrogate.compute_targets(self._optimizer.learning_curves))

    def build_schemata(self, losses: Array) -> Schemata:
        size = self._settings.population
        order = losses.argsort(kind="stable")[:size]
        return Schemata.from_ranked_genomes(self.surrogate.genomes[order], losses[order], 2 * size)

    def rank_candidates(self, pending: Array, rng: Rng) -> Array:
        """Return (n, genes) offspring, by decreasing acquisition value."""
        surrogate, settings = self.surrogate, self._settings
        is_startup = self._result_count < settings.startup_trials
        # On a plateau the surrogate has no gradient, and would propose only the corners.
        if is_startup or rng.random() < surrogate.compute_tie_fraction() ** 2:
            return self.genes.sample_genomes(rng, 32)
        targets = surrogate.compute_targets(self._optimizer.learning_curves)
        score_genomes = surrogate.make_acquisition_function(targets, pending, rng)
        offspring = self._breed_offspring(self.build_schemata(targets.scalarize_losses(rng)), rng)
        scores = score_genomes(offspring)
        for _ in range(_REFINEMENT_ROUNDS):  # local search on the acquisition function
            best = (-scores).argsort()[:8]
            parents = offspring[best[rng.integers(8, size=settings.offspring_count // 4)]]
            offspring = np.vstack([offspring, mutants := self._mutate_genomes(parents, rng)])
            scores = np.append(scores, score_genomes(mutants))
        return np.asarray(offspring[(-scores).argsort(kind="stable")])

    def _breed_offspring(self, schemata: Schemata, rng: Rng) -> Array:
        """An eighth of the offspring are random, so that every region stays reachable."""
        count = self._settings.offspring_count
        pool = np.vstack([schemata.sample_offspring(rng), schemata.sample_offspring(rng)])
        mutants = self._mutate_genomes(pool[rng.integers(len(pool), size=count - count // 8)], rng)
        return np.vstack([mutants, self.genes.sample_genomes(rng, count // 8)])

    def _mutate_genomes(self, parents: Array, rng: Rng) -> Array:
        """Each child has a random mutation rate and step size; the surrogate selects among them."""
        genes, (n, size) = self.genes, parents.shape
        rates = float(size) ** -rng.random((n, 1))
        is_mutated = rng.random((n, size)) < rates
        span, counts = genes.high - genes.low, genes.level_counts
        # The minimum step size shrinks as the latest trials converge.
        radius = np.abs(self.surrogate.genomes[-16:] - parents[0]).mean() / span
        sigma = np.exp(rng.uniform(np.log(max(radius, 1e-9) / 20), np.log(_MAX_STEP), (n, 1)))
        # On a grid, a step must be able to reach the adjacent level.
        sigma = np.maximum(sigma, np.where(counts > 0, 0.8 / np.maximum(counts, 1), 0))
        steps = span * sigma * rng.standard_normal((n, size))
        moved = np.clip(parents + steps, genes.low, genes.high)
        moved[:, genes.categorical_indices] = rng.random((n, len(genes.categorical_indices)))
        return genes.snap_to_grid(np.where(is_mutated, moved, parents))
