"""Training objectives, shared by the learners, early stopping and the meta-learner.

`y` has shape (rows,), and holds class indices or values on the objective's scale. Predictions have
shape (rows, outputs): one column of such values, or a probability for each class.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from evofit.objectives.links import EPSILON, INVERSE_LINKS
from evofit.onnx_export import Tensor
from evofit.utils.arrays import Array
from evofit.utils.serialization import deserialize_fields, serialize_fields, stored_as

_OUTLIER_CLIP = 25.0  # in robust standard deviations
_MIN_RELATIVE_RESIDUAL = 0.02  # keeps the IRLS weights of the pinball loss finite


@dataclass
class Objective(ABC):
    STORED_NAME: ClassVar[str]
    link: ClassVar[str] = "identity"
    baseline_name: ClassVar[str] = "the mean"
    irls_iterations: ClassVar[int] = 1  # of iteratively reweighted least squares, in regression

    @property
    def n_classes(self) -> int:
        return 0

    @property
    def output_count(self) -> int:
        return max(self.n_classes, 1)

    def encode(self, raw_y: Array) -> Array:
        """Return `y` from class indices, or from values in the user's units."""
        return raw_y

    def compute_loss_weights(self, raw_y: Array) -> Array:
        """Return the factor by which the loss multiplies each row's sample weight."""
        return np.ones(len(raw_y))

    @abstractmethod
    def make_target_matrix(self, y: Array) -> Array:
        """Return float32 targets of shape (rows, outputs), whose means are valid predictions."""

    @abstractmethod
    def select_loss_inputs(self, y: Array, predicted: Array) -> Array:
        """Return the one value per row that the loss depends on. It is linear in `predicted`."""

    @abstractmethod
    def compute_pointwise_losses(self, y: Array, loss_inputs: Array) -> Array: ...

    def compute_row_losses(self, y: Array, predicted: Array) -> Array:
        return self.compute_pointwise_losses(y, self.select_loss_inputs(y, predicted))

    def compute_mean_loss(self, y: Array, predicted: Array, weights: Array) -> float:
        return float(self.compute_row_losses(y, predicted) @ weights / weights.sum())

    def compute_stopping_losses(self, y: Array, predicted: Array) -> Array:
        return self.compute_row_losses(y, predicted)

    def compute_baseline(self, y: Array, weights: Array) -> Array:
        """Return the constant prediction with the lowest loss, of shape (outputs,)."""
        return np.asarray(weights @ self.make_target_matrix(y) / weights.sum())

    def apply_link(self, predicted: Array) -> Array:
        return predicted if self.link == "identity" else np.log(predicted + EPSILON)

    def apply_inverse_link(self, scores: Array) -> Array:
        return INVERSE_LINKS[self.link](scores)

    def compute_gradient(self, targets: Array, predicted: Array) -> Array:
        """Return the gradient of the loss with respect to the scores, up to a constant factor."""
        return np.asarray(predicted - targets)

    def compute_hessian(self, predicted: Array) -> Array:
        """Return the diagonal of the expected Hessian, of shape (rows, outputs)."""
        return np.ones_like(predicted)

    def get_threshold(self, decision_weights: Array | None) -> float | None:
        """Return the probability above which the positive class is predicted, if there is one."""
        return None

    def to_data(self) -> dict[str, Any]:
        return {"kind": self.STORED_NAME} | serialize_fields(self)

    @staticmethod
    def from_data(data: dict[str, Any]) -> Objective:
        by_name = {x.STORED_NAME: x for x in (Classification, SquaredError, Tweedie, Pinball)}
        stored_fields = {name: value for name, value in data.items() if name != "kind"}
        if isinstance(stored_fields.get("classes"), list):
            stored_fields["classes"] = np.array(stored_fields["classes"], object)
        return deserialize_fields(by_name[data["kind"]], stored_fields)


