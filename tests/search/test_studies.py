"""Studies that are inspected, annotated and widened."""

from pathlib import Path

import numpy as np
import pytest

import evofit as ef
from evofit.report import write_report


def minimize(objective, space, n_trials, run_directory=None, **options):
    return ef.minimize(
        objective, space, n_trials, run_dir=run_directory, seed=0, verbose=0, **options
    )


def test_load_reads_a_running_study_with_its_extras(tmp_path):
    seen = []

    def objective(params, monitor):
        seen.append(len(ef.load(tmp_path).history))
        monitor.record(weights=Path("w") / str(monitor.number), accuracy=np.float32(0.5), x="own")
        return 1 / (monitor.number - 1) + params["x"]

    result = minimize(objective, {"x": ef.Float(0, 1), "shape": (2, 3)}, 4, tmp_path)
    loaded = ef.load(tmp_path)
    assert seen == [0, 1, 2, 3]
    assert loaded.best_params == result.best_params and loaded.trials.equals(result.trials)
    failed = loaded.trials.iloc[1]
    assert failed["state"] == "failed" and Path(failed["weights"]) == Path("w/1")
    assert (failed["accuracy"], failed["extra_x"]) == (0.5, "own")


@pytest.mark.parametrize("optimizer", ["auto", "sse"])
def test_a_widened_study_keeps_its_trials_and_repeats_none(optimizer, tmp_path):
    calls = []

    def objective(params):
        calls.append((params["n"], params["kind"]))
        return abs(params["n"] - 6) + len(params["kind"])

    narrow = {"n": ef.Int(1, 4), "kind": ef.Choice(["bb", "ccc"])}
    wide = {"kind": ef.Choice(["a", "ccc", "bb"]), "n": ef.Int(0, 6)}
    first = minimize(objective, narrow, 5, tmp_path, optimizer=optimizer)
    minimize(objective, wide, 9, tmp_path, optimizer=optimizer)
    last = minimize(objective, wide, 99, tmp_path, optimizer=optimizer)
    assert len(calls) == len(set(calls)) == 21
    assert [t.params for t in last.history[:5]] == [t.params for t in first.history]
    assert ef.load(tmp_path).best_params == {"kind": "a", "n": 6}


def test_earlier_trials_guide_a_study_with_a_new_parameter(tmp_path):
    def objective(params):
        return (params["x"] - 0.8) ** 2 + (params["y"] - 0.1) ** 2 + params.get("z", 0) / 100

    space = {"x": ef.Float(0, 1), "y": ef.Float(0, 1)}
    minimize(objective, space, 15, tmp_path)
    trials = minimize(objective, space | {"z": ef.Float(0, 1)}, 20, tmp_path).trials
    assert trials["z"].isna().tolist() == [True] * 15 + [False] * 5
    assert trials["value"][15:].median() < 0.02  # at random, 0.4
    write_report(tmp_path, tmp_path / "report.html")


def test_trials_table_preserves_none_and_integers():
    space = {"depth": ef.Choice([None, 4]), "n": ef.Int(1, 2, when={"depth": 4})}
    trials = minimize(lambda p: p.get("n", 0), space, 9).trials.sort_values("value")
    assert list(map(repr, trials["depth"])) == ["None", "4", "4"]
    assert trials["n"].astype(object).map(str).tolist() == ["<NA>", "1", "2"]
