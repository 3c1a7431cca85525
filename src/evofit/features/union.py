"""All fitted feature generators of a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from evofit.features.expression_features import ExpressionFeatures
from evofit.features.generator import FeatureBatch, FeatureGenerator
from evofit.features.text.generator import TextFeatures
from evofit.onnx_export import NotExportableError, Tensor, hstack
from evofit.tables.encoded import EncodedTable
from evofit.utils.arrays import Array

if TYPE_CHECKING:
    import pandas as pd

    from evofit.tables.encoder import TableEncoder

type Selection = tuple[int, ...]  # indices of the expressions that one candidate takes


@dataclass(frozen=True)
class FeatureUnion:
    expressions: ExpressionFeatures | None = None
    text: TextFeatures | None = None

    @property
    def input_indices(self) -> Array:
        """The columns of the encoded table that the generators read."""
        return self.expressions.input_indices if self.expressions else np.empty(0, np.intp)

    def make_batch(
        self, table: EncodedTable, frame: pd.DataFrame | None, dtype: str
    ) -> FeatureBatch:
        matrices = self.text.vectorize(table.texts) if self.text else ()
        return FeatureBatch(table.values.astype(dtype, copy=False), frame, matrices)

    def transform(
        self, batch: FeatureBatch, selections: Iterable[Selection]
    ) -> dict[Selection, FeatureBatch]:
        """Return `batch` with the generated features appended, for each distinct selection."""
        generators: list[FeatureGenerator] = [x for x in (self.expressions, self.text) if x]
        outputs = [(generator, generator.generate_features(batch)) for generator in generators]
        return {
            selection: batch.append_features(*(g.select_features(x, selection) for g, x in outputs))
            for selection in set(selections)
        }

    def export(
        self, values: Tensor, selections: Iterable[Selection], encoder: TableEncoder
    ) -> dict[Selection, Tensor]:
        if self.text:
            name = encoder.columns[encoder.text_column_indices[0]].name
            raise NotExportableError.from_component(f"The text features of column {name!r}")
        features, tensors = self.expressions and self.expressions.export(values), {}
        for selection in selections:
            selected = [features.take(selection, axis=1)] if features and selection else []
            tensors[selection] = hstack([values, *selected], values.dtype)
        return tensors

    def to_data(self) -> dict[str, Any]:
        generators = {"bred": self.expressions, "text": self.text}
        return {key: generator and generator.to_data() for key, generator in generators.items()}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        expressions = data.get("bred") and ExpressionFeatures.from_data(data["bred"])
        return cls(expressions, data.get("text") and TextFeatures.from_data(data["text"]))
