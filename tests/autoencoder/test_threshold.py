import numpy as np
import pandas as pd
import pytest

import evofit as ef


def fit_detector(X, **options):
    return ef.Autoencoder(generations=1, random_state=0, n_jobs=1, **options).fit(X)


def draw_levels(rng, count, weights):
    return (
        rng.choice(len(weights), count, p=weights / np.sum(weights)).astype(str).astype(object)
        + "x"
    )


CLEAN_TABLES = {
    "one normal column": lambda rng, n: rng.normal(size=(n, 1)),
    "two normal columns": lambda rng, n: rng.normal(size=(n, 2)),
    "ten normal columns": lambda rng, n: rng.normal(size=(n, 10)),
    "heavy tails": lambda rng, n: rng.lognormal(0, 1.5, (n, 4)),
    "zero-inflated": lambda rng, n: rng.gamma(2, size=(n, 3)) * (rng.random((n, 3)) < 0.06),
    "mostly identical": lambda rng, n: rng.normal(size=(n, 6)) * (rng.random((n, 1)) < 0.25),
    "minority cluster": lambda rng, n: rng.normal(size=(n, 4)) + 12 * (rng.random((n, 1)) < 0.06),
    "categories": lambda rng, n: {name: draw_levels(rng, n, [70, 20, 6, 4]) for name in "ab"},
}


@pytest.mark.parametrize("name", CLEAN_TABLES)
def test_default_threshold_flags_at_most_2_percent_of_a_clean_table(name):
    table = pd.DataFrame(CLEAN_TABLES[name](np.random.default_rng(0), 4000))
    flagged = fit_detector(table[:1000]).predict(table) == -1
    assert flagged[:1000].mean() <= 0.02 and flagged[1000:].mean() <= 0.02


@pytest.mark.parametrize("kind", ["scattered", "unit error"])
def test_default_threshold_flags_more_than_2_percent_if_they_are_plainly_corrupt(kind):
    rng = np.random.default_rng(0)
    X = 10 + rng.normal(size=(800, 2)) @ rng.normal(size=(2, 6)) + rng.normal(0, 0.2, (800, 6))
    X[:48] = rng.uniform(0, 20, (48, 6)) if kind == "scattered" else X[:48] * [100, 1, 1, 1, 1, 1]
    flagged = fit_detector(X).predict(X) == -1
    assert flagged[:48].mean() > 0.95 and flagged[48:].mean() <= 0.02


@pytest.mark.parametrize("contamination", ["auto", 0.1])
def test_duplicate_rows_get_one_prediction_in_any_batch(contamination):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3)) * (rng.random((600, 1)) < 0.05)
    model, is_zero = fit_detector(X, contamination=contamination), ~X.any(axis=1)
    assert set(model.predict(X)[is_zero]) == set(model.predict(np.zeros((1, 3)))) == {1}
