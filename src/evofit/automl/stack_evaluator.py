"""Evaluate trials: fit a stack's new candidates and score it. Feature rounds run in between."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from evofit.automl.candidate import Candidate
from evofit.automl.context import FitContext
from evofit.automl.feature_search.controller import ROUNDS_KEY
from evofit.automl.feature_search.result import FeatureSearchResult
from evofit.automl.final_fits import has_optional_fits
from evofit.automl.genome import GENERATED_FEATURES_GENE, CandidateConfig, decode_stack
from evofit.automl.jobs import FoldResult
from evofit.automl.launcher import CandidateLauncher
from evofit.automl.racing import DECISIVE_FOLD_ROWS, race_candidate
from evofit.automl.scheduler import RaceResult
from evofit.automl.selection import MAX_FOLD_MODELS
from evofit.ensemble.meta_learner import fit_stack, predict_cross_fitted
from evofit.objectives.metrics import ScoreError
from evofit.parallel.pool import TaskFailure, TaskResults
from evofit.search.budget import Budget
from evofit.search.trial import NAN, Outcome, Trial
from evofit.space import Params
from evofit.utils.arrays import make_rng

_REPEAT_SEED_LABEL = "repeat"
_MAX_CONSECUTIVE_SKIPS, _MAX_LEADING_CONFIGS = 12, 14
_REPEAT_PROBABILITY = 0.3
_MAX_SCORED_VALUES = 16_000  # rows × outputs
_MIN_UPGRADE_WEIGHT = 0.15  # in the blend
_MIN_UPGRADE_GAIN = 0.02  # of the reference model's loss


class FeatureRoundRunner:
    """A round is one search job, and then a challenger candidate that tests its features."""

    def __init__(self, context: FitContext, budget: Budget, launcher: CandidateLauncher) -> None:
        self._controller, self._cache = context.feature_search, context.cache
        self._budget, self._launcher = budget, launcher
        self._reported_count = len(self._controller.rounds)
        self._unreported: list[Candidate] = []
        self.is_running = False
        self.trial_number = 0

    def start_round_if_due(self) -> None:
        controller = self._controller
        if self.is_running or not controller.is_round_due(self.trial_number, self._budget):
            return
        self.is_running = True
        if controller.is_testing_time_index:
            self._receive_result(FeatureSearchResult({}, [], 0, 0.0))
        else:
            job = controller.make_next_round(self._budget)
            self._launcher.scheduler.enqueue_job(job, self._receive_result)

    def make_details(self, candidates: list[Candidate]) -> dict[str, Any]:
        """Return a trial's journal details: its `candidates`, and whatever rounds have added."""
        added = self._unreported + candidates
        details: dict[str, Any] = {each.config.key: each.to_record() for each in added}
        if rounds := self._controller.serialize_rounds(self._reported_count):
            details[ROUNDS_KEY] = rounds
        self._unreported, self._reported_count = [], len(self._controller.rounds)
        return details

    def _receive_result(self, result: FeatureSearchResult | TaskFailure) -> None:
        if isinstance(result, TaskFailure):
            self._controller.disable_search(result.message)
            self.is_running = False
        elif result.features or self._controller.is_testing_time_index:
            config = self._controller.make_challenger(result)
            review = partial(self._review_challenger, result)
            self._launcher.launch_candidate(config, self._race_challenger, review)
        else:
            self._finish_round(result, None)

    def _race_challenger(
        self, config: CandidateConfig, results: dict[int, FoldResult]
    ) -> RaceResult:
        predicted, mask = self._cache.merge_fold_predictions(config, results)
        mask &= self._cache.selection_mask
        return RaceResult(self._controller.should_prune_challenger(predicted, mask, self._budget))

    def _review_challenger(self, result: FeatureSearchResult, challenger: Candidate) -> Candidate:
        if not self._finish_round(result, challenger) and challenger.state == "complete":
            config, loss, seconds = challenger.config, challenger.loss, challenger.seconds
            challenger = Candidate(config, "dropped", loss, seconds)
        self._unreported.append(challenger)
        return challenger

    def _finish_round(self, result: FeatureSearchResult, challenger: Candidate | None) -> bool:
        self.is_running = False
        return self._controller.finish_round(self.trial_number, result, challenger)


