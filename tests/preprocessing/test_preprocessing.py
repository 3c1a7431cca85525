"""Per-fold transformers, alone and within a fit."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import evofit as ef
from evofit.model_selection.sampling import SamplingPlan
from evofit.model_selection.splits import make_validation_plan
from evofit.preprocessing.base import TrainingRows
from evofit.preprocessing.encoding import TargetEncoder, detect_code_columns
from evofit.preprocessing.neighbors import NeighborFeatures
from evofit.preprocessing.preprocessor import fit_preprocessor
from evofit.preprocessing.selection import select_top_features
from evofit.tables.encoded import FeatureSpec

QUICK = {"max_trials": 1, "cv": 3, "random_state": 0, "verbose": 0}


def make_training_rows(X, targets, levels=0, groups=None, weights=None):
    n = len(X)
    plan = make_validation_plan(2, SamplingPlan(n, 2, 2), np.zeros(n, int), groups=groups, seed=0)
    specs = [FeatureSpec("x", j, "key" if levels else "number", levels) for j in range(X.shape[1])]
    weights = np.ones(n) if weights is None else weights
    inner_folds = plan.make_inner_folds(np.arange(n))
    return TrainingRows(X, specs, targets, weights, inner_folds, np.random.default_rng(0))


def test_neighbor_features_weight_the_informative_columns():
    X = np.random.default_rng(0).normal(size=(3000, 10)).astype(np.float32)
    y = np.sin(3 * X[:, [2]]) * np.sin(3 * X[:, [7]])
    transformer, _ = NeighborFeatures.fit(
        make_training_rows(X[:2500], y[:2500]), X[:2500], y[:2500]
    )
    assert set(transformer.column_indices[transformer.axis_weights.argsort()[-2:]]) == {2, 7}
    assert np.corrcoef(transformer.transform(X[2500:])[:, 0], y[2500:, 0])[0, 1] > 0.9


@pytest.mark.parametrize("group_size", [1, 4, 40])
def test_neighbor_features_exclude_the_row_and_its_group(group_size):
    rng = np.random.default_rng(0)
    X, y = (rng.random((400, n), np.float32).repeat(group_size, 0) for n in (3, 1))
    groups = np.arange(len(X)) // group_size if group_size > 1 else None
    features = NeighborFeatures.fit(make_training_rows(X, y, groups=groups), X, y)[1]
    assert features[:, 0] @ (y[:, 0] - y.mean()) < 0.15 * len(y) * y.var()


@pytest.mark.parametrize("rows", [2, 3, 30])
@pytest.mark.parametrize("kind", ["rotated", "codes", "neighbours", "plane"])
def test_derived_features_are_finite_on_any_table(kind, rows):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(rows, 5)) * [0, 1e-9, 1, 1e15, np.nan]).astype(np.float32)
    for y in (rng.random((rows, 1)), np.zeros((rows, 1))):
        preprocessor, transformed, _ = fit_preprocessor(
            {"derived": kind}, make_training_rows(X, y), needs_scaling=False
        )
        extremes = preprocessor.transform(np.float32([[1e18] * 5, [-1e18] * 5, [0] * 5]))
        assert np.isfinite(transformed).all() and np.isfinite(extremes).all()


def test_plane_finds_the_coordinates_of_a_map():
    rng = np.random.default_rng(0)
    X = rng.random((3000, 6)).astype(np.float32)
    surface = np.sin(15 * X[:, 1]) * np.sin(15 * X[:, 4])
    y = (surface + X[:, 0] + rng.normal(0, 0.1, len(X)))[:, None]
    rows = make_training_rows(X[:2500], y[:2500])
    preprocessor, _, _ = fit_preprocessor({"derived": "plane"}, rows, needs_scaling=False)
    neighbors = preprocessor.numeric_transformers[-1]
    assert neighbors.column_indices.tolist() == [1, 4]
    assert np.corrcoef(neighbors.transform(X[2500:])[:, 0], surface[2500:])[0, 1] > 0.85


def test_target_encoder_excludes_each_rows_own_label():
    rng = np.random.default_rng(0)
    X, y = rng.integers(500, size=(1000, 1)).astype(np.float32), rng.normal(size=(1000, 1))
    features = TargetEncoder.fit(make_training_rows(X, y, levels=501), 0, y)[1]
    assert abs(np.corrcoef(features[:, 0], y[:, 0])[0, 1]) < 0.12  # plain means give 0.6


def test_target_encoder_uses_sample_weights():
    X, heavy = (np.arange(800) % 4)[:, None].astype(float), np.arange(800) // 4 % 2 == 0
    y = np.where(heavy[:, None], X, -X)
    rows = make_training_rows(X, y, levels=5, weights=np.where(heavy, 2, 0.001))
    means = TargetEncoder.fit(rows, 0, y)[0].transform(X[:4])[:, 0]
    assert means == pytest.approx([-1.5, -0.5, 0.5, 1.5], abs=0.1)


def test_select_top_features_ranks_categories_and_numbers_together():
    rng = np.random.default_rng(0)
    X = np.hstack([rng.integers(5, size=(500, 60)), rng.normal(size=(500, 20))])
    y = (X[:, 70] + (X[:, 3] == 2))[:, None]
    assert {3, 70} <= set(select_top_features(X, np.repeat([6, 0], [60, 20]), y, 8))


@pytest.mark.parametrize("classes", [12, 60])
def test_target_encoding_separates_many_classes(classes):
    product = np.random.default_rng(0).integers(240, size=2400)
    X = pd.DataFrame({"product": [f"P{i}" for i in product]})
    model = ef.AutoClassifier(**QUICK, learners=["knn"]).fit(X, product % classes)
    assert model.summary_["audit"]["accuracy"] > 0.95


@pytest.mark.parametrize("learner", ["linear", "lightgbm"])
def test_long_integer_codes_remain_distinct(learner):
    rng = np.random.default_rng(0)
    store, effects = rng.integers(40, size=1500), rng.normal(size=40)
    X = (store + np.where(store < 20, 10**9, 4 * 10**9))[:, None]
    y = effects[store] + rng.normal(0, 0.1, 1500)
    assert ef.AutoRegressor(**QUICK, learners=[learner]).fit(X, y).score_ < 0.2


@pytest.mark.parametrize("learner", ["linear", "lightgbm"])
def test_unseen_or_missing_category_predicts_the_average(learner):
    X = pd.DataFrame({"smoker": ["yes", "no", "no", "no"] * 50, "age": np.arange(200) % 37 + 0.5})
    model = ef.AutoRegressor(**QUICK, learners=[learner]).fit(X, 100 + 200 * (X["smoker"] == "yes"))
    predicted = model.predict(pd.DataFrame({"smoker": ["yes", "no", "maybe", None], "age": 9}))
    assert predicted == pytest.approx([300, 100, 150, 150], abs=12)


def test_custom_learner_accepts_the_frame_and_any_parameter_names(houses, tmp_path):
    X, y = houses
    columns = make_column_transformer((OneHotEncoder(), ["city"]), ("passthrough", ["rooms"]))
    pipeline = make_pipeline(columns, PoissonRegressor(alpha=0))
    model = ef.AutoRegressor(**QUICK, learners=[ef.CustomLearner(pipeline, frame=True)])
    model.fit(X, y, sample_weight=1 + X["rooms"] / 100).save(tmp_path / "m")
    loaded = ef.load(tmp_path / "m", trusted=["sklearn.*", "numpy.*"])
    expected = pipeline.fit(X, y).predict(X)
    assert loaded.predict(X[X.columns[::-1]]) == pytest.approx(expected, rel=0.08)

    class Scaled(Ridge):
        def __init__(self, scaling=1.0):
            super().__init__(alpha=scaling)
            self.scaling = scaling

    learner = ef.CustomLearner(Scaled(), {"scaling": ef.Float(0.1, 2)})
    params = ef.AutoRegressor(**QUICK, learners=[learner]).fit(X, y).leaderboard_["params"][1]
    assert params["scaling"] == 1 and params["prep.scaling"] == "robust"


def test_column_types_override_inference(houses):
    model = ef.AutoRegressor(**QUICK, column_types={"rooms": "category"}).fit(*houses)
    assert model.columns_.set_index("column")["type"]["rooms"] == "category"
    row = houses[0].iloc[0].to_dict()
    assert model.predict(row) == pytest.approx(model.predict(houses[0][:1]))


def test_detect_code_columns_ignores_a_steep_curve(make_worker_data):
    rng = np.random.default_rng(0)
    level, code = rng.integers(80, size=(2, 3000))
    y = 9 * np.tanh((level - 40) / 3) + 2 * rng.normal(size=80)[code] + rng.normal(size=3000)
    dataset = make_worker_data(np.column_stack([level, code]), y)
    labels = dataset.get_labels(np.arange(3000))
    rows = TrainingRows(dataset.rows.values, dataset.feature_specs, *labels[1:], rng)
    assert detect_code_columns(rows, np.arange(2), labels.targets).tolist() == [1]
