"""Encode a table as numbers and texts, with column types that are fixed at fit."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from evofit.onnx_export import Tensor
from evofit.tables.cells import factorize_strings
from evofit.tables.columns import COLUMN_TYPES, Column
from evofit.tables.encoded import EncodedTable, FeatureSpec
from evofit.tables.frames import (
    DEFAULT_PARSE_OPTIONS,
    POSITIONAL_AXIS_NAME,
    ParseOptions,
    find_columns,
    get_column_names,
)
from evofit.tables.inference import TypeInferrer, fit_declared_column
from evofit.tables.onnx_inputs import export_encoding
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError, check_name
from evofit.utils.serialization import deserialize_fields, serialize_fields


@dataclass
class TableEncoder:
    names: list[str]  # of every column seen at fit; x0, x1, ... unless `has_names`
    has_names: bool
    columns: list[Column]  # those that were not dropped
    notes: list[str]  # per name, for the user: why the column was dropped or converted
    text_column_indices: list[int]  # the `columns` whose cells are in `EncodedTable.texts`

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        column_types: Mapping[Any, str] | None = None,
        options: ParseOptions = DEFAULT_PARSE_OPTIONS,
        *,
        inferrer_class: type[TypeInferrer] = TypeInferrer,
    ) -> TableEncoder:
        """Infer the types that `column_types` does not give by column name or position."""
        given_names = get_column_names(frame)
        names = given_names or [f"x{j}" for j in range(frame.shape[1])]
        declared_types = _resolve_column_types(column_types, names, options.source)
        inferrer = inferrer_class(options, drops_identifiers=len(names) > 1)
        columns: list[Column] = []
        notes, text_column_indices = [], []
        for index, (name, (_, cells)) in enumerate(zip(names, frame.items(), strict=True)):
            if index in declared_types:
                column, note = fit_declared_column(name, declared_types[index], cells, options)
            else:
                column, note = inferrer.infer_column(name, cells)
            notes.append(note)
            if column:
                if inferrer.has_informative_text(column, cells):
                    text_column_indices.append(len(columns))
                columns.append(column)
        return cls(names, given_names is not None, columns, notes, text_column_indices)

    @cached_property
    def feature_specs(self) -> list[FeatureSpec]:
        return [spec for j, c in enumerate(self.columns) for spec in c.get_feature_specs(j)]

    @property
    def level_counts(self) -> Array:
        """The number of levels of each feature; 0 unless it is categorical."""
        return np.array([spec.level_count for spec in self.feature_specs], np.intp)

    @property
    def source_column_indices(self) -> Array:
        """The index in `columns` of each feature."""
        return np.array([spec.column_index for spec in self.feature_specs], np.intp)

    def transform(
        self,
        frame: pd.DataFrame,
        caller_name: str = "the model",
        options: ParseOptions = DEFAULT_PARSE_OPTIONS,
    ) -> EncodedTable:
        """Encode `frame`. `caller_name` appears in error messages."""
        names = [column.name for column in self.columns]
        frame_indices = self.find_column_indices(names, frame, caller_name, options)
        labels = frame.columns.tolist()
        # Transposed at the end, because writing the columns of a row-major matrix is slow.
        values = np.empty((len(self.feature_specs), len(frame)))
        texts = np.empty((len(frame), len(self.text_column_indices)), object)
        # For one row, extracting each column as a Series would dominate the time.
        row = frame.to_numpy(object)[0] if len(frame) == 1 else None
        start = 0
        for index, (column, j) in enumerate(zip(self.columns, frame_indices, strict=True)):
            scalar = None if row is None else column.encode_scalar(row[j])
            if scalar is not None and index not in self.text_column_indices:
                values[start] = scalar
                start += 1
                continue
            cells = frame[labels[j]]
            block = column.encode(cells, options)
            values[start : start + block.shape[1]] = block.T
            start += block.shape[1]
            if index in self.text_column_indices:
                codes, strings = factorize_strings(cells)
                texts[:, self.text_column_indices.index(index)] = np.array(strings, object)[codes]
        return EncodedTable(np.ascontiguousarray(values.T), texts)

    def export(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Build `transform(...).values` in ONNX, from the result of `make_graph_inputs`."""
        return export_encoding(self.columns, inputs)

    def select_columns(
        self,
        frame: pd.DataFrame,
        caller_name: str = "the model",
        options: ParseOptions = DEFAULT_PARSE_OPTIONS,
    ) -> pd.DataFrame:
        """Return every column seen at fit, dropped ones included, with its order and label."""
        cells = frame.iloc[:, self.find_column_indices(self.names, frame, caller_name, options)]
        return cells.set_axis(self.names if self.has_names else range(len(self.names)), axis=1)

    def find_column_indices(
        self,
        requested_names: list[str],
        frame: pd.DataFrame,
        caller_name: str,
        options: ParseOptions,
    ) -> list[int]:
        """Match by label if both `frame` and the training table have labels, else by position."""
        labels = [str(label) for label in frame.columns.tolist()]
        has_labels = labels != [str(j) for j in range(len(labels))]
        can_match = self.has_names and frame.columns.name != POSITIONAL_AXIS_NAME
        if can_match and (has_labels or set(requested_names) <= set(labels)):
            return find_columns(requested_names, labels, options.source)
        if len(labels) != len(self.names):
            raise EvofitError(
                f"X has {frame.shape[1]} features, but {caller_name} is expecting "
                f"{len(self.names)} features as input."
            )
        names = self.names
        if not self.has_names and has_labels and _are_permuted_positions(labels):
            names = [f"x{label.removeprefix('x')}" for label in labels]
        return find_columns(requested_names, names, options.source)

    def summarize_columns(self) -> list[dict[str, str]]:
        types = {column.name: column.STORED_NAME for column in self.columns}
        return [
            {"column": name, "type": types.get(name, "dropped"), "note": note}
            for name, note in zip(self.names, self.notes, strict=True)
        ]

    def to_data(self) -> dict[str, Any]:
        return {
            "names": self.names,
            "named": self.has_names,
            "notes": self.notes,
            "columns": [{"kind": c.STORED_NAME, **serialize_fields(c)} for c in self.columns],
            "text_columns": self.text_column_indices,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> TableEncoder:
        records = map(dict, data["columns"])
        columns = [deserialize_fields(COLUMN_TYPES[r.pop("kind")], r) for r in records]
        return cls(
            data["names"], data["named"], columns, data["notes"], data.get("text_columns", [])
        )


def _are_permuted_positions(labels: list[str]) -> bool:
    """Return whether the labels are numbers out of order, such as 2, 0, 1 or x2, x0, x1."""
    digits = [label.removeprefix("x") for label in labels]
    return all(map(str.isdecimal, digits)) and digits != sorted(digits, key=int)


def find_column_position(parameter: str, key: Hashable, names: list[str], source: str) -> int:
    """Return the index of the column that `key` gives by name, or else by position."""
    if not isinstance(key, Integral) or str(key) in names:
        return find_columns([str(key)], names, source)[0]
    if not 0 <= int(key) < len(names):
        raise EvofitError(
            f"{parameter} has position {key}, but the columns of {source} are at "
            f"0 to {len(names) - 1}."
        )
    return int(key)


def _resolve_column_types(
    column_types: Mapping[Hashable, str] | None, names: list[str], source: str
) -> dict[int, str]:
    """Validate `column_types`, and return it keyed by column index."""
    if column_types is None:
        return {}
    if not isinstance(column_types, Mapping):
        raise EvofitError(
            'column_types must map columns to types, as in {"store": "category"}; '
            f"got {column_types!r:.60}."
        )
    types: dict[int, str] = {}
    for key, type_name in column_types.items():
        check_name("column type", type_name, COLUMN_TYPES)
        index = find_column_position("column_types", key, names, source)
        if types.setdefault(index, type_name) != type_name:
            raise EvofitError(
                f"column_types gives column {names[index]!r} two types, {types[index]!r} and "
                f"{type_name!r}. Choose one."
            )
    return types
