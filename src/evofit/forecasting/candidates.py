"""A candidate is a learner on one configuration of features. The search evolves candidates."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from evofit.features.temporal.prefix_sums import PrefixSums
from evofit.forecasting.features import LOCAL_LEARNERS, Calendar, FeatureConfig, FeatureExtractor
from evofit.forecasting.learners import LEVELS, Samples, State, fit_learner, predict_quantiles
from evofit.forecasting.panel import Origins, Panel
from evofit.forecasting.smoothing import compute_context_length
from evofit.forecasting.target_transform import TargetTransform
from evofit.space import Params
from evofit.utils.arrays import Array, Rng
from evofit.utils.errors import EvofitError
from evofit.utils.serialization import check_integrity, deserialize_fields, serialize_fields

_BATCH_ROWS = 12_000  # about the size at which a batch's columns stay in the CPU's cache
_MAX_KNOWN, _MAX_PAST = 20, 10
_MAX_LEAD = 64
_TARGET_LIMIT = 50.0  # in units of the local scale


@dataclass
class Candidate:
    """A fitted learner, and the features that it reads."""

    config: FeatureConfig
    state: State

    def predict_quantiles(self, panel: Panel, calendar: Calendar, origins: Origins) -> Array:
        """Return the quantiles at `LEVELS`, shape (origins, horizon, levels)."""
        extractor, horizon = FeatureExtractor(self.config, panel, calendar), panel.horizon
        result = np.empty((len(origins.cells), horizon, len(LEVELS)))
        batch_size = max(_BATCH_ROWS // horizon, 1)
        for start in range(0, len(result), batch_size):
            rows = slice(start, start + batch_size)
            steps = np.tile(np.arange(1, horizon + 1), (len(result[rows]), 1))
            batch = extractor.compute_batch(Origins(*(array[rows] for array in origins)), steps)
            scaled = predict_quantiles(
                self.config.learner, self.state, batch.make_matrix(), steps.ravel()
            )
            quantiles = scaled.reshape(*steps.shape, -1) * batch.scale[..., None]
            quantiles += batch.baseline[..., None]
            if self.config.transform == "log":  # an extrapolation error would be exponentiated
                limits = np.maximum(batch.local.maximum, np.abs(batch.baseline))[..., None] + 2
                quantiles = quantiles.clip(-limits, limits)
            result[rows] = extractor.target_transform.invert_values(quantiles)
        return result

    def to_data(self) -> dict[str, Any]:
        return {"config": serialize_fields(self.config), "state": self.state}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Candidate:
        config = deserialize_fields(FeatureConfig, data["config"])
        # The compiled loops index by these, without bounds checks.
        sizes = [*config.seasons, config.window, config.fill_lag]
        are_valid = all(type(size) is int and 0 < size < 100_000 for size in sizes)
        check_integrity(are_valid and 0 < config.decay < 1, "a season or window is out of range")
        return cls(config, data["state"])


def fit_candidate(
    params: Params,
    panel: Panel,
    calendar: Calendar,
    seasons: list[int],
    *,
    row_count: int,
    rng: Rng,
    seconds: float,
) -> Candidate:
    """Fit on about `row_count` rows of `panel`, and stop iterating after `seconds`."""
    deadline = time.monotonic() + seconds
    config = _make_feature_config(params, panel, seasons)
    if config.learner in LOCAL_LEARNERS:
        row_count = min(row_count, 12_000)
    elif config.learner == "mlp":  # its time depends on its steps, not on the rows
        row_count = int(row_count * np.clip(1.5 * params["effort"], 0.5, 3))
    extractor = FeatureExtractor(config, panel, calendar)
    # A long context makes an origin expensive, so each is then used for more steps.
    context = compute_context_length(config.seasons, config.window, config.decay)
    step_count = min(max(6, context // 80), panel.horizon)
    row_count = min(row_count, max(step_count * (200 * row_count // context), 2000))
    origins, steps = _sample_origins(panel, step_count, params["recency"], row_count, rng)
    sampling_deadline = deadline - 0.65 * seconds if seconds < math.inf else deadline
    samples = _make_samples(extractor, panel, [*seasons, 1][0], origins, steps, sampling_deadline)
    return Candidate(config, fit_learner(params, samples, panel.horizon, rng, deadline))


def _make_feature_config(params: Params, panel: Panel, seasons: list[int]) -> FeatureConfig:
    observed = panel.values[~np.isnan(panel.values)]
    transform = TargetTransform.fit(params["transform"], observed[:: len(observed) // 100_000 + 1])
    values = transform.transform_values(panel.values)
    changes = panel.compute_differences(values, 1)
    mean_changes = panel.compute_series_means(np.abs(changes))
    levels = panel.compute_series_means(np.abs(values))
    relative = mean_changes if transform.name == "log" else mean_changes / levels.clip(1e-100)
    fill_lag = 1
    if seasons and len(observed) < panel.lengths.sum():
        seasonal = panel.compute_series_means(np.abs(panel.compute_differences(values, seasons[0])))
        fill_lag = seasons[0] if np.mean((seasonal < mean_changes) & (seasonal > 0)) > 0.5 else 1
    seasons = seasons[: params["season_count"]]
    is_global = params["learner"] not in LOCAL_LEARNERS
    changes /= panel.repeat_per_cell(mean_changes).clip(1e-100)
    lags = range(1, min(2 * panel.horizon, _MAX_LEAD) + 1)
    known, _ = _select_covariates(panel, panel.known, changes, range(1), _MAX_KNOWN * is_global)
    past, leads = _select_covariates(panel, panel.past, changes, lags, _MAX_PAST * is_global)
    length, cycle_count = panel.typical_length, params.get("cycle_count", 1)
    return FeatureConfig(
        learner=params["learner"],
        transform=transform.name,
        transform_offset=transform.offset,
        seasons=seasons,
        window=int(params["window"] * np.clip(6 * panel.horizon, 60, 200)),
        decay=params["decay"],
        lag_count=params.get("lag_count", 0),
        cycle_count=[
            int(np.clip(length // season, 1, min(cycle_count, 4) if index else cycle_count))
            for index, season in enumerate(seasons)
        ],
        scale_mix=params["scale_mix"],
        typical_change=float(np.median(relative[relative > 0])) if relative.any() else 0.0,
        fill_lag=fill_lag,
        has_zeros=bool(np.mean(observed == 0) > 0.01),
        use_calendar=params.get("use_calendar", False),
        use_static=params.get("use_static", False),
        known_indices=known,
        past_indices=past,
        past_leads=leads,
    )


def _select_covariates(
    panel: Panel, covariates: Array, target_changes: Array, lags: range, max_count: int
) -> tuple[list[int], list[int]]:
    """Return the covariates whose changes correlate most with the target's, and the best lags."""
    if not max_count or not len(covariates):
        return [], []
    cells = slice(-200_000, None)
    target = np.nan_to_num(target_changes[cells]).clip(-5, 5)
    scores = np.zeros((len(covariates), len(lags)))
    for row, covariate in zip(scores, covariates, strict=True):
        changes = np.nan_to_num(panel.compute_differences(covariate, 1)[cells])
        changes /= np.linalg.norm(changes) or 1
        row[:] = [abs(target[lag:] @ changes[: max(len(changes) - lag, 0)]) for lag in lags]
    indices = np.sort(np.argsort(-scores.max(axis=1), kind="stable")[:max_count])
    return indices.tolist(), [lags[best] for best in scores[indices].argmax(axis=1)]


