"""The report page of an AutoML run for one target."""

import math
from functools import partial
from typing import Any

from evofit.automl.messages import (
    describe_columns,
    describe_ensemble,
    describe_metric,
    describe_score,
    describe_threshold,
)
from evofit.automl.summary import FitSummary
from evofit.inspection.histograms import format_number
from evofit.report import error_figures, model_figures, search_figures
from evofit.report.page import Page
from evofit.report.plotting import get_summary, get_target_records
from evofit.report.schemata import plot_schemata
from evofit.report.search_page import add_failures, describe_search
from evofit.report.shape_figures import add_constraint_sections
from evofit.storage import RunRecords

_MAX_FEATURES, _MAX_CANDIDATES, _MAX_GENES = 8, 15, 24
_MIN_RECALL = 0.25
_UNFINISHED = "This run is still going, or was killed. Repeat its command to finish it."


def build_automl_page(source: Any) -> Page:
    records = get_target_records(source)
    if not records.get_latest_record("summary"):
        page = Page("AutoML run", describe_search(records), [_UNFINISHED])
        page.add_plot("Best score against time", search_figures.plot_progress, records)
        add_failures(page, records)
        return page

    summary, estimator = get_summary(records), model_figures.load_estimator(source)
    threshold = getattr(estimator, "threshold_", summary.threshold)
    target = summary.target_name
    page = Page(f"The model for {target}" if target else "AutoML run", describe_score(summary))
    page.lead.append(describe_metric(summary))
    if threshold is not None:
        page.lead.append(describe_threshold(summary, threshold))
    page.notes = _list_warnings(records, summary, threshold)
    add_constraint_sections(page, estimator)
    _add_importance_section(page, records, summary, estimator)
    _add_error_section(page, records, summary, threshold)
    _add_search_section(page, records, summary)
    _add_detail_sections(page, records, summary)
    return page


def _list_warnings(records: RunRecords, summary: FitSummary, threshold: float | None) -> list[str]:
    is_searching = records.journal[-1]["kind"] in ("trial", "schemata")
    has_new_trials = len(records.select_records("trial")) > summary.trial_count
    notes = [_UNFINISHED] * (is_searching and has_new_trials) + summary.problems
    sign = 1 if summary.direction == "maximize" else -1
    bounds = [summary.score, *summary.score_interval]
    if any(sign * bound <= sign * summary.baseline_score for bound in bounds):
        notes.append("The model is not clearly better than the constant baseline.")
    if threshold is not None and summary.errors.get("precision_recall"):
        _, recall = error_figures.interpolate_precision_recall(summary, threshold)
        if recall < _MIN_RECALL:
            notes.append(
                f"At this threshold it finds only {recall:.0%} of the {summary.positive_class!r} "
                "rows. To find more, lower it, or give the cost of a miss: set_threshold in "
                "Python, and --threshold or --false-negative-cost on the command line."
            )
        if _has_changed_threshold(summary, threshold):
            notes.append(
                "The threshold was changed after the fit. The score and the error rates by "
                f"segment and period were measured at {summary.threshold:.3g}."
            )
    dropped = [column for column in summary.columns if column["type"] == "dropped"]
    return [*notes, *summary.notes, *describe_columns(dropped)]


def _has_changed_threshold(summary: FitSummary, threshold: float | None) -> bool:
    return threshold is not None and not math.isclose(threshold, summary.threshold or threshold)


def _add_importance_section(
    page: Page, records: RunRecords, summary: FitSummary, estimator: Any
) -> None:
    page.add_section("What drives the predictions")
    importances = model_figures.compute_column_importances(records, estimator)
    text = "The change in predictions when a column's values are permuted." if importances else ""
    draw = partial(model_figures.draw_importance, summary)
    page.add_plot("Column importance", draw, importances, text)
    classes = summary.classes
    outcome = {0: "prediction", 2: f"probability of {summary.positive_class!r}"}
    page.add_plot(
        "Partial dependence",
        partial(model_figures.draw_effects, estimator),
        importances,
        f"The average {outcome.get(len(classes), 'probability of each class')} as one column "
        "varies and the others are fixed. This is the model's behaviour, not cause and effect.",
    )
    features = summary.generated_features
    rows = [
        {"error explained": f"{each['gain']:.1%}", "feature": each["formula"]}
        for each in features[:_MAX_FEATURES]
    ]
    shown = f" The best {len(rows)} of {len(features)} are shown." * (len(rows) < len(features))
    text = f"Each explained this fraction of the residual error.{shown}"
    page.add_table("Generated features", rows, text, wrap_last=True)


