"""Read a search space from a TOML file."""

import tomllib
from pathlib import Path
from typing import Any

from evofit.space.parameters import Choice, Float, Int, Parameter
from evofit.space.space import Space
from evofit.utils.errors import EvofitError, suggest_name

_RANGE_KEYS = ("low", "high", "log", "step", "when")
_CHOICE_KEYS = ("choices", "ordered", "when")
# Per key: the accepted types, and their description in errors.
_KEY_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(["low", "high", "step"], ((int, float), "a number")),
    **dict.fromkeys(["log", "ordered"], ((bool,), "true or false")),
    "choices": ((list,), "a list"),
    "when": ((dict,), 'a table such as { act = "relu" }'),
}
_EXAMPLE = "rate = { low = 1e-4, high = 1.0, log = true }"


def read_space(path: Path) -> Space:
    """Each key is a range, a list of choices or a constant. Dotted keys keep their dots."""
    try:
        entries = _parse_entries(tomllib.loads(path.read_text("utf-8-sig")), "")
        if not entries:
            raise EvofitError(f"It has no parameters. Write one per line, such as {_EXAMPLE}")
        return Space(entries)
    except UnicodeDecodeError:
        raise EvofitError(f"{path} is not UTF-8, which TOML requires. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise EvofitError(f"{path} is not TOML: {error}. A line looks like {_EXAMPLE}") from None
    except EvofitError as error:
        raise EvofitError(f"{path}: {error}") from None


def _parse_entries(table: dict[str, Any], prefix: str) -> dict[str, Any]:
    entries = {}
    for key, value in table.items():
        name = prefix + key
        if isinstance(value, list):
            raise EvofitError(f"{name!r} is a bare list. Write {name} = {{ choices = [...] }}.")
        if not isinstance(value, dict):
            entries[name] = value
        elif value and all(isinstance(item, dict) for item in value.values()):
            entries |= _parse_entries(value, f"{name}.")
        else:
            entries[name] = _parse_parameter(name, value)
    return entries


def _parse_parameter(name: str, settings: dict[str, Any]) -> Parameter:
    valid_keys = _CHOICE_KEYS if "choices" in settings else (*_RANGE_KEYS, "choices")
    for key, value in settings.items():
        if key not in valid_keys:
            suggestion = suggest_name(key, valid_keys)
            raise EvofitError(f"Parameter {name!r} takes no {key!r}. {suggestion}")
        types, expected = _KEY_TYPES[key]
        if type(value) not in types:
            raise EvofitError(f"{key} of parameter {name!r} must be {expected}; got {value!r}.")
    when = _flatten_keys(settings.get("when", {}))
    if "choices" in settings:
        ordered = settings.get("ordered", False)
        return Choice(settings["choices"], ordered=ordered, when=when or None)
    if not settings.keys() >= {"low", "high"}:
        raise EvofitError(f"Parameter {name!r} needs low and high, or choices.")
    is_integer = all(type(settings.get(key, 1)) is int for key in ("low", "high", "step"))
    return (Int if is_integer else Float)(**settings).with_conditions(when)


def _flatten_keys(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_table = isinstance(value, dict)
        flat |= _flatten_keys(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
    return flat
