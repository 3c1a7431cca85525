"""The public methods that explain predictions."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from evofit.automl.messages import describe_contribution
from evofit.ensemble.model import Model
from evofit.estimators.mixins import (
    FittedModelMixin,
    Tables,
    concat_frames,
    join_tables,
)
from evofit.inspection.background import choose_background, sample_encoded_rows
from evofit.inspection.importance import compute_importances, rank_columns
from evofit.inspection.shapley import Explanation, compute_shapley_values
from evofit.objectives.losses import Classification, Objective
from evofit.tables.frames import get_parse_options, to_frame
from evofit.utils.errors import EvofitError, check_count, check_name, suggest_name

if TYPE_CHECKING:
    pass


class ExplanationMixin(FittedModelMixin):
    def explain(
        self,
        X: Any,
        *,
        label: Any = None,
        background: Any = None,
        orders: int = 1,
        tables: Tables = None,
    ) -> pd.DataFrame:
        """Return each column's Shapley value in each row's prediction, for the whole ensemble.

        A row's values and its `baseline` sum to its prediction. For two classes that is the
        positive class's probability, and for more, that of the row's predicted class.

        Args:
            X: the rows to explain.
            label: the class whose probability to explain instead.
            background: the reference rows; at most 200 are used. By default, the model's own
                synthetic rows, which resemble the training table.
            orders: permutations of the columns per background row. Four times as many take four
                times as long and halve the error. Up to five columns, the values are exact.
            tables: the current related tables by name, for a model with `relations`.

        Example:
            >>> contributions = model.explain(X[300:303])
            >>> list(contributions) == [*X, "baseline"]
            True
        """
        X = join_tables(self, X, tables)
        if background is not None:
            background = join_tables(self, background, tables)

        def explain_target(model: Model, X: Any) -> pd.DataFrame:
            explanation = self._compute_explanation(model, X, label, background, orders)
            frame = pd.DataFrame(explanation.values, to_frame(X).index, explanation.column_names)
            frame = frame.reindex(columns=model.encoder.names, fill_value=0.0)
            name = "baseline"
            while name in frame:
                name += "_"
            frame[name] = explanation.baselines
            return frame

        return self._map_targets(explain_target, X, concat_frames)

    def reasons(
        self,
        X: Any,
        count: int = 3,
        *,
        label: Any = None,
        direction: str | None = None,
        tables: Tables = None,
    ) -> pd.DataFrame:
        """Return each row's largest Shapley values in words, as `reason_1`, `reason_2` and so on.

        Args:
            X: the rows to explain.
            count: reasons per row. Where fewer columns contribute, the rest are empty.
            label: as in `explain`.
            tables: the current related tables by name, for a model with `relations`.
            direction: "up" or "down" keeps only the reasons that move the prediction that way.
                For the risk of the positive class, "up" gives the adverse ones.

        Example:
            >>> list(model.reasons(X[300:303], 2))
            ['reason_1', 'reason_2']
        """
        X = join_tables(self, X, tables)
        check_count("count", count)
        if direction is not None:
            check_name("direction", direction, ("up", "down"))

        def describe_target(model: Model, X: Any) -> pd.DataFrame:
            names, values, _, outputs = self._compute_explanation(model, X, label, None, 1)
            frame, options, objective = to_frame(X), get_parse_options(X), model.objective
            indices = model.encoder.find_column_indices(names, frame, type(self).__name__, options)
            cells = frame.iloc[:, indices].to_numpy(object)
            labels = objective.classes[outputs] if isinstance(objective, Classification) else None
            if direction:
                values = np.where((values > 0) == (direction == "up"), values, 0)
            largest = (-np.abs(values)).argsort(axis=1, kind="stable")[:, :count]
            texts = np.full(largest.shape, "", object)
            for (row, rank), j in np.ndenumerate(largest):
                if value := values[row, j]:
                    output = None if labels is None else labels[row]
                    texts[row, rank] = describe_contribution(names[j], cells[row, j], value, output)
            columns = [f"reason_{rank + 1}" for rank in range(largest.shape[1])]
            return pd.DataFrame(texts, frame.index, columns, dtype="string")

        return self._map_targets(describe_target, X, concat_frames)

    def _compute_explanation(
        self, model: Model, X: Any, label: Any, background: Any, orders: int
    ) -> Explanation:
        check_count("orders", orders)
        rows = model.encode_table(X)
        if background is None:
            reference = choose_background(model, rows)
        else:
            reference = sample_encoded_rows(model.encode_table(background, type(self).__name__))
            if not len(reference.table):
                raise EvofitError("background must have at least one row; got 0.")
        return compute_shapley_values(
            model,
            rows,
            reference,
            output_index=_find_output_index(model.objective, label),
            permutation_count=orders,
            thread_count=self._thread_count,
        )

    def importances(self, X: Any, max_columns: int = 30, *, tables: Tables = None) -> pd.Series:
        """Return how far predictions move when a column is permuted, summing to 1, largest first.

        Args:
            X: the rows to permute. With fewer than 20, cells come from the model's background.
            max_columns: in a wider table, only this many with the best univariate scores are tried.
            tables: the current related tables by name, for a model with `relations`.

        Example:
            >>> model.importances(X[300:]).is_monotonic_decreasing
            True
        """
        X = join_tables(self, X, tables)

        def permute_columns(model: Model, X: Any) -> pd.Series:
            names = rank_columns(model, self._get_summary(model).univariate_scores, max_columns)
            return compute_importances(model, model.encode_table(X), names, self._thread_count)

        def join_importances(by_target: dict[str, pd.Series]) -> pd.DataFrame:
            frame = pd.DataFrame(by_target).fillna(0.0)
            return frame.loc[frame.mean(axis=1).sort_values(ascending=False).index]

        return self._map_targets(permute_columns, X, join_importances)


def _find_output_index(objective: Objective, label: Any) -> int | None:
    if label is None:
        if isinstance(objective, Classification):
            return objective.positive_index if objective.n_classes == 2 else None
        return 0
    if not isinstance(objective, Classification):
        raise EvofitError(f"label must be None for a regressor; got {label!r}.")
    if label not in (classes := objective.classes.tolist()):
        hint = suggest_name(label, classes, "The classes are")
        raise EvofitError(f"label must be one of the model's classes; got {label!r}. {hint}")
    return int(classes.index(label))
