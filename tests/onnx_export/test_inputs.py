"""The ONNX file reads every kind of training value as `predict` does, and says what it holds."""

import json
from datetime import datetime

import numpy as np
import pandas as pd
import pytest

import evofit as ef
from evofit.cli import main
from evofit.onnx_export.runtime import open_session
from evofit.onnx_export.writing import run_graph
from evofit.tables import onnx_ops
from evofit.tables.encoder import TableEncoder
from evofit.tables.onnx_inputs import make_graph_inputs

ROW_COUNT = 150
QUICK = {"max_trials": 2, "cv": 2, "random_state": 0, "verbose": 0, "n_jobs": 1}
LEVELS = [
    "Oslo",
    "New  York",
    "a\tb",
    "a b",
    "Aa",
    "AA",
    "ÉCOLE",
    "école",
    "東京",
    "007",
    "7",
    "x.",
    "None",
]
PADDING = ["", "", " ", "   ", "\t", "\r\n", "\xa0", "\u3000 \u2009"]


def make_long_integers(rng):
    start = [2**53, 2**60, -(2**62), 2**64 - 999, 10**25][rng.integers(5)]
    values = [start + int(offset) for offset in rng.integers(500, size=ROW_COUNT)]
    return pd.Series(values, dtype=object).mask(rng.random(ROW_COUNT) < 0.1, None)


def make_dates(rng):
    seconds = rng.integers(-2e9, 4e9, ROW_COUNT).astype("datetime64[s]")
    dates = pd.Series(seconds.astype("datetime64[us]"))
    zone = [None, "Europe/Oslo", "Australia/Sydney"][rng.integers(3)]
    edges = [datetime(9999, 12, 31), datetime(2999, 7, 1), datetime(1, 1, 2), None]
    dates[:4], dates[4] = edges, None if zone else datetime.max
    return dates.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else dates


def make_levels(rng):
    parts = (rng.choice(texts, ROW_COUNT) for texts in (PADDING, [*LEVELS, ""], PADDING))
    return pd.Series(map("".join, zip(*parts, strict=True)))


def make_numbers(rng):
    values = rng.normal(size=ROW_COUNT) * 10.0 ** rng.integers(-9, 20) + rng.choice([0, 1e9])
    values[:3] = np.nan, np.inf, -np.inf
    return pd.Series(values)


def make_table(seed):
    rng, makers = (
        np.random.default_rng(seed),
        [make_long_integers, make_dates, make_levels, make_numbers],
    )
    return pd.DataFrame({f"{make.__name__[5:]}_{k}": make(rng) for make in makers for k in "ab"})


def convert_to_feed(cells, kind):
    """Follow the manual's table of inputs."""
    if kind == "date":
        utc = cells.dt.tz_convert("UTC").dt.tz_localize(None) if cells.dt.tz else cells
        return np.where(cells.isna(), np.nan, utc.to_numpy().astype(np.int64) / 1e6)
    if kind == "number":
        return cells.to_numpy(float)
    return np.array(["" if pd.isna(cell) else str(cell) for cell in cells], object)


@pytest.mark.parametrize("seed", range(4))
def test_exported_encoding_matches_transform_on_training_rows(seed):
    encoder = TableEncoder.fit(X := make_table(seed))
    inputs = make_graph_inputs(encoder.columns)
    inputs.check_encoding()
    kinds = {name: tensor.attributes["kind"] for name, tensor in inputs.placeholders.items()}
    assert list(kinds.values())[::2] == ["integer", "date", "category", "number"]
    feeds = {name: convert_to_feed(X[name], kind) for name, kind in kinds.items()}
    actual = run_graph(inputs.placeholders, {"encoded": encoder.export(inputs)}, feeds)["encoded"]
    np.testing.assert_allclose(actual, encoder.transform(X).values, rtol=1e-12, atol=1e-7)


@pytest.mark.parametrize(("seed", "learners"), [(0, ["lightgbm", "linear"]), (1, ["knn"])])
def test_exported_model_matches_predict_on_training_rows(seed, learners, tmp_path, capsys):
    X = make_table(seed)
    y = X.apply(lambda cells: cells.rank(pct=True).astype(float)).fillna(1).sum(axis=1)
    model = ef.AutoRegressor(learners=learners, exportable=True, **QUICK).fit(X, y)
    model.save(tmp_path / "model.evofit")
    main(["export", str(tmp_path / "model.evofit")])
    session = open_session(str(tmp_path / "model.onnx"))
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    feeds = {name: convert_to_feed(X[name], kind) for name, kind in metadata["columns"].items()}
    assert session.run(None, feeds)[0] == pytest.approx(model.predict(X), abs=1e-3 * y.std())
    assert "the category values of 'levels_a', 'levels_b'" in capsys.readouterr().out
    assert ("rows" in metadata["stored_values"]) == (learners == ["knn"])


@pytest.mark.parametrize(
    ("name", "replacement", "column"),
    [("MAX_EPOCH_SECONDS", 1e11, "dates_a"), ("export_strip", lambda cells: cells, "levels_a")],
)
def test_check_encoding_names_a_column_that_the_graph_misreads(
    name, replacement, column, monkeypatch
):
    monkeypatch.setattr(onnx_ops, name, replacement)
    with pytest.raises(ef.EvofitError, match=f"in column '{column}' differently"):
        make_graph_inputs(TableEncoder.fit(make_table(0)).columns).check_encoding()


def test_onnxruntime_loads_with_telemetry_off(start_script):
    source = """
        import os, sys
        del os.environ["ORT_DISABLE_TELEMETRY"]
        from evofit.onnx_export import runtime
        runtime.import_extra = lambda *_: sys.exit(os.environ["ORT_DISABLE_TELEMETRY"])
        runtime.open_session(b"")
        """
    assert start_script(source, ORT_DISABLE_TELEMETRY="").communicate()[1] == "1\n"
