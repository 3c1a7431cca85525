"""Parameter types. Each maps its values to positions in [0, 1] and back."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from evofit.utils.arrays import Array


def describe_value(value: Any) -> Any:
    """Return `value` if it is a JSON scalar, or else a repr that is the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, set | frozenset):
        return repr(sorted(map(repr, value)))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def is_same_value(a: Any, b: Any) -> bool:
    """Compare by value, recursing into containers, arrays and scikit-learn estimators."""
    if a is b:
        return True
    if isinstance(a, bool | np.bool_) != isinstance(b, bool | np.bool_):
        return False
    if type(a) is type(b) and not isinstance(a, type):
        if hasattr(a, "get_params"):
            return is_same_value(a.get_params(deep=False), b.get_params(deep=False))
        if isinstance(a, dict):
            return a.keys() == b.keys() and all(is_same_value(a[key], b[key]) for key in a)
        if isinstance(a, list | tuple):
            return len(a) == len(b) and all(map(is_same_value, a, b, strict=False))
        if isinstance(a, np.ndarray):
            return np.array_equal(a, b)
        if isinstance(a, float) and math.isnan(a):
            return math.isnan(b)
    try:
        equal = a == b
    except ValueError:  # arrays of different shapes
        return False
    return isinstance(equal, bool | np.bool_) and bool(equal)


class Parameter(ABC):
    """`when={"kernel": ["rbf", "poly"]}` makes a parameter active only for those values."""

    when: Mapping[str, Any] | None

    @property
    @abstractmethod
    def level_count(self) -> int:
        """The number of distinct values; 0 for a continuous range."""

    @abstractmethod
    def find_definition_error(self) -> str | None:
        """Return what is invalid in the constructor's arguments, or None."""

    @abstractmethod
    def decode_positions(self, positions: Array) -> list[Any]: ...

    @abstractmethod
    def encode_value(self, value: Any) -> float | None:
        """Return the position of `value`, or None if it is outside the parameter's domain."""

    def with_conditions(self, when: Mapping[str, Any]) -> Parameter:
        """Return a copy whose conditions are `when`."""
        parameter = copy(self)
        object.__setattr__(parameter, "when", when)
        return parameter

    def positions_to_levels(self, positions: Array) -> Array:
        levels: Array = np.minimum(np.floor(positions * self.level_count), self.level_count - 1)
        return levels

    def levels_to_positions(self, levels: Any) -> Any:
        return (levels + 0.5) / self.level_count


@dataclass(frozen=True)
class _Range(Parameter):
    low: float
    high: float
    _: KW_ONLY
    log: bool = False
    step: float | None = None
    when: Mapping[str, Any] | None = None

    def find_definition_error(self) -> str | None:
        if not all(isinstance(x, Real) and math.isfinite(x) for x in (self.low, self.high)):
            return f"low and high must be finite numbers; got {self.low!r} and {self.high!r}"
        if self.low > self.high:
            return f"low must be <= high; got {self.low} and {self.high}"
        if self.log and self.low <= 0:
            return f"low must be > 0 on a log scale; got {self.low}"
        if self.step is not None and not (isinstance(self.step, Real) and self.step > 0):
            return f"step must be > 0; got {self.step!r}"
        return None

    @property
    def level_count(self) -> int:
        if self.step is None:
            return int(self.low == self.high)
        return math.floor((self.high - self.low) / self.step + 1e-9) + 1

    @property
    def _log_bounds(self) -> tuple[float, float]:
        """On a grid they extend by half a step, so that the end values get full-width bins."""
        if self.step is None:
            return math.log(self.low), math.log(self.high)
        upper = self.low + (self.level_count - 0.5) * self.step
        return math.log(max(self.low - self.step / 2, self.low / 2)), math.log(upper)

    def _decode_log_scale(self, positions: Array) -> Array:
        start, end = self._log_bounds
        values: Array = np.exp(start + positions * (end - start))
        return values

    def _encode_log_scale(self, values: Any) -> Any:
        start, end = self._log_bounds
        return np.clip((np.log(values) - start) / (end - start), 0, 1)

    def positions_to_levels(self, positions: Array) -> Array:
        if not self.log or self.step is None:
            return super().positions_to_levels(positions)
        steps = np.rint((self._decode_log_scale(positions) - self.low) / self.step)
        levels: Array = np.clip(steps, 0, self.level_count - 1)
        return levels

    def levels_to_positions(self, levels: Any) -> Any:
        if not self.log or self.step is None:
            return super().levels_to_positions(levels)
        return self._encode_log_scale(self.low + levels * self.step)

    def encode_value(self, value: Any) -> float | None:
        if not isinstance(value, Real) or not self.low <= float(value) <= self.high:
            return None
        offset = float(value) - self.low
        if self.level_count:
            steps = offset / (self.step or 1)
            is_on_grid = abs(steps - round(steps)) < 1e-6
            return float(self.levels_to_positions(round(steps))) if is_on_grid else None
        return float(self._encode_log_scale(value) if self.log else offset / (self.high - self.low))


