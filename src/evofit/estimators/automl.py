"""`AutoRegressor` and `AutoClassifier`."""

import inspect
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from textwrap import dedent, indent
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone, is_classifier
from sklearn.metrics import r2_score
from sklearn.utils import get_tags

from evofit.automl.checkpoint import AUTOML_JOB, MODEL_FILENAME
from evofit.automl.config import AutoMLConfig, FitRequest
from evofit.automl.dataset import Dataset
from evofit.automl.messages import describe_columns, describe_positive_classes, describe_result
from evofit.automl.multioutput import MULTIOUTPUT_JOB
from evofit.automl.multioutput.summary import describe_multioutput_result, list_target_scores
from evofit.automl.multioutput.targets import Target, is_multioutput, read_targets
from evofit.automl.multioutput.trainer import MultiOutputTrainer
from evofit.automl.summary import SUMMARY_KIND, FitSummary, MultiOutputSummary
from evofit.automl.template import RefitPlan
from evofit.automl.trainer import train_model
from evofit.ensemble.model import Model
from evofit.ensemble.multioutput import MultiOutputModel
from evofit.estimators.additive import ShapeFunctionMixin
from evofit.estimators.evaluation import EvaluationMixin
from evofit.estimators.explanation import ExplanationMixin
from evofit.estimators.mixins import (
    NO_TARGET_MESSAGE,
    IntervalMixin,
    RelationsMixin,
    Tables,
    ThresholdMixin,
    join_tables,
    match_target_columns,
)
from evofit.estimators.onnx_export import OnnxExportMixin
from evofit.estimators.refit import prepare_refit
from evofit.objectives.losses import Classification
from evofit.objectives.targets import parse_target_values, to_series
from evofit.optimizers import Algorithm
from evofit.persistence.migrations.automl_runs import migrate_automl_run
from evofit.relational.relation import SETTINGS_KEY, Relation
from evofit.search.budget import Budget
from evofit.search.optimize import warn_if_interrupted
from evofit.storage import RunDirectory, RunRecords, write_archive
from evofit.storage.estimator_params import serialize_params
from evofit.storage.files import PathLike
from evofit.tables.frames import FileTable
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError
from evofit.utils.mixins import SharedExecutorMixin

if TYPE_CHECKING:
    pass

_STORED_NAMES = {"regressor": "AutoRegressor", "classifier": "AutoClassifier", None: "AutoMixed"}


