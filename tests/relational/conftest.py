import numpy as np
import pandas as pd
import pytest

import evofit as ef

START = pd.Timestamp("2024-01-01")


@pytest.fixture(scope="session")
def shop():
    """(X, y, tables, relations). The target is the total of the last 30 days' returned orders."""
    rng, customer_count, order_count = np.random.default_rng(0), 200, 6000
    orders = pd.DataFrame(
        {
            "order_id": np.arange(order_count),
            "customer_id": rng.integers(customer_count, size=order_count),
            "ordered_at": START + pd.to_timedelta(rng.integers(360 * 24, size=order_count), "h"),
            "total": rng.uniform(10, 50, order_count).round(2),
            "status": rng.choice(["kept", "returned"], order_count),
        }
    )
    lines = pd.DataFrame({"order_id": rng.integers(order_count, size=9000)})
    lines["quantity"] = rng.integers(1, 5, len(lines))
    stores = pd.DataFrame({"store_id": ["a", "b", "c"], "area": [50.5, 80.0, 200.0]})
    cutoffs = START + pd.to_timedelta([150, 200, 250, 300, 350], "D")
    X = pd.MultiIndex.from_product([cutoffs, range(customer_count)]).to_frame(index=False)
    X = X.set_axis(["cutoff", "customer_id"], axis=1)
    X["home_store"] = stores["store_id"].to_numpy()[X["customer_id"] % 3]
    pairs = X.reset_index().merge(orders.query("status == 'returned'"), on="customer_id")
    ages = (pairs["cutoff"] - pairs["ordered_at"]) / pd.Timedelta(days=1)
    totals = pairs[(ages > 0) & (ages <= 30)].groupby("index")["total"].sum()
    y = totals.reindex(X.index, fill_value=0) + rng.normal(0, 2, len(X))
    relations = [
        ef.Relation("orders", on="customer_id", time_column="ordered_at"),
        ef.Relation("lines", on="order_id", parent="orders"),
        ef.Relation("stores", on={"home_store": "store_id"}),
    ]
    return X, y.rename("refunds"), {"orders": orders, "lines": lines, "stores": stores}, relations
