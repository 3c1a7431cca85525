"""The validation plan: which labels each step may use."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit

import evofit as ef
from evofit.automl.genome import make_default_config
from evofit.automl.jobs import FoldJob
from evofit.ensemble.bagging import make_fold_predictor
from evofit.features.expressions import deserialize_expressions
from evofit.learners import get_builtin_learners
from evofit.model_selection.duplicates import find_duplicate_rows
from evofit.model_selection.validation import HOLDOUT_ROLE
from evofit.preprocessing.base import TrainingRows
from evofit.preprocessing.preprocessor import fit_preprocessor
from evofit.tables.encoded import FeatureKind

N = 240
ROWS = np.arange(N)
SPLITS = {
    "folds": {},
    "holdout": {"parts": 4, "folds": 1},
    "groups": {"groups": ROWS % 40},
    "few groups": {"groups": ROWS % 3},
    "duplicates": {},
    "time": {"cv": "time"},
    "time column": {"time_column": "day"},
    "sessions in time": {"cv": "time", "groups": ROWS // 4},
    "shops in time": {"cv": "time", "groups": ROWS % 12},
    "splitter": {"cv": ShuffleSplit(2, test_size=0.3, random_state=0)},
    "time splitter": {"cv": TimeSeriesSplit(2)},
}
PREPROCESSING = [
    {"categories": "target", "derived": "neighbours", "target": "sqrt"},
    {"categories": "target", "derived": "plane"},
    {"categories": "both", "derived": "rotated", "scaling": "quantile", "columns": 4},
    {"categories": "onehot", "derived": "codes", "target": "rate"},
]
EXPRESSIONS = deserialize_expressions(
    (("target", ("by", 3, 4), 0), ("target", ("by", 3), 0), ("-", 0, ("mean", 0, ("by", 3))))
)
QUICK = {"max_trials": 2, "learners": ["linear", "lightgbm"], "random_state": 0, "verbose": 0}


def make_shop_table(kind):
    rng = np.random.default_rng(len(kind))
    X = pd.DataFrame(rng.normal(size=(N, 3)), columns=["a", "b", "c"]).assign(
        shop=rng.choice(list("abcdefghijklmnopqrstuvwxyz"), N),
        code=rng.integers(25, size=N) ** 3,
        day=rng.permutation(N) // 3,
    )
    y = 9 + X["a"] * X["b"] + X["code"] % 5 + rng.normal(size=N)
    rows = rng.permutation(N) // 2 if kind == "duplicates" else ROWS
    return X.iloc[rows], y.iloc[rows].abs()


@pytest.mark.parametrize("kind", SPLITS)
def test_plan_keeps_groups_and_times_on_one_side(kind, make_worker_data):
    plan = make_worker_data(*make_shop_table(kind), **SPLITS[kind]).plan
    assert plan.is_temporal == ("time" in kind)
    assert (plan.group_ids is not None) == any(
        word in kind for word in ("groups", "duplicates", " in ")
    )
    group_ids = ROWS if plan.group_ids is None else plan.group_ids
    for fold in range(plan.fold_count):
        train, valid, roles = plan.make_split(fold, repeat=fold)
        assert not set(group_ids[train]) & set(group_ids[valid]) and {0, 1} <= set(roles)
        assert not plan.is_temporal or plan.time_ranks[train].max() < plan.time_ranks[valid].min()
        inner = plan.make_inner_folds(train)
        is_visible = inner.visibility[inner.fold_ids][:, inner.fold_ids]
        assert (
            is_visible.any()
            and not (is_visible & (inner.group_ids[:, None] == inner.group_ids)).any()
        )
        assert not plan.is_temporal or not np.triu(is_visible).any()


@pytest.mark.parametrize("kind", SPLITS)
@pytest.mark.parametrize("name", get_builtin_learners())
def test_fold_job_ignores_holdout_and_own_validation_labels(name, kind, make_worker_data):
    dataset = make_worker_data(*make_shop_table(kind), **SPLITS[kind])
    genes = PREPROCESSING[
        (list(get_builtin_learners()).index(name) + list(SPLITS).index(kind)) % len(PREPROCESSING)
    ]
    config = make_default_config(get_builtin_learners()[name], dataset.shape)
    changes = {f"prep.{gene}": value for gene, value in genes.items()} | {"trees": 10}
    config = replace(config, params=config.params | changes, features=EXPRESSIONS)
    job = FoldJob(config, dataset.plan.fold_count - 1, 0.03)
    _, valid, roles = dataset.plan.make_split(job.fold)

    def fit_with_changed_labels(role):
        changed = replace(dataset, y=dataset.y.copy())
        changed.y[valid[roles == role]] = np.abs(changed.y[valid[roles == role]]) + 1
        result = changed(job)
        rows = dataset.rows.append_features(np.ones((N, len(EXPRESSIONS))))
        return result.out_of_fold, make_fold_predictor(get_builtin_learners()[name], result.model)(
            rows
        )

    before, holdout, half = map(fit_with_changed_labels, (None, HOLDOUT_ROLE, 0))
    assert all(map(np.array_equal, before, holdout, strict=False))
    assert np.array_equal(before[0][roles == 0], half[0][roles == 0])


def test_early_stopping_uses_the_other_half(houses, make_worker_data):
    dataset = make_worker_data(*houses)
    job = FoldJob(make_default_config(get_builtin_learners()["lightgbm"], dataset.shape), 0, 0.3)
    _, valid, roles = dataset.plan.make_split(0)
    before = dataset(job).out_of_fold
    dataset.y[valid[roles == 0]] *= -0.5
    assert not np.array_equal(before[roles == 1], dataset(job).out_of_fold[roles == 1])


@pytest.mark.parametrize("kind", [kind for kind in SPLITS if "time" in kind])
@pytest.mark.parametrize("genes", PREPROCESSING)
def test_temporal_features_ignore_later_labels(kind, genes, make_worker_data):
    dataset = make_worker_data(*make_shop_table(kind), **SPLITS[kind])
    inner, genes = dataset.plan.make_inner_folds(ROWS), genes | {"columns": None}
    # Calendar features are exempt from supervised selection.
    specs = [spec._replace(kind=FeatureKind.HOUR) for spec in dataset.feature_specs]

    def compute_features(y):
        targets, rng = dataset.objective.make_target_matrix(y), np.random.default_rng(0)
        rows = TrainingRows(dataset.rows.values, specs, targets, np.ones(N), inner, rng)
        labels = replace(dataset, y=y).get_labels(ROWS)
        aggregator = dataset.feature_store.aggregator
        generated, _ = aggregator.transform_fold(EXPRESSIONS, labels, ROWS[:0])
        return np.hstack(
            [fit_preprocessor(genes, rows, needs_scaling=False)[1], np.nan_to_num(generated)]
        )

    for first in (100, 200):
        before, after = (
            compute_features(dataset.y),
            compute_features(np.where(first > ROWS, dataset.y, 7)),
        )
        assert np.array_equal(before[: first + 1], after[: first + 1])
        assert not np.array_equal(before, after)


@pytest.mark.parametrize("kind", ["holdout", "time"])
def test_holdout_labels_change_only_the_score(kind, houses, make_worker_data):
    X, y = houses
    cv = [(np.arange(0, 300, 2), np.arange(1, 300, 2))] if kind == "holdout" else TimeSeriesSplit(2)
    holdout, perturbed = (
        np.flatnonzero(make_worker_data(X, y, cv=cv).plan.holdout_mask)[-15:],
        y.to_numpy().copy(),
    )
    perturbed[holdout] = perturbed[holdout][::-1]
    options = QUICK | {"max_trials": 12, "cv": cv}
    first, second = (ef.AutoRegressor(**options).fit(X, target) for target in (y, perturbed))
    assert second.leaderboard_["score"].tolist() == pytest.approx(first.leaderboard_["score"], 1e-4)
    assert second.score_ > 3 * first.score_


def make_repeated_tables():
    rng = np.random.default_rng(0)
    measured, keys = rng.normal(size=(500, 3)), rng.integers(4, size=(3000, 4)).astype(float)
    grid, products = np.unique(keys, axis=0), rng.integers(300, size=3000)
    twice, drawn = np.tile(np.arange(500), 2), rng.integers(500, size=900)
    return {
        "twice": (measured[twice], measured[twice, 0] > 0, True),
        "oversampled": (measured[drawn], measured[drawn, 0] > 1, True),
        "a grid twice": (np.tile(grid, (2, 1)), np.tile(grid[:, 0] > 1, 2), True),
        "discrete, noisy": (keys, rng.random(3000) < 0.3, False),
        "discrete, exact": (keys[:500], keys[:500].sum(axis=1), False),
        "one key": (products[:700, None].astype(float), products[:700] % 7, False),
        "products, noisy": (measured[drawn], rng.random(900) < 0.05, False),
        "products, exact": (measured[products], products % 2, False),
    }


@pytest.mark.parametrize("name", make_repeated_tables())
def test_find_duplicate_rows_ignores_natural_repeats(name):
    X, y, has_duplicates = make_repeated_tables()[name]
    assert (find_duplicate_rows(X, y, 0) is not None) == has_duplicates


@pytest.mark.parametrize("cv", [None, KFold(3, shuffle=True, random_state=0)])
def test_duplicates_do_not_inflate_the_score(cv):
    rng = np.random.default_rng(0)
    rows = rng.permutation(600) // 2
    X, y = rng.normal(size=(300, 4))[rows], rng.normal(size=300)[rows]
    options = QUICK | {"learners": ["knn"], "max_trials": 1, "cv": cv}
    assert ef.AutoRegressor(**options).fit(X, y).summary_.holdout["r2"] < 0.15


@pytest.mark.parametrize("cv", [3, GroupKFold(3)])
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_groups_remove_the_score_of_memorization(cv):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(180), 6)
    X = pd.DataFrame(rng.normal(size=(180, 8))[groups]).add_prefix("x").assign(patient=groups)
    y = rng.normal(size=180)[groups] + rng.normal(0, 0.05, 1080)
    model = ef.AutoRegressor(**QUICK | {"learners": ["knn"], "cv": 3}).fit(X, y)
    assert model.summary_.holdout["r2"] > 0.7
    assert "Values of 'patient' repeat" in model.summary_.notes[-1]
    assert model.set_params(cv=cv).fit(X, y, groups=groups).summary_.holdout["r2"] < 0.2
    with pytest.raises(ef.EvofitError, match="both sides"):
        model.set_params(cv=KFold(3, shuffle=True)).fit(X, y, groups=groups)


@pytest.mark.parametrize("count", [2, 4])
def test_few_groups_fit_as_well_as_many(count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1600, 3))
    y = X[:, 0] * X[:, 1] + rng.normal(0, 0.1, 1600)
    options = QUICK | {"learners": ["lightgbm"], "max_trials": 1, "cv": count}
    few, many = (
        ef.AutoRegressor(**options).fit(X[:800], y[:800], groups=np.arange(800) % k)
        for k in (count, 50)
    )
    assert np.isfinite(few.score_interval_).all()
    assert few.score(X[800:], y[800:]) > many.score(X[800:], y[800:]) - 0.05


@pytest.mark.parametrize("cv", ["time", TimeSeriesSplit(3), [(ROWS[::-1], np.arange(N, 400))]])
def test_refit_includes_the_validation_rows(cv):
    t = np.arange(400.0)
    X, y = pd.DataFrame({"time": t, "wave": np.sin(t)}), np.sin(t) + 5.0 * (t >= 365)
    model = ef.AutoRegressor(**QUICK | {"cv": cv, "learners": ["extra_trees"]}).fit(X, y)
    assert model.score_ > 2  # no fold could foresee the jump
    assert model.predict(X[-10:]).min() > 3


def test_drift_selects_time_splits_in_either_direction():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"day": pd.date_range("2020", periods=800), "x": rng.normal(size=800)})
    steady = X["x"] + rng.normal(0, 0.3, 800)
    y, shuffled = steady + rng.normal(0, 0.3, 800).cumsum(), rng.permutation(800)
    model = ef.AutoRegressor(**QUICK)
    expected = model.fit(X, y).score_
    assert model.summary_["splits"] == "time" and "cv=5" in " ".join(model.summary_.notes)
    assert model.fit(X[::-1], y[::-1]).score_ == pytest.approx(expected, rel=1e-3)
    assert model.fit(X, steady).summary_["splits"] == "random"
    assert model.set_params(cv=5).fit(X, y).score_ < expected / 1.5
    model.set_params(cv=None, time_column="day")
    assert model.fit(X.iloc[shuffled], y[shuffled]).score_ == pytest.approx(expected, rel=1e-3)
    with pytest.raises(ef.EvofitError, match="dates or numbers"):
        model.fit(X.assign(day=["a", "b"] * 400), y)


def test_holdout_contains_enough_of_a_rare_class():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100_000, 1)), np.arange(100_000) < 100
    model = ef.AutoClassifier(**QUICK | {"max_trials": 1, "metric": "auc"}).fit(X, y)
    assert sum(n for truth, _, n in model.summary_.holdout["confusion"] if truth) == 20


def test_score_interval_covers_the_true_error():
    covered = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(400, 1))
        model = ef.AutoRegressor(**QUICK | {"max_trials": 1, "cv": 3})
        low, high = model.fit(X, X[:, 0] + rng.normal(size=400)).score_interval_
        covered += low < 1 < high
        assert high - low < 0.55
    assert covered >= 17
