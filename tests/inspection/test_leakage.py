"""The columns that `fit` points out as possible leaks, and those that it must not."""

import re

import numpy as np
import pandas as pd
import pytest

import evofit as ef

OPTIONS = {"max_trials": 1, "learners": ["linear"], "cv": 2, "n_jobs": 1, "random_state": 0}
OPTIONS["verbose"] = 0


def find_alarms(X, y, **options):
    estimator_type = ef.AutoRegressor if y.dtype == float else ef.AutoClassifier
    notes = estimator_type(**OPTIONS | options).fit(X, y).summary_.notes
    return [re.match("Column '(.*?)'", note)[1] for note in notes if "a leak" in note]


@pytest.fixture
def loans():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(800, 3)), columns=["a", "b", "c"])
    y = pd.Series(rng.random(800) < 1 / (1 + np.exp(1.5 - X.sum(axis=1) / 2)))
    return X, y, y & (rng.random(800) < 0.7), rng.gamma(2, 100, 800)


@pytest.mark.parametrize(
    "make_column",
    [
        lambda is_set, amounts: np.where(is_set, amounts, 0),
        lambda is_set, amounts: np.where(is_set, amounts, np.nan),
        lambda is_set, amounts: np.where(is_set, np.nan, amounts),
        lambda is_set, amounts: np.where(is_set, np.where(amounts > 200, "court", "agency"), None),
        lambda is_set, amounts: pd.to_datetime(np.where(is_set, amounts.round(), np.nan), unit="D"),
    ],
)
def test_column_whose_presence_determines_the_class_is_reported(loans, make_column):
    X, y, is_set, amounts = loans
    assert find_alarms(X.assign(recovered=make_column(is_set, amounts)), y) == ["recovered"]


def test_sparse_column_that_only_raises_the_risk_is_not_reported(loans):
    X, y, _, amounts = loans
    assert not find_alarms(X.assign(arrears=np.where(X.sum(axis=1) > 2, amounts, 0)), y)


def test_column_with_most_of_the_skill_is_reported_unless_others_replace_it():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(800, 4)), columns=["a", "b", "c", "d"])
    y = X.sum(axis=1) + 5 * rng.normal(size=800)
    assert find_alarms(X.assign(later=y + 2 * rng.normal(size=800)), y) == ["later"]
    y = X.sum(axis=1) + 0.5 * rng.normal(size=800)
    assert not find_alarms(X.assign(total=X.sum(axis=1)), y)
    assert find_alarms(X.assign(band=pd.qcut(y, 20).astype(str)), y) == ["band"]


@pytest.mark.parametrize("make_key", [lambda x: x, lambda x: x.map("store {}".format)])
@pytest.mark.parametrize("lags", [(), (1,), (1, 2, 7)])
def test_series_keys_and_lags_are_not_reported_but_a_leak_among_them_is(make_key, lags):
    rng = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=80)
    X = pd.MultiIndex.from_product([range(12), days], names=["store", "day"]).to_frame(index=False)
    y = pd.Series(200.0 * X["store"] + rng.normal(size=(12, 80)).cumsum(axis=1).ravel() * 10)
    history = y.groupby(X["store"])
    X = X.assign(store=make_key(X["store"]), **{f"lag_{x}": history.shift(x) for x in lags})
    assert not find_alarms(X, y, time_column="day")
    if len(lags) > 1:
        X["mean"] = history.transform(lambda x: x.shift().rolling(5).mean())
        assert find_alarms(X.assign(taxed=1.2 * y), y) == ["taxed"]
