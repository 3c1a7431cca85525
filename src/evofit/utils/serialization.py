"""Stored names of dataclass fields, and integrity checks for stored models.

`evofit.load` runs every model on rows of missing values, so NumPy detects most mismatched shapes.
The checks here cover the rest: compiled loops, which have no bounds checks; numbers that size an
allocation; and arrays of which a prediction reads only some rows.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from evofit.utils.errors import EvofitError


class CorruptModelError(EvofitError):
    """A stored model differs from what evofit wrote. Its argument describes the defect."""

    def __str__(self) -> str:
        return f"The model is damaged: {self.args[0]}."


def stored_as(key: str) -> dict[str, str]:
    """Return field metadata that declares the field's key in stored files, which never changes."""
    return {"stored_key": key}


def serialize_fields(instance: Any) -> dict[str, Any]:
    """Return a dataclass's field values by stored key. Every field must declare its key."""
    return {f.metadata["stored_key"]: getattr(instance, f.name) for f in fields(instance)}


def deserialize_fields[T](cls: type[T], data: Mapping[str, Any]) -> T:
    """Return the instance that `serialize_fields` stored. An unknown key raises KeyError."""
    names = {f.metadata["stored_key"]: f.name for f in fields(cls)}  # type: ignore[arg-type]
    return cls(**{names[key]: value for key, value in data.items()})


def check_integrity(condition: Any, message: str) -> None:
    if not condition:
        raise CorruptModelError(message)


def check_arrays(state: Mapping[str, Any], **specs: str) -> dict[str, int]:
    """Check arrays against specs (a dtype, then axis names), and return each axis's length.

    Example:
        >>> state = {"rows": np.ones((5, 2)), "weights": np.ones(5)}
        >>> check_arrays(state, rows="float64 n width", weights="floating n")
        {'n': 5, 'width': 2}
    """
    lengths: dict[str, int] = {}
    for name, spec in specs.items():
        array, (kind, *axes) = state[name], spec.split()
        is_array = isinstance(array, np.ndarray) and array.ndim == len(axes)
        is_valid = is_array and np.issubdtype(array.dtype, getattr(np, kind))
        check_integrity(is_valid, f"{name!r} has the wrong dtype or number of dimensions")
        for axis, length in zip(axes, array.shape, strict=True):
            is_consistent = lengths.setdefault(axis, length) == length
            check_integrity(is_consistent, f"{name!r} has the wrong size")
    return lengths
