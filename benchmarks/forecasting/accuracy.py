"""Test loss, coverage and time to forecast, with every setting inferred.

taskset -c 0 python -m benchmarks.forecasting.accuracy --seconds 60
"""

import argparse
import time
from functools import partial
from pathlib import Path

import pandas as pd

import evofit as ef
from benchmarks.common import compute_cached, compute_geometric_mean, get_code_version, print_table
from benchmarks.forecasting.tasks import HELD_OUT, LEVELS, load_task, read_index


def run_task(name, seconds, seed):
    task = load_task(name)
    forecaster = ef.Forecaster(
        task.horizon, "timestamp", "series_id", task.known_columns, seconds, random_state=seed
    )
    start = time.perf_counter()
    forecaster.set_params(verbose=0).fit(task.train, "target")
    fitted = time.perf_counter()
    future = task.test.drop(columns="target")
    forecast = forecaster.predict(future, history=task.train, quantiles=LEVELS)
    times = {"fit seconds": fitted - start, "forecast seconds": time.perf_counter() - fitted}
    scores = task.compute_scores(forecast.filter(like="quantile_").to_numpy())
    return scores | {"score_": forecaster.score_} | times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sets", nargs="+", default=list(read_index().index))
    args = parser.parse_args()
    prefix = f"forecasting/{get_code_version()}-{args.seconds}-{args.seed}"
    results = {
        name: compute_cached(f"{prefix}-{name}", partial(run_task, name, args.seconds, args.seed))
        for name in args.sets
    }
    table = pd.DataFrame(results).T
    peers = pd.read_csv(Path(__file__).with_name("peer_losses.csv"), index_col="name")
    for peer, losses in peers.items():
        table[f"/ {peer}"] = table["loss"] / losses
    print_table(f"{args.seconds} s", table)
    for label, rows in (("all", table), ("held out", table[table.index.isin(HELD_OUT)])):
        if len(rows):
            ratios = {peer: f"{compute_geometric_mean(rows[f'/ {peer}']):.3f}" for peer in peers}
            print(f"{label}: loss ratios {ratios}, coverage {rows['coverage'].mean():.1%}")


if __name__ == "__main__":
    main()
