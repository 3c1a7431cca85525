"""An additive model's lookup tables as a DataFrame, and the feature values that index them."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from evofit.ensemble.additive import Axis, compute_term_inputs, list_tables
from evofit.ensemble.model import Model
from evofit.features.expressions import format_expression
from evofit.objectives.losses import Classification, Regression, SquaredError
from evofit.tables.columns import DateColumn, NumberColumn
from evofit.tables.encoded import FeatureKind
from evofit.utils.arrays import Array

INTERCEPT, MISSING, OTHER = "(intercept)", "(missing)", "(other)"
_AXIS_COLUMNS = ["feature", "value", "lower", "upper"]
_WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


@dataclass
class ShapeFunctions:
    """`model` is the result of `merge_additive_members`. It may have no member."""

    model: Model

    def build_frame(self) -> pd.DataFrame:
        """Return a row for each cell of each table; with more than two classes, for each class."""
        model, factor, intercept = self.model, *self._get_units()
        parts = [pd.DataFrame({"term": [INTERCEPT], "fraction": 1.0})]
        values, start = [intercept[None]], 0
        for axes, table in self._tables:
            size = table[..., 0].size
            fractions = self._state["fractions"][start : start + size].reshape(table.shape[:-1])
            cells, table = self._describe_table(axes, table, fractions)
            parts.append(cells)
            values.append(factor * table)
            start += size
        columns = ["term", *_AXIS_COLUMNS, *(f"{name}_2" for name in _AXIS_COLUMNS)]
        frame = pd.concat(parts, ignore_index=True).reindex(columns=[*columns, "fraction"])
        if isinstance(model.objective, Classification) and len(intercept) > 1:
            frame = frame.merge(pd.DataFrame({"class": model.objective.classes}), how="cross")
        frame["contribution"] = np.concatenate(values).ravel()
        frame.attrs = self._describe_link()
        return frame

    def compute_features(self, values: Array) -> pd.DataFrame:
        """Return each term's features for encoded rows, as `build_frame` describes them."""
        inputs, columns = compute_term_inputs(self.model, values), {}
        for axis in (axes[0] for axes, _ in self._tables if len(axes) == 1):
            index = axis.feature_index
            if axis.level_count:
                column = np.array(self._list_labels(index), object)[inputs[:, index].astype(int)]
            else:
                column = self._convert_numbers(index, inputs[:, index])
            columns[self._names[index]] = column
        return pd.DataFrame(columns, range(len(values)))

    @cached_property
    def _tables(self) -> list[tuple[list[Axis], Array]]:
        return list_tables(self.model, self.model.members[0], 0) if self.model.members else []

    @property
    def _state(self) -> dict[str, Any]:
        return dict(self.model.members[0].fold_models[0]["learner"])

    @property
    def _objective(self) -> Any:
        """With an exposure, the tables give the prediction per unit of it."""
        exposure = self.model.exposure
        return exposure.objective if exposure else self.model.objective

    @cached_property
    def _names(self) -> list[str]:
        """The encoded and then the generated features' names, made unique."""
        names = [spec.name for spec in self.model.encoder.feature_specs]
        generated = self.model.features.expressions
        unique = dict.fromkeys([INTERCEPT])
        for name in names + [
            format_expression(x, names) for x in (generated.expressions if generated else ())
        ]:
            while name in unique:
                name += "_"
            unique[name] = None
        return list(unique)[1:]

    def _get_units(self) -> tuple[float, Array]:
        """Return the factor from raw scores to contributions, and the converted intercept."""
        objective, model = self._objective, self.model
        if model.members:
            intercept = self._state["intercept"]
        else:
            baseline = model.meta_learner(np.empty((0, 1, objective.output_count)))
            intercept = objective.apply_link(baseline)[0]
            intercept = np.diff(intercept) if objective.n_classes == 2 else intercept
        if not isinstance(objective, Regression):
            sign = 1 if objective.positive_index or objective.n_classes > 2 else -1
            return sign, sign * intercept
        if objective.link == "log":
            return 1, intercept + np.log(objective.scale)
        return objective.scale, intercept * objective.scale + objective.center

    def _describe_link(self) -> dict[str, Any]:
        objective = self._objective
        if not isinstance(objective, Regression):
            return {"link": "logit" if objective.n_classes <= 2 else "softmax"}
        is_log1p = isinstance(objective, SquaredError) and objective.log_scale
        link = "log1p" if is_log1p else objective.link
        return {"link": link, "lower_bound": float(objective.lower_bound)}

    def _describe_table(
        self, axes: list[Axis], table: Array, fractions: Array
    ) -> tuple[pd.DataFrame, Array]:
        """Return the cells' descriptions and their (cells, outputs) values."""
        frames = []
        for i, axis in enumerate(axes):
            starts = np.arange(1, table.shape[i])  # a category has no bin for missing values
            if not axis.level_count:  # adjacent bins with equal contributions become one
                differs = np.diff(table, axis=i).swapaxes(0, i).reshape(len(starts), -1).any(axis=1)
                axis = axis._replace(edges=axis.edges[differs[1:]])
                starts = np.array([0, 1, *starts[1:][differs[1:]]])
            table, fractions = table.take(starts, i), np.add.reduceat(fractions, starts, i)
            frames.append(self._describe_axis(axis).add_suffix("_2" * i))
        cells = frames[0] if len(axes) == 1 else frames[0].merge(frames[1], how="cross")
        term = " & ".join(self._names[axis.feature_index] for axis in axes)
        return cells.assign(term=term, fraction=fractions.ravel()), table.reshape(len(cells), -1)

    def _describe_axis(self, axis: Axis) -> pd.DataFrame:
        index = axis.feature_index
        if axis.level_count:
            return pd.DataFrame({"feature": self._names[index], "value": self._list_labels(index)})
        bounds = [-np.inf, *self._convert_numbers(index, axis.edges).tolist(), np.inf]
        texts = [self._format_bound(index, bound) for bound in bounds]
        ranges = [f"[{lower}, {upper})" for lower, upper in pairwise(texts)]
        columns = [
            self._names[index],
            [MISSING, *ranges],
            [np.nan, *bounds[:-1]],
            [np.nan, *bounds[1:]],
        ]
        return pd.DataFrame(dict(zip(_AXIS_COLUMNS, columns, strict=True)))

    def _list_labels(self, index: int) -> list[str]:
        if isinstance(self._get_column(index), DateColumn):
            return [*_WEEKDAYS, MISSING]
        labels = [f"{x}_" if x in (MISSING, OTHER) else x for x in self._state["labels"][index]]
        return [*(label or MISSING for label in labels), OTHER]

    def _get_column(self, index: int) -> object:
        """Return the source column of an encoded feature, and None for a generated one."""
        specs = self.model.encoder.feature_specs
        return self.model.encoder.columns[specs[index].column_index] if index < len(specs) else None

    def _is_instant(self, index: int) -> bool:
        specs = self.model.encoder.feature_specs
        return index < len(specs) and specs[index].kind == FeatureKind.INSTANT

    def _convert_numbers(self, index: int, values: Array) -> Array:
        """Return encoded values in the user's units; an instant as days since 1970."""
        column = self._get_column(index)
        if column is None or self.model.dtype == "float32":  # to the decimals that they stand for
            distinct, inverse = np.unique(values.astype(np.float32), return_inverse=True)
            values = distinct.astype(str).astype(float)[inverse]
        if isinstance(column, NumberColumn):
            return np.asarray(values * column.scale + column.shift + float(column.origin))
        return values + (
            column.origin if isinstance(column, DateColumn) and self._is_instant(index) else 0
        )

    def _format_bound(self, index: int, bound: float) -> str:
        if self._is_instant(index) and np.isfinite(bound):
            return str(np.datetime64(round(bound * 86_400), "s")).removesuffix("T00:00:00")
        return repr(bound).removesuffix(".0")


def is_additive(model: Model) -> bool:
    """Return whether `merge_additive_members` made the model's member."""
    return any("fractions" in member.fold_models[0]["learner"] for member in model.members)
