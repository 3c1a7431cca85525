"""One run for several targets: first the shared candidates, then an ordinary fit for each."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from evofit.automl.checkpoint import (
    AUTOML_JOB,
    compute_finishing_seconds,
    describe_related_tables,
    open_run,
)
from evofit.automl.config import AutoMLConfig, FitRequest
from evofit.automl.context import FitContext, make_metric_evaluator, make_worker_dataset
from evofit.automl.multioutput import joint
from evofit.automl.multioutput.dataset import (
    MultiOutputDataset,
    find_labeled_indices,
    make_target_view,
)
from evofit.automl.multioutput.shared_candidates import (
    OVERRUN_FACTOR,
    SHARED_RECORD_KIND,
    SharedCandidateTrainer,
)
from evofit.automl.multioutput.summary import build_multioutput_summary, format_target_directory
from evofit.automl.multioutput.targets import Target, set_positive_classes
from evofit.automl.multioutput.warm_start import WarmStartHistory
from evofit.automl.multioutput.workers import JOINT, PRINCIPAL, JobRouter, SharedWorkers, strip_rows
from evofit.automl.prepared_dataset import PreparedDataset
from evofit.automl.template import RefitPlan
from evofit.automl.time_allocation import allows_search
from evofit.automl.trainer import AutoMLTrainer, SignalHandler, open_worker_pool
from evofit.ensemble.model import Model
from evofit.ensemble.multioutput import prefix_target_errors
from evofit.objectives.losses import SquaredError
from evofit.objectives.metrics import Metric
from evofit.search.budget import Budget, show_progress
from evofit.storage import RunDirectory, RunRecords, compute_fingerprint, read_run
from evofit.storage.run_directory import HEADER_FILENAME
from evofit.tables.encoded import EncodedTable
from evofit.utils.arrays import Array
from evofit.utils.concurrency import limit_blas_threads

# Receives each target's model and records when it is fitted, and its directory if it has one.
type TargetCallback = Callable[[Model, RunRecords, Path | None], None]

_MAX_SHARED_FRACTION = 0.6  # of the time; boosters and each target's own genes need the rest
_MAX_PRELOAD_FRACTION = 0.5  # of the remaining time
_MIN_TARGET_SECONDS = 0.05  # to select an ensemble, even with no search
_SAVE_SECONDS = 0.015  # per target and file: its own, and the one for all
_MAX_TRIALS_PER_SECOND = 20  # more than any search runs; even queueing a trial takes time
_SHORT_TARGET_SECONDS = 8.0  # with less, boosters must raise their learning rate on a small table
_MAX_TIME_MULTIPLIER = 2.5  # one candidate may then take about half of a target's time


class MultiOutputTrainer:
    """`budget` is for all targets together. Every target is validated before any is fitted."""

    def __init__(
        self,
        config: AutoMLConfig,
        targets: list[Target],
        budget: Budget,
        directory: RunDirectory,
        refit: RefitPlan | None = None,
    ) -> None:
        if refit is None:
            targets = set_positive_classes(targets, config.pos_label, directory.stored_settings)
        for index, (name, dataset) in enumerate(targets):
            with prefix_target_errors(name):
                targets[index] = Target(name, dataset.set_exposure(config.exposure_column))
        self._config, self._targets = config, targets
        self._budget, self._directory = budget, directory
        metrics = [Metric.resolve(config.metric, len(x.dataset.classes)) for x in targets]
        pooled = MultiOutputDataset.from_targets(targets, metrics[0].name)
        # A splitter is called once, with the targets side by side.
        wide = replace(pooled, raw_y=np.column_stack([x.dataset.raw_y for x in targets]))
        shared_config = replace(config, metric=None, pos_label=None)
        request = FitRequest.resolve(shared_config, wide, directory.stored_settings, refit)
        self._shared = open_run(replace(request, dataset=pooled), budget, directory)
        limit_ms = config.max_predict_ms and config.max_predict_ms / len(targets)
        own_config = replace(request.config, max_predict_ms=limit_ms, verbose=0)
        self._requests = [
            replace(
                request,
                config=own_config,
                dataset=target.dataset,
                metric=metric,
                refit=refit and refit.select_target(index),
            )
            for index, (target, metric) in enumerate(zip(targets, metrics, strict=True))
        ]
        self._views: dict[int, PreparedDataset] = {}  # of the targets that use the shared folds
        router, self._decoders, self._axis = self._build_router()
        rows, plan = self._shared.prepared.rows, self._shared.prepared.plan
        rows_id = compute_fingerprint(rows, plan.oof_indices, plan.holdout_mask)
        self._candidates = SharedCandidateTrainer(
            router.joint, self._axis, directory, rows_id, refit
        )
        self._workers = SharedWorkers(partial(open_worker_pool, self._shared, budget, router))
        self._interrupts = SignalHandler()
        self._save_seconds = _SAVE_SECONDS * (directory.path is not None)
        self._summaries: list[dict[str, Any]] = []

    def train_models(self, on_fitted: TargetCallback) -> None:
        """The summary of all targets is appended to the directory's records."""
        budget, count, records = self._budget, len(self._targets), self._directory.records
        budget.reserve_seconds(min(self._save_seconds * count, 0.2 * (budget.time_limit or 0)))
        spent = [self._read_spent_seconds(index) for index in range(count)]
        shared = max((x["elapsed"] for x in records.select_records(SHARED_RECORD_KIND)), default=0)
        budget.charge_seconds(shared + sum(spent))

        def format_status() -> str:
            done, shared_count = len(self._summaries), len(self._candidates.list_completed())
            return f"{shared_count} shared candidates, {done} of {count} targets done"

        bar = replace(budget, max_trials=budget.max_trials and count)
        progress = show_progress(self._config.verbose, bar, self._summaries.__len__, format_status)
        try:
            with self._interrupts, limit_blas_threads(), progress:
                self._fit_shared_candidates(budget.start_time + sum(spent))
                self._fit_targets(spent, on_fitted)
        finally:
            self._workers.stop_workers()
        names = [target.name for target in self._targets]
        summary = build_multioutput_summary(names, self._summaries, self._candidates.failures)
        seconds = budget.elapsed_seconds - shared - sum(spent)
        if seconds > 1.1 * (budget.time_limit or math.inf) + 1:
            summary["problems"].append(
                f"The fit took {seconds:.0f} s, because each of the {count} targets needs a model "
                "and a score even with no search. Increase time_budget."
            )
        self._directory.append_record(summary | {"seconds": budget.elapsed_seconds})

    def _build_router(self) -> tuple[JobRouter, dict[int, joint.Readout], Array | None]:
        """Return the workers' data, each target's decoder, and the principal axis of the codes."""
        shared, targets = self._shared, {}
        for index, request in enumerate(self._requests):
            dataset, learners = request.dataset, shared.worker_dataset.learners
            with prefix_target_errors(self._targets[index].name):
                if view := make_target_view(dataset, shared.prepared, request.metric):
                    data = make_worker_dataset(request, view, self._select_table(index), learners)
                    make_metric_evaluator(request, view)
                    self._views[index] = view
                    indices = find_labeled_indices(dataset, shared.prepared.rows)
                    targets[index] = strip_rows(data), indices
        codes, readouts = joint.encode_targets(list(targets.values()), len(shared.table))
        decoders = dict(zip(targets, readouts, strict=True))
        # Text components depend on the target, so shared candidates read word indicators instead.
        data = replace(shared.worker_dataset, y=codes, objective=joint.JointSquaredError())
        data.feature_specs, data.text_projections = shared.prepared.encoder.feature_specs, []
        if (axis := joint.find_principal_axis(codes) if len(targets) > 1 else None) is not None:
            principal = replace(strip_rows(data), y=codes @ axis, objective=SquaredError())
            targets[PRINCIPAL] = principal, np.arange(len(codes))
        return JobRouter(data, targets), decoders, axis

    def _select_table(self, index: int) -> EncodedTable:
        table = self._shared.table
        indices = find_labeled_indices(self._targets[index].dataset, self._shared.prepared.rows)
        return table if len(indices) == len(table) else table[indices]

    def _get_target_path(self, index: int) -> Path | None:
        path = self._directory.path
        return path and path / format_target_directory(index, self._targets[index].name)

    def _read_spent_seconds(self, index: int) -> float:
        """Return the seconds that earlier calls spent on a target, or 0 if it must restart."""
        path = self._get_target_path(index)
        if path is None or not (path / HEADER_FILENAME).exists():
            return 0.0
        records = read_run(path)
        sampling = self._directory.records.settings["plan"]
        if index in self._views and records.settings["plan"] != sampling:
            return 0.0
        seconds = max((x["elapsed"] for x in records.select_records("trial")), default=0.0)
        return float(seconds + compute_finishing_seconds(records))

    def _fit_shared_candidates(self, start_time: float) -> None:
        """Their time grows with the number and the similarity of the targets that they serve."""
        budget, view_count, count = self._budget, len(self._views), len(self._targets)
        own = Budget(budget.max_trials, start_time=start_time)
        if budget.time_limit is not None:
            value = 1 - max(view_count, 1) ** -0.5 if self._axis is None else 1
            seconds = min(value, _MAX_SHARED_FRACTION) * view_count / count * budget.time_limit
            remaining = budget.remaining_seconds
            spare = max(
                remaining - (_MIN_TARGET_SECONDS + self._save_seconds) * count, remaining / 10
            )
            seconds = min(seconds, (own.elapsed_seconds + spare) / OVERRUN_FACTOR)
            own = replace(own, time_limit=max(seconds, 1e-3))
        if view_count > 1 and self._shared.table.values.size:
            workers, timed = self._workers.select_target(JOINT), bool(self._config.max_predict_ms)
            self._candidates.fit_candidates(workers, own, self._interrupts, measure_latency=timed)
        if view_count and budget.time_limit and allows_search(budget.remaining_seconds / count):
            timeout = _MAX_PRELOAD_FRACTION * budget.remaining_seconds
            self._workers.preload_libraries(timeout, self._interrupts)

    def _fit_targets(self, spent: list[float], on_fitted: TargetCallback) -> None:
        total, overruns = self._budget, [0.0]
        completed = self._candidates.list_completed()
        history = WarmStartHistory([x.config for x in completed if x.axis is None])
        for index, target in enumerate(self._targets):
            seconds = None
            if total.time_limit is not None:
                remaining = total.remaining_seconds - float(np.mean(overruns)) * len(spent[index:])
                seconds = max(compute_target_time_limit(spent[index:], remaining), 1e-3)
            budget, path = Budget(total.max_trials, seconds), self._get_target_path(index)
            with prefix_target_errors(target.name), RunDirectory(path, AUTOML_JOB) as directory:
                trainer = self._make_trainer(index, budget, directory, history)
                on_fitted(trainer.train_model(), directory.records, path)
            if index in self._views and trainer.context.portfolio_size:
                history.record_fit(trainer.context)
            self._summaries.append(directory.records.get_latest_record("summary"))
            overruns.append(max(budget.elapsed_seconds - max(seconds or 0, spent[index]), 0))

    def _make_trainer(
        self, index: int, budget: Budget, directory: RunDirectory, history: WarmStartHistory
    ) -> AutoMLTrainer:
        request, limit = self._requests[index], budget.time_limit
        if index not in self._views:  # it has its own rows, folds and workers
            context = open_run(request, budget, directory)
            open_workers = partial(open_worker_pool, context, budget)
            return AutoMLTrainer(context, budget, directory, self._interrupts, open_workers)
        max_count = math.ceil(_MAX_TRIALS_PER_SECOND * limit) if limit else budget.max_trials
        max_count = max_count if allows_search(limit) else 0
        context = FitContext.build(
            request,
            self._views[index],
            self._select_table(index),
            self._shared.worker_dataset.learners,
            directory,
            stored_space=directory.stored_settings.get("space"),
            rank_portfolio=partial(history.rank_portfolio, max_count),
            suggested_features=history.suggest_features(),
        )
        if context.table is self._shared.table:
            context = replace(context, histogram_cache=self._shared.histogram_cache)
        _begin_target_run(context, self._directory.records.settings, directory)
        for shared in (completed := self._candidates.list_completed()):
            candidate = shared.extract_candidate(context.cache, self._decoders, index)
            context.cache.add_candidate(candidate)
        # Shared candidates supply the diversity, so a short search should fit few, good ones.
        multiplier = max(_SHORT_TARGET_SECONDS / limit, 1.0) if limit and completed else 1.0
        multiplier = min(multiplier, _MAX_TIME_MULTIPLIER)
        open_workers = partial(self._workers.select_target, index)
        return AutoMLTrainer(context, budget, directory, self._interrupts, open_workers, multiplier)


def _begin_target_run(context: FitContext, shared: dict[str, Any], directory: RunDirectory) -> None:
    """`shared` is the settings of the run for all targets."""
    settings = {key: shared.get(key) for key in ("columns", "data", "plan")}
    settings |= context.dataset.compute_identity() | {"metric": context.request.metric.name}
    settings |= context.search.get_settings() | describe_related_tables(context.dataset)
    stored = directory.stored_settings
    has_more_rows = stored and stored["plan"] != settings["plan"]
    directory.begin_run(stored if has_more_rows else settings)
    if has_more_rows:
        directory.append_record({"kind": "restart"})
        directory.replace_settings(settings)


def compute_target_time_limit(elapsed_seconds: list[float], remaining_seconds: float) -> float:
    """Return the total seconds per target under max-min fair allocation (water-filling)."""
    totals = remaining_seconds + np.cumsum(sorted(elapsed_seconds))
    return float(np.min(totals / np.arange(1, len(totals) + 1)))
