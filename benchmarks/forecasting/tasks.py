"""The forecasting sets and their metric. Each series' last `horizon` rows are its test rows."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.common import DATA

LEVELS = [level / 10 for level in range(1, 10)]
HELD_OUT = ("chicago_transit_daily", "walmart_weekly", "hospital_monthly")  # never tuned on


class Task(NamedTuple):
    frequency: str
    horizon: int
    season_length: int
    known_columns: list[str]
    train: pd.DataFrame
    test: pd.DataFrame

    def compute_scores(self, quantiles):
        """Return the scaled quantile loss and the 80% coverage of `quantiles` (test rows, 9)."""
        series = self.train["series_id"]
        changes = self.train["target"].groupby(series).diff(self.season_length).abs()
        scales = self.test["series_id"].map(changes.groupby(series).mean()).to_numpy()
        errors = (self.test[["target"]].to_numpy() - quantiles)[scales > 0]
        losses = 2 * errors * (LEVELS - 1.0 * (errors < 0)) / scales[scales > 0, None]
        is_covered = (errors[:, 0] >= 0) & (errors[:, -1] <= 0)
        return {"loss": float(np.mean(losses)), "coverage": float(np.mean(is_covered))}


def read_index():
    return pd.read_csv(DATA / "forecasting/index.csv", index_col="name", keep_default_na=False)


def load_task(name):
    row = read_index().loc[name]
    table = pd.read_csv(DATA / f"forecasting/{name}.csv.gz", parse_dates=["timestamp"])
    table = table.sort_values(["series_id", "timestamp"])
    is_test = table.groupby("series_id").cumcount(ascending=False) < row["horizon"]
    known_columns = list(filter(None, row["known_covariates"].split(";")))
    parts = (table[mask].reset_index(drop=True) for mask in (~is_test, is_test))
    sizes = int(row["horizon"]), int(row["season_length"])
    return Task(row["frequency"], *sizes, known_columns, *parts)
