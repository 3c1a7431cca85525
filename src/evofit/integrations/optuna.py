"""evofit's default optimiser as an Optuna sampler."""

import math
import threading
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from evofit.optimizers.surrogate_sse import SurrogateSSE
from evofit.search.monitor import compute_violation
from evofit.search.trial import reports_to_losses
from evofit.space import Choice, Float, Int, Parameter, Params, Space
from evofit.utils.arrays import Array, make_rng, resolve_seed
from evofit.utils.errors import import_extra

if TYPE_CHECKING:
    import optuna
else:
    optuna = import_extra("optuna", "optuna")

_State = optuna.trial.TrialState
_PARAMETER_STREAM, _TRIAL_STREAM = "optuna {}", "optuna"


class SSESampler(optuna.samplers.BaseSampler):
    """evofit's default optimiser, for an Optuna study.

    It infers the space and its conditions from the study's trials, and keeps no state that the
    study does not hold, so it works on reloaded and shared studies. It respects
    `trial.set_constraint`, and learns from the curves of pruned trials.

    Args:
        seed: makes a study with one worker reproducible.

    Example:
        >>> import optuna
        >>> from evofit.integrations.optuna import SSESampler
        >>> study = optuna.create_study(sampler=SSESampler(seed=0))
        >>> study.optimize(lambda trial: (trial.suggest_float("x", -5, 5) - 1) ** 2, n_trials=15)
        >>> round(study.best_params["x"])
        1
    """

    def __init__(self, seed: int | None = None) -> None:
        self._seed = resolve_seed(seed, "seed")
        self._lock = threading.Lock()
        self._states: dict[str, _StudyState] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._seed,)

    def reseed_rng(self) -> None:
        """Do nothing: every draw is seeded by its trial's number, so workers never collide."""

    def _sync_state(self, study: optuna.Study) -> _StudyState:
        # Under Hyperband, `get_trials` gives one bracket's trials. Optuna's own samplers use this.
        trials = study._get_trials(deepcopy=False)
        state = self._states.get(study.study_name)
        if state is None or state.trial_count > len(trials):
            state = self._states[study.study_name] = _StudyState()
        state.sync_trials(trials)
        return state

    def infer_relative_search_space(self, study: optuna.Study, trial: Any) -> dict[str, Any]:
        with self._lock:
            return {
                name: d
                for name, d in self._sync_state(study).distributions.items()
                if not d.single()
            }

    def sample_relative(
        self, study: optuna.Study, trial: Any, search_space: dict[str, Any]
    ) -> Params:
        if not search_space:
            return {}
        with self._lock:
            signs = [1 if d.name == "MINIMIZE" else -1 for d in study.directions]
            state = self._sync_state(study)
            return state.propose_params(search_space, signs, self._seed, trial.number)

    def sample_independent(
        self, study: optuna.Study, trial: Any, param_name: str, param_distribution: Any
    ) -> Any:
        """A parameter that is new, or whose range has changed, is sampled at random."""
        rng = make_rng(self._seed, _PARAMETER_STREAM.format(param_name), trial.number)
        (value,) = _convert_distribution(param_distribution).decode_positions(rng.random(1))
        return param_distribution.to_external_repr(value)


