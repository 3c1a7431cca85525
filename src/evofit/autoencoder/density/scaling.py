"""Per-feature scaling that is robust to outliers."""

from dataclasses import dataclass, field

import numpy as np

from evofit.onnx_export import Tensor, where
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

_LINEAR_RANGE = 3.0  # in scale units from the median; asinh is logarithmic beyond it
_INDICATOR_STEP = 2.0  # scale units between an indicator's two values, as for Bernoulli(0.5)
_MIN_MODE_FRACTION = 0.85  # above it, trimming could remove every other value of the feature
_CONSTANT_RELATIVE_STEP = 0.01  # a deviation from a constant that is no rounding error
_MIN_VARIANCE = 1e-3
_QUANTIZATION_VARIANCE = 0.02  # per squared step between a feature's distinct values


@dataclass
class RobustScaler:
    """Centres on the median, scales by quantiles and compresses the tails with asinh.

    Every attribute has shape (n_features,). `variance_floor` is the minimum noise variance after
    scaling. `is_indicator` is 1 for a feature with at most two values, or with one dominant value.
    """

    median: Array = field(metadata=stored_as("median"))
    scale: Array = field(metadata=stored_as("spread"))
    low: Array = field(metadata=stored_as("low"))
    high: Array = field(metadata=stored_as("high"))
    variance_floor: Array = field(metadata=stored_as("floor"))
    is_indicator: Array = field(metadata=stored_as("flag"))

    @classmethod
    def fit(cls, rows: Array) -> RobustScaler:
        statistics = [_compute_statistics(values[~np.isnan(values)]) for values in rows.T]
        return cls(*np.array(statistics).T.copy())

    def transform(self, rows: Array) -> Array:
        z = (rows - self.median) / (_LINEAR_RANGE * self.scale)
        return np.asarray(_LINEAR_RANGE * np.arcsinh(z))

    def inverse_transform(self, scaled: Array) -> Array:
        """Clip to the training range, so that no estimate is, say, a negative count."""
        clipped = scaled.clip(self.transform(self.low), self.transform(self.high))
        values = np.sinh(clipped / _LINEAR_RANGE) * (_LINEAR_RANGE * self.scale) + self.median
        return np.asarray(values.clip(self.low, self.high))

    def export_transform(self, rows: Tensor) -> Tensor:
        """Use log and sqrt, since onnxruntime has no hyperbolic functions for float64."""
        z = (rows - self.median) / (_LINEAR_RANGE * self.scale)
        magnitude = _LINEAR_RANGE * (abs(z) + (z * z + 1).sqrt()).log()
        return where(z < 0, -magnitude, magnitude)

    def export_inverse_transform(self, scaled: Tensor) -> Tensor:
        z = scaled.clip(self.transform(self.low), self.transform(self.high)) / _LINEAR_RANGE
        values = (z.exp() - (-z).exp()) / 2 * (_LINEAR_RANGE * self.scale) + self.median
        return values.clip(self.low, self.high)


def _compute_statistics(values: Array) -> tuple[float, ...]:
    """Return one feature's entry in each field of `RobustScaler`."""
    values = np.sort(values) if len(values) else np.zeros(1)
    low, median, high = values[(np.array([0.1, 0.5, 0.9]) * len(values)).astype(int)]
    steps, deviations = np.diff(np.unique(values)), np.abs(values - median)
    deviations = deviations[deviations > 0]
    is_indicator = len(steps) <= 1 or len(deviations) < (1 - _MIN_MODE_FRACTION) * len(values)
    step = np.median(steps) if len(steps) else _CONSTANT_RELATIVE_STEP * abs(median) or 1.0
    if not len(steps):
        scale = step / _INDICATOR_STEP
    elif is_indicator:
        scale = np.median(deviations) / _INDICATOR_STEP
    else:
        # Both estimate a normal standard deviation. The second applies if the deciles are tied.
        scale = (high - low) / 2.56 or 1.25 * deviations.sum() / len(values)
    floor = _MIN_VARIANCE + _QUANTIZATION_VARIANCE * min(step / scale, _INDICATOR_STEP) ** 2
    return median, scale, values[0], values[-1], floor, is_indicator
