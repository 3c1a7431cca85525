"""The inputs of an exported graph, and the sample rows that compare it with its model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeGuard

import numpy as np
import pandas as pd

from evofit.onnx_export import NotExportableError, Tensor, hstack, where
from evofit.onnx_export.writing import GraphInputs, run_graph
from evofit.tables import onnx_ops
from evofit.tables.columns import COLUMN_TYPES, CategoryColumn, Column, DateColumn, NumberColumn
from evofit.tables.frames import DEFAULT_PARSE_OPTIONS
from evofit.tables.personal_data import is_personal_column
from evofit.utils.arrays import Array, Rng, make_rng

_ROW_COUNT = 200
_MISSING_FRACTION = 0.1  # of a column's cells, unseen levels included
_DATE_RANGE_DAYS = 800
_MAX_CHECKED_LEVELS = 1000
_UNSEEN_LEVEL = "never seen"
# Placeholders for "no date" and "no end", the ends of a leap day, and both sides of the epoch.
_EDGE_DATES = ["0001-01-01T12", "1753-01-01", "1899-12-30", "1969-12-31T23:59:59.5", "1970-01-01"]
_EDGE_DATES += ["2024-02-29T23:59:59", "2100-03-01", "2999-07-01", "9999-12-31"]
_SEED_LABEL = "trial rows"


class _ColumnInputs(GraphInputs):
    def __init__(self, columns: Sequence[Column]) -> None:
        kinds = _get_input_kinds(columns)
        super().__init__(
            {
                name: Tensor("Input", float if kind in ("number", "date") else object, kind=kind)
                for name, kind in kinds.items()
            }
        )
        self._columns = list({id(column): column for column in columns}.values())
        if names := [name for name, tensor in self.items() if tensor.dtype == object]:
            stripped = onnx_ops.export_strip(hstack([self[name].expand_dims(1) for name in names]))
            self.update({name: stripped.take(j, axis=1) for j, name in enumerate(names)})
        for column in self._columns:
            if _is_long_integer(column) and self[column.name].dtype == object:
                magnitude = abs(column.origin) + max(-column.low, column.high)
                self[column.name] = onnx_ops.export_parse_integer(self[column.name], magnitude)
        for name in [name for name, kind in kinds.items() if kind == "date"]:
            # As a double, the placeholder 9999-12-31 23:59:59.999999 is the next midnight.
            end = onnx_ops.YEAR_10000_SECONDS
            self[name] = where(self[name].equals(end), end - 1e-4, self[name])
        categories = [column for column in self._columns if isinstance(column, CategoryColumn)]
        self.level_columns = list(dict.fromkeys(x.name for x in categories if any(x.levels)))
        self.personal_columns = {x.name for x in self._columns if is_personal_column(x)}

    def check_encoding(self) -> None:
        """Compare the graph's encoding with `encode`, on the extremes of each column's values."""
        rng, kinds = make_rng(0, _SEED_LABEL), _get_input_kinds(self._columns)
        edges = {column.name: _list_edge_values(column, rng) for column in self._columns}
        size = max(map(len, edges.values()))
        feeds = {
            name: _convert_to_input(np.resize(x, size), kinds[name]) for name, x in edges.items()
        }
        outputs = {"encoded": export_encoding(self._columns, self)}
        widths = [len(column.get_feature_specs(0)) for column in self._columns]
        blocks = np.hsplit(
            run_graph(self.placeholders, outputs, feeds)["encoded"], np.cumsum(widths)
        )
        for column, actual in zip(self._columns, blocks, strict=False):
            cells = _convert_to_cells(column, feeds[column.name][: len(edges[column.name])])
            expected = column.encode(cells, DEFAULT_PARSE_OPTIONS)
            matches = np.isclose(actual[: len(cells)], expected, 1e-12, 1e-9, equal_nan=True)
            for row in np.flatnonzero(~matches.all(axis=1)):
                raise NotExportableError(
                    f"The ONNX file would read {str(cells[row])!r:.60} in column {column.name!r} "
                    "differently from predict. Nothing was written. Please report this as a bug."
                )


def make_graph_inputs(columns: Sequence[Column]) -> GraphInputs:
    """Return a tensor per column name: stripped strings for a category, and doubles otherwise."""
    if not columns:
        component = "A model that reads no column"
        raise NotExportableError.from_component(component, "Its prediction is a constant.")
    types = {column.name: type(column) for column in columns}
    for column in columns:
        if type(column) is not types[column.name]:
            component = f"Column {column.name!r}, whose type differs between the targets,"
            remedy = "Give it one, with column_types (--type)."
            raise NotExportableError.from_component(component, remedy)
    return _ColumnInputs(columns)


def export_encoding(columns: Sequence[Column], inputs: Mapping[str, Tensor]) -> Tensor:
    """Return the (rows, features) encoding of `columns`, from the result of `make_graph_inputs`."""
    blocks, sources = [], []
    for column_type in COLUMN_TYPES.values():
        indices = [j for j, column in enumerate(columns) if type(column) is column_type]
        if pairs := [_subtract_origin(columns[j], inputs[columns[j].name]) for j in indices]:
            cells = hstack([values.expand_dims(1) for _, values in pairs])
            blocks.append(column_type.export([column for column, _ in pairs], cells))
            sources += [j for j in indices for _ in columns[j].get_feature_specs(j)]
    return hstack(blocks).take(np.argsort(sources, kind="stable").astype(np.int64), axis=1)


def _subtract_origin(column: Column, values: Tensor) -> tuple[Column, Tensor]:
    """Return a long integer's exact offset from its origin, and the column that encodes that."""
    if not (_is_long_integer(column) and isinstance(values, onnx_ops.LongInteger)):
        return column, values
    correction = values.rounding_error - float(column.origin - int(float(column.origin)))
    return replace(column, origin=0), (values - float(column.origin)) + correction


