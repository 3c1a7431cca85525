"""The result of a search."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from evofit.optimizers.ranking import find_pareto_front
from evofit.optimizers.schemata import Schemata
from evofit.search.study import convert_to_current_space
from evofit.search.trial import NAN, Trial, Value
from evofit.space import Params
from evofit.storage import RunRecords
from evofit.utils.errors import EvofitError

if TYPE_CHECKING:
    import pandas as pd

_TRAILING_COLUMNS = ("state", "seconds", "elapsed", "error", "traceback")


def schemata_to_record(generation: int, schemata: Schemata) -> dict[str, Any]:
    return {
        "kind": "schemata",
        "generation": generation,
        "parents": schemata.parents.round(6).tolist(),
        "members": [np.flatnonzero(row).tolist() for row in schemata.members],
    }


def schemata_from_record(record: dict[str, Any]) -> Schemata:
    members = np.zeros((len(record["members"]), len(record["parents"])), bool)
    for row, subset in zip(members, record["members"], strict=True):
        row[subset] = True
    return Schemata(np.array(record["parents"]), members)


@dataclass(repr=False)
class Result:
    """The result of `minimize`, or of `load` on a search's run directory.

    Attributes:
        settings: the space, optimiser, seed and directions, as JSON data.
        history: the trials, in the order in which they finished.
        best_trial: the best complete trial (by the first objective), or None.
        schemata: those of each generation, for the report.
        stopped: why the search ended, such as "trial budget" or "space exhausted". It is None
            for a result that was loaded, since its search may still be running.

    Example:
        >>> import evofit as ef
        >>> result = ef.minimize(lambda p: p["n"], {"n": ef.Int(1, 3)}, verbose=0)
        >>> result.best_value, result.stopped, len(result.trials)
        (1.0, 'space exhausted', 3)
    """

    settings: dict[str, Any]
    history: list[Trial]
    best_trial: Trial | None
    schemata: list[Schemata]
    stopped: str | None

    @classmethod
    def from_records(cls, records: RunRecords) -> Result:
        records = convert_to_current_space(records)
        history = [Trial.from_record(record) for record in records.select_records("trial")]
        sign = 1 if records.settings["directions"][0] == "minimize" else -1
        complete = [trial for trial in history if trial.state == "complete"]
        best = min(complete, key=lambda trial: sign * np.ravel(trial.value)[0], default=None)
        schemata = [schemata_from_record(record) for record in records.select_records("schemata")]
        return cls(records.settings, history, best, schemata, None)

    @property
    def best_params(self) -> Params:
        """The best complete trial's parameters. With several objectives, see `pareto_front`."""
        return dict(self._require_best_trial().params)

    @property
    def best_value(self) -> Value:
        """The objective's value for `best_params`."""
        return self._require_best_trial().value

    def _require_best_trial(self) -> Trial:
        if self.best_trial is None:
            states = sorted({trial.state for trial in self.history})
            cause = f"all were {' or '.join(states)}" if states else "none has finished"
            cause += f" ({self.stopped})" if self.stopped and not states else ""
            raise EvofitError(f"No trial is complete: {cause}.")
        if isinstance(self.best_trial.value, tuple):
            raise EvofitError("With several objectives no one trial is best. See `pareto_front`.")
        return self.best_trial

    @cached_property
    def trials(self) -> pd.DataFrame:
        """One row per trial. Several objectives have the columns value_0, value_1 and so on."""
        import pandas as pd

        trials = sorted(self.history, key=lambda trial: trial.number)
        columns: dict[str, Any] = {"number": [trial.number for trial in trials]}
        values = [trial.value for trial in trials]
        if width := max((len(v) for v in values if isinstance(v, tuple)), default=0):
            for j in range(width):
                columns[f"value_{j}"] = [v[j] if isinstance(v, tuple) else NAN for v in values]
        else:
            columns["value"] = values
        reserved = {*columns, *_TRAILING_COLUMNS}
        for name, description in self.settings["space"].items():
            if not description.get("nested"):
                column = f"param_{name}" if name in reserved else name
                columns[column] = _make_column(name, [trial.params for trial in trials])
        reserved |= columns.keys()
        for name in dict.fromkeys(name for trial in trials for name in trial.extras):
            column = f"extra_{name}" if name in reserved else name
            columns[column] = _make_column(name, [trial.extras for trial in trials])
        columns |= {name: [getattr(trial, name) for trial in trials] for name in _TRAILING_COLUMNS}
        return pd.DataFrame(columns)

    @cached_property
    def pareto_front(self) -> pd.DataFrame:
        """The rows of `trials` that are complete and non-dominated."""
        complete = self.trials[self.trials["state"] == "complete"]
        if self.best_trial is None:
            return complete
        values = complete.iloc[:, 1 : 1 + np.size(self.best_trial.value)]
        signs = np.where(np.array(self.settings["directions"]) == "minimize", 1, -1)
        return complete[find_pareto_front(values.to_numpy() * signs)].sort_values(values.columns[0])

    @property
    def records(self) -> RunRecords:
        """The result as journal records, from which reports are built."""
        journal = [trial.to_record() for trial in self.history]
        journal += [schemata_to_record(g, schemata) for g, schemata in enumerate(self.schemata)]
        return RunRecords("search", self.settings, journal)

    def __repr__(self) -> str:
        best = self.best_trial
        if best is None:
            summary = "none complete"
        elif isinstance(best.value, tuple):
            summary = f"{len(self.pareto_front)} on the Pareto front"
        else:
            summary = f"best {best.value:.6g} at {best.params}"
        return f"Result({len(self.history)} trials, {summary})"

    def _repr_html_(self) -> str:
        if "value" in self.trials:
            ascending = self.settings["directions"] == ["minimize"]
            complete = self.trials[self.trials["state"] == "complete"]
            top = complete.sort_values("value", ascending=ascending)
        else:
            top = self.pareto_front
        table = top.head(10).drop(columns=["error", "traceback"]).to_html(index=False)
        title = escape(repr(self))
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{title}</p>{table}</div>'


def _make_column(name: str, rows: Sequence[Mapping[str, Any]]) -> pd.Series:
    """Preserve types: pandas would convert None to NaN, and integers with NaN to floats."""
    import pandas as pd

    values = [row.get(name, NAN) for row in rows]
    present = [row[name] for row in rows if name in row]
    types = set(map(type, present))
    if types <= {float} or types == {str}:
        return pd.Series(values)
    if types == {int} and max(map(abs, present)) < 2**63:
        return pd.Series(values, dtype="int64" if len(present) == len(rows) else "Int64")
    return pd.Series(values, dtype=bool if types == {bool} and present == values else object)
