"""The search space of candidates, and the starting points that are tried first.

The constants were chosen on the tuning sets of benchmarks/forecasting.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from evofit.forecasting.target_transform import TRANSFORM_NAMES
from evofit.space import Choice, Float, Int, Params, Space
from evofit.utils.arrays import Array

GLOBAL_LEARNERS = ("linear", "lightgbm", "mlp")
SEARCHED_LEARNERS = ("theta", "ets", *GLOBAL_LEARNERS)
_PRIOR_WEIGHTS = {
    "seasonal_naive": 0.02,
    "theta": 0.15,
    "ets": 0.1,
    "linear": 0.2,
    "lightgbm": 0.15,
    "mlp": 0.38,
}
DEFAULT_PARAMS: Params = {
    "transform": "log",
    "season_count": 2,
    "window": 1.0,
    "decay": 0.75,
    "scale_mix": 0.5,
    "recency": 2.0,
    "lag_count": 6,
    "cycle_count": 4,
    "use_calendar": True,
    "use_static": False,
    "l2": 100.0,
    "symmetric": False,
    "effort": 0.7,
    "num_leaves": 31,
    "width": 64,
    "dropout": 0.2,
    "weight_decay": 0.5,
}
NAIVE_PARAMS = DEFAULT_PARAMS | {"learner": "seasonal_naive", "transform": "none"}
_PORTFOLIO: list[Params] = [
    {"learner": "theta"},
    {"learner": "linear"},
    {"learner": "mlp", "use_static": True},
    {"learner": "ets"},
    {"learner": "theta", "transform": "none"},
    {"learner": "mlp", "transform": "sqrt", "symmetric": True, "cycle_count": 8, "recency": 3.0},
    {"learner": "lightgbm", "use_static": True},
    {"learner": "linear", "transform": "none", "l2": 1000.0, "recency": 4.0},
    {"learner": "mlp", "effort": 2.0, "width": 96, "dropout": 0.1},
    {"learner": "ets", "transform": "none", "decay": 0.55},
    {"learner": "mlp", "symmetric": True, "effort": 0.4, "use_calendar": False, "lag_count": 12},
    {"learner": "lightgbm", "transform": "none", "symmetric": True, "recency": 4.0},
]


def compute_prior_weights(candidates: list[Params]) -> Array:
    """Return the weights towards which the ensemble's are shrunk.

    A learner's candidates share its weight. Those of the log target get more, because they follow
    a change of level that the backtest did not have: seasonality usually scales with the level.
    """
    shares = [3.0 if params["transform"] == "log" else 1.0 for params in candidates]
    totals: dict[str, float] = defaultdict(float)
    for params, share in zip(candidates, shares, strict=True):
        totals[params["learner"]] += share
    learners = [params["learner"] for params in candidates]
    return np.multiply([_PRIOR_WEIGHTS[name] / totals[name] for name in learners], shares)


def make_space(learners: list[str], season_count: int, *, is_signed: bool) -> Space:
    """Return the space. `is_signed` says that the target has both signs, and so no transform."""
    genes: dict[str, Any] = {
        "learner": Choice(learners),
        "transform": Choice(TRANSFORM_NAMES[: 1 if is_signed else None]),
        "season_count": Choice(list(range(season_count + 1))),
        "window": Float(0.3, 3.0, log=True),
        "decay": Float(0.4, 0.95),
        "scale_mix": Float(0.0, 1.0),
        "recency": Float(1.0, 8.0, log=True),
    }
    nonlinear = ("lightgbm", "mlp")
    for name, gene, users in (
        ("lag_count", Int(2, 24, log=True), GLOBAL_LEARNERS),
        ("cycle_count", Int(1, 8), GLOBAL_LEARNERS),
        ("l2", Float(10.0, 10_000.0, log=True), ("linear",)),
        ("use_calendar", Choice([False, True]), nonlinear),
        ("use_static", Choice([False, True]), nonlinear),
        ("symmetric", Choice([False, True]), nonlinear),
        ("effort", Float(0.15, 3.0, log=True), nonlinear),
        ("num_leaves", Int(4, 64, log=True), ("lightgbm",)),
        ("width", Int(32, 128, log=True), ("mlp",)),
        ("dropout", Float(0.0, 0.4), ("mlp",)),
        ("weight_decay", Float(0.03, 3.0, log=True), ("mlp",)),
    ):
        if active := [learner for learner in learners if learner in users]:
            genes[name] = gene.with_conditions({"learner": active})
    return Space(genes)


def make_starting_points(
    space: Space, learners: list[str], season_count: int, *, is_signed: bool
) -> list[Params]:
    defaults = {name: DEFAULT_PARAMS[name] for name in space.names if name != "learner"}
    fixed = {"season_count": season_count} | ({"transform": "none"} if is_signed else {})
    return [defaults | point | fixed for point in _PORTFOLIO if point["learner"] in learners]
