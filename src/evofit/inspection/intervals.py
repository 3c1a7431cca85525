"""A model's predictive quantiles, including the uncertainty from missing and unseen values."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from evofit.ensemble.model import EncodedRows, Model
from evofit.inspection.background import get_background_table
from evofit.objectives.losses import Regression
from evofit.onnx_export import Tensor
from evofit.tables.encoded import EncodedTable
from evofit.utils.arrays import Array


def predict_quantiles(model: Model, values: Array, predicted: Array, levels: Array) -> Array:
    """Return (rows, levels) in the target's units, from encoded rows and (rows,) predictions."""
    assert model.intervals is not None and isinstance(model.objective, Regression)
    get_effects = partial(_get_withholding_effects, model)
    return model.intervals.predict_quantiles(
        model.objective, values, predicted, levels, get_effects
    )


def export_quantiles(
    model: Model, inputs: Mapping[str, Tensor], predicted: Tensor, levels: Array
) -> list[Tensor]:
    """Return `predict_quantiles` as one (rows,) ONNX tensor per level."""
    assert model.intervals is not None and isinstance(model.objective, Regression)
    values, get_effects = model.encoder.export(inputs), partial(_get_withholding_effects, model)
    return model.intervals.export_quantiles(model.objective, values, predicted, levels, get_effects)


def _get_withholding_effects(model: Model, feature_index: int) -> Array:
    """Return (background rows,) changes in prediction when the feature's column has no value.

    They are in units of the error scale's power law, and are computed once per model.
    """
    assert model.intervals is not None
    cache = model.intervals.effect_cache
    if feature_index not in cache:
        encoder, table = model.encoder, get_background_table(model)
        column, count = encoder.feature_specs[feature_index].column_index, len(table)
        is_masked, level_counts = encoder.source_column_indices == column, encoder.level_counts
        is_text = np.equal(encoder.text_column_indices, column)
        is_read = np.isin(np.flatnonzero(is_masked), model.used_feature_indices).any()
        if model.reads_frame or not (is_read or is_text.any()):  # the background has no frame
            return np.zeros(count)
        unknown = np.where(level_counts, level_counts - 1, np.nan)
        values = np.vstack([table.values, np.where(is_masked, unknown, table.values)])
        texts = np.vstack([table.texts, np.where(is_text, "", table.texts)])
        outputs = model.predict_encoded(EncodedRows(EncodedTable(values, texts)), 1)
        original, withheld = outputs.astype(float).reshape(2, count)
        # The mean of k known levels is itself an estimate of the mean of all levels.
        known_count = level_counts[feature_index] - 1
        factor = np.sqrt((known_count + 1) / (known_count - 1)) if known_count > 1 else 1.0
        scales = model.intervals.scale_model.compute_power_law(original)
        cache[feature_index] = np.nan_to_num(factor * (original - withheld) / scales)
    return cache[feature_index]
