"""The report page of a search, and the sections that it shares with AutoML's."""

from collections import Counter
from typing import Any

import numpy as np

from evofit.optimizers.ranking import find_pareto_front
from evofit.report import search_figures
from evofit.report.analysis import compute_gene_histories, get_complete_trials, get_losses
from evofit.report.page import Page
from evofit.report.schemata import MAX_GENES, describe_convergence, draw_histories
from evofit.storage import RunRecords


def build_search_page(records: RunRecords) -> Page:
    page = Page("Search", describe_search(records))
    add_heat_map(page, records)
    page.add_plot("Best value against time", search_figures.plot_progress, records)
    page.add_plot("Parameter importance", search_figures.plot_parameter_importance, records)
    page.add_plot("Pareto front", search_figures.plot_pareto_front, records)
    if trials := get_complete_trials(records):
        losses = get_losses(records, trials)
        order = losses[:, 0].argsort(kind="stable")
        best = order[find_pareto_front(losses)[order]] if losses.shape[1] > 1 else order[:15]
        page.add_table(
            "Best trials", [{k: trials[i][k] for k in ("number", "value", "params")} for i in best]
        )
    add_failures(page, records)
    return page


def describe_search(records: RunRecords) -> list[str]:
    states = Counter(trial["state"] for trial in records.select_records("trial"))
    counts = ", ".join(f"{n:,} {state}" for state, n in states.items())
    lead = [f"Trials: {counts or 'none has finished yet'}."]
    trials = get_complete_trials(records)
    if trials and np.size(trials[0]["value"]) == 1:
        best = trials[get_losses(records, trials).argmin()]
        initial_median = float(np.median([trial["value"] for trial in trials[:5]]))
        lead.insert(
            0,
            f"Best value: {best['value']:.6g}, "
            f"against a median of {initial_median:.6g} in the first trials.",
        )
        lead.append("The best of many noisy scores is optimistic: check it on fresh data.")
    return lead


def add_heat_map(page: Page, records: RunRecords) -> None:
    histories = compute_gene_histories(records, MAX_GENES)
    text = (
        f"{describe_convergence(histories)} Offspring are more likely to inherit the darker values."
    )
    page.add_plot("Parameter values by generation", draw_histories, histories, text)


def add_failures(page: Page, records: RunRecords) -> None:
    causes: dict[str, dict[str, Any]] = {}
    for trial in records.select_records("trial"):
        if trial["state"] == "failed":
            first = {"cause": trial["error"], "trials": 0, "first trial": trial["number"]}
            causes.setdefault(trial["error"], first)["trials"] += 1
    page.add_table("Failed trials", list(causes.values()))
