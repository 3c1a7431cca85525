"""Dispatch jobs to a pool of workers, and route each result to its callback."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from evofit.automl.genome import CandidateConfig
from evofit.automl.jobs import FoldJob, FoldResult
from evofit.automl.worker_dataset import Job
from evofit.parallel import Pool, TaskFailure
from evofit.search.budget import Budget

type Callback = Callable[[Any], None]
type Race = Callable[[CandidateConfig, dict[int, FoldResult]], RaceResult]

TIMEOUT_FRACTION = 0.85  # of the remaining time


class RaceResult(NamedTuple):
    """The decision after a candidate's first folds. `loss` estimates its loss on all folds."""

    is_dropped: bool
    loss: float = math.inf
    contribution: float = math.nan


@dataclass(eq=False)
class CandidateFit:
    """A candidate in progress. It ends with a `failure`, a lost race, or all `results`.

    `race` decides after each number of folds in `checkpoints`, and no later fold runs before then.
    """

    config: CandidateConfig
    planned_seconds: float
    on_finish: Callable[[CandidateFit], None]
    race: Race | None = None
    checkpoints: tuple[int, ...] = ()
    submitted_count: int = 0
    results: dict[int, FoldResult] = field(default_factory=dict)
    failure: TaskFailure | None = None
    race_result: RaceResult = RaceResult(is_dropped=False)  # noqa: RUF009


class CandidateScheduler:
    """Runs single jobs first, and then the folds of `fits` in order.

    Results of jobs that another scheduler left running on `workers` are discarded.
    """

    def __init__(
        self, workers: Pool, budget: Budget, fold_count: int, *, measure_latency: bool = False
    ) -> None:
        self.workers, self.budget = workers, budget
        self._fold_count, self._measure_latency = fold_count, measure_latency
        self.fits: dict[str, CandidateFit] = {}
        self._jobs: deque[tuple[Job, Callback]] = deque()
        self._running: set[Callback] = set()

    @property
    def queued_seconds(self) -> float:
        """The planned time of the folds that have not been submitted."""
        fits = self.fits.values()
        return sum(fit.planned_seconds * (self._fold_count - fit.submitted_count) for fit in fits)

    @property
    def has_work(self) -> bool:
        return bool(self.fits or self._jobs or self._running)

    def enqueue_job(self, job: Job, on_result: Callback) -> None:
        self._jobs.append((job, on_result))

    def enqueue_fit(self, fit: CandidateFit, *, is_urgent: bool = False) -> None:
        entry = {fit.config.key: fit}
        self.fits = entry | self.fits if is_urgent else self.fits | entry

    def dispatch_jobs(self) -> None:
        """Fill the idle workers."""
        workers = self.workers
        while self._jobs and workers.has_capacity():
            self._submit_job(*self._jobs.popleft())
        for fit in self.fits.values():
            end = fit.checkpoints[0] if fit.checkpoints else self._fold_count
            while (fold := fit.submitted_count) < end and workers.has_capacity():
                wave_count = math.ceil((self._fold_count - fold) / workers.worker_count)
                timeout = TIMEOUT_FRACTION * self.budget.remaining_seconds / wave_count
                is_timed = self._measure_latency and fold == 0
                job = FoldJob(fit.config, fold, fit.planned_seconds, timeout, None, is_timed)
                fit.submitted_count += 1
                self._submit_job(job, partial(self._receive_fold, fit, fold))

    def collect_results(self) -> None:
        """Wait briefly for results, and run their callbacks."""
        for callback, result in self.workers.collect_results():
            if callback in self._running:
                self._running.remove(callback)
                callback(result)

    def _submit_job(self, job: Job, callback: Callback) -> None:
        self._running.add(callback)
        self.workers.submit_task(callback, job)

    def _receive_fold(self, fit: CandidateFit, fold: int, result: FoldResult | TaskFailure) -> None:
        if fit.failure:
            return
        if isinstance(result, TaskFailure):
            fit.failure = result
        else:
            fit.results[fold] = result
            if fit.race and fit.checkpoints[:1] == (len(fit.results),):
                fit.race_result, fit.checkpoints = (
                    fit.race(fit.config, fit.results),
                    fit.checkpoints[1:],
                )
        if fit.failure or fit.race_result.is_dropped or len(fit.results) == self._fold_count:
            del self.fits[fit.config.key]
            fit.on_finish(fit)
