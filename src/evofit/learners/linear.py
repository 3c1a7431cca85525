"""A generalized linear model on the features and their hinge functions (a linear spline)."""

from typing import Any

import numpy as np

from evofit.learners import cost_model, portfolio
from evofit.learners.base import Fold, FoldShape, Learner, Predictor, State
from evofit.objectives.links import INVERSE_LINKS, export_inverse_link, softmax
from evofit.objectives.losses import Regression
from evofit.onnx_export import Tensor, hstack
from evofit.space import Float, Int, Params
from evofit.utils.arrays import Array


class Linear(Learner):
    """It needs only NumPy, so it is the fallback when no candidate finishes in time."""

    name = "linear"
    needs_scaling = True
    extrapolates = True
    min_row_fraction = 0.0
    get_portfolio = staticmethod(portfolio.make_linear_portfolio)
    estimate_min_seconds = staticmethod(cost_model.estimate_linear_seconds)

    def get_search_space(self, shape: FoldShape) -> dict[str, Any]:
        return {"penalty": Float(0.01, 300, log=True), "knots": Int(0, 8)}

    def fit(self, params: Params, fold: Fold) -> State:
        knots = compute_hinge_knots(fold.X[:, : fold.numeric_count], params["knots"])
        X = append_hinges(fold.X, knots)
        weights = fold.weights.astype(np.float32)[:, None]
        center = weights[:, 0] @ X / weights.sum()
        X = np.column_stack([X - center, np.ones(len(X), np.float32)])
        penalty = np.append(np.full(len(center), params["penalty"]), 1e-3)[:, None]
        if isinstance(fold.objective, Regression):
            solution = _solve_irls(X, fold, fold.objective, penalty)
        elif fold.shape.n_classes:
            solution = _solve_logistic(X, fold, penalty)
        else:  # several targets at once
            gram = _compute_gram(X, fold.weights) + np.diagflat(penalty)
            solution = np.linalg.solve(gram, X.T @ (weights * fold.targets))
        coefficients = solution[:-1].astype(np.float32)
        bias = solution[-1] - center @ coefficients
        state = {"knots": knots, "slopes": coefficients, "bias": bias, "link": fold.objective.link}
        return self.report_final_state(state, fold)

    def make_predictor(self, state: State) -> Predictor:
        inverse_link, knots, bias = INVERSE_LINKS[state["link"]], state["knots"], state["bias"]
        return lambda X: inverse_link(append_hinges(X, knots) @ state["slopes"] + bias)

    def export(self, state: State, X: Tensor) -> Tensor:
        knots, coefficients = state["knots"], state["slopes"]
        if knots.size:
            repeated = X.take(np.tile(np.arange(knots.shape[1]), len(knots)), axis=1)
            X = hstack([X, (repeated - knots.ravel()).apply("Relu")])
        scores = X @ coefficients + state["bias"].astype(np.float32)
        return export_inverse_link(state["link"], scores, coefficients.shape[1])


def compute_hinge_knots(X: Array, knot_count: int) -> Array:
    """Return evenly spaced quantiles of each column, of shape (knots, columns)."""
    count = min(knot_count, cost_model.MAX_HINGES // max(X.shape[1], 1))
    sample, quantiles = X[:: max(1, len(X) // 5000)], np.arange(1, count + 1) / (count + 1)
    return np.asarray(np.quantile(sample, quantiles, axis=0), np.float32)


def append_hinges(X: Array, knots: Array) -> Array:
    return np.hstack([X, *(np.maximum(X[:, : len(row)] - row, 0) for row in knots)])


def _compute_gram(X: Array, weights: Array) -> Array:
    gram = (X.T @ (X * weights.astype(np.float32)[:, None])).astype(float)
    return np.asarray(gram + 2e-5 * np.diag(np.diag(gram)))  # exceeds float32's rounding error


def _solve_irls(X: Array, fold: Fold, objective: Regression, penalty: Array) -> Array:
    scores = None
    for i in range(objective.irls_iterations):
        response, factors = objective.compute_irls_step(fold.y, scores)
        weights = fold.weights * factors
        moments = X.T @ (weights * response).astype(np.float32)
        solution = np.linalg.solve(_compute_gram(X, weights) + np.diagflat(penalty), moments)
        previous, scores = scores, X @ solution.astype(np.float32)
        if i and (np.abs(scores - previous).mean() < 1e-3 or fold.is_past_deadline):
            break
    return solution[:, None]


def _solve_logistic(X: Array, fold: Fold, penalty: Array) -> Array:
    """Run Nesterov iterations under Böhning's Hessian bound, which needs no line search."""
    inverse = np.linalg.inv(_compute_gram(X, fold.weights) / 2 + np.diagflat(penalty))
    weights = fold.weights.astype(np.float32)[:, None]
    solution = lookahead = np.zeros((X.shape[1], fold.shape.n_classes))
    momentum = 0
    for _ in range(200):
        errors = softmax(X @ lookahead.astype(np.float32)) - fold.targets
        gradient = X.T @ (weights * errors) + penalty * lookahead
        step = inverse @ gradient
        previous, solution = solution, lookahead - step
        momentum = 0 if (gradient * (solution - previous)).sum() > 0 else momentum + 1
        lookahead = solution + momentum / (momentum + 3) * (solution - previous)
        if (gradient * step).sum() < 1e-6 * len(X) or fold.is_past_deadline:
            break
    return solution


LEARNER = Linear()
