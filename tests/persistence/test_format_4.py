"""Format 4 adds trends, constraints, exposure, related tables, second levels, forecasters."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evofit as ef

DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format-4"
LINEAR = {"learners": ["linear"], "cv": 2}
RELATION = ef.Relation("visits", on="store", time_column="visited_at")
CASES = {
    "trend": LINEAR | {"time_column": "month"},
    "exposure": LINEAR | {"metric": "poisson", "exposure_column": "days"},
    "additive": {"additive": True, "monotonic_constraints": {"price": -1}, "cv": 2},
    "relational": LINEAR | {"time_column": "month", "relations": [RELATION]},
    "forecaster": {"horizon": 3, "time_column": "month", "series_columns": ["store"]},
}


def read_inputs(name):
    """Return the table, and the keyword arguments that go with it."""
    sales, visits = (pd.read_csv(DIRECTORY / file) for file in ("sales.csv", "visits.csv"))
    return sales, {"tables": {"visits": visits}} if name == "relational" else {}


def fit_case(name, run_directory):
    sales, arguments = read_inputs(name)
    options = CASES[name] | {"run_dir": run_directory, "n_jobs": 1, "random_state": 0, "verbose": 0}
    if name == "forecaster":
        return ef.Forecaster(max_trials=5, **options).fit(sales, target="units")
    model = ef.AutoRegressor(max_trials=1, **options)
    return model.fit(sales.drop(columns="units"), sales["units"], **arguments)


def predict_case(name, model):
    sales, arguments = read_inputs(name)
    if name == "forecaster":
        return model.predict(quantiles=[0.9])[["prediction", "quantile_0.9"]].to_numpy()[:10]
    rows = sales[-10:].assign(month="2024-02-01")
    return np.column_stack([f(rows, **arguments) for f in (model.predict, model.predict_interval)])


@pytest.mark.parametrize("name", CASES)
def test_run_loads_and_resumes_with_the_stored_outputs(name, tmp_path, monkeypatch):
    # The fixture was written with a fixed margin between ensembling methods.
    monkeypatch.setattr("evofit.automl.selection._LOW_NOISE_ROWS", 1)
    expected = np.array(json.loads((DIRECTORY / "expected.json").read_text())[name])
    run_directory = shutil.copytree(DIRECTORY / name, tmp_path / name)
    assert predict_case(name, ef.load(run_directory)) == pytest.approx(expected, rel=1e-3)
    assert predict_case(name, fit_case(name, run_directory)) == pytest.approx(expected, rel=1e-2)


def test_stack_with_a_second_level_loads_with_the_stored_outputs():
    model, sales = ef.load(DIRECTORY / "second-level.evofit"), read_inputs("")[0]
    expected = np.loadtxt(DIRECTORY / "second-level.csv", delimiter=",")
    assert model.model_.meta_learner.class_matrix is not None
    assert model.predict_proba(sales[-10:]) == pytest.approx(expected, abs=1e-4)
