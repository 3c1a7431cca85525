"""Point out columns that may be target leaks.

A column is suspect if it alone nearly determines the target, if the model loses most of its skill
without it, or if its mere presence nearly determines the class. Times, series keys and lags of the
target do the first two legitimately, and are exempt. docs/benchmarks/decisions.md has the rate of
alarms.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from evofit.model_selection.validation import ValidationPlan
from evofit.objectives.losses import Classification, Objective
from evofit.tables.columns import DateColumn
from evofit.tables.encoded import FeatureKind
from evofit.tables.encoder import TableEncoder
from evofit.utils.arrays import Array

_MIN_DETERMINING_SCORE = 0.98  # the fraction of the target's variance that one column explains
_MIN_MODEL_SKILL = 0.3  # and that the model explains, for a dominant column to be suspect
_MIN_ALONE_FRACTION, _MIN_LOST_FRACTION = 0.6, 0.5  # of that skill
_MAX_IMPURITY = 0.03  # other classes' frequency where a column is present, relative to overall
_MIN_COVERAGE = 0.5  # of the class
_MIN_PRESENT_ROWS, _MIN_ROWS = 20, 100
_MIN_LAG_CORRELATION = 0.25
_MAX_CELLS, _MAX_ROWS, _MAX_FIT_ROWS, _MAX_FIT_COLUMNS = 1_000_000, 20_000, 4000, 40
_MAX_SUSPECTS = 10
_REMEDY = "If it is not known at prediction time, it is a leak: drop it."


@dataclass
class LeakDetector:
    """`values` is the encoded table, `y` is on the objective's scale.

    `univariate_scores` has, per column, the fraction of the target's variance that it explains.
    """

    encoder: TableEncoder
    values: Array
    y: Array
    objective: Objective
    plan: ValidationPlan
    univariate_scores: Array

    def describe_leaks(self, oof_predictions: Array) -> list[str]:
        """`oof_predictions` are the model's, for the rows `plan.oof_indices`."""
        scores, names = self.univariate_scores, [column.name for column in self.encoder.columns]
        if len(names) < 2:
            return []
        ranked = (-scores).argsort(kind="stable")[:_MAX_SUSPECTS].tolist()
        findings = {
            index: "alone nearly determines the target"
            for index in ranked
            if scores[index] > _MIN_DETERMINING_SCORE and not self._is_exempt(index)
        }
        if len(self.y) >= _MIN_ROWS:
            findings = self._find_telling_presence() | findings
            targets = self.objective.make_target_matrix(self.y[self.plan.oof_indices])
            error = ((oof_predictions - targets) ** 2).mean(axis=0).sum()
            # R², or the Brier skill score.
            top, model_skill = (
                ranked[0],
                1 - error / (targets.var(axis=0, dtype=float).sum() or np.nan),
            )
            if (
                not findings
                and model_skill >= _MIN_MODEL_SKILL
                and scores[top] >= _MIN_ALONE_FRACTION * model_skill
                and not self._is_exempt(top)
                and (lost := self._measure_lost_skill(top)) > _MIN_LOST_FRACTION
            ):
                findings[top] = f"carries about {lost:.0%} of the model's skill"
        return [f"Column {names[index]!r} {text}. {_REMEDY}" for index, text in findings.items()]

    def _find_telling_presence(self) -> dict[int, str]:
        """Test where each feature is missing, is not missing, and differs from its mode."""
        step = max(1, len(self.y) // _MAX_ROWS, self.values.size // (10 * _MAX_CELLS))
        X, y = self.values[::step, : len(self.encoder.feature_specs)], self.y[::step]
        if isinstance(self.objective, Classification):
            labels = [f"is {label!r}" for label in self.objective.classes.tolist()]
        else:  # an amount that is often zero has two classes too
            labels, y = ["is at its minimum", "is above its minimum"], (y > y.min()).astype(int)
            if y.mean() > 0.9:
                return {}
        priors = np.bincount(y, minlength=len(labels)) / len(y)
        findings: dict[int, str] = {}
        is_missing = np.isnan(X)
        # The median is the mode of any feature that is mostly constant.
        modes = np.sort(X[:: 1 + len(X) // 500], axis=0)
        modes = modes[(~np.isnan(modes)).sum(axis=0) // 2 % len(modes), np.arange(X.shape[1])]
        is_quantity = self.encoder.level_counts == 0
        modes = np.where(is_quantity & ((X == 0).mean(axis=0) > 0.2), 0, modes)
        masks = {"is missing": is_missing, "has a value": ~is_missing}
        masks["is not at its usual value"] = ~is_missing & (modes != X)
        for condition, mask in masks.items():
            counts = np.array([mask[y == k].sum(axis=0) for k in range(len(labels))])
            totals, classes, hits = counts.sum(axis=0), counts.argmax(axis=0), counts.max(axis=0)
            purity, coverage = (
                hits / np.maximum(totals, 1),
                hits / (priors[classes] * len(y) + 1e-9),
            )
            # Most rows of a common class must be covered: many columns rule out a rare one.
            min_coverage = np.where(priors[classes] > 0.5, 0.9, _MIN_COVERAGE)
            is_telling = (1 - purity <= _MAX_IMPURITY * (1 - priors[classes])) & (
                coverage >= min_coverage
            )
            for index in np.flatnonzero(
                is_telling & (totals >= _MIN_PRESENT_ROWS) & (totals < len(y))
            ):
                findings.setdefault(
                    self.encoder.feature_specs[index].column_index,
                    f"nearly determines the class: where it {condition}, the target "
                    f"{labels[classes[index]]} in {purity[index]:.0%} of the rows",
                )
        return dict(list(findings.items())[:_MAX_SUSPECTS])

    def _measure_lost_skill(self, column: int) -> float:
        """Return the fraction of a small booster's skill that is lost without the column."""
        import lightgbm

        plan, owners, class_count = (
            self.plan,
            self.encoder.source_column_indices,
            self.objective.n_classes,
        )
        train, valid = (
            rows[:: 1 + len(rows) // _MAX_FIT_ROWS]
            for rows in plan.get_fold_indices(plan.fold_count - 1)
        )
        features = (-self.univariate_scores[owners]).argsort(kind="stable")[:_MAX_FIT_COLUMNS]
        targets = self.objective.make_target_matrix(self.y[train])
        expected = self.objective.make_target_matrix(self.y[valid])
        # Squared error on the commonest classes' indicators is enough to compare two models.
        outputs = (-targets.sum(axis=0)).argsort()[: 1 if class_count <= 2 else 4]
        params = {"num_leaves": 12, "learning_rate": 0.25, "max_bin": 63, "min_data_in_leaf": 10}
        params |= {"num_threads": 1, "verbose": -1, "min_data_per_group": 10}

        def compute_error(indices: Array) -> float:
            X, X_valid = (self.values[np.ix_(rows, indices)] for rows in (train, valid))
            categorical = np.flatnonzero(self.encoder.level_counts[indices]).tolist()
            error = 0.0
            for k in outputs:
                data = lightgbm.Dataset(X, targets[:, k].copy(), categorical_feature=categorical)
                predicted = lightgbm.train(params, data, 30).predict(X_valid, num_threads=1)
                error += float(np.mean((predicted - expected[:, k]) ** 2))
            return error

        baseline = float(((expected - targets.mean(axis=0))[:, outputs] ** 2).mean(axis=0).sum())
        others = features[owners[features] != column]
        full, reduced = compute_error(features), compute_error(others) if len(others) else baseline
        return min((reduced - full) / (baseline - full), 1.0) if full < baseline else 0.0

    @cached_property
    def _history(self) -> pd.DataFrame:
        """The latest rows in time order: the best columns by their indices, "y" and "time"."""
        specs, values = self.encoder.feature_specs, self.values
        dates = [j for j, spec in enumerate(specs) if spec.kind == FeatureKind.INSTANT]
        times = values[:, dates[0]] if dates else np.arange(len(values))
        times = times if self.plan.time_ranks is None else self.plan.time_ranks
        rows = times.argsort(kind="stable")[-_MAX_ROWS:]
        columns = (-self.univariate_scores).argsort(kind="stable")[: 3 * _MAX_SUSPECTS]
        features = self.encoder.source_column_indices.searchsorted(columns)
        frame = pd.DataFrame(values[np.ix_(rows, features)], columns=columns)
        return frame.assign(y=self.y[rows], time=times[rows])

    def _is_exempt(self, column: int) -> bool:
        """Test whether the column is a time, the key of a series, or the target's own history."""
        history = self._history
        x = history[column]
        follows_time = self.plan.is_temporal and x.dropna().is_monotonic_increasing
        if follows_time or isinstance(self.encoder.columns[column], DateColumn):
            return True
        if self.objective.n_classes:
            return False
        if self._is_series_key(column):
            return True
        keys = [key for key in history.columns[:-2] if key != column and self._is_series_key(key)]
        for key in ([], *([key] for key in keys[:3]), keys[:2], keys[:3]):
            ordered = history.sort_values(key, kind="stable") if key else history
            series = ordered.groupby(key, dropna=False) if key else ordered
            changes = series[[column, "y"]].diff().fillna(0).to_numpy()
            if _is_lagging(*changes.T):
                return True
        return False

    def _is_series_key(self, column: int) -> bool:
        """A key repeats, and separates the rows of one time or is a label that does not bin y."""
        history = self._history
        level_count, time_count = history[column].nunique(), history["time"].nunique()
        if not 1 < level_count <= len(history) / 5:
            return False
        if time_count < len(history) / 1.5 and history.duplicated([column, "time"]).mean() < 0.02:
            return True
        ranges = history.groupby(column)["y"].agg(["min", "max", "mean"])
        is_category = self.encoder.level_counts[self.encoder.source_column_indices == column].any()
        is_unordered = is_category or (np.sign(ranges["mean"].diff()).diff().abs() > 0).mean() > 0.4
        ranges = ranges.sort_values("mean")
        is_binning = (ranges["min"] > ranges["max"].shift(fill_value=-np.inf)).all()
        return bool(is_unordered and level_count >= 5 and not is_binning)


def _is_lagging(x_changes: Array, y_changes: Array) -> bool:
    """Test whether `x` follows earlier changes of `y` more closely than simultaneous ones."""
    size, count = 2 * len(x_changes), len(x_changes) // 2
    spectrum = np.fft.rfft(x_changes, size) * np.fft.rfft(y_changes, size).conj()
    # At lag k, `x_changes[k:]` overlaps `y_changes[:-k]`.
    norms = np.sqrt((x_changes[::-1] ** 2).cumsum() * (y_changes**2).cumsum())[::-1][:count]
    correlations = np.fft.irfft(spectrum, size)[:count] / np.where(norms > 0, norms, np.inf)
    return bool(correlations[1:].max(initial=0) > max(abs(correlations[0]), _MIN_LAG_CORRELATION))
