"""The additive learner: a boosted generalized additive model with pairwise interactions."""

from typing import Any

import numpy as np

from evofit.learners import cost_model, portfolio
from evofit.learners.additive.terms import export_terms, make_term_predictor, pack_terms
from evofit.learners.base import Fold, FoldShape, Learner, Predictor, State
from evofit.objectives.losses import Objective
from evofit.onnx_export import Tensor
from evofit.space import Choice, Float, Int, Params

MAX_PAIRS = 20
_PAIR_ROUNDS = (10, 20, 40, 80)  # fixed, because validation labels must not influence training
_EVALUATION_PERIOD, _MAX_ROUNDS = 5, 3000


class Additive(Learner):
    name = "additive"
    libraries = (f"{__package__}._boosting",)
    is_default = False
    input_kind = "binned"
    get_portfolio = staticmethod(portfolio.make_additive_portfolio)

    def get_search_space(self, shape: FoldShape) -> dict[str, Any]:
        return {
            "learning_rate": Float(0.1, 0.8, log=True),
            "greediness": Choice([0, 1, 2, 4, 8], ordered=True),
            "sparsity": Float(0.0, 2.0),
            "l2": Float(1, 100, log=True),
            "category_l2": Float(0.03, 3, log=True),
            "pairs": Int(0, MAX_PAIRS),
            "pair_greediness": Choice([0, 1, 2, 4, 8], ordered=True),
            "pair_weight": Float(0.1, 2, log=True),
        }

    def estimate_min_seconds(self, params: Params, shape: FoldShape) -> float:
        return 100 * cost_model.estimate_additive_round_seconds(params, shape)

    def supports_constraints(self, objective: Objective) -> bool:
        return True

    def fit(self, params: Params, fold: Fold) -> State:
        from evofit.learners.additive._boosting import AdditiveBooster

        booster, stopping = AdditiveBooster(params, fold), fold.early_stopping
        best = booster.layout, booster.tables, booster.intercept
        round_seconds = cost_model.estimate_additive_round_seconds(params, fold.shape)
        round_count = int(np.clip(1.5 * fold.planned_seconds / round_seconds, 50, _MAX_ROUNDS))
        batches = np.array_split(np.arange(params["pairs"]), len(_PAIR_ROUNDS))
        pair_counts = dict(zip(_PAIR_ROUNDS, map(len, batches), strict=True))
        for step in range(round_count + 1):
            if step and fold.numeric_count:
                booster.run_round()
            if step % _EVALUATION_PERIOD == 0:
                if stopping.report_step(step, booster.predict_validation_rows(), 40 + step // 5):
                    best = booster.layout, booster.tables, booster.intercept
                if stopping.should_stop or (step and fold.is_past_deadline):
                    break
            if pair_counts.get(step) and fold.numeric_count:
                booster.add_pairs(pair_counts[step])
        layout, tables, intercept = best
        terms = layout.split_tables(tables)
        for j, sign in fold.monotonic_signs.items():
            # Steps of the size of rounding errors are removed: a link could turn them around.
            steps = np.maximum.accumulate(sign * terms[j].table[1:].round(7))
            terms[j].table[1:] = sign * steps
        return pack_terms(terms, intercept, fold.objective.link)

    def make_predictor(self, state: State) -> Predictor:
        return make_term_predictor(state)

    def export(self, state: State, X: Tensor) -> Tensor:
        return export_terms(state, X)


LEARNER = Additive()
