"""A linear model on all n-grams, all category levels and the numeric features."""

from typing import Any

import numpy as np

from evofit.features.generator import IndexedMatrix
from evofit.features.text.ridge import RidgeSolver
from evofit.learners import cost_model, portfolio
from evofit.learners.base import Fold, FoldShape, Learner, Predictor, SparseRows, State
from evofit.learners.linear import append_hinges, compute_hinge_knots
from evofit.objectives.links import INVERSE_LINKS
from evofit.objectives.losses import Regression
from evofit.space import Float, Params
from evofit.utils.arrays import Array

_NEWTON_STEPS, _ITERATIONS_PER_STEP = 5, 8
_KNOT_COUNT = 4


class SparseLinear(Learner):
    name = "sparse_linear"
    libraries = ("scipy.sparse",)
    input_kind = "sparse"
    needs_scaling = True
    extrapolates = True
    get_portfolio = staticmethod(portfolio.make_sparse_linear_portfolio)
    estimate_min_seconds = staticmethod(cost_model.estimate_sparse_linear_seconds)

    def is_applicable(self, shape: FoldShape) -> bool:
        return shape.ngram_count > 0

    def get_search_space(self, shape: FoldShape) -> dict[str, Any]:
        return {
            "penalty": Float(0.02, 5, log=True),
            "key_penalty": Float(0.3, 30, log=True),
            "focus": Float(0, 1),
        }

    def fit(self, params: Params, fold: Fold) -> State:
        keys = np.flatnonzero([field.level_count for field in fold.fields])
        state: State = {
            "knots": compute_hinge_knots(fold.X.numeric[:, : fold.numeric_count], _KNOT_COUNT),
            "keys": keys,
            "levels": [fold.fields[j].level_count for j in keys],
            "link": fold.objective.link,
        }
        texts, blocks = fold.X.rows.text_matrices, _make_blocks(fold.X, state)
        penalties = [1.0, *[params["key_penalty"]] * len(keys)]
        relevances = [_compute_ngram_relevance(text, fold) for text in texts]
        penalties += [params["penalty"] / x ** params["focus"] for x in relevances]
        ridge = RidgeSolver(blocks, penalties, fold.shape.output_count)
        rounds = _NEWTON_STEPS if fold.shape.n_classes else fold.objective.irls_iterations
        for step in range(min(rounds, 2 * _NEWTON_STEPS)):
            response, factors = _compute_newton_step(fold, ridge.predictions if step else None)
            steps = cost_model.SPARSE_SOLVER_ITERATIONS if rounds == 1 else _ITERATIONS_PER_STEP
            ridge.solve(response, fold.weights[:, None] * factors, steps, precondition=True)
            if fold.is_past_deadline:
                break
        return self.report_final_state(state | {"slopes": ridge.coefficients}, fold)

    def make_predictor(self, state: State) -> Predictor:
        dense, *slopes = state["slopes"]
        keys = list(zip(state["keys"], slopes, strict=False))

        def predict(X: SparseRows) -> Array:
            scores = _make_dense_features(X, state) @ dense
            for j, effects in keys:
                scores += effects[X.rows.values[:, j].astype(np.intp)]
            for block, effects in zip(X.rows.text_matrices, slopes[len(keys) :], strict=True):
                scores += block.multiply(effects)
            if state["link"] == "logit" and scores.shape[1] > 1:  # one-vs-rest
                scores = -np.logaddexp(0, -scores)
            return INVERSE_LINKS[state["link"]](scores)

        return predict


def _make_dense_features(X: SparseRows, state: State) -> Array:
    """Include an intercept column so large that its penalty is negligible."""
    intercept = np.full((len(X.numeric), 1), 10, np.float32)
    return np.hstack([intercept, append_hinges(X.numeric, state["knots"])])


def _make_blocks(X: SparseRows, state: State) -> list[IndexedMatrix]:
    from scipy import sparse

    blocks = [IndexedMatrix(_make_dense_features(X, state), np.arange(len(X.numeric)))]
    for j, levels in zip(state["keys"], state["levels"], strict=True):
        identity = sparse.eye_array(levels, dtype=np.float32, format="csr")
        blocks.append(IndexedMatrix(identity, X.rows.values[:, j].astype(np.intp)))
    return [*blocks, *X.rows.text_matrices]


def _compute_ngram_relevance(block: IndexedMatrix, fold: Fold) -> Array:
    """Return the deviation of the target's mean where each n-gram occurs, of shape (n-grams, 1).

    Predictive n-grams get a lower penalty, as in NBSVM (Wang and Manning, 2012).
    """
    if isinstance(block.matrix, np.ndarray):
        return np.ones((1, 1))
    present = block.matrix.copy()
    present.data[:] = 1
    centered = fold.targets - fold.targets.mean(axis=0)
    sums = present.T @ block.sum_by_row(np.insert(centered, 0, 1, axis=1))
    size = np.linalg.norm(sums[:, 1:], axis=1, keepdims=True) / (sums[:, :1] + 2)
    return np.asarray((size / (size.mean() + 1e-12) + 0.1) ** 2)


def _compute_newton_step(fold: Fold, scores: Array | None) -> tuple[Array, Array]:
    """Return the response and the weights of the next Newton step, each (rows, outputs)."""
    if isinstance(fold.objective, Regression):
        column = None if scores is None else scores[:, 0]
        response, factors = fold.objective.compute_irls_step(fold.y, column)
        return response[:, None], factors[:, None]
    targets = fold.targets[:, -fold.shape.output_count :]
    scores = np.zeros_like(targets) if scores is None else scores
    probabilities = 1 / (1 + np.exp(-np.clip(scores, -30, 30)))
    hessian = probabilities * (1 - probabilities) + 1e-3
    return scores + (targets - probabilities) / hessian, hessian


LEARNER = SparseLinear()