def _add_error_section(
    page: Page, records: RunRecords, summary: FitSummary, threshold: float | None
) -> None:
    page.add_section("Where the errors are", "All predictions are out of fold.")
    errors, holdout_text = summary.errors, f"On {summary.holdout['rows']:,} holdout rows."
    if threshold is not None and errors.get("precision_recall"):
        precision, recall = error_figures.interpolate_precision_recall(summary, threshold)
        label = repr(summary.positive_class)
        outcome = (
            f"it finds {recall:.0%} of the {label} rows, and {precision:.0%} of its {label} "
            "predictions are correct"
            if recall
            else f"it finds none of the {label} rows"
        )
        text = f"At the threshold, {outcome}. Small dots mark other thresholds."
        draw = partial(error_figures.draw_precision_recall, summary)
        page.add_plot("Precision against recall", draw, threshold, text)
    text = f"{holdout_text} Above the line, the model predicted too little."
    page.add_plot("Residuals", error_figures.plot_residuals, records, text)
    if not _has_changed_threshold(summary, threshold):
        page.add_plot("Confusion matrix", error_figures.plot_confusion, records, holdout_text)
    text = f"{holdout_text} The grey line is perfect calibration."
    page.add_plot("Calibration", error_figures.plot_calibration, records, text)
    page.add_plot("Error over time", error_figures.plot_error_over_time, records)
    text = "Each line is one period, predicted from just before it and from further back."
    page.add_plot("Error by horizon", error_figures.plot_error_by_horizon, records, text)
    if errors:
        _add_segments(page, summary)


def _add_segments(page: Page, summary: FitSummary) -> None:
    errors, name = summary.errors, error_figures.get_error_name(summary)
    format_error = "{:.1%}".format if summary.classes else format_number
    rows = [
        {name: format_error(s["error"]), "rows": f"{s['share']:.0%}", "where": s["rows where"]}
        for s in errors["segments"]
    ]
    text = f"Over all rows, {name}: {format_error(errors['mean'])}."
    page.add_table("Worst segments", rows, text, wrap_last=True, wide=False)


def _add_search_section(page: Page, records: RunRecords, summary: FitSummary) -> None:
    sentences = [describe_ensemble(summary)]
    if (portfolio_size := summary.portfolio_size) and summary.trial_count > portfolio_size:
        proposed_count = summary.trial_count - portfolio_size
        sentences.append(
            f"The first {portfolio_size} trials were the initial portfolio; "
            f"the search proposed {proposed_count:,} more."
        )
    elif portfolio_size and summary.trial_count:
        sentences.append("All trials were from the initial portfolio; searching needs more budget.")
    page.add_section("How the model was found", " ".join(sentences))
    text = "Cross-validation scores, which selection makes slightly optimistic."
    page.add_plot("Best score against time", search_figures.plot_progress, records, text)
    suffix = f" ({count:,} were evaluated)" if (count := summary.evaluated_feature_count) else ""
    text = f"The fraction of the top features that use each{suffix}. A line starts a new round."
    page.add_plot("Feature search", model_figures.plot_breeding, records, text)


def _add_detail_sections(page: Page, records: RunRecords, summary: FitSummary) -> None:
    page.add_section("Ensemble details", collapsed=True)
    page.add_plot("Ensemble weights", model_figures.plot_stack, records)
    page.add_plot("Score against latency", model_figures.plot_latency, records)
    ranked = enumerate(summary.leaderboard)
    rows = [{"#": i or "", **row} for i, row in ranked if row["weight"] or i <= _MAX_CANDIDATES]
    text = f"Scores are cross-validated {summary.metric}, which selection makes optimistic."
    page.add_table("Leaderboard", rows, text)
    page.add_section("Columns", collapsed=True)
    columns = sorted(summary.columns, key=lambda column: not column["note"])
    page.add_table("Column types", columns)
    page.add_section("Hyperparameters", collapsed=True)
    text = "Offspring are more likely to inherit the darker values."
    page.add_plot("Best values", partial(plot_schemata, max_genes=_MAX_GENES), records, text)
    page.add_plot("Hyperparameter importance", search_figures.plot_parameter_importance, records)
    add_failures(page, records)
