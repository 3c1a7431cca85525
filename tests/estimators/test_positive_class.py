"""Metrics, thresholds, reasons, files and the report all refer to one positive class."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import evofit as ef
from evofit.cli import main
from evofit.objectives.targets import choose_positive_index

OPTIONS = {"max_trials": 1, "learners": ["linear"], "cv": 3, "n_jobs": 1, "random_state": 0}
OPTIONS["verbose"] = 0


def make_loans(row_count=1200, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["debt", "income", "age"])
    risk = 1 / (1 + np.exp(2.5 - X["debt"] + X["income"] - 0.5 * X["age"]))
    return X, pd.Series(np.where(rng.random(row_count) < risk, "bad", "good"), name="status")


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("loans") / "model.evofit"
    ef.AutoClassifier(metric="f1", **OPTIONS).fit(*make_loans()).save(path)
    return path


@pytest.mark.parametrize(
    ("rare", "common", "expected"),
    [
        ("fraud", "legit", "fraud"),
        ("z", "a", "z"),
        (1, 2, 1),
        (-1, 1, -1),
        ("no", "yes", "yes"),
        ("no", "YES", "YES"),
        ("N", "Y", "Y"),
        ("false", "TRUE", "TRUE"),
        (False, True, True),
        (0, 1, 1),
        (0.0, 1.0, 1.0),
        ("0", "1", "1"),
    ],
)
def test_default_positive_class_is_the_affirmative_or_the_rarer(rare, common, expected):
    classes, y = np.unique([rare, common, common], return_inverse=True)
    assert classes[choose_positive_index(classes, y)] == expected


def test_scores_refer_to_a_positive_class_that_sorts_first(model_path):
    model = ef.load(model_path)
    X, y = make_loans(seed=1)
    is_bad, risk, labels = y == "bad", model.predict_proba(X)[:, 0], model.predict(X) == "bad"
    expected = {
        "f1": metrics.f1_score(is_bad, labels),
        "recall": metrics.recall_score(is_bad, labels),
        "average_precision": metrics.average_precision_score(is_bad, risk),
        "auc": metrics.roc_auc_score(is_bad, risk),
    }
    scores = model.evaluate(X, y)
    assert scores[list(expected)].tolist() == pytest.approx(list(expected.values()))
    assert scores["false_negatives"] == (is_bad & ~labels).sum()
    assert abs(model.score_ - expected["f1"]) < 0.15
    assert model.classes_.tolist() == ["bad", "good"] and model.pos_label_ == "bad"


def test_threshold_and_costs_apply_to_the_positive_class(model_path):
    model, (X, _) = ef.load(model_path), make_loans(seed=1)
    risk = model.predict_proba(X)[:, 0]
    assert np.array_equal(model.predict(X) == "bad", risk > model.threshold_)
    assert model.set_threshold(false_negative_cost=19).threshold_ == pytest.approx(0.05)
    assert np.array_equal(model.predict(X) == "bad", risk > 0.05)


def test_reasons_explain_the_positive_class_in_one_direction(model_path):
    model, X = ef.load(model_path), make_loans(40, seed=1)[0]
    values = model.explain(X)
    assert values.sum(axis=1).to_numpy() == pytest.approx(model.predict_proba(X)[:, 0])
    for direction, sign in (("up", 1), ("down", -1)):
        reasons, signed = model.reasons(X, 2, direction=direction), sign * values[list(X)]
        assert np.array_equal((reasons != "").sum(axis=1), (signed > 0).sum(axis=1).clip(upper=2))
        for text, column in zip(reasons["reason_1"], signed.idxmax(axis=1), strict=True):
            assert not text or (f"bad {direction}" in text and f"because {column} " in text)
    with pytest.raises(ef.EvofitError, match="direction"):
        model.reasons(X, direction="adverse")


def test_onnx_file_keeps_the_positive_class(model_path, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, X = ef.load(model_path).set_threshold(0.1), make_loans(100, seed=1)[0]
    model.to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (labels,) = session.run(["prediction"], {name: X[name].to_numpy() for name in X})
    assert np.array_equal(labels == "bad", model.predict_proba(X)[:, 0] > 0.1)
    assert json.loads(session.get_modelmeta().custom_metadata_map["positive_class"]) == "bad"


def test_resumed_run_keeps_its_positive_class(tmp_path):
    X, y = make_loans(200)
    options = OPTIONS | {"run_dir": tmp_path}
    assert ef.AutoClassifier(pos_label="good", **options).fit(X, y).pos_label_ == "good"
    assert ef.AutoClassifier(**options).fit(X, y).pos_label_ == "good"
    with pytest.raises(ef.EvofitError, match="positive_class was"):
        ef.AutoClassifier(pos_label="bad", **options).fit(X, y)


@pytest.mark.parametrize(
    ("pos_label", "expected"),
    [(None, ["bad", True]), ("good", ["good", True]), ({"old": False}, ["bad", False])],
)
def test_each_target_has_its_own_positive_class(pos_label, expected):
    X, y = make_loans(120)
    Y = pd.DataFrame({"status": y, "old": X["age"] > -1})
    assert ef.AutoClassifier(pos_label=pos_label, **OPTIONS).fit(X, Y).pos_label_ == expected


@pytest.mark.parametrize(
    ("estimator_type", "y", "message"),
    [
        (ef.AutoClassifier, ["bad", "good"] * 30, "pos_label contains 'bda'.*bad"),
        (ef.AutoClassifier, ["a", "b", "bda"] * 20, "requires two classes; got 3"),
        (ef.AutoRegressor, np.arange(60), "requires two classes; got a numeric"),
        (ef.AutoClassifier, [["a", "b"], ["b", "a"]] * 30, "must be a class of a binary target"),
    ],
)
def test_invalid_pos_label_is_rejected(estimator_type, y, message):
    with pytest.raises(ef.EvofitError, match=message):
        estimator_type(pos_label="bda", **OPTIONS).fit(make_loans(60)[0], y)


def test_commands_take_and_name_the_positive_class(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, y = make_loans(200)
    X.assign(status=np.where(y == "bad", 0, 1)).to_csv("loans.csv", index=False)
    options = "--max-trials 1 --learners linear --cv 2 --jobs 1"
    main(f"fit loans.csv --target status --pos-label 0 {options}".split())
    assert "Positive class: '0'" in capsys.readouterr().err
    assert "predicts &#39;0&#39; at a probability" in (tmp_path / "run/report.html").read_text(
        "utf-8"
    )
    main(["predict", "run", "loans.csv", "--explain", "1", "--direction", "up", "--out", "p.csv"])
    assert pd.read_csv("p.csv")["reason_1"].dropna().str.startswith("Chance of 0 up").all()