class BaseAutoML(
    ExplanationMixin,
    EvaluationMixin,
    RelationsMixin,
    OnnxExportMixin,
    ShapeFunctionMixin,
    SharedExecutorMixin,
    BaseEstimator,  # type: ignore[misc]
):
    """A stacked ensemble, found by evolutionary search within a budget.

    Args:
        time_budget, max_trials: the search ends at whichever comes first; with neither, after
            60 s. A trial evaluates one stack. With `max_trials` alone, a seed fixes the result.
        metric: a name such as "rmse", "mae", "poisson", "pinball:0.9", "log_loss", "auc" or "f1",
            or a scorer. For regression it also selects the training loss.
        pos_label: of two classes, the one that metrics, `threshold_` and explanations refer to. By
            default yes, true or 1, and else the rarer class. For several targets, also a dict.
        exposure_column: for regression, the column that predictions are proportional to, such as
            the years that a policy ran.
        cv: a number of folds, "time" for rows in time order, or a scikit-learn splitter.
        time_column: the column that orders the rows in time. It implies time splits.
        relations: a `Relation` for each related table. `time_column` is then each row's cutoff.
        column_types: "number", "category", "date" or "text" by column, to override inference.
        optimizer: the search algorithm: "auto" (SSE), another optimizer's name, or an instance.
        learners: names of built-in learners, scikit-learn estimators, or a `CustomLearner`.
        breed_features: whether to search for generated features, and for aggregates of relations.
        text_model: a Hugging Face name or a directory of an ONNX sentence model, whose embeddings
            are added for each text column. It needs the `text` extra.
        exportable: whether to use only what `to_onnx` can write. Free text is then excluded.
        monotonic_constraints: 1 or -1 by numeric column. The prediction, or the probability of the
            positive class, then never falls (1) or never rises (-1) as that column rises.
        additive: whether to fit a sum of lookup tables; see `shape_functions_`.
        max_predict_ms: the maximum latency of predicting one row, in milliseconds.
        n_jobs: the number of cores to use; None is all.
        executor: a `dask.distributed.Client`.
        trial_timeout: the seconds after which one candidate's fit on one fold is killed.
        run_dir: a directory for the journal and the candidates. The same call resumes from it.
        random_state: the seed; None draws one.
        verbose: 0 is silent.

    Attributes:
        leaderboard_: the ensemble, then the candidates, with optimistic cross-validation scores.
        score_: the metric on the holdout rows. NaN with fewer than 50 validation rows.
        score_interval_: (low, high), a 95% confidence interval of `score_`.
        features_: the generated features in the model: each one's `formula`, and its `gain`, the
            fraction of the residual error that it explained on rows that did not select it.
        columns_: each column's type, and why it was dropped or converted.
        pos_label_: a classifier's positive class; None for more than two classes.
        records_: the run's records, for `evofit.report`.
        estimators_, named_estimators_: with several targets, a fitted estimator for each, in order
            and by name. `scores_` then has a row for each, and `score_` is their mean.
    """

    summary_: FitSummary | MultiOutputSummary

    def __init__(
        self,
        time_budget: float | None = None,
        *,
        max_trials: int | None = None,
        metric: Any = None,
        pos_label: Any = None,
        exposure_column: str | int | None = None,
        cv: Any = None,
        time_column: str | int | None = None,
        relations: Sequence[Relation] | None = None,
        column_types: Mapping[Any, str] | None = None,
        optimizer: str | Algorithm = "auto",
        learners: Sequence[Any] | None = None,
        breed_features: bool = True,
        text_model: PathLike | None = None,
        exportable: bool = False,
        monotonic_constraints: Mapping[Any, int] | None = None,
        additive: bool = False,
        max_predict_ms: float | None = None,
        n_jobs: int | None = None,
        executor: Any = None,
        trial_timeout: float | None = None,
        run_dir: PathLike | None = None,
        random_state: Any = None,
        verbose: int = 1,
    ) -> None:
        self.time_budget = time_budget
        self.max_trials = max_trials
        self.metric = metric
        self.pos_label = pos_label
        self.exposure_column = exposure_column
        self.cv = cv
        self.time_column = time_column
        self.relations = relations
        self.column_types = column_types
        self.optimizer = optimizer
        self.learners = learners
        self.breed_features = breed_features
        self.text_model = text_model
        self.exportable = exportable
        self.monotonic_constraints = monotonic_constraints
        self.additive = additive
        self.max_predict_ms = max_predict_ms
        self.n_jobs = n_jobs
        self.executor = executor
        self.trial_timeout = trial_timeout
        self.run_dir = run_dir
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        tables: Tables = None,
    ) -> Self:
        """Search for a model within the budget, and return it.

        Args:
            X: a frame or an array; it needs no preprocessing.
            y: the target. Rows where it is missing are excluded. A 2-D `y` is several targets,
                which share the budget, and each of which may have missing values.
            sample_weight: each row's weight.
            groups: a value for each row. Rows that share one stay on one side of every split.
            tables: the data of `relations`, as a dict of frames by name.

        Example:
            >>> model.fit(X[:300], y[:300], groups=X.index[:300] // 3).summary_["splits"]
            'groups'
        """
        config = AutoMLConfig(**self.get_params(deep=False))
        budget = config.start_budget(X.load_seconds if isinstance(X, FileTable) else 0.0)
        related = None
        if self.relations or tables is not None:
            from evofit.relational.training_table import RelationalTable

            related = RelationalTable.from_arguments(X, tables, self.relations, self.time_column)
            X = related.table
            config = replace(config, time_column=None) if related.has_common_cutoff else config
        if is_multioutput(y):
            targets = read_targets(X, y, sample_weight, groups, get_tags(self).estimator_type)
        else:
            arguments = X, y, sample_weight, groups
            targets = [Target("", Dataset.from_arguments(*arguments, classify=is_classifier(self)))]
        targets = [x._replace(dataset=replace(x.dataset, related=related)) for x in targets]
        return self._fit_targets(config, budget, targets)

    def refit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        tables: Tables = None,
        run_dir: PathLike | None = None,
    ) -> Self:
        """Return a new estimator with the same features, members and hyperparameters.

        It is trained on these rows alone, with no search, and has its own score and intervals.

        Args:
            X, y: the new rows and their targets. Include any old rows that should still count.
            sample_weight, groups, tables: as in `fit`.
            run_dir: a new directory to save the model in.

        Example:
            >>> updated = model.refit(X[:400], y[:400])
            >>> updated.summary_["rows"]
            400
        """
        budget = Budget()
        self._get_model()
        updated: Self = clone(self).set_params(run_dir=run_dir)
        config = AutoMLConfig(**updated.get_params(deep=False))
        X = join_tables(self, X, tables)
        config, targets, plan = prepare_refit(self, config, X, y, sample_weight, groups)
        return updated._fit_targets(config, budget, targets, plan)

    def _fit_targets(
        self,
        config: AutoMLConfig,
        budget: Budget,
        targets: list[Target],
        refit: RefitPlan | None = None,
    ) -> Self:
        if len(targets) > 1:
            self._fit_multioutput(config, budget, targets, refit)
        else:
            with RunDirectory(config.run_dir, AUTOML_JOB) as directory:
                stored = directory.stored_settings
                request = FitRequest.resolve(config, targets[0].dataset, stored, refit)
                migrate_automl_run(request, directory)
                model = train_model(request, budget, directory)
                self._set_model(model, directory.records)._save_to_run(directory.path)
        if self.verbose:
            lines = describe_positive_classes([summary for _, summary in self._targets])
            for line in describe_columns(self.summary_.columns) + lines + self.summary_.notes:
                print(line, file=sys.stderr)
        for problem in self.summary_.problems:
            warnings.warn(problem, stacklevel=3)
        warn_if_interrupted(self.summary_.stop_reason)
        return self

    def _fit_multioutput(
        self, config: AutoMLConfig, budget: Budget, targets: list[Target], refit: RefitPlan | None
    ) -> None:
        estimators = []

        def add_target(model: Model, records: RunRecords, path: Path | None) -> None:
            estimators.append(self._make_target_estimator(model, records))
            estimators[-1]._save_to_run(path)

        with RunDirectory(self.run_dir, MULTIOUTPUT_JOB) as directory:
            MultiOutputTrainer(config, targets, budget, directory, refit).train_models(add_target)
            self._set_target_estimators(estimators, directory.records)._save_to_run(directory.path)

    def _make_target_estimator(self, model: Model, records: RunRecords) -> BaseAutoML:
        estimator_class = AutoClassifier if model.objective.n_classes else AutoRegressor
        params = self.get_params(deep=False) | {"run_dir": None, "pos_label": None}
        estimator = estimator_class(**params)._set_model(model, records)
        if self.pos_label is not None:
            estimator.pos_label = getattr(estimator, "pos_label_", None)
        return estimator

    def _set_model(self, model: Model, records: RunRecords) -> Self:
        summary = FitSummary.from_data(records.get_latest_record(SUMMARY_KIND))
        self._reset_attributes(model, records, summary)
        self._targets = [(model, summary)]
        self.leaderboard_ = pd.DataFrame(summary.leaderboard)
        self.features_ = pd.DataFrame(summary.generated_features, columns=["formula", "gain"])
        if isinstance(model.objective, Classification):
            self.classes_: Any = (classes := model.objective.classes)
            is_binary, index = len(classes) == 2, model.objective.positive_index
            self.pos_label_: Any = classes.tolist()[index] if is_binary else None
        return self

    def _set_target_estimators(self, estimators: list[BaseAutoML], records: RunRecords) -> Self:
        summary = MultiOutputSummary.from_data(records.get_latest_record(SUMMARY_KIND))
        by_name = dict(zip(summary.targets, estimators, strict=True))
        self._targets = [estimator._targets[0] for estimator in estimators]
        model = MultiOutputModel({name: each._targets[0][0] for name, each in by_name.items()})
        self._reset_attributes(model, records, summary)
        self.estimators_, self.named_estimators_ = estimators, by_name
        self.scores_ = pd.DataFrame(list_target_scores(summary)).set_index("target")
        self.leaderboard_ = _stack_frames({name: x.leaderboard_ for name, x in by_name.items()})
        self.features_ = _stack_frames({name: x.features_ for name, x in by_name.items()})
        if is_classifier(self):
            self.classes_ = [estimator.classes_ for estimator in estimators]
            self.pos_label_ = [estimator.pos_label_ for estimator in estimators]
        return self

    def _reset_attributes(
        self,
        model: Model | MultiOutputModel,
        records: RunRecords,
        summary: FitSummary | MultiOutputSummary,
    ) -> None:
        """Delete an earlier fit's attributes, and set those that every fit has."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        self.model_, self.records_, self.summary_ = model, records, summary
        self.score_, self.score_interval_ = summary.score, tuple(summary.score_interval)
        self._relational, names = None, model.encoder.names
        if stored := records.settings.get(SETTINGS_KEY):
            from evofit.relational.features import RelationalFeatures

            self._relational = RelationalFeatures.from_data(stored)
            self.relations = self.relations or self._relational.relations
            names = names[: len(names) - len(self._relational.names)]
        self.columns_, self.n_features_in_ = pd.DataFrame(summary.columns), len(names)
        if model.encoder.has_names:
            self.feature_names_in_ = np.array(names, object)

    def _save_to_run(self, run_directory: Path | None) -> None:
        if run_directory is not None:
            self.save(run_directory / MODEL_FILENAME)

    def save(self, path: PathLike) -> None:
        """Write one file, atomically. `evofit.load` reads it.

        Args:
            path: the file, conventionally named `model.evofit`.

        Example:
            >>> model.save("model.evofit")
            >>> ef.load("model.evofit").score_ == model.score_
            True
        """
        data = self._get_model().to_data()
        if isinstance(self.model_, MultiOutputModel):
            for target, estimator in zip(data["targets"], self.estimators_, strict=True):
                target["records"] = vars(estimator.records_)
        content = {
            "class": _STORED_NAMES[get_tags(self).estimator_type],
            "params": serialize_params(self.get_params(deep=False)),
            **({"model": data} if isinstance(self.model_, Model) else data),
            "records": vars(self.records_),
        }
        write_archive(path, content)

    @classmethod
    def from_data(cls, content: dict[str, Any], trusted: Sequence[str]) -> Self:
        loaded, records = cls(**content["params"]), RunRecords(**content["records"])
        if "targets" not in content:
            return loaded._set_model(Model.from_data(content["model"], trusted), records)
        names = list(records.get_latest_record(SUMMARY_KIND)["targets"])
        models = MultiOutputModel.from_data(content, names, trusted).models.values()
        estimators = [
            loaded._make_target_estimator(model, RunRecords(**target["records"]))
            for model, target in zip(models, content["targets"], strict=True)
        ]
        return loaded._set_target_estimators(estimators, records)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        tags.non_deterministic = self.time_budget is not None or self.max_trials is None
        tags.target_tags.multi_output = True
        if tags.classifier_tags:
            tags.classifier_tags.multi_label = True
        return tags

    def _repr_html_inner(self) -> str:
        diagram = str(super()._repr_html_inner())
        if not hasattr(self, "summary_"):
            return diagram
        if isinstance(self.summary_, MultiOutputSummary):
            lines, table = describe_multioutput_result(self.summary_), self.scores_.to_html()
        else:
            lines = describe_result(self.summary_, self._targets[0][0].threshold)
            table = self.leaderboard_.drop(columns="params").head(10).to_html(index=False)
        text = escape(" ".join(lines))
        return f'{diagram}<div class="tex2jax_ignore mathjax_ignore"><p>{text}</p>{table}</div>'


def _stack_frames(frames: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(frames, names=["target"]).reset_index(level=0).reset_index(drop=True)


def _make_docstring(example: str) -> str:
    return f"{inspect.getdoc(BaseAutoML)}\n\nExample:{indent(dedent(example), '    ')}"


class AutoRegressor(RegressorMixin, IntervalMixin, BaseAutoML):  # type: ignore[misc]
    __doc__ = _make_docstring("""
        >>> import evofit as ef
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> model = ef.AutoRegressor(max_trials=1, random_state=0, verbose=0).fit(X[:300], y[:300])
        >>> model.score_interval_[0] < model.score_ < model.score_interval_[1]
        True
    """)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, tables: Tables = None) -> float:
        """Return R², as in scikit-learn; for several targets, its mean.

        Args:
            X, y: the rows and their true values.
            sample_weight: each row's weight.
            tables: the current related tables by name, for a model with `relations`.

        Example:
            >>> model.score(X[300:], y[300:]) > 0.2
            True
        """
        X = join_tables(self, X, tables)
        if isinstance(model := self._get_model(), Model):
            return float(super().score(X, y, sample_weight))
        scores = []
        for column, predicted in zip(
            match_target_columns(model, y), self.predict(X).T, strict=True
        ):
            if (column := to_series(column, "y", len(predicted))).isna().all():
                continue
            values = parse_target_values(column)
            rows = ~np.isnan(values)
            weights = None if sample_weight is None else np.asarray(sample_weight)[rows]
            scores.append(r2_score(values[rows], predicted[rows], sample_weight=weights))
        if not scores:
            raise EvofitError(NO_TARGET_MESSAGE)
        return float(np.mean(scores))

    def predict(self, X: Any, *, tables: Tables = None) -> Array:
        """Return each row's conditional mean, or the quantile that the metric selects.

        Args:
            X: a table with the columns seen at `fit`.
            tables: the current related tables by name, for a model with `relations`.

        Example:
            >>> model.predict(X[300:303]).shape
            (3,)
        """
        X = join_tables(self, X, tables)
        return self._get_model().predict(X, self._thread_count, type(self).__name__)


class AutoClassifier(ClassifierMixin, ThresholdMixin, BaseAutoML):  # type: ignore[misc]
    __doc__ = _make_docstring("""
        >>> import evofit as ef
        >>> from sklearn.datasets import load_breast_cancer
        >>> X, y = load_breast_cancer(return_X_y=True, as_frame=True)
        >>> model = ef.AutoClassifier(max_trials=1, random_state=0, verbose=0).fit(X[:300], y[:300])
        >>> model.classes_.tolist()
        [0, 1]
    """)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, tables: Tables = None) -> float:
        """Return accuracy, as in scikit-learn; for several targets, subset accuracy.

        Args:
            X, y: the rows and their true values.
            sample_weight: each row's weight.
            tables: the current related tables by name, for a model with `relations`.

        Example:
            >>> model.score(X[300:], y[300:]) > 0.85
            True
        """
        X = join_tables(self, X, tables)
        if isinstance(model := self._get_model(), Model):
            return float(super().score(X, y, sample_weight))
        predicted = self.predict(X)
        columns = [to_series(x, "y", len(predicted)) for x in match_target_columns(model, y)]
        has_label = np.column_stack([column.notna() for column in columns])
        labels = np.column_stack([column.to_numpy(object, na_value=None) for column in columns])
        is_correct, rows = (~has_label | (labels == predicted)).all(axis=1), has_label.any(axis=1)
        if not rows.any():
            raise EvofitError(NO_TARGET_MESSAGE)
        weights = None if sample_weight is None else np.asarray(sample_weight)[rows]
        return float(np.average(is_correct[rows], weights=weights))

    def predict_proba(self, X: Any, *, tables: Tables = None) -> Any:
        """Return calibrated probabilities, in the order of `classes_`.

        Args:
            X: a table with the columns seen at `fit`.
            tables: the current related tables by name, for a model with `relations`.

        Example:
            >>> model.predict_proba(X[300:303]).shape
            (3, 2)
        """
        X = join_tables(self, X, tables)
        return self._get_model().predict_outputs(X, self._thread_count, type(self).__name__)

    def predict(self, X: Any, *, tables: Tables = None) -> Array:
        """Return the most probable class, unless `threshold_` was tuned or set.

        Args:
            X: a table with the columns seen at `fit`.
            tables: the current related tables by name, for a model with `relations`.

        Example:
            >>> model.predict(X[300:302]).tolist()
            [0, 1]
        """
        X = join_tables(self, X, tables)
        return self._get_model().predict(X, self._thread_count, type(self).__name__)

    def decide(self, probabilities: Array) -> Array:
        """Return the labels that `predict` gives for these probabilities.

        Args:
            probabilities: as `predict_proba` returns them.

        Example:
            >>> model.decide(model.predict_proba(X[300:302])).tolist()
            [0, 1]
        """
        return self._get_model().decide(probabilities)


class AutoMixed(ThresholdMixin, BaseAutoML):
    """The estimator of `evofit fit` for targets of both kinds: float columns of `y` are numbers.

    Probabilities and intervals come from each target's own estimator, in `named_estimators_`.
    """

    def predict(self, X: Any, *, tables: Tables = None) -> Array:
        """Return (rows, targets) values and labels."""
        X = join_tables(self, X, tables)
        return self._get_model().predict(X, self._thread_count, type(self).__name__)
