import io
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest

import evofit as ef
from evofit.cli import main
from evofit.cli.parser import build_parser

FAST_OPTIONS = "--max-trials 3 --learners linear knn --cv 3 --jobs 1"


@pytest.fixture
def run_cli(houses, tmp_path, monkeypatch, capsys):
    X, y = houses
    monkeypatch.chdir(tmp_path)
    X.join(y).to_csv("houses.csv", index=False)

    def run_line(line):
        main(line.split())
        return capsys.readouterr().out

    return run_line


def test_help_imports_no_heavy_library():
    code = (
        "import sys, contextlib, evofit.cli\n"
        "with contextlib.suppress(SystemExit): evofit.cli.main(['--help'])\n"
        "assert not {'numpy', 'pandas', 'numba', 'sklearn', 'lightgbm'} & set(sys.modules)"
    )
    assert "autoencode" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_fit_reports_a_label_that_may_mean_missing(run_cli, tmp_path):
    rows = [f"{i % 7},{['male', 'female', 'female', 'NA'][i % 4]}" for i in range(40)]
    (tmp_path / "a.csv").write_text("\n".join(["x,sex", *rows]))
    output = run_cli("fit a.csv --target sex --max-trials 1 --learners linear")
    assert (
        "'NA' counts as a class of 'sex', in 10 rows" in output and output.count("as a class") == 1
    )


def test_drop_removes_every_column_of_a_name(run_cli, tmp_path):
    rows = [f"{i % 9},a,b,{i % 5},{i % 9}.5" for i in range(40)]
    (tmp_path / "a.csv").write_text("\n".join(["x,note,note,shop,y", *rows]))
    fit = "fit a.csv --target y --max-trials 1 --learners linear --task regression"
    run_cli(f"{fit} --groups shop --drop note shop --drop note")
    assert ef.load("run").feature_names_in_.tolist() == ["x"]
    assert len(run_cli("predict run a.csv").splitlines()) == 41


def test_fit_then_predict_in_row_order(run_cli, houses, tmp_path):
    X, y = houses
    output = run_cli(f"fit houses.csv --target Price --out out {FAST_OPTIONS}")
    assert "Task: regression, because" in output and "Expected rmse on new rows" in output
    X[::-1][["city", "age", "rooms", "area"]].to_csv("new.csv", index=False, sep=";", decimal=",")
    run_cli("predict out/model.evofit new.csv --out predicted.csv")
    predicted = pd.read_csv("predicted.csv")
    assert predicted.columns.tolist() == ["prediction"]
    assert np.corrcoef(predicted["prediction"], y[::-1])[0, 1] > 0.99
    assert predicted["prediction"].tolist() == pytest.approx(
        ef.load("out/model.evofit").predict(X[::-1])
    )

    X[-1:].to_csv("one.csv", index=False)
    assert float(run_cli("predict out one.csv").split()[1]) == pytest.approx(
        predicted["prediction"][0], rel=1e-4
    )
    with pytest.raises(SystemExit, match="would overwrite"):
        run_cli("predict out one.csv --out one.csv")

    stored = (tmp_path / "out" / "model.evofit").read_bytes()
    with pytest.raises(SystemExit, match="holds a different run"):
        run_cli(f"fit houses.csv --target area --out out {FAST_OPTIONS}")
    assert (tmp_path / "out" / "model.evofit").read_bytes() == stored


def test_predict_writes_classes_and_probabilities(run_cli, houses):
    assert "Task: multiclass" in run_cli(
        f"fit houses.csv --target city --groups rooms {FAST_OPTIONS}"
    )
    table = pd.read_csv(
        io.StringIO(run_cli("predict run houses.csv --probabilities")), keep_default_na=False
    )
    assert table.columns.tolist()[1:] == [
        f"probability_{c}" for c in ("Lima", "None", "Oslo", "Pune")
    ]
    assert (table["prediction"] == houses[0]["city"]).mean() > 0.7
    assert table.iloc[:, 1:].sum(axis=1).tolist() == pytest.approx([1] * 300)


def test_predict_streams_and_keeps_columns_as_written(run_cli, houses, tmp_path, monkeypatch):
    run_cli(f"fit houses.csv --target city {FAST_OPTIONS}")
    ids = [f"{i:05}" for i in range(298)] + [' a "b", c', "12345678901234567890.10"]
    table = pd.read_csv("houses.csv", dtype=str, keep_default_na=False).assign(ID=ids)
    table.to_csv("new.csv", index=False)
    expected = pd.read_csv(
        io.StringIO(run_cli("predict run new.csv --proba")), keep_default_na=False
    )

    monkeypatch.setattr("evofit.cli.predict._CELLS_PER_BATCH", 1000)
    options = {"dtype": {"ID": str, "rooms": str}, "keep_default_na": False}
    readers = {
        "csv": pd.read_csv,
        "xlsx": partial(pd.read_excel, engine="openpyxl"),
        "parquet": lambda p, **_: pd.read_parquet(p),
    }
    for suffix, read in readers.items():
        run_cli(f"predict run new.csv --proba --keep id --keep rooms --out out.{suffix}")
        actual = read(f"out.{suffix}", **options)
        assert actual["ID"].tolist() == ids and actual["rooms"].tolist() == table["rooms"].tolist()
        pd.testing.assert_frame_equal(actual.iloc[:, 2:], expected, check_dtype=False, atol=1e-5)

    monkeypatch.setattr("evofit.io.parquet._CELLS_PER_CHUNK", 1)
    long = pd.array([None] * 150 + [2**62 + 1] * 150, "Int64")
    table.assign(ID=long).rename_axis("row").to_parquet("new.parquet")
    run_cli("predict run new.parquet --keep row ID --out out.parquet")
    actual = pd.read_parquet("out.parquet", dtype_backend="numpy_nullable")
    assert actual["ID"].array.equals(long) and actual["row"].tolist() == list(range(300))

    before = (tmp_path / "out.csv").read_bytes()
    table.assign(area=[*table["area"][:-1], "large"]).to_csv("new.csv", index=False)
    with pytest.raises(SystemExit, match="'large'"):
        run_cli("predict run new.csv --out out.csv")
    assert (tmp_path / "out.csv").read_bytes() == before


