"""Metrics on labeled rows, with block jackknife confidence intervals and a constant baseline."""

from typing import Any

import numpy as np
import pandas as pd

from evofit.ensemble.model import Model
from evofit.inspection.intervals import predict_quantiles
from evofit.model_selection.validation import ValidationPlan, draw_stratified_ranks, partition_ranks
from evofit.objectives.losses import Classification, Objective, Regression
from evofit.objectives.metrics import Metric, MetricEvaluator, predict_class_indices
from evofit.objectives.targets import find_class_indices, parse_target_values, to_series
from evofit.tables.cells import factorize_strings
from evofit.utils.arrays import Array, make_rng
from evofit.utils.errors import EvofitError

CONFIDENCE_LEVEL, INTERVAL_COVERAGE = 0.95, 0.9
METRIC_SUFFIXES = ("", "_low", "_high", "_baseline")
_SEED_LABEL = "evaluation"
_JACKKNIFE_BLOCK_COUNT = 20
_MIN_HOLDOUT_ROWS_FOR_VARIANCE = 3000
_METRICS_BY_CLASS_COUNT = {
    0: ("rmse", "mae", "r2"),
    2: ("log_loss", "auc", "average_precision", "accuracy", "precision", "recall", "f1"),
}
_MULTICLASS_METRICS = ("log_loss", "accuracy", "balanced_accuracy")


def parse_true_values(objective: Objective, y: Any, row_count: int) -> tuple[Array, Array]:
    """Return (rows,) values or class indices, and a mask of the rows that have one."""
    if y is None:
        raise EvofitError("evaluate requires the true values; got y=None.")
    column = to_series(y, "y", row_count)
    if not isinstance(objective, Classification):
        values = parse_target_values(column)
        return values, ~np.isnan(values)
    codes, texts = factorize_strings(column)
    indices = np.array(find_class_indices(objective.classes, texts, "y"))[codes]
    return indices, indices >= 0


def assign_jackknife_blocks(row_count: int, groups: Array | None, is_temporal: bool) -> Array:
    """Return (rows,) blocks: whole groups, consecutive rows if `is_temporal`, or random rows."""
    ranks = np.arange(row_count)
    if groups is not None or not is_temporal:
        ranks = draw_stratified_ranks(np.zeros_like(ranks), groups, make_rng(0, _SEED_LABEL))
    return partition_ranks(ranks, _JACKKNIFE_BLOCK_COUNT)


def compute_holdout_interval(
    score: float,
    predicted: Array,
    decision_weights: Array | None,
    plan: ValidationPlan,
    evaluator: MetricEvaluator,
) -> tuple[float, float]:
    """Return the confidence interval of a holdout `score`. `predicted` is for `plan.oof_indices`.

    A small holdout may lack the rare large errors, so the variance is then estimated on all
    out-of-fold rows and scaled to the holdout's size.
    """
    rows, is_holdout = plan.oof_indices, plan.holdout_mask[plan.oof_indices]
    if is_holdout.sum() > plan.scale_sample_size(_MIN_HOLDOUT_ROWS_FOR_VARIANCE):
        rows, predicted, is_holdout = (x[is_holdout] for x in (rows, predicted, is_holdout))
    group_ids = rows if plan.group_ids is None else plan.group_ids[rows]
    size_ratio = len(np.unique(group_ids)) / len(np.unique(group_ids[is_holdout]))
    blocks = plan.assign_blocks(rows, _JACKKNIFE_BLOCK_COUNT)
    return compute_jackknife_interval(
        score, rows, predicted, decision_weights, blocks, evaluator, size_ratio
    )


def compute_jackknife_interval(
    score: float,
    rows: Array,
    predicted: Array,
    decision_weights: Array | None,
    blocks: Array,
    evaluator: MetricEvaluator,
    size_ratio: float = 1.0,
) -> tuple[float, float]:
    """Return the interval of a `score` measured on a sample `size_ratio` times smaller."""
    scores = compute_jackknife_scores(rows, predicted, decision_weights, blocks, evaluator)
    margin = compute_jackknife_margin(scores, size_ratio)
    if np.isnan(margin):
        return np.nan, np.nan
    low, high, metric = score - margin, score + margin, evaluator.metric
    if metric.is_builtin and metric.sign < 0:
        low = max(low, 0.0)
    elif metric.is_builtin:
        high = min(high, 0.0 if metric.name.startswith("neg_") else 1.0)
    return low, high


