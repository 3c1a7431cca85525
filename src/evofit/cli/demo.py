"""The table of `evofit fit --demo`, and what the demo says about its result."""

import numpy as np
import pandas as pd

from evofit.automl.summary import FitSummary

DEMO_SECONDS, DEMO_TARGET = 15, "defaulted"
_ROW_COUNT = 1200


def make_demo_table() -> pd.DataFrame:
    """Return synthetic loans. The risk depends on a ratio, a duration and a pair of categories."""
    rng, count = np.random.default_rng(0), _ROW_COUNT
    income = rng.lognormal(10.5, 1.2, count)
    debt = income * rng.lognormal(-0.7, 0.25, count)
    applied = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(1400, size=count), "D")
    tenure_days = rng.exponential(200, count).round()
    age, credit_score = rng.integers(21, 70, count), rng.normal(680, 60, count).round()
    branch, product = rng.integers(12, size=count), rng.integers(6, size=count)
    log_odds = (
        10 * np.log(debt / income / 0.5)
        + 5 * (tenure_days < 90)
        + rng.normal(0, 1.5, (12, 6))[branch, product]
        + (680 - credit_score) / 30
        + (680 - credit_score) / 60 * (45 - age) / 8
        - 3.5
    )
    products = np.array(["car", "home", "study", "travel", "business", "other"])
    frame = pd.DataFrame(
        {
            "applied": applied,
            "hired": applied - pd.to_timedelta(tenure_days, "D"),
            "branch": [f"B{index + 1:02}" for index in branch],
            "product": products[product],
            "age": age,
            "credit_score": np.where(rng.random(count) < 0.05, np.nan, credit_score),
            "income": income.round(-1),
            "debt": debt.round(-1),
        }
    )
    frame[DEMO_TARGET] = np.where(rng.logistic(size=count) < log_odds, "yes", "no")
    return frame


def describe_gains(summary: FitSummary) -> list[str]:
    """Return a line that compares single models with the ensemble, if it has generated features."""
    ensemble, *candidates = summary.leaderboard  # best first
    raw = next((x for x in candidates if not x["features"]), None)
    enriched = next((x for x in candidates if x["features"]), None)
    if raw is None or enriched is None:
        return []
    return [
        f"In cross-validation, the best single model has a {summary.metric} of {raw['score']:.3f} "
        f"on the raw columns and {enriched['score']:.3f} with generated features. The ensemble "
        f"has {ensemble['score']:.3f}."
    ]
