"""Parse a file's target column, and infer whether the task is classification."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from evofit.tables.cells import (
    factorize_strings,
    is_missing_marker,
    normalize_level,
    normalize_value,
)
from evofit.tables.columns import NumberColumn
from evofit.tables.frames import ParseOptions
from evofit.tables.number_inference import infer_number_column
from evofit.utils.errors import EvofitError

_MAX_INTEGER_CLASSES = 10


def parse_target(
    cells: pd.Series, options: ParseOptions, is_classification: bool | None
) -> tuple[pd.Series, bool, str]:
    """Return the target, `is_classification` (inferred if None), and the inference's reason."""
    name, reason = str(cells.name), "the target is text"
    numeric = infer_number_column(name, cells, options)
    if is_classification is False or (numeric and is_classification is None):
        column = replace(numeric[0], allows_unparsed=False) if numeric else NumberColumn(name)
        values = column.parse(cells, options)
        distinct = np.unique(values[~np.isnan(values)])
        is_integer = bool((distinct == distinct.round()).all())
        max_classes = min(_MAX_INTEGER_CLASSES, max(2, len(values) // 3)) if is_integer else 2
        noun = "integers" if is_integer else "numbers"
        reason = f"the target has {len(distinct):,} distinct {noun}"
        if is_classification is False or len(distinct) > max_classes:
            return pd.Series(values, name=name), False, reason
    labels = _parse_labels(cells, is_numeric=numeric is not None)
    if is_classification is None and labels.nunique() > max(20, len(labels) / 2):
        raise EvofitError(
            f"Column {name!r} is text with {labels.nunique():,} values in {len(labels):,} rows, "
            f"such as {labels.dropna().iloc[0]!r:.40}. "
            "Check --target, or pass --task classification."
        )
    return labels, True, reason


def _parse_labels(cells: pd.Series, is_numeric: bool) -> pd.Series:
    """Return class labels as written. Equivalent spellings take the most frequent one."""
    codes, texts = factorize_strings(cells)
    counts = Counter(dict(enumerate(np.bincount(codes, minlength=len(texts)).tolist())))
    keys = [
        text.removesuffix(".0") if is_numeric else normalize_value(normalize_level(text))
        for text in texts
    ]
    spellings: dict[str, str] = {}
    for i, _ in counts.most_common():
        spellings.setdefault(keys[i], texts[i])
    labels = np.array([spellings[key] or None for key in keys], object)
    if is_numeric:
        labels[is_missing_marker(texts)] = None
        # Integer labels sort numerically, and match those of a typed file.
        digits = [None if label is None else label.removesuffix(".0") for label in labels]
        if all(text is None or text.lstrip("-").isdecimal() for text in digits):
            labels = np.array([None if text is None else int(text) for text in digits], object)
    return pd.Series(labels[codes], name=cells.name, dtype=object)
