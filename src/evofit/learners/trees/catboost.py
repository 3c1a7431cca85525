"""CatBoost. Its symmetric trees have an array format of their own."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from evofit.learners import cost_model, portfolio
from evofit.learners.base import Fold, FoldShape, Predictor, State
from evofit.learners.trees.boosting import EVALUATION_PERIOD, Booster
from evofit.objectives.links import INVERSE_LINKS, export_inverse_link
from evofit.objectives.losses import Objective, Pinball, Tweedie
from evofit.onnx_export import Tensor, make_constant
from evofit.space import Float, Int, Params
from evofit.tables.limits import MAX_CLASSES
from evofit.utils.arrays import Array
from evofit.utils.serialization import check_integrity


class CatBoost(Booster):
    name = "catboost"
    libraries = ("catboost",)
    is_optional = True
    startup_seconds = 4.0
    min_row_fraction = 0.5
    get_portfolio = staticmethod(portfolio.make_catboost_portfolio)
    estimate_round_seconds = staticmethod(cost_model.estimate_catboost_round_seconds)

    def get_search_space(self, shape: FoldShape) -> dict[str, Any]:
        return {
            "learning_rate": Float(0.02, 0.15, log=True),
            "depth": Int(3, 8),
            "l2_leaf_reg": Float(0.5, 20, log=True),
            "random_strength": Float(0.1, 4, log=True),
            "rsm": Float(0.2, 1.0),
        }

    def fit(self, params: Params, fold: Fold) -> State:
        import catboost

        from evofit.learners.trees._catboost_format import read_cbm

        rate, rounds, stopping_rounds = self.compute_schedule(params, fold)
        classes, stopping, link = fold.shape.n_classes, fold.early_stopping, fold.objective.link
        settings = {name: params[name] for name in self.get_search_space(fold.shape)} | {
            "loss_function": _get_loss_name(fold.objective),
            "eval_metric": "BrierScore" if classes == 2 else _get_loss_name(fold.objective),
            "learning_rate": rate,
            "iterations": rounds,
            "border_count": 64 if len(fold.X) < 3000 or fold.X.shape[1] > 300 else 254,
            "leaf_estimation_iterations": 1,
            "boosting_type": "Plain",
            "bootstrap_type": "Bernoulli",
            "subsample": 0.8 if len(fold.X) > 100 else 1.0,
            "use_best_model": False,
            "metric_period": EVALUATION_PERIOD,  # the callback receives the whole history
            "allow_const_label": True,
            "thread_count": 1,
            "random_seed": fold.draw_seed(),
            "allow_writing_files": False,
            "logging_level": "Silent",
        }
        present = np.unique(fold.y) if classes else None
        is_seen = np.isin(fold.y_valid, present) if present is not None else True
        halves = [is_seen & (stopping.roles == half) for half in (0, 1)]
        model = catboost.CatBoost(settings).fit(
            catboost.Pool(fold.X, fold.y, weight=fold.weights, thread_count=1),
            eval_set=[(fold.X_valid[rows], fold.y_valid[rows]) for rows in halves if rows.any()],
            callbacks=[_StoppingCallback(fold, stopping_rounds // EVALUATION_PERIOD + 3)],
        )
        stages = model.staged_predict(fold.X_valid, eval_period=EVALUATION_PERIOD, thread_count=1)
        for i, sums in enumerate(stages, 1):
            predicted = _convert_scores(sums, link, classes, present)
            step = min(i * EVALUATION_PERIOD, model.tree_count_)
            stopping.report_step(step, predicted, stopping_rounds)
            if stopping.should_stop:
                break
        model.shrink(stopping.best_step)
        with tempfile.TemporaryDirectory() as directory:
            model.save_model(path := str(Path(directory, "model.cbm")))
            trees = read_cbm(Path(path).read_bytes())
        return {"trees": trees, "link": link, "classes": classes, "present": present}

    def make_predictor(self, state: State) -> Predictor:
        from evofit.learners.trees._catboost_format import make_oblivious_predictor

        sums = make_oblivious_predictor(state["trees"])
        check_integrity(state["classes"] <= MAX_CLASSES, f"it has over {MAX_CLASSES} classes")
        return lambda X: _convert_scores(sums(X), state["link"], state["classes"], state["present"])

    def export(self, state: State, X: Tensor) -> Tensor:
        from evofit.learners.trees._catboost_format import export_oblivious_trees

        sums, outputs = export_oblivious_trees(state["trees"], X), len(state["trees"]["bias"])
        predicted = export_inverse_link(state["link"], sums, outputs)
        if state["classes"] <= 2:
            return predicted
        return predicted @ make_constant(np.eye(state["classes"])[state["present"]], np.float32)


def _get_loss_name(objective: Objective) -> str:
    if isinstance(objective, Pinball):
        return f"Quantile:alpha={objective.quantile}"
    if isinstance(objective, Tweedie):  # CatBoost has no gamma deviance, and needs a power below 2
        power = min(objective.power, 1.99)
        return "Poisson" if power == 1 else f"Tweedie:variance_power={power}"
    return {0: "RMSE", 2: "Logloss"}.get(objective.n_classes, "MultiClass")


def _convert_scores(sums: Array, link: str, classes: int, present: Array | None) -> Array:
    """CatBoost has outputs only for the classes `present` in its training rows."""
    predicted = INVERSE_LINKS[link](sums.reshape(len(sums), -1))
    if classes <= 2:
        return predicted
    probabilities = np.zeros((len(sums), classes))
    probabilities[:, present] = predicted
    return probabilities


class _StoppingCallback:
    """Stops training at the deadline, or when both validation halves have stalled."""

    def __init__(self, fold: Fold, max_stalled_checks: int) -> None:
        self._fold, self._max_stalled_checks = fold, max_stalled_checks

    def after_iteration(self, info: Any) -> bool:
        if info.iteration % EVALUATION_PERIOD:
            return True
        curves = [c for name, x in info.metrics.items() if name != "learn" for c in x.values()]
        improving = any(len(c) - np.argmin(c) < self._max_stalled_checks for c in curves)
        fixed_step = self._fold.early_stopping.fixed_step
        should_continue = improving if fixed_step is None else info.iteration < fixed_step
        return should_continue and not self._fold.is_past_deadline


LEARNER = CatBoost()
