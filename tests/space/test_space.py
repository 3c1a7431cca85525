import numpy as np
import pytest

from evofit import Choice, EvofitError, Float, Int
from evofit.space import Space

MIXED = {
    "kernel": Choice(["linear", "rbf", "poly"]),
    "gamma": Float(1e-4, 1, log=True, when={"kernel": ["rbf", "poly"]}),
    "degree": Int(2, 5, when={"kernel": "poly"}),
    "bias": Float(-1, 1, step=0.1, when={"degree": range(4, 6)}),
    "trees": Int(1, 1000, log=True),
    "even": Int(0, 11, step=2),
    "shape": Choice([(8,), (8, 8), None, len]),
    "fixed": "always",
}


def test_decoded_values_are_in_range_and_round_trip():
    space, rng = Space(MIXED), np.random.default_rng(0)
    genomes = np.vstack([rng.random((300, space.size)), np.zeros(space.size), np.ones(space.size)])
    for params in space.decode_genomes(genomes):
        assert ("gamma" in params) == (params["kernel"] != "linear")
        assert ("degree" in params) == (params["kernel"] == "poly")
        assert ("bias" in params) == (params.get("degree", 0) >= 4)
        assert 1e-4 <= params.get("gamma", 1) <= 1
        assert params.get("bias", 0) == round(params.get("bias", 0), 1)
        assert type(params["trees"]) is int and 1 <= params["trees"] <= 1000
        assert params["even"] in (0, 2, 4, 6, 8, 10) and params["fixed"] == "always"
        (decoded,) = space.decode_genomes(space.encode_params(params, rng)[None])
        assert decoded.pop("gamma", 0) == pytest.approx(params.pop("gamma", 0))
        assert decoded == params


def test_log_scales_are_uniform_in_the_logarithm():
    space = Space({"x": Float(1e-4, 1, log=True), "n": Int(1, 9999, log=True)})
    samples = space.decode_genomes(space.sample_genomes(np.random.default_rng(0), 8000))
    assert np.mean([p["x"] < 1e-2 for p in samples]) == pytest.approx(0.5, abs=0.02)
    decades = np.bincount([len(str(p["n"])) for p in samples])
    assert decades[2:] == pytest.approx([decades[2:].mean()] * 3, rel=0.08)


def test_make_keys_ignores_inactive_parameters():
    space, rng = Space(MIXED), np.random.default_rng(0)
    common = {"trees": 5, "even": 2, "shape": None}

    def make_key(**params):
        return space.make_keys(space.encode_params(common | params, rng)[None])[0]

    assert make_key(kernel="linear", gamma=0.1, degree=5) == make_key(
        kernel="linear", gamma=0.5, degree=2
    )
    assert make_key(kernel="rbf", gamma=0.1) != make_key(kernel="rbf", gamma=0.5)


def test_iterate_configurations_yields_each_once():
    space = Space({name: MIXED[name] for name in ("bias", "degree", "kernel")})
    keys = space.make_keys(np.array(list(space.iterate_configurations(np.random.default_rng(0)))))
    assert len(keys) == len(set(keys)) == 2 + 2 + 2 * 21


def test_choices_keep_their_types_and_identity():
    array = np.arange(3)
    space, rng = Space({"x": Choice([1, 1.0, True, 1, array, "1"])}), np.random.default_rng(0)
    assert space.level_counts[0] == 5
    for value in (1, 1.0, True, array, "1"):
        assert type(
            space.decode_genomes(space.encode_params({"x": value}, rng)[None])[0]["x"]
        ) is type(value)


def test_a_description_rebuilds_the_same_genes():
    space = Space(MIXED)
    genomes = np.random.default_rng(0).random((50, space.size))
    assert Space.from_description(space.to_description()).make_keys(genomes) == space.make_keys(
        genomes
    )


@pytest.mark.parametrize(
    "parameter",
    [
        Float(2, 1),
        Float(0, 1, log=True),
        Float(-1, 1, log=True),
        Float(0, np.inf),
        Float(0, 1, step=0),
        Int(0.5, 3),
        Choice([]),
        Choice("abc"),
        Int(0, 1, when={"unknown": 1}),
        Int(0, 1, when={"kind": "z"}),
        Int(0, 1, when={"rate": 0.5}),
        Int(0, 1, when={"invalid": 1}),
    ],
)
def test_invalid_space_error_names_the_parameter(parameter):
    with pytest.raises(EvofitError, match="invalid"):
        Space({"kind": Choice(["a", "b"]), "rate": Float(0, 1), "invalid": parameter})
