"""Recognize identifier columns."""

import re

import numpy as np

from evofit.utils.arrays import Array

_ID_SUFFIX = r"(^|[\W_])(?i:u?u?id|key|no|nr)$|[a-z]I[dD]$"
# An entity's identifier may repeat. A row's identifier is dropped, so "mass number" is not one.
_ENTITY_NAME = re.compile(
    rf"{_ID_SUFFIX}|(?i:(^|[\W_])number$|#$"
    r"|^(customer|client|patient|user|subject|account|person|member|device|student)(_?id)?$)"
)
_ROW_NAME = re.compile(rf"{_ID_SUFFIX}|(^|[\W_])(?i:idx|index|row|serial)$|^Unnamed")
_TIME_NAME = re.compile(
    r"(?i)^[tx]$|time|year|month|week|day|hour|minute|second|step|period|epoch|age"
)
_MIN_ROWS = 20


def has_identifier_name(name: str) -> bool:
    """Return whether a column name, such as `order_id` or `customer`, suggests an identifier."""
    return _ENTITY_NAME.search(name) is not None


def is_row_identifier(name: str, values: Array) -> bool:
    """Return whether `values` are unique integers named like an identifier, or a row counter."""
    if len(values) < _MIN_ROWS or (values != np.round(values)).any():
        return False
    if _ROW_NAME.search(name):
        return len(np.unique(values)) == len(values)
    is_counter = values[0] in (0, 1) and bool((np.diff(values) == 1).all())
    return is_counter and not _TIME_NAME.search(name)
