"""Predict churn from a table of orders, with no hand-written aggregate.

python examples/churn.py
"""

import numpy as np
import pandas as pd

import evofit as ef

START = pd.Timestamp("2024-01-01")


def make_orders(customer_count, rng):
    """Return synthetic orders. Each returned order makes its customer likelier to leave."""
    orders = []
    for customer in range(customer_count):
        day, mean_interval = rng.uniform(0, 200), rng.uniform(5, 20)
        while day < 540:
            status = "returned" if rng.random() < 0.15 else "kept"
            orders.append((customer, START + pd.Timedelta(days=day), rng.lognormal(3, 0.5), status))
            if rng.random() < (0.25 if status == "returned" else 0.005):
                break
            day += rng.gamma(4, mean_interval / 4)
    return pd.DataFrame(orders, columns=["customer_id", "ordered_at", "total", "status"])


def label_customers(orders, cutoff):
    """Return those who ordered in the 30 days before `cutoff`, and whether they stop for 60."""
    days = (orders["ordered_at"] - cutoff) / pd.Timedelta(days=1)
    active = orders["customer_id"][(days >= -30) & (days < 0)].drop_duplicates()
    churned = ~active.isin(orders["customer_id"][(days >= 0) & (days < 60)])
    return pd.DataFrame({"customer_id": active, "cutoff": cutoff, "churned": churned})


orders = make_orders(800, np.random.default_rng(0))
cutoffs = START + pd.to_timedelta([120, 180, 240, 300, 360], "D")
rows = pd.concat([label_customers(orders, cutoff) for cutoff in cutoffs], ignore_index=True)
X, y, is_new = rows.drop(columns="churned"), rows["churned"], rows["cutoff"] == cutoffs[-1]

# The whole table is passed. Each row sees only the orders before its own cutoff.
tables = {"orders": orders}
relations = [ef.Relation("orders", on="customer_id", time_column="ordered_at")]
model = ef.AutoClassifier(max_trials=1, time_column="cutoff", relations=relations, random_state=0)
model.fit(X[~is_new], y[~is_new], tables=tables)
print(*model.features_["formula"][:3], sep="\n")

auc = model.evaluate(X[is_new], y[is_new], tables=tables)["auc"]
print(f"AUC at the next cutoff: {auc:.2f}")
print(*model.reasons(X[is_new][:3], 1, tables=tables)["reason_1"], sep="\n")
