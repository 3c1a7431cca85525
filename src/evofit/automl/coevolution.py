"""Cooperative coevolution of the stack's members (Potter and De Jong, 1994).

Each learner has its own population, ranked by what each configuration contributes to the blend. A
trial is the best stack so far with one member replaced by an offspring, so it costs one candidate,
and its result is credited to that candidate's genes alone. The heaviest learner's preprocessing
migrates to the other populations.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evofit.automl.candidate_cache import CandidateCache
from evofit.automl.genome import CandidateConfig, GeneBlock, decode_stack
from evofit.optimizers import SSE, Algorithm
from evofit.optimizers.base import GenerationalOptimizer, Optimizer
from evofit.optimizers.schemata import Schemata
from evofit.space import GeneSpace, Space
from evofit.utils.arrays import Array, Rng, make_rng

_SEED_LABEL = "coevolution"
_MIN_SELECTION_WEIGHT = 0.06  # of a learner that is not in the blend
_UNTRIED_SELECTION_WEIGHT = 0.004  # and of one whose portfolio was too slow for the table
_MAX_SELECTION_WEIGHT = 0.4  # so that a dominant learner leaves trials for its complements
_MAX_BREEDING_ATTEMPTS = 5
_MIN_DISTANCE = 0.7  # from every tried genome, in gene ranges; a near copy adds nothing to a stack
_MIGRATING_GENES = ("prep.derived", "prep.target")  # what suits one learner may suit the others


@dataclass(frozen=True)
class Coevolution(Algorithm):
    """`algorithm` breeds every population. The fitness of their members is read from `cache`."""

    algorithm: Algorithm
    blocks: dict[str, GeneBlock]
    cache: CandidateCache

    def create_optimizer(self, genes: GeneSpace, seed: int) -> Optimizer:
        assert isinstance(genes, Space)
        return _CoevolutionOptimizer(self, genes, seed)

    def to_description(self) -> str:
        return self.algorithm.to_description()


class _Population:
    """One learner's part of the stack genome. `genomes` has the tried ones, by genome key."""

    def __init__(self, learner: str, space: Space, stack_space: Space) -> None:
        self.learner, self.space = learner, space
        self._switch_index = stack_space.gene_indices[learner]
        self._switch_on = stack_space.parameters[self._switch_index].encode_value(True)
        self.gene_indices = [stack_space.gene_indices[f"{learner}.{x}"] for x in space.names]
        self.genomes: dict[str, Array] = {}

    def insert_genes(self, stack: Array, genes: Array) -> None:
        """In place, switch the learner on in the genome `stack`, with these `genes`."""
        stack[self._switch_index], stack[self.gene_indices] = self._switch_on, genes

    def rank_genomes(self, cache: CandidateCache) -> Array:
        """Return (tried, genes), with the greatest contribution first."""
        fitness = {key: cache.get_contribution(key) for key in self.genomes}
        evaluated = {key: value for key, value in fitness.items() if value is not None}
        keys = sorted(evaluated, key=evaluated.__getitem__, reverse=True)
        return np.array([self.genomes[key] for key in keys]).reshape(-1, self.space.size)

    def add_migrant(self, parents: Array, source: _Population, donor: Array) -> Array:
        """Put first a copy of the best parent that has `donor`'s genes, if any of them differ."""
        migrant = parents[:1].copy()
        for name in _MIGRATING_GENES:
            if name in self.space.gene_indices and name in source.space.gene_indices:
                migrant[:, self.space.gene_indices[name]] = donor[source.space.gene_indices[name]]
        is_new = self.space.make_keys(migrant) != self.space.make_keys(parents[:1])
        return np.vstack([migrant, parents]) if is_new else parents

    def compute_novelty(self, offspring: Array) -> Array:
        """Return each one's L1 distance from the nearest tried genome. Choices differ by 1."""
        tried = np.array(list(self.genomes.values())).reshape(-1, self.space.size)
        new, old = map(self.space.canonicalize_genomes, (offspring, tried))
        gaps, choices = np.nan_to_num(np.abs(new[:, None] - old)), self.space.categorical_indices
        gaps[..., choices] = gaps[..., choices] > 0
        return np.asarray(gaps.sum(axis=2).min(axis=1, initial=np.inf))

    def list_offspring(self, algorithm: Algorithm, parents: Array, rng: Rng) -> Array:
        """Return one generation in random order. The optimizer sees only the parents' ranks."""
        optimizer, count = algorithm.create_optimizer(self.space, int(rng.integers(2**31))), 1
        if isinstance(optimizer, GenerationalOptimizer):
            count = optimizer.population_size
            parents = np.resize(parents, (count * bool(len(parents)), self.space.size))
        optimizer.tell(optimizer.register_genomes(parents), np.arange(len(parents), dtype=float))
        return rng.permutation(optimizer.ask(count)[1])


