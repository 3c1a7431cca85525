"""Known, past-only and static columns as standardised numbers and indicators."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from evofit.tables.columns import CategoryColumn, Column, NumberColumn
from evofit.tables.encoder import TableEncoder
from evofit.tables.frames import ParseOptions
from evofit.utils.arrays import Array


@dataclass
class CovariateEncoder:
    """A number gives a standardised value, and an indicator if it had missing values at fit. A
    category gives an indicator for each of its `max_levels` most frequent levels.

    Attributes:
        table_encoder: None if there is no column.
        moments: (columns, 2), each column's mean and standard deviation.
        has_missing: per column, whether it had missing values at fit.
    """

    table_encoder: TableEncoder | None
    moments: Array
    has_missing: list[bool]
    max_levels: int

    @classmethod
    def fit(
        cls, frame: pd.DataFrame, types: dict[str, str], options: ParseOptions, max_levels: int
    ) -> CovariateEncoder:
        if not frame.shape[1]:
            return cls(None, np.zeros((0, 2)), [], max_levels)
        types = {name: kind for name, kind in types.items() if name in frame}
        table_encoder = TableEncoder.fit(frame, types, options)
        table_encoder.text_column_indices = []
        table_encoder.columns = [
            column
            for column in table_encoder.columns
            if isinstance(column, NumberColumn | CategoryColumn)
        ]
        encoder = cls(table_encoder, np.zeros((0, 2)), [], max_levels)
        values, is_missing = encoder.parse_columns(frame, options)
        finite = [column[~np.isnan(column)] for column in values]
        moments = [(v.mean(), v.std() or 1) if len(v) else (0, 1) for v in finite]
        encoder.moments = np.array(moments, float).reshape(-1, 2)
        encoder.has_missing = is_missing.any(axis=1).tolist()
        return encoder

    @property
    def columns(self) -> list[Column]:
        return self.table_encoder.columns if self.table_encoder else []

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def feature_count(self) -> int:
        return len(self.encode_values(np.zeros((len(self.columns), 0))))

    def parse_columns(self, frame: pd.DataFrame, options: ParseOptions) -> tuple[Array, Array]:
        """Return the numbers or level codes, and which are missing; both are (columns, rows)."""
        if self.table_encoder is None or not self.columns:
            return np.zeros((0, len(frame))), np.zeros((0, len(frame)), bool)
        values = self.table_encoder.transform(frame, "Forecaster", options).values.T
        return values, np.isnan(values) | frame[self.names].isna().to_numpy().T

    def encode_values(self, values: Array) -> Array:
        """Return the features, shape (features, rows), of `values` from `parse_columns`."""
        features = []
        for index, column in enumerate(self.columns):
            if isinstance(column, CategoryColumn):
                is_binary = len(column.levels) == 2 and not column.rare_levels
                level_count = 1 if is_binary else min(len(column.levels), self.max_levels)
                features += [values[index] == code for code in range(level_count)]
                continue
            mean, std = self.moments[index]
            features.append(np.nan_to_num((values[index] - mean) / std))
            if self.has_missing[index]:
                features.append(np.isnan(values[index]))
        return np.array(features, np.float32).reshape(len(features), values.shape[1])

    def encode_frame(self, frame: pd.DataFrame, options: ParseOptions) -> Array:
        return self.encode_values(self.parse_columns(frame, options)[0])

    def summarize_columns(self, role: str) -> list[dict[str, str]]:
        """Return each column's name, role and note, including columns that were dropped."""
        rows = self.table_encoder.summarize_columns() if self.table_encoder else []
        return [
            {"column": row["column"], "role": role, "type": row["type"], "note": row["note"]}
            if row["type"] != "dropped"
            else {
                "column": row["column"],
                "role": "dropped",
                "type": "",
                "note": row["note"] or "it is neither a number nor a category",
            }
            for row in rows
        ]

    def to_data(self) -> dict[str, Any]:
        return {
            "table_encoder": self.table_encoder and self.table_encoder.to_data(),
            "moments": self.moments,
            "has_missing": self.has_missing,
            "max_levels": self.max_levels,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> CovariateEncoder:
        table_encoder = data["table_encoder"] and TableEncoder.from_data(data["table_encoder"])
        return cls(table_encoder, data["moments"], data["has_missing"], data["max_levels"])
