"""Turn the arguments of `refit` into those of an ordinary fit."""

from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from evofit.automl.config import AutoMLConfig
from evofit.automl.dataset import Dataset
from evofit.automl.multioutput.targets import Target
from evofit.automl.template import ModelTemplate, RefitPlan
from evofit.ensemble.multioutput import prefix_target_errors
from evofit.estimators.mixins import match_target_columns
from evofit.storage.run_directory import HEADER_FILENAME
from evofit.tables.columns import DateColumn
from evofit.tables.encoder import find_column_position
from evofit.tables.frames import FileTable, get_parse_options, to_frame
from evofit.utils.errors import EvofitError


def prepare_refit(
    estimator: Any, config: AutoMLConfig, X: Any, y: Any, sample_weight: Any, groups: Any
) -> tuple[AutoMLConfig, list[Target], RefitPlan]:
    """`config` has the fitted `estimator`'s parameters, and `X` its related tables' columns."""
    templates = [ModelTemplate.from_model(*target) for target in estimator._targets]
    summary = templates[0].summary
    if config.run_dir is not None and Path(config.run_dir, HEADER_FILENAME).exists():
        raise EvofitError(f"{config.run_dir} already holds a run. Choose another run directory.")
    if groups is None and summary.split_kind == "groups":
        raise EvofitError(
            "The model was fitted with groups, and its score would be optimistic without them. "
            "Pass groups (--groups) to refit too."
        )
    table = _select_columns(estimator, X, config.time_column)
    related, time_column = None, config.time_column
    if (features := estimator._relational) is not None:
        from evofit.relational.training_table import RelationalTable

        is_common = time_column is not None and table.frame[str(time_column)].nunique(False) == 1
        related = RelationalTable(features, table, None, is_common)
        time_column = None if is_common else time_column
    targets = []
    for template, column in zip(templates, match_target_columns(estimator.model_, y), strict=True):
        name, classify = str(template.summary.target_name), bool(template.summary.classes)
        with prefix_target_errors(name) if len(templates) > 1 else nullcontext():
            dataset = Dataset.from_arguments(
                table, column, sample_weight, groups, classify=classify
            )
            targets.append(Target(name, replace(template.align_dataset(dataset), related=related)))

    # A list of splits is of the old rows.
    cv = config.cv if isinstance(config.cv, Integral | str) or hasattr(config.cv, "split") else None
    if cv is None and summary.is_temporal and config.time_column is None:
        cv = "time"
    # Dates are left to inference, which also recognizes those that are stored as numbers.
    columns = [column for each in templates for column in each.model.encoder.columns]
    declared = {
        find_column_position("column_types", key, estimator.model_.encoder.names, "X")
        for key in config.column_types or {}
    }
    names = {estimator.model_.encoder.names[position] for position in declared}
    types = {
        x.name: x.STORED_NAME for x in columns if x.name in names or not isinstance(x, DateColumn)
    }
    plan = RefitPlan.from_templates(
        templates,
        _count_rows(config, targets, templates),
        estimator.summary_.seconds,
        config.worker_count,
        is_timed=config.start_budget().time_limit is not None,
    )
    config = replace(
        config,
        cv=cv,
        time_column=time_column,
        column_types=types,
        n_jobs=plan.worker_count,
        random_state=estimator.records_.settings["seed"],
    )
    return config, targets, plan


def _select_columns(estimator: Any, X: Any, time_column: Any) -> FileTable:
    """Return `X` with the model's columns, in their order. Those that it dropped are empty."""
    frame, options, encoder = to_frame(X), get_parse_options(X), estimator.model_.encoder
    models, caller_name = [model for model, _ in estimator._targets], type(estimator).__name__
    if any(model.reads_frame for model in models):
        return FileTable(encoder.select_columns(frame, caller_name, options), options)
    names = [column.name for model in models for column in model.encoder.columns]
    if time_column is not None:
        names.append(
            encoder.names[find_column_position("time_column", time_column, encoder.names, "X")]
        )
    names = list(dict.fromkeys(names))
    selected = frame.iloc[:, encoder.find_column_indices(names, frame, caller_name, options)]
    selected = selected.set_axis(names, axis=1).reindex(columns=encoder.names)
    labels = encoder.names if encoder.has_names else range(len(encoder.names))
    return FileTable(selected.set_axis(labels, axis=1), options)


def _count_rows(config: AutoMLConfig, targets: list[Target], templates: list[ModelTemplate]) -> int:
    """Use every row, unless a search with this time budget would have had to sample them."""
    time_limit = config.start_budget().time_limit
    affordable = max(x.dataset.plan_sampling(time_limit, 1).row_count for x in targets)
    usable = len(np.unique(np.concatenate([x.dataset.usable_rows for x in targets])))
    if affordable == max(len(x.dataset.usable_rows) for x in targets):
        return usable
    return min(usable, max(affordable, *(x.summary.row_count for x in templates)))
