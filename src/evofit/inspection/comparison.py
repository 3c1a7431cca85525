"""Compare a model with a baseline model on the same labeled rows."""

from typing import Any

import numpy as np
import pandas as pd

from evofit.ensemble.model import Model
from evofit.inspection.evaluation import (
    compute_jackknife_margin,
    compute_jackknife_scores,
    list_metrics,
)
from evofit.objectives.losses import Classification, Objective, SquaredError
from evofit.objectives.metrics import MetricEvaluator, predict_class_indices
from evofit.objectives.targets import find_class_indices, format_class_names
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError

COMPARISON_SUFFIXES = ("_baseline_model", "_difference", "_difference_low", "_difference_high")
_ROUNDING = 1e-6  # relative to the score


def compare_models(
    model: Model,
    predicted: Array,
    baseline: Model,
    baseline_outputs: Array,
    metric: Any,
    y: Array,
    weights: Array,
    blocks: Array,
    frame: pd.DataFrame,
) -> dict[str, float]:
    """Return each metric with `COMPARISON_SUFFIXES`, and how far the predictions differ.

    A difference is the model's score minus the baseline's, with a paired block jackknife interval.
    `predicted` is on the objective's scale, and `baseline_outputs` in the user's units.
    """
    rows, order = np.arange(len(y)), _match_outputs(model.objective, baseline.objective)
    other, other_weights = baseline_outputs[:, order], baseline.decision_weights
    other_weights = None if other_weights is None else other_weights[order]
    other_objective = model.objective if model.objective.n_classes else SquaredError()
    sides = (
        (model.objective, predicted, model.decision_weights),
        (other_objective, other, other_weights),
    )
    results: dict[str, float] = {}
    for each in list_metrics(metric, model.objective.n_classes):
        scores, resampled = [], []
        for objective, outputs, rule in sides:
            evaluator = MetricEvaluator(each, objective, y, weights, frame)
            scores.append(evaluator.compute_score_or_nan(rows, outputs, rule))
            resampled.append(compute_jackknife_scores(rows, outputs, rule, blocks, evaluator))
        difference, margin = (
            scores[0] - scores[1],
            compute_jackknife_margin(np.subtract(*resampled)),
        )
        values = scores[1], difference, difference - margin, difference + margin
        results |= zip((each.name + suffix for suffix in COMPARISON_SUFFIXES), values, strict=True)
        # Of the model's own metric, which comes first. Rounding alone is no difference.
        is_significant = abs(difference) > margin + _ROUNDING * abs(scores[0])
        results.setdefault("is_significant", float(is_significant))
    results["is_significant"] = results.pop("is_significant")
    if not model.objective.n_classes:
        changes = np.abs(model.decode_outputs(predicted) - other)[:, 0]
        return results | {"mean_absolute_change": float(np.average(changes, weights=weights))}
    labels, other_labels = (predict_class_indices(outputs, rule) for _, outputs, rule in sides)
    changed_count = float((labels != other_labels).sum())
    return results | {
        "changed_decisions": changed_count,
        "changed_fraction": changed_count / len(y),
    }


def _match_outputs(objective: Objective, other: Objective) -> Array:
    """Return the index among the outputs of `other` of each output of `objective`."""
    if objective.n_classes != other.n_classes:
        expected, found = (
            f"{x.n_classes} classes" if x.n_classes else "numbers" for x in (objective, other)
        )
        raise EvofitError(f"baseline must predict {expected}, as this model does; got {found}.")
    if isinstance(objective, Classification) and isinstance(other, Classification):
        return np.argsort(
            find_class_indices(objective.classes, format_class_names(other.classes), "baseline")
        )
    return np.arange(1)
