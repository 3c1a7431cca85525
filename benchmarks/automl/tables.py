"""The benchmark tables, their split and their metric."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupShuffleSplit, train_test_split

from benchmarks.common import DATA

INDEX = pd.read_csv(DATA / "tables" / "index.csv", index_col="name")
BUSINESS_INDEX = pd.read_csv(DATA / "business" / "index.csv", index_col="name")
TEMPORAL_INDEX = pd.read_csv(DATA / "temporal" / "index.csv", index_col="name")
# The table car has no noise, so its tiny loss swings tenfold between runs.
CLASSIC = ["abalone", "gas-turbine", *INDEX.index.drop("car")]
BUSINESS = [name for name, task in BUSINESS_INDEX.task.items() if not task.startswith("multi-")]
NAMES = CLASSIC + BUSINESS + list(TEMPORAL_INDEX.index)
# Not looked at while the defaults were chosen.
HELD_OUT = ["bank-marketing", "churn", "segment", "ames-house-prices", "phoneme", "diamonds"]
HELD_OUT += ["insteval", "protein", "chicago-ridership", "flights"]
LONG = ["california-housing", "bike-sharing", "diamonds", "protein"]
SMALL = [name for name, rows in INDEX.rows.items() if rows < 3000]


@dataclass
class Table:
    name: str
    task: str
    target: str
    train: pd.DataFrame
    test: pd.DataFrame
    groups: pd.Series | None = None

    @property
    def X(self):
        return self.train.drop(columns=self.target)

    @property
    def y(self):
        return self.train[self.target]

    @property
    def X_test(self):
        return self.test.drop(columns=self.target)

    def compute_error(self, predicted):
        """RMSE of values, or log loss of probabilities whose columns follow the sorted classes."""
        truth = self.test[self.target]
        if self.task == "regression":
            return float(np.sqrt(np.mean((truth.to_numpy() - np.asarray(predicted)) ** 2)))
        predicted = np.asarray(predicted, dtype=float)
        return float(log_loss(truth, predicted / predicted.sum(axis=1, keepdims=True)))


def get_split_kind(name):
    return "time" if name in TEMPORAL_INDEX.index else BUSINESS_INDEX.split.get(name, "random")


def load_table(name):
    """Return a split table. The name "adult@800" selects 800 of adult's training rows."""
    name, _, rows = name.partition("@")
    if name == "abalone":
        frame, target, task = pd.read_csv(DATA / "papers" / "abalone.csv"), "rings", "regression"
    elif name == "gas-turbine":
        years = map(pd.read_csv, sorted((DATA / "papers").glob("gt_*.csv")))
        frame = pd.concat(years, ignore_index=True).drop(columns="NOX")
        target, task = "CO", "regression"
    else:
        directory, index = (
            ("tables", INDEX) if name in INDEX.index else ("business", BUSINESS_INDEX)
        )
        if name in TEMPORAL_INDEX.index:
            directory, index = "temporal", TEMPORAL_INDEX
        frame = pd.read_csv(
            DATA / directory / f"{name}.csv.gz", keep_default_na=False, na_values=[""]
        )
        target, task = index.target[name], index.task[name]
    split = get_split_kind(name)
    if split == "time":
        return Table(name, task, target, *train_test_split(frame, test_size=0.3, shuffle=False))
    if split == "group":
        groups = frame.pop(BUSINESS_INDEX.group[name])
        splitter = GroupShuffleSplit(1, test_size=0.3, random_state=0)
        train, test = next(splitter.split(frame, groups=groups))
        return Table(name, task, target, frame.iloc[train], frame.iloc[test], groups.iloc[train])
    strata = None if task == "regression" else frame[target]
    train, test = train_test_split(frame, test_size=0.3, random_state=0, stratify=strata)
    return Table(name, task, target, train[: int(rows or len(train))], test)