class _CoevolutionOptimizer(Optimizer):
    """A proposal depends only on the finished trials, so a resumed run makes the same one."""

    def __init__(self, settings: Coevolution, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._algorithm, self._cache, self._space = settings.algorithm, settings.cache, space
        self._blocks = settings.blocks
        self._proposed_keys: set[str] = set()
        self._trial_count = 0

    @cached_property
    def _populations(self) -> dict[str, _Population]:
        blocks = self._blocks.items()
        return {x: _Population(x, Space(block), self._space) for x, block in blocks if block}

    def _record_outcomes(self, ids: Array, genomes: Array, outcomes: Array) -> None:
        self._trial_count += len(genomes)
        for genome, params in zip(genomes, self._space.decode_genomes(genomes), strict=True):
            for config in decode_stack(params):
                if population := self._populations.get(config.learner):
                    genes = genome[population.gene_indices]
                    population.genomes.setdefault(config.genome_key, genes)

    def _propose_genomes(self, count: int) -> Array:
        return np.array([self._propose_stack() for _ in range(count)])

    def _propose_stack(self) -> Array:
        cache, weights = self._cache, defaultdict[str, float](float)
        pending_count = sum(not cache.was_tried(key) for key in self._proposed_keys)
        rng = make_rng(self.seed, _SEED_LABEL, len(cache.candidates) + pending_count)
        for key, weight in cache.blend_weights.items():
            weights[cache.candidates[key].config.learner] += weight
        parents = {name: x.rank_genomes(cache) for name, x in self._populations.items()}
        is_used = {name: weights[name] > 0 for name in self._blocks}
        is_used |= {name: False for name, ranked in parents.items() if not len(ranked)}
        stack = self._space.encode_params(is_used, rng)
        for name, ranked in parents.items():
            if len(ranked):
                stack[self._populations[name].gene_indices] = ranked[0]
        self._record_schemata(stack, parents)

        def draw_priority(name: str) -> float:
            """Sorting by this samples the learners by weight, without replacement."""
            floor = _MIN_SELECTION_WEIGHT if len(parents[name]) else _UNTRIED_SELECTION_WEIGHT
            return rng.exponential() / (min(weights[name], _MAX_SELECTION_WEIGHT) + floor)

        source = max(parents, key=weights.__getitem__, default="")
        for name in sorted(parents, key=draw_priority):
            population, ranked = self._populations[name], parents[name]
            if len(ranked) and len(parents[source]):
                ranked = population.add_migrant(
                    ranked, self._populations[source], parents[source][0]
                )
            if (child := self._breed_child(population, ranked, rng)) is not None:
                population.insert_genes(stack, child)
                break
        return stack

    def _breed_child(self, population: _Population, parents: Array, rng: Rng) -> Array | None:
        """Return the genes of an untried configuration, or None if none was found."""
        for _ in range(_MAX_BREEDING_ATTEMPTS):
            offspring = population.list_offspring(self._algorithm, parents, rng)
            novelty = np.minimum(population.compute_novelty(offspring), _MIN_DISTANCE)
            offspring = offspring[(-novelty).argsort(kind="stable")]
            for child, params in zip(
                offspring, population.space.decode_genomes(offspring), strict=True
            ):
                key = CandidateConfig(population.learner, params).genome_key
                if key not in self._proposed_keys and not self._cache.was_tried(key):
                    self._proposed_keys.add(key)
                    return np.asarray(child)
        return None

    def _record_schemata(self, stack: Array, parents: dict[str, Array]) -> None:
        """Once per generation of trials, record all populations' schemata side by side.

        That is exact, because the subsets that SSE selects depend only on the ranks.
        """
        if not isinstance(self._algorithm, SSE):
            return
        size = self._algorithm.population
        if missing_count := max(self._trial_count // size - len(self.schemata), 0):
            stacks = np.tile(stack, (size, 1))
            for name, ranked in parents.items():
                if len(ranked):
                    columns = self._populations[name].gene_indices
                    stacks[:, columns] = np.resize(ranked, (size, len(columns)))
            losses = np.arange(size, dtype=float)
            self.schemata += [Schemata.from_ranked_genomes(stacks, losses, size)] * missing_count
