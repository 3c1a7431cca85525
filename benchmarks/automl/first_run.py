"""A 15 s fit with nothing compiled, beside one with warm caches, and two other hard cases.

python -m benchmarks.automl.first_run cold | wide | targets
"""

import os
import subprocess
import sys
import tempfile
import timeit

import pandas as pd
from sklearn.datasets import make_regression

import evofit as ef
from benchmarks.automl.scale import make_synthetic_table
from benchmarks.common import CORES, compute_geometric_mean, print_table

TABLES = ["abalone", "churn", "phoneme", "segment", "california-housing", "employee-salaries"]
FIT_SCRIPT = """
import sys
from benchmarks.automl.run import measure_system
result = measure_system("evofit", sys.argv[1], 15)
print(result["error"], result["fit_seconds"])
"""


def measure_cold():
    """Each fit has a new process. The second finds the Numba cache that the first wrote."""
    rows = {}
    for name in TABLES:
        with tempfile.TemporaryDirectory() as cache:
            command, env = (
                [sys.executable, "-c", FIT_SCRIPT, name],
                os.environ | {"NUMBA_CACHE_DIR": cache},
            )
            cold, warm = (subprocess.check_output(command, env=env).split() for _ in range(2))
        rows[name] = {
            "cold over warm": float(cold[0]) / float(warm[0]),
            "cold seconds": float(cold[1]),
        }
    table = pd.DataFrame(rows).T
    print_table("Test error at 15 s; the seconds include importing scikit-learn", table, 4)
    print(f"\nGeometric mean {compute_geometric_mean(table['cold over warm']):.3f}")


def measure_wide():
    table = make_synthetic_table(2000, 5000, 20)
    model = ef.AutoRegressor(60, n_jobs=CORES, random_state=0, verbose=0).fit(table.X, table.y)
    seconds = timeit.timeit(lambda: model.explain(table.X_test), number=1)
    print(f"explain of 20 rows and 5,000 columns: {seconds:.1f} s")


def measure_targets():
    rows = {}
    for count in (20, 50, 100, 200):
        X, Y = make_regression(1500, 20, n_targets=count, noise=50, random_state=0)
        model = ef.AutoRegressor(5, n_jobs=CORES, random_state=0, verbose=0)
        seconds = timeit.timeit(lambda model=model, X=X, Y=Y: model.fit(X, Y), number=1)
        rows[f"{count} targets"] = {"seconds": seconds, "score": model.score_}
    print_table("A budget of 5 s; the noise is 50", pd.DataFrame(rows).T)


if __name__ == "__main__":
    {"cold": measure_cold, "wide": measure_wide, "targets": measure_targets}[sys.argv[1]]()
