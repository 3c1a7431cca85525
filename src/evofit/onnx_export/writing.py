"""Verify an exported model against the original, and only then write its file."""

import json
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evofit.onnx_export.runtime import open_session
from evofit.onnx_export.tensor import NotExportableError, Tensor
from evofit.storage.files import PathLike, write_atomically
from evofit.utils.arrays import Array
from evofit.utils.errors import import_extra
from evofit.utils.formatting import format_list

_TOLERANCE = 1e-3  # of an output's standard deviation
_RELATIVE_TOLERANCE = 1e-6  # of its magnitude, for an output that is nearly constant
_MAX_MISMATCH_FRACTION = 0.01  # a row may round to either side of a split or a threshold
# The keys of the metadata "stored_values", and their descriptions.
_VALUE_KINDS = {
    "levels": "the category values of",
    "keys": "the distinct numbers of",
    "rows": "transformed training rows of",
}


class GraphInputs(dict[str, Tensor], ABC):
    """Each column's normalized values by name, which derive from the graph's `placeholders`.

    Attributes:
        level_columns: the columns whose category levels the graph holds.
        personal_columns: those whose values may identify a person.
    """

    level_columns: list[str]
    personal_columns: set[str]

    def __init__(self, placeholders: dict[str, Tensor]) -> None:
        super().__init__(placeholders)
        self.placeholders = placeholders

    @abstractmethod
    def check_encoding(self) -> None:
        """Raise if the graph would read some kind of value differently from the model."""


@dataclass
class OnnxExport:
    """A graph, and its `expected` outputs for `sample_inputs`. Inputs are keyed by column name.

    Attributes:
        caveat: a known reason for the graph to differ from the original model.
        key_columns: the columns whose distinct numbers the graph holds, as keys of lookup tables.
        row_columns: those for which it holds transformed training rows.
    """

    inputs: GraphInputs
    outputs: dict[str, Tensor]
    sample_inputs: dict[str, Array]
    expected: dict[str, Array]
    metadata: dict[str, Any]
    caveat: str = ""
    key_columns: Sequence[str] = ()
    row_columns: Sequence[str] = ()

    @property
    def stored_values(self) -> dict[str, list[str]]:
        """The columns whose training values the graph holds, by the kind of value."""
        lists = self.inputs.level_columns, self.key_columns, self.row_columns
        return {kind: list(names) for kind, names in zip(_VALUE_KINDS, lists, strict=True) if names}

    def describe_stored_values(self) -> str:
        parts = [f"{_VALUE_KINDS[kind]} {format_list(x)}" for kind, x in self.stored_values.items()]
        return f"The ONNX file holds {'; '.join(parts) or 'no values of any column'}."

    def write(self, path: PathLike, verbose: int = 0) -> None:
        self.inputs.check_encoding()
        placeholders = self.inputs.placeholders
        names = make_input_names(placeholders, self.outputs)
        columns = {names[column]: x.attributes["kind"] for column, x in placeholders.items()}
        metadata = self.metadata | {"columns": columns, "stored_values": self.stored_values}
        shapes = {name: values.shape[1:] for name, values in self.expected.items()}
        content = _serialize_graph(placeholders, self.outputs, shapes, metadata)
        feeds = {names[column]: values for column, values in self.sample_inputs.items()}
        actual = open_session(content).run(None, feeds)
        self._check_outputs(dict(zip(self.outputs, actual, strict=True)))
        with write_atomically(path) as file:
            file.write(content)
        if verbose:
            print(self.describe_stored_values(), file=sys.stderr)
        stored = {name for names in self.stored_values.values() for name in names}
        if personal := sorted(stored & self.inputs.personal_columns):
            warnings.warn(
                f"The ONNX file holds values of {format_list(personal)}, which may identify "
                "people. Share it as you would the data, or fit without those columns.",
                stacklevel=3,
            )

    def _check_outputs(self, actual: dict[str, Array]) -> None:
        mismatches = {x: _find_mismatched_rows(actual[x], self.expected[x]) for x in actual}
        fraction, name = max((rows.mean(), x) for x, rows in mismatches.items())
        if fraction <= _MAX_MISMATCH_FRACTION:
            return
        problem = f"The exported {name!r} differs from the model's on {fraction:.0%} of rows."
        if not self.caveat:
            raise NotExportableError(f"{problem} Nothing was written. Please report this as a bug.")
        warnings.warn(f"{problem} {self.caveat}", stacklevel=4)


def run_graph(
    inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], feeds: Mapping[str, Array]
) -> dict[str, Array]:
    """Return the values of two-dimensional `outputs`. `inputs` and `feeds` have the same keys."""
    names = make_input_names(inputs, outputs)
    content = _serialize_graph(inputs, outputs, dict.fromkeys(outputs, (None,)), {})
    values = open_session(content).run(None, {names[column]: feeds[column] for column in inputs})
    return dict(zip(outputs, values, strict=True))


def _serialize_graph(
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    shapes: Mapping[str, tuple[Any, ...]],
    metadata: Mapping[str, Any],
) -> bytes:
    import_extra("onnx", "onnx")
    from google.protobuf.message import EncodeError

    from evofit.onnx_export.protobuf import build_model

    names = make_input_names(inputs, outputs)
    renamed = {names[column]: tensor for column, tensor in inputs.items()}
    model = build_model(renamed, outputs, shapes, {k: json.dumps(v) for k, v in metadata.items()})
    try:
        return bytes(model.SerializeToString())
    except EncodeError as error:
        remedy = "Fit a smaller one, with max_predict_ms (--max-predict-ms)."
        raise NotExportableError.from_component("A model of over 2 GB", remedy) from error


def make_input_names(columns: Iterable[str], outputs: Iterable[str]) -> dict[str, str]:
    """Return each column's input name: `_` is appended to an empty name or an output's name."""
    names = {column: column for column in columns}
    for column in sorted(names.keys() & {"", *outputs}):
        while names[column] in {"", *outputs, *names}:
            names[column] += "_"
    return names


def _find_mismatched_rows(actual: Array, expected: Array) -> Array:
    actual, expected = (x.reshape(len(expected), -1) for x in (actual, expected))
    if expected.dtype.kind != "f":
        return np.asarray((actual != expected).any(axis=1))
    allowed = _TOLERANCE * expected.std(axis=0) + _RELATIVE_TOLERANCE * np.abs(expected).max()
    return np.asarray(~(np.abs(actual - expected) <= allowed).all(axis=1))
