import pickle
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score, make_scorer, mean_absolute_error
from sklearn.model_selection import ShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import evofit as ef
from evofit.automl.worker_dataset import WorkerDataset
from evofit.learners import get_builtin_learners

QUICK = {"max_trials": 3, "cv": 3, "n_jobs": 1, "random_state": 0, "verbose": 0}
CHEAP = QUICK | {"learners": ["linear", "knn"]}


def make_regressor(**options):
    return ef.AutoRegressor(**CHEAP | options)


def make_classifier(**options):
    return ef.AutoClassifier(**CHEAP | options)


@pytest.mark.parametrize("make_estimator", [make_regressor, make_classifier])
def test_scikit_learn_checks(make_estimator):
    expected = {
        "check_sample_weight_equivalence_on_dense_data": "repeated rows fall into other folds",
        "check_sample_weight_equivalence_on_sparse_data": "repeated rows fall into other folds",
        "check_dtype_object": "a cell of any type is read as text, so a dict raises no TypeError",
    }
    check_estimator(
        make_estimator(max_trials=2, cv=2), expected_failed_checks=expected, on_skip=None
    )


@pytest.mark.parametrize("classes", [False, True])
def test_model_with_every_learner_is_accurate_and_survives_saving(classes, houses, tmp_path):
    X, y = houses
    y = pd.qcut(y, 3, ["low", "mid", "top"]) if classes else y
    model = (ef.AutoClassifier if classes else ef.AutoRegressor)(
        **QUICK | {"max_trials": 30, "cv": 2}
    )
    model.fit(X[:220], y[:220])
    assert model.score(X[220:], y[220:]) > (0.85 if classes else 0.98)
    defaults = {name for name, learner in get_builtin_learners().items() if learner.is_default}
    assert set(model.leaderboard_["model"][1:]) == defaults - {"sparse_linear"}  # it needs text
    assert not [t for t in model.records_.select_records("trial") if t["state"] == "failed"]

    model.save(tmp_path / "m.evofit")
    names = zipfile.ZipFile(tmp_path / "m.evofit").namelist()
    assert all(name.endswith((".npy", ".json")) for name in names)
    method = "predict_proba" if classes else "predict"
    for copy in (ef.load(tmp_path / "m.evofit"), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(getattr(copy, method)(X), getattr(model, method)(X))
        assert np.array_equal(copy.predict(X), model.predict(X))
        assert copy.leaderboard_.equals(model.leaderboard_)


def test_candidate_is_fitted_once_across_stacks(houses, monkeypatch):
    jobs, fit = [], WorkerDataset.__call__
    monkeypatch.setattr(
        WorkerDataset, "__call__", lambda self, job: jobs.append(job) or fit(self, job)
    )
    model = make_regressor(max_trials=60, optimizer=ef.SSE(population=8)).fit(*houses)
    assert len({repr(job) for job in jobs}) == len(jobs)
    trials = model.records_.select_records("trial")
    assert len(jobs) / 3 < sum(t["params"]["linear"] + t["params"]["knn"] for t in trials)


def test_holdout_score_is_unbiased_by_a_search_on_noise():
    rng = np.random.default_rng(0)
    model = make_regressor(max_trials=60).fit(rng.normal(size=(400, 20)), rng.normal(size=400))
    assert model.score_ > 0.98 * model.summary_.baseline_score


def test_pandas_polars_and_numpy_agree(houses):
    X, y = houses
    expected = make_regressor().fit(X, y).predict(X)
    for table, target in ((pl.from_pandas(X), pl.Series(y)), (X.to_numpy(), y.tolist())):
        assert np.array_equal(make_regressor().fit(table, target).predict(table), expected)


def test_estimator_works_in_a_pipeline_and_cross_validation(houses):
    X, y = houses
    assert (
        cross_val_score(
            make_pipeline(StandardScaler(), make_regressor()), X[["area", "age"]], y, cv=2
        ).min()
        > 0.7
    )


@pytest.mark.parametrize("labels", [[False, True], [-1, 700], ["None", "01"], [2.0, 5.0], [1, "a"]])
def test_predict_preserves_label_types(labels, houses, tmp_path):
    X, price = houses
    y = pd.Series([labels[int(is_expensive)] for is_expensive in price > price.median()])
    make_classifier().fit(X, y).save(tmp_path / "m")
    predicted = ef.load(tmp_path / "m").predict(X)
    assert (predicted == y).mean() > 0.9
    assert {type(label) for label in predicted.tolist()} == set(map(type, labels))


def test_fit_handles_a_singleton_class_missing_targets_and_few_rows(houses):
    X, price = houses
    y = np.where(price > price.median(), "dear", "cheap").astype(object)
    y[0], y[1] = "odd", None
    model = make_classifier(learners=None, max_trials=17, cv=2).fit(X[:13], y[:13])
    assert model.classes_.tolist() == ["cheap", "dear", "odd"] and np.isnan(model.score_)
    assert model.predict_proba(X).sum(axis=1) == pytest.approx(1)
    assert not [
        t["error"] for t in model.records_.select_records("trial") if t["state"] == "failed"
    ]


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_predictions_are_invariant_to_target_scale(scale, houses):
    X, y = houses
    assert make_regressor().fit(X, y * scale).predict(X) / scale == pytest.approx(
        make_regressor().fit(X, y).predict(X), rel=1e-3
    )


def test_log_loss_of_a_perfect_fit_is_not_negative(houses):
    X, _ = houses
    model = make_classifier(learners=["extra_trees", "lightgbm"]).fit(X, X["city"])
    assert 0 <= model.leaderboard_["score"].min() <= model.leaderboard_["score"][0] < 0.01


def test_constant_inputs_or_target_predict_the_mean(houses):
    X, y = houses
    assert make_regressor().fit(X, y * 0 + 7).predict(X[:2]).tolist() == [7, 7]
    assert make_regressor().fit(X.assign(one=1)[["one"]], y).predict([[1]]) == pytest.approx(
        y.mean()
    )


@pytest.mark.parametrize("learner", get_builtin_learners())
def test_sample_weights_decide_between_two_populations(learner):
    X = np.random.default_rng(0).normal(size=(400, 1))
    heavy = np.arange(400) % 2 == 0
    model = make_regressor(learners=[learner], max_trials=1, cv=2)
    model.fit(X, np.where(heavy, X[:, 0], -X[:, 0]), sample_weight=np.where(heavy, 1, 0.001))
    assert model.score(X, X[:, 0]) > 0.6


def test_metric_accepts_names_and_scorers(houses):
    named = make_regressor(metric="mae").fit(*houses)
    scorer = make_regressor(metric=make_scorer(mean_absolute_error, greater_is_better=False)).fit(
        *houses
    )
    assert named.score_ == pytest.approx(-scorer.score_) and 5 < named.score_ < 20
    for metric, message in (
        ("rsme", "Did you mean 'rmse'"),
        ("auc", "regression"),
        (mean_absolute_error, "scorer"),
    ):
        with pytest.raises(ef.EvofitError, match=message):
            make_regressor(metric=metric).fit(*houses)


def test_threshold_is_tuned_for_f1():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 2))
    y = np.where(X[:, 0] + rng.logistic(size=6000) > 3, "yes", "no")
    plain, tuned = (
        make_classifier(metric=m, max_trials=1).fit(X[:3000], y[:3000]) for m in (None, "f1")
    )
    scores = [f1_score(y[3000:], m.predict(X[3000:]), pos_label="yes") for m in (plain, tuned)]
    assert scores[1] > scores[0] + 0.15


