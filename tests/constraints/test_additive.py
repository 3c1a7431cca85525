"""`additive=True`: the table of shape functions is the whole model."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy import special

import evofit as ef
from evofit.cli import main
from evofit.learners.additive.learner import MAX_PAIRS
from evofit.preprocessing.binning import compute_bin_edges

QUICK = {"additive": True, "cv": 2, "max_trials": 1, "random_state": 0, "verbose": 0, "n_jobs": 1}


def match_cells(rows, suffix, values):
    """Return (table rows, data rows): whether each cell of a term holds each value."""
    label, lower, upper = (
        rows[x + suffix].to_numpy()[:, None] for x in ("value", "lower", "upper")
    )
    if np.isnan(lower).all():
        values = values.fillna("(missing)")
        return label == values.where(values.isin(label[:, 0]), "(other)").to_numpy()
    values = values.to_numpy(float)
    return (lower <= values) & (values < upper) | (label == "(missing)") & np.isnan(values)


def predict_from_table(shapes, features, attrs):
    """A reader's calculation, which shares no code with the model."""
    scores = []
    for _, table in shapes.groupby("class") if "class" in shapes else [(0, shapes)]:
        total = 0
        for _, rows in table.groupby("term"):
            matches = np.ones((len(rows), len(features)), bool)
            for suffix in ("", "_2"):
                if pd.notna(name := rows["feature" + suffix].iloc[0]):
                    matches &= match_cells(rows, suffix, features[name])
            assert (matches.sum(axis=0) == 1).all()
            total += rows["contribution"].to_numpy() @ matches
        scores.append(total)
    scores = np.transpose(scores)
    if attrs["link"] in ("logit", "softmax"):
        return special.expit(scores[:, 0]) if scores.shape[1] == 1 else special.softmax(scores, 1)
    if attrs["link"] == "log1p":
        return np.maximum(np.expm1(scores[:, 0]), 0)
    return np.maximum(np.exp(scores) if attrs["link"] == "log" else scores, attrs["lower_bound"])[
        :, 0
    ]


def check_table(model, features, expected):
    shapes = model.shape_functions_
    assert predict_from_table(shapes, features, shapes.attrs) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("metric", ["rmse", "poisson", "rmsle", "mae"])
def test_table_reproduces_regression_from_the_raw_columns(metric, loans, new_loans):
    model = ef.AutoRegressor(metric=metric, breed_features=False, **QUICK | {"max_trials": 2})
    X = pd.concat([loans[0][:60], new_loans])
    check_table(model.fit(*loans), X, model.predict(X))
    assert model.score(*loans) > 0.85


@pytest.mark.parametrize("class_count", [2, 3])
def test_table_reproduces_probabilities(class_count, loans, new_loans):
    labels = pd.qcut(loans[1], class_count, labels=False)
    options = {"pos_label": 0} if class_count == 2 else {}
    model = ef.AutoClassifier(**QUICK | options | {"max_trials": 2}).fit(loans[0], labels)
    expected = model.predict_proba(new_loans)
    check_table(model, model.transform_features(new_loans), expected[:, 0] if options else expected)
    assert model.score(loans[0], labels) > 0.8


def test_generated_features_and_dates_are_in_the_table_after_load_and_in_onnx(loans, tmp_path):
    X, y = loans
    X = X.assign(opened=pd.Timestamp("2024-01-01") + pd.to_timedelta(X.index * 7919 % 500, "D"))
    y = y + 3 * np.sin((X["income"] - X["age"].fillna(50)) / 8) + X["opened"].dt.day_of_week
    ef.AutoRegressor(**QUICK | {"max_trials": 2}).fit(X, y).save(tmp_path / "model.evofit")
    model = ef.load(tmp_path / "model.evofit")
    features, shapes = model.transform_features(X), model.shape_functions_
    assert len(model.features_) and set(model.features_["formula"]) <= set(features)
    assert "Monday" in shapes["value"].to_numpy() and shapes["value"].str.contains("2024-").any()
    assert 0 < shapes.dropna(subset="feature_2")["term"].nunique() <= MAX_PAIRS
    check_table(model, features, model.predict(X))
    model.to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    seconds = (X["opened"] - pd.Timestamp(0)).dt.total_seconds()
    inputs = X.assign(region=X["region"].fillna(""), opened=seconds)
    actual = session.run(None, {x.name: inputs[x.name].to_numpy() for x in session.get_inputs()})
    assert actual[0] == pytest.approx(model.predict(X), abs=1e-5)


