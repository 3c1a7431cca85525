"""A command line and a config template with placeholders, rendered for each trial."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from evofit.space import Choice, Parameter, Params, Space
from evofit.utils.errors import EvofitError, suggest_name

BUILT_IN_PLACEHOLDERS = ("trial", "folder", "worker", "params", "config")

_NAME = r"[^\W\d][\w.-]*"
# `{{name}}` is an escaped `{name}`. `${name}` and all other braces are left unchanged.
_PLACEHOLDER = re.compile(rf"(?<!\$)(?:\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}})")
# An argument `{name:--flag}` is `--flag` if the boolean parameter is true, and is omitted if not.
_BOOLEAN_FLAG = re.compile(rf"\{{({_NAME}):(-[^{{}}\s]+)\}}")
_OPTION = re.compile(r"--?[^\W\d].*")


class CommandTemplate:
    """Checks, before anything runs, that the parameters and the placeholders match."""

    def __init__(self, arguments: Sequence[str], template: Path | None, space: Space) -> None:
        self.arguments = list(arguments)
        self.config_name = None if template is None else template.name
        # The text around the placeholders is preserved in any encoding and with any line ends.
        self.template = template.read_bytes().decode(errors="surrogateescape") if template else ""
        if "\0" in self.template:
            raise EvofitError(f"{template} is not plain text. Save it as UTF-8.")
        genes = dict(zip(space.names, space, strict=True))
        self._flag_arguments = {f"{{{name}}}" for name in genes if _is_flag_choice(genes[name])}
        self._check_placeholders(genes)

    def _check_placeholders(self, genes: Mapping[str, Parameter]) -> None:
        for name in genes.keys() & set(BUILT_IN_PLACEHOLDERS):
            raise EvofitError(f"{{{name}}} is built in. Give that parameter another name.")
        flags = {match[1] for match in map(_BOOLEAN_FLAG.fullmatch, self.arguments) if match}
        in_arguments = _find_placeholders("\n".join(self.arguments)) | flags
        used, valid = (
            in_arguments | _find_placeholders(self.template),
            [*genes, *BUILT_IN_PLACEHOLDERS],
        )
        for name in sorted(used - set(valid)):
            raise EvofitError(
                f"{{{name}}} is not in the space. {suggest_name(name, valid)} "
                f"To pass it literally, write {{{{{name}}}}}."
            )
        for name in sorted(flags):
            if {type(value) for value in getattr(genes.get(name), "values", ())} != {bool}:
                raise EvofitError(
                    f"{{{name}:...}} needs a boolean: {name} = {{ choices = [true, false] }}."
                )
        if self.config_name is None and "config" in used:
            raise EvofitError("{config} is the rendered copy of a --template, but none is given.")
        if self.config_name is not None and not in_arguments & {"config", "folder"}:
            raise EvofitError("Put {config} in the command, where the rendered template should go.")
        parents = {parent for gene in genes.values() for parent in gene.when or ()}
        for name, gene in genes.items():
            if gene.level_count != 1 and not used & {name, "params"} and name not in parents:
                raise EvofitError(
                    f"Parameter {name!r} would never reach the program. Put {{{name}}} in the "
                    "command or the template, or pass {params}, a JSON file of them all."
                )

    def render_arguments(self, values: Mapping[str, Any]) -> list[str]:
        """An inactive parameter's argument is omitted, with the option whose value it is."""
        rendered: list[str] = []
        follows_option = False
        for argument in self.arguments:
            names = _find_placeholders(argument)
            if flag := _BOOLEAN_FLAG.fullmatch(argument):
                rendered += [flag[2]] if values.get(flag[1]) else []
            elif argument in self._flag_arguments and values.get(argument[1:-1]) == "":
                pass
            elif names <= values.keys():
                texts = {name: format_value(values[name]) for name in names}
                rendered.append(_substitute_placeholders(argument, texts))
            elif names & values.keys():
                raise EvofitError(f"{argument!r} mixes active and inactive parameters. Split it.")
            elif follows_option and _PLACEHOLDER.fullmatch(argument):
                rendered = rendered if argument in self._flag_arguments else rendered[:-1]
            follows_option = bool(_OPTION.fullmatch(argument)) and "=" not in argument and not names
        return rendered

    def render_config(self, values: Mapping[str, Any]) -> bytes:
        """An inactive parameter is `null` in JSON. In other files, its line is omitted."""
        texts = {name: format_value(value) for name, value in values.items()}
        if str(self.config_name).lower().endswith(".json"):
            texts |= {k: json.dumps(v)[1:-1] for k, v in values.items() if isinstance(v, str)}
            text = self.template
            for name in _find_placeholders(text) - values.keys():
                text = text.replace(f'"{{{name}}}"', "null")
                texts[name] = "null"
            return _substitute_placeholders(text, texts).encode(errors="surrogateescape")
        lines = []
        for line in self.template.splitlines(keepends=True):
            names = _find_placeholders(line)
            if names <= values.keys():
                lines.append(_substitute_placeholders(line, texts))
            elif names & values.keys():
                raise EvofitError(f"{line!r} mixes active and inactive parameters. Split it.")
        return "".join(lines).encode(errors="surrogateescape")


def format_value(value: Any) -> str:
    if isinstance(value, float):
        # No exponent: YAML 1.1 reads 1e-05 as a string, and argparse reads -1e-05 as an option.
        return np.format_float_positional(value, trim="0")
    return json.dumps(value, default=str) if isinstance(value, bool | list | dict) else str(value)


def parse_starting_point(assignments: Sequence[str], space: Space) -> Params:
    """Parse NAME=VALUE strings, whose values are written as the program receives them."""
    genes, point = dict(zip(space.names, space, strict=True)), {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or name in point:
            raise EvofitError(f"--start takes NAME=VALUE, once per name; got {assignment!r}.")
        if name not in genes:
            raise EvofitError(f"--start: no parameter {name!r}. {suggest_name(name, genes)}")
        choices = {format_value(value): value for value in getattr(genes[name], "values", ())}
        try:
            point[name] = choices[text] if text in choices else json.loads(text)
        except ValueError:
            point[name] = float(text) if re.fullmatch(r"[-+]?\.\d+", text) else text
    rng = np.random.default_rng(0)  # for omitted parameters, on which no check depends
    (active,) = space.decode_genomes(space.encode_params(point, rng)[None])
    for name in point:
        when = genes[name].when or {}
        if name not in active or when.keys() - point.keys():
            raise EvofitError(f"--start gives {name!r}, so it must also give its condition {when}.")
    return point


def _is_flag_choice(gene: Parameter) -> bool:
    """Return whether every value is an option such as "--augment", or "" for none."""
    values = [value for value in gene.values if value != ""] if isinstance(gene, Choice) else []
    return bool(values) and all(isinstance(x, str) and _OPTION.fullmatch(x) for x in values)


def _find_placeholders(text: str) -> set[str]:
    return {name for _, name in _PLACEHOLDER.findall(text) if name}


def _substitute_placeholders(text: str, texts: Mapping[str, str]) -> str:
    """Substitute in one pass, so that braces in a value are never parsed as a placeholder."""
    return _PLACEHOLDER.sub(lambda match: match[1] or texts[match[2]], text)
