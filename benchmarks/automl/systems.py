"""Each system as `fit(table, seconds) -> predict`. Imports are local: each has its own venv."""

import tempfile
from functools import partial
from unittest import mock

from benchmarks.common import CORES


def fit_autogluon(table, seconds, preset):
    from autogluon.tabular import TabularPredictor

    regression = table.task == "regression"
    directory = tempfile.TemporaryDirectory()
    predictor = TabularPredictor(
        table.target,
        problem_type=table.task,
        eval_metric="root_mean_squared_error" if regression else "log_loss",
        path=directory.name,
        verbosity=0,
    ).fit(
        table.train,
        presets=preset,
        time_limit=seconds,
        num_cpus=CORES,
        num_stack_levels=0,
        # In so short a time, a second level or a trial of one only takes time from the first.
        dynamic_stacking=False,
        ag_args_ensemble={"fold_fitting_strategy": "sequential_local"},
    )
    predictor.persist(max_memory=None)

    def predict(X, _keep=directory):
        if regression:
            return predictor.predict(X)
        return predictor.predict_proba(X)[sorted(predictor.class_labels)]

    return predict


def number_columns(X):
    """LightGBM, inside FLAML too, rejects punctuation in names."""
    return X.set_axis([f"x{j}" for j in range(X.shape[1])], axis=1)


def fit_flaml(table, seconds):
    from flaml import AutoML

    regression = table.task == "regression"
    model = AutoML()
    model.fit(
        number_columns(table.X),
        table.y,
        task="regression" if regression else "classification",
        metric="rmse" if regression else "log_loss",
        time_budget=seconds,
        n_jobs=CORES,
        seed=0,
        verbose=0,
    )
    method = model.predict if regression else model.predict_proba
    return lambda X: method(number_columns(X))


def fit_lightgbm(table, seconds):
    from lightgbm import LGBMClassifier, LGBMRegressor

    train = number_columns(table.X)
    text = train.select_dtypes(exclude="number").columns
    types = {name: train[name].astype("category").dtype for name in text}
    regression = table.task == "regression"
    model = (LGBMRegressor if regression else LGBMClassifier)(n_jobs=CORES, verbose=-1)
    model.fit(train.astype(types), table.y)
    method = model.predict if regression else model.predict_proba
    return lambda X: method(number_columns(X).astype(types))


def fit_evofit(table, seconds, seed=0, **settings):
    import evofit as ef

    regression = table.task == "regression"
    estimator_class = ef.AutoRegressor if regression else ef.AutoClassifier
    model = estimator_class(
        time_budget=seconds, random_state=seed, n_jobs=CORES, verbose=0, **settings
    )
    model.fit(table.X, table.y, groups=table.groups)
    return model.predict if regression else model.predict_proba


def fit_with_random_features(table, seconds, seed=0):
    from benchmarks.automl.random_features import RandomFeatureSearchJob

    with mock.patch("evofit.automl.feature_search.search.FeatureSearchJob", RandomFeatureSearchJob):
        return fit_evofit(table, seconds, seed)


SYSTEMS = {
    "autogluon": partial(fit_autogluon, preset="best_quality"),
    "autogluon-v150": partial(fit_autogluon, preset="best_quality_v150"),
    "flaml": fit_flaml,
    "lightgbm": fit_lightgbm,
    "evofit": fit_evofit,
    "evofit-no-features": partial(fit_evofit, breed_features=False),
    "evofit-random-proposals": partial(fit_evofit, optimizer="random"),
    "evofit-random-features": fit_with_random_features,
}
