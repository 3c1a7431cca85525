"""Train a fitted model's members on new rows, in place of a search."""

import math
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from evofit.automl.context import FitContext
from evofit.automl.genome import CandidateConfig
from evofit.automl.scheduler import CandidateFit, CandidateScheduler
from evofit.automl.selection import EnsembleSelection, Family, select_ensemble
from evofit.automl.template import MemberSpec, RefitPlan, remove_shared_param
from evofit.ensemble.meta_learner import (
    MetaLearner,
    MetaLearnerFitter,
    OutOfFoldData,
    fit_blend,
    fit_stack,
)
from evofit.features.expressions import format_expression
from evofit.parallel import Pool
from evofit.parallel.interrupts import InterruptHandler
from evofit.search.budget import Budget
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError


def list_member_specs(selection: EnsembleSelection, fold_count: int) -> list[dict[str, Any]]:
    """Return `FitSummary.member_specs`, in the order of the model's members."""
    pairs = zip(selection.families, selection.meta_learner.weights.tolist(), strict=True)
    return [
        MemberSpec(
            replace(x.config, repeat=0), weight, x.planned_seconds, x.seconds / fold_count
        ).to_data()
        for (x, *_), weight in pairs
        if weight
    ]


def refit_members(
    context: FitContext, plan: RefitPlan, workers: Pool, interrupts: InterruptHandler
) -> EnsembleSelection:
    """Fit the template's members on every fold, and combine them in the same proportions."""
    (template,), cache, validation = plan.templates, context.cache, context.prepared.plan
    fits: dict[str, CandidateFit] = {}
    weights: Counter[str] = Counter()
    # With any time limit, a member stops at the same multiple of its planned time as in the search.
    budget = Budget(None, sys.float_info.max if plan.is_timed else None)
    scheduler = CandidateScheduler(workers, budget, validation.fold_count)
    for config, weight, planned_seconds, _ in template.convert_members(context.prepared.encoder):
        if config.key not in cache.candidates:  # as a shared member is, unless it had no shared fit
            config = remove_shared_param(config)
            fits[config.key] = CandidateFit(config, plan.time_factor * planned_seconds, _check_fit)
            scheduler.enqueue_fit(fits[config.key])
        weights[config.key] += weight  # type: ignore[assignment]
    while scheduler.has_work and not interrupts.stop_reason:
        scheduler.dispatch_jobs()
        scheduler.collect_results()
    if interrupts.stop_reason:  # a model without some of its members is of no use
        raise KeyboardInterrupt
    for fit in fits.values():
        candidate = cache.assemble_candidate(fit.config, fit.results, fit.planned_seconds)
        if not (plan.has_final_fit or validation.is_temporal):
            candidate.refit = None
        cache.add_candidate(candidate)

    def make_fitter(families: list[Family]) -> MetaLearnerFitter:
        ordered = np.array([weights[family[0].config.key] for family in families], float)
        return partial(_fit_calibration, ordered, template.model.meta_learner.log_space)

    fixed = (template.summary.ensemble_method, make_fitter) if weights else None
    stack: list[CandidateConfig] = [cache.candidates[key].config for key in weights]
    return select_ensemble(cache, stack, context.evaluator, None, fixed_method=fixed)


def _check_fit(fit: CandidateFit) -> None:
    if fit.failure:
        error = EvofitError(f"The member {fit.config.learner!r} failed: {fit.failure.message}")
        error.add_note(fit.failure.traceback)
        raise error


def _fit_calibration(weights: Array, log_space: bool, data: OutOfFoldData) -> MetaLearner:
    """Keep the ratios of `weights`. A stack learns a scale and a bias; a blend, its temperature."""
    is_blend, weights = not log_space and math.isclose(weights.sum(), 1), weights / weights.sum()
    blend = MetaLearner(weights, np.zeros(data.objective.output_count), log_space)
    single = OutOfFoldData(data.objective, blend(data.predictions)[None], data.y, data.weights)
    calibration = fit_blend(single) if is_blend else fit_stack(single)
    return replace(calibration, weights=calibration.weights[0] * weights)


def describe_refit(
    context: FitContext, selection: EnsembleSelection, summary: dict[str, Any]
) -> dict[str, Any]:
    """Return the entries of a refit's `summary` that come from the original search."""
    if (plan := context.request.refit) is None:
        return {}
    old, encoder = plan.templates[0].summary, context.prepared.encoder
    names = [spec.name for spec in encoder.feature_specs]
    formulas = {format_expression(x, names, summary["classes"]) for x in selection.list_features()}
    formulas |= {column.name for column in encoder.columns}  # aggregates of related tables
    pairs = zip(summary["columns"], old.columns, strict=True)
    return {
        "columns": [was if was["type"] == new["type"] else new for new, was in pairs],
        "features": [x for x in old.generated_features if x["formula"] in formulas],
        "search_seconds": plan.search_seconds,
    }
