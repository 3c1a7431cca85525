"""Feature expressions: the index of an encoded column, or an `Operation` on expressions.

| Operation | Value |
|---|---|
| `("+", a, b)`, and `-`, `*`, `/` | Arithmetic |
| `("scaled", a, factor)` | `a` times a constant, to be added to a value in other units |
| `("minutes", a)`, `("week", a)`, `("day", a)` | Of a time like 1430, a day of the year, a date |
| `("distance", lat, lon, lat, lon)` | Great-circle distance in kilometers |
| `("total", a, b, ...)`, `highest`, `lowest`, `range`, `gaps` | Row-wise; `gaps` counts NaN |
| `("by", key, ...)` | A grouping of the rows, which is only ever an operand |
| `("count", by)` | The group's size |
| `("mean", a, by)`, `spread`, `distinct` | Of `a` within the group; `spread` is the std |
| `("target", by, output)` | The group's target mean, which is never an operand |

The operator names are stored in models, and hashed into the keys of candidates.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, Self, TypeGuard

import numpy as np

from evofit.onnx_export import Tensor, where
from evofit.utils.arrays import Array
from evofit.utils.formatting import format_list

type Expression = int | Operation

MAX_MAGNITUDE = 1e18
_EARTH_DIAMETER_KM = 12_742.0
_MAX_LISTED_OPERANDS = 6


class Operation(tuple[Any, ...]):
    """An operator's name, its operands and its constant, if any. It serializes as a list."""

    __slots__ = ()

    def __new__(cls, name: str, *arguments: Expression | float) -> Self:
        return super().__new__(cls, (name, *arguments))

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    @property
    def name(self) -> str:
        return str(self[0])

    @property
    def operator(self) -> Operator:
        return OPERATORS[self[0]]

    @property
    def operands(self) -> tuple[Expression, ...]:
        return self[1:-1] if self.operator.has_constant else self[1:]

    @property
    def constant(self) -> Any:
        """The factor of "scaled", or the output index of "target"."""
        return self[-1]

    @property
    def grouping(self) -> Operation:
        """The "by" operand of a group aggregate."""
        grouping = self.operands[-1]
        assert isinstance(grouping, Operation)
        return grouping


class Operator(NamedTuple):
    """`template` takes the operands by position, as `{all}`, and the `{constant}`. `label` names it
    in reports. An operator without `evaluate` is a grouping or a group aggregate."""

    label: str
    template: str
    evaluate: Callable[..., Array] | None = None
    export: Callable[..., Tensor] | None = None
    has_constant: bool = False
    is_infix: bool = False


def _compute_distance(*degrees: Array) -> Array:
    """The haversine formula."""
    lat, lon, other_lat, other_lon = (np.radians(angle, dtype=float) for angle in degrees)
    north, east = np.sin((other_lat - lat) / 2), np.sin((other_lon - lon) / 2)
    square = north**2 + np.cos(lat) * np.cos(other_lat) * east**2
    return np.asarray(_EARTH_DIAMETER_KM * np.arcsin(np.sqrt(np.clip(square, 0, 1))))


def _export_distance(*degrees: Tensor) -> Tensor:
    lat, lon, other_lat, other_lon = (angle.astype(float) * (np.pi / 180) for angle in degrees)
    north, east = ((other_lat - lat) / 2).sin(), ((other_lon - lon) / 2).sin()
    # In float64, onnxruntime has only the sine. One Newton step refines float32's arcsine.
    square = north * north + (lat + np.pi / 2).sin() * (other_lat + np.pi / 2).sin() * east * east
    sine = square.clip(0, 1).sqrt()
    estimate = sine.astype(np.float32).apply("Asin").astype(float)
    angle = estimate + (sine - estimate.sin()) / (estimate + np.pi / 2).sin().maximum(1e-3)
    return where(square.isnan(), square, _EARTH_DIAMETER_KM * angle)


def _export_max(*values: Tensor) -> Tensor:
    return reduce(lambda best, value: where(best.isnan() | (value > best), value, best), values)


def _export_min(*values: Tensor) -> Tensor:
    return reduce(lambda best, value: where(best.isnan() | (value < best), value, best), values)


