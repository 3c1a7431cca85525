"""Evolves aggregates with SSE, and keeps those that other rows confirm.

In each epoch, every event table's population evolves for a few generations. Forward selection then
takes the fittest aggregates one by one, each refined by local search, and each on the residuals
that the others leave. The reference model has the default aggregates only from the second epoch on:
trees learn more from one good aggregate than from several that span the same linear space.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from evofit.model_selection.validation import ValidationPlan, partition_ranks
from evofit.optimizers.sse import SSE
from evofit.preprocessing.selection import select_top_features
from evofit.relational.aggregates import AggregateEvaluator, Combination, Feature, list_aggregates
from evofit.relational.features import RelationalFeatures
from evofit.relational.scoring import ScoreTest, expand_basis, normalize_values
from evofit.relational.space import AggregateSpace
from evofit.tables.encoded import FeatureKind, FeatureSpec
from evofit.utils.arrays import Array, make_rng, sample_indices

_MAX_ROWS, _MAX_INPUT_COLUMNS, _MAX_INDICATORS = 20_000, 120, 8
_SSE = SSE(population=32, mutation_rate=0.5)
_GENERATION_COUNT, _INITIAL_POPULATION, _SHORTLIST_SIZE = 4, 96, 64
_SELECTIONS_PER_EPOCH, _MAX_EMPTY_EPOCHS = 8, 2
_MIN_FITNESS, _MIN_CONFIRMATION = 2.5, 1.0  # z-scores
_PART_PENALTY = 0.08  # fraction of the fitness, so that the simpler of two equals wins
_MIN_KEY_GAIN = 0.01  # R² of the residuals
_PERIOD_COUNT, _SELECTION_FRACTION = 12, 2 / 3
_SEED_LABEL = "aggregates"


class SearchData(NamedTuple):
    """The encoded training table, with `targets` of shape (rows, outputs) under `link`.

    `main_rows` has each row's index in the user's main table. `key_indices` are the features that
    are join keys with many values.
    """

    values: Array
    feature_specs: list[FeatureSpec]
    targets: Array
    link: str
    weights: Array
    plan: ValidationPlan
    main_rows: Array
    key_indices: list[int]


class _Individual(NamedTuple):
    fitness: float
    feature: Feature
    space: AggregateSpace
    genome: Array
    values: Array


def _list_fittest(individuals: Iterable[_Individual], count: int) -> list[_Individual]:
    return sorted(individuals, key=lambda individual: -individual.fitness)[:count]


class AggregateSearch:
    """`gains` has the accepted features, with the R² of the residuals on the confirmation rows.

    The holdout rows take no part. `deadline` is in seconds of `time.monotonic`.
    """

    def __init__(
        self,
        data: SearchData,
        features: RelationalFeatures,
        evaluator: AggregateEvaluator,
        deadline: float,
    ) -> None:
        self.gains: dict[Feature, float] = {}
        self._deadline, self._rng = deadline, make_rng(data.plan.seed, _SEED_LABEL)
        rows = np.flatnonzero(~data.plan.holdout_mask)
        rows = rows[sample_indices(len(rows), _MAX_ROWS, self._rng)]
        rows, selection_count = _split_rows(rows, data.plan)
        joined = evaluator.joined.select_rows(data.main_rows[rows])
        self._evaluator = AggregateEvaluator(joined, features.column_types)
        self._spaces = [
            AggregateSpace(table, features, self._evaluator)
            for table, events in joined.events.items()
            if len(events.join.events.times)
        ]
        self._keys = {j: data.values[rows, j] for j in data.key_indices}
        self._excluded = set(features.defaults)
        names = set(features.list_default_names())
        terms, self._new_terms = _make_terms(data, rows, names)
        targets = data.targets[rows].T
        self._test = ScoreTest(terms, targets, data.weights[rows], data.link, selection_count)

    @property
    def _is_past_deadline(self) -> bool:
        return time.monotonic() > self._deadline

    def evolve_features(self, max_features: int, max_epochs: int) -> None:
        shortlist: list[_Individual] = []
        empty_count = 0
        for _ in range(max_epochs):
            shortlist, previous_count = self._evolve_shortlist(shortlist), len(self.gains)
            self._select_features(shortlist, max_features)
            empty_count = 0 if len(self.gains) > previous_count else empty_count + 1
            is_full = len(self.gains) >= max_features
            if empty_count == _MAX_EMPTY_EPOCHS or is_full or self._is_past_deadline:
                break

    def find_redundant_keys(self) -> list[int]:
        """Return the keys whose values have no lasting effect beyond that of the aggregates."""
        if self._keys:
            self._test.refit(self._new_terms)
        codes = {j: np.unique(x, return_inverse=True)[1] for j, x in self._keys.items()}
        return [j for j in codes if self._test.compute_group_gain(codes[j]) < _MIN_KEY_GAIN]

    def _evolve_shortlist(self, elites: list[_Individual]) -> list[_Individual]:
        """The tables take turns by generation, for at most half of the remaining time."""
        deadline = (time.monotonic() + self._deadline) / 2
        optimizers = {
            x: _SSE.create_optimizer(x, int(self._rng.integers(2**31))) for x in self._spaces
        }
        evaluated: dict[Feature, _Individual] = {}
        for generation in range(_GENERATION_COUNT):
            for space, optimizer in optimizers.items():
                if generation:
                    ids, genomes = optimizer.ask(_SSE.population)
                else:
                    sampled = space.sample_genomes(self._rng, _INITIAL_POPULATION)
                    genomes = np.vstack([*(x.genome for x in elites if x.space is space), sampled])
                    ids = optimizer.register_genomes(genomes)
                optimizer.tell(ids, -self._score_genomes(space, genomes, evaluated))
            if time.monotonic() > deadline:
                break
        return _list_fittest(evaluated.values(), _SHORTLIST_SIZE)

    def _score_genomes(
        self, space: AggregateSpace, genomes: Array, evaluated: dict[Feature, _Individual]
    ) -> Array:
        """Return the fitnesses, and add new features to `evaluated`.

        Only a feature's first genome counts, or duplicates would take over a population.
        """
        indices: dict[Feature, int] = {}
        for i, feature in enumerate(map(space.decode_genome, genomes.tolist())):
            if feature is not None and feature not in self._excluded:
                indices.setdefault(feature, i)
        new, values = [], []
        for feature in (x for x in indices if x not in evaluated):
            if self._is_past_deadline:
                break
            new.append(feature)
            values.append(self._evaluator.compute_feature(feature))
        if new:
            scores = self._compute_fitness(new, self._orthogonalize(values))
            for feature, score, x in zip(new, scores, values, strict=True):
                evaluated[feature] = _Individual(
                    score, feature, space, genomes[indices[feature]], x
                )
        fitness = np.full(len(genomes), -1.0)
        for feature in indices.keys() & evaluated:
            fitness[indices[feature]] = evaluated[feature].fitness
        return fitness

    def _orthogonalize(self, values: list[Array]) -> Array:
        return self._test.orthogonalize(np.array(list(map(normalize_values, values))))

    def _compute_fitness(self, features: list[Feature], orthogonal: Array) -> Array:
        penalties = _PART_PENALTY * np.array(list(map(_count_parts, features)))
        return np.asarray(self._test.compute_fitness(orthogonal) * (1 - penalties))

    def _refine_individual(self, best: _Individual) -> _Individual:
        """Coordinate ascent: try the other values of one gene after another."""
        evaluated = {best.feature: best}
        for gene in best.space.REFINED_GENES:
            neighbors = best.space.vary_gene(best.genome, gene, self._rng)
            self._score_genomes(best.space, neighbors, evaluated)
            best = _list_fittest(evaluated.values(), 1)[0]
        return best

    def _select_features(self, shortlist: list[_Individual], max_features: int) -> None:
        if not (features := [x.feature for x in shortlist]):
            return
        orthogonal = self._orthogonalize([x.values for x in shortlist])
        for _ in range(_SELECTIONS_PER_EPOCH):
            fitness = self._compute_fitness(features, orthogonal)
            index = int(fitness.argmax())
            if fitness[index] < _MIN_FITNESS or len(self.gains) >= max_features:
                break
            best = self._refine_individual(shortlist[index]._replace(fitness=fitness[index]))
            selected = self._orthogonalize([best.values])[0]
            z_score, gain = self._test.compute_confirmation(selected)
            self._excluded.add(best.feature)
            # Also if it is rejected; otherwise the next selection would be a near duplicate.
            self._test.subtract_effect(selected, orthogonal)
            is_confirmed = z_score > _MIN_CONFIRMATION
            self._new_terms += expand_basis(best.values)[: None if is_confirmed else 1]
            if is_confirmed:
                self.gains[best.feature] = gain
        if not self._is_past_deadline:
            self._test.refit(self._new_terms)
            self._new_terms = []


def _split_rows(rows: Array, plan: ValidationPlan) -> tuple[Array, int]:
    """Return the rows with the selection rows first, and their number. In time, later rows confirm,
    unless one cutoff has too many of the rows."""
    for blocks in (plan.assign_blocks(rows, 60), partition_ranks(plan.group_ranks[rows], 60)):
        ends = np.bincount(blocks).cumsum()
        count = int(ends[np.abs(ends - _SELECTION_FRACTION * len(rows)).argmin()])
        if 0.5 <= count / len(rows) <= 0.85:
            break
    return rows[blocks.argsort(kind="stable")], count


def _make_terms(
    data: SearchData, rows: Array, default_names: set[str]
) -> tuple[list[Array], list[Array]]:
    """Return the reference model's terms for the main table, and for the default aggregates."""
    X, specs = data.values[rows], data.feature_specs
    terms: list[Array] = []
    default_terms: list[Array] = []
    level_counts = np.array([spec.level_count for spec in specs])
    for j in select_top_features(X, level_counts, data.targets[rows], _MAX_INPUT_COLUMNS):
        if j in data.key_indices:
            continue
        own = default_terms if specs[j].name in default_names else terms
        if specs[j].kind in (FeatureKind.NUMBER, FeatureKind.INSTANT):
            own += expand_basis(X[:, j])
        own += [X[:, j] == code for code in range(min(level_counts[j] - 1, _MAX_INDICATORS))]
    if data.plan.is_temporal:  # so that no aggregate gets credit for merely growing with time
        periods = data.plan.assign_blocks(rows, _PERIOD_COUNT)
        terms += [periods == period for period in np.unique(periods)]
    return terms, list({term.tobytes(): term for term in default_terms}.values())


def _count_parts(feature: Feature) -> int:
    """Count the optional parts. A difference between a table's two roles is as simple as either."""
    count = isinstance(feature, Combination) and feature.left.table == feature.right.table
    aggregates = list_aggregates(feature)
    is_derived = any(x.term and x.term.other[1] for x in aggregates)
    return int(count + is_derived + any(x.condition for x in aggregates))
