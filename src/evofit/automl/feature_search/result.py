"""The results of feature search rounds, and their summary."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from evofit.features.expressions import Expression, Operation, format_expression, get_input_indices
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as

if TYPE_CHECKING:
    from evofit.tables.encoder import TableEncoder

_MAX_SUMMARY_GENERATIONS = 200


class FeatureSearchResult(NamedTuple):
    """The confirmed features with their gains, and each generation's operators and columns."""

    features: dict[Expression, float]
    history: list[dict[str, Any]]
    evaluated_count: int
    seconds: float


@dataclass
class RoundRecord:
    """`improvement` is the relative fall in the reference model's loss; 0 for a rejected round."""

    trial_number: int = field(metadata=stored_as("trial"))
    features: list[Expression] = field(metadata=stored_as("features"))
    gains: list[float] = field(metadata=stored_as("gains"))
    improvement: float = field(metadata=stored_as("improvement"))
    evaluated_count: int = field(metadata=stored_as("candidates"))
    seconds: float = field(metadata=stored_as("seconds"))
    history: list[dict[str, Any]] = field(metadata=stored_as("history"))
    exclude_time_index: bool = field(default=False, metadata=stored_as("timeless"))


def summarize_feature_search(
    rounds: list[RoundRecord],
    selected: list[Expression],
    encoder: TableEncoder,
    classes: Array,
    aggregate_names: Collection[str] = (),
) -> dict[str, Any]:
    """Return the summary's entries for the `selected` features, best first, and the generations."""
    specs, columns = encoder.feature_specs, [column.name for column in encoder.columns]
    names = [f"({spec.name})" if spec.name in aggregate_names else spec.name for spec in specs]
    labels = [str(label) for label in classes]
    features: list[dict[str, Any]] = [
        {
            "formula": format_expression(feature, names, labels),
            "gain": gain,
            "round": number,
            "columns": [
                columns[j]
                for j in sorted({specs[i].column_index for i in get_input_indices(feature)})
            ],
            "operator": feature.operator.label,
        }
        for number, record in enumerate(rounds, 1)
        for feature, gain in zip(record.features, record.gains, strict=True)
        if feature in selected and isinstance(feature, Operation)
    ]
    generations = [
        {
            "round": number,
            "operators": generation["operators"],
            "columns": {columns[j]: weight for j, weight in generation["columns"]},
        }
        for number, record in enumerate(rounds, 1)
        for generation in record.history
    ]
    return {
        "features": sorted(features, key=lambda feature: -feature["gain"]),
        "breeding": generations[:: 1 + len(generations) // _MAX_SUMMARY_GENERATIONS],
        "features_tried": sum(record.evaluated_count for record in rounds),
    }
