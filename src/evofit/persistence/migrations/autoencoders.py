"""Convert a stored autoencoder to the current format."""

from typing import Any

from evofit.autoencoder.density.index_features import IndexFeatures
from evofit.utils.serialization import serialize_fields


def migrate_autoencoder(content: dict[str, Any]) -> dict[str, Any]:
    if "inputs" not in content:
        content = _convert_to_format_3(content)
    return content if "roles" in content["inputs"] else _convert_to_format_4(content)


def _convert_to_format_3(content: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 take only numbers, have no imputer, and score rows by reconstruction."""
    count, names = len(content["layers"][0]["low"]), content["columns"]
    inputs = {"names": names or [f"x{j}" for j in range(count)], "named": bool(names)}
    scoring = {"norms": None, "anomaly_score": "reconstruction", "cutoff": None}
    return content | scoring | {"inputs": inputs, "column_types": []}


def _convert_to_format_4(content: dict[str, Any]) -> dict[str, Any]:
    """Format 3 scores with mixtures alone, counts absolute time, and has no level classifiers."""
    inputs, density = content["inputs"], content["norms"]
    indices = range(len(inputs.get("encoder", inputs)["names"]))
    roles = ["identifier" if j in inputs.get("identifiers", ()) else "value" for j in indices]
    if density is not None:
        index_features = IndexFeatures.make_empty(len(density["detector"]["scored"]))
        density = density | {
            "detector": density["detector"] | {"neighbors": [], "neighbor_weight": 0.0},
            "index_features": serialize_fields(index_features),
        }
    return content | {
        "inputs": inputs | {"roles": roles, "level_classifiers": []},
        "norms": density,
    }
