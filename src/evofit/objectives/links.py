"""Link functions between raw scores and predictions, both of shape (rows, outputs)."""

from collections.abc import Callable

import numpy as np

from evofit.onnx_export import Tensor
from evofit.utils.arrays import Array

EPSILON = 1e-7  # lower bound of every probability and rate whose logarithm is taken
_MAX_LOG = 25.0


def softmax(scores: Array) -> Array:
    """Return probabilities from a score per class, or from a single column of log odds."""
    if scores.shape[1] == 1:
        positive = 0.5 + 0.5 * np.tanh(scores / 2)
        return np.hstack([1 - positive, positive])
    # Transposed, because reducing along a short last axis is slow.
    columns = np.ascontiguousarray(scores.T)
    columns = np.exp(columns - columns.max(axis=0))
    return np.asarray((columns / columns.sum(axis=0)).T)


def apply_temperature(probabilities: Array, inverse_temperature: float) -> Array:
    """Return the probabilities after temperature scaling."""
    if inverse_temperature == 1:
        return probabilities
    return softmax(inverse_temperature * np.log(probabilities + EPSILON))


def _compute_clipped_exp(scores: Array) -> Array:
    return np.asarray(np.exp(np.clip(scores, -_MAX_LOG, _MAX_LOG)))


INVERSE_LINKS: dict[str, Callable[[Array], Array]] = {
    "identity": np.asarray,
    "log": _compute_clipped_exp,
    "logit": softmax,
}


def export_inverse_link(link: str, scores: Tensor, output_count: int) -> Tensor:
    """Export the inverse link. `scores` has shape (rows, output_count)."""
    if link == "logit":
        return (scores * np.array([0, 1], np.float32) if output_count == 1 else scores).softmax()
    return scores.clip(-_MAX_LOG, _MAX_LOG).exp() if link == "log" else scores
