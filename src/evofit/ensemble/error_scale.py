"""A model of each row's expected absolute residual, fitted on the out-of-fold residuals."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evofit.learners.trees import packed
from evofit.learners.trees.lightgbm import parse_trees
from evofit.onnx_export import Tensor, hstack
from evofit.preprocessing.imputation import MedianImputer, compute_medians
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

_MIN_ROWS_FOR_TREES = 200
_MAX_FEATURES = 32
_MAX_ROUNDS, _EVALUATION_PERIOD = 80, 10
_FOLD_COUNT = 3
_CLIP_QUANTILE = 0.995
_MIN_SCALE = 0.05  # of the mean deviation, so that exact predictions do not give a scale of 0


@dataclass
class ErrorScaleModel:
    """The scale is (prediction - `zero` + `offset`) ** `power` * exp(`trees`).

    Trees cannot extrapolate, so the power law models errors that grow with the prediction. The
    trees read the prediction and the features at `feature_indices`, imputed with `medians`.
    """

    zero: float = field(metadata=stored_as("zero"))
    offset: float = field(metadata=stored_as("offset"))
    power: float = field(metadata=stored_as("power"))
    feature_indices: Array = field(metadata=stored_as("columns"))
    medians: Array = field(metadata=stored_as("medians"))
    trees: dict[str, Any] | None = field(default=None, metadata=stored_as("trees"))

    @classmethod
    def fit(
        cls,
        X: Array,
        predicted: Array,
        deviations: Array,
        blocks: Array,
        zero: float | None,
        *,
        fit_trees: bool = True,
    ) -> tuple[ErrorScaleModel, Array]:
        """Return the model, and (rows,) scales from trees that were not fitted on the row's block.

        Args:
            deviations: (rows,) absolute residuals.
            zero: the target's 0 on the scale of `predicted`; None if the target may be negative.
        """
        deviations = np.minimum(deviations, np.quantile(deviations, _CLIP_QUANTILE))
        deviations = deviations / (deviations.mean() or 1) + _MIN_SCALE
        indices = _select_features(X, deviations)
        model = cls(0.0, 1.0, 0.0, indices, compute_medians(X[:, indices]).astype(np.float32))
        if zero is not None and predicted.mean() > zero:
            model.zero, model.offset = zero, _MIN_SCALE * float(predicted.mean() - zero)
            model.power = _fit_power(model._compute_magnitudes(predicted), deviations)
        scales, folds = model.compute_power_law(predicted), blocks % _FOLD_COUNT
        if fit_trees and len(X) >= _MIN_ROWS_FOR_TREES and np.bincount(folds).max() < 0.8 * len(X):
            features = model._build_features(X, predicted)
            model.trees, log_scales = _fit_trees(features, deviations / scales, folds)
            scales = scales * np.exp(log_scales)
        return model, scales

    def _compute_magnitudes(self, predicted: Array) -> Array:
        return np.asarray(np.maximum(predicted - self.zero, 0) + self.offset)

    def compute_power_law(self, predicted: Array) -> Array:
        return np.asarray(self._compute_magnitudes(predicted) ** self.power)

    def _build_features(self, X: Array, predicted: Array) -> Array:
        imputed = MedianImputer(self.feature_indices, self.medians).transform(X)
        return np.column_stack([predicted.astype(np.float32), imputed])

    def __call__(self, X: Array, predicted: Array) -> Array:
        scales = self.compute_power_law(predicted)
        if self.trees is not None:
            log_scales = packed.make_tree_predictor(self.trees)(self._build_features(X, predicted))
            scales = scales * np.exp(log_scales[:, 0])
        return np.asarray(scales)

    def export(self, X: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (rows,) scales, and their power law alone."""
        magnitudes = (predicted - self.zero).maximum(0.0) + self.offset
        power_law = (magnitudes.log() * self.power).exp()
        if self.trees is None:
            return power_law, power_law
        imputed = MedianImputer(self.feature_indices, self.medians).export(X)
        features = hstack([predicted.expand_dims(1), imputed], np.float32)
        log_scales = packed.export_trees(self.trees, features).reshape(-1).astype(float)
        return power_law * log_scales.exp(), power_law


def _fit_power(magnitudes: Array, deviations: Array) -> float:
    """Return the power in 0, 0.1, ..., 1 with the highest exponential likelihood."""

    def compute_loss(power: float) -> float:
        log_mean = np.log(np.mean(deviations / magnitudes**power))
        return float(log_mean + power * np.log(magnitudes).mean())

    return min((tenths / 10 for tenths in range(11)), key=compute_loss)


def _select_features(X: Array, deviations: Array) -> Array:
    """Return the indices of the features whose median split correlates most with `deviations`."""
    if X.shape[1] <= _MAX_FEATURES:
        return np.arange(X.shape[1])
    step = 1 + X.size // 500_000
    X, deviations = X[::step], deviations[::step]
    is_high = (compute_medians(X) < X).astype(np.float32)
    scores = np.abs((deviations - deviations.mean()) @ is_high) / (is_high.std(axis=0) + 1e-9)
    return np.asarray(np.sort((-scores).argsort()[:_MAX_FEATURES]))


def _fit_trees(X: Array, deviations: Array, folds: Array) -> tuple[dict[str, Any] | None, Array]:
    """Return the mean of cross-fitted gamma boosters and their (rows,) out-of-fold log scales.

    The trees are None if no number of rounds beats a constant.
    """
    import lightgbm

    params = {
        "objective": "gamma",
        "boost_from_average": False,
        "learning_rate": 0.12,
        "num_leaves": int(np.clip(len(X) // 200, 4, 16)),
        "min_data_in_leaf": 30,
        "feature_fraction": 0.6,
        "extra_trees": True,
        "max_bin": 63,
        "use_missing": False,
        "force_col_wise": True,
        "metric": "None",
        "num_threads": 1,
        "verbose": -1,
    }
    deviations, boosters = deviations / deviations.mean(), {}
    for fold in np.unique(folds):
        dataset = lightgbm.Dataset(X[folds != fold], deviations[folds != fold], params=params)
        boosters[fold] = lightgbm.Booster(params, dataset)

    def compute_gamma_loss(log_scales: Array) -> float:
        return float(np.mean(log_scales + deviations * np.exp(-log_scales)))

    logs, best_logs, best_rounds = np.zeros(len(X)), np.zeros(len(X)), 0
    for start in range(0, _MAX_ROUNDS, _EVALUATION_PERIOD):
        for fold, booster in boosters.items():
            completed = booster.current_iteration()
            for _ in range(_EVALUATION_PERIOD):
                booster.update()
            if booster.current_iteration() > completed:  # a round with no split adds no tree
                valid = folds == fold
                logs[valid] += booster.predict(X[valid], completed, raw_score=True, num_threads=1)
        if compute_gamma_loss(logs) >= compute_gamma_loss(best_logs):
            break
        best_logs, best_rounds = logs.copy(), start + _EVALUATION_PERIOD
    if not best_rounds:
        return None, best_logs
    trees = [
        tree._replace(value=tree.value / len(boosters))
        for booster in boosters.values()
        for tree in parse_trees(booster.model_to_string(num_iteration=best_rounds), 1)
    ]
    return packed.pack_trees(trees, np.zeros(1), X.shape[1]), best_logs
