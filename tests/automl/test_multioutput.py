import shutil
import signal

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import KFold

import evofit as ef
from evofit import report
from evofit.automl.multioutput.dataset import MultiOutputDataset
from evofit.automl.multioutput.joint import JOINT_FORMS
from evofit.automl.multioutput.shared_candidates import SharedCandidate
from evofit.automl.multioutput.trainer import compute_target_time_limit
from evofit.automl.multioutput.workers import SharedWorkers
from evofit.automl.trainer import AutoMLTrainer
from evofit.automl.worker_dataset import WorkerDataset
from evofit.cli import main
from evofit.ensemble.bagging import make_fold_predictor
from evofit.learners import get_builtin_learners
from evofit.model_selection.sampling import SamplingPlan
from evofit.objectives.links import apply_temperature
from evofit.parallel import Pool
from evofit.tables.encoder import TableEncoder

FAST_OPTIONS = {"max_trials": 2, "cv": 3, "n_jobs": 1, "random_state": 0, "verbose": 0}
FAST_OPTIONS["learners"] = ["linear", "kernel"]


def make_table(n=200):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=n), "b": rng.normal(size=n)})
    X["kind"] = rng.choice(["x", "y", "z"], n)
    noise = rng.normal(0, 0.1, (n, 2))
    Y = {"heat": 50 + 5 * (X.a + noise[:, 0]), "cool": np.exp(X.b / 2 + noise[:, 1])}
    return X, pd.DataFrame(Y)


def make_labels(Y):
    grade = pd.qcut(Y.cool, 3, ["low", "mid", "top"]).astype(object)
    return pd.DataFrame({"hot": (Y.heat > 50).astype(int), "grade": grade})


def make_regressor(**options):
    return ef.AutoRegressor(**FAST_OPTIONS | options)


@pytest.fixture
def contexts(monkeypatch):
    """The `FitContext` of each target."""
    train, seen = AutoMLTrainer.train_model, []
    monkeypatch.setattr(AutoMLTrainer, "train_model", lambda x: seen.append(x.context) or train(x))
    return seen


def test_regressor_predicts_each_target_in_its_units_and_survives_saving(tmp_path, monkeypatch):
    X, Y = make_table()
    model = make_regressor().fit(X[:150], Y[:150])
    predicted = model.predict(X[150:])
    assert (r2_score(Y[150:], predicted, multioutput="raw_values") > 0.85).all()
    assert model.score(X[150:], Y[150:][["cool", "heat"]]) == r2_score(Y[150:], predicted)
    assert np.array_equal(model.named_estimators_["cool"].predict(X[150:]), predicted[:, 1])
    assert model.score_ == pytest.approx(np.mean([each.score_ for each in model.estimators_]))
    assert model.importances(X).idxmax().to_dict() == {"heat": "a", "cool": "b"}

    model.save(tmp_path / "both")
    loaded, encoded, transform = ef.load(tmp_path / "both"), [], TableEncoder.transform
    monkeypatch.setattr(TableEncoder, "transform", lambda *a: encoded.append(1) or transform(*a))
    assert np.array_equal(loaded.predict(X[150:]), predicted)
    assert len(encoded) == 1
    assert loaded.scores_.equals(model.scores_)
    monkeypatch.undo()
    assert model.fit(X, Y.heat).predict(X).shape == (200,)
    assert not hasattr(model, "scores_")


def test_classifier_keeps_label_types_and_ignores_missing_labels():
    X, Y = make_table()
    Y = make_labels(Y)
    masked = Y.assign(grade=Y.grade.mask(np.arange(200) % 3 == 0))
    model = ef.AutoClassifier(**FAST_OPTIONS).fit(X, masked)
    assert [list(classes) for classes in model.classes_] == [[0, 1], ["low", "mid", "top"]]
    assert model.scores_.rows.tolist() == [200, 133]
    probabilities, predicted = model.predict_proba(X), model.predict(X)
    assert [each.shape for each in probabilities] == [(200, 2), (200, 3)]
    assert np.array_equal(model.decide(probabilities), predicted)
    assert accuracy_score(Y.hot, predicted[:, 0].astype(int)) > 0.9
    is_correct = (predicted == Y.to_numpy()) | masked.isna().to_numpy()
    assert 0.75 < model.score(X, masked) == is_correct.all(axis=1).mean()


