"""The main table with the columns of its related tables, during one fit."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from evofit.relational.aggregates import AggregateEvaluator, Feature, list_aggregates
from evofit.relational.features import RelationalFeatures
from evofit.relational.joins import MAIN
from evofit.tables.frames import FileTable, get_parse_options, to_frame
from evofit.utils.errors import EvofitError


def append_columns(X: Any, columns: pd.DataFrame) -> FileTable:
    """Return the main table `X` with `columns`, which replace any of the same name."""
    frame = to_frame(X)
    frame = frame.loc[:, ~frame.columns.isin(columns.columns)]
    joined = pd.concat([x.reset_index(drop=True) for x in (frame, columns)], axis=1)
    return FileTable(joined.set_axis(frame.index), get_parse_options(X))


@dataclass
class RelationalTable:
    """`table` starts with the default aggregates. `finish` adds the evolved ones to its frame in
    place, so that the datasets of all targets have them, and frees the joined events."""

    features: RelationalFeatures
    table: FileTable
    evaluator: AggregateEvaluator | None
    has_common_cutoff: bool

    @classmethod
    def from_arguments(cls, X: Any, tables: Any, relations: object, time_column: object) -> Self:
        if not relations:
            raise EvofitError(
                "tables was given, but relations is empty. Add an ef.Relation for each."
            )
        cutoff = None if time_column is None else str(time_column)
        features, evaluator = RelationalFeatures.fit(X, tables, relations, cutoff)
        main = evaluator.joined.sources[MAIN]
        if taken := set(features.names) & set(main.data.frame.columns):
            raise EvofitError(
                f"The main table already has a column {min(taken)!r}, which the related tables "
                "would add. Drop or rename it."
            )
        table = append_columns(X, features.transform(evaluator))
        is_common = cutoff is not None and main.get_column(cutoff).nunique(dropna=False) == 1
        return cls(features, table, evaluator, is_common)

    def restore(self, stored: dict[str, Any] | None) -> None:
        """Adopt a resumed run's aggregates. If its tables differed, its settings will too."""
        previous, current = stored and RelationalFeatures.from_data(stored), self.features
        if previous and previous.column_types == current.column_types:
            # These depend on rows after the cutoffs, which a current table may have gained.
            current.match_rates, key_counts = previous.match_rates, previous.key_counts
            if previous.defaults == current.defaults and previous.lookups == current.lookups:
                self.finish(previous.evolved)
                current.key_counts = key_counts
        self.evaluator = None

    def finish(self, gains: dict[Feature, float]) -> pd.DataFrame:
        """Add the evolved aggregates, and return their columns."""
        evaluator, self.evaluator = self.evaluator, None
        assert evaluator is not None
        self.features.add_evolved(gains, evaluator.joined)
        columns = self.features.compute_columns(list(gains), evaluator)
        with warnings.catch_warnings(action="ignore", category=pd.errors.PerformanceWarning):
            for name, values in columns.items():
                self.table.frame[name] = values
        return pd.DataFrame(columns, copy=False)

    def summarize_features(self) -> list[dict[str, Any]]:
        """Return the evolved aggregates, as the summary lists generated features."""
        return [
            {
                "formula": (formula := feature.describe(self.features.time_unit)),
                "gain": gain,
                "round": 0,
                "columns": [formula],
                "operator": list_aggregates(feature)[0].function.value,
            }
            for feature, gain in self.features.evolved.items()
        ]
