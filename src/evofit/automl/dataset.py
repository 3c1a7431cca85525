"""The validated arguments of `fit`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from evofit.ensemble.exposure import check_exposures
from evofit.model_selection.identifier_screening import ScreeningTarget
from evofit.model_selection.sampling import SamplingPlan, plan_sampling
from evofit.model_selection.time_order import detect_temporal_drift
from evofit.objectives.losses import Classification, Objective
from evofit.objectives.metrics import Metric
from evofit.objectives.targets import (
    choose_positive_index,
    make_regression_objective,
    parse_class_labels,
    parse_target_values,
    read_groups,
    read_weights,
    to_series,
)
from evofit.storage import compute_fingerprint
from evofit.tables.columns import NumberColumn
from evofit.tables.encoder import find_column_position
from evofit.tables.frames import ParseOptions, get_column_names, get_parse_options, to_frame
from evofit.tables.inference import fit_declared_column
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError

if TYPE_CHECKING:
    from evofit.relational.training_table import RelationalTable
POSITIVE_CLASS_KEY = "positive_class"  # in the run settings, unless it is the last class


class ExposureColumn(NamedTuple):
    """The column's `position` and its `values`, and the target's `totals`; both are (rows,)."""

    position: int
    values: Array
    totals: Array


@dataclass(frozen=True)
class Dataset:
    """The user's table and its per-row inputs, each of shape (rows,).

    Attributes:
        classes: the sorted labels; empty for regression.
        raw_y: class indices (-1 if missing), or values in the user's units (NaN if missing).
            With an `exposure`, the values are rates.
        usable_rows: the indices of the rows that have a target and a positive weight.
        related: the source of the columns that related tables have added to `frame`.
    """

    frame: pd.DataFrame
    parse_options: ParseOptions
    classes: Array
    raw_y: Array
    weights: Array
    groups: Array | None
    usable_rows: Array
    target_name: str | None = field(default=None, kw_only=True)
    related: RelationalTable | None = field(default=None, kw_only=True)
    positive_index: int = field(default=1, kw_only=True)
    exposure: ExposureColumn | None = field(default=None, kw_only=True)

    @classmethod
    def from_arguments(
        cls, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, *, classify: bool
    ) -> Dataset:
        frame = to_frame(X)
        if y is None:
            raise EvofitError("fit requires y to be passed, but the target y is None.")
        if (count := len(frame)) < 2:
            raise EvofitError(f"X must have >= 2 rows; got {count} sample(s), shape={frame.shape}.")
        column = to_series(y, "y", count)
        classes, raw_y = (
            parse_class_labels(column) if classify else (np.empty(0), parse_target_values(column))
        )
        weights = read_weights(sample_weight, count)
        usable = np.flatnonzero((raw_y >= 0 if classify else ~np.isnan(raw_y)) & (weights > 0))
        if not len(usable):
            raise EvofitError("sample_weight must be non-zero for some row that has a target.")
        groups = None if groups is None else read_groups(groups, count)
        name, options = None if column.name is None else str(column.name), get_parse_options(X)
        return cls(frame, options, classes, raw_y, weights, groups, usable, target_name=name)

    def list_target_datasets(self) -> list[Dataset]:
        return [self]

    def set_positive_class(self, pos_label: Any, stored: Mapping[str, Any]) -> Dataset:
        """Return a copy. `stored` is a resumed run's identity, whose class is then the default."""
        if stored and pos_label is None:
            return replace(self, positive_index=int(POSITIVE_CLASS_KEY not in stored))
        index = choose_positive_index(self.classes, self.raw_y[self.usable_rows], pos_label)
        return replace(self, positive_index=index)

    def set_exposure(self, key: str | int | None) -> Dataset:
        """Return a copy whose target is divided by the column `key`, without zero exposures."""
        if key is None or self.exposure is not None:
            return self
        if len(self.classes):
            raise EvofitError(f"exposure_column={key!r} requires a numeric target; got classes.")
        names = get_column_names(self.frame) or [f"x{j}" for j in range(self.frame.shape[1])]
        position = find_column_position("exposure_column", key, names, self.parse_options.source)
        name, cells, rows = names[position], self.frame.iloc[:, position], self.usable_rows
        column = fit_declared_column(name, "number", cells, self.parse_options)[0]
        assert isinstance(column, NumberColumn)
        values = column.parse(cells, self.parse_options)
        check_exposures(values[rows], name)
        is_zero = values[rows] == 0
        if (count := np.count_nonzero(self.raw_y[rows[is_zero]])) or is_zero.all():
            raise EvofitError(
                f"exposure_column {name!r} must be > 0 wherever the target is not 0; it is 0 in "
                f"{count or len(rows):,} such row(s). Correct them, or leave their target empty."
            )
        rates = self.raw_y / np.where(values > 0, values, np.nan)
        exposure = ExposureColumn(position, values, self.raw_y)
        return replace(self, raw_y=rates, usable_rows=rows[~is_zero], exposure=exposure)

    def get_strata(self, rows: Array) -> Array:
        return self.raw_y[rows] if len(self.classes) else np.zeros(len(rows), np.intp)

    def select_rows(self, rows: Array) -> pd.DataFrame:
        is_whole = len(rows) == len(self.frame) and (np.diff(rows) > 0).all()
        return self.frame if is_whole else self.frame.iloc[rows]

    def make_objective(self, rows: Array, metric: Metric) -> Objective:
        if len(self.classes):
            return Classification(self.classes, self.positive_index)
        if self.exposure and metric.training_loss.kind == "squared log":
            raise EvofitError(
                f"metric={metric.name!r} is not proportional to exposure_column. Choose another "
                "metric, such as 'poisson', 'tweedie' or 'rmse'."
            )
        return make_regression_objective(self.raw_y[rows], metric)

    def make_screening_targets(self, rows: Array) -> list[ScreeningTarget]:
        """Return each target's values on `rows`, for the test of identifier-like columns."""
        is_labeled = np.isin(rows, self.usable_rows)
        return [
            ScreeningTarget(self.raw_y[rows], self.weights[rows], is_labeled, len(self.classes) > 0)
        ]

    def compute_identity(self) -> dict[str, Any]:
        """Return the run settings that change when the target does."""
        names = list(map(str, self.classes))
        positive = {POSITIVE_CLASS_KEY: names[0]} if names and not self.positive_index else {}
        return {"target": compute_fingerprint(self.raw_y), "classes": names, **positive}

    def plan_sampling(self, time_limit: float | None, core_count: float) -> SamplingPlan:
        return plan_sampling(self.frame, self.get_strata(self.usable_rows), time_limit, core_count)

    def detect_drift(
        self, rows: Array, X: Array, times: Array, objective: Objective, seed: int
    ) -> bool:
        """Test whether the target drifts over time. `X` and `times` are those of `rows`."""
        return detect_temporal_drift(X, objective.encode(self.raw_y[rows]), times, objective, seed)
