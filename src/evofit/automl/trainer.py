"""One AutoML fit: search for candidates, select an ensemble, refit it and build the model."""

import math
import timeit
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from evofit.automl.checkpoint import find_better_saved_model, open_run, restore_trials
from evofit.automl.config import FitRequest
from evofit.automl.context import MS_PER_FEATURE, FitContext
from evofit.automl.diagnostics import OutOfFoldDiagnostics, build_fit_summary
from evofit.automl.final_fits import run_final_fits
from evofit.automl.genome import decode_stack, make_default_config
from evofit.automl.jobs import FoldJob
from evofit.automl.launcher import CandidateLauncher
from evofit.automl.refit import describe_refit, list_member_specs, refit_members
from evofit.automl.scheduler import CandidateScheduler
from evofit.automl.selection import EnsembleSelection, select_ensemble
from evofit.automl.stack_evaluator import StackEvaluator
from evofit.automl.time_allocation import TimeAllocator, allows_search
from evofit.automl.totals import convert_to_totals, describe_exposure
from evofit.ensemble.additive import merge_additive_members
from evofit.ensemble.model import Model
from evofit.ensemble.unknown_levels import UnknownLevelMarginalizer
from evofit.learners import get_builtin_learners
from evofit.model_selection.duplicates import find_repeated_identifier
from evofit.parallel import Pool, open_pool
from evofit.parallel.interrupts import InterruptHandler
from evofit.search.budget import Budget, show_progress
from evofit.search.loop import run_search
from evofit.storage import RunDirectory, RunRecords
from evofit.utils.concurrency import limit_blas_threads

_MAX_INLINE_CELLS = 5000  # with fewer, starting workers takes longer than the work
_MAX_SHORT_FIT_SECONDS, _MAX_SHORT_FIT_CELLS = 20, 5_000_000  # fewer with many classes
_SAVED_MODEL_KEPT = (
    "The run directory's earlier model is better than what this call could rebuild, so it was "
    "kept. A larger budget may beat it."
)


class SignalHandler(InterruptHandler):
    """It sets no alarm. A job either watches the clock or runs in a process that can be killed."""

    def set_alarm(self, seconds: float) -> None:
        """An alarm could also interrupt an import or a compilation, and break later calls."""


def train_model(request: FitRequest, budget: Budget, directory: RunDirectory) -> Model:
    """Fit one target. The summary is appended to `directory.records`."""
    context = open_run(request, budget, directory)
    open_workers = partial(open_worker_pool, context, budget)
    with SignalHandler() as interrupts:
        return AutoMLTrainer(context, budget, directory, interrupts, open_workers).train_model()


def open_worker_pool(
    context: FitContext, budget: Budget, run_job: Callable[[Any], Any] | None = None
) -> Pool:
    """The workers call `run_job`, which defaults to the context's `worker_dataset`."""
    config, is_timed = context.config, budget.time_limit is not None
    is_large = context.table.values.size > _MAX_INLINE_CELLS
    return open_pool(
        run_job or context.worker_dataset,
        worker_count=config.worker_count if is_timed or is_large else 1,
        executor=config.executor,
        timeout=config.trial_timeout,
        force_subprocess=is_timed and not _is_short_fit(context, budget),
        max_retries=1,
    )


def _is_short_fit(context: FitContext, budget: Budget) -> bool:
    """Test whether a worker's start would cost more than the ability to kill it is worth.

    The default learners watch the clock, and on such a table no step of theirs takes long.
    """
    data, builtins = context.worker_dataset, get_builtin_learners()
    return (
        (budget.time_limit or math.inf) <= _MAX_SHORT_FIT_SECONDS
        and context.table.values.size * max(data.shape.output_count / 4, 1) <= _MAX_SHORT_FIT_CELLS
        and all(x is builtins.get(name) and x.is_default for name, x in data.learners.items())
    )


