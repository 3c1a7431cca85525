"""The models that these benchmarks evaluate, fitted once and kept in the cache."""

import evofit as ef
from benchmarks.automl.tables import get_split_kind, load_table
from benchmarks.common import CACHE

TRAINING_ROWS, TRIALS = 6000, 4


def load_table_and_model(name):
    """A number of trials, not a time, so that a busy machine fits the same model."""
    table, path = load_table(name), CACHE / "decisions" / f"{name}.evofit"
    table.train = table.train[-TRAINING_ROWS:]
    if not path.exists():
        estimator_class = ef.AutoRegressor if table.task == "regression" else ef.AutoClassifier
        cv = "time" if get_split_kind(name) == "time" else None
        model = estimator_class(max_trials=TRIALS, cv=cv, n_jobs=1, random_state=0, verbose=0)
        groups = None if table.groups is None else table.groups[-TRAINING_ROWS:]
        path.parent.mkdir(parents=True, exist_ok=True)
        model.fit(table.X, table.y, groups=groups).save(path)
    return table, ef.load(path).set_params(n_jobs=1)
