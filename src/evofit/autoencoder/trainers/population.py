"""Training by a population-based optimiser: Okada's GA or ES."""

from typing import Any

import numpy as np

from evofit.autoencoder.network import Layer, ReconstructionLoss
from evofit.autoencoder.trainers.kernels import (
    LANES,
    compute_population_losses,
    get_activation_code,
)
from evofit.optimizers import ES, GA
from evofit.space import GeneSpace
from evofit.utils.arrays import Array
from evofit.utils.jit import KernelThreadScope

_GENE_LIMIT = 5.0  # as in Okada's paper


class PopulationLoss:
    """Maps genomes (n_genomes, n_genes) to their mean losses on all rows of `X`."""

    def __init__(self, layer: Layer, loss: ReconstructionLoss, X: Array) -> None:
        self._layer, self._loss, self._X = layer, loss, X
        row_count, input_count = X.shape
        # A block of rows should stay in the L1 cache while every unit reads it.
        max_width = max(6 * LANES, 8192 // input_count // (3 * LANES) * 3 * LANES)
        width = -(-row_count // LANES) * LANES if row_count <= 1.5 * max_width else max_width
        block_count = -(-row_count // width)
        padded = np.zeros((block_count * width, input_count), np.float32)
        padded[:row_count] = X
        self._blocks = np.ascontiguousarray(padded.reshape(block_count, width, input_count).mT)
        is_data = np.arange(width) < np.array([[width], [row_count - (block_count - 1) * width]])
        self._masks = np.tile(is_data, input_count).astype(np.float32)
        self._codes = [get_activation_code(a) for a in (layer.activation, layer.output_activation)]

    def __call__(self, genomes: Array, thread_count: int) -> Array:
        if self._loss.name is None:
            return np.array([self._loss.evaluate_genome(self._X, genome) for genome in genomes])
        totals, squared = np.empty(len(genomes)), self._loss.name == "mse"
        with KernelThreadScope(thread_count):
            network = self._layer.n_hidden, self._codes[0], self._codes[1]
            compute_population_losses(genomes, self._blocks, self._masks, *network, squared, totals)
        return totals / self._X.size


class PopulationTrainer:
    """Evaluates every generation on all training rows, as the paper does."""

    anneals = False

    def __init__(
        self,
        layer: Layer,
        loss: ReconstructionLoss,
        X: Array,
        algorithm: GA | ES,
        init_range: float,
        seed: int,
    ) -> None:
        limit = max(_GENE_LIMIT, init_range, float(np.abs(layer.genome).max(initial=0)))
        space = GeneSpace(layer.gene_count, -limit, limit, np.float32)
        space.sampling_range = -init_range, init_range
        self._optimizer = algorithm.create_optimizer(space, seed)
        self._population_loss = PopulationLoss(layer, loss, X)
        self.evaluation_count = 0
        self._best_loss, self.genome = np.inf, layer.genome
        if len(layer.genome):
            genomes = layer.genome[None]
            self._evaluate_genomes(self._optimizer.register_genomes(genomes), genomes, 1)

    def run_generation(self, learning_rate: float, thread_count: int) -> None:
        self._optimizer.thread_count = thread_count
        self._evaluate_genomes(*self._optimizer.ask(self._optimizer.population_size), thread_count)

    def _evaluate_genomes(self, ids: Array, genomes: Array, thread_count: int) -> None:
        losses = self._population_loss(genomes, thread_count)
        self._optimizer.tell(ids, losses)
        self.evaluation_count += len(ids)
        if losses[best := losses.argmin()] < self._best_loss:
            self._best_loss, self.genome = float(losses[best]), genomes[best].copy()

    def get_state(self) -> dict[str, Any]:
        best = {"genome": self.genome, "loss": self._best_loss}
        return self._optimizer.get_state() | best | {"evaluations": self.evaluation_count}

    def set_state(self, state: dict[str, Any]) -> None:
        self._optimizer.set_state(state)
        self.genome, self._best_loss = state["genome"], state["loss"]
        self.evaluation_count = state["evaluations"]
