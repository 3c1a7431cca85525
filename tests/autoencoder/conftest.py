import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def patients():
    """Every column type. Weight depends on height, dose on ward, and discharge on admission."""
    rng, rows = np.random.default_rng(0), 400
    height, ward = rng.normal(170, 10, rows), rng.integers(3, size=rows)
    admitted = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=rows), "D")
    words = ["mild pain", "no fever", "slept well", "dry cough", "ate little", "walks alone"]
    return pd.DataFrame(
        {
            "patient_id": rng.permutation(rows) + 1000,
            "height": height,
            "weight": height - 100 + rng.normal(0, 1, rows),
            "ward": np.array(["Cardiology", "Oncology", "Surgery"])[ward],
            "dose": 10.0 + 20 * ward + rng.normal(0, 1, rows),
            "insured": ward > 0,
            "admitted": admitted,
            "discharged": admitted + pd.Timedelta(days=3),
            "note": [" and ".join(rng.choice(words, 5)) for _ in range(rows)],
        },
        index=np.arange(rows) * 2,
    )
