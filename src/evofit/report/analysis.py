"""Statistics that the report derives from a run's trials and schemata."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evofit.optimizers.schemata import Schemata
from evofit.preprocessing.selection import compute_between_group_squares
from evofit.search.result import schemata_from_record, schemata_to_record
from evofit.search.study import convert_to_current_space
from evofit.space import Space
from evofit.storage import RunRecords
from evofit.utils.arrays import Array

_BIN_COUNT = 8
_MAX_GENERATIONS = 120
_CONVERGED_PROBABILITY = 0.75


def get_complete_trials(records: RunRecords) -> list[dict[str, Any]]:
    return [trial for trial in records.select_records("trial") if trial["state"] == "complete"]


def get_losses(records: RunRecords, trials: list[dict[str, Any]]) -> Array:
    """Return (n_trials, n_objectives), where lower is better."""
    signs = np.where(np.array(records.settings["directions"]) == "minimize", 1, -1)
    return np.asarray(
        np.array([trial["value"] for trial in trials]).reshape(len(trials), -1) * signs
    )


@dataclass
class GeneHistory:
    """`probabilities` is (n_values or n_bins, n_generations); a column sums to P(active)."""

    name: str
    labels: list[Any]
    is_binned: bool
    probabilities: Array
    generations: Array

    def find_convergence(self) -> tuple[int, Any] | None:
        """Return the generation from which one value stayed dominant, and that value."""
        row = int(self.probabilities[:, -1].argmax())
        below = np.flatnonzero(self.probabilities[row] < _CONVERGED_PROBABILITY)
        start = below[-1] + 1 if len(below) else 0
        if start >= len(self.generations) - 1:
            return None
        return int(self.generations[start]), self.labels[row]


def _compute_initial_schemata(records: RunRecords) -> list[dict[str, Any]]:
    """Return the schemata of an AutoML run that ended within SSE's first generation."""
    if records.job != "automl" or not (trials := get_complete_trials(records)):
        return []
    losses, genomes = get_losses(records, trials)[:, 0], np.array([x["genome"] for x in trials])
    order = losses.argsort(kind="stable")
    return [
        schemata_to_record(
            0, Schemata.from_ranked_genomes(genomes[order], losses[order], len(order))
        )
    ]


def compute_gene_histories(records: RunRecords, max_genes: int) -> list[GeneHistory]:
    """Order the genes: switches for other genes first, then those most often active."""
    stored = convert_to_current_space(records).select_records(
        "schemata"
    ) or _compute_initial_schemata(records)
    if not stored:
        return []
    stored = [
        stored[i]
        for i in np.unique(np.linspace(0, len(stored) - 1, _MAX_GENERATIONS).round().astype(int))
    ]
    space = Space.from_description(records.settings["space"])
    history = []
    for parents, members in map(schemata_from_record, stored):
        # -1 stands for an inactive gene.
        history.append(
            Schemata(np.nan_to_num(space.canonicalize_genomes(parents), nan=-1), members)
        )
    activity = np.mean([(schemata.parents >= 0).mean(axis=0) for schemata in history], axis=0)
    switches = {
        parent
        for p in space
        if p.when
        for parent in p.when
        if not space.parameters[space.gene_indices[parent]].when
    }
    varied = [j for j in range(space.size) if space.level_counts[j] != 1 and activity[j]]
    varied.sort(key=lambda j: (space.names[j] not in switches, -activity[j].round(1)))
    chosen = varied[:max_genes]
    chosen.sort(key=lambda j: (space.names[j] not in switches, j))
    generations = np.array([record["generation"] + 1 for record in stored])
    return [_compute_gene_history(space, j, history, generations) for j in chosen]


def _compute_gene_history(
    space: Space, j: int, history: list[Schemata], generations: Array
) -> GeneHistory:
    parameter = space.parameters[j]
    is_binned = not 0 < parameter.level_count <= _BIN_COUNT
    count = _BIN_COUNT if is_binned else parameter.level_count
    probabilities, indices = np.zeros((count, len(history))), np.arange(count)
    for column, schemata in zip(probabilities.T, history, strict=True):
        positions, weights = schemata.compute_value_probabilities(j)
        active = positions[positions >= 0]
        bins = active * count if is_binned else parameter.positions_to_levels(active)
        column += np.bincount(bins.astype(int).clip(max=count - 1), weights[positions >= 0], count)
    centers = (indices + 0.5) / count if is_binned else parameter.levels_to_positions(indices)
    labels = parameter.decode_positions(centers)
    return GeneHistory(space.names[j], labels, is_binned, probabilities, generations)


def compute_parameter_importance(records: RunRecords) -> dict[str, float]:
    """Return each parameter's main effect, as a fraction of the variance in trial ranks."""
    trials = get_complete_trials(convert_to_current_space(records))
    trials = trials[:: max(1, len(trials) // 5000)]
    if len(trials) < 12:
        return {}
    space = Space.from_description(records.settings["space"])
    genomes = space.canonicalize_genomes(np.array([trial["genome"] for trial in trials]))
    losses = get_losses(records, trials)[:, 0]
    ranks = np.sort(losses).searchsorted(losses).astype(float)
    total, fractions = len(ranks) * ranks.var() or 1.0, {}
    for j, name in enumerate(space.names):
        # Only trials in which it is active count; inactivity is its parent's effect.
        active = ~np.isnan(genomes[:, j])
        bin_count = space.level_counts[j] if j in space.categorical_indices else 6
        groups = np.unique(np.floor(genomes[active, j] * bin_count), return_inverse=True)[1]
        sizes = np.bincount(groups)
        if 1 < len(sizes) < active.sum():
            centered = ranks[active] - ranks[active].mean()
            between = compute_between_group_squares(groups, centered[:, None])
            # Without the bias correction, a parameter with many values would look important.
            bias = (centered @ centered - between) * (len(sizes) - 1) / (len(centered) - len(sizes))
            if between > bias:
                fractions[name] = float((between - bias) / total)
    return fractions
