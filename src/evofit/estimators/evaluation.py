"""The public methods that evaluate a model on new rows."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from evofit.automl.messages import describe_shifts
from evofit.ensemble.model import CachedTable, Model
from evofit.estimators.mixins import (
    NO_TARGET_MESSAGE,
    OLD_FORMAT_MESSAGE,
    FittedModelMixin,
    Tables,
    encode_once,
    join_tables,
    match_target_columns,
)
from evofit.inspection import evaluation
from evofit.inspection.comparison import compare_models
from evofit.inspection.drift import ColumnShift, ShiftWarning, detect_shifted_columns
from evofit.inspection.histograms import load_histograms
from evofit.objectives.targets import read_groups, read_weights, to_series
from evofit.tables.frames import find_columns, to_frame
from evofit.utils.errors import EvofitError

if TYPE_CHECKING:
    pass


class EvaluationMixin(FittedModelMixin):
    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        baseline: Any = None,
        tables: Tables = None,
    ) -> pd.Series:
        """Return metrics on labeled rows that were not in training, and warn of shifted columns.

        Each metric, such as `rmse`, comes with its 95% interval, `rmse_low` to `rmse_high`, and
        `rmse_baseline`, the score of a constant prediction. The model's own metric is first.
        Where series repeat over time, `rmse_last_value` and `rmse_seasonal_naive` follow.

        Args:
            X, y: the rows and their true values. Rows with a missing target are excluded.
            sample_weight: each row's weight.
            groups: related rows, such as one customer's. They widen the intervals.
            tables: the current related tables by name, for a model with `relations`.
            baseline: another fitted estimator, such as the one in use. It adds each metric's paired
                difference, as in `rmse_difference`, and how many decisions change.

        Example:
            >>> scores = model.evaluate(X[300:400], y[300:400])
            >>> int(scores["rows"])
            100
        """
        # Each model has its own aggregates of the related tables, or none.
        has_relations = getattr(baseline, "_relational", None) is not None
        X_baseline = join_tables(baseline, X, tables) if has_relations else X
        if self._relational is not None or not has_relations:
            X = join_tables(self, X, tables)
        X = encode_once(self, X)
        frame, targets = to_frame(X), iter(match_target_columns(self.model_, y))
        all_weights = read_weights(sample_weight, len(frame))
        group_ids = None if groups is None else read_groups(groups, len(frame))

        def evaluate_target(model: Model, X: Any) -> pd.Series:
            summary, encoded = self._get_summary(model), model.encode_table(X)
            is_optional, column = model is not self.model_, next(targets)
            if is_optional and to_series(column, "y", len(frame)).isna().all():
                return pd.Series({"rows": 0.0}, name="score")
            y, has_label = evaluation.parse_true_values(model.objective, column, len(frame))
            if not len(rows := np.flatnonzero(has_label & (all_weights > 0))):
                if is_optional:
                    return pd.Series({"rows": 0.0}, name="score")
                raise EvofitError(NO_TARGET_MESSAGE)
            blocks = evaluation.assign_jackknife_blocks(
                len(rows), None if group_ids is None else group_ids[rows], summary.is_temporal
            )
            predicted = model.predict_encoded(encoded, self._thread_count)[rows]
            y, weights, values = y[rows], all_weights[rows], encoded.table.values[rows]
            results = evaluation.compute_metrics(
                model,
                self.metric,
                y,
                predicted,
                summary.baseline_prediction,
                weights=weights,
                blocks=blocks,
                frame=frame.iloc[rows],
                values=values,
            )
            results |= evaluation.compute_interval_metrics(model, values, y, predicted, weights)
            results |= evaluation.count_decision_errors(model, y, predicted, weights)
            if baseline is not None:
                other = _select_baseline_model(baseline, summary.target_name, is_optional)
                outputs = other.predict_outputs(X_baseline, self._thread_count, "baseline")[rows]
                sample = y, weights, blocks, frame.iloc[rows]
                results |= compare_models(model, predicted, other, outputs, self.metric, *sample)
            return pd.Series(results | {"rows": len(rows)}, name="score")

        scores = self._map_targets(evaluate_target, X, _concat_scores)
        if shifts := self._detect_shifts(X):
            warnings.warn(describe_shifts(shifts), ShiftWarning, stacklevel=2)
        return scores

    def shifted_columns(self, X: Any, *, tables: Tables = None) -> pd.DataFrame:
        """Return the columns of `X` whose distribution differs from training, largest shift first.

        `shift` is the population stability index, and `change` describes the difference.

        Args:
            X: new rows. They need no target.
            tables: the current related tables by name, for a model with `relations`.

        Example:
            >>> list(model.shifted_columns(X[300:] * 2))
            ['column', 'shift', 'change']
        """
        X = join_tables(self, X, tables)
        shifts = self._detect_shifts(encode_once(self, X))
        if self._targets[0][1].profile is None:
            raise EvofitError(OLD_FORMAT_MESSAGE.format("its columns' distributions"))
        return pd.DataFrame(shifts, columns=ColumnShift._fields)

    def _detect_shifts(self, X: CachedTable) -> list[ColumnShift]:
        """Compare with the training rows of the target that has the most."""
        model, summary = max(self._targets, key=lambda target: target[1].row_count)
        encoder, name = model.encoder, self.time_column
        name = None if name is None else str(name) if encoder.has_names else f"x{name}"
        values = model.encode_table(X).table.values.astype(model.dtype, copy=False)
        cumulative = self._relational.list_cumulative_names() if self._relational else ()
        histograms = [x for x in load_histograms(summary.profile) if x.column not in cumulative]
        return detect_shifted_columns(histograms, encoder, values, name)


def _select_baseline_model(baseline: Any, target_name: str | None, is_multioutput: bool) -> Model:
    if not isinstance(baseline, FittedModelMixin):
        raise EvofitError(
            f"baseline must be a fitted AutoRegressor or AutoClassifier; got {baseline!r:.60}."
        )
    if isinstance(model := baseline._get_model(), Model):
        if is_multioutput and target_name != (name := baseline._targets[0][1].target_name):
            raise EvofitError(f"baseline must predict every target; got a model of {name!r}.")
        return model
    (index,) = find_columns([str(target_name)], list(model.models), "the targets of baseline")
    return list(model.models.values())[index]


def _concat_scores(scores: dict[str, pd.Series]) -> pd.DataFrame:
    """A target with no labeled row has NaN for every metric."""
    if not (scored := [each for each in scores.values() if each["rows"]]):
        raise EvofitError(NO_TARGET_MESSAGE)
    return pd.concat(scores, axis=1).reindex(pd.concat(scored, axis=1).index)
