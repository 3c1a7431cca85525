"""The declaration of a related table."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from evofit.utils.errors import EvofitError

SETTINGS_KEY = "relations"  # of the fitted `RelationalFeatures`, in a run's settings


@dataclass(frozen=True)
class Relation:
    """How one related table joins the main table, or another related table.

    A table without times whose keys are unique is a lookup: its columns are added to its parent.
    Any other table is aggregated.

    Args:
        table: the table's name in `tables`. For one table in two roles, pass it under two names.
        on: the key column, a list of them, or a dict of {parent's column: this table's column}.
        time_column: when each row became known. A row counts only strictly before the cutoff.
            Without it, a row is visible whenever its parent row is.
        parent: the name of another related table; None is the main table.
        static: declares that a table with dates but no `time_column` is known at every cutoff.

    Example:
        >>> import evofit as ef
        >>> ef.Relation("stores", on={"home_store": "store_id"}).key_pairs
        [('home_store', 'store_id')]
    """

    table: str
    on: str | Sequence[str] | Mapping[str, str]
    _: KW_ONLY
    time_column: str | None = None
    parent: str | None = None
    static: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.table, str) and self.table):
            raise EvofitError(
                "A Relation's table must be a name, and the data goes in fit(..., tables={name: "
                f"table}}); got {self.table!r:.60}."
            )
        has_pairs = isinstance(self.on, str | Sequence | Mapping) and self.key_pairs
        if not (has_pairs and all(isinstance(x, str) for pair in self.key_pairs for x in pair)):
            self._reject("on", "a column name, a list of them or a dict of them")
        for parameter in ("time_column", "parent"):
            if not isinstance(getattr(self, parameter), str | None):
                self._reject(parameter, "a name or None")
        if not isinstance(self.static, bool) or (self.static and self.time_column):
            self._reject("static", "a boolean, and False if there is a time_column")

    def _reject(self, parameter: str, constraint: str) -> None:
        value = getattr(self, parameter)
        raise EvofitError(
            f"{parameter} of table {self.table!r} must be {constraint}; got {value!r:.60}."
        )

    @property
    def key_pairs(self) -> list[tuple[str, str]]:
        """(the parent's column, this table's column) for each part of the key."""
        if isinstance(self.on, Mapping):
            return list(self.on.items())
        return [(name, name) for name in ([self.on] if isinstance(self.on, str) else self.on)]

    def to_data(self) -> dict[str, Any]:
        return {
            "table": self.table,
            "on": [list(pair) for pair in self.key_pairs],
            "time_column": self.time_column,
            "parent": self.parent,
            "static": self.static,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        options = {key: data[key] for key in ("time_column", "parent", "static")}
        return cls(data["table"], dict(data["on"]), **options)


def sort_relations(relations: object) -> list[Relation]:
    """Check the `relations` parameter, and return it with every parent before its children."""
    if not (isinstance(relations, Sequence) and all(isinstance(x, Relation) for x in relations)):
        raise EvofitError(f"relations must be a list of ef.Relation; got {relations!r:.60}.")
    names = [relation.table for relation in relations]
    for relation in relations:
        if names.count(relation.table) > 1:
            raise EvofitError(
                f"relations has table {relation.table!r} twice. For one table in two roles, pass "
                "it in tables under two names, with one Relation each."
            )
        if relation.parent not in (None, *names):
            raise EvofitError(
                f"parent of table {relation.table!r} must be one of {names}, or omitted for the "
                f"main table; got {relation.parent!r}."
            )
    ordered = [relation for relation in relations if relation.parent is None]
    for parent in ordered:
        ordered += [relation for relation in relations if relation.parent == parent.table]
    if cycle := [relation.table for relation in relations if relation not in ordered]:
        raise EvofitError(f"The parents of {cycle} form a cycle that never reaches the main table.")
    return ordered
