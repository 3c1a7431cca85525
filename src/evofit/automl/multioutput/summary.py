"""Build and describe the summary of a fit to several targets."""

import re
from typing import Any

import numpy as np

from evofit.automl.messages import format_learner_weights
from evofit.automl.summary import FitSummary, MultiOutputSummary, TargetSummary
from evofit.utils.formatting import format_list


def build_multioutput_summary(
    names: list[str], records: list[dict[str, Any]], failures: dict[str, str]
) -> dict[str, Any]:
    """Combine the targets' summary `records`. `failures` are the shared learners' errors.

    Scores are plain means, as in scikit-learn. The mean of the targets' intervals is wide enough
    for any correlation between their errors.
    """
    summaries = dict(zip(names, map(FitSummary.from_data, records), strict=True))
    stop_reasons = [summary.stop_reason for summary in summaries.values()]
    metrics = dict.fromkeys(summary.metric for summary in summaries.values())
    problems = [
        f"The learner {learner!r} failed on all targets together: {error:.300}"
        for learner, error in failures.items()
    ]

    def compute_mean(key: str) -> Any:
        means = np.mean([summary[key] for summary in summaries.values()], axis=0)
        return np.where(len(metrics) == 1, means, np.nan).tolist()

    return MultiOutputSummary(
        targets={name: _summarize_target(i, name, summaries[name]) for i, name in enumerate(names)},
        stop_reason="interrupted" if "interrupted" in stop_reasons else stop_reasons[-1],
        trial_count=sum(summary.trial_count for summary in summaries.values()),
        metric=" and ".join(metrics),
        score=compute_mean("score"),
        score_interval=compute_mean("score_interval"),
        baseline_score=compute_mean("baseline"),
        columns=max(summaries.values(), key=lambda summary: summary.row_count).columns,
        notes=_merge_messages({name: each.notes for name, each in summaries.items()}),
        problems=problems + _merge_messages({name: x.problems for name, x in summaries.items()}),
    ).to_data()


def format_target_directory(index: int, name: str) -> str:
    """Return a relative path. It is numbered, because sanitized names may collide."""
    return f"targets/{index + 1}-" + re.sub(r"\W+", "_", name)[:40]


def _summarize_target(index: int, name: str, summary: FitSummary) -> TargetSummary:
    return TargetSummary(
        metric=summary.metric,
        direction=summary.direction,
        score=summary.score,
        score_interval=summary.score_interval,
        baseline=summary.baseline_score,
        rows=summary.row_count,
        trials=summary.trial_count,
        folder=format_target_directory(index, name),
        made_of=format_learner_weights(summary) or "a constant",
    )


def _merge_messages(messages_by_target: dict[str, list[str]]) -> list[str]:
    """Return each message once, prefixed with its targets unless it applies to all."""
    targets_by_message: dict[str, list[str]] = {}
    for name, messages in messages_by_target.items():
        for message in messages:
            targets_by_message.setdefault(message, []).append(name)
    return [
        text if len(names) == len(messages_by_target) else f"For {_format_names(names)}: {text}"
        for text, names in targets_by_message.items()
    ]


def _format_names(names: list[str]) -> str:
    return format_list(names, max_items=5)


def list_target_scores(summary: MultiOutputSummary) -> list[dict[str, Any]]:
    """Return a row per target. "low" and "high" bound the 95% interval of its "score"."""
    return [
        {"target": name, "metric": target["metric"], "score": target["score"]}
        | dict(zip(("low", "high"), target["score_interval"], strict=True))
        | {"baseline": target["baseline"], "rows": target["rows"], "trials": target["trials"]}
        for name, target in summary.targets.items()
    ]


def describe_multioutput_result(summary: MultiOutputSummary) -> list[str]:
    targets = summary.targets
    lines = [f"Each of the {len(targets)} targets is scored on holdout rows."]
    if not np.isnan(summary.score):
        lines = [
            f"Expected {summary.metric}, averaged over {len(targets)} targets: "
            f"{summary.score:.5g}.",
            f"Measured on holdout rows. The constant baseline scores {summary.baseline_score:.5g}.",
        ]
    if unscored := [name for name, target in targets.items() if np.isnan(target["score"])]:
        lines.append(f"There are too few rows to score {_format_names(unscored)}.")
    if weak := [name for name, target in targets.items() if compute_skill_score(target)[0] <= 0]:
        lines.append(f"For {_format_names(weak)}, the model does no better than the baseline.")
    return lines


def compute_skill_score(target: TargetSummary) -> list[float]:
    """Return [skill, low, high], on a scale where the baseline is 0 and a perfect score is 1."""
    scores, baseline = np.array([target["score"], *target["score_interval"]]), target["baseline"]
    sign = 1 if target["direction"] == "maximize" else -1
    # A perfect score is 0 for losses, negated or not, and 1 for the other metrics.
    perfect = float(sign > 0 and not target["metric"].startswith("neg_"))
    skills = sign * (scores - baseline) / (abs(perfect - baseline) or np.nan)
    return [float(skills[0]), *np.sort(skills[1:]).tolist()]
