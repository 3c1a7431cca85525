"""Exported models match the Python models. Every comparison runs in onnxruntime."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import evofit as ef
from evofit.automl.genome import CandidateConfig, make_default_config
from evofit.automl.jobs import FoldJob
from evofit.cli import main
from evofit.ensemble.bagging import export_fold_model, make_fold_predictor
from evofit.features.expressions import OPERATORS, deserialize_expressions
from evofit.learners import get_builtin_learners
from evofit.model_selection.validation import partition_ranks
from evofit.onnx_export import Tensor
from evofit.onnx_export.protobuf import build_model
from evofit.onnx_export.runtime import open_session
from evofit.preprocessing.base import Transformer
from evofit.preprocessing.imputation import MedianImputer
from evofit.preprocessing.neighbors import NeighborFeatures
from evofit.tables.columns import DateColumn
from evofit.tables.encoder import TableEncoder
from evofit.tables.frames import ParseOptions
from evofit.tables.onnx_inputs import make_graph_inputs

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUICK = {"max_trials": 2, "cv": 2, "learners": ["linear", "lightgbm"], "random_state": 0}
QUICK |= {"verbose": 0, "n_jobs": 1}
EXPORTABLE = [name for name, learner in get_builtin_learners().items() if learner.is_exportable]


def run_graph(inputs, result, feeds):
    model = build_model(inputs, {"result": result}, {"result": ("width",)}, {})
    for declared in model.graph.input:
        if feeds[declared.name].ndim == 2:
            declared.type.tensor_type.shape.dim.add()
    onnx.checker.check_model(model, full_check=True)
    return open_session(model.SerializeToString()).run(None, feeds)[0]


def run_export(values, export):
    X = Tensor("Input", values.dtype)
    return run_graph({"X": X}, export(X), {"X": values})


def make_feeds(frame):
    def convert_column(column):
        if column.dtype.kind == "M":
            return (pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
        return (
            column.astype(float)
            if column.dtype.kind in "if"
            else column.astype(object).fillna("").map(str)
        )

    return {name: convert_column(frame[name]).to_numpy() for name in frame}


def run_file(path, frame):
    session, feeds = onnxruntime.InferenceSession(path), make_feeds(frame)
    results = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def is_close(actual, expected):
    return actual.shape == expected.shape and abs(actual - expected).max() < 1e-3 * expected.std()


def test_every_transformer_and_learner_exports_its_predictions(houses, make_worker_data):
    X, price = houses
    X = X.assign(street=[f"s{i % 70}" for i in range(len(X))], plot=np.exp(X["area"] / 40))
    datasets = [make_worker_data(X, price, metric=m) for m in ("rmse", "poisson", "pinball:0.75")]
    datasets += [
        make_worker_data(X, partition_ranks(price.to_numpy(), n), classify=True) for n in (2, 4)
    ]
    variations = [
        {"prep.derived": "rotated", "prep.target": "rate", "smoothness": 1.5, "metric": "full"},
        {"prep.derived": "neighbours", "prep.scaling": "quantile", "knots": 3, "embed": False},
        {
            "prep.target": "log",
            "prep.categories": "both",
            "by_distance": False,
            "prep.start": "line",
        },
        {"prep.derived": "plane", "prep.categories": "target"},
        {"prep.scaling": "standard", "prep.columns": 3},
        {"prep.derived": "codes", "prep.target": "sqrt"},
    ]
    stored_names = set()
    for name in EXPORTABLE:
        cases = zip([*datasets, datasets[0]], variations, strict=True)
        for dataset, overrides in list(cases)[: 6 if name == "linear" else 5]:
            learner = get_builtin_learners()[name]
            params = make_default_config(learner, dataset.shape).params | {"trees": 10} | overrides
            model = dataset(FoldJob(CandidateConfig(name, params), 0, 0.02, fixed_step=20)).model
            predict = make_fold_predictor(learner, model)
            expected = predict(dataset.rows)
            exported = run_export(dataset.rows.values, partial(export_fold_model, learner, model))
            assert is_close(exported, expected), (name, overrides)
            assert predict(dataset.rows[7:8]) == pytest.approx(expected[7:8], abs=2e-4)
            preprocessor = model["preparation"]
            stored_names |= {
                x["step"]
                for x in (
                    *preprocessor["quantities"],
                    preprocessor["scaling"],
                    *preprocessor["flags"],
                )
                if x
            }
    assert stored_names | {"BredFeatures"} == {
        n for n, x in Transformer._registry.items() if x.export != Transformer.export
    }
    assert len(EXPORTABLE) >= 9


@pytest.mark.parametrize("long_code", [0, 2**24 + 1])  # which makes the table float64
def test_generated_features_export_bit_for_bit(houses, make_worker_data, long_code):
    X, price = houses
    X = X.assign(code=long_code * (X.index % 2) + X.index % 5, east=X["area"] - 100)
    dataset, grouping = make_worker_data(X, price), ("by", 3, ("week", 2))
    arity = {"minutes": 1, "week": 1, "day": 1, "distance": 4, "total": 3, "range": 3}
    names = [name for name, x in OPERATORS.items() if x.export and not x.has_constant]
    expressions = [(name, *[2, 0, 1, 5][: arity.get(name, 2)]) for name in names]
    expressions += [(name, 0, grouping) for name in ("mean", "spread", "distinct")]
    expressions += [("count", ("by", 4)), ("target", grouping, 0), ("/", 0, ("-", 1, 1))]
    expressions += [("+", 0, ("scaled", 2, 0.37))]
    expressions += [("-", 0, ("mean", 0, ("by", 3, 1, 4)))]
    expressions = deserialize_expressions(expressions)
    transformer, values = (
        dataset.feature_store.fit(expressions, dataset.get_labels, None).expressions,
        dataset.rows.values.copy(),
    )
    assert values.dtype == ("float64" if long_code else "float32")
    values[::3, 1:3] += 9
    np.testing.assert_array_equal(
        run_export(values, transformer.export), transformer.transform(values)
    )


def test_neighbor_features_export_breaks_ties_identically():
    rng = np.random.default_rng(0)
    points, values = np.float32(rng.integers(6, size=(3001, 3))), np.float32(rng.random((3001, 2)))
    points[::2] += rng.normal(size=(1501, 3))
    transformer = NeighborFeatures(
        np.arange(3), *np.float32([[0] * 3, [1] * 3, [1] * 3]), points, values
    )
    X = np.vstack([points[:100], points[:100] * 2 - 3])
    assert run_export(X, transformer.export) == pytest.approx(transformer.transform(X), rel=1e-6)


def test_encoder_export_matches_transform():
    rng, n = np.random.default_rng(0), 600
    timestamps = pd.to_datetime(rng.integers(-2e15, 4e15, n), unit="us").where(rng.random(n) < 0.9)
    words = ["New  York", "STRAßE", "ÖSTERREICH", "ﾄｳｷｮｳ", "Inc Ltd.", " Lima ", "None", "AA", "Aa"]
    frame = pd.DataFrame(
        {
            "word": rng.choice(np.array([*words, None], object), n),
            "far": 1e15 + rng.choice([np.nan, np.inf, -np.inf, 1, 2, 7], n),
            "naive": timestamps,
            "code": rng.choice(["007", "12", "true", "0"], n),
            "zoned": timestamps.tz_localize("UTC").tz_convert("Australia/Lord_Howe"),
        }
    )
    encoder = TableEncoder.fit(frame)
    frame.loc[:4, "word"] = ["LIMA", "österreich", "aa", "unseen", "  "]
    frame.loc[:4, "code"] = ["7", "12.0", "1", "False", "8"]
    frame.loc[:1, "zoned"] = pd.to_datetime(["2024-04-06 14:59:59Z", "2024-04-06 15:00:00Z"])
    inputs = make_graph_inputs(encoder.columns)
    for rows in (frame, frame[4:5]):
        exported = run_graph(inputs.placeholders, encoder.export(inputs), make_feeds(rows))
        np.testing.assert_array_equal(exported, encoder.transform(rows).values)


@pytest.fixture
def new_houses(houses):
    return houses[0].assign(city=houses[0]["city"].mask(lambda x: x.index % 7 == 0, "Rome"))


def test_classifier_export_keeps_labels_threshold_and_unknown_levels(houses, new_houses, tmp_path):
    X, price = houses
    model = ef.AutoClassifier(**QUICK).fit(X, np.where(price > 500, "dear", "cheap"))
    model.save(tmp_path / "model.evofit")
    main(["export", str(tmp_path), "--threshold", "0.05"])
    exported, default_labels = (
        run_file(tmp_path / "model.onnx", new_houses),
        model.predict(new_houses),
    )
    assert is_close(exported["probabilities"], model.predict_proba(new_houses))
    model.set_threshold(0.05)
    assert (
        exported["prediction"].tolist()
        == model.predict(new_houses).tolist()
        != default_labels.tolist()
    )
    metadata = {x.key: x.value for x in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(metadata["classes"]) == ["cheap", "dear"]
    with pytest.raises(SystemExit, match="would overwrite"):
        main(["export", str(tmp_path), "--out", str(tmp_path / "model.evofit")])


def test_multioutput_export_matches_predict(houses, new_houses, tmp_path):
    X, price = houses
    Y, path = pd.DataFrame({"price": price, "tax": price * X["rooms"]}), tmp_path / "model.onnx"
    model = ef.AutoRegressor(metric="rmsle", **QUICK | {"max_trials": 1}).fit(X, Y)
    model.to_onnx(path)
    assert is_close(run_file(path, new_houses)["prediction"], model.predict(new_houses))
    labels = pd.DataFrame({"price": np.where(price > 500, "dear", "cheap"), "tax": Y["tax"] > 1500})
    model = ef.AutoClassifier(**QUICK | {"max_trials": 1}).fit(X, labels)
    model.to_onnx(path)
    exported = run_file(path, new_houses)
    for name, expected in zip(labels, model.predict(new_houses).T, strict=True):
        assert exported[f"prediction_{name}"].tolist() == expected.tolist()
    assert is_close(exported["probabilities_tax"], model.predict_proba(new_houses)[1])


@pytest.mark.parametrize("name", ["values", "classes"])
def test_format_2_model_exports_with_a_warning(name, tmp_path):
    model = ef.load(FIXTURES / "format-2-every-member" / name)
    X = pd.read_csv(FIXTURES / "format-2-every-member/table.csv", parse_dates=["sold"])
    with pytest.warns(UserWarning, match="approximates neighbor"):
        model.to_onnx(tmp_path / "model.onnx")
    for fold in (fold for member in model.model_.members for fold in member.fold_models):
        if (last := fold["preparation"]["quantities"][-1])["step"] == "Neighbours":
            last["exact"] = True
    model = copy.deepcopy(model)
    exported = run_file(tmp_path / "model.onnx", X)
    if "probabilities" in exported:
        assert is_close(exported["probabilities"], model.predict_proba(X))
    else:
        assert is_close(exported["prediction"], model.predict(X))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "n_hidden": [4, 2],
            "activation": "relu",
            "loss": "mae",
            "anomaly_score": "reconstruction",
        },
    ],
)
def test_autoencoder_export_imputes_and_scores_rows(settings, houses, new_houses, tmp_path):
    sold = pd.Timestamp("2024-01-01") + pd.to_timedelta(houses[1], unit="h")
    model = ef.Autoencoder(generations=10, contamination=0.1, random_state=0, **settings)
    model.fit(houses[0].assign(sold=sold)).to_onnx(tmp_path / "model.onnx")
    X = new_houses.assign(sold=sold).mask(np.random.default_rng(0).random((300, 5)) < 0.1)
    exported = run_file(tmp_path / "model.onnx", X)
    assert is_close(exported["codes"], model.transform(X))
    assert is_close(exported["anomaly_score"], -model.score_samples(X))
    assert is_close(exported["reconstruction_error"], model.reconstruction_error(X))
    assert (exported["prediction"] == model.predict(X)).all()


def test_format_2_autoencoder_export_returns_nan_for_a_missing_value(tmp_path):
    model = ef.load(FIXTURES / "format-2/autoencoder")
    model.to_onnx(tmp_path / "model.onnx")
    X = pd.DataFrame(np.ones((2, model.n_features_in_)), columns=model.inputs_.names)
    X.iloc[1, 0] = np.nan
    codes = run_file(tmp_path / "model.onnx", X)["codes"]
    assert codes[:1] == pytest.approx(model.transform(X[:1])) and np.isnan(codes[1]).all()


def test_mismatched_export_is_not_written(houses, tmp_path, monkeypatch):
    model = ef.AutoRegressor(**QUICK | {"max_trials": 1}).fit(*houses)
    monkeypatch.setattr(
        MedianImputer, "export", lambda self, X: X.take(self.column_indices, axis=1)
    )
    with pytest.raises(ef.EvofitError, match="differs from the model's"):
        model.to_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_handles_a_constant_model_and_an_input_named_like_an_output(tmp_path):
    X = pd.DataFrame({"prediction": np.arange(30) / 7})
    ef.AutoRegressor(**QUICK).fit(X, np.full(30, 4.0)).to_onnx(tmp_path / "model.onnx")
    exported = run_file(tmp_path / "model.onnx", X.add_suffix("_"))
    assert exported["prediction"] == pytest.approx(np.full(30, 4))


def test_export_error_names_the_component(houses, tmp_path):
    X, price = houses
    model = ef.AutoRegressor(**QUICK | {"learners": [Ridge()], "max_trials": 1}).fit(X, price)
    with pytest.raises(
        ef.EvofitError, match=r"learner 'Ridge' cannot be exported.*exportable=True"
    ):
        model.to_onnx(tmp_path / "model.onnx")
    model = ef.load(FIXTURES / "format-1/automl")
    with pytest.raises(ef.EvofitError, match="free text in column 'note' cannot be exported"):
        model.to_onnx(tmp_path / "model.onnx")
    with pytest.raises(ef.EvofitError, match="learner 'Ridge' cannot be exported"):
        ef.AutoRegressor(learners=[Ridge()], exportable=True).fit(X, price)


def test_exportable_fit_drops_text_and_treats_a_multiword_category_as_plain(houses, tmp_path):
    (X, price), rng, path = houses, np.random.default_rng(0), tmp_path / "model.onnx"
    words = ["sunny", "quiet", "large", "garden", "old", "roof", "view", "near", "park", "new"]
    X = X.assign(agent=[f"{words[i % 10]} {words[i % 4]}{words[i % 7]}" for i in X.index % 40])
    price = price + 30 * (X.index % 10)
    model = ef.AutoRegressor(**QUICK | {"learners": ["linear"], "max_trials": 1}).fit(X, price)
    with pytest.raises(ef.EvofitError, match="text features of column 'agent'"):
        model.to_onnx(path)
    X = X.assign(note=[" ".join(rng.choice(words, 9)) for _ in X.index])
    with pytest.warns(UserWarning, match="leaves out 'note'"):
        model.set_params(exportable=True, learners=None).fit(X, price).to_onnx(path)
    assert model.columns_["type"].tolist()[-2:] == ["category", "dropped"]
    assert is_close(run_file(path, X)["prediction"], model.predict(X))
    with pytest.raises(ef.EvofitError, match="free text in column 'note' cannot be exported"):
        model.fit(X[["note"]], price)


def test_single_row_predictions_from_threads_match_the_batch(houses, new_houses):
    X, price = houses
    model = ef.AutoRegressor(**QUICK).fit(X, price)
    X = new_houses[:40].assign(area=lambda x: x["area"].mask(x.index % 9 == 1, np.inf))
    X = X.assign(
        rooms=X["rooms"].astype("Int64").mask(X.index % 5 == 2), city=X["city"].str.upper()
    )
    with ThreadPoolExecutor(8) as pool:
        single_rows = list(pool.map(model.predict, (X[i : i + 1] for i in range(len(X)))))
    assert np.concatenate(single_rows) == pytest.approx(model.predict(X), rel=1e-5)


def test_date_column_encodes_single_rows_like_the_batch():
    cells = ["2024-02-29", "2024-03-01 07:05", "1969-12-31T23:59:59.25", "2023-02-29", ""]
    cells += ["2024-03-01T07:05:09Z", "2024-03-01 07:05-03:30", "2024-03-01T23:00:00+09:00"]
    for zone in (None, "Europe/Oslo"):
        column, frame = (
            DateColumn("when", time_zone=zone, resolution="us", allows_unparsed=True),
            pd.Series(cells),
        )
        single_rows = [column.encode(frame[i : i + 1], ParseOptions()) for i in range(len(cells))]
        np.testing.assert_array_equal(np.vstack(single_rows), column.encode(frame, ParseOptions()))