@dataclass
class Classification(Objective):
    """Log loss. Of two `classes`, the one at `positive_index` is the positive class."""

    classes: Array = field(metadata=stored_as("classes"))
    positive_index: int = field(default=1, metadata=stored_as("positive"))

    STORED_NAME: ClassVar[str] = "Classification"
    link: ClassVar[str] = "logit"
    baseline_name: ClassVar[str] = "each class's overall frequency"

    @property
    def n_classes(self) -> int:
        return len(self.classes)

    def make_target_matrix(self, y: Array) -> Array:
        return np.asarray(np.eye(self.n_classes, dtype=np.float32)[y])

    def select_loss_inputs(self, y: Array, predicted: Array) -> Array:
        return np.asarray(predicted[..., np.arange(len(y)), y])

    def compute_pointwise_losses(self, y: Array, loss_inputs: Array) -> Array:
        return np.asarray(-np.log(np.clip(loss_inputs, EPSILON, 1)))

    def compute_stopping_losses(self, y: Array, predicted: Array) -> Array:
        """Return the Brier score. Log loss would stop on overconfidence, which temperature scaling
        corrects later, and one outlier could dominate it.
        """
        errors = predicted.astype(float)
        errors[np.arange(len(y)), y] -= 1
        return np.asarray(np.einsum("ij,ij->i", errors, errors))

    def compute_baseline(self, y: Array, weights: Array) -> Array:
        counts = np.bincount(y, weights / weights.mean(), self.n_classes) + 0.5
        return np.asarray(counts / counts.sum())

    def compute_hessian(self, predicted: Array) -> Array:
        return np.asarray(predicted * (1 - predicted))

    def get_threshold(self, decision_weights: Array | None) -> float | None:
        if self.n_classes != 2 or decision_weights is None:
            return 0.5 if self.n_classes == 2 else None
        return float(decision_weights[1 - self.positive_index] / decision_weights.sum())

    def make_decision_weights(self, threshold: float) -> Array:
        return np.array([threshold, 1 - threshold], float)[:: 1 if self.positive_index else -1]

    def to_data(self) -> dict[str, Any]:
        # A label that JSON cannot represent, such as an interval, is stored as a string.
        labels = [x if isinstance(x, int | float) else str(x) for x in self.classes.tolist()]
        return super().to_data() | ({"classes": labels} if self.classes.dtype == object else {})


@dataclass
class Regression(Objective):
    """`y` is (value - center) / scale. `lower_bound` limits predictions, in the user's units."""

    center: float = field(default=0.0, metadata=stored_as("centre"))
    scale: float = field(default=1.0, metadata=stored_as("scale"))
    lower_bound: float = field(default=-np.inf, metadata=stored_as("lowest"))

    def encode(self, raw_y: Array) -> Array:
        return np.asarray((raw_y - self.center) / self.scale)

    def decode(self, values: Array) -> Array:
        decoded = values.astype(float) * self.scale + self.center
        return np.asarray(np.maximum(decoded, self.lower_bound))

    def export_decode(self, values: Tensor) -> Tensor:
        return (values * self.scale + self.center).maximum(self.lower_bound)

    def make_target_matrix(self, y: Array) -> Array:
        return y[:, None].astype(np.float32)

    def select_loss_inputs(self, y: Array, predicted: Array) -> Array:
        return predicted[..., 0]

    def compute_irls_weights(self, y: Array, predicted: Array) -> Array:
        """Return the weights under which squared error has this loss's gradient at `predicted`."""
        return np.ones(len(y))

    def compute_irls_step(self, y: Array, scores: Array | None) -> tuple[Array, Array]:
        """Return the next IRLS iteration's response and weights. `scores` is None at first."""
        if scores is None:
            return self.make_target_matrix(y)[:, 0], np.ones(len(y))
        return y, self.compute_irls_weights(y, scores)


@dataclass
class SquaredError(Regression):
    """Squared error; with `log_scale`, of log(1 + value), as in RMSLE."""

    log_scale: bool = field(default=False, metadata=stored_as("in_logs"))

    STORED_NAME: ClassVar[str] = "SquaredError"

    def encode(self, raw_y: Array) -> Array:
        return super().encode(np.log1p(raw_y) if self.log_scale else raw_y)

    def decode(self, values: Array) -> Array:
        decoded = super().decode(values)
        return np.expm1(np.minimum(decoded, 700)) if self.log_scale else decoded

    def export_decode(self, values: Tensor) -> Tensor:
        decoded = super().export_decode(values)
        return decoded.minimum(700).exp() - 1 if self.log_scale else decoded

    def compute_pointwise_losses(self, y: Array, loss_inputs: Array) -> Array:
        return np.asarray((loss_inputs - y) ** 2)


