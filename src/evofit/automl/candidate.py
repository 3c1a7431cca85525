"""A candidate: one configuration's results on every fold."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from evofit.automl.genome import CandidateConfig
from evofit.automl.jobs import DEFAULT_FOLD_SECONDS
from evofit.utils.arrays import Array
from evofit.utils.serialization import stored_as


@dataclass
class Candidate:
    """An attempt to fit a configuration on every fold. Only a complete one has arrays.

    Attributes:
        state: "complete", "dropped" (by racing), "skipped" (no time) or "failed".
        loss: on the selection rows; an estimate if dropped.
        predict_ms: the latency of one fold's model for one row.
        inverse_temperature: the calibration, which is already applied to `out_of_fold`.
        refit: "step", "planned" and "cost" of training on all rows; None if that is not to be done.
        reproducible: whether a job with `config` would fit it again.
        contribution: the fraction by which its probe, or its first fold, lowered the blend's loss.
        planned_seconds: for each fold; it sets a booster's learning schedule.
        out_of_fold: (oof rows, outputs).
        distant: the same rows, as the first temporal fold's model predicts them.
        models, final_models: those of the folds, and those trained on all rows.
    """

    config: CandidateConfig
    state: str = field(metadata=stored_as("state"))
    loss: float = field(default=math.nan, metadata=stored_as("loss"))
    seconds: float = field(default=0.0, metadata=stored_as("seconds"))
    predict_ms: float = field(default=math.nan, metadata=stored_as("predict_ms"))
    inverse_temperature: float = field(default=1.0, metadata=stored_as("inverse_temperature"))
    refit: dict[str, Any] | None = field(default=None, metadata=stored_as("refit"))
    reproducible: bool = field(default=True, metadata=stored_as("reproducible"))
    error: str | None = field(default=None, metadata=stored_as("error"))
    planned_seconds: float = field(default=DEFAULT_FOLD_SECONDS, metadata=stored_as("planned"))
    contribution: float = field(default=math.nan, metadata=stored_as("contribution"))
    out_of_fold: Array = field(default_factory=lambda: np.empty(0), repr=False)
    models: list[dict[str, Any]] = field(default_factory=list, repr=False)
    distant: Array | None = field(default=None, repr=False)
    final_models: list[dict[str, Any]] = field(default_factory=list, repr=False)

    def get_distant_predictions(self) -> Array:
        return self.out_of_fold if self.distant is None else self.distant

    def to_record(self) -> dict[str, Any]:
        """Return every field but the arrays, as JSON data."""
        values = {key: getattr(self, name) for key, name in _RECORD_FIELDS.items()}
        return {"setting": self.config.to_data(), **values}

    @classmethod
    def from_record(cls, config: CandidateConfig, record: dict[str, Any]) -> Candidate:
        return cls(
            config, **{name: record[key] for key, name in _RECORD_FIELDS.items() if key in record}
        )


_RECORD_FIELDS = {x.metadata["stored_key"]: x.name for x in fields(Candidate) if x.metadata}
