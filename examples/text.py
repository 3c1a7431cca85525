"""Route support tickets to teams by their text, typos included.

python examples/text.py
"""

import numpy as np
import pandas as pd

import evofit as ef

COMPLAINTS = {
    "billing": ["was charged twice", "need a copy of the invoice", "am waiting for my refund"],
    "delivery": ["never got the parcel", "missed the courier", "cannot find the tracking number"],
    "account": ["forgot my password", "am locked out of my profile", "get no verification code"],
}
OPENINGS = ["Hello,", "Good morning.", "Sorry to write again, but", "Urgent:", "Hi team,"]
ENDINGS = ["Please help.", "Thanks in advance!", "What should I do?", "This is the third time."]


def make_tickets(row_count, seed):
    """Return synthetic tickets with 5% of the characters dropped, and 5% label noise."""
    rng = np.random.default_rng(seed)
    teams, messages = rng.choice(list(COMPLAINTS), row_count), []
    for team in teams:
        text = f"{rng.choice(OPENINGS)} I {rng.choice(COMPLAINTS[team])}. {rng.choice(ENDINGS)}"
        messages.append("".join(letter for letter in text if rng.random() > 0.05))
    teams = np.where(rng.random(row_count) < 0.05, rng.permutation(teams), teams)
    X = pd.DataFrame({"message": messages, "channel": rng.choice(["email", "chat"], row_count)})
    return X, pd.Series(teams, name="team")


# For real prose, also try text_model="Xenova/all-MiniLM-L6-v2", with the `text` extra.
model = ef.AutoClassifier(max_trials=2, cv=3, random_state=0).fit(*make_tickets(400, seed=0))
print(model.columns_[["column", "type"]].to_string(index=False))

accuracy = model.score(*make_tickets(300, seed=1))
print(f"Accuracy on new tickets: {accuracy:.0%}")

# Each has a misspelled word that no training row has.
new = pd.DataFrame({"message": ["Wrong invoyce", "My parcell is late", "Reset my passwort"]})
new["channel"] = "chat"
routed = new.assign(
    team=model.predict(new), probability=model.predict_proba(new).max(axis=1).round(2)
)
print(routed.to_string(index=False))
