"""Run each page's `python` blocks and `evofit` commands. `py` marks an untested block."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

from evofit.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {p.name: p for p in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def read_code_blocks(name, language):
    text = PAGES[name].read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in PAGES if read_code_blocks(name, "python")])
def test_python_blocks_run(name, start_script):
    core_count = "2" if name == "README.md" else "1"
    process = start_script("\n".join(read_code_blocks(name, "python")), OMP_NUM_THREADS=core_count)
    _, errors = process.communicate()
    assert process.returncode == 0, errors


def list_commands(name):
    lines = "".join(read_code_blocks(name, "console")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("evofit ")]


@pytest.mark.usefixtures("tiny_experiments")
@pytest.mark.parametrize("name", [name for name in PAGES if list_commands(name)])
def test_commands_run(name, houses, tmp_path, monkeypatch):
    """On stand-ins for the files that they name, and with less to do."""
    monkeypatch.chdir(tmp_path)
    X, y = houses
    X.join(y).to_csv("houses.csv", index=False)
    X.to_csv("new.csv", index_label="id")
    X.join(y)[:50].to_csv("sold.csv", index=False)
    X.dropna().to_csv("sensors.csv", index=False)
    X.assign(rings=y).to_csv("abalone.csv", index=False)
    for year in range(2011, 2016):
        X.assign(CO=y, NOX=-y)[year % 5 :: 5].to_csv(f"gt_{year}.csv", index=False)
    np.savetxt("optdigits.tra", np.column_stack(load_digits(return_X_y=True)), "%d", ",")
    days = pd.date_range("2024-01-01", periods=len(X) // 2).repeat(2)
    sales = pd.DataFrame({"store": X.index % 2, "day": days, "price": X["rooms"], "units": y})
    sales[:-28].to_csv("sales.csv", index=False)
    sales[-28:].to_csv("plan.csv", index=False)
    quick_options = {"fit": "--max-trials 1 --cv 2 --jobs 1", "reproduce": "--jobs 1"}
    quick_options["forecast"] = "--max-trials 1 --jobs 1"
    for command in list_commands(name):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*")}
        main(command + quick_options.get(command[0], "").split())
        written = {p.name for p in tmp_path.rglob("*.*") if p.stat().st_mtime_ns != before.get(p)}
        outputs = {"predict": "predicted.csv", "evaluate": "scores.csv", "export": "model.onnx"}
        assert outputs.get(command[0], "report.html") in written


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", PAGES[name].read_text(encoding="utf-8"))
    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []
