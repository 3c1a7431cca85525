"""Combine the members' predictions, by non-negative stacking or greedy ensemble selection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evofit.objectives.links import EPSILON, apply_temperature, softmax
from evofit.objectives.losses import Objective, Pinball, Regression
from evofit.onnx_export import Tensor, make_constant
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

_L2_PENALTY = 5.0  # towards equal weights, in units of one row's loss
_GREEDY_STEPS = 25


class OutOfFoldData(NamedTuple):
    """`predictions` is (members, rows, outputs); `y` and `weights` are (rows,).

    Under time splits, `periods` is each row's block of time, and `distant_predictions` are laid
    out as `predictions` but made from further back.
    """

    objective: Objective
    predictions: Array
    y: Array
    weights: Array
    periods: Array | None = None
    distant_predictions: Array | None = None

    def select_rows(self, rows: Array) -> OutOfFoldData:
        periods = None if self.periods is None else self.periods[rows]
        data = self._replace(y=self.y[rows], weights=self.weights[rows], periods=periods)
        return data._index_predictions((slice(None), rows))

    def select_members(self, indices: Sequence[int] | Array) -> OutOfFoldData:
        return self._index_predictions(np.asarray(indices, np.intp))

    def _index_predictions(self, index: Array | tuple[slice, Array]) -> OutOfFoldData:
        distant = None if self.distant_predictions is None else self.distant_predictions[index]
        return self._replace(predictions=self.predictions[index], distant_predictions=distant)

    def compute_loss(self, predicted: Array) -> float:
        return self.objective.compute_mean_loss(self.y, predicted, self.weights)


@dataclass
class MetaLearner:
    """A weighted sum of values, of probabilities, or with `log_space` of log probabilities.

    A second level, from `fit_second_level`, multiplies that sum by `class_matrix`, and adds the
    probabilities of the members that have a weight, times `probability_weights`.
    """

    weights: Array = field(metadata=stored_as("weights"))
    bias: Array = field(metadata=stored_as("bias"))
    log_space: bool = field(default=False, metadata=stored_as("in_logs"))
    inverse_temperature: float = field(default=1.0, metadata=stored_as("inverse_temperature"))
    class_matrix: Array | None = field(default=None, metadata=stored_as("class_matrix"))
    probability_weights: Array | None = field(
        default=None, metadata=stored_as("probability_weights")
    )

    def __call__(self, predictions: Array) -> Array:
        """Return (rows, outputs) from (members, rows, outputs)."""
        used = np.flatnonzero(self.weights)
        terms = np.log(predictions[used] + EPSILON) if self.log_space else predictions[used]
        # Unlike a matrix product, this rounds alike in every row, which monotonic constraints need.
        total = np.zeros(terms.shape[1:])
        for index, term in zip(used, terms, strict=True):
            total += self.weights[index] * term
        if self.class_matrix is not None and self.probability_weights is not None:
            total = total @ self.class_matrix + np.tensordot(
                self.probability_weights, predictions[used], 1
            )
        total += self.bias
        if self.log_space:
            return softmax(total)
        return apply_temperature(total, self.inverse_temperature)

    def export(self, predictions: Tensor) -> Tensor:
        """`predictions` is (rows, members, outputs)."""
        terms = (predictions + EPSILON).log() if self.log_space else predictions
        total: Tensor = make_constant(self.weights) @ terms.astype(float)
        if self.class_matrix is not None and self.probability_weights is not None:
            added = make_constant(self.probability_weights) @ predictions.astype(float)
            total = total @ make_constant(self.class_matrix) + added
        total = total + self.bias
        if self.log_space:
            return total.softmax()
        if self.inverse_temperature == 1:
            return total
        return (self.inverse_temperature * (total + EPSILON).log()).softmax()


type MetaLearnerFitter = Callable[[OutOfFoldData], MetaLearner]


def predict_cross_fitted(
    fit: MetaLearnerFitter, data: OutOfFoldData, blocks: Array, fit_mask: Array | None = None
) -> Array:
    """Predict each block with a meta-learner fitted on the other blocks' rows in `fit_mask`."""
    predicted = np.empty(data.predictions.shape[1:])
    fit_mask = np.ones(len(blocks), bool) if fit_mask is None else fit_mask
    for block in np.unique(blocks):
        is_held_out = blocks == block
        train = fit_mask & ~is_held_out if (fit_mask & ~is_held_out).any() else fit_mask
        predicted[is_held_out] = fit(data.select_rows(train))(data.predictions[:, is_held_out])
    return predicted


def fit_stack(data: OutOfFoldData) -> MetaLearner:
    """Fit non-negative weights that minimize the penalized loss; with no members, the baseline."""
    objective = data.objective
    if not len(data.predictions):
        baseline = objective.compute_baseline(data.y, data.weights)
        log_space = bool(objective.n_classes)
        return MetaLearner(np.empty(0), np.log(baseline) if log_space else baseline, log_space)
    data = data._replace(weights=data.weights / data.weights.mean())
    if isinstance(objective, Regression):
        return _fit_linear(data, objective)
    return _fit_logistic(data)


def _fit_linear(data: OutOfFoldData, objective: Regression) -> MetaLearner:
    """Iteratively reweighted least squares. A log link gets no bias, to keep the sum positive."""
    members, y = data.predictions[:, :, 0].astype(float), data.y
    count, predicted, has_bias = len(members), members.mean(axis=0), objective.link == "identity"
    for _ in range(objective.irls_iterations):
        weights = data.weights * objective.compute_irls_weights(y, predicted)
        weights /= weights.mean()
        means, y_mean = has_bias * (members @ weights) / len(y), has_bias * (y @ weights) / len(y)
        centered = members - means[:, None]
        errors = np.abs(members - objective.make_target_matrix(y)[:, 0])
        penalty = _L2_PENALTY * float((errors**2 @ weights).min()) / len(y) + 1e-9
        gram = (centered * weights) @ centered.T + penalty * np.eye(count)
        solution = _solve_nonnegative(gram, centered @ (weights * (y - y_mean)) + penalty / count)
        stack = _adjust_bias(MetaLearner(solution, np.array([y_mean - solution @ means])), data)
        previous, predicted = predicted, stack(data.predictions)[:, 0]
        if np.abs(predicted - previous).mean() < 1e-3 * np.median(errors):
            break
    return stack


