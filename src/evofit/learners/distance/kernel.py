"""Kernel ridge regression with metric learning.

It is a recursive feature machine (Radhakrishnan et al., 2024): fit, rescale the inputs by the
average gradient outer product of the fit, and repeat.
"""

from functools import partial
from typing import Any

import numpy as np

from evofit.learners import cost_model, portfolio
from evofit.learners.base import Fold, FoldShape, Learner, Predictor, State
from evofit.learners.distance import distances
from evofit.objectives.links import INVERSE_LINKS, export_inverse_link
from evofit.objectives.losses import Pinball, Regression
from evofit.onnx_export import Tensor
from evofit.space import Choice, Float, Int, Params
from evofit.utils.arrays import Array, sample_indices

LOGIT_SCALE = 5  # an initial value: each candidate's temperature is fitted afterwards
_RIDGES = 10.0 ** np.arange(-4, 1.1, 0.5)
_MAX_AMPLIFICATION = 300  # float32 then changes a prediction by about 1e-4 standard deviations
_MARGIN = 2e-6  # exceeds that rounding error, which the kernel's cusp at 0 would amplify


class KernelRidge(Learner):
    name = "kernel"
    libraries = ("scipy.linalg",)
    startup_seconds = 0.5
    needs_scaling = True
    min_row_fraction = 0.3
    get_portfolio = staticmethod(portfolio.make_kernel_portfolio)
    estimate_min_seconds = staticmethod(cost_model.estimate_kernel_seconds)

    def import_libraries(self) -> None:
        super().import_libraries()
        _apply_matern(np.zeros(1, np.float32), 0.5)  # to compile it

    def get_search_space(self, shape: FoldShape) -> dict[str, Any]:
        return {
            "smoothness": Choice([0.5, 1.5], ordered=True),
            "bandwidth": Float(0.3, 8, log=True),
            "ridge": Float(0.1, 10, log=True),
            "metric": Choice(["diagonal", "full"]),
            "stretch": Float(0.15, 0.5),
            "rounds": Int(1, 5),
        }

    def fit(self, params: Params, fold: Fold) -> State:
        full = params["metric"] == "full" and fold.X.shape[1] <= 300
        smoothness = params["smoothness"]
        objective, response, weights = fold.objective, fold.targets, fold.weights
        if isinstance(objective, Regression):
            response, factors = objective.compute_irls_step(fold.y, None)
            response, weights = response[:, None], weights * factors
        intercept = np.average(response, 0, weights).astype(np.float32)
        center = fold.X.mean(axis=0)
        X, y = fold.X - center, (response - intercept).astype(np.float32)
        metric = np.ones(X.shape[1], np.float32)
        sample_size = min(cost_model.MAX_KERNEL_METRIC_ROWS, 1 + len(X) * 3 // 4)
        for step in range(params["rounds"] + 1):
            last = step == params["rounds"] or fold.is_past_deadline
            # A new sample in each round keeps the metric from overfitting.
            rows = sample_indices(len(X), len(X) if last else sample_size, fold.rng)
            scale = np.sqrt(2 * _apply_metric(X[rows], metric).var(axis=0).sum()) + 1e-12
            metric = metric / np.float32(scale * params["bandwidth"])
            points = _apply_metric(X[rows], metric)
            probe = sample_indices(len(rows), 300, fold.rng)
            ridge = params["ridge"] * _select_ridge(points[probe], y[rows][probe], smoothness)
            alpha = _solve_dual(points, y[rows], ridge / weights[rows], smoothness)
            if last:
                break
            gradients = _compute_gradients(points[probe], points, alpha, smoothness)
            gradients = _apply_metric(gradients, metric.T)
            metric = _compute_metric(gradients, params["stretch"], full)
        for _ in range(min(objective.irls_iterations, cost_model.MAX_KERNEL_SOLVES) - 1):
            assert isinstance(objective, Regression)
            # At the solution, the residuals are the coefficients times the ridges.
            scores = (intercept + y)[:, 0] - alpha[:, 0] * ridge / weights
            if isinstance(objective, Pinball):  # IRLS alone moves the intercept slowly
                scores += objective.compute_baseline(fold.y - scores, fold.weights)
            response, factors = objective.compute_irls_step(fold.y, scores)
            weights = fold.weights * factors
            intercept = np.average(response[:, None], 0, weights).astype(np.float32)
            y = (response[:, None] - intercept).astype(np.float32)
            alpha = _solve_dual(points, y, ridge / weights, smoothness)
        state = {"smoothness": smoothness, "link": objective.link, "centre": center}
        state |= {"level": intercept, "stretch": metric, "points": points, "alpha": alpha}
        return self.report_final_state(state, fold)

    def make_predictor(self, state: State) -> Predictor:
        exact = state.get("exact", True)
        precision = _select_dtype(state) if exact else np.float32
        points, alpha = (state[key].astype(precision) for key in ("points", "alpha"))
        compute_distances = distances.make_squared_distance_function(points, _MARGIN * exact)

        def predict_block(X: Array) -> Array:
            return np.asarray(_apply_matern(compute_distances(X), state["smoothness"]) @ alpha)

        def predict(X: Array) -> Array:
            queries = _apply_metric(X - state["centre"], state["stretch"])
            values = state["level"] + distances.apply_in_blocks(predict_block, queries, len(points))
            scale = LOGIT_SCALE if state["link"] == "logit" else 1
            return INVERSE_LINKS[state["link"]](scale * values)

        return predict

    def export(self, state: State, X: Tensor) -> Tensor:
        centered, metric, alpha = X - state["centre"], state["stretch"], state["alpha"]
        queries = centered * metric if metric.ndim == 1 else centered @ metric
        dtype = _select_dtype(state)
        r = distances.export_squared_distances(queries, state["points"], dtype, _MARGIN).sqrt()
        similarity = (-r).exp() * (1 + r) if state["smoothness"] > 1 else (-r).exp()
        scale = LOGIT_SCALE if state["link"] == "logit" else 1
        scores = (similarity @ alpha + state["level"]) * scale
        return export_inverse_link(state["link"], scores, alpha.shape[1])


def _select_dtype(state: State) -> type:
    """Use float64 where large coefficients cancel, and amplify the rounding of distances."""
    lengths = np.einsum("ij,ij->i", state["points"], state["points"])
    amplification = np.linalg.norm(state["alpha"]) * (1 + lengths.mean())
    return np.float32 if amplification < _MAX_AMPLIFICATION else np.float64


def _apply_metric(X: Array, metric: Array) -> Array:
    return np.asarray(X * metric if metric.ndim == 1 else X @ metric)


def _compute_kernel(X: Array, points: Array, smoothness: float) -> Array:
    return _apply_matern(distances.compute_squared_distances(X, points), smoothness)


def _apply_matern(squares: Array, smoothness: float) -> Array:
    from evofit.learners.distance._loops import apply_matern

    apply_matern(squares.reshape(-1), np.float32(smoothness > 1))
    return squares


def _select_ridge(points: Array, y: Array, smoothness: float) -> float:
    """Return the ridge penalty with the lowest leave-one-out error."""
    values, vectors = np.linalg.eigh(_compute_kernel(points, points, smoothness))
    inverse = 1 / (np.maximum(values, 0) + _RIDGES[:, None])
    numerators = vectors @ (inverse[:, :, None] * (vectors.T @ y))
    residuals = numerators / (inverse @ vectors.T**2)[:, :, None]
    return float(_RIDGES[(residuals**2).sum(axis=(1, 2)).argmin()])


def _solve_dual(points: Array, y: Array, ridges: Array, smoothness: float) -> Array:
    from scipy.linalg import lapack

    compute_rows = partial(_compute_kernel, points=points, smoothness=smoothness)
    # Rounding in float32 can make the matrix indefinite; a larger ridge corrects that.
    for extra in (0, 1e-3, 1e-2, 1e-1):
        gram = distances.apply_in_blocks(compute_rows, points, len(points))
        np.fill_diagonal(gram, 1 + ridges + extra)
        _, alpha, failed = lapack.sposv(gram.T, y, lower=True, overwrite_a=True)
        if not failed:
            return np.asarray(alpha)
    raise FloatingPointError("the kernel matrix is singular")


def _compute_gradients(queries: Array, points: Array, alpha: Array, smoothness: float) -> Array:
    """Return the fit's gradients at `queries`, of shape (rows × outputs, features)."""
    r = np.sqrt(distances.compute_squared_distances(queries, points))
    slopes = np.exp(-np.minimum(r, 25))
    if smoothness < 1:
        slopes = np.where(r > 2e-3, slopes / np.maximum(r, 2e-3), 0)  # the cusp at distance 0
    columns = alpha.T[:1] if alpha.shape[1] == 2 else alpha.T[:20]
    return np.vstack([(slopes * a) @ points - (slopes @ a)[:, None] * queries for a in columns])


def _compute_metric(gradients: Array, power: float, full: bool) -> Array:
    """Return a power of the average gradient outer product, or of its diagonal."""
    gradients = gradients.astype(float)
    if not full:
        values = (gradients**2).sum(axis=0) + 1e-300
        return np.asarray((values / values.max()) ** power, np.float32)
    values, vectors = np.linalg.eigh(gradients.T @ gradients)
    values = np.maximum(values, 1e-300)
    return np.asarray(vectors * (values / values.max() + 1e-12) ** power, np.float32)


LEARNER = KernelRidge()
