"""Candidates that are fitted once, to all targets, and then offered to each target's ensemble."""

from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from evofit.automl.candidate import Candidate
from evofit.automl.candidate_cache import CandidateCache, CandidateStore
from evofit.automl.genome import CandidateConfig, list_portfolio, make_gene_block
from evofit.automl.jobs import DEFAULT_FOLD_SECONDS, FoldJob, FoldResult
from evofit.automl.multioutput import joint
from evofit.automl.multioutput.dataset import RestrictedPlan
from evofit.automl.multioutput.joint import JOINT_FORMS, Readout
from evofit.automl.scheduler import TIMEOUT_FRACTION, CandidateFit, CandidateScheduler
from evofit.automl.template import SHARED_PARAM, RefitPlan
from evofit.automl.time_allocation import is_affordable
from evofit.automl.worker_dataset import WorkerDataset
from evofit.learners import get_builtin_learners
from evofit.model_selection.temporal import list_distant_rows
from evofit.parallel import Pool, TaskFailure
from evofit.parallel.interrupts import InterruptHandler
from evofit.search.budget import Budget
from evofit.storage import RunDirectory
from evofit.utils.arrays import Array

SHARED_RECORD_KIND = "shared member"
OVERRUN_FACTOR = 1.3  # by which a candidate that has started may overrun the time for all
_MAX_CANDIDATE_FRACTION = 0.3  # of the time for all
_RESULT_KEYS = (
    "model",
    "out_of_fold",
    "best_step",
    "seconds",
    "predict_ms",
    "cut_short",
    "distant",
)


@dataclass
class SharedCandidate:
    """`results` has each fold's, and then the refit's if the plan needs one.

    With an `axis`, it was fitted to the codes' projection on that axis.
    """

    config: CandidateConfig
    axis: Array | None
    results: list[FoldResult] = field(default_factory=list)
    planned_seconds: float = DEFAULT_FOLD_SECONDS

    def extract_candidate(
        self, cache: CandidateCache, decoders: dict[int, Readout], index: int
    ) -> Candidate:
        """Return the part of target `index`. The cost is divided among the targets."""
        decoder = decoders[index]
        plan, form, mask = cache.plan, JOINT_FORMS[self.config.learner], cache.selection_mask
        assert isinstance(plan, RestrictedPlan)
        parent, indices = plan.parent, plan.indices
        if self.axis is not None:
            decoder = decoder._replace(coefficients=self.axis[None] @ decoder.coefficients)
        codes = [
            result.out_of_fold[np.isin(plan.parent.get_fold_indices(fold)[1], plan.indices)]
            for fold, result in enumerate(self.results[: plan.fold_count])
        ]
        y, weights = cache.y[mask], cache.weights[mask]
        if form.is_averaging:
            readout = joint.make_mean_readout(decoder, cache.objective, y, weights)
        else:
            merged = np.zeros((len(plan.indices), len(decoder.coefficients)), np.float32)
            for fold, predicted in enumerate(codes):
                merged[plan.get_fold_indices(fold)[1]] = predicted
            selected = merged[cache.rows[mask]]
            readout = joint.fit_calibrated_readout(decoder, cache.objective, selected, y, weights)

        def extract_distant(result: FoldResult) -> Array | None:
            if result.distant_predictions is None:
                return None
            is_kept = np.isin(list_distant_rows(parent), indices)
            return readout(result.distant_predictions[is_kept])

        def extract_model(result: FoldResult) -> dict[str, Any]:
            return result.model | {"learner": form.extract_state(result.model["learner"], readout)}

        results = {
            fold: result._replace(
                model=extract_model(result),
                out_of_fold=readout(codes[fold]),
                seconds=result.seconds / len(decoders),
                distant_predictions=extract_distant(result),
            )
            for fold, result in enumerate(self.results[: plan.fold_count])
        }
        config = replace(self.config, params=self.config.params | {SHARED_PARAM: True})
        candidate = cache.assemble_candidate(config, results, self.planned_seconds)
        models = [extract_model(self.results[-1])] if plan.needs_refit else candidate.models
        return replace(candidate, refit=None, reproducible=False, models=models)


