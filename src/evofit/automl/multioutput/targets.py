"""The columns of a 2-D `y`, each validated as a target of its own."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from evofit.automl.dataset import Dataset
from evofit.ensemble.multioutput import prefix_target_errors
from evofit.tables.frames import FileTable, find_columns, get_parse_options, to_frame
from evofit.utils.errors import EvofitError

TARGET_IDENTITIES_KEY = "values of"  # in the run settings


class Target(NamedTuple):
    name: str
    dataset: Dataset


def is_multioutput(y: Any) -> bool:
    """One column counts as one target, as it does for scikit-learn's forests."""
    shape = y.shape if hasattr(y, "shape") else np.asarray(y, object).shape
    return len(shape) == 2 and shape[1] > 1


def split_target_columns(y: Any) -> dict[str, pd.Series]:
    """Return the columns by name. Those of an array are named "0", "1" and so on."""
    frame = to_frame(y)
    names = [str(label) for label in frame.columns]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise EvofitError(f"The columns of y must have unique names; {count} are named {name!r}.")
    return {name: frame.iloc[:, index].rename(name) for index, name in enumerate(names)}


def read_targets(X: Any, y: Any, sample_weight: Any, groups: Any, kind: str | None) -> list[Target]:
    """`kind` is "regressor" or "classifier". With None, all but float columns are labels."""
    table, targets = FileTable(to_frame(X), get_parse_options(X)), []
    for name, column in split_target_columns(y).items():
        classify = kind == "classifier" if kind else column.dtype.kind != "f"
        with prefix_target_errors(name):
            arguments = table, column, sample_weight, groups
            dataset = Dataset.from_arguments(*arguments, classify=classify)
        targets.append(Target(name, dataset))
    return targets


def set_positive_classes(
    targets: list[Target], pos_label: Any, stored: Mapping[str, Any]
) -> list[Target]:
    """`pos_label` is a dict by target, or one label for every binary target that has it."""
    names, labels = [target.name for target in targets], {}
    if isinstance(pos_label, Mapping):
        indices = find_columns(list(map(str, pos_label)), names, "y")
        labels = {names[j]: label for j, label in zip(indices, pos_label.values(), strict=True)}
    elif pos_label is not None:
        for name, dataset in targets:
            with suppress(EvofitError):
                dataset.set_positive_class(pos_label, {})
                labels[name] = pos_label
        if not labels:
            raise EvofitError(f"pos_label must be a class of a binary target; got {pos_label!r}.")
    updated, identities = [], stored.get(TARGET_IDENTITIES_KEY, {})
    for name, dataset in targets:
        with prefix_target_errors(name):
            identity = identities.get(name, {})
            updated.append(Target(name, dataset.set_positive_class(labels.get(name), identity)))
    return updated
