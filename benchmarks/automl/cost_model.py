"""Compare the cost model's estimates with measured CPU time, for each learner's default config.

python -m benchmarks.automl.cost_model
"""

import time
from collections import defaultdict
from unittest import mock

import pandas as pd

import evofit as ef
from benchmarks.automl.tables import load_table
from benchmarks.common import print_table
from evofit.learners import resolve_learners

TABLES = ["concrete", "vehicle", "phoneme", "adult@5000"]


def measure_ratio(learner, table):
    """Return the lowest ratio, over the folds, of measured to estimated seconds."""

    def fit_fold(params, fold):
        start = time.process_time()
        state = fit(params, fold)
        seconds = time.process_time() - start
        estimate = learner.estimate_min_seconds(params, fold.shape)
        if hasattr(learner, "estimate_round_seconds"):  # its estimate is for 100 rounds
            estimate *= fold.early_stopping.best_step / 100
        ratios.append(seconds / estimate)
        return state

    fit, ratios = learner.fit, []
    estimator = ef.AutoRegressor if table.task == "regression" else ef.AutoClassifier
    options = {"max_trials": 1, "cv": 2, "n_jobs": 1, "random_state": 0, "verbose": 0}
    with mock.patch.object(learner, "fit", fit_fold):
        estimator(learners=[learner.name], **options).fit(table.X, table.y)
    return min(ratios)


def main():
    ratios = defaultdict(dict)
    for table in map(load_table, TABLES):
        for name, learner in resolve_learners(None, exportable=True).items():
            ratios[table.name][name] = measure_ratio(learner, table)
    print_table("Measured over estimated seconds", pd.DataFrame(ratios), digits=2)


if __name__ == "__main__":
    main()
