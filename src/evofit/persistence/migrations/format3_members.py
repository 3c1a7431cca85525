"""Recover from a format 3 model how its members were configured, which `refit` needs."""

from itertools import product
from typing import Any

from evofit.automl.genome import CandidateConfig
from evofit.automl.template import MemberSpec

type Data = dict[str, Any]


def add_member_specs(content: Data) -> Data:
    params = content["params"]
    is_timed = params.get("time_budget") is not None or params.get("max_trials") is None
    if "targets" in content:
        return content | {"targets": [_convert_target(x, is_timed) for x in content["targets"]]}
    return _convert_target(content, is_timed)


def _convert_target(target: Data, is_timed: bool) -> Data:
    journal = list(target["records"]["journal"])
    index = max(i for i, record in enumerate(journal) if record["kind"] == "summary")
    journal[index] = journal[index] | {
        "member_specs": _recover_specs(target["model"], journal[index], is_timed)
    }
    return target | {"records": target["records"] | {"journal": journal}}


def _recover_specs(model: Data, summary: Data, is_timed: bool) -> list[Data] | None:
    """The leaderboard has the genes, and the candidates' keys tell its equal rows apart."""
    expressions, specs = (model.get("bred") or {}).get("expressions", []), []
    rows, keys = summary["leaderboard"][1:], summary.get("members", ())
    for part, weight in zip(model["parts"], model["combiner"]["weights"].tolist(), strict=False):
        name, features = part["learner"], tuple(expressions[j] for j in part.get("features", ()))
        matching = [row for row in rows if (row["model"], row["weight"]) == (name, weight)]
        options = [
            (CandidateConfig(name, row["params"], 0, features, exclude_time_index), row)
            for exclude_time_index, row in product((False, True), matching)
        ]
        if not options:
            return None
        config, row = max(options, key=lambda option: option[0].key in keys)
        rows.remove(row)
        # The planned time was not stored. It was 20 s without a time budget.
        seconds = row["fit_seconds"] / row["repeats"] / summary["folds"]
        planned = (
            max(2 * seconds, 0.15 * summary["seconds"] / summary["folds"]) if is_timed else 20.0
        )
        specs.append(MemberSpec(config, weight, planned, seconds).to_data())
    return specs
