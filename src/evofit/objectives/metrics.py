"""Evaluation metrics, and the decision weights that are tuned for them."""

import inspect
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from evofit.objectives.losses import Classification, Objective, Regression
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError, suggest_name

# Short names for scikit-learn's scorers. Errors are reported as positive values.
_REGRESSION_SCORERS = {
    "rmse": "neg_root_mean_squared_error",
    "mse": "neg_mean_squared_error",
    "mae": "neg_mean_absolute_error",
    "mape": "neg_mean_absolute_percentage_error",
    "rmsle": "neg_root_mean_squared_log_error",
    "poisson": "neg_mean_poisson_deviance",
    "gamma": "neg_mean_gamma_deviance",
    "r2": "r2",
}
_CLASSIFICATION_SCORERS = {
    "log_loss": "neg_log_loss",
    "brier": "neg_brier_score",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced_accuracy",
    "auc": "roc_auc",
    "roc_auc": "roc_auc",
    "average_precision": "average_precision",
    "f1": "f1",
    "mcc": "matthews_corrcoef",
}
# As in "pinball:0.9": the function, its parameter, the default, and the open interval.
_PARAMETRIC_METRICS = {
    "tweedie": (metrics.mean_tweedie_deviance, "power", 1.5, (1, 2)),
    "pinball": (metrics.mean_pinball_loss, "alpha", 0.5, (0, 1)),
}


class LossSpec(NamedTuple):
    """The loss to train for. `parameter` is a deviance's power, or a quantile."""

    kind: str
    parameter: float = 0.0


_LOSSES: dict[Any, Callable[[dict[str, Any]], LossSpec]] = {
    metrics.mean_absolute_error: lambda _: LossSpec("pinball", 0.5),
    metrics.median_absolute_error: lambda _: LossSpec("pinball", 0.5),
    metrics.d2_absolute_error_score: lambda _: LossSpec("pinball", 0.5),
    metrics.mean_pinball_loss: lambda kwargs: LossSpec("pinball", kwargs.get("alpha", 0.5)),
    metrics.d2_pinball_score: lambda kwargs: LossSpec("pinball", kwargs.get("alpha", 0.5)),
    metrics.mean_absolute_percentage_error: lambda _: LossSpec("percentage"),
    metrics.mean_squared_log_error: lambda _: LossSpec("squared log"),
    metrics.root_mean_squared_log_error: lambda _: LossSpec("squared log"),
    metrics.mean_poisson_deviance: lambda _: LossSpec("deviance", 1),
    metrics.mean_gamma_deviance: lambda _: LossSpec("deviance", 2),
    metrics.mean_tweedie_deviance: lambda kwargs: LossSpec("deviance", kwargs.get("power", 0)),
    metrics.d2_tweedie_score: lambda kwargs: LossSpec("deviance", kwargs.get("power", 0)),
}


class Metric(NamedTuple):
    """The reported score is `sign` times the scorer's. `is_builtin` is false for user scorers."""

    name: str
    scorer: Callable[..., float]
    sign: int
    is_builtin: bool

    @classmethod
    def resolve(cls, metric: Any, n_classes: int) -> Metric:
        metric = metric or ("log_loss" if n_classes else "rmse")
        if not isinstance(metric, str):
            return cls(getattr(metric, "__name__", repr(metric)), metric, 1, is_builtin=False)
        name = metric.lower()
        if not n_classes and name.partition(":")[0] in _PARAMETRIC_METRICS:
            return cls(name, _make_parametric_scorer(name), -1, is_builtin=True)
        aliases = _CLASSIFICATION_SCORERS if n_classes else _REGRESSION_SCORERS
        key = aliases.get(name, name)
        if key not in metrics.get_scorer_names():
            problem_type = "classification" if n_classes else "regression"
            hint = suggest_name(metric, aliases if n_classes else aliases | _PARAMETRIC_METRICS)
            raise EvofitError(f"Unknown metric {metric!r} for {problem_type}. {hint}")
        scorer = metrics.get_scorer("f1_macro" if key == "f1" and n_classes > 2 else key)
        if key in ("roc_auc", "roc_auc_ovr") and n_classes > 2:
            scorer = _compute_macro_auc
        return cls(name, scorer, -1 if key.startswith("neg_") and name in aliases else 1, True)

    @property
    def direction(self) -> str:
        return "maximize" if self.sign > 0 else "minimize"

    @property
    def training_loss(self) -> LossSpec:
        """The loss that matches the function that the scorer wraps, whatever its name."""
        function = getattr(self.scorer, "_score_func", None)
        if function in _LOSSES:
            return _LOSSES[function](self.scorer._kwargs)  # type: ignore[attr-defined]
        return LossSpec("squared")

    @property
    def accepts_weights(self) -> bool:
        accepted = inspect.signature(getattr(self.scorer, "_score_func", self.scorer)).parameters
        return any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in accepted.values())

    def convert_to_loss(self, score: float) -> float:
        """Return a value for which lower is better. NaN becomes infinity."""
        return math.inf if math.isnan(score) else -self.sign * score

    def compute_regret(self, score: float) -> float:
        """Return the distance from a perfect score, which is 0 for errors and 1 otherwise."""
        return 1 - score if self.sign > 0 and 0 < score <= 1 else abs(score)


