"""Convert a model of format 1 or 2 to the format 3 data of the same function."""

from dataclasses import replace
from typing import Any

import numpy as np

from evofit.preprocessing.base import Transformer
from evofit.preprocessing.encoding import OneHotEncoder, TargetEncoder
from evofit.preprocessing.imputation import MedianImputer, MissingIndicator
from evofit.preprocessing.neighbors import NeighborFeatures
from evofit.preprocessing.preprocessor import Preprocessor
from evofit.preprocessing.projection import Projection
from evofit.preprocessing.scaling import DEFAULT_CLIP_LIMIT, QuantileNormalizer, SoftClipScaler
from evofit.utils.serialization import deserialize_fields

type Data = dict[str, Any]

LAST_FORMAT = 2


def convert_model(old: Data) -> Data:
    target, meta_learner = old["target"], dict(old["combiner"])
    class_count, empty = len(target["classes"]), np.empty(0, np.intp)
    objective = {"kind": "SquaredError", "centre": target["mean"], "scale": target["scale"]}
    if class_count:
        objective = {"kind": "Classification", "classes": target["classes"]}
    meta_learner["inverse_temperature"] = meta_learner.pop("power")
    members = [
        {
            "learner": part["learner"],
            "models": [convert_fold_model(x, part["learner"], class_count) for x in part["models"]],
            "inverse_temperatures": part["powers"],
            "in_logs": part.get("in_logs", False),
        }
        for part in old["parts"]
    ]
    return {
        "encoder": old["encoder"],
        "dtype": "float32",
        "task": objective,
        "unknown_levels": {"columns": empty, "unknown": empty, "draws": empty.reshape(1, 0)},
        "parts": members,
        "combiner": meta_learner,
        "decision_weights": old["favour"],
    }


def convert_fold_model(old: Data, learner: str, class_count: int) -> Data:
    state = old["learner"] | {"link": "logit" if class_count else "identity"}
    if "estimator" in state:
        state["units"] = None
    elif learner == "catboost":
        from evofit.learners.trees._catboost_format import read_cbm  # it imports Numba

        state["trees"] = read_cbm(state.pop("cbm").tobytes())
    elif learner == "knn":
        state |= {"quantile": None, "positive": bool(class_count)}
    if learner in ("knn", "kernel"):
        state["exact"] = False
    preprocessor = _convert_preprocessor(old["preparation"]).to_data()
    return {"preparation": preprocessor, "target": old["target"], "learner": state}


def _convert_preprocessor(old: Data) -> Preprocessor:
    numeric: list[Transformer] = [MedianImputer(old["numeric"], old["medians"])]
    if old["derived"]:
        numeric.append(replace(_convert_projection(old["derived"]), exact=False))
    numeric += [deserialize_fields(TargetEncoder, coding) for coding in old["coded"]]
    if neighbors := old.get("neighbourhoods"):
        keys = ("axes", "centre", "spread", "stretch", "points", "values")
        numeric.append(replace(NeighborFeatures(*(neighbors[key] for key in keys)), exact=False))
    scaler: Transformer | None = None
    if old["scaling"] and "marks" in old["scaling"]:
        scaler = deserialize_fields(QuantileNormalizer, old["scaling"])
    elif old["scaling"]:
        limit = np.full_like(old["scaling"]["centre"], DEFAULT_CLIP_LIMIT)
        scaler = deserialize_fields(SoftClipScaler, old["scaling"] | {"limit": limit})
    columns, codes = old["hot"]
    indicators = MissingIndicator(old["gaps"]), OneHotEncoder(columns, codes.astype(np.float32))
    return Preprocessor(numeric, scaler, [x for x in indicators if len(x.input_indices)])


def _convert_projection(old: Data) -> Projection:
    """Every kind of derived feature was a weighted sum of columns and of their logarithms."""
    columns, weights = old["columns"], old["mix"]
    if old["kind"] == "formulas":
        center, logs = old["centre"], (old["lowest"], old["shifts"])
        ones = np.ones_like(center)
        return Projection(np.tile(columns, 2), *logs, center, ones, np.inf, weights.astype(float))
    ratios = old.get("ratios", np.empty((2, 0), np.intp))
    count, zeros = ratios.shape[1], np.zeros(ratios.size, np.float32)
    padded = np.pad(weights, ((0, 2 * count), (0, count)))
    padded[len(weights) :, weights.shape[1] :] = np.vstack([np.eye(count), -np.eye(count)])
    center, scale = np.append(old["mean"], zeros), np.append(old["spread"], zeros + 1)
    limit, columns = 3.0 if old["kind"] == "codes" else 1e6, np.append(columns, ratios)
    return Projection(columns, zeros, zeros, center, scale, limit, padded, old.get("bias"))
