"""Predictions that are proportional to an exposure column.

Members are trained on the rate, target / exposure, and see a constant in place of the exposure.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from evofit.objectives.losses import Objective, Pinball, Regression, Tweedie
from evofit.objectives.metrics import Metric, MetricEvaluator
from evofit.onnx_export import Tensor
from evofit.tables.columns import NumberColumn
from evofit.tables.encoder import TableEncoder
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError
from evofit.utils.serialization import check_integrity


@dataclass(frozen=True)
class Exposure:
    """Converts rates on the scale of `objective` to totals on the scale of `total_objective`.

    Attributes:
        feature_index, position: of the column in the encoded table, and in the user's.
        mean: the mean exposure of the training rows.
    """

    column: NumberColumn
    feature_index: int
    position: int
    objective: Regression
    mean: float

    @classmethod
    def from_encoder(
        cls, encoder: TableEncoder, position: int, objective: Objective, mean: float
    ) -> Exposure:
        index = [column.name for column in encoder.columns].index(encoder.names[position])
        column = encoder.columns[index]
        check_integrity(isinstance(column, NumberColumn), "its exposure is not a number")
        assert isinstance(column, NumberColumn) and isinstance(objective, Regression)
        feature_index = int(encoder.source_column_indices.searchsorted(index))
        return cls(column, feature_index, position, objective, mean)

    @property
    def total_objective(self) -> Regression:
        """It has no offset and no positive floor, which would break the proportionality."""
        scale, bound = self.objective.scale * self.mean, min(self.objective.lower_bound, 0.0)
        return replace(self.objective, center=0.0, scale=scale, lower_bound=bound)

    def compute_weights(self, exposures: Array) -> Array:
        """Return the row weights under which the loss of the rates equals that of the totals."""
        degree = 2 - self.objective.power if isinstance(self.objective, Tweedie) else 2
        if isinstance(self.objective, Pinball):
            degree = 0 if self.objective.relative else 1
        return np.asarray((exposures / self.mean) ** degree)

    def get_exposures(self, values: Array) -> Array:
        """Return (rows,) exposures in the user's units, from the encoded table."""
        column = self.column
        encoded = values[:, self.feature_index].astype(float)
        return np.asarray(encoded * column.scale + column.shift + float(column.origin))

    def scale_rates(self, rates: Array, exposures: Array) -> Array:
        """Return (rows, 1) totals from (rows, 1) rates."""
        return self.total_objective.encode(self.objective.decode(rates) * exposures[:, None])

    def mask_inputs(
        self, values: Array, frame: pd.DataFrame | None
    ) -> tuple[Array, pd.DataFrame | None]:
        """Return copies of the members' inputs, in which the exposure is constant."""
        values = values.copy()
        values[:, self.feature_index] = 0
        if frame is not None:
            frame = frame.copy(deep=False)
            frame.isetitem(self.position, 1.0)
        return values, frame

    def export_mask(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        column = self.column
        return {**inputs, column.name: inputs[column.name] * 0.0 + (column.shift + column.origin)}

    def export_totals(self, rates: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        totals = self.objective.export_decode(rates.astype(float)) * inputs[
            self.column.name
        ].expand_dims(1)
        return totals / self.total_objective.scale

    def to_data(self) -> dict[str, Any]:
        return {"position": self.position, "task": self.objective.to_data(), "mean": self.mean}

    @classmethod
    def from_data(cls, data: dict[str, Any], encoder: TableEncoder) -> Exposure:
        return cls.from_encoder(
            encoder, data["position"], Objective.from_data(data["task"]), data["mean"]
        )


def check_exposures(exposures: Array, name: str) -> None:
    if len(invalid := exposures[~((exposures >= 0) & (exposures < np.inf))]):
        found = "a missing value" if np.isnan(invalid[0]) else f"{invalid[0]:g}"
        raise EvofitError(
            f"exposure_column {name!r} must be a finite number >= 0 in every row; got {found}. "
            f"Correct the {len(invalid):,} such row(s), or use 1 to predict a rate."
        )


class ExposureEvaluator(MetricEvaluator):
    """Scores predicted rates as totals. `exposures` and the other arrays are (rows,)."""

    def __init__(
        self,
        metric: Metric,
        exposure: Exposure,
        exposures: Array,
        totals: Array,
        weights: Array,
        frame: pd.DataFrame,
    ) -> None:
        super().__init__(metric, exposure.total_objective, totals, weights, frame)
        self._exposure, self._exposures = exposure, exposures

    def compute_score(
        self, rows: Array, predicted: Array, decision_weights: Array | None = None
    ) -> float:
        return super().compute_score(
            rows, self._exposure.scale_rates(predicted, self._exposures[rows])
        )
