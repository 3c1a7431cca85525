"""Search for candidates on the backtest, choose their weights, and refit them on all periods."""

import math
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from evofit.forecasting.backtest import Backtest
from evofit.forecasting.candidates import Candidate, fit_candidate
from evofit.forecasting.ensemble import (
    Combination,
    Ensemble,
    Support,
    clip_quantiles,
    fit_combination,
    fit_weights,
)
from evofit.forecasting.features import LOCAL_LEARNERS, Calendar
from evofit.forecasting.panel import Panel
from evofit.forecasting.portfolio import (
    NAIVE_PARAMS,
    compute_prior_weights,
    make_space,
    make_starting_points,
)
from evofit.optimizers import Algorithm
from evofit.parallel import Pool, open_pool
from evofit.parallel.interrupts import InterruptHandler
from evofit.search.ask_tell import Search
from evofit.search.budget import Budget, show_progress
from evofit.search.loop import resume_search, run_search
from evofit.search.trial import Outcome, Trial
from evofit.space import Params
from evofit.storage import RunDirectory
from evofit.utils.arrays import Array, make_rng, sample_indices
from evofit.utils.concurrency import limit_blas_threads

_MAX_SEARCH_CELLS = 1_200_000
_MAX_CANDIDATES = 10
_MIN_WEIGHT = 0.02
_MAX_REFIT_FRACTION = 0.33  # of the time budget
_MAX_FIT_FRACTION = 0.15
_NAIVE_NUMBER = -1


def sample_search_panel(panel: Panel, seed: int) -> tuple[Array, Panel]:
    """Return the indices and recent periods of as many series as a candidate can use."""
    max_length = max(30_000, 5 * panel.horizon)
    lengths = np.minimum(panel.lengths, max_length)
    # Each covariate has prefix sums of its own, which take time and memory for every cell.
    max_cells = _MAX_SEARCH_CELLS / (1 + min(len(panel.known) + len(panel.past), 30) / 6)
    max_count = max(int(max_cells / (lengths.mean() + panel.horizon)), 1)
    series = sample_indices(panel.series_count, max_count, make_rng(seed, "forecast series"))
    ends = panel.end_periods[series]
    return series, panel.select_history(series, ends - lengths[series], ends)


class FitTask(NamedTuple):
    number: int
    params: Params
    seconds: float
    is_refit: bool = False


@dataclass
class Evaluation:
    """A candidate fitted before the backtest. `forecast` is (origins, horizon, levels)."""

    number: int
    params: Params
    candidate: Candidate
    loss: float
    fit_seconds: float
    forecast: Array | None = None


@dataclass
class CandidateEvaluator:
    """The function that workers run."""

    panel: Panel
    calendar: Calendar
    seasons: list[int]
    backtest: Backtest
    support: Support
    row_count: int
    seed: int

    @cached_property
    def lower_bounds(self) -> Array:
        """One for each origin of the backtest."""
        return self.support.compute_lower_bounds(self.panel)[self.backtest.origins.series]

    @cached_property
    def _training_panel(self) -> Panel:
        series = np.flatnonzero(self.panel.lengths > self.backtest.span)
        ends = self.panel.end_periods[series] - self.backtest.span
        return self.panel.select_history(series, self.panel.first_periods[series], ends)

    def __call__(self, task: FitTask) -> Outcome:
        """Return the backtest's loss with an `Evaluation`; or, for a refit, the `Candidate`."""
        start = time.monotonic()
        with limit_blas_threads():
            candidate = fit_candidate(
                task.params,
                self.panel if task.is_refit else self._training_panel,
                self.calendar,
                self.seasons,
                row_count=self.row_count,
                rng=make_rng(self.seed, "forecast candidate", task.number - _NAIVE_NUMBER),
                seconds=task.seconds,
            )
            if task.is_refit:
                return Outcome(0.0, details=candidate)
            seconds, forecast = time.monotonic() - start, self.predict_backtest(candidate)
        loss = self.backtest.compute_loss(forecast)
        evaluation = Evaluation(task.number, task.params, candidate, loss, seconds, forecast)
        return Outcome(loss, details=evaluation)

    def predict_backtest(self, candidate: Candidate) -> Array:
        quantiles = candidate.predict_quantiles(self.panel, self.calendar, self.backtest.origins)
        return clip_quantiles(quantiles, self.lower_bounds)


