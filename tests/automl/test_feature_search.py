"""Generated features: their values, their fitness, and the search for them during a fit."""

import json

import numpy as np
import pandas as pd
import pytest

import evofit as ef
from evofit.automl.feature_search.operands import Operands
from evofit.automl.feature_search.residuals import BLOCK_COUNT, Partition, ResidualScorer
from evofit.automl.worker_dataset import WorkerDataset
from evofit.features.expression_features import ExpressionFeatures
from evofit.features.expressions import deserialize_expressions, format_expression

QUICK = {"learners": ["linear", "lightgbm"], "cv": 2, "random_state": 0, "verbose": 0}
PRICE, COST, STORE, ITEM = range(4)
BY_STORE_AND_ITEM = ("by", STORE, ITEM)


def make_sales(n=900, seed=0):
    """The target follows a margin and an effect of store and item together. Trees miss both."""
    rng = np.random.default_rng(seed)
    price = np.exp(rng.normal(3, 1, n))
    X = pd.DataFrame(
        {
            "price": price,
            "cost": price * rng.uniform(0.9, 1, n),
            "store": rng.choice(list("abcdefghij"), n),
            "item": rng.integers(10, size=n) * 1000,
        }
    )
    effects = np.random.default_rng(1).normal(size=(10, 10))
    effect = effects[X["store"].map(ord) - ord("a"), X["item"] // 1000]
    return X, 40 * X["cost"] / X["price"] + effect + rng.normal(0, 0.2, n)


def fit_expressions(dataset, expressions):
    labels = dataset.get_labels(np.arange(len(dataset.y)))
    return dataset.feature_store.aggregator.fit(deserialize_expressions(expressions), labels)


def transform_training_rows(dataset, expressions):
    labels, aggregator = (
        dataset.get_labels(np.arange(len(dataset.y))),
        dataset.feature_store.aggregator,
    )
    return aggregator.transform_fold(deserialize_expressions(expressions), labels, [])[0]


def test_expression_features_of_new_rows_match_pandas(make_worker_data):
    X, y = make_sales(400)
    X.loc[::7, "price"] = np.nan
    new = pd.concat([X[:20], X[:2].assign(store="new"), X[:2].assign(item=-1)], ignore_index=True)
    group, store = X.groupby(["store", "item"]), X.groupby("store")
    groups = pd.MultiIndex.from_frame(new[["store", "item"]])
    expected = {
        ("/", ("-", PRICE, COST), COST): (new["price"] - new["cost"]) / new["cost"],
        ("highest", PRICE, COST, ITEM): new[["price", "cost", "item"]].max(axis=1),
        ("gaps", PRICE, COST): new["price"].isna() * 1,
        ("count", BY_STORE_AND_ITEM): group.size().reindex(groups).fillna(0),
        ("mean", PRICE, BY_STORE_AND_ITEM): group["price"].mean().reindex(groups),
        ("spread", COST, ("by", STORE)): new["store"].map(store["cost"].std(ddof=0)),
        ("distinct", ITEM, ("by", STORE)): new["store"].map(store["item"].nunique()),
    }
    encoder = ef.AutoRegressor(max_trials=1, **QUICK).fit(X, y).model_.encoder
    stored = fit_expressions(make_worker_data(X, y), list(expected)).to_data()
    stored["expressions"] = json.loads(json.dumps(stored["expressions"]))
    actual = ExpressionFeatures.from_data(stored).transform(
        encoder.transform(new).values.astype("f4")
    )
    assert actual == pytest.approx(np.column_stack(list(expected.values())), 1e-3, nan_ok=True)


def test_group_aggregates_of_small_groups_leave_the_row_out(make_worker_data):
    X, y = make_sales(150)
    expressions = [
        ("count", BY_STORE_AND_ITEM),
        ("mean", PRICE, BY_STORE_AND_ITEM),
        ("distinct", COST, BY_STORE_AND_ITEM),
    ]
    dataset = make_worker_data(X, y, column_types={"store": "category"})
    values = transform_training_rows(dataset, expressions)
    for row in range(0, 150, 15):
        others = X.drop(row)
        same = others[(others["store"] == X["store"][row]) & (others["item"] == X["item"][row])]
        assert values[row, :2] == pytest.approx(
            [len(same), same["price"].mean()], 1e-4, nan_ok=True
        )
        assert values[row, 2] == same["cost"].nunique()


def test_temporal_group_aggregates_use_only_earlier_rows(make_worker_data):
    X, y = make_sales(400)
    expressions = [("count", ("by", STORE)), ("mean", PRICE, ("by", STORE))]

    def compute_values(X):
        return transform_training_rows(make_worker_data(X, y, cv="time"), expressions)

    before, after = (
        compute_values(X),
        compute_values(X.assign(price=X["price"].where(X.index < 200, 5.0))),
    )
    assert before[:200] == pytest.approx(after[:200], 1e-4, nan_ok=True)
    assert before[250:, 1] != pytest.approx(after[250:, 1], 0.01)
    assert before[40:120, 0].mean() == pytest.approx(before[320:, 0].mean(), 0.15)


def test_fitness_is_not_inflated_by_out_of_fold_residuals():
    rng, n = np.random.default_rng(0), 3000
    groups, folds = rng.integers(600, size=n, dtype=np.int32), rng.integers(4, size=n)
    noise, blocks = rng.normal(size=n), np.arange(n) * BLOCK_COUNT // n

    def compute_fitness(y):
        # Out-of-fold predictions of a model that has memorized each group.
        sums, counts = (np.bincount(4 * groups + folds, x, 2400).reshape(-1, 4) for x in (y, None))
        others = [(x.sum(axis=1, keepdims=True) - x)[groups, folds] for x in (sums, counts)]
        gradient = others[0] / (others[1] + 20) - y
        residuals = ResidualScorer(gradient[None], np.ones((1, n)), blocks, np.arange(n), rng)
        return residuals.compute_fitness(Partition(groups, 600))

    assert compute_fitness(noise) < 0 and compute_fitness(noise + rng.normal(size=600)[groups]) > 8


def test_operands_include_durations_distances_row_totals_and_minutes(make_worker_data):
    rng, n = np.random.default_rng(0), 300
    X = pd.DataFrame(
        {
            "ordered": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=n), "D"),
            "sent": pd.Timestamp("2024-03-01") + pd.to_timedelta(rng.integers(300, size=n), "D"),
            "departs": rng.integers(24, size=n) * 100 + rng.integers(60, size=n),
            **{name: rng.normal(40, 1, n) for name in ("from_lat", "from_lon", "to_lat", "to_lon")},
            **{f"paid_{month}": rng.normal(size=n) for month in (1, 2, 3)},
        }
    )
    dataset = make_worker_data(X, rng.normal(size=n))
    operands = Operands.from_table(
        dataset.feature_store.aggregator, dataset.feature_specs, dataset.y[:, None], [], False
    )
    names = [spec.name for spec in dataset.feature_specs]
    features = operands.suggestions + operands.numbers + operands.keys
    by_formula = {format_expression(each, names): each for each in features}
    assert {
        "ordered minus sent",
        "departs in minutes",
        "week of year of sent",
        "the total of paid_1, paid_2 and paid_3",
    } <= set(by_formula)
    distance = by_formula["the distance from (from_lat, from_lon) to (to_lat, to_lon)"]
    paris_to_new_york = np.zeros((1, len(names)))
    paris_to_new_york[0, list(distance.operands)] = 48.857, 2.352, 40.713, -74.006
    actual = ExpressionFeatures([distance], [], [], []).transform(paris_to_new_york)
    assert actual[0, 0] == pytest.approx(5837, abs=5)


