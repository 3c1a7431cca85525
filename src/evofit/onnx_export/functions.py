"""Functions of several tensors: concatenation, selection, lookups and loops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from evofit.onnx_export.tensor import Tensor, make_constant, promote_types


def hstack(blocks: Sequence[Tensor], dtype: DTypeLike | None = None, axis: int = 1) -> Tensor:
    first, *others = promote_types(*blocks) if dtype is None else [b.astype(dtype) for b in blocks]
    return first.apply("Concat", *others, axis=axis) if others else first


def where(condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
    true_values, false_values = promote_types(if_true, if_false)
    return condition.apply("Where", true_values, false_values, dtype=true_values.dtype)


def lookup(keys: Tensor, table: Mapping[Any, int], default: int) -> Tensor:
    """Return `table.get(key, default)` for each key. The table's keys must fit the dtype."""
    table = table or {"" if keys.dtype == object else 0: default}  # the operator needs a key
    return keys.apply(
        "LabelEncoder",
        dtype=np.int64,
        domain="ai.onnx.ml",
        keys_tensor=np.array(list(table), keys.dtype),
        values_tensor=np.array(list(table.values()), np.int64),
        default_tensor=np.array([default], np.int64),
    )


def map_rows(body: Callable[[Tensor], Sequence[Tensor]], rows: Tensor) -> list[Tensor]:
    """Apply `body` to one row at a time, and stack the results. Use it for work whose size depends
    on the row, or that would need too much memory for all rows.
    """
    variables = _make_loop_variables([])
    results = body(rows.take(variables[0], axis=0))
    trip_count = rows.get_length().reshape()
    return _make_loop(trip_count, make_constant(True), [], variables, [variables[1], *results])


def loop_while(
    body: Callable[..., Sequence[Tensor]],
    state: Sequence[Tensor],
    condition: Callable[..., Tensor],
    max_iterations: int,
) -> list[Tensor]:
    """Replace `state` by `body(*state)` while `condition(*state)`, up to `max_iterations` times."""
    variables = _make_loop_variables(state)
    results = body(*variables[2:])
    outputs = [condition(*results), *results]
    return _make_loop(make_constant(max_iterations), condition(*state), state, variables, outputs)


def _make_loop_variables(state: Sequence[Tensor]) -> list[Tensor]:
    """Return the iteration index, whose serial is the loop ID, the condition and the state."""
    types: list[DTypeLike] = [np.int64, bool, *(each.dtype for each in state)]
    variables = [Tensor("Variable", dtype) for dtype in types]
    for variable in variables:
        variable.loops = frozenset({variables[0].serial})
    return variables


def _make_loop(
    trip_count: Tensor,
    condition: Tensor,
    state: Sequence[Tensor],
    variables: list[Tensor],
    results: list[Tensor],
) -> list[Tensor]:
    loop_id = variables[0].loops
    results = [result.apply("Identity") for result in results]  # a body must make its own outputs
    for result in results:
        result.loops |= loop_id
    inputs, outputs = [trip_count, condition, *state], results[1:]
    loop = Tensor("Loop", outputs[0].dtype, inputs, body=(variables, results), outputs=len(outputs))
    loop.loops = loop.loops.union(*(result.loops for result in results)) - loop_id
    return [loop.get_output(index, result.dtype) for index, result in enumerate(outputs)]
