"""A study: a search's run directory, whose space may be widened between runs.

The journal is never rewritten. A "widening" record holds the space of the records before it, and
those records are converted when they are read.
"""

import json

import numpy as np

from evofit.space import Space
from evofit.space.widening import check_superset, convert_genomes
from evofit.storage.run_directory import Record, RunDirectory, RunRecords
from evofit.utils.errors import EvofitError

# Keys of `evofit tune` in run.json. Their values may change when a parameter is added.
COMMAND_KEY, TEMPLATE_KEY = "the program's command", "the template's hash"


def begin_study(directory: RunDirectory, settings: Record) -> None:
    """Start a search, or resume the stored one if the only change is a wider space."""
    stored, settings = directory.stored_settings, json.loads(json.dumps(settings))
    directory.begin_run(stored or settings)
    if not stored or (stored == settings and list(stored["space"]) == list(settings["space"])):
        return
    records = directory.records
    if all(trial["state"] == "failed" for trial in records.select_records("trial")):
        # No result is lost, and the change presumably fixes the failures.
        directory.append_record({"kind": "restart"})
    else:
        has_new_parameter = settings["space"].keys() - stored["space"].keys()
        exempt = {"space", COMMAND_KEY, TEMPLATE_KEY} if has_new_parameter else {"space"}
        directory.check_settings_unchanged(settings | {k: stored[k] for k in exempt & set(stored)})
        widening = {"kind": "widening", "space": stored["space"]}
        try:
            check_superset(*(Space.from_description(s["space"]) for s in (stored, settings)))
            journal = [*records.journal, widening]
            convert_to_current_space(RunRecords(records.job, settings, journal))
        except EvofitError as error:
            raise EvofitError(
                f"{directory.path} holds a different run: {error}. A space may be widened but not "
                "narrowed. Revert that change, or choose another directory."
            ) from None
        directory.append_record(widening)
    directory.replace_settings(settings)


def select_since_widening(records: RunRecords) -> RunRecords:
    """Return the records that were written in the current space."""
    kinds = [record["kind"] for record in records.journal]
    start = len(kinds) - kinds[::-1].index("widening") if "widening" in kinds else 0
    return RunRecords(records.job, records.settings, records.journal[start:])


def convert_to_current_space(records: RunRecords) -> RunRecords:
    """Return the records with all genomes in the current space, and only that space's schemata.

    A trial of an earlier space gains `imputed`: the names of the parameters that it lacked.
    """
    if not records.select_records("widening"):
        return records
    space = Space.from_description(records.settings["space"])
    converted: list[Record] = []
    pending: list[Record] = []
    for record in records.get_active_records():
        if record["kind"] == "trial":
            pending.append(record)
        elif record["kind"] == "widening" and pending:
            converted += _convert_trials(pending, Space.from_description(record["space"]), space)
            pending = []
    journal = converted + select_since_widening(records).journal
    return RunRecords(records.job, records.settings, journal)


def _convert_trials(trials: list[Record], old: Space, new: Space) -> list[Record]:
    genomes, imputed = convert_genomes(np.array([trial["genome"] for trial in trials]), old, new)
    return [
        trial | {"genome": genome, "imputed": [new.names[j] for j in np.flatnonzero(mask)]}
        for trial, genome, mask in zip(trials, genomes.tolist(), imputed, strict=True)
    ]
