"""Serialization of tensors as an ONNX model, with common subexpressions written once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from evofit.onnx_export.tensor import Tensor

# Opset 20 is the first that can split strings.
_OPSETS = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 4)]
_OUTERMOST = -1


def build_model(
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    shapes: Mapping[str, tuple[int, ...]],
    metadata: Mapping[str, str],
) -> onnx.ModelProto:
    """Return the model. `shapes` has the shape of one row of each output."""
    prefix = "~"
    while any(name.startswith(prefix) for name in [*inputs, *outputs]):
        prefix += "~"
    empty = helper.make_graph([], "evofit", [], [])
    model = helper.make_model_gen_version(empty, opset_imports=_OPSETS, producer_name="evofit")
    helper.set_model_props(model, dict(metadata))
    graph, writer = model.graph, _Writer(inputs, prefix)
    for tensor in _sort_topologically(outputs.values()):
        writer.add_tensor(tensor)
    graph.node.extend(writer.nodes[_OUTERMOST])
    graph.initializer.extend(writer.constants)
    for name, tensor in inputs.items():
        graph.input.append(_make_value_info(name, tensor, ["rows"]))
    for name, tensor in outputs.items():
        graph.node.append(helper.make_node("Identity", [writer.get_name(tensor)], [name]))
        graph.output.append(_make_value_info(name, tensor, ["rows", *shapes[name]]))
    return model


def _sort_topologically(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Return all dependencies of `outputs`. A tensor has a higher serial than its inputs."""
    found: dict[int, Tensor] = {}
    pending = list(outputs)
    while pending:
        if (tensor := pending.pop()).serial not in found:
            found[tensor.serial] = tensor
            variables, results = tensor.attributes.get("body", ((), ()))
            pending += [*tensor.inputs, *variables, *results]
    return [found[serial] for serial in sorted(found)]


class _Writer:
    """`nodes` are grouped by the innermost loop that they depend on."""

    def __init__(self, inputs: Mapping[str, Tensor], prefix: str) -> None:
        self.nodes: dict[int, list[onnx.NodeProto]] = defaultdict(list)
        self.constants: list[onnx.TensorProto] = []
        self._prefix = prefix
        self._names = {tensor.serial: name for name, tensor in inputs.items()}
        self._written: dict[tuple[int, bytes], str] = {}

    def get_name(self, tensor: Tensor) -> str:
        return self._names[tensor.serial]

    def add_tensor(self, tensor: Tensor) -> None:
        if tensor.operator == "Input":
            return
        name = f"{self._prefix}{len(self._names)}"
        if tensor.operator == "Output":
            name = _make_output_name(self.get_name(tensor.inputs[0]), tensor.attributes["index"])
        elif tensor.operator != "Variable":
            name = self._write_tensor(tensor, name)
        self._names[tensor.serial] = name

    def _write_tensor(self, tensor: Tensor, name: str) -> str:
        """Return the name of the tensor, or of an identical earlier one."""
        loop, is_constant = max(tensor.loops, default=_OUTERMOST), tensor.operator == "Constant"
        value = tensor.attributes["value"] if is_constant else None
        proto: Any = self._make_node(tensor) if value is None else numpy_helper.from_array(value)
        # Each of a loop's results needs a name of its own.
        if tensor.operator != "Identity":
            key = loop, sha256(proto.SerializeToString()).digest()
            if (earlier := self._written.setdefault(key, name)) != name:
                return earlier
        if is_constant:
            proto.name = name
            self.constants.append(proto)
        else:
            count = tensor.attributes.get("outputs", 1)
            proto.name = name
            proto.output.extend(_make_output_name(name, index) for index in range(count))
            self.nodes[loop].append(proto)
        return name

    def _make_node(self, tensor: Tensor) -> onnx.NodeProto:
        node = onnx.NodeProto(op_type=tensor.operator, input=map(self.get_name, tensor.inputs))
        for name, value in tensor.attributes.items():
            if name == "domain":
                node.domain = value
            elif name == "body":
                node.attribute.append(helper.make_attribute(name, self._make_subgraph(*value)))
            elif name != "outputs":
                node.attribute.append(_make_attribute(name, value))
        return node

    def _make_subgraph(self, variables: list[Tensor], results: list[Tensor]) -> onnx.GraphProto:
        # The iteration count and the condition are scalars. The state's shapes are inferred.
        inputs = [
            _make_value_info(self.get_name(variable), variable, [] if index < 2 else None)
            for index, variable in enumerate(variables)
        ]
        outputs = [_make_value_info(self.get_name(result), result, None) for result in results]
        return helper.make_graph(self.nodes.pop(variables[0].serial), "body", inputs, outputs)


def _make_output_name(name: str, index: int) -> str:
    return f"{name}.{index}" if index else name


def _make_attribute(name: str, value: Any) -> onnx.AttributeProto:
    """Set lists directly: `helper` checks each item, and a forest has millions."""
    kinds = onnx.AttributeProto
    if isinstance(value, np.dtype):
        value = helper.np_dtype_to_tensor_dtype(value)
    elif name.endswith("_tensor"):
        value = numpy_helper.from_array(value)
    elif isinstance(value, np.ndarray):
        if value.dtype.kind == "f":
            return kinds(name=name, type=kinds.FLOATS, floats=value.tolist())
        if value.dtype.kind == "S":
            return kinds(name=name, type=kinds.STRINGS, strings=value.tolist())
        return kinds(name=name, type=kinds.INTS, ints=value.tolist())
    return helper.make_attribute(name, value)


def _make_value_info(name: str, tensor: Tensor, shape: list[Any] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)
