"""The report page of a multi-output run: an overview, and where each target's report is."""

import numpy as np
from matplotlib.figure import Figure

from evofit.automl.multioutput.summary import (
    compute_skill_score,
    describe_multioutput_result,
    list_target_scores,
)
from evofit.automl.summary import MultiOutputSummary
from evofit.report.page import Page
from evofit.report.plotting import (
    BLUE,
    GREY,
    apply_style,
    make_figure,
    require_data,
    truncate_label,
)
from evofit.storage import RunRecords

_MAX_PLOTTED = 40


def build_multioutput_page(records: RunRecords) -> Page:
    page = Page("AutoML run for several targets")
    if not (record := records.get_latest_record("summary")):
        page.notes = ["This run is still going, or was killed. Repeat its command to finish it."]
        return page
    summary = MultiOutputSummary.from_data(record)
    page.lead, page.notes = describe_multioutput_result(summary), summary.problems + summary.notes
    text = "The fraction of the baseline's error that the model removes, with its 95% interval."
    page.add_plot("Skill score by target", _plot_skill_scores, summary, text)
    text = "The 95% interval runs from low to high. The baseline is a constant prediction."
    page.add_table("Scores", list_target_scores(summary), text)
    page.add_table(
        "Each target's model",
        [
            {"target": name, "directory": target["folder"], "model": target["made_of"]}
            for name, target in summary.targets.items()
        ],
        "For one target's full report, run `evofit report` on its subdirectory of the run. "
        "From Python, pass model.named_estimators_[target] to write_report.",
    )
    page.add_table("Column types", sorted(summary.columns, key=lambda c: not c["note"]))
    return page


@apply_style
def _plot_skill_scores(summary: MultiOutputSummary) -> Figure:
    """Show only the lowest scores if there are many targets."""
    skills = {name: compute_skill_score(target) for name, target in summary.targets.items()}
    names = [name for name in skills if np.isfinite(skills[name][0])]
    names = require_data(sorted(names, key=skills.__getitem__)[:_MAX_PLOTTED], "scores")
    skill, low, high = 100 * np.array([skills[name] for name in names]).T
    figure, axes = make_figure("error removed, %", left=0.34, height=0.9 + 0.2 * len(names))
    axes.axvline(0, color=GREY, lw=1)
    axes.hlines(range(len(names)), low, high, color=BLUE, alpha=0.4, lw=3)
    axes.plot(skill, range(len(names)), "o", color=BLUE, ms=4)
    axes.set_yticks(range(len(names)), [truncate_label(name) for name in names])
    axes.set_ylim(-0.7, len(names) - 0.3)
    return figure
