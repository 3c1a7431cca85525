"""A model whose data was edited, and given valid checksums, is rejected or still works."""

import copy
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evofit as ef
from evofit import loading
from evofit.storage import read_archive

FIXTURES = Path(__file__).parents[1] / "fixtures"
EDIT_COUNT = int(os.environ.get("EVOFIT_FUZZ_EDITS", 40))
MODELS = [
    "format-2-every-member/values/model.evofit",
    "format-2-every-member/classes/model.evofit",
    "format-3/regressor.evofit",
    "format-3/autoencoder/model.evofit",
]
SCALARS = [None, -1, 0, 1, 3, 10**5, 10**9, 10**30, 0.5, np.nan, "x", [], {}, True]


def iterate_entries(data):
    """Yield each (container, key) in nested lists and dicts."""
    keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    for key in keys:
        yield data, key
        yield from iterate_entries(data[key])


def mutate_value(value, rng):
    if isinstance(value, list) and value and rng.random() < 0.7:
        return [value[1:], value + value[:1], value[::-1]][rng.integers(3)]
    if not isinstance(value, np.ndarray) or not value.size or rng.random() < 0.1:
        return SCALARS[rng.integers(len(SCALARS))]
    altered = value.copy()
    if value.dtype.kind in "iu":
        extreme = rng.choice([-1, 2**31 - 1, len(value), int(value.max()) + 1])
        altered.flat[rng.integers(value.size)] = extreme.astype(value.dtype)
    shapes = [value[:-1], value[:1], value[:0], value[..., :-1], value[..., None], value.T]
    others = [np.concatenate([value, value]), value.astype(np.int8), value.astype(str)]
    return [altered, altered, altered, *shapes, *others][rng.integers(12)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_load_rejects_a_fuzzed_model_or_predicts_every_row(name, monkeypatch):
    path, rng, rejected_count = FIXTURES / name, np.random.default_rng(0), 0
    X = pd.read_csv(FIXTURES / Path(name).parts[0] / "table.csv")
    original = read_archive(path)
    ef.load(path)  # compiling is not what is measured
    for _ in range(EDIT_COUNT):
        content = copy.deepcopy(original | {"records": None})
        candidates = [p for p in iterate_entries(content) if not isinstance(p[0][p[1]], dict)]
        container, key = candidates[rng.integers(len(candidates))]
        container[key] = mutate_value(container[key], rng)
        content["records"] = original["records"]
        monkeypatch.setattr(loading, "read_archive", lambda _, content=content: content)
        try:
            model = ef.load(path)
            assert len(getattr(model, "transform", model.predict)(X)) == len(X), key
        except ef.EvofitError:
            rejected_count += 1
    assert rejected_count > EDIT_COUNT / 4


@pytest.mark.parametrize(
    ("key", "value"),
    [("neighbours", 10**8), ("neighbours", 0), ("sizes", [10**5] * 3), ("embedded", 10**8)],
)
def test_load_rejects_a_size_that_would_allocate_too_much(key, value, monkeypatch):
    content = read_archive(path := FIXTURES / MODELS[0])
    ef.load(path)
    next(c for c, name in iterate_entries(content["model"]) if name == key)[key] = value
    monkeypatch.setattr(loading, "read_archive", lambda _: content)
    tracemalloc.start()
    try:
        with pytest.raises(ef.EvofitError, match=r"model\.evofit is damaged"):
            ef.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()


def test_loaded_model_predicts_with_no_booster_installed():
    code = (
        "import sys\n"
        "sys.modules.update(catboost=None, xgboost=None, lightgbm=None)\n"
        "import evofit, pandas\n"
        "model = evofit.load(sys.argv[1])\n"
        "print(*sorted(part.learner for part in model.model_.members))\n"
        "print(len(model.predict(pandas.read_csv(sys.argv[2]))))"
    )
    files = [FIXTURES / MODELS[0], FIXTURES / "format-2-every-member/table.csv"]
    output = subprocess.check_output([sys.executable, "-c", code, *files], text=True).split()
    assert {"catboost", "xgboost", "lightgbm", "100"} <= set(output)