@dataclass(frozen=True)
class AutoMLTrainer:
    """`time_limit_multiplier` scales the time that each candidate may take."""

    context: FitContext
    budget: Budget
    directory: RunDirectory
    interrupts: InterruptHandler
    open_workers: Callable[[], Pool]
    time_limit_multiplier: float = 1.0

    def train_model(self) -> Model:
        context, directory, data = self.context, self.directory, self.context.worker_dataset
        restore_trials(context, self.budget, directory)
        with limit_blas_threads():
            if data.rows.values.size and data.y.min() < data.y.max():
                with self.open_workers() as workers:
                    selection, facts = self._find_ensemble(workers)
            else:
                selection, facts = self._select_ensemble(), {"stop_reason": "nothing to learn from"}
            reported = convert_to_totals(context, selection)
            diagnostics = OutOfFoldDiagnostics(*reported, self.budget.time_limit)
            summary: dict[str, Any] = build_fit_summary(*reported, diagnostics, **facts) | {
                "seconds": self.budget.elapsed_seconds,
                "max_predict_ms": context.config.max_predict_ms,
                "member_specs": list_member_specs(selection, context.prepared.plan.fold_count),
            }
            summary |= describe_refit(context, selection, summary)
            summary |= describe_exposure(context, summary)
            if saved := find_better_saved_model(context, summary, directory):
                model = Model.from_data(saved["model"], context.store.trusted_types)
                problems = [*summary["problems"], _SAVED_MODEL_KEPT]
                changes = {"stopped": summary["stopped"], "problems": problems}
                summary = RunRecords(**saved["records"]).get_latest_record("summary") | changes
            else:
                model = build_model(context, selection, diagnostics)
                if exposure := context.prepared.make_exposure(context.dataset):
                    model = replace(model, objective=exposure.total_objective, exposure=exposure)
        if plan := context.request.refit:
            plan.templates[0].copy_threshold(model)
        if directory.path is None:
            directory.records.journal += context.search.result().records.journal
        directory.append_record(summary)
        return model

    def _find_ensemble(self, workers: Pool) -> tuple[EnsembleSelection, dict[str, Any]]:
        """Return the ensemble, and keyword arguments for `build_fit_summary`."""
        context, budget, identifier = self.context, self.budget, None
        if not context.prepared.plan.is_grouped:
            identifier = find_repeated_identifier(context.table.values, context.prepared.encoder)
        if plan := context.request.refit:
            selection = refit_members(context, plan, workers, self.interrupts)
            run_final_fits(context, selection, workers, budget, self.interrupts)
            return selection, {"identifier": identifier, "stop_reason": "refit"}
        allocator = TimeAllocator(context, budget, workers.worker_count, self.time_limit_multiplier)
        has_time = allows_search(budget.time_limit)
        reason = self._search_stacks(workers, allocator) if has_time else "time budget"
        facts = {"identifier": identifier, "stop_reason": reason}
        if not context.cache.list_completed():
            _fit_fallback_candidate(context)
            return self._select_ensemble(), facts | {"is_fallback": True}
        selection = self._select_ensemble()
        budget.reserve_seconds(allocator.selection_seconds / 3)  # most of that work is done
        run_final_fits(context, selection, workers, budget, self.interrupts)
        return selection, facts

    def _search_stacks(self, workers: Pool, allocator: TimeAllocator) -> str:
        """Run the search, and return the reason why it stopped."""
        context, budget, search = self.context, self.budget, self.context.search
        # Timing a prediction may first compile it, which a short budget cannot afford.
        is_long = (budget.time_limit or math.inf) >= 10
        scheduler = CandidateScheduler(
            workers,
            budget,
            context.prepared.plan.fold_count,
            measure_latency=is_long or context.config.max_predict_ms is not None,
        )
        launcher = CandidateLauncher(context, scheduler, allocator)
        evaluator, verbose = StackEvaluator(context, budget, launcher), context.config.verbose
        trials = search.trials
        with show_progress(verbose, budget, trials.__len__, lambda: f"{len(trials)} trials"):
            reason = run_search(
                search,
                evaluator,
                budget,
                self.interrupts,
                make_task=lambda trial: trial.params,
                run_directory=self.directory,
            )
        # A timed search accepts no more trials once it cannot afford any candidate.
        return "time budget" if budget.time_limit and reason == "space exhausted" else reason

    def _select_ensemble(self) -> EnsembleSelection:
        context, best = self.context, self.context.search.best_trial
        if (limit_ms := context.config.max_predict_ms) is not None:
            # A third is held back for the meta-learner and for a busier machine.
            limit_ms = max(limit_ms / 1.5 - _measure_feature_latency(context), 0)
        stack = decode_stack(best.params) if best else []
        is_thorough = allows_search(self.budget.time_limit)
        return select_ensemble(
            context.cache, stack, context.evaluator, limit_ms, compare_methods=is_thorough
        )


def build_model(
    context: FitContext, selection: EnsembleSelection, diagnostics: OutOfFoldDiagnostics
) -> Model:
    prepared, data = context.prepared, context.worker_dataset
    features = data.feature_store.fit(selection.list_features(), data.get_labels, prepared.text)
    model = Model(
        prepared.encoder,
        prepared.dtype,
        prepared.objective,
        UnknownLevelMarginalizer.fit(context.table.values, prepared.encoder.feature_specs),
        *selection.build_members(),
        selection.decision_weights,
        features,
        intervals=diagnostics.fit_intervals(),
        background=diagnostics.build_background(),
        naive=diagnostics.fit_naive(),
    )
    if data.constraints.is_additive:
        frame = context.dataset.select_rows(prepared.rows)
        return merge_additive_members(model, data.rows.values, data.sample_weights, frame)
    return model


def _measure_feature_latency(context: FitContext) -> float:
    """Return the milliseconds that one row takes before it reaches the ensemble's members."""
    dataset, encoder = context.dataset, context.prepared.encoder
    encode_row = partial(encoder.transform, dataset.frame[:1], options=dataset.parse_options)
    steps: list[Callable[[], object]] = [encode_row]
    if text := context.prepared.text:
        uncached = replace(text, training_matrices={})
        steps.append(partial(uncached.vectorize, context.table.texts[:1]))
    seconds = sum(min(timeit.repeat(step, number=1, repeat=3)) for step in steps)
    return 1000 * seconds + MS_PER_FEATURE * len(context.feature_search.features)


def _fit_fallback_candidate(context: FitContext) -> None:
    """Fit the simplest learner in this process, because no candidate finished in time."""
    name = "additive" if context.worker_dataset.constraints else "linear"
    learner, fold_count = get_builtin_learners()[name], context.prepared.plan.fold_count
    data = replace(context.worker_dataset, learners={name: learner})
    config, seconds = make_default_config(learner, data.shape), 0.2 / fold_count
    results = {k: data(FoldJob(config, k, seconds, 1.5 * seconds)) for k in range(fold_count)}
    context.cache.add_candidate(context.cache.assemble_candidate(config, results, seconds))
