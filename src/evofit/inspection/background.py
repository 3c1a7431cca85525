"""The background rows that explanations compare a row with, and predictions for masked rows.

The background is stored with the model, so it is synthetic: each row takes its cells from several
similar training rows. That keeps related columns, such as latitude and longitude, consistent.
"""

import numpy as np
import pandas as pd

from evofit.ensemble.model import EncodedRows, Model
from evofit.preprocessing.imputation import MedianImputer
from evofit.preprocessing.preprocessor import Preprocessor
from evofit.tables.columns import CategoryColumn, TextColumn
from evofit.tables.encoded import EncodedTable, FeatureKind
from evofit.tables.encoder import TableEncoder
from evofit.utils.arrays import Array, Rng, make_rng, sample_indices
from evofit.utils.errors import EvofitError

BACKGROUND_SEED_LABEL = "background"
_ROW_COUNT, _WIDE_ROW_COUNT, _MAX_NARROW_COLUMNS = 32, 16, 64
_NEIGHBOR_COUNT = 8
_MAX_DISTANCE_COLUMNS = 30
_MAX_SAMPLED_ROWS = 200


def make_background(
    encoder: TableEncoder, values: Array, predicted: Array, column_scores: Array, rng: Rng
) -> Array:
    """Return (32 or 16, features) synthetic rows from encoded `values` and their predictions."""
    sources, column_count = encoder.source_column_indices, len(encoder.columns)
    count = _ROW_COUNT if column_count <= _MAX_NARROW_COLUMNS else _WIDE_ROW_COUNT
    keys = values[:, sources.searchsorted(np.arange(column_count))]  # each column's first feature
    order = keys.argsort(axis=0, kind="stable")
    positions = ((np.arange(count) + 0.5) / count * len(values)).astype(np.intp)
    anchors = np.lexsort((predicted.max(axis=1), predicted.argmax(axis=1)))[positions]
    neighbors = _find_neighbors(keys, anchors, column_scores)
    choices = rng.permutation(keys.shape[1]) % neighbors.shape[1]
    mixed = np.take_along_axis(keys, rng.permuted(neighbors, axis=1)[:, choices], axis=0)
    # Replace each column by its evenly spaced quantiles, in the order of the mixed rows, so that
    # even so few rows have nearly the training table's marginal distributions.
    ranks = np.lexsort((rng.random(mixed.shape), mixed), axis=0).argsort(axis=0)
    donors = np.take_along_axis(order, positions[ranks], axis=0)
    return np.take_along_axis(values, donors[:, sources], axis=0).astype(float)


def _find_neighbors(keys: Array, anchors: Array, column_scores: Array) -> Array:
    """Return (anchors, neighbors) row indices, by rank distance weighted by `column_scores`."""
    distances = np.zeros((len(anchors), len(keys)))
    for j in (-column_scores).argsort(kind="stable")[:_MAX_DISTANCE_COLUMNS]:
        ranks = np.sort(keys[:, j]).searchsorted(keys[:, j]) / len(keys)
        distances += (column_scores[j] + 0.05) * np.abs(ranks - ranks[anchors, None])
    count = min(_NEIGHBOR_COUNT, len(keys))
    return np.asarray(distances.argpartition(count - 1, axis=1)[:, :count])


def get_background_table(model: Model) -> EncodedTable:
    """Return the background. Its texts are rebuilt from the encoder's levels and words."""
    encoder = model.encoder
    values = _make_median_row(model) if model.background is None else model.background
    texts = np.full((len(values), len(encoder.text_column_indices)), "", object)
    for k, j in enumerate(encoder.text_column_indices):
        column, features = encoder.columns[j], values[:, encoder.source_column_indices == j]
        if isinstance(column, CategoryColumn):
            texts[:, k] = np.array([*column.levels, ""], object)[features[:, 0].astype(np.intp)]
        elif isinstance(column, TextColumn):
            words = np.array(column.words, object)
            texts[:, k] = [" ".join(words[row[:-1] > 0]) for row in features]
    return EncodedTable(values, texts)


