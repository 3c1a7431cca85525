"""Start a run in a run directory, or resume the one that it holds without losing any of it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from evofit.automl.candidate import Candidate
from evofit.automl.config import AutoMLConfig, FitRequest
from evofit.automl.constraint_options import choose_constrained_learners
from evofit.automl.context import FitContext
from evofit.automl.dataset import Dataset
from evofit.automl.feature_search.controller import ROUNDS_KEY
from evofit.automl.genome import CandidateConfig, decode_stack
from evofit.automl.prepared_dataset import PreparedDataset, prepare_dataset
from evofit.learners import Learner, get_builtin_learners, resolve_learners
from evofit.model_selection.sampling import SamplingPlan
from evofit.relational.relation import SETTINGS_KEY
from evofit.search.budget import Budget
from evofit.search.loop import resume_search
from evofit.storage import RunDirectory, RunRecords, compute_fingerprint, read_archive
from evofit.tables.encoded import EncodedTable
from evofit.utils.errors import EvofitError

AUTOML_JOB = "automl"
MODEL_FILENAME, _SETUP_FILENAME = "model.evofit", "setup.zip"
_MIN_GROWTH_TO_RESTART = 1.1  # the factor by which a larger budget must raise the row count
_MIN_RELATIVE_GAIN = 0.01  # of the regret, for a saved model to be kept
_RETRY_FRACTION = 0.5  # of the time budget; enough to start the workers and fit a few candidates


def open_run(request: FitRequest, budget: Budget, directory: RunDirectory) -> FitContext:
    """Start a run, or check that `request` matches the directory's. It restores no trials."""
    config, stored, time_limit = request.config, directory.stored_settings, budget.time_limit
    if directory.path is not None and not stored and (directory.path / MODEL_FILENAME).exists():
        # Without its run, the model cannot be compared with a new one.
        raise EvofitError(
            f"{directory.path / MODEL_FILENAME} exists and would be overwritten. Move it, or "
            "choose another run directory."
        )
    learners = request.refit.learners if request.refit else choose_learners(config, directory)
    learners = learners if request.refit else choose_constrained_learners(config, learners)
    core_count = config.worker_count if config.executor is None else max(config.worker_count, 8)
    # Without a time budget, the sampling plan must not depend on the machine.
    affordable = request.dataset.plan_sampling(time_limit, 2 if time_limit is None else core_count)
    affordable = request.refit.sampling if request.refit else affordable
    sampling = SamplingPlan(*stored["plan"]) if stored else affordable
    if (related := request.dataset.related) and related.evaluator and stored:
        related.restore(stored.get(SETTINGS_KEY))
    loaded = _load_prepared_dataset(directory, request.dataset)
    prepared, table = loaded or prepare_dataset(request, sampling, time_limit)
    space = stored.get("space")
    if related and related.evaluator:
        from evofit.automl.aggregate_search import add_evolved_aggregates

        prepared, table = add_evolved_aggregates(request, prepared, table, budget)
    context = FitContext.build(request, prepared, table, learners, directory, stored_space=space)
    directory.begin_run(_describe_run(context, sampling, directory))
    if affordable.row_count > _MIN_GROWTH_TO_RESTART * sampling.row_count:
        prepared, table = prepare_dataset(request, affordable, time_limit)
        context = FitContext.build(request, prepared, table, learners, directory)
        directory.append_record({"kind": "restart"})
        replace_run(context, affordable, directory)
    elif not loaded:
        _save_prepared_dataset(prepared, sampling, directory)
    return context


def replace_run(context: FitContext, sampling: SamplingPlan, directory: RunDirectory) -> None:
    """Overwrite the directory's prepared dataset and settings with those of `context`."""
    _save_prepared_dataset(context.prepared, sampling, directory)
    directory.replace_settings(_describe_run(context, sampling, directory))


def choose_learners(config: AutoMLConfig, directory: RunDirectory) -> dict[str, Learner]:
    """A run with the default learners keeps its own, whatever has been installed since."""
    stored, builtins = directory.stored_settings.get("learners", ()), get_builtin_learners()
    if config.learners is None and "lightgbm" in stored and set(stored) <= builtins.keys():
        return {name: builtins[name] for name in stored}
    return resolve_learners(config.learners, exportable=config.exportable)


def _describe_run(
    context: FitContext, sampling: SamplingPlan, directory: RunDirectory
) -> dict[str, Any]:
    return {
        **describe_related_tables(context.dataset),
        "columns": context.prepared.encoder.names,
        **(context.compute_identity() if directory.path else {}),
        "metric": context.request.metric.name,
        "plan": sampling,
        **({"refit": True} if context.request.refit else {}),
        **context.search.get_settings(),
    }


def describe_related_tables(dataset: Dataset) -> dict[str, Any]:
    """Return the run setting from which the estimator, or a resumed run, reads its aggregates."""
    return {SETTINGS_KEY: dataset.related.features.to_data()} if dataset.related else {}


