"""The fits on all rows that end a timed run."""

import numpy as np
import pytest

import evofit as ef
from evofit.automl.candidate_cache import CandidateCache
from evofit.automl.checkpoint import compute_finishing_seconds
from evofit.automl.final_fits import count_final_fits
from evofit.automl.genome import make_default_config
from evofit.automl.jobs import FoldJob
from evofit.automl.worker_dataset import WorkerDataset
from evofit.storage import RunRecords

OPTIONS = {"cv": 4, "n_jobs": 1, "random_state": 0, "verbose": 0, "breed_features": False}
OPTIONS |= {"time_budget": 20, "max_trials": 1, "learners": ["knn"]}


def list_stored_row_counts(model):
    (member,) = model.model_.members
    return [len(each["learner"]["targets"]) for each in member.fold_models]


def test_final_fits_follow_the_weights_and_the_budget(make_worker_data, houses):
    plan, weights = make_worker_data(*houses, parts=4, folds=4).plan, np.array([0.75, 0.24, 0.01])
    counts = {x: count_final_fits(plan, x, weights).tolist() for x in (None, 5, 60, 10**6)}
    assert counts == {None: [0, 0, 0], 5: [0, 0, 0], 60: [6, 2, 1], 10**6: [18, 6, 1]}
    temporal_plan = make_worker_data(*houses, cv="time").plan
    assert count_final_fits(temporal_plan, None, weights).tolist() == [1, 1, 1]


def test_timed_fit_ships_models_of_all_rows_and_a_resume_reuses_them(houses, tmp_path, monkeypatch):
    X, y = houses
    untimed = ef.AutoRegressor(**OPTIONS | {"time_budget": None}).fit(X, y)
    assert list_stored_row_counts(untimed) == [225] * 4
    model = ef.AutoRegressor(run_dir=tmp_path, **OPTIONS).fit(X, y)
    assert list_stored_row_counts(model) == [300] * 5
    assert model.score_ == pytest.approx(untimed.score_)  # it is still measured out of fold
    monkeypatch.setattr(WorkerDataset, "__call__", lambda *_: pytest.fail("A job was repeated."))
    resumed = ef.AutoRegressor(run_dir=tmp_path, **OPTIONS).fit(X, y)
    assert np.array_equal(resumed.predict(X), model.predict(X))


def test_resume_is_charged_for_the_final_fits_once():
    trials = [{"kind": "trial", "elapsed": seconds} for seconds in (20, 48)]
    summaries = [{"kind": "summary", "trials": 2, "seconds": seconds} for seconds in (59, 61)]
    later_trial = {"kind": "trial", "elapsed": 70}
    journals = trials, trials + summaries, [*trials, *summaries, later_trial], summaries
    assert [compute_finishing_seconds(RunRecords("automl", {}, x)) for x in journals] == [
        0,
        11,
        0,
        0,
    ]


def test_latency_limit_bounds_the_final_fits(houses):
    model = ef.AutoRegressor(max_predict_ms=1e-3, **OPTIONS).fit(*houses)
    assert list_stored_row_counts(model) == [300]


def test_fold_models_stand_in_for_final_fits_that_fail(houses, monkeypatch):
    run_job = WorkerDataset.__call__

    def fail_later_fits(data, job):
        if job.fixed_step is not None and job.config.repeat >= 2:
            raise MemoryError
        return run_job(data, job)

    monkeypatch.setattr(WorkerDataset, "__call__", fail_later_fits)
    assert list_stored_row_counts(ef.AutoRegressor(**OPTIONS).fit(*houses)) == [300, 300, 225, 225]


def test_final_fit_that_timed_out_does_not_replace_fold_models(make_worker_data, houses):
    data = make_worker_data(*houses)
    cache, config = CandidateCache(data), make_default_config(data.learners["linear"], data.shape)
    results = {fold: data(FoldJob(config, fold, 0.1)) for fold in range(3)}
    candidate = cache.assemble_candidate(config, results, 0.1)
    refit = data(FoldJob(config, data.plan.make_refit_split(), 0.1))
    assert cache.is_refit_sound(candidate, refit)
    assert not cache.is_refit_sound(candidate, refit._replace(timed_out=True))
