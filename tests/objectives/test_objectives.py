"""The metric selects the training objective."""

import numpy as np
import pytest
import sklearn.metrics as sk

import evofit as ef
from evofit.objectives.metrics import Metric, is_classification_metric
from evofit.objectives.targets import make_regression_objective

QUICK = {"max_trials": 2, "learners": ["linear", "lightgbm"], "cv": 3, "random_state": 0}
QUICK |= {"verbose": 0}
REFERENCES = {
    "poisson": sk.mean_poisson_deviance,
    "gamma": sk.mean_gamma_deviance,
    "tweedie": lambda y, p: sk.mean_tweedie_deviance(y, p, power=1.5),
    "pinball:0.9": lambda y, p: sk.mean_pinball_loss(y, p, alpha=0.9),
    "mae": sk.mean_absolute_error,
    "mape": sk.mean_absolute_percentage_error,
    "rmsle": sk.mean_squared_log_error,
}


def make_regressor(**options):
    return ef.AutoRegressor(**QUICK | options)


@pytest.fixture
def amounts():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 2))
    return X, 30 * np.exp(X[:, 0]) * rng.lognormal(0, 0.8, 4000)


@pytest.mark.parametrize("name", REFERENCES)
def test_objective_loss_is_proportional_to_scikit_learn(name, amounts):
    y = amounts[1][:200]
    objective, ratios = make_regression_objective(y, Metric.resolve(name, 0)), []
    for predicted in (y[::-1], y * 1.3, np.full(200, 20.0)):
        loss = objective.compute_mean_loss(
            objective.encode(y),
            objective.encode(predicted)[:, None],
            objective.compute_loss_weights(y),
        )
        ratios.append(loss / REFERENCES[name](y, predicted))
    assert ratios == pytest.approx([ratios[0]] * 3)


@pytest.mark.parametrize("name", REFERENCES)
def test_matching_objective_beats_squared_error_on_its_metric(name, amounts):
    X, y = amounts
    matched_loss, default_loss = (
        REFERENCES[name](y[1000:], m.fit(X[:1000], y[:1000]).predict(X[1000:]).clip(0.01))
        for m in (make_regressor(metric=name), make_regressor())
    )
    assert matched_loss < 0.99 * default_loss


def test_training_loss_follows_the_scorer_function_not_its_name(amounts):
    def rmse(model, X, y):
        return -1000 - np.abs(y - model.predict(X)).mean()

    assert make_regressor(metric=rmse).fit(*amounts).score_ < -1000
    scorer = sk.make_scorer(sk.d2_pinball_score, alpha=0.2)
    assert make_regressor(metric=scorer).fit(*amounts).model_.objective.quantile == 0.2
    assert Metric.resolve("neg_mean_poisson_deviance", 0).training_loss == ("deviance", 1)


def test_ensemble_is_no_worse_than_its_best_member_under_a_custom_scorer(amounts):
    def score_overprediction(model, X, y):
        return -np.maximum(model.predict(X) - y, 0).mean()

    scores = (
        make_regressor(metric=score_overprediction, max_trials=8)
        .fit(*amounts)
        .leaderboard_["score"]
    )
    assert scores[0] >= 1.011 * scores[1:].max()


@pytest.mark.parametrize(
    ("metric", "invalid_value", "message"),
    [
        ("gamma", 0, "zero, as it is in 1 row"),
        ("mape", 0, "zero"),
        ("rmsle", -1, "negative"),
        ("poisson", -1, "negative"),
        ("pinball:2", 1, "between 0 and 1"),
        (lambda model, X, y: np.nan, 1, "is nan on"),
    ],
)
def test_undefined_metric_raises(metric, invalid_value, message, amounts):
    X, y = amounts
    y[7] = invalid_value
    with pytest.raises(ef.EvofitError, match=message):
        make_regressor(metric=metric).fit(X, y)


def test_auc_skips_a_class_of_one_row(amounts):
    X = amounts[0][:300]
    y = np.digitize(X[:, 0], [-0.5, 0.5])
    y[0] = 3
    assert ef.AutoClassifier(**QUICK, metric="auc").fit(X, y).score_ > 0.75


def test_lower_bound_applies_to_zero_inflated_targets_but_not_to_a_linear_trend(amounts):
    X, y = amounts
    linear = make_regressor(learners=["linear"], max_trials=1)
    assert linear.fit(X, y * (X[:, 0] > 0)).predict(X).min() == 0
    x = np.linspace(1, 10, 300)[:, None]
    assert linear.fit(x, 3 * x[:, 0]).predict([[-5], [30]]) == pytest.approx([-15, 90], rel=0.03)


def test_mae_objective_is_robust_to_an_outlier():
    X = np.random.default_rng(0).normal(size=(600, 2))
    y = np.abs(X[:, 0])
    model = make_regressor(metric="mae").fit(X, np.where(np.arange(600) == 5, 1e9, y))
    assert np.abs(model.predict(X) - y).mean() < 0.1


def test_scorer_without_sample_weight_warns(amounts):
    weights = np.arange(4000.0) + 1
    with pytest.warns(UserWarning, match="unweighted"):
        model = make_regressor(metric="neg_max_error", max_trials=1).fit(
            *amounts, sample_weight=weights
        )
    assert model.score_ < 0


def test_is_classification_metric():
    names = ["MAE", "pinball:0.9", "r2", "neg_mean_squared_error", "d2_absolute_error_score"]
    assert [is_classification_metric(name) for name in names] == [False] * 5
    assert [is_classification_metric(name) for name in ("auc", "f1_macro", "odd")] == [
        True,
        True,
        None,
    ]