def _save_prepared_dataset(
    prepared: PreparedDataset, sampling: SamplingPlan, directory: RunDirectory
) -> None:
    if directory.path is not None:
        content = {"allotment": sampling, "setup": prepared.to_data()}
        directory.save_archive(_SETUP_FILENAME, content)


def _load_prepared_dataset(
    directory: RunDirectory, dataset: Dataset
) -> tuple[PreparedDataset, EncodedTable] | None:
    """Return None if none fits `dataset`. Preparing it again then shows how the data differs."""
    content, stored = directory.load_archive(_SETUP_FILENAME), directory.stored_settings
    if content is None or content["allotment"] != stored["plan"]:
        return None
    prepared = PreparedDataset.from_data(content["setup"])
    has_same_width = len(prepared.encoder.names) == dataset.frame.shape[1]
    if not has_same_width or stored["target"] != compute_fingerprint(dataset.raw_y):
        return None
    return prepared, prepared.encode_table(dataset)


def restore_trials(context: FitContext, budget: Budget, directory: RunDirectory) -> None:
    """Restore the finished trials and their candidates, and charge their time to `budget`.

    Failed trials are run again, as is every trial from the first whose candidate file is missing.
    """
    records, restored = directory.records.select_records("trial"), []
    for record in records:
        if record["state"] == "failed":
            continue
        if (candidates := _load_candidates(record, context)) is None:
            break
        for candidate in candidates:
            context.cache.add_candidate(candidate)
        context.feature_search.restore_rounds((record.get("details") or {}).get(ROUNDS_KEY, []))
        restored.append(record)
    if len(restored) < len(records):
        for record in ({"kind": "restart"}, *restored):
            directory.append_record(record)
    resume_search(context.search, directory, budget)
    budget.charge_seconds(compute_finishing_seconds(directory.records))
    states = (x["state"] for record in records for x in (record, *_list_candidate_records(record)))
    if budget.time_limit and "failed" in states:
        # The other learners used up the time of those that failed.
        deficit = budget.elapsed_seconds - (1 - _RETRY_FRACTION) * budget.time_limit
        budget.refund_seconds(max(deficit, 0))


def compute_finishing_seconds(records: RunRecords) -> float:
    """Return the time that a finished run spent after its last trial, such as on the final fits."""
    trials, summaries = records.select_records("trial"), records.select_records("summary")
    ends = (x["seconds"] for x in summaries if x.get("trials") == len(trials))
    last_trial_end = max((trial["elapsed"] for trial in trials), default=math.inf)
    return float(max(next(ends, 0.0) - last_trial_end, 0.0))


def _list_candidate_records(trial: dict[str, Any]) -> list[dict[str, Any]]:
    return [record for key, record in (trial.get("details") or {}).items() if key != ROUNDS_KEY]


def _load_candidates(trial: dict[str, Any], context: FitContext) -> list[Candidate] | None:
    """Return the candidates that the trial added, in order; None if a file is missing."""
    # The journal has only descriptions of a custom learner's values; a refit needs the objects.
    stack = decode_stack(context.search.space.decode_genomes(np.array([trial["genome"]]))[0])
    live = {x.genome_key: x for x in stack + [x.config for x in context.cache.list_completed()]}
    candidates = []
    for record in _list_candidate_records(trial):
        config = CandidateConfig.from_data(record["setting"])
        config = replace(config, params=live.get(config.genome_key, config).params)
        if record["state"] == "complete":
            if (candidate := context.store.load_candidate(config)) is None:
                return None
            candidates.append(candidate)
        elif record["state"] != "failed":
            candidates.append(Candidate.from_record(config, record))
    return candidates


def find_better_saved_model(
    context: FitContext, summary: dict[str, Any], directory: RunDirectory
) -> dict[str, Any] | None:
    """Return the saved model's content if it has candidates that this run lacks, and is better."""
    if directory.path is None or not (directory.path / MODEL_FILENAME).is_file():
        return None
    try:
        content = read_archive(directory.path / MODEL_FILENAME)
    except EvofitError:  # corrupt, so there is nothing to lose
        return None
    saved = RunRecords(**content["records"]).get_latest_record("summary")
    metric = context.request.metric
    keys = {candidate.config.key for candidate in context.cache.list_completed()}
    count = sum(row["repeats"] for row in saved["leaderboard"][1:])
    is_covered = len(keys) >= count and keys.issuperset(saved.get("members") or ())
    is_covered &= saved["rows"] == summary["rows"]
    if is_covered or content["params"].get("max_predict_ms") != summary["max_predict_ms"]:
        return None
    old, new = saved["search_score"], summary["search_score"]
    if saved["rows"] < summary["rows"] and "score_interval" in saved:
        # It was scored on other and fewer rows, so its lead may be noise.
        old, new = max(saved["score_interval"], key=metric.convert_to_loss), summary["score"]
    gain = metric.convert_to_loss(new) - metric.convert_to_loss(old)
    return content if gain > _MIN_RELATIVE_GAIN * metric.compute_regret(old) else None
