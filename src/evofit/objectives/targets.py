"""Parse the per-row arguments of `fit`, and choose the objective for a regression target."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import DataConversionWarning

from evofit.objectives.links import EPSILON
from evofit.objectives.losses import Pinball, Regression, SquaredError, Tweedie
from evofit.objectives.metrics import Metric
from evofit.tables.cells import factorize_strings, normalize_code, normalize_level, normalize_value
from evofit.tables.columns import NumberColumn
from evofit.tables.frames import ParseOptions
from evofit.tables.limits import MAX_CLASSES
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError, suggest_name

_NEGATIONS = {"1": "0", "yes": "no", "y": "n", "t": "f"}  # by the affirmative; true counts as 1


def to_series(values: Any, name: str, row_count: int) -> pd.Series:
    """Rows are matched by position, never by index. `name` is the parameter's, for errors."""
    values = values.to_pandas() if hasattr(values, "to_pandas") else values
    if not isinstance(values, pd.Series | pd.DataFrame):
        has_missing = isinstance(values, list) and any(x is None or x is np.nan for x in values)
        values = np.asarray(values, object if has_missing else None)
    if values.ndim == 2 and values.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
        values = pd.DataFrame(values).iloc[:, 0]
    if values.ndim != 1 or len(values) != row_count:
        raise EvofitError(
            f"{name} should be a 1d array with one value for each of the {row_count} rows; got "
            f"shape {values.shape}."
        )
    if values.dtype.kind == "c":
        raise EvofitError(f"Complex data not supported in {name}.")
    return pd.Series(values, copy=False).reset_index(drop=True).infer_objects()


def read_weights(sample_weight: Any, row_count: int) -> Array:
    if sample_weight is None:
        return np.ones(row_count)
    weights: Array = to_series(sample_weight, "sample_weight", row_count).to_numpy(float)
    if len(invalid := weights[~np.isfinite(weights) | (weights < 0)]):
        raise EvofitError(f"sample_weight must be finite and not negative; got {invalid[0]}.")
    return weights


def read_groups(groups: Any, row_count: int) -> Array:
    codes, _ = pd.factorize(to_series(groups, "groups", row_count), use_na_sentinel=False)
    return np.asarray(codes)


def parse_target_values(column: pd.Series) -> Array:
    if column.dtype.kind == "M":
        raise EvofitError(f"The target must be real numbers; got {column.dtype}.")
    values = NumberColumn(str(column.name or "y")).parse(column, ParseOptions())
    if np.isinf(values).any():
        raise EvofitError("The target contains infinity. Correct those rows or leave them empty.")
    if np.isnan(values).all():
        raise EvofitError("The target is empty: every value is NaN.")
    return values


def parse_class_labels(column: pd.Series) -> tuple[Array, Array]:
    """Return the sorted classes, and each row's class index; -1 if its label is missing."""
    codes, uniques = pd.factorize(column)
    labels = pd.Series(uniques.tolist()).infer_objects().to_numpy()
    if column.dtype.kind in "iuf" and isinstance(column.dtype, np.dtype):
        labels = labels.astype(column.dtype)
    if labels.dtype.kind == "f" and not (np.isfinite(labels).all() and (labels % 1 == 0).all()):
        raise EvofitError(
            "Unknown label type: the target is continuous or has infinity. Use regression for it."
        )
    if len(labels) > MAX_CLASSES:
        raise EvofitError(
            f"The target has {len(labels):,} classes; the limit is {MAX_CLASSES:,}. "
            "Is it a quantity or an identifier?"
        )
    if len(labels) < 2:
        found = (
            f"one class, {labels.tolist()[0]!r}" if len(labels) else "no class: every value is NaN"
        )
        raise EvofitError(f"The target has {found}. A classifier needs at least two.")
    is_mixed = labels.dtype == object and len({isinstance(x, str) for x in labels}) > 1
    order = np.argsort([repr(x) for x in labels] if is_mixed else labels)
    return labels[order], np.append(order.argsort(), -1)[codes]


def format_class_names(classes: Array) -> list[str]:
    codes, texts = factorize_strings(pd.Series(classes))
    return [texts[code] for code in codes]


