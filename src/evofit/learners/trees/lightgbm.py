"""LightGBM."""

from functools import partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from evofit.learners import cost_model, portfolio
from evofit.learners.base import Fold, FoldShape, State
from evofit.learners.trees import packed
from evofit.learners.trees.boosting import EVALUATION_PERIOD, Booster
from evofit.objectives.losses import Objective, Pinball, Tweedie
from evofit.space import Choice, Float, Int, Params
from evofit.utils.arrays import Array


class LightGBM(Booster):
    name = "lightgbm"
    libraries = ("lightgbm",)
    get_portfolio = staticmethod(portfolio.make_lightgbm_portfolio)
    estimate_round_seconds = staticmethod(cost_model.estimate_lightgbm_round_seconds)

    def get_search_space(self, shape: FoldShape) -> dict[str, Any]:
        return {
            "learning_rate": Float(0.01, 0.1, log=True),
            "num_leaves": Int(3, 128, log=True),
            "min_data_in_leaf": Int(2, 64, log=True),
            "feature_fraction": Float(0.15, 1.0),
            "bagging_fraction": Float(0.6, 1.0),
            "lambda_l2": Float(0.01, 20, log=True),
            "extra_trees": Choice([False, True]),
        }

    def supports_constraints(self, objective: Objective) -> bool:
        return True

    def fit(self, params: Params, fold: Fold) -> State:
        import lightgbm

        rate, rounds, stopping_rounds = self.compute_schedule(params, fold)
        classes, outputs = fold.shape.n_classes, fold.shape.output_count
        max_bin = _compute_max_bin(len(fold.X), fold.X.shape[1], params["extra_trees"])
        binning = {
            "max_bin": max_bin,
            "min_data_in_bin": 1,
            "bin_construct_sample_cnt": 50_000,
            "data_random_seed": 0,
            "feature_pre_filter": False,
            "use_missing": False,
            "num_threads": 1,
            "verbose": -1,
        }
        settings = {name: params[name] for name in self.get_search_space(fold.shape)} | {
            **binning,
            **_get_loss_settings(fold.objective),
            "num_class": outputs,
            "learning_rate": rate,
            "min_data_in_leaf": min(params["min_data_in_leaf"], max(1, len(fold.X) // 10)),
            "bagging_freq": 1,
            "force_col_wise": True,
            "metric": "None",
            "seed": fold.draw_seed(),
        }
        base, compute_derivatives = np.zeros(outputs), None
        if fold.monotonic_signs:
            settings["monotone_constraints"] = fold.list_monotonic_signs()
        if fold.monotonic_signs and isinstance(fold.objective, Pinball):
            # LightGBM's quantile objective refits the leaves, which would break the constraints.
            base, settings["objective"] = fold.baseline, "none"
            compute_derivatives = partial(_compute_pinball_derivatives, fold, base)
        if (key := f"datasets with {max_bin} bins") not in fold.cache:
            train = lightgbm.Dataset(fold.X, fold.y, weight=fold.weights, params=binning)
            valid = train.create_valid(fold.X_valid, fold.y_valid, params=binning)
            fold.cache[key] = train.construct(), valid.construct()
        train, valid = fold.cache[key]
        booster = lightgbm.Booster(settings, train)
        booster.add_valid(valid, "valid")

        def report_predictions(predicted: Array, _: object) -> tuple[str, float, bool]:
            table = predicted.reshape(len(predicted), -1) + base
            table = np.hstack([1 - table, table]) if classes == 2 else table
            # A round that finds no split adds no tree, so the loop's count would be wrong.
            fold.early_stopping.report_step(booster.current_iteration(), table, stopping_rounds)
            return "", 0.0, False

        for _ in range(rounds // EVALUATION_PERIOD):
            for _ in range(EVALUATION_PERIOD):
                booster.update(fobj=compute_derivatives)
            booster.eval_valid(report_predictions)
            if fold.early_stopping.should_stop or fold.is_past_deadline:
                break
        text = booster.model_to_string(num_iteration=fold.early_stopping.best_step)
        trees = packed.pack_trees(parse_trees(text, outputs), base, fold.X.shape[1])
        return {"trees": trees, "link": fold.objective.link}


def _compute_pinball_derivatives(
    fold: Fold, base: Array, scores: Array, _: object
) -> tuple[Array, Array]:
    """The residuals' density at 0, estimated by their mean size, stands in for the Hessian."""
    gradient = fold.objective.compute_gradient(fold.y, scores + base) * fold.weights
    return gradient * np.abs(scores + base - fold.targets[:, 0]).mean(), fold.weights


def _compute_max_bin(rows: int, width: int, has_random_splits: bool) -> int:
    """Fine bins help features such as coordinates, but dominate the cost on few rows."""
    if width > 300 or has_random_splits:
        return 63 if width > 300 else 100
    return int(np.clip(min(rows // 8, 2 * rows // max(width, 1)), 100, 511))


def _get_loss_settings(objective: Objective) -> dict[str, Any]:
    if isinstance(objective, Pinball):
        return {"objective": "quantile", "alpha": objective.quantile}
    if isinstance(objective, Tweedie):
        if objective.power == 2:
            return {"objective": "gamma"}
        return {"objective": "tweedie", "tweedie_variance_power": objective.power}
    return {"objective": {0: "regression", 2: "binary"}.get(objective.n_classes, "multiclass")}


def parse_trees(text: str, outputs: int) -> list[packed.Tree]:
    """Parse the output of a booster's `model_to_string`.

    LightGBM numbers internal nodes from 0, and writes leaf i as ~i.
    """

    def read_field(name: str) -> list[str]:
        return [part[: part.index("\n")] for part in text.split(f"\n{name}=")[1:]]

    def read_numbers(name: str) -> Array:
        return np.fromstring(" ".join(read_field(name)).strip(), sep=" ")

    inner_counts = read_numbers("num_leaves").astype(int) - 1
    ends = (2 * inner_counts + 1).cumsum()
    is_inner = np.tile([True, False], len(ends)).repeat(
        np.column_stack([inner_counts, inner_counts + 1]).ravel()
    )
    feature, threshold, values = np.zeros((3, len(is_inner)))
    feature[is_inner], threshold[is_inner] = map(read_numbers, ("split_feature", "threshold"))
    values[~is_inner] = read_numbers("leaf_value")
    left, right = np.full((2, len(is_inner)), -1)
    for children, name in ((left, "left_child"), (right, "right_child")):
        side = read_numbers(name)
        children[is_inner] = np.where(side < 0, inner_counts.repeat(inner_counts) - side - 1, side)
    nodes = starmap(slice, pairwise([0, *ends]))
    return [
        packed.Tree(feature[x], threshold[x], left[x], right[x], values[x, None], i % outputs)
        for i, x in enumerate(nodes)
    ]


LEARNER = LightGBM()
