"""Models from features to quantiles of the centred and scaled target. A state is plain data."""

import time
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from evofit.learners.neural._network import Network, Trainer
from evofit.learners.trees import packed
from evofit.learners.trees.lightgbm import parse_trees
from evofit.space import Params
from evofit.utils.arrays import Array, Rng

type State = dict[str, Any]

LEVELS = np.array([0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
MEDIAN_INDEX, DECILES = 6, slice(2, -2)
_RESIDUAL_FLOOR = 0.2  # below this, in local scales, the linear model's loss is quadratic


class Samples(NamedTuple):
    """Training rows. `X` is (features, rows); the other arrays are (rows,).

    Attributes:
        is_linear: per feature, whether the linear model uses it.
        distinct_count: the observations among `y`. Each recurs with several origins.
    """

    X: Array
    y: Array
    weights: Array
    steps: Array
    is_linear: Array
    distinct_count: int

    @property
    def repeat_count(self) -> float:
        return len(self.y) / self.distinct_count


def compute_step_groups(steps: Array) -> Array:
    """Return the group of each step: 1, 2, 3 to 8, 9 to 22 and so on."""
    return np.asarray(np.ceil(np.log2(steps) / 1.5).astype(np.intp))


def fit_learner(params: Params, samples: Samples, horizon: int, rng: Rng, deadline: float) -> State:
    """Fit `params["learner"]`. Iterative learners finish by `deadline`, in `time.monotonic`."""
    name = params["learner"]
    if params.get("symmetric"):
        samples = _mirror_samples(samples, rng)
    if name == "mlp":
        return _fit_mlp(params, samples, rng, deadline)
    state: State = {}
    if name == "linear":
        state = _fit_linear(params, samples, horizon)
    elif name == "lightgbm":
        state = _fit_lightgbm(params, samples, rng, deadline)
    rows = slice(None, None, len(samples.y) // 30_000 + 1)
    steps = samples.steps[rows]
    residuals = samples.y[rows] - _predict_median(name, state, samples.X[:, rows], steps)
    return state | {"offsets": _fit_offsets(residuals, samples.weights[rows], steps, horizon)}


def _mirror_samples(samples: Samples, rng: Rng) -> Samples:
    """Negate the target and the signed features of half of the rows, in place.

    The model then cannot learn the direction in which the series happened to drift.
    """
    signs = rng.choice(np.array([-1, 1], float32), len(samples.y))
    samples.X[samples.is_linear] *= signs
    return samples._replace(y=samples.y * signs)


def predict_quantiles(name: str, state: State, X: Array, steps: Array) -> Array:
    """Return the quantiles at `LEVELS`, shape (rows, levels), from `X` (features, rows)."""
    if name != "mlp":
        medians = _predict_median(name, state, X, steps)
        return np.asarray(medians[:, None] + state["offsets"][steps - 1])
    network = Network(state["sizes"], 0, state["weights"])
    quantiles = np.empty((X.shape[1], len(LEVELS)), float32)
    for start in range(0, len(quantiles), 1024):
        inputs = (np.arcsinh(X[:, start : start + 1024]) - state["center"]) / state["scale"]
        quantiles[start : start + 1024] = network.forward(inputs.T)
    quantiles.sort(axis=1)
    return quantiles


def _predict_median(name: str, state: State, X: Array, steps: Array) -> Array:
    if name == "linear":
        predictions = state["coefficients"] @ X + state["intercepts"]
        return np.asarray(predictions[compute_step_groups(steps), np.arange(len(steps))])
    if name == "lightgbm":
        return packed.make_tree_predictor(state["trees"])(np.ascontiguousarray(X.T))[:, 0]
    return np.zeros(len(steps), float32)


def _fit_offsets(residuals: Array, weights: Array, steps: Array, horizon: int) -> Array:
    """Return the residuals' quantiles about their median, shape (horizon, levels)."""
    order = np.argsort(steps, kind="stable")
    group_count = int(np.clip(len(steps) // 150, 1, min(steps.max(), 12)))
    centers, quantiles = [], []
    for rows in np.array_split(order, group_count):
        centers.append(steps[rows].mean())
        quantiles.append(
            np.quantile(residuals[rows], LEVELS, weights=weights[rows], method="inverted_cdf")
        )
    all_steps = np.arange(1, horizon + 1)
    offsets = np.column_stack([np.interp(all_steps, centers, row) for row in np.array(quantiles).T])
    # Beyond the steps that the history holds, errors are taken to grow like a random walk's.
    growth = np.sqrt(np.maximum(all_steps / steps.max(), 1))[:, None]
    return np.asarray((offsets - offsets[:, [MEDIAN_INDEX]]) * growth, float32)


def _fit_linear(params: Params, samples: Samples, horizon: int) -> State:
    """Fit a median regression for all steps, and a correction to it for each group of steps."""
    design = np.vstack([samples.X[samples.is_linear], np.ones(len(samples.y), float32)]).T
    penalty = params["l2"] * samples.repeat_count
    shared = _solve_median_regression(design, samples.y, samples.weights, penalty)
    residuals, groups = samples.y - design @ shared, compute_step_groups(samples.steps)
    solutions = np.tile(shared, (int(compute_step_groups(np.array(horizon))) + 1, 1))
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        group_penalty = max(params["l2"], penalty * len(rows) / len(groups))
        solutions[group] += _solve_median_regression(
            design[rows], residuals[rows], samples.weights[rows], group_penalty
        )
    coefficients = np.zeros((len(solutions), len(samples.X)), float32)
    coefficients[:, samples.is_linear] = solutions[:, :-1]
    return {"coefficients": coefficients, "intercepts": solutions[:, -1:].copy()}


def _solve_median_regression(design: Array, y: Array, weights: Array, penalty: float) -> Array:
    """Minimise the Huber loss plus an L2 penalty, by iteratively reweighted least squares."""
    solution = np.zeros(design.shape[1], float32)
    for _ in range(4):
        row_weights = weights / np.maximum(np.abs(y - design @ solution), _RESIDUAL_FLOOR)
        scaled = design * np.sqrt(row_weights)[:, None]
        gram = (scaled.T @ scaled).astype(float)
        # The relative term covers float32 rounding, where features are collinear.
        gram += np.diag(penalty + 1e-5 * gram.diagonal())
        solution = np.linalg.solve(gram, design.T @ (row_weights * y)).astype(float32)
    return solution


def _fit_lightgbm(params: Params, samples: Samples, rng: Rng, deadline: float) -> State:
    import lightgbm

    settings = {
        "objective": "huber",
        "alpha": 0.5,
        "learning_rate": 0.15,
        "num_leaves": params["num_leaves"],
        "min_data_in_leaf": int(max(20, 10 * samples.repeat_count)),
        "feature_fraction": 0.3,
        "max_bin": 63,
        "bin_construct_sample_cnt": 10_000,
        "boost_from_average": False,
        "feature_pre_filter": False,
        "use_missing": False,
        "force_col_wise": True,
        "num_threads": 1,
        "seed": int(rng.integers(2**31 - 1)),
        "verbose": -1,
    }
    dataset = lightgbm.Dataset(samples.X.T, samples.y, weight=samples.weights, params=settings)
    booster = lightgbm.Booster(settings, dataset)
    for _ in range(int(params["effort"] * np.clip(samples.distinct_count**0.5, 20, 150))):
        if booster.update() or time.monotonic() > deadline:
            break
    trees = parse_trees(booster.model_to_string(), 1)
    return {"trees": packed.pack_trees(trees, np.zeros(1), len(samples.X))}


class _PinballLoss:
    """The loss of one output for each of `LEVELS`, smoothed within 0.02 of its kink."""

    def apply_inverse_link(self, scores: Array) -> Array:
        return scores

    def compute_gradient(self, targets: Array, predictions: Array) -> Array:
        is_above = np.clip((predictions - targets) * float32(25) + float32(0.5), 0, 1)
        return np.asarray(is_above - LEVELS.astype(float32))


def _fit_mlp(params: Params, samples: Samples, rng: Rng, deadline: float) -> State:
    inputs = np.arcsinh(samples.X)
    center = inputs.mean(axis=1, keepdims=True)
    scale = (inputs.std(axis=1, keepdims=True) + 1) / 2
    inputs -= center
    inputs /= scale
    inputs = np.ascontiguousarray(inputs.T)
    sizes = [inputs.shape[1], params["width"], params["width"], len(LEVELS)]
    network = Network(sizes, 0)
    network.initialize(rng, 1, np.quantile(samples.y, LEVELS))
    batch_size = 256 if samples.distinct_count > 3000 else 128
    regularization = params["weight_decay"], params["dropout"]
    trainer = Trainer(network, _PinballLoss(), batch_size, *regularization, rng, soap=True)
    step_count = int(params["effort"] * np.clip(4 * samples.distinct_count**0.5, 60, 1500))
    start, step, progress = time.monotonic(), 0, 0.0
    while progress < 1:
        rows, step = rng.integers(len(inputs), size=batch_size), step + 1
        # If time is short, the clock drives the schedule, so that it still runs to its end.
        time_progress = (time.monotonic() - start) / max(deadline - start, 1e-3)
        progress = min(max(step / step_count, time_progress), 1)
        learning_rate = 5e-3 * min(progress / 0.05, 1.02 - progress)
        trainer.train_batch(
            inputs[rows], samples.y[rows, None], samples.weights[rows], learning_rate
        )
    return {"sizes": sizes, "weights": network.weights, "center": center, "scale": scale}
