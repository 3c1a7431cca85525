"""The default trainer: node perturbation with the chain rule and Adam.

A generation evaluates an antithetic pair of perturbations of each hidden unit's pre-activation,
and one pair in which all outputs are perturbed at once. Rows are independent, and so are outputs,
so each yields its own finite difference. The perturbed networks share the matrix products of the
unperturbed one, and a unit's gradient is propagated to its weights through their inputs.
"""

from typing import Any

import numpy as np
from numpy import float32

from evofit.autoencoder.network import Layer, ReconstructionLoss
from evofit.autoencoder.trainers import kernels
from evofit.utils.arrays import Array, make_rng
from evofit.utils.jit import KernelThreadScope
from evofit.utils.numerics import Adam, split_into_views

_RNG_LABEL = "credit"
_TYPICAL_ACTIVATIONS = {"sigmoid": 0.5, "step": 0.5, "relu": 0.3}  # otherwise 0
_SLOPES = {"sigmoid": 0.25, "step": 0.25}  # otherwise 1
_FINITE_DIFFERENCE_STEP = 0.1
_PAIR_COUNT = 8  # for a loss that is aggregated over outputs, or over rows too
_HIDDEN, _OUTPUT = 0, 1


class NodePerturbationTrainer:
    """Trains on centred inputs and hidden units; `genome` folds the centring into the biases.

    `swap_rate` is the fraction of a batch's cells that are replaced from other rows (swap noise).
    The corrupted rows are the targets too, which keeps the network from memorising a small table.
    """

    anneals = True

    def __init__(
        self,
        layer: Layer,
        loss: ReconstructionLoss,
        X: Array,
        batch_size: int,
        swap_rate: float,
        seed: int,
    ) -> None:
        self._layer, self._loss, self._rng = layer, loss, make_rng(seed, _RNG_LABEL)
        self.X, self._batch_size, self._swap_rate = X, batch_size, swap_rate
        self._activations = layer.activation, layer.output_activation
        self._activation_codes = [kernels.get_activation_code(name) for name in self._activations]
        sample = X[:: max(1, len(X) // 2000)]
        self._input_mean = sample.mean(axis=0)
        self._hidden_mean = float32(_TYPICAL_ACTIVATIONS.get(layer.activation, 0))
        n, m = X.shape[1], layer.n_hidden
        # Most perturbations do not change a step unit, and only the row-wise kernel skips those.
        is_narrow = n < min(batch_size, len(X)) / (3 if layer.activation == "step" else 1)
        self._hidden_kernel = kernels.diff_by_unit if is_narrow else kernels.diff_by_row
        shapes: list[tuple[int, ...]] = [(n, m), (m,), (m, n), (n,)]
        self._weights, self._gradient, lr_multipliers = np.zeros((3, layer.gene_count), float32)
        self._weight_views = split_into_views(self._weights, shapes)
        self._gradient_views = split_into_views(self._gradient, shapes)

        # These rates move pre-activations equally, whatever the layer's shape and activations.
        input_std = float(np.sqrt(sample.var(axis=0).sum())) or 1.0
        hidden_gain, output_gain = (1 / _SLOPES.get(name, 1) for name in self._activations)
        rates = split_into_views(lr_multipliers, shapes)
        rates[0][:] = 0.15 * hidden_gain / input_std / n**0.5
        rates[1][:] = 0.003 * hidden_gain
        rates[2][:] = 0.07 * output_gain / m**0.5
        rates[3][:] = 0.005 * output_gain
        self._adam = Adam(lr_multipliers, np.zeros_like(lr_multipliers), beta2=0.99)
        self.evaluation_count = 0
        self._loss_ndim = 2 if loss.name else loss(sample[:2], sample[:2] * 0.9 + 0.05).ndim
        if len(layer.genome):
            self._load_genome(layer.genome)
        else:
            self._initialize_weights(hidden_gain / 8 / input_std, output_gain)

    def _initialize_weights(self, std: float, output_gain: float) -> None:
        """Draw tied random weights, with output biases that reproduce the mean row."""
        encoder, _, decoder, output_bias = self._weight_views
        encoder[:] = self._rng.normal(0, std, encoder.shape)
        decoder[:] = encoder.T / std * (0.1 * output_gain / len(decoder) ** 0.5)
        mean = np.clip(self._input_mean, 0.02, 0.98)
        is_logistic = self._layer.output_activation in ("sigmoid", "step")
        output_bias[:] = np.log(mean / (1 - mean)) if is_logistic else self._input_mean

    def _load_genome(self, genome: Array) -> None:
        encoder, hidden_bias, decoder, output_bias = self._layer.split_genome(genome)
        hidden_bias = hidden_bias + encoder @ self._input_mean
        output_bias = output_bias + self._hidden_mean * decoder.sum(axis=1)
        self._weights[:] = np.concat([encoder.T, hidden_bias, decoder.T, output_bias], axis=None)

    @property
    def genome(self) -> Array:
        encoder, hidden_bias, decoder, output_bias = self._weight_views
        hidden_bias = hidden_bias - self._input_mean @ encoder
        output_bias = output_bias - self._hidden_mean * decoder.sum(axis=0)
        return np.concat([encoder.T, hidden_bias, decoder.T, output_bias], axis=None)

    def run_generation(self, learning_rate: float, thread_count: int) -> None:
        X = self._sample_batch()
        if self._loss_ndim:
            self._perturb_nodes(X, thread_count)
        else:
            self._perturb_weights(X)
        self._adam.update_weights(self._weights, self._gradient, learning_rate)

    def _sample_batch(self) -> Array:
        rng, (row_count, input_count), size = self._rng, self.X.shape, self._batch_size
        X = self.X if row_count <= size else self.X[rng.integers(row_count, size=size)]
        if not self._swap_rate:
            return X
        X, count = X.copy(), int(self._swap_rate * X.size)
        cells = rng.integers(X.size, size=count)
        X.reshape(-1)[cells] = self.X[rng.integers(row_count, size=count), cells % input_count]
        return X

    def _apply_activation(self, z: Array, stage: int) -> Array:
        kernels.activate_in_place(z.reshape(-1), self._activation_codes[stage])
        return z

    def _sample_perturbations(self, shape: tuple[int, ...], stage: int) -> tuple[Array, Array]:
        """Return perturbations, and the factors that turn their loss differences into gradients.

        A smooth loss needs only a small fixed step. A step activation or a custom loss may be flat
        almost everywhere, so it gets Gaussian smoothing.
        """
        name = self._activations[stage]
        has_step = "step" in (name, self._layer.output_activation)
        if self._loss.name and not has_step:
            step = _FINITE_DIFFERENCE_STEP
            return np.full(shape, step, float32), np.array(0.5 / step, float32)
        noise = self._rng.standard_normal(shape, float32)
        # A custom loss has an unknown length scale, so the smoothing width is log-uniform.
        std = (0.5 if has_step else 10 ** -self._rng.random()) * 0.25 / _SLOPES.get(name, 1)
        return std * noise, noise * (0.5 / std)

    def _perturb_nodes(self, X: Array, thread_count: int) -> None:
        encoder, hidden_bias, decoder, output_bias = self._weight_views
        centered = X - self._input_mean
        z = centered @ encoder + hidden_bias
        steps, factors = self._sample_perturbations(z.shape, _HIDDEN)
        hidden, upper, lower = self._apply_activation(np.array([z, z + steps, z - steps]), _HIDDEN)
        ups, downs = upper - hidden, lower - hidden
        hidden -= self._hidden_mean
        Z = hidden @ decoder + output_bias
        if self._loss.name:
            steps, output_factors = self._sample_perturbations(Z.shape, _OUTPUT)
            hidden_grad, output_grad = np.empty_like(hidden), np.empty_like(Z)
            loss = self._activation_codes[_OUTPUT], self._loss.name == "mse"
            kernels.diff_outputs(Z.ravel(), X.ravel(), steps.ravel(), *loss, output_grad.ravel())
            with KernelThreadScope(thread_count):
                self._hidden_kernel(X, Z, decoder, ups, downs, *loss, hidden_grad)
            output_grad *= output_factors
            self.evaluation_count += 2
        else:
            hidden_grad = self._diff_hidden_units(X, Z, ups, downs)
            output_grad = self._estimate_output_gradient(X, Z)
        hidden_grad *= factors
        self.evaluation_count += 2 * len(decoder)
        gradients = self._gradient_views
        np.dot(centered.T, hidden_grad, out=gradients[0])
        np.dot(hidden.T, output_grad, out=gradients[2])
        gradients[1][:], gradients[3][:] = hidden_grad.sum(axis=0), output_grad.sum(axis=0)

    def _diff_losses(self, X: Array, upper: Array, lower: Array) -> Array:
        """Return (n_rows, n_inputs or 1): the loss at pre-activations `upper` minus at `lower`."""
        first, second = (self._loss(X, self._apply_activation(Z, _OUTPUT)) for Z in (upper, lower))
        return np.asarray(first - second).reshape(len(X), -1)

    def _diff_hidden_units(self, X: Array, Z: Array, ups: Array, downs: Array) -> Array:
        """Return what `kernels.diff_by_row` computes, for a custom loss."""
        differences, decoder = np.zeros_like(ups), self._weight_views[2]
        pairs = np.argwhere(ups != downs)
        size = max(2, 50_000 // X.shape[1])
        for rows, units in (pairs[i : i + size].T for i in range(0, len(pairs), size)):
            upper, lower = (Z[rows] + d[rows, units, None] * decoder[units] for d in (ups, downs))
            differences[rows, units] = self._diff_losses(X[rows], upper, lower).sum(axis=1)
        return differences

    def _estimate_output_gradient(self, X: Array, Z: Array) -> Array:
        gradient, pair_count = np.zeros_like(Z), 2 if self._loss_ndim == 2 else _PAIR_COUNT
        for _ in range(pair_count):
            steps, factors = self._sample_perturbations(Z.shape, _OUTPUT)
            gradient += self._diff_losses(X, Z + steps, Z - steps) * factors / pair_count
        self.evaluation_count += 2 * pair_count
        return gradient

    def _perturb_weights(self, X: Array) -> None:
        """Estimate the gradient of a scalar loss, which can only compare whole networks."""
        original, self._gradient[:] = self._weights.copy(), 0
        for noise in self._rng.standard_normal((4 * _PAIR_COUNT, len(original)), float32):
            for sign in (1, -1):
                self._weights[:] = original + sign * 0.05 * noise
                self._gradient += sign * self._loss.evaluate_genome(X, self.genome) * noise
        self._weights[:] = original
        self.evaluation_count += 8 * _PAIR_COUNT

    def get_state(self) -> dict[str, Any]:
        return {
            "weights": self._weights.copy(),
            "moments": self._adam.moments.copy(),
            "steps": self._adam.step_count,
            "evaluations": self.evaluation_count,
            "rng": self._rng.bit_generator.state,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._weights[:], self._adam.moments[:] = state["weights"], state["moments"]
        self._adam.step_count, self.evaluation_count = state["steps"], state["evaluations"]
        self._rng.bit_generator.state = state["rng"]
