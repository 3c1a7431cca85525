import numpy as np
import pytest
from scipy.special import expit

from evofit.autoencoder.network import ACTIVATIONS, Layer, ReconstructionLoss
from evofit.autoencoder.trainers.node_perturbation import NodePerturbationTrainer
from evofit.autoencoder.trainers.population import PopulationLoss

REFERENCE = {
    "sigmoid": expit,
    "tanh": np.tanh,
    "relu": lambda z: z * (z > 0),
    "step": lambda z: 1.0 * (z > 0),
    "linear": lambda z: z,
}


def compute_reference_loss(genome, X, m, hidden, output, loss):
    n = X.shape[1]
    w1, b1, w2, b2 = np.split(genome.astype(float), np.cumsum([m * n, m, n * m]))
    codes = REFERENCE[hidden](X @ w1.reshape(m, n).T + b1)
    errors = REFERENCE[output](codes @ w2.reshape(n, m).T + b2) - X
    return np.mean(errors**2 if loss == "mse" else np.abs(errors))


@pytest.mark.parametrize("seed", range(40))
def test_population_losses_match_float64_for_any_shape_and_thread_count(seed):
    rng = np.random.default_rng(seed)
    rows, n, m = (int(np.exp(rng.uniform(0, np.log(top)))) for top in (1500, 150, 70))
    hidden, output = list(ACTIVATIONS)[seed % 5], list(ACTIVATIONS)[seed // 5 % 5]
    X, loss = rng.random((rows, n), np.float32), ["mse", "mae"][seed % 2]
    layer = Layer.from_inputs(X, m, hidden, output)
    genomes = rng.uniform(-2, 2, (5, layer.gene_count)).astype(np.float32)
    one, two = (
        PopulationLoss(layer, ReconstructionLoss(loss, layer), X)(genomes, threads)
        for threads in (1, 2)
    )
    assert np.array_equal(one, two)
    expected = [compute_reference_loss(genome, X, m, hidden, output, loss) for genome in genomes]
    assert one == pytest.approx(expected, rel=1e-3 if "step" in (hidden, output) else 3e-5)


def test_kernels_compile_for_a_generic_cpu_without_a_cache(start_script, tmp_path):
    (tmp_path / "file").touch()
    output, errors = start_script(
        """
        import numpy as np
        from evofit.autoencoder.network import Layer
        from evofit.autoencoder.network import ReconstructionLoss
        from evofit.autoencoder.trainers.population import PopulationLoss, compute_population_losses
        rng = np.random.default_rng(0)
        X = rng.random((37, 11), np.float32)
        layer = Layer.from_inputs(X, 5, "sigmoid", "sigmoid")
        genomes = rng.normal(size=(2, layer.gene_count)).astype(np.float32)
        loss = ReconstructionLoss("mae", layer)
        losses = PopulationLoss(layer, loss, X)(genomes, 1)
        error = losses[1] - loss.evaluate_genome(X, genomes[1])
        print(abs(error) < 1e-6, type(compute_population_losses._cache).__name__)
        """,
        NUMBA_CPU_NAME="generic",
        NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator",
        NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"),
    ).communicate()
    assert output == "True NullCache\n", errors


@pytest.mark.parametrize("rows", [30, 5])  # each has its own kernel
def test_node_perturbation_matches_the_numerical_gradient(rows):
    rng = np.random.default_rng(0)
    X = rng.random((rows, 7), np.float32)
    layer = Layer.from_inputs(X, 3, "tanh", "sigmoid")
    layer.genome = rng.normal(size=layer.gene_count).astype(np.float32)
    trainer = NodePerturbationTrainer(layer, ReconstructionLoss("mse", layer), X, 128, 0, 0)
    assert trainer.genome == pytest.approx(layer.genome, abs=1e-5)
    trainer.run_generation(0, 1)

    def compute_total_loss(j, change):
        trainer._weights[j] += change
        loss = X.size * compute_reference_loss(trainer.genome, X, 3, "tanh", "sigmoid", "mse")
        trainer._weights[j] -= change
        return loss

    expected = [
        (compute_total_loss(j, 0.01) - compute_total_loss(j, -0.01)) / 0.02
        for j in range(layer.gene_count)
    ]
    assert trainer._gradient == pytest.approx(expected, rel=0.03, abs=0.02)
