"""The user-facing exception, and argument checks that raise it."""

import difflib
import math
from collections.abc import Iterable
from importlib import import_module
from numbers import Integral, Real
from typing import Any

from evofit.utils.formatting import format_list


class EvofitError(ValueError):
    """An error that the user can fix. The message gives the cause and the remedy.

    Example:
        >>> import evofit as ef
        >>> try:
        ...     ef.Search({"n": ef.Int(1, 9)}, optimizer="cmeas")
        ... except ef.EvofitError as error:
        ...     print(error)
        Unknown optimizer 'cmeas'. Did you mean 'cmaes'?
    """


class MissingExtraError(EvofitError, ImportError):
    """An optional dependency is not installed."""


def suggest_name(
    name: object, valid_names: Iterable[object], list_prefix: str = "Choose from"
) -> str:
    """Return a sentence that suggests the closest of `valid_names`, or else lists them."""
    names = {str(valid).casefold(): str(valid) for valid in valid_names}
    if matches := difflib.get_close_matches(str(name).casefold(), names, n=1):
        return f"Did you mean {names[matches[0]]!r}?"
    return f"{list_prefix} {format_list(names.values(), 20)}."


def check_name(parameter: str, name: object, valid_names: Iterable[object]) -> None:
    if name not in (valid_names := list(valid_names)):
        raise EvofitError(f"Unknown {parameter} {name!r}. {suggest_name(name, valid_names)}")


def check_count(name: str, value: Any, minimum: int = 1, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise EvofitError(f"{name} must be an integer >= {minimum}; got {value!r}.")


def check_positive(name: str, value: Any, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise EvofitError(f"{name} must be a finite number > 0; got {value!r}.")


def check_fraction(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise EvofitError(f"{name} must be between 0 and 1; got {value!r}.")


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, which the packaging extra `extra` installs."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"This needs {package}. Install it with `pip install {package}`, "
            f'or `pip install ".[{extra}]"` in a clone of evofit.'
        ) from error
