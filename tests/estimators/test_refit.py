"""`refit` trains the same features, members and hyperparameters on new rows."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import evofit as ef
from evofit.automl.genome import CandidateConfig
from evofit.automl.template import ModelTemplate, RefitPlan
from evofit.automl.worker_dataset import WorkerDataset
from evofit.cli import main

OPTIONS = {"max_trials": 2, "learners": ["linear", "knn"], "cv": 3, "n_jobs": 1}
OPTIONS |= {"random_state": 0, "verbose": 0}
FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-3-complete"


def make_trips(row_count=300, seed=0, cities=("Oslo", "Lima")):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"constant": 1, "city": rng.choice(cities, row_count)})
    X["start"] = rng.uniform(0, 100, row_count)
    X["end"] = X["start"] + rng.uniform(0, 3, row_count)
    fare = X["end"] - X["start"] + 5 * (X["city"] == "Pune") + rng.normal(0, 0.1, row_count)
    return X, fare.rename("fare")


def list_members(model):
    members = model.leaderboard_[1:].query("weight > 0")
    return sorted(
        (row.model, str(row.params), round(row.weight, 9)) for row in members.itertuples()
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("trips") / "model.evofit"
    options = OPTIONS | {"learners": ["lightgbm", "knn"], "cv": 2}
    ef.AutoRegressor(**options).fit(*make_trips(500)).save(path)
    return ef.load(path).set_params(n_jobs=1)


def test_refit_keeps_the_members_and_learns_only_the_new_rows(model, monkeypatch):
    X, y = make_trips(600, seed=1, cities=("Oslo", "Lima", "Pune"))
    before, jobs, run = model.predict(X), [], WorkerDataset.__call__
    monkeypatch.setattr(WorkerDataset, "__call__", lambda *x: jobs.append(x[1]) or run(*x))
    shuffled = X.assign(constant=y, extra=y).iloc[:, ::-1]
    updated = model.refit(shuffled, 100 + 10 * y)
    assert np.array_equal(model.predict(X), before)
    assert list_members(updated) == list_members(model)
    assert len(jobs) == 2 * len(list_members(model))
    assert len(model.features_) and updated.features_.equals(model.features_)
    assert updated.columns_.equals(model.columns_)

    X, y = make_trips(1000, seed=2, cities=("Oslo", "Lima", "Pune"))
    scores = updated.evaluate(X, 100 + 10 * y, baseline=model)
    assert scores["r2"] > 0.97 and scores["is_significant"]
    assert updated.score_ == pytest.approx(scores["rmse"], rel=0.35)
    assert 0.85 < scores["interval_coverage"] < 0.98


def test_refit_on_the_same_rows_gives_the_same_model():
    X, y = make_trips()
    model = ef.AutoClassifier(**OPTIONS).fit(X, y > 1)
    updated = model.refit(X, y > 1).refit(X, y > 1)
    assert updated.predict_proba(X) == pytest.approx(model.predict_proba(X), abs=0.02)


def test_generated_features_follow_their_columns_when_others_shift():
    X, y = make_trips(500)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(X.index % 400, "D")
    X.insert(0, "day", np.random.default_rng(0).permutation(days))
    model = ef.AutoRegressor(**OPTIONS | {"learners": ["lightgbm"], "max_trials": 1, "cv": 2})
    updated = model.set_params(max_trials=2).fit(X, y).refit(X.assign(day=pd.NaT), y)
    assert len(updated.model_.encoder.feature_specs) < len(model.model_.encoder.feature_specs)
    assert updated.features_["formula"][0] == model.features_["formula"][0]
    assert updated.score_ < 0.2


def test_refit_keeps_the_classes_the_positive_class_and_a_set_threshold():
    X, y = make_trips()
    model = ef.AutoClassifier(**OPTIONS).fit(X, np.where(y > 2.5, "long", "short"))
    updated = model.set_threshold(0.2).refit(X, np.where(y > 0.5, "Long", "Short"))
    assert updated.classes_.tolist() == ["long", "short"]
    assert (updated.pos_label_, updated.threshold_) == ("long", 0.2)
    with pytest.raises(ef.EvofitError, match="'other', which is not one of the model's classes"):
        model.refit(X, np.where(y > 1, "long", "other"))


def test_refit_keeps_the_kind_of_splits_and_the_exposure():
    X, y = make_trips()
    groups, options = X.index // 5, OPTIONS | {"max_trials": 1}
    model = ef.AutoRegressor(exposure_column="end", **options).fit(X, y, groups=groups)
    with pytest.raises(ef.EvofitError, match="Pass groups"):
        model.refit(X, y)
    updated = model.refit(X, y, groups=groups)
    assert np.array_equal(updated.predict(X.assign(end=2 * X["end"])), 2 * updated.predict(X))
    model = ef.AutoRegressor(time_column="start", **options).fit(X, y)
    assert model.refit(*make_trips(seed=1)).summary_.is_temporal


def test_refit_of_a_timed_search_plans_for_a_third_of_its_time(model):
    template = ModelTemplate.from_model(model.model_, model.summary_)
    summary = replace(template.summary, row_count=20_000, fold_count=8)
    template = replace(template, summary=summary, members=[template.members[0]._replace(seconds=2)])
    ample, short, untimed = (
        RefitPlan.from_templates([template], 20_000, seconds, 1, is_timed=is_timed)
        for seconds, is_timed in ((60, True), (15, True), (15, False))
    )
    assert (ample.sampling.fold_count, ample.time_factor) == (6, 1)
    assert short.sampling.fold_count == 2 and 2 * 2 * short.time_factor < 15 / 4
    assert untimed.time_factor == 1


def test_refit_clones_a_loaded_custom_learner(tmp_path):
    learner = ef.CustomLearner(Ridge(alpha=1e-3), {"alpha": ef.Float(1e-4, 1e-2)})
    options = OPTIONS | {"learners": [learner], "max_trials": 1}
    X, y = make_trips(100)
    ef.AutoRegressor(**options).fit(X.to_numpy()[:, 2:], y).save(tmp_path / "model.evofit")
    updated = ef.load(tmp_path / "model.evofit").refit(X.to_numpy()[:, 2:], -y)
    assert updated.model_.members[0].fold_models[0]["learner"]["estimator"].alpha == 1e-3
    assert updated.score(X.to_numpy()[:, 2:], -y) > 0.5


def test_refit_fits_a_shared_member_once_for_all_targets(monkeypatch):
    X, _ = make_trips(200)
    Y = pd.DataFrame({"sine": np.sin(X["start"] / 9), "cosine": np.cos(X["start"] / 9)})
    model = ef.AutoRegressor(**OPTIONS | {"learners": ["kernel"], "max_trials": 1}).fit(X, Y)
    shapes, run = [], WorkerDataset.__call__
    monkeypatch.setattr(WorkerDataset, "__call__", lambda *x: shapes.append(x[0].y.ndim) or run(*x))
    updated = model.refit(X, -Y[["cosine", "sine"]])
    assert shapes.count(2) == 3 and updated.score(X, -Y) > 0.95
    assert list(map(list_members, updated.estimators_)) == list(
        map(list_members, model.estimators_)
    )


def test_refit_and_baseline_use_the_related_tables():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"customer": np.arange(150), "age": rng.normal(size=150)})
    old, new = ({"orders": pd.DataFrame({"customer": rng.integers(150, size=600)})} for _ in "ab")
    y_old, y_new = (np.bincount(each["orders"]["customer"], minlength=150) for each in (old, new))
    options = OPTIONS | {"max_trials": 1, "learners": ["linear"]}
    model = ef.AutoRegressor(relations=[ef.Relation("orders", on="customer")], **options)
    updated = model.fit(X, y_old, tables=old).refit(X, 2 * y_new, tables=new)
    scores = updated.evaluate(X, 2 * y_new, tables=new, baseline=model)
    assert scores["r2"] > 0.95 and scores["rmse_difference_high"] < 0
    plain = ef.AutoRegressor(**options).fit(X, y_new)
    assert plain.evaluate(X, 2 * y_new, tables=new, baseline=updated)["rmse_difference_low"] > 0


def test_refit_recovers_the_members_of_a_format_3_model():
    model, X = (
        ef.load(FIXTURES / "tweedie").set_params(n_jobs=1, verbose=0),
        pd.read_csv(FIXTURES / "table.csv"),
    )
    updated = model.refit(X, X[model.summary_.target_name])
    keys = {CandidateConfig.from_data(x["setting"]).key for x in model.summary_.member_specs}
    assert keys <= set(model.summary_.candidate_keys)
    assert np.corrcoef(updated.predict(X), model.predict(X))[0, 1] > 0.98
    with pytest.raises(ef.EvofitError, match="earlier evofit"):
        ef.load(FIXTURES.parent / "format-2" / "regressor.evofit").refit(X, X["price"])


def test_refit_command_writes_a_new_run(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("old.evofit")
    X, y = make_trips(seed=1)
    X.assign(fare=-y).to_csv("new.csv", index=False)
    command = ["refit", "old.evofit", "new.csv", "--out", "run2", "--jobs", "1"]
    main(command)
    assert "refitted in" in capsys.readouterr().out and (tmp_path / "run2/report.html").exists()
    assert ef.load("run2").score(X, -y) > 0.9
    with pytest.raises(SystemExit, match="already holds a run"):
        main(command)


def test_refit_keeps_an_additive_model_monotonic_and_proportional():
    X, y = make_trips(200)
    X["length"], X["hours"] = X.pop("end") - X["start"], np.linspace(0.5, 2, len(X))
    options = OPTIONS | {"learners": None, "max_trials": 1, "cv": 2, "metric": "poisson"}
    options |= {"monotonic_constraints": {"length": 1}, "exposure_column": "hours"}
    model = ef.AutoRegressor(additive=True, **options).fit(X, y.abs() * X["hours"])
    updated = model.refit(X, (np.sin(2 * X["length"]) + 2) * X["hours"])
    predicted = updated.predict(X)
    assert (updated.predict(X.assign(length=X["length"] + 0.5)) >= predicted).all()
    assert np.array_equal(updated.predict(X.assign(hours=2 * X["hours"])), 2 * predicted)
    assert "length" in set(updated.shape_functions_["term"])