def test_predict_needs_an_option_for_a_contradicting_cell(run_cli, tmp_path, capsys):
    rows = [f"{1 + i / 7:.3f},{10 + i / 0.7:.3f}" for i in range(50)]
    (tmp_path / "a.csv").write_text("\n".join(["weight,y", *rows]))
    run_cli("fit a.csv --target y --max-trials 1 --learners linear --jobs 1")
    (tmp_path / "b.csv").write_text('1,2\nid,weight\n=a,6.096\nb,"2,5"\n')
    with pytest.raises(SystemExit, match=r"'weight' has '2,5'.*--decimal"):
        run_cli("predict run b.csv --skip-rows 1")
    main(["predict", "run", "b.csv", "--skip-rows", "1", "--decimal", ".", "--keep", "id"])
    output = capsys.readouterr()
    predictions = pd.read_csv(io.StringIO(output.out))["prediction"]
    assert predictions.tolist() == pytest.approx([60.96, 25], abs=1)
    assert "Escaped 1 cell, such as '=a'" in output.err


def test_output_escapes_characters_that_the_console_lacks(tmp_path, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", console)
    (tmp_path / "a.csv").write_text("Größe\n\na,b\n1,2\n3,4\n", encoding="utf-8")
    with pytest.raises(SystemExit, match="No column"):
        main(["fit", str(tmp_path / "a.csv"), "--target", "c"])
    assert rb"Gr\xf6" in console.buffer.getvalue()


def test_parser_joins_repeated_list_options():
    args = build_parser().parse_args(
        ["autoencode", "a", "--hidden", "4", "--drop", "a", "b", "--hidden", "2", "--drop", "c"]
    )
    assert (args.hidden, args.drop) == ([4, 2], ["a", "b", "c"])


def test_fit_runs_the_demo(run_cli, tmp_path):
    output = run_cli(
        "fit --demo --max-trials 2 --learners lightgbm linear --cv 3 --jobs 1 --seed 0"
    )
    assert "binary classification" in output and "with generated features" in output
    model = ef.load(tmp_path / "demo-run" / "model.evofit")
    assert model.features_.formula.str.contains(
        "debt divided by income|income divided by debt"
    ).any()
    scores = model.leaderboard_[1:].groupby(model.leaderboard_.features > 0).score.min()
    assert scores[True] < 0.9 * scores[False]


def test_autoencode_then_predict(run_cli, tmp_path):
    assert "Anomalies: " in run_cli(
        "autoencode houses.csv --hidden 2 --drop age --generations 200 --jobs 1"
    )
    codes = pd.read_csv("run/codes.csv")
    assert codes.columns[:3].tolist() == ["code_0", "code_1", "reconstruction_error"]
    assert len(codes) == 300
    assert pd.read_csv(io.StringIO(run_cli("predict run houses.csv"))).equals(codes)
    assert "Most anomalous rows" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit nowhere.csv --target a", "No file nowhere.csv"),
        ("fit houses.csv --target prize", "No column 'prize' in houses.csv. Did you mean 'price'?"),
        ("fit houses.csv", "--target"),
        ("fit empty.csv --target a", "no rows"),
        ("fit same.csv --target b", "one class"),
        ("fit houses.csv --target city --task regression", "should hold numbers"),
        ("fit houses.csv --target price --task classification --cv 1", "cv must be"),
        ("fit houses.csv --target price --time soon", "must be a number > 0"),
        ("fit houses.csv --target price --metric rsme", "Did you mean 'rmse'"),
        ("fit houses.csv --target price --learners lgbm", "Unknown learner"),
        ("fit houses.csv --target price --out mine", "would be overwritten"),
        ("fit houses.csv --target price --out houses.csv", "Cannot write"),
        ("predict nowhere.evofit houses.csv", "No such file"),
        ("predict houses.csv houses.csv", "not written by evofit"),
        ("autoencode houses.csv --contamination 5", "0.5]; got 5"),
        ("report mine", "not a run directory"),
        ("reproduce okada --data houses.csv", "optdigits.tra"),
        ("fit houses.csv --target price --seed 0 --seed 1", "--seed takes one value"),
        ("fit houses.csv --target price --encoding klingon", "unknown encoding"),
        ("fit houses.csv --target zzz", "--skip-rows and --header-rows"),
        ("fit houses.csv --target price --skip-rows -1", "must be an integer >= 0"),
        ("fly", "invalid choice"),
    ],
)
def test_invalid_usage_prints_one_line(line, message, run_cli, tmp_path, capsys):
    (tmp_path / "empty.csv").write_text("a,b\n")
    (tmp_path / "same.csv").write_text("a,b\n1,x\n2,x\n3,x\n")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "model.evofit").touch()
    with pytest.raises(SystemExit) as raised:
        run_cli(line)
    output = (
        raised.value.code if isinstance(raised.value.code, str) else capsys.readouterr().err.strip()
    )
    assert raised.value.code and message in output and "\n" not in output
