"""`evaluate` with a baseline model, and with several targets."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import evofit as ef
from evofit.cli import main

OPTIONS = {"max_trials": 1, "learners": ["linear"], "cv": 2, "n_jobs": 1, "random_state": 0}
OPTIONS["verbose"] = 0


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "b", "c"])
    return X, (X["a"] + 0.3 * X["b"] + rng.normal(size=row_count)).rename("y")


def test_difference_interval_agrees_with_a_paired_t_test():
    (X, y), (X_new, y_new) = make_table(500, 0), make_table(2000, 1)
    model, baseline = (ef.AutoRegressor(**OPTIONS).fit(x, y) for x in (X, X[["a"]]))
    scores = model.evaluate(X_new, y_new, baseline=baseline)
    new, old = (np.abs(each.predict(X_new) - y_new) for each in (model, baseline))
    low, high = stats.ttest_rel(new, old).confidence_interval()
    assert scores["mae_baseline_model"] == pytest.approx(old.mean())
    assert scores["mae_difference"] == pytest.approx(new.mean() - old.mean())
    width = scores["mae_difference_high"] - scores["mae_difference_low"]
    assert width == pytest.approx(high - low, rel=0.4)
    assert width < (scores["mae_high"] - scores["mae_low"]) / 2 and scores["is_significant"]
    same = model.evaluate(X_new, y_new, baseline=model)
    assert same[["is_significant", "mean_absolute_change"]].tolist() == [0, 0]


def test_classifiers_are_compared_at_their_own_thresholds(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, y = make_table(400, 0)
    model = ef.AutoClassifier(**OPTIONS).fit(X, y > 1)
    baseline = ef.AutoClassifier(**OPTIONS).fit(X[["b"]], (y > 1).astype(int)).set_threshold(0.3)
    X, y = make_table(400, 1)
    scores = model.evaluate(X, y > 1, baseline=baseline)
    changed_count = (model.predict(X) != baseline.predict(X)).sum()
    assert scores["changed_decisions"] == changed_count > 0
    assert scores["f1_baseline_model"] == baseline.evaluate(X, y > 1)["f1"]
    with pytest.raises(ef.EvofitError, match="baseline must predict 2 classes"):
        model.evaluate(X, y > 1, baseline=ef.AutoRegressor(**OPTIONS).fit(X, y))
    with pytest.raises(ef.EvofitError, match="baseline must be a fitted"):
        model.evaluate(X, y > 1, baseline="old.evofit")

    model.save("new.evofit")
    baseline.save("old.evofit")
    X.assign(y=y > 1).to_csv("t.csv", index=False)
    main(["evaluate", "new.evofit", "t.csv", "--baseline", "old.evofit", "--out", "s.csv"])
    output = capsys.readouterr().out
    assert f"log_loss is better, beyond chance. Decisions that change: {changed_count} " in output
    assert pd.read_csv("s.csv")["difference"][0] == pytest.approx(scores["log_loss_difference"])


def test_targets_are_matched_by_name_and_empty_ones_are_skipped(tmp_path, monkeypatch, capsys):
    X, _ = make_table(100, 0)
    Y = pd.DataFrame({"0": X["a"], "1": X["b"], "total": X["c"]})
    model = ef.AutoRegressor(**OPTIONS).fit(X, Y)
    shuffled = Y[["total", "0", "1"]].assign(unrelated=1.0)
    assert model.score(X, shuffled) == model.score(X, Y.to_numpy()) > 0.9
    shuffled["0"] = np.nan
    assert model.score(X, shuffled) > 0.9
    scores = model.evaluate(X, shuffled, baseline=model)
    assert scores.loc["rows"].tolist() == [0, 100, 100] and scores.index[0] == "rmse"
    assert scores.loc["r2_difference"].tolist() == pytest.approx([np.nan, 0, 0], nan_ok=True)
    for method in (model.score, model.evaluate):
        with pytest.raises(ef.EvofitError, match="No row has"):
            method(X, Y * np.nan)

    monkeypatch.chdir(tmp_path)
    model.save("model.evofit")
    X.join(shuffled).to_csv("t.csv", index=False)
    main(["evaluate", "model.evofit", "t.csv"])
    assert capsys.readouterr().out.count("Scored 100 rows") == 2


def test_numbered_targets_are_matched_by_their_numbers():
    X, _ = make_table(60, 0)
    Y = pd.DataFrame(X.to_numpy()[:, :2])
    model = ef.AutoRegressor(**OPTIONS).fit(X, Y.to_numpy())
    assert model.score(X, Y[[1, 0]]) == model.score(X, Y.set_axis(["p", "q"], axis=1)) > 0.9
