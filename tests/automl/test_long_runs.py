import signal
import sys

import numpy as np
import psutil
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.model_selection import ShuffleSplit

import evofit as ef
from evofit.automl.worker_dataset import WorkerDataset
from evofit.storage import read_run

FAST_OPTIONS = {
    "learners": ["linear", "knn"],
    "cv": 3,
    "n_jobs": 1,
    "random_state": 0,
    "verbose": 0,
}


@pytest.mark.parametrize("optimizer", ["auto", "tpe"])
def test_resumed_fit_repeats_no_job_and_equals_an_uninterrupted_fit(
    optimizer, houses, tmp_path, monkeypatch
):
    options = FAST_OPTIONS | {"optimizer": optimizer}
    jobs, fit = [], WorkerDataset.__call__
    monkeypatch.setattr(
        WorkerDataset, "__call__", lambda self, job: jobs.append(job) or fit(self, job)
    )
    uninterrupted = ef.AutoRegressor(max_trials=30, **options).fit(*houses)
    job_count = len(jobs)
    for trials in (2, 11, 30):
        resumed = ef.AutoRegressor(max_trials=trials, run_dir=tmp_path, **options).fit(*houses)
    assert len(jobs) == 2 * job_count
    assert np.array_equal(resumed.predict(houses[0]), uninterrupted.predict(houses[0]))


def test_resume_rejects_changed_data(houses, tmp_path):
    X, y = houses
    model = ef.AutoRegressor(max_trials=1, run_dir=tmp_path, **FAST_OPTIONS).fit(X, y)
    with pytest.raises(ef.EvofitError, match="data was"):
        model.fit(X.assign(area=X["area"] + 1), y)
    with pytest.raises(ef.EvofitError, match="target was"):
        model.fit(X, 2 * y)


def test_resume_rejects_changed_splits_from_the_same_splitter(houses, tmp_path):
    model = ef.AutoRegressor(
        max_trials=1, run_dir=tmp_path, **FAST_OPTIONS | {"cv": ShuffleSplit(2)}
    )
    model.fit(*houses)
    with pytest.raises(ef.EvofitError, match="cv was"):
        model.fit(*houses)


def test_fit_result_is_independent_of_n_jobs():
    X = np.random.default_rng(0).normal(size=(600, 10))
    one, two = (
        ef.AutoRegressor(max_trials=8, **FAST_OPTIONS | {"n_jobs": n}).fit(X, np.abs(X[:, 0]))
        for n in (1, 2)
    )
    assert np.array_equal(one.predict(X), two.predict(X))


def test_fit_kills_a_hanging_learner_and_returns_the_fallback_model(houses):
    class HangingRegressor(RegressorMixin, BaseEstimator):
        def fit(self, X, y):
            while True:
                pass

    before = set(psutil.Process().children())
    with pytest.warns(UserWarning, match="fallback|last resort"):
        model = ef.AutoRegressor(1, **FAST_OPTIONS | {"learners": [HangingRegressor()]}).fit(
            *houses
        )
    assert model.score(*houses) > 0.9
    assert set(psutil.Process().children()) <= before


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_fit_command_keeps_its_trials_after_sigkill_and_sigterm(
    houses, start_script, wait_until, tmp_path
):
    X, y = houses
    X.join(y).to_csv(tmp_path / "houses.csv", index=False)
    command = "fit houses.csv --target price --time 500 --learners linear knn --jobs 1"

    def read_trials():
        started = (tmp_path / "run" / "run.json").exists()
        return read_run(tmp_path / "run").select_records("trial") if started else []

    for signal_number in (signal.SIGKILL, signal.SIGTERM):
        earlier = read_trials()
        process = start_script("from evofit.cli import main; main()", *command.split())
        wait_until(lambda earlier=earlier: len(read_trials()) > len(earlier) + 2)
        process.send_signal(signal_number)
        process.communicate()
        trials = read_trials()
        assert [t["genome"] for t in trials[: len(earlier)]] == [t["genome"] for t in earlier]
    assert len({trial["number"] for trial in trials}) == len(trials)
    assert ef.load(tmp_path / "run" / "model.evofit").score(X, y) > 0.9
    assert (tmp_path / "run" / "report.html").exists()