def compute_jackknife_scores(
    rows: Array,
    predicted: Array,
    decision_weights: Array | None,
    blocks: Array,
    evaluator: MetricEvaluator,
) -> Array:
    """Return the score without each block; NaN where it is undefined."""
    masks = [mask for block in np.unique(blocks) if (mask := blocks != block).any()]
    return np.array(
        [evaluator.compute_score_or_nan(rows[x], predicted[x], decision_weights) for x in masks]
    )


def compute_jackknife_margin(scores: Array, size_ratio: float = 1.0) -> float:
    """Return the half-width of the confidence interval, from leave-one-block-out `scores`."""
    from scipy.special import stdtrit

    if len(scores := scores[np.isfinite(scores)]) < 2:
        return np.nan
    scale = float(np.abs(scores).max()) or 1.0  # so that squares do not overflow
    standard_error = scale * np.sqrt((len(scores) - 1) * (scores / scale).var() * size_ratio)
    return float(stdtrit(len(scores) - 1, (1 + CONFIDENCE_LEVEL) / 2) * standard_error)


def list_metrics(metric: Any, class_count: int) -> list[Metric]:
    """Return the model's `metric`, and then the default ones for its kind of target."""
    defaults = _METRICS_BY_CLASS_COUNT.get(class_count, _MULTICLASS_METRICS)
    metrics = (Metric.resolve(each, class_count) for each in (metric, *defaults))
    return list({each.name: each for each in metrics}.values())


def compute_metrics(
    model: Model,
    metric: Any,
    y: Array,
    predicted: Array,
    baseline_prediction: list[float] | None,
    *,
    weights: Array,
    blocks: Array,
    frame: pd.DataFrame,
    values: Array,
) -> dict[str, float]:
    """Return `metric`, then the default metrics, each with `METRIC_SUFFIXES`; NaN if undefined.

    With `baseline_prediction=None`, the baseline is the best constant for these rows. Where the
    encoded `values` continue the training rows' series, each naive forecast's key is a suffix too.
    """
    objective, rows, decision_weights = model.objective, np.arange(len(y)), model.decision_weights
    constant = baseline_prediction or objective.compute_baseline(objective.encode(y), weights)
    forecasts = model.naive.predict(values) if model.naive else {}
    results: dict[str, float] = {}
    for each in list_metrics(metric, objective.n_classes):
        evaluator = MetricEvaluator(each, objective, y, weights, frame)
        score, baseline = (
            evaluator.compute_score_or_nan(rows, outputs, decision_weights)
            for outputs in (predicted, model.apply_exposure(np.tile(constant, (len(y), 1)), values))
        )
        interval = compute_jackknife_interval(
            score, rows, predicted, decision_weights, blocks, evaluator
        )
        keys = [each.name + suffix for suffix in METRIC_SUFFIXES]
        results |= zip(keys, (score, *interval, baseline), strict=True)
        for key, forecast in forecasts.items():
            encoded = objective.encode(forecast)[:, None]
            results[f"{each.name}_{key}"] = evaluator.compute_score_or_nan(rows, encoded)
    return results


def compute_interval_metrics(
    model: Model, values: Array, y: Array, predicted: Array, weights: Array
) -> dict[str, float]:
    """Return the coverage and mean width of the 90% prediction intervals, if the model has any."""
    if model.intervals is None or not isinstance(model.objective, Regression):
        return {}
    levels = np.array([1 - INTERVAL_COVERAGE, 1 + INTERVAL_COVERAGE]) / 2
    quantiles = predict_quantiles(model, values, predicted[:, 0], levels)
    low, high = quantiles.T
    return {
        "interval_coverage": float(np.average((low <= y) & (y <= high), weights=weights)),
        "interval_width": float(np.average(high - low, weights=weights)),
    }


def count_decision_errors(
    model: Model, y: Array, predicted: Array, weights: Array
) -> dict[str, float]:
    """Return the weighted false positives and false negatives of a binary classifier."""
    if not isinstance(model.objective, Classification) or model.objective.n_classes != 2:
        return {}
    is_wrong = predict_class_indices(predicted, model.decision_weights) != y
    is_positive = y == model.objective.positive_index
    return {
        "false_positives": float(weights[is_wrong & ~is_positive].sum()),
        "false_negatives": float(weights[is_wrong & is_positive].sum()),
    }
