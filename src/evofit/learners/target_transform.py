"""Transforms of a skewed regression target, selected by the `prep.target` hyperparameter."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evofit.objectives.losses import Objective, Regression, SquaredError, Tweedie
from evofit.onnx_export import Tensor
from evofit.utils.arrays import Array
from evofit.utils.serialization import deserialize_fields, serialize_fields, stored_as

_RATE_POWER = 1.2


@dataclass
class TargetTransform:
    """The "sqrt" or "log" of the distance from `origin`, or that distance as a "rate".

    A rate is fitted by a deviance with a log link. Unlike the other two, it estimates the mean.
    """

    kind: str = field(metadata=stored_as("kind"))
    origin: float = field(metadata=stored_as("origin"))
    mean: float = field(metadata=stored_as("mean"))
    scale: float = field(metadata=stored_as("spread"))
    upper_bound: float = field(metadata=stored_as("top"))

    @classmethod
    def fit(cls, kind: str | None, objective: Objective, y: Array) -> TargetTransform | None:
        if kind in (None, "plain") or not isinstance(objective, Regression):
            return None
        zero = -objective.center / objective.scale
        if kind == "rate":
            rate = float(y.mean() - zero)
            applies = isinstance(objective, SquaredError) and rate > 0
            return cls(kind, zero, 0.0, rate, float(2 * (y.max() - zero))) if applies else None
        origin = zero if kind == "sqrt" else zero - 0.05 * (y.mean() - zero) - 1e-9
        values = cls(str(kind), float(origin), 0.0, 1.0, np.inf).transform(y)
        mean, scale = float(values.mean()), float(values.std()) or 1.0
        # The inverse magnifies errors, so predictions are limited to near the training range.
        return cls(str(kind), float(origin), mean, scale, float(values.max()) + 0.25 * scale)

    def to_data(self) -> dict[str, Any]:
        return serialize_fields(self)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> TargetTransform:
        return deserialize_fields(cls, data)

    def get_objective(self, objective: Objective) -> Objective:
        return Tweedie(power=_RATE_POWER) if self.kind == "rate" else objective

    def transform(self, y: Array) -> Array:
        values = np.maximum(y - self.origin, 1e-30)
        if self.kind != "rate":
            values = np.sqrt(values) if self.kind == "sqrt" else np.log(values)
        return np.asarray((values - self.mean) / self.scale)

    def inverse_transform(self, predicted: Array) -> Array:
        values = np.minimum(predicted * self.scale + self.mean, self.upper_bound)
        if self.kind != "rate":
            values = np.maximum(values, 0) ** 2 if self.kind == "sqrt" else np.exp(values)
        return np.asarray(values + self.origin)

    def export_inverse_transform(self, predicted: Tensor) -> Tensor:
        values = (predicted * self.scale + self.mean).minimum(self.upper_bound)
        if self.kind != "rate":
            values = values.maximum(0) * values if self.kind == "sqrt" else values.exp()
        return values + self.origin
