"""The unit of parallel work: one candidate on one split."""

import math
import time
import timeit
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from evofit.automl.fold_inputs import get_fold_inputs
from evofit.automl.genome import CandidateConfig
from evofit.automl.worker_dataset import WorkerDataset
from evofit.ensemble.bagging import make_fold_predictor
from evofit.learners.base import Fold
from evofit.learners.early_stopping import EarlyStopping
from evofit.model_selection.temporal import list_distant_rows
from evofit.model_selection.validation import HOLDOUT_ROLE, Split
from evofit.utils.arrays import Array, make_rng

DEFAULT_FOLD_SECONDS = 20.0  # planned for one fold when there is no time budget


class FoldResult(NamedTuple):
    """`out_of_fold` is (validation rows, outputs). `timed_out` if it stopped at its deadline.

    The first temporal fold also has `distant_predictions`, for the rows of `list_distant_rows`.
    """

    model: dict[str, Any]
    out_of_fold: Array
    best_step: int
    seconds: float
    predict_ms: float
    timed_out: bool
    distant_predictions: Array | None = None


class FoldJob(NamedTuple):
    """`fold` is an index into the plan's folds, or any other split.

    The learner schedules its training for `planned_seconds`, and must stop at `timeout`.
    """

    config: CandidateConfig
    fold: int | Split
    planned_seconds: float
    timeout: float = math.inf
    fixed_step: int | None = None
    measure_latency: bool = False

    def run(self, data: WorkerDataset) -> FoldResult:
        return _fit_fold(data, self)


def _fit_fold(data: WorkerDataset, job: FoldJob) -> FoldResult:
    config, learner, plan = job.config, data.learners[job.config.learner], data.plan
    deadline = time.monotonic() + job.timeout
    learner.import_libraries()
    start_time = time.monotonic()
    # Under a time budget, a large overrun of the plan also stops it, unless it is the final refit.
    if job.timeout < math.inf and job.fixed_step is None:
        deadline = min(deadline, start_time + 1.5 * job.planned_seconds + 0.1)
    if isinstance(job.fold, Split):
        split, fold_index = job.fold, plan.fold_count
    else:
        split, fold_index = plan.make_split(job.fold, config.repeat), job.fold
    valid_count = len(split.valid)
    if fold_index == 0 and len(distant := list_distant_rows(plan)):
        roles = np.append(split.roles, np.full(len(distant), HOLDOUT_ROLE))
        split = Split(split.train, np.append(split.valid, distant), roles)
    shape = data.get_candidate_shape(config)._replace(row_count=len(split.train))
    row_count = learner.estimate_max_rows(config.params, shape, job.planned_seconds)
    inputs = get_fold_inputs(data, config, split, fold_index, row_count)
    features, y_valid, valid_weights = (
        inputs.features,
        data.y[split.valid],
        data.weights[split.valid],
    )
    rule = inputs.restore_target, learner.stopping_tolerance, job.fixed_step
    stopping = EarlyStopping(data.objective, y_valid, valid_weights, split.roles, *rule)
    fold = Fold(
        X=features.X,
        y=inputs.y,
        targets=inputs.targets,
        weights=data.weights[inputs.rows],
        sample_weights=data.sample_weights[inputs.rows],
        X_valid=features.X_valid,
        y_valid=inputs.y_valid,
        numeric_count=features.numeric_count,
        fields=features.feature_specs,
        shape=shape._replace(row_count=len(inputs.rows)),
        objective=inputs.objective,
        early_stopping=stopping,
        # Candidates with other genes get other random numbers, so their errors average out.
        rng=make_rng(plan.seed, f"{config.genome_key} {config.repeat}", fold_index),
        planned_seconds=job.planned_seconds,
        deadline=deadline,
        monotonic_signs=features.monotonic_signs,
        cache=inputs.learner_cache,
    )
    model = {
        "preparation": features.preprocessor and features.preprocessor.to_data(),
        "line": inputs.line and inputs.line.to_data(),
        "target": inputs.transform and inputs.transform.to_data(),
        "trend": inputs.trend and inputs.trend.to_data(),
        "learner": learner.fit(config.params, fold),
    }
    seconds, timed_out, predict_ms = time.monotonic() - start_time, fold.is_past_deadline, math.nan
    if job.measure_latency:
        predict_row = partial(make_fold_predictor(learner, model), features.first_row)
        predict_ms = 1000 * min(timeit.repeat(predict_row, number=1, repeat=4))
    predicted, distant = np.split(stopping.get_oof_predictions(), [valid_count])
    result = FoldResult(model, predicted, stopping.best_step, seconds, predict_ms, timed_out)
    return result._replace(distant_predictions=distant) if len(distant) else result
