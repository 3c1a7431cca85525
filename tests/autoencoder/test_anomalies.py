import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from sklearn.metrics import roc_auc_score

import evofit as ef
from evofit.autoencoder.density.ppca import ProbabilisticPCA


def fit_autoencoder(X, **options):
    return ef.Autoencoder(**{"generations": 2, "random_state": 0, "n_jobs": 1} | options).fit(X)


def make_correlated_rows(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(rows, 3)) @ rng.normal(size=(3, columns))
    return signal + 0.2 * rng.normal(size=(rows, columns))


@pytest.mark.parametrize(("rows", "columns"), [(200, 6), (200, 30), (5, 30)])
def test_probabilistic_pca_matches_a_multivariate_normal(rows, columns):
    X, new = np.split(make_correlated_rows(rows + 4, columns), [rows])
    component = ProbabilisticPCA.fit(X, 8, 0.01, np.linspace(0.01, 0.1, columns))
    loadings = component.noise_std[:, None] * component.axes * np.sqrt(component.variances - 1)
    covariance = loadings @ loadings.T + np.diag(component.noise_std**2)
    assert np.abs(covariance - np.cov(X.T, bias=True)).mean() < 0.1 * X.var()

    def compute_deviance(cells, observed):
        normal = multivariate_normal(
            component.mean[observed], covariance[np.ix_(observed, observed)]
        )
        return -2 * normal.logpdf(cells[..., observed]) - observed.sum() * np.log(2 * np.pi)

    expected = compute_deviance(new, np.ones(columns, bool)) - component.log_determinant
    assert component.compute_distances(new) == pytest.approx(expected, rel=1e-3)
    starts, centered = np.array([0, 1, 4]), new - component.mean
    sources = np.searchsorted(starts, np.arange(columns), "right") - 1
    for column, reductions in enumerate(component.compute_distance_reductions(new, starts).T):
        rest = sources != column
        inverse = np.linalg.inv(covariance[np.ix_(rest, rest)])
        remaining = np.einsum("ri,ij,rj->r", centered[:, rest], inverse, centered[:, rest])
        assert reductions == pytest.approx(expected - remaining, rel=1e-2, abs=1e-2)

    missing = np.arange(columns) <= np.arange(4)[:, None]
    imputed, log_determinants = component.impute_rows(np.where(missing, np.nan, new), missing)
    for row, masked, estimate in zip(new - component.mean, missing, imputed, strict=True):
        coefficients = np.linalg.solve(covariance[np.ix_(~masked, ~masked)], row[~masked])
        assert estimate - component.mean == pytest.approx(
            covariance[:, ~masked] @ coefficients, abs=0.03
        )
    one_missing = log_determinants[0] + component.compute_distances(imputed)[0]
    assert one_missing == pytest.approx(compute_deviance(new[0], ~missing[0]), abs=0.02)


@pytest.mark.parametrize("columns", [8, 80])
def test_score_finds_scattered_and_clustered_anomalies_despite_an_extreme_value(columns):
    X, rng = make_correlated_rows(600, columns), np.random.default_rng(1)
    X[:15] = rng.permuted(X, axis=0)[:15]
    X[15:45] = 3 * X.std(axis=0) + 0.05 * rng.normal(size=(30, columns))
    X[45, 0] = 1e30
    is_anomaly, model = np.arange(600) < 46, fit_autoencoder(X, contamination=0.08)
    assert roc_auc_score(is_anomaly, -model.score_samples(X)) > 0.99
    flagged = model.predict(X) == -1
    assert flagged[is_anomaly].mean() > 0.9 and flagged[~is_anomaly].mean() < 0.03


def test_score_is_invariant_to_units_and_to_other_rows():
    X = make_correlated_rows(200, 5)
    X[::7, 2] = np.nan
    model, moved = fit_autoencoder(X), X * [1e-9, 1, 1e9, -1, 3] + [0, 1e6, 0, 0, 0]
    scores = model.score_samples(X)
    assert np.corrcoef(fit_autoencoder(moved).score_samples(moved), scores)[0, 1] > 0.999
    assert model.score_samples(X[7:9]) == pytest.approx(scores[7:9])


def test_predict_accepts_new_rows_of_a_small_wide_table():
    X = np.random.default_rng(0).normal(size=(400, 64))
    assert (fit_autoencoder(X[:100]).predict(X[100:]) == -1).mean() < 0.05


def test_predict_accepts_missing_values_and_zero_inflated_columns():
    X, rng = make_correlated_rows(800, 8), np.random.default_rng(1)
    X[:, 0] = np.where(rng.random(800) < 0.08, rng.uniform(1000, 3000, 800), 0)
    X[rng.random(800) < 0.7, 1] = np.nan
    flagged = fit_autoencoder(X).predict(X) == -1
    assert flagged[np.isnan(X[:, 1])].mean() < 0.08 > flagged[~np.isnan(X[:, 1])].mean()
    assert flagged[X[:, 0] > 0].mean() < 0.5


