"""Find the order of the rows in time, and test whether the target drifts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from evofit.objectives.losses import Objective
from evofit.tables.encoded import FeatureSpec
from evofit.tables.encoder import TableEncoder
from evofit.tables.frames import ParseOptions, find_columns, get_column_names
from evofit.utils.arrays import Array, make_rng, sample_indices
from evofit.utils.errors import EvofitError
from evofit.utils.statistics import run_paired_test

_SEED_LABEL = "drift"
_MIN_ROWS, _MAX_ROWS, _MAX_FEATURES = 100, 20_000, 60
_MIN_RANK_CORRELATION = 0.99  # with the row index; logs are seldom sorted perfectly
_MIN_PANEL_TREND, _MIN_PANEL_Z_SCORE = 0.3, 4  # series of three rows each give a trend of 1/3
_MIN_LOSS_REDUCTION, _MIN_Z_SCORE = 0.04, 2.5  # from training on the test rows' own period


def parse_time_column(
    frame: pd.DataFrame, name: str | int, column_types: Mapping[Any, str], options: ParseOptions
) -> Array:
    """Return (rows,) numbers that sort as the column does, with -inf for a missing time."""
    names = get_column_names(frame) or [str(j) for j in range(frame.shape[1])]
    cells = frame.iloc[:, find_columns([str(name)], names, options.source)]
    cells, kind = cells.set_axis([str(name)], axis=1), column_types.get(name)
    encoder = TableEncoder.fit(cells, {str(name): kind} if kind else None, options)
    if not encoder.feature_specs or encoder.feature_specs[0].kind not in ("number", "instant"):
        raise EvofitError(
            f"time_column {name!r} must hold dates or numbers that vary; "
            f"its first value is {cells.iloc[0, 0]!r:.40}."
        )
    return np.nan_to_num(encoder.transform(cells, options=options).values[:, 0], nan=-np.inf)


def find_time_order_feature(X: Array, specs: list[FeatureSpec]) -> int | None:
    """Return the index of a date by which the rows, or those of each series, are sorted."""
    sample = X[:: 1 + len(X) // _MAX_ROWS]
    for j, spec in enumerate(specs):
        times = sample[~np.isnan(sample[:, j]), j] if spec.kind == "instant" else np.empty(0)
        if len(times) > max(2, 0.9 * len(sample)) and np.ptp(times):
            # A stable sort keeps ties in row order, so that few distinct dates still correlate.
            for order in (np.argsort(sign * times, kind="stable") for sign in (1, -1)):
                if np.corrcoef(order, np.arange(len(times)))[0, 1] > _MIN_RANK_CORRELATION:
                    return j
    for j, spec in enumerate(specs):
        steps = np.sign(np.diff(X[:_MAX_ROWS, j])) if spec.kind == "instant" else np.zeros(1)
        if len(steps := steps[np.abs(steps) == 1]) and np.isnan(X[:_MAX_ROWS, j]).mean() < 0.1:
            # The mean sign of shuffled dates' steps has the variance 1 / (3 * steps).
            noise = _MIN_PANEL_Z_SCORE / np.sqrt(3 * len(steps))
            if abs(steps.mean()) > max(_MIN_PANEL_TREND, noise):
                return j
    return None


def detect_temporal_drift(
    X: Array, y: Array, times: Array, objective: Objective, seed: int
) -> bool:
    """Return whether late rows are predicted worse from the past than from their own period."""
    rng = make_rng(seed, _SEED_LABEL)
    rows = sample_indices(len(y), _MAX_ROWS, rng)
    rows = rows[times[rows].argsort(kind="stable")]
    past, late = np.split(rows, [len(rows) * 7 // 10])
    if len(rows) < _MIN_ROWS or len(np.unique(times[rows])) < 5:
        return False
    test, concurrent = np.array_split(rng.permutation(late), 2)
    mixed = rng.permutation(np.append(past, concurrent))[: len(past)]
    targets = objective.make_target_matrix(y)
    # Of many classes, the two most frequent are sufficient.
    outputs = (-targets.sum(axis=0)).argsort()[: 1 + (objective.n_classes > 2)]

    def compute_test_losses(train: Array) -> Array:
        import lightgbm

        params = {"learning_rate": 0.2, "num_leaves": 15, "min_data_in_leaf": 10}
        params |= {"num_threads": 1, "verbose": -1}
        X_train, X_test = (np.column_stack([times[r], X[r, :_MAX_FEATURES]]) for r in (train, test))
        losses = np.zeros(len(test))
        for column in targets.T[outputs]:
            booster = lightgbm.train(params, lightgbm.Dataset(X_train, column[train]), 40)
            losses += (booster.predict(X_test, num_threads=1) - column[test]) ** 2
        return losses

    losses = compute_test_losses(past)
    gain, standard_error, _ = run_paired_test(losses - compute_test_losses(mixed))
    return bool(gain > max(_MIN_LOSS_REDUCTION * losses.mean(), _MIN_Z_SCORE * standard_error))
