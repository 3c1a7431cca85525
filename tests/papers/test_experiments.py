import numpy as np
import pytest
from sklearn.datasets import load_diabetes

from evofit.papers import makino, okada


def get_tables(page):
    return {block["title"]: block["rows"] for block in page.blocks if "rows" in block}


def test_okada_uses_the_published_sizes_and_distinct_images():
    assert okada.SIZES == [7, 13, 20, 26, 32, 39, 45, 52, 58]
    train, test = okada.sample_images(None, 0)
    assert train.shape == test.shape == (100, 64) and train.max() == 1
    assert len(np.unique(np.vstack([train, test]), axis=0)) == 200


def test_okada_experiment_reports_measured_and_published_errors(tmp_path, tiny_experiments):
    page = okada.run_experiment(None, "mse", tmp_path, quick=True, seed=0, workers=1)
    rows = {
        (row[""], row["error"]): row["M=58"]
        for row in get_tables(page)["Table 1: training error (%)"]
    }
    assert rows["ES best", "paper"] == 7.33
    assert rows["GA best", "MAE"] <= rows["GA mean", "MAE"] < rows["GA mean", "RMSE"]
    assert rows["GA best", "RMSE"] ** 2 / 100 == pytest.approx(rows["GA best", "MSE"], abs=0.02)
    assert sum("svg" in block for block in page.blocks) == 3


def test_makino_experiment_compares_all_optimizers(tmp_path, tiny_experiments):
    page = makino.run_experiment(
        *load_diabetes(return_X_y=True, as_frame=True), tmp_path, quick=True, seed=0, workers=1
    )
    rows = get_tables(page)["At the last trial"]
    assert {row["optimizer"] for row in rows} == set(makino.OPTIMIZERS)
    assert all(0.3 < row[score] < 0.65 for row in rows for score in ("validation R²", "test R²"))
