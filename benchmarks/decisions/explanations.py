"""`explain` against exact Shapley values, and against SHAP's permutation explainer at equal error.

python -m benchmarks.decisions.explanations [TABLE ...]

Both get the same model and the same background rows. SHAP calls the model on encoded numbers, which
spares it the reading of columns. Its squared error is measured for one permutation, and falls in
proportion to their number.
"""

import sys
import time

import numpy as np
import pandas as pd
import shap

from benchmarks.common import print_table
from benchmarks.decisions.models import load_table_and_model
from evofit.ensemble.model import EncodedRows
from evofit.tables.encoded import EncodedTable

TABLES = ["concrete", "abalone", "california-housing", "diamonds", "churn"]
ROWS, BACKGROUND_ROWS = 10, 32  # as many as a model stores
MAX_COLUMNS_FOR_EXACT, REFERENCE_ORDERS = 10, 32
REPEATS = 6


def time_call(compute):
    started = time.process_time()
    return compute(), time.process_time() - started


def measure_table(name):
    table, model = load_table_and_model(name)
    inner, X, background = model.model_, table.X_test[:ROWS], table.X[:BACKGROUND_ROWS]
    names = [column.name for column in inner.encoder.columns]
    assert len(names) == len(inner.encoder.feature_specs) and not inner.encoder.text_column_indices

    def predict(values):
        encoded = EncodedTable(values, np.empty((len(values), 0), object))
        return inner.decode_outputs(inner.predict_encoded(EncodedRows(encoded), 1))[:, -1]

    def explain_with_evofit(**options):
        return model.explain(X, background=background, **options)[names].to_numpy()

    rows, others = (inner.encoder.transform(frame).values for frame in (X, background))
    masker = shap.maskers.Independent(others, BACKGROUND_ROWS)
    exact = len(names) <= MAX_COLUMNS_FOR_EXACT
    if exact:
        truth = shap.ExactExplainer(predict, masker)(rows, silent=True).values
    else:
        truth = explain_with_evofit(orders=REFERENCE_ORDERS)

    def compute_error(contributions):
        return np.sqrt(np.mean((contributions - truth) ** 2) / np.mean(truth**2))

    explainer = shap.PermutationExplainer(predict, masker, seed=0)

    def explain_with_shap(permutations):
        return explainer(rows, max_evals=permutations * (2 * len(names) + 1), silent=True).values

    explain_with_evofit(), explain_with_shap(1)  # so that both are compiled
    contributions, seconds = time_call(explain_with_evofit)
    shap_error = np.sqrt(
        np.mean([compute_error(explain_with_shap(1)) ** 2 for _ in range(REPEATS)])
    )
    per_permutation = time_call(lambda: explain_with_shap(REPEATS))[1] / REPEATS
    matched = per_permutation * (shap_error / compute_error(contributions)) ** 2
    return {
        "columns": len(names),
        "reference": "exact" if exact else f"{REFERENCE_ORDERS} orders",
        "error, %": 100 * compute_error(contributions),
        "ms a row": 1000 * seconds / ROWS,
        "SHAP's error with one permutation, %": 100 * shap_error,
        "SHAP's ms a row at equal error": 1000 * matched / ROWS,
        "times as fast": matched / seconds,
    }


if __name__ == "__main__":
    results = {name: measure_table(name) for name in sys.argv[1:] or TABLES}
    print_table("Explanations", pd.DataFrame.from_dict(results, "index"))
