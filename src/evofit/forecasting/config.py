"""The validated parameters of a `Forecaster`, and its table as they describe it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from evofit.forecasting.encoder import PanelEncoder, TableSchema, read_rows, select_columns
from evofit.forecasting.history import History
from evofit.forecasting.portfolio import SEARCHED_LEARNERS
from evofit.forecasting.seasons import infer_seasons, validate_seasons
from evofit.optimizers import Algorithm, resolve_algorithm
from evofit.search.budget import Budget
from evofit.tables.frames import FileTable, find_columns, get_parse_options, to_frame
from evofit.utils.concurrency import resolve_n_jobs
from evofit.utils.errors import EvofitError, check_count, check_name

DEFAULT_TIME_BUDGET = 60
MAX_HORIZON = 10_000
_MAX_STALE_TRIALS = 30  # further trials would mostly fit the backtest's noise


class ForecastData(NamedTuple):
    encoder: PanelEncoder
    history: History
    seasons: list[int]
    warnings: list[str]


@dataclass(frozen=True)
class ForecastConfig:
    """The fields are those of `Forecaster`. The budget's clock starts when this is made."""

    horizon: int
    time_column: str
    series_columns: list[str]
    known_columns: list[str]
    budget: Budget
    frequency: str | int | None
    seasons: list[int] | None
    absent_periods: str
    duplicates: str
    column_types: dict[str, str]
    learners: list[str]
    optimizer: Algorithm
    worker_count: int
    executor: Any
    random_state: Any
    verbose: int

    @classmethod
    def from_params(cls, params: dict[str, Any]) -> ForecastConfig:
        check_count("horizon", params["horizon"])
        if params["horizon"] > MAX_HORIZON:
            raise EvofitError(f"horizon must be <= {MAX_HORIZON:,}; got {params['horizon']:,}.")
        check_name("absent_periods", params["absent_periods"], ("missing", "zero", "error"))
        check_name("duplicates", params["duplicates"], ("error", "sum", "mean"))
        learners = _to_names(params["learners"]) or SEARCHED_LEARNERS
        for learner in learners:
            check_name("learner", learner, SEARCHED_LEARNERS)
        types = params["column_types"] or {}
        if not isinstance(types, Mapping):
            raise EvofitError(f"column_types must map columns to types; got {types!r:.60}.")
        for kind in types.values():
            check_name("column type", kind, ("number", "category"))
        max_trials, time_budget = params["max_trials"], params["time_budget"]
        if max_trials is None and time_budget is None:
            time_budget = DEFAULT_TIME_BUDGET
        seasons = params["season_lengths"]
        return cls(
            horizon=int(params["horizon"]),
            time_column=str(params["time_column"]),
            series_columns=_to_names(params["series_columns"]),
            known_columns=_to_names(params["known_columns"]),
            budget=Budget(max_trials, time_budget, None if max_trials else _MAX_STALE_TRIALS),
            frequency=params["frequency"],
            seasons=None if seasons is None else validate_seasons(seasons),
            absent_periods=params["absent_periods"],
            duplicates=params["duplicates"],
            column_types={str(name): kind for name, kind in types.items()},
            learners=[learner for learner in SEARCHED_LEARNERS if learner in learners],
            optimizer=resolve_algorithm(params["optimizer"]),
            worker_count=resolve_n_jobs(params["n_jobs"]),
            executor=params["executor"],
            random_state=params["random_state"],
            verbose=params["verbose"],
        )

    def prepare_data(self, table: Any, target: Any) -> ForecastData:
        """Check and encode the training table."""
        if np.ndim(target):
            raise EvofitError(
                f"target must be the name of one column of the table; got {type(target).__name__}."
            )
        if isinstance(table, FileTable):  # a slow start must still leave time for a search
            self.budget.charge_seconds(min(table.load_seconds, (self.budget.time_limit or 0) / 4))
        frame, source = to_frame(table), get_parse_options(table).source
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        labels = [str(label) for label in (*frame, *levels)]

        def resolve_names(*names: str) -> list[str]:
            return [labels[index] for index in find_columns(names, labels, source)]

        series, known = resolve_names(*self.series_columns), resolve_names(*self.known_columns)
        (target,), (time_column,) = resolve_names(str(target)), resolve_names(self.time_column)
        roles = [target, time_column, *series, *known]
        name, count = Counter(roles).most_common(1)[0]
        if count > 1:
            raise EvofitError(
                f"Column {name!r} is named {count} times among target, time_column, series_columns "
                "and known_columns. Give each column one role."
            )
        rules = self.horizon, self.absent_periods, self.duplicates
        schema = TableSchema(target, time_column, series, known, *rules)
        types = dict(
            zip(resolve_names(*self.column_types), self.column_types.values(), strict=True)
        )
        names = list(dict.fromkeys([*roles, *labels[: frame.shape[1]]]))
        rows = read_rows(*select_columns(table, names, source), schema)
        encoder = PanelEncoder.fit(rows, schema, self.frequency, types)
        is_guess = self.frequency is None and self.absent_periods == "missing"
        history, warnings = encoder.encode_history(rows, check_density=is_guess)
        seasons = self.seasons
        if seasons is None:
            seasons = infer_seasons(history.panel, encoder.frequency.calendar_seasons)
        return ForecastData(encoder, history, seasons, warnings)


def _to_names(names: Any) -> list[str]:
    return [] if names is None else [str(name) for name in np.atleast_1d(np.array(names, object))]


def validate_quantiles(quantiles: Any) -> list[float]:
    levels = [] if quantiles is None else list(np.atleast_1d(np.array(quantiles, object)))
    if not all(isinstance(level, Real) and 0 < float(level) < 1 for level in levels):
        raise EvofitError(f"quantiles must be numbers > 0 and < 1; got {quantiles!r:.80}.")
    # Rounded, so that np.arange(0.1, 1, 0.1) names the column quantile_0.3.
    return list(dict.fromkeys(float(f"{level:.12g}") for level in levels))
