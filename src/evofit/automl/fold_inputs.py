"""Preprocess one split for one candidate. Candidates with equal preprocessing share the result."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from evofit.automl.constraints import fit_binned_inputs, fit_monotonic_inputs
from evofit.automl.genome import CandidateConfig
from evofit.automl.worker_dataset import WorkerDataset
from evofit.features.generator import FeatureBatch
from evofit.learners.base import SparseRows
from evofit.learners.custom import CustomLearner
from evofit.learners.target_transform import TargetTransform
from evofit.model_selection.levels import mask_rare_levels
from evofit.model_selection.validation import Split
from evofit.objectives.losses import Objective
from evofit.preprocessing.base import TrainingRows
from evofit.preprocessing.detrending import Detrender
from evofit.preprocessing.preprocessor import Preprocessor, fit_preprocessor
from evofit.preprocessing.projection import Projection
from evofit.tables.encoded import FeatureKind, FeatureSpec
from evofit.utils.arrays import Array, Rng, make_rng, sample_indices

_LATEST_FRACTION = 0.05  # of the training rows
_GENERATED_SPEC = FeatureSpec("made", -1, FeatureKind.GENERATED, 0)
_MAX_CACHED_VALUES, _MAX_CACHED_INPUTS = 10_000_000, 64


class FoldFeatures(NamedTuple):
    preprocessor: Preprocessor | None
    X: Any
    X_valid: Any
    numeric_count: int
    feature_specs: list[FeatureSpec]
    first_row: FeatureBatch  # of the validation rows, to measure latency on
    monotonic_signs: dict[int, int]


@dataclass
class FoldInputs:
    """The training `rows`, with the target that remains after `trend`, `transform` and `line`.

    `learner_cache` holds what a learner derives from these inputs alone, such as binned data.
    """

    rows: Array
    features: FoldFeatures
    objective: Objective
    y: Array
    y_valid: Array
    targets: Array
    trend: Detrender | None
    valid_trend: Array | None
    transform: TargetTransform | None
    line: Projection | None = None
    valid_offset: Array | float = 0.0
    learner_cache: dict[str, Any] = field(default_factory=dict)

    def restore_target(self, predicted: Array) -> Array:
        """Convert the learner's validation predictions to the scale of the dataset's objective."""
        predicted = predicted + self.valid_offset
        predicted = self.transform.inverse_transform(predicted) if self.transform else predicted
        if self.trend is None or self.valid_trend is None:
            return predicted
        return self.trend.restore_trend(self.valid_trend, predicted)


def get_fold_inputs(
    data: WorkerDataset, config: CandidateConfig, split: Split, fold_index: int, row_count: int
) -> FoldInputs:
    """Return the inputs for a sample of `row_count` training rows, from the cache if possible."""
    learner, cache = data.learners[config.learner], data.input_cache
    variant = CandidateConfig(
        learner.name,
        config.preprocessing_params,
        config.repeat,
        config.features,
        config.exclude_time_index,
    )
    key: Hashable = (
        variant.key,
        fold_index,
        row_count,
        hash((split.train.tobytes(), split.valid.tobytes())),
    )
    rng = make_rng(data.plan.seed, f"{learner.name} {config.repeat}", fold_index)
    inputs: FoldInputs = cache.pop(key, None) or _build_inputs(data, config, split, row_count, rng)
    # A user's estimator may write to its input.
    if learner.input_kind == "matrix" and not isinstance(learner, CustomLearner):
        cache[key] = inputs
        while (
            len(cache) > _MAX_CACHED_INPUTS
            or sum(x.features.X.size + x.features.X_valid.size for x in cache.values())
            > _MAX_CACHED_VALUES
        ):
            del cache[next(iter(cache))]
    return inputs


def _build_inputs(
    data: WorkerDataset, config: CandidateConfig, split: Split, row_count: int, rng: Rng
) -> FoldInputs:
    learner, genes = data.learners[config.learner], config.preprocessing_params
    sample = sample_indices(len(split.train), row_count, rng)
    train, objective, valid_trend = split.train[sample], data.objective, None
    y, y_valid = data.y[train], data.y[split.valid]
    if trend := data.fit_detrender(genes.get("trend"), split.train):
        effect, valid_trend = (
            trend.compute_effect(data.rows.values[x]) for x in (train, split.valid)
        )
        y, y_valid = trend.remove_trend(effect, y), trend.remove_trend(valid_trend, y_valid)
    is_signed = trend is not None and trend.origin is None  # so it has no root or logarithm
    transform = TargetTransform.fit(None if is_signed else genes.get("target"), objective, y)
    if transform:
        objective = transform.get_objective(objective)
        y, y_valid = transform.transform(y), transform.transform(y_valid)
    targets = objective.make_target_matrix(y)
    features = _build_features(data, config, split, sample, targets, rng)
    inputs = FoldInputs(
        train, features, objective, y, y_valid, targets, trend, valid_trend, transform
    )
    if genes.get("start") == "line" and objective.link == "identity":
        numeric = features.X[:, : features.numeric_count]
        inputs.line = Projection.fit_ridge(numeric, targets, data.weights[train], rng)
    if line := inputs.line:  # the learner fits the residuals of the linear model
        offset, valid_offset = line.transform(features.X), line.transform(features.X_valid)
        inputs.y, inputs.y_valid = y - offset[:, 0], y_valid - valid_offset[:, 0]
        inputs.targets, inputs.valid_offset = targets - offset, valid_offset
    is_tree = learner.is_piecewise_constant and learner.input_kind == "matrix"
    if is_tree and features.preprocessor and not (data.constraints.signs or data.has_long_periods):
        _merge_latest_times(features.X, features.preprocessor, data.time_index_features)
    return inputs


def _merge_latest_times(X: Array, preprocessor: Preprocessor, time_indices: set[int]) -> None:
    """In place, give the latest rows one time, or a tree would extend the last day's noise."""
    columns = preprocessor.numeric_transformers[0].input_indices
    for column in (X[:, j] for j in np.flatnonzero(np.isin(columns, list(time_indices)))):
        earlier = column[: math.ceil((1 - _LATEST_FRACTION) * len(X))]
        column.clip(earlier.min(), earlier.max(), out=column)