def find_class_indices(classes: Array, texts: list[str], parameter: str) -> list[int]:
    """Match exactly, then by value (1.0 for 1), then loosely (Yes for yes); -1 for no text."""
    names = format_class_names(classes)
    normalizers: tuple[Callable[[str], str], ...] = (
        str,
        lambda x: normalize_value(normalize_level(x)),
        lambda x: normalize_code(normalize_level(x)),
    )

    def find_index(text: str) -> int:
        for normalize in normalizers:
            matches = [i for i, name in enumerate(names) if normalize(name) == normalize(text)]
            if len(matches) == 1:
                return matches[0]
        if not text:
            return -1
        remedy = " Correct those rows or leave them empty." * (parameter == "y")
        raise EvofitError(
            f"{parameter} contains {text!r:.60}, which is not one of the model's classes. "
            f"{suggest_name(text, names, 'They are')}{remedy}"
        )

    return list(map(find_index, texts))


def choose_positive_index(classes: Array, y: Array, pos_label: Any = None) -> int:
    """Return `pos_label`'s index. The default is the affirmative class, and else the rarer one."""
    if pos_label is not None:
        if len(classes) != 2:
            found = f"{len(classes)} classes" if len(classes) else "a numeric target"
            raise EvofitError(f"pos_label={pos_label!r} requires two classes; got {found}.")
        return find_class_indices(classes, [str(pos_label).strip() or "''"], "pos_label")[0]
    if len(classes) != 2:
        return 1
    keys = [normalize_code(normalize_level(name)) for name in format_class_names(classes)]
    for index in (0, 1):
        if _NEGATIONS.get(keys[index]) == keys[1 - index]:
            return index
    return int(2 * y.sum() <= len(y))


def make_regression_objective(values: Array, metric: Metric) -> Regression:
    kind, parameter = metric.training_loss
    lower_bound = 0.0 if _is_bounded_at_zero(values) else -np.inf
    if kind == "squared log":
        _check_target_domain(values < 0, "negative", metric)
        return SquaredError(*_compute_mean_and_std(np.log1p(values)), 0.0, log_scale=True)
    if kind == "deviance" and parameter >= 1:
        _check_target_domain(values < 0, "negative", metric)
        _check_target_domain((values == 0) & (parameter >= 2 or not values.any()), "zero", metric)
        mean = _compute_mean_and_std(values)[0]
        return Tweedie(0.0, mean, EPSILON * mean, power=min(parameter, 2))
    if kind in ("pinball", "percentage"):
        is_relative = kind == "percentage"
        _check_target_domain((values == 0) & is_relative, "zero", metric)
        low, median, high = np.quantile(values, [0.02, 0.5, 0.98], method="nearest").tolist()
        # That range is four standard deviations of a normal sample, and is robust to outliers.
        scale = (high - low) / 4 or _compute_mean_and_std(values)[1]
        return Pinball(median, scale, lower_bound, 0.5 if is_relative else parameter, is_relative)
    return SquaredError(*_compute_mean_and_std(values), lower_bound)


def _compute_mean_and_std(values: Array) -> tuple[float, float]:
    scale = float(np.abs(values).max()) or 1.0  # so that squares neither overflow nor underflow
    return scale * float((values / scale).mean()), scale * float((values / scale).std()) or 1.0


def _is_bounded_at_zero(values: Array) -> bool:
    """True for amounts and counts, and false for a trend that has not reached zero yet."""
    if values.min() < 0:
        return False
    mean, std = _compute_mean_and_std(values)
    is_skewed = np.mean(((values - mean) / std) ** 3) > 0.3
    return bool(is_skewed or np.mean(values == 0) > 0.02 or np.mean(values < 0.2 * mean) > 0.15)


def _check_target_domain(is_invalid: Array, description: str, metric: Metric) -> None:
    if is_invalid.any():
        raise EvofitError(
            f"metric={metric.name!r} is undefined where the target is {description}, as it is in "
            f"{is_invalid.sum():,} row(s). Choose another metric, such as 'mae' or 'rmse'."
        )
