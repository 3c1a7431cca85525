"""What `refit` takes from a fitted model: its columns, features, members and their weights."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from evofit.automl.dataset import Dataset
from evofit.automl.genome import CandidateConfig
from evofit.automl.summary import FitSummary
from evofit.ensemble.model import Model
from evofit.features.expressions import Expression, Operation, get_input_indices
from evofit.learners import Learner, get_builtin_learners
from evofit.learners.custom import CustomLearner
from evofit.model_selection.sampling import SamplingPlan
from evofit.objectives.losses import Classification
from evofit.objectives.targets import find_class_indices, format_class_names
from evofit.space import Choice
from evofit.tables.encoder import TableEncoder
from evofit.utils.errors import EvofitError

SHARED_PARAM = "shared"  # marks a candidate that was fitted to all targets at once
_SPEC_KEYS = ("setting", "weight", "planned", "seconds")
_MIN_TIME_FACTOR = 0.5
_TIME_FRACTION = 0.22  # of the search's time, for training; the rest of a third is overhead
_MIN_PARALLEL_SECONDS = 4.0  # of training; less does not repay starting the workers
_MIN_VALIDATION_ROWS = 5000  # in a smaller table, every row is validated
_MAX_PARTITION_COUNT = 8


class MemberSpec(NamedTuple):
    """How to train a member again. `planned_seconds` and `seconds` are those of one fold."""

    config: CandidateConfig
    weight: float
    planned_seconds: float
    seconds: float

    def to_data(self) -> dict[str, Any]:
        return dict(zip(_SPEC_KEYS, (self.config.to_data(), *self[1:]), strict=True))

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> MemberSpec:
        config, *numbers = (data[key] for key in _SPEC_KEYS)
        return cls(CandidateConfig.from_data(config), *numbers)


@dataclass(frozen=True)
class ModelTemplate:
    """The `members` of one target's fitted `model`, and the `learners` that they need."""

    model: Model
    summary: FitSummary
    members: list[MemberSpec]
    learners: dict[str, Learner]

    @classmethod
    def from_model(cls, model: Model, summary: FitSummary) -> ModelTemplate:
        if summary.member_specs is None:
            raise EvofitError(
                "This model was saved by an earlier evofit, which did not store what refit needs. "
                "Fit it again, or resume its run directory."
            )
        members, learners = list(map(MemberSpec.from_data, summary.member_specs)), {}
        custom = {i: x.fold_models[0] for i, x in enumerate(model.members) if x.is_custom}
        for index, member in enumerate(members):
            name, params = member.config.learner, member.config.params
            if index not in custom:
                learners[name] = get_builtin_learners()[name]
                continue
            # The summary has only descriptions of a custom learner's values.
            estimator, preprocessor = (
                custom[index]["learner"]["estimator"],
                custom[index]["preparation"],
            )
            values = {key: x for key, x in estimator.get_params().items() if key in params}
            space = {key: Choice([value]) for key, value in values.items()}
            learners[name] = CustomLearner(estimator, space, name, frame=preprocessor is None)
            members[index] = member._replace(config=replace(member.config, params=params | values))
        return cls(model, summary, members, learners)

    def align_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the model's classes and positive class, and its target's name."""
        dataset = replace(dataset, target_name=self.summary.target_name or dataset.target_name)
        if not isinstance(objective := self.model.objective, Classification):
            return dataset
        indices = find_class_indices(objective.classes, format_class_names(dataset.classes), "y")
        raw_y = np.array([*indices, -1])[dataset.raw_y]
        return replace(
            dataset,
            classes=objective.classes,
            raw_y=raw_y,
            usable_rows=dataset.usable_rows[raw_y[dataset.usable_rows] >= 0],
            positive_index=objective.positive_index,
        )

    def copy_threshold(self, model: Model) -> None:
        """Give `model` a threshold that the user set. One that a metric tuned is tuned again."""
        threshold = self.model.threshold
        if threshold is not None and threshold != self.summary.threshold:
            model.set_threshold(threshold)

    def convert_members(self, encoder: TableEncoder) -> list[MemberSpec]:
        """Renumber the members' features for a new `encoder`, and drop those that it lacks."""
        indices = {spec.name: index for index, spec in enumerate(encoder.feature_specs)}
        mapping = [indices.get(spec.name, -1) for spec in self.model.encoder.feature_specs]

        def convert_config(config: CandidateConfig) -> CandidateConfig:
            converted = (_renumber_inputs(feature, mapping) for feature in config.features)
            return replace(
                config, features=tuple(x for x in converted if -1 not in get_input_indices(x))
            )

        return [member._replace(config=convert_config(member.config)) for member in self.members]


