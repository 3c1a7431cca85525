"""What is derived from the ensemble's out-of-fold predictions: prediction intervals, the background
and the fit summary. Sample sizes scale with the time budget, of which this takes a few percent."""

import math
from typing import Any

import numpy as np

from evofit.automl.context import FitContext
from evofit.automl.feature_search.result import summarize_feature_search
from evofit.automl.selection import EnsembleSelection
from evofit.automl.summary import FitSummary, LeaderboardRow
from evofit.automl.temporal_diagnostics import TemporalDiagnostics
from evofit.automl.time_allocation import allows_search
from evofit.ensemble.conformal import CalibrationData, ConformalIntervals
from evofit.ensemble.naive import NAIVE_FORECASTS, NaiveForecaster
from evofit.inspection import error_analysis
from evofit.inspection.background import BACKGROUND_SEED_LABEL, make_background
from evofit.inspection.histograms import ColumnHistogram, compute_histogram
from evofit.inspection.leakage import LeakDetector
from evofit.model_selection.levels import mask_rare_levels
from evofit.objectives.losses import Regression
from evofit.objectives.metrics import Metric
from evofit.preprocessing.encoding import TargetEncoder
from evofit.preprocessing.preprocessor import Preprocessor
from evofit.tables.columns import Column, DateColumn
from evofit.utils.arrays import Array, make_rng, sample_indices
from evofit.utils.serialization import serialize_fields

_SAMPLE_SEED_LABEL = "hindsight"
_ROWS_PER_SECOND, _MIN_ROWS, _MAX_ROWS = 1000, 2000, 20_000
_CELLS_PER_ROW = 50  # a wider table is sampled to fewer rows
_COLUMNS_PER_SECOND, _MIN_COLUMNS, _MAX_COLUMNS = 20, 100, 1000
_BACKGROUND_CELLS = 200_000
_MIN_ROWS_FOR_INTERVALS, _INTERVAL_BLOCK_COUNT = 10, 12


