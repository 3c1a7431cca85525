"""A search that the caller drives by ask and tell."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from evofit.optimizers import Algorithm, resolve_algorithm
from evofit.parallel import TaskFailure
from evofit.search.result import Result
from evofit.search.trial import NAN, Outcome, Trial, Value, reports_to_losses
from evofit.search.trial_queue import TrialQueue
from evofit.space import Params, Space
from evofit.utils.arrays import make_rng, resolve_seed
from evofit.utils.errors import EvofitError, check_name

_STARTING_POINT_STREAM = "start"


class Search:
    """Ask for trials, evaluate them any way you like, and tell the results in any order.

    Args:
        space, optimizer, seed: as in `minimize`.
        direction: "minimize" or "maximize", or a list with one of them per objective.
        starting_points: dicts of parameters to evaluate first; omitted ones are sampled at random.

    Attributes:
        trials: finished trials, in the order told.
        best_trial: the best complete trial so far (by the first objective), or None.

    Example:
        >>> import evofit as ef
        >>> search = ef.Search({"n": ef.Int(1, 4)}, seed=0)
        >>> for trial in [search.ask() for _ in range(4)]:
        ...     search.tell(trial, abs(trial.params["n"] - 3))
        >>> search.result().best_params
        {'n': 3}
    """

    def __init__(
        self,
        space: Mapping[str, Any] | Space,
        optimizer: str | Algorithm = "auto",
        seed: int | None = None,
        *,
        direction: str | Sequence[str] = "minimize",
        starting_points: Iterable[Params] = (),
    ) -> None:
        self.space = space if isinstance(space, Space) else Space(space)
        self.seed = resolve_seed(seed, "seed")
        self.algorithm = resolve_algorithm(optimizer)
        self.optimizer = self.algorithm.create_optimizer(self.space, self.seed)
        self.trial_queue = TrialQueue(self.space, self.optimizer)
        self.directions = [direction] if isinstance(direction, str) else list(direction)
        for name in self.directions:
            check_name("direction", name, ("minimize", "maximize"))
        self.signs = [1.0 if name == "minimize" else -1.0 for name in self.directions]
        self.sign = self.signs[0]
        self._objective_count = len(self.signs) if len(self.signs) > 1 else 0  # 0: not known yet
        self.trials: list[Trial] = []
        self.best_trial: Trial | None = None
        self._best_loss = math.inf
        points = [starting_points] if isinstance(starting_points, Mapping) else starting_points
        self._starting_points = [
            (self.space.encode_params(point, make_rng(self.seed, _STARTING_POINT_STREAM, i)), point)
            for i, point in enumerate(points)
        ]

    def ask(self) -> Trial:
        """Return a trial whose `params` have not been asked for before.

        Example:
            >>> sorted(ef.Search({"x": ef.Float(0, 1), "n": ef.Int(1, 4)}).ask().params)
            ['n', 'x']
        """
        self.queue_starting_points()
        if (trial := self.trial_queue.pop_trial(force=True)) is None:
            raise EvofitError("The space is exhausted: every configuration has been asked for.")
        return trial

    def tell(self, trial: Trial, value: Any) -> None:
        """Report a trial's result.

        Args:
            trial: one that `ask` returned.
            value: a number, or one per objective. NaN or an exception marks a failure.

        Example:
            >>> search = ef.Search({"x": ef.Float(0, 1)})
            >>> search.tell(search.ask(), MemoryError())
            >>> search.trials[0].state
            'failed'
        """
        if trial.state != "running":
            raise EvofitError(f"Trial {trial.number} has been told already.")
        if type(value) is float and value == value and self._objective_count == 1:  # fast path
            trial.state, trial.value = "complete", value
            loss: Value = value * self.sign
            penalty = 0.0
        else:
            self._apply_outcome(trial, value)
            loss, penalty = self._compute_loss(trial)
            self._add_learning_curve(trial, loss)
        self.trial_queue.add_result(trial, loss, penalty)
        self._append_trial(trial, loss, penalty)

    def result(self, stopped: str | None = None) -> Result:
        """Return the trials told so far.

        Args:
            stopped: the stop reason to put in the result.

        Example:
            >>> search.result().best_value
            0.0
        """
        self.trial_queue.flush_results()
        schemata = list(self.optimizer.schemata)
        return Result(self.get_settings(), list(self.trials), self.best_trial, schemata, stopped)

    def queue_starting_points(self) -> None:
        """This is deferred, so that a resumed run's trials can be restored first."""
        while self._starting_points:
            self.trial_queue.add_starting_point(*self._starting_points.pop(0))

    def restore_trials(self, records: Sequence[dict[str, Any]]) -> None:
        """Add finished trials. Those from a narrower space list their `imputed` parameters."""
        genomes = np.array([record["genome"] for record in records]).reshape(-1, self.space.size)
        for record, decoded in zip(records, self.space.decode_genomes(genomes), strict=True):
            imputed = record.get("imputed")
            params = {name: value for name, value in decoded.items() if name not in (imputed or ())}
            trial = Trial.from_record(record, params)
            loss, penalty = self._compute_loss(trial)
            self._add_learning_curve(trial, loss)
            if imputed is None:
                self.trial_queue.restore_trial(trial, loss, penalty)
            else:
                self.trial_queue.import_trial(trial, loss, penalty, is_exact=not imputed)
            self._append_trial(trial, loss, penalty)

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that must not change when a run is resumed."""
        return {
            "space": self.space.to_description(),
            "optimizer": self.algorithm.to_description(),
            "seed": self.seed,
            "directions": self.directions,
        }

    def _add_learning_curve(self, trial: Trial, loss: Value) -> None:
        if trial.reports and trial.state in ("complete", "pruned"):
            steps = trial.steps or range(1, len(trial.reports) + 1)
            losses = reports_to_losses(trial.reports, self.signs)
            final = loss if trial.state == "complete" else None
            self.optimizer.add_learning_curve(trial.genome, steps, losses, final)

    def _append_trial(self, trial: Trial, loss: Any, penalty: float) -> None:
        self.trials.append(trial)
        first_loss = loss if type(loss) is float else loss[0]
        if not penalty and (first_loss < self._best_loss or self.best_trial is None):
            self.best_trial, self._best_loss = trial, first_loss

    def _apply_outcome(self, trial: Trial, result: Any) -> None:
        if isinstance(result, BaseException):
            result = TaskFailure.from_exception(result)
        if not isinstance(result, TaskFailure):
            outcome = result if isinstance(result, Outcome) else Outcome(result)
            trial.state, trial.violation = outcome.state, outcome.violation
            trial.reports, trial.details = outcome.reports, outcome.details
            if outcome.steps:
                trial.steps = outcome.steps
            if outcome.extras:
                trial.record(**outcome.extras)
            is_nan = isinstance(outcome.value, float) and math.isnan(outcome.value)
            if outcome.state != "complete" and is_nan and not outcome.reports:
                return
            # A pruned trial may have reported only the first of several objectives.
            result = self._validate_value(outcome.value, allow_partial=outcome.state == "pruned")
        if isinstance(result, TaskFailure):
            trial.state, trial.error, trial.traceback = "failed", result.message, result.traceback
        else:
            trial.value = result

    def _validate_value(self, value: Any, *, allow_partial: bool) -> Value | TaskFailure:
        if isinstance(value, TaskFailure):
            return value
        try:
            is_sequence = isinstance(value, list | tuple) or np.ndim(value) > 0
            numbers = [float(x) for x in (np.ravel(value) if is_sequence else [value])]
        except TypeError, ValueError:
            numbers = []
        if not numbers or isinstance(value, str):
            return TaskFailure(f"The objective returned {value!r:.80}, which is not a number")
        if np.isnan(numbers).any():
            return TaskFailure("The objective returned NaN")
        if allow_partial and len(numbers) == 1:
            return numbers[0]
        if len(numbers) != (expected := self._objective_count or len(numbers)):
            return TaskFailure(f"The objective returned {len(numbers)} values, not {expected}")
        self._objective_count = len(numbers)
        return tuple(numbers) if len(numbers) > 1 else numbers[0]

    def _compute_loss(self, trial: Trial) -> tuple[Value, float]:
        """Return the loss and the penalty, which ranks complete, pruned, infeasible, failed."""
        if trial.state == "failed":
            return NAN, math.inf
        if trial.state == "infeasible":
            return 0.0, 1 + trial.violation
        penalty = 1 / (1 + len(trial.reports)) if trial.state == "pruned" else 0.0
        if not isinstance(trial.value, tuple):
            self._objective_count = self._objective_count if penalty else 1
            return trial.value * self.sign, penalty
        self._objective_count = len(trial.value)
        signs = self.signs if len(self.signs) > 1 else self.signs * self._objective_count
        return tuple(x * sign for x, sign in zip(trial.value, signs, strict=True)), penalty
