"""One candidate's pipeline of transformers, fitted on a fold's training rows alone."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from evofit.onnx_export import Tensor, hstack
from evofit.preprocessing.base import TrainingRows, Transformer, compress_targets
from evofit.preprocessing.encoding import OneHotEncoder, TargetEncoder, detect_code_columns
from evofit.preprocessing.imputation import MedianImputer, MissingIndicator
from evofit.preprocessing.neighbors import NeighborFeatures
from evofit.preprocessing.projection import Projection
from evofit.preprocessing.scaling import QuantileNormalizer, SoftClipScaler
from evofit.preprocessing.selection import select_top_features
from evofit.space import Params
from evofit.tables.encoded import FeatureKind
from evofit.utils.arrays import Array

MAX_ONE_HOT_LEVELS, _MAX_TREE_ONE_HOT_LEVELS = 48, 12  # per column
_MAX_TARGET_ENCODINGS = 256  # over all columns; with many classes, each column needs several
_DEFAULT_TARGET_COLUMNS = 8
# Later rows drift out of the training range. A line may follow them further than a curve may.
_RANGE_MARGIN, _LINEAR_RANGE_MARGIN = 0.1, 0.5
_MIN_ONE_HOT_COVERAGE = 0.8  # of the rows, for indicators alone to stand for a category in time
_BLOCK_SIZE = 400_000  # values
_PROJECTIONS = {"rotated": Projection.fit_rotation, "codes": Projection.fit_autoencoder}


@dataclass
class Preprocessor:
    """Its output is the numeric features, scaled if there is a `scaler`, then the indicators."""

    numeric_transformers: list[Transformer]
    scaler: Transformer | None
    indicator_transformers: list[Transformer]

    def transform(self, X: Array) -> Array:
        blocks: list[Array] = []
        for step in self.numeric_transformers:
            blocks.append(step.transform(X if step.reads_encoded_table else _join_blocks(blocks)))
        if self.scaler:
            blocks = [self.scaler.transform(_join_blocks(blocks))]
        return _join_blocks(blocks + [step.transform(X) for step in self.indicator_transformers])

    def export(self, X: Tensor) -> Tensor:
        blocks: list[Tensor] = []
        for step in self.numeric_transformers:
            blocks.append(
                step.export(X if step.reads_encoded_table else hstack(blocks, np.float32))
            )
        if self.scaler:
            blocks = [self.scaler.export(hstack(blocks, np.float32))]
        return hstack(blocks + [step.export(X) for step in self.indicator_transformers], np.float32)

    @property
    def input_indices(self) -> Array:
        """The columns of the encoded table that it reads."""
        steps = self.numeric_transformers + self.indicator_transformers
        return np.unique(np.concatenate([x.input_indices for x in steps if x.reads_encoded_table]))

    def to_data(self) -> dict[str, Any]:
        return {
            "quantities": [step.to_data() for step in self.numeric_transformers],
            "scaling": self.scaler and self.scaler.to_data(),
            "flags": [step.to_data() for step in self.indicator_transformers],
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        return cls(
            [Transformer.from_data(step) for step in data["quantities"]],
            data["scaling"] and Transformer.from_data(data["scaling"]),
            [Transformer.from_data(step) for step in data["flags"]],
        )


def fit_preprocessor(
    genes: Params,
    rows: TrainingRows,
    *,
    needs_scaling: bool,
    extrapolates: bool = False,
    numeric_only: bool = False,
) -> tuple[Preprocessor, Array, int]:
    """Return the preprocessor, the transformed training rows and the number of numeric features."""
    X, sample, level_counts = rows.X, rows.sample_rows, rows.level_counts
    targets = compress_targets(rows.targets, _DEFAULT_TARGET_COLUMNS)
    kept = np.flatnonzero([spec.kind != FeatureKind.UNUSED for spec in rows.feature_specs])
    kept = kept[level_counts[kept] == 0] if numeric_only else kept
    if (count := genes.get("columns") or len(kept)) < len(kept):
        X_sample = X[sample].take(kept, axis=1)
        kept = kept[select_top_features(X_sample, level_counts[kept], targets[sample], count)]
    numeric, categorical = kept[level_counts[kept] == 0], kept[level_counts[kept] > 0]
    margin = None
    if rows.inner_folds.is_temporal:
        margin = _RANGE_MARGIN if needs_scaling and not extrapolates else _LINEAR_RANGE_MARGIN
    steps: list[Transformer] = [MedianImputer.fit(rows, numeric, margin)]
    blocks = [steps[0].transform(X)]

    fit_projection = _PROJECTIONS.get(derived := genes.get("derived", ""))
    if fit_projection and (projection := fit_projection(rows, blocks[0][sample], targets[sample])):
        steps.append(projection)
        blocks.append(projection.transform(blocks[0]))

    method = genes.get("categories", "onehot")
    one_hot, target_encoded = _choose_encodings(categorical, method, rows, needs_scaling)
    target_encoded = np.append(target_encoded, detect_code_columns(rows, numeric, targets))
    width = max(_DEFAULT_TARGET_COLUMNS, _MAX_TARGET_ENCODINGS // max(len(target_encoded), 6))
    encoder_targets = compress_targets(rows.targets, width)
    for column_index in target_encoded.tolist():
        encoder, features = TargetEncoder.fit(rows, column_index, encoder_targets)
        steps.append(encoder)
        blocks.append(features)

    if derived == "neighbours" and (blocks := [_join_blocks(blocks)])[0].shape[1]:
        neighbors, features = NeighborFeatures.fit(rows, blocks[0], targets)
        steps.append(neighbors)
        blocks.append(features)
    # Generated features come last. They would displace the coordinates that they are made from.
    original_count = sum(rows.feature_specs[j].kind != FeatureKind.GENERATED for j in numeric)
    if derived == "plane" and original_count:
        originals = blocks[0][:, :original_count]
        neighbors, features = NeighborFeatures.fit(rows, originals, targets, in_plane=True)
        steps.append(neighbors)
        blocks.append(features)

    values, scaler = _join_blocks(blocks), None
    del blocks
    if needs_scaling:
        scaler_targets = targets[sample] if extrapolates else None
        scaler = _fit_scaler(values[sample], genes.get("scaling"), scaler_targets)
        # In blocks; otherwise each intermediate result is another copy of a long table.
        for block in np.array_split(values, 1 + values.size // _BLOCK_SIZE):
            block[:] = scaler.transform(block)
    missing_indicator: Transformer = MissingIndicator.fit(rows, numeric)
    one_hot_encoder = OneHotEncoder.fit(rows, one_hot, MAX_ONE_HOT_LEVELS)
    indicators = [step for step in (missing_indicator, one_hot_encoder) if len(step.input_indices)]
    transformed = _join_blocks([values, *(step.transform(X) for step in indicators)])
    return Preprocessor(steps, scaler, indicators), transformed, values.shape[1]


def _choose_encodings(
    columns: Array, method: str, rows: TrainingRows, needs_scaling: bool
) -> tuple[Array, Array]:
    """Return the columns to one-hot encode, and those to target encode. They may overlap."""
    level_counts = rows.level_counts[columns]
    max_levels = MAX_ONE_HOT_LEVELS if needs_scaling else _MAX_TREE_ONE_HOT_LEVELS
    # Expanding means and counts also encode the time itself, so they are the last resort.
    if rows.inner_folds.is_temporal and method != "both":
        codes = (rows.X[rows.sample_rows, j].astype(np.intp) for j in columns)
        is_covered = np.array(list(map(is_covered_by_one_hot, codes)), bool)
        return columns[is_covered | needs_scaling], columns[~is_covered]
    if method == "target":
        return columns[level_counts <= 3], columns[level_counts > 3]
    one_hot = columns if needs_scaling else columns[level_counts <= max_levels]
    return one_hot, columns[level_counts > (3 if method == "both" else max_levels)]


def is_covered_by_one_hot(codes: Array) -> bool:
    """Test whether the levels that get indicators hold most of the rows."""
    covered_count = np.sort(np.bincount(codes))[-MAX_ONE_HOT_LEVELS:].sum()
    return bool(covered_count >= _MIN_ONE_HOT_COVERAGE * len(codes))


def _fit_scaler(X: Array, method: str | None, targets: Array | None) -> Transformer:
    if method == "quantile":
        return QuantileNormalizer.fit(X)
    return SoftClipScaler.fit(X, robust=method != "standard", targets=targets)


def _join_blocks(blocks: list[Array]) -> Array:
    blocks = [block for block in blocks if block.shape[1]] or blocks[:1]
    if len(blocks) == 1:
        return np.ascontiguousarray(blocks[0], np.float32)
    return np.concatenate(blocks, axis=1, dtype=np.float32)
