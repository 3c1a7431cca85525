import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def loans():
    """A table whose risk is not monotonic in `debt` or `income`, so that constraints must bind."""
    rng, n = np.random.default_rng(0), 360
    X = pd.DataFrame(
        {
            "debt": rng.lognormal(0, 1, n).round(2),
            "income": rng.integers(10, 90, n).astype(float),
            "age": rng.uniform(18, 80, n).round(),
            "height": rng.uniform(1, 2, n).round(1),
            "region": rng.choice(["North", "South", "East", None], n),
        }
    )
    risk = np.sin(3 * X["debt"]) + np.log(X["debt"]) - X["income"] / 30 + X["income"] % 3 / 2
    risk += (X["region"] == "North") * X["age"] / 25 + X["age"] / X["height"] / 15
    risk += rng.normal(0, 0.3, n)
    X = X.assign(debt=X["debt"].mask(rng.random(n) < 0.1), age=X["age"].mask(rng.random(n) < 0.1))
    return X, (risk - risk.min() + 0.1).rename("risk")


@pytest.fixture
def new_loans(loans):
    """Rows with missing values, an unseen level, and values far outside the training range."""
    X = loans[0][:24].mask(np.random.default_rng(1).random((24, 5)) < 0.15)
    X.loc[:2, "region"], X.loc[3:5, "age"], X.loc[6:7, "income"] = "West", 1e15, -1e15
    return X
