"""`minimize` and `maximize`, and the wrapper that adds constraints and a monitor."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from evofit.optimizers import Algorithm
from evofit.parallel import TaskFailure, open_pool
from evofit.parallel.interrupts import InterruptHandler
from evofit.search.ask_tell import Search
from evofit.search.budget import Budget, show_progress
from evofit.search.loop import Callback, resume_search, run_search
from evofit.search.monitor import Monitor, TrialPruned, compute_violation
from evofit.search.result import Result
from evofit.search.study import begin_study
from evofit.search.trial import NAN, Outcome, Trial
from evofit.space import Params, Space, describe_value
from evofit.storage import RunDirectory
from evofit.storage.files import PathLike
from evofit.utils.concurrency import resolve_n_jobs
from evofit.utils.errors import EvofitError, check_count, check_positive

if TYPE_CHECKING:
    from evofit.optimizers.learning_curves import StoppingRule

type MonitoredTask = tuple[int, Params, StoppingRule | None]

DEFAULT_TRIALS = 100


def minimize(
    objective: Callable[..., Any],
    space: Mapping[str, Any] | Space,
    n_trials: int | None = None,
    *,
    time_budget: float | Budget | None = None,
    optimizer: str | Algorithm = "auto",
    seed: int | None = None,
    direction: str | Sequence[str] = "minimize",
    starting_points: Iterable[Params] = (),
    constraints: Callable[[Params], float | Sequence[float]] | None = None,
    grace: float = 0,
    patience: int | None = None,
    callbacks: Sequence[Callback] = (),
    n_jobs: int = 1,
    executor: Any = None,
    trial_timeout: float | None = None,
    run_dir: PathLike | None = None,
    run_settings: Mapping[str, Any] | None = None,
    verbose: int = 1,
) -> Result:
    """Find the parameters for which `objective(params)` is lowest.

    Args:
        objective: returns a number, or a tuple for several objectives. If it takes a second
            argument, that is a `Monitor`, for pruning, constraints on results and extra metrics.
        space: a dict of `Float`, `Int`, `Choice` and constants, which may be nested.
        n_trials, time_budget: the search ends at whichever comes first; with neither, 100 trials.
            The time is in seconds. Both include what a resumed run has already spent.
        optimizer: "auto", "sse", "ga", "es", "cmaes", "tpe" or "random", or an `SSE`, `GA` or `ES`.
        seed: makes a search with one worker reproducible. By default, that of a resumed run.
        direction: a list of "minimize" and "maximize" sets one per objective.
        starting_points: dicts of parameters to evaluate first; omitted ones are sampled at random.
        constraints: `constraints(params)` returns numbers that must be <= 0, or booleans that must
            be true. Otherwise the trial is infeasible and the objective is not called.
        grace: no trial is pruned before this step, unless it reports NaN.
        patience: stop after this many consecutive trials with no new best.
        callbacks: each is called with `(search, trial)` after every trial; True stops the search.
        n_jobs: the number of worker processes; -1 is one per core.
        executor: a `dask.distributed.Client`.
        trial_timeout: seconds after which a trial's process is killed.
        run_dir: a directory for the journal. The same call resumes from it, and so does one with
            a wider space.
        run_settings: values that the objective depends on, such as a hash of its data. The run is
            not resumed if they have changed.
        verbose: 0 hides the progress bar.

    Example:
        >>> import evofit as ef
        >>> space = {"x": ef.Float(-5, 5), "n": ef.Int(1, 9)}
        >>> result = ef.minimize(lambda p: p["x"] ** 2 + p["n"], space, 25, seed=0, verbose=0)
        >>> result.best_params["n"]
        1
    """
    if not callable(objective):
        raise EvofitError(f"objective must be a function of the parameters; got {objective!r}.")
    check_count("n_trials", n_trials, optional=True)
    check_positive("trial_timeout", trial_timeout, optional=True)
    check_positive("grace", grace or None, optional=True)
    max_trials = DEFAULT_TRIALS if n_trials is None and time_budget is None else n_trials
    budget = time_budget
    if not isinstance(budget, Budget):
        budget = Budget(max_trials, budget, patience)
    space = space if isinstance(space, Space) else Space(space)
    with RunDirectory(run_dir, "search") as directory:
        seed = directory.stored_settings.get("seed") if seed is None else seed
        search = Search(
            space, optimizer, seed, direction=direction, starting_points=starting_points
        )
        name = getattr(objective, "__name__", type(objective).__name__)
        settings = {str(key): describe_value(value) for key, value in (run_settings or {}).items()}
        begin_study(directory, {**settings, **search.get_settings(), "objective": name})
        resume_search(search, directory, budget)

        work = objective
        make_task: Callable[[Trial], Any] = copy_params
        if (monitored := accepts_monitor(objective)) or constraints is not None:
            work = MonitoredObjective(objective, monitored, constraints, search.signs, grace)
            make_task = partial(make_monitored_task, search)
        count = resolve_n_jobs(n_jobs)
        with (
            InterruptHandler() as interrupts,
            open_pool(work, worker_count=count, executor=executor, timeout=trial_timeout) as pool,
            show_progress(verbose, budget, search.trials.__len__, partial(format_status, search)),
        ):
            stop_reason = run_search(
                search,
                pool,
                budget,
                interrupts,
                make_task=make_task,
                run_directory=directory,
                callbacks=callbacks,
            )
    warn_if_interrupted(stop_reason)
    return search.result(stop_reason)


def maximize(
    objective: Callable[..., Any],
    space: Mapping[str, Any] | Space,
    n_trials: int | None = None,
    **options: Any,
) -> Result:
    """Find the parameters for which `objective(params)` is highest.

    Args:
        objective, space, n_trials, options: as in `minimize`.

    Example:
        >>> import evofit as ef
        >>> ef.maximize(lambda p: p["n"], {"n": ef.Int(1, 5)}, verbose=0).best_params
        {'n': 5}
    """
    return minimize(objective, space, n_trials, direction="maximize", **options)


def copy_params(trial: Trial) -> Params:
    """The objective gets a copy, so that mutating it does not change the trial's record."""
    return trial.params.copy()


