"""The `Transformer` interface: fitted on a fold's training rows, and stored as plain data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, cast

import numpy as np

from evofit.model_selection.validation import InnerFolds
from evofit.onnx_export import NotExportableError, Tensor
from evofit.tables.encoded import FeatureSpec
from evofit.utils.arrays import Array, Rng, make_rng, sample_indices
from evofit.utils.serialization import deserialize_fields, serialize_fields

_STATISTICS_ROW_COUNT = 10_000
_CLASS_CODES_SEED_LABEL = "class codes"


@dataclass
class TrainingRows:
    """`X` has shape (rows, len(feature_specs)), and `targets` (rows, outputs)."""

    X: Array
    feature_specs: list[FeatureSpec]
    targets: Array
    weights: Array
    inner_folds: InnerFolds
    rng: Rng

    @cached_property
    def level_counts(self) -> Array:
        return np.array([spec.level_count for spec in self.feature_specs], np.intp)

    @cached_property
    def sample_rows(self) -> Array:
        """Indices of a sample that is large enough for medians and correlations."""
        return sample_indices(len(self.X), _STATISTICS_ROW_COUNT, self.rng)


def compress_targets(targets: Array, max_columns: int) -> Array:
    """Reduce one-hot targets to at most `max_columns` columns by a random orthogonal projection."""
    class_count = targets.shape[1]
    if class_count == 2:
        return targets[:, 1:]
    if class_count <= max_columns:
        return targets
    directions = make_rng(0, _CLASS_CODES_SEED_LABEL).normal(size=(class_count, max_columns))
    return np.asarray(targets @ np.linalg.qr(directions)[0].astype(np.float32))


@dataclass
class Transformer(ABC):
    """Its input is the encoded table, or else the float32 outputs of the preceding transformers."""

    STORED_NAME: ClassVar[str]
    reads_encoded_table: ClassVar[bool] = True
    _registry: ClassVar[dict[str, type[Transformer]]] = {}

    def __init_subclass__(cls) -> None:
        cls._registry[cls.STORED_NAME] = cls

    @abstractmethod
    def transform(self, X: Array) -> Array:
        """Return the features, shape (rows, features), of rows that it was not fitted on."""

    def export(self, X: Tensor) -> Tensor:
        """Return `transform` in ONNX. Trees split on the result, so it must round identically."""
        raise NotExportableError.from_component(f"The transformer {type(self).__name__}")

    @property
    def input_indices(self) -> Array:
        """The columns of the encoded table that it reads."""
        return np.asarray(vars(self)["column_indices"])

    def to_data(self) -> dict[str, Any]:
        return {"step": self.STORED_NAME} | serialize_fields(self)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        stored_fields = {key: value for key, value in data.items() if key != "step"}
        return cast(Self, deserialize_fields(cls._registry[data["step"]], stored_fields))