@pytest.mark.parametrize("metric", ["rmse", "poisson", "log_loss"])
def test_extracted_candidate_reproduces_its_out_of_fold_predictions(metric, contexts, monkeypatch):
    """Targets have missing values, so that a target's rows are not the joint model's."""
    X, Y = make_table(120)
    Y = (make_labels(Y) if metric == "log_loss" else Y).mask(np.eye(4, 2, dtype=bool).repeat(30, 0))
    monkeypatch.setattr("evofit.automl.multioutput.joint._MIN_PRINCIPAL_FRACTION", 0)
    lighter = {"trees": 10, "epochs": 10, "width": 16, "optimizer": "adam"}
    for name in JOINT_FORMS:
        get_portfolio = get_builtin_learners()[name].get_portfolio

        def get_first_config(shape, get_portfolio=get_portfolio):
            one = get_portfolio(shape)[0]
            one.params |= {gene: lighter[gene] for gene in lighter.keys() & one.params.keys()}
            return [one]

        monkeypatch.setattr(get_builtin_learners()[name], "get_portfolio", get_first_config)
    estimator_type = ef.AutoClassifier if metric == "log_loss" else ef.AutoRegressor
    options = {"learners": list(JOINT_FORMS), "max_trials": 7, "cv": 2, "metric": metric}
    monkeypatch.setattr(AutoMLTrainer, "_search_stacks", lambda *_: "trial budget")
    estimator_type(**FAST_OPTIONS | options).fit(X, Y)
    for context in contexts:
        candidates = context.cache.list_completed()
        assert {candidate.config.learner for candidate in candidates} == set(JOINT_FORMS)
        valid = context.prepared.plan.make_split(1)
        # A network's other rows are predicted by the step that is best on the other half.
        rows = valid.valid[valid.roles == 2]
        for candidate in candidates:
            predict = make_fold_predictor(
                get_builtin_learners()[candidate.config.learner], candidate.models[1]
            )
            predicted = apply_temperature(
                predict(context.worker_dataset.rows[rows]), candidate.inverse_temperature
            )
            assert predicted == pytest.approx(candidate.out_of_fold[rows], abs=2e-4)


def test_shared_folds_keep_groups_whole(contexts):
    X, Y = make_table()
    groups, weights = np.arange(200) // 5, np.where(np.arange(200) < 10, 0, 1 + X.a.abs())
    Y.loc[::4, "cool"] = np.nan
    make_regressor(max_trials=1).fit(X, Y, sample_weight=weights, groups=groups)
    for fold in range(3):
        heat, cool = (
            [context.prepared.rows[x] for x in context.prepared.plan.get_fold_indices(fold)]
            for context in contexts
        )
        assert not set(groups[heat[0]]) & set(groups[heat[1]])
        assert set(cool[1]) == {row for row in heat[1] if row % 4}
    assert min(context.prepared.rows.min() for context in contexts) == 10


def test_drift_in_one_target_makes_all_splits_temporal_with_a_shared_refit(contexts):
    X, Y = make_table(300)
    X["day"] = pd.date_range("2024-01-01", periods=300)
    Y["cool"] += np.arange(300) / 30
    model = make_regressor(cv=None).fit(X, Y)
    assert [each.summary_["splits"] for each in model.estimators_] == ["time", "time"]
    shared = [m for m in contexts[0].cache.list_completed() if m.config.params.get("shared")]
    states = [
        model["learner"] for m in shared if m.config.learner == "kernel" for model in m.models
    ]
    assert {len(state["points"]) for state in states} == {300}


def test_target_with_an_empty_shared_fold_gets_its_own_folds():
    X, Y = make_table()
    Y.loc[100:, "cool"] = np.nan
    model = make_regressor(cv="time").fit(X, Y)
    assert model.scores_.rows.tolist() == [200, 100]
    assert r2_score(make_table()[1].cool[100:], model.predict(X[100:])[:, 1]) > 0.7


def test_splitter_is_called_once_with_all_targets():
    X, Y = make_table()
    shapes = []

    class Splitter:
        def split(self, X, y, groups):
            shapes.append(y.shape)
            return KFold(2).split(X)

    make_regressor(cv=Splitter(), max_trials=1).fit(X, Y)
    assert shapes == [(200, 2)]


