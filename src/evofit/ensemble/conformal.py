"""Quantiles around a regressor's predictions: a normalized Mondrian conformal predictive system.

Each out-of-fold residual is divided by its row's scale from `ErrorScaleModel`. The quantiles of
these scores are stored per bin of the prediction, because residuals are skewed one way near the
bottom of a target's range and the other way near the top. `HorizonScale` and `UnseenValueScale`
widen the quantiles for rows that are unlike the validation rows.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from evofit.ensemble.error_scale import ErrorScaleModel
from evofit.ensemble.horizon import HorizonData, HorizonScale
from evofit.ensemble.unseen_values import EffectFunction, UnseenValueScale
from evofit.objectives.losses import Pinball, Regression
from evofit.onnx_export import Tensor, where
from evofit.preprocessing.selection import compute_between_group_squares
from evofit.tables.encoded import FeatureSpec
from evofit.utils.arrays import Array
from evofit.utils.serialization import (
    check_arrays,
    check_integrity,
    deserialize_fields,
    serialize_fields,
    stored_as,
)

_LOGITS = np.linspace(-9, 9, 73)  # of the levels whose quantiles are stored
_LEVELS = 1 / (1 + np.exp(-_LOGITS))
_ROWS_PER_BIN, _MAX_BINS = 300, 16
# Under time splits, a bin's bias is mostly that of the periods in it, which need not recur.
# These were set with `benchmarks/automl/temporal.py`, outside its `HELD_OUT`.
_MAX_TEMPORAL_BINS, _MIRROR_WEIGHT, _REFIT_GAIN, _HALF_DRIFT_CORRELATION = 2, 0.3, 0.15, 0.01
_PRIOR_TAIL_ROWS = 5.0  # shrinks a bin's quantile towards that of all rows
_MIN_POINT_MASS = 0.005  # the fraction of rows at an extreme value that makes it a bound
_MAX_RATING_LEVELS = 11
_BOUND_MARGIN = 0.05  # of the target's range
_STD_PER_LOGIT = 0.6  # the logistic quantile: 1.77 at 95%, slightly above the normal's 1.64
_NESTED_TYPES: dict[str, type] = {
    "scale": ErrorScaleModel,
    "horizon": HorizonScale,
    "unseen": UnseenValueScale,
}


class CalibrationData(NamedTuple):
    """Out-of-fold rows. `X` is encoded as each row's fold saw it; see `UnseenValueScale.fit`.

    Attributes:
        predicted: (rows,) on the objective's scale.
        blocks: (rows,) residuals may be correlated within a block.
    """

    X: Array
    predicted: Array
    raw_y: Array
    weights: Array
    blocks: Array


@dataclass
class ConformalIntervals:
    """The stored quantiles of the scaled residuals.

    Attributes:
        bin_centers: (bins,) the median prediction of each bin, ascending, on the objective's scale.
        score_quantiles: (bins, levels) quantiles of the scaled residuals.
        bounds: (2,) the target's lower and upper bound in its own units; either may be infinite.
        target_range: the maximum minus the minimum of the training targets.
    """

    scale_model: ErrorScaleModel = field(metadata=stored_as("scale"))
    bin_centers: Array = field(metadata=stored_as("centres"))
    score_quantiles: Array = field(metadata=stored_as("scores"))
    bounds: Array = field(metadata=stored_as("limits"))
    target_range: float = field(metadata=stored_as("span"))
    horizon: HorizonScale | None = field(default=None, metadata=stored_as("horizon"))
    unseen: UnseenValueScale | None = field(default=None, metadata=stored_as("unseen"))

    @cached_property
    def effect_cache(self) -> dict[int, Array]:
        """The results of the model's `EffectFunction`, by feature index."""
        return {}

    @classmethod
    def fit(
        cls,
        objective: Regression,
        data: CalibrationData,
        all_targets: Array,
        specs: list[FeatureSpec],
        codes: dict[int, Array],
        horizon_data: HorizonData | None,
        *,
        fit_trees: bool = True,
    ) -> ConformalIntervals:
        """`all_targets` are those of all training rows. `codes` is for `UnseenValueScale.fit`."""
        X, predicted, raw_y, weights, blocks = data
        residuals = objective.encode(raw_y) - predicted
        zero = float(objective.encode(np.zeros(1))[0]) if all_targets.min() >= 0 else None
        center = np.median(residuals)
        deviations = np.abs(residuals - center)
        scale_model, scales = ErrorScaleModel.fit(
            X, predicted, deviations, blocks, zero, fit_trees=fit_trees
        )
        unseen = UnseenValueScale.fit(specs, X, deviations / scales, codes)
        scales, horizon = scales * unseen.compute_multipliers(unseen.find_unseen(X)), None
        if horizon_data is not None:
            if (distant := horizon_data.distant_predictions) is not None:
                distant = np.abs(objective.encode(raw_y) - distant) / scales
            horizon = HorizonScale.fit(horizon_data, np.abs(residuals) / scales, distant)
            scales = scales * horizon.compute_multipliers(horizon_data.distances)
        scores = residuals / scales
        max_bins = _MAX_TEMPORAL_BINS if horizon else _MAX_BINS
        centers, quantiles = _compute_binned_quantiles(scores, predicted, weights, max_bins)
        quantiles = _recalibrate_levels(quantiles, centers, scores, predicted, weights)
        if horizon and not (isinstance(objective, Pinball) and objective.quantile != 0.5):
            quantiles = _adjust_for_drift(quantiles, scores, blocks)
        bounds, target_range = infer_target_bounds(all_targets), float(np.ptp(raw_y))
        return cls(scale_model, centers, quantiles, bounds, target_range, horizon, unseen)

    def _interpolate_bins(self, level: float) -> Array:
        """Return the (bins,) quantiles of the scores at `level`."""
        logit = np.log(level / (1 - level))
        return np.array([np.interp(logit, _LOGITS, scores) for scores in self.score_quantiles])

    def predict_quantiles(
        self,
        objective: Regression,
        X: Array,
        predicted: Array,
        levels: Array,
        get_effects: EffectFunction,
    ) -> Array:
        """Return (rows, levels) quantiles in the target's units."""
        objective, predicted = _allow_zero(objective), predicted.astype(float)
        scales, variances = self.scale_model(X, predicted), np.zeros(len(X))
        if self.horizon:
            scales = scales * self.horizon(X)
        if self.unseen:
            is_unseen = self.unseen.find_unseen(X)
            scales = scales * self.unseen.compute_multipliers(is_unseen)
            variances = self.unseen.compute_variances(is_unseen, get_effects)
            variances = variances * self.scale_model.compute_power_law(predicted) ** 2

        def compute_offsets(level: float) -> Array:
            return scales * np.interp(predicted, self.bin_centers, self._interpolate_bins(level))

        def compute_quantile(level: float) -> Array:
            offsets = compute_offsets(level)
            if variances.any():  # independent errors add in quadrature, around the median
                z, median = _STD_PER_LOGIT * np.log(level / (1 - level)), compute_offsets(0.5)
                spread = np.sqrt((offsets - median) ** 2 + z**2 * variances)
                offsets = np.where(variances > 0, median + np.sign(z) * spread, offsets)
            return objective.decode(predicted + offsets)

        # A row whose whole interval lies past a bound is extrapolated, so that bound is dropped.
        (low, high), margin = self.bounds, _BOUND_MARGIN * self.target_range
        low = np.where(compute_quantile(0.95) < low - margin, -np.inf, low)
        high = np.where(compute_quantile(0.05) > high + margin, np.inf, high)
        return np.column_stack([np.clip(compute_quantile(level), low, high) for level in levels])

    def export_quantiles(
        self,
        objective: Regression,
        X: Tensor,
        predicted: Tensor,
        levels: Array,
        get_effects: EffectFunction,
    ) -> list[Tensor]:
        """Return `predict_quantiles` as one (rows,) tensor per level."""
        objective, centers = _allow_zero(objective), self.bin_centers.astype(float)
        (scales, power_law), variances = self.scale_model.export(X, predicted), predicted * 0.0
        if self.horizon:
            scales = scales * self.horizon.export(X)
        if self.unseen:
            multipliers, variances = self.unseen.export(X, get_effects)
            scales, variances = scales * multipliers, variances * power_law * power_law
        # Linear interpolation, as a sum of ramps. The last one has no slope.
        widths = np.append(np.maximum(np.diff(centers), 1e-300), 1)
        ramps = ((predicted.expand_dims(1) - centers) / widths).clip(0.0, 1.0)

        def export_offsets(level: float) -> Tensor:
            scores = self._interpolate_bins(level)
            increments: Tensor = ramps * np.diff(scores, append=scores[-1])
            return scales * (increments.sum(axis=1) + float(scores[0]))

        def export_quantile(level: float) -> Tensor:
            z, median = _STD_PER_LOGIT * np.log(level / (1 - level)), export_offsets(0.5)
            distance = export_offsets(level) - median
            spread = (distance * distance + variances * z**2).sqrt()
            return objective.export_decode(predicted + median + spread * np.sign(z))

        (low, high), margin = self.bounds.tolist(), _BOUND_MARGIN * self.target_range
        low = where(export_quantile(0.95) < low - margin, -np.inf, np.float64(low))
        high = where(export_quantile(0.05) > high + margin, np.inf, np.float64(high))
        return [export_quantile(level).maximum(low).minimum(high) for level in levels]

    def to_data(self) -> dict[str, Any]:
        data = serialize_fields(self)
        return data | {key: data[key] and serialize_fields(data[key]) for key in _NESTED_TYPES}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> ConformalIntervals:
        lengths = check_arrays(data, centres="floating bins", scores="floating bins levels")
        check_integrity(lengths["levels"] == len(_LOGITS), "its intervals have the wrong size")
        nested: dict[str, Any] = {
            k: deserialize_fields(x, data[k]) for k, x in _NESTED_TYPES.items() if data.get(k)
        }
        return deserialize_fields(cls, data | nested)


