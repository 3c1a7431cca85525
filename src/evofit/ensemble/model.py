"""The fitted ensemble for one target. It holds only what prediction needs."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from evofit.ensemble.bagging import BaggedModel, BatchPredictor
from evofit.ensemble.conformal import ConformalIntervals
from evofit.ensemble.exposure import Exposure, check_exposures
from evofit.ensemble.meta_learner import MetaLearner
from evofit.ensemble.naive import NaiveForecaster
from evofit.ensemble.unknown_levels import UnknownLevelMarginalizer
from evofit.features.union import FeatureUnion
from evofit.objectives.losses import Classification, Objective, Regression
from evofit.objectives.metrics import predict_class_indices
from evofit.onnx_export import Tensor, hstack
from evofit.preprocessing.detrending import Detrender
from evofit.preprocessing.preprocessor import Preprocessor
from evofit.tables.encoded import EncodedTable
from evofit.tables.encoder import TableEncoder
from evofit.tables.frames import FileTable, get_parse_options, to_frame
from evofit.utils.arrays import Array
from evofit.utils.concurrency import limit_blas_threads, short_call_mutex
from evofit.utils.errors import EvofitError, check_fraction
from evofit.utils.memory import raise_malloc_thresholds
from evofit.utils.serialization import check_integrity, deserialize_fields, serialize_fields

_CELLS_PER_CHUNK = 200_000
_MAX_SERIALIZED_ROWS = 16  # calls with more rows spend enough time outside the GIL to overlap


class EncodedRows(NamedTuple):
    """A model's input. `frame` has the original cells if a member reads them, and else is None."""

    table: EncodedTable
    frame: pd.DataFrame | None = None

    def select_rows(self, indices: Array | slice) -> EncodedRows:
        frame = None if self.frame is None else self.frame.iloc[indices]
        return EncodedRows(self.table[indices], frame)


@dataclass(kw_only=True)
class CachedTable(FileTable):
    """The user's rows with their encoding, which every model with this `encoder` reuses."""

    encoder: TableEncoder
    table: EncodedTable

    @classmethod
    def from_rows(cls, X: Any, encoder: TableEncoder, caller_name: str) -> CachedTable:
        if isinstance(X, cls) and X.encoder is encoder:
            return X
        frame, options = to_frame(X), get_parse_options(X)
        table = encoder.transform(frame, caller_name, options)
        return cls(frame, options, encoder=encoder, table=table)