@pytest.fixture(scope="module")
def fitted_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    return ef.AutoRegressor(max_trials=4, run_dir=run_directory, **QUICK).fit(
        *make_sales()
    ), run_directory


def test_feature_search_recovers_the_true_features(fitted_run):
    model, run_directory = fitted_run
    plain = ef.AutoRegressor(max_trials=4, breed_features=False, **QUICK).fit(*make_sales())
    X, y = make_sales(seed=5)
    assert 1 - model.score(X, y) < 0.3 * (1 - plain.score(X, y)) and plain.features_.empty
    formulas = set(model.features_["formula"])
    assert {"price divided by cost", "the mean target in its store and item"} <= formulas
    assert 0.5 < np.sqrt(np.mean((model.predict(X) - y) ** 2)) / model.score_ < 1.2
    assert np.array_equal(ef.load(run_directory).predict(X), model.predict(X))
    assert model.predict(X.iloc[[7]]) == pytest.approx(model.predict(X)[7], 1e-5)
    assert "cost" in model.summary_["breeding"][0]["columns"]


def test_feature_search_resumes(fitted_run, tmp_path, monkeypatch):
    model, (X, y) = fitted_run[0], make_sales()
    resumed = ef.AutoRegressor(max_trials=3, run_dir=tmp_path, **QUICK).fit(X, y)
    with monkeypatch.context() as patched:  # no round or candidate runs again
        patched.setattr(WorkerDataset, "__call__", None)
        assert len(resumed.fit(X, y).features_)
    resumed.set_params(max_trials=4).fit(X, y)
    assert resumed.features_.equals(model.features_)
    assert np.array_equal(resumed.predict(X), model.predict(X))


def test_feature_search_accepts_nothing_for_a_random_target():
    X, rng = make_sales(600)[0], np.random.default_rng(0)
    model = ef.AutoClassifier(max_trials=3, **QUICK).fit(X, rng.integers(3, size=len(X)))
    assert model.summary_["features_tried"] > 200
    assert model.features_.empty and model.model_.to_data()["bred"] is None


@pytest.mark.parametrize("trend", [False, True])
def test_time_index_is_excluded_unless_the_target_trends(trend):
    rng, day = np.random.default_rng(0), np.arange(2400) // 20
    X = pd.DataFrame({"day": day, "delay": rng.lognormal(0, 1.5, len(day))})
    shocks = rng.normal(0, 2, 120)[day] + 6 * (day == 99)
    y = X["delay"] + shocks + 0.3 * day * trend + rng.normal(size=len(day))
    options = QUICK | {"cv": None, "learners": ["lightgbm"], "breed_features": False}
    model = ef.AutoRegressor(max_trials=2, time_column="day", **options).fit(X[:2000], y[:2000])
    assert abs(np.mean(model.predict(X[2000:]) - y[2000:])) < (3 if trend else 1.5)
    near, far = model.predict(pd.DataFrame({"day": [100, 130], "delay": 1.5 * X["delay"].max()}))
    assert (far > near + 5) if trend else far == pytest.approx(near, abs=0.5)
    assert near > 1.1 * X["delay"].max()  # some trees start from a linear fit
