"""Restate a fit to rates in the target's totals, for the summary and the prediction intervals."""

from dataclasses import replace
from typing import Any

from evofit.automl.context import FitContext
from evofit.automl.selection import EnsembleSelection
from evofit.objectives.metrics import MetricEvaluator


def convert_to_totals(
    context: FitContext, selection: EnsembleSelection
) -> tuple[FitContext, EnsembleSelection]:
    """Return both as if the members had predicted totals; unchanged without an exposure."""
    dataset, prepared = context.dataset, context.prepared
    if dataset.exposure is None or (exposure := prepared.make_exposure(dataset)) is None:
        return context, selection
    objective, rows = exposure.total_objective, prepared.rows
    exposures, weights = (
        dataset.exposure.values[rows],
        dataset.weights[rows] / dataset.weights[rows].mean(),
    )
    totals = replace(dataset, raw_y=dataset.exposure.totals)
    y, batch = (
        objective.encode(totals.raw_y[rows]),
        replace(context.worker_dataset.rows, values=context.table.values),
    )
    data = replace(
        context.worker_dataset,
        rows=batch,
        y=y,
        objective=objective,
        weights=weights,
        sample_weights=weights,
    )
    request, prepared = (
        replace(context.request, dataset=totals),
        replace(prepared, objective=objective),
    )
    oof_exposures, distant = exposures[prepared.plan.oof_indices], selection.distant_predictions
    selection = replace(
        selection,
        oof_predictions=exposure.scale_rates(selection.oof_predictions, oof_exposures),
        holdout_predictions=exposure.scale_rates(
            selection.holdout_predictions, exposures[selection.holdout_rows]
        ),
        distant_predictions=None
        if distant is None
        else exposure.scale_rates(distant, oof_exposures),
    )
    evaluator = MetricEvaluator(
        request.metric, objective, totals.raw_y[rows], weights, dataset.select_rows(rows)
    )
    context = replace(context, request=request, prepared=prepared, worker_dataset=data)
    return replace(context, evaluator=evaluator), selection


def describe_exposure(context: FitContext, summary: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `summary` that an exposure changes. `context` has the rates."""
    if (exposure := context.prepared.make_exposure(context.dataset)) is None:
        return {}
    data, columns = context.worker_dataset, list(summary["columns"])
    rate = data.objective.compute_baseline(data.y, data.weights)
    columns[exposure.position] = columns[exposure.position] | {"note": "it is the exposure"}
    baseline_name = "a constant rate times the exposure"
    return {"constant": rate.tolist(), "baseline_name": baseline_name, "columns": columns}
