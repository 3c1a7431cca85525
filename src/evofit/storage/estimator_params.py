"""Serialisation of an estimator's constructor parameters."""

from typing import Any

import numpy as np

from evofit.optimizers import ES, GA, SSE
from evofit.utils.errors import EvofitError
from evofit.utils.serialization import deserialize_fields, serialize_fields

_ALGORITHMS: dict[str, type[ES | GA | SSE]] = {cls.STORED_NAME: cls for cls in (ES, GA, SSE)}
# These describe the machine that fitted the model, not the one that loads it.
_MACHINE_SPECIFIC_PARAMS = ("run_dir", "executor", "n_jobs")


def serialize_params(params: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters that are plain data. Others revert to their defaults on loading."""
    stored = {}
    for name, value in params.items():
        if isinstance(value, ES | GA | SSE):
            stored[name] = {"algorithm": value.STORED_NAME, **serialize_fields(value)}
        elif name not in _MACHINE_SPECIFIC_PARAMS and _is_plain_data(value):
            stored[name] = _serialize_value(value)
    return stored


def deserialize_params(stored: dict[str, Any]) -> dict[str, Any]:
    try:
        return {name: _deserialize_value(value) for name, value in stored.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EvofitError(f"The model's stored parameters are damaged: {error!r}.") from error


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_plain_data(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    return value is None or isinstance(value, bool | int | float | str | np.number | np.bool_)


def _serialize_value(value: Any) -> Any:
    """A dict becomes a list of pairs, because JSON would convert its keys to strings."""
    if isinstance(value, dict):
        return {"items": _serialize_value(list(value.items()))}
    return list(map(_serialize_value, value)) if isinstance(value, list | tuple) else value


def _deserialize_value(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_deserialize_value, value))
    if not isinstance(value, dict):
        return value
    if "items" in value:
        return {_make_hashable(key): _deserialize_value(item) for key, item in value["items"]}
    settings = dict(value)
    return deserialize_fields(_ALGORITHMS[settings.pop("algorithm")], settings)


def _make_hashable(key: Any) -> Any:
    return tuple(map(_make_hashable, key)) if isinstance(key, list) else key
