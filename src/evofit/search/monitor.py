"""The handle through which a running trial reports its learning curve, constraints and metrics."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from evofit.search.trial import Outcome, Value, reports_to_losses, to_json_data
from evofit.utils.errors import EvofitError

if TYPE_CHECKING:
    from evofit.optimizers.learning_curves import StoppingRule

_MIN_REPORTS = 2  # before pruning; a first report mostly reflects the initial weights


class TrialPruned(BaseException):
    """Not an Exception, so that an objective's `except Exception` does not catch it."""


class Monitor:
    """The second argument of an objective that takes two.

    Attributes:
        number: the trial's number, for naming its files.

    Example:
        >>> import evofit as ef
        >>> def train(params, monitor):
        ...     for epoch in range(1, 11):
        ...         monitor.report(loss := params["x"] ** 2 + 1 / epoch, epoch)
        ...     monitor.record(epochs=epoch)
        ...     return loss
        >>> ef.minimize(train, {"x": ef.Float(-1, 1)}, 10, verbose=0).best_trial.extras
        {'epochs': 10}
    """

    def __init__(
        self, number: int, rule: StoppingRule | None, signs: Sequence[float], grace: float
    ) -> None:
        self.number = number
        self._rule, self._signs, self._grace = rule, signs, grace
        self._last_checked_step = -math.inf
        self._steps: list[float] = []
        self._extras: dict[str, Any] = {}
        self.reports: list[Value] = []
        self.violation = 0.0

    def report(self, value: Any, step: float | None = None) -> None:
        """Report an intermediate score. A trial that is unlikely to become the best ends here.

        Args:
            value: in the objective's direction. With several objectives, one number for each, or
                only the first.
            step: the training progress, in any unit and at any spacing. By default, the previous
                step plus one.

        Example:
            >>> def train(params, monitor):
            ...     for seen in (100, 300, 1000):
            ...         monitor.report(loss := params["x"] ** 2 + 1 / seen, step=seen)
            ...     return loss
            >>> result = ef.minimize(train, {"x": ef.Float(-1, 1)}, 10, seed=0, verbose=0)
            >>> result.best_trial.steps
            (100.0, 300.0, 1000.0)
        """
        numbers = tuple(map(float, value)) if np.ndim(value) else (float(value),)
        if self.reports and len(numbers) != (size := np.size(self.reports[0])):
            raise EvofitError(f"value must have {size} numbers, like the first; got {value}.")
        self._steps.append(self._resolve_step(step))
        self.reports.append(numbers if len(numbers) > 1 else numbers[0])
        if any(map(math.isnan, numbers)) or self._should_prune():
            raise TrialPruned

    def constrain(self, *values: float) -> None:
        """Add constraints. The trial is feasible if every number is <= 0 and every boolean true.

        Args:
            values: numbers and booleans. Those of several calls accumulate.

        Example:
            >>> def train(params, monitor):
            ...     monitor.constrain(params["x"] >= 0)
            ...     return params["x"]
            >>> result = ef.minimize(train, {"x": ef.Float(-1, 1)}, 10, seed=0, verbose=0)
            >>> result.best_value >= 0
            True
        """
        self.violation += compute_violation(values)

    def record(self, /, **extras: Any) -> None:
        """Store metrics, paths or other values with the trial. They become columns of `trials`.

        Args:
            extras: values by name. Paths are stored as strings, and arrays as lists.

        Example:
            >>> def train(params, monitor):
            ...     monitor.record(weights=f"{monitor.number}.pt")
            ...     return params["x"]
            >>> result = ef.minimize(train, {"x": ef.Float(-1, 1)}, 10, seed=0, verbose=0)
            >>> result.trials["weights"][0]
            '0.pt'
        """
        self._extras |= to_json_data(extras)

    def make_outcome(self, value: Any, state: str) -> Outcome:
        if isinstance(value, Outcome):
            return value
        has_default_steps = self._steps == list(range(1, len(self._steps) + 1))
        steps = () if has_default_steps else tuple(self._steps)
        return Outcome(value, state, self.violation, tuple(self.reports), None, steps, self._extras)

    def _resolve_step(self, step: float | None) -> float:
        if step is None:
            return self._steps[-1] + 1 if self._steps else 1
        if not math.isfinite(step):
            raise EvofitError(f"step must be a finite number; got {step}.")
        if self._steps and step <= self._steps[-1]:
            raise EvofitError(f"step must increase; got {step:g} after {self._steps[-1]:g}.")
        return float(step)

    def _should_prune(self) -> bool:
        rule, step = self._rule, self._steps[-1]
        if rule is None or step < self._grace or len(self.reports) < _MIN_REPORTS:
            return False
        if not rule.is_due(self._last_checked_step, step):
            return False
        self._last_checked_step = step
        losses = reports_to_losses(self.reports, self._signs)
        return rule.should_prune(np.array(self._steps), losses)


def compute_violation(values: Any) -> float:
    """Return the sum of the positive numbers, plus one for each false boolean."""
    if isinstance(values, list | tuple):
        # Element by element, because in a mixed array False would become 0, which is feasible.
        return sum(map(compute_violation, values), 0.0)
    array = np.ravel(values)
    if array.dtype == bool:
        return float((~array).sum())
    if array.dtype == object:
        if not np.ndim(values):
            raise EvofitError(f"A constraint must be a number or a boolean; got {values!r}.")
        return compute_violation(array.tolist())
    return float(np.nan_to_num(np.maximum(array.astype(float), 0), nan=1e300, posinf=1e300).sum())
