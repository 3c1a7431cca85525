"""Typed summaries of a fit. Each is stored as the last journal record of kind "summary"."""
# ruff: noqa: RUF009 (`_make_field` returns a dataclass field)

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Self, TypedDict

from evofit.utils.serialization import serialize_fields, stored_as

SUMMARY_KIND = "summary"
type Record = dict[str, Any]


class LeaderboardRow(TypedDict):
    model: str
    score: float
    weight: float
    fit_seconds: float
    predict_ms: float
    repeats: int
    features: int
    params: Record


class HorizonScore(TypedDict):
    """One window's score when predicted from far back, and from the rows just before it."""

    distance: list[float]
    score: float
    near_distance: list[float]
    near_score: float


class HorizonSummary(TypedDict):
    """`distance` is the holdout's [min, max] time since the last training row, in `unit`."""

    unit: str
    distance: list[float]
    scores: list[HorizonScore]


class TargetSummary(TypedDict):
    """One target of a multi-output fit. `folder` is its subdirectory of the run directory."""

    metric: str
    direction: str
    score: float
    score_interval: list[float]
    baseline: float
    rows: int
    trials: int
    folder: str
    made_of: str


def _make_field(key: str, **options: Any) -> Any:
    return field(metadata=stored_as(key), **options)


@cache
def _get_field_names(cls: type[Summary]) -> dict[str, str]:
    return {each.metadata["stored_key"]: each.name for each in fields(cls)}


@dataclass(kw_only=True)
class Summary(Mapping[str, Any]):
    """The fields that every fit has. It is also a mapping from stored keys: `summary["rows"]`.

    Attributes:
        score, score_interval, baseline_score: on the holdout rows; NaN if there are none.
        columns: each input column's name, type and note.
        notes, problems: messages for the user. Problems are also raised as warnings.
    """

    metric: str = _make_field("metric")
    score: float = _make_field("score")
    score_interval: list[float] = _make_field(
        "score_interval", default_factory=lambda: [math.nan] * 2
    )
    baseline_score: float = _make_field("baseline")
    stop_reason: str = _make_field("stopped")
    trial_count: int = _make_field("trials")
    seconds: float = _make_field("seconds", default=0.0)
    columns: list[dict[str, str]] = _make_field("columns")
    notes: list[str] = _make_field("notes")
    problems: list[str] = _make_field("problems", default_factory=list)

    def to_data(self) -> Record:
        return {"kind": SUMMARY_KIND, **serialize_fields(self)}

    @classmethod
    def from_data(cls, record: Mapping[str, Any]) -> Self:
        names = _get_field_names(cls)
        return cls(**{name: record[key] for key, name in names.items() if key in record})

    def __getitem__(self, key: str) -> Any:
        return getattr(self, _get_field_names(type(self))[key])

    def __iter__(self) -> Iterator[str]:
        return iter(_get_field_names(type(self)))

    def __len__(self) -> int:
        return len(fields(self))


@dataclass(kw_only=True)
class FitSummary(Summary):
    """The summary of a fit to one target. A field that was not measured is None, NaN or empty.

    Attributes:
        split_kind: "random", "groups" or "time".
        portfolio_size: the number of trials in the first generation.
        selection_score: the ensemble's score on the selection rows, which is optimistic.
        holdout: "rows", with "r2" and "residuals", or "accuracy", "confusion" and "calibration".
        leaderboard: the ensemble, then the candidates, best first.
        univariate_scores: per column, the fraction of the target's variance that it explains.
        baseline_prediction: (outputs,) the best constant prediction, on the objective's scale.
        profile: the stored histogram of each column.
        errors: "rows", "mean", "segments", "over_time" and "precision_recall", out of fold.
        horizon: under time splits, how far ahead the scores were measured.
        naive_scores: holdout scores by naive forecast, where a series repeats over time.
        threshold: the fitted decision threshold of a binary classifier.
        member_specs: how `refit` trains each member again.
        search_seconds: after `refit`, what the original search would take on these rows.
    """

    target_name: str | None = _make_field("target", default=None)
    classes: list[str] = _make_field("classes")
    positive_index: int = _make_field("positive", default=1)
    direction: str = _make_field("direction")
    row_count: int = _make_field("rows")
    fold_count: int = _make_field("folds")
    split_kind: str = _make_field("splits", default="random")
    portfolio_size: int = _make_field("recipes", default=0)
    max_predict_ms: float | None = _make_field("max_predict_ms", default=None)
    ensemble_method: str = _make_field("method")
    candidate_keys: list[str] | None = _make_field("members", default=None)
    selection_score: float = _make_field("search_score")
    baseline_name: str = _make_field("baseline_name", default="the mean")
    holdout: Record = _make_field("audit")
    leaderboard: list[LeaderboardRow] = _make_field("leaderboard")
    generated_features: list[Record] = _make_field("features", default_factory=list)
    feature_search_history: list[Record] = _make_field("breeding", default_factory=list)
    evaluated_feature_count: int = _make_field("features_tried", default=0)
    univariate_scores: dict[str, float] = _make_field("strengths")
    baseline_prediction: list[float] | None = _make_field("constant", default=None)
    profile: list[Record] | None = _make_field("profile", default=None)
    errors: Record = _make_field("errors", default_factory=dict)
    horizon: HorizonSummary | None = _make_field("horizon", default=None)
    naive_scores: dict[str, float] = _make_field("naive_scores", default_factory=dict)
    threshold: float | None = _make_field("threshold", default=None)
    member_specs: list[Record] | None = _make_field("member_specs", default=None)
    search_seconds: float | None = _make_field("search_seconds", default=None)

    @property
    def positive_class(self) -> str | None:
        return self.classes[self.positive_index] if len(self.classes) == 2 else None

    @property
    def is_temporal(self) -> bool:
        return self.split_kind == "time"


@dataclass(kw_only=True)
class MultiOutputSummary(Summary):
    """The summary of a fit to several targets. Scores are means, and NaN if the metrics differ."""

    targets: dict[str, TargetSummary] = _make_field("targets")
