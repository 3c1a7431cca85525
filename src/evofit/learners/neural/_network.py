"""The forward and backward passes: periodic embeddings and SiLU layers.

Activations have shape (units, rows), so the embeddings are appended to the inputs without a copy.
"""

from functools import cache
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy import float32

from evofit.learners.neural._soap import Soap
from evofit.onnx_export import Tensor, hstack
from evofit.utils.arrays import Array, Rng
from evofit.utils.jit import compile_kernel
from evofit.utils.numerics import Adam, sigmoid, split_into_views

_WAVE_COUNT, _EMBEDDING_SIZE = 8, 4  # per input: 8 cosines, projected to 4 values


class DifferentiableLoss(Protocol):
    def apply_inverse_link(self, scores: Array) -> Array: ...
    def compute_gradient(self, targets: Array, predicted: Array) -> Array: ...


class Network:
    """`sizes` runs from inputs to outputs. The first `embedded` inputs also get embeddings."""

    def __init__(self, sizes: list[int], embedded: int, weights: Array | None = None) -> None:
        self.inputs, self.embedded = sizes[0], embedded
        widths = [sizes[0] + _EMBEDDING_SIZE * embedded, *sizes[1:]]
        self.shapes: list[tuple[int, ...]] = [
            (embedded, _WAVE_COUNT, 1),
            (embedded, _WAVE_COUNT, 1),
            (embedded, _EMBEDDING_SIZE, _WAVE_COUNT),
            (widths[0], 1),
            *(shape for a, b in pairwise(widths) for shape in ((b, a), (b,))),
        ]
        size = sum(int(np.prod(shape)) for shape in self.shapes)
        self.weights = np.zeros(size, float32) if weights is None else weights
        views = split_into_views(self.weights, self.shapes)
        self.frequency, self.phase, self.mix, self.gain, *dense = views
        self.layers = list(zip(dense[::2], dense[1::2], strict=True))

    def initialize(self, rng: Rng, frequency: float, output_bias: Array) -> None:
        # Frequencies span a factor of 30 below `frequency`, so every input has low ones.
        self.frequency[:] = frequency * 30 ** -rng.random(self.frequency.shape)
        self.phase[:] = rng.uniform(-np.pi, np.pi, self.phase.shape)
        self.mix[:] = rng.normal(0, 0.5 / _WAVE_COUNT**0.5, self.mix.shape)
        self.gain[:] = 1
        for weights, _ in self.layers[:-1]:
            weights[:] = rng.normal(0, weights.shape[1] ** -0.5, weights.shape)
        self.layers[-1][1][:] = output_bias

    def embed_inputs(self, X: Array) -> tuple[Array, Array, Array]:
        """Return the inputs stacked on their embeddings, and the angles and cosines of those."""
        features = np.empty((len(self.gain), len(X)), float32)
        features[: self.inputs] = X.T
        angles = self.frequency * features[: self.embedded, None]
        angles += self.phase
        waves = np.cos(angles)
        np.matmul(self.mix, waves, out=features[self.inputs :].reshape(-1, _EMBEDDING_SIZE, len(X)))
        return features, angles, waves

    def forward(self, X: Array) -> Array:
        h = self.embed_inputs(X)[0]
        h *= self.gain
        for weights, bias in self.layers[:-1]:
            h = weights @ h
            _apply_silu(h, bias)
        weights, bias = self.layers[-1]
        return np.asarray((weights @ h).T + bias)

    def export(self, X: Tensor) -> Tensor:
        """Export `forward`. The gains and the embedding mix are folded into the first layer."""
        (first, bias), *later = self.layers
        first = first.T * self.gain
        if self.embedded:
            repeated = X.take(np.arange(self.embedded).repeat(_WAVE_COUNT), axis=1)
            X = hstack([X, (repeated * self.frequency.ravel() + self.phase.ravel()).apply("Cos")])
            embedding_weights = first[self.inputs :].reshape(-1, _EMBEDDING_SIZE, len(bias))
            mixed = self.mix.transpose(0, 2, 1) @ embedding_weights
            first = np.vstack([first[: self.inputs], *mixed])
        h = X @ first + bias
        for weights, bias in later:
            h = (h * h.apply("Sigmoid")) @ weights.T + bias
        return h


