"""Which candidates an ensemble is selected from."""

import numpy as np

from evofit.automl.candidate import Candidate
from evofit.preprocessing.detrending import Detrender
from evofit.utils.arrays import Array

_MAX_TEMPORAL_RANK = 2  # in a group of candidates; more would outvote the other groups
_MIN_DOMINANT_DRIFT = 1.5  # over the training period, in root mean squared errors


def rank_within_groups(ranked: list[Candidate]) -> Array:
    """Return each candidate's rank, from 1, among those with its learner and use of a trend.

    A few windows cannot show whether a trend will continue, so both kinds stay in the running.
    """
    groups = [(candidate.config.learner, candidate.config.is_detrended) for candidate in ranked]
    return np.array([groups[: i + 1].count(x) for i, x in enumerate(groups)], int)


def select_leading_candidates(
    candidates: list[Candidate], extrapolating_learners: set[str], y: Array, mask: Array
) -> Array:
    """Under temporal splits, return the indices of each group's few best candidates.

    If a drift dwarfs the errors, one that cannot follow it must be the best of all: its error
    grows beyond the validation windows. `y` has the out-of-fold rows' targets, of which those in
    `mask` are used.
    """
    order = np.argsort([candidate.loss for candidate in candidates], kind="stable")
    if _has_dominant_drift([candidates[i] for i in order], y, mask):
        is_kept = np.array(
            [_can_follow_drift(candidates[i], extrapolating_learners) for i in order]
        )
        order = order[is_kept | (order == order[0])]
    return order[rank_within_groups([candidates[i] for i in order]) <= _MAX_TEMPORAL_RANK]


def _has_dominant_drift(ranked: list[Candidate], y: Array, mask: Array) -> bool:
    for candidate in ranked:
        if candidate.models and (trend := candidate.models[0].get("trend")):
            drift = Detrender.from_data(trend).compute_total_drift(float(y[mask].mean()))
            error = np.sqrt(np.mean((ranked[0].out_of_fold[mask, 0] - y[mask]) ** 2))
            return bool(abs(drift) > _MIN_DOMINANT_DRIFT * error)
    return False


def _can_follow_drift(candidate: Candidate, extrapolating_learners: set[str]) -> bool:
    config = candidate.config
    has_line = config.preprocessing_params.get("start") == "line"
    return config.is_detrended or has_line or config.learner in extrapolating_learners
