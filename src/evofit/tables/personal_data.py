"""Recognize columns whose values may identify a person."""

import re

from evofit.tables.columns import CategoryColumn, Column, NumberColumn, TextColumn
from evofit.tables.identifiers import has_identifier_name

MIN_IDENTIFIER_LEVELS = 12

_PERSONAL_NAME = re.compile(
    r"(?i)e-?mail|phone|mobile|(?<![a-z])(ssn|iban|ip|tel)(?![a-z])|passport|address|login|name$"
)
# An email address, or a code with a long run of digits or of hexadecimal digits.
_PERSONAL_VALUE = re.compile(r"(?i)\S@\S+\.\w|\d(?:[ ().-]{0,2}\d){6}|[0-9a-f]{12}")
_MIN_IDENTIFIER_NUMBER = 10_000  # a smaller one, such as a room number, identifies nobody


def has_personal_values(column: Column) -> bool:
    """Return whether most of a category's levels are email addresses or long codes."""
    levels = [x for x in column.levels[:50] if x] if isinstance(column, CategoryColumn) else []
    return sum(bool(_PERSONAL_VALUE.search(level)) for level in levels) > len(levels) / 2


def is_personal_column(column: Column) -> bool:
    """Return whether a column's name or stored values are like those of an identifier."""
    is_named = has_identifier_name(column.name) or bool(_PERSONAL_NAME.search(column.name))
    if isinstance(column, CategoryColumn):
        has_many_levels = len(column.levels) >= MIN_IDENTIFIER_LEVELS
        return has_personal_values(column) or (is_named and has_many_levels)
    if isinstance(column, NumberColumn):
        return is_named and column.origin + column.high >= _MIN_IDENTIFIER_NUMBER
    return is_named and isinstance(column, TextColumn)
