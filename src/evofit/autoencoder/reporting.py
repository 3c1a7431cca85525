"""The parts of a report that need the table: the most anomalous rows, and reconstructions."""

from typing import Any

import numpy as np
import pandas as pd

from evofit.autoencoder.estimator import Autoencoder
from evofit.autoencoder.network import ReconstructionLoss, reconstruct_scaled
from evofit.tables.frames import FileTable, get_parse_options, to_frame
from evofit.utils.arrays import Array

DEFAULT_REASON_COUNT = 3
_TOP_ROW_COUNT, _EXAMPLE_COUNT, _MAX_EXAMPLE_FEATURES, _BIN_COUNT = 15, 6, 1000, 40
_MIN_RELATIVE_CONTRIBUTION = 0.5  # of a row's largest; a smaller one is noise and would mislead


def take_rows(X: Any, indices: Array) -> FileTable:
    """Return the rows at the positions `indices`, indexed from 0."""
    return FileTable(to_frame(X).iloc[indices].reset_index(drop=True), get_parse_options(X))


def format_reasons(model: Autoencoder, X: Any, top: int = DEFAULT_REASON_COUNT) -> list[str]:
    """Return for each row a text such as "age is 140, expected 52; city is Rome, expected Oslo"."""
    rows = take_rows(X, np.arange(len(to_frame(X))))
    clauses: list[list[str]] = [[] for _ in range(len(rows))]
    if clauses:
        reasons = model.explain(rows, top)
        largest = reasons["part"].groupby(level=0).transform("max")
        reasons = reasons[reasons["part"] >= _MIN_RELATIVE_CONTRIBUTION * largest]
        for row, column, _, value, expected in reasons.itertuples():
            # A date can be anomalous for its weekday, or a level for its rarity, yet be expected.
            estimate = _format_estimate(value if pd.isna(expected) else expected)
            suffix = f", expected {estimate}" if estimate != _format_estimate(value) else ""
            clauses[row].append(f"{column} is {_format_value(value)}{suffix}")
    return ["; ".join(row_clauses) for row_clauses in clauses]


def _format_estimate(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    return _format_value(value)


def _format_value(value: object) -> str:
    text = f"{value:.10g}" if isinstance(value, float) else str(value).removesuffix(" 00:00:00")
    return text if len(text) <= 60 else f"{text[:59]}…"


def compute_scaled_reconstructions(model: Autoencoder, X: Any) -> tuple[Array, Array]:
    """Return the network's inputs and outputs for `X`, on its scale of about [0, 1]."""
    return reconstruct_scaled(model.layers_, model._prepare_rows(X)[0])


def make_examples_record(
    model: Autoencoder, X: Any, assessment: pd.DataFrame, identifiers: pd.DataFrame
) -> dict[str, Any]:
    """`assessment` is `model.assess(X)`, and `identifiers` has columns that identify the rows."""
    errors, scores = assessment["reconstruction_error"].to_numpy(), _get_scores(assessment)
    top_indices = np.argsort(-scores, kind="stable")[:_TOP_ROW_COUNT]
    reasons = format_reasons(model, take_rows(X, top_indices))
    labels = identifiers.iloc[top_indices].astype(object).fillna("").map(str).to_numpy()
    example_indices = errors.argsort()[np.linspace(0, len(errors) - 1, _EXAMPLE_COUNT).astype(int)]
    rows, reconstructed = compute_scaled_reconstructions(model, take_rows(X, example_indices))
    sample = take_rows(X, np.arange(0, len(errors), 1 + len(errors) // 2000))
    return make_scores_record(model, assessment) | {
        "kind": "examples",
        "error": float(errors.mean()),
        "baseline": _compute_baseline_loss(model, sample),
        "rows": rows[:, :_MAX_EXAMPLE_FEATURES].round(3).tolist(),
        "reconstructions": reconstructed[:, :_MAX_EXAMPLE_FEATURES].round(3).tolist(),
        "worst": [
            {"row": int(row) + 1}
            | dict(zip(map(_format_header, identifiers), cells, strict=True))
            | {"score": float(scores[row]), "why": reason}
            for row, cells, reason in zip(top_indices, labels, reasons, strict=True)
        ],
        "columns": model.columns_.to_dict("records"),
    }


def make_scores_record(model: Autoencoder, assessment: pd.DataFrame) -> dict[str, Any]:
    """Return a histogram of the scores and, if there is a threshold, the number of anomalies."""
    scores = _get_scores(assessment)
    counts, edges = np.histogram(scores, _BIN_COUNT, (scores.min(), scores.max() + 1e-6))
    record: dict[str, Any] = {"histogram": {"counts": counts.tolist(), "edges": edges.tolist()}}
    if "anomaly" in assessment:
        record |= {"anomalies": int(assessment["anomaly"].sum()), "threshold": -model.offset_}
    return record


def _get_scores(assessment: pd.DataFrame) -> Array:
    return np.asarray(assessment.get("anomaly_score", assessment["reconstruction_error"]))


def _compute_baseline_loss(model: Autoencoder, X: Any) -> float:
    """Return the loss of reconstructing every row as the mean row."""
    rows = compute_scaled_reconstructions(model, X)[0]
    means = np.broadcast_to(rows.mean(axis=0), rows.shape)
    return float(ReconstructionLoss(model.loss, model.layers_[0])(rows, means).mean())


def _format_header(name: object) -> str:
    return f"your {name}" if name in ("row", "score", "why") else str(name)