def _allow_zero(objective: Regression) -> Regression:
    """A predicted rate is positive, but an observed count may be 0."""
    return replace(objective, lower_bound=min(objective.lower_bound, 0))


def infer_target_bounds(raw_y: Array) -> Array:
    """Return the lower and upper bound of future target values. Either may be infinite."""
    return np.array([0.0 - _infer_upper_bound(-raw_y), _infer_upper_bound(raw_y)])


def _infer_upper_bound(values: Array) -> float:
    """Return the maximum if it is a cap or the top of a rating scale, and else infinity."""
    distinct, counts = np.unique(values, return_counts=True)
    fraction = counts[-1] / len(values)
    # A cap collects the tail beyond it, so it is far more frequent than the values below it.
    is_cap = fraction >= _MIN_POINT_MASS and counts[-1] > 3 * counts[-4:-1].max(initial=0)
    is_rating = len(distinct) <= _MAX_RATING_LEVELS and fraction >= 10 * _MIN_POINT_MASS
    return float(distinct[-1]) if counts[-1] >= 5 and (is_cap or is_rating) else np.inf


def _compute_binned_quantiles(
    scores: Array, predicted: Array, weights: Array, max_bins: int
) -> tuple[Array, Array]:
    """Return the (bins,) centers and (bins, levels) quantiles. Equal predictions share a bin."""
    bin_count = int(np.clip(len(predicted) // _ROWS_PER_BIN, 1, max_bins))
    bins = np.quantile(predicted, np.arange(1, bin_count) / bin_count).searchsorted(predicted)
    pooled, centers, quantiles = _compute_conformal_quantiles(scores, weights), [], []
    for rows in (np.flatnonzero(bins == index) for index in np.unique(bins)):
        tail_rows = len(rows) * np.minimum(_LEVELS, 1 - _LEVELS)
        local_weight = tail_rows / (tail_rows + _PRIOR_TAIL_ROWS)
        local = _compute_conformal_quantiles(scores[rows], weights[rows])
        quantiles.append(np.sort(local_weight * local + (1 - local_weight) * pooled))
        centers.append(np.median(predicted[rows]))
    return np.array(centers), np.array(quantiles)


def _adjust_for_drift(quantiles: Array, scores: Array, periods: Array) -> Array:
    """Adjust the quantiles as far as the residuals' sign depends on the period.

    The next period may have the opposite bias and skew, so each distribution is mixed with its
    mirror image. It also narrows, as the refitted model has seen the periods that folds missed.
    """
    signs, period_count = np.sign(scores - np.median(scores))[:, None], len(np.unique(periods))
    between = compute_between_group_squares(periods, signs - signs.mean())
    correlation = max(between - 2 * period_count, 0) / len(scores)  # beyond twice that by chance
    drift = correlation / (correlation + _HALF_DRIFT_CORRELATION)
    weight, adjusted = _MIRROR_WEIGHT * drift, []
    for row in quantiles:
        bias = row[len(row) // 2]
        centered = row - bias - weight * (row + row[::-1] - 2 * bias)
        support = np.sort(np.append(centered + bias, centered - bias))
        same, opposite = (np.interp(support, centered + x, _LEVELS) for x in (bias, -bias))
        adjusted.append(np.interp(_LEVELS, (1 - weight) * same + weight * opposite, support))
    return np.asarray((1 - _REFIT_GAIN * drift) * np.array(adjusted))


def _recalibrate_levels(
    quantiles: Array, centers: Array, scores: Array, predicted: Array, weights: Array
) -> Array:
    """Remap the levels to restore exact coverage, which interpolation between bins shifts."""
    curves = np.column_stack([np.interp(predicted, centers, column) for column in quantiles.T])
    above = np.clip((curves < scores[:, None]).sum(axis=1), 1, len(_LOGITS) - 1)
    lower, upper = (curves[np.arange(len(scores)), j] for j in (above - 1, above))
    fractions = np.clip((scores - lower) / np.maximum(upper - lower, 1e-300), 0, 1)
    observed_logits = _LOGITS[above - 1] + fractions * (_LOGITS[1] - _LOGITS[0])
    required_logits = _compute_conformal_quantiles(observed_logits, weights)
    return np.array([np.interp(required_logits, _LOGITS, row) for row in quantiles])


def _compute_conformal_quantiles(scores: Array, weights: Array) -> Array:
    """Return quantiles at `_LEVELS`: the k-th of n scores has the level k / (n + 1).

    Past the most extreme scores, the tails are exponential.
    """
    order = scores.argsort()
    scores, weights = scores[order], weights[order] / weights.mean()
    levels = (weights.cumsum() - weights / 2 + 0.5) / (len(scores) + 1)
    logits = np.log(levels / (1 - levels))
    quantiles = np.interp(_LOGITS, logits, scores)
    for end, is_beyond in ((0, logits[0] > _LOGITS), (-1, logits[-1] < _LOGITS)):
        if logits[end]:
            slope = (scores[end] - np.interp(0, logits, scores)) / logits[end]
            quantiles[is_beyond] += slope * (_LOGITS[is_beyond] - logits[end])
    return np.asarray(quantiles)
