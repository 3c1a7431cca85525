"""ONNX graph construction. Each component has an `export` method that builds on this package.

| Module | Responsibility |
|---|---|
| `tensor` | A graph value, with NumPy's operators and type promotion |
| `functions` | Concatenation, selection, lookups and loops |
| `nearest` | Exact nearest neighbor search |
| `protobuf` | Serialization. Only this module needs the `onnx` package |
| `runtime` | Opens onnxruntime sessions, with telemetry off |
| `writing` | Verification against the original model, and writing the file |
"""

from evofit.onnx_export.functions import hstack, lookup, loop_while, map_rows, where
from evofit.onnx_export.tensor import NotExportableError, Tensor, make_constant

__all__ = ["NotExportableError", "Tensor", "make_constant"]
__all__ += ["hstack", "lookup", "loop_while", "map_rows", "where"]
