"""Find, explain and report the anomalous rows of a messy table, and impute its missing values.

python examples/anomalies.py
"""

import numpy as np
import pandas as pd

import evofit as ef
from evofit.report import write_report

# A year of orders. The total follows the items, and the country sets the currency and the delay.
rng, rows = np.random.default_rng(0), 1000
country = rng.choice(["Norway", "Japan", "Spain"], rows)
ordered = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(366, size=rows), "D")
orders = pd.DataFrame({"country": country, "ordered": ordered})
orders["currency"] = orders["country"].map({"Norway": "NOK", "Japan": "JPY", "Spain": "EUR"})
days = orders["country"].map({"Norway": 2, "Japan": 9, "Spain": 4}) + rng.integers(3, size=rows)
orders["delivered"] = orders["ordered"] + pd.to_timedelta(days, "D")
orders["items"] = rng.integers(1, 20, rows)
orders["total"] = (25 * orders["items"] + rng.normal(0, 5, rows)).round(2)
orders["weight"] = (0.4 * orders["items"] + rng.normal(1, 0.2, rows)).round(1)
orders.index = [f"A-{number:04}" for number in range(rows)]

# Three errors, and some missing values.
orders.loc["A-0040", "total"] *= 100
orders.loc["A-0400", "country"] = "Narnia"
orders.loc["A-0900", "delivered"] -= pd.DateOffset(years=1)
orders.loc[orders.index[5::20], ["weight", "currency"]] = None

model = ef.Autoencoder(random_state=0).fit(orders)

top_rows = model.assess(orders).nlargest(3, "anomaly_score").index
reasons = model.explain(orders.loc[top_rows], top=1)
print(reasons, end="\n\n")

filled = model.fill(orders)
print(filled.loc[orders["weight"].isna(), ["country", "currency", "items", "weight"]].head())

write_report(model, "anomalies.html", orders)
