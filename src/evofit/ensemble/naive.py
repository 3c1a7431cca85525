"""Naive forecasts, the baselines for tables in which a series repeats over time."""

from dataclasses import dataclass, field

import numpy as np

from evofit.model_selection.temporal import DAYS_PER_YEAR
from evofit.preprocessing.encoding import find_indices
from evofit.tables.encoded import FeatureKind, FeatureSpec
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

NAIVE_FORECASTS = {"last_value": "last value", "seasonal_naive": "seasonal naive"}


@dataclass
class NaiveForecaster:
    """Each series' last target value, and its last value in each phase of the season.

    Attributes:
        time_index, key_indices: the encoded features that hold the time and identify the series.
        key_values: per key, its sorted values.
        end, step: the last training time, and the time between periods.
        season_length: periods per season; 1 if there is no season.
        codes: sorted; series * (`season_length` + 1) + phase, with one more phase for the last.
        values: the target value for each code, in its own units.
    """

    time_index: int = field(metadata=stored_as("time"))
    key_indices: list[int] = field(metadata=stored_as("keys"))
    key_values: list[Array] = field(metadata=stored_as("key_values"))
    end: float = field(metadata=stored_as("end"))
    step: float = field(metadata=stored_as("step"))
    season_length: int = field(metadata=stored_as("season_length"))
    codes: Array = field(metadata=stored_as("codes"))
    values: Array = field(metadata=stored_as("values"))

    @classmethod
    def fit(
        cls, X: Array, raw_y: Array, specs: list[FeatureSpec], time_index: int, keys: list[int]
    ) -> NaiveForecaster:
        """Fit on encoded rows in time order."""
        times = np.unique(X[~np.isnan(X[:, time_index]), time_index].astype(float))
        step, length = 1.0, 1
        if specs[time_index].kind == FeatureKind.INSTANT and len(times) > 1:
            step, length = _infer_season(times)
        # An unknown level stands for many series, so it is none.
        key_values = [
            np.arange(count - 1.0, dtype=X.dtype) if count else np.unique(X[:, j])
            for j, count in ((j, specs[j].level_count) for j in keys)
        ]
        end = float(times[-1]) if len(times) else 0.0
        model = cls(time_index, keys, key_values, end, step, length, np.empty(0), np.empty(0))
        codes = model._compute_codes(X)[::-1].ravel()
        model.codes, latest = np.unique(codes, return_index=True)
        is_valid = model.codes >= 0
        model.codes, model.values = model.codes[is_valid], raw_y[::-1][latest[is_valid] // 2]
        return model

    def _compute_codes(self, X: Array) -> Array:
        """Return (rows, 2) codes of the last value and of the row's phase; -1 if there is none."""
        series, times = np.zeros(len(X), np.int64), X[:, self.time_index].astype(float)
        is_valid = ~np.isnan(times)
        for j, values in zip(self.key_indices, self.key_values, strict=True):
            indices = find_indices(values, X[:, j].astype(values.dtype))
            series, is_valid = series * len(values) + indices, is_valid & (indices < len(values))
        phases = np.round(np.nan_to_num(times - self.end) / self.step) % self.season_length
        offsets = np.column_stack([np.full(len(X), self.season_length), phases.astype(np.int64)])
        return np.where(is_valid[:, None], series[:, None] * (self.season_length + 1) + offsets, -1)

    def predict(self, X: Array) -> dict[str, Array]:
        """Return (rows,) forecasts by the keys of `NAIVE_FORECASTS`.

        The result is empty unless most rows continue a known series after the training period.
        A new series gets the mean of the others.
        """
        indices = find_indices(self.codes, self._compute_codes(X).ravel())
        last, seasonal = np.append(self.values, np.nan)[indices].reshape(-1, 2).T
        if 2 * (~np.isnan(last) & (X[:, self.time_index] > self.end)).sum() <= len(X):
            return {}
        last = np.where(np.isnan(last), np.nanmean(last), last)
        forecasts = [last, np.where(np.isnan(seasonal), last, seasonal)]
        return dict(zip(NAIVE_FORECASTS, forecasts[: 1 + (self.season_length > 1)], strict=False))


def _infer_season(days: Array) -> tuple[float, int]:
    """Return the days per period, and the periods in a week or, from weekly data up, a year."""
    gaps = np.diff(days)
    step = float(np.median(gaps))
    if np.mean(np.abs(gaps - step) <= 0.1 * step) < 0.5:  # irregular times
        return step, 1
    if step < 1.5:  # in whole seconds, since the times may have been rounded to float32
        length = round(7 * 86_400 / max(round(step * 86_400), 1))
        step = 7 / length
    else:
        length = max(round(DAYS_PER_YEAR / step), 1)
        step = step if step < 28 else DAYS_PER_YEAR / length  # months differ in length
    return step, length if days[-1] - days[0] >= (length - 1.5) * step else 1
