"""An ensemble member: the models of one candidate on several folds, and their average.

A stored fold model has a preprocessor, a learner's state, and optionally a linear offset ("line"),
a target transform and a trend. Workers import this, so it loads neither pandas nor scikit-learn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evofit.features.generator import FeatureBatch
from evofit.learners import Learner, get_builtin_learners
from evofit.learners.base import SparseRows
from evofit.learners.custom import CustomLearner, deserialize_estimators, serialize_estimators
from evofit.learners.target_transform import TargetTransform
from evofit.objectives.links import EPSILON, apply_temperature, softmax
from evofit.onnx_export import Tensor, hstack
from evofit.preprocessing.detrending import Detrender
from evofit.preprocessing.preprocessor import Preprocessor
from evofit.preprocessing.projection import Projection
from evofit.utils.arrays import Array
from evofit.utils.serialization import deserialize_fields, serialize_fields, stored_as

type BatchPredictor = Callable[[FeatureBatch], Array]


def make_fold_predictor(learner: Learner, fold_model: dict[str, Any]) -> BatchPredictor:
    """Return a function from a batch to (rows, outputs) predictions on the objective's scale."""
    preprocessor = fold_model["preparation"] and Preprocessor.from_data(fold_model["preparation"])
    transform = fold_model["target"] and TargetTransform.from_data(fold_model["target"])
    offset = fold_model.get("line") and Projection.from_data(fold_model["line"])
    trend = fold_model.get("trend") and Detrender.from_data(fold_model["trend"])
    predict = learner.make_predictor(fold_model["learner"])

    def predict_batch(batch: FeatureBatch) -> Array:
        X: Any = preprocessor.transform(batch.values) if preprocessor else batch.frame
        predicted = predict(SparseRows(X, batch) if learner.input_kind == "sparse" else X)
        if offset:
            predicted = offset.transform(X) + predicted
        predicted = transform.inverse_transform(predicted) if transform else predicted
        if trend:
            predicted = trend.restore_trend(trend.compute_effect(batch.values), predicted)
        return np.asarray(predicted)

    return predict_batch


def export_fold_model(learner: Learner, fold_model: dict[str, Any], values: Tensor) -> Tensor:
    preprocessor = fold_model["preparation"] and Preprocessor.from_data(fold_model["preparation"])
    X = preprocessor.export(values) if preprocessor else values
    predicted = learner.export(fold_model["learner"], X)
    if fold_model.get("line"):
        predicted = Projection.from_data(fold_model["line"]).export(X) + predicted
    transform = fold_model["target"] and TargetTransform.from_data(fold_model["target"])
    predicted = transform.export_inverse_transform(predicted) if transform else predicted
    trend = fold_model.get("trend") and Detrender.from_data(fold_model["trend"])
    return trend.export_restore_trend(values, predicted) if trend else predicted


@dataclass
class BaggedModel:
    """The mean of fold models, each with its own temperature scaling.

    Attributes:
        log_space: use the geometric mean. It is as confident as the single models, on whose log
            probabilities the stack was fitted.
        feature_indices: which of the ensemble's generated features this member reads.
    """

    learner: str = field(metadata=stored_as("learner"))
    fold_models: list[dict[str, Any]] = field(metadata=stored_as("models"))
    inverse_temperatures: list[float] = field(metadata=stored_as("inverse_temperatures"))
    log_space: bool = field(default=False, metadata=stored_as("in_logs"))
    feature_indices: Sequence[int] = field(default=(), metadata=stored_as("features"))

    @property
    def is_custom(self) -> bool:
        return "estimator" in self.fold_models[0]["learner"]

    def get_learner(self) -> Learner:
        if self.is_custom:
            return CustomLearner(self.fold_models[0]["learner"]["estimator"], name=self.learner)
        return get_builtin_learners()[self.learner]

    def make_predictor(self) -> BatchPredictor:
        learner = self.get_learner()
        predictors = [make_fold_predictor(learner, model) for model in self.fold_models]
        folds = list(zip(predictors, self.inverse_temperatures, strict=True))

        def predict_mean(batch: FeatureBatch) -> Array:
            if self.log_space:
                logs = [factor * np.log(predict(batch) + EPSILON) for predict, factor in folds]
                return softmax(np.mean(logs, axis=0))
            scaled = [apply_temperature(predict(batch), factor) for predict, factor in folds]
            return np.asarray(np.mean(scaled, axis=0))

        return predict_mean

    def export(self, values: Tensor, output_count: int) -> Tensor:
        outputs = [export_fold_model(self.get_learner(), m, values) for m in self.fold_models]
        folds = hstack(outputs, np.float32).reshape(0, len(outputs), output_count)
        if output_count == 1:
            return folds.mean(axis=1)
        logs = np.array(self.inverse_temperatures, np.float32)[:, None] * (folds + EPSILON).log()
        return logs.mean(axis=1).softmax() if self.log_space else logs.softmax().mean(axis=1)

    def to_data(self) -> dict[str, Any]:
        return serialize_fields(self) | {"models": serialize_estimators(self.fold_models)}

    @classmethod
    def from_data(cls, data: dict[str, Any], trusted: Sequence[str]) -> BaggedModel:
        fold_models = deserialize_estimators(data["models"], trusted)
        return deserialize_fields(cls, data | {"models": fold_models})
