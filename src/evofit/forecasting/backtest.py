"""Rolling-origin evaluation. Models are fitted before the first window, and see each origin."""

from dataclasses import dataclass

import numpy as np

from evofit.forecasting.learners import DECILES, LEVELS, MEDIAN_INDEX
from evofit.forecasting.panel import Origins, Panel
from evofit.utils.arrays import Array, make_rng, sample_indices
from evofit.utils.errors import EvofitError

_TARGET_ROW_COUNT = 50_000
_MAX_WINDOWS = 24
_MIN_LENGTH = 4


def compute_pinball_losses(errors: Array, levels: Array) -> Array:
    """Return twice the pinball loss of `errors` = actual - quantile: at 0.5, the absolute error."""
    return np.asarray(2 * errors * (levels - (errors < 0)))


def compute_series_scales(panel: Panel, season: int) -> Array:
    """Return each series' mean absolute seasonal difference, which scales its errors.

    If no series has one above zero, the scale is the mean absolute value, or else 1.
    """
    for changes in (panel.compute_differences(panel.values, season), panel.values):
        scales = panel.compute_series_means(np.abs(changes))
        scales[scales < 1e-12 * panel.compute_series_means(np.abs(panel.values))] = 0
        if scales.any():
            return scales
    return np.ones(panel.series_count)


@dataclass
class Backtest:
    """Windows of `horizon` steps within the last `span` periods of each series.

    Attributes:
        windows: (origins,) each origin's window, from 0, the earliest.
        actuals: (origins, horizon); NaN where there is nothing to score.
        scales: (origins,) the scale of each origin's series.
        is_complete: whether the history is long enough to train and test at every step.
    """

    span: int
    origins: Origins
    windows: Array
    actuals: Array
    scales: Array
    is_complete: bool

    @classmethod
    def from_panel(cls, panel: Panel, season: int) -> Backtest:
        horizon, lengths = panel.horizon, panel.lengths
        if lengths.max() < _MIN_LENGTH:
            raise EvofitError(
                f"A forecast needs a series of at least {_MIN_LENGTH} periods; the longest has "
                f"{lengths.max()}. Check series_columns, or add history."
            )
        length = panel.typical_length if panel.typical_length >= _MIN_LENGTH else int(lengths.max())
        # Few series and short horizons need more windows for the same evidence.
        window_count = np.clip(np.ceil(60 / np.sqrt(panel.series_count * horizon)), 2, _MAX_WINDOWS)
        span = min(max(horizon, min(int(window_count) * horizon, length // 5)), length // 2)
        window_count = np.clip(_TARGET_ROW_COUNT // (len(lengths) * horizon), 2, _MAX_WINDOWS)
        distances = np.linspace(min(horizon, span), span, window_count).round().astype(np.int64)
        distances = np.unique(distances)[::-1]
        scales = compute_series_scales(panel, season)
        has_history = lengths[:, None] - distances >= min(season + 1, length // 3)
        series = np.flatnonzero(has_history.any(axis=1) & (scales > 0))
        max_count = max(_TARGET_ROW_COUNT // (2 * horizon), 10)
        series = series[sample_indices(len(series), max_count, make_rng(0, "backtest series"))]
        indices, windows = np.nonzero(has_history[series])
        series = series[indices]
        cells = panel.final_origins.cells[series] - distances[windows]
        actuals = panel.values[cells[:, None] + np.arange(horizon)]
        if np.isnan(actuals).all():
            raise EvofitError(
                f"No series that varies has more than {span} periods, which the backtest needs. "
                "Shorten horizon, or add history."
            )
        is_complete = span >= horizon and length - span > horizon + 1
        return cls(span, Origins(series, cells), windows, actuals, scales[series], is_complete)

    @property
    def evidence(self) -> float:
        """A rough count of independent errors: series and steps are correlated in time."""
        series_count, horizon = len(np.unique(self.origins.series)), self.actuals.shape[1]
        return float(self.span / horizon * np.sqrt(series_count * horizon))

    def compute_errors(self, quantiles: Array) -> Array:
        """Return scaled errors from `quantiles` (origins, horizon, levels), in the same shape."""
        return np.asarray((self.actuals[..., None] - quantiles) / self.scales[:, None, None])

    def compute_row_losses(self, quantiles: Array) -> Array:
        """Return the scaled quantile loss over the nine deciles, shape (origins, horizon)."""
        errors = self.compute_errors(quantiles[..., DECILES])
        return np.asarray(compute_pinball_losses(errors, LEVELS[DECILES]).mean(axis=2))

    def compute_loss(self, quantiles: Array) -> float:
        return float(self.compute_row_losses(quantiles)[~np.isnan(self.actuals)].mean())

    def compute_table(self, quantiles: Array, naive_quantiles: Array) -> dict[str, list[float]]:
        """Return the mean errors by window and step, as columns."""
        origins, steps = np.nonzero(~np.isnan(self.actuals))
        horizon = self.actuals.shape[1]
        groups, indices = np.unique(self.windows[origins] * horizon + steps, return_inverse=True)
        counts = np.bincount(indices)
        table = {"window": groups // horizon + 1, "step": groups % horizon + 1, "count": counts}
        for prefix, forecast in (("", quantiles), ("naive_", naive_quantiles)):
            errors = np.abs(self.actuals - forecast[..., MEDIAN_INDEX])
            lower, *_, upper = np.moveaxis(forecast[..., DECILES], -1, 0)
            for name, values in {
                "quantile_loss": self.compute_row_losses(forecast),
                "mase": errors / self.scales[:, None],
                "mae": errors,
                "coverage": (lower <= self.actuals) & (self.actuals <= upper),
            }.items():
                table[prefix + name] = np.bincount(indices, values[origins, steps]) / counts
        return {name: column.tolist() for name, column in table.items()}
