"""Related tables through the estimators and the command."""

import json
import runpy
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.base import clone

import evofit as ef
from evofit.relational.search import AggregateSearch

QUICK = {"max_trials": 1, "learners": ["linear"], "cv": 2, "random_state": 0, "verbose": 0}
TRUE_FORMULA = "sum of orders.total in the 30 days before the cutoff, where status is returned"


@pytest.fixture(scope="module")
def model(shop, tmp_path_factory):
    X, y, tables, relations = shop
    run_directory = tmp_path_factory.mktemp("run")
    model = ef.AutoRegressor(
        time_column="cutoff", relations=relations, run_dir=run_directory, n_jobs=1, **QUICK
    )
    return model.fit(X[:800], y[:800], tables=tables)


@pytest.mark.filterwarnings("ignore:The values of")
def test_search_finds_the_true_aggregate(shop, model):
    X, y, tables, _ = shop
    assert TRUE_FORMULA in set(model.features_["formula"])
    assert model.evaluate(X[800:], y[800:], tables=tables)["rmse"] < 0.15 * y.std()
    assert model.reasons(X[800:820], 1, tables=tables)["reason_1"].str.contains(TRUE_FORMULA).any()
    assert list(model.feature_names_in_) == list(X) and model.summary_["splits"] == "time"


def test_every_method_takes_tables_or_their_columns(shop, model):
    X, y, tables, _ = shop
    rows = X[800:830].set_axis([7] * 30)
    columns = model.transform_relations(rows, tables=tables)
    assert columns.index.equals(rows.index) and "stores.area" in columns
    joined, predicted = pd.concat([rows, columns], axis=1), model.predict(rows, tables=tables)
    assert np.array_equal(model.predict(joined), predicted)
    assert model.predict(rows.iloc[3].to_dict(), tables=tables) == pytest.approx(predicted[3], 1e-4)
    low, high = model.predict_interval(rows, tables=tables).T
    assert ((low < y[800:830]) & (y[800:830] < high)).mean() > 0.7
    explained = model.explain(rows[:3], background=X[:5], tables=tables)
    assert explained.sum(axis=1).tolist() == pytest.approx(predicted[:3], abs=0.01)
    assert model.importances(rows, tables=tables).index[0] == TRUE_FORMULA
    with pytest.raises(ef.EvofitError, match=r"related tables \['orders', 'stores', 'lines'\]"):
        model.predict(rows)


def test_saved_model_predicts_the_same_and_stores_no_related_rows(shop, model):
    X, _, tables, relations = shop
    loaded = ef.load(model.run_dir)
    assert np.array_equal(loaded.predict(X, tables=tables), model.predict(X, tables=tables))
    assert {x.table for x in clone(loaded).relations} == {x.table for x in relations}
    with zipfile.ZipFile(model.run_dir / "model.evofit") as archive:
        stored = json.dumps(model.records_.settings["relations"])
        assert len(stored) < 10_000 and len(archive.namelist()) < 100


def test_resumed_run_keeps_its_aggregates(shop, model, tmp_path, monkeypatch):
    X, y, tables, _ = shop
    resumed = clone(model).set_params(run_dir=shutil.copytree(model.run_dir, tmp_path / "run"))
    monkeypatch.setattr(AggregateSearch, "__init__", None)
    orders = tables["orders"]
    later = orders[:50].assign(ordered_at=pd.Timestamp("2030-01-01"), order_id=-1, total=1e6)
    resumed.fit(X[:800], y[:800], tables=tables | {"orders": pd.concat([orders, later])})
    assert np.array_equal(resumed.predict(X, tables=tables), model.predict(X, tables=tables))
    changed = orders.assign(ordered_at=orders["ordered_at"] - pd.Timedelta(days=1))
    with pytest.raises(ef.EvofitError, match="holds a different run"):
        resumed.fit(X[:800], y[:800], tables=tables | {"orders": changed})


