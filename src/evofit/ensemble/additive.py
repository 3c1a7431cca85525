"""Merges an ensemble of additive models into one set of lookup tables.

The members are summed on the scale of the link. Each pair's table is then purified (Lengerich et
al., 2020): whatever depends on one of its features alone moves into that feature's own table.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from evofit.ensemble.bagging import BaggedModel
from evofit.ensemble.meta_learner import MetaLearner
from evofit.ensemble.model import Model
from evofit.ensemble.unknown_levels import UnknownLevelMarginalizer
from evofit.features.generator import FeatureBatch
from evofit.learners.additive.learner import MAX_PAIRS
from evofit.learners.additive.terms import Term, pack_terms, unpack_terms
from evofit.preprocessing.binning import MAX_EDGES, Binner
from evofit.preprocessing.preprocessor import Preprocessor
from evofit.tables.columns import CategoryColumn
from evofit.utils.arrays import Array

type Key = tuple[int, ...]  # a term's features, ascending

_MAX_COUNTED_ROWS = 50_000
_PURIFICATION_ROUNDS = 20


class Axis(NamedTuple):
    """One binning of a feature. Generated features are numbered after the encoded ones."""

    feature_index: int
    edges: Array
    level_count: int

    def map_bins(self, source: Axis) -> Array:
        """Return, for each of its bins, the bin of `source` that holds that bin's midpoint."""
        if self.level_count:
            return np.arange(self.level_count + 1)
        bounds = np.array([-1e300, *self.edges, 1e300])
        return np.append(0, source.edges.searchsorted((bounds[:-1] + bounds[1:]) / 2, "right") + 1)


@dataclass
class _Tables:
    """`axes` is keyed by the feature, and the number of features in its term."""

    intercept: Array
    axes: dict[tuple[int, int], Axis] = field(default_factory=dict)
    tables: dict[Key, Array] = field(default_factory=dict)

    def add_table(self, axes: list[Axis], table: Array) -> None:
        """Add it after resampling. The first table with a feature sets that feature's axis."""
        if axes[0].feature_index > axes[-1].feature_index:
            axes, table = axes[::-1], table.swapaxes(0, 1)
        for i, axis in enumerate(axes):
            own = self.axes.setdefault((axis.feature_index, len(axes)), axis)
            table = table.take(own.map_bins(axis), i)
        key = tuple(axis.feature_index for axis in axes)
        self.tables[key] = self.tables.get(key, 0) + table

    def refine_axis(self, axis: Axis) -> None:
        """Add the edges of `axis` to its feature's own table, if the binner has room for them."""
        index = axis.feature_index
        if (own := self.axes.get((index, 1))) is not None:
            refined = own._replace(edges=np.union1d(own.edges, axis.edges))
            if len(refined.edges) <= MAX_EDGES:
                self.axes[index, 1] = refined
                self.tables[index,] = self.tables[index,][refined.map_bins(own)]

    def get_axes(self, key: Key) -> list[Axis]:
        return [self.axes[j, len(key)] for j in key]


def merge_additive_members(
    model: Model, values: Array, weights: Array, frame: pd.DataFrame
) -> Model:
    """Return `model` with one member, whose tables have mean 0 on the encoded rows `values`.

    `frame` has those rows' original cells, from which the levels take their spelling.
    """
    if not model.members:
        return model
    merged, stride = _sum_members(model), 1 + len(values) // _MAX_COUNTED_ROWS
    features, weights = compute_term_inputs(model, values[::stride]), weights[::stride]
    binned = _make_binner([*merged.axes.values()]).transform(features).T.astype(int)
    bins = dict(zip(merged.axes, binned, strict=True))
    masses = {key: np.zeros(table.shape[:-1]) for key, table in merged.tables.items()}
    for key, mass in masses.items():
        np.add.at(mass, tuple(bins[j, len(key)] for j in key), weights / weights.sum())
    keys = _normalize_tables(merged, masses)
    columns = list(dict.fromkeys((j, len(key)) for key in keys for j in key))
    terms = [Term(tuple(columns.index((j, len(k))) for j in k), merged.tables[k]) for k in keys]
    state = pack_terms(terms, merged.intercept, model.objective.link)
    state["fractions"] = np.concatenate([np.empty(0), *(masses[key].ravel() for key in keys)])
    state["labels"] = [_list_labels(model, j, values, frame) for j in range(values.shape[1])]
    binner = _make_binner([merged.axes[column] for column in columns])
    preprocessor = Preprocessor([binner], None, []).to_data()
    fold_model = {"preparation": preprocessor, "line": None, "target": None, "learner": state}
    generated = list(range(features.shape[1] - values.shape[1]))
    return replace(
        model,
        # An unknown level has its own row in each table, so predictions stay sums of rows.
        unknown_levels=UnknownLevelMarginalizer.fit(values, []),
        members=[BaggedModel("additive", [fold_model], [1.0], feature_indices=generated)],
        meta_learner=MetaLearner(np.ones(1), np.zeros(model.objective.output_count)),
    )