def _get_input_kinds(columns: Sequence[Column]) -> dict[str, str]:
    """Return each input's type in the metadata. An "integer" is a string: a double would round."""
    kinds = {column.name: column.STORED_NAME for column in columns}
    return kinds | {column.name: "integer" for column in columns if _is_long_integer(column)}


def _is_long_integer(column: Column) -> TypeGuard[NumberColumn]:
    return isinstance(column, NumberColumn) and column.origin != 0


def _list_edge_values(column: Column, rng: Rng) -> Array:
    """Return values of every kind that training may have seen, as Python objects."""
    values: list[object]
    if isinstance(column, CategoryColumn):
        lists = column.levels, column.rare_levels, column.spellings
        texts = [text for x in lists for text in x[:: 1 + len(x) // _MAX_CHECKED_LEVELS]]
        texts += ["", _UNSEEN_LEVEL]
        padding = rng.choice(list(onnx_ops.WHITESPACE), (min(len(texts), 30), 2))
        values = [*texts, *(f"{a}{x} {b}" for (a, b), x in zip(padding, texts, strict=False))]
    elif isinstance(column, DateColumn):
        edges = np.array(_EDGE_DATES, "datetime64[ms]").astype(np.int64) / 1000
        values = [*edges, *_sample_numbers(column, {}, rng), np.nan]
    else:
        assert isinstance(column, NumberColumn)
        low, high = np.nan_to_num([column.low, column.high], posinf=1, neginf=0).tolist()
        values = [low, high, 0, np.nan, np.inf, -np.inf]
        if column.origin:
            ends = column.origin + int(low), column.origin, column.origin + int(high)
            values = [*(end + k for end in ends for k in (-1, 0, 1, 2, 7777)), 0, np.nan]
    return np.array(values, object)


def _convert_to_input(values: Array, kind: str) -> Array:
    if kind == "integer":
        return np.array([str(int(x)) if abs(x) < np.inf else "" for x in values], object)
    return values.astype(object if kind == "category" else float)


def _convert_to_cells(column: Column, values: Array) -> pd.Series:
    """Return the values of a graph input as `predict` takes them."""
    if not isinstance(column, DateColumn):
        return pd.Series(values, name=column.name)
    milliseconds = np.round(1000 * np.nan_to_num(values)).astype(np.int64).astype("datetime64[ms]")
    cells = pd.Series(milliseconds, name=column.name).mask(np.isnan(values))
    return cells.dt.tz_localize("UTC") if column.time_zone else cells


def generate_sample_inputs(
    columns: Sequence[Column], typical_values: Mapping[str, Array], *, include_missing: bool = True
) -> dict[str, Array]:
    """Return graph inputs by column name. Even rows have no missing value.

    Values are drawn from the column's `typical_values`, in the user's units or in days since a date
    column's origin; or else from its levels or its training range.
    """
    rng, inputs, kinds = make_rng(0, _SEED_LABEL), {}, _get_input_kinds(columns)
    for column in columns:
        is_missing = rng.random(_ROW_COUNT) < 2 * _MISSING_FRACTION * include_missing
        is_missing[::2] = False
        if isinstance(column, CategoryColumn):
            # Skewed towards the first levels, which are the most frequent.
            codes = (len(column.levels) * rng.random(_ROW_COUNT) ** 3).astype(np.intp)
            levels = np.array([*column.levels, ""], object)[codes]
            values = np.where(is_missing, rng.choice(["", _UNSEEN_LEVEL], _ROW_COUNT), levels)
        else:
            values = np.where(is_missing, np.nan, _sample_numbers(column, typical_values, rng))
        inputs[column.name] = _convert_to_input(values, kinds[column.name])
    return inputs


def _sample_numbers(column: Column, typical_values: Mapping[str, Array], rng: Rng) -> Array:
    typical = typical_values.get(column.name)
    if isinstance(column, DateColumn):
        days = (
            rng.uniform(0, _DATE_RANGE_DAYS, _ROW_COUNT)
            if typical is None
            else rng.choice(typical, _ROW_COUNT)
        )
        return np.asarray(np.round(onnx_ops.SECONDS_PER_DAY * (column.origin + days)))
    assert isinstance(column, NumberColumn)
    low, high = np.nan_to_num([column.low, column.high], posinf=1, neginf=0)
    if column.origin:  # exact integers, which `typical_values` cannot hold
        return np.array(
            [column.origin + int(x) for x in rng.uniform(low, high, _ROW_COUNT)], object
        )
    return np.asarray(
        rng.uniform(low, high, _ROW_COUNT) if typical is None else rng.choice(typical, _ROW_COUNT)
    )


def make_sample_frame(
    names: list[str], has_names: bool, columns: Sequence[Column], inputs: Mapping[str, Array]
) -> pd.DataFrame:
    """Convert graph `inputs` to a frame for `predict`, with all the training columns `names`."""
    cells = {column.name: _convert_to_cells(column, inputs[column.name]) for column in columns}
    frame = pd.DataFrame(cells).reindex(columns=names)
    return frame if has_names else frame.set_axis(range(frame.shape[1]), axis=1)