class TrainingResult(NamedTuple):
    """`forecast` and `naive_forecast` are of the backtest. `selected` parallels the ensemble."""

    ensemble: Ensemble
    evaluations: list[Evaluation]
    selected: list[Evaluation]
    forecast: Array
    naive_forecast: Array
    trials: list[Trial]
    stopped: str


class ForecastTrainer:
    """Runs or resumes one search. A trial is one candidate."""

    def __init__(
        self,
        evaluator: CandidateEvaluator,
        learners: list[str],
        optimizer: str | Algorithm,
        budget: Budget,
        run_directory: RunDirectory,
    ) -> None:
        self._evaluator, self._budget, self._run_directory = evaluator, budget, run_directory
        settings = learners, len(evaluator.seasons)
        space = make_space(*settings, is_signed=evaluator.support.is_signed)
        points = make_starting_points(space, *settings, is_signed=evaluator.support.is_signed)
        self._portfolio_size = len(points)
        self.search = Search(space, optimizer, evaluator.seed, starting_points=points)
        self._evaluations: list[Evaluation] = []
        self._worker_count = 1

    def train(self, worker_count: int, executor: Any, verbose: int) -> TrainingResult:
        search, budget = self.search, self._budget
        resume_search(search, self._run_directory, budget)
        with (
            InterruptHandler() as interrupts,
            limit_blas_threads(),
            show_progress(verbose, budget, lambda: len(search.trials), self._format_status),
            open_pool(
                self._evaluator, worker_count=worker_count, executor=executor, max_retries=1
            ) as pool,
        ):
            self._worker_count = max(pool.worker_count, 1)
            naive = self._evaluator(FitTask(_NAIVE_NUMBER, NAIVE_PARAMS, math.inf)).details
            self._evaluations = [naive, *self._load_evaluations()]
            self._reserve_time()
            stopped = run_search(
                search,
                pool,
                budget,
                interrupts,
                make_task=self._make_task,
                callbacks=[self._record_trial],
            )
            selected, weights = self._select_candidates()
            backtest, lower_bounds = self._evaluator.backtest, self._evaluator.lower_bounds
            forecasts = [self._get_forecast(evaluation) for evaluation in selected]
            combination = fit_combination(backtest, forecasts, weights, lower_bounds)
            forecast = self._combine_forecasts(combination, forecasts)
            if backtest.compute_loss(forecast) >= naive.loss:
                selected, forecast = [naive], naive.forecast
                combination = Combination(np.ones(1), np.ones(1), np.ones_like(combination.factors))
            candidates = self._refit_candidates(selected, pool, interrupts)
        ensemble = Ensemble(candidates, combination, self._evaluator.support)
        return TrainingResult(
            ensemble, self._evaluations, selected, forecast, naive.forecast, search.trials, stopped
        )

    def _format_status(self) -> str:
        losses = [evaluation.loss for evaluation in self._evaluations]
        best = f", best {min(losses):.4g} (seasonal naive {losses[0]:.4g})" if losses else ""
        return f"{len(self.search.trials)} trials{best}"

    def _make_task(self, trial: Trial) -> FitTask:
        limit = _MAX_FIT_FRACTION * (self._budget.time_limit or math.inf)
        return FitTask(trial.number, trial.params, min(limit, self._budget.remaining_seconds))

    def _record_trial(self, _search: Search, trial: Trial) -> None:
        """Store the candidate before the journal refers to it. Its forecast is not stored."""
        evaluation, trial.details = trial.details, None
        if trial.state == "complete":
            content = {"candidate": evaluation.candidate.to_data()}
            self._run_directory.save_archive(f"candidates/{trial.number}.zip", content)
            trial.details = {"fit_seconds": evaluation.fit_seconds}
            self._evaluations.append(evaluation)
            self._reserve_time()
        self._run_directory.append_record(trial.to_record())

    def _load_evaluations(self) -> list[Evaluation]:
        return [
            Evaluation(
                trial.number,
                trial.params,
                Candidate.from_data(content["candidate"]),
                float(np.squeeze(trial.value)),
                trial.details["fit_seconds"],
            )
            for trial in self.search.trials
            if (content := self._run_directory.load_archive(f"candidates/{trial.number}.zip"))
            and trial.state == "complete"
        ]

    def _make_shortlist(self) -> list[Evaluation]:
        """Return the portfolio, and the best few evolved candidates of each learner."""
        shortlist = [e for e in self._evaluations if e.number < self._portfolio_size]
        evolved = [e for e in self._evaluations if e.number >= self._portfolio_size]
        for learner in sorted({evaluation.params["learner"] for evaluation in evolved}):
            family = [e for e in evolved if e.params["learner"] == learner]
            count = 1 if learner in LOCAL_LEARNERS else 3
            shortlist += sorted(family, key=lambda evaluation: evaluation.loss)[:count]
        return shortlist

    def _reserve_time(self) -> None:
        """Hold back time to refit, and release the forecasts that no ensemble will use."""
        shortlist = self._make_shortlist()
        numbers = {evaluation.number for evaluation in shortlist}
        for evaluation in self._evaluations:
            if evaluation.number not in numbers:
                evaluation.forecast = None
        if (time_limit := self._budget.time_limit) is not None:
            best = sorted(shortlist, key=lambda evaluation: evaluation.loss)[:_MAX_CANDIDATES]
            # Seasonal naive's time is mostly compilation.
            seconds = sum(e.fit_seconds for e in best if e.number != _NAIVE_NUMBER)
            refit_seconds = min(seconds / self._worker_count, _MAX_REFIT_FRACTION * time_limit)
            self._budget.reserve_seconds(refit_seconds + min(1.0, 0.07 * time_limit))

    def _get_forecast(self, evaluation: Evaluation) -> Array:
        if evaluation.forecast is None:
            evaluation.forecast = self._evaluator.predict_backtest(evaluation.candidate)
        return evaluation.forecast

    def _select_candidates(self) -> tuple[list[Evaluation], Array]:
        """Return the ensemble's candidates, the heaviest first, and their weights."""
        selected = self._make_shortlist()
        for max_count in (_MAX_CANDIDATES + 4, _MAX_CANDIDATES):
            forecasts = [self._get_forecast(evaluation) for evaluation in selected]
            prior = compute_prior_weights([evaluation.params for evaluation in selected])
            weights = fit_weights(self._evaluator.backtest, forecasts, prior)
            importances = np.maximum(weights[0], weights[1] / 2)
            kept = np.argsort(-importances, kind="stable")[:max_count]
            kept = kept[importances[kept] >= _MIN_WEIGHT]
            selected, weights = [selected[index] for index in kept], weights[:, kept] + 1e-12
        return selected, weights / weights.sum(axis=1, keepdims=True)

    def _combine_forecasts(self, combination: Combination, forecasts: list[Array]) -> Array:
        quantiles = combination.combine_quantiles(forecasts, self._evaluator.lower_bounds)
        return self._evaluator.support.snap_to_zero(quantiles)

    def _refit_candidates(
        self, selected: list[Evaluation], pool: Pool, interrupts: InterruptHandler
    ) -> list[Candidate]:
        """A candidate that there is no time to refit keeps the parameters that were backtested."""
        budget, candidates = self._budget, [evaluation.candidate for evaluation in selected]
        budget.reserve_seconds(min(0.5, 0.03 * (budget.time_limit or 0)))
        waiting, pending_count = list(enumerate(selected)), 0
        while waiting or pending_count:
            if interrupts.stop_reason == "interrupted" or budget.remaining_seconds <= 0:
                break
            if waiting and pool.has_capacity():
                index, evaluation = waiting.pop(0)
                if evaluation.fit_seconds < budget.remaining_seconds:
                    limit = _MAX_FIT_FRACTION * (budget.time_limit or math.inf)
                    seconds = min(limit, budget.remaining_seconds)
                    pool.submit_task(
                        index, FitTask(evaluation.number, evaluation.params, seconds, True)
                    )
                    pending_count += 1
                continue
            for key, outcome in pool.collect_results():
                if isinstance(key, int):  # a trial that outlasted the search is ignored
                    pending_count -= 1
                    if isinstance(outcome, Outcome):
                        candidates[key] = outcome.details
        return candidates
