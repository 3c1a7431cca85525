"""Aggregates of the out-of-fold errors. Only counts and bins are returned, never a row."""

from typing import Any

import numpy as np

from evofit.inspection.histograms import ColumnHistogram, format_encoded_value, format_number
from evofit.objectives.losses import Classification, Objective, Regression
from evofit.objectives.metrics import predict_class_indices
from evofit.tables.columns import Column
from evofit.utils.arrays import Array

_CURVE_POINT_COUNT = 80
_MAX_SEGMENTS, _MAX_PERIODS = 5, 16
_MIN_ROWS, _MIN_SEGMENT_FRACTION = 20, 0.02
_MIN_Z_SCORE = 3.5  # high, because hundreds of segments are compared
_MIN_ERROR_RATIO = 1.2
_OUTLIER_DISTANCE_RATIO = 10.0  # to the distance from the median of the farthest inlier
_MAX_OUTLIER_FRACTION = 0.01


def summarize_holdout(
    objective: Objective, y: Array, predicted: Array, decision_weights: Array | None
) -> dict[str, Any]:
    """Return R² and residual quantiles, or accuracy, confusion counts and a calibration curve."""
    summary: dict[str, Any] = {"rows": len(y)}
    if not len(y):
        return summary
    if isinstance(objective, Regression):
        values, scale = objective.decode(predicted[:, 0]), np.abs(y).max() or 1
        bins = np.array_split(values.argsort(), int(np.clip(len(y) // 40, 1, 20)))
        summary["r2"] = 1 - float(np.mean(((values - y) / scale) ** 2) / ((y / scale).var() or 1))
        summary["residuals"] = [
            [values[rows].mean(), *np.percentile((y - values)[rows], [10, 50, 90])] for rows in bins
        ]
        return summary
    labels = predict_class_indices(predicted, decision_weights)
    pairs, counts = np.unique(np.column_stack([y, labels]), axis=0, return_counts=True)
    assert isinstance(objective, Classification)
    is_binary, positive = objective.n_classes == 2, objective.positive_index
    confidence = predicted[:, positive] if is_binary else predicted.max(axis=1)
    outcome = y == (positive if is_binary else predicted.argmax(axis=1))
    bins = np.array_split(confidence.argsort(), int(np.clip(len(y) // 20, 1, 10)))
    return summary | {
        "accuracy": float(np.mean(labels == y)),
        "confusion": np.column_stack([pairs, counts]).tolist(),
        "calibration": [[float(x[rows].mean()) for x in (confidence, outcome)] for rows in bins],
    }


def compute_row_errors(
    objective: Objective, y: Array, predicted: Array, decision_weights: Array | None
) -> Array:
    """Return (rows,) absolute errors in the target's units, or zero-one losses."""
    if isinstance(objective, Regression):
        return np.asarray(np.abs(objective.decode(predicted[:, 0]) - y))
    return np.asarray(predict_class_indices(predicted, decision_weights) != y, float)


def compute_precision_recall_curve(
    y: Array, probabilities: Array, weights: Array, threshold: float
) -> list[list[float]]:
    """Return [threshold, precision, recall] where `y` is true, by ascending threshold."""
    if not y.any():
        return []
    order = probabilities.argsort()
    true_positives = np.append((weights * y)[order][::-1].cumsum()[::-1], 0)
    positives = np.append(weights[order][::-1].cumsum()[::-1], 0)
    by_recall = np.quantile(probabilities[y == 1], np.linspace(0, 1, _CURVE_POINT_COUNT // 2))
    log_spaced = np.geomspace(1e-3, 1, _CURVE_POINT_COUNT // 2)
    thresholds = np.unique([0, threshold, *by_recall.round(5), *log_spaced.round(5)])
    indices = probabilities[order].astype(float).searchsorted(thresholds, side="right")
    return [
        [float(value), *(float(true_positives[i] / x) for x in (positives[i], true_positives[0]))]
        for value, i in zip(thresholds, indices, strict=True)
        if positives[i]
    ]


def find_worst_segments(
    histograms: list[ColumnHistogram], values: Array, errors: Array, weights: Array
) -> list[dict[str, Any]]:
    """Return each column's bin with the largest mean error, if significantly above the mean."""
    scale = float(errors.max()) or 1.0  # so that squares do not overflow
    errors = errors / scale
    overall = float(np.average(errors, weights=weights))
    segments: list[dict[str, Any]] = []
    for histogram in histograms:
        bins = histogram.assign_bins(values)
        counts, bin_weights = np.bincount(bins), np.bincount(bins, weights) + 1e-300
        means = np.bincount(bins, weights * errors) / bin_weights
        standard_errors = errors.std() * np.sqrt(np.bincount(bins, weights**2)) / bin_weights
        is_eligible = (counts >= max(_MIN_ROWS, _MIN_SEGMENT_FRACTION * len(errors))) & (
            means > np.maximum(_MIN_ERROR_RATIO * overall, overall + _MIN_Z_SCORE * standard_errors)
        )
        if is_eligible.any():
            worst = int(np.where(is_eligible, means, 0).argmax())
            fraction, error = float(counts[worst] / len(errors)), float(scale * means[worst])
            condition = histogram.describe_bin(worst)
            segments.append({"rows where": condition, "share": fraction, "error": error})
    return sorted(segments, key=lambda segment: -segment["error"])[:_MAX_SEGMENTS]


def compute_error_over_time(
    column: Column | None, times: Array, errors: Array, weights: Array
) -> list[dict[str, Any]]:
    """Return the mean error in equal-sized periods. With no `column`, `times` are row indices."""
    has_time = np.isfinite(times)
    times, errors, weights = times[has_time], errors[has_time], weights[has_time]
    count = min(len(times) // _MIN_ROWS, _MAX_PERIODS)
    if count < 3:
        return []
    starts = np.unique(np.quantile(times, np.arange(count) / count, method="inverted_cdf"))
    periods = starts.searchsorted(times, side="right") - 1
    means = np.bincount(periods, weights * errors) / np.bincount(periods, weights)
    labels = [format_encoded_value(column, x) if column else f"row {x + 1:.0f}" for x in starts]
    return [{"from": x, "error": mean} for x, mean in zip(labels, means.tolist(), strict=True)]


def describe_target_outliers(
    objective: Regression, raw_y: Array, weights: Array, row_indices: Array
) -> str | None:
    """Describe a few extreme targets if they cause most of the loss. Rows are the user's."""
    distances = np.abs(raw_y - np.median(raw_y))
    max_count = max(int(_MAX_OUTLIER_FRACTION * len(raw_y)), 2)
    farthest = (-distances).argsort(kind="stable")[: max_count + 1]
    ranked = distances[farthest]
    jumps = np.flatnonzero((ranked[:-1] > _OUTLIER_DISTANCE_RATIO * ranked[1:]) & (ranked[1:] > 0))
    if not len(jumps) or len(raw_y) < _MIN_ROWS:
        return None
    outliers = farthest[: jumps[-1] + 1]
    inliers = np.delete(raw_y, outliers)
    baseline = np.full((len(raw_y), 1), objective.encode(inliers.mean()))
    losses = weights * objective.compute_row_losses(objective.encode(raw_y), baseline)
    if (fraction := losses[outliers].sum() / losses.sum()) < 0.5:
        return None
    low, high, value = map(format_number, (inliers.min(), inliers.max(), raw_y[outliers[0]]))
    others = f", with {len(outliers) - 1:,} more outliers" if len(outliers) > 1 else ""
    return (
        f"The target is {value} in data row {row_indices[outliers[0]] + 1:,}{others}, while the "
        f"rest lie between {low} and {high}. That makes {fraction:.0%} of the loss. If it is an "
        "error or a code for a missing value, correct it or leave it empty, and fit again."
    )