def test_fit_ignores_later_events_and_the_search_ignores_holdout_labels(shop, model, monkeypatch):
    X, y, tables, _ = shop
    orders, searches = tables["orders"].copy(), []
    orders.loc[orders["ordered_at"] >= X["cutoff"][799], ["total", "status"]] = -1e9, "lost"
    initialize = AggregateSearch.__init__

    def corrupt_holdout(self, data, *arguments):
        searches.append(data.plan.holdout_mask.sum())
        targets = np.where(data.plan.holdout_mask[:, None], np.nan, data.targets)
        initialize(self, data._replace(targets=targets), *arguments)

    monkeypatch.setattr(AggregateSearch, "__init__", corrupt_holdout)
    other = clone(model).set_params(run_dir=None)
    other.fit(X[:800], y[:800], tables=tables | {"orders": orders})
    assert searches == [model.summary_["audit"]["rows"]] and other.features_.equals(model.features_)
    assert np.array_equal(other.predict(X, tables=tables), model.predict(X, tables=tables))


def test_onnx_takes_the_aggregates_as_inputs(shop, model, tmp_path):
    X, _, tables, _ = shop
    model.to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    rows = X[800:].join(model.transform_relations(X[800:], tables=tables))
    rows["cutoff"] = rows["cutoff"].astype("datetime64[s]").astype(int)
    inputs = {
        x.name: rows[x.name].to_numpy(object if "string" in x.type else float)
        for x in session.get_inputs()
    }
    expected = model.predict(X[800:], tables=tables)
    assert session.run(["prediction"], inputs)[0] == pytest.approx(expected, abs=0.01)


def test_predict_warns_about_a_stale_or_unrelated_table(shop, model):
    X, _, tables, _ = shop
    orders = tables["orders"]
    stale = orders[orders["ordered_at"] < "2024-09-01"]
    with pytest.warns(UserWarning, match=r"'orders' ends 106.* days before the last cutoff"):
        model.predict(X[800:], tables=tables | {"orders": stale})
    with pytest.warns(UserWarning, match="Only 0.0% of the keys occur in table 'orders'"):
        model.predict(X[800:], tables=tables | {"orders": orders.assign(customer_id=-5)})


def test_common_cutoff_gives_random_splits_for_several_targets(shop, tmp_path):
    X, y, tables, relations = shop
    X = X[:400].assign(cutoff=X["cutoff"][0], customer_id=X["customer_id"][:200].tolist() * 2)
    Y = pd.DataFrame({"a": y[:200].tolist() * 2, "b": np.arange(400) % 7})
    model = ef.AutoRegressor(time_column="cutoff", relations=relations, n_jobs=1, **QUICK)
    model.fit(X, Y, groups=X["customer_id"], tables=tables).save(tmp_path / "model")
    single = ef.load(tmp_path / "model").named_estimators_["a"]
    assert single.summary_["splits"] == "groups" and len(single.features_)
    assert single.predict(X, tables=tables) == pytest.approx(model.predict(X, tables=tables)[:, 0])
    assert single.score(X, Y["a"], tables=tables) > 0.5


def test_random_target_accepts_few_aggregates(shop):
    X, _, tables, relations = shop
    model = ef.AutoClassifier(time_column="cutoff", relations=relations, n_jobs=1, **QUICK)
    model.fit(X, np.random.default_rng(0).integers(3, size=len(X)), tables=tables)
    assert len(model.features_) <= 3 and model.score_ < 1.02 * np.log(3)


@pytest.mark.parametrize("effect", [0, 30])
def test_key_is_dropped_unless_it_has_an_effect_of_its_own(shop, effect):
    X, y, tables, relations = shop
    y = y + effect * np.random.default_rng(1).normal(size=200)[X["customer_id"]]
    options = QUICK | {"breed_features": False, "n_jobs": 1}
    model = ef.AutoRegressor(time_column="cutoff", relations=relations[:1], **options)
    types = model.fit(X, y, tables=tables).columns_.set_index("column")["type"]
    assert (types["customer_id"] == "dropped") == (not effect) and model.features_.empty


@pytest.mark.filterwarnings("ignore:The values of")
def test_example_predicts_churn():
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "churn.py"))
    assert names["auc"] > 0.9
