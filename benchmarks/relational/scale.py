"""Time and memory on synthetic events: of the aggregation alone, and of a whole fit.

taskset -c 0 python -m benchmarks.relational.scale aggregate|fit
"""

import sys

import numpy as np
import pandas as pd

import evofit as ef
from benchmarks.common import ResourceMonitor
from evofit.relational.features import RelationalFeatures

RELATIONS = [ef.Relation("orders", on="customer_id", time_column="ordered_at")]
START, SECONDS_PER_YEAR = np.datetime64("2024-01-01", "s"), 365 * 86_400


def make_tables(row_count, event_count):
    """Return unsorted events, of which one customer has 100,000, and a row for each customer."""
    rng = np.random.default_rng(0)
    customers = rng.integers(row_count, size=event_count)
    customers[:100_000] = 0
    orders = pd.DataFrame(
        {
            "customer_id": customers,
            "ordered_at": START + rng.integers(SECONDS_PER_YEAR, size=event_count),
            "total": rng.lognormal(3, 1, event_count),
            "status": pd.Categorical.from_codes(
                rng.binomial(1, 0.2, event_count), ["kept", "returned"]
            ),
        }
    )
    cutoffs = START + rng.integers(6, 13, size=row_count) * (SECONDS_PER_YEAR // 12)
    ages = cutoffs[customers] - orders["ordered_at"].to_numpy()
    is_recent = (ages > np.timedelta64(0, "s")) & (ages <= np.timedelta64(30, "D"))
    y = np.bincount(customers[is_recent], minlength=row_count) + rng.normal(size=row_count) > 2
    return (
        pd.DataFrame({"customer_id": np.arange(row_count), "cutoff": cutoffs}),
        y,
        {"orders": orders},
    )


def measure_aggregation():
    for row_count, event_count in [
        (1000, 200_000),
        (100_000, 2_000_000),
        (1_000_000, 2_000_000),
        (1_000_000, 20_000_000),
    ]:
        X, _, tables = make_tables(row_count, event_count)
        with ResourceMonitor() as watch:
            features, evaluator = RelationalFeatures.fit(X, tables, RELATIONS, "cutoff")
            count = features.transform(evaluator).shape[1]
        if row_count > 1000:  # the first loads the compiled code
            print(
                f"{row_count:,} rows, {event_count:,} events:",
                f"{count} aggregates in {watch.seconds:.2f} s",
            )


def measure_fit():
    X, y, tables = make_tables(1_000_000, 20_000_000)
    model = ef.AutoClassifier(
        60, time_column="cutoff", relations=RELATIONS, n_jobs=1, random_state=0, verbose=0
    )
    with ResourceMonitor() as watch:
        model.fit(X, y, tables=tables)
    print(f"{model.summary_['rows']:,} rows: {watch.seconds:.1f} s, peak {watch.peak / 1e9:.2f} GB")
    print(
        f"Log loss {model.score_:.4f}",
        *model.features_["formula"][:3],
        *model.summary_["notes"],
        sep="\n",
    )


if __name__ == "__main__":
    {"aggregate": measure_aggregation, "fit": measure_fit}[sys.argv[1]]()
