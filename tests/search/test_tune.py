import json
import re
import shlex
import shutil
import signal
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import evofit as ef
from evofit.cli import main
from evofit.search.programs.command import CommandTemplate
from evofit.search.programs.manifest import find_program_files
from evofit.search.programs.output import ScorePattern, find_last_number
from evofit.space import Space
from evofit.space.toml_reader import read_space

EXAMPLE = Path(__file__).parents[2] / "examples" / "tune_a_script"
X = "x = { low = -1.0, high = 1.0 }\n"


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Tune a script that has `x`, its first argument. The report, which is slow, is left out."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("evofit.report.write_report", lambda *_: None)

    def run_tune(source, options="", arguments=("{x}",), space=X):
        Path("space.toml").write_text(space)
        start = "import os, sys, time\nx = float(sys.argv[1])\n"
        Path("script.py").write_text(start + textwrap.dedent(source))
        program = [sys.executable, "-S", "script.py", *arguments]
        main(["tune", "--space", "space.toml", *shlex.split(options), "--", *program])
        return ef.load("study")

    return run_tune


def test_example_runs_with_its_documented_command(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "example"))
    shown = re.search(r"evofit (tune .*)\\\n(.*)", Path("train.py").read_text())
    command = shlex.split(f"{shown[1].replace('40', '3')} {shown[2]} --epochs 3")
    main([sys.executable if word == "python" else word for word in command])
    best = ef.load("study").best_trial
    assert best.value < 0.7 and len(best.reports) == 3
    assert Path(best.extras["folder"], "weights.npz").exists()
    assert "Best trials" in Path("study/report.html").read_text(encoding="utf-8")


def test_values_are_single_arguments_and_the_last_number_is_the_score(tune):
    source = """
        assert sys.argv[2] == "a b; echo $HOME {x}"
        print("epoch 3: score", x * x)
        print("warning 17", file=sys.stderr)
        """
    space = X + 'text = "a b; echo $HOME {x}"'
    trials = tune(source, "--trials 4", ["{x}", "{text}"], space).trials
    assert trials["value"].tolist() == (trials["x"] * trials["x"]).tolist()
    assert "warning 17" in Path(trials["folder"][3], "errors.log").read_text()


def test_pruning_stops_a_running_program_but_not_a_finished_one(tune):
    source = """
        for epoch in range(10, 200, 10):
            print(f"epoch {epoch} loss={abs(x) + 1 / epoch} size=7")
            if epoch == 150 and abs(x) > 0.5 and int(os.environ["EVOFIT_TRIAL"]) >= 5:
                time.sleep(30)
        """
    pattern = r"epoch (?P<step>\d+) loss=(\S+) size=(?P<size>\d+)"
    # Resource trackers that earlier tests started (by tqdm's lock, or joblib) live until exit.
    existing_children = set(psutil.Process().children())
    result = tune(source, f"--trials 12 --optimizer random --pattern '{pattern}'")
    poor = [t for t in result.history[5:] if abs(t.params["x"]) > 0.5]
    assert {trial.state for trial in poor} == {"pruned"}
    assert result.best_trial.steps == tuple(range(10, 200, 10))
    assert result.best_trial.extras["size"] == 7
    assert set(psutil.Process().children()) <= existing_children


