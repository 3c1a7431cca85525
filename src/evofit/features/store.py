"""Generated features of the training table, computed per fold and cached across candidates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from evofit.features.expressions import Expression
from evofit.features.generator import FeatureBatch, Labels
from evofit.features.text.generator import TextFeatures, count_text_features, transform_text_fold
from evofit.features.union import FeatureUnion
from evofit.model_selection.validation import Split, ValidationPlan
from evofit.tables.encoded import FeatureSpec
from evofit.utils.arrays import Array

if TYPE_CHECKING:
    from evofit.features.group_aggregates import GroupAggregator

type LabelsFactory = Callable[[Array], Labels]

_MAX_CACHED_VALUES = 3e7


@dataclass
class FeatureStore:
    batch: FeatureBatch
    feature_specs: list[FeatureSpec]
    plan: ValidationPlan
    text_projections: list[Array]
    _text_cache: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    @cached_property
    def aggregator(self) -> GroupAggregator:
        from evofit.features.group_aggregates import GroupAggregator  # it imports pandas

        inner_folds = self.plan.make_inner_folds(np.arange(len(self.batch)))
        return GroupAggregator(self.batch.values, self.feature_specs, inner_folds)

    def count_text_features(self, output_count: int) -> int:
        return count_text_features(self.text_projections, output_count)

    def transform_fold(
        self,
        expressions: Sequence[Expression],
        get_labels: LabelsFactory,
        split: Split,
        dense_text: bool,
    ) -> list[tuple[Array, Array]]:
        """Return each generator's (training, validation) features, in `FeatureUnion`'s order."""
        pairs, dense_text = [], dense_text and bool(self.text_projections)
        labels = get_labels(split.train) if expressions or dense_text else None
        if labels and expressions:
            pairs.append(self.aggregator.transform_fold(expressions, labels, split.valid))
        if labels and dense_text:
            key = hash((split.train.tobytes(), split.valid.tobytes()))
            pair = self._text_cache.get(key) or transform_text_fold(
                self.batch.text_matrices, self.text_projections, labels, split.valid
            )
            if len(self._text_cache) * pair[0].size < _MAX_CACHED_VALUES:
                self._text_cache[key] = pair
            pairs.append(pair)
        return pairs

    def fit(
        self,
        expressions: Sequence[Expression],
        get_labels: LabelsFactory,
        text: TextFeatures | None,
    ) -> FeatureUnion:
        """Fit the generators to all rows."""
        if not (expressions or text):
            return FeatureUnion()
        labels = get_labels(np.arange(len(self.batch)))
        with np.errstate(all="ignore"):
            fitted = self.aggregator.fit(expressions, labels) if expressions else None
        return FeatureUnion(
            fitted, text and text.fit_target_scores(self.batch.text_matrices, labels)
        )