@dataclass
class _PendingTrial:
    """`launched` is None until the trial's new candidates have been launched.

    `extra` has an upgrade or a repeat that is still to launch.
    """

    trial: Trial
    stack: list[CandidateConfig]
    launched: list[CandidateConfig] | None = None
    extra: list[CandidateConfig] = field(default_factory=list)


class StackEvaluator:
    """The search loop's `TrialExecutor`, whose tasks are stacks."""

    def __init__(self, context: FitContext, budget: Budget, launcher: CandidateLauncher) -> None:
        self._context, self._cache, self._launcher = context, context.cache, launcher
        self._scheduler, self._workers = launcher.scheduler, launcher.scheduler.workers
        self._rounds = FeatureRoundRunner(context, budget, launcher)
        self._is_timed, self.is_blocking = budget.time_limit is not None, self._workers.is_blocking
        # The portfolio's leading configs get no probe, and no race unless one fold is decisive.
        min_rows = DECISIVE_FOLD_ROWS * context.prepared.plan.fold_count
        is_small = context.cache.selection_mask.sum() < min_rows
        self._leading_count = min(context.portfolio_size, _MAX_LEADING_CONFIGS)
        self._unraced_count = self._leading_count if is_small else 2
        # On many rows a repeat adds only fold models, which the final fits would replace.
        self._should_repeat = is_small or not has_optional_fits(budget.time_limit)
        self._pending: list[_PendingTrial] = []

    @property
    def running_count(self) -> int:
        return len(self._pending)

    def has_capacity(self) -> bool:
        """Without a time budget trials run one at a time, so any `n_jobs` gives the same result."""
        if self._launcher.skip_count >= _MAX_CONSECUTIVE_SKIPS:
            return False
        is_short = len(self._pending) < 2 * self._workers.worker_count
        return is_short and (not self._pending or self._should_fill_worker())

    def submit_task(self, key: Trial, argument: Params) -> None:
        self._rounds.trial_number = key.number
        self._pending.append(_PendingTrial(key, decode_stack(argument)))
        self._launch_work()

    def collect_results(self) -> TaskResults:
        if not any(map(self._is_finished, self._pending)):
            self._scheduler.collect_results()
        finished = list(filter(self._is_finished, self._pending))
        self._pending = [pending for pending in self._pending if not self._is_finished(pending)]
        outcomes = [(pending.trial, self._compute_outcome(pending)) for pending in finished]
        self._launch_work()
        return outcomes

    def _should_fill_worker(self) -> bool:
        return self._is_timed and self._workers.has_capacity()

    def _launch_work(self) -> None:
        """Candidates wait for a round's features, unless a worker would idle in a timed run."""
        unlaunched = [pending for pending in self._pending if pending.launched is None]
        if self._is_timed or unlaunched:
            self._rounds.start_round_if_due()
        self._scheduler.dispatch_jobs()
        for pending in unlaunched:
            if not self._rounds.is_running or self._should_fill_worker():
                self._launch_trial(pending)
                self._scheduler.dispatch_jobs()
        for pending in self._pending:
            # An extra that finished during a race would make its result depend on `n_jobs`.
            if pending.extra and (self._is_timed or self._has_all_candidates(pending)):
                config = pending.extra.pop()
                if not self._launcher.is_launched(config):
                    pending.launched = [*(pending.launched or ()), config]
                    self._launcher.launch_candidate(config)
                    self._scheduler.dispatch_jobs()

    def _launch_trial(self, pending: _PendingTrial) -> None:
        context, launcher, number = self._context, self._launcher, pending.trial.number
        running = {config.genome_key for config in launcher.list_running()}
        new = [
            context.feature_search.apply_features(config)
            for config in pending.stack
            if config.genome_key not in running and self._cache.find_best_version(config) is None
        ]
        # Chosen first, because launching a stored candidate changes the blend at once.
        extra = _choose_upgrade(context, launcher)
        if self._should_repeat:
            extra = extra or _choose_repeat(context, launcher, number)
        race = partial(race_candidate, self._cache) if number >= self._unraced_count else None
        for config in new:
            if self._is_duplicate(config):
                launcher.add_candidate(Candidate(config, "dropped", math.inf))
            else:
                launcher.launch_candidate(config, race, should_probe=number >= self._leading_count)
        pending.launched, pending.extra = new, extra

    def _is_duplicate(self, config: CandidateConfig) -> bool:
        """While there are no generated features, the gene that enables them has no effect."""
        if GENERATED_FEATURES_GENE not in config.params or self._context.feature_search.features:
            return False
        flipped = config.params | {GENERATED_FEATURES_GENE: not config.uses_generated_features}
        return self._launcher.is_launched(replace(config, params=flipped))

    def _is_finished(self, pending: _PendingTrial) -> bool:
        return not pending.extra and self._has_all_candidates(pending)

    def _has_all_candidates(self, pending: _PendingTrial) -> bool:
        return (
            pending.launched is not None
            and all(config.key in self._cache.candidates for config in pending.launched)
            and all(self._cache.was_tried(config.genome_key) for config in pending.stack)
        )

    def _compute_outcome(self, pending: _PendingTrial) -> Outcome | TaskFailure:
        new = [self._cache.candidates[config.key] for config in pending.launched or ()]
        keys = {config.genome_key for config in pending.stack}
        own = [x for x in new if x.config.genome_key in keys and not x.config.repeat]
        if not any(candidate.state == "complete" for candidate in new):
            for config in (candidate.config for candidate in own):
                if failure := self._launcher.failures.get(config.key):
                    return TaskFailure(f"{config.learner}: {failure.message}", failure.traceback)
        is_pruned = own and not any(candidate.state == "complete" for candidate in own)
        try:
            score = NAN if is_pruned else _score_stack(self._context, pending.stack)
        except ScoreError as error:
            return TaskFailure(str(error))
        details = self._rounds.make_details(new)
        return Outcome(score, "pruned" if is_pruned else "complete", details=details)


