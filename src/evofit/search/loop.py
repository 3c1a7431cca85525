"""The search loop: it dispatches trials, enforces the budget, and writes the journal."""

import math
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, Protocol

from evofit.parallel.interrupts import InterruptHandler, StopRequested
from evofit.parallel.pool import TaskResults
from evofit.search.ask_tell import Search
from evofit.search.budget import Budget
from evofit.search.result import schemata_to_record
from evofit.search.study import convert_to_current_space, select_since_widening
from evofit.search.trial import Trial
from evofit.storage import RunDirectory
from evofit.utils.errors import EvofitError

type Callback = Callable[[Search, Trial], object]

MAX_INITIAL_FAILURES = 10


class AllTrialsFailedError(EvofitError):
    """Every trial so far has failed."""

    first_trial: Trial


class TrialExecutor(Protocol):
    """The part of `Pool` that the loop uses."""

    @property
    def running_count(self) -> int: ...
    @property
    def is_blocking(self) -> bool: ...
    def has_capacity(self) -> bool: ...
    def submit_task(self, key: Any, argument: Any, /) -> None: ...
    def collect_results(self) -> TaskResults: ...


def resume_search(search: Search, run_directory: RunDirectory, budget: Budget) -> None:
    """Restore the run directory's finished trials, and charge their time to `budget`."""
    records = convert_to_current_space(run_directory.records).select_records("trial")
    if records and all(record["state"] == "failed" for record in records):
        # The cause of the failures has presumably been fixed, so those trials are run again.
        run_directory.append_record({"kind": "restart"})
    elif records:
        search.restore_trials(records)
        budget.charge_seconds(max(record["elapsed"] for record in records))


def run_search(
    search: Search,
    pool: TrialExecutor,
    budget: Budget,
    interrupts: InterruptHandler,
    *,
    make_task: Callable[[Trial], Any],
    run_directory: RunDirectory | None = None,
    callbacks: Sequence[Callback] = (),
) -> str:
    """Run trials until a stop condition holds, and return the stop reason.

    `make_task` builds the pool's argument for a trial. A callback returns True to stop the search.
    """
    callbacks = list(callbacks)
    if run_directory is not None and run_directory.path is not None:
        callbacks.insert(0, _JournalWriter(run_directory))
    if budget.patience is not None:
        callbacks.append(_EarlyStopping(search, budget.patience))
    search.queue_starting_points()
    if budget.time_limit is not None:
        interrupts.set_alarm(budget.remaining_seconds)
    pop_trial, tell = search.trial_queue.pop_trial, search.tell
    trials_left = (budget.max_trials or math.inf) - len(search.trials)
    deadline = budget.start_time + (budget.time_limit or math.inf)
    reason = None

    while not (reason := reason or interrupts.stop_reason):
        if monotonic() >= deadline - budget.reserved_seconds:
            reason = "time budget"
            break
        while trials_left > 0 and pool.has_capacity() and (trial := pop_trial()) is not None:
            trial.seconds = monotonic()
            pool.submit_task(trial, make_task(trial))
            trials_left -= 1
        if not pool.running_count:
            reason = "space exhausted" if trials_left > 0 else "trial budget"
            break
        try:
            interrupts.raise_on_signal = pool.is_blocking
            results = pool.collect_results()
            interrupts.raise_on_signal = False
        except StopRequested, KeyboardInterrupt:
            reason = interrupts.stop_reason or "interrupted"
            break
        if interrupts.has_raised:
            continue  # The objective caught StopRequested, so its value is from incomplete work.
        now = monotonic()
        for trial, value in results:
            trial.seconds, trial.elapsed = now - trial.seconds, now - budget.start_time
            tell(trial, value)
            for callback in callbacks:
                if callback(search, trial):
                    reason = "no improvement" if type(callback) is _EarlyStopping else "callback"
        if search.best_trial is None and len(search.trials) >= MAX_INITIAL_FAILURES:
            _raise_if_all_failed(search.trials)
    if reason != "interrupted":
        _raise_if_all_failed(search.trials)
    return reason


def _raise_if_all_failed(trials: list[Trial]) -> None:
    if trials and all(trial.state == "failed" for trial in trials):
        first, count = trials[0], len(trials)
        error = AllTrialsFailedError(f"All {count} trials so far failed. The first: {first.error}")
        error.first_trial = first
        error.add_note(f"Its parameters were {first.params}.\n{first.traceback}")
        raise error


class _JournalWriter:
    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        # The optimiser numbers its generations from the last change of space.
        self._generation = len(select_since_widening(directory.records).select_records("schemata"))

    def __call__(self, search: Search, trial: Trial) -> None:
        self._directory.append_record(trial.to_record())
        for schemata in search.optimizer.schemata[self._generation :]:
            self._directory.append_record(schemata_to_record(self._generation, schemata))
            self._generation += 1


class _EarlyStopping:
    def __init__(self, search: Search, patience: int) -> None:
        self._patience = patience
        best, trials = search.best_trial, search.trials
        self._stale_count = 0 if best is None else len(trials) - 1 - trials.index(best)

    def __call__(self, search: Search, trial: Trial) -> bool:
        if isinstance(trial.value, tuple):
            raise EvofitError("patience needs one objective. With several, stop from a callback.")
        self._stale_count = 0 if search.best_trial in (trial, None) else self._stale_count + 1
        return self._stale_count >= self._patience
