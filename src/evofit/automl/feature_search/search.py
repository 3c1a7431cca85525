"""One round of feature search, as a worker runs it.

A round has a few epochs. In each, SSE evolves every expression space for some generations. Forward
selection then takes the fittest features one by one, each on the residuals that the others leave.
"""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from evofit.automl.feature_search.operands import Operands
from evofit.automl.feature_search.residuals import Partition, ResidualScorer, compile_kernels
from evofit.automl.feature_search.result import FeatureSearchResult
from evofit.automl.feature_search.spaces import (
    ArithmeticSpace,
    ExpressionSpace,
    GroupAggregateSpace,
    TargetMeanSpace,
)
from evofit.features.expressions import (
    Expression,
    Operation,
    get_input_indices,
    is_target_mean,
    iterate_operations,
    iterate_subexpressions,
)
from evofit.features.group_aggregates import GroupAggregator
from evofit.optimizers.sse import SSE
from evofit.preprocessing.selection import compute_between_group_squares
from evofit.tables.encoded import FeatureKind
from evofit.utils.arrays import Array, make_rng

if TYPE_CHECKING:
    from evofit.automl.worker_dataset import WorkerDataset

_EPOCH_COUNT, _GENERATION_COUNT, _INITIAL_POPULATION = 6, 6, 96
_MAX_EMPTY_EPOCHS = 2
_SSE = SSE(population=32, mutation_rate=0.5)
_SHORTLIST_SIZE, _SELECTIONS_PER_EPOCH = 32, 6  # the shortlist is per space
_MIN_FITNESS, _MIN_CONFIRMATION = 1.5, 0.5  # z-scores
_NODE_PENALTY = 0.015  # fraction of the fitness, so that the simpler of two equal features wins
_ROUND_SEED_LABEL = "breeding"


@dataclass
class FeatureSearchJob:
    """`predicted` has the blend's out-of-fold predictions of `rows`, sorted by `blocks`."""

    number: int
    rows: Array
    blocks: Array
    predicted: Array
    existing_features: tuple[Expression, ...]
    max_features: int
    seconds: float = math.inf
    suggested_features: tuple[Expression, ...] = ()  # accepted for other targets

    def run(self, dataset: WorkerDataset) -> FeatureSearchResult:
        compile_kernels()
        start_time, empty_count = time.monotonic(), 0
        search = FeatureSearch(self, dataset, start_time + self.seconds)
        for _ in range(_EPOCH_COUNT):
            previous_count = len(search.features)
            search.select_features(search.evolve_shortlist())
            empty_count += len(search.features) == previous_count
            is_full = len(search.features) >= self.max_features
            if empty_count == _MAX_EMPTY_EPOCHS or search.is_past_deadline or is_full:
                break
        features = dict(islice(search.features.items(), self.max_features))
        seconds = time.monotonic() - start_time
        return FeatureSearchResult(features, search.history, search.evaluated_count, seconds)


