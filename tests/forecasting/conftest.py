import numpy as np
import pandas as pd
import pytest

import evofit as ef
from evofit.forecasting.config import ForecastConfig

HORIZON = 7


@pytest.fixture(scope="session")
def sales():
    """Six shops' daily counts, which depend on the weekday, the price and an earlier signal."""
    rng, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=210)
    shops = [f"shop {index}" for index in range(6)]
    table = pd.MultiIndex.from_product([shops, days], names=["shop", "day"]).to_frame(index=False)
    sizes = np.repeat([30, 60, 100, 200, 400, 800], len(days))
    table["region"] = np.where(sizes > 100, "north", "south")
    table["price"] = rng.choice([2.0, 3.0], len(table), p=[0.25, 0.75])
    table["visits"] = rng.normal(size=len(table)).round(3)
    rates = sizes * np.where(table["day"].dt.day_of_week > 4, 1.6, 1) * 3 / table["price"]
    return table.assign(units=rng.poisson(rates * np.exp(0.15 * np.roll(table["visits"], 3))))


@pytest.fixture(scope="session")
def past(sales):
    return sales[sales["day"] <= sales["day"].max() - pd.Timedelta(days=HORIZON)]


@pytest.fixture(scope="session")
def future(sales, past):
    return sales.drop(past.index)


@pytest.fixture(scope="session")
def make_forecaster():
    def make(**params):
        defaults = {"horizon": HORIZON, "time_column": "day", "max_trials": 2, "n_jobs": 1}
        return ef.Forecaster(**defaults | {"random_state": 0, "verbose": 0} | params)

    return make


@pytest.fixture(scope="session")
def forecaster(make_forecaster, past):
    """Its trials include every learner."""
    estimator = make_forecaster(series_columns="shop", known_columns="price", max_trials=7)
    return estimator.fit(past, "units")


@pytest.fixture(scope="session")
def prepare_data(make_forecaster):
    """Encode a table whose target is `units`, with no search."""

    def prepare(table, **params):
        config = ForecastConfig.from_params(make_forecaster(**params).get_params())
        return config.prepare_data(table, "units")

    return prepare
