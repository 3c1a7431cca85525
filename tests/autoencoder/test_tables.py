import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.datasets import load_wine
from sklearn.impute import KNNImputer
from sklearn.preprocessing import scale

import evofit as ef
from evofit.cli import main
from evofit.report import write_report


def fit_autoencoder(X, **options):
    return ef.Autoencoder(**{"generations": 2, "random_state": 0, "n_jobs": 1} | options).fit(X)


def mask_cells(frame):
    masked = np.random.default_rng(0).random(frame.shape) < 0.05
    return frame.mask(masked & (frame.columns != "patient_id"))


def test_inverse_transform_and_fill_return_the_original_columns(patients):
    incomplete = mask_cells(patients).astype({"ward": "category", "insured": "boolean"})
    model = fit_autoencoder(incomplete, generations=400).set_output(transform="pandas")
    reconstructed, filled = (
        model.inverse_transform(model.transform(incomplete)),
        model.fill(incomplete),
    )
    assert reconstructed.columns.equals(patients.columns) and reconstructed.index.equals(
        patients.index
    )
    assert reconstructed[["patient_id", "note"]].isna().all(axis=None)
    assert filled["ward"].dtype == "category"
    assert (
        filled.astype(object)
        .where(incomplete.notna())
        .equals(incomplete.astype(object).where(incomplete.notna()))
    )
    for result in (reconstructed, filled):
        for name in ("ward", "insured"):
            assert (result[name] == patients[name])[incomplete[name].isna()].mean() > 0.9
        for name in ("weight", "dose", "discharged"):
            errors = (result[name] - patients[name])[incomplete[name].isna()]
            assert errors.notna().all() and errors.abs().median() < patients[name].std() / 3


def test_fill_is_more_accurate_than_knn_imputer():
    X = scale(load_wine().data)
    missing = np.random.default_rng(0).random(X.shape) < 0.1
    incomplete = np.where(missing, np.nan, X)
    actual, reference = (
        fit_autoencoder(incomplete).fill(incomplete),
        KNNImputer().fit_transform(incomplete),
    )
    assert np.array_equal(actual[~missing], X[~missing])
    assert np.mean((actual - X) ** 2) < np.mean((reference - X) ** 2)


def test_fill_preserves_time_zones_durations_and_nullable_dtypes():
    timestamps = pd.Series(pd.date_range("2024-03-01", periods=200, freq="7h", tz="Europe/Oslo"))
    frame = pd.DataFrame(
        {
            "at": timestamps,
            "took": pd.to_timedelta(np.arange(200) % 50, "min"),
            "count": pd.array(np.arange(200) % 50, "Int64"),
            "empty": np.nan,
        }
    )
    incomplete = frame.copy()
    incomplete.iloc[5, 0] = incomplete.iloc[16, 1] = incomplete.iloc[27, 2] = None
    filled = fit_autoencoder(incomplete).fill(incomplete)
    assert filled["at"].notna().all() and str(filled["at"].dt.tz) == "Europe/Oslo"
    assert abs(filled["took"][16] - frame["took"][16]) < pd.Timedelta(minutes=3)
    assert filled["count"][27] == pytest.approx(27, abs=3) and filled["empty"].isna().all()


def test_columns_are_found_by_name_in_any_frame(patients):
    model = fit_autoencoder(patients)
    shuffled = patients.drop(columns="patient_id").iloc[:, ::-1].assign(extra=1)
    for other in (shuffled, pl.from_pandas(patients)):
        assert np.array_equal(model.score_samples(other), model.score_samples(patients))
    with pytest.raises(ef.EvofitError, match="No column 'dose'"):
        model.transform(patients.drop(columns="dose"))
    with pytest.raises(ef.EvofitError, match="No column of the table can be used"):
        fit_autoencoder(pd.DataFrame({"key": [f"k{i}" for i in range(50)]}))


def test_autoencode_command_detects_explains_and_fills(patients, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = mask_cells(patients).reset_index(drop=True).assign(constant=7)
    table["patient_id"] = [f"{number:06}" for number in table["patient_id"]]
    table.loc[41] = table.dropna().iloc[0].to_dict() | {"ward": "=<b>x</b>", "patient_id": "007"}
    table.to_csv("t.csv", index=False)
    line = "autoencode t.csv --keep patient_id --drop note --fill --contamination 0.01"
    main(f"{line} --generations 30 --jobs 1 --type insured=category".split())
    assert "row 42: ward is =<b>x</b>, expected" in capsys.readouterr().out

    codes, anomalies, filled = (
        pd.read_csv(f"run/{name}.csv", dtype={"patient_id": str})
        for name in ("codes", "anomalies", "filled")
    )
    assert codes["patient_id"].tolist() == table["patient_id"].tolist()
    assert anomalies["data_row"].tolist() == (codes["anomaly_score"].nlargest(4).index + 1).tolist()
    assert anomalies["patient_id"][0] == "007" and codes["anomaly"].sum() == 4
    assert filled.columns.equals(table.columns) and filled.drop(columns="note").notna().all(
        axis=None
    )
    html = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert html.index("<td>007") < html.index("<svg") and "<b>" not in html

    table.assign(constant=[7] * 399 + [8]).to_csv("new.csv", index=False)
    main(["predict", "run", "new.csv"])
    again = pd.read_csv(io.StringIO(capsys.readouterr().out))
    pd.testing.assert_frame_equal(again[:-1], codes.drop(columns="patient_id")[:-1])
    assert again["anomaly"].iloc[-1] == 1


def test_autoencode_command_does_not_overwrite_its_input(patients, tmp_path):
    patients.to_csv(tmp_path / "anomalies.csv")
    with pytest.raises(SystemExit, match="would be overwritten"):
        main(["autoencode", str(tmp_path / "anomalies.csv"), "--out", str(tmp_path)])


def test_write_report_lists_the_most_anomalous_rows_first(patients, tmp_path):
    patients.loc[14, "dose"] = 999
    write_report(fit_autoencoder(patients), tmp_path / "report.html", patients)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert html.split("<td")[2] == ">14</td>" and "dose is 999, expected" in html.split("<td")[4]