def test_cv_accepts_overlapping_splits(houses):
    assert (
        make_regressor(cv=ShuffleSplit(3, test_size=0.4, random_state=0))
        .fit(*houses)
        .score(*houses)
        > 0.95
    )


def test_latency_limit_shrinks_the_model(houses):
    model = make_regressor(max_trials=6, max_predict_ms=1e-3).fit(*houses)
    assert [len(member.fold_models) for member in model.model_.members] == [1]


def test_fit_reports_leaks_and_dropped_columns(houses, capsys):
    X, y = houses
    model = make_regressor(verbose=1).fit(X.assign(tax=y * 0.25, country="NO"), y)
    stderr = capsys.readouterr().err
    assert "Column 'tax' alone nearly determines" in stderr and "Column 'area'" not in stderr
    assert "Dropped 'country': it is constant" in stderr
    assert model.importances(X.assign(tax=y * 0.25)).index[0] == "tax"


def test_custom_learners_are_searched_and_saved_without_pickle(houses, tmp_path):
    ridge = ef.CustomLearner(Ridge(), {"alpha": ef.Float(1e-3, 1e3, log=True)})
    model = make_regressor(learners=[ridge], max_trials=12, run_dir=tmp_path).fit(*houses)
    assert (
        len(
            {x["params"].get("Ridge.alpha") for x in model.records_.select_records("trial")}
            - {None}
        )
        > 1
    )
    assert np.array_equal(
        ef.load(tmp_path / "model.evofit").predict(houses[0]), model.predict(houses[0])
    )

    odd = make_pipeline(FunctionTransformer(np.nan_to_num), Ridge())
    make_regressor(learners=[odd], max_trials=1).fit(*houses).save(tmp_path / "odd")
    with pytest.raises(ef.EvofitError, match="trusted="):
        ef.load(tmp_path / "odd")
    assert ef.load(tmp_path / "odd", trusted=["numpy.*", "sklearn.*"]).score(*houses) > 0.5
