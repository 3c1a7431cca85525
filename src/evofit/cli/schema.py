"""Reads `--schema`: a TOML file with one section per related table."""

import sys
import tomllib
from argparse import Namespace
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from evofit.cli.inputs import read_input
from evofit.estimators.mixins import join_tables
from evofit.relational.relation import Relation, sort_relations
from evofit.tables.frames import FileTable
from evofit.utils.errors import EvofitError, check_name

_KEYS = ["path", *(each.name for each in fields(Relation)[1:])]


@dataclass
class Schema:
    relations: list[Relation]
    paths: dict[str, Path]

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            sections = tomllib.loads(path.read_text("utf-8-sig"))
        except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
            raise EvofitError(f"Cannot read --schema {path}: {error}") from error
        relations, paths = [], {}
        for name, section in sections.items():
            if not (
                isinstance(section, dict)
                and isinstance(section.get("path"), str)
                and "on" in section
            ):
                raise EvofitError(
                    f"{path} must have a section per table, with a path and a key, as in [{name}] "
                    f'path = "{name}.csv" on = "customer_id"; got {name} = {section!r:.60}.'
                )
            for key in section:
                check_name(f"A key of [{name}] in {path}", key, _KEYS)
            paths[name] = path.parent / section.pop("path")
            relations.append(Relation(name, **section))
        if not relations:
            raise EvofitError(f"--schema {path} has no table.")
        return cls(sort_relations(relations), paths)

    def list_main_keys(self) -> list[str]:
        return [key for x in self.relations if not x.parent for key, _ in x.key_pairs]

    def read_tables(self, args: Namespace) -> dict[str, FileTable]:
        """A file in two roles is read once."""
        args = Namespace(
            **vars(args) | {"skip_rows": None, "header_rows": None}
        )  # of the main file
        by_path: dict[Path, FileTable] = {}
        for relation in self.relations:
            if (path := self.paths[relation.table]) not in by_path:
                names = [key for _, key in relation.key_pairs] + [relation.time_column]
                by_path[path] = read_input(path, args, list(filter(None, names)))
                for note in by_path[path].notes:
                    print(f"{path.name}: {note}", file=sys.stderr)
        return {name: by_path[path] for name, path in self.paths.items()}


def read_related_tables(models: list[Any], args: Namespace) -> dict[str, FileTable] | None:
    """Return the tables of `args.schema`, which must relate as in the fit of `models`."""
    if args.schema is None:
        return None
    schema = Schema.from_file(args.schema)
    fitted = {
        x.table: x.to_data() for model in models for x in getattr(model, "relations", None) or ()
    }
    if not fitted:
        raise EvofitError("--schema was given, but the model was fitted without related tables.")
    for relation in schema.relations:
        if fitted.get(relation.table, data := relation.to_data()) != data:
            raise EvofitError(
                f"[{relation.table}] in {args.schema} may differ from the fit only in its path. "
                f"At fit it was {fitted[relation.table]}."
            )
    return schema.read_tables(args)


def join_schema_tables(model: Any, table: FileTable, args: Namespace) -> FileTable:
    """Return `table` with the model's aggregates of the tables in `args.schema`, if it has any."""
    joined: FileTable = join_tables(model, table, read_related_tables([model], args))
    return joined
