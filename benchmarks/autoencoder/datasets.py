"""Labelled anomaly detection sets: ADBench's, and ones made by thinning a class of a table."""

import numpy as np
import pandas as pd
from sklearn import datasets

from benchmarks.common import DATA

ANOMALY_FRACTION, MAX_NORMAL_ROWS = 0.04, 3000
# (table, label column, a query for the class that is thinned). All other rows are normal.
TUNING_CLASSES = [
    ("tables/phoneme", "class", "label == 1"),
    ("tables/spambase", "class", "label == 1"),
    ("tables/vehicle", "Class", "label == 'van'"),
    ("tables/vehicle", "Class", "label == 'bus'"),
    ("tables/segment", "class", "label == 'grass'"),
    ("tables/segment", "class", "label == 'cement'"),
    ("tables/segment", "class", "label == 'brickface'"),
    ("tables/satimage", "class", "label == 2"),
    ("tables/satimage", "class", "label == 5"),
    ("tables/credit-g", "class", "label == 'bad'"),
    ("tables/churn", "churn", "label == 'yes'"),
    ("tables/adult", "class", "label == '>50K'"),
    ("breast_cancer", "target", "label == 0"),
]
# No default was chosen on any of these tables.
HELD_OUT_CLASSES = [
    ("tables/bank-marketing", "deposit", "label == 'yes'"),
    ("tables/car", "class", "label == 'vgood'"),
    ("tables/eucalyptus", "Utility", "label == 'none'"),
    ("tables/eucalyptus", "Utility", "label == 'best'"),
    ("tables/diamonds", "cut", "label == 'Fair'"),
    ("tables/california-housing", "ocean_proximity", "label == 'INLAND'"),
    ("tables/ames-house-prices", "SaleCondition", "label == 'Partial'"),
    ("tables/bike-sharing", "season", "label == 1"),
    ("business/polish-bankruptcy", "class", "label == 1"),
    ("papers/abalone.csv", "rings", "label >= 16"),
    ("papers/winequality-white.csv", "quality", "label <= 4"),
    ("papers/winequality-red.csv", "quality", "label <= 4"),
    ("wine", "target", "label == 0"),
    ("wine", "target", "label == 2"),
    ("iris", "target", "label == 2"),
]
CORRUPTED_TABLES = ["adult", "churn", "concrete", "credit-g", "segment", "vehicle"]


def load_table(name):
    if "/" not in name:
        return getattr(datasets, f"load_{name}")(as_frame=True).frame
    path = DATA / (name if name.endswith(".csv") else f"{name}.csv.gz")
    return pd.read_csv(path, sep=";" if "winequality" in name else ",")


def make_thinned_set(name, label_column, query):
    """Return the features, and labels that are 1 for the few rows left of the class."""
    table = load_table(name).sample(frac=1, random_state=0)
    labels = table.pop(label_column).to_frame("label")
    is_anomaly = labels.eval(query)
    normal = table[~is_anomaly][:MAX_NORMAL_ROWS]
    anomalies = table[is_anomaly][: max(5, round(ANOMALY_FRACTION * len(normal)))]
    rows = pd.concat([normal, anomalies]).sample(frac=1, random_state=1)
    return rows.reset_index(drop=True), is_anomaly[rows.index].to_numpy(int)


def iterate_sets(group):
    """Yield (name, X, y) for the group "adbench", "tuning", "held-out" or "corrupted"."""
    if group == "adbench":
        for path in sorted((DATA / "anomalies").glob("*.npz")):
            data = np.load(path)
            yield path.stem, pd.DataFrame(data["X"].astype(float)), data["y"]
        return
    if group == "corrupted":
        yield from ((name, *make_corrupted_set(f"tables/{name}")) for name in CORRUPTED_TABLES)
        return
    for name, column, query in TUNING_CLASSES if group == "tuning" else HELD_OUT_CLASSES:
        title = f"{name.split('/')[-1].removesuffix('.csv')}, {query.replace('label', column)}"
        yield title, *make_thinned_set(name, column, query)


def make_corrupted_set(name):
    """Return a table in which 1% of the rows have one cell from a very different row."""
    table = load_table(name).sample(frac=1, random_state=0, ignore_index=True)[:MAX_NORMAL_ROWS]
    rng, labels = np.random.default_rng(0), np.zeros(len(table), int)
    for row in rng.choice(len(table), len(table) // 100, replace=False):
        column = rng.choice(table.columns)
        donors = table[column].dropna().sample(20, random_state=rng)
        if donors.dtype.kind in "if":
            donors = donors.loc[(donors - table.loc[row, column]).abs().nlargest(1).index]
        if len(donors := donors[donors != table.loc[row, column]]):
            table.loc[row, column], labels[row] = donors.iloc[0], 1
    return table, labels
