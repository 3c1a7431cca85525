import numpy as np
import pytest

import evofit as ef


def test_pooled_values_of_a_wide_row_agree_with_unpooled_ones(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 90))
    X[:, 5] = np.arange(600) % 60 == 0  # too rare to vary in the background
    y = X[:, 0] + np.abs(X[:, 1]) + 5 * X[:, 5] + 0.2 * X[:, 10:60].sum(axis=1)
    options = {"cv": 2, "n_jobs": 1, "random_state": 0, "verbose": 0, "breed_features": False}
    model = ef.AutoRegressor(max_trials=2, learners=["lightgbm", "linear"], **options).fit(X, y)
    expected = model.explain(X[:2]).to_numpy()
    monkeypatch.setattr("evofit.inspection.shapley._MAX_UNPOOLED_COLUMNS", 40)
    pooled = model.explain(X[:2]).to_numpy()
    assert pooled.sum(axis=1) == pytest.approx(model.predict(X[:2]), abs=1e-4)
    assert pooled == pytest.approx(expected, abs=0.1) and not np.array_equal(pooled, expected)
    assert pooled[0, 5] > 3
    assert model.explain(X[1:2]).to_numpy() == pytest.approx(pooled[1:], abs=1e-4)