def test_resume_repeats_no_job(tmp_path, monkeypatch):
    X, Y = make_table()
    original = make_regressor(run_dir=tmp_path).fit(X, Y)
    assert np.array_equal(
        ef.load(tmp_path / "targets/2-cool").predict(X), original.predict(X)[:, 1]
    )
    shutil.rmtree(tmp_path / "targets/2-cool")  # as if it had been killed before that target
    fitted, call = [], WorkerDataset.__call__
    monkeypatch.setattr(
        WorkerDataset, "__call__", lambda p, job: fitted.append(p.y.ndim) or call(p, job)
    )
    assert np.array_equal(
        make_regressor(run_dir=tmp_path).fit(X, Y).predict(X), original.predict(X)
    )
    assert fitted == [1] * 6
    for other in (Y.assign(cool=Y.cool**3), Y[["cool", "heat"]], Y.heat):
        with pytest.raises(ef.EvofitError, match="holds a different run"):
            make_regressor(run_dir=tmp_path).fit(X, other)


def test_interrupt_in_one_target_still_gives_a_model_for_each(monkeypatch):
    X, Y = make_table()
    extract = SharedCandidate.extract_candidate

    def extract_and_interrupt(*args):
        monkeypatch.setattr(SharedCandidate, "extract_candidate", extract)
        signal.raise_signal(signal.SIGINT)
        return extract(*args)

    monkeypatch.setattr(SharedCandidate, "extract_candidate", extract_and_interrupt)
    with pytest.warns(UserWarning, match="Interrupted"):
        model = make_regressor().fit(X, Y)
    assert model.scores_.trials.tolist() == [0, 0]
    assert model.score(X, Y) > 0.8


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda Y: Y.assign(cool=np.nan), {}, "Target 'cool': The target is empty"),
        (lambda Y: Y.assign(cool=-Y.cool), {"metric": "poisson"}, "Target 'cool': .* negative"),
        (lambda Y: Y.set_axis(["t", "t"], axis=1), {}, "2 are named 't'"),
        (lambda Y: Y[:50], {}, "one value for each of the 200 rows"),
    ],
)
def test_invalid_target_is_named_before_any_is_fitted(change, options, message, monkeypatch):
    X, Y = make_table()
    monkeypatch.setattr(SharedWorkers, "select_target", None)
    with pytest.raises(ef.EvofitError, match=message):
        make_regressor(**options).fit(X, change(Y))


def test_target_time_limit_is_max_min_fair():
    assert compute_target_time_limit([0, 0, 0], 6) == 2
    assert compute_target_time_limit([5, 0, 1], 3) == 2
    assert compute_target_time_limit([5, 0, 1], 12) == 6


def test_shared_workers_restart_to_kill_a_stale_job(monkeypatch):
    class HangingPool(Pool):
        def submit_task(self, key, argument):
            self.running_count += 1

        def collect_results(self):
            return []

        def close(self):
            self.running_count = 0

    clock = iter([1, 2, 3, 10])
    monkeypatch.setattr("evofit.automl.multioutput.workers.monotonic", lambda: next(clock))
    workers = SharedWorkers(HangingPool)
    workers.select_target(0).submit_task("job", None)
    assert [workers.select_target(number).running_count for number in (1, 2, 3)] == [1, 1, 0]


def test_intervals_explanations_and_scores_are_per_target():
    X, Y = make_table()
    model = make_regressor(max_trials=1).fit(X, Y)
    new = X[:4].set_axis([7, 7, 8, 9])
    cool = model.named_estimators_["cool"]
    assert np.array_equal(model.predict_interval(new, 0.8)[:, 1], cool.predict_interval(new, 0.8))
    assert model.explain(new)["cool"].equals(cool.explain(new))
    assert model.reasons(new, 1)["heat"].reason_1.str.contains("a").all()
    with pytest.warns(UserWarning, match="'a' have shifted") as caught:
        scores = model.evaluate(X.assign(a=X.a + 3), Y[["cool", "heat"]])
    assert len(caught) == 1
    with pytest.raises(ef.EvofitError, match="named_estimators_"):
        report.plot_residuals(model)
    assert scores["heat"].rmse > 10 > 1 > scores["cool"].rmse


def test_threshold_is_set_for_all_targets_or_for_each():
    X, Y = make_table()
    Y = make_labels(Y).assign(warm=Y.heat > 45)
    model = ef.AutoClassifier(**FAST_OPTIONS | {"max_trials": 1}).fit(X, Y)
    assert model.set_threshold(false_negative_cost=3).threshold_ == [0.25, None, 0.25]
    model.threshold_ = [0.9, None, 0.5]
    assert np.array_equal(model.predict(X)[:, 0], model.predict_proba(X)[0][:, 1] > 0.9)
    with pytest.raises(ef.EvofitError, match="one for each of the 3 targets"):
        model.set_threshold([0.1, 0.2])


