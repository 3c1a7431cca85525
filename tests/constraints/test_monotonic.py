"""`monotonic_constraints` hold for every input, with no tolerance."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import evofit as ef
from evofit.automl.constraints import Constraints
from evofit.automl.genome import CandidateConfig, make_gene_block
from evofit.automl.jobs import FoldJob
from evofit.ensemble.bagging import make_fold_predictor
from evofit.features.expressions import Operation
from evofit.learners import get_builtin_learners
from evofit.space import Space

SIGNS = {"debt": 1, "income": -1}
QUICK = {"cv": 2, "random_state": 0, "verbose": 0, "n_jobs": 1, "monotonic_constraints": SIGNS}
EXTREMES = [np.inf, 1e300, 1e19, 1e9]
GRID = np.array([*np.negative(EXTREMES), -1, *np.geomspace(0.02, 120, 50), *EXTREMES[::-1]])


def compute_smallest_step(predict, X, signs=SIGNS):
    """Return the least step in the required direction, over all rows, columns and grid values."""
    steps = []
    for name, sign in signs.items():
        rows = X.loc[X.index.repeat(len(GRID))].assign(**{name: np.tile(GRID, len(X))})
        steps.append(sign * np.diff(np.reshape(predict(rows), (len(X), len(GRID)))))
        assert steps[-1].max() > 0, f"the model ignores {name}"
    return np.min(steps)


@pytest.mark.parametrize("metric", ["rmse", "poisson", "pinball:0.8", "log_loss"])
def test_learner_is_monotonic_for_random_hyperparameters(metric, loans, make_worker_data):
    X, y = loans
    y, classify = (y > y.median(), True) if metric == "log_loss" else (y, False)
    data = make_worker_data(X, y, classify=classify, metric=metric, monotonic_constraints=SIGNS)
    learners = [
        x for x in get_builtin_learners().values() if x.supports_constraints(data.objective)
    ]
    assert {"lightgbm", "additive"} <= {learner.name for learner in learners}
    grid, rng = np.clip(GRID, -1e18, 1e18), np.random.default_rng(len(metric))
    for learner in learners:
        space = Space(make_gene_block(learner, data.shape))
        for params in space.decode_genomes(space.sample_genomes(rng, 2)):
            config = CandidateConfig(learner.name, params | {"trees": 10})
            predict = make_fold_predictor(
                learner, data(FoldJob(config, 0, 0.02, fixed_step=40)).model
            )
            for index, sign in data.constraints.signs.items():
                rows = data.rows[np.arange(30).repeat(len(grid))]
                rows.values[:, index] = np.tile(grid, 30)
                steps = sign * np.diff(predict(rows)[:, -1].reshape(30, -1))
                assert steps.min() >= 0, (learner.name, params)


def test_regressor_is_monotonic_with_generated_features_after_load_and_in_onnx(
    loans, new_loans, tmp_path
):
    X, y = loans
    y = y + 3 * np.sin(X["age"].fillna(50) / X["height"] / 3)
    model = ef.AutoRegressor(max_trials=3, **QUICK).fit(X, y)
    assert len(model.features_) and not model.features_["formula"].str.contains("debt|income").any()
    model.save(tmp_path / "model.evofit")
    assert compute_smallest_step(ef.load(tmp_path / "model.evofit").predict, new_loans) == 0
    model.to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

    def run_session(X):
        X = X.assign(region=X["region"].fillna(""))
        return session.run(None, {x.name: X[x.name].to_numpy() for x in session.get_inputs()})[0]

    assert compute_smallest_step(run_session, new_loans) == 0
    free = ef.AutoRegressor(
        max_trials=2, learners=["lightgbm"], **QUICK | {"monotonic_constraints": None}
    ).fit(*loans)
    assert compute_smallest_step(free.predict, new_loans) < -0.05


@pytest.mark.parametrize("options", [{}, {"additive": True}, {"cv": "time"}])
def test_classifier_is_monotonic_in_the_positive_class(options, loans, new_loans):
    X, y = loans
    labels = np.where(y > y.quantile(0.6), "bad", "good")
    model = ef.AutoClassifier(max_trials=3, pos_label="bad", **QUICK | options).fit(X, labels)
    assert compute_smallest_step(lambda rows: model.predict_proba(rows)[:, 0], new_loans) == 0


def test_constraints_apply_to_every_target_and_survive_refit(loans, new_loans):
    X, y = loans
    Y = pd.DataFrame({"risk": y, "loss": y**2})
    model = ef.AutoRegressor(max_trials=1, **QUICK).fit(X, Y)
    assert compute_smallest_step(lambda rows: model.predict(rows)[:, 1], new_loans) == 0
    model = ef.AutoRegressor(max_trials=1, **QUICK).fit(X, y)
    refitted = model.refit(X.assign(debt=X["debt"] * 30, income=X["income"] - 50), y)
    assert compute_smallest_step(refitted.predict, new_loans) == 0


def test_constrained_column_is_never_a_category_and_may_be_the_only_one():
    X, noise = np.arange(300)[:, None] % 2 == 0, np.random.default_rng(0).normal(size=300)
    model = ef.AutoRegressor(max_trials=3, **QUICK | {"monotonic_constraints": {0: 1}})
    low, high = model.fit(X, noise - X[:, 0]).predict([[False], [True]])
    assert low <= high and not model.summary_.problems


def test_fallback_model_is_monotonic(loans, new_loans):
    model = ef.AutoRegressor(0.01, **QUICK)
    with pytest.warns(UserWarning):
        model.fit(*loans)
    assert compute_smallest_step(model.predict, new_loans) == 0


def test_allows_expression_excludes_constrained_inputs_and_unreadable_formulas():
    ratio, mean = Operation("/", 0, 1), Operation("mean", 0, Operation("by", 2))
    nested = Operation("*", ratio, Operation("+", 2, 3))
    expressions = [ratio, mean, nested, Operation("total", *range(2, 12))]
    for constraints, expected in [
        (Constraints({1: -1}), [False, True, False, True]),
        (Constraints(is_additive=True), [True, False, False, True]),
    ]:
        assert list(map(constraints.allows_expression, expressions)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monotonic_constraints": [1, 0]}, "must map columns to 1 or -1"),
        ({"monotonic_constraints": {"debt": "up"}}, r"\['debt'\] must be 1, -1 or 0; got 'up'"),
        ({"monotonic_constraints": {"dept": 1}}, "'dept'"),
        ({"monotonic_constraints": {9: 1}}, "has position 9"),
        ({"monotonic_constraints": {"debt": 1, 0: -1}}, "two directions"),
        ({"monotonic_constraints": {"region": 1}}, "'region' is not one"),
        ({"column_types": {"income": "category"}}, "'income' is not one"),
        ({"exposure_column": "income"}, "sign cannot be -1"),
        ({"learners": ["linear"]}, "'linear' cannot guarantee"),
        ({"additive": True, "learners": ["linear"]}, "Omit learners"),
    ],
)
def test_invalid_constraints_raise(options, message, loans):
    with pytest.raises(ef.EvofitError, match=message):
        ef.AutoRegressor(max_trials=1, **QUICK | options).fit(*loans)


def test_multiclass_target_raises(loans):
    with pytest.raises(ef.EvofitError, match="has 3 classes"):
        ef.AutoClassifier(max_trials=1, **QUICK).fit(loans[0], np.arange(360) % 3)
