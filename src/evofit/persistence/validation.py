"""Run a loaded model on a few rows, to find inconsistent parts before it is used.

It calls the public methods, and so covers every learner and transformer alike.
"""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from evofit.utils.errors import MissingExtraError
from evofit.utils.serialization import check_integrity

_ROW_COUNT = 5  # more than one or two, against which an array of the wrong shape could broadcast


def validate_loaded_model(estimator: Any, content: dict[str, Any]) -> None:
    """`estimator` was built from `content`. It predicts rows of missing values."""
    if hasattr(estimator, "make_future_frame"):  # a Forecaster forecasts one series as it loads
        return
    # A user's own estimator need not accept missing values.
    if _has_key(content | {"records": None}, "estimator"):
        return
    if hasattr(estimator, "estimators_"):
        for single in estimator.estimators_:
            validate_loaded_model(single, {})
        return
    is_autoencoder = hasattr(estimator, "transform")
    accepts_missing = not is_autoencoder or content.get("norms") is not None
    cells = np.full((_ROW_COUNT, estimator.n_features_in_), np.nan if accepts_missing else 0.0)
    X = pd.DataFrame(cells, columns=getattr(estimator, "feature_names_in_", None))
    if getattr(estimator, "relations", None):
        X = X.reindex(columns=estimator.model_.encoder.names)
    if exposure := getattr(getattr(estimator, "model_", None), "exposure", None):
        X.isetitem(exposure.position, 1.0)
    with warnings.catch_warnings(action="ignore"), suppress(MissingExtraError):
        if is_autoencoder and estimator.loss == "custom":  # the loss function is not stored
            outputs = estimator.transform(X)
        elif is_autoencoder:
            outputs = estimator.assess(X).to_numpy(float)
        elif hasattr(estimator, "predict_proba"):
            outputs = estimator.predict_proba(X)
            has_all_classes = outputs.shape[1:] == estimator.classes_.shape
            check_integrity(has_all_classes, "its classes and outputs disagree")
            estimator.decide(outputs)
        else:
            outputs = estimator.predict(X)
        check_integrity(len(outputs) == _ROW_COUNT, "it does not give one output per row")
        check_integrity(not np.isnan(outputs).any(), "its outputs are NaN")


def _has_key(data: Any, key: str) -> bool:
    if isinstance(data, dict):
        return key in data or _has_key(list(data.values()), key)
    return isinstance(data, list) and any(_has_key(item, key) for item in data)