def test_commands_accept_regression_and_classification_targets_together(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    X, Y = make_table()
    truth = X.assign(heat=Y.heat.mask(X.index < 20), **{"<hot>": np.where(X.b > 0, "yes", "no")})
    truth.to_csv("t.csv", index=False)
    fit = "fit t.csv --target heat --target <hot> --max-trials 1 --cv 2 --jobs 1 --learners linear"
    main(fit.split())
    assert "regression for 'heat'; binary classification for '<hot>'" in capsys.readouterr().out
    assert "&lt;hot&gt;" in (tmp_path / "run/report.html").read_text(encoding="utf-8")

    main(["predict", "run", "t.csv", "--out", "p.csv", "--proba", "--interval", "0.9"])
    predicted = pd.read_csv("p.csv")
    assert predicted.columns.tolist() == [
        *("heat_prediction", "heat_lower", "heat_upper"),
        *("<hot>_prediction", "<hot>_probability_no", "<hot>_probability_yes"),
    ]
    assert r2_score(Y.heat, predicted.heat_prediction) > 0.95
    assert accuracy_score(truth["<hot>"], predicted["<hot>_prediction"]) > 0.95

    main(["evaluate", "run", "t.csv", "--out", "e.csv"])
    first = pd.read_csv("e.csv").groupby("target", sort=False).metric.first()
    assert first.to_dict() == {"heat": "rmse", "<hot>": "log_loss"}


def test_generated_features_are_suggested_to_the_next_target(contexts):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"start": rng.uniform(0, 100, 600)})
    X["end"] = X.start + rng.uniform(0, 3, 600)
    Y = pd.DataFrame({"cost": X.end - X.start, "wear": (X.end - X.start) ** 2})
    model = make_regressor(learners=["lightgbm"], cv=2).fit(X, Y)
    assert set(model.features_.target) == {"cost", "wear"}
    assert set(contexts[1].feature_search.suggested_features) == set(
        contexts[0].feature_search.features
    )


def test_shared_candidates_encode_text_alike_in_fit_and_predict(monkeypatch):
    rng = np.random.default_rng(0)
    words = rng.choice(["red", "tall", "old", "wet", "loud", "slow", "dim", "raw"], (200, 6))
    X = pd.DataFrame({"note": [" ".join(row) for row in words], "size": rng.normal(size=200)})
    Y = pd.DataFrame({word: (words == word).any(axis=1) + 0.0 for word in ("red", "wet")})
    monkeypatch.setattr(AutoMLTrainer, "_search_stacks", lambda *_: "trial budget")
    model = make_regressor(column_types={"note": "text"}).fit(X[:150], Y[:150])
    assert model.score(X[150:], Y[150:]) > 0.9


def test_resume_with_more_rows_restarts_every_target(tmp_path, monkeypatch):
    X, Y = make_table()
    for rows in (100, 200):
        monkeypatch.setattr(
            MultiOutputDataset, "plan_sampling", lambda *_, rows=rows: SamplingPlan(rows, 3, 3)
        )
        monkeypatch.setattr("evofit.automl.multioutput.dataset._MIN_SAMPLED_ROWS", 50)
        model = make_regressor(run_dir=tmp_path).fit(X, Y)
        assert model.scores_.rows.tolist() == [rows, rows]
    assert np.array_equal(model.predict(X), make_regressor().fit(X, Y).predict(X))


def test_targets_without_time_for_a_search_use_the_shared_candidates(monkeypatch):
    monkeypatch.setattr("evofit.automl.time_allocation._MIN_SEARCH_SECONDS", 1e6)
    X, Y = make_table()
    model = make_regressor(max_trials=None, time_budget=20).fit(X, Y)
    assert model.scores_.trials.tolist() == [0, 0] and model.score(X, Y) > 0.9
    low, high = model.named_estimators_["heat"].predict_interval(X).T
    assert 0.8 < Y.heat.between(low, high).mean() < 1
    assert model.estimators_[1].shifted_columns(X.assign(a=X.a + 5))["column"].tolist() == ["a"]
