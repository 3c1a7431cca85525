"""Validation of `monotonic_constraints` and `additive`, against the table and the learners."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

from evofit.automl.config import AutoMLConfig
from evofit.automl.constraints import Constraints
from evofit.automl.dataset import Dataset
from evofit.learners import Learner, get_builtin_learners
from evofit.objectives.losses import Classification, Objective
from evofit.tables.columns import NumberColumn
from evofit.tables.encoder import TableEncoder, find_column_position
from evofit.tables.frames import get_column_names
from evofit.tables.inference import fit_declared_column
from evofit.utils.errors import EvofitError
from evofit.utils.formatting import format_list


def declare_monotonic_columns(config: AutoMLConfig, dataset: Dataset) -> Any:
    """Return `column_types` with the constrained columns as numbers, so none becomes a category."""
    frame, options = dataset.frame, dataset.parse_options
    names = get_column_names(frame) or [f"x{j}" for j in range(frame.shape[1])]
    signs = _get_signs_by_name(config, names, options.source)
    if not signs or not isinstance(config.column_types, Mapping | None):
        return config.column_types
    for name in signs:
        cells = frame.iloc[:, names.index(name)]
        try:
            if cells.dtype.kind == "M":
                raise EvofitError("it holds dates")
            fit_declared_column(name, "number", cells, options)
        except EvofitError as error:
            raise _make_type_error(name) from error
    return dict.fromkeys(signs, "number") | dict(config.column_types or {})


def resolve_constraints(
    config: AutoMLConfig, encoder: TableEncoder, objective: Objective
) -> Constraints:
    signs_by_name, signs = _get_signs_by_name(config, encoder.names, "X"), {}
    if signs_by_name and objective.n_classes > 2:
        raise EvofitError(
            "monotonic_constraints needs a numeric target or two classes; the target has "
            f"{objective.n_classes} classes."
        )
    if signs_by_name and config.exposure_column is not None:
        position = find_column_position(
            "exposure_column", config.exposure_column, encoder.names, "X"
        )
        if signs_by_name.get(name := encoder.names[position]) == -1:
            raise EvofitError(
                f"Predictions are proportional to {name!r}, so its sign cannot be -1."
            )
    orientation = (
        -1 if isinstance(objective, Classification) and not objective.positive_index else 1
    )
    for index, spec in enumerate(encoder.feature_specs):
        column = encoder.columns[spec.column_index]
        if isinstance(column, NumberColumn) and column.name in signs_by_name:
            signs[index] = orientation * signs_by_name.pop(column.name)
    if signs_by_name:
        raise _make_type_error(next(iter(signs_by_name)))
    return Constraints(signs, bool(config.additive))


def choose_constrained_learners(
    config: AutoMLConfig, learners: dict[str, Learner]
) -> dict[str, Learner]:
    """Add the additive learner to the default ones; with `additive`, it is the only one."""
    additive = {"additive": get_builtin_learners()["additive"]}
    if config.additive and config.text_model:
        raise EvofitError("text_model cannot be used with additive=True. Omit one of them.")
    if config.additive and config.learners is not None and learners != additive:
        raise EvofitError(
            f"additive=True has its own learner; got learners={list(learners)}. Omit learners."
        )
    if config.additive:
        return additive
    is_monotonic = bool(config.monotonic_constraints) and config.learners is None
    return dict(sorted((learners | additive).items())) if is_monotonic else learners


def filter_learners(
    config: AutoMLConfig, learners: dict[str, Learner], limits: Constraints, objective: Objective
) -> dict[str, Learner]:
    """Return the learners that can guarantee the constraints, with a warning for named others."""
    allowed = {name: x for name, x in learners.items() if limits.allows_learner(x, objective)}
    if config.learners is not None and (excluded := [x for x in learners if x not in allowed]):
        problem = f"{format_list(excluded)} cannot guarantee monotonic_constraints for this metric"
        if not allowed:
            raise EvofitError(f"{problem}. Add 'lightgbm' or 'additive' to learners, or omit it.")
        warnings.warn(f"{problem}, so the search excludes them.", stacklevel=2)
    return allowed


def _get_signs_by_name(config: AutoMLConfig, names: list[str], source: str) -> dict[str, int]:
    constraints = {} if config.monotonic_constraints is None else config.monotonic_constraints
    if not isinstance(constraints, Mapping):
        raise EvofitError(
            'monotonic_constraints must map columns to 1 or -1, as in {"debt": 1}; '
            f"got {constraints!r:.60}."
        )
    signs: dict[str, int] = {}
    for key, sign in constraints.items():
        if not isinstance(sign, Real) or isinstance(sign, bool) or sign not in (1, 0, -1):
            raise EvofitError(f"monotonic_constraints[{key!r}] must be 1, -1 or 0; got {sign!r}.")
        name = names[find_column_position("monotonic_constraints", key, names, source)]
        if signs.setdefault(name, int(float(sign))) != sign:
            raise EvofitError(f"monotonic_constraints gives {name!r} two directions.")
    return {name: sign for name, sign in signs.items() if sign}


def _make_type_error(name: str) -> EvofitError:
    return EvofitError(
        f"monotonic_constraints needs numeric columns, and {name!r} is not one. Convert it to "
        "numbers in the order that you intend, or remove its constraint."
    )
