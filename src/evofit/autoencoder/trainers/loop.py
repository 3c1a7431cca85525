"""Greedy layer-wise training: learning rate schedule, early stopping, threads and checkpoints."""

import math
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from evofit.autoencoder.network import (
    Layer,
    Loss,
    ReconstructionLoss,
    apply_encoders,
    map_row_blocks,
)
from evofit.autoencoder.trainers.node_perturbation import NodePerturbationTrainer
from evofit.autoencoder.trainers.population import PopulationTrainer
from evofit.optimizers import ES, GA
from evofit.parallel.interrupts import InterruptHandler
from evofit.search.budget import Budget
from evofit.storage import RunDirectory
from evofit.utils.arrays import Array, Rng, make_rng, sample_indices
from evofit.utils.serialization import deserialize_fields, serialize_fields, stored_as

_CHECKPOINT_FILENAME = "checkpoint.zip"
_CHECKPOINT_INTERVAL_SECONDS = 2.0
_VALIDATION_RNG_LABEL = "validation rows"
_EVALUATION_INTERVAL = 25  # generations
_MAX_EVALUATION_ROWS = 1000
_ANNEALING_START = 0.6  # fraction of the generations or the time, unless progress stalls earlier
_MAX_SWAP_RATE = 0.15
_TIMING_WINDOW_SECONDS = 0.05  # several scheduler time slices, so that stalls are averaged in
_RETRY_SECONDS = 0.5  # time constant with which an unused thread count's estimate decays
_MAX_LOG_DECAY = 0.05  # per generation, so that slow generations are seldom spent on retries


@dataclass
class TrainingConfig:
    """`algorithm` is None for node perturbation. `min_delta` is the least improvement in loss."""

    loss: Loss
    algorithm: GA | ES | None
    generations: int | None
    early_stopping: bool
    init_range: float
    batch_size: int
    seed: int
    max_threads: int
    min_delta: float = 1e-7


@dataclass
class TrainingProgress:
    """`reference_loss` is the validation loss at `improved_at`, the last significant decrease."""

    generation: int = field(default=0, metadata=stored_as("generation"))
    best_loss: float = field(default=math.inf, metadata=stored_as("best_loss"))
    best_genome: Array = field(
        default_factory=lambda: np.empty(0, np.float32), metadata=stored_as("best_genome")
    )
    reference_loss: float = field(default=math.inf, metadata=stored_as("mark"))
    improved_at: int = field(default=0, metadata=stored_as("marked_at"))
    stalled_at: int | None = field(default=None, metadata=stored_as("stalled_at"))