class Trainer:
    """Minimizes the objective's loss with SOAP or Adam."""

    def __init__(
        self,
        network: Network,
        objective: DifferentiableLoss,
        batch_size: int,
        decay: float,
        dropout: float,
        rng: Rng,
        *,
        soap: bool,
    ) -> None:
        self._network, self._objective, self._rng = network, objective, rng
        self.gradient = np.zeros_like(network.weights)
        self._gradients = split_into_views(self.gradient, network.shapes)
        lr_multipliers, weight_decay = np.ones_like(self.gradient), np.zeros_like(self.gradient)
        frequency, phase, _, gain, *_ = split_into_views(lr_multipliers, network.shapes)
        frequency[:], phase[:], gain[:] = 3, 3, 5  # each affects one input only
        _, _, _, gain, *dense = split_into_views(weight_decay, network.shapes)
        for part in (gain, *dense[::2]):
            part[:] = decay
        matrices = [i for i, shape in enumerate(network.shapes) if i > 3 and len(shape) == 2]
        self._soap = Soap(network.shapes, matrices if soap else [], lr_multipliers, weight_decay)
        # Dropout masks are slices of one random buffer, at random offsets.
        self._window = batch_size * max(len(bias) for _, bias in network.layers)
        self._masks = ((rng.random(3 * self._window) >= dropout) / (1 - dropout)).astype(float32)

    def train_batch(self, X: Array, targets: Array, weights: Array, learning_rate: float) -> None:
        self.compute_gradient(X, targets, weights)
        self._soap.update_weights(self._network.weights, self.gradient, learning_rate)

    def compute_gradient(self, X: Array, targets: Array, row_weights: Array) -> None:
        """Set `gradient` to the gradient of the mean loss."""
        net = self._network
        features, angles, waves = net.embed_inputs(X)
        activations, derivatives = [features * net.gain], []
        offsets = (self._rng.random(len(net.layers)) * 2 * self._window).astype(int)
        for (weights, bias), offset in zip(net.layers[:-1], offsets, strict=False):
            h = weights @ activations[-1]
            derivatives.append(np.empty_like(h))
            mask = self._masks[offset : offset + h.size].reshape(h.shape)
            _apply_silu_with_derivative(h, bias, mask, derivatives[-1])
            activations.append(h)
        weights, bias = net.layers[-1]
        scores = (weights @ activations[-1]).T + bias
        predicted = self._objective.apply_inverse_link(scores)
        errors = self._objective.compute_gradient(targets, predicted)
        delta = np.ascontiguousarray(errors.T) * (row_weights / len(X))

        d_frequency, d_phase, d_mix, d_gain, *d_dense = self._gradients
        ones = np.ones(len(X), float32)
        for i in reversed(range(len(net.layers))):
            np.dot(delta, activations[i].T, out=d_dense[2 * i])
            np.dot(delta, ones, out=d_dense[2 * i + 1])
            delta = np.dot(net.layers[i][0].T, delta)
            if i:
                delta *= derivatives[i - 1]
        d_gain[:, 0] = np.einsum("ij,ij->i", delta, features)
        if net.embedded:
            d_codes = delta[net.inputs :] * net.gain[net.inputs :]
            d_codes = d_codes.reshape(-1, _EMBEDDING_SIZE, len(X))
            np.matmul(d_codes, waves.transpose(0, 2, 1), out=d_mix)
            d_angles = -net.mix.transpose(0, 2, 1) @ d_codes
            d_angles *= np.sin(angles, out=angles)
            np.matmul(d_angles, features[: net.embedded, :, None], out=d_frequency)
            np.matmul(d_angles, ones[:, None], out=d_phase)


@cache
def compile_training() -> None:
    """Call the kernels once, or compiling them would use up the time of a fit's schedule."""
    matrix, vector = np.zeros((1, 1), float32), np.zeros(1, float32)
    _apply_silu(matrix, vector)
    _apply_silu_with_derivative(matrix, vector, matrix, matrix)
    Adam(vector, vector, beta2=0.9).update_weights(vector, vector, 0.0)


@compile_kernel()
def _apply_silu(h: Array, bias: Array) -> None:
    for unit in range(h.shape[0]):
        shift = bias[unit]
        for row in range(h.shape[1]):
            z = h[unit, row] + shift
            h[unit, row] = z * sigmoid(z)


@compile_kernel()
def _apply_silu_with_derivative(h: Array, bias: Array, mask: Array, derivative: Array) -> None:
    for unit in range(h.shape[0]):
        shift = bias[unit]
        for row in range(h.shape[1]):
            z = h[unit, row] + shift
            s = sigmoid(z)
            gate = s * mask[unit, row]
            h[unit, row] = z * gate
            derivative[unit, row] = gate * (float32(1) + z - z * s)
