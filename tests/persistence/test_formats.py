"""Files of every earlier format must still open. The fixtures are never regenerated."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evofit as ef
from evofit.automl.worker_dataset import WorkerDataset
from evofit.report import write_report
from evofit.storage import read_run
from evofit.storage.files import FORMAT

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    return Path(shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "stored"))


def read_fixture(stored):
    return pd.read_csv(stored / "table.csv"), json.loads((stored / "expected.json").read_text())


def test_loaded_models_predict_the_stored_outputs(stored):
    X, expected = read_fixture(stored)
    numbers = X[["size", "rooms"]]
    outputs = {
        "regressor": ef.load(stored / "regressor.evofit").predict(X),
        "classifier": ef.load(stored / "automl" / "model.evofit").predict_proba(X),
        "autoencoder": ef.load(stored / "autoencoder" / "model.evofit").score_samples(numbers),
    }
    for name, actual in outputs.items():
        assert actual[:10] == pytest.approx(np.array(expected[name]), rel=1e-3, abs=1e-4)


def test_run_directories_resume_and_report(stored):
    X, _ = read_fixture(stored)
    space = {"kind": ef.Choice(["a", "b"]), "x": ef.Float(0, 1, when={"kind": "b"})}
    ef.minimize(
        lambda p: p.get("x", 2), space, 25, optimizer="sse", run_dir=stored / "search", verbose=0
    )
    options = {"learners": ["linear", "knn"], "cv": 2, "run_dir": stored / "automl", "verbose": 0}
    ef.AutoClassifier(max_trials=4, **options).fit(X.drop(columns="price"), X["price"] > 50)
    ef.Autoencoder(1, generations=40, run_dir=stored / "autoencoder").fit(X[["size", "rooms"]])
    for name, kind, key, last in (
        ("search", "trial", "number", 24),
        ("automl", "trial", "number", 3),
        ("autoencoder", "loss", "generation", 40),
    ):
        steps = [record[key] for record in read_run(stored / name).select_records(kind)]
        assert steps == sorted(set(steps)) and steps[-1] == last
        write_report(stored / name, stored / "report.html")


@pytest.mark.parametrize("name", ["values", "classes"])
def test_format_2_run_with_every_learner_loads_and_resumes(name, tmp_path, monkeypatch):
    stored = Path(shutil.copytree(FIXTURES / "format-2-every-member", tmp_path / "stored"))
    X, expected = read_fixture(stored)
    y, options = X.pop("price"), {"run_dir": stored / name, "verbose": 0}
    model, method = ef.AutoRegressor(cv=2, metric="mae", **options), "predict"
    if name == "classes":
        model, method = ef.AutoClassifier(cv="time", **options), "predict_proba"
        y = np.digitize(y, [50, 100])
    old = ef.load(stored / name)
    assert len(old.model_.members) == 9
    # Format 2 sums neighbors' distances and labels in float32, in the order of the CPU's BLAS
    # kernel. One ulp there crosses a tree's threshold, so the release that wrote this classifier
    # also differs by 7e-4 between kernels (see OPENBLAS_CORETYPE). Later formats use float64.
    tolerance = 2e-3 if name == "classes" else 1e-4
    assert getattr(old, method)(X[:20]) == pytest.approx(np.array(expected[name]), rel=tolerance)

    with pytest.raises(ef.EvofitError, match="data was"):
        model.set_params(max_trials=9).fit(X.assign(size=X["size"] + 1), y)
    with monkeypatch.context() as patched:  # nothing is fitted again
        patched.setattr(WorkerDataset, "__call__", None)
        scores = model.fit(X, y).leaderboard_["score"][1:]
    assert sorted(scores) == pytest.approx(sorted(old.leaderboard_["score"][1:]), rel=1e-4)
    model.set_params(max_trials=11).fit(X, y)
    assert (
        len(read_run(stored / name).select_records("trial")) == 11
        and not model.summary_["problems"]
    )
    assert ef.load(stored / name).score(X, y) > 0.85


def test_load_rejects_a_corrupt_model(stored):
    path = stored / "automl" / "model.evofit"
    content, X = path.read_bytes(), read_fixture(stored)[0]
    expected, rejected_count = ef.load(path).predict_proba(X), 0
    for offset in np.random.default_rng(0).integers(len(content), size=40):
        path.write_bytes(content[:offset])
        with pytest.raises(ef.EvofitError, match="damaged"):
            ef.load(path)
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        try:  # some bytes of a zip file, such as its dates, mean nothing to us
            assert np.array_equal(ef.load(path).predict_proba(X), expected)
        except ef.EvofitError:
            rejected_count += 1
    assert rejected_count > 25


def test_load_rejects_a_newer_format_and_a_pickle(tmp_path):
    with zipfile.ZipFile(tmp_path / "new", "w") as archive:
        archive.writestr("content.json", json.dumps({"evofit_format": FORMAT + 1}))
    with pytest.raises(ef.EvofitError, match="Upgrade evofit"):
        ef.load(tmp_path / "new")
    with zipfile.ZipFile(tmp_path / "pickled", "w") as archive:
        archive.writestr("content.json", json.dumps({"evofit_format": 1, "x": {"$array": "0.npy"}}))
        with archive.open("0.npy", "w") as entry:
            np.save(entry, np.array([len], object))
    with pytest.raises(ef.EvofitError, match="damaged"):
        ef.load(tmp_path / "pickled")
