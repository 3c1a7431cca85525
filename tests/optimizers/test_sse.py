from itertools import combinations

import numpy as np
import pytest

from evofit import SSE, Choice, Float
from evofit.optimizers.schemata import Schemata, find_best_subsets
from evofit.space import Space


@pytest.mark.parametrize("seed", range(30))
def test_subsets_match_brute_force_with_and_without_ties(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(1, 9))
    losses = np.sort(rng.integers(0, 3, n) if seed % 2 else rng.normal(size=n)).astype(float)
    all_means = sorted(np.mean(s) for k in range(1, n + 1) for s in combinations(losses, k))
    for count in (n, 2**n - 1):
        members = find_best_subsets(losses.tolist(), count)
        assert len({tuple(row) for row in members}) == count
        means = [losses[np.flatnonzero(row)].mean() for row in members]
        assert means == pytest.approx(all_means[:count])


def test_subsets_of_a_large_population():
    members = find_best_subsets([-1e9] + [float(i) * 1e-9 for i in range(99)], 100)
    assert members[:, 0].all()
    assert members.sum(axis=1).tolist() == [1] + [2] * 99


def test_children_are_uniform_over_distinct_values():
    parents = np.array([[0.1, 0.5], [0.1, 0.5], [0.1, 0.5], [0.9, 0.5], [0.3, 0.7]])
    members = np.tile([True, True, True, True, False], (4000, 1))
    children = Schemata(parents, members).sample_offspring(np.random.default_rng(0))
    assert set(children[:, 0]) == {0.1, 0.9} and set(children[:, 1]) == {0.5}
    assert (children[:, 0] == 0.9).mean() == pytest.approx(0.5, abs=0.03)


def test_value_probabilities_are_the_mean_inverse_set_size():
    parents = np.array([[0.0], [1.0], [0.0]])
    members = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [1, 0, 1]], bool)
    values, probabilities = Schemata(parents, members).compute_value_probabilities(0)
    assert values.tolist() == [0, 1]
    assert probabilities.tolist() == [0.75, 0.25]


@pytest.mark.parametrize(
    ("mutation", "rates"), [("rank", [0, 0.1, 0.2, 0.3]), ("normal", [0.4] * 4)]
)
def test_mutation_rates(mutation, rates):
    optimizer = SSE(4, 0.4, mutation).create_optimizer(
        Space({j: Float(0, 1) for j in range(5000)}), 0
    )
    ids, parents = optimizer.ask(4)
    optimizer.tell(ids, [3, 1, 2, 4])
    _, children = optimizer.ask(4)
    mutated_fractions = (children[:, None] != parents).all(axis=1).mean(axis=1)
    assert mutated_fractions == pytest.approx(rates, abs=0.025)
    assert np.array_equal(children[0], parents[1]) == (mutation == "rank")


def test_sse_solves_one_max_and_records_each_generation():
    optimizer = SSE().create_optimizer(Space({j: Choice([0, 1]) for j in range(30)}), 0)
    for _ in range(60):
        ids, genomes = optimizer.ask(20)
        optimizer.tell(ids, (genomes < 0.5).sum(axis=1))
    assert (genomes[0] > 0.5).all()
    assert len(optimizer.schemata) == 59
