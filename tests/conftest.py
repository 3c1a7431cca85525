import os
import signal
import subprocess
import sys
import textwrap
import time

# Tests run two at a time, so spinning thread pools would only get in each other's way.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# This makes the default `n_jobs` 1, so only a test that asks for workers waits for them to start.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pandas as pd
import psutil
import pytest

# A shell starts background jobs with Ctrl-C ignored, and child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def houses():
    """A small messy table, and a price that follows it closely."""
    rng, n = np.random.default_rng(0), 300
    X = pd.DataFrame(
        {
            "area": rng.uniform(30, 200, n).round(1),
            "rooms": rng.integers(1, 7, n),
            "age": rng.uniform(0, 80, n).round(),
            "city": rng.choice(["Oslo", "Lima", "Pune", "None"], n),
        }
    )
    premium = X["city"].map({"Oslo": 200, "Lima": 0, "Pune": 50, "None": 120})
    price = (3 * X["area"] + premium - X["age"] + rng.normal(0, 10, n) + 100).round(2)
    return X.assign(age=X["age"].mask(rng.random(n) < 0.1)), price.rename("price")


@pytest.fixture
def make_worker_data():
    """What workers are given for a table. The options are `fit`'s, and the estimator's."""
    from evofit.automl.config import AutoMLConfig, FitRequest
    from evofit.automl.context import make_worker_dataset
    from evofit.automl.dataset import Dataset
    from evofit.automl.prepared_dataset import prepare_dataset
    from evofit.learners import get_builtin_learners
    from evofit.model_selection.sampling import SamplingPlan

    def make(
        X, y, *, classify=False, groups=None, weights=None, parts=3, folds=3, seed=0, **options
    ):
        inputs = Dataset.from_arguments(X, y, weights, groups, classify=classify)
        request = FitRequest.resolve(AutoMLConfig(random_state=seed, n_jobs=1, **options), inputs)
        setup, table = prepare_dataset(request, SamplingPlan(len(X), parts, folds))
        return make_worker_dataset(request, setup, table, dict(get_builtin_learners()))

    return make


@pytest.fixture
def tiny_experiments(monkeypatch):
    from evofit.papers import makino, okada

    for size in ("FULL", "QUICK"):
        monkeypatch.setattr(okada, size, (2, 8))
        monkeypatch.setattr(makino, size, (2, 25))
    grids = {
        name: {gene: values[:2] if name == "knn" else values[-1:] for gene, values in grid.items()}
        for name, grid in makino.GRIDS.items()
    }
    monkeypatch.setattr(makino, "GRIDS", grids)


@pytest.fixture
def start_script(tmp_path):
    """Start Python on a script with no `__main__` guard. Whatever is left is killed afterwards."""
    started = []

    def start(source, *args, **env):
        path = tmp_path / f"script_{len(started)}.py"
        path.write_text(textwrap.dedent(source))
        command = [sys.executable, path, *map(str, args)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | env, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def wait_until():
    def wait(condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.01)

    return wait


@pytest.fixture
def have_exited():
    def check_exited(processes):
        try:
            return all(p.status() == psutil.STATUS_ZOMBIE for p in processes if p.is_running())
        except psutil.NoSuchProcess:
            return False

    return check_exited