@dataclass(frozen=True)
class Float(_Range):
    """A real-valued parameter.

    Args:
        low, high: the inclusive bounds.
        log: search on a logarithmic scale, for a range that spans orders of magnitude.
        step: restrict values to the grid low, low + step and so on.
        when: a condition such as `{"kernel": ["rbf", "poly"]}`, under which it is active.

    Example:
        >>> import evofit as ef
        >>> space = {"rate": ef.Float(1e-4, 1, log=True), "dropout": ef.Float(0, 0.5, step=0.1)}
    """

    def decode_positions(self, positions: Array) -> list[Any]:
        if self.step is not None:
            # Decimal arithmetic, so that three steps of 0.1 are 0.3.
            low, step = Decimal(str(self.low)), Decimal(str(self.step))
            levels = self.positions_to_levels(positions).tolist()
            return [min(float(low + int(k) * step), float(self.high)) for k in levels]
        linear = self.low + positions * (self.high - self.low)
        values = self._decode_log_scale(positions) if self.log else linear
        return list(np.clip(values, self.low, self.high).tolist())


@dataclass(frozen=True)
class Int(_Range):
    """An integer parameter.

    Args:
        low, high: the inclusive bounds.
        log: search on a logarithmic scale, for a range that spans orders of magnitude.
        step: the distance between values.
        when: a condition such as `{"kernel": ["rbf", "poly"]}`, under which it is active.

    Example:
        >>> import evofit as ef
        >>> space = {"layers": ef.Int(1, 3), "last": ef.Int(8, 64, step=8, when={"layers": 3})}
    """

    _: KW_ONLY
    step: int = 1

    def find_definition_error(self) -> str | None:
        if error := super().find_definition_error():
            return error
        if self.step is None or any(x != int(x) for x in (self.low, self.high, self.step)):
            return f"low, high and step must be integers; got {self.low}, {self.high}, {self.step}"
        return None

    @property
    def level_count(self) -> int:
        return (int(self.high) - int(self.low)) // int(self.step) + 1

    def decode_positions(self, positions: Array) -> list[Any]:
        low, step, last = int(self.low), int(self.step), self.level_count - 1
        levels = self.positions_to_levels(positions).tolist()
        return [low + min(int(k), last) * step for k in levels]


@dataclass(frozen=True, init=False)
class Choice(Parameter):
    """A categorical parameter whose values are any Python objects.

    Args:
        values: a list. Dicts, lists and tuples in it may contain nested parameters.
        ordered: whether the values are ordinal, so that adjacent ones give similar results.
        when: a condition such as `{"kernel": ["rbf", "poly"]}`, under which it is active.

    Example:
        >>> import evofit as ef
        >>> space = {"how": ef.Choice([{"kind": "line"}, {"kind": "tree", "depth": ef.Int(1, 9)}])}
    """

    values: Sequence[Any]
    ordered: bool
    when: Mapping[str, Any] | None

    def __init__(
        self, values: Iterable[Any], *, ordered: bool = False, when: Mapping[str, Any] | None = None
    ) -> None:
        if isinstance(values, set | frozenset):
            values = sorted(values, key=repr)  # a set's order differs between processes
        if isinstance(values, Iterable) and not isinstance(values, str):
            # Deduplicated by type too: in scikit-learn, max_features=1 and 1.0 differ.
            scalar = bool | int | float | str | None
            unique = {(type(v), v) if isinstance(v, scalar) else id(v): v for v in list(values)}
            values = tuple(unique.values())
        for name, value in {"values": values, "ordered": ordered, "when": when}.items():
            object.__setattr__(self, name, value)

    def find_definition_error(self) -> str | None:
        is_valid = isinstance(self.values, tuple) and self.values
        return None if is_valid else f"values must be a non-empty list; got {self.values!r}"

    @property
    def level_count(self) -> int:
        return len(self.values)

    def decode_positions(self, positions: Array) -> list[Any]:
        levels = self.positions_to_levels(positions).astype(np.intp)
        return [self.values[k] for k in levels.tolist()]

    def encode_value(self, value: Any) -> float | None:
        equal = [k for k, choice in enumerate(self.values) if is_same_value(choice, value)]
        same_type = [k for k in equal if type(self.values[k]) is type(value)]
        return float(self.levels_to_positions((same_type or equal)[0])) if equal else None
