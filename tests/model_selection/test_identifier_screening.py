"""Identifier-like columns are stored only if they help."""

import shlex

import numpy as np
import pandas as pd
import pytest

import evofit as ef
from evofit.automl.config import AutoMLConfig, FitRequest
from evofit.automl.dataset import Dataset
from evofit.automl.prepared_dataset import prepare_dataset
from evofit.cli import main

ROW_COUNT, PERSON_COUNT = 1200, 200
QUICK = {"max_trials": 1, "cv": 2, "learners": ["linear"], "random_state": 0, "verbose": 0}
IDENTIFIERS = {
    "contact": lambda i: f"person{i}@clinic.example",
    "ref": lambda i: f"{i * 2654435761 % 2**32:x}",
    "phone": lambda i: 5_550_000_000 + 7919 * i,
}


def make_table(column="contact"):
    """Return X, each row's person, a random effect per row's person, and noise."""
    rng = np.random.default_rng(0)
    people = rng.integers(PERSON_COUNT, size=ROW_COUNT)
    X = pd.DataFrame({"x": rng.normal(size=ROW_COUNT), column: map(IDENTIFIERS[column], people)})
    return X, people, rng.normal(size=PERSON_COUNT)[people], rng.normal(size=ROW_COUNT)


def prepare_table(X, y, groups=None, **options):
    dataset = Dataset.from_arguments(X, y, groups=groups, classify=y.dtype == bool)
    request = FitRequest.resolve(AutoMLConfig(n_jobs=1, random_state=0, **options), dataset)
    return prepare_dataset(request, dataset.plan_sampling(None, 1))[0]


def list_kept_columns(*arguments, **options):
    return [column.name for column in prepare_table(*arguments, **options).encoder.columns]


@pytest.mark.parametrize("column", IDENTIFIERS)
def test_identifier_is_kept_only_if_it_helps(column):
    X, _, effect, noise = make_table(column)
    assert list_kept_columns(X, np.sin(2 * X["x"]) + 0.1 * noise) == ["x"]
    assert list_kept_columns(X, X["x"] + noise > 1) == ["x"]
    assert list_kept_columns(X, 10 * X["x"] + 0.5 * effect + noise) == ["x", column]
    assert list_kept_columns(X, effect * X["x"] + noise) == ["x", column]


def test_identifier_is_dropped_if_another_column_explains_its_effect():
    X, _, effect, noise = make_table()
    assert list_kept_columns(X.assign(x=effect), effect**2 + 0.3 * noise) == ["x"]


def test_screening_respects_groups_time_and_declared_types():
    X, people, effect, noise = make_table()
    assert list_kept_columns(X, effect + noise, groups=people) == ["x"]
    for options in ({"groups": X.index % 12}, {"groups": X.index % 4}, {"cv": "time"}):
        assert list_kept_columns(X, effect + noise, **options) == ["x", "contact"]
        assert list_kept_columns(X, noise, **options) == ["x"]
    assert list_kept_columns(X, noise, column_types={"contact": "category"}) == ["x", "contact"]


def test_screening_sees_no_holdout_label():
    X, _, effect, noise = make_table()
    prepared = prepare_table(X, noise)
    is_holdout = np.isin(X.index, prepared.rows[prepared.plan.holdout_mask])
    assert list_kept_columns(X, np.where(is_holdout, 100 * effect, noise)) == ["x"]


def test_identifier_that_helps_one_target_is_kept_and_export_warns(tmp_path):
    X, _, effect, noise = make_table()
    y = np.column_stack([noise, effect + 0.1 * noise])
    model = ef.AutoRegressor(exportable=True, n_jobs=1, **QUICK).fit(X, y)
    with pytest.warns(UserWarning, match="holds values of 'contact', which may identify people"):
        model.to_onnx(tmp_path / "model.onnx")


def test_no_output_file_holds_a_useless_identifier(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, _, _, noise = make_table()
    X.assign(y=X["x"] + 0.1 * noise).to_csv("data.csv", index=False)
    main(shlex.split("fit data.csv --target y --max-trials 1 --learners linear --jobs 1 --out run"))
    main(["export", "run"])
    printed = "".join(capsys.readouterr())
    assert "Dropped 'contact'" in printed and "holds no values of any column" in printed
    paths = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert len(paths) > 5 and not [path for path in paths if b"@clinic" in path.read_bytes()]
