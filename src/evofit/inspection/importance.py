"""Permutation importance and partial dependence."""

from typing import Any

import numpy as np
import pandas as pd

from evofit.ensemble.model import EncodedRows, Model
from evofit.inspection.background import (
    BackgroundMasker,
    choose_background,
    get_background_table,
    sample_encoded_rows,
)
from evofit.inspection.histograms import ColumnHistogram, decode_value
from evofit.tables.columns import TextColumn
from evofit.utils.arrays import Array, make_rng

_SEED_LABEL = "importances"
_PAIR_COUNT = 200
_MIN_ROWS_TO_PERMUTE = 20


def rank_columns(model: Model, univariate_scores: dict[str, float], count: int) -> list[str]:
    """Return the top `count` columns. Text comes first, as univariate scores understate it."""
    texts = {column.name for column in model.encoder.columns if isinstance(column, TextColumn)}
    ranked = sorted(univariate_scores, key=lambda x: (x not in texts, -univariate_scores[x]))
    return ranked[:count]


def compute_importances(
    model: Model, rows: EncodedRows, column_names: list[str], thread_count: int
) -> pd.Series:
    """Return the mean absolute change in prediction when a column is permuted, summing to 1."""
    rows = sample_encoded_rows(rows, _PAIR_COUNT)
    count = len(rows.table)
    if count >= _MIN_ROWS_TO_PERMUTE:
        background, row_indices = rows, np.tile(np.arange(count), _PAIR_COUNT // count)
        donors = make_rng(0, _SEED_LABEL).permutation(row_indices)
    else:
        background = choose_background(model, rows)
        row_indices, donors = np.indices((count, len(background.table))).reshape(2, -1)
    masker = BackgroundMasker(model, rows, background, thread_count)
    masked = np.array([-1, *map(masker.column_names.index, column_names)])
    keep = (masked[:, None] != np.arange(len(masker.column_names))).repeat(len(donors), axis=0)
    predicted = masker.predict_masked(
        np.tile(row_indices, len(masked)), np.tile(donors, len(masked)), keep
    ).reshape(len(masked), -1)
    changes = np.abs(predicted[1:] - predicted[0]).mean(axis=1)
    importances = pd.Series(changes / (changes.sum() or 1), column_names, name="importance")
    return importances.sort_values(ascending=False)


def compute_partial_dependence(model: Model, histogram: ColumnHistogram) -> dict[str, Any]:
    """Return the background's mean prediction, (values, outputs), at each bin's typical value."""
    background, encoder = get_background_table(model), model.encoder
    count, index = len(background), encoder.feature_specs[histogram.feature_index].column_index
    bins = np.flatnonzero(~np.isnan(histogram.typical_values))
    values: Array = np.array(histogram.typical_values)[bins]
    labels = [histogram.labels[each] for each in bins]
    table = background[np.tile(np.arange(count), len(bins))]
    table.values[:, histogram.feature_index] = values.repeat(count)
    if index in encoder.text_column_indices:
        table.texts[:, encoder.text_column_indices.index(index)] = np.repeat(labels, count).tolist()
    predicted = model.decode_outputs(model.predict_encoded(EncodedRows(table), 1))
    numbers = [decode_value(encoder.columns[index], value) for value in values.tolist()]
    return {
        "column": histogram.column,
        "values": labels if histogram.kind == "category" else numbers,
        "predicted": predicted.reshape(len(bins), count, -1).mean(axis=1),
    }