@pytest.mark.parametrize("score", ["population", "reconstruction"])
def test_contamination_sets_the_anomaly_rate_and_contributions_sum_to_scores(score, patients):
    patients.loc[::9, "dose"] = np.nan
    model = fit_autoencoder(patients, contamination=0.05, anomaly_score=score)
    scores, contributions = model.score_samples(patients), model.explain(patients)
    assert (model.predict(patients) == -1).sum() == model.assess(patients)["anomaly"].sum() == 20
    assert model.decision_function(patients) == pytest.approx(scores - model.offset_)
    assert contributions.index.equals(patients.index) and contributions.columns.equals(
        patients.columns
    )
    assert contributions.sum(axis=1).to_numpy() == pytest.approx(-scores)
    assert (
        not contributions["patient_id"].any()
        and not contributions["dose"][patients["dose"].isna()].any()
    )


def test_explain_names_the_corrupted_column_and_its_expected_value(patients):
    truth = patients.copy()
    patients.loc[10, "weight"] *= 10
    patients.loc[20, "ward"] = "Surgrey"
    patients.loc[30, "discharged"] += pd.DateOffset(years=2)
    model = fit_autoencoder(patients)
    assert set(patients.index[model.score_samples(patients).argsort()[:3]]) == {10, 20, 30}
    reasons = model.explain(patients.loc[[10, 20, 30]], top=1)
    assert reasons["column"].to_dict() == {10: "weight", 20: "ward", 30: "discharged"}
    assert reasons.loc[20, ["value", "expected"]].tolist() == ["Surgrey", truth.loc[20, "ward"]]
    assert reasons.loc[10, "expected"] == pytest.approx(truth.loc[10, "weight"], abs=4)
    assert abs(reasons.loc[30, "expected"] - truth.loc[30, "discharged"]).days < 25


def test_numeric_identifier_is_encoded_but_not_scored():
    X = pd.DataFrame(make_correlated_rows(100, 3), columns=list("abc")).assign(id=np.arange(100))
    model = fit_autoencoder(X)
    assert model.inverse_transform(model.transform(X)).shape == (100, 4)
    assert np.array_equal(model.score_samples(X.assign(id=10**6)), model.score_samples(X))


def test_custom_loss_is_the_score_and_requires_contamination():
    X = make_correlated_rows(60, 4)
    model = fit_autoencoder(X, loss=lambda X, R: np.abs(X - R).max(axis=1))
    expected = np.abs(X - model.inverse_transform(model.transform(X))).max(axis=1)
    assert -model.score_samples(X) == pytest.approx(expected)
    with pytest.raises(ef.EvofitError, match="contamination="):
        model.predict(X)


def test_save_and_pickle_preserve_outputs_and_store_no_row(patients, tmp_path):
    model = fit_autoencoder(patients, column_types={"insured": "category", 4: "number"})
    model.save(tmp_path / "model")
    incomplete = patients.mask(np.random.default_rng(0).random(patients.shape) < 0.1)
    for stored in ((tmp_path / "model").read_bytes(), pickle.dumps(model)):
        assert patients["height"].to_numpy()[:1].tobytes() not in stored
    for loaded in (ef.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert loaded.column_types == model.column_types
        pd.testing.assert_frame_equal(loaded.assess(incomplete), model.assess(incomplete))
        pd.testing.assert_frame_equal(loaded.fill(incomplete), model.fill(incomplete))


@pytest.mark.parametrize(
    "X",
    [[[1.0]], [[1, 2], [1, 2]], [[1, np.nan], [np.nan, 2], [np.nan, np.nan]], [[1e300], [-1], [0]]],
)
def test_degenerate_tables_give_finite_outputs(X):
    model = fit_autoencoder(X, generations=1)
    assert np.isfinite(model.score_samples(X)).all()
    assert np.isfinite(model.explain(X).to_numpy()).all() and model.fill(X).notna().all(axis=None)
    assert len(model.explain(X, top=5)) <= np.size(X)


def test_predict_flags_infinity_and_a_changed_constant_but_not_a_later_date(patients):
    table = patients.assign(country="NO", exported="2024-12-31")
    table.loc[6, "dose"] = np.inf
    model = fit_autoencoder(table)
    assert table.index[model.score_samples(table).argmin()] == 6
    later = table[:2].assign(country=["NO", "SE"], exported="2025-01-31")
    assert model.predict(later).tolist() == [1, -1]


def test_scores_are_independent_of_n_jobs(monkeypatch):
    monkeypatch.setattr("evofit.autoencoder.network._BLOCK_CELL_COUNT", 120)
    model = fit_autoencoder(X := make_correlated_rows(200, 6))
    assert np.array_equal(model.score_samples(X), model.set_params(n_jobs=3).score_samples(X))