def _sample_origins(
    panel: Panel, step_count: int, recency: float, row_count: int, rng: Rng
) -> tuple[Origins, Array]:
    """Return random origins, with a density of (position in the series) ** (`recency` - 1), and
    `step_count` steps for each, stratified over the horizon."""
    counts = panel.lengths - 1
    count = int(min(row_count / step_count, 1.5 * counts.sum() * panel.horizon / step_count + 50))
    series = np.sort(rng.choice(len(counts), count, p=np.sqrt(counts) / np.sqrt(counts).sum()))
    distances = (counts[series] * (1 - rng.random(count) ** (1 / recency))).astype(np.int64) + 1
    cells = panel.final_origins.cells[series] - np.minimum(distances, counts[series])
    strata = np.arange(step_count) + rng.random((count, step_count))
    steps = (strata * panel.horizon / step_count).astype(np.int64) + 1
    # A series shorter than the horizon would otherwise lose most of its rows.
    return Origins(series, cells), (steps - 1) % counts[series, None].clip(max=panel.horizon) + 1


def _make_samples(
    extractor: FeatureExtractor,
    panel: Panel,
    season: int,
    origins: Origins,
    steps: Array,
    deadline: float,
) -> Samples:
    """Return the rows that have a target. Batches are interleaved, so any prefix is a sample."""
    transform = extractor.target_transform
    changes = PrefixSums(np.abs(panel.compute_differences(panel.values, season)), panel.offsets)
    parts, batch_count = [], min(steps.size // _BATCH_ROWS + 1, len(steps))
    for start in range(batch_count):
        rows = slice(start, None, batch_count)
        batch = extractor.compute_batch(Origins(*(array[rows] for array in origins)), steps[rows])
        y = (transform.transform_values(panel.values[batch.targets]) - batch.baseline) / batch.scale
        # Weights turn an error in local scales into the metric's scaled error, to first order.
        size = np.abs(batch.baseline)
        widths = transform.invert_values(size + batch.scale) - transform.invert_values(size)
        metric_scales = changes.compute_mean(batch.starts, batch.ends)
        weights = widths / np.where(metric_scales > 0, metric_scales, np.nan)
        kept = np.flatnonzero(~np.isnan(y))
        columns = y, weights, batch.steps, batch.targets
        parts.append([batch.make_matrix()[:, kept], *(array.ravel()[kept] for array in columns)])
        if time.monotonic() > deadline:
            break
    X, y, weights, kept_steps, cells = map(np.hstack, zip(*parts, strict=True))
    if not len(y):
        raise EvofitError(
            "The target has too few values to train on before the backtest's periods. Add "
            "history, or remove the early rows that a long gap follows."
        )
    is_scaled = weights > 0
    typical = np.median(weights[is_scaled]) if is_scaled.any() else 1.0
    weights = np.where(is_scaled, np.minimum(weights / typical, 3), 0.1)
    return Samples(
        X,
        y.clip(-_TARGET_LIMIT, _TARGET_LIMIT).astype(np.float32),
        (weights / weights.mean()).astype(np.float32),
        kept_steps,
        np.array(batch.is_linear, bool),
        len(np.unique(cells)),
    )
