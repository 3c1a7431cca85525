import numpy as np
import pytest
from sklearn.gaussian_process.kernels import Matern

import evofit as ef
from evofit.optimizers import gaussian_process
from evofit.optimizers.surrogate_sse import SurrogateSSE
from evofit.space import GeneSpace


def test_the_kernel_matches_scikit_learn():
    points = np.random.default_rng(0).normal(size=(20, 3))
    actual = gaussian_process._evaluate_matern(gaussian_process._compute_distances(points, points))
    assert actual == pytest.approx(Matern(nu=2.5)(points), abs=1e-9)


def test_kernel_fit_finds_the_relevant_gene():
    kernel, genomes = (
        gaussian_process.Kernel(GeneSpace(4)),
        np.random.default_rng(0).random((50, 4)),
    )
    kernel.fit(kernel.encode_genomes(genomes), np.sin(8 * genomes[:, 2]), steps=25)
    assert kernel.length_scales[2] < np.delete(kernel.length_scales, 2).min() / 4


def test_surrogate_sse_beats_plain_sse_in_few_trials():
    space = {j: ef.Float(-5, 5) for j in range(5)}

    def find_best_value(optimizer):
        sphere = lambda p: sum((x - 1) ** 2 for x in p.values())  # noqa: E731
        return ef.minimize(sphere, space, 50, optimizer=optimizer, seed=0, verbose=0).best_value

    assert find_best_value("auto") < 0.1 < 1 < find_best_value("sse")


def test_parallel_proposals_differ_and_history_is_bounded():
    optimizer = SurrogateSSE(max_history=30).create_optimizer(GeneSpace(3), 0)
    for _ in range(8):
        ids, genomes = optimizer.ask(8)
        assert len(np.unique(genomes, axis=0)) == 8
        optimizer.tell(ids, np.sin(9 * genomes).sum(axis=1))
    assert len(optimizer._main.surrogate.genomes) == 30
    assert len(optimizer.schemata) == 4


def minimize(objective, dimensions, n_trials, **options):
    space = {j: ef.Float(-5, 5) for j in range(dimensions)}
    return ef.minimize(
        lambda p: objective(np.array([*p.values()])), space, n_trials, seed=0, verbose=0, **options
    )


@pytest.mark.parametrize("penalty", [100, 1e10, np.inf])
def test_surrogate_sse_converges_despite_penalty_losses(penalty):
    result = minimize(lambda x: penalty if x[0] < 1 else ((x - 1.7) ** 2).sum(), 3, 60)
    assert result.best_value < 0.05


def test_surrogate_sse_covers_the_space_on_a_plateau():
    trials = minimize(lambda x: 1.0, 2, 60).trials
    assert np.histogram2d(trials[0], trials[1], bins=3, range=[(-5, 5)] * 2)[0].min() >= 3


def test_stagnant_search_uses_both_restarts_and_resumes_exactly(tmp_path):
    def evaluate_rastrigin(x):
        return ((x - 1.3) ** 2 + 10 - 10 * np.cos(2 * np.pi * (x - 1.3))).sum()

    small = SurrogateSSE(offspring_count=32, max_history=30)
    kinds = set()

    def record_restart_type(search, trial):
        kinds.add(type(search.optimizer._restart).__name__)

    uninterrupted = minimize(
        evaluate_rastrigin,
        2,
        550,
        optimizer=small,
        run_dir=tmp_path,
        callbacks=[record_restart_type],
    )
    assert kinds == {"NoneType", "_GuidedSearch", "CMARestart"}
    journal = tmp_path / "journal.jsonl"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-20]))
    resumed = minimize(evaluate_rastrigin, 2, 550, optimizer=small, run_dir=tmp_path)
    assert resumed.trials["value"].equals(uninterrupted.trials["value"])