def _make_median_row(model: Model) -> Array:
    """Return (1, features) medians and most frequent levels, for a model with no background."""
    values = np.zeros((1, len(model.encoder.feature_specs)))
    for member in model.members:
        preprocessor = Preprocessor.from_data(member.fold_models[0]["preparation"])
        for imputer in preprocessor.numeric_transformers:
            if isinstance(imputer, MedianImputer):
                is_encoded = imputer.column_indices < values.shape[1]
                values[0, imputer.column_indices[is_encoded]] = imputer.medians[is_encoded]
    return values


def sample_encoded_rows(rows: EncodedRows, max_count: int = _MAX_SAMPLED_ROWS) -> EncodedRows:
    rng = make_rng(0, BACKGROUND_SEED_LABEL)
    return rows.select_rows(sample_indices(len(rows.table), max_count, rng))


def choose_background(model: Model, rows: EncodedRows) -> EncodedRows:
    """Return the model's background, or a sample of `rows` if a member reads the original cells."""
    if rows.frame is None:
        return EncodedRows(get_background_table(model))
    if len(rows.table) < 2:
        raise EvofitError(
            "X must have at least 2 rows, because a member with frame=True uses X as the "
            f"background; got {len(rows.table)}. Pass more rows."
        )
    return sample_encoded_rows(rows)


def list_input_columns(model: Model) -> list[str]:
    return model.encoder.names if model.reads_frame else [x.name for x in model.encoder.columns]


class BackgroundMasker:
    """Predicts for rows in which the masked columns are taken from a `background` row."""

    def __init__(
        self, model: Model, rows: EncodedRows, background: EncodedRows, thread_count: int
    ) -> None:
        self._model, self._thread_count, self._row_count = model, thread_count, len(rows.table)
        self.column_names, encoder = list_input_columns(model), model.encoder
        self._values = np.vstack([rows.table.values, background.table.values]).astype(model.dtype)
        self._texts = np.vstack([rows.table.texts, background.table.texts])
        self._frame = None if rows.frame is None else pd.concat([rows.frame, background.frame])
        index_by_name = {name: j for j, name in enumerate(self.column_names)}
        indices = np.array([index_by_name[column.name] for column in encoder.columns], np.intp)
        self._value_columns = indices[encoder.source_column_indices]
        self._text_columns = indices[encoder.text_column_indices]

    def find_differences(self) -> Array:
        """Return (rows, background rows, columns): whether masking the cell can have an effect."""
        count, texts = self._row_count, self._texts
        rows, background = self._values[:count, None], self._values[None, count:]
        if self._frame is not None:
            return np.ones((count, background.shape[1], len(self.column_names)), bool)
        unequal = (rows != background) & ~(np.isnan(rows) & np.isnan(background))
        unequal &= np.isin(np.arange(unequal.shape[2]), self._model.used_feature_indices)
        starts = self._value_columns.searchsorted(np.arange(len(self.column_names)))
        differences: Array = np.logical_or.reduceat(unequal, starts, axis=2)
        differences[..., self._text_columns] |= texts[:count, None] != texts[count:]
        return differences

    def get_column_keys(self) -> tuple[Array, Array]:
        """Return each column's first feature in all rows, and whether that is a number."""
        specs, count = self._model.encoder.feature_specs, len(self.column_names)
        columns, first = np.unique(self._value_columns, return_index=True)
        keys, is_numeric = np.zeros((len(self._values), count)), np.zeros(count, bool)
        keys[:, columns] = self._values[:, first]
        is_numeric[columns] = [specs[j].kind == FeatureKind.NUMBER for j in first]
        return keys, is_numeric

    def predict_masked(self, rows: Array, background_rows: Array, keep: Array) -> Array:
        """Predict for `rows[i]` in the columns where `keep[i]`, else for `background_rows[i]`."""
        others, model = background_rows + self._row_count, self._model
        values = self._values.take(others, axis=0)
        is_kept = keep.take(self._value_columns, axis=1)
        np.copyto(values, self._values.take(rows, axis=0), where=is_kept)
        texts = np.where(keep[:, self._text_columns], self._texts[rows], self._texts[others])
        frame = None
        if self._frame is not None:
            columns = {
                label: column.array.take(np.where(keep[:, j], rows, others))
                for j, (label, column) in enumerate(self._frame.items())
            }
            frame = pd.DataFrame(columns)
        masked = EncodedRows(EncodedTable(values, texts), frame)
        return model.decode_outputs(model.predict_encoded(masked, self._thread_count))