class _StudyState:
    """The optimiser, synchronised with one study. Parameters are in Optuna's internal form."""

    def __init__(self) -> None:
        self.trial_count = 0
        self.distributions: dict[str, Any] = {}
        self._unfinished: list[int] = []
        self._finished: list[tuple[Any, Params]] = []
        self._running: dict[int, Params] = {}
        self._proposed: dict[int, Params] = {}
        # (child, parent) -> the parent's values in trials with, and without, the child.
        self._parent_values: dict[tuple[str, str], tuple[set[float], set[float]]] = {}
        self._entries: dict[str, Parameter] = {}
        self._told_count = 0

    def sync_trials(self, trials: list[Any]) -> None:
        numbers, self.trial_count = (
            [*self._unfinished, *range(self.trial_count, len(trials))],
            len(trials),
        )
        self._unfinished, self._running = [], {}
        for trial in (trials[number] for number in numbers):
            params = {
                k: trial.distributions[k].to_internal_repr(v) for k, v in trial.params.items()
            }
            if trial.state.is_finished():
                self._proposed.pop(trial.number, None)
                self._add_finished_trial(trial, params)
            else:
                self._unfinished.append(trial.number)
                if params := self._proposed.get(trial.number, {}) | params:
                    self._running[trial.number] = params

    def _add_finished_trial(self, trial: Any, params: Params) -> None:
        self._finished.append((trial, params))
        new = trial.distributions.keys() - self.distributions.keys()
        for name, distribution in trial.distributions.items():
            self.distributions[name] = _merge_ranges(
                self.distributions.get(name, distribution), distribution
            )
        # A trial that ended early may lack a parameter that would have been active.
        for other, values in self._finished if new else self._finished[-1:]:
            parents = [name for name in values if _can_be_condition(self.distributions[name])]
            for child in self.distributions:
                if child in values or other.state == _State.COMPLETE:
                    for parent in parents:
                        seen = self._parent_values.setdefault((child, parent), (set(), set()))
                        seen[child not in values].add(values[parent])

    def _infer_conditions(self, search_space: dict[str, Any]) -> dict[str, Parameter]:
        """A parameter is inactive for the values of an earlier one that it never occurred with."""
        entries: dict[str, Parameter] = {}
        for child, distribution in search_space.items():
            when = {}
            for parent, gene in entries.items():
                with_child, without_child = self._parent_values.get((child, parent), (set(), set()))
                if (
                    with_child
                    and without_child
                    and with_child.isdisjoint(without_child)
                    and gene.level_count <= 64
                ):
                    values = gene.decode_positions(
                        gene.levels_to_positions(np.arange(gene.level_count))
                    )
                    when = {parent: [value for value in values if value not in without_child]}
                    break
            entries[child] = _convert_distribution(distribution).with_conditions(when)
        return entries

    def propose_params(
        self, search_space: dict[str, Any], signs: list[int], seed: int, number: int
    ) -> Params:
        if (entries := self._infer_conditions(search_space)) != self._entries:
            self._entries, self._space, self._told_count = entries, Space(entries), 0
            self._optimizer = SurrogateSSE().create_optimizer(self._space, seed)
            self._best_loss = math.inf
        optimizer = self._optimizer
        for trial, params in self._finished[self._told_count :]:
            self._tell_trial(trial, self._encode_params(params, seed, trial.number), signs)
        self._told_count = len(self._finished)
        for other, params in self._running.items():
            optimizer.register_genomes(self._encode_params(params, seed, other))
        # Processes that share a study and a seed must still propose different points.
        optimizer.seed = seed + number
        genome = optimizer.ask(1)[1]
        optimizer.seed = seed
        optimizer.discard_pending()
        proposal = {
            name: gene.decode_positions(genome[:, j])[0]
            for j, (name, gene) in enumerate(entries.items())
        }
        self._proposed[number] = proposal
        return {name: search_space[name].to_external_repr(x) for name, x in proposal.items()}

    def _tell_trial(self, trial: Any, genome: Array, signs: list[int]) -> None:
        losses, penalty = _compute_outcome(trial, signs)
        is_complete = penalty == 0
        if is_complete:
            self._best_loss = min(self._best_loss, losses[0][0])
        # A trial that was pruned while it was the best was not pruned for its curve.
        is_behind = 0 < penalty < 1 and losses[0][0] > self._best_loss
        if trial.intermediate_values and (is_complete or is_behind):
            steps, values = zip(*sorted(trial.intermediate_values.items()), strict=True)
            final = losses[0] if is_complete else None
            curve = reports_to_losses(values, signs)
            self._optimizer.add_learning_curve(genome[0], steps, curve, final)
        self._optimizer.tell(self._optimizer.register_genomes(genome), losses, penalty)

    def _encode_params(self, params: Params, seed: int, number: int) -> Array:
        valid = {
            name: value
            for name, value in params.items()
            if name in self._entries and self._entries[name].encode_value(value) is not None
        }
        return self._space.encode_params(valid, make_rng(seed, _TRIAL_STREAM, number))[None]


def _compute_outcome(trial: Any, signs: list[int]) -> tuple[list[list[float]], float]:
    """Return losses and a penalty that ranks complete, pruned (later first), infeasible, failed."""
    constraints = getattr(trial, "constraints", {})  # since Optuna 5
    if trial.state != _State.FAIL and (violation := compute_violation([*constraints.values()])):
        return [[0.0]], 1 + violation
    if trial.state == _State.COMPLETE:
        return [[value * sign for value, sign in zip(trial.values, signs, strict=True)]], 0.0
    if trial.state == _State.PRUNED and trial.intermediate_values:
        return [[trial.intermediate_values[trial.last_step] * signs[0]]], 1 / (2 + trial.last_step)
    return [[math.nan]], math.inf


def _convert_distribution(distribution: Any) -> Parameter:
    if isinstance(distribution, optuna.distributions.CategoricalDistribution):
        return Choice(range(len(distribution.choices)))
    cls = Int if isinstance(distribution, optuna.distributions.IntDistribution) else Float
    return cls(distribution.low, distribution.high, log=distribution.log, step=distribution.step)


def _can_be_condition(distribution: Any) -> bool:
    return 1 < _convert_distribution(distribution).level_count <= 64


def _merge_ranges(previous: Any, latest: Any) -> Any:
    """Return a range that covers both, so that one which varies between trials converges."""
    if previous == latest or not hasattr(latest, "low"):
        return latest
    widened = copy(latest)
    widened.low, widened.high = min(previous.low, latest.low), max(previous.high, latest.high)
    return widened
