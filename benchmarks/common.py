"""What every benchmark needs: where the data is, and a per-machine cache of results."""

import contextlib
import hashlib
import json
import os
import platform
import subprocess
import threading
import time
from pathlib import Path

import joblib
import numpy as np

ROOT = Path(__file__).parent
DATA = Path(os.environ.get("EVOFIT_DATA", ROOT.parents[1] / "shared" / "data"))
CORES = joblib.cpu_count()  # it honours `taskset`
CACHE = ROOT / ".cache" / f"{platform.node()}-{CORES}-cores"


def get_code_version():
    """Names the source as it stands, so that a cached result of other code is never used."""

    def run_git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=ROOT.parent)

    state = run_git("rev-parse", "HEAD:src") + run_git("diff", "HEAD", "--", "src")
    return hashlib.sha256(state).hexdigest()[:10]


def compute_cached(name, compute, *, fresh=False):
    """The stored result called `name`, computed first if it is missing or `fresh` is set."""
    path = CACHE / f"{name}.json"
    if fresh or not path.exists():
        result = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def compute_geometric_mean(values, axis=None):
    return np.exp(np.mean(np.log(np.asarray(values, dtype=float)), axis=axis))


def print_table(title, frame, digits=3):
    """As Markdown, ready for the docs."""
    cells = frame.map(lambda x: "" if x != x else f"{x:.{digits}g}" if isinstance(x, float) else x)
    rows = [[frame.index.name or "", *frame.columns], ["---"] * (frame.shape[1] + 1)]
    rows += [[name, *row] for name, row in zip(frame.index, cells.to_numpy(), strict=True)]
    print(f"\n{title}\n", *("| " + " | ".join(map(str, row)) + " |" for row in rows), sep="\n")


class ResourceMonitor:
    """Measures the wall time of a block, and the peak memory of this process and its children."""

    def __init__(self, include_self=True):
        self._include_self = include_self

    def __enter__(self):
        self.peak, self._stopped, self._started = 0, threading.Event(), time.perf_counter()
        self._thread = threading.Thread(target=self._sample_memory)
        self._thread.start()
        return self

    def _sample_memory(self):
        import psutil

        process = psutil.Process()
        while not self._stopped.wait(0.1):
            with contextlib.suppress(psutil.Error):
                processes = [process] * self._include_self + process.children(recursive=True)
                self.peak = max(self.peak, sum(p.memory_info().rss for p in processes))

    def __exit__(self, *_):
        self.seconds = time.perf_counter() - self._started
        self._stopped.set()
        self._thread.join()
