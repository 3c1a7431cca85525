"""Fit all targets at once, and extract each target's own model from the result.

A linear model, a forest, a kernel machine, nearest neighbors and a network cost about as much for
many outputs as for one, and related targets regularize each other. They are fitted by least squares
to the standardized targets, or *codes*. Each ends in a linear step, so one target's part of it is
an ordinary model of the same learner.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from evofit.automl.worker_dataset import WorkerDataset
from evofit.learners.distance.kernel import LOGIT_SCALE
from evofit.objectives.links import INVERSE_LINKS
from evofit.objectives.losses import Objective
from evofit.utils.arrays import Array

type State = dict[str, Any]

_MIN_CLASS_VARIANCE = 0.1  # a rare label that is scaled up further adds mostly noise
_BASELINE_WEIGHT = 0.01  # mixed into a mean, so that no probability or rate is 0
_MAX_CALIBRATION_ITERATIONS = 12
_MIN_PRINCIPAL_FRACTION = 0.9  # of the variance; for two targets, a correlation of 0.8


@dataclass
class JointSquaredError(Objective):
    """`y` is (rows, codes)."""

    def make_target_matrix(self, y: Array) -> Array:
        return y

    def select_loss_inputs(self, y: Array, predicted: Array) -> Array:
        return np.asarray(((predicted - y) ** 2).mean(axis=-1))

    def compute_pointwise_losses(self, y: Array, loss_inputs: Array) -> Array:
        return loss_inputs


class Readout(NamedTuple):
    """Maps codes to one target's predictions: `inverse_link(codes @ coefficients + offset)`."""

    coefficients: Array
    offset: Array
    link: str = "identity"

    def compute_scores(self, codes: Array) -> Array:
        return np.asarray(codes @ self.coefficients + self.offset, np.float32)

    def __call__(self, codes: Array) -> Array:
        return INVERSE_LINKS[self.link](self.compute_scores(codes))


def encode_targets(
    targets: list[tuple[WorkerDataset, Array]], row_count: int
) -> tuple[Array, list[Readout]]:
    """Return (row_count, codes) with 0 for a missing value, and each target's decoder.

    Each of `targets` is a dataset, and the indices of its rows among all rows.
    """
    widths = [1 if x.objective.n_classes == 2 else x.objective.output_count for x, _ in targets]
    codes, readouts = np.zeros((row_count, sum(widths)), np.float32), []
    for (data, rows), width, end in zip(targets, widths, np.cumsum(widths), strict=True):
        matrix, class_count = data.objective.make_target_matrix(data.y), data.objective.n_classes
        mean, columns = matrix.mean(axis=0, dtype=float), slice(end - width, end)
        variance = float(matrix[:, -width:].var(axis=0, dtype=float).sum())
        scale = np.sqrt(max(variance, _MIN_CLASS_VARIANCE * bool(class_count))) or 1.0
        codes[rows, columns] = (matrix - mean)[:, -width:] / scale
        coefficients = np.zeros((codes.shape[1], data.objective.output_count))
        coefficients[columns] = scale * (np.array([[-1, 1]]) if class_count == 2 else np.eye(width))
        readouts.append(Readout(coefficients, mean))
    return codes, readouts


def make_mean_readout(decoder: Readout, objective: Objective, y: Array, weights: Array) -> Readout:
    """For a learner that averages targets, and so stays within their range."""
    weight = _BASELINE_WEIGHT * (objective.link != "identity")
    offset = (1 - weight) * decoder.offset + weight * objective.compute_baseline(y, weights)
    return Readout((1 - weight) * decoder.coefficients, offset)


