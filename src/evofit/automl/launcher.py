"""Turn a configuration into a cached candidate: load it, skip it, or probe, race and fit it."""

import math
from collections.abc import Callable
from functools import partial

from evofit.automl.candidate import Candidate
from evofit.automl.context import FitContext
from evofit.automl.genome import CandidateConfig
from evofit.automl.racing import Prober, ProbeResult, list_checkpoints
from evofit.automl.scheduler import CandidateFit, CandidateScheduler, Race
from evofit.automl.time_allocation import TimeAllocator
from evofit.parallel import TaskFailure

type Review = Callable[[Candidate], Candidate]


class CandidateLauncher:
    """`skip_count` is the number of consecutive candidates skipped for lack of time."""

    def __init__(
        self, context: FitContext, scheduler: CandidateScheduler, allocator: TimeAllocator
    ) -> None:
        self._cache, self._store = context.cache, context.store
        self.scheduler, self._allocator = scheduler, allocator
        self._prober = Prober(context.cache, scheduler, allocator.max_fold_seconds)
        self.failures: dict[str, TaskFailure] = {}
        self.skip_count = 0

    def list_running(self) -> list[CandidateConfig]:
        probed = [probe.config for probe in self._prober.running.values()]
        return [fit.config for fit in self.scheduler.fits.values()] + probed

    def is_launched(self, config: CandidateConfig) -> bool:
        is_running = config.key in self.scheduler.fits or config.key in self._prober.running
        return is_running or config.key in self._cache.candidates

    def launch_candidate(
        self,
        config: CandidateConfig,
        race: Race | None = None,
        review: Review | None = None,
        *,
        should_probe: bool = False,
    ) -> None:
        """`review` may replace the candidate before it is cached. Such a fit jumps the queue."""
        if candidate := self._store.load_candidate(config):
            self.add_candidate(candidate, review)
            return
        should_probe = should_probe and self._plan_seconds(config, review) is not None
        on_probe = partial(self._finish_probe, config, race)
        if not (should_probe and self._prober.start_probe(config, on_probe)):
            self._start_fit(config, race, review)

    def add_candidate(self, candidate: Candidate, review: Review | None = None) -> None:
        self._cache.add_candidate(review(candidate) if review else candidate)
        self._allocator.update_reservation()

    def _plan_seconds(self, config: CandidateConfig, review: Review | None) -> float | None:
        queued_seconds = 0.0 if review else self.scheduler.queued_seconds
        return self._allocator.plan_fold_seconds(config, queued_seconds)

    def _start_fit(
        self,
        config: CandidateConfig,
        race: Race | None,
        review: Review | None = None,
        contribution: float = math.nan,
    ) -> None:
        if (seconds := self._plan_seconds(config, review)) is None:
            self.add_candidate(Candidate(config, "skipped"), review)
            self.skip_count += 1
            return
        self.skip_count = 0
        fit = CandidateFit(config, seconds, partial(self._finish_fit, review, contribution))
        if race:
            fit.race, fit.checkpoints = race, list_checkpoints(self._cache.plan)
        self.scheduler.enqueue_fit(fit, is_urgent=review is not None)

    def _finish_probe(self, config: CandidateConfig, race: Race | None, probe: ProbeResult) -> None:
        if probe.is_promoted:
            self._start_fit(config, race, contribution=probe.contribution)
            return
        self.skip_count = 0
        self.add_candidate(
            Candidate(config, "dropped", math.inf, probe.seconds, contribution=probe.contribution)
        )

    def _finish_fit(self, review: Review | None, contribution: float, fit: CandidateFit) -> None:
        """`contribution` is that of the candidate's probe, or NaN."""
        config, race = fit.config, fit.race_result
        if fit.failure:
            self.failures[config.key] = fit.failure
            candidate = Candidate(config, "failed", error=fit.failure.message)
        elif race.is_dropped:
            seconds = sum(result.seconds for result in fit.results.values())
            candidate = Candidate(config, "dropped", race.loss, seconds)
        else:
            candidate = self._cache.assemble_candidate(config, fit.results, fit.planned_seconds)
        candidate.contribution = race.contribution if math.isnan(contribution) else contribution
        if candidate.state == "complete":
            self._store.save_candidate(candidate)
        self.add_candidate(candidate, review)