def _build_features(
    data: WorkerDataset,
    config: CandidateConfig,
    split: Split,
    sample: Array,
    targets: Array,
    rng: Rng,
) -> FoldFeatures:
    """`sample` indexes the rows of `split.train` that the learner trains on."""
    learner, rows = data.learners[config.learner], split.train[sample]
    dense_text = learner.input_kind == "matrix"
    pairs = data.feature_store.transform_fold(config.features, data.get_labels, split, dense_text)
    train = data.rows[rows].append_features(*(pair[0][sample] for pair in pairs))
    valid = data.rows[split.valid].append_features(*(pair[1] for pair in pairs))
    del pairs
    mask_rare_levels(data.feature_specs, train.values, valid.values)
    # A learner that extrapolates would add a second trend to the detrender's.
    has_two_trends = learner.extrapolates and config.is_detrended
    specs = data.get_feature_specs(exclude_time_index=config.exclude_time_index or has_two_trends)
    specs += [_GENERATED_SPEC] * (train.values.shape[1] - len(specs))
    preprocessor, numeric_count = None, 0
    X: Any = train.frame
    X_valid: Any = valid.frame
    signs: dict[int, int] = {}
    if learner.input_kind != "frame":
        inner_folds, genes = data.plan.make_inner_folds(rows), config.preprocessing_params
        training = TrainingRows(train.values, specs, targets, data.weights[rows], inner_folds, rng)
        if learner.input_kind == "binned" or data.constraints.signs:
            fit = fit_binned_inputs if learner.input_kind == "binned" else fit_monotonic_inputs
            preprocessor, X, numeric_count, specs, signs = fit(genes, training, data.constraints)
        else:
            preprocessor, X, numeric_count = fit_preprocessor(
                genes,
                training,
                needs_scaling=learner.needs_scaling,
                extrapolates=learner.extrapolates,
                numeric_only=learner.input_kind == "sparse",
            )
        X_valid = preprocessor.transform(valid.values)
    if learner.input_kind == "sparse":
        X, X_valid = SparseRows(X, train), SparseRows(X_valid, valid)
    return FoldFeatures(preprocessor, X, X_valid, numeric_count, specs, valid[np.arange(1)], signs)