@dataclass(frozen=True)
class RefitPlan:
    """The targets' templates, and how much validation fits in a third of the search's time.

    Attributes:
        time_factor: on each member's planned time. It grows with the rows, and shrinks if the
            fewest folds would still take too long.
        is_timed: whether the search had a time budget, so that members stopped at a deadline.
        search_seconds: what the search would take on this table.
        has_final_fit: whether members that are validated on one fold are then trained on all rows.
    """

    templates: list[ModelTemplate]
    sampling: SamplingPlan
    time_factor: float
    is_timed: bool
    search_seconds: float
    worker_count: int
    has_final_fit: bool

    @classmethod
    def from_templates(
        cls,
        templates: list[ModelTemplate],
        row_count: int,
        search_seconds: float,
        worker_count: int,
        *,
        is_timed: bool,
    ) -> RefitPlan:
        summary = max((x.summary for x in templates), key=lambda summary: summary.row_count)
        growth = max(row_count / summary.row_count, 1.0)
        search_seconds = growth * (summary.search_seconds or search_seconds)
        members = [member for template in templates for member in template.members]
        # A shared member's time was divided among the targets.
        shared = {x.config.key: x.seconds for x in members if SHARED_PARAM in x.config.params}
        own = [x.seconds for x in members if SHARED_PARAM not in x.config.params]
        fold_seconds = growth * (sum(own) + len(templates) * sum(shared.values())) or 1e-3
        seconds = _TIME_FRACTION * search_seconds
        if min(seconds * worker_count, fold_seconds * summary.fold_count) < _MIN_PARALLEL_SECONDS:
            worker_count = 1
        affordable = math.floor(seconds * worker_count / fold_seconds)
        if summary.is_temporal:  # the final fit, on the latest rows too, costs one more
            count = partition_count = min(max(affordable - 1, 2), summary.fold_count)
        else:
            min_count = 1 if row_count >= 30_000 else 2 if row_count >= 10_000 else 3
            count = max(min(affordable, summary.fold_count), min_count)
            partition_count = min(row_count * count // _MIN_VALIDATION_ROWS, _MAX_PARTITION_COUNT)
        sampling = SamplingPlan(row_count, max(partition_count, count), count)
        fraction = seconds * worker_count / ((count + summary.is_temporal) * fold_seconds)
        factor = growth * (min(max(fraction, _MIN_TIME_FACTOR), 1.0) if is_timed else 1.0)
        return cls(
            templates, sampling, factor, is_timed, search_seconds, worker_count, affordable > 1
        )

    @property
    def learners(self) -> dict[str, Learner]:
        """A constant model has no learner, but a fit needs one."""
        learners = {name: x for each in self.templates for name, x in each.learners.items()}
        return learners or {"linear": get_builtin_learners()["linear"]}

    def select_target(self, index: int) -> RefitPlan:
        return replace(self, templates=[self.templates[index]])

    def list_shared_configs(self) -> list[tuple[CandidateConfig, float]]:
        """Return each member that is fitted to all targets at once, and its planned seconds."""
        members = (member for template in self.templates for member in template.members)
        return [
            (remove_shared_param(member.config), self.time_factor * member.planned_seconds)
            for member in members
            if SHARED_PARAM in member.config.params
        ]


def remove_shared_param(config: CandidateConfig) -> CandidateConfig:
    return replace(config, params={k: v for k, v in config.params.items() if k != SHARED_PARAM})


def _renumber_inputs(expression: Expression, mapping: list[int]) -> Expression:
    if isinstance(expression, int):
        return mapping[expression]
    operands = [_renumber_inputs(operand, mapping) for operand in expression.operands]
    return Operation(expression.name, *operands, *expression[1 + len(operands) :])
