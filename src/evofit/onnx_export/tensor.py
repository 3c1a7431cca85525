"""A value in an ONNX graph. Arithmetic on tensors records the operators that will compute it."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from evofit.utils.errors import EvofitError

_SERIALS = count()
_END = np.iinfo(np.int64).max


class NotExportableError(EvofitError):
    """A component of the model has no ONNX equivalent."""

    @classmethod
    def from_component(cls, component: str, remedy: str = "") -> NotExportableError:
        remedy = remedy or "Fit with exportable=True (--exportable), which avoids such parts."
        return cls(f"{component} cannot be exported to ONNX. {remedy}")


class Tensor:
    """The result of `operator` on `inputs`. Types are promoted as in NumPy, so rounding agrees.

    Strings have dtype `object`. `loops` has the IDs of the loops whose variables it depends on.
    """

    __array_ufunc__ = None  # makes `array + tensor` call the reflected operator

    def __init__(
        self, operator: str, dtype: DTypeLike, inputs: Sequence[Tensor] = (), **attributes: Any
    ) -> None:
        self.operator, self.inputs, self.attributes = operator, list(inputs), attributes
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.serial = next(_SERIALS)
        self.loops: frozenset[int] = frozenset().union(*(each.loops for each in inputs))

    def apply(
        self, operator: str, *others: Any, dtype: DTypeLike | None = None, **attributes: Any
    ) -> Tensor:
        """Apply any ONNX operator, with this tensor as its first input."""
        inputs = [self, *(x if isinstance(x, Tensor) else make_constant(x) for x in others)]
        return Tensor(operator, self.dtype if dtype is None else dtype, inputs, **attributes)

    def get_output(self, index: int, dtype: DTypeLike) -> Tensor:
        """Return one result of an operator that has several `outputs`."""
        return Tensor("Output", dtype, [self], index=index)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return self if self.dtype == dtype else self.apply("Cast", dtype=dtype, to=np.dtype(dtype))

    def __add__(self, other: Any) -> Tensor:
        return _apply_binary("Add", self, other)

    def __radd__(self, other: Any) -> Tensor:
        return _apply_binary("Add", other, self)

    def __sub__(self, other: Any) -> Tensor:
        return _apply_binary("Sub", self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return _apply_binary("Sub", other, self)

    def __mul__(self, other: Any) -> Tensor:
        return _apply_binary("Mul", self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return _apply_binary("Mul", other, self)

    def __truediv__(self, other: Any) -> Tensor:
        return _apply_binary("Div", self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return _apply_binary("Div", other, self)

    def __matmul__(self, other: Any) -> Tensor:
        return _apply_binary("MatMul", self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return _apply_binary("MatMul", other, self)

    def __floordiv__(self, other: Any) -> Tensor:
        return _apply_binary("Div", self, other).floor()

    def __mod__(self, other: Any) -> Tensor:
        multiples: Tensor = self // other * other
        return self - multiples

    def __gt__(self, other: Any) -> Tensor:
        return _apply_binary("Greater", self, other, bool)

    def __lt__(self, other: Any) -> Tensor:
        return _apply_binary("Less", self, other, bool)

    def __le__(self, other: Any) -> Tensor:
        return _apply_binary("LessOrEqual", self, other, bool)

    def __ge__(self, other: Any) -> Tensor:
        return _apply_binary("GreaterOrEqual", self, other, bool)

    def __or__(self, other: Any) -> Tensor:
        return _apply_binary("Or", self, other)

    def __and__(self, other: Any) -> Tensor:
        return _apply_binary("And", self, other)

    def __invert__(self) -> Tensor:
        return self.apply("Not")

    def __neg__(self) -> Tensor:
        return self.apply("Neg")

    def __abs__(self) -> Tensor:
        return self.apply("Abs")

    def equals(self, other: Any) -> Tensor:
        return _apply_binary("Equal", self, other, bool)

    def maximum(self, other: Any) -> Tensor:
        return _apply_binary("Max", self, other)

    def minimum(self, other: Any) -> Tensor:
        return _apply_binary("Min", self, other)

    def clip(self, low: Any, high: Any) -> Tensor:
        """Clip values that are not NaN: ONNX leaves the result for NaN unspecified."""
        if isinstance(low, int | float):
            return self.apply("Clip", *(make_constant(x, self.dtype) for x in (low, high)))
        return self.maximum(low).minimum(high)

    def isnan(self) -> Tensor:
        return self.apply("IsNaN", dtype=bool)

    def isinf(self) -> Tensor:
        return self.apply("IsInf", dtype=bool)

    def sqrt(self) -> Tensor:
        return self.apply("Sqrt")

    def exp(self) -> Tensor:
        return self.apply("Exp")

    def log(self) -> Tensor:
        return self.apply("Log")

    def sin(self) -> Tensor:
        return self.apply("Sin")

    def tanh(self) -> Tensor:
        return self.apply("Tanh")

    def floor(self) -> Tensor:
        return self.apply("Floor")

    def softmax(self) -> Tensor:
        return self.apply("Softmax", axis=-1)

    def sum(self, axis: int, keepdims: bool = False) -> Tensor:
        counted = self.astype(float) if self.dtype == bool else self
        return counted.apply("ReduceSum", [axis], keepdims=keepdims)

    def sum_squares(self, axis: int, keepdims: bool = False) -> Tensor:
        return (self * self).sum(axis, keepdims)  # onnxruntime's own operator is slower

    def mean(self, axis: int) -> Tensor:
        return self.apply("ReduceMean", [axis], keepdims=False)

    def min(self, axis: int) -> Tensor:
        return self.apply("ReduceMin", [axis], keepdims=False)

    def any(self, axis: int) -> Tensor:
        return self.sum(axis) > 0

    def argmax(self, axis: int) -> Tensor:
        return self.apply("ArgMax", dtype=np.int64, axis=axis, keepdims=False)

    def select_smallest(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the sorted smallest values of the last axis and their indices. Ties are stable."""
        values = self.apply("TopK", [count], largest=False, outputs=2)
        return values, values.get_output(1, np.int64)

    def flatnonzero(self) -> Tensor:
        return self.apply("NonZero", dtype=np.int64).reshape(-1)

    def take(self, indices: Any, axis: int) -> Tensor:
        return self.apply("Gather", indices, axis=axis)

    def take_along_axis(self, indices: Tensor, axis: int) -> Tensor:
        return self.apply("GatherElements", indices, axis=axis)

    def slice(self, start: Any, stop: Any = None, *, axis: int) -> Tensor:
        ends = [x if isinstance(x, Tensor) else [_END if x is None else x] for x in (start, stop)]
        return self.apply("Slice", *ends, [axis])

    def get_length(self) -> Tensor:
        """Return the size of the first axis, with shape (1,)."""
        return self.apply("Shape", dtype=np.int64, end=1)

    def reshape(self, *shape: int) -> Tensor:
        """A 0 in `shape` keeps that axis's size."""
        return self.apply("Reshape", np.array(shape, np.int64))

    def expand_dims(self, axis: int) -> Tensor:
        return self.apply("Unsqueeze", [axis])


def make_constant(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    array = np.asarray(value, dtype)
    array = array.astype(object) if array.dtype.kind == "U" else array
    return Tensor("Constant", array.dtype, value=array)


def promote_types(*values: Any) -> list[Tensor]:
    dtype = np.result_type(*(x.dtype if isinstance(x, Tensor) else x for x in values))
    return [x.astype(dtype) if isinstance(x, Tensor) else make_constant(x, dtype) for x in values]


def _apply_binary(operator: str, left: Any, right: Any, dtype: DTypeLike | None = None) -> Tensor:
    first, second = promote_types(left, right)
    return first.apply(operator, second, dtype=dtype)