def fit_calibrated_readout(
    decoder: Readout, objective: Objective, codes: Array, y: Array, weights: Array
) -> Readout:
    """For a learner that may leave that range: Platt scaling of the out-of-fold `codes`."""
    if objective.link == "identity":
        return decoder
    from scipy.optimize import minimize

    deviations, targets = codes @ decoder.coefficients, objective.make_target_matrix(y)
    scale, weights = float(deviations.std()) or 1.0, weights / weights.sum()
    start = np.append(0.0, objective.apply_link(objective.compute_baseline(y, weights)))
    factor = 1 if objective.n_classes else 2  # a deviance is twice a log loss

    def compute_loss_and_gradient(x: Array) -> tuple[float, Array]:
        predicted = objective.apply_inverse_link(x[0] * deviations / scale + x[1:])
        errors = factor * objective.compute_gradient(targets, predicted) * weights[:, None]
        gradient = np.append((errors * deviations).sum() / scale, errors.sum(axis=0))
        # An L2 penalty towards the baseline keeps the optimum finite for separable classes.
        penalty = 0.1 / len(y) * (x - start)
        loss = objective.compute_mean_loss(y, predicted, weights)
        return loss + penalty @ (x - start) / 2, gradient + penalty

    # A negative slope would only learn how the folds' means differ.
    bounds = [(0, None)] + [(None, None)] * objective.output_count
    options = {"maxiter": _MAX_CALIBRATION_ITERATIONS}
    x = minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds, options=options).x
    return Readout(x[0] / scale * decoder.coefficients, x[1:], objective.link)


def _extract_forest(state: State, readout: Readout) -> State:
    value = (state["value"] @ readout.coefficients).astype(np.float32)
    return state | {"value": value, "base": readout.compute_scores(state["base"])}


def _extract_neighbors(state: State, readout: Readout) -> State:
    return state | {"targets": readout.compute_scores(state["targets"])}


def _extract_kernel(state: State, readout: Readout) -> State:
    scale = np.float32(LOGIT_SCALE if readout.link == "logit" else 1)
    alpha = (state["alpha"] @ readout.coefficients).astype(np.float32) / scale
    level = readout.compute_scores(state["level"]) / scale
    return state | {"alpha": alpha, "level": level, "link": readout.link}


def _extract_network(state: State, readout: Readout) -> State:
    *sizes, width = state["sizes"]
    hidden, last, bias = np.split(state["weights"], [-width * (sizes[-1] + 1), -width])
    last = readout.coefficients.T @ last.reshape(width, -1)
    weights = np.concatenate([hidden, last.ravel(), readout.compute_scores(bias)], dtype=np.float32)
    return state | {"sizes": [*sizes, len(last)], "weights": weights, "link": readout.link}


def _extract_linear(state: State, readout: Readout) -> State:
    slopes = (state["slopes"] @ readout.coefficients).astype(np.float32)
    bias = readout.compute_scores(state["bias"])
    return state | {"slopes": slopes, "bias": bias, "link": readout.link}


def _extract_booster(state: State, readout: Readout) -> State:
    return {"trees": _extract_forest(state["trees"], readout), "link": readout.link}


def find_principal_axis(codes: Array) -> Array | None:
    """Return the first principal axis of the codes, if it holds nearly all of their variance."""
    variances, axes = np.linalg.eigh((codes.T @ codes).astype(float))
    return axes[:, -1] if variances[-1] > _MIN_PRINCIPAL_FRACTION * variances.sum() else None


class JointForm(NamedTuple):
    """A single-output learner is fitted along the codes' principal axis, if they have one."""

    extract_state: Callable[[State, Readout], State]
    is_averaging: bool
    is_single_output: bool = False


JOINT_FORMS = {
    "extra_trees": JointForm(_extract_forest, is_averaging=True),
    "random_forest": JointForm(_extract_forest, is_averaging=True),
    "knn": JointForm(_extract_neighbors, is_averaging=True),
    "kernel": JointForm(_extract_kernel, is_averaging=False),
    "linear": JointForm(_extract_linear, is_averaging=False),
    "mlp": JointForm(_extract_network, is_averaging=False),
    "lightgbm": JointForm(_extract_booster, is_averaging=False, is_single_output=True),
}
