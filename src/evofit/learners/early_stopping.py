"""Cross-fitted early stopping, which needs no extra rows and does not bias the validation score.

The validation rows are split in two. Each half is predicted at the step that was best on the other
half, so no out-of-fold prediction depends on its own label. The stored model uses the best step on
both halves. Holdout rows are in neither half, and are predicted by that model.
"""

from collections.abc import Callable

import numpy as np

from evofit.model_selection.validation import HOLDOUT_ROLE
from evofit.objectives.losses import Objective
from evofit.utils.arrays import Array

# Smaller gains, relative to the loss plus a fifth of the first loss, count as no improvement.
_MIN_RELATIVE_IMPROVEMENT = 5e-4
_BOTH = 2  # index of the subset that has both halves


class EarlyStopping:
    """Tracks the validation loss of one fit on three subsets: each half, and both.

    Args:
        roles: each row's half (0 or 1), or `HOLDOUT_ROLE`.
        inverse_transform: maps the learner's predictions to the objective's scale.
        tolerance: a later step is preferred unless it is worse by this many standard errors.
        fixed_step: stop at this step whatever the loss, as a refit on all rows must.
    """

    def __init__(
        self,
        objective: Objective,
        y: Array,
        weights: Array,
        roles: Array,
        inverse_transform: Callable[[Array], Array] = np.asarray,
        tolerance: float = 0.0,
        fixed_step: int | None = None,
    ) -> None:
        self.roles, self._is_scored = roles, roles != HOLDOUT_ROLE
        self._objective, self._y = objective, y[self._is_scored]
        subsets = np.array([roles == 0, roles == 1, self._is_scored])
        self._weights = (subsets * weights)[:, self._is_scored]
        self._inverse_transform, self._tolerance = inverse_transform, tolerance
        self._losses = np.full(3, np.inf)
        self._steps = np.zeros(3, int)
        self._reference_losses, self._improved_at = np.full(3, np.inf), np.zeros(3, int)
        self._is_active = np.ones(3, bool)
        self._best: dict[int, Array] = {}
        self.fixed_step, self.should_stop = fixed_step, False

    @property
    def best_step(self) -> int:
        return int(self._steps[_BOTH])

    def report_step(self, step: int, predicted: Array, max_stalled_steps: float = np.inf) -> bool:
        """Record the validation predictions after `step`. Return whether it is the best so far."""
        predicted = np.array(self._inverse_transform(predicted), np.float32)
        scored = predicted[self._is_scored]
        errors = self._objective.compute_stopping_losses(self._y, scored).astype(float)
        losses = self._weights @ errors
        if self.fixed_step is not None:
            losses[:], max_stalled_steps = -step, np.inf
        if not self._best:
            self._first_losses, self._errors = losses, np.tile(np.nan_to_num(errors), (3, 1))
        margin = self._tolerance * np.linalg.norm(self._weights * (errors - self._errors), axis=1)
        # A half that has stalled is frozen, so it does not depend on how long the other runs.
        # An empty half always takes the latest step.
        empty = ~self._weights.any(axis=1)
        better = empty | self._is_active & (losses < self._losses + margin)
        lowest = losses < self._losses
        self._losses[lowest], self._errors[lowest] = losses[lowest], errors
        self._steps[better] = step
        self._best |= dict.fromkeys(np.flatnonzero(better).tolist(), predicted)
        min_gain = _MIN_RELATIVE_IMPROVEMENT * (losses + 0.2 * self._first_losses)
        improved = losses < self._reference_losses - min_gain
        self._reference_losses[improved], self._improved_at[improved] = losses[improved], step
        self._is_active[:2] &= step - self._improved_at[:2] < max_stalled_steps
        self.should_stop = not self._is_active[:2].any() or step >= (self.fixed_step or np.inf)
        return bool(better[_BOTH])

    def get_oof_predictions(self) -> Array:
        if len(self._best) == 3:
            predicted = np.choose(self.roles[:, None], [self._best[j] for j in (1, 0, _BOTH)])
            if np.isfinite(predicted).all():
                return np.asarray(predicted)
        raise FloatingPointError("the learner's predictions are not finite")