class SharedCandidateTrainer:
    """Fits the portfolio of the learners that have a joint form, while the budget lasts.

    Args:
        axis: the principal axis of the codes, if they have one.
        rows_id: a fingerprint of the rows and folds, which a stored candidate must match.
        refit: if set, its shared members are fitted instead of the portfolio.
    """

    def __init__(
        self,
        data: WorkerDataset,
        axis: Array | None,
        directory: RunDirectory,
        rows_id: str,
        refit: RefitPlan | None,
    ) -> None:
        self._data, self._axis, self._directory = data, axis, directory
        self._store = CandidateStore(directory, rows_id, ())
        learners = {
            name: learner
            for name, learner in data.learners.items()
            if name in JOINT_FORMS
            and not data.constraints  # a readout mixes the outputs with weights of either sign
            and learner is get_builtin_learners()[name]
            and (axis is not None or not JOINT_FORMS[name].is_single_output)
        }
        blocks = {name: make_gene_block(learner, data.shape) for name, learner in learners.items()}
        for block in blocks.values():
            for gene in ("prep.start", "prep.trend"):  # a model before the learner is not extracted
                block.pop(gene, None)
        configs = [] if refit else list_portfolio(learners, blocks, data.shape)
        # Those of a resumed run come first, since the portfolio may have changed.
        records = directory.records.select_records(SHARED_RECORD_KIND)
        stored = [CandidateConfig.from_data(record["setting"]) for record in records]
        configs = [config for config in stored if config.learner in learners] + configs
        self._candidates = {config.key: self._load_candidate(config) for config in configs}
        for config, seconds in refit.list_shared_configs() if refit else ():
            if config.learner in learners:
                self._candidates[config.key] = replace(
                    self._load_candidate(config), planned_seconds=seconds
                )
        self.failures: dict[str, str] = {}

    def list_completed(self) -> list[SharedCandidate]:
        return [candidate for candidate in self._candidates.values() if candidate.results]

    def fit_candidates(
        self, workers: Pool, budget: Budget, interrupts: InterruptHandler, *, measure_latency: bool
    ) -> None:
        """`budget` is for these candidates alone."""
        plan, limit = self._data.plan, budget.time_limit
        overrun = replace(budget, time_limit=limit and OVERRUN_FACTOR * limit)
        count = plan.fold_count
        scheduler = CandidateScheduler(workers, overrun, count, measure_latency=measure_latency)
        queue = deque(x for x in [*self._candidates.values()][: budget.max_trials] if not x.results)
        waves = max((plan.fold_count + plan.needs_refit) / workers.worker_count, 1)

        def finish_fit(fit: CandidateFit, refit: FoldResult | TaskFailure | None = None) -> None:
            if failure := refit if isinstance(refit, TaskFailure) else fit.failure:
                self.failures.setdefault(fit.config.learner, failure.message)
                return
            results = [fit.results[fold] for fold in range(plan.fold_count)]
            refits = [refit] if isinstance(refit, FoldResult) else []
            if refits or not plan.needs_refit:
                self._save_candidate(fit.config, results + refits, budget)
                return
            # Time in proportion to the rows gives the refit the same learning schedule.
            seconds = fit.planned_seconds * len(plan.strata) / self._data.shape.row_count
            timeout = TIMEOUT_FRACTION * overrun.remaining_seconds
            split, step = plan.make_refit_split(), results[-1].best_step
            job = FoldJob(fit.config, split, seconds, timeout, step)
            scheduler.enqueue_job(job, partial(finish_fit, fit))

        while (queue or scheduler.has_work) and overrun.remaining_seconds > 0:
            if interrupts.stop_reason:
                break
            scheduler.dispatch_jobs()
            if not (queue and workers.has_capacity()):
                scheduler.collect_results()
                continue
            # A candidate's time is planned only once a worker is free for it.
            candidate = queue.popleft()
            config, seconds = candidate.config, candidate.planned_seconds
            if limit is not None:
                seconds = min(_MAX_CANDIDATE_FRACTION * limit, budget.remaining_seconds) / waves
            if is_affordable(self._data, config, seconds):
                candidate.planned_seconds = seconds
                scheduler.enqueue_fit(CandidateFit(config, seconds, finish_fit))

    def _save_candidate(
        self, config: CandidateConfig, results: list[FoldResult], budget: Budget
    ) -> None:
        candidate = self._candidates[config.key]
        candidate.results = results
        records = [dict(zip(_RESULT_KEYS, result, strict=True)) for result in results]
        self._store.save_content(config, {"axis": candidate.axis, "results": records})
        record = {"setting": config.to_data(), "elapsed": budget.elapsed_seconds}
        self._directory.append_record({"kind": SHARED_RECORD_KIND, **record})

    def _load_candidate(self, config: CandidateConfig) -> SharedCandidate:
        if (content := self._store.load_content(config)) is None:
            is_single_output = JOINT_FORMS[config.learner].is_single_output
            return SharedCandidate(config, self._axis if is_single_output else None)
        results = [FoldResult(*(x.get(key) for key in _RESULT_KEYS)) for x in content["results"]]
        return SharedCandidate(config, content["axis"], results)
