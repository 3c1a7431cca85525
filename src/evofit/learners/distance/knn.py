"""k-nearest neighbors."""

from typing import Any

import numpy as np

from evofit.learners import cost_model, portfolio
from evofit.learners.base import Fold, FoldShape, Learner, Predictor, State
from evofit.learners.distance import distances
from evofit.objectives.losses import Pinball
from evofit.onnx_export import Tensor, make_constant
from evofit.space import Choice, Int, Params
from evofit.utils.arrays import Array
from evofit.utils.serialization import check_arrays, check_integrity

_DISTANCE_OFFSET = 1e-3  # added to each squared distance
_QUANTILE_TOLERANCE = 1e-5  # votes can sum to exactly the quantile


class NearestNeighbors(Learner):
    name = "knn"
    libraries = (f"{__package__}._loops",)
    needs_scaling = True
    min_row_fraction = 0.6
    get_portfolio = staticmethod(portfolio.make_knn_portfolio)
    estimate_min_seconds = staticmethod(cost_model.estimate_knn_seconds)

    def get_search_space(self, shape: FoldShape) -> dict[str, Any]:
        return {"neighbours": Int(1, 64, log=True), "by_distance": Choice([False, True])}

    def fit(self, params: Params, fold: Fold) -> State:
        state = {
            "rows": fold.X,
            "targets": fold.targets.astype(np.float32),
            "weights": fold.weights.astype(np.float32),
            "neighbours": min(params["neighbours"], len(fold.X)),
            "by_distance": params["by_distance"],
            "quantile": fold.objective.quantile if isinstance(fold.objective, Pinball) else None,
            "positive": fold.objective.link != "identity",
        }
        return self.report_final_state(state, fold)

    def make_predictor(self, state: State) -> Predictor:
        from evofit.learners.distance._loops import select_nearest

        k, targets = state["neighbours"], state["targets"]
        check_arrays(state, rows="floating n width", targets="floating n k", weights="floating n")
        check_integrity(1 <= k <= len(targets), f"k={k} is not between 1 and the row count")
        prior, prior_weight = targets.mean(axis=0), _compute_prior_weight(state)
        dtype = np.float64 if state.get("exact", True) else np.float32
        compute_distances = distances.make_squared_distance_function(state["rows"].astype(dtype))

        def predict(X: Array) -> Array:
            # Rounding last keeps equal distances equal, so ties go to the earlier row.
            squares = (compute_distances(X) + _DISTANCE_OFFSET).astype(np.float32)
            nearest = np.empty((len(X), k), np.intp)
            select_nearest(squares, nearest)
            votes = state["weights"][nearest]
            if state["by_distance"]:
                votes = votes / np.sqrt(np.take_along_axis(squares, nearest, axis=1))
            votes = votes / votes.sum(axis=1, keepdims=True)
            if state["quantile"] is not None:
                return _compute_weighted_quantiles(targets[nearest, 0], votes, state["quantile"])
            mean = np.einsum("ik,iko->io", votes, targets[nearest])
            return np.asarray((1 - prior_weight) * mean + prior_weight * prior)

        return lambda X: distances.apply_in_blocks(predict, X, len(targets))

    def export(self, state: State, X: Tensor) -> Tensor:
        k, prior_weight = state["neighbours"], _compute_prior_weight(state)
        squares = distances.export_squared_distances(X, state["rows"], np.float64)
        squares, nearest = (squares + _DISTANCE_OFFSET).astype(np.float32).select_smallest(k)
        votes = make_constant(state["weights"]).take(nearest, axis=0)
        votes = votes / squares.sqrt() if state["by_distance"] else votes
        votes = votes / votes.sum(1, keepdims=True)
        targets = make_constant(state["targets"]).take(nearest, axis=0)
        if state["quantile"] is not None:
            values, order = targets.reshape(0, -1).select_smallest(k)
            cumulative = votes.take_along_axis(order, axis=1).apply("CumSum", 1)
            ranks = (cumulative < state["quantile"] - _QUANTILE_TOLERANCE).sum(1, keepdims=True)
            return values.take_along_axis(ranks.minimum(k - 1).astype(np.int64), 1)
        prior = make_constant(prior_weight * state["targets"].mean(axis=0))
        return (1 - prior_weight) * (votes.expand_dims(1) @ targets).reshape(0, -1) + prior


def _compute_prior_weight(state: State) -> float:
    """Return the prior's weight, which keeps every probability or rate above 0."""
    return float(0.3 / state["neighbours"] * state["positive"])


def _compute_weighted_quantiles(values: Array, weights: Array, quantile: float) -> Array:
    order = values.argsort(axis=1)
    below = np.take_along_axis(weights, order, 1).cumsum(1)[:, :-1] < quantile - _QUANTILE_TOLERANCE
    chosen = np.take_along_axis(order, below.sum(axis=1, keepdims=True), 1)
    return np.take_along_axis(values, chosen, 1)


LEARNER = NearestNeighbors()
