"""Repeated runs of several optimisers on one problem."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from evofit.optimizers import Algorithm, resolve_algorithm
from evofit.search.budget import Budget, show_progress
from evofit.search.optimize import minimize
from evofit.search.result import Result
from evofit.search.trial import Trial
from evofit.space import Space
from evofit.utils.arrays import Array, make_rng, resolve_seed
from evofit.utils.errors import EvofitError, check_count

type Optimizers = Sequence[str | Algorithm] | Mapping[str, str | Algorithm]

_SEED_STREAM = "repeats"


def compare(
    objective: Callable[..., Any],
    space: Mapping[str, Any] | Space,
    optimizers: Optimizers = ("auto", "sse", "random"),
    *,
    n_trials: int = 100,
    repeats: int = 10,
    seed: int | None = None,
    direction: str = "minimize",
    verbose: int = 1,
    **options: Any,
) -> Comparison:
    """Run each optimiser `repeats` times, with the same seeds.

    Args:
        objective, space, n_trials, direction, verbose: as in `minimize`, with one objective.
        optimizers: a list, or a dict by display name.
        repeats: the number of searches per optimiser; at least 2.
        seed: determines the searches' seeds.
        options: passed to `minimize`.

    Example:
        >>> import evofit as ef
        >>> objective, space = lambda p: abs(p["x"] - 1), {"x": ef.Float(-5, 5)}
        >>> comparison = ef.compare(objective, space, n_trials=15, repeats=3, seed=0, verbose=0)
        >>> comparison.table.index[0]
        'auto'
    """
    check_count("repeats", repeats, 2)
    if "run_dir" in options:
        raise EvofitError("compare takes no run_dir, because a run directory holds one run.")
    named = optimizers if isinstance(optimizers, Mapping) else {str(o): o for o in optimizers}
    algorithms = {name: resolve_algorithm(optimizer) for name, optimizer in named.items()}
    seeds = make_rng(resolve_seed(seed, "seed"), _SEED_STREAM).integers(2**31, size=repeats)
    results: dict[str, list[Result]] = {name: [] for name in algorithms}
    total = repeats * len(algorithms)

    def count_runs() -> int:
        return sum(map(len, results.values()))

    options |= {"direction": direction, "verbose": 0, "n_trials": n_trials}
    with show_progress(verbose, Budget(total), count_runs, lambda: f"{count_runs()}/{total} runs"):
        for run_seed in seeds.tolist():
            for name, algorithm in algorithms.items():
                result = minimize(objective, space, optimizer=algorithm, seed=run_seed, **options)
                if result.stopped == "interrupted":
                    raise KeyboardInterrupt
                if any(isinstance(trial.value, tuple) for trial in result.history):
                    raise EvofitError("compare needs an objective that returns one number.")
                results[name].append(result)
    return Comparison(results, n_trials, direction)


@dataclass(repr=False)
class Comparison:
    """The result of `compare`. `results` has each optimiser's searches; `table` summarises them.

    Example:
        >>> import evofit as ef
        >>> objective, space = lambda p: abs(p["x"] - 1), {"x": ef.Float(-5, 5)}
        >>> runs = ef.compare(objective, space, ["es", "random"], n_trials=9, repeats=3, verbose=0)
        >>> len(runs.table)
        2
    """

    results: dict[str, list[Result]]
    n_trials: int
    direction: str

    @property
    def _sign(self) -> int:
        return 1 if self.direction == "minimize" else -1

    def best_so_far(self, name: str, measure: Callable[[Trial], Any] | None = None) -> Array:
        """Return (repeats, n_trials): the value, or `measure`, of the best trial up to each point.

        Args:
            name: the optimiser's name.
            measure: a function of a trial, such as its test score.

        Example:
            >>> runs.best_so_far("random").shape
            (3, 9)
        """
        curves = np.full((len(self.results[name]), self.n_trials), np.nan)
        for curve, result in zip(curves, self.results[name], strict=True):
            best = np.inf
            for i, trial in enumerate(sorted(result.history, key=lambda trial: trial.number)):
                if trial.state == "complete" and (loss := self._sign * trial.value) < best:  # type: ignore[operator]
                    best, curve[i:] = loss, measure(trial) if measure else trial.value  # type: ignore[assignment]
        return curves

    def curves(self, measure: Callable[[Trial], Any] | None = None) -> pd.DataFrame:
        """Return the mean of `best_so_far` and its 95% t interval, per optimiser and trial count.

        Args:
            measure: as in `best_so_far`.

        Example:
            >>> list(runs.curves())
            ['optimizer', 'trials', 'mean', 'low', 'high']
        """
        frames = []
        for name in self.results:
            runs = self.best_so_far(name, measure)
            mean = runs.mean(axis=0)
            margin = stats.t.ppf(0.975, len(runs) - 1) * runs.std(axis=0, ddof=1) / len(runs) ** 0.5
            bounds = {"mean": mean, "low": mean - margin, "high": mean + margin}
            trials = np.arange(1, self.n_trials + 1)
            frames.append(pd.DataFrame({"optimizer": name, "trials": trials, **bounds}))
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def table(self) -> pd.DataFrame:
        """Final values, best first. `p_value` is a Mann-Whitney test against the first row,
        with Holm's correction."""
        losses = np.array([self._sign * self.best_so_far(name)[:, -1] for name in self.results])
        losses[np.isnan(losses)] = np.inf
        table = self.curves().groupby("optimizer", sort=False).tail(1).set_index("optimizer")
        table = table.drop(columns="trials")
        table["mean_rank"] = stats.rankdata(losses, axis=0).mean(axis=1)
        order = np.lexsort((losses.mean(axis=1), table["mean_rank"]))
        best, *others = losses[order]
        raw = np.array([stats.mannwhitneyu(best, other).pvalue for other in others])
        raw = np.nan_to_num(raw, nan=1.0)  # NaN if all values tie
        ascending = raw.argsort()
        corrected = np.empty(len(raw))
        corrected[ascending] = np.maximum.accumulate(raw[ascending] * np.arange(len(raw), 0, -1))
        return table.iloc[order].assign(p_value=[np.nan, *np.minimum(corrected, 1)])

    def __repr__(self) -> str:
        return str(self.table.to_string())

    def _repr_html_(self) -> str:
        return str(self.table.to_html())
