"""Catch rare fraud, when a missed case costs forty times as much as a needless check.

python examples/rare_events.py
"""

import numpy as np
import pandas as pd

import evofit as ef
from evofit.report import write_report

CHECK_COST, MISS_COST = 5, 200


def make_payments(row_count, seed):
    """Made-up card payments, of which about 2% are fraud."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "amount": rng.lognormal(3.5, 1, row_count).round(2),
            "usual_amount": rng.lognormal(3.5, 0.6, row_count).round(2),
            "hour": rng.integers(0, 24, row_count),
            "account_days": rng.exponential(600, row_count).round(),
            "channel": rng.choice(["shop", "web", "phone"], row_count, p=[0.6, 0.3, 0.1]),
        }
    )
    unusual = np.log(X["amount"] / X["usual_amount"]).clip(0)
    risk = 1.4 * unusual + 1.3 * (X["hour"] < 5) + 1.6 * (X["account_days"] < 60)
    risk += X["channel"].map({"shop": 0, "web": 1.0, "phone": 0.5})
    is_fraud = rng.random(row_count) < 1 / (1 + np.exp(6.2 - risk))
    return X, pd.Series(np.where(is_fraud, "stolen", "genuine"), name="payment")


X, y = make_payments(5000, seed=0)
X_new, y_new = make_payments(4000, seed=1)
model = ef.AutoClassifier(max_trials=2, metric="average_precision", random_state=0).fit(X, y)


def print_cost():
    scores = model.evaluate(X_new, y_new)
    cost = CHECK_COST * scores["false_positives"] + MISS_COST * scores["false_negatives"]
    print(
        f"Threshold {model.threshold_:.3f}: finds {scores['recall']:.0%}, at a cost of {cost:.0f}"
    )


# The costs are about the second of `model.classes_`, which is "stolen".
print_cost()
model.set_threshold(false_positive_cost=CHECK_COST, false_negative_cost=MISS_COST)
print_cost()

riskiest = X_new.iloc[model.predict_proba(X_new)[:, 1].argsort()[-3:]]
print(model.reasons(riskiest, 2).to_string())

model.save("fraud.evofit")  # with its threshold
write_report(model, "fraud.html")