def _adjust_bias(meta_learner: MetaLearner, data: OutOfFoldData) -> MetaLearner:
    """Under the pinball loss, shift the bias in place by the residuals' quantile."""
    if isinstance(data.objective, Pinball):
        residuals = data.y - meta_learner(data.predictions)[:, 0]
        shift = data.objective.compute_baseline(residuals, data.weights)
        meta_learner.bias = meta_learner.bias + shift
    return meta_learner


def _solve_nonnegative(gram: Array, moments: Array) -> Array:
    """Return the x >= 0 that minimizes x @ gram @ x / 2 - moments @ x."""
    from scipy.optimize import nnls

    root = np.linalg.cholesky(gram + 1e-10 * np.trace(gram) * np.eye(len(gram)))
    return np.asarray(nnls(root.T, np.linalg.solve(root, moments), maxiter=100 * len(gram))[0])


def _fit_logistic(data: OutOfFoldData, penalty: float = _L2_PENALTY / 2) -> MetaLearner:
    """Newton's method under the non-negativity bound, with a backtracking line search."""
    _, predictions, y, weights, *_ = data
    count, row_count, class_count = predictions.shape
    logs = np.ascontiguousarray(np.log(predictions + EPSILON).transpose(0, 2, 1), float)
    flat, true_class_logs = logs.reshape(count, -1), logs[:, y, np.arange(row_count)] @ weights

    def evaluate_loss(solution: Array) -> tuple[float, Array]:
        predicted = softmax((solution @ flat).reshape(class_count, row_count).T)
        regularization = penalty / 2 * ((solution - 1 / count) ** 2).sum()
        return row_count * data.compute_loss(predicted) + regularization, predicted.T

    solution = np.full(count, 1 / count)
    loss, predicted = evaluate_loss(solution)
    for _ in range(12):
        means = np.einsum("mcr,cr->mr", logs, predicted)
        hessian = (flat * (predicted * weights).ravel()) @ flat.T - (means * weights) @ means.T
        hessian += penalty * np.eye(count)
        gradient = means @ weights - true_class_logs + penalty * (solution - 1 / count)
        direction = _solve_nonnegative(hessian, hessian @ solution - gradient) - solution
        if -gradient @ direction < 1e-5 * loss + 1e-3:
            break
        for step in (1, 0.5, 0.2, 0.05):
            if (attempt := evaluate_loss(solution + step * direction))[0] < loss:
                solution, (loss, predicted) = solution + step * direction, attempt
                break
    return MetaLearner(solution, np.zeros(class_count), log_space=True)


def fit_inverse_temperature(data: OutOfFoldData) -> float:
    """Return the inverse temperature that calibrates a single member; 1 for regression."""
    if not data.objective.n_classes:
        return 1.0
    data = data._replace(weights=data.weights / data.weights.mean())
    return float(max(_fit_logistic(data, penalty=2.0).weights[0], 0.05))


def select_greedy_weights(
    data: OutOfFoldData, *, costs: Array | None = None, limit: float = np.inf
) -> Array:
    """Return (members,) weights by ensemble selection with replacement (Caruana et al., 2004).

    The `costs` of the distinct selected members sum to at most `limit`.
    """
    objective, predictions, y, weights, *_ = data
    inputs = np.ascontiguousarray(objective.select_loss_inputs(y, predictions), np.float32)
    y, weights = y.astype(np.float32), weights.astype(np.float32)
    if isinstance(objective, Pinball):  # in float32, one outlier's loss would absorb the others
        y = np.clip(y, inputs.min(), inputs.max())
    costs = np.zeros(len(inputs)) if costs is None else costs
    counts, total = np.zeros(len(inputs)), np.zeros(len(y), np.float32)
    best, best_loss = counts, np.inf
    for size in range(1, _GREEDY_STEPS + 1):
        losses = objective.compute_pointwise_losses(y, (total + inputs) / size) @ weights
        losses[(counts == 0) & (costs > limit - costs @ (counts > 0))] = np.inf
        selected = losses.argmin() if np.isfinite(losses).any() else costs.argmin()
        counts[selected] += 1
        total += inputs[selected]
        if losses[selected] < best_loss or size == 1:
            best, best_loss = counts / size, losses[selected]
    return best


def fit_blend(
    data: OutOfFoldData, select_weights: Callable[[OutOfFoldData], Array] = select_greedy_weights
) -> MetaLearner:
    blend = MetaLearner(select_weights(data), np.zeros(data.objective.output_count))
    blended = data._replace(predictions=blend(data.predictions)[None])
    blend.inverse_temperature = fit_inverse_temperature(blended)
    return _adjust_bias(blend, data)


def fit_uniform_blend(data: OutOfFoldData) -> MetaLearner:
    """Weigh equally the members with at least half of the best one's gain over the baseline."""
    losses = np.array([data.compute_loss(member) for member in data.predictions])
    baseline = data.compute_loss(fit_stack(data.select_members([]))(data.predictions[:0]))
    is_selected = losses <= max(losses.min(), (losses.min() + baseline) / 2)
    return MetaLearner(is_selected / is_selected.sum(), np.zeros(data.objective.output_count))
