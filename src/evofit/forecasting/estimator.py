"""`Forecaster`."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from evofit.forecasting.config import ForecastConfig, ForecastData, validate_quantiles
from evofit.forecasting.encoder import PanelEncoder, read_rows, select_columns
from evofit.forecasting.ensemble import Ensemble
from evofit.forecasting.fitting import JOB, MODEL_FILENAME, fit_forecast_model
from evofit.forecasting.future import make_future, read_future
from evofit.forecasting.history import History
from evofit.forecasting.prediction import predict_future
from evofit.optimizers import Algorithm
from evofit.search.optimize import warn_if_interrupted
from evofit.storage import RunDirectory, RunRecords, write_archive
from evofit.storage.estimator_params import serialize_params
from evofit.storage.files import PathLike
from evofit.utils.concurrency import resolve_n_jobs
from evofit.utils.errors import EvofitError
from evofit.utils.mixins import SharedExecutorMixin


class Forecaster(SharedExecutorMixin, BaseEstimator):  # type: ignore[misc]
    """Probabilistic forecasts of many series, from a table with a row per series and period.

    Args:
        horizon: the number of periods to forecast.
        time_column: the column of dates, or of integers that count periods.
        series_columns: the columns that identify a series; none for a single series.
        known_columns: covariates whose future values are known, such as a planned price. Any other
            column is static if it is constant within each series, and otherwise past-only.
        time_budget, max_trials: the search ends at whichever comes first, or when it stops
            improving; with neither, within 60 s. With `max_trials` alone and `n_jobs=1`, a seed
            fixes the result.
        frequency: a pandas frequency such as "h", "D", "B", "W" or "MS". None infers it.
        season_lengths: up to two, in periods, such as `[7, 364]`; 1 for none. None infers them.
        absent_periods: what a period with no row means: "missing", "zero" or "error".
        duplicates: how to combine rows of one series and period: "error", "sum" or "mean".
        column_types: "number" or "category" by covariate, to override inference.
        learners: some of "theta", "ets", "linear", "lightgbm" and "mlp". Seasonal naive is always
            a candidate.
        optimizer: what evolves the candidates: "auto" (SSE), another optimiser's name, or an
            instance.
        n_jobs: cores to use; None is all.
        executor: a `dask.distributed.Client`.
        run_dir: a directory for the journal and the candidates. The same call resumes from it.
        random_state: the seed; None draws one.
        verbose: 0 prints nothing.

    Attributes:
        score_: the backtest's quantile loss over the nine deciles, with each series scaled by its
            mean absolute seasonal difference.
        backtest_: the errors by window and step, and seasonal naive's.
        leaderboard_: each candidate's learner, score, weights and parameters.
        columns_: each covariate's role and type, or why it was dropped.
        frequency_, season_lengths_: as given or inferred.
        records_: the run's records, for `evofit.report`.

    Example:
        The methods' examples continue this one.

        >>> import evofit as ef, numpy as np, pandas as pd
        >>> days = pd.date_range("2024-01-01", periods=140)
        >>> sales = pd.DataFrame({"day": days, "units": 20 + 10 * (days.day_of_week == 5)})
        >>> forecaster = ef.Forecaster(horizon=7, time_column="day", max_trials=2, verbose=0)
        >>> forecaster.fit(sales, target="units").season_lengths_
        [7]
    """

    STORED_NAME = "Forecaster"

    def __init__(
        self,
        horizon: int,
        time_column: str,
        series_columns: str | Sequence[str] | None = None,
        known_columns: str | Sequence[str] | None = None,
        time_budget: float | None = None,
        *,
        max_trials: int | None = None,
        frequency: str | int | None = None,
        season_lengths: int | Sequence[int] | None = None,
        absent_periods: str = "missing",
        duplicates: str = "error",
        column_types: Mapping[str, str] | None = None,
        learners: Sequence[str] | None = None,
        optimizer: str | Algorithm = "auto",
        n_jobs: int | None = None,
        executor: Any = None,
        run_dir: PathLike | None = None,
        random_state: Any = None,
        verbose: int = 1,
    ) -> None:
        self.horizon = horizon
        self.time_column = time_column
        self.series_columns = series_columns
        self.known_columns = known_columns
        self.time_budget = time_budget
        self.max_trials = max_trials
        self.frequency = frequency
        self.season_lengths = season_lengths
        self.absent_periods = absent_periods
        self.duplicates = duplicates
        self.column_types = column_types
        self.learners = learners
        self.optimizer = optimizer
        self.n_jobs = n_jobs
        self.executor = executor
        self.run_dir = run_dir
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, table: Any, target: str) -> Self:
        """Search for a model within the budget, and return the forecaster.

        Args:
            table: the history in long form, with its rows in any order.
            target: the name of the column to forecast. An empty cell is a missing value.

        Example:
            >>> forecaster.fit(sales[:-7], target="units").frequency_
            'D'
        """
        config = ForecastConfig.from_params(self.get_params(deep=False))
        fit_prepared_data(self, config.prepare_data(table, target), config)
        return self

    def _set_fitted(
        self, encoder: PanelEncoder, history: History, ensemble: Ensemble, records: RunRecords
    ) -> None:
        self.encoder_, self.history_, self.ensemble_ = encoder, history, ensemble
        self.records_ = records
        self.summary_ = summary = records.get_latest_record("summary")
        self.score_ = summary["score"]
        self.backtest_ = pd.DataFrame(summary["backtest"])
        self.leaderboard_ = pd.DataFrame(summary["leaderboard"])
        self.columns_ = pd.DataFrame(summary["columns"], columns=["column", "role", "type", "note"])
        self.frequency_, self.season_lengths_ = summary["frequency"], summary["season_lengths"]

    def _read_history(self, table: Any) -> History:
        check_is_fitted(self)
        if table is None:
            return self.history_
        encoder = self.encoder_
        frame, options = select_columns(table, encoder.history_columns, "history")
        rows = read_rows(frame, options, encoder.schema, encoder.date_format)
        history, messages = encoder.encode_history(rows, self.history_)
        for message in messages:
            warnings.warn(message, stacklevel=3)
        return history

    def make_future_frame(self, history: Any = None) -> pd.DataFrame:
        """Return the series and time columns of the rows to forecast. Add the known columns to it.

        Args:
            history: as in `predict`.

        Example:
            >>> forecaster.make_future_frame().shape
            (7, 1)
        """
        parsed = self._read_history(history)
        return make_future(self.encoder_, parsed).keys

    def predict(
        self,
        future: Any = None,
        *,
        history: Any = None,
        quantiles: Sequence[float] = (),
        include_mean: bool = False,
    ) -> pd.DataFrame:
        """Return the keys of each future row, its median as `prediction`, and any quantiles.

        Args:
            future: the rows of `make_future_frame` in any order, with the known columns. The
                result has its order and index. It is optional if there are no known columns.
            history: a table like that of `fit`, to forecast from its end with no new search. Its
                series may be new. For others, the latest rows are enough.
            quantiles: levels between 0 and 1, which add columns such as `quantile_0.9`.
            include_mean: whether to add the column `mean`. Means add up over periods and series,
                whereas the median of intermittent demand is often 0.

        Example:
            >>> forecast = forecaster.predict(history=sales, quantiles=[0.9])
            >>> forecast["prediction"].round().tolist()
            [20.0, 20.0, 20.0, 20.0, 20.0, 30.0, 20.0]
        """
        levels, parsed = validate_quantiles(quantiles), self._read_history(history)
        if future is not None:
            rows = read_future(self.encoder_, parsed, future)
        elif self.encoder_.known.columns:
            raise EvofitError(
                f"future is required, with the known columns {self.encoder_.schema.known_columns}. "
                "Add them to the result of make_future_frame."
            )
        else:
            rows = make_future(self.encoder_, parsed)
        thread_count = resolve_n_jobs(self.n_jobs)
        return predict_future(
            self.ensemble_, self.encoder_, parsed, rows, levels, include_mean, thread_count
        )

    def save(self, path: PathLike) -> None:
        """Write the model and its history to one file, atomically. `evofit.load` reads it.

        Args:
            path: the file, by convention named `model.evofit`.

        Example:
            >>> forecaster.save("model.evofit")
            >>> ef.load("model.evofit").horizon
            7
        """
        check_is_fitted(self)
        records, schema = self.records_, self.encoder_.schema
        required = {"horizon": schema.horizon, "time_column": schema.time_column}
        content = {
            "class": self.STORED_NAME,
            "params": serialize_params(self.get_params(deep=False) | required),
            "encoder": self.encoder_.to_data(),
            "history": self.history_.to_data(),
            "ensemble": self.ensemble_.to_data(),
            "records": {"settings": records.settings, "journal": records.journal},
        }
        write_archive(path, content)

    @classmethod
    def from_data(cls, data: dict[str, Any], _trusted: Sequence[str] = ()) -> Self:
        """Return the forecaster that `save` stored, after it has forecast one series."""
        forecaster = cls(**data["params"])
        encoder, history = (
            PanelEncoder.from_data(data["encoder"]),
            History.from_data(data["history"]),
        )
        ensemble = Ensemble.from_data(data["ensemble"])
        records = RunRecords(JOB, data["records"]["settings"], data["records"]["journal"])
        forecaster._set_fitted(encoder, history, ensemble, records)
        panel = history.panel
        panel = panel.select_history(np.arange(1), panel.first_periods[:1], panel.end_periods[:1])
        ensemble.predict_quantiles(panel, encoder.make_calendar(panel))
        return forecaster


def fit_prepared_data(forecaster: Forecaster, data: ForecastData, config: ForecastConfig) -> None:
    """The rest of `Forecaster.fit`, for a caller that first checks other tables against `data`."""
    for message in data.warnings:
        warnings.warn(message, stacklevel=3)
    with RunDirectory(forecaster.run_dir, JOB) as run_directory:
        ensemble = fit_forecast_model(data, config, run_directory)
        forecaster._set_fitted(data.encoder, data.history, ensemble, run_directory.records)
        if run_directory.path is not None:
            forecaster.save(run_directory.path / MODEL_FILENAME)
    if config.verbose:
        for note in forecaster.summary_["notes"]:
            print(note, file=sys.stderr)
    warn_if_interrupted(forecaster.summary_["stopped"])
