"""Divide the time budget among candidates, and reserve time for the work after the search."""

import math

import numpy as np

from evofit.automl.context import FitContext
from evofit.automl.final_fits import count_final_fits
from evofit.automl.genome import CandidateConfig
from evofit.automl.jobs import DEFAULT_FOLD_SECONDS
from evofit.automl.worker_dataset import WorkerDataset
from evofit.search.budget import Budget

_MIN_FOLD_SECONDS = 0.02
_MIN_SEARCH_SECONDS = 0.25
_REFERENCE_FRACTION = 0.4  # of a candidate's time, because the reference is fitted in every round
_MIN_REFERENCE_ROWS = 2000  # that fraction must not force a smaller sample
_MIN_REFIT_WEIGHT = 0.08  # in the blend, for time to be reserved for a candidate's refit
_REFIT_MARGIN = 1.25
_NEEDED_REFIT_FRACTION, _OPTIONAL_REFIT_FRACTION = 0.3, 0.2  # the most of the budget
_STARTUP_MARGIN = 0.3  # seconds past the deadline that a learner's first compilation may risk
_SECONDS_PER_FEATURE_VALUE = 6e-8


def allows_search(time_limit: float | None) -> bool:
    """With less time, as one of many targets may have, a fit does only what every model needs."""
    return time_limit is None or time_limit >= _MIN_SEARCH_SECONDS


def is_affordable(
    data: WorkerDataset, config: CandidateConfig, fold_seconds: float, min_rows: int = 0
) -> bool:
    """Test whether the learner can train on enough rows, and `min_rows`, in `fold_seconds`."""
    learner, shape = data.learners[config.learner], data.get_candidate_shape(config)
    row_count = learner.estimate_max_rows(config.params, shape, fold_seconds)
    min_rows = min(min_rows, shape.row_count)
    has_enough_rows = row_count >= max(learner.min_row_fraction * shape.row_count, min_rows)
    return fold_seconds >= _MIN_FOLD_SECONDS and has_enough_rows


class TimeAllocator:
    """Plans each candidate's time, and keeps `budget.reserved_seconds` up to date.

    `multiplier` scales every candidate's time. `selection_seconds` is the estimated time to select
    the ensemble and to build the model.
    """

    def __init__(
        self, context: FitContext, budget: Budget, worker_count: int, multiplier: float
    ) -> None:
        self._context, self._budget, self._worker_count = context, budget, worker_count
        self._multiplier = multiplier
        oof_size = len(context.cache.rows) * context.cache.objective.output_count
        text_size = context.worker_dataset.shape.text_entries_per_row * len(context.table)
        seconds = 0.15 + 1e-5 * oof_size + 5e-8 * text_size
        self.selection_seconds = min(seconds, 0.1 * (budget.time_limit or 0))
        budget.reserve_seconds(self.selection_seconds)

    @property
    def max_fold_seconds(self) -> float:
        """The time for one fold of a candidate, while the deadline is still distant."""
        if (time_limit := self._budget.time_limit) is None:
            return DEFAULT_FOLD_SECONDS
        plan = self._context.prepared.plan
        # A longer budget gains more from more candidates than from slower ones.
        fraction = 0.22 * self._multiplier * min(1.0, 15 / time_limit) ** 0.3
        fit_count = plan.fold_count + 0.5 * plan.needs_refit
        return float(fraction * time_limit * self._worker_count / fit_count)

    def plan_fold_seconds(self, config: CandidateConfig, queued_seconds: float) -> float | None:
        """Return the seconds per fold for a new candidate, or None to skip it."""
        context, seconds = self._context, self.max_fold_seconds
        data, plan, workers = context.worker_dataset, context.prepared.plan, self._worker_count
        if self._budget.time_limit is not None:
            free_seconds = self._budget.remaining_seconds - queued_seconds / workers
            wave_count = math.ceil(plan.fold_count / workers) + plan.is_temporal
            seconds = min(seconds, 0.8 * free_seconds / wave_count)
            if self._is_too_late_to_start(config.learner, free_seconds):
                return None
            is_reference = context.feature_search.is_reference(config)
            reduced = _REFERENCE_FRACTION * seconds
            if is_reference and is_affordable(data, config, reduced, _MIN_REFERENCE_ROWS):
                seconds = reduced
        is_first = not context.cache.blend_weights
        return float(seconds) if is_first or is_affordable(data, config, seconds) else None

    def _is_too_late_to_start(self, learner: str, free_seconds: float) -> bool:
        """A learner's imports and compilation cannot be interrupted in this process."""
        used = {candidate.config.learner for candidate in self._context.cache.list_completed()}
        seconds = self._context.worker_dataset.learners[learner].startup_seconds
        return (
            bool(used) and learner not in used and seconds > max(free_seconds, 0) + _STARTUP_MARGIN
        )

    def update_reservation(self) -> None:
        """Reserve the time that the refits would take if the search ended now."""
        if (time_limit := self._budget.time_limit) is None:
            return
        cache, plan = self._context.cache, self._context.prepared.plan
        blend = [(cache.candidates[key], weight) for key, weight in cache.blend_weights.items()]
        counts = count_final_fits(plan, time_limit, np.array([weight for _, weight in blend]))
        costs = [
            candidate.refit["cost"]
            for (candidate, weight), count in zip(blend, counts, strict=True)
            if candidate.refit and weight >= _MIN_REFIT_WEIGHT
            for _ in range(len(candidate.final_models), count)
        ]
        seconds = _REFIT_MARGIN * max([sum(costs) / self._worker_count, *costs])
        # The model's generated features aggregate all rows.
        feature_count = max((len(candidate.config.features) for candidate, _ in blend), default=0)
        seconds += _SECONDS_PER_FEATURE_VALUE * feature_count * len(plan.strata)
        fraction = _NEEDED_REFIT_FRACTION if plan.needs_refit else _OPTIONAL_REFIT_FRACTION
        self._budget.reserve_seconds(self.selection_seconds + min(seconds, fraction * time_limit))