@dataclass
class Model:
    """Encoder, generated features, members and meta-learner, applied in that order.

    Attributes:
        dtype: the precision in which the members were trained.
        decision_weights: (classes,) factors on the probabilities before the argmax, or None.
        background: (rows, features) synthetic encoded rows, the reference for explanations.
        exposure: if set, the members predict rates, which it converts to `objective`'s totals.
        naive: the baseline of `evaluate`, where a series repeats over time.
    """

    encoder: TableEncoder
    dtype: str
    objective: Objective
    unknown_levels: UnknownLevelMarginalizer
    members: list[BaggedModel]
    meta_learner: MetaLearner
    decision_weights: Array | None
    features: FeatureUnion = field(default_factory=FeatureUnion)
    intervals: ConformalIntervals | None = field(default=None, kw_only=True)
    background: Array | None = field(default=None, kw_only=True)
    exposure: Exposure | None = field(default=None, kw_only=True)
    naive: NaiveForecaster | None = field(default=None, kw_only=True)

    @cached_property
    def _predictors(self) -> list[BatchPredictor]:
        return [member.make_predictor() for member in self.members]

    @cached_property
    def reads_frame(self) -> bool:
        return any(member.fold_models[0]["preparation"] is None for member in self.members)

    @cached_property
    def _is_builtin(self) -> bool:
        """A custom estimator may block indefinitely, so it must not run under the shared mutex."""
        return not any(member.is_custom for member in self.members)

    @cached_property
    def used_feature_indices(self) -> Array:
        """The encoded features that some member reads. Generated features are numbered after."""
        models = [model for member in self.members for model in member.fold_models]
        steps = ("preparation", Preprocessor.from_data), ("trend", Detrender.from_data)
        indices = [load(x[key]).input_indices for x in models for key, load in steps if x.get(key)]
        if any(member.get_learner().input_kind == "sparse" for member in self.members):
            indices.append(np.flatnonzero(self.encoder.level_counts))  # it reads every category
        if self.exposure:
            indices.append(np.array([self.exposure.feature_index]))
        return np.unique(np.concatenate([self.features.input_indices, *indices]))

    @property
    def threshold(self) -> float | None:
        return self.objective.get_threshold(self.decision_weights)

    def set_threshold(self, threshold: float) -> None:
        if (class_count := self.objective.n_classes) != 2:
            raise EvofitError(f"threshold requires two classes; this model has {class_count}.")
        check_fraction("threshold", threshold)
        assert isinstance(self.objective, Classification)
        self.decision_weights = self.objective.make_decision_weights(threshold)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_predictors"}

    def map_targets[T](
        self, function: Callable[[Model, Any], T], X: Any, combine: Callable[[dict[str, T]], Any]
    ) -> T:
        """Return `function(self, X)`. Only a `MultiOutputModel` has results to `combine`."""
        return function(self, X)

    def predict(self, X: Any, thread_count: int, caller_name: str = "the model") -> Array:
        """Return (rows,) values in the target's units, or class labels."""
        outputs = self.predict_outputs(X, thread_count, caller_name)
        return self.decide(outputs) if self.objective.n_classes else outputs[:, 0]

    def decide(self, probabilities: Array) -> Array:
        """Return (rows,) class labels from (rows, classes) probabilities."""
        assert isinstance(self.objective, Classification)
        indices = predict_class_indices(probabilities, self.decision_weights)
        return np.asarray(self.objective.classes[indices])

    def predict_outputs(self, X: Any, thread_count: int, caller_name: str = "the model") -> Array:
        """Return (rows, 1) values in the target's units, or (rows, classes) probabilities."""
        X = X if isinstance(X, FileTable) else to_frame(X)
        is_serialized = len(X) <= _MAX_SERIALIZED_ROWS and self._is_builtin
        with short_call_mutex.lock if is_serialized else nullcontext():
            rows = self.encode_table(X, caller_name)
            return self.decode_outputs(self.predict_encoded(rows, thread_count))

    def encode_table(self, X: Any, caller_name: str = "the model") -> EncodedRows:
        cached = CachedTable.from_rows(X, self.encoder, caller_name)
        if exposure := self.exposure:
            check_exposures(exposure.get_exposures(cached.table.values), exposure.column.name)
        if not self.reads_frame:
            return EncodedRows(cached.table)
        frame = self.encoder.select_columns(cached.frame, caller_name, cached.options)
        return EncodedRows(cached.table, frame)

    def decode_outputs(self, predicted: Array) -> Array:
        """Convert `predict_encoded`'s result to the target's units or normalized probabilities."""
        if isinstance(self.objective, Regression):
            return self.objective.decode(predicted)
        probabilities = predicted.astype(float)
        return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))

    def predict_encoded(self, rows: EncodedRows, thread_count: int) -> Array:
        """Return (rows, outputs) predictions on the objective's scale."""
        predictors = self._predictors  # built once here, not in each thread
        row_count, feature_count = rows.table.values.shape
        if not row_count:
            return np.empty((0, self.objective.output_count))
        # Rounding depends on the batch size, so that must not depend on `thread_count`.
        size = max(256, min(_CELLS_PER_CHUNK // max(feature_count, 25), row_count // 8))

        def predict_chunk(start: int) -> Array:
            return self._predict_batch(predictors, rows.select_rows(slice(start, start + size)))

        raise_malloc_thresholds()
        with limit_blas_threads():
            if row_count <= size:
                return self._predict_batch(predictors, rows)
            with ThreadPoolExecutor(thread_count) as pool:
                return np.vstack(list(pool.map(predict_chunk, range(0, row_count, size))))

    def _predict_batch(self, predictors: list[BatchPredictor], rows: EncodedRows) -> Array:
        batch = self.features.make_batch(rows.table, rows.frame, self.dtype)
        if exposure := self.exposure:
            batch.values, batch.frame = exposure.mask_inputs(batch.values, batch.frame)
        selections = [tuple(member.feature_indices) for member in self.members]

        def predict_values(values: Array, row_indices: Array | slice) -> Array:
            variant = batch[row_indices]
            variant.values = values
            inputs = self.features.transform(variant, selections)
            pairs = zip(predictors, selections, strict=True)
            outputs = np.array([predict(inputs[selection]) for predict, selection in pairs])
            shape = len(predictors), len(values), self.objective.output_count
            return self.meta_learner(outputs.reshape(shape))

        return self.apply_exposure(
            self.unknown_levels.predict_marginal(batch.values, predict_values), rows.table.values
        )

    def apply_exposure(self, predicted: Array, values: Array) -> Array:
        """Convert the members' (rows, outputs) predictions for the encoded `values` to totals."""
        if self.exposure is None:
            return predicted
        return self.exposure.scale_rates(predicted, self.exposure.get_exposures(values))

    def export(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return `predict_encoded` as an ONNX tensor, from one input tensor per column."""
        output_count = self.objective.output_count
        selections = [tuple(member.feature_indices) for member in self.members]

        def export_values(values: Tensor) -> Tensor:
            features = self.features.export(values, selections, self.encoder)
            if not self.members:
                baseline = self.meta_learner(np.empty((0, 1, output_count)))
                return values.take([0], axis=1).isnan() * np.zeros(output_count) + baseline
            pairs = zip(self.members, selections, strict=True)
            outputs = [member.export(features[each], output_count) for member, each in pairs]
            return self.meta_learner.export(hstack(outputs).reshape(0, len(outputs), output_count))

        exposure, feature_count = self.exposure, len(self.encoder.feature_specs)
        values = self.encoder.export(exposure.export_mask(inputs) if exposure else inputs)
        outputs = self.unknown_levels.export(
            values.astype(self.dtype), feature_count, export_values
        )
        return exposure.export_totals(outputs, inputs) if exposure else outputs

    def to_data(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder.to_data(),
            "dtype": self.dtype,
            "intervals": self.intervals and self.intervals.to_data(),
            "background": self.background,
            "naive": self.naive and serialize_fields(self.naive),
            "task": self.objective.to_data(),
            "unknown_levels": serialize_fields(self.unknown_levels),
            "parts": [member.to_data() for member in self.members],
            "combiner": serialize_fields(self.meta_learner),
            "decision_weights": self.decision_weights,
            "exposure": self.exposure and self.exposure.to_data(),
            **self.features.to_data(),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any], trusted: Sequence[str]) -> Model:
        shape = data["combiner"]["weights"].shape
        check_integrity(shape == (len(data["parts"]),), "its members and their weights disagree")
        return cls(
            encoder := TableEncoder.from_data(data["encoder"]),
            data["dtype"],
            Objective.from_data(data["task"]),
            deserialize_fields(UnknownLevelMarginalizer, data["unknown_levels"]),
            [BaggedModel.from_data(member, trusted) for member in data["parts"]],
            deserialize_fields(MetaLearner, data["combiner"]),
            data["decision_weights"],
            FeatureUnion.from_data(data),
            intervals=data.get("intervals") and ConformalIntervals.from_data(data["intervals"]),
            background=data.get("background"),
            exposure=data.get("exposure") and Exposure.from_data(data["exposure"], encoder),
            naive=data.get("naive") and deserialize_fields(NaiveForecaster, data["naive"]),
        )
