"""Convert a run directory of format 1 or 2, which stored neither its rows nor its splits.

Both are recomputed by the old rules. The run keeps its candidates, its holdout rows and its squared
error objective, and its trials are rewritten in the current genes.
"""

from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from evofit.automl.candidate import Candidate
from evofit.automl.checkpoint import AUTOML_JOB, choose_learners, replace_run
from evofit.automl.config import FitRequest
from evofit.automl.context import FitContext
from evofit.automl.dataset import POSITIVE_CLASS_KEY
from evofit.automl.genome import (
    CandidateConfig,
    decode_stack,
    encode_stack,
    find_nearest_config,
    split_stack_space,
)
from evofit.automl.prepared_dataset import PreparedDataset
from evofit.learners.base import PREPROCESSING_PREFIX, Learner
from evofit.learners.custom import CustomLearner, deserialize_estimators
from evofit.model_selection.sampling import SamplingPlan, sample_rows
from evofit.model_selection.splits import reindex_splits
from evofit.model_selection.validation import ValidationPlan, draw_stratified_ranks, partition_ranks
from evofit.objectives.metrics import Metric
from evofit.optimizers import SSE
from evofit.persistence.migrations.format2_columns import Format2TypeInferrer
from evofit.persistence.migrations.format2_models import convert_fold_model
from evofit.space import Space, describe_value
from evofit.storage import RunDirectory, RunRecords, compute_fingerprint
from evofit.tables.encoder import TableEncoder
from evofit.utils.arrays import Array, make_rng, sample_indices

_PREPROCESSING_GENES = ("categories", "derived", "scaling", "target", "columns")
_REMOVED_DERIVED_KINDS = ("pairs", "repeats", "formulas")


def convert_run(request: FitRequest, directory: RunDirectory) -> None:
    """Nothing old is removed, so an interrupted conversion is simply repeated."""
    sampling = SamplingPlan(*directory.stored_settings["plan"])
    learners = choose_learners(request.config, directory)
    prepared = _prepare_dataset(request, sampling)
    table = prepared.encode_table(request.dataset)
    context = FitContext.build(request, prepared, table, learners, directory)
    directory.begin_run(directory.stored_settings | _compute_identity(context, directory))
    _convert_trials(context, directory)
    replace_run(context, sampling, directory)


def _prepare_dataset(request: FitRequest, sampling: SamplingPlan) -> PreparedDataset:
    dataset, usable, count = request.dataset, request.dataset.usable_rows, sampling.row_count
    strata = dataset.get_strata(usable)
    rows = usable[sample_rows(strata, count, request.cv == "time", request.seed)]
    frame = dataset.select_rows(rows)
    encoder = TableEncoder.fit(
        frame, options=dataset.parse_options, inferrer_class=Format2TypeInferrer
    )
    labeled = np.flatnonzero(~np.isnan(dataset.raw_y))
    objective = dataset.make_objective(labeled, Metric.resolve("rmse", 0))
    plan = _plan_validation(request, sampling, rows)
    return PreparedDataset(rows, encoder, "float32", objective, plan, [])


