"""One encoding and one validation plan for all targets, and each target's view of them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from evofit.automl.dataset import Dataset
from evofit.automl.multioutput.targets import TARGET_IDENTITIES_KEY, Target
from evofit.automl.prepared_dataset import PreparedDataset
from evofit.model_selection.identifier_screening import ScreeningTarget
from evofit.model_selection.sampling import SamplingPlan, plan_sampling
from evofit.model_selection.splits import MIN_ROWS_FOR_HOLDOUT, sample_oof_indices
from evofit.model_selection.validation import ValidationPlan
from evofit.objectives.losses import Objective
from evofit.objectives.metrics import Metric
from evofit.utils.arrays import Array

_MIN_HOLDOUT_FRACTION = 0.1  # of a target's validation rows; the plan aims for 0.2
_MIN_SAMPLED_ROWS = 1000  # a target with fewer rows in the shared sample draws its own


@dataclass(frozen=True)
class MultiOutputDataset(Dataset):
    """Represents all targets while rows, duplicates and folds are decided.

    `raw_y` numbers the combinations of their values, and a row's stratum is its rarest class.
    """

    targets: list[Target]
    metric_name: str
    strata: Array

    @classmethod
    def from_targets(cls, targets: list[Target], metric_name: str) -> MultiOutputDataset:
        datasets, row_count = [x.dataset for x in targets], len(targets[0].dataset.frame)
        codes, is_usable = np.zeros(row_count, np.int64), np.zeros(row_count, bool)
        for dataset in datasets:
            values = pd.factorize(dataset.raw_y, use_na_sentinel=False)[0]
            codes = pd.factorize(codes * row_count + values)[0]
            is_usable[dataset.usable_rows] = True
        y, rows = codes.astype(float), np.flatnonzero(is_usable)
        base = replace(datasets[0], classes=np.empty(0), raw_y=y, usable_rows=rows)
        strata = _find_rarest_classes(datasets)
        return cls(**vars(base), targets=targets, metric_name=metric_name, strata=strata)

    def list_target_datasets(self) -> list[Dataset]:
        return [target.dataset for target in self.targets]

    def get_strata(self, rows: Array) -> Array:
        return np.asarray(self.strata[rows])

    def make_screening_targets(self, rows: Array) -> list[ScreeningTarget]:
        return [x for target in self.targets for x in target.dataset.make_screening_targets(rows)]

    def compute_identity(self) -> dict[str, Any]:
        by_name = {target.name: target.dataset.compute_identity() for target in self.targets}
        own = {"targets": list(by_name), TARGET_IDENTITIES_KEY: by_name}
        return own | {"targets' metric": self.metric_name} | super().compute_identity()

    def plan_sampling(self, time_limit: float | None, core_count: float) -> SamplingPlan:
        """The table is encoded once, but the time for candidates is divided among the outputs."""
        output_count = sum(max(len(target.dataset.classes) - 1, 1) for target in self.targets)
        strata = self.get_strata(self.usable_rows)
        is_common = (strata > strata.min()).astype(int)
        return plan_sampling(self.frame, is_common, time_limit, core_count / output_count**0.7)

    def detect_drift(
        self, rows: Array, X: Array, times: Array, objective: Objective, seed: int
    ) -> bool:
        """Test whether any target drifts."""
        for dataset in (target.dataset for target in self.targets):
            if len(own := find_labeled_indices(dataset, rows)):
                loss = dataset.make_objective(rows[own], Metric.resolve(None, len(dataset.classes)))
                if dataset.detect_drift(rows[own], X[own], times[own], loss, seed):
                    return True
        return False


def find_labeled_indices(dataset: Dataset, rows: Array) -> Array:
    """Return the indices into `rows` of those that have the dataset's target."""
    return np.flatnonzero(np.isin(rows, dataset.usable_rows))


def _find_rarest_classes(datasets: list[Dataset]) -> Array:
    """Return each row's rarest class over all targets, numbered from the rarest, 0."""
    row_count, offset = len(datasets[0].frame), 0
    min_counts, classes = np.full(row_count, row_count + 1), np.zeros(row_count, np.intp)
    for dataset in (dataset for dataset in datasets if len(dataset.classes)):
        rows = dataset.usable_rows
        labels = dataset.raw_y[rows]
        counts = np.bincount(labels)[labels]
        is_rarer = counts < min_counts[rows]
        min_counts[rows[is_rarer]] = counts[is_rarer]
        classes[rows[is_rarer]] = offset + labels[is_rarer]
        offset += len(dataset.classes)
    return np.unique(min_counts * (offset + 1) + classes, return_inverse=True)[1]


@dataclass
class RestrictedPlan(ValidationPlan):
    """The folds and the holdout of `parent`, restricted to its rows at `indices`."""

    parent: ValidationPlan = field(kw_only=True)
    indices: Array = field(kw_only=True)

    @classmethod
    def from_parent(cls, parent: ValidationPlan, indices: Array, strata: Array) -> RestrictedPlan:
        per_row = parent.group_ids, parent.time_ranks
        groups, times = (values if values is None else values[indices] for values in per_row)
        shape = parent.is_grouped, times, parent.partition_count, parent.fold_count
        plan = cls(parent.seed, strata, groups, *shape, parent=parent, indices=indices)
        plan.oof_indices = sample_oof_indices(plan, plan.list_validation_rows())
        has_holdout = len(plan.oof_indices) >= MIN_ROWS_FOR_HOLDOUT
        plan.holdout_mask = parent.holdout_mask[indices] & has_holdout
        return plan

    @property
    def can_repeat(self) -> bool:
        """With missing targets, another partition might leave a fold empty."""
        return self.parent.can_repeat and len(self.indices) == len(self.parent.strata)

    def get_fold_indices(self, fold: int, repeat: int = 0) -> tuple[Array, Array]:
        positions = np.full(len(self.parent.strata), -1)
        positions[self.indices] = np.arange(len(self.indices))
        train, valid = (positions[rows] for rows in self.parent.get_fold_indices(fold, repeat))
        return train[train >= 0], valid[valid >= 0]

    def is_usable(self) -> bool:
        """Test that each fold has training and selection rows, and that the holdout is not tiny."""
        folds, is_holdout = map(self.get_fold_indices, range(self.fold_count)), self.holdout_mask
        return all(len(train) and not is_holdout[valid].all() for train, valid in folds) and bool(
            len(self.oof_indices) < MIN_ROWS_FOR_HOLDOUT
            or is_holdout[self.oof_indices].mean() >= _MIN_HOLDOUT_FRACTION
        )


def make_target_view(
    dataset: Dataset, shared: PreparedDataset, metric: Metric
) -> PreparedDataset | None:
    """Return None for a target with too many missing values to use the shared rows and folds."""
    indices = find_labeled_indices(dataset, shared.rows)
    if len(indices) < min(len(dataset.usable_rows), _MIN_SAMPLED_ROWS):
        return None
    rows = shared.rows[indices]
    plan = RestrictedPlan.from_parent(shared.plan, indices, dataset.get_strata(rows))
    if not plan.is_usable():
        return None
    return replace(shared, rows=rows, objective=dataset.make_objective(rows, metric), plan=plan)
