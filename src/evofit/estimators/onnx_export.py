"""`to_onnx`: a single- or multi-output model as one graph from raw columns to predictions."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from evofit.ensemble.model import Model
from evofit.estimators.mixins import convert_coverage_to_levels, has_multiple_targets
from evofit.features.expressions import get_input_indices
from evofit.inspection.intervals import export_quantiles
from evofit.objectives.losses import Regression
from evofit.objectives.metrics import predict_class_indices
from evofit.onnx_export import Tensor, hstack, make_constant
from evofit.onnx_export.writing import OnnxExport
from evofit.preprocessing.neighbors import NeighborFeatures
from evofit.storage.files import PathLike
from evofit.tables.columns import CategoryColumn, DateColumn, NumberColumn
from evofit.tables.onnx_inputs import generate_sample_inputs, make_graph_inputs, make_sample_frame
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError

_ROW_STORING_LEARNERS = ("knn", "kernel")
_INEXACT_CAVEAT = (
    "This model is from an older evofit, whose predict rounds sums and approximates neighbor "
    "searches, while the file is exact. Refit the model for the two to agree."
)


class OnnxExportMixin:
    verbose: int

    def to_onnx(self, path: PathLike, *, coverage: float | None = None) -> None:
        """Write the whole model as one ONNX file, after checking that it predicts the same.

        The file has an input for each column in use, by its name: doubles with NaN if missing,
        strings with "" if missing, or dates as seconds since 1970. Its outputs are `prediction`
        and, for classes, `probabilities`. Unless `verbose` is 0, it names the columns whose
        training values the file holds. It needs the `onnx` extra.

        Args:
            path: the file to write.
            coverage: adds the outputs `lower` and `upper` of `predict_interval`, for a regressor.

        Example:
            >>> import onnxruntime
            >>> model.to_onnx("model.onnx")
            >>> session = onnxruntime.InferenceSession("model.onnx")
            >>> columns = {x.name: X[x.name].to_numpy(float)[:3] for x in session.get_inputs()}
            >>> session.run(["prediction"], columns)[0].shape
            (3,)
        """
        self._build_export(coverage).write(path, self.verbose)

    def _build_export(self, coverage: float | None = None) -> OnnxExport:
        check_is_fitted(self)
        return build_export(self, coverage)


class _Output(NamedTuple):
    """A graph output, and the Python model's values for the sample rows."""

    tensor: Tensor
    expected: Array


def build_export(estimator: Any, coverage: float | None = None) -> OnnxExport:
    is_multioutput = has_multiple_targets(estimator)
    singles = estimator.named_estimators_ if is_multioutput else {"": estimator}
    models = [single.model_ for single in singles.values()]
    columns = [column for model in models for column in model.encoder.columns]
    inputs = make_graph_inputs(columns)
    results = [model.export(inputs) for model in models]
    samples = generate_sample_inputs(columns, _get_background_numbers(models[0]))
    if exposure := models[0].exposure:  # it is never missing or negative
        samples[exposure.column.name] = np.abs(np.nan_to_num(samples[exposure.column.name], nan=1))
    frame = make_sample_frame(
        models[0].encoder.names, models[0].encoder.has_names, columns, samples
    )

    predictions, probabilities, bounds = {}, {}, {}
    metadata: dict[str, Any] = {"targets": list(singles)} if is_multioutput else {}
    for (name, single), result in zip(singles.items(), results, strict=True):
        objective, suffix = single.model_.objective, f"_{name}" if is_multioutput else ""
        if isinstance(objective, Regression):
            values = objective.export_decode(result.reshape(-1).astype(float))
            predictions[f"prediction{suffix}"] = _Output(values, single.predict(frame))
            if coverage is not None:
                expected = single.predict_interval(frame, coverage).T
                levels, predicted = convert_coverage_to_levels(coverage), result.reshape(-1)
                tensors = export_quantiles(single.model_, inputs, predicted.astype(float), levels)
                for side, tensor, bound in zip(("lower", "upper"), tensors, expected, strict=True):
                    bounds[f"{side}{suffix}"] = _Output(tensor, bound)
                metadata["coverage"] = float(np.squeeze(coverage))
        else:
            pair = _export_class_outputs(single, result.astype(float), frame)
            predictions[f"prediction{suffix}"], probabilities[f"probabilities{suffix}"] = pair
            metadata[f"classes{suffix}"] = labels = _convert_labels(objective.classes).tolist()
            if len(labels) == 2:
                metadata[f"positive_class{suffix}"] = labels[objective.positive_index]

    if coverage is not None and not bounds:
        raise EvofitError(f"coverage must be None for a classifier; got {coverage!r}.")
    predictions = _stack_predictions(predictions) if is_multioutput else predictions
    outputs = predictions | probabilities | bounds
    return OnnxExport(
        inputs,
        {name: output.tensor for name, output in outputs.items()},
        samples,
        {name: output.expected for name, output in outputs.items()},
        metadata,
        _INEXACT_CAVEAT if any(map(_has_inexact_predictor, models)) else "",
        key_columns=list(dict.fromkeys(name for x in models for name in _list_key_columns(x))),
        row_columns=list(dict.fromkeys(name for x in models for name in _list_row_columns(x))),
    )


