"""The one place where evofit loads onnxruntime."""

import os
from typing import Any

from evofit.utils.errors import import_extra


def open_session(model: bytes | str, thread_count: int = 1, extra: str = "onnx") -> Any:
    """Return a CPU session for a serialised model or a path. `extra` installs onnxruntime.

    Telemetry is off unless the user has set ORT_DISABLE_TELEMETRY=0.
    """
    # The variable acts only before onnxruntime loads; the call also covers an earlier import.
    is_disabled = os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") != "0"
    runtime = import_extra("onnxruntime", extra)
    if is_disabled:
        runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = thread_count
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
