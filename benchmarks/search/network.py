"""A real training run to prune: a small network on scikit-learn's digits, by SGD with momentum."""

from functools import cache

import numpy as np

import evofit as ef

EPOCHS = 30
SPACE = {
    "rate": ef.Float(1e-4, 1, log=True),
    "momentum": ef.Float(0, 0.98),
    "decay": ef.Float(1e-6, 0.1, log=True),
    "units": ef.Int(8, 96, log=True),
    "dropout": ef.Float(0, 0.7),
    "batch": ef.Int(32, 256, log=True),
    "annealed": ef.Choice([False, True]),
}
_TRAINING_ROWS = 500
_DIVERGED = 10.0  # the loss that stands in for NaN, which not every peer accepts


@cache
def _load_digits():
    from sklearn.datasets import load_digits

    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))[:1100]
    X, targets = (X[order] / 8 - 0.6).astype("f4"), np.eye(10, dtype="f4")[y[order]]
    return np.split(X, [_TRAINING_ROWS]), np.split(targets, [_TRAINING_ROWS])


def _apply_softmax(scores):
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def iterate_curve(params):
    """The validation loss after each epoch. Annealed and noisy runs are slow starters."""
    (X, X_valid), (y, y_valid) = _load_digits()
    rng, units, keep_rate = np.random.default_rng(0), params["units"], 1 - params["dropout"]
    shapes = (X.shape[1], units), (units, y.shape[1])
    first, second = weights = [rng.standard_normal(s, "f4") / s[0] ** 0.5 for s in shapes]
    velocities = [np.zeros_like(matrix) for matrix in weights]
    for epoch in range(EPOCHS):
        rate = params["rate"] * (1 - epoch / EPOCHS if params["annealed"] else 1)
        masks = (rng.random((len(X), units), "f4") < keep_rate) / np.float32(keep_rate)
        with np.errstate(all="ignore"):
            for rows in np.array_split(rng.permutation(len(X)), len(X) // params["batch"]):
                inputs, mask = X[rows], masks[rows]
                hidden = np.maximum(inputs @ first, 0) * mask
                error = (_apply_softmax(hidden @ second) - y[rows]) / len(rows)
                gradients = inputs.T @ (error @ second.T * mask * (hidden > 0)), hidden.T @ error
                for matrix, velocity, gradient in zip(weights, velocities, gradients, strict=True):
                    velocity *= params["momentum"]
                    velocity += gradient + params["decay"] * matrix
                    matrix -= rate * velocity
            probabilities = (_apply_softmax(np.maximum(X_valid @ first, 0) @ second) * y_valid).sum(
                axis=1
            )
            yield float(np.fmin(-np.log(probabilities).mean(), _DIVERGED))