class FeatureSearch:
    def __init__(self, job: FeatureSearchJob, dataset: WorkerDataset, deadline: float) -> None:
        self.features: dict[Expression, float] = {}
        self.history: list[dict[str, Any]] = []
        self.evaluated_count = 0
        self._job, self._deadline, self._specs = job, deadline, dataset.feature_specs
        self._rng = make_rng(dataset.plan.seed, _ROUND_SEED_LABEL, job.number)
        self._excluded = set(job.existing_features)
        self._elites: dict[ExpressionSpace, list[list[int]]] = {}

        objective, folds = dataset.objective, dataset.plan.make_inner_folds(job.rows)
        targets, weights = (
            objective.make_target_matrix(dataset.y[job.rows]),
            dataset.weights[job.rows],
        )
        gradient = objective.compute_gradient(targets, job.predicted).T * weights
        hessian = objective.compute_hessian(job.predicted).T * weights
        self._scorer = scorer = ResidualScorer(
            gradient, hessian, job.blocks, folds.group_ids, self._rng
        )
        self._aggregator = table = GroupAggregator(
            dataset.rows.values[job.rows], self._specs, folds
        )
        specs = dataset.get_feature_specs(exclude_time_index=True, keep_kind=FeatureKind.INSTANT)
        self._constraints = dataset.constraints
        specs = self._constraints.hide_monotonic_features(specs)
        operands = Operands.from_table(
            table, specs, targets, job.existing_features, folds.is_temporal
        )
        self._suggestions = operands.suggestions + [
            Operation("target", x.grouping, scorer.outputs[0]) if is_target_mean(x) else x
            for x in job.suggested_features
        ]
        binned = [scorer.bin_values(table.evaluate_cached(x)) for x in operands.numbers]
        number_weights = _compute_sampling_weights(binned, targets)
        # Remove the main effects, which would otherwise be credited to any feature that has them.
        for _ in range(2):
            for partition in sorted(binned, key=scorer.compute_fitness, reverse=True):
                if scorer.compute_fitness(partition) > _MIN_FITNESS:
                    scorer.subtract_effect(partition)
        grouped = [self._partition_groups(Operation("by", key), 0) for key in operands.keys]
        key_weights = _compute_sampling_weights(grouped, targets)
        self.spaces: list[ExpressionSpace] = []
        if operands.keys and not self._constraints.is_additive:
            self.spaces = [
                TargetMeanSpace(operands, table, key_weights, scorer.outputs),
                GroupAggregateSpace(
                    operands, table, number_weights, key_weights, folds.is_exchangeable
                ),
            ]
        if len(operands.numbers) > 1:
            self.spaces.insert(1, ArithmeticSpace(operands, table, number_weights))

    @property
    def is_past_deadline(self) -> bool:
        return time.monotonic() > self._deadline

    def evolve_shortlist(self) -> list[Expression]:
        fitness = {feature: self._compute_fitness(feature) for feature in self._suggestions}
        optimizers = {
            x: _SSE.create_optimizer(x, int(self._rng.integers(2**31))) for x in self.spaces
        }
        evaluated: dict[ExpressionSpace, dict[Expression, list[int]]] = defaultdict(dict)
        for generation in range(_GENERATION_COUNT):
            parents: list[Expression | None] = []
            for space, optimizer in optimizers.items():
                if generation:
                    ids, genomes = optimizer.ask(_SSE.population)
                    parents += map(space.decode_genome, optimizer.schemata[-1].parents.tolist())
                else:
                    genomes = space.sample_initial_population(self._rng, _INITIAL_POPULATION)
                    if elites := self._elites.get(space):
                        genomes = np.vstack([elites, genomes])
                    ids = optimizer.register_genomes(genomes)
                optimizer.tell(ids, -self._score_genomes(space, genomes, fitness, evaluated[space]))
            self._record_generation(
                {x: fitness[x] for x in parents if x is not None and x in fitness}
            )
            if self.is_past_deadline:
                break
        shortlist = list(self._suggestions)
        for space, genome_by_feature in evaluated.items():
            best = sorted(genome_by_feature, key=lambda x: -fitness[x])[:_SHORTLIST_SIZE]
            self._elites[space] = [genome_by_feature[feature] for feature in best]
            shortlist += best
        shortlist = list(filter(self._constraints.allows_expression, shortlist))
        return [feature for feature in shortlist if fitness[feature] > _MIN_FITNESS]

    def select_features(self, shortlist: list[Expression]) -> None:
        remaining = {x: self._partition_rows(x) for x in shortlist if x not in self._excluded}
        for _ in range(_SELECTIONS_PER_EPOCH):
            fitness = {x: self._compute_fitness(x, partition) for x, partition in remaining.items()}
            remaining = {x: remaining[x] for x in remaining if fitness[x] > _MIN_FITNESS}
            if not remaining or len(self.features) >= self._job.max_features:
                return
            partition = remaining.pop(best := max(remaining, key=fitness.__getitem__))
            self._excluded.add(best)
            z_score, gain = self._scorer.compute_confirmation(partition)
            # Also if it is rejected; otherwise the next selection would be a near duplicate.
            self._scorer.subtract_effect(partition)
            if z_score > _MIN_CONFIRMATION:
                companions = [x for x in self._list_companions(best) if x not in self._excluded]
                self._excluded.update(companions)
                self.features |= {best: gain} | dict.fromkeys(companions, 0.0)

    def _list_companions(self, feature: Expression) -> list[Expression]:
        """A group's count measures the reliability of its target mean, so each adds the other."""
        groupings = [
            x.grouping for x in iterate_operations(feature) if x.name in ("count", "target")
        ]
        if not groupings:
            return []
        finest = max(groupings, key=len)
        return [Operation("count", finest), Operation("target", finest, self._scorer.outputs[0])]

    def _score_genomes(
        self,
        space: ExpressionSpace,
        genomes: Array,
        fitness: dict[Expression, float],
        evaluated: dict[Expression, list[int]],
    ) -> Array:
        """Duplicates within a generation score -1, or they would take over the population."""
        scores, seen = np.full(len(genomes), -1.0), set()
        for i, genome in enumerate(genomes.tolist()):
            if (feature := space.decode_genome(genome)) is not None and feature not in seen:
                seen.add(feature)
                if not self._constraints.allows_expression(feature):
                    continue
                if feature not in fitness:
                    if self.is_past_deadline and i:
                        break
                    fitness[feature], evaluated[feature] = self._compute_fitness(feature), genome
                    self.evaluated_count += 1
                scores[i] = fitness[feature]
        return scores

    def _partition_groups(self, grouping: Operation, output: int) -> Partition:
        groups = self._aggregator.get_groups(grouping)
        return Partition(groups.indices, groups.size - 1, output)

    def _partition_rows(self, feature: Expression) -> Partition:
        if is_target_mean(feature):
            return self._partition_groups(feature.grouping, feature.constant)
        return self._scorer.bin_values(self._aggregator(feature))

    def _compute_fitness(self, feature: Expression, partition: Partition | None = None) -> float:
        node_count = min(sum(1 for _ in iterate_subexpressions(feature)), 20)
        fitness = self._scorer.compute_fitness(partition or self._partition_rows(feature))
        return fitness * (1 - _NODE_PENALTY * node_count)

    def _record_generation(self, parents: dict[Expression, float]) -> None:
        """Record each operator's and column's fraction of the parents, weighted by fitness²."""
        operators: Counter[str] = Counter()
        columns: Counter[int] = Counter()
        weights = {feature: fitness**2 for feature, fitness in parents.items() if fitness > 0}
        for feature, weight in weights.items():
            fraction: Any = weight / sum(weights.values())
            labels = {x.operator.label for x in iterate_operations(feature)} - {""}
            operators.update(dict.fromkeys(sorted(labels), fraction))
            sources = [self._specs[j].column_index for j in get_input_indices(feature)]
            columns.update(dict.fromkeys(sources, fraction))
        if weights:
            rounded = {label: round(fraction, 2) for label, fraction in operators.items()}
            top_columns = [[j, round(fraction, 2)] for j, fraction in columns.most_common(12)]
            self.history.append({"operators": rounded, "columns": top_columns})


def _compute_sampling_weights(partitions: list[Partition], targets: Array) -> Array:
    """Return each operand's weight: half uniform, and half by the variance that it explains."""
    centered, scores = (targets - targets.mean(axis=0))[:, :8], []
    for partition in partitions:
        counts = np.bincount(partition.bins)
        between = compute_between_group_squares(partition.bins, centered, prior_count=1)
        expected_by_chance = centered.T.var(axis=1).sum() * (counts / (counts + 1)).sum()
        scores.append(max(between - expected_by_chance, 0) ** 0.5)
    return np.asarray(np.array(scores) / (sum(scores) + 1e-30) + 1 / max(len(scores), 1))
