"""The collaborators of one fit, assembled from its request and its prepared dataset."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evofit.automl.candidate_cache import CandidateCache, CandidateStore
from evofit.automl.coevolution import Coevolution
from evofit.automl.config import AutoMLConfig, FitRequest
from evofit.automl.constraint_options import filter_learners, resolve_constraints
from evofit.automl.constraints import MAX_ADDITIVE_FEATURES
from evofit.automl.dataset import Dataset
from evofit.automl.feature_search.controller import MAX_GENERATED_FEATURES, FeatureSearchController
from evofit.automl.genome import (
    CandidateConfig,
    list_portfolio,
    make_default_config,
    make_gene_block,
    make_initial_stacks,
    make_stack_space,
    split_stack_space,
)
from evofit.automl.prepared_dataset import PreparedDataset
from evofit.automl.worker_dataset import WorkerDataset
from evofit.ensemble.exposure import ExposureEvaluator
from evofit.features.expressions import Expression
from evofit.features.generator import FeatureBatch
from evofit.inspection.histograms import ColumnHistogram
from evofit.learners import Learner, get_builtin_learners
from evofit.objectives.metrics import MetricEvaluator
from evofit.optimizers import resolve_algorithm
from evofit.search.ask_tell import Search
from evofit.space import Space, describe_value
from evofit.storage import RunDirectory, compute_fingerprint
from evofit.tables.encoded import EncodedTable, FeatureKind

MS_PER_FEATURE = 0.03  # the latency of one generated feature, for one row
_FEATURE_LATENCY_FRACTION = 0.25  # of `max_predict_ms`


def make_worker_dataset(
    request: FitRequest,
    prepared: PreparedDataset,
    table: EncodedTable,
    learners: dict[str, Learner],
) -> WorkerDataset:
    dataset = request.dataset
    objective, rows, encoder, frame = prepared.objective, prepared.rows, prepared.encoder, None
    values, sample_weights = table.values, dataset.weights[rows]
    if any(learner.input_kind == "frame" for learner in learners.values()):
        frame = encoder.select_columns(dataset.select_rows(rows), options=dataset.parse_options)
    if dataset.exposure and (exposure := prepared.make_exposure(dataset)):
        values, frame = exposure.mask_inputs(values, frame)
        sample_weights = sample_weights * exposure.compute_weights(dataset.exposure.values[rows])
    sample_weights = sample_weights / sample_weights.mean()
    weights = sample_weights * objective.compute_loss_weights(dataset.raw_y[rows])
    specs, text = encoder.feature_specs, prepared.text
    if text:  # its n-grams subsume the indicators of single words
        unused = FeatureKind.UNUSED
        specs = [x._replace(kind=unused) if x.kind == FeatureKind.WORD else x for x in specs]
    return WorkerDataset(
        FeatureBatch(values, frame, text.vectorize(table.texts) if text else ()),
        specs,
        objective.encode(dataset.raw_y[rows]),
        weights / weights.mean(),
        sample_weights,
        objective,
        prepared.plan,
        learners,
        text_projections=text.projections if text else [],
        constraints=resolve_constraints(request.config, encoder, objective),
    )


def make_metric_evaluator(request: FitRequest, prepared: PreparedDataset) -> MetricEvaluator:
    """Raises if the metric is undefined on the holdout rows or on the selection rows."""
    dataset, rows, plan = request.dataset, prepared.rows, prepared.plan
    raw_y, frame = dataset.raw_y[rows], dataset.select_rows(rows)
    weights = dataset.weights[rows] / dataset.weights[rows].mean()
    if dataset.exposure and (exposure := prepared.make_exposure(dataset)):
        per_row = dataset.exposure.values[rows], dataset.exposure.totals[rows], weights
        evaluator: MetricEvaluator = ExposureEvaluator(request.metric, exposure, *per_row, frame)
    else:
        evaluator = MetricEvaluator(request.metric, prepared.objective, raw_y, weights, frame)
    is_holdout = plan.holdout_mask[plan.oof_indices]
    evaluator.check_rows(plan.oof_indices[is_holdout], plan.oof_indices[~is_holdout])
    return evaluator


@dataclass(frozen=True)
class FitContext:
    """`portfolio_size` is the number of trials in the first generation.

    `histogram_cache` is by column index. Targets that have the same rows share it.
    """

    request: FitRequest
    prepared: PreparedDataset
    table: EncodedTable
    worker_dataset: WorkerDataset
    evaluator: MetricEvaluator
    cache: CandidateCache
    feature_search: FeatureSearchController
    store: CandidateStore
    search: Search
    portfolio_size: int
    histogram_cache: dict[int, ColumnHistogram] = field(default_factory=dict)

    @classmethod
    def build(
        cls,
        request: FitRequest,
        prepared: PreparedDataset,
        table: EncodedTable,
        learners: dict[str, Learner],
        directory: RunDirectory,
        *,
        stored_space: dict[str, Any] | None = None,
        rank_portfolio: Callable[..., list[CandidateConfig]] = list_portfolio,
        suggested_features: tuple[Expression, ...] = (),
    ) -> FitContext:
        """Built-in learners keep their genes from `stored_space`, so a run survives an upgrade."""
        data = make_worker_dataset(request, prepared, table, learners)
        config, shape, builtins = request.config, data.shape, get_builtin_learners()
        learners = filter_learners(config, learners, data.constraints, data.objective)
        applicable = {name: each for name, each in learners.items() if each.is_applicable(shape)}
        data.learners = learners = learners if request.refit else applicable or learners
        cache = CandidateCache(data)
        evaluator = make_metric_evaluator(request, prepared)
        blocks = {name: make_gene_block(learner, shape) for name, learner in learners.items()}
        if stored_space:
            stored = split_stack_space(Space.from_description(stored_space))
            blocks |= {name: stored[name] for name in blocks.keys() & stored & builtins.keys()}
        stacks = make_initial_stacks(rank_portfolio(learners, blocks, shape), list(learners))
        algorithm = resolve_algorithm("sse" if config.optimizer == "auto" else config.optimizer)
        optimizer = Coevolution(algorithm, blocks, cache)
        space, direction = make_stack_space(blocks), request.metric.direction
        search = Search(space, optimizer, request.seed, direction=direction, starting_points=stacks)
        reference, name = None, "additive" if config.additive else "lightgbm"
        if stacks and learners.get(name) is builtins[name]:
            reference = make_default_config(learners[name], shape)
        features = FeatureSearchController(
            cache,
            reference,
            has_time_index=bool(reference and data.time_index_features),
            max_features=_compute_max_features(config),
            suggested_features=suggested_features,
        )
        rows_id = compute_fingerprint(prepared.plan.oof_indices, prepared.plan.holdout_mask)
        store = CandidateStore(directory, rows_id, learners.values())
        parts = data, evaluator, cache, features, store, search
        return cls(request, prepared, table, *parts, len(stacks))

    @property
    def config(self) -> AutoMLConfig:
        return self.request.config

    @property
    def dataset(self) -> Dataset:
        return self.request.dataset

    def compute_identity(self) -> dict[str, Any]:
        """Return the run settings that stored candidates depend on.

        No result of arithmetic is hashed, because it may round differently on another machine.
        """
        dataset, request, builtins = self.dataset, self.request, get_builtin_learners()
        texts = "\0".join(self.table.texts.ravel()).encode(errors="replace")
        digest = np.frombuffer(hashlib.sha256(texts).digest(), np.uint8)
        splits = [side for split in request.splits or () for side in split]
        learners, specs = self.worker_dataset.learners.values(), self.prepared.encoder.feature_specs
        signs = {specs[j].name: x for j, x in self.worker_dataset.constraints.signs.items()}
        return {
            "data": compute_fingerprint(self.table.values, digest, dataset.weights, dataset.groups),
            **dataset.compute_identity(),
            "cv": compute_fingerprint(*splits) if splits else describe_value(request.cv),
            "time_column": None if request.times is None else compute_fingerprint(request.times),
            "column_types": {str(k): v for k, v in (self.config.column_types or {}).items()},
            **self.config.serialize_options(),
            **({"monotonic_constraints": signs} if signs else {}),
            "learners": [x.name if x.name in builtins else describe_value(x) for x in learners],
        }


def _compute_max_features(config: AutoMLConfig) -> int:
    limit = MAX_ADDITIVE_FEATURES if config.additive else MAX_GENERATED_FEATURES
    limit = limit if config.breed_features else 0
    if config.max_predict_ms is None:
        return limit
    return min(limit, int(_FEATURE_LATENCY_FRACTION * config.max_predict_ms / MS_PER_FEATURE))
