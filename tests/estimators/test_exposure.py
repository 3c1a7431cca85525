"""Predictions are proportional to `exposure_column`, and are scored as totals."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import PoissonRegressor
from sklearn.tree import DecisionTreeRegressor

import evofit as ef
from evofit.cli import main

OPTIONS = {"max_trials": 1, "learners": ["linear"], "cv": 3, "n_jobs": 1, "random_state": 0}
OPTIONS |= {"verbose": 0, "exposure_column": "years"}


def make_policies(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"age": rng.normal(size=row_count), "years": rng.uniform(0.02, 3, row_count)})
    X["urban"] = rng.integers(2, size=row_count)
    rate = np.exp(0.7 + 0.5 * X["age"] + 0.4 * X["urban"])
    return X, pd.Series(rng.poisson(rate * X["years"]), name="claims")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("policies") / "model.evofit"
    ef.AutoRegressor(metric="poisson", **OPTIONS).fit(*make_policies(1500)).save(path)
    return ef.load(path)


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "tweedie", "learners": ["lightgbm"], "breed_features": False},
        {"metric": "rmse", "learners": ["knn"]},
        {"metric": "pinball:0.8"},
        {"learners": [ef.CustomLearner(DecisionTreeRegressor(max_depth=3), frame=True)]},
    ],
)
def test_predictions_are_proportional_to_the_exposure(options):
    X, y = make_policies()
    model = ef.AutoRegressor(**OPTIONS | options).fit(X, 250.0 * y)
    predicted = model.predict(X)
    assert np.array_equal(model.predict(X.assign(years=2 * X["years"])), 2 * predicted)
    for factor in (0, 1e-9, 1.7, 1e6):
        scaled = model.predict(X.assign(years=factor * X["years"]))
        assert scaled == pytest.approx(factor * predicted, rel=1e-12, abs=0)
    assert np.corrcoef(predicted, y)[0, 1] > 0.7


def test_poisson_fit_agrees_with_a_glm_with_an_offset(model):
    (X, y), (X_new, y_new) = make_policies(1500), make_policies(2000, seed=1)
    glm = PoissonRegressor(alpha=0).fit(X[["age", "urban"]], y / X["years"], X["years"])
    expected = glm.predict(X_new[["age", "urban"]]) * X_new["years"]
    predicted, scores = model.predict(X_new), model.evaluate(X_new, y_new)
    assert np.abs(predicted / expected - 1).mean() < 0.03
    assert scores["poisson"] == pytest.approx(metrics.mean_poisson_deviance(y_new, predicted))
    assert model.score_ == pytest.approx(scores["poisson"], rel=0.25)
    baseline = y.sum() / X["years"].sum() * X_new["years"]
    assert scores["poisson_baseline"] == pytest.approx(
        metrics.mean_poisson_deviance(y_new, baseline), rel=1e-5
    )
    low, high = model.predict_interval(X_new).T
    for rows in (X_new["years"] < 0.7, X_new["years"] > 2):
        assert 0.84 < np.mean(((low <= y_new) & (y_new <= high))[rows]) < 0.98


def test_explanation_includes_the_exposure(model):
    X = make_policies(20, seed=1)[0]
    values = model.explain(X)
    assert values.sum(axis=1).to_numpy() == pytest.approx(model.predict(X))
    assert values["years"].corr(X["years"]) > 0.9 and not model.summary_.notes


def test_onnx_file_is_proportional_to_the_exposure(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model.to_onnx(tmp_path / "model.onnx")
    session, X = onnxruntime.InferenceSession(tmp_path / "model.onnx"), make_policies(50, 1)[0]
    single, double = (
        session.run(["prediction"], {name: table[name].to_numpy(float) for name in X})[0]
        for table in (X, X.assign(years=2 * X["years"]))
    )
    assert single == pytest.approx(model.predict(X), rel=1e-5)
    assert np.array_equal(double, 2 * single)


def test_exposure_applies_to_every_target_and_to_arrays():
    X, y = make_policies(200)
    X, Y = X.to_numpy(), np.column_stack([y, 100 * y + X["years"]])
    options = OPTIONS | {"exposure_column": 1, "learners": ["knn"]}
    model = ef.AutoRegressor(**options).fit(X, Y)
    assert np.array_equal(model.predict(X * [1, 4, 1]), 4 * model.predict(X))


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (np.nan, {}, "'years' must be a finite number >= 0 in every row; got a missing value"),
        (-1, {}, "got -1"),
        (0, {}, "must be > 0 wherever the target is not 0; it is 0 in 1 "),
        (1, {"metric": "rmsle"}, "not proportional"),
        (1, {"exposure_column": "yeers"}, "yeers.*years"),
    ],
)
def test_invalid_exposure_is_rejected_by_fit(value, options, message):
    X, y = make_policies(60)
    X.loc[y.idxmax(), "years"] = value
    with pytest.raises(ef.EvofitError, match=message):
        ef.AutoRegressor(**OPTIONS | options).fit(X, y)


def test_invalid_exposure_is_rejected_by_predict_and_classifiers(model):
    X, y = make_policies(60)
    with pytest.raises(ef.EvofitError, match="got a missing value"):
        model.predict(X.assign(years=np.nan))
    with pytest.raises(ef.EvofitError, match="requires a numeric target"):
        ef.AutoClassifier(**OPTIONS).fit(X, y > 1)


def test_commands_take_an_exposure_and_skip_rows_without_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, y = make_policies(200)
    X.loc[y.index[y == 0][:3], "years"] = 0
    X.assign(claims=y.clip(upper=2)).to_csv("t.csv", index=False)
    options = "--max-trials 1 --learners linear --cv 2 --jobs 1"
    main(f"fit t.csv --target claims --exposure years {options}".split())
    assert "3 rows with a missing target or zero weight or exposure" in capsys.readouterr().err
    main(["predict", "run", "t.csv", "--out", "p.csv"])
    assert np.array_equal(pd.read_csv("p.csv")["prediction"] == 0, X["years"] == 0)