@dataclass
class Tweedie(Regression):
    """Tweedie deviance, with `power` from 1 (Poisson) to 2 (gamma). `center` is 0."""

    power: float = field(default=1.5, metadata=stored_as("power"))

    STORED_NAME: ClassVar[str] = "Tweedie"
    link: ClassVar[str] = "log"
    irls_iterations: ClassVar[int] = 8

    def compute_pointwise_losses(self, y: Array, loss_inputs: Array) -> Array:
        mean, p = np.maximum(loss_inputs, EPSILON), self.power
        if p == 1:
            return np.asarray(2 * (y * np.log(np.maximum(y, EPSILON) / mean) - y + mean))
        if p == 2:
            return np.asarray(2 * (y / mean - np.log(y / mean) - 1))
        constant_term = y ** (2 - p) / ((1 - p) * (2 - p))
        return np.asarray(2 * (constant_term + mean ** (1 - p) * (mean / (2 - p) - y / (1 - p))))

    def compute_gradient(self, targets: Array, predicted: Array) -> Array:
        return np.asarray((predicted - targets) * predicted ** (1 - self.power))

    def compute_hessian(self, predicted: Array) -> Array:
        return np.asarray(predicted ** (2 - self.power))

    def compute_irls_weights(self, y: Array, predicted: Array) -> Array:
        return np.asarray(np.maximum(predicted, 1e-3) ** -self.power)

    def compute_irls_step(self, y: Array, scores: Array | None) -> tuple[Array, Array]:
        """Use Fisher scoring, initialized halfway between each value and the mean."""
        mean = (y + y.mean() + EPSILON) / 2 if scores is None else self.apply_inverse_link(scores)
        # With a mean near zero, one large value would make the step overshoot.
        damping = np.maximum(1, y / mean / 50)
        return np.log(mean) + (y / mean - 1) / damping, self.compute_hessian(mean) * damping


@dataclass
class Pinball(Regression):
    """Quantile loss; for 0.5, half the absolute error. `relative` turns that into MAPE."""

    quantile: float = field(default=0.5, metadata=stored_as("quantile"))
    relative: bool = field(default=False, metadata=stored_as("relative"))

    STORED_NAME: ClassVar[str] = "Pinball"
    baseline_name: ClassVar[str] = "the best constant"
    irls_iterations: ClassVar[int] = 20

    def compute_loss_weights(self, raw_y: Array) -> Array:
        return 1 / np.abs(raw_y) if self.relative else np.ones(len(raw_y))

    def make_target_matrix(self, y: Array) -> Array:
        return super().make_target_matrix(np.clip(y, -_OUTLIER_CLIP, _OUTLIER_CLIP))

    def compute_pointwise_losses(self, y: Array, loss_inputs: Array) -> Array:
        errors = y - loss_inputs
        return np.asarray(np.maximum(self.quantile * errors, (self.quantile - 1) * errors))

    def compute_stopping_losses(self, y: Array, predicted: Array) -> Array:
        # An outlier only adds a constant, which would hide every relative improvement.
        return self.compute_row_losses(np.clip(y, -_OUTLIER_CLIP, _OUTLIER_CLIP), predicted)

    def compute_baseline(self, y: Array, weights: Array) -> Array:
        return np.array([np.quantile(y, self.quantile, weights=weights, method="inverted_cdf")])

    def compute_gradient(self, targets: Array, predicted: Array) -> Array:
        return np.asarray(2 * ((predicted > targets) - np.float32(self.quantile)), np.float32)

    def compute_irls_weights(self, y: Array, predicted: Array) -> Array:
        errors = y - predicted
        slopes = np.where(errors > 0, self.quantile, 1 - self.quantile)
        min_residual = _MIN_RELATIVE_RESIDUAL * np.median(np.abs(errors)) + 1e-9
        return np.asarray(slopes / np.maximum(np.abs(errors), min_residual))

    def compute_irls_step(self, y: Array, scores: Array | None) -> tuple[Array, Array]:
        response, weights = super().compute_irls_step(y, scores)
        return response, weights / weights.mean()