def make_monitored_task(search: Search, trial: Trial) -> MonitoredTask:
    """The task includes its stopping rule, so a worker need not contact the parent to prune."""
    curves = search.optimizer.learning_curves
    rule = None if curves is None else curves.make_stopping_rule(trial.genome)
    return trial.number, dict(trial.params), rule


def accepts_monitor(objective: Callable[..., Any]) -> bool:
    """Return whether a second argument is required. One with a default is not a monitor."""
    try:
        inspect.signature(objective).bind({})
    except TypeError:
        return True
    except ValueError:  # a builtin with no signature
        pass
    return False


@dataclass
class MonitoredObjective:
    """The pool's function for an objective that has constraints or takes a monitor."""

    objective: Callable[..., Any]
    takes_monitor: bool
    constraints: Callable[[Params], float | Sequence[float]] | None
    signs: Sequence[float]
    grace: float

    def __call__(self, task: MonitoredTask) -> Outcome:
        number, params, rule = task
        if self.constraints and (violation := compute_violation(self.constraints(dict(params)))):
            return Outcome(NAN, "infeasible", violation)
        monitor = Monitor(number, rule, self.signs, self.grace)
        try:
            value = self.objective(*[params, monitor] if self.takes_monitor else [params])
        except TrialPruned:
            return monitor.make_outcome(monitor.reports[-1], "pruned")
        except Exception as error:  # caught here, to keep the monitor's reports and extras
            return monitor.make_outcome(TaskFailure.from_exception(error), "failed")
        return monitor.make_outcome(value, "infeasible" if monitor.violation else "complete")


def format_status(search: Search) -> str:
    best = search.best_trial
    score = f", best {best.value:.6g}" if best and isinstance(best.value, float) else ""
    return f"{len(search.trials)} trials{score}"


def warn_if_interrupted(stop_reason: str) -> None:
    if stop_reason == "interrupted":
        warnings.warn("Interrupted: keeping the best found so far.", stacklevel=3)