def _export_class_outputs(
    classifier: Any, result: Tensor, frame: pd.DataFrame
) -> tuple[_Output, _Output]:
    """Return the outputs for the labels and for the probabilities."""
    labels, weights = _convert_labels(classifier.classes_), classifier.model_.decision_weights
    proba = _Output(result / result.sum(axis=1, keepdims=True), classifier.predict_proba(frame))
    choices = (proba.tensor if weights is None else proba.tensor * weights).argmax(axis=1)
    expected = labels[predict_class_indices(proba.expected, weights)]
    return _Output(make_constant(labels).take(choices, axis=0), expected), proba


def _convert_labels(classes: Array) -> Array:
    """Return the labels as strings, unless they are numbers or booleans."""
    if classes.dtype.kind in "biuf":
        return classes
    if classes.dtype == object and all(isinstance(label, int | float) for label in classes):
        return np.array(classes.tolist())
    return np.array(list(map(str, classes)), object)


def _stack_predictions(predictions: dict[str, _Output]) -> dict[str, _Output]:
    """Return one output for all targets, unless that would mix strings and numbers."""
    tensors, expected = zip(*predictions.values(), strict=True)
    if len({tensor.dtype == object for tensor in tensors}) > 1:
        return predictions
    joined = hstack([tensor.expand_dims(1) for tensor in tensors])
    return {"prediction": _Output(joined, np.column_stack(expected))}


def _get_background_numbers(model: Model) -> dict[str, Array]:
    """Return the background's numbers and days. Unlike random values, they hit lookup tables."""
    values: dict[str, Array] = {}
    starts = model.encoder.source_column_indices.searchsorted(range(len(model.encoder.columns)))
    for column, j in zip(model.encoder.columns, starts, strict=True):
        if model.background is not None and isinstance(column, DateColumn):
            values[column.name] = model.background[:, j].astype(float)
        elif model.background is not None and isinstance(column, NumberColumn):
            values[column.name] = model.background[:, j] * column.scale + column.shift
    return values


def _list_key_columns(model: Model) -> list[str]:
    """Return the columns, other than categories, by whose values generated features group rows."""
    keys = model.features.expressions.key_values if model.features.expressions else []
    indices = [index for key, _ in keys for index in get_input_indices(key)]
    columns = [model.encoder.columns[j] for j in model.encoder.source_column_indices[indices]]
    return [column.name for column in columns if not isinstance(column, CategoryColumn)]


def _list_row_columns(model: Model) -> list[str]:
    """Return the columns in use if some member predicts from stored training rows."""
    folds = [fold for member in model.members for fold in member.fold_models]
    steps = {step["step"] for fold in folds for step in fold["preparation"]["quantities"]}
    learners = {member.learner for member in model.members}
    if NeighborFeatures.STORED_NAME not in steps and learners.isdisjoint(_ROW_STORING_LEARNERS):
        return []
    sources = model.encoder.source_column_indices
    indices = model.used_feature_indices
    return [model.encoder.columns[j].name for j in sources[indices[indices < len(sources)]]]


def _has_inexact_predictor(model: Model) -> bool:
    fold_models = [member.fold_models[0] for member in model.members]
    transformers = [step for fold in fold_models for step in fold["preparation"]["quantities"]]
    return not all(
        x.get("exact", True) for x in transformers + [fold["learner"] for fold in fold_models]
    )
