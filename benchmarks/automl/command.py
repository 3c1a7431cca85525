"""Three tables through `evofit fit --time 60` and `evofit predict`, beside default LightGBM.

python -m benchmarks.automl.command
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.automl import tables
from benchmarks.automl.systems import fit_lightgbm
from benchmarks.common import print_table


def predict_with_command(table):
    with tempfile.TemporaryDirectory() as directory:
        table.train.to_csv(Path(directory, "train.csv"), index=False)
        table.X_test.to_csv(Path(directory, "test.csv"), index=False)
        regression = table.task == "regression"
        for command in (
            f"fit train.csv --target {table.target} --time 60 --out run",
            "predict run/model.evofit test.csv --out p.csv" + " --probabilities" * (not regression),
        ):
            subprocess.run(
                [sys.executable, "-m", "evofit", *command.split()], cwd=directory, check=True
            )
        predicted = pd.read_csv(Path(directory, "p.csv"))
    return predicted["prediction"] if regression else predicted.drop(columns="prediction")


def main():
    rows = {}
    for name in ("abalone", "gas-turbine", "adult"):
        table = tables.load_table(name)
        predictions = {
            "evofit": predict_with_command(table),
            "LightGBM": fit_lightgbm(table, 0)(table.X_test),
        }
        errors = pd.Series({system: table.compute_error(p) for system, p in predictions.items()})
        if table.task == "regression":
            rows[f"{name}, R²"] = 1 - errors**2 / table.test[table.target].var(ddof=0)
        else:
            rows[f"{name}, log loss"] = errors
    print_table("On the test rows", pd.DataFrame(rows).T, 4)


if __name__ == "__main__":
    main()