def test_shape_functions_recover_known_effects_and_the_one_interaction():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(-1, 1, (2000, 4)), columns=list("abcd"))
    y = np.sin(3 * X["a"]) + (X["b"] > 0.3) + np.sign(X["c"] * X["d"]) + rng.normal(0, 0.2, 2000)
    shapes = ef.AutoRegressor(breed_features=False, **QUICK).fit(X, y).shape_functions_
    rows = shapes[shapes["term"] == "a"][2:-1]
    expected = np.sin(1.5 * (rows["lower"] + rows["upper"]))
    assert np.abs(rows["contribution"] - expected).mean() < 0.06
    weighted = shapes["contribution"] * shapes["fraction"]
    assert weighted.groupby(shapes["term"]).sum().drop("(intercept)").abs().max() < 1e-9
    variances = (weighted * shapes["contribution"]).groupby(shapes["term"]).sum()
    assert set(variances.index[variances > 0.02]) == {"(intercept)", "a", "b", "c & d"}


def test_table_is_per_unit_of_exposure_and_survives_refit(loans):
    (X, y), years = loans, np.linspace(0.5, 3, 360)
    X = X.assign(years=years)
    model = ef.AutoRegressor(metric="poisson", exposure_column="years", **QUICK).fit(X, y * years)
    for each in (model, model.refit(X[:300], (y * years)[:300])):
        check_table(each, X, each.predict(X) / years)


def test_table_has_each_target_and_a_constant_one_has_only_an_intercept(loans):
    X, y = loans
    model = ef.AutoRegressor(**QUICK).fit(X, pd.DataFrame({"risk": y, "fee": 4.0}))
    shapes = model.shape_functions_
    for index, (target, rows) in enumerate(shapes.groupby("target", sort=False)):
        expected = model.predict(X)[:, index]
        assert predict_from_table(rows, X, shapes.attrs[target]) == pytest.approx(expected)


def test_other_models_have_no_shape_functions(loans):
    model = ef.AutoRegressor(**QUICK | {"additive": False, "learners": ["additive"]}).fit(*loans)
    assert not hasattr(model, "shape_functions_")
    with pytest.raises(ef.EvofitError, match="additive=True"):
        model.transform_features(loans[0])


def test_command_constrains_writes_and_plots_the_table(loans, tmp_path):
    loans[0].join(loans[1]).to_csv(tmp_path / "loans.csv", index=False)
    options = ["--max-trials", "1", "--cv", "2", "--jobs", "1", "--out", str(tmp_path / "run")]
    options += ["--drop", "height", "region", "--monotonic", "debt=1"]
    command = ["fit", str(tmp_path / "loans.csv"), "--target", "risk", "--additive"]
    main([*command, *options])
    model, shapes = ef.load(tmp_path / "run"), pd.read_csv(tmp_path / "run/shape_functions.csv")
    actual = predict_from_table(shapes, loans[0], model.shape_functions_.attrs)
    assert actual == pytest.approx(model.predict(loans[0]))
    page = (tmp_path / "run/report.html").read_text()
    assert "Shape functions" in page and "Pairs" in page
    assert "never falls as &#39;debt&#39; rises" in page
    assert shapes.loc[shapes["term"] == "debt", "contribution"][1:].is_monotonic_increasing
    with pytest.raises(SystemExit, match="monotonic_constraints"):  # a resumed run must repeat it
        main([*command, *options[:-2]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bin_edges_separate_neighboring_values(dtype):
    rng = np.random.default_rng(0)
    adjacent = np.nextafter(dtype(1), dtype(2))
    values = np.array(
        [*rng.normal(size=60) * 10.0 ** rng.integers(-30, 18, 60), 1, adjacent], dtype
    )
    edges = compute_bin_edges(np.append(values, dtype("nan")), 256).astype(dtype)
    assert edges.searchsorted(np.sort(values), "right").tolist() == list(range(len(values)))
    assert compute_bin_edges(np.array([0, 1, 2, 90], dtype), 256).tolist() == [0.5, 1.5, 50]