def is_classification_metric(name: str) -> bool | None:
    """Return whether the metric is for classification, or None if `name` is unknown."""
    name = name.lower().partition(":")[0]
    others = (*_REGRESSION_SCORERS.values(), "explained_variance", "neg_max_error")
    if name in (*_REGRESSION_SCORERS, *_PARAMETRIC_METRICS, *others):
        return False
    if name in metrics.get_scorer_names():
        return metrics.get_scorer(name)._score_func not in _LOSSES
    return True if name in _CLASSIFICATION_SCORERS else None


def _make_parametric_scorer(name: str) -> Any:
    kind, _, text = name.partition(":")
    function, parameter, default, (low, high) = _PARAMETRIC_METRICS[kind]
    value = float(pd.to_numeric(text, errors="coerce")) if text else default
    if not low < value < high:
        raise EvofitError(
            f"metric={name!r} needs a number between {low} and {high}, as in '{kind}:{default}'."
        )
    return metrics.make_scorer(function, greater_is_better=False, **{parameter: value})


def _compute_macro_auc(model: Any, X: Any, y: Array, sample_weight: Array | None = None) -> float:
    """Return the mean one-vs-rest AUC over the classes that occur in `y`."""
    predicted = model.predict_proba(X)
    compute_auc = partial(metrics.roc_auc_score, sample_weight=sample_weight)
    return float(np.mean([compute_auc(y == k, predicted[:, k]) for k in np.unique(y)]))


def predict_class_indices(probabilities: Array, decision_weights: Array | None) -> Array:
    """Return the class with the highest product of probability and decision weight."""
    weighted = probabilities if decision_weights is None else probabilities * decision_weights
    return np.asarray(weighted.argmax(axis=1))


class ScoreError(EvofitError):
    """The metric is undefined on these rows."""


