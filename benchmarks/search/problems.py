"""Search problems. `compute_gap` converts a loss to the rank or regret that is averaged."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

import evofit as ef
from benchmarks.common import DATA
from benchmarks.search import lcbench

GRIDS = list(pd.read_csv(DATA / "hpo" / "index.csv")["name"])
# Kind, BBOB function and dimensions.
FUNCTIONS = [
    *("bbob-1-20", "bbob-3-5", "bbob-6-10", "bbob-8-10", "bbob-17-10", "bbob-21-5"),
    *("bbob-2-10", "bbob-7-5", "bbob-12-5", "bbob-14-20", "bbob-15-10", "bbob-22-10"),
    *("mixed-8-6", "mixed-15-12", "mixed-7-12", "mixed-14-9"),
]
NAMES = [*GRIDS, *FUNCTIONS, "lightgbm-concrete", *(f"lcbench-{t}" for t in lcbench.TASKS)]
# Not looked at while the defaults were chosen.
HELD_OUT = [
    *("fcnet-slice", "mlp-segment", "mlp-vehicle", "nasbench201-cifar100", "nmt-sw-en", "svm-usps"),
    *FUNCTIONS[6:12],
    *FUNCTIONS[14:],
    "lightgbm-concrete",
]


@dataclass
class Problem:
    space: dict
    objective: Callable
    compute_gap: Callable


@cache
def load_problem(name):
    if name in GRIDS:
        return _load_grid(name)
    kind, _, rest = name.partition("-")
    if kind == "lcbench":
        return _load_lcbench(rest)
    return _load_lightgbm(rest) if kind == "lightgbm" else _load_bbob(*name.split("-"))


def _load_lcbench(task):
    return Problem(
        lcbench.SPACE,
        lambda params: float(lcbench.evaluate_final_epoch(task, params)[lcbench.LOSS]),
        lambda loss: lcbench.compute_regret(task, loss),
    )


def _load_grid(name):
    table = pd.read_csv(DATA / "hpo" / f"{name}.csv.gz", keep_default_na=False, na_values=[""])
    genes = table.drop(columns=["loss", "seconds"], errors="ignore")
    space = {}
    for gene, column in genes.items():
        present = column.notna()
        when = None if present.all() else {"kernel": list(genes["kernel"][present].unique())}
        values = sorted(column.dropna().unique().tolist())
        space[gene] = ef.Choice(values, ordered=column.dtype.kind in "if", when=when)
    keys = genes.astype(object).where(genes.notna(), None).itertuples(index=False, name=None)
    losses, ranked = dict(zip(keys, table["loss"], strict=True)), np.sort(table["loss"])
    # A cell that an incomplete grid lacks counts as its worst, for every optimiser.
    return Problem(
        space,
        lambda params: float(losses.get(tuple(map(params.get, space)), ranked[-1])),
        lambda loss: 1 + ranked.searchsorted(loss),
    )


def _load_bbob(kind, number, dimensions):
    """In a mixed problem, a third of the inputs are integers and a third are categories."""
    import ioh

    function = ioh.get_problem(int(number), 1, int(dimensions))
    kinds = [ef.Float(-5, 5), ef.Int(-5, 5), ef.Choice([2, -4, 0, 4, -2])]
    space = {f"x{j}": kinds[j % 3 if kind == "mixed" else 0] for j in range(int(dimensions))}
    return Problem(
        space,
        lambda params: function([float(params[name]) for name in space]) - function.optimum.y,
        lambda loss: np.maximum(loss, 1e-3),
    )


def _load_lightgbm(name):
    import lightgbm

    from benchmarks.automl import tables

    table = tables.load_table(name)
    table.train, table.test = (
        part.select_dtypes("number")[:750] for part in (table.train, table.test)
    )
    X, y, X_test = table.X.to_numpy(), table.y.to_numpy(), table.X_test.to_numpy()
    space = {
        "learning_rate": ef.Float(0.01, 1, log=True),
        "num_leaves": ef.Int(2, 32, log=True),
        "min_data_in_leaf": ef.Int(1, 100, log=True),
        "feature_fraction": ef.Float(0.2, 1),
        "bagging_fraction": ef.Float(0.3, 1),
        "lambda_l2": ef.Float(1e-3, 100, log=True),
        "extra_trees": ef.Choice([False, True]),
    }
    fixed = {"bagging_freq": 1, "num_threads": 1, "verbose": -1, "force_col_wise": True}

    def compute_rmse(params):
        model = lightgbm.train(params | fixed, lightgbm.Dataset(X, y), 60)
        return table.compute_error(model.predict(X_test, num_threads=1))

    return Problem(space, compute_rmse, lambda loss: loss)
