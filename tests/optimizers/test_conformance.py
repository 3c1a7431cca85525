"""The contract of every optimiser."""

import numpy as np
import pytest

from evofit import Choice, Float, Int
from evofit.optimizers import OPTIMIZER_NAMES, resolve_algorithm
from evofit.space import Space

SPACE = Space(
    {
        "x": Float(0, 1),
        "y": Float(0, 1),
        "n": Int(0, 9),
        "label": Choice(list("abc")),
        "z": Float(0, 1, when={"label": "c"}),
    }
)


def compute_losses(genomes):
    return np.array(
        [
            (p["x"] - 0.2) ** 2 + (p["y"] - 0.7) ** 2 + abs(p["n"] - 3) / 10 + (p["label"] != "b")
            for p in SPACE.decode_genomes(genomes)
        ]
    )


def run_optimizer(optimizer, trials, score_genomes=compute_losses):
    asked = []
    while sum(map(len, asked)) < trials:
        ids, genomes = optimizer.ask(optimizer.ready_count)
        optimizer.tell(ids, score_genomes(genomes))
        asked.append(genomes)
    return np.vstack(asked)


@pytest.fixture(params=OPTIMIZER_NAMES)
def name(request):
    return request.param


def make_optimizer(name, seed=0):
    return resolve_algorithm(name).create_optimizer(SPACE, seed)


def test_a_seed_fixes_the_proposals(name):
    first, again, other = (run_optimizer(make_optimizer(name, seed), 25) for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_results_may_be_late_partial_or_failed(name):
    optimizer, rng = make_optimizer(name), np.random.default_rng(0)
    pending, issued = {}, []
    for _ in range(10):
        n = int(rng.integers(1, 10 if name in ("auto", "tpe") else 70))
        ids, genomes = optimizer.ask(n)
        assert genomes.shape == (n, SPACE.size)
        assert ((genomes >= 0) & (genomes <= 1)).all()
        pending |= dict(zip(ids, compute_losses(genomes), strict=True))
        issued += list(ids)
        told_ids = rng.permutation(list(pending))[: len(pending) * 2 // 3]
        corruption = rng.choice([0, 0, 0, np.nan, np.inf], len(told_ids))
        optimizer.tell(told_ids, np.array([pending.pop(i) for i in told_ids]) + corruption)
    assert len(set(issued)) == len(issued)


def test_an_id_can_be_told_only_once(name):
    optimizer = make_optimizer(name)
    ids, _ = optimizer.ask(2)
    optimizer.tell(ids, [1.0, 2.0])
    with pytest.raises(KeyError):
        optimizer.tell(ids[:1], [1.0])


def test_optimizer_continues_when_all_trials_fail(name):
    trials = 20 if name in ("auto", "tpe") else 250
    assert np.isfinite(
        run_optimizer(make_optimizer(name), trials, lambda g: np.full(len(g), np.nan))
    ).all()


@pytest.mark.parametrize("name", sorted(set(OPTIMIZER_NAMES) - {"random"}))
def test_optimizer_converges_and_avoids_failures(name):
    def score_genomes(genomes):
        return np.where(genomes[:, 0] > 0.6, np.nan, compute_losses(genomes))

    last_genomes = run_optimizer(
        make_optimizer(name), 60 if name in ("auto", "tpe") else 600, score_genomes
    )[-30:]
    assert np.median(compute_losses(last_genomes)) < 0.35  # a random genome has about 1.4
    assert (last_genomes[:, 0] > 0.6).mean() < 0.25
