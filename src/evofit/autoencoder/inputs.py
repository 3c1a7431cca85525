"""Map the user's table to a feature matrix with NaN for missing values, and back."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array

from evofit.autoencoder.codecs import (
    MAX_ONE_HOT_LEVELS,
    CategoryCodec,
    Codec,
    DateCodec,
    NumberCodec,
    TextCodec,
    deserialize_codec,
    fit_codec,
)
from evofit.autoencoder.column_roles import ColumnRole, classify_labels, classify_numbers
from evofit.autoencoder.levels import LevelClassifier
from evofit.tables.cells import factorize_strings
from evofit.tables.columns import Column, NumberColumn
from evofit.tables.dates import match_date_patterns
from evofit.tables.encoder import TableEncoder
from evofit.tables.frames import (
    FileTable,
    ParseOptions,
    get_column_names,
    get_parse_options,
    to_frame,
)
from evofit.tables.inference import CONSTANT_NOTE
from evofit.tables.limits import check_memory
from evofit.tables.number_inference import infer_number_column
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError
from evofit.utils.serialization import deserialize_fields, serialize_fields

_ROLE_SAMPLE_ROWS = 1000
_ROLE_NOTES = {
    "identifier": "it is an identifier, so it is not scored or filled",
    "time": "it is an absolute time, so a later value is no anomaly",
}


class InputEncoder(ABC):
    """`names` are all columns seen at fit. `codecs` maps indices in `names` to the used columns.

    `source_indices` (n_features,) is the index in `names` of each feature's column. `roles` has
    an entry for each of `names`.
    """

    def __init__(
        self, encoder: TableEncoder, codecs: list[Codec], roles: list[ColumnRole] | None = None
    ) -> None:
        self._encoder, self.names, self.has_names = encoder, encoder.names, encoder.has_names
        self.codecs = dict(zip(_get_used_indices(encoder), codecs, strict=True))
        self.source_indices = np.repeat(list(self.codecs), [codec.width for codec in codecs])
        self.roles: list[ColumnRole] = roles or ["value"] * len(self.names)

    @property
    def columns(self) -> list[Column]:
        return self._encoder.columns

    @property
    def column_starts(self) -> Array:
        """The index of each used column's first feature."""
        return np.asarray(self.source_indices.searchsorted(list(self.codecs)))

    @property
    def feature_kinds(self) -> Array:
        """Per feature: "value", "time", "label" (another index), "hour" or "weekend"."""
        kinds = []
        for j, codec in self.codecs.items():
            if isinstance(codec, DateCodec):
                is_dated = self.roles[j] != "time of day"
                kinds += ["time", "hour", "weekend"] if is_dated else ["time", "value", "label"]
            elif self.roles[j] == "value" or (
                self.roles[j] == "time" and isinstance(codec, NumberCodec)
            ):
                kinds += [self.roles[j]] * codec.width
            else:
                kinds += ["label"] * codec.width
        return np.array(kinds)

    def assign_roles(self, X: Any, declared: Collection[int]) -> None:
        """Find identifiers and absolute times, except in the columns at the indices `declared`."""
        frame, options = to_frame(X), get_parse_options(X)
        sample = self._encode_sample(
            FileTable(frame.iloc[:: 1 + len(frame) // _ROLE_SAMPLE_ROWS], options)
        )
        for (j, codec), start in zip(self.codecs.items(), self.column_starts, strict=True):
            if isinstance(codec, DateCodec) and codec.is_time_of_day(sample[:, start]):
                self.roles[j] = "time of day"
            if j in declared or isinstance(codec, DateCodec):
                continue
            if isinstance(codec, NumberCodec):

                def get_values(j: int = j) -> Array:
                    return self.codecs[j].encode(frame.iloc[:, j], options)[:, 0]

                self.roles[j] = classify_numbers(self.names[j], sample[:, start], get_values)
            else:
                self.roles[j] = classify_labels(codec.column, frame.iloc[:, j])

    def drop_identifiers(self) -> InputEncoder:
        """Return an encoder that stores no identifier's values."""
        return self

    def decode_estimates(self, j: int, features: Array, X: Any, indices: Array) -> pd.Series:
        """Return the values of column `j` in the rows `indices` of `X`, from estimated features."""
        return self.codecs[j].decode(features)

    @abstractmethod
    def transform(self, X: Any) -> Array:
        """Return the feature matrix, of shape (n_rows, n_features)."""

    @abstractmethod
    def inverse_transform(self, matrix: Array) -> Array | pd.DataFrame: ...

    @abstractmethod
    def to_data(self) -> dict[str, Any]: ...

    def summarize_columns(self) -> list[dict[str, str]]:
        columns = self._encoder.summarize_columns()
        for j in self.codecs:
            columns[j]["note"] = _ROLE_NOTES.get(self.roles[j], columns[j]["note"])
        return columns

    def locate_columns(self, frame: pd.DataFrame, options: ParseOptions) -> dict[int, int]:
        """Map each used column's index in `names` to its position in `frame`."""
        names = [self.names[j] for j in self.codecs]
        positions = self._encoder.find_column_indices(names, frame, "Autoencoder", options)
        return dict(zip(self.codecs, positions, strict=True))

    def _encode_sample(self, X: FileTable) -> Array:
        return self._encode_columns(X)

    def _encode_columns(self, X: Any) -> Array:
        frame, options, sources = to_frame(X), get_parse_options(X), self.source_indices
        check_memory(8 * len(frame) * len(sources), "This table")
        matrix = np.empty((len(frame), len(sources)))
        for j, position in self.locate_columns(frame, options).items():
            matrix[:, sources == j] = self.codecs[j].encode(frame.iloc[:, position], options)
        return matrix

    def fill_missing_cells(self, X: Any, imputed: Array, missing: Array) -> pd.DataFrame:
        """Return a copy of `X` whose empty cells are decoded from the matrix `imputed`."""
        frame, options, sources = to_frame(X).copy(), get_parse_options(X), self.source_indices
        positions = self.locate_columns(frame, options).items()
        for (j, position), start in zip(positions, self.column_starts, strict=True):
            if self.roles[j] == "identifier" or not missing[:, start].any():
                continue
            codec, cells = self.codecs[j], frame.iloc[:, position]
            if len(indices := np.flatnonzero(missing[:, start] & codec.find_empty_cells(cells))):
                values = self.decode_estimates(
                    j, imputed[np.ix_(indices, sources == j)], X, indices
                )
                frame.isetitem(position, codec.insert_values(cells, indices, values, options))
        return frame


class NumericInputEncoder(InputEncoder):
    """For an all-numeric table: each column is one feature."""

    def __init__(
        self, names: list[str], has_names: bool, roles: list[ColumnRole] | None = None
    ) -> None:
        columns = [NumberColumn(name) for name in names]
        encoder = TableEncoder(names, has_names, [*columns], [""] * len(names), [])
        super().__init__(encoder, [NumberCodec(column, False) for column in columns], roles)

    @classmethod
    def fit(cls, frame: pd.DataFrame) -> NumericInputEncoder:
        labels = frame.columns.tolist()
        names = get_column_names(frame) if all(isinstance(x, str) for x in labels) else None
        inputs = cls(names or [f"x{j}" for j in range(len(labels))], bool(names))
        inputs.assign_roles(frame, declared=())
        if set(inputs.roles) == {"identifier"}:  # these are all that there is to score
            inputs.roles = ["value"] * len(labels)
        return inputs

    def transform(self, X: Any) -> Array:
        frame = to_frame(X)
        positions = list(self.locate_columns(frame, get_parse_options(X)).values())
        cells = frame if positions == list(range(frame.shape[1])) else frame.iloc[:, positions]
        if not _is_numeric(cells):
            cells = self._encode_columns(X)
        elif isinstance(X, np.ndarray) and X.dtype.kind == "f":
            cells = X  # check_array is slow on a wide DataFrame
        matrix: Array = check_array(cells, dtype=(np.float64, np.float32), ensure_all_finite=False)
        # Reductions find infinities without allocating an array of the matrix's size.
        infinite = np.isinf(np.fmin.reduce(matrix)) | np.isinf(np.fmax.reduce(matrix))
        if infinite.any():
            j = int(infinite.argmax())
            raise EvofitError(
                f"Column {self.names[j] if self.has_names else j!r} must be finite; got infinity "
                f"in data row {np.isinf(matrix[:, j]).argmax() + 1}. Correct or empty that cell."
            )
        return matrix

    def _encode_sample(self, X: FileTable) -> Array:
        return np.asarray(X.frame.to_numpy(float, na_value=np.nan))

    def inverse_transform(self, matrix: Array) -> Array:
        return matrix

    def locate_columns(self, frame: pd.DataFrame, options: ParseOptions) -> dict[int, int]:
        if not self.has_names:
            frame = frame.set_axis(range(frame.shape[1]), axis=1)
        return super().locate_columns(frame, options)

    def to_data(self) -> dict[str, Any]:
        return {"names": self.names, "named": self.has_names, "roles": self.roles}


class TypedInputEncoder(InputEncoder):
    """For any other table, with the column types that AutoML infers.

    `_level_classifiers` has a model, by column index, for each category beyond the one-hot limit.
    """

    _level_classifiers: dict[int, LevelClassifier]

    @classmethod
    def fit(cls, X: Any, column_types: Mapping[Any, str] | None) -> TypedInputEncoder:
        frame, options = to_frame(X), get_parse_options(X)
        encoder = TableEncoder.fit(frame, column_types, options)
        # AutoML drops a constant column, but a later deviation from it is an anomaly.
        notes = encoder.notes
        constant_types = {
            name: kind
            for j, name in enumerate(encoder.names)
            if notes[j] == CONSTANT_NOTE and (kind := _infer_constant(frame.iloc[:, j], options))
        }
        if constant_types:
            encoder = TableEncoder.fit(frame, {**(column_types or {}), **constant_types}, options)
            encoder.notes = notes
        _check_has_columns(encoder, options.source)
        used = zip(encoder.columns, _get_used_indices(encoder), strict=True)
        inputs = cls(encoder, [fit_codec(column, frame.iloc[:, j], options) for column, j in used])
        keys = {str(key) for key in column_types or ()}
        inputs.assign_roles(X, [j for j, name in enumerate(encoder.names) if {name, str(j)} & keys])
        inputs._fit_level_classifiers(X)
        return inputs

    def _fit_level_classifiers(self, X: Any) -> None:
        categories = {
            j: c
            for j, c in self.codecs.items()
            if isinstance(c, CategoryCodec) and self.roles[j] != "identifier"
        }
        targets = [j for j, codec in categories.items() if len(codec.codes) > MAX_ONE_HOT_LEVELS]
        self._level_classifiers = {}
        if targets:
            values, is_categorical = (
                self._encode_values(X, self.codecs),
                np.isin(range(len(self.names)), list(categories)),
            )
            self._level_classifiers = {
                j: LevelClassifier.fit(values, is_categorical, j) for j in targets
            }

    def _encode_values(self, X: Any, used: Collection[int]) -> Array:
        """Return the input of a `LevelClassifier`, with NaN outside the columns `used`."""
        frame, options = to_frame(X), get_parse_options(X)
        values = np.full((len(frame), len(self.names)), np.nan)
        for j, position in self.locate_columns(frame, options).items():
            if j in used and self.roles[j] != "identifier":
                codec, cells = self.codecs[j], frame.iloc[:, position]
                if isinstance(codec, CategoryCodec):
                    values[:, j] = codec.encode_levels(cells, options)
                elif not isinstance(codec, TextCodec):
                    values[:, j] = codec.encode(cells, options)[:, 0]
        return values

    def decode_estimates(self, j: int, features: Array, X: Any, indices: Array) -> pd.Series:
        codec, classifier = self.codecs[j], self._level_classifiers.get(j)
        if classifier is None or not isinstance(codec, CategoryCodec):
            return codec.decode(features)
        rows = FileTable(to_frame(X).iloc[indices], get_parse_options(X))
        levels = classifier.predict(self._encode_values(rows, set(classifier.predictors)))
        return pd.Series(codec.labels)[levels].reset_index(drop=True)

    def drop_identifiers(self) -> TypedInputEncoder:
        kept = [self.roles[j] != "identifier" for j in self.codecs]
        notes = [
            "it is an identifier" if role == "identifier" else note
            for role, note in zip(self.roles, self._encoder.notes, strict=True)
        ]
        encoder = TableEncoder(
            self.names, self.has_names, list(compress(self.columns, kept)), notes, []
        )
        _check_has_columns(encoder, "the table")
        inputs = TypedInputEncoder(encoder, list(compress(self.codecs.values(), kept)), self.roles)
        inputs._level_classifiers = self._level_classifiers
        return inputs

    def transform(self, X: Any) -> Array:
        return np.asarray(check_array(self._encode_columns(X), ensure_all_finite="allow-nan"))

    def inverse_transform(self, matrix: Array) -> pd.DataFrame:
        sources = self.source_indices
        columns = {j: codec.decode(matrix[:, sources == j]) for j, codec in self.codecs.items()}
        frame = pd.DataFrame(columns).reindex(columns=range(len(self.names)))
        return frame.set_axis(self.names, axis=1) if self.has_names else frame

    def to_data(self) -> dict[str, Any]:
        return {
            "encoder": self._encoder.to_data(),
            "codecs": [codec.to_data() for codec in self.codecs.values()],
            "roles": self.roles,
            "level_classifiers": [
                [j, serialize_fields(each)] for j, each in self._level_classifiers.items()
            ],
        }


def fit_input_encoder(X: Any, column_types: Mapping[Any, str] | None) -> InputEncoder:
    frame = to_frame(X)
    if not len(frame):
        raise EvofitError("X must have at least one row; got 0 sample(s).")
    is_plain = not column_types and not isinstance(X, FileTable) and _is_numeric(frame)
    if is_plain and frame.notna().any().all():
        return NumericInputEncoder.fit(frame)
    return TypedInputEncoder.fit(X, column_types)


def deserialize_input_encoder(data: dict[str, Any]) -> InputEncoder:
    if "encoder" not in data:
        return NumericInputEncoder(data["names"], data["named"], data["roles"])
    encoder = TableEncoder.from_data(data["encoder"])
    codecs = map(deserialize_codec, encoder.columns, data["codecs"], strict=True)
    inputs = TypedInputEncoder(encoder, list(codecs), data["roles"])
    inputs._level_classifiers = {
        j: deserialize_fields(LevelClassifier, each) for j, each in data["level_classifiers"]
    }
    return inputs


def _check_has_columns(encoder: TableEncoder, source: str) -> None:
    if not encoder.columns:
        raise EvofitError(
            f"No column of {source} can be used. For example, {encoder.names[0]!r} is dropped "
            f"because {encoder.notes[0]}. Set its type with column_types (--type) to use it."
        )


def _infer_constant(cells: pd.Series, options: ParseOptions) -> str | None:
    """Return a constant column's type, or None for a date, from which later rows would deviate."""
    if cells.dtype.kind == "M" or match_date_patterns(factorize_strings(cells)[1]).any():
        return None
    return "number" if infer_number_column(str(cells.name), cells, options) else "category"


def _is_numeric(frame: pd.DataFrame) -> bool:
    return all(dtype.kind in "iufb" for dtype in frame.infer_objects().dtypes)


def _get_used_indices(encoder: TableEncoder) -> list[int]:
    indices = {name: j for j, name in enumerate(encoder.names)}
    return [indices[column.name] for column in encoder.columns]
