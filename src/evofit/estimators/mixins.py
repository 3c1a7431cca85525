"""The public methods for intervals, the threshold and related tables, and what all mixins share.

Each is written for one target's `Model`; `map_targets` applies it to every target.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from evofit.automl.multioutput.targets import is_multioutput, split_target_columns
from evofit.automl.summary import FitSummary
from evofit.ensemble.model import CachedTable, Model
from evofit.ensemble.multioutput import MultiOutputModel
from evofit.inspection.intervals import predict_quantiles
from evofit.tables.frames import find_columns, get_column_names, to_frame
from evofit.utils.arrays import Array
from evofit.utils.concurrency import resolve_n_jobs
from evofit.utils.errors import EvofitError, check_positive

if TYPE_CHECKING:
    from evofit.relational.features import RelationalFeatures


type Tables = Mapping[str, Any] | None

NO_TARGET_MESSAGE = "No row has both a target and a nonzero sample_weight."
OLD_FORMAT_MESSAGE = (
    "This model was saved by an earlier evofit, which did not store {}. "
    "Fit it again, or resume its run directory."
)


class FittedModelMixin:
    """Access to the fitted model. `_targets` pairs each target's model with its summary."""

    model_: Model | MultiOutputModel
    _targets: list[tuple[Model, FitSummary]]
    _relational: RelationalFeatures | None = None
    metric: Any
    time_column: str | int | None
    n_jobs: int | None

    @property
    def _thread_count(self) -> int:
        return resolve_n_jobs(self.n_jobs)

    def _get_model(self) -> Model | MultiOutputModel:
        check_is_fitted(self)
        return self.model_

    def _get_summary(self, model: Model) -> FitSummary:
        return next(summary for each, summary in self._targets if each is model)

    def _map_targets[T](
        self, function: Callable[[Model, Any], T], X: Any, combine: Callable[[dict[str, T]], Any]
    ) -> Any:
        X = encode_once(self, X)
        return self.model_.map_targets(function, X, combine)


class RelationsMixin(FittedModelMixin):
    def transform_relations(self, X: Any, *, tables: Tables = None) -> pd.DataFrame:
        """Return the columns that the related tables add to `X`: lookups, then aggregates.

        They are the extra inputs of `to_onnx`. Other methods need no `tables` if `X` has them.

        Args:
            X: rows of the main table, with their keys and cutoffs.
            tables: the current related tables by name.

        Example:
            >>> import pandas as pd
            >>> visits = {"visits": pd.DataFrame({"id": [0, 0, 1]})}
            >>> other = ef.AutoRegressor(max_trials=1, relations=[ef.Relation("visits", on="id")])
            >>> other = other.fit({"id": [0, 1, 2, 3]}, [5, 3, 1, 1], tables=visits)
            >>> other.transform_relations({"id": [0, 2]}, tables=visits)["count of visits"].tolist()
            [2.0, 0.0]
        """
        check_is_fitted(self)
        if (features := self._relational) is None:
            raise EvofitError("tables was given, but the model was fitted without relations.")
        return features.transform(features.join_tables(X, tables))


class IntervalMixin(FittedModelMixin):
    def predict_interval(self, X: Any, coverage: float = 0.9, *, tables: Tables = None) -> Array:
        """Return (rows, 2) bounds that contain each true value with the probability `coverage`.

        Args:
            X: a table with the columns seen at `fit`.
            coverage: above 0 and below 1.
            tables: the current related tables by name, for a model with `relations`.

        Example:
            >>> low, high = model.predict_interval(X[300:], coverage=0.8).T
            >>> bool((low < high).all())
            True
        """
        X = join_tables(self, X, tables)
        return self.predict_quantiles(X, convert_coverage_to_levels(coverage))

    def predict_quantiles(
        self, X: Any, quantiles: Sequence[float] | Array, *, tables: Tables = None
    ) -> Array:
        """Return (rows, quantiles) of each row's predictive distribution.

        Args:
            X: a table with the columns seen at `fit`.
            quantiles: the levels, each above 0 and below 1.
            tables: the current related tables by name, for a model with `relations`.

        Example:
            >>> model.predict_quantiles(X[300:302], [0.1, 0.5, 0.9]).shape
            (2, 3)
        """
        X = join_tables(self, X, tables)
        levels = check_levels("quantiles", quantiles)

        def predict_target(model: Model, X: Any) -> Array:
            if model.intervals is None and self._get_summary(model).profile is None:
                raise EvofitError(OLD_FORMAT_MESSAGE.format("the residuals that intervals need"))
            if model.intervals is None:
                raise EvofitError("Intervals require 10 validation rows. Fit on more rows.")
            rows = model.encode_table(X)
            predicted = model.predict_encoded(rows, self._thread_count)[:, 0]
            return predict_quantiles(model, rows.table.values, predicted, levels)

        return np.asarray(
            self._map_targets(predict_target, X, lambda x: np.stack([*x.values()], 1))
        )


