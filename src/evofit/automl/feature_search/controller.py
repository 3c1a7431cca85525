"""When a round of feature search is due, and whether its features are accepted.

One fast candidate is the reference model. It is refitted with each round's features, which are
accepted only if they lower its loss. Later candidates take all accepted features.

Under time splits, the first round instead refits it without the time index features. With them, a
tree extrapolates the level of its last rows indefinitely, which is right only if levels persist.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from evofit.automl.candidate import Candidate
from evofit.automl.candidate_cache import CandidateCache
from evofit.automl.feature_search.result import FeatureSearchResult, RoundRecord
from evofit.automl.genome import CandidateConfig
from evofit.features.expressions import Expression, deserialize_expressions
from evofit.objectives.links import apply_temperature
from evofit.search.budget import Budget
from evofit.utils.arrays import Array, make_rng
from evofit.utils.serialization import deserialize_fields, serialize_fields
from evofit.utils.statistics import run_paired_test

if TYPE_CHECKING:
    from evofit.automl.feature_search.search import FeatureSearchJob

ROUNDS_KEY = "rounds"  # in a trial's details
MAX_GENERATED_FEATURES, _MAX_FEATURES_PER_ROUND = 96, 24
_MIN_ROWS, _MAX_ROWS = 200, 30_000
_LARGE_IMPROVEMENT = 0.015  # a round that lowers the loss by more is followed by another at once
_ROUND_FRACTION, _ALL_ROUNDS_FRACTION, _MIN_REMAINING_FRACTION = 0.05, 0.27, 0.3  # of the budget
# Shrinking the blend's predictions towards their mean admits features that express more simply what
# it has learned already. Each round without an accepted feature moves to the next fraction.
_SHRINKAGES = (0.2, 0.0, 0.35)
_SHORT_BUDGET_SECONDS = 10
_TIME_BLOCK_COUNT = 16
_MAX_PERIOD_LOSS = 0.02  # a relative increase that may be chance
_MIN_Z_SCORE, _MIN_TIME_INDEX_Z_SCORE = 1.0, 1.5
_CONFIRMATION_SEED_LABEL = "confirming"


class FeatureSearchController:
    """Without a `reference_config`, the first candidate that takes features serves."""

    def __init__(
        self,
        cache: CandidateCache,
        reference_config: CandidateConfig | None,
        has_time_index: bool,
        max_features: int = MAX_GENERATED_FEATURES,
        suggested_features: tuple[Expression, ...] = (),
    ) -> None:
        self.rounds: list[RoundRecord] = []
        self.reference_config, self.max_features = reference_config, max_features
        self.failure: str | None = None
        self.suggested_features = suggested_features
        self._cache, self._has_time_index = cache, has_time_index
        self._confirmation_indices = np.empty(0, np.intp)

    @property
    def features(self) -> tuple[Expression, ...]:
        return tuple(feature for record in self.rounds for feature in record.features)

    @property
    def exclude_time_index(self) -> bool:
        return any(record.exclude_time_index for record in self.rounds)

    @property
    def is_testing_time_index(self) -> bool:
        """Whether the next round only tests the exclusion of the time index."""
        return self._has_time_index and not self.rounds

    def apply_features(self, config: CandidateConfig) -> CandidateConfig:
        features = self.features if config.uses_generated_features else ()
        return replace(config, features=features, exclude_time_index=self.exclude_time_index)

    def restore_rounds(self, records: list[dict[str, Any]]) -> None:
        for record in (deserialize_fields(RoundRecord, data) for data in records):
            record.features = list(deserialize_expressions(record.features))
            self.rounds.append(record)

    def serialize_rounds(self, start: int) -> list[dict[str, Any]]:
        return list(map(serialize_fields, self.rounds[start:]))

    def is_reference(self, config: CandidateConfig) -> bool:
        reference = self.reference_config
        return reference is not None and config.genome_key == reference.genome_key

    def compute_missed_gain(self, config: CandidateConfig) -> float:
        """Return the total improvement of the accepted rounds that `config` predates."""
        missed = [r for r in self.rounds if r.features and r.features[0] not in config.features]
        missed += [r for r in self.rounds if r.exclude_time_index and not config.exclude_time_index]
        return sum(record.improvement for record in missed)

    def disable_search(self, cause: str) -> None:
        self.failure, self.max_features = cause, 0

    def is_round_due(self, trial_number: int, budget: Budget) -> bool:
        has_rows = self._cache.selection_mask.sum() >= _MIN_ROWS
        has_work = self.is_testing_time_index or len(self.features) < self.max_features
        if not (has_rows and has_work and self._find_incumbent()):
            return False
        if (limit := budget.time_limit) is not None:
            seconds = [record.seconds for record in self.rounds]
            is_affordable = sum(seconds + seconds[-1:]) < _ALL_ROUNDS_FRACTION * limit
            if not is_affordable or budget.remaining_seconds < _MIN_REMAINING_FRACTION * limit:
                return False
        if len(self.rounds) <= self._has_time_index:
            return True
        last = self.rounds[-1]
        due = last.trial_number + 3 if last.improvement else 3 * last.trial_number + 8
        return last.improvement > _LARGE_IMPROVEMENT or trial_number >= due

    def make_next_round(self, budget: Budget) -> FeatureSearchJob:
        # Deferred, since they import Numba.
        from evofit.automl.feature_search.residuals import BLOCK_COUNT, SELECTION_BLOCK_COUNT
        from evofit.automl.feature_search.search import FeatureSearchJob

        cache, number = self._cache, len(self.rounds)
        assert cache.blend is not None
        indices = cache.sample_selection_indices(_MAX_ROWS)
        blocks = cache.plan.assign_blocks(cache.rows[indices], BLOCK_COUNT)
        if not cache.plan.is_temporal:  # each round is confirmed on other rows
            rng = make_rng(cache.plan.seed, _CONFIRMATION_SEED_LABEL, number)
            blocks = rng.permutation(BLOCK_COUNT)[blocks]
        order = blocks.argsort(kind="stable")
        indices, blocks = indices[order], blocks[order]
        self._confirmation_indices = indices[blocks >= SELECTION_BLOCK_COUNT]
        max_features = min(_MAX_FEATURES_PER_ROUND, self.max_features - len(self.features))
        limits = max_features, _ROUND_FRACTION * (budget.time_limit or math.inf)
        rows, predicted = cache.rows[indices], cache.blend[indices]
        rejected_count = sum(
            not record.features for record in self.rounds if record.evaluated_count
        )
        shrinkage = _SHRINKAGES[rejected_count % len(_SHRINKAGES)]
        predicted += shrinkage * (predicted.mean(axis=0) - predicted)
        return FeatureSearchJob(
            number, rows, blocks, predicted, self.features, *limits, self.suggested_features
        )

    def make_challenger(self, result: FeatureSearchResult) -> CandidateConfig:
        incumbent = self._find_incumbent()
        assert incumbent is not None
        features = self.features + tuple(result.features)
        exclude = self.exclude_time_index or self.is_testing_time_index
        return replace(incumbent.config, features=features, exclude_time_index=exclude)

    def should_prune_challenger(self, predicted: Array, mask: Array, budget: Budget) -> bool:
        """Whether the challenger's first folds are worse than the incumbent on the rows of `mask`.

        Under a short budget its other folds displace a member, so it must be clearly better.
        """
        if self.is_testing_time_index:
            return False
        predicted = apply_temperature(predicted, self._cache.fit_calibration(predicted[mask], mask))
        is_short = (budget.time_limit or math.inf) < _SHORT_BUDGET_SECONDS
        return self._compute_z_score(predicted, np.flatnonzero(mask)) < _MIN_Z_SCORE * is_short

    def finish_round(
        self, trial_number: int, result: FeatureSearchResult, challenger: Candidate | None
    ) -> bool:
        """Record the round, and return whether the challenger is accepted."""
        incumbent, accepted = self._find_incumbent(), False
        features, history, evaluated_count, seconds = result
        record = RoundRecord(trial_number, [], [], 0.0, evaluated_count, seconds, history)
        if challenger and incumbent:
            record.seconds += challenger.seconds
            if accepted := challenger.state == "complete" and self._is_better(
                challenger.out_of_fold
            ):
                record.features, record.gains = list(features), list(features.values())
                record.improvement = max(1 - challenger.loss / incumbent.loss, 0.0)
                record.exclude_time_index = self.is_testing_time_index
        self.rounds.append(record)
        return accepted

    def _is_better(self, predicted: Array) -> bool:
        z_score = self._compute_z_score(predicted, np.flatnonzero(self._cache.selection_mask))
        if self.is_testing_time_index:  # keeping it is the greater risk, so it must be significant
            return z_score > -_MIN_TIME_INDEX_Z_SCORE
        is_significant = z_score > _MIN_Z_SCORE and self._has_gain_across_periods(predicted)
        return is_significant and self._compute_z_score(predicted, self._confirmation_indices) > 0

    def _has_gain_across_periods(self, predicted: Array) -> bool:
        """Under time splits, a loss in one period must be outweighed by clear gains in the others.

        Means over earlier rows also tell the season, which helps in some periods and then misleads.
        """
        cache, incumbent = self._cache, self._find_incumbent()
        if incumbent is None or (periods := cache.periods) is None:
            return True
        masks = [cache.selection_mask & (periods == period) for period in np.unique(periods)]
        before, after = (
            np.array([cache.compute_loss(each, mask) for mask in masks if mask.any()]) + 1e-12
            for each in (incumbent.out_of_fold, predicted)
        )
        gains = np.log(before / after)
        return bool(gains.min() > -_MAX_PERIOD_LOSS or gains.mean() > gains.std())

    def _find_incumbent(self) -> Candidate | None:
        """Return the reference model as fitted with the features accepted so far."""
        for candidate in self._cache.list_completed():
            config = candidate.config
            is_usable = (
                config.uses_generated_features and candidate.reproducible and not config.repeat
            )
            is_reference = is_usable and (
                self.reference_config is None or self.is_reference(config)
            )
            if is_reference and config.key == self.apply_features(config).key:
                return candidate
        return None

    def _compute_z_score(self, predicted: Array, indices: Array) -> float:
        """Return the paired z-score of the incumbent's losses minus those of `predicted`."""
        cache, incumbent = self._cache, self._find_incumbent()
        assert incumbent is not None
        before, after = (
            cache.objective.compute_row_losses(cache.y[indices], each[indices])
            for each in (incumbent.out_of_fold, predicted)
        )
        gains = cache.weights[indices] * (before - after)
        if cache.plan.is_temporal:  # errors within one period are correlated
            gains = np.bincount(
                cache.plan.assign_blocks(cache.rows[indices], _TIME_BLOCK_COUNT), gains
            )
        return run_paired_test(gains).z_score
