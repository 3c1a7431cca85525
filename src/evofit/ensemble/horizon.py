"""How a model's errors grow with a row's distance in time from the training rows."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evofit.onnx_export import Tensor, where
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

# Distances are in units of the training period, and growth rates per such unit. The constants were
# set with `benchmarks/automl/temporal.py`, outside its `HELD_OUT`.
_SHRINKAGE, _MIN_GROWTH, _MAX_SLOPE = 0.9, 0.5, 10.0
_DEFAULT_DISTANCE = 0.15  # of a row with no time


class HorizonData(NamedTuple):
    """Out-of-fold rows under time splits. Times and distances are in the time feature's units.

    Attributes:
        feature_index: the encoded feature that holds the time; None if only row order is known.
        times: (training rows,) ascending; the row indices if there is no such feature.
        distances: (rows,) from the last training row of the fold that predicted the row.
        distant_distances, distant_predictions: (rows,) the same for the first fold's models.
    """

    feature_index: int | None
    times: Array
    distances: Array
    distant_distances: Array
    distant_predictions: Array | None


@dataclass
class HorizonScale:
    """The error multiplier 1 + `growth` * (distance - `reference`).

    The distance is that from the range `start` to `end`, divided by `period`.
    """

    feature_index: int | None = field(metadata=stored_as("feature"))
    start: float = field(metadata=stored_as("start"))
    end: float = field(metadata=stored_as("end"))
    period: float = field(metadata=stored_as("period"))
    reference: float = field(metadata=stored_as("reference"))
    growth: float = field(metadata=stored_as("growth"))

    @classmethod
    def fit(cls, data: HorizonData, deviations: Array, distant: Array | None) -> HorizonScale:
        """Fit on (rows,) scaled absolute residuals, of the nearest and of the first fold's models.

        A few windows measure the growth roughly, so the estimate is shrunk and has a minimum.
        """
        times = data.times
        # From the later half, so that a few very old rows do not stretch the unit.
        period = float(2 * (times[-1] - times[len(times) // 2]) or times[-1] - times[0] or 1)
        distances, mean = data.distances / period, deviations.mean() or 1
        reference = float(distances.mean())
        slopes = [_fit_slope(distances - reference, deviations / mean - 1)]
        if distant is not None:  # paired by row, so that the periods' own difficulty cancels
            offsets = (data.distant_distances - data.distances) / period
            slopes.append(_fit_slope(offsets, (distant - deviations) / mean))
        growth = max(_SHRINKAGE * float(np.mean(slopes)), _MIN_GROWTH)
        growth = min(growth, 0.5 / (reference or 1))  # keeps the multiplier above 0.5
        return cls(data.feature_index, float(times[0]), float(times[-1]), period, reference, growth)

    def compute_multipliers(self, distances: Array) -> Array:
        """Return (rows,) multipliers for distances in the time feature's units."""
        return np.asarray(1 + self.growth * (distances / self.period - self.reference))

    def __call__(self, X: Array) -> Array:
        times = np.full(len(X), np.nan) if self.feature_index is None else X[:, self.feature_index]
        distances = np.maximum(np.maximum(times - self.end, self.start - times), 0)
        default = _DEFAULT_DISTANCE * self.period
        return self.compute_multipliers(np.where(np.isnan(times), default, distances))

    def export(self, X: Tensor) -> Tensor | float:
        if self.feature_index is None:
            return float(self(np.empty((1, 0)))[0])
        times = X.take(self.feature_index, axis=1)
        distances = (times - self.end).maximum(self.start - times).maximum(0.0) / self.period
        distances = where(times.isnan(), _DEFAULT_DISTANCE, distances)
        return (distances - self.reference) * self.growth + 1


def _fit_slope(x: Array, y: Array) -> float:
    """Return the least-squares slope through the origin, from 0 to `_MAX_SLOPE`."""
    return float(np.clip(x @ y / (x @ x or 1), 0, _MAX_SLOPE))