def _choose_upgrade(context: FitContext, launcher: CandidateLauncher) -> list[CandidateConfig]:
    """Return a heavily weighted candidate to fit again, if useful features came after it."""
    weights, controller = context.cache.blend_weights, context.feature_search
    for key in sorted(weights, key=lambda key: -weights[key]):
        candidate = context.cache.candidates[key]
        config = controller.apply_features(replace(candidate.config, repeat=0))
        is_stale = controller.compute_missed_gain(candidate.config) > _MIN_UPGRADE_GAIN
        can_upgrade = config.uses_generated_features and candidate.reproducible and is_stale
        if can_upgrade and weights[key] >= _MIN_UPGRADE_WEIGHT and not launcher.is_launched(config):
            return [config]
    return []


def _choose_repeat(
    context: FitContext, launcher: CandidateLauncher, trial_number: int
) -> list[CandidateConfig]:
    """Sample a blended candidate to fit on other folds. That lowers variance and cannot overfit."""
    plan, weights = context.prepared.plan, context.cache.blend_weights
    if trial_number < context.portfolio_size or not (plan.can_repeat and weights):
        return []
    rng = make_rng(plan.seed, _REPEAT_SEED_LABEL, trial_number)
    if rng.random() >= _REPEAT_PROBABILITY:
        return []
    key = list(weights)[rng.choice(len(weights), p=list(weights.values()))]
    candidate = context.cache.candidates[key]
    # Only while the ensemble would keep most of the new fold models.
    count = round(MAX_FOLD_MODELS * weights[key] / plan.fold_count)
    repeats = (replace(candidate.config, repeat=repeat) for repeat in range(1, count))
    return [x for x in repeats if not launcher.is_launched(x)][: candidate.reproducible]


def _score_stack(context: FitContext, stack: list[CandidateConfig]) -> float:
    """Score a cross-fitted meta-learner on the selection rows. An empty stack is the baseline."""
    cache, evaluator = context.cache, context.evaluator
    versions = map(cache.find_best_version, stack)
    predictions = [x.out_of_fold for x in versions if x and x.state == "complete"]
    row_count = max(_MAX_SCORED_VALUES // cache.objective.output_count, 500)
    sample = cache.sample_selection_indices(row_count)
    data, rows = cache.stack_predictions(predictions).select_rows(sample), cache.rows[sample]
    predicted = predict_cross_fitted(fit_stack, data, cache.plan.assign_blocks(rows, 3))
    weights = evaluator.tune_decision_weights(rows, predicted)
    return evaluator.compute_score(rows, predicted, weights)
