"""Lookup tables on binned columns, and their stored form."""

from typing import NamedTuple

import numpy as np

from evofit.learners.base import Predictor, State
from evofit.objectives.links import INVERSE_LINKS, export_inverse_link
from evofit.onnx_export import Tensor, make_constant
from evofit.utils.arrays import Array
from evofit.utils.serialization import check_arrays, check_integrity


class Term(NamedTuple):
    """`table` has an axis for each of one or two binned `columns`, and then one for the outputs."""

    columns: tuple[int, ...]
    table: Array


def pack_terms(terms: list[Term], intercept: Array, link: str) -> State:
    """A single column is stored as a pair with itself, with a second axis of size 0."""
    columns = [(term.columns[0], term.columns[-1]) for term in terms]
    shapes = [(*term.table.shape[:-1], 0)[:2] for term in terms]
    tables = [term.table.reshape(-1, len(intercept)) for term in terms]
    return {
        "columns": np.array(columns, np.int64).reshape(-1, 2),
        "shapes": np.array(shapes, np.int64).reshape(-1, 2),
        "values": np.concatenate([np.empty((0, len(intercept))), *tables]),
        "intercept": intercept,
        "link": link,
    }


def unpack_terms(state: State) -> list[Term]:
    tables = np.split(state["values"], _get_addressing(state)[0][1:])
    terms = zip(state["columns"].tolist(), state["shapes"].tolist(), tables, strict=False)
    return [
        Term(tuple(columns[: 1 + bool(width)]), table.reshape(*filter(None, (height, width)), -1))
        for columns, (height, width), table in terms
    ]


def make_term_predictor(state: State) -> Predictor:
    starts, strides = _get_addressing(state)

    def predict(X: Array) -> Array:
        bins = X.astype(np.int64)
        first, second = (bins[:, state["columns"][:, i]] * strides[:, i] for i in (0, 1))
        cells = (starts + first + second).T
        # Adding term by term rounds alike in every row, which keeps monotonicity exact.
        scores = np.tile(state["intercept"], (len(X), 1))
        for indices in cells:
            scores += state["values"].take(indices, axis=0)
        return INVERSE_LINKS[state["link"]](scores)

    return predict


def export_terms(state: State, X: Tensor) -> Tensor:
    starts, strides = _get_addressing(state)
    bins = X.astype(np.int64)
    first, second = (bins.take(state["columns"][:, i], axis=1) * strides[:, i] for i in (0, 1))
    values = make_constant(state["values"]).take(first + second + starts, axis=0)
    scores = values.sum(axis=1) + state["intercept"]
    return export_inverse_link(state["link"], scores, len(state["intercept"]))


def _get_addressing(state: State) -> tuple[Array, Array]:
    """Return each term's first cell, (terms,), and the strides of its columns, (terms, 2)."""
    forms = {"columns": "int64 terms two", "shapes": "int64 terms two"}
    check_arrays(state, **forms, values="float64 cells outputs", intercept="float64 outputs")
    heights, widths = state["shapes"].T
    strides = np.column_stack([np.maximum(widths, 1), widths > 0])
    sizes = heights * strides[:, 0]
    check_integrity(sizes.sum() == len(state["values"]), "its tables and their shapes disagree")
    return sizes.cumsum() - sizes, strides
