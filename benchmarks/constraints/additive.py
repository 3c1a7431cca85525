"""`additive=True` against InterpretML's explainable boosting machine (EBM), on one core.

EBM runs with its defaults and no time limit. evofit's budget is half of EBM's CPU time, up to
`--max-seconds`.

taskset -c 0 python -m benchmarks.constraints.additive
"""

import argparse
import time
import warnings
from functools import partial

import pandas as pd

from benchmarks.automl.tables import load_table
from benchmarks.common import compute_cached, compute_geometric_mean, get_code_version, print_table

TABLES = ["concrete", "credit-g", "phoneme", "abalone", "vehicle", "eucalyptus"]
TABLES += ["adult@3000", "bank-marketing@3000", "medical-costs@2000", "coupons@1500"]


def measure_ebm(name):
    from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor

    table = load_table(name)
    is_regression = table.task == "regression"
    model = (ExplainableBoostingRegressor if is_regression else ExplainableBoostingClassifier)()
    start = time.process_time()
    model.set_params(n_jobs=1).fit(table.X, table.y)
    seconds = time.process_time() - start
    error = table.compute_error(
        (model.predict if is_regression else model.predict_proba)(table.X_test)
    )
    pair_count = sum(len(term) == 2 for term in model.term_features_)
    return {"error": error, "seconds": seconds, "pairs": pair_count}


def measure_evofit(name, time_budget):
    import evofit as ef

    table = load_table(name)
    is_regression = table.task == "regression"
    estimator = ef.AutoRegressor if is_regression else ef.AutoClassifier
    model = estimator(time_budget, additive=True, n_jobs=1, random_state=0, verbose=0)
    start = time.perf_counter()
    model.fit(table.X, table.y)
    seconds = time.perf_counter() - start
    error = table.compute_error(
        (model.predict if is_regression else model.predict_proba)(table.X_test)
    )
    pair_count = model.shape_functions_.dropna(subset="feature_2")["term"].nunique()
    return {"error": error, "seconds": seconds, "pairs": pair_count}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=TABLES)
    parser.add_argument("--max-seconds", type=float, default=10)
    parser.add_argument("--ebm-only", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = {}
    for name in args.tables:
        results = {"EBM": compute_cached(f"additive/ebm/{name}", partial(measure_ebm, name))}
        if not args.ebm_only:
            budget = round(min(0.48 * results["EBM"]["seconds"], args.max_seconds), 1)
            key = f"additive/evofit@{get_code_version()}/{budget}/{name}"
            results["evofit"] = compute_cached(key, partial(measure_evofit, name, budget))
        rows[name] = {f"{system} {k}": v for system, x in results.items() for k, v in x.items()}
        print(name, rows[name], flush=True)
    frame = pd.DataFrame(rows).T
    print_table("Test error (RMSE or log loss), fit time and pairs", frame, digits=4)
    for quantity in () if args.ebm_only else ("error", "seconds"):
        ratios = frame[f"evofit {quantity}"] / frame[f"EBM {quantity}"]
        mean = compute_geometric_mean(ratios)
        print(f"{quantity} relative to EBM: {mean:.3f}; worst {ratios.max():.3f}")


if __name__ == "__main__":
    main()
