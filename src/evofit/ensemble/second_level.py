"""A second stacking level for several classes, which a single weight per member cannot calibrate.

It is matrix scaling with a penalty towards the identity (Kull et al., 2019), plus a term in each
member's probabilities, which moderates a member that is overconfident only about unlikely classes.
"""

from dataclasses import replace

import numpy as np

from evofit.ensemble.meta_learner import MetaLearner, OutOfFoldData
from evofit.objectives.links import EPSILON, softmax
from evofit.utils.arrays import Array

_MIN_CLASSES, _MAX_CLASSES = 3, 30
_MAX_VALUES = 20_000  # rows × classes
_MAX_ITERATIONS = 12
# In units of one row's loss, for standardized parameters. Each is multiplied by its scale.
_L2_PENALTY, _MATRIX_SCALE, _PROBABILITY_SCALE = 12.0, 0.5, 3.0


def fit_second_level(stack: MetaLearner, data: OutOfFoldData) -> MetaLearner:
    """Return `stack` with a second level, or unchanged unless it is a stack of several classes."""
    from scipy.optimize import minimize

    count, used = data.objective.n_classes, np.flatnonzero(stack.weights)
    if not (stack.log_space and len(used) and _MIN_CLASSES <= count <= _MAX_CLASSES):
        return stack
    data = data.select_members(used)
    data = data.select_rows(np.arange(0, len(data.y), 1 + len(data.y) * count // _MAX_VALUES))
    probabilities = _PROBABILITY_SCALE * data.predictions.astype(float)
    logits = np.tensordot(stack.weights[used], np.log(data.predictions + EPSILON), 1)
    centering = _MATRIX_SCALE * (np.eye(count) - 1 / count)
    features = np.column_stack([logits @ centering, np.ones(len(logits))])
    targets, weights = data.objective.make_target_matrix(data.y), data.weights / data.weights.mean()

    def compute_loss_and_gradient(x: Array) -> tuple[float, Array]:
        scores = logits + features @ x[len(used) :].reshape(-1, count)
        predicted = softmax(scores + np.tensordot(x[: len(used)], probabilities, 1))
        errors = (predicted - targets) * weights[:, None]
        gradient = np.append(np.tensordot(probabilities, errors, 2), features.T @ errors)
        loss = -np.log(predicted[np.arange(len(weights)), data.y] + 1e-300) @ weights
        return float(loss + _L2_PENALTY / 2 * x @ x), gradient + _L2_PENALTY * x

    start, options = np.zeros(len(used) + (count + 1) * count), {"maxiter": _MAX_ITERATIONS}
    x = minimize(compute_loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options).x
    matrix = x[len(used) :].reshape(-1, count)
    return replace(
        stack,
        bias=stack.bias + matrix[-1],
        class_matrix=np.eye(count) + centering @ matrix[:-1],
        probability_weights=_PROBABILITY_SCALE * x[: len(used)],
    )