def compute_term_inputs(model: Model, values: Array) -> Array:
    """Return the encoded features `values` with all the model's generated features appended."""
    batch, expressions = FeatureBatch(values.astype(model.dtype)), model.features.expressions
    generated = [expressions.generate_features(batch)] if expressions else []
    return batch.append_features(*generated).values


def list_tables(model: Model, member: BaggedModel, fold: int) -> list[tuple[list[Axis], Array]]:
    """Return the axes and the table of each term of one fold model."""
    fold_model, width = member.fold_models[fold], len(model.encoder.feature_specs)
    binner = Binner.from_data(fold_model["preparation"]["quantities"][0])
    indices = [*range(width), *(width + i for i in member.feature_indices)]
    axes = [
        Axis(indices[j], binner.get_edges(i), int(binner.level_counts[i]))
        for i, j in enumerate(binner.column_indices)
    ]
    terms = unpack_terms(fold_model["learner"])
    return [([axes[i] for i in term.columns], term.table) for term in terms]


def _sum_members(model: Model) -> _Tables:
    meta, link = model.meta_learner, model.objective.link
    merged, weights = _Tables(np.zeros(1)), meta.weights * meta.inverse_temperature
    if link == "identity":
        merged.intercept = meta.bias
    elif link == "log":  # the weighted geometric mean replaces the arithmetic one
        merged.intercept, weights = np.log(weights.sum(keepdims=True)), weights / weights.sum()
    for index in (-weights).argsort(kind="stable"):
        member = model.members[index]
        for fold, factor in enumerate(member.inverse_temperatures):
            factor *= weights[index] / len(member.fold_models)
            intercept = member.fold_models[fold]["learner"]["intercept"]
            merged.intercept = merged.intercept + factor * intercept
            for axes, table in list_tables(model, member, fold):
                if len(axes) == 1:
                    merged.refine_axis(axes[0])
                merged.add_table(axes, factor * table)
    return merged


def _list_labels(model: Model, index: int, values: Array, frame: pd.DataFrame) -> list[str]:
    """Return each known level's first spelling, or [] if the feature is not a column's category."""
    encoder = model.encoder
    column = encoder.columns[encoder.feature_specs[index].column_index]
    if not isinstance(column, CategoryColumn):
        return []
    codes, rows = np.unique(values[:, index].astype(int), return_index=True)
    cells = dict(zip(codes, frame.iloc[rows, encoder.names.index(column.name)], strict=True))
    return [x and str(cells.get(code, x)).strip() for code, x in enumerate(column.levels)]


def _normalize_tables(merged: _Tables, masses: dict[Key, Array]) -> list[Key]:
    """Purify, prune and center the tables. Return the kept ones, by size and then by variance."""
    from scipy.ndimage import gaussian_filter

    def compute_variance(key: Key) -> float:
        table = merged.tables[key].copy()
        if len(key) == 2:
            _purify_pair(table, masses[key])
        return float((masses[key][..., None] * table**2).sum())

    pairs: list[tuple[int, ...]] = [key for key in masses if len(key) == 2]
    pairs.sort(key=compute_variance, reverse=True)
    for rank, key in enumerate(pairs):
        mass, axes = masses[key], merged.get_axes(key)
        if rank < MAX_PAIRS:  # the counts' noise would make the features' own shapes jagged
            mass = gaussian_filter(mass, [len(axis.edges) / 10 for axis in axes])
        effects = _purify_pair(merged.tables[key], mass)
        for axis, effect in zip(axes, effects, strict=True):
            merged.add_table([axis], effect)
    singles: list[tuple[int, ...]] = [key for key in masses if len(key) == 1]
    for key in singles + pairs[:MAX_PAIRS]:
        table = merged.tables[key]
        mean = np.tensordot(masses[key], table, len(key))
        merged.intercept, table[:] = merged.intercept + mean, table - mean
        _clear_unseen_bins(table, masses[key], merged.get_axes(key))
    return sorted(singles, key=compute_variance, reverse=True) + pairs[:MAX_PAIRS]


def _make_binner(axes: list[Axis]) -> Binner:
    indices, level_counts = [x.feature_index for x in axes], [x.level_count for x in axes]
    return Binner.from_edges(indices, [axis.edges for axis in axes], level_counts)


def _purify_pair(table: Array, mass: Array) -> list[Array]:
    """Subtract from `table` its weighted row and column means, and return those."""
    effects = [np.zeros((size, table.shape[2])) for size in mass.shape]
    for _ in range(_PURIFICATION_ROUNDS):
        for effect, view, weights in zip(
            effects, (table, table.swapaxes(0, 1)), (mass, mass.T), strict=True
        ):
            means = np.einsum("ij,ijk->ik", weights, view) / (weights.sum(axis=1)[:, None] + 1e-300)
            effect += means
            view -= means[:, None]
    return effects


def _clear_unseen_bins(table: Array, mass: Array, axes: list[Axis]) -> None:
    """A missing value or an unknown level that training never saw gets the mean contribution, 0."""
    for i, axis in enumerate(axes):
        unseen = -1 if axis.level_count else 0
        if not mass.take(unseen, i).any():
            table.swapaxes(0, i)[unseen] = 0
