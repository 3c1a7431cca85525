"""The network and its loss in plain NumPy, which is the reference for the compiled kernels."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evofit.onnx_export import Tensor
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError
from evofit.utils.serialization import stored_as

type Loss = str | Callable[[Array, Array], Any]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda z: 0.5 + 0.5 * np.tanh(z / 2),
    "tanh": np.tanh,
    "relu": lambda z: np.maximum(z, 0),
    "step": lambda z: (z > 0).astype(z.dtype),
    "linear": lambda z: z,
}
_ONNX_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda z: 0.5 + 0.5 * (z / 2).tanh(),
    "tanh": Tensor.tanh,
    "relu": lambda z: z.maximum(0),
    "step": lambda z: (z > 0).astype(z.dtype),
    "linear": lambda z: z,
}
ELEMENTWISE_LOSSES: dict[str, Callable[[Array], Array]] = {"mse": np.square, "mae": np.abs}
_BLOCK_CELL_COUNT = 200_000


@dataclass
class Layer:
    """An encoder and its decoder, on inputs that are min-max scaled to about [0, 1].

    `genome` is the encoder's weights (n_hidden, n_inputs) and biases, then the decoder's.
    """

    n_hidden: int = field(metadata=stored_as("n_hidden"))
    activation: str = field(metadata=stored_as("activation"))
    output_activation: str = field(metadata=stored_as("output_activation"))
    input_min: Array = field(metadata=stored_as("low"))
    input_range: Array = field(metadata=stored_as("span"))
    genome: Array = field(metadata=stored_as("genome"))

    @classmethod
    def from_inputs(cls, X: Array, n_hidden: int, activation: str, output_activation: str) -> Layer:
        """Return an untrained layer. If all of `X` is within [0, 1], it is not rescaled."""
        low, high = X.min(axis=0).astype(float), X.max(axis=0).astype(float)
        if low.min() >= 0 and high.max() <= 1:
            low, high = np.zeros_like(low), np.ones_like(high)
        genome = np.empty(0, np.float32)
        return cls(n_hidden, activation, output_activation, low, high - low, genome)

    @property
    def gene_count(self) -> int:
        return (2 * self.n_hidden + 1) * len(self.input_min) + self.n_hidden

    @property
    def input_divisor(self) -> Array:
        return np.where(self.input_range > 0, self.input_range, 1)

    def split_genome(self, genome: Array) -> tuple[Array, Array, Array, Array]:
        """Return views of the encoder's weights and biases, and of the decoder's."""
        n, m = len(self.input_min), self.n_hidden
        encoder, decoder = genome[: m * n + m], genome[m * n + m :]
        return encoder[:-m].reshape(m, n), encoder[-m:], decoder[:-n].reshape(n, m), decoder[-n:]

    def scale_inputs(self, X: Array) -> Array:
        return np.asarray((X - self.input_min) / self.input_divisor)

    def unscale_outputs(self, scaled: Array) -> Array:
        return np.asarray(scaled * self.input_range + self.input_min)

    def encode_rows(self, scaled: Array, genome: Array) -> Array:
        weights, bias, _, _ = self.split_genome(genome)
        return ACTIVATIONS[self.activation](scaled @ weights.T + bias)

    def decode_rows(self, codes: Array, genome: Array) -> Array:
        _, _, weights, bias = self.split_genome(genome)
        return ACTIVATIONS[self.output_activation](codes @ weights.T + bias)


class ReconstructionLoss:
    """A built-in loss on scaled values, or the user's function on values in the user's units."""

    def __init__(self, loss: Loss, layer: Layer) -> None:
        self.name = loss if isinstance(loss, str) else None
        self._loss, self._layer = loss, layer

    def __call__(self, scaled: Array, reconstructed: Array) -> Array:
        """Return losses of shape (n_rows, n_inputs), (n_rows,) or (), as the function does."""
        if isinstance(self._loss, str):
            return ELEMENTWISE_LOSSES[self._loss](reconstructed - scaled)
        unscale = self._layer.unscale_outputs
        losses = np.asarray(self._loss(unscale(scaled), unscale(reconstructed)), float)
        if losses.shape != scaled.shape[: losses.ndim]:
            raise EvofitError(
                "loss(X, reconstruction) must return a value per cell, a value per row or a "
                f"scalar; got shape {losses.shape} for X of shape {scaled.shape}."
            )
        if not np.isfinite(losses).all():
            raise EvofitError("loss(X, reconstruction) must be finite; got NaN or infinity.")
        return losses

    def compute_row_losses(self, scaled: Array, reconstructed: Array) -> Array:
        losses = self(scaled, reconstructed)
        if not losses.ndim:
            pairs = zip(scaled, reconstructed, strict=True)
            return np.array([self(row[None], output[None]) for row, output in pairs])
        return losses.mean(axis=1) if losses.ndim == 2 else losses

    def evaluate_genome(self, scaled: Array, genome: Array) -> float:
        codes = self._layer.encode_rows(scaled, genome)
        return float(self(scaled, self._layer.decode_rows(codes, genome)).mean())


def map_row_blocks(
    function: Callable[..., Array],
    X: Array,
    *others: Array,
    dtype: type = np.float64,
    thread_count: int = 1,
) -> Array:
    """Apply `function` to aligned row blocks of `X` and `others`, to bound temporary memory."""
    block_size = max(1, _BLOCK_CELL_COUNT // X.shape[1])

    def compute_block(start: int) -> Array:
        return function(*(array[start : start + block_size] for array in (X, *others)))

    first = compute_block(0)
    result: Array = np.empty((len(X), *first.shape[1:]), dtype)
    result[:block_size] = first

    def store_block(start: int) -> None:
        result[start : start + block_size] = compute_block(start)

    starts = range(block_size, len(X), block_size)
    if thread_count > 1 and starts:
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(store_block, starts))
    else:
        for start in starts:
            store_block(start)
    return result


def apply_encoders(layers: list[Layer], X: Array) -> Array:
    for layer in layers:
        X = layer.encode_rows(layer.scale_inputs(X), layer.genome)
    return X


def apply_decoders(layers: list[Layer], codes: Array) -> Array:
    for layer in reversed(layers):
        codes = layer.unscale_outputs(layer.decode_rows(codes, layer.genome))
    return codes


def reconstruct_scaled(layers: list[Layer], X: Array) -> tuple[Array, Array]:
    """Return `X` and its reconstruction, both on the first layer's scale."""
    first = layers[0]
    codes = apply_decoders(layers[1:], apply_encoders(layers, X))
    return first.scale_inputs(X), first.decode_rows(codes, first.genome)


def export_layers(layers: list[Layer], X: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes, and the reconstruction residuals on the first layer's scale."""
    scaled = []
    for layer in layers:
        weights, bias, _, _ = layer.split_genome(layer.genome)
        scaled.append((X - layer.input_min) / layer.input_divisor)
        X = _ONNX_ACTIVATIONS[layer.activation](scaled[-1] @ weights.T + bias)
    reconstructed = codes = X
    for layer in reversed(layers):
        _, _, weights, bias = layer.split_genome(layer.genome)
        reconstructed = _ONNX_ACTIVATIONS[layer.output_activation](X @ weights.T + bias)
        X = reconstructed * layer.input_range + layer.input_min
    return codes, reconstructed - scaled[0]
