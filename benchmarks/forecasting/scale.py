"""Time and peak memory, including the table itself, for many daily series of three years.

taskset -c 0 python -m benchmarks.forecasting.scale
"""

import argparse
import resource
import time

import numpy as np
import pandas as pd

import evofit as ef

DAY_COUNT = 1095


def make_sales(series_count):
    """Return Poisson sales with weekly and yearly seasons."""
    rng, days = np.random.default_rng(0), pd.date_range("2022-01-01", periods=DAY_COUNT)
    seasons = np.where(days.day_of_week > 4, 1.4, 1) * (1 + 0.3 * np.sin(days.day_of_year / 58.1))
    rates = np.outer(rng.lognormal(1, 1.2, series_count), seasons)
    columns = {
        "item": np.arange(series_count).repeat(DAY_COUNT),
        "day": np.tile(days, series_count),
        "units": rng.poisson(rates).ravel().astype(float),
    }
    return pd.DataFrame(columns, copy=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=30_000)
    parser.add_argument("--seconds", type=int, default=60)
    args = parser.parse_args()
    sales, start = make_sales(args.series), time.perf_counter()
    forecaster = ef.Forecaster(28, "day", "item", time_budget=args.seconds, random_state=0)
    forecaster.fit(sales, "units")
    fitted = time.perf_counter()
    row_count = len(forecaster.predict(quantiles=[0.1, 0.9]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"fit {len(sales):,} rows: {fitted - start:.0f} s")
    print(f"forecast {row_count:,} rows: {time.perf_counter() - fitted:.0f} s")
    print(f"peak memory: {peak:.2f} GB")


if __name__ == "__main__":
    main()
