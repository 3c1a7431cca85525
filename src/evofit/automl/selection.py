"""Select the final ensemble from the cached candidates, and score it on the holdout rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from evofit.automl.candidate import Candidate
from evofit.automl.candidate_cache import CandidateCache
from evofit.automl.genome import CandidateConfig
from evofit.ensemble.bagging import BaggedModel
from evofit.ensemble.meta_learner import (
    MetaLearner,
    MetaLearnerFitter,
    OutOfFoldData,
    fit_blend,
    fit_stack,
    fit_uniform_blend,
    predict_cross_fitted,
    select_greedy_weights,
)
from evofit.ensemble.second_level import fit_second_level
from evofit.ensemble.temporal_blend import select_temporal_weights
from evofit.features.expressions import Expression
from evofit.inspection.evaluation import compute_holdout_interval
from evofit.objectives.metrics import MetricEvaluator
from evofit.utils.arrays import Array

_STACK, _BLEND, _SINGLE = "stack of the best members", "greedy blend", "single best member"
_MAX_STACKED_MEMBERS, MAX_FOLD_MODELS = 10, 24
# Scores are noisy, and the searched stack was selected on the same rows. So another method must
# beat the default by this fraction of its distance from a perfect score. On fewer rows, the
# fraction grows as the noise does.
_MIN_RELATIVE_IMPROVEMENT, _LOW_NOISE_ROWS = 0.01, 5000

type Family = list[Candidate]  # candidates that differ only in their folds; they share one weight


@dataclass
class EnsembleSelection:
    """The selected ensemble and its scores.

    Attributes:
        selection_score: on the selection rows, so optimistic.
        score, score_interval, baseline_score: on `holdout_rows`; NaN if there are none.
        fold_model_counts, final_model_counts: per family, how many of those models are kept.
        max_model_counts: per family, the most that the latency limit allows.
        oof_predictions: (rows, outputs) the ensemble's predictions for `plan.oof_indices`.
        distant_predictions: the same from the first temporal fold's models, if there are more.
    """

    method: str
    families: list[Family]
    family_scores: list[float]
    meta_learner: MetaLearner
    decision_weights: Array | None
    selection_score: float
    score: float
    score_interval: tuple[float, float]
    baseline_score: float
    holdout_rows: Array
    holdout_predictions: Array
    fold_model_counts: Array
    final_model_counts: Array
    max_model_counts: Array
    oof_predictions: Array
    distant_predictions: Array | None

    def list_candidates(self) -> list[Candidate]:
        """Return the candidates in the ensemble, by descending weight."""
        weights = self.meta_learner.weights
        return [each for i in (-weights).argsort() if weights[i] for each in self.families[i]]

    def list_features(self) -> list[Expression]:
        """Return the generated features that the ensemble reads."""
        configs = [candidate.config for candidate in self.list_candidates()]
        return list(dict.fromkeys(feature for config in configs for feature in config.features))

    def build_members(self) -> tuple[list[BaggedModel], MetaLearner]:
        """Return the members with nonzero weight, and the meta-learner over them."""
        feature_indices = {feature: i for i, feature in enumerate(self.list_features())}
        used, members, start = np.flatnonzero(self.meta_learner.weights), [], 0
        for i in used:
            family, count = self.families[i], self.fold_model_counts[i]
            pairs = [(model, each.inverse_temperature) for each in family for model in each.models]
            # Members keep different folds, so that no row is missing from many of the models.
            kept = sorted((start + np.arange(count)) % len(pairs))
            finals = family[0].final_models[: self.final_model_counts[i]]
            models = finals + [pairs[j][0] for j in kept]
            factors = [family[0].inverse_temperature] * len(finals) + [pairs[j][1] for j in kept]
            start += count
            config, log_space = family[0].config, self.meta_learner.log_space
            indices = [feature_indices[feature] for feature in config.features]
            members.append(BaggedModel(config.learner, models, factors, log_space, indices))
        return members, replace(self.meta_learner, weights=self.meta_learner.weights[used])


def select_ensemble(
    cache: CandidateCache,
    best_stack: list[CandidateConfig],
    evaluator: MetricEvaluator,
    latency_limit: float | None,
    fixed_method: tuple[str, Callable[[list[Family]], MetaLearnerFitter]] | None = None,
    *,
    compare_methods: bool = True,
) -> EnsembleSelection:
    """Compare the ensembling methods by cross-fitting. `latency_limit` is in ms for one row.

    `fixed_method` is the name of the only method to try, and makes its fitter for the families.
    """
    families, stack_indices = _group_families(cache, best_stack)
    data = cache.stack_families(families)
    is_selection, metric = cache.selection_mask, evaluator.metric
    selection_data, rows = data.select_rows(is_selection), cache.rows[is_selection]
    family_scores = [evaluator.compute_score_or_nan(rows, x) for x in selection_data.predictions]

    allowed = np.arange(len(families))
    costs = np.nan_to_num([family[0].predict_ms for family in families])
    if latency_limit is not None and families:
        weights = select_greedy_weights(selection_data, costs=costs, limit=latency_limit)
        allowed = np.flatnonzero(weights)
    ranked = np.array(sorted(allowed, key=lambda i: metric.convert_to_loss(family_scores[i])))
    fitters = _list_fitters(families, ranked, stack_indices, has_holdout=not is_selection.all())

    if cache.plan.is_temporal and _STACK in fitters:
        # A stack's bias and scale would correct one period's drift, and be wrong in the next.
        leading = ranked[cache.select_leaders([families[i][0] for i in ranked])]
        fit_temporal_blend = partial(fit_blend, select_weights=select_temporal_weights)
        fitters = {"temporal blend": partial(_fit_subset, fit_temporal_blend, leading)}
    if not compare_methods and _STACK in fitters:
        fitters = {_STACK: partial(_fit_subset, fit_stack, ranked)}
    if fixed_method:
        fitters = {fixed_method[0]: fixed_method[1](families)}
    if not cache.is_constrained:
        for name in fitters.keys() if fixed_method else fitters.keys() & {_STACK}:
            fitters[name] = partial(_fit_two_levels, fitters[name])

    blocks = cache.plan.assign_blocks(
        rows, 5 if compare_methods and selection_data.predictions.size <= 200_000 else 3
    )
    min_improvement = _MIN_RELATIVE_IMPROVEMENT * np.clip(_LOW_NOISE_ROWS / len(rows), 1, 16) ** 0.5
    trials = {}
    for name, fit in fitters.items():
        cross_fitted = predict_cross_fitted(fit, selection_data, blocks)
        decision_weights = evaluator.tune_decision_weights(rows, cross_fitted)
        score = evaluator.compute_score_or_nan(rows, cross_fitted, decision_weights)
        margin = min_improvement * np.nan_to_num(metric.compute_regret(score))
        loss = float(metric.convert_to_loss(score) + margin * (name != _STACK))
        trials[name] = loss, cross_fitted, decision_weights
    method = min(trials, key=lambda name: trials[name][0])

    predicted = np.empty(data.predictions.shape[1:])
    _, predicted[is_selection], decision_weights = trials[method]
    is_holdout, holdout_rows = ~is_selection, cache.rows[~is_selection]
    score, interval, baseline_score = np.nan, (np.nan, np.nan), np.nan
    if is_holdout.any():
        predicted[is_holdout] = _predict_holdout(fitters[method], data, cache)
        score = evaluator.compute_score(holdout_rows, predicted[is_holdout], decision_weights)
        interval = compute_holdout_interval(
            score, predicted, decision_weights, cache.plan, evaluator
        )
        baseline = fit_stack(selection_data.select_members([]))(data.predictions[:0, is_holdout])
        baseline_score = evaluator.compute_score_or_nan(holdout_rows, baseline)

    meta_learner = fitters[method](data)
    max_counts = np.full(len(families), MAX_FOLD_MODELS)
    if latency_limit is not None and (latency := costs @ (meta_learner.weights > 0)):
        max_counts[:] = np.clip(latency_limit // latency, 1, MAX_FOLD_MODELS)
    return EnsembleSelection(
        method,
        families,
        family_scores,
        meta_learner,
        decision_weights,
        evaluator.compute_score(rows, trials[method][1], decision_weights),
        score,
        interval,
        baseline_score,
        holdout_rows,
        predicted[is_holdout],
        _count_fold_models(families, meta_learner.weights, max_counts),
        np.zeros(len(families), int),
        max_counts,
        predicted,
        None if data.distant_predictions is None else meta_learner(data.distant_predictions),
    )


def _predict_holdout(fit: MetaLearnerFitter, data: OutOfFoldData, cache: CandidateCache) -> Array:
    plan, is_selection = cache.plan, cache.selection_mask
    group_ids = cache.rows if plan.group_ids is None else plan.group_ids[cache.rows]
    # The meta-learner must not be fitted on a holdout row's own period or group.
    if plan.is_temporal or np.isin(group_ids[~is_selection], group_ids[is_selection]).any():
        blocks = plan.assign_blocks(cache.rows, plan.fold_count if plan.is_temporal else 5)
        return predict_cross_fitted(fit, data, blocks, is_selection)[~is_selection]
    return fit(data.select_rows(is_selection))(data.predictions[:, ~is_selection])


def _group_families(
    cache: CandidateCache, best_stack: list[CandidateConfig]
) -> tuple[list[Family], Array]:
    """Return the shortlisted families, and the indices among them of `best_stack`'s."""
    families: dict[str, Family] = {}
    for candidate in cache.list_completed():
        if candidate.models:
            families.setdefault(candidate.config.family_key, []).append(candidate)
    versions = [each.config for each in map(cache.find_best_version, best_stack) if each]
    stacked = [config.family_key for config in versions if config.family_key in families]
    keys = list(dict.fromkeys([x.config.family_key for x in cache.list_shortlist()] + stacked))
    return [families[key] for key in keys], np.array([keys.index(key) for key in stacked], int)