def _plan_validation(request: FitRequest, sampling: SamplingPlan, rows: Array) -> ValidationPlan:
    dataset, seed, indices = request.dataset, request.seed, np.arange(len(rows))
    groups = None if dataset.groups is None else dataset.groups[rows]
    strata, splits, units = dataset.get_strata(rows), None, indices if groups is None else groups
    if request.splits is not None:
        splits = reindex_splits(request.splits, rows, len(dataset.frame))
        splits = [(train, valid) for train, valid in splits if len(train) and len(valid)]
    elif request.cv == "time":
        deciles = partition_ranks(units, 10)
        windows = np.unique(deciles)[1:][-min(sampling.fold_count, 4) :]
        splits = [(np.flatnonzero(deciles < x), np.flatnonzero(deciles == x)) for x in windows]
    sizes = (len(splits),) * 2 if splits else (request.cv,) * 2 if request.cv else sampling[1:]
    partition_count, fold_count = (min(int(size), len(np.unique(units))) for size in sizes)
    is_temporal = splits is not None and all(train.max() < valid.min() for train, valid in splits)
    _, first, inverse = np.unique(units, return_index=True, return_inverse=True)

    def draw_ranks(label: str) -> Array:  # a group's stratum was that of its first row
        return draw_stratified_ranks(strata[first], None, make_rng(seed, label)).take(inverse)

    if splits is None and fold_count < partition_count:
        is_valid = partition_ranks(draw_ranks("folds"), partition_count) == 0
        splits, partition_count = [(np.flatnonzero(~is_valid), np.flatnonzero(is_valid))], 1
    shape = groups is not None, indices if is_temporal else None, partition_count, fold_count
    plan = ValidationPlan(seed, strata, groups, *shape, splits)
    valid = plan.list_validation_rows()
    max_count = max(60_000 // max(len(dataset.classes), 1), 2000)
    plan.oof_indices = valid[sample_indices(len(valid), max_count, make_rng(seed, "kept"))]
    ranks = (indices if is_temporal else draw_ranks("inner splits"))[plan.oof_indices]
    plan.holdout_mask = np.zeros(len(rows), bool)
    if len(ranks) >= 50:
        plan.holdout_mask[plan.oof_indices] = partition_ranks(ranks, 5) == 4
    return plan


def _compute_identity(context: FitContext, directory: RunDirectory) -> dict[str, Any]:
    """Return the run settings as the old formats computed them."""
    dataset, plan, request = context.dataset, context.prepared.plan, context.request
    has_splits = request.splits is not None or request.cv == "time"
    splits = [side for split in plan.fixed_splits or () for side in split] if has_splits else []
    current = context.compute_identity() | context.search.get_settings()
    was_default = directory.stored_settings["optimizer"] == "StackBreeder()"
    if was_default and current["optimizer"] == describe_value(SSE()):
        current["optimizer"] = "StackBreeder()"  # each was the default of its format
    # Options that did not exist then must not be set now.
    options = (
        "time_column",
        "column_types",
        POSITIVE_CLASS_KEY,
        *context.config.serialize_options(),
    )
    unchanged = ("target", "classes", "learners", "seed", "optimizer", "directions")
    return {
        "columns": context.prepared.encoder.names,
        "data": compute_fingerprint(context.table.values, dataset.weights, dataset.groups),
        "cv": f"{plan.fold_count} folds, {compute_fingerprint(plan.oof_indices, *splits)}",
        "metric": request.metric.name,
        **{name: current[name] for name in (*unchanged, *filter(current.get, options))},
    }


def _convert_trials(context: FitContext, directory: RunDirectory) -> None:
    journal = takewhile(lambda record: "converted" not in record, directory.records.journal)
    trials = RunRecords(AUTOML_JOB, {}, list(journal)).select_records("trial")
    # The journal has only descriptions of a custom learner's values.
    space = Space.from_description(context.search.space.to_description())
    blocks, seen = split_stack_space(space), set()
    directory.append_record({"kind": "restart", "converted": True})
    for trial in trials:
        stack, details = [], {}
        for old in decode_stack(trial["params"]):
            genes = _rename_genes(old, context.worker_dataset.learners[old.learner])
            stack.append(find_nearest_config(old.learner, blocks[old.learner], genes))
            config = replace(stack[-1], repeat=old.params.get("shuffle", 0))
            if is_removed := genes.get("prep.derived") in _REMOVED_DERIVED_KINDS:
                config = replace(config, params=genes)
            stored = None if old.key in seen else directory.load_archive(f"members/{old.key}.zip")
            record = stored or (trial.get("details") or {}).get(old.key)
            if old.key in seen or not record:
                continue
            seen.add(old.key)
            values = (record[key] for key in ("state", "loss", "seconds", "predict_ms", "power"))
            candidate = replace(Candidate(config, *values), reproducible=not is_removed)
            details[config.key] = candidate.to_record()
            if stored and stored["models"]:
                count = context.prepared.objective.n_classes
                models = [convert_fold_model(x, old.learner, count) for x in stored["models"]]
                candidate.models = deserialize_estimators(models, context.store.trusted_types)
                candidate.out_of_fold = stored["out_of_fold"]
                context.store.save_candidate(candidate)
        params = encode_stack(stack, list(blocks))
        rng = make_rng(context.request.seed, "converted", trial["number"])
        genes = {"params": params, "genome": space.encode_params(params, rng).tolist()}
        directory.append_record(trial | genes | {"details": details})


def _rename_genes(old: CandidateConfig, learner: Learner) -> dict[str, Any]:
    own = learner.genes if isinstance(learner, CustomLearner) else {}
    names = [name for name in old.params if name != "shuffle" or name in own]
    moved = set(_PREPROCESSING_GENES) - own.keys()
    return {PREPROCESSING_PREFIX * (name in moved) + name: old.params[name] for name in names}
