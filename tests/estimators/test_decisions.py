import itertools
import math
import runpy
import shutil
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import evofit as ef
from evofit.cli import main
from evofit.ensemble.conformal import _LEVELS, _compute_conformal_quantiles, infer_target_bounds
from evofit.inspection.error_analysis import (
    compute_precision_recall_curve,
    describe_target_outliers,
)
from evofit.objectives.losses import SquaredError

QUICK = {"max_trials": 1, "cv": 3, "n_jobs": 1, "verbose": 0, "random_state": 0}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def make_sales(n, seed):
    """The noise grows with `risk`, and three columns interact."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(size=(n, 5)), columns=["a", "b", "c", "risk", "idle"])
    X["shop"] = rng.choice(["North", "South", "West"], n)
    X["gaps"] = np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n))
    X["same"] = 1
    mean = 30 + 20 * X["a"] + 30 * X["a"] * X["b"] * X["c"] + 8 * (X["shop"] == "West")
    return X, (mean + rng.normal(size=n) * (0.5 + 6 * X["risk"] ** 2)).rename("units")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    path, (X, y) = tmp_path_factory.mktemp("models"), make_sales(2000, 0)
    ef.AutoRegressor(learners=["lightgbm"], **QUICK).fit(X, y).save(path / "values.evofit")
    labels = pd.Series(np.where(y > 62, "yes", "no"), name="high")
    ef.AutoClassifier(learners=["linear"], **QUICK).fit(X, labels).save(path / "classes.evofit")
    X, y = make_sales(300, 1)
    X.assign(units=y, high=np.where(y > 62, "Yes", "No")).to_csv(path / "new.csv", index=False)
    return path


@pytest.fixture
def regressor(model_directory):
    return ef.load(model_directory / "values.evofit").set_params(n_jobs=1)


@pytest.fixture
def classifier(model_directory):
    return ef.load(model_directory / "classes.evofit").set_params(n_jobs=1)


def test_intervals_cover_low_and_high_noise_rows(regressor):
    X, y = make_sales(4000, 2)
    low, high = regressor.predict_interval(X).T
    inside, noisy = (low <= y) & (y <= high), X["risk"] > 0.7
    assert 0.88 < inside.mean() < 0.93
    assert 0.84 < inside[noisy].mean() < inside[~noisy].mean() + 0.05 < 1
    assert (high - low)[noisy].mean() > 1.8 * (high - low)[~noisy].mean()
    levels = [0.001, 0.1, 0.5, 0.75, 0.99999]
    quantiles = regressor.predict_quantiles(X, levels)
    assert (np.diff(quantiles) >= 0).all()
    assert (y.to_numpy()[:, None] <= quantiles).mean(axis=0) == pytest.approx(levels, abs=0.03)
    assert regressor.predict_interval(X[:0]).shape == (0, 2)


@pytest.mark.parametrize("invalid", [90, 0, 1, [0.5, 0.9], "0.9", None, np.nan])
def test_predict_interval_rejects_an_invalid_coverage(regressor, invalid):
    with pytest.raises(ef.EvofitError, match="coverage"):
        regressor.predict_interval(make_sales(1, 0)[0], invalid)


def test_conformal_quantile_of_kth_score_is_k_over_n_plus_1():
    quantiles = _compute_conformal_quantiles(np.arange(1.0, 100), np.ones(99))
    inner = np.abs(_LEVELS - 0.5) < 0.47
    assert quantiles[inner] == pytest.approx(100 * _LEVELS[inner], abs=0.05)
    assert quantiles[0] < 1 and quantiles[-1] > 99
    heavy = _compute_conformal_quantiles(np.arange(100.0), np.repeat([1.0, 9.0], 50))
    assert np.interp(0.5, _LEVELS, heavy) == pytest.approx(72, abs=1)


def test_target_bounds_are_caps_or_rating_scales():
    rng, unbounded = np.random.default_rng(0), [-np.inf, np.inf]
    normal = rng.normal(size=1000)
    assert infer_target_bounds(normal).tolist() == unbounded
    assert infer_target_bounds(normal.clip(None, 1.5)).tolist() == [-np.inf, 1.5]
    assert infer_target_bounds(rng.integers(1, 6, 1000) * 1.0).tolist() == [1, 5]
    assert infer_target_bounds(rng.integers(20, 99, 1000) * 1.0).tolist() == unbounded
    assert infer_target_bounds(rng.beta(2, 2, 1000)).tolist() == unbounded


def test_quantiles_respect_bounds_unless_extrapolating():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (300, 1))
    fraction = (x[:, 0] + rng.normal(0, 0.1, 300)).clip(0, 1)
    model = ef.AutoRegressor(learners=["linear"], **QUICK).fit(x, fraction)
    quantiles = model.predict_quantiles(x, [0.01, 0.99])
    assert (quantiles.min(), quantiles.max()) == (0, 1)
    low, high = model.predict_interval([[1.6]])[0]
    assert low < model.predict([[1.6]])[0] < high


def test_intervals_of_counts_include_zero():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 1))
    counts = rng.poisson(np.exp(x[:, 0]))
    model = ef.AutoRegressor(metric="poisson", learners=["linear"], **QUICK)
    low, high = model.fit(x[:1000], counts[:1000]).predict_interval(x[1000:]).T
    assert low.min() == 0
    assert 0.87 < np.mean((low <= counts[1000:]) & (counts[1000:] <= high)) < 0.93


def compute_exact_shapley(predict, row, background, columns):
    """By the definition, through the public `predict`."""
    subsets = [s for k in range(len(columns) + 1) for s in itertools.combinations(columns, k)]
    masked = pd.concat([background.assign(**row[list(s)]) for s in subsets])
    payoffs = dict(
        zip(subsets, predict(masked).reshape(len(subsets), -1).mean(axis=1), strict=True)
    )
    return [
        sum(
            (payoffs[s] - payoffs[tuple(x for x in s if x != name)])
            / (len(s) * math.comb(len(columns), len(s)))
            for s in subsets
            if name in s
        )
        for name in columns
    ]


def test_explain_matches_exact_shapley_values(regressor):
    X = make_sales(13, 3)[0]
    row, background, columns = X[:1], X[1:], list(X.columns[:-1])
    exact = compute_exact_shapley(regressor.predict, X.iloc[0], background, columns)
    thorough = regressor.explain(row, background=background, orders=10)
    assert thorough[columns].iloc[0].tolist() == pytest.approx(exact, abs=1e-4)
    quick = regressor.explain(row, background=background)
    assert quick[columns].iloc[0].tolist() == pytest.approx(exact, abs=0.3)
    assert quick["baseline"].iloc[0] == pytest.approx(regressor.predict(background).mean())


def test_contributions_sum_to_the_prediction_and_ignore_other_rows(regressor, classifier):
    X, y = make_sales(2000, 0)
    rows = X[5:9].assign(shop=["West", "East", None, "North"])
    contributions = regressor.explain(rows)
    assert list(contributions) == [*X, "baseline"] and contributions.index.equals(rows.index)
    assert contributions.sum(axis=1).to_numpy() == pytest.approx(regressor.predict(rows))
    assert contributions["baseline"].iloc[0] == pytest.approx(y.mean(), abs=0.1 * y.std())
    assert (
        not contributions["same"].any()
        and contributions["idle"].abs().max() < 1 < contributions["shop"].iloc[0]
    )
    assert regressor.explain(rows[2:3]).to_numpy() == pytest.approx(contributions[2:3], abs=1e-4)
    for label, column in ((None, 1), ("no", 0)):
        sums = classifier.explain(rows, label=label).sum(axis=1).to_numpy()
        assert sums == pytest.approx(classifier.predict_proba(rows)[:, column], abs=1e-6)
    with pytest.raises(ef.EvofitError, match="Did you mean 'yes'"):
        classifier.explain(rows, label="Yess")


def test_explain_handles_multiclass_dates_and_text_and_stores_no_row(tmp_path):
    rng, n = np.random.default_rng(0), 240
    words = rng.choice(["late", "broken", "fine", "cheap", "parcel", "again"], (n, 4))
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=["baseline", "b", "c"])
    X["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, n), "D")
    X["note"] = [f"{' '.join(row)} said person{i}x" for i, row in enumerate(words)]
    y = np.digitize(X["baseline"] + (words == "late").any(axis=1), [0, 1])
    model = ef.AutoClassifier(learners=["linear"], **QUICK).fit(X, y)
    contributions = model.explain(X[:4])
    assert contributions.sum(axis=1).to_numpy() == pytest.approx(
        model.predict_proba(X[:4]).max(axis=1)
    )
    assert contributions.columns[-1] == "baseline_" and contributions["note"].abs().max() > 0.05
    assert model.threshold_ is None
    real = model.model_.encoder.transform(X).values.astype(np.float32)
    assert not (model.model_.background[:, None] == real).all(axis=2).any()
    model.save(tmp_path / "model.evofit")
    assert b"said person" not in (tmp_path / "model.evofit").read_bytes()


def test_frame_member_is_explained_against_the_given_rows():
    X, y = make_sales(60, 0)
    line = make_pipeline(make_column_transformer(("passthrough", ["a"])), LinearRegression())
    model = ef.AutoRegressor(learners=[ef.CustomLearner(line, frame=True)], **QUICK)
    contributions = model.fit(X[["a", "shop", "same"]], y).explain(X[:5])
    predicted = model.predict(X[:5])
    assert contributions["a"].to_numpy() == pytest.approx(predicted - predicted.mean(), abs=1e-4)
    with pytest.raises(ef.EvofitError, match="Pass more rows"):
        model.explain(X[:1])


def test_importances_accept_one_row(regressor):
    importances = regressor.importances(make_sales(1, 4)[0])
    assert importances.sum() == pytest.approx(1) and importances["a"] > 5 * importances["idle"]


def test_evaluate_agrees_with_scikit_learn(regressor, classifier):
    X, y = make_sales(500, 5)
    weights, predicted = np.arange(500) % 3, regressor.predict(X)
    scores = regressor.evaluate(X, y, sample_weight=weights)
    mae = metrics.mean_absolute_error(y, predicted, sample_weight=weights)
    assert scores.index[0] == "rmse" and scores["mae"] == pytest.approx(mae)
    assert scores["rows"] == np.count_nonzero(weights)
    constant = np.full(500, make_sales(2000, 0)[1].mean())
    baseline = metrics.root_mean_squared_error(y, constant, sample_weight=weights)
    assert scores["rmse_baseline"] == pytest.approx(baseline, rel=1e-4)

    scores = regressor.evaluate(X, y)
    margin = 1.96 * np.abs(y - predicted).std() / math.sqrt(500)
    assert scores["mae_high"] - scores["mae"] == pytest.approx(margin, rel=0.5)
    duplicates = np.repeat(np.arange(30), 16)
    with warnings.catch_warnings(action="ignore"):
        naive = regressor.evaluate(X.iloc[duplicates], y[duplicates])
        grouped = regressor.evaluate(X.iloc[duplicates], y[duplicates], groups=duplicates)
    assert grouped["mae_high"] - grouped["mae"] > 2 * (naive["mae_high"] - naive["mae"])

    labels = pd.Series(np.where(y > 62, "yes", "no")).mask(np.arange(500) < 9)
    scores = classifier.evaluate(X, labels)
    truth, positive = labels[9:] == "yes", classifier.predict_proba(X[9:])[:, 1]
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(truth, positive))
    assert scores["false_negatives"] == (truth & (positive <= 0.5)).sum()
    with pytest.raises(ef.EvofitError, match="'maybe', which is not one of the model's classes"):
        classifier.evaluate(X, labels.fillna("maybe"))


def test_shifted_columns_names_only_shifted_columns(regressor):
    for n in (3, 30, 3000):
        assert regressor.shifted_columns(make_sales(n, n)[0]).empty
    X, y = make_sales(400, 6)
    X = X.assign(a=X["a"] + 0.2, gaps=X["gaps"].mask(X["b"] < 0.5))
    X["shop"] = X["shop"].replace("North", "East")
    changes = regressor.shifted_columns(X).set_index("column")["change"]
    assert set(changes.index) == {"a", "gaps", "shop"}
    assert changes["gaps"].startswith("gaps is missing in") and "new or rare" in changes["shop"]
    with pytest.warns(UserWarning, match="'shop'.* have shifted"):
        regressor.evaluate(X, y)


def test_set_threshold_minimizes_cost_and_is_saved(classifier, tmp_path):
    X, y = make_sales(4000, 7)
    assert classifier.threshold_ == 0.5

    def compute_cost():
        flagged = classifier.predict(X) == "yes"
        return (flagged & (y <= 62)).sum() + 9 * (~flagged & (y > 62)).sum()

    costs = {}
    for classifier.threshold_ in (0.01, 0.5):
        costs[classifier.threshold_] = compute_cost()
    classifier.set_threshold(false_negative_cost=9).save(tmp_path / "model.evofit")
    assert compute_cost() < min(costs.values())
    flagged = ef.load(tmp_path / "model.evofit").predict(X) == "yes"
    assert (flagged == (classifier.predict_proba(X)[:, 1] > 0.1)).all()
    for invalid in ({}, {"threshold": 20}, {"threshold": 0.2, "false_negative_cost": 2}):
        with pytest.raises(ef.EvofitError, match="threshold"):
            classifier.set_threshold(**invalid)


def test_precision_recall_curve_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    probabilities, weights = rng.random(200).round(2), rng.uniform(1, 3, 200)
    y = (rng.random(200) < probabilities).astype(int)
    curve = {t: rest for t, *rest in compute_precision_recall_curve(y, probabilities, weights, 0.3)}
    expected = metrics.precision_recall_fscore_support(
        y, probabilities > 0.3, sample_weight=weights
    )
    assert curve[0.3] == pytest.approx([expected[0][1], expected[1][1]])


def test_target_outliers_are_reported_but_a_long_tail_is_not():
    X, y = make_sales(100, 0)
    model = ef.AutoRegressor(learners=["linear"], **QUICK).fit(X, y.mask(X.index == 41, 999999))
    assert any("999999 in data row 42" in note for note in model.summary_.notes)
    for seed in range(20):
        tail = np.random.default_rng(seed).lognormal(0, 1.5, 2000)
        assert not describe_target_outliers(SquaredError(), tail, np.ones(2000), np.arange(2000))


def test_predict_command_adds_intervals_reasons_and_a_threshold(
    model_directory, regressor, classifier, tmp_path
):
    X = pd.read_csv(model_directory / "new.csv")[:6]
    X.to_csv(tmp_path / "few.csv", index=False)

    def run_predict(model, options):
        files = [
            str(model_directory / model),
            str(tmp_path / "few.csv"),
            "--out",
            str(tmp_path / "out.csv"),
        ]
        main(["predict", *files, *options.split()])
        return pd.read_csv(tmp_path / "out.csv")

    out = run_predict("values.evofit", "--interval 0.8 --quantiles 0.5 --explain 2")
    assert list(out) == ["prediction", "lower", "upper", "quantile_0.5", "reason_1", "reason_2"]
    assert out[["lower", "upper"]].to_numpy() == pytest.approx(regressor.predict_interval(X, 0.8))
    contributions = regressor.explain(X).iloc[0, :-1]
    name = contributions.abs().idxmax()
    direction = "Up" if contributions[name] > 0 else "Down"
    assert out["reason_1"][0].startswith(
        f"{direction} {abs(contributions[name]):.3g} because {name} is "
    )
    out = run_predict("classes.evofit", "--threshold 0.001 --explain 1")
    assert ((out["prediction"] == "yes") == (classifier.predict_proba(X)[:, 1] > 0.001)).all()
    assert out["reason_1"].str.startswith("Chance of yes ").all()
    for model, option in (("values.evofit", "--threshold"), ("classes.evofit", "--interval")):
        with pytest.raises(SystemExit, match=option):
            run_predict(model, f"{option} 0.5")


def test_evaluate_command_writes_scores_and_shifts(model_directory, regressor, tmp_path, capsys):
    new, out = model_directory / "new.csv", tmp_path / "scores.csv"
    main(["evaluate", str(model_directory / "values.evofit"), str(new), "--out", str(out)])
    assert "No column shows a clear shift" in capsys.readouterr().out
    X = pd.read_csv(new)
    expected = metrics.root_mean_squared_error(X["units"], regressor.predict(X))
    assert pd.read_csv(out)["score"][0] == pytest.approx(expected)
    X.assign(b=X["b"] * 100).to_csv(tmp_path / "moved.csv", index=False)
    command = ["evaluate", str(model_directory / "classes.evofit"), str(tmp_path / "moved.csv")]
    main([*command, "--false-negative-cost", "3"])
    printed = capsys.readouterr().out
    assert "probability above 0.25" in printed and "b is above" in printed


@pytest.mark.parametrize("number", [1, 2])
def test_old_format_models_explain_and_evaluate(number, tmp_path, capsys):
    stored = Path(shutil.copytree(FIXTURES / f"format-{number}", tmp_path / "stored"))
    X, model = pd.read_csv(stored / "table.csv"), ef.load(stored / "regressor.evofit")
    assert model.explain(X[:2]).sum(axis=1).to_numpy() == pytest.approx(model.predict(X[:2]))
    assert model.importances(X[:1]).sum() == pytest.approx(1)
    with pytest.raises(ef.EvofitError, match="Fit it again"):
        model.predict_interval(X)
    main(["evaluate", str(stored / "regressor.evofit"), str(stored / "table.csv")])
    assert "Scored 60 rows" in capsys.readouterr().out
    classifier = ef.load(stored / "automl").set_threshold(1)
    assert classifier.evaluate(X, X["price"] > 50)["recall"] == 0


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """With a quicker search."""
    monkeypatch.chdir(tmp_path)
    for name in ("AutoClassifier", "AutoRegressor"):
        quick = partial(getattr(ef, name), learners=["linear"], cv=3, n_jobs=1)
        monkeypatch.setattr(ef, name, quick)
    return lambda name: runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_rare_events_example_reduces_its_cost(run_example, capsys):
    run_example("rare_events")
    before, after = (int(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[:2])
    assert after < 0.7 * before
    assert "threshold 0.0244" in Path("fraud.html").read_text(encoding="utf-8")


def test_explain_skips_unused_columns():
    X = np.random.default_rng(0).normal(size=(120, 300))
    options = {"max_trials": 1, "learners": ["linear"], "cv": 2, "verbose": 0}
    model = ef.AutoRegressor(random_state=0, **options).fit(X, 3 * X[:, 7] + X[:, 200])
    contributions, read = model.explain(X[:2]), model.model_.used_feature_indices
    assert {7, 200} <= set(read) and len(read) < 250
    assert contributions.sum(axis=1).tolist() == pytest.approx(model.predict(X[:2]), abs=1e-4)
    assert contributions.drop(columns="baseline").abs().sum().idxmax() == "x7"
    assert (contributions != 0).any().sum() <= len(read) + 1
