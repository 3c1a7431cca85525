"""XGBoost."""

import json
from typing import Any

import numpy as np

from evofit.learners import cost_model, portfolio
from evofit.learners.base import Fold, FoldShape, State
from evofit.learners.trees import packed
from evofit.learners.trees.boosting import EVALUATION_PERIOD, Booster
from evofit.objectives.losses import Objective, Pinball, Tweedie
from evofit.space import Float, Int, Params


class XGBoost(Booster):
    name = "xgboost"
    libraries = ("xgboost",)
    is_optional = True
    startup_seconds = 1.0
    get_portfolio = staticmethod(portfolio.make_xgboost_portfolio)
    estimate_round_seconds = staticmethod(cost_model.estimate_xgboost_round_seconds)

    def get_search_space(self, shape: FoldShape) -> dict[str, Any]:
        return {
            "learning_rate": Float(0.01, 0.3, log=True),
            "max_depth": Int(2, 10),
            "min_child_weight": Float(0.1, 20, log=True),
            "colsample_bynode": Float(0.15, 1.0),
            "subsample": Float(0.5, 1.0),
            "reg_lambda": Float(0.1, 20, log=True),
        }

    def supports_constraints(self, objective: Objective) -> bool:
        return not isinstance(objective, Pinball)  # quantiles replace the constrained leaf values

    def fit(self, params: Params, fold: Fold) -> State:
        import xgboost

        rate, rounds, stopping_rounds = self.compute_schedule(params, fold)
        classes, outputs = fold.shape.n_classes, fold.shape.output_count
        settings = {name: params[name] for name in self.get_search_space(fold.shape)} | {
            **_get_loss_settings(fold.objective),
            "learning_rate": rate,
            "max_bin": 64 if fold.X.shape[1] > 300 else 256,
            "nthread": 1,
            "seed": fold.draw_seed(),
            "verbosity": 0,
        }
        if fold.monotonic_signs:
            settings["monotone_constraints"] = tuple(fold.list_monotonic_signs())
        # The baseline is passed as a margin: the meaning of `base_score` varies by version.
        base = fold.objective.apply_link(fold.baseline)
        base = base[1:] - base[0] if classes == 2 else base
        margins = [np.tile(base, (len(X), 1)) for X in (fold.X, fold.X_valid)]
        options = {"weight": fold.weights, "max_bin": settings["max_bin"], "nthread": 1}
        train = xgboost.QuantileDMatrix(fold.X, fold.y, base_margin=margins[0], **options)
        valid = xgboost.DMatrix(fold.X_valid, fold.y_valid, base_margin=margins[1], nthread=1)
        booster = xgboost.Booster(settings, [train, valid])
        for step in range(1, rounds + 1):
            booster.update(train, step)
            if step % EVALUATION_PERIOD == 0:
                sums = booster.predict(valid, output_margin=True).reshape(-1, outputs)
                predicted = fold.objective.apply_inverse_link(sums)
                fold.early_stopping.report_step(step, predicted, stopping_rounds)
                if fold.early_stopping.should_stop or fold.is_past_deadline:
                    break
        stored = json.loads(booster[: fold.early_stopping.best_step].save_raw("json"))
        model = stored["learner"]["gradient_booster"]["model"]
        parsed = list(map(_parse_tree, model["trees"], model["tree_info"], strict=False))
        trees = packed.pack_trees(parsed, base, fold.X.shape[1])
        return {"trees": trees, "link": fold.objective.link}


def _get_loss_settings(objective: Objective) -> dict[str, Any]:
    if isinstance(objective, Pinball):
        return {"objective": "reg:quantileerror", "quantile_alpha": objective.quantile}
    if isinstance(objective, Tweedie):
        if objective.power == 2:
            return {"objective": "reg:gamma"}
        return {"objective": "reg:tweedie", "tweedie_variance_power": objective.power}
    if objective.n_classes > 2:
        return {"objective": "multi:softprob", "num_class": objective.n_classes}
    return {"objective": "binary:logistic" if objective.n_classes else "reg:squarederror"}


def _parse_tree(tree: dict[str, Any], output: int) -> packed.Tree:
    """XGBoost goes left if feature < condition, and stores leaf values as conditions."""
    conditions = np.array(tree["split_conditions"], np.float32)
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    feature, threshold = np.array(tree["split_indices"]), np.nextafter(conditions, -np.inf)
    return packed.Tree(feature, threshold, left, right, conditions[:, None], output)


LEARNER = XGBoost()
