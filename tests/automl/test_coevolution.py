"""Proposals, probes, races and shared inputs: what makes a trial cheap."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator, RegressorMixin

import evofit as ef
from evofit.automl.coevolution import _Population
from evofit.automl.genome import CandidateConfig, make_default_config, make_stack_space
from evofit.automl.jobs import FoldJob
from evofit.automl.worker_dataset import WorkerDataset
from evofit.model_selection.validation import Split
from evofit.optimizers import OPTIMIZER_NAMES
from evofit.space import Space

OPTIONS = {"cv": 3, "n_jobs": 1, "random_state": 0, "verbose": 0, "breed_features": False}


class ShrunkRegressor(RegressorMixin, BaseEstimator):
    """Least squares, whose slopes are right only if all four factors are 1."""

    def __init__(self, a=0.0, b=0.0, c=0.0, d=0.0):
        self.a, self.b, self.c, self.d = a, b, c, d

    def fit(self, X, y):
        self.slopes_ = np.linalg.lstsq(X, y)[0] * [self.a, self.b, self.c, self.d]
        return self

    def predict(self, X):
        return np.asarray(X) @ self.slopes_


def make_table(row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 4))
    return X, X.sum(axis=1) + np.abs(X[:, 0]) + rng.normal(0, 0.3, row_count)


def list_candidate_records(model):
    details = (trial.get("details") or {} for trial in model.records_.select_records("trial"))
    return [[x for key, x in each.items() if key != "rounds"] for each in details]


@pytest.fixture
def jobs(monkeypatch):
    recorded, run = [], WorkerDataset.__call__
    monkeypatch.setattr(
        WorkerDataset, "__call__", lambda x, job: recorded.append(job) or run(x, job)
    )
    return recorded


@pytest.mark.parametrize("optimizer", OPTIMIZER_NAMES)
def test_trial_has_exactly_one_new_configuration(optimizer, houses):
    options = OPTIONS | {"learners": ["linear", "knn"], "optimizer": optimizer}
    model = ef.AutoRegressor(max_trials=10, **options).fit(*houses)
    for records in list_candidate_records(model):
        assert sum(not record["setting"]["repeat"] for record in records) == 1


def test_sse_proposes_better_members_than_random_search():
    X, y = make_table(300)
    space = {name: ef.Float(0, 1) for name in "abcd"}

    def compute_late_loss(optimizer, seed):
        learner = ef.CustomLearner(ShrunkRegressor(), space, frame=True)
        options = OPTIONS | {"cv": 2, "optimizer": optimizer, "random_state": seed}
        model = ef.AutoRegressor(max_trials=30, learners=[learner], **options).fit(X, y)
        return np.mean([x["loss"] for each in list_candidate_records(model)[-10:] for x in each])

    evolved, random = ([compute_late_loss(x, seed) for seed in (0, 1)] for x in ("sse", "random"))
    assert np.mean(evolved) < 0.95 * np.mean(random)


def make_populations():
    derived = ef.Choice(["none", "rotated", "plane"])
    blocks = {"a": {"prep.derived": derived, "x": ef.Float(0, 1)}, "b": {"y": ef.Float(0, 1)}}
    blocks["b"]["prep.derived"] = derived
    return [_Population(x, Space(block), make_stack_space(blocks)) for x, block in blocks.items()]


def encode_genomes(population, *params):
    return np.array([population.space.encode_params(x, np.random.default_rng(0)) for x in params])


def test_migrant_has_the_donors_preprocessing_and_its_own_hyperparameters():
    target, source = make_populations()
    parents = encode_genomes(target, {"prep.derived": "none", "x": 0.25})
    (donor,) = encode_genomes(source, {"prep.derived": "plane", "y": 0.9})
    extended = target.add_migrant(parents, source, donor)
    assert target.space.decode_genomes(extended) == [
        {"prep.derived": derived, "x": 0.25} for derived in ("plane", "none")
    ]
    assert len(target.add_migrant(extended, source, donor)) == 2


def test_novelty_is_the_distance_to_the_nearest_tried_genome():
    population = make_populations()[0]
    pairs = ("none", 0.0), ("none", 1.0), ("none", 0.8), ("rotated", 0.1)
    genomes = encode_genomes(population, *({"prep.derived": kind, "x": x} for kind, x in pairs))
    population.genomes = dict(enumerate(genomes[:2]))
    assert population.compute_novelty(genomes) == pytest.approx([0, 0, 0.2, 1.1])


def test_probes_drop_most_offspring_on_a_sample_of_the_first_fold(jobs):
    X, y = make_table(6000)
    model = ef.AutoRegressor(max_trials=20, learners=["linear"], **OPTIONS).fit(X, y)
    probes = [job for job in jobs if isinstance(job.fold, Split)]
    fitted = {job.config.key for job in jobs if not isinstance(job.fold, Split)}
    assert len(probes) >= 10 and len(fitted & {job.config.key for job in probes}) < len(probes) / 2
    train, valid, roles = probes[0].fold
    assert len(train) == 1500 and not np.isin(valid, train).any() and roles.max() == 1
    assert model.score_ < 0.4


def test_probed_search_is_independent_of_resuming_and_of_n_jobs(tmp_path):
    X, y = make_table(6000)
    options = OPTIONS | {"learners": ["linear"], "breed_features": False}
    expected = ef.AutoRegressor(max_trials=14, **options | {"n_jobs": 2}).fit(X, y).predict(X)
    for trial_count in (7, 14):
        model = ef.AutoRegressor(max_trials=trial_count, run_dir=tmp_path, **options).fit(X, y)
    assert np.array_equal(model.predict(X), expected)


def test_cached_inputs_and_bins_do_not_change_a_fit(make_worker_data, houses):
    fresh, shared = make_worker_data(*houses), make_worker_data(*houses)
    first = make_default_config(fresh.learners["lightgbm"], fresh.shape)
    second = CandidateConfig("lightgbm", first.params | {"min_data_in_leaf": 2, "num_leaves": 4})
    shared(FoldJob(first, 0, 1.0))
    results = [data(FoldJob(second, 0, 1.0)).out_of_fold for data in (fresh, shared)]
    (inputs,) = shared.input_cache.values()
    assert np.array_equal(*results) and len(inputs.learner_cache) == 1


def test_boosted_model_is_the_first_candidate(houses):
    model = ef.AutoRegressor(max_trials=1, **OPTIONS).fit(*houses)
    assert model.leaderboard_.model[1:].tolist() == ["lightgbm"]


def test_timed_fit_warns_if_only_the_linear_learner_finishes(houses, monkeypatch):
    monkeypatch.setattr("evofit.automl.time_allocation.is_affordable", lambda *_: False)
    with pytest.warns(UserWarning, match="Only the linear learner finished"):
        ef.AutoRegressor(20, learners=["linear", "knn"], **OPTIONS).fit(*houses)
