import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, QuantileRegressor, TweedieRegressor

from evofit.automl.genome import CandidateConfig, make_default_config, make_gene_block
from evofit.automl.jobs import FoldJob
from evofit.ensemble.bagging import make_fold_predictor
from evofit.learners import get_builtin_learners
from evofit.learners.base import FoldShape
from evofit.learners.distance._loops import apply_matern, select_nearest
from evofit.learners.early_stopping import EarlyStopping
from evofit.learners.neural._network import Network, Trainer
from evofit.learners.neural._soap import Soap
from evofit.learners.trees import packed
from evofit.model_selection.validation import partition_ranks
from evofit.objectives.losses import Classification, Pinball, SquaredError, Tweedie
from evofit.preprocessing.preprocessor import Preprocessor
from evofit.space import Space
from evofit.storage import read_archive, write_archive
from evofit.utils.errors import EvofitError

LEARNERS = get_builtin_learners()


@pytest.fixture
def make_house_dataset(houses, make_worker_data):
    """`kind` is a number of classes, or a metric for the price."""

    def make_dataset(kind):
        X, price = houses
        if isinstance(kind, int):
            return make_worker_data(X, partition_ranks(price.to_numpy(), kind), classify=True)
        return make_worker_data(X, price, metric=kind)

    return make_dataset


def get_default_params(dataset, name):
    return make_default_config(LEARNERS[name], dataset.shape).params


@pytest.mark.parametrize("kind", ["rmse", 2, 4, "poisson", "gamma", "pinball:0.8"])
@pytest.mark.parametrize("name", LEARNERS)
def test_learner_beats_the_baseline_and_its_stored_state_reproduces_predictions(
    name, kind, make_house_dataset, tmp_path
):
    dataset = make_house_dataset(kind)
    # At a fixed step, the out-of-fold predictions are the library's own for the kept model.
    config = CandidateConfig(name, get_default_params(dataset, name))
    result = dataset(FoldJob(config, 0, 5, fixed_step=25 if name == "mlp" else 80))
    write_archive(tmp_path / "model", result.model)
    valid, objective = dataset.plan.get_fold_indices(0)[1], dataset.objective
    predict = make_fold_predictor(LEARNERS[name], read_archive(tmp_path / "model"))
    assert predict(dataset.rows[valid]) == pytest.approx(result.out_of_fold, abs=2e-4)
    assert predict(dataset.rows[valid[:1]]) == pytest.approx(result.out_of_fold[:1], abs=2e-3)
    y, ones = dataset.y[valid], np.ones(len(valid))
    baseline = np.tile(objective.compute_baseline(y, ones), (len(y), 1))
    loss = objective.compute_mean_loss(y, result.out_of_fold, ones)
    assert loss < 0.65 * objective.compute_mean_loss(y, baseline, ones)


@pytest.mark.parametrize("name", LEARNERS)
def test_learner_fits_the_requested_quantile(name, make_worker_data):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(900, 2))
    dataset = make_worker_data(X, X[:, 0] + rng.normal(size=900), metric="pinball:0.85")
    config = CandidateConfig(name, get_default_params(dataset, name))
    predicted = dataset(FoldJob(config, 0, 1)).out_of_fold[:, 0]
    assert 0.72 < np.mean(dataset.y[dataset.plan.get_fold_indices(0)[1]] < predicted) < 0.93


@pytest.mark.parametrize("name", LEARNERS)
def test_learner_predicts_finite_values_for_any_hyperparameters(name, make_house_dataset):
    dataset = make_house_dataset("rmse")
    space, extreme = (
        Space(make_gene_block(LEARNERS[name], dataset.shape)),
        dataset.rows[np.arange(50)],
    )
    extreme.values[:, :3] *= 1e9
    for params in space.decode_genomes(space.sample_genomes(np.random.default_rng(len(name)), 4)):
        result = dataset(FoldJob(CandidateConfig(name, params), 1, 0.1))
        assert np.isfinite(make_fold_predictor(LEARNERS[name], result.model)(extreme)).all()


@pytest.mark.parametrize(
    ("kind", "reference"),
    [
        (4, LogisticRegression(alpha=3, tol=1e-8)),
        ("tweedie:1.3", TweedieRegressor(power=1.3, alpha=3 / 200, tol=1e-8)),
        ("pinball:0.8", QuantileRegressor(quantile=0.8, alpha=0)),
    ],
)
def test_linear_learner_matches_scikit_learn(kind, reference, make_house_dataset):
    dataset = make_house_dataset(kind)
    params = get_default_params(dataset, "linear") | (
        {"penalty": 0.01} if kind == "pinball:0.8" else {}
    )
    result = dataset(FoldJob(CandidateConfig("linear", params), 0, 5))
    train, valid = dataset.plan.get_fold_indices(0)
    X = Preprocessor.from_data(result.model["preparation"]).transform(dataset.rows.values)
    reference.fit(X[train].astype(float), dataset.y[train])
    expected = getattr(reference, "predict_proba", reference.predict)(X[valid])
    assert result.out_of_fold.ravel() == pytest.approx(expected.ravel(), abs=0.02)


