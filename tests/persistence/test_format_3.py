"""Format 3, as version 0.2.0 wrote it: every learner, transformer, objective and kind of run.

`expected.json` has each run directory's estimator, arguments and outputs. To put every learner in
one small model, the large ensembles were written with equal weights and small hyperparameters.
"""

import json
import re
import shutil
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evofit as ef
from evofit.automl.worker_dataset import WorkerDataset
from evofit.learners import get_builtin_learners

FIXTURES = Path(__file__).parents[1] / "fixtures"
DIRECTORY = FIXTURES / "format-3-complete"
CASES = json.loads((DIRECTORY / "expected.json").read_text())
TABLE = pd.read_csv(DIRECTORY / "table.csv")
LINEAR_CASES = ["tweedie", "pinball", "mape", "rmsle"]


def get_single_models(model):
    return getattr(model, "estimators_", [model])


def get_candidate_scores(model):
    return [x for m in get_single_models(model) for x in sorted(m.leaderboard_["score"][1:])]


def resume_run(name, run_directory, **changes):
    case = CASES[name]
    table = TABLE[: case["row_count"]]
    estimator = type(ef.load(DIRECTORY / name))(
        run_dir=run_directory, verbose=0, n_jobs=1, **case["parameters"] | changes
    )
    arguments = {key: table[column] for key, column in case["fit_columns"].items()}
    return estimator.fit(table[case["columns"]], table[case["target"]], **arguments)


@cache
def read_stored_json():
    """Return the concatenated JSON of every archive and run header in the fixtures."""
    texts = [path.read_text() for path in FIXTURES.rglob("run.json")]
    for path in (*FIXTURES.rglob("*.evofit"), *FIXTURES.rglob("*.zip")):
        with zipfile.ZipFile(path) as archive:
            texts.append(archive.read("content.json").decode())
    return "".join(texts)


@pytest.mark.parametrize("name", CASES)
def test_loaded_model_predicts_the_stored_outputs(name):
    model, X = ef.load(DIRECTORY / name), TABLE[CASES[name]["columns"]][:8]
    assert type(model).__name__ == CASES[name]["estimator"]
    for single, outputs in zip(get_single_models(model), CASES[name]["targets"], strict=True):
        for method, expected in outputs.items():
            actual = np.asarray(getattr(single, method)(X))
            if actual.dtype.kind == "f":
                assert actual.ravel() == pytest.approx(np.ravel(expected), rel=1e-4, abs=1e-5)
            else:
                assert actual.tolist() == expected


@pytest.mark.parametrize("name", [name for name in CASES if name != "autoencoder"])
def test_run_resumes_without_refitting_and_continues(name, tmp_path, monkeypatch):
    run_directory = shutil.copytree(DIRECTORY / name, tmp_path / name)
    expected = get_candidate_scores(ef.load(run_directory))
    with monkeypatch.context() as patched:
        patched.setattr(WorkerDataset, "__call__", None)
        resumed = resume_run(name, run_directory)
    actual = get_candidate_scores(resumed)
    assert not any("earlier model" in problem for problem in resumed.summary_["problems"])
    assert all(np.isclose(actual, score, rtol=1e-4).any() for score in expected)
    if name in ("regression", "text", "multioutput-mixed"):
        trial_count = CASES[name]["parameters"]["max_trials"] + 1
        model = resume_run(name, run_directory, max_trials=trial_count)
        assert not model.summary_["problems"]
        assert {m.summary_["trials"] for m in get_single_models(model)} == {trial_count}


@pytest.mark.parametrize("name", LINEAR_CASES)
def test_resumed_run_uses_the_original_folds(name, tmp_path, monkeypatch):
    # The fixture was written with a fixed margin between ensembling methods.
    monkeypatch.setattr("evofit.automl.selection._LOW_NOISE_ROWS", 1)
    run_directory = shutil.copytree(DIRECTORY / name, tmp_path / name)
    original = ef.load(run_directory)
    shutil.rmtree(run_directory / "members")
    (run_directory / "model.evofit").unlink()
    resumed = resume_run(name, run_directory)
    assert get_candidate_scores(resumed) == pytest.approx(get_candidate_scores(original), rel=1e-4)
    assert resumed.score_ == pytest.approx(original.score_, rel=1e-4)


def test_autoencoder_run_on_typed_columns_resumes(tmp_path):
    case = CASES["autoencoder"]
    run_directory = shutil.copytree(DIRECTORY / "autoencoder", tmp_path / "run")
    X = TABLE[case["columns"]][: case["row_count"]]
    model = ef.Autoencoder(run_dir=run_directory, **case["parameters"]).fit(X)
    expected = np.array(case["targets"][0]["transform"])
    assert model.transform(X[:8]) == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("optimizer", ["auto", "sse", "ga", "es", "cmaes", "tpe", "random"])
def test_search_resumes_with_its_stored_trials(optimizer, tmp_path):
    def compute_loss(params):
        evaluated.append(params)
        return (params["x"] - 0.3) ** 2 + params["n"] + (params["kind"] == "a")

    evaluated = []
    run_directory = shutil.copytree(DIRECTORY / "searches" / optimizer, tmp_path / "run")
    lines = (run_directory / "journal.jsonl").read_text().splitlines()
    expected = [record["params"] for record in map(json.loads, lines) if record["kind"] == "trial"]
    space = {"x": ef.Float(0.01, 1, log=True), "n": ef.Int(0, 5), "kind": ef.Choice(["a", "b"])}
    options = {"optimizer": optimizer, "run_dir": run_directory, "n_jobs": 1, "verbose": 0}
    result = ef.minimize(compute_loss, space, 6, **options)
    assert result.trials[list(space)].to_dict("records") == expected + evaluated
    assert len(evaluated) == 2


def test_every_stored_class_name_occurs_in_a_fixture():
    source = "".join(path.read_text() for path in Path(ef.__file__).parent.rglob("*.py"))
    names = set(re.findall(r'STORED_NAME\b[^=\n]*= "(.+)"', source))
    assert {"Tweedie", "Pinball"} <= names
    assert {name for name in names if not re.search(f'"{name}["(]', read_stored_json())} == set()


def test_every_learner_occurs_in_a_fixture():
    assert (
        set(re.findall(r'"learner": ?"(\w+)"', read_stored_json())) >= get_builtin_learners().keys()
    )


def test_fixtures_hold_no_absolute_path():
    journals = "".join(path.read_text() for path in FIXTURES.rglob("journal.jsonl"))
    assert not re.findall(r'"/\w+/[^"]*', read_stored_json() + journals)
