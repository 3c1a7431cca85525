"""The parameters of one AutoML fit: as the user gave them, and resolved against the dataset."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from evofit.automl.dataset import Dataset
from evofit.automl.template import RefitPlan
from evofit.model_selection.splits import is_splitter, resolve_user_splits
from evofit.model_selection.time_order import parse_time_column
from evofit.model_selection.validation import SplitList
from evofit.objectives.metrics import Metric
from evofit.optimizers import Algorithm
from evofit.search.budget import Budget
from evofit.storage.files import PathLike
from evofit.utils.arrays import Array, resolve_seed
from evofit.utils.concurrency import resolve_n_jobs
from evofit.utils.errors import check_positive
from evofit.utils.serialization import stored_as

DEFAULT_TIME_BUDGET = 60
_MAX_STARTUP_FRACTION = 0.25  # of the time budget, so that a slow start still leaves a search


@dataclass(frozen=True, kw_only=True)
class AutoMLConfig:
    """The estimators' parameters, under the same names. `BaseAutoML` documents them.

    A field with a stored key changes what candidates learn, so a resumed run must repeat it.
    """

    time_budget: float | None = None
    max_trials: int | None = None
    metric: Any = None
    pos_label: Any = None
    exposure_column: str | int | None = None
    cv: Any = None
    time_column: str | int | None = None
    relations: Sequence[Any] | None = None
    column_types: Mapping[Any, str] | None = None
    optimizer: str | Algorithm = "auto"
    learners: Sequence[Any] | None = None
    breed_features: bool = True
    text_model: PathLike | None = field(default=None, metadata=stored_as("text_model"))
    exportable: bool = field(default=False, metadata=stored_as("exportable"))
    monotonic_constraints: Mapping[Any, int] | None = None
    additive: bool = field(default=False, metadata=stored_as("additive"))
    max_predict_ms: float | None = None
    n_jobs: int | None = None
    executor: Any = None
    trial_timeout: float | None = None
    run_dir: PathLike | None = None
    random_state: Any = None
    verbose: int = 1

    def __post_init__(self) -> None:
        check_positive("max_predict_ms", self.max_predict_ms, optional=True)
        check_positive("trial_timeout", self.trial_timeout, optional=True)

    @property
    def worker_count(self) -> int:
        return resolve_n_jobs(self.n_jobs)

    def start_budget(self, startup_seconds: float = 0.0) -> Budget:
        """Start the clock. `startup_seconds` were spent earlier, on imports and reading files."""
        is_unbounded = self.time_budget is None and self.max_trials is None
        budget = Budget(self.max_trials, DEFAULT_TIME_BUDGET if is_unbounded else self.time_budget)
        max_seconds = _MAX_STARTUP_FRACTION * (budget.time_limit or 0)
        budget.charge_seconds(min(startup_seconds, max_seconds))
        return budget

    def serialize_options(self) -> dict[str, Any]:
        """Return the fields that have a stored key and are set, by that key."""
        return {
            each.metadata["stored_key"]: str(value) if isinstance(value, os.PathLike) else value
            for each in fields(self)
            if each.metadata and (value := getattr(self, each.name))
        }


@dataclass(frozen=True)
class FitRequest:
    """A config and a dataset, with the values that depend on both.

    Attributes:
        cv: None, a fold count or "time". A splitter or a list is resolved into `splits` instead.
        times: (rows,) the values of `time_column`.
        refit: if set, its members are trained again and there is no search.
    """

    config: AutoMLConfig
    dataset: Dataset
    metric: Metric
    cv: int | str | None
    splits: SplitList | None
    times: Array | None
    seed: int
    refit: RefitPlan | None = None

    @classmethod
    def resolve(
        cls,
        config: AutoMLConfig,
        dataset: Dataset,
        stored: Mapping[str, Any] | None = None,
        refit: RefitPlan | None = None,
    ) -> FitRequest:
        """`stored` is a resumed run's settings, which supply the default seed and `pos_label`."""
        stored = stored or {}
        dataset = dataset if refit else dataset.set_positive_class(config.pos_label, stored)
        seed = resolve_seed(
            stored.get("seed") if config.random_state is None else config.random_state
        )
        frame, cv, times, order, splits = dataset.frame, config.cv, None, None, None
        if config.time_column is not None:
            types = config.column_types or {}
            times = parse_time_column(frame, config.time_column, types, dataset.parse_options)
            order = times.argsort(kind="stable")
        if is_splitter(cv):
            splits, cv = resolve_user_splits(cv, frame, dataset.raw_y, dataset.groups, order), None
        if config.exposure_column is not None:
            dataset = dataset.set_exposure(config.exposure_column)
            types = {**(config.column_types or {}), config.exposure_column: "number"}
            config = replace(config, column_types=types)
        metric = Metric.resolve(config.metric, len(dataset.classes))
        return cls(config, dataset, metric, cv, splits, times, seed, refit)
