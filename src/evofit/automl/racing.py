"""Stop a candidate early unless it adds to the blend: after a cheap probe, or after a few folds.

Both tests measure a *contribution*: the fraction by which mixing the candidate in lowers the loss.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from evofit.automl.candidate import Candidate
from evofit.automl.candidate_cache import CandidateCache
from evofit.automl.genome import CandidateConfig
from evofit.automl.jobs import FoldJob, FoldResult
from evofit.automl.scheduler import CandidateScheduler, RaceResult
from evofit.model_selection.validation import HOLDOUT_ROLE, Split, ValidationPlan
from evofit.objectives.links import apply_temperature
from evofit.parallel import TaskFailure
from evofit.utils.arrays import make_rng, sample_indices
from evofit.utils.statistics import run_paired_test

DECISIVE_FOLD_ROWS = 1200  # selection rows with which one fold shows if a candidate is useful
_MIN_RACE_ROWS = 30
_MIXING_WEIGHT = 0.15  # given to a new candidate in the blend
_MIN_RELATIVE_GAIN = 1.5e-3
_TOLERANCE, _TEMPORAL_TOLERANCE = 0.3, 1.0  # standard errors; rows in time are correlated

_PROBE_SEED_LABEL = "probe"
_PROBE_ROW_FRACTION, _PROBE_TIME_FRACTION = 0.25, 0.15  # of one fold's
_MIN_PROBE_ROWS, _MAX_PROBE_ROWS = 1500, 30_000
_MIN_PROBE_VALIDATION_ROWS, _MAX_PROBE_VALIDATION_ROWS = 800, 4000
_MAX_REFERENCES, _MIN_LEARNER_WEIGHT = 2, 0.3
_MIN_UNUSED_GAIN = 0.015
_PROMOTION_QUANTILE = 0.75  # among the earlier contributions of the same learner


def list_checkpoints(plan: ValidationPlan) -> tuple[int, ...]:
    """Return the numbers of folds after which a candidate may be dropped."""
    if plan.fold_count >= 4 and not plan.is_temporal:
        return 1, min(plan.fold_count // 2, 3)
    return (1,) * (plan.fold_count > 1)


def race_candidate(
    cache: CandidateCache, config: CandidateConfig, results: dict[int, FoldResult]
) -> RaceResult:
    """Drop a candidate whose first folds do not improve the blend.

    Too few rows to be decisive also keep a candidate that beats the best of its learner. One
    with a trend is compared only with others that have one, and likewise without.
    """
    predicted, mask = cache.merge_fold_predictions(config, results)
    blend = cache.blend
    if (distant := cache.merge_distant_predictions(predicted, results[0])) is not None:
        # One window is one period's luck, so compare first folds on all the windows.
        pairs = ((cache.candidates[key], x) for key, x in cache.blend_weights.items())
        terms = [weight * candidate.get_distant_predictions() for candidate, weight in pairs]
        predicted, mask, blend = distant, np.ones_like(mask), np.sum(terms, 0) if terms else None
    mask &= cache.selection_mask
    is_decisive = mask.sum() >= DECISIVE_FOLD_ROWS
    completed = [x for x in cache.list_completed() if x.config.is_detrended == config.is_detrended]
    rivals = [x for x in completed if is_decisive or x.config.learner == config.learner]
    if not rivals or blend is None or mask.sum() < _MIN_RACE_ROWS:
        return RaceResult(is_dropped=False)
    rival = min(rivals, key=lambda candidate: candidate.loss)
    factor = rival.inverse_temperature
    factor = cache.fit_calibration(predicted[mask], mask) if is_decisive else factor
    predicted = apply_temperature(predicted, factor)
    mixed = (1 - _MIXING_WEIGHT) * blend + _MIXING_WEIGHT * predicted
    rival_loss = cache.compute_loss(rival.get_distant_predictions(), mask)
    loss_ratio = cache.compute_loss(predicted, mask) / (rival_loss + 1e-12)
    compute_losses = partial(cache.objective.compute_row_losses, cache.y[mask])
    before, after = compute_losses(blend[mask]), compute_losses(mixed[mask])
    gain = run_paired_test(cache.weights[mask] * (before - after))
    # On a decisive fold the gain must be worth the time, within a part of its standard error.
    tolerance = _TEMPORAL_TOLERANCE if cache.plan.is_temporal else _TOLERANCE
    min_gain = _MIN_RELATIVE_GAIN * before.mean() - tolerance * gain.standard_error
    is_blended = rival.config.key in cache.blend_weights
    is_useful = gain.mean > (min_gain if is_decisive else 0) or (
        loss_ratio < 1 and (len(results) == 1 or is_blended)
    )
    contribution = float(gain.mean / (before.mean() + 1e-12))
    return RaceResult(not is_useful, loss_ratio * rival.loss, contribution)


def make_probe_split(cache: CandidateCache) -> Split | None:
    """Return a sample of the first fold, or None if that fold is too small or is in time order."""
    plan = cache.plan
    if plan.is_temporal:  # its first window is the cheapest already
        return None
    train, valid, roles = plan.make_split(0)
    usable = np.flatnonzero((roles != HOLDOUT_ROLE) & np.isin(valid, cache.rows))
    count = min(int(_PROBE_ROW_FRACTION * len(train)), _MAX_PROBE_ROWS)
    count = max(count, plan.scale_sample_size(_MIN_PROBE_ROWS))
    if len(usable) < _MIN_PROBE_VALIDATION_ROWS or 2 * count > len(train):
        return None
    rng = make_rng(plan.seed, _PROBE_SEED_LABEL)
    max_count = plan.scale_sample_size(_MAX_PROBE_VALIDATION_ROWS)
    usable = usable[sample_indices(len(usable), max_count, rng)]
    return Split(train[sample_indices(len(train), count, rng)], valid[usable], roles[usable])


class ProbeResult(NamedTuple):
    is_promoted: bool
    contribution: float
    seconds: float


@dataclass
class _Probe:
    """`references` are members of the same learner, with the weights that they have together."""

    config: CandidateConfig
    references: list[tuple[CandidateConfig, float]]
    on_result: Callable[[ProbeResult], None]


class Prober:
    """Trains a configuration on few rows and for a short time, and promotes the best to a full fit.

    Learners lose different amounts in a probe, so one is compared only with probes of the blend's
    members of its own learner. `fold_seconds` is the most that a full fit has for one fold.
    """

    def __init__(
        self, cache: CandidateCache, scheduler: CandidateScheduler, fold_seconds: float
    ) -> None:
        self._cache, self._scheduler = cache, scheduler
        self._seconds = _PROBE_TIME_FRACTION * fold_seconds
        self._results: dict[str, FoldResult | TaskFailure | None] = {}  # None while it runs
        self.running: dict[str, _Probe] = {}

    @cached_property
    def _split(self) -> Split | None:
        return make_probe_split(self._cache)

    def start_probe(
        self, config: CandidateConfig, on_result: Callable[[ProbeResult], None]
    ) -> bool:
        """Return False if the table is too small, or there is no member to compare with."""
        references = self._list_references(config.learner)
        if not references or self._split is None:
            return False
        self.running[config.key] = _Probe(config, references, on_result)
        for each in (*(reference for reference, _ in references), config):
            if each.key not in self._results:
                self._results[each.key] = None
                timeout = self._scheduler.budget.remaining_seconds
                job = FoldJob(each, self._split, self._seconds, timeout)
                self._scheduler.enqueue_job(job, partial(self._receive_result, each.key))
        return True

    def _list_references(self, learner: str) -> list[tuple[CandidateConfig, float]]:
        weights = self._cache.blend_weights
        members = [x for x in self._cache.candidates.values() if x.config.learner == learner]
        members = [x for x in members if x.reproducible and np.isfinite(x.loss)]
        members.sort(key=lambda x: (-weights.get(x.config.key, 0), x.loss))
        blended = [x for x in members[:_MAX_REFERENCES] if x.config.key in weights]
        return [
            (replace(x.config, repeat=0), weights.get(x.config.key, 1.0))
            for x in blended or members[:1]
        ]

    def _receive_result(self, key: str, result: FoldResult | TaskFailure) -> None:
        self._results[key] = result._replace(model={}) if isinstance(result, FoldResult) else result
        for probe in list(self.running.values()):
            configs = [probe.config, *(reference for reference, _ in probe.references)]
            results = [self._results[config.key] for config in configs]
            if all(each is not None for each in results):
                del self.running[probe.config.key]
                completed = [each for each in results if isinstance(each, FoldResult)]
                if len(completed) < len(results):  # the full fit will report the failure
                    probe.on_result(ProbeResult(True, np.nan, 0.0))
                else:
                    probe.on_result(self._judge_probe(probe, completed))

    def _judge_probe(self, probe: _Probe, results: list[FoldResult]) -> ProbeResult:
        """In the blend, let the probe replace half of its own learner's part."""
        cache, learner = self._cache, probe.config.learner
        assert self._split is not None
        rows = cache.rows.searchsorted(self._split.valid)
        new, *references = (
            apply_temperature(x.out_of_fold, cache.fit_calibration(x.out_of_fold, rows))
            for x in results
        )
        old = np.average(references, 0, [weight for _, weight in probe.references])
        blend = [(cache.candidates[key], weight) for key, weight in cache.blend_weights.items()]
        others = [(x, weight) for x, weight in blend if x.config.learner != learner]
        total = sum(weight for _, weight in others)
        share = max(1 - total, _MIN_LEARNER_WEIGHT)
        rest = sum((1 - share) * weight / total * x.out_of_fold[rows] for x, weight in others)
        before, after = (
            cache.objective.compute_mean_loss(cache.y[rows], rest + share * x, cache.weights[rows])
            for x in (old, (old + new) / 2)
        )
        contribution = (before - after) / (before + 1e-12)
        threshold = _compute_promotion_threshold(list(cache.candidates.values()), learner)
        # A learner that the blend hardly uses needs much more than a better version of itself.
        threshold = max(threshold, _MIN_UNUSED_GAIN * (1 - (1 - total) / _MIN_LEARNER_WEIGHT))
        return ProbeResult(contribution > threshold, contribution, results[0].seconds)


def _compute_promotion_threshold(candidates: list[Candidate], learner: str) -> float:
    earlier = [x.contribution for x in candidates if x.config.learner == learner]
    return max(float(np.nanquantile([0.0, *earlier], _PROMOTION_QUANTILE)), 0.0)
