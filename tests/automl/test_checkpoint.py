"""Resuming a run directory after failures, kills and lost files."""

import re
import shutil
from contextlib import suppress

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import evofit as ef
from evofit.automl.candidate_cache import CandidateStore
from evofit.learners import get_builtin_learners
from evofit.storage import read_run

FAST_OPTIONS = {
    "learners": ["linear", "knn"],
    "cv": 3,
    "n_jobs": 1,
    "random_state": 0,
    "verbose": 0,
}


def test_resume_retries_a_reported_failure(houses, tmp_path, monkeypatch):
    model = ef.AutoRegressor(max_trials=3, run_dir=tmp_path, **FAST_OPTIONS)
    with monkeypatch.context() as patch:
        patch.setattr(get_builtin_learners()["knn"], "libraries", ("no_such_library",))
        with pytest.warns(UserWarning, match="'knn' failed 1 time.*no_such_library"):
            model.fit(*houses)
    assert "knn" in set(model.fit(*houses).leaderboard_["model"])
    assert "failed" not in {t["state"] for t in read_run(tmp_path).select_records("trial")}


def test_resume_retries_a_failure_after_the_budget_is_spent(houses, tmp_path, monkeypatch):
    model = ef.AutoRegressor(max_trials=4, run_dir=tmp_path, **FAST_OPTIONS)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="'knn' failed"):
        patch.setattr(get_builtin_learners()["knn"], "libraries", ("no_such_library",))
        model.fit(*houses)
    journal = tmp_path / "journal.jsonl"
    journal.write_text(re.sub(r'"elapsed":[^,}]+', '"elapsed":600', journal.read_text()))
    assert "knn" in set(model.set_params(time_budget=600).fit(*houses).leaderboard_["model"])


def test_resume_after_every_candidate_equals_an_uninterrupted_fit(houses, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def save_and_raise(store, candidate, save=CandidateStore.save_candidate):
        save(store, candidate)
        raise Killed

    expected = ef.AutoRegressor(max_trials=10, **FAST_OPTIONS).fit(*houses).predict(houses[0])
    model = ef.AutoRegressor(max_trials=10, run_dir=tmp_path, **FAST_OPTIONS)
    monkeypatch.setattr(CandidateStore, "save_candidate", save_and_raise)
    while not hasattr(model, "model_"):
        with suppress(Killed):
            model.fit(*houses)
    assert np.array_equal(model.predict(houses[0]), expected)


def test_fit_does_not_overwrite_a_model_without_its_run(houses, tmp_path):
    (tmp_path / "model.evofit").write_bytes(b"existing")
    with pytest.raises(ef.EvofitError, match="would be overwritten"):
        ef.AutoRegressor(max_trials=1, run_dir=tmp_path, **FAST_OPTIONS).fit(*houses)
    assert (tmp_path / "model.evofit").read_bytes() == b"existing"


def test_resume_refits_missing_candidates_and_keeps_a_better_saved_model(houses, tmp_path):
    X, y = houses[0], np.abs(houses[0]["area"] - 100)
    expected = ef.AutoRegressor(max_trials=3, run_dir=tmp_path, **FAST_OPTIONS).fit(X, y).predict(X)
    shutil.rmtree(tmp_path / "members")
    with pytest.warns(UserWarning, match="earlier model is better"):
        ef.AutoRegressor(max_trials=1, run_dir=tmp_path, **FAST_OPTIONS).fit(X, y)
    assert np.array_equal(ef.load(tmp_path).predict(X), expected)
    again = ef.AutoRegressor(max_trials=3, run_dir=tmp_path, **FAST_OPTIONS).fit(X, y)
    assert np.array_equal(again.predict(X), expected) and not again.summary_["problems"]


@pytest.mark.filterwarnings("ignore:No learner finished")
def test_resume_with_a_larger_budget_uses_more_rows(tmp_path):
    X = np.random.default_rng(0).normal(size=(6000, 40))
    options = FAST_OPTIONS | {"run_dir": tmp_path, "learners": ["linear"], "max_trials": 1}
    y = X[:, 0] + X[:, 1] ** 2 / 20
    assert ef.AutoRegressor(0.02, **options).fit(X, y).summary_["rows"] < 3000
    for _ in range(2):
        assert ef.AutoRegressor(**options).fit(X, y).summary_["rows"] == 6000
        assert read_run(tmp_path).settings["plan"][0] == 6000
    assert len(read_run(tmp_path).select_records("trial")) == 1


def test_resume_loads_a_custom_learner_with_its_own_types(houses, tmp_path):
    from lightgbm import LGBMRegressor

    options = FAST_OPTIONS | {"learners": ["linear", LGBMRegressor(n_estimators=5, verbose=-1)]}
    for trials in (2, 4):
        ef.AutoRegressor(max_trials=trials, run_dir=tmp_path, **options).fit(*houses)
    assert "restart" not in {record["kind"] for record in read_run(tmp_path).journal}


def test_resume_refits_a_custom_learner_that_cannot_be_deserialized(houses, tmp_path):
    def fit_pipeline(trials):
        learner = make_pipeline(FunctionTransformer(lambda x: x), Ridge())
        options = FAST_OPTIONS | {"learners": [learner], "run_dir": tmp_path}
        return learner, ef.AutoRegressor(max_trials=trials, **options).fit(*houses)

    first = fit_pipeline(1)  # kept alive, so that the next lambda has another address
    with pytest.warns(UserWarning, match="fitted again.*top level of a module"):
        assert fit_pipeline(2)[1].score(*houses) > first[1].score(*houses) - 0.01


def test_missing_optional_learner_is_skipped_unless_requested(houses, monkeypatch):
    monkeypatch.setattr(get_builtin_learners()["xgboost"], "libraries", ("no_such_library",))
    model = ef.AutoRegressor(max_trials=1, **FAST_OPTIONS | {"learners": None}).fit(*houses)
    assert "xgboost" not in model.records_.settings["space"]
    with pytest.raises(ImportError, match=r"\[xgboost\]"):
        model.set_params(learners=["xgboost"]).fit(*houses)
