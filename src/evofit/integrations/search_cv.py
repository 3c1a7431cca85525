"""`SearchCV`, a scikit-learn search estimator."""

import copy
import time
import warnings
from dataclasses import dataclass
from typing import Any, Self

import joblib
import numpy as np
from scipy.stats import rankdata
from sklearn import config_context, get_config
from sklearn.base import clone, is_classifier
from sklearn.callback import CallbackContext, with_callbacks
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import check_scoring
from sklearn.model_selection import RandomizedSearchCV, check_cv
from sklearn.model_selection._validation import _fit_and_score
from sklearn.utils import get_tags, indexable

from evofit.integrations.sklearn_space import SklearnSpace
from evofit.optimizers import Algorithm
from evofit.search.ask_tell import Search
from evofit.search.budget import Budget
from evofit.search.monitor import Monitor
from evofit.search.optimize import maximize
from evofit.search.trial import Outcome, Trial
from evofit.space import Params, describe_value
from evofit.storage.files import PathLike
from evofit.utils.arrays import resolve_seed
from evofit.utils.errors import EvofitError, check_count, suggest_name
from evofit.utils.mixins import SharedExecutorMixin

DEFAULT_TRIALS = 50


@dataclass
class _CrossValidation:
    """The objective: scikit-learn's own fit and score of one candidate on each split."""

    __name__ = "_CrossValidation"  # the objective's name in run.json, which never changes

    search: SearchCV
    space: SklearnSpace
    metric: str
    splits: list[Any]
    arguments: dict[str, Any]  # of `_fit_and_score`, the same for every trial
    context: CallbackContext  # of the "search" task
    config: dict[str, Any]  # scikit-learn's, which a worker process would not otherwise have

    def __call__(self, params: Params, monitor: Monitor) -> Outcome:
        return self.evaluate_params(params, first_task_id=monitor.number * len(self.splits))

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs no earlier results, and `cv` may be a generator, which has no pickle."""
        search = copy.copy(self.search)
        for name in ("result_", "cv_results_", "best_estimator_"):
            search.__dict__.pop(name, None)
        search.cv = self.splits
        return vars(self) | {"search": search}

    def evaluate_params(self, params: Params, first_task_id: int | None = None) -> Outcome:
        """Without `first_task_id`, no callback is called."""
        candidate, scores = self.space.to_estimator_params(params), []
        with config_context(**self.config):
            for k, (train, test) in enumerate(self.splits):
                task = {"train": train, "test": test, "caller": self.search, **self.arguments}
                if first_task_id is not None:
                    name, task_id = "candidate-split-evaluation", first_task_id + k
                    task["callback_ctx"] = self.context.subcontext(name, task_id)
                estimator = clone(self.search.estimator)
                scores.append(_fit_and_score(estimator, parameters=candidate, **task))
        results = self.search._format_results([candidate], len(scores), scores, {})
        keys = [key for key in results if key.startswith(("split", "mean_", "std_"))]
        details = {key: float(results[key][0]) for key in keys}
        metric = _resolve_metric(self.metric, _list_metrics(details))
        return Outcome(details[f"mean_test_{metric}"], details=details)


def _list_metrics(results: dict[str, Any]) -> list[str]:
    return [key.removeprefix("mean_test_") for key in results if key.startswith("mean_test_")]


def _resolve_metric(requested: str, metrics: list[str]) -> str:
    """The metrics of a scoring function are known only after it has been called."""
    return requested if requested in metrics else metrics[0]


class SearchCV(SharedExecutorMixin, RandomizedSearchCV):  # type: ignore[misc]
    """A replacement for `RandomizedSearchCV`, with the same attributes, methods and callbacks.

    Args:
        estimator: the estimator to tune.
        space: a dict, or a list of dicts, of lists, SciPy distributions or evofit parameters.
        n_trials, time_budget: the search ends at whichever comes first; with neither, 50 trials.
            The time budget is in seconds, and covers the refit.
        scoring, refit: with several metrics, the search optimises the one that `refit` names, or
            else the first.
        cv, error_score, return_train_score, random_state: as in `RandomizedSearchCV`.
        optimizer, n_jobs, executor, trial_timeout, run_dir, verbose: as in `evofit.minimize`.

    Attributes:
        result_: the search's own `Result`.

    Example:
        >>> import evofit as ef
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.svm import SVC
        >>> search = ef.SearchCV(SVC(), {"C": ef.Float(0.01, 100, log=True)}, 8, random_state=0)
        >>> search.fit(*load_iris(return_X_y=True)).best_score_ > 0.9
        True
    """

    def __init__(
        self,
        estimator: Any,
        space: Any,
        n_trials: int | None = None,
        *,
        scoring: Any = None,
        refit: Any = True,
        cv: Any = None,
        error_score: Any = np.nan,
        return_train_score: bool = False,
        optimizer: str | Algorithm = "auto",
        time_budget: float | None = None,
        n_jobs: int | None = None,
        executor: Any = None,
        trial_timeout: float | None = None,
        run_dir: PathLike | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.space = space
        self.n_trials = n_trials
        self.scoring = scoring
        self.refit = refit
        self.cv = cv
        self.error_score = error_score
        self.return_train_score = return_train_score
        self.optimizer = optimizer
        self.time_budget = time_budget
        self.n_jobs = n_jobs
        self.executor = executor
        self.trial_timeout = trial_timeout
        self.run_dir = run_dir
        self.random_state = random_state
        self.verbose = verbose

    @with_callbacks  # type: ignore[untyped-decorator]
    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Search, and then refit the best parameters on all rows.

        Args:
            X, y: the estimator's training data.
            params: such as `groups` and `sample_weight`. They are routed as in `GridSearchCV`.

        Example:
            >>> X, y = load_iris(return_X_y=True)
            >>> len(search.set_params(n_trials=2).fit(X, y).cv_results_["params"])
            2
        """
        check_count("n_trials", self.n_trials, optional=True)
        has_no_limit = self.n_trials is None and self.time_budget is None
        budget = Budget(DEFAULT_TRIALS if has_no_limit else self.n_trials, self.time_budget)
        space, metric = SklearnSpace(self.space), self._set_scorers()
        if y is None and get_tags(self).target_tags.required:
            raise EvofitError("The estimator requires y to be passed, but the target y is None.")
        X, y = indexable(X, y)
        routed = self._get_routed_params_for_fit(params)
        splitter = check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        splits = list(splitter.split(X, y, **routed.splitter.split))
        if not splits:
            raise EvofitError("cv must yield at least one split; got none.")
        self.n_splits_ = len(splits)
        root = self._init_callback_context(max_subtasks=1 + (self.refit is not False))
        begin, end = (
            {"estimator": self, "X": X, "y": y, "metadata": routed.callback[hook]}
            for hook in ("on_fit_task_begin", "on_fit_task_end")
        )
        root.call_on_fit_task_begin(**begin)
        task_count = budget.max_trials and budget.max_trials * len(splits)
        context = root.subcontext("search", max_subtasks=task_count, sequential_subtasks=False)
        arguments = {"X": X, "y": y, "scorer": self._get_scorers()[0], "error_score": "raise"}
        arguments |= {"fit_params": routed.estimator.fit, "score_params": routed.scorer.score}
        arguments |= {"callback_params": routed.callback, "verbose": 0, "return_times": True}
        arguments |= {"return_train_score": self.return_train_score}
        objective = _CrossValidation(self, space, metric, splits, arguments, context, get_config())
        data = {"X": X, "y": y, **params}

        def check_trial(search: Search, trial: Trial) -> None:
            if trial.state == "failed" and self.error_score == "raise":
                if trial.traceback:
                    objective.evaluate_params(trial.params)  # raises the estimator's own exception
                raise EvofitError(f"A trial failed: {trial.error}")
            if trial.details:
                self._check_refit_metric(_list_metrics(trial.details))
            if self.refit and trial is search.best_trial:
                budget.reserve_seconds(1.5 * trial.details["mean_fit_time"])

        context.call_on_fit_task_begin(estimator=self)
        self.result_ = maximize(
            objective,
            space.space,
            time_budget=budget,
            optimizer=self.optimizer,
            seed=None if self.random_state is None else resolve_seed(self.random_state),
            callbacks=[check_trial],
            n_jobs=self.n_jobs or 1,
            executor=self.executor,
            # A fit is native code, which can be stopped at the deadline only in a subprocess.
            trial_timeout=self.trial_timeout or self.time_budget,
            run_dir=self.run_dir,
            run_settings=None if self.run_dir is None else self._make_run_settings(objective, data),
            verbose=self.verbose,
        )
        context.call_on_fit_task_end(estimator=self)
        self.result_.best_params  # noqa: B018  raises if no trial is complete
        trials = sorted(self.result_.history, key=lambda trial: trial.number)
        self.cv_results_ = self._make_cv_results(
            trials, [space.to_estimator_params(t.params) for t in trials]
        )
        metrics = _list_metrics(self.cv_results_)
        self._check_refit_metric(metrics)
        if self.refit or not self.multimetric_:
            self._select_best(_resolve_metric(metric, metrics))
        if self.refit:
            self._refit_best(root.subcontext("refit-with-best-params"), routed, begin, end)
        root.call_on_fit_task_end(**end)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags = get_tags(self.estimator).target_tags
        return tags

    def _set_scorers(self) -> str:
        """Set `scorer_` and `multimetric_`, and return the name of the metric to optimise."""
        self.multimetric_ = isinstance(self.scoring, dict | list | tuple | set)
        if not self.multimetric_:
            self.scorer_ = check_scoring(self.estimator, self.scoring)
            return self.refit if callable(self.scoring) and type(self.refit) is str else "score"
        named = self.scoring if isinstance(self.scoring, dict) else {s: s for s in self.scoring}
        self.scorer_ = {name: check_scoring(self.estimator, s) for name, s in named.items()}
        self._check_refit_metric(list(named))
        return str(self.refit if self.refit in named else next(iter(named)))

    def _check_refit_metric(self, metrics: list[str]) -> None:
        self.multimetric_ |= metrics != ["score"]
        needs_no_metric = self.refit is False or callable(self.refit)
        if self.multimetric_ and not needs_no_metric and self.refit not in metrics:
            raise EvofitError(
                f"With several metrics, refit must name one. {suggest_name(self.refit, metrics)}"
            )

    def _make_run_settings(self, objective: _CrossValidation, data: Params) -> dict[str, Any]:
        params = self.estimator.get_params()
        # Unless they are routed elsewhere too, groups matter only through the splits.
        ignored = () if objective.config["enable_metadata_routing"] else ("groups",)
        return {
            "data": joblib.hash({k: v for k, v in data.items() if k not in ignored}),
            "cv": joblib.hash(objective.splits),
            "scoring": describe_value((self.scoring, objective.metric, self.return_train_score)),
            **{f"quartiles of {k}": q for k, q in objective.space.compute_quartiles().items()},
            "estimator": type(self.estimator).__name__,
            **{f"estimator {name}": value for name, value in params.items()},
        }

    def _make_cv_results(self, trials: list[Trial], params: list[Params]) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name in dict.fromkeys(name for row in params for name in row):
            column = np.empty(len(params), object)
            for i, row in enumerate(params):
                column[i] = row.get(name)
            results[f"param_{name}"] = np.ma.masked_array(column, [name not in p for p in params])
        results["params"] = params
        if failed := [trial for trial in trials if trial.state == "failed"]:
            message = f"{len(failed)} of {len(trials)} trials failed. The first: {failed[0].error}"
            warnings.warn(message, FitFailedWarning, stacklevel=3)
        is_failed = np.array([trial.state == "failed" for trial in trials])
        for key in trials[is_failed.argmin()].details:
            fill = np.nan if key.endswith("_time") or key.startswith("std_") else self.error_score
            results[key] = np.array([t.details[key] if t.details else fill for t in trials], float)
            if key.startswith("mean_test_"):
                losses = np.where(is_failed | np.isnan(results[key]), np.inf, -results[key])
                results[key.replace("mean", "rank", 1)] = rankdata(losses, "min").astype(np.int32)
        return results

    def _select_best(self, metric: str) -> None:
        if callable(self.refit):
            self.best_index_ = int(self.refit(self.cv_results_))
        else:
            self.best_index_ = int(self.cv_results_[f"rank_test_{metric}"].argmin())
            self.best_score_ = float(self.cv_results_[f"mean_test_{metric}"][self.best_index_])
        self.best_params_ = self.cv_results_["params"][self.best_index_]

    def _refit_best(self, context: CallbackContext, routed: Any, begin: Any, end: Any) -> None:
        """`begin` and `end` are the arguments of the callbacks' hooks, with X and y."""
        data = [begin["X"]] if begin["y"] is None else [begin["X"], begin["y"]]
        params = clone(self.best_params_, safe=False)
        self.best_estimator_ = clone(self.estimator).set_params(**params)
        with context.propagate_callback_context(self.best_estimator_):
            context.call_on_fit_task_begin(**begin)
            start_time = time.perf_counter()
            self.best_estimator_.fit(*data, **routed.estimator.fit)
            self.refit_time_ = time.perf_counter() - start_time
        if hasattr(self.best_estimator_, "feature_names_in_"):
            self.feature_names_in_ = self.best_estimator_.feature_names_in_
        context.call_on_fit_task_end(**end)
