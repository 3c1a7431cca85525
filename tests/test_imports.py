"""Slow libraries are imported only where they are used."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "libraries"),
    [
        ("evofit.estimators.automl", {"numba", "lightgbm", "matplotlib"}),
        ("evofit.automl.jobs", {"numba", "lightgbm", "pandas", "sklearn"}),
    ],
)
def test_module_imports_no_unneeded_library(module, libraries):
    code = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert libraries.isdisjoint(imported)
