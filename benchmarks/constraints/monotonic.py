"""`monotonic_constraints` against constrained LightGBM that Optuna tunes for the same time.

The peer tunes by 5-fold cross-validation with early stopping, over all three of LightGBM's
constraint methods, and predicts with the mean of its best trial's fold models.

taskset -c 0 python -m benchmarks.constraints.monotonic
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.automl.tables import load_table
from benchmarks.common import (
    CORES,
    compute_cached,
    compute_geometric_mean,
    get_code_version,
    print_table,
)

CONSTRAINTS = {
    "credit-g": {"duration": -1, "credit_amount": -1, "installment_commitment": -1, "age": 1},
    "concrete": {"cement": 1, "slag": 1, "water": -1, "age": 1},
    "california-housing": {"median_income": 1, "total_rooms": 1, "population": -1},
    "adult": {"education-num": 1, "capital-gain": 1, "hours-per-week": 1},
    "ames-house-prices": {"GrLivArea": 1, "OverallQual": 1, "YearBuilt": 1, "LotArea": 1},
}  # for two classes, the signs refer to the class that sorts last


def fit_evofit(table, constraints, seconds):
    import evofit as ef

    options = {"monotonic_constraints": constraints, "n_jobs": CORES, "random_state": 0}
    if table.task == "regression":
        return ef.AutoRegressor(seconds, verbose=0, **options).fit(table.X, table.y).predict
    model = ef.AutoClassifier(seconds, pos_label=table.y.max(), verbose=0, **options)
    return model.fit(table.X, table.y).predict_proba


def fit_lightgbm(table, constraints, seconds):
    import lightgbm
    import optuna

    deadline, is_regression, best = time.perf_counter() + seconds, table.task == "regression", {}
    types = {
        x: table.X[x].astype("category").dtype for x in table.X.select_dtypes(exclude="number")
    }
    y = table.y if is_regression else table.y == table.y.max()
    fixed = {"objective": "regression" if is_regression else "binary", "bagging_freq": 1}
    fixed |= {"monotone_constraints": [constraints.get(name, 0) for name in table.X]}
    fixed |= {"num_threads": CORES, "verbose": -1, "seed": 0}

    def stop_at_deadline(env):
        if best and time.perf_counter() > deadline:
            raise optuna.TrialPruned

    def evaluate_trial(trial):
        methods = ["basic", "intermediate", "advanced"]
        params = {
            "learning_rate": trial.suggest_float("learning_rate", 0.02, 0.2, log=True),
            "num_leaves": trial.suggest_int("num_leaves", 4, 128, log=True),
            "min_data_in_leaf": trial.suggest_int("min_data_in_leaf", 2, 64, log=True),
            "feature_fraction": trial.suggest_float("feature_fraction", 0.2, 1),
            "bagging_fraction": trial.suggest_float("bagging_fraction", 0.6, 1),
            "lambda_l2": trial.suggest_float("lambda_l2", 0.01, 20, log=True),
            "monotone_constraints_method": trial.suggest_categorical("method", methods),
        }
        result = lightgbm.cv(
            fixed | params,
            lightgbm.Dataset(table.X.astype(types), y),
            3000,
            stratified=not is_regression,
            callbacks=[lightgbm.early_stopping(40, verbose=False), stop_at_deadline],
            return_cvbooster=True,
        )
        booster, loss = result.pop("cvbooster"), next(iter(result.values()))[-1]
        if loss < best.get("loss", np.inf):
            best.update(loss=loss, booster=booster)
        return loss

    def predict(X):
        mean = np.mean(best["booster"].predict(X.astype(types)), axis=0)
        return mean if is_regression else np.column_stack([1 - mean, mean])

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=5))
    first = {"learning_rate": 0.08, "num_leaves": 10 if len(y) < 3000 else 31, "lambda_l2": 1}
    first |= {"min_data_in_leaf": 10, "feature_fraction": 0.6, "bagging_fraction": 0.9}
    study.enqueue_trial(first | {"method": "intermediate"})
    study.optimize(evaluate_trial, timeout=deadline - time.perf_counter())
    return predict


def count_violations(predict, table, constraints):
    """Count the steps in the wrong direction, for 100 test rows over each column's quantiles."""
    rows, count = table.X_test[:100], 0
    for name, sign in constraints.items():
        grid = [-1e12, *table.X[name].quantile(np.linspace(0, 1, 21)), 1e12]
        curves = np.array([predict(rows.assign(**{name: value})) for value in grid])
        count += int(
            (sign * np.diff(curves.reshape(len(grid), len(rows), -1)[..., -1], axis=0) < 0).sum()
        )
    return count


def measure_system(fit, name, seconds):
    table, start = load_table(name), time.perf_counter()
    predict = fit(table, CONSTRAINTS[name], seconds)
    result = {"seconds": time.perf_counter() - start}
    result["violations"] = count_violations(predict, table, CONSTRAINTS[name])
    return {"error": table.compute_error(predict(table.X_test))} | result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=CONSTRAINTS, default=list(CONSTRAINTS))
    parser.add_argument("--seconds", type=int, default=10)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = {name: {} for name in args.tables}
    for name, row in rows.items():
        for system, fit in {"LightGBM": fit_lightgbm, "evofit": fit_evofit}.items():
            version = f"@{get_code_version()}" * (system == "evofit")
            key = f"monotonic/{system}{version}/{args.seconds}/{name}"
            result = compute_cached(key, partial(measure_system, fit, name, args.seconds))
            row |= {f"{system} {quantity}": value for quantity, value in result.items()}
        print(name, row, flush=True)
    frame = pd.DataFrame(rows).T
    print_table("Test error (RMSE or log loss), fit time and violations", frame, digits=5)
    ratios = frame["evofit error"] / frame["LightGBM error"]
    mean = compute_geometric_mean(ratios)
    print(f"Error relative to LightGBM: {mean:.3f}; worst {ratios.max():.3f}")


if __name__ == "__main__":
    main()