def test_workers_have_numbers_and_a_timeout_kills_the_program(tune, have_exited, wait_until):
    source = """
        if os.environ["EVOFIT_TRIAL"] == "0":
            with open("pid", "w") as file:
                file.write(str(os.getpid()))
            time.sleep(60)
        while not os.path.exists("pid"):
            time.sleep(0.01)
        print(sys.argv[2])
        """
    trials = tune(source, "--trials 3 --jobs 2 --trial-timeout 3", ["{x}", "{worker}"]).trials
    assert "timeout" in trials["error"][0]
    assert set(trials["value"][1:]) <= {0, 1} and (trials["value"] == trials["worker"])[1:].all()
    pid = int(Path("pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or have_exited([psutil.Process(pid)]))


def test_a_study_resumes_and_takes_a_new_parameter(tune):
    source = "print(x * x + len(sys.argv))"
    first = tune(source, "--trials 3").trials
    with pytest.raises(SystemExit, match="command was"):
        tune(source, "--trials 5", ["{x}", "--other"])
    space = "x = { low = -2.0, high = 2.0 }\nn = { low = 1, high = 9 }"
    trials = tune(source, "--trials 5", ["{x}", "{n}"], space).trials
    assert trials["value"][:3].equals(first["value"])
    assert trials["n"].isna().tolist() == [True] * 3 + [False] * 2


def test_a_crash_shows_the_last_lines(tune, capsys):
    with pytest.raises(SystemExit, match="exited with code 1"):
        tune("print(0.5); raise MemoryError('no room')", "--trials 2")
    assert capsys.readouterr().out.count("MemoryError: no room") == 1


def test_constant_score_gives_a_warning(tune, capsys):
    tune("print(x, 'after 10 epochs')", "--trials 3")
    printed = capsys.readouterr()
    assert "last number in: 0.0 after 10 epochs" in printed.out and "same score" in printed.err


@pytest.mark.parametrize(
    ("space", "program", "message"),
    [
        (X, "no-such-program {x}", "No program 'no-such-program'"),
        (X, "PYTHON {y}", "{y} is not in the space"),
        (X, "PYTHON", "'x' would never reach the program"),
        ("x = { low = 2, high = 1 }", "PYTHON {x}", "low must be <= high"),
        ("x = { lo = 0, high = 1 }", "PYTHON {x}", "Did you mean 'low'"),
        ("x = [1, 2]", "PYTHON {x}", "choices = "),
        ("x: 1", "PYTHON {x}", "is not TOML"),
    ],
)
def test_invalid_arguments_give_one_line_and_create_no_study(
    space, program, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("space.toml").write_text(space)
    words = [sys.executable if word == "PYTHON" else word for word in program.split()]
    with pytest.raises(SystemExit, match=re.escape(message)):
        main(["tune", "--space", "space.toml", "--", *words])
    assert not Path("study").exists()


def test_read_space_matches_the_python_definition(tmp_path):
    text = """
        act = { choices = ["a", "b"] }
        model.depth = { low = 1, high = 9, step = 2, when = { act = "a" } }
        rate = { low = 1e-4, high = 1, log = true }
        epochs = 3
        """
    (tmp_path / "space.toml").write_text(text, encoding="utf-8-sig")
    same = {
        "act": ef.Choice(["a", "b"]),
        "model.depth": ef.Int(1, 9, step=2, when={"act": "a"}),
        "rate": ef.Float(1e-4, 1, log=True),
        "epochs": 3,
    }
    assert read_space(tmp_path / "space.toml").to_description() == Space(same).to_description()


def test_inactive_parameters_are_left_out_of_commands_and_templates(tmp_path):
    space = Space({"act": ef.Choice(['"a"', "b"]), "n": ef.Float(0, 1, when={"act": "b"})})
    values = {"act": '"a"', "config": "c"}
    command = CommandTemplate(
        ["run", "--n", "{n}", "n={n}", "{act}", "{{act}}", "${HOME}"], None, space
    )
    assert command.render_arguments(values) == ["run", '"a"', "{act}", "${HOME}"]
    (tmp_path / "t.json").write_text('{"act": "{act}", "inner": {"n": {n}}}')
    filled = CommandTemplate(["{config}"], tmp_path / "t.json", space).render_config(values)
    assert json.loads(filled) == {"act": '"a"', "inner": {"n": None}}
    (tmp_path / "t.yaml").write_bytes(b"act: {act}\r\nn: {n}\r\n")
    command = CommandTemplate(["{config}"], tmp_path / "t.yaml", space)
    assert command.render_config(values) == b'act: "a"\r\n'
    assert command.render_config({"act": "b", "n": 1e-5}) == b"act: b\r\nn: 0.00001\r\n"


@pytest.mark.parametrize(
    ("output", "value", "unit"),
    [
        ("loss=-1.5e-3.", -1.5e-3, ""),
        ("0.25 by resnet50 v1.2.3, in 10.png at 1920x1080 as 3fa9c2", 0.25, ""),
        ("tensor(.5)\ndone, info follows\nerrors: none", 0.5, ""),
        ("batch 33: 30.5ms", 30.5, "ms"),
        ("batch 33: 30.5 ms per step", 30.5, "ms"),
        ("batch 33: 1200img/s", 1200, "img/s"),
        ("batch 33: 2.5e3µs.", 2500, "µs"),
        ("batch 33: 93.5%", 93.5, ""),
        ("batch 33: 1m30.5s", 90.5, "s"),
        ("batch 33: 1 min 30 s", 90, "s"),
        ("batch 33: 1h2m", 3720, "s"),
        ("batch 33: 1.5D-03", 1.5e-3, ""),
        ("batch 33: 12_500 samples", 12500, ""),
    ],
)
def test_find_last_number_reads_the_value_and_its_unit(output, value, unit):
    assert find_last_number(["7", *output.splitlines()]).scores == ((value, unit),)


@pytest.mark.parametrize(
    "output",
    [
        "epoch 3 loss=None",
        "epoch 3: loss null",
        "0.5\nNone",
        "loss: 0.5\nloss: diverged",
        "loss=1\nloss=",
        "epoch 3 loss=",
        "epoch 3: 0x1F",
        "epoch 3: 1.5f32",
    ],
)
def test_find_last_number_does_not_skip_a_missing_score(output):
    assert find_last_number(output.splitlines()).scores is None


@pytest.mark.parametrize(
    "line", ["loss 0,25", "1,234.5", "1'234", "0:01:23.4", "7/10", "0.9 ± 0.1", "0.9 +/- 0.1"]
)
def test_find_last_number_rejects_the_tail_of_a_longer_value(line):
    with pytest.raises(ef.EvofitError, match="part of a longer value"):
        find_last_number([line])


def test_score_pattern_reads_whole_numbers_or_raises():
    (match,) = ScorePattern(r"loss=([\d.]+)").parse_line("loss=1.5e-05")
    assert match.scores == ((1.5e-5, ""),)
    with pytest.raises(ef.EvofitError, match="minus sign"):
        list(ScorePattern(r"loss.*?([\d.]+)").parse_line("loss: -0.5"))
    with pytest.raises(ef.EvofitError, match="not one number"):
        list(ScorePattern(r"loss (\S+)").parse_line("loss 1,234.5"))


@pytest.mark.parametrize("options", ["", r"--pattern 'time=(\S+)'", r"--pattern 'time=([\d.]+)'"])
def test_scores_are_converted_to_one_unit_and_missing_ones_fail(options, tune):
    source = """
        print("time=0.1ms")
        print("time=" + ["950ms", "1.2s", "None", "nan", "3kB"][int(os.environ["EVOFIT_TRIAL"])])
        """
    trials = tune(source, f"--trials 5 --no-prune {options}").trials
    assert trials["value"][:2].tolist() == [950, 1200]
    assert trials["state"][2:].tolist() == ["failed"] * 3


def test_a_later_line_retracts_any_of_several_scores():
    (match,) = ScorePattern(r"loss=([\d.]+) size ([\d.]+)").parse_line("loss=0.5 size 3")
    lines = ["loss=None size 3", "loss=0.4 size nan", "best loss=0.4", "size matters"]
    assert list(map(match.is_retracted_by, lines)) == [True, True, False, False]


def test_flags_are_turned_on_and_off():
    flags = {"a": ef.Choice(["--augment", ""]), "b": ef.Choice([True, False])}
    space = Space(flags | {"text": ef.Choice(["", "x"])})
    command = CommandTemplate(["run", "-v", "{a}", "{b:--bias}", "--text", "{text}"], None, space)
    on, off = {"a": "--augment", "b": True, "text": "x"}, {"a": "", "b": False, "text": ""}
    assert command.render_arguments(on) == ["run", "-v", "--augment", "--bias", "--text", "x"]
    assert command.render_arguments(off) == ["run", "-v", "--text", ""]
    assert command.render_arguments({}) == ["run", "-v"]
    with pytest.raises(ef.EvofitError, match="needs a boolean"):
        CommandTemplate(["{a:--x}", "{b}", "{text}"], None, space)


def test_starting_values_are_tried_first(tune):
    space = (
        X
        + """
        kind = { choices = ["1", "b"] }
        n = { low = 1, high = 9, when = { kind = "b" } }
        """
    )
    options = "--trials 3 --start x=-0.25 kind=b n=7 --start kind=1"
    first, second, _ = tune("print(x)", options, ["{x}", "{n}"], space).history
    assert first.params == {"x": -0.25, "kind": "b", "n": 7} and second.params["kind"] == "1"
    for point, message in {"x=3": "cannot be 3", "n=2": "condition", "y=1": "no parameter"}.items():
        with pytest.raises(SystemExit, match=message):
            tune("print(x)", f"--start {point}", ["{x}", "{n}"], space)


@pytest.mark.parametrize("name", ["script.py", "helpers/model.py", "data.csv"])
def test_resume_rejects_an_edited_file_but_not_the_programs_outputs(name, tune):
    source = """
        from helpers import model
        open("data.csv").read()
        print(x, file=open("log.txt", "a"))
        print(x)
        """
    Path("helpers").mkdir()
    for path in ("helpers/model.py", "data.csv", "log.txt", "unrelated.py"):
        Path(path).write_text("# 1")
    tune(source, "--trials 1")
    Path("unrelated.py").write_text("# 2")
    Path("log.txt").unlink()
    tune(source, "--trials 2")
    Path(name).write_text("# 2")
    source += "# edited" * (name == "script.py")
    with pytest.raises(SystemExit, match=f"{Path(name).name}' changed"):
        tune(source, "--trials 3")
    tune(source, "--trials 3 --allow-edits")
    assert len(tune(source, "--trials 4").history) == 4


def test_find_program_files_tracks_all_sources_behind_a_build_tool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run.sh", "plain.sh", "Makefile", "main.c", "notes.txt"):
        Path(name).write_text("make bench" if name == "run.sh" else "")
    assert find_program_files(["sh", "plain.sh"], "", []) == {"plain.sh": True}
    files = find_program_files(["sh", "run.sh"], "", [Path("plain.sh")])
    assert files.keys() == {"run.sh", "Makefile", "main.c"}


def test_an_edit_during_a_study_fails_that_trial_and_stops(tune):
    source = """
        if os.environ["EVOFIT_TRIAL"] == "1":
            print("# edited", file=open("script.py", "a"))
        print(x)
        """
    with pytest.raises(SystemExit, match="changed during trial 1"):
        tune(source, "--trials 5")
    assert ef.load("study").trials["state"].tolist() == ["complete", "failed"]


# It leaves three orphans: in its process group, in another group, and in another session.
LEAVE_CHILDREN = """
import os, subprocess, sys, time
for options in ({}, {"process_group": 0}, {"start_new_session": True}):
    subprocess.run(["sh", "-c", "sleep 120 & echo $! >> pids"], **options)
"""


def list_running_orphans():
    running = []
    for pid in map(int, Path("pids").read_text().split()):
        with suppress(psutil.NoSuchProcess):
            running += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return running


@pytest.mark.skipif(sys.platform == "win32", reason="needs sessions")
def test_a_failed_trial_leaves_no_process(tune, wait_until):
    with pytest.raises(SystemExit, match="exited with code 3"):
        tune(LEAVE_CHILDREN + "sys.exit(3)", "--trials 1")
    wait_until(lambda: not list_running_orphans())


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "jobs"), [("SIGHUP", 1), ("SIGHUP", 2), ("SIGKILL", 1)])
def test_a_signal_to_tune_leaves_no_process(
    name, jobs, start_script, wait_until, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("space.toml").write_text(X)
    source = """
        import signal, evofit.cli, evofit.cli.tune
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
        evofit.cli.tune._report_result = print
        evofit.cli.main()
        """
    program = [sys.executable, "-S", "-c", LEAVE_CHILDREN + "time.sleep(120)", "{x}"]
    process = start_script(source, "tune", "--space", "space.toml", "--jobs", jobs, "--", *program)
    wait_until(lambda: Path("pids").exists() and len(list_running_orphans()) == 3 * jobs)
    process.send_signal(getattr(signal, name))
    wait_until(lambda: not list_running_orphans())