OPERATORS = {
    "+": Operator("sum", "{} plus {}", np.add, Tensor.__add__, is_infix=True),
    "-": Operator("difference", "{} minus {}", np.subtract, Tensor.__sub__, is_infix=True),
    "*": Operator("product", "{} times {}", np.multiply, Tensor.__mul__, is_infix=True),
    "/": Operator("ratio", "{} divided by {}", np.divide, Tensor.__truediv__, is_infix=True),
    "scaled": Operator("", "{constant:g} × {}", np.multiply, Tensor.__mul__, has_constant=True),
    "minutes": Operator(
        "minutes",
        "{} in minutes",
        lambda x: x - 40 * np.floor(x / 100),
        lambda x: x - 40 * (x // 100),
    ),
    "week": Operator("week", "week of {}", lambda x: np.floor(x / 7), lambda x: x // 7),
    "day": Operator("day", "day of {}", np.floor, Tensor.floor),
    "distance": Operator(
        "distance", "the distance from ({}, {}) to ({}, {})", _compute_distance, _export_distance
    ),
    "total": Operator(
        "total",
        "the total of {all}",
        lambda *xs: reduce(np.add, map(np.nan_to_num, xs)),
        lambda *xs: reduce(Tensor.__add__, (where(x.isnan(), 0, x) for x in xs)),
    ),
    "highest": Operator(
        "maximum", "the maximum of {all}", lambda *xs: reduce(np.fmax, xs), _export_max
    ),
    "lowest": Operator(
        "minimum", "the minimum of {all}", lambda *xs: reduce(np.fmin, xs), _export_min
    ),
    "range": Operator(
        "range",
        "the range of {all}",
        lambda *xs: reduce(np.fmax, xs) - reduce(np.fmin, xs),
        lambda *xs: _export_max(*xs) - _export_min(*xs),
    ),
    "gaps": Operator(
        "missing count",
        "the number of missing values among {all}",
        lambda *xs: np.sum(np.isnan(xs), axis=0),
        lambda *xs: reduce(Tensor.__add__, (x.isnan().astype(x.dtype) for x in xs)),
    ),
    "by": Operator("", "{all}"),
    "count": Operator("count", "the number of rows with its {}"),
    "mean": Operator("group mean", "the mean {} of its {}"),
    "spread": Operator("group std", "the standard deviation of {} in its {}"),
    "distinct": Operator("distinct count", "the number of distinct {} in its {}"),
    "target": Operator("target mean", "the {constant} in its {}", has_constant=True),
}


def deserialize_expressions(data: Sequence[Any]) -> tuple[Expression, ...]:
    """Return the expressions whose operations JSON has turned into lists."""
    return tuple(
        Operation(x[0], *deserialize_expressions(x[1:])) if isinstance(x, list | tuple) else x
        for x in data
    )


def iterate_operations(expression: Expression) -> Iterator[Operation]:
    return (x for x in iterate_subexpressions(expression) if isinstance(x, Operation))


def iterate_subexpressions(expression: Expression) -> Iterator[Expression]:
    """Yield the nodes in post-order."""
    if isinstance(expression, Operation):
        for operand in expression.operands:
            yield from iterate_subexpressions(operand)
    yield expression


def get_input_indices(expression: Expression) -> list[int]:
    return sorted({x for x in iterate_subexpressions(expression) if isinstance(x, int)})


def is_target_mean(expression: Expression) -> TypeGuard[Operation]:
    return isinstance(expression, Operation) and expression.name == "target"


def format_expression(
    expression: Expression, names: Sequence[str], classes: Sequence[str] = ()
) -> str:
    """Return text such as "price minus the mean price of its store", from the columns' `names`."""
    if isinstance(expression, int):
        return names[expression]
    operands = [
        f"({text})" if isinstance(operand, Operation) and operand.operator.is_infix else text
        for operand in expression.operands
        for text in [format_expression(operand, names)]
    ]
    constant = expression.constant
    if expression.name == "target":
        constant = f"share of {classes[constant]!r}" if classes else "mean target"
    elif expression.name == "week":
        operands[0] = operands[0].removeprefix("day of ")
    elif expression.name != "by" and len(operands) > _MAX_LISTED_OPERANDS:
        operands = [*operands[:3], f"{len(operands) - 3} more"]
    listed = format_list(operands, quote=False, last=" and ")
    return expression.operator.template.format(*operands, all=listed, constant=constant)


def mask_overflow(values: Array) -> Array:
    """Return float32 values, with NaN for overflows such as a division by zero."""
    return np.where(np.abs(values) < MAX_MAGNITUDE, values, np.nan).astype(np.float32, copy=False)


def encode_key_values(values: Array) -> Array:
    """Replace NaN with infinity, so that missing values form a group of their own."""
    return np.where(np.isnan(values), np.inf, values)


class Evaluator(ABC):
    """Evaluates expressions on the rows of `X`. Values in `cache` are not computed again."""

    def __init__(self, X: Array) -> None:
        self.X = X
        self.cache: dict[Expression, Array] = {}

    def __call__(self, expression: Expression) -> Array:
        if (values := self.cache.get(expression)) is not None:
            return values
        if isinstance(expression, int):
            values = self.cache[expression] = np.ascontiguousarray(self.X[:, expression])
            return values
        if not (operator := expression.operator).evaluate:
            return self.evaluate_aggregate(expression)
        constants = [self.X.dtype.type(expression.constant)] if operator.has_constant else []
        values = operator.evaluate(*map(self, expression.operands), *constants)
        return values.astype(self.X.dtype, copy=False)

    @abstractmethod
    def evaluate_aggregate(self, aggregate: Operation) -> Array: ...