class ThresholdMixin(FittedModelMixin):
    @property
    def threshold_(self) -> float | list[float | None] | None:
        """The probability of the positive class above which `predict` returns it.

        It can be assigned to, and `save` keeps it. None for more than two classes.
        """
        return self.model_.threshold

    @threshold_.setter
    def threshold_(self, threshold: float) -> None:
        self.set_threshold(threshold)

    def set_threshold(
        self,
        threshold: Any = None,
        *,
        false_positive_cost: float | None = None,
        false_negative_cost: float | None = None,
    ) -> Self:
        """Set `threshold_`, and return the estimator. Probabilities do not change.

        Args:
            threshold: from 0 to 1. For several targets, one number or a list like `threshold_`.
            false_positive_cost, false_negative_cost: instead, the costs of the two errors; 1 if
                omitted. The threshold then minimizes the expected cost.

        Example:
            >>> model.set_threshold(false_positive_cost=1, false_negative_cost=3).threshold_
            0.25
        """
        has_costs = false_positive_cost is not None or false_negative_cost is not None
        if has_costs == (threshold is not None):
            raise EvofitError(
                "Pass either threshold, or false_positive_cost and false_negative_cost; "
                f"got {'both' if has_costs else 'neither'}."
            )
        if threshold is None:
            check_positive("false_positive_cost", false_positive_cost, optional=True)
            check_positive("false_negative_cost", false_negative_cost, optional=True)
            positive_cost, negative_cost = false_positive_cost or 1, false_negative_cost or 1
            threshold = positive_cost / (positive_cost + negative_cost)
        self._get_model().set_threshold(threshold)
        return self


def has_multiple_targets(estimator: Any) -> bool:
    return isinstance(estimator.model_, MultiOutputModel)


def get_target_estimators(estimator: Any) -> dict[str, Any]:
    """Return each target's estimator by name, with the current `n_jobs` of `estimator`."""
    n_jobs = estimator.n_jobs
    return {name: x.set_params(n_jobs=n_jobs) for name, x in estimator.named_estimators_.items()}


def join_tables(estimator: Any, X: Any, tables: Tables) -> Any:
    """Return `X` with the related tables' columns, unless it has them and `tables` is None."""
    features = estimator._relational
    if tables is None and (features is None or set(features.names) <= set(to_frame(X).columns)):
        return X
    from evofit.relational.training_table import append_columns

    return append_columns(X, estimator.transform_relations(X, tables=tables))


def encode_once(estimator: FittedModelMixin, X: Any) -> CachedTable:
    """Return `X` with its encoding, which all further calls on the estimator reuse."""
    return CachedTable.from_rows(X, estimator._get_model().encoder, type(estimator).__name__)


def match_target_columns(model: Model | MultiOutputModel, y: Any) -> list[Any]:
    """Return one column of `y` per target: by name if both have names, and else by position."""
    if isinstance(model, Model):
        return [y]
    names = list(model.models)
    columns = list(split_target_columns(y).values()) if is_multioutput(y) else []
    if columns:
        y_names = [str(column.name) for column in columns]
        positions = list(map(str, range(len(names))))
        has_names = names != positions and get_column_names(to_frame(y))
        if has_names or set(names) <= set(y_names):
            columns = [columns[j] for j in find_columns(names, y_names, "y")]
    if len(columns) != len(names):
        raise EvofitError(
            f"y must have a column for each of the model's {len(names)} targets; "
            f"got {len(columns) or 1}."
        )
    return columns


def convert_coverage_to_levels(coverage: Any) -> Array:
    if (value := check_levels("coverage", coverage)).shape != (1,):
        raise EvofitError(f"coverage must be one number, such as 0.9; got {coverage!r}.")
    return np.asarray(np.append(1 - value, 1 + value) / 2)


def check_levels(parameter: str, value: Any) -> Array:
    """Return `value` as a 1-D array of quantile levels, or raise `EvofitError`."""
    levels = np.atleast_1d(value)
    is_numeric = levels.ndim == 1 and levels.size and levels.dtype.kind in "iuf"
    if not (is_numeric and ((levels > 0) & (levels < 1)).all()):
        raise EvofitError(f"{parameter} must be above 0 and below 1; got {value!r:.60}.")
    return np.asarray(levels, float)


def concat_frames(frames: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Join the frames by position under a column level of target names."""
    joined = pd.concat({name: x.reset_index(drop=True) for name, x in frames.items()}, axis=1)
    return joined.set_axis(next(iter(frames.values())).index)