@pytest.mark.parametrize(
    "objective", [Classification(np.arange(3)), Tweedie(power=1.4), Pinball(quantile=0.7)]
)
def test_network_gradient_matches_finite_differences(objective):
    sizes = [3, 5, 4, objective.output_count]
    rng, network = np.random.default_rng(0), Network(sizes, embedded=2)
    network.weights[:] = rng.normal(0, 0.5, network.weights.shape)
    X, y = rng.normal(size=(16, 3)).astype(np.float32), rng.integers(3, size=16)
    weights = rng.uniform(0.5, 1.5, 16).astype(np.float32)
    trainer = Trainer(network, objective, 16, 0, 0, rng, soap=False)
    trainer.compute_gradient(X, objective.make_target_matrix(y), weights)

    def compute_perturbed_loss(j, change):
        perturbed = network.weights.copy()
        perturbed[j] += change
        predicted = objective.apply_inverse_link(
            Network(sizes, 2, perturbed).forward(X).astype(float)
        )
        return objective.compute_mean_loss(y, predicted, weights) * weights.mean()

    factor = {Classification: 1, Tweedie: 0.5, Pinball: 2}[type(objective)]
    numeric = [
        factor * (compute_perturbed_loss(j, 0.01) - compute_perturbed_loss(j, -0.01)) / 0.02
        for j in range(len(network.weights))
    ]
    assert trainer.gradient == pytest.approx(numeric, abs=3e-4)


def test_packed_trees_match_scikit_learn_and_reject_corrupt_indices():
    from sklearn.tree import DecisionTreeRegressor

    X = np.random.default_rng(0).integers(0, 30, (900, 4)).astype(np.float32) / 7
    model = DecisionTreeRegressor(random_state=0).fit(X, np.sin(X).sum(axis=1))
    t = model.tree_
    state = packed.pack_trees(
        [packed.Tree(t.feature, t.threshold, t.children_left, t.children_right, t.value[:, 0])],
        [1.0],
        4,
    )
    assert packed.make_tree_predictor(state)(X)[:, 0] == pytest.approx(
        model.predict(X) + 1, abs=1e-5
    )
    state["left"][0] = 10**6
    with pytest.raises(EvofitError, match="damaged"):
        packed.make_tree_predictor(state)


def test_soap_converges_faster_than_adam_on_correlated_inputs():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 8)) * np.logspace(0, -2, 8) @ np.linalg.qr(rng.normal(size=(8, 8)))[0]
    truth, errors = rng.normal(size=(3, 8)), []
    for rotated in ([0], []):
        weights = np.zeros(24, np.float32)
        soap = Soap([(3, 8)], rotated, np.ones_like(weights), np.zeros_like(weights))
        for rate in np.linspace(0.1, 0, 400):
            soap.update_weights(weights, ((weights.reshape(3, 8) - truth) @ X.T @ X).ravel(), rate)
        errors.append(np.abs(weights - truth.ravel()).mean())
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize(("tolerance", "expected_step"), [(0, 1), (0.7, 2)])
def test_early_stopping_prefers_a_later_step_within_the_tolerance(tolerance, expected_step):
    stopping = EarlyStopping(
        SquaredError(), np.zeros(4), np.ones(4), np.array([0, 1, 0, 1]), tolerance=tolerance
    )
    for step, errors in enumerate([[1, 1, 1, 1], [1.5, 0.1, 1.5, 0.1], [2, 2, 2, 2]], 1):
        stopping.report_step(step, np.array(errors)[:, None])
    assert stopping.best_step == expected_step


@pytest.mark.parametrize("slope", [0, 1])
def test_matern_kernel_matches_its_formula(slope):
    r = np.append(np.linspace(0, 30, 1000), 1e15)
    values = (r * r).astype(np.float32)
    apply_matern(values, np.float32(slope))
    assert values == pytest.approx((1 + slope * r) * np.exp(-r), abs=2e-6)


@pytest.mark.parametrize("k", [1, 7, 50])
def test_select_nearest_matches_a_stable_sort(k):
    squares = np.random.default_rng(k).integers(30, size=(20, 50)).astype(np.float32)
    select_nearest(squares, nearest := np.empty((20, k), np.intp))
    assert np.array_equal(nearest, squares.argsort(axis=1, kind="stable")[:, :k])


@pytest.mark.parametrize("is_temporal", [False, True])
@pytest.mark.parametrize("row_count", [500, 2000, 4000, 8000, 200_000])
def test_portfolio_values_are_within_their_genes_ranges(row_count, is_temporal):
    """Any other value would silently become the middle of the range."""
    shape = FoldShape(row_count, 100, 10, 3, 12, 0, 1.0, is_temporal=is_temporal)
    for learner in LEARNERS.values():
        genes = make_gene_block(learner, shape)
        for entry in learner.get_portfolio(shape):
            for name in entry.params.keys() & genes.keys():
                value = entry.params[name]
                assert value == "auto" or genes[name].encode_value(value) is not None, name
