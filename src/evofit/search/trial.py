"""A trial, its outcome, and its journal record."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike, fspath
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from evofit.space import Params, describe_value
from evofit.utils.arrays import Array

type Value = float | tuple[float, ...]
NAN = float("nan")
_NO_EXTRAS: Mapping[str, Any] = MappingProxyType({})


class Outcome(NamedTuple):
    """An objective's value, with the trial's state, learning curve and extras."""

    value: Any
    state: str = "complete"
    violation: float = 0.0
    reports: tuple[Value, ...] = ()
    details: Any = None  # JSON data for the caller of the search
    steps: tuple[float, ...] = ()  # of the reports; empty for 1, 2, 3 and so on
    extras: Mapping[str, Any] | None = None


class Trial:
    """One configuration and, once told, its result.

    Attributes:
        number, params, value: its index in the order of asking, its parameters and its score.
        state: "running", "complete", "pruned", "infeasible" or "failed".
        error, traceback: why it failed.
        reports, steps: its learning curve. `steps` is empty if they are 1, 2, 3 and so on.
        extras: the metrics and paths that it recorded.
        seconds, elapsed: its duration, and the search's elapsed seconds when it finished.

    Example:
        >>> import evofit as ef
        >>> trial = ef.Search({"n": ef.Int(1, 9)}).ask()
        >>> trial.number, trial.state
        (0, 'running')
    """

    params: Params

    def __init__(self, genome: Array, ids: list[int]) -> None:
        self.genome = genome
        self.ids = ids  # the optimiser's ids that are pending on this result
        self.number = -1
        self.state = "running"
        self.value: Value = NAN
        self.seconds = self.elapsed = NAN

    # Most trials never set these, and class-level defaults cost nothing per instance.
    violation = 0.0
    reports: tuple[Value, ...] = ()
    steps: tuple[float, ...] = ()
    extras = _NO_EXTRAS
    details: Any = None
    error: str | None = None
    traceback: str | None = None

    def __repr__(self) -> str:
        return f"Trial({self.number}, {self.params}, {self.state}, value={self.value})"

    def record(self, /, **extras: Any) -> None:
        """Store metrics, paths or other values with the trial. They become columns of `trials`.

        Args:
            extras: values by name. Paths are stored as strings, and arrays as lists.

        Example:
            >>> trial.record(epochs=12)
            >>> trial.extras
            {'epochs': 12}
        """
        self.extras = {**self.extras, **to_json_data(extras)}

    def to_record(self) -> dict[str, Any]:
        results = {k: v for k, v in vars(self).items() if k in _RESULT_KEYS and v is not NAN}
        if containers := [str(k) for k, v in self.params.items() if type(v) in _CONTAINERS]:
            results["containers"] = containers
        return {
            "kind": "trial",
            "number": self.number,
            "params": {str(name): describe_value(value) for name, value in self.params.items()},
            "genome": self.genome.tolist(),
            **results,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any], params: Params | None = None) -> Trial:
        """Without `params`, values that are not plain data are restored as their descriptions."""
        trial = cls(np.array(record["genome"], float), [])
        trial.number = record["number"]
        trial.params = _parse_stored_params(record) if params is None else params
        for name in _RESULT_KEYS & record.keys():
            value = record[name]
            setattr(trial, name, value if name == "details" else _convert_lists_to_tuples(value))
        return trial


# Attributes that are stored under their own names, which therefore never change.
_RESULT_KEYS = {"state", "value", "violation", "reports", "steps", "extras", "details"}
_RESULT_KEYS |= {"error", "traceback", "seconds", "elapsed"}
_CONTAINERS = (tuple, list, dict)


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if type(value) is list else value


def _parse_stored_params(record: dict[str, Any]) -> Params:
    params = dict(record["params"])
    for name in record.get("containers", ()):
        with suppress(ValueError, SyntaxError):  # it contains non-literal objects
            params[name] = ast.literal_eval(params[name])
    return params


def reports_to_losses(reports: Sequence[Value], signs: Sequence[float]) -> Array:
    """Return (reports, reported objectives) losses: lower is better."""
    table = np.array(reports, float).reshape(len(reports), -1)
    return np.asarray(table * np.resize(signs, table.shape[1]))


def to_json_data(value: Any) -> Any:
    """Convert paths to strings, arrays and tensors to lists, and other objects to descriptions."""
    if isinstance(value, PathLike):
        return fspath(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_data(item) for item in value]
    return value if isinstance(value, float) else describe_value(value)
