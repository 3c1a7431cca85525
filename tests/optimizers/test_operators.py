import numpy as np
import pytest
from scipy import stats

from evofit import ES, GA, Choice, Float
from evofit.optimizers.ga import sample_tournament_winners
from evofit.optimizers.operators import apply_blend_crossover, apply_gaussian_mutation
from evofit.optimizers.ranking import (
    find_pareto_front,
    make_outcomes,
    rank_outcomes,
    scalarize_outcomes,
)
from evofit.space import GeneSpace, Space


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gaussian_mutation_is_independent_and_normal(dtype):
    genes, children = GeneSpace(2001, -9, 9, dtype), np.empty((200, 2001), dtype)
    parents = np.array([[0] * 2001, [1] * 2001], dtype)
    apply_gaussian_mutation(
        children, parents, np.ones(200, int), 0.5, genes, np.random.default_rng(0), 2
    )
    z = (children.astype(float) - 1) / 0.5
    assert stats.kstest(z.ravel(), "norm").pvalue > 0.001
    assert (np.abs(z) > 3).mean() == pytest.approx(0.0027, rel=0.12)
    for a, b in ((z[:, :-1], z[:, 1:]), (z[:-1], z[1:]), (z[:, :1000], z[:, 1000:2000])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.008
        assert abs(np.corrcoef(a.ravel() ** 2, b.ravel() ** 2)[0, 1]) < 0.008


def test_blend_is_uniform_on_the_widened_interval_and_clipped():
    parents, pairs = np.array([[1.0] * 999, [3.0] * 999]), np.tile([0, 1], (100, 1))
    children, rng = np.empty((100, 999)), np.random.default_rng(0)
    apply_blend_crossover(children, parents, pairs, 0.5, GeneSpace(999, -5, 5), rng, 2)
    assert stats.kstest(children.ravel(), "uniform", (0, 4)).pvalue > 0.001
    apply_blend_crossover(children, parents, pairs, 0.5, GeneSpace(999, -5, 3), rng, 2)
    assert (children == 3).mean() == pytest.approx(0.25, abs=0.01)


def test_tournament_winners_match_explicit_tournaments():
    rng = np.random.default_rng(0)
    expected = rng.integers(20, size=(50_000, 4)).min(axis=1)
    actual = sample_tournament_winners(rng, 20, 4, 50_000)
    assert np.bincount(actual, minlength=20) == pytest.approx(
        np.bincount(expected, minlength=20), abs=400
    )


def test_ga_copies_elites_and_mutates_one_gene_per_child():
    optimizer = GA(population=1000, tournament=10**9).create_optimizer(GeneSpace(50), 0)
    ids, parents = optimizer.ask(1000)
    optimizer.tell(ids, np.arange(1000.0))
    _, children = optimizer.ask(1000)
    assert np.array_equal(children[:2], parents[:2])
    assert (children[2:] != parents[0]).sum(axis=1).mean() == pytest.approx(1, abs=0.1)


def test_the_es_keeps_the_best_of_parents_and_children():
    optimizer = ES(parents=2, offspring=3).create_optimizer(GeneSpace(4), 0)
    ids, first = optimizer.ask(3)
    optimizer.tell(ids, [5, 1, 3])
    ids, second = optimizer.ask(3)
    optimizer.tell(ids, [9, np.nan, 2])
    assert np.array_equal(optimizer.get_state()["parents"], [first[1], second[2]])


@pytest.mark.parametrize("algorithm", [GA(mutation_rate=0), ES(label_rate=0)])
def test_categorical_genes_are_inherited_not_blended(algorithm):
    optimizer = algorithm.create_optimizer(
        Space({"x": Float(0, 1), "label": Choice(range(10_000))}), 0
    )
    ids, parents = optimizer.ask(100)
    optimizer.tell(ids, parents[:, 0])
    assert set(optimizer.ask(100)[1][:, 1]) <= set(parents[:, 1])


@pytest.mark.parametrize("objectives", [1, 2, 3])
def test_the_pareto_front_matches_its_definition(objectives):
    losses = np.random.default_rng(0).integers(0, 6, (80, objectives)).astype(float)
    losses[:, -1] -= losses[:, :-1].sum(axis=1)  # a trade-off, so that the front is long
    dominated = [any((b <= a).all() and (b < a).any() for b in losses) for a in losses]
    assert find_pareto_front(losses).tolist() == [not x for x in dominated]


def test_penalties_and_failures_rank_last():
    outcomes = make_outcomes([3, np.nan, -9, 1, np.inf, -np.inf], [0, 0, 0.5, 0, 0, 0])
    assert rank_outcomes(outcomes).tolist() == [5, 3, 0, 4, 2, 1]
    assert scalarize_outcomes(outcomes).argsort().tolist() == [5, 3, 0, 4, 2, 1]
    assert np.isfinite(scalarize_outcomes(outcomes)).all()