def _list_fitters(
    families: list[Family], ranked: Array, stack_indices: Array, has_holdout: bool
) -> dict[str, MetaLearnerFitter]:
    """Return the ensembling methods by name, over the family indices `ranked` best first."""
    if not families:
        return {"baseline": fit_stack}
    if not has_holdout:
        # Too few rows to fit weights, so each learner's best family gets an equal one.
        best = np.array([*{families[i][0].config.learner: i for i in ranked[::-1]}.values()])
        return {"plain blend": partial(_fit_subset, fit_uniform_blend, best)}
    return {
        _SINGLE: partial(_fit_subset, fit_uniform_blend, ranked[:1]),
        _BLEND: partial(_fit_subset, fit_blend, ranked),
        "searched stack": partial(_fit_subset, fit_stack, np.intersect1d(stack_indices, ranked)),
        _STACK: partial(_fit_subset, _fit_pruned_stack, ranked),
    }


def _count_fold_models(families: list[Family], weights: Array, max_counts: Array) -> Array:
    """A family's variance enters with its squared weight, so a light one needs few fold models."""
    counts = np.array([sum(len(each.models) for each in family) for family in families], int)
    kept = np.clip(np.rint(MAX_FOLD_MODELS * weights / (weights.sum() or 1)), 1, counts)
    return np.where(weights > 0, np.minimum(kept, max_counts), counts).astype(int)


def _fit_two_levels(fit: MetaLearnerFitter, data: OutOfFoldData) -> MetaLearner:
    return fit_second_level(fit(data), data)


def _fit_pruned_stack(data: OutOfFoldData) -> MetaLearner:
    """Refit the stack without its members of negligible weight."""
    weights = fit_stack(data).weights
    heaviest = (-weights).argsort(kind="stable")[:_MAX_STACKED_MEMBERS]
    return _fit_subset(fit_stack, heaviest[weights[heaviest] > 0.02 * weights.sum()], data)


def _fit_subset(fit: MetaLearnerFitter, indices: Array, data: OutOfFoldData) -> MetaLearner:
    meta_learner = fit(data.select_members(indices))
    weights = np.zeros(len(data.predictions))
    weights[indices] = meta_learner.weights
    return replace(meta_learner, weights=weights)
