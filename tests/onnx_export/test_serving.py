"""The examples in examples/serving."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evofit as ef

EXAMPLES = Path(__file__).parents[2] / "examples" / "serving"


@pytest.fixture
def exported_model(houses, tmp_path, monkeypatch):
    """A classifier, some rows with missing values and dates, and its ONNX file."""
    X, price = houses
    X = X.assign(sold=pd.Timestamp("2024-01-01") + pd.to_timedelta(price.round(), unit="h"))
    X = X.mask(np.random.default_rng(0).random(X.shape) < 0.1)
    model = ef.AutoClassifier(max_trials=1, cv=2, learners=["linear"], n_jobs=1, verbose=0)
    model.fit(X, np.where(price > 500, "dear", "cheap")).to_onnx(tmp_path / "model.onnx")
    monkeypatch.syspath_prepend(EXAMPLES)
    return model, X[:30], tmp_path / "model.onnx"


def check_responses(responses, model, X):
    assert responses["prediction"].tolist() == model.predict(X).tolist()
    assert np.vstack(responses["probabilities"]) == pytest.approx(model.predict_proba(X), abs=1e-5)


def test_fastapi_app_matches_predict_and_rejects_invalid_rows(exported_model, monkeypatch):
    from fastapi.testclient import TestClient

    model, X, path = exported_model
    monkeypatch.setenv("MODEL", str(path))
    client = TestClient(runpy.run_path(str(EXAMPLES / "app.py"))["app"])
    rows = json.loads(X.to_json(orient="records", date_format="iso"))
    check_responses(pd.DataFrame(client.post("/predict", json=rows).json()), model, X)
    assert client.post("/predict", json=[]).json() == []
    for row, message in [({}, "lacks 'area'"), (rows[0] | {"sold": 5}, "'sold' takes a date")]:
        response = client.post("/predict", json=[row])
        assert response.status_code == 422 and message in response.json()["detail"]


def test_mlflow_model_matches_predict(exported_model, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    model, X, path = exported_model
    runpy.run_path(str(EXAMPLES / "mlflow_model.py"))["save_model"](path, "saved")
    path.unlink()
    check_responses(mlflow.pyfunc.load_model("saved").predict(X), model, X)
