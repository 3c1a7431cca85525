"""Forecast daily demand in four shops, and stock enough for nineteen days in twenty.

python examples/demand.py
"""

import numpy as np
import pandas as pd

import evofit as ef
from evofit.report import write_report

# Two years of synthetic sales. The price is planned; the temperature is known only afterwards.
rng = np.random.default_rng(0)
sizes = {"Harbour": 20, "Market": 60, "Station": 140, "Village": 8}
days = pd.date_range("2023-01-01", "2024-12-31")
sales = pd.MultiIndex.from_product([days, sizes], names=["day", "shop"]).to_frame(index=False)
season = np.sin(2 * np.pi * (sales["day"].dt.day_of_year - 110) / 365)
sales["temperature"] = (12 + 10 * season + rng.normal(0, 3, len(sales))).round(1)
sales["price"] = rng.choice([2.0, 2.5, 3.0], len(sales), p=[0.15, 0.6, 0.25])
rate = sales["shop"].map(sizes) * np.where(sales["day"].dt.day_of_week >= 5, 1.4, 1)
rate *= np.exp(0.02 * sales["temperature"]) * (2.5 / sales["price"]) ** 1.5
sales["units"] = rng.poisson(rate * rng.gamma(40, 1 / 40, len(sales)))

forecaster = ef.Forecaster(
    horizon=28,
    time_column="day",
    series_columns=["shop"],
    known_columns=["price"],
    max_trials=3,  # a quick run; the default is 60 seconds
    n_jobs=1,
    random_state=0,
)
forecaster.fit(sales[sales["day"] < "2024-09-01"], target="units")
print(forecaster.backtest_[["mase", "naive_mase", "coverage"]].mean().round(2).to_string())

# Every four weeks, forecast from the latest sales with the same model.
forecasts = []
for origin in pd.date_range("2024-09-01", periods=4, freq="28D"):
    history = sales[sales["day"] < origin]
    future = forecaster.make_future_frame(history).merge(sales[["shop", "day", "price"]])
    forecasts.append(forecaster.predict(future, history=history, quantiles=[0.05, 0.95]))
forecast = pd.concat(forecasts).merge(sales[["shop", "day", "units"]])
forecast["stock"] = np.ceil(forecast["quantile_0.95"])
print(forecast.head(8).to_string(index=False, float_format="{:.1f}".format))

inside = forecast["units"].between(forecast["quantile_0.05"], forecast["quantile_0.95"])
print(f"The 90% intervals held {inside.mean():.0%} of the later days.")
print(f"The stock was enough on {(forecast['units'] <= forecast['stock']).mean():.0%} of them.")

write_report(forecaster, "demand.html")