class OutOfFoldDiagnostics:
    """`time_limit` is the fit's time budget in seconds. `univariate_scores` is (columns,)."""

    def __init__(
        self, context: FitContext, selection: EnsembleSelection, time_limit: float | None
    ) -> None:
        prepared, self._context, self._selection = context.prepared, context, selection
        self._encoder, self._plan = prepared.encoder, prepared.plan
        self._objective, self._seconds = prepared.objective, time_limit or math.inf
        self.univariate_scores = _compute_univariate_scores(context)
        self._all_values = context.table.values[:, : len(self._encoder.feature_specs)]
        self._all_targets = context.dataset.raw_y[prepared.rows]
        row_count = np.clip(_ROWS_PER_SECOND * self._seconds, _MIN_ROWS, _MAX_ROWS)
        width = max(self._all_values.shape[1], _CELLS_PER_ROW)
        self._sample_size = max(int(row_count * _CELLS_PER_ROW / width), _MIN_ROWS // 2)
        sample = self._sample_rows(len(self._plan.oof_indices), self._sample_size)
        rows = self._rows = self._plan.oof_indices[sample]
        self._values, self._targets = self._all_values[rows], self._all_targets[rows]
        self._predicted = selection.oof_predictions[sample]
        self._weights = context.worker_dataset.sample_weights[rows]
        self._sample = sample
        self.temporal = TemporalDiagnostics(context, selection) if self._plan.is_temporal else None

    def _sample_rows(self, row_count: int, max_count: int) -> Array:
        return sample_indices(row_count, max_count, make_rng(self._plan.seed, _SAMPLE_SEED_LABEL))

    def fit_intervals(self) -> ConformalIntervals | None:
        if not isinstance(self._objective, Regression) or len(self._rows) < _MIN_ROWS_FOR_INTERVALS:
            return None
        specs, codes = self._encoder.feature_specs, self._find_code_features()
        blocks = self._plan.assign_blocks(self._rows, _INTERVAL_BLOCK_COUNT)
        X, predicted = self._encode_as_folds(list(codes)), self._predicted[:, 0]
        data = CalibrationData(X, predicted, self._targets, self._weights, blocks)
        horizon = self.temporal.get_horizon_data(self._sample) if self.temporal else None
        return ConformalIntervals.fit(
            self._objective,
            data,
            self._all_targets,
            specs,
            codes,
            horizon,
            fit_trees=allows_search(self._seconds),
        )

    def _find_code_features(self) -> dict[int, Array]:
        """Return the training values of each integer feature that some member target-encodes."""
        stored = [each.models[0]["preparation"] for each in self._selection.list_candidates()]
        indices = {
            each.column_index
            for data in filter(None, stored)
            for each in Preprocessor.from_data(data).numeric_transformers
            if isinstance(each, TargetEncoder)
        }
        specs = enumerate(self._encoder.feature_specs)
        numeric = [j for j, spec in specs if j in indices and not spec.level_count]
        values = {j: np.unique(self._all_values[:, j]) for j in numeric}
        return {j: x[~np.isnan(x)] for j, x in values.items() if not (x % 1 > 0).any()}

    def _encode_as_folds(self, code_indices: list[int]) -> Array:
        """Return the sampled rows with the levels and codes that their folds lacked withheld."""
        values, specs = self._values.copy(), self._encoder.feature_specs
        indices = [j for j, spec in enumerate(specs) if spec.level_count] + code_indices
        keys = self._all_values[:, indices]
        for fold in range(self._plan.fold_count if indices else 0):
            train, valid = self._plan.get_fold_indices(fold)
            rows = np.flatnonzero(np.isin(self._rows, valid, kind="table"))
            X_train, X_valid = keys[train], keys[self._rows[rows]]
            mask_rare_levels([specs[j] for j in indices], X_train, X_valid)
            for j in range(len(indices) - len(code_indices), len(indices)):
                X_valid[~np.isin(X_valid[:, j], X_train[:, j]), j] = np.nan
            values[rows[:, None], indices] = X_valid
        return values

    def fit_naive(self) -> NaiveForecaster | None:
        return self.temporal.fit_naive(np.arange(len(self._all_values))) if self.temporal else None

    def build_background(self) -> Array | None:
        """Under time splits it resembles the later rows, which alone have predictions."""
        if not self._encoder.columns:
            return None
        count = np.clip(_BACKGROUND_CELLS // self._values.shape[1], 256, _MIN_ROWS * 2)
        sample = self._sample_rows(len(self._rows), count if allows_search(self._seconds) else 128)
        values, predicted = self._values[sample], self._predicted[sample]
        rng = make_rng(self._plan.seed, BACKGROUND_SEED_LABEL)
        return make_background(self._encoder, values, predicted, self.univariate_scores, rng)

    def analyze_errors(self, histograms: list[ColumnHistogram]) -> dict[str, Any]:
        """Return `FitSummary.errors`."""
        decision_weights, weights = self._selection.decision_weights, self._weights
        errors = error_analysis.compute_row_errors(
            self._objective, self._targets, self._predicted, decision_weights
        )
        over_time, curve = [], []
        if time_axis := self._find_time_axis():
            over_time = error_analysis.compute_error_over_time(*time_axis, errors, weights)
        if (threshold := self._objective.get_threshold(decision_weights)) is not None:
            # On all out-of-fold rows, since a class may be rare.
            positive = self._context.dataset.positive_index
            dataset, rows = self._context.worker_dataset, self._plan.oof_indices
            curve = error_analysis.compute_precision_recall_curve(
                dataset.y[rows] == positive,
                self._selection.oof_predictions[:, positive],
                dataset.sample_weights[rows],
                threshold,
            )
        histograms = histograms if allows_search(self._seconds) else []
        segments = error_analysis.find_worst_segments(histograms, self._values, errors, weights)
        return {
            "rows": len(errors),
            "mean": float(np.average(errors, weights=weights)),
            "segments": segments,
            "over_time": over_time,
            "precision_recall": curve,
        }

    def compute_histograms(self) -> list[ColumnHistogram]:
        """Return the histograms of the columns with the highest univariate scores."""
        encoder, context, values = self._encoder, self._context, self._all_values
        count = int(np.clip(_COLUMNS_PER_SECOND * self._seconds, _MIN_COLUMNS, _MAX_COLUMNS))
        selected = np.sort((-self.univariate_scores).argsort(kind="stable")[:count])
        sample = self._sample_rows(len(values), self._sample_size)
        cache = context.histogram_cache
        if new := [j for j in selected.tolist() if j not in cache]:
            frame = context.dataset.select_rows(context.prepared.rows[sample])
            positions = {name: j for j, name in enumerate(encoder.names)}
            for j, feature in zip(
                new, encoder.source_column_indices.searchsorted(new).tolist(), strict=True
            ):
                cells = frame.iloc[:, positions[encoder.columns[j].name]]
                cache[j] = compute_histogram(encoder, feature, values, sample, cells)
        return [cache[j] for j in selected.tolist()]

    def _find_time_axis(self) -> tuple[Column | None, Array] | None:
        """Return a date column and its values. Time splits need a sorted one, or else use rows."""
        for j, spec in enumerate(self._encoder.feature_specs):
            column, times = self._encoder.columns[spec.column_index], self._values[:, j]
            if spec.kind == "instant" and isinstance(column, DateColumn):
                is_sorted = (np.diff(times[~np.isnan(times)]) >= 0).all()
                if is_sorted or not self._plan.is_temporal:
                    return column, times
        return (None, self._rows.astype(float)) if self._plan.is_temporal else None


def _compute_univariate_scores(context: FitContext) -> Array:
    """Return, per column, the fraction of the target's variance that its best feature explains."""
    class_count, encoder = context.prepared.objective.n_classes, context.prepared.encoder
    X, y = context.table.values, context.worker_dataset.y
    step = max(1, len(y) // 2000, X.size // 1_000_000)
    X, y, scores = X[::step], y[::step], np.zeros(len(encoder.columns))
    if len(y) < 50 or not X.size or not np.ptp(y):
        return scores
    # When the rows are sorted by an informative feature, adjacent rows have similar targets.
    shuffled = np.random.default_rng(0).permutation(len(y))
    differences = np.diff(y[shuffled][X[shuffled].T.argsort(axis=1, kind="stable")])
    if class_count:
        gini = 1 - ((np.bincount(y) / len(y)) ** 2).sum()
        explained = 1 - (differences != 0).sum(axis=1).clip(class_count - 1) / len(y) / gini
        explained += (class_count - 1) / len(y) / gini
    else:
        explained = 1 - (differences**2).mean(axis=1) / (2 * y.var())
    np.maximum.at(scores, encoder.source_column_indices, explained)
    return scores


def build_fit_summary(
    context: FitContext,
    selection: EnsembleSelection,
    diagnostics: OutOfFoldDiagnostics,
    *,
    stop_reason: str,
    is_fallback: bool = False,
    identifier: int | None = None,
) -> dict[str, Any]:
    """Return the summary record. `identifier` is the index of a feature whose values repeat."""
    metric, prepared, dataset = context.request.metric, context.prepared, context.dataset
    encoder, plan, objective = prepared.encoder, prepared.plan, prepared.objective
    names = [column.name for column in encoder.columns]
    scores = dict(zip(names, diagnostics.univariate_scores.tolist(), strict=True))
    notes = _list_notes(context, selection, scores)
    temporal = diagnostics.temporal
    naive_scores = temporal.score_naive_forecasts() if temporal else {}
    losses = {key: metric.convert_to_loss(score) for key, score in naive_scores.items()}
    if better := [key for key in losses if losses[key] < metric.convert_to_loss(selection.score)]:
        notes.append(
            f"The {NAIVE_FORECASTS[min(better, key=losses.__getitem__)]} forecast beats the model "
            "on the holdout rows. To forecast from each series' own history, use Forecaster "
            "(evofit forecast)."
        )
    if identifier is not None:
        notes.append(
            f"Values of {encoder.feature_specs[identifier].name!r} repeat, so the score holds for "
            "values seen in training, and new ones may score worse. If most future values will be "
            "new, pass that column as groups (--groups)."
        )
    features = summarize_feature_search(
        context.feature_search.rounds,
        selection.list_features(),
        encoder,
        dataset.classes,
        dataset.related.features.names if dataset.related else (),
    )
    aggregates = dataset.related.summarize_features() if dataset.related else []
    holdout_y = dataset.raw_y[prepared.rows[selection.holdout_rows]]
    decision_weights, histograms = selection.decision_weights, diagnostics.compute_histograms()
    y, weights = context.worker_dataset.y, context.worker_dataset.weights
    return FitSummary(
        target_name=dataset.target_name,
        stop_reason=stop_reason,
        trial_count=len(context.search.trials),
        portfolio_size=context.portfolio_size,
        row_count=len(prepared.rows),
        fold_count=plan.fold_count,
        split_kind="time" if plan.is_temporal else "groups" if plan.is_grouped else "random",
        classes=[str(label) for label in dataset.classes],
        positive_index=dataset.positive_index,
        metric=metric.name,
        direction=metric.direction,
        ensemble_method=selection.method,
        candidate_keys=[candidate.config.key for candidate in selection.list_candidates()],
        score=selection.score,
        score_interval=list(selection.score_interval),
        selection_score=selection.selection_score,
        baseline_score=selection.baseline_score,
        baseline_name=objective.baseline_name,
        baseline_prediction=objective.compute_baseline(y, weights).tolist(),
        holdout=error_analysis.summarize_holdout(
            objective, holdout_y, selection.holdout_predictions, decision_weights
        ),
        leaderboard=_build_leaderboard(metric, selection),
        generated_features=[*aggregates, *features["features"]],
        feature_search_history=features["breeding"],
        evaluated_feature_count=features["features_tried"],
        columns=encoder.summarize_columns(),
        univariate_scores={name: round(score, 4) for name, score in scores.items()},
        profile=[serialize_fields(histogram) for histogram in histograms],
        errors=diagnostics.analyze_errors(histograms),
        horizon=temporal.summarize_horizon() if temporal else None,
        naive_scores=naive_scores,
        threshold=objective.get_threshold(decision_weights),
        notes=notes,
        problems=_list_problems(context, stop_reason, is_fallback),
    ).to_data()


def _list_notes(
    context: FitContext, selection: EnsembleSelection, univariate_scores: dict[str, float]
) -> list[str]:
    dataset, objective, rows = context.dataset, context.prepared.objective, context.prepared.rows
    notes = _describe_leaks(context, selection, univariate_scores)
    if isinstance(objective, Regression):
        raw_y, weights = dataset.raw_y[rows], context.worker_dataset.weights
        if note := error_analysis.describe_target_outliers(objective, raw_y, weights, rows):
            notes.append(note)
    if excluded := len(dataset.frame) - (usable := len(dataset.usable_rows)):
        factor = "weight or exposure" if dataset.exposure else "weight"
        notes.append(f"{excluded:,} rows with a missing target or zero {factor} were excluded.")
    if len(rows) < usable:
        notes.append(f"The time budget allowed for {len(rows):,} of {usable:,} rows.")
    lacks_refit = any(x.refit and not x.final_models for x in selection.list_candidates()[:1])
    if lacks_refit and context.prepared.plan.needs_refit:
        kind = "latest" if context.prepared.plan.is_temporal else "validation"
        notes.append(f"No time was left to refit the main member on the {kind} rows too.")
    return notes + context.prepared.notes


def _describe_leaks(
    context: FitContext, selection: EnsembleSelection, univariate_scores: dict[str, float]
) -> list[str]:
    data, encoder, exposure = (
        context.worker_dataset,
        context.prepared.encoder,
        context.dataset.exposure,
    )
    if exposure:  # the target is meant to follow it
        univariate_scores = univariate_scores | {encoder.names[exposure.position]: 0.0}
    scores = np.array(list(univariate_scores.values()))
    detector = LeakDetector(
        encoder, context.table.values, data.y, data.objective, data.plan, scores
    )
    return detector.describe_leaks(selection.oof_predictions)


def _list_problems(context: FitContext, stop_reason: str, is_fallback: bool) -> list[str]:
    failures: dict[str, list[str | None]] = {}
    for candidate in context.cache.candidates.values():
        if candidate.state == "failed":
            failures.setdefault(candidate.config.learner, []).append(candidate.error)
    problems = [
        f"The learner {learner!r} failed {len(errors)} time(s): {errors[0]!s:.300}"
        for learner, errors in failures.items()
    ]
    if failure := context.feature_search.failure:
        problems.append(f"The feature search failed, and was disabled: {failure:.300}")
    finished = {candidate.config.learner for candidate in context.cache.list_completed()}
    if is_fallback:
        problems.append(
            "No learner finished, so the model is a linear fallback. Increase time_budget (--time)."
        )
    elif stop_reason == "time budget" and finished == {"linear"} != set(
        context.worker_dataset.learners
    ):
        problems.append("Only the linear learner finished. Increase time_budget (--time).")
    return problems


def _build_leaderboard(metric: Metric, selection: EnsembleSelection) -> list[LeaderboardRow]:
    """Return the ensemble's row, then the families', best first. Their weights sum to 1."""
    weights = selection.meta_learner.weights
    model_counts = selection.fold_model_counts + selection.final_model_counts
    rows = [
        LeaderboardRow(
            model=family[0].config.learner,
            score=selection.family_scores[i],
            weight=float(weights[i] / (weights.sum() or 1)),
            fit_seconds=sum(candidate.seconds for candidate in family),
            predict_ms=family[0].predict_ms * int(model_counts[i]),
            repeats=len(family),
            features=len(family[0].config.features),
            params=family[0].config.to_data()["params"],
        )
        for i, family in enumerate(selection.families)
    ]
    ensemble = LeaderboardRow(
        model=selection.method,
        score=selection.selection_score,
        weight=float(weights.any()),
        fit_seconds=sum(row["fit_seconds"] for row in rows if row["weight"]),
        predict_ms=sum(row["predict_ms"] for row in rows if row["weight"]),
        repeats=1,
        features=len(selection.list_features()),
        params={},
    )
    return [ensemble, *sorted(rows, key=lambda row: metric.convert_to_loss(row["score"]))]