class ThreadCountTuner:
    """Selects the thread count that was recently fastest, and periodically retries the others.

    Threads synchronise in every generation, so one that shares its core with another process
    stalls them all. Fewer threads are then faster, as for a tiny network. Results do not change.
    """

    def __init__(self, max_threads: int) -> None:
        counts = {max_threads, max(1, max_threads - 1), max(1, max_threads // 2), 1}
        self._seconds = dict.fromkeys(sorted(counts, reverse=True), 0.0)
        self._weights = dict.fromkeys(counts, 0.0)
        self._is_warm = False
        self.thread_count = max_threads

    def record_duration(self, seconds: float) -> None:
        """Record a generation's duration with `thread_count` threads, and select the next count."""
        if not self._is_warm:  # the first generation loads the kernels and starts the threads
            self._is_warm = True
            return
        for count in self._seconds:
            self._weights[count] *= math.exp(-seconds / _TIMING_WINDOW_SECONDS)
            if count == self.thread_count:
                self._weights[count] += 1
                self._seconds[count] += (seconds - self._seconds[count]) / self._weights[count]
            else:
                self._seconds[count] *= math.exp(-min(seconds / _RETRY_SECONDS, _MAX_LOG_DECAY))
        self.thread_count = min(self._seconds, key=self._seconds.__getitem__)


class LayerTrainingLoop:
    """Node perturbation holds its rate until validation stalls, then anneals it on all rows."""

    def __init__(self, layer: Layer, X: Array, config: TrainingConfig) -> None:
        self._config, self._loss = config, ReconstructionLoss(config.loss, layer)
        rng = make_rng(config.seed, _VALIDATION_RNG_LABEL)
        validates = config.early_stopping and len(X) >= 30
        validation_count = min(len(X) // 10, _MAX_EVALUATION_ROWS) if validates else 0
        self._rows = map_row_blocks(layer.scale_inputs, X, dtype=np.float32)
        # Swapping the validation rows to the front avoids a second copy.
        for i, j in enumerate(sample_indices(len(X), validation_count, rng)):
            self._rows[[i, j]] = self._rows[[j, i]]
        self._validation, train = np.split(self._rows, [validation_count])
        self._train_sample = train[sample_indices(len(train), _MAX_EVALUATION_ROWS, rng)]
        self.trainer: NodePerturbationTrainer | PopulationTrainer
        if config.algorithm is None:
            # The fewer rows there are per input, the more swap noise helps.
            swap_rate = _MAX_SWAP_RATE * min(1, 2 * X.shape[1] / len(X)) * config.early_stopping
            self.trainer = NodePerturbationTrainer(
                layer, self._loss, train, config.batch_size, swap_rate, config.seed
            )
        else:
            self.trainer = PopulationTrainer(
                layer, self._loss, train, config.algorithm, config.init_range, config.seed
            )
        self.progress, self._tuner = TrainingProgress(), ThreadCountTuner(config.max_threads)

    @property
    def is_done(self) -> bool:
        generation, stalled_at = self.progress.generation, self.progress.stalled_at
        end = math.inf if stalled_at is None else stalled_at * (1.5 if self.trainer.anneals else 1)
        return generation >= min(end, self._config.generations or math.inf)

    def run_generation(self, time_fraction: float) -> dict[str, Any] | None:
        """Train once, at `time_fraction` of the time limit. Return a loss record if one is due."""
        progress, limit = self.progress, self._config.generations or math.inf
        fraction = max(progress.generation / limit, time_fraction)
        annealed = (fraction - _ANNEALING_START) / (1 - _ANNEALING_START)
        if progress.stalled_at is not None:
            annealed = max(annealed, 2 * (progress.generation / progress.stalled_at - 1))
        if isinstance(self.trainer, NodePerturbationTrainer):
            self.trainer.X = self._rows if annealed > 0 else self._rows[len(self._validation) :]
        decay = max(1 - annealed, 0) ** 2 if annealed > 0 else 1
        warmup, start_time = (progress.generation + 1) / 20, time.perf_counter()
        self.trainer.run_generation(min(warmup, decay), self._tuner.thread_count)
        self._tuner.record_duration(time.perf_counter() - start_time)
        progress.generation += 1
        interval = _EVALUATION_INTERVAL * max(1, progress.generation // 2000)
        if progress.generation % interval == 0 or self.is_done or progress.generation == 1:
            return self._evaluate_progress(validate=annealed <= 0 or not self.trainer.anneals)
        return None

    def _evaluate_progress(self, validate: bool) -> dict[str, Any]:
        progress, genome = self.progress, self.trainer.genome
        loss, validation_loss = self._loss.evaluate_genome(self._train_sample, genome), math.nan
        if validate and len(self._validation):
            validation_loss = self._loss.evaluate_genome(self._validation, genome)
        monitored_loss = loss if math.isnan(validation_loss) else validation_loss
        if validate and self._config.early_stopping:
            if monitored_loss < progress.best_loss:
                progress.best_loss, progress.best_genome = monitored_loss, genome
            min_delta = 0.01 * abs(progress.best_loss) + self._config.min_delta
            if progress.best_loss < progress.reference_loss - min_delta:
                progress.reference_loss = progress.best_loss
                progress.improved_at = progress.generation
            elif progress.generation > 200 + 1.5 * progress.improved_at:
                progress.stalled_at = progress.generation
        return {
            "generation": progress.generation,
            "evaluations": self.trainer.evaluation_count,
            "loss": loss,
            "validation_loss": validation_loss,
        }

    def get_final_genome(self) -> Array:
        """Return the last genome after annealing, or a population's best on validation rows."""
        best = self.progress.best_genome
        return best if len(best) and not self.trainer.anneals else self.trainer.genome

    def get_state(self) -> dict[str, Any]:
        return {"progress": serialize_fields(self.progress), "trainer": self.trainer.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.progress = deserialize_fields(TrainingProgress, state["progress"])
        self.trainer.set_state(state["trainer"])


def train_layers(
    X: Array,
    layer_specs: list[tuple[int, str, str]],
    initial_layers: list[Layer],
    config: TrainingConfig,
    budget: Budget,
    run_directory: RunDirectory,
    interrupts: InterruptHandler,
) -> list[Layer]:
    """Train each layer to reconstruct the codes of the previous one.

    Args:
        layer_specs: (n_hidden, activation, output_activation) per layer.
        initial_layers: the layers of a warm start, or an empty list.
    """
    checkpoint = run_directory.load_archive(_CHECKPOINT_FILENAME) or {"layers": [], "elapsed": 0.0}
    budget.charge_seconds(checkpoint["elapsed"])
    layers = [deserialize_fields(Layer, layer) for layer in checkpoint["layers"]]
    for depth in range(len(layers), len(layer_specs)):
        inputs = map_row_blocks(partial(apply_encoders, layers), X) if layers else X
        if initial_layers:
            layer = replace(initial_layers[depth])
        else:
            layer = Layer.from_inputs(inputs, *layer_specs[depth])
        # A custom loss is defined on the table, so deeper layers, which see codes, use MSE.
        loss = "mse" if depth and callable(config.loss) else config.loss
        loop = LayerTrainingLoop(
            layer, inputs, replace(config, loss=loss, seed=config.seed + depth)
        )
        if state := checkpoint.pop("training", None):
            loop.set_state(state)
        _run_loop(loop, layers, len(layer_specs), budget, run_directory, interrupts)
        layers.append(replace(layer, genome=loop.get_final_genome()))
    return layers


def _run_loop(
    loop: LayerTrainingLoop,
    trained_layers: list[Layer],
    layer_count: int,
    budget: Budget,
    run_directory: RunDirectory,
    interrupts: InterruptHandler,
) -> None:
    def save_checkpoint() -> None:
        layers = [serialize_fields(layer) for layer in trained_layers]
        state = {"layers": layers, "elapsed": budget.elapsed_seconds, "training": loop.get_state()}
        run_directory.save_archive(_CHECKPOINT_FILENAME, state)

    depth, saved_at = len(trained_layers), budget.elapsed_seconds
    # A layer that starts after an interrupt is not saved, so a resumed run trains it in full.
    should_save = run_directory.path is not None and not interrupts.stop_reason
    while not loop.is_done:
        limit = budget.time_limit
        time_fraction = budget.elapsed_seconds / limit * layer_count - depth if limit else 0.0
        if time_fraction >= 1 and loop.progress.generation:
            break
        if record := loop.run_generation(time_fraction):
            header = {"kind": "loss", "layer": depth, "seconds": budget.elapsed_seconds}
            run_directory.append_record(header | record)
        if interrupts.stop_reason:
            break
        if should_save and budget.elapsed_seconds - saved_at > _CHECKPOINT_INTERVAL_SECONDS:
            save_checkpoint()
            saved_at = budget.elapsed_seconds
    if should_save:
        save_checkpoint()


def evolve_encoder(X: Array, n_hidden: int, rng: Rng) -> tuple[Array, Array]:
    """Train for 200 generations, and return the terms of `codes = tanh(X @ weights + bias)`."""
    layer = Layer.from_inputs(X, n_hidden, "tanh", "sigmoid")
    config = TrainingConfig("mse", None, 200, False, 0, 128, int(rng.integers(2**31)), 1)
    loop = LayerTrainingLoop(layer, X, config)
    while not loop.is_done:
        loop.run_generation(0)
    weights, bias, _, _ = layer.split_genome(loop.get_final_genome())
    weights = weights / layer.input_divisor
    return weights.T, (bias - weights @ layer.input_min).astype(np.float32)
