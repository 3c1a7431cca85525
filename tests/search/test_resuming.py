import itertools
import json
import sys

import numpy as np
import pytest

import evofit as ef
from evofit.optimizers import OPTIMIZER_NAMES, resolve_algorithm
from evofit.storage import RunDirectory, read_archive, read_run, write_archive
from evofit.storage.run_directory import read_journal

SPACE = {"x": ef.Float(-5, 5), "kind": ef.Choice([len, "b"]), "n": ef.Int(0, 9, when={"kind": "b"})}


def minimize(run_directory, n_trials, calls=None, space=SPACE, **options):
    def objective(params):
        if calls is not None:
            calls.append(params)
        return np.nan if params["x"] > 4 else (params["x"] - 1) ** 2 + params.get("n", 3)

    return ef.minimize(
        objective, space, n_trials, run_dir=run_directory, **{"seed": 0, "verbose": 0} | options
    )


@pytest.mark.parametrize("optimizer", OPTIMIZER_NAMES)
def test_a_resumed_run_equals_an_uninterrupted_one(optimizer, tmp_path):
    stops = (3, 17, 40) if optimizer in ("auto", "tpe") else (3, 117, 230)
    calls, options = [], {"optimizer": optimizer, "starting_points": [{"x": 0.5}]}
    for n_trials in stops:
        resumed = minimize(tmp_path, n_trials, calls, **options)
    complete = minimize(None, stops[-1], **options)
    columns = ["number", "value", "x", "n", "state"]
    assert resumed.trials[columns].equals(complete.trials[columns])
    assert len(calls) == stops[-1]


def test_journal_recovers_from_truncation_at_any_byte(tmp_path):
    expected = minimize(tmp_path, 8, optimizer="sse").trials["x"]
    journal = tmp_path / "journal.jsonl"
    complete = journal.read_bytes()
    for cut in np.random.default_rng(0).integers(len(complete), size=15):
        journal.write_bytes(complete[:cut])
        calls = []
        assert minimize(tmp_path, 8, calls, optimizer="sse").trials["x"].equals(expected)
        assert len(calls) == 8 - complete[:cut].count(b"\n")
        assert len(read_journal(journal)[0]) == 8


def test_finished_trials_survive_sigkill(start_script, wait_until, tmp_path):
    source = """
        import sys, time, evofit as ef
        def print_number(search, trial):
            print(trial.number, flush=True)
        ef.minimize(lambda p: time.sleep(0.002) or p["x"] ** 2, {"x": ef.Float(-1, 1)}, 100_000,
                    optimizer="sse", run_dir="run", callbacks=[print_number], verbose=0)
        """
    printed = []
    for lines in np.random.default_rng(0).integers(1, 40, size=4):
        process = start_script(source)
        printed += [int(process.stdout.readline()) for _ in range(lines)]
        process.kill()
        printed += map(int, process.stdout.read().split())
        process.wait()
    stored = [trial["number"] for trial in read_run(tmp_path / "run").select_records("trial")]
    assert stored == list(range(len(stored)))
    assert len(set(printed)) == len(printed) and set(printed) <= set(stored)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0"),
        ({"optimizer": "sse"}, "optimizer was"),
        ({"space": SPACE | {"x": ef.Float(-5, 4)}}, "'x' can no longer be 5"),
        ({"space": {"x": SPACE["x"]}}, "'kind' was removed"),
        ({"run_settings": {"data": "v2"}}, "data was None"),
    ],
)
def test_resume_error_names_the_changed_setting(change, message, tmp_path):
    minimize(tmp_path, 3)
    before = (tmp_path / "journal.jsonl").read_bytes()
    with pytest.raises(ef.EvofitError, match=message):
        minimize(tmp_path, 5, **change)
    assert (tmp_path / "journal.jsonl").read_bytes() == before


def test_run_directory_rejects_a_second_writer(tmp_path):
    with RunDirectory(tmp_path, "search"), pytest.raises(ef.EvofitError, match="Another run"):
        minimize(tmp_path, 3)


def test_run_with_only_failed_trials_restarts(tmp_path):
    calls = itertools.count()

    def run_search():
        objective = lambda p: 1 / (next(calls) >= 10)  # noqa: E731
        return ef.minimize(objective, SPACE, 12, run_dir=tmp_path, verbose=0)

    with pytest.raises(ef.EvofitError, match="ZeroDivision"):
        run_search()
    assert run_search().trials["state"].tolist() == ["complete"] * 12
    assert len(read_run(tmp_path).select_records("trial")) == 12


def test_run_directory_rejects_a_newer_format(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"evofit_format": 99}))
    with pytest.raises(ef.EvofitError, match="format 99"):
        minimize(tmp_path, 3)


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_write_error_leaves_earlier_state_intact(start_script, tmp_path):
    write_archive(tmp_path / "kept.zip", {"x": np.arange(3)})
    output, _ = start_script(
        """
        import resource, numpy as np, evofit as ef
        from evofit.storage import write_archive
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        for job in (
            lambda: ef.minimize(len, {"x": ef.Float(0, 1)}, run_dir="run", optimizer="sse"),
            lambda: write_archive("kept.zip", {"x": np.arange(9999)}),
        ):
            try:
                job()
            except ef.EvofitError as error:
                print(error)
        """
    ).communicate()
    assert output.count("Cannot write") == 2
    assert len(read_run(tmp_path / "run").select_records("trial")) > 5
    assert read_archive(tmp_path / "kept.zip")["x"].tolist() == [0, 1, 2]
    assert not list(tmp_path.glob("*.partial"))


def test_algorithm_descriptions_match_those_in_stored_runs():
    assert {name: resolve_algorithm(name).to_description() for name in OPTIMIZER_NAMES} == {
        "auto": "SurrogateSSE(warm_up=6, population=16, brood=256, memory=112)",
        "sse": "SSE(population=20, mutation_rate=0.1, mutation='rank')",
        "ga": "GA(population=100, elites=2, tournament=10, alpha=0.5, mutation_rate=None)",
        "es": "ES(parents=10, offspring=100, sigma=0.1, label_rate=None)",
        "cmaes": "CMAES(sigma=0.2)",
        "tpe": "TPE()",
        "random": "RandomSearch()",
    }
