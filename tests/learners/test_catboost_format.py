"""CatBoost's own predictions are the reference."""

import numpy as np
import pytest

from evofit import EvofitError
from evofit.learners.trees._catboost_format import make_oblivious_predictor, read_cbm

catboost = pytest.importorskip("catboost")

rng = np.random.default_rng(0)
X = rng.normal(size=(603, 6)).round(1).astype(np.float32)
SIGNAL = X[:, 1] * X[:, 2] + X[:, 3] + X[:, 5]
X[:, 0] = 1  # never used
X[rng.random(len(X)) < 0.2, 2] = np.nan
TARGETS = {
    "RMSE": SIGNAL + 100,
    "Logloss": SIGNAL > 0,
    "MultiClass": np.digitize(SIGNAL, [-1, 0, 1]),
    "MultiRMSE": np.c_[SIGNAL + 5, -SIGNAL],
}


def train_model(directory, loss="RMSE", **settings):
    quiet = {"logging_level": "Silent", "allow_writing_files": False, "thread_count": 1}
    defaults = {"loss_function": loss, "iterations": 11, "depth": 4}
    return serialize_model(
        directory, catboost.CatBoost(quiet | defaults | settings).fit(X, TARGETS[loss])
    )


def serialize_model(directory, model):
    model.save_model(str(directory / "model.cbm"))
    return model, (directory / "model.cbm").read_bytes()


@pytest.mark.parametrize(("loss", "depth"), list(zip(TARGETS, (10, 1, 5, 3), strict=True)))
def test_oblivious_predictor_matches_catboost(tmp_path, loss, depth):
    model, _ = train_model(tmp_path, loss, depth=depth)
    model.shrink(9)
    model.set_scale_and_bias(1.5, model.get_scale_and_bias()[1])
    state = read_cbm(serialize_model(tmp_path, model)[1])
    rows = X.copy()
    rows[:5, 3], rows[5:7, 1], rows[7:9, 2] = np.nan, np.inf, -np.inf
    rows[np.arange(len(state["features"])) + 9, state["features"]] = state["thresholds"]
    expected = model.predict(rows).reshape(len(rows), -1)
    for count in (0, 1, 9, 259, len(rows)):
        actual = make_oblivious_predictor(state)(rows[:count])
        np.testing.assert_allclose(actual, expected[:count], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("settings", [{"grow_policy": "Depthwise"}, {"nan_mode": "Max"}])
def test_read_cbm_rejects_unsupported_models(tmp_path, settings):
    with pytest.raises(EvofitError):
        read_cbm(train_model(tmp_path, **settings)[1])


def test_read_cbm_rejects_corrupt_bytes_or_gives_finite_sums(tmp_path):
    model, _ = train_model(tmp_path, iterations=3, border_count=4)
    for key in list(model.get_metadata()):
        del model.get_metadata()[key]
    blob, rng, rejected_count = serialize_model(tmp_path, model)[1], np.random.default_rng(0), 0
    for position in range(len(blob)):
        with pytest.raises(EvofitError):
            read_cbm(blob[:position])
        corrupted = bytearray(blob)
        corrupted[position] ^= int(rng.integers(1, 256))
        try:
            assert np.isfinite(make_oblivious_predictor(read_cbm(bytes(corrupted)))(X[:20])).all()
        except EvofitError:
            rejected_count += 1
    assert rejected_count > 100


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("depths", lambda a: a + 1),
        ("depths", lambda a: -a),
        ("depths", lambda a: a.tolist()),
        ("features", lambda a: a - 3),
        ("features", lambda a: a + 3),
        ("thresholds", lambda a: a[1:]),
        ("leaves", lambda a: a[1:]),
        ("leaves", lambda a: a * np.nan),
        ("bias", lambda a: np.r_[a, a]),
    ],
)
def test_oblivious_predictor_rejects_a_corrupt_state(tmp_path, name, corrupt):
    state = read_cbm(train_model(tmp_path)[1])
    with pytest.raises(EvofitError, match="damaged"):
        make_oblivious_predictor(state | {name: corrupt(state[name])})(X)
