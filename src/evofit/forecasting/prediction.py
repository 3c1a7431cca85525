"""Forecast a future table, a chunk of series at a time."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

from evofit.forecasting.encoder import PanelEncoder
from evofit.forecasting.ensemble import (
    Ensemble,
    clip_quantiles,
    compute_means,
    interpolate_quantiles,
)
from evofit.forecasting.future import Future
from evofit.forecasting.history import History
from evofit.utils.arrays import Array
from evofit.utils.concurrency import limit_blas_threads
from evofit.utils.errors import EvofitError

_CHUNK_CELLS = 300_000
_CHUNK_ROWS = 20_000


def predict_future(
    ensemble: Ensemble,
    encoder: PanelEncoder,
    history: History,
    future: Future,
    levels: list[float],
    include_mean: bool,
    thread_count: int,
) -> pd.DataFrame:
    """Return `future.keys` with the median, the quantiles at `levels`, and any mean."""
    names = ["prediction", *(f"quantile_{level}" for level in levels), *["mean"] * include_mean]
    if shared := [name for name in future.keys if name in names]:
        raise EvofitError(f"Column {shared[0]!r} has the name of a result. Rename that column.")
    source, horizon = history.panel, history.panel.horizon
    costs = np.maximum(source.lengths[future.series] / _CHUNK_CELLS, horizon / _CHUNK_ROWS)
    boundaries = np.flatnonzero(np.diff(np.cumsum(costs).astype(np.int64))) + 1

    def predict_chunk(indices: Array) -> Array:
        series = future.series[indices]
        firsts, origins = source.first_periods[series], future.origin_periods[indices]
        panel = source.select_history(series, firsts, origins)
        cells = panel.final_origins.cells[:, None] + np.arange(horizon)
        panel.known[:, cells] = future.known[:, indices]
        quantiles = ensemble.predict_quantiles(panel, encoder.make_calendar(panel))
        columns = interpolate_quantiles(quantiles, np.array([0.5, *levels]))
        if include_mean:
            columns = np.dstack([columns, compute_means(quantiles)])
        return clip_quantiles(columns, ensemble.support.compute_lower_bounds(panel))

    chunks = np.split(np.arange(len(future.series)), boundaries)
    with limit_blas_threads(), ThreadPoolExecutor(min(thread_count, len(chunks))) as executor:
        values = np.concatenate(list(executor.map(predict_chunk, chunks)))
    values = values.reshape(-1, len(names))[future.positions]
    return future.keys.assign(**dict(zip(names, values.T, strict=True)))
