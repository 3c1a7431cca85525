"""A very long and a very wide synthetic table, beside default LightGBM.

python -m benchmarks.automl.scale
"""

import numpy as np
import pandas as pd

from benchmarks.automl.systems import SYSTEMS
from benchmarks.automl.tables import Table
from benchmarks.common import ResourceMonitor, print_table


def make_synthetic_table(rows, columns, test_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows + test_rows, columns))
    x = X[:, rng.permutation(columns)[:12]].T
    y = (
        np.sin(2 * x[0])
        + x[1] * x[2]
        + np.abs(x[3])
        + 0.4 * x[4:].sum(axis=0)
        + rng.normal(0, 0.5, len(X))
    )
    frame = pd.DataFrame(X, copy=False).add_prefix("x").assign(y=y)
    return Table("synthetic", "regression", "y", frame[:rows], frame[rows:])


def main():
    rows = {}
    for shape, seconds in (((2000, 5000, 1000), 60), ((1_000_000, 50, 50_000), 120)):
        table = make_synthetic_table(*shape)
        for system in ("evofit", "lightgbm"):
            with ResourceMonitor() as usage:
                predict = SYSTEMS[system](table, seconds)
            rows[f"{shape[0]:,} × {shape[1]:,}, {system}"] = {
                "RMSE": table.compute_error(predict(table.X_test)),
                "seconds": usage.seconds,
                "peak GB": usage.peak / 1e9,
            }
    print_table("Peak memory counts all processes and the table", pd.DataFrame(rows).T)


if __name__ == "__main__":
    main()
