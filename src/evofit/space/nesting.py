"""Parameters nested in choices, dicts, lists and tuples. Each becomes a separate gene."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from evofit.space.parameters import Choice, Parameter, is_same_value
from evofit.utils.errors import EvofitError

type Genes = Mapping[str, Parameter]


@dataclass(frozen=True)
class GenePlaceholder:
    """Marks where a nested gene's value goes in a choice's value."""

    gene: str

    def __repr__(self) -> str:
        return f"<{self.gene}>"  # stored in run.json


def flatten_parameters(entries: Mapping[str, Any]) -> dict[str, Parameter]:
    """Return every gene by name, such as `model` and `model[0].depth`, top-level ones first."""
    genes: dict[str, Parameter] = {}
    queue = list(entries.items())
    for name, entry in queue:
        if name in genes:
            raise EvofitError(f"Two parameters are named {name!r}. Rename one.")
        gene = entry if isinstance(entry, Parameter) else Choice([entry])
        if isinstance(gene, Choice) and not gene.find_definition_error():
            gene, nested = _split_choice(name, gene)
            queue += nested
        genes[name] = gene
    return genes


def _split_choice(name: str, choice: Choice) -> tuple[Choice, list[tuple[str, Parameter]]]:
    """Return the choice with placeholders, and its nested parameters, conditional on its value."""
    templates, nested = [], []
    for k, value in enumerate(choice.values):
        extracted: dict[str, Parameter] = {}
        prefix = f"{name}[{k}]" if choice.level_count > 1 else name
        templates.append(template := _extract_parameters(value, prefix, extracted))
        for path, parameter in extracted.items():
            when: dict[str, Any] = {name: [template]}
            for parent, values in (parameter.when or {}).items():
                sibling = f"{path.rpartition('.')[0]}.{parent}"
                when[sibling if sibling in extracted else parent] = values
            nested.append((path, parameter.with_conditions(when)))
    if not nested:
        return choice, []
    return Choice(templates, ordered=choice.ordered, when=choice.when), nested


def _extract_parameters(value: Any, path: str, extracted: dict[str, Parameter]) -> Any:
    """Return `value` with placeholders for its parameters, which are added to `extracted`."""
    if isinstance(value, Parameter):
        extracted[path] = value
        return GenePlaceholder(path)
    if not _contains_type(value, Parameter):
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict) and _contains_type(attributes, Parameter):
            raise EvofitError(
                f"Parameter {path!r} has a range inside a {type(value).__name__}, where it cannot "
                "be sampled. Put the range in a dict, and build the object in the objective."
            )
        return value
    join = ("{}.{}" if isinstance(value, Mapping) else "{}[{}]").format
    return _map_items(value, lambda k, item: _extract_parameters(item, join(path, k), extracted))


def fill_placeholders(template: Any, values: Mapping[str, Any]) -> Any:
    """Return `template` with the genes' `values` filled in. Dicts omit inactive entries."""
    if isinstance(template, GenePlaceholder):
        return fill_placeholders(values.get(template.gene), values)
    if not _contains_type(template, GenePlaceholder):
        return template
    filled = _map_items(template, lambda _, item: fill_placeholders(item, values))
    if isinstance(template, Mapping):
        for key, item in template.items():
            if isinstance(item, GenePlaceholder) and item.gene not in values:
                del filled[key]
    return filled


def find_positions(name: str, value: Any, genes: Genes) -> dict[str, float] | None:
    """Return the positions of gene `name` and its nested genes that decode to `value`, or None."""
    gene = genes[name]
    if (position := gene.encode_value(value)) is not None:
        return {name: position}
    for k, template in enumerate(gene.values if isinstance(gene, Choice) else ()):
        if (nested := _match_template(template, value, genes)) is not None:
            return {name: gene.levels_to_positions(k), **nested}
    return None


def _match_template(template: Any, value: Any, genes: Genes) -> dict[str, float] | None:
    if isinstance(template, GenePlaceholder):
        return find_positions(template.gene, value, genes)
    if not _contains_type(template, GenePlaceholder):
        return {} if is_same_value(template, value) else None
    expected, given = dict(_iterate_items(template)), dict(_iterate_items(value))
    if not given or given.keys() - expected.keys():
        return None
    positions: dict[str, float] = {}
    for key, item in given.items():
        if (nested := _match_template(expected[key], item, genes)) is None:
            return None
        positions |= nested
    return positions


def _iterate_items(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)


def _contains_type(value: Any, cls: type) -> bool:
    return isinstance(value, cls) or any(_contains_type(v, cls) for _, v in _iterate_items(value))


def _map_items(container: Any, function: Callable[[Any, Any], Any]) -> Any:
    mapped = {key: function(key, item) for key, item in _iterate_items(container)}
    if isinstance(container, Mapping):
        return mapped
    return getattr(container, "_make", type(container))(mapped.values())  # `_make`: a named tuple