class MetricEvaluator:
    """Scores cached predictions for subsets of the table's rows, in the user's units.

    `raw_y` holds class indices or the user's values. Only a user's scorer receives the `frame`.
    """

    def __init__(
        self,
        metric: Metric,
        objective: Objective,
        raw_y: Array,
        weights: Array,
        frame: pd.DataFrame,
    ) -> None:
        self.metric, self._objective, self._y, self._frame = metric, objective, raw_y, frame
        self._weights, self._is_tunable = weights, False
        # A built-in metric receives class indices, with 1 for the positive class.
        self._labels = np.arange(objective.n_classes)
        if isinstance(objective, Classification) and not metric.is_builtin:
            self._labels = objective.classes
        elif isinstance(objective, Classification) and objective.positive_index == 0:
            self._labels = self._labels[::-1]
        self._is_weighted = bool(np.ptp(weights)) and metric.accepts_weights
        if np.ptp(weights) and not self._is_weighted:
            message = f"The scorer {metric.name} takes no sample_weight, so it is unweighted."
            warnings.warn(message, stacklevel=2)

    def check_rows(self, *row_sets: Array) -> None:
        """Raise ScoreError before the search if the metric is undefined on a set of rows."""
        if self.metric.is_builtin and self.metric.name in ("rmse", "log_loss"):
            return
        for rows in filter(len, row_sets):
            if self._objective.n_classes:  # a sample with every class is sufficient
                first = np.unique(self._y[rows], return_index=True)[1]
                rows = np.union1d(rows[first], rows[:200])
            rows = rows[: max(2000, self._objective.n_classes + 200)]
            # The predictions vary, because a correlation with a constant is undefined.
            y = self._objective.encode(self._y[rows])
            targets = self._objective.make_target_matrix(y).astype(float)
            estimator = self._make_estimator((np.roll(targets, 1, 0) + targets.mean(axis=0)) / 2)
            self._call_scorer(estimator, rows)
            predicted_labels = getattr(estimator, "predicted_labels", False)
            is_accuracy = self.metric.is_builtin and self.metric.name == "accuracy"
            self._is_tunable = predicted_labels and not is_accuracy

    def compute_score(
        self, rows: Array, predicted: Array, decision_weights: Array | None = None
    ) -> float:
        objective, y, weights = self._objective, self._y[rows], self._weights[rows]
        # The two defaults bypass the scorer, whose validation costs more than the sum.
        name = self.metric.is_builtin and self.metric.name
        if name == "log_loss":
            return objective.compute_mean_loss(y, predicted, weights)
        if name == "rmse" and isinstance(objective, Regression):
            errors = (objective.decode(predicted[:, 0]) - y) / objective.scale
            return objective.scale * math.sqrt(errors**2 @ weights / weights.sum())
        return self._call_scorer(self._make_estimator(predicted, decision_weights), rows)

    def compute_score_or_nan(
        self, rows: Array, predicted: Array, decision_weights: Array | None = None
    ) -> float:
        """Return the score, or NaN (which ranks last) if the metric is undefined."""
        try:
            return self.compute_score(rows, predicted, decision_weights)
        except ScoreError:
            return math.nan

    def tune_decision_weights(self, rows: Array, predicted: Array) -> Array | None:
        """Return the best decision weights, or None if the metric does not use predicted labels."""
        if not self._is_tunable:
            return None
        class_count = predicted.shape[1]
        prior = (np.bincount(self._y[rows], self._weights[rows], class_count) + 1) / len(rows)
        candidates = [prior**-power for power in (0, 0.25, 0.5, 0.75, 1)]
        if class_count == 2 and isinstance(self._objective, Classification):
            thresholds = 1 / (1 + np.exp(-np.arange(-4, 3.1, 0.4)))
            candidates += map(self._objective.make_decision_weights, thresholds)
        scores = [self.compute_score_or_nan(rows, predicted, x) for x in candidates]
        return candidates[np.argmin([self.metric.convert_to_loss(score) for score in scores])]

    def _make_estimator(self, predicted: Array, decision_weights: Array | None = None) -> Any:
        if isinstance(self._objective, Regression):
            return _CachedRegressor(self._objective.decode(predicted[:, 0]))
        # scikit-learn takes the last of `classes_` as the positive class of a ranking metric.
        order = self._labels if self.metric.is_builtin else slice(None)
        weights = None if decision_weights is None else decision_weights[order]
        return _CachedClassifier(predicted[:, order], self._labels[order], weights)

    def _call_scorer(self, estimator: Any, rows: Array) -> float:
        metric, y = self.metric, self._y[rows]
        X = rows[:, None] if metric.is_builtin else self._frame.iloc[rows]
        scorer = metric.scorer
        if self._is_weighted:
            scorer = partial(scorer, sample_weight=self._weights[rows])
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                score = float(scorer(estimator, X, self._labels[y] if len(self._labels) else y))
        except Exception as error:
            raise ScoreError(
                f"The metric {metric.name!r} does not work on this target: {error}. metric must "
                "be a name, or a scorer such as sklearn.metrics.make_scorer returns."
            ) from error
        if not math.isfinite(score):
            reason = f" {caught[0].message}" if caught else ""
            raise ScoreError(
                f"The metric {metric.name!r} is {score} on {len(rows):,} validation rows.{reason} "
                "Choose another metric, or use more rows."
            )
        return metric.sign * score


class _CachedRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """An estimator that returns cached predictions, so that any scorer can evaluate them."""

    def __init__(self, values: Array) -> None:
        self.values = values

    def predict(self, X: Any) -> Array:
        return self.values


class _CachedClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    predicted_labels = False

    def __init__(
        self, probabilities: Array, classes: Array, decision_weights: Array | None
    ) -> None:
        self.probabilities, self.classes_ = probabilities, classes
        self.decision_weights = decision_weights

    def predict(self, X: Any) -> Array:
        self.predicted_labels = True
        indices = predict_class_indices(self.probabilities, self.decision_weights)
        return np.asarray(self.classes_[indices])

    def predict_proba(self, X: Any) -> Array:
        probabilities = self.probabilities.astype(float)
        return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))
