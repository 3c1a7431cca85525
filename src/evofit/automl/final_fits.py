"""Train the selected members again on all rows, several times for the heavy ones.

Each fold model lacks up to a quarter of the rows. A few models that have them all are more accurate
than many fold models, and predict faster. Under temporal splits, or with one fold, every member
needs one.
"""

from collections import deque
from dataclasses import replace
from functools import partial

import numpy as np

from evofit.automl.candidate import Candidate
from evofit.automl.context import FitContext
from evofit.automl.jobs import FoldJob, FoldResult
from evofit.automl.scheduler import CandidateScheduler
from evofit.automl.selection import MAX_FOLD_MODELS, EnsembleSelection
from evofit.model_selection.validation import ValidationPlan
from evofit.parallel import Pool, TaskFailure
from evofit.parallel.interrupts import InterruptHandler
from evofit.search.budget import Budget
from evofit.utils.arrays import Array

_MIN_SECONDS = 10  # in a shorter budget, one more candidate gains more
_FITS_PER_FOLD = 2  # in the ensemble at 60 s; it grows with the square root of the budget


def has_optional_fits(time_limit: float | None) -> bool:
    return (time_limit or 0) >= _MIN_SECONDS


def count_final_fits(plan: ValidationPlan, time_limit: float | None, weights: Array) -> Array:
    """Return how many times to train each member on all rows, given their positive `weights`."""
    if time_limit is None or not has_optional_fits(time_limit):
        return np.full(len(weights), int(plan.needs_refit))
    total = min(_FITS_PER_FOLD * plan.fold_count * (time_limit / 60) ** 0.5, MAX_FOLD_MODELS)
    return np.array(np.maximum(np.rint(total * weights / weights.sum()), 1), int)


def run_final_fits(
    context: FitContext,
    selection: EnsembleSelection,
    workers: Pool,
    budget: Budget,
    interrupts: InterruptHandler,
) -> None:
    """While time remains, add to the members' `final_models`. Then update `selection`'s counts."""
    plan, used = context.prepared.plan, np.flatnonzero(selection.meta_learner.weights).tolist()
    weights = selection.meta_learner.weights
    counts = count_final_fits(plan, budget.time_limit, weights[used])
    limits = dict(zip(used, np.minimum(counts, selection.max_model_counts[used]), strict=True))
    members = {i: selection.families[i][0] for i in used}
    pairs = [(i, n) for i in used for n in range(len(members[i].final_models), limits[i])]
    # Where a member needs a fit, each gets one before any gets a second.
    pairs.sort(key=lambda x: (plan.needs_refit and x[1] > 0, -weights[x[0]] / (1 + x[1])))
    _run_jobs(context, deque((members[i], n) for i, n in pairs), workers, budget, interrupts)
    for i, limit in limits.items():
        count = min(len(members[i].final_models), limit or selection.max_model_counts[i])
        selection.final_model_counts[i] = count
        if count:  # fold models stand in for the fits that had no time
            missing_fraction = max(1 - count / max(limit, 1), 0)
            kept = missing_fraction * selection.fold_model_counts[i]
            selection.fold_model_counts[i] = min(kept, selection.max_model_counts[i] - count)


def _run_jobs(
    context: FitContext,
    queue: deque[tuple[Candidate, int]],
    workers: Pool,
    budget: Budget,
    interrupts: InterruptHandler,
) -> None:
    """`queue` has candidates, each with a number that seeds its fit."""
    plan = context.prepared.plan
    scheduler = CandidateScheduler(workers, budget, plan.fold_count)

    def add_model(candidate: Candidate, result: FoldResult | TaskFailure) -> None:
        if isinstance(result, FoldResult) and context.cache.is_refit_sound(candidate, result):
            candidate.final_models.append(result.model)
            context.store.save_candidate(candidate)

    while (queue or scheduler.has_work) and (remaining := budget.remaining_seconds) > 0:
        if interrupts.stop_reason == "interrupted":
            break
        if not (queue and workers.has_capacity()):
            scheduler.collect_results()
            continue
        candidate, number = queue.popleft()
        if (refit := candidate.refit) and refit["cost"] < remaining:
            config, split = replace(candidate.config, repeat=number), plan.make_refit_split()
            job = FoldJob(config, split, refit["planned"], remaining, refit["step"])
            scheduler.enqueue_job(job, partial(add_model, candidate))
            scheduler.dispatch_jobs()
