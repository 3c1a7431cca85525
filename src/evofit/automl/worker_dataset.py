"""What every worker holds: the encoded table, and the features that candidates share."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from evofit.automl.constraints import Constraints
from evofit.automl.genome import CandidateConfig
from evofit.features.generator import FeatureBatch, Labels
from evofit.features.store import FeatureStore
from evofit.learners import FoldShape, Learner
from evofit.model_selection.temporal import (
    find_incomplete_cycles,
    find_series_keys,
    find_time_feature,
    find_time_index_features,
)
from evofit.model_selection.validation import ValidationPlan
from evofit.objectives.losses import Objective, Pinball, Regression, SquaredError
from evofit.preprocessing.base import TrainingRows
from evofit.preprocessing.detrending import Detrender
from evofit.preprocessing.preprocessor import MAX_ONE_HOT_LEVELS
from evofit.tables.encoded import FeatureKind, FeatureSpec
from evofit.utils.arrays import Array, make_rng
from evofit.utils.memory import raise_malloc_thresholds

_TREND_SEED_LABEL = "trend"
_SHORTEST_MONTH_DAYS = 28


class Job(Protocol):
    """Work that runs in a worker: one fold of a candidate, or one round of the feature search."""

    def run(self, data: WorkerDataset, /) -> Any: ...


@dataclass
class WorkerDataset:
    """It is sent to each worker once, and called there with jobs.

    Attributes:
        y: (rows,) on the objective's scale.
        weights: `sample_weights` times those of the loss. Both have mean 1.
        text_projections: for each of `rows.text_matrices`, the matrix that makes its components.
    """

    rows: FeatureBatch
    feature_specs: list[FeatureSpec]
    y: Array
    weights: Array
    sample_weights: Array
    objective: Objective
    plan: ValidationPlan
    learners: dict[str, Learner]
    text_projections: list[Array] = field(default_factory=list, kw_only=True)
    constraints: Constraints = field(default_factory=Constraints, kw_only=True)

    @cached_property
    def feature_store(self) -> FeatureStore:
        return FeatureStore(self.rows, self.feature_specs, self.plan, self.text_projections)

    @cached_property
    def input_cache(self) -> dict[Hashable, Any]:
        """Preprocessed splits, least recently used first; see `fold_inputs.py`."""
        return {}

    @cached_property
    def shape(self) -> FoldShape:
        train, valid = self.plan.get_fold_indices(self.plan.fold_count - 1)
        objective, specs, texts = self.objective, self.feature_specs, self.rows.text_matrices
        level_counts = [spec.level_count for spec in specs if spec.level_count]
        text_count = self.feature_store.count_text_features(objective.output_count)
        sample = self.rows.values[:: 1 + len(self.y) // 200]
        skewness = self._compute_target_skewness()
        trend_kinds = {
            "additive": objective.link == "identity",
            "multiplicative": objective.link == "log" or skewness is not None,
        }
        has_trend = isinstance(objective, Regression) and self._time_feature is not None
        if has_trend and self.constraints:
            has_trend = self.constraints.allows_trend([self._time_feature, *self._series_keys])
        return FoldShape(
            row_count=len(train),
            validation_row_count=len(valid),
            numeric_count=sum(x.kind != FeatureKind.UNUSED for x in specs)
            - len(level_counts)
            + text_count,
            categorical_count=len(level_counts),
            one_hot_count=sum(min(count - 1, MAX_ONE_HOT_LEVELS) for count in level_counts),
            n_classes=objective.n_classes,
            target_skewness=None if self.constraints.is_additive else skewness,
            is_monotonic=bool(self.constraints.signs),
            continuous_count=int((sample % 1 > 0).any(axis=0).sum()),
            is_temporal=self.plan.is_temporal,
            has_identity_link=objective.link == "identity",
            irls_iterations=objective.irls_iterations if isinstance(objective, Regression) else 1,
            ngram_count=sum(text.matrix.shape[1] for text in texts),
            text_entries_per_row=sum(text.matrix.size for text in texts) / len(self.y),
            trend_kinds=tuple(kind for kind, fits in trend_kinds.items() if fits and has_trend),
        )

    def _compute_target_skewness(self) -> float | None:
        """Return None unless the target is non-negative and the loss allows transforming it."""
        loss = self.objective
        if not (
            isinstance(loss, Pinball) or (isinstance(loss, SquaredError) and not loss.log_scale)
        ):
            return None
        if self.y.min() < -loss.center / loss.scale - 1e-9:
            return None
        y = loss.make_target_matrix(self.y[~self.plan.holdout_mask]).astype(float)
        return float(np.mean(((y - y.mean()) / (y.std() or 1)) ** 3))

    def get_labels(self, rows: Array) -> Labels:
        targets = self.objective.make_target_matrix(self.y[rows])
        return Labels(rows, targets, self.weights[rows], self.plan.make_inner_folds(rows))

    @cached_property
    def time_index_features(self) -> set[int]:
        if not self.plan.is_temporal:
            return set()
        return find_time_index_features(self.rows.values, self.feature_specs, self.plan)

    @cached_property
    def _time_feature(self) -> int | None:
        is_temporal = self.plan.is_temporal
        return find_time_feature(self.rows.values, self.feature_specs) if is_temporal else None

    @cached_property
    def has_long_periods(self) -> bool:
        """Whether the dates are months or more apart, so that each averages out a day's noise."""
        time = self._time_feature
        if time is None or self.feature_specs[time].kind != FeatureKind.INSTANT:
            return False
        steps = np.diff(np.unique(self.rows.values[:, time]))
        return bool(np.nanmedian(steps) >= _SHORTEST_MONTH_DAYS)

    @cached_property
    def _incomplete_cycles(self) -> set[int]:
        values, specs = self.rows.values, self.feature_specs
        return find_incomplete_cycles(values, specs, self.time_index_features)

    @cached_property
    def _series_keys(self) -> list[int]:
        """With groups, new rows are of other series, whose levels cannot be learned."""
        if self.plan.time_ranks is None or self.plan.is_grouped:
            return []
        return find_series_keys(self.rows.values, self.feature_specs, self.plan.time_ranks) or []

    @cached_property
    def _detrenders(self) -> dict[tuple[str, int], Detrender | None]:
        return {}

    def fit_detrender(self, kind: str | None, train: Array) -> Detrender | None:
        """Return the trend of the rows `train`, which all candidates share; None for "none"."""
        objective, time = self.objective, self._time_feature
        if kind is None or kind == "none" or time is None or not isinstance(objective, Regression):
            return None
        if (key := (kind, hash(train.tobytes()))) not in self._detrenders:
            _, targets, weights, inner_folds = self.get_labels(train)
            specs = self.get_feature_specs(exclude_time_index=True)
            specs[time] = self.feature_specs[time]
            rng = make_rng(self.plan.seed, _TREND_SEED_LABEL, len(train))
            rows = TrainingRows(self.rows.values[train], specs, targets, weights, inner_folds, rng)
            origin = -objective.center / objective.scale if kind == "multiplicative" else None
            self._detrenders[key] = Detrender.fit(rows, time, self._series_keys, origin)
        return self._detrenders[key]

    def get_feature_specs(
        self, *, exclude_time_index: bool, keep_kind: str = ""
    ) -> list[FeatureSpec]:
        """`exclude_time_index` marks those features as unused, unless their kind is `keep_kind`."""
        specs = list(self.feature_specs)
        hidden = self.time_index_features if exclude_time_index else set()
        for index in hidden | self._incomplete_cycles:
            if specs[index].kind != keep_kind:
                specs[index] = specs[index]._replace(kind=FeatureKind.UNUSED)
        return specs

    def get_candidate_shape(self, config: CandidateConfig) -> FoldShape:
        return self.shape._replace(numeric_count=self.shape.numeric_count + len(config.features))

    def __call__(self, job: Job) -> Any:
        raise_malloc_thresholds()
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return job.run(self)
