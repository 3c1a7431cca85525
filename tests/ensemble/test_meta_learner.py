import numpy as np
import pytest
from scipy.optimize import minimize

import evofit as ef
from evofit.automl.genome import make_gene_block, make_stack_space, split_stack_space
from evofit.ensemble.bagging import BaggedModel
from evofit.ensemble.meta_learner import (
    OutOfFoldData,
    fit_blend,
    fit_inverse_temperature,
    fit_stack,
    predict_cross_fitted,
    select_greedy_weights,
)
from evofit.features.generator import FeatureBatch
from evofit.learners import FoldShape, get_builtin_learners
from evofit.model_selection.sampling import SamplingPlan
from evofit.model_selection.splits import make_validation_plan
from evofit.objectives.links import softmax
from evofit.objectives.losses import Classification, Pinball, SquaredError, Tweedie
from evofit.space import Space


def make_noisy_members(scales, rows=4000):
    rng = np.random.default_rng(0)
    y = rng.normal(0, 10, rows)
    predictions = y + np.array(scales)[:, None] * rng.normal(size=(len(scales), rows))
    return OutOfFoldData(SquaredError(), predictions[:, :, None], y, np.ones(rows))


@pytest.mark.parametrize("fit", [fit_stack, fit_blend])
def test_weights_follow_inverse_variance(fit):
    assert fit(make_noisy_members([1, 2, 50])).weights == pytest.approx([0.8, 0.2, 0], abs=0.04)


def test_greedy_weights_respect_the_cost_limit():
    weights = select_greedy_weights(
        make_noisy_members([1, 2, 2]), costs=np.array([9, 1, 1]), limit=5
    )
    assert weights == pytest.approx([0, 0.5, 0.5], abs=0.05)


def test_inverse_temperature_corrects_overconfidence():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(6000, 3))
    y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    member = OutOfFoldData(
        Classification(np.arange(3)), softmax(2.5 * scores)[None], y, np.ones(6000)
    )
    assert fit_inverse_temperature(member) == pytest.approx(0.4, abs=0.03)


def test_cross_fitting_ignores_the_predicted_block():
    data, blocks = make_noisy_members([1, 2], 90), np.arange(90) % 3
    perturbed = data._replace(y=np.where(blocks == 0, 99, data.y))
    before, after = (predict_cross_fitted(fit_stack, e, blocks) for e in (data, perturbed))
    assert np.array_equal(before[blocks == 0], after[blocks == 0])


def test_empty_stack_predicts_the_mean_or_the_prior():
    for y, outputs, expected in (([1.0, 5.0], 1, [3]), ([0] * 74 + [1] * 24, 2, [0.75, 0.25])):
        objective = Classification(np.arange(2)) if outputs > 1 else SquaredError()
        data = OutOfFoldData(
            objective, np.empty((0, len(y), outputs)), np.array(y), np.ones(len(y))
        )
        assert fit_stack(data)(data.predictions)[0] == pytest.approx(expected, abs=0.01)


def test_folds_are_stratified():
    strata = np.repeat([0, 1], [180, 20])
    plan = make_validation_plan(4, SamplingPlan(200, 4, 4), strata, seed=0)
    assert [strata[plan.get_fold_indices(fold, 1)[1]].sum() for fold in range(4)] == [5] * 4


@pytest.mark.parametrize("objective", [Tweedie(power=1), Tweedie(power=2), Pinball(quantile=0.8)])
def test_stack_minimizes_the_objective(objective):
    rng = np.random.default_rng(0)
    mean = rng.lognormal(size=3000)
    members = mean * rng.lognormal(0, [[0.2], [0.4]], (2, 3000))
    data = OutOfFoldData(objective, members[:, :, None], rng.gamma(2, mean / 2), np.ones(3000))

    def compute_loss(x):
        return data.compute_loss((x[:2] @ members + x[2] * isinstance(objective, Pinball))[:, None])

    best = minimize(compute_loss, [0.5, 0.5, 0.1], method="Nelder-Mead").fun
    assert data.compute_loss(fit_stack(data)(data.predictions)) == pytest.approx(best, rel=1e-3)


def test_geometric_mean_of_fold_models_averages_log_odds(houses):
    X, price = houses
    options = {"learners": ["linear"], "cv": 3, "random_state": 0, "verbose": 0}
    model = ef.AutoClassifier(max_trials=1, **options).fit(X, price > price.median()).model_
    (member,), rows = (
        model.members,
        FeatureBatch(model.encoder.transform(X).values.astype(model.dtype)),
    )

    def compute_log_odds(models, inverse_temperatures):
        predicted = BaggedModel(
            "linear", models, inverse_temperatures, log_space=True
        ).make_predictor()(rows)
        return np.log(predicted[:, 1] / predicted[:, 0])

    singles = [compute_log_odds([fold], [1.0]) for fold in member.fold_models]
    assert compute_log_odds(member.fold_models, [0.5] * 3) == pytest.approx(
        np.mean(singles, 0) / 2, abs=1e-3
    )


def test_stack_space_round_trips_through_gene_blocks():
    shape = FoldShape(500, 100, 200, 3, 9, 0, 1.0)
    stored = make_stack_space(
        {name: make_gene_block(x, shape) for name, x in get_builtin_learners().items()}
    ).to_description()
    assert (
        make_stack_space(split_stack_space(Space.from_description(stored))).to_description()
        == stored
    )
