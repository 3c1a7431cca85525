"""Under time splits: how far ahead each row was predicted, and the naive forecasts' scores."""

import numpy as np

from evofit.automl.context import FitContext
from evofit.automl.selection import EnsembleSelection
from evofit.automl.summary import HorizonScore, HorizonSummary
from evofit.ensemble.horizon import HorizonData
from evofit.ensemble.naive import NaiveForecaster
from evofit.inspection.histograms import decode_value
from evofit.model_selection.temporal import find_series_keys, find_time_feature
from evofit.objectives.losses import Regression
from evofit.tables.encoded import FeatureKind
from evofit.utils.arrays import Array

_MAX_NAIVE_ROWS = 200_000  # the latest training rows, from which naive forecasts are made
_MIN_ROWS_PER_SCORE = 20


class TemporalDiagnostics:
    """`folds` and `distances` have an entry for each of `plan.oof_indices`."""

    def __init__(self, context: FitContext, selection: EnsembleSelection) -> None:
        self._context, self._selection, self._plan = context, selection, context.prepared.plan
        self._specs, plan = context.prepared.encoder.feature_specs, self._plan
        self._values = context.table.values[:, : len(self._specs)]
        self._raw_y = context.dataset.raw_y[context.prepared.rows]
        self.time_index = find_time_feature(self._values, self._specs)
        self.times = np.arange(len(self._values), dtype=float)
        if self.time_index is not None:
            times = self._values[:, self.time_index].astype(float)
            self.times = np.fmax.accumulate(np.nan_to_num(times, nan=np.nanmin(times)))
        folds, origins = np.zeros(len(self.times), np.intp), np.empty(plan.fold_count)
        for fold in range(plan.fold_count):
            train, valid = plan.get_fold_indices(fold)
            folds[valid], origins[fold] = fold, self.times[train.max()]
        self.folds, times = folds[plan.oof_indices], self.times[plan.oof_indices]
        self.distances, self._distant_distances = times - origins[self.folds], times - origins[0]
        self._keys = None
        if self.time_index is not None and isinstance(context.prepared.objective, Regression):
            assert plan.time_ranks is not None
            self._keys = find_series_keys(self._values, self._specs, plan.time_ranks)

    def get_horizon_data(self, sample: Array) -> HorizonData:
        """`sample` indexes `plan.oof_indices`."""
        distant = self._selection.distant_predictions
        return HorizonData(
            self.time_index,
            self.times,
            self.distances[sample],
            self._distant_distances[sample],
            None if distant is None else distant[sample, 0],
        )

    def summarize_horizon(self) -> HorizonSummary:
        """Score each later window twice: from the rows just before it, and from the first fold."""
        plan, selection, unit, factor = self._plan, self._selection, "rows", 1.0
        if self.time_index is not None:
            spec = self._specs[self.time_index]
            column = self._context.prepared.encoder.columns[spec.column_index]
            factor = decode_value(column, 1.0) - decode_value(column, 0.0) or 1.0
            unit = "days" if spec.kind == FeatureKind.INSTANT else f"units of {column.name!r}"

        def get_range(distances: Array) -> list[float]:
            return [factor * float(distances.min()), factor * float(distances.max())]

        def compute_score(mask: Array, predicted: Array) -> float:
            rows, weights = plan.oof_indices[mask], selection.decision_weights
            return self._context.evaluator.compute_score_or_nan(rows, predicted[mask], weights)

        scores = [
            HorizonScore(
                distance=get_range(self._distant_distances[mask]),
                score=compute_score(mask, selection.distant_predictions),
                near_distance=get_range(self.distances[mask]),
                near_score=compute_score(mask, selection.oof_predictions),
            )
            for mask in (self.folds == fold for fold in range(1, plan.fold_count))
            if selection.distant_predictions is not None and mask.sum() >= _MIN_ROWS_PER_SCORE
        ]
        is_holdout = plan.holdout_mask[plan.oof_indices]
        distances = self.distances[is_holdout] if is_holdout.any() else self.distances
        return HorizonSummary(unit=unit, distance=get_range(distances), scores=scores)

    def fit_naive(self, rows: Array) -> NaiveForecaster | None:
        """Return None unless the target is a number and the rows are series over time."""
        if self._keys is None or self.time_index is None:
            return None
        X, raw_y = (x[rows[-_MAX_NAIVE_ROWS:]] for x in (self._values, self._raw_y))
        return NaiveForecaster.fit(X, raw_y, self._specs, self.time_index, self._keys)

    def score_naive_forecasts(self) -> dict[str, float]:
        """Return holdout scores by forecast. Each fold's is made from its own training rows."""
        plan, objective = self._plan, self._context.prepared.objective
        is_holdout = plan.holdout_mask[plan.oof_indices]
        rows, folds = plan.oof_indices[is_holdout], self.folds[is_holdout]
        forecasts: list[dict[str, Array]] = []
        for fold in np.unique(folds).tolist():
            if (naive := self.fit_naive(plan.get_fold_indices(fold)[0])) is None:
                return {}
            forecasts.append(naive.predict(self._values[rows[folds == fold]]))
        rows, scores = rows[folds.argsort(kind="stable")], {}
        for name in forecasts[-1] if forecasts and all(forecasts) else ():
            # An early fold may have less than a season of rows.
            predicted = np.concatenate([x.get(name, x["last_value"]) for x in forecasts])
            encoded = objective.encode(predicted)[:, None]
            scores[name] = self._context.evaluator.compute_score_or_nan(rows, encoded)
        # A forecast of 0 leaves a deviance undefined.
        return {name: score for name, score in scores.items() if np.isfinite(score)}
