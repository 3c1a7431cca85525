import numpy as np
import pytest
from scipy import stats
from sklearn import config_context
from sklearn.callback import FitCallback, ScoringMonitor
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator

import evofit as ef

X, y = load_iris(return_X_y=True)


@pytest.mark.parametrize(("estimator", "name"), [(Ridge(), "alpha"), (LogisticRegression(), "C")])
@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_checks(estimator, name):
    check_estimator(
        ef.SearchCV(estimator, {name: [0.1, 1.0]}, cv=2, error_score="raise"), on_skip=None
    )


def test_full_grid_matches_grid_search_cv():
    grid = [
        {"kernel": ["rbf"], "C": [0.01, 1], "gamma": [0.1, 9]},
        {"kernel": ["linear"], "C": [0.02]},
    ]
    options = {
        "scoring": ["accuracy", "f1_macro"],
        "refit": "f1_macro",
        "cv": GroupKFold(3),
        "return_train_score": True,
    }
    extra = {"groups": np.arange(150) % 7, "sample_weight": np.linspace(0.5, 1.5, 150)}
    actual = ef.SearchCV(SVC(), grid, random_state=0, **options).fit(X, y, **extra)
    expected = GridSearchCV(SVC(), grid, **options).fit(X, y, **extra)
    assert actual.cv_results_.keys() == expected.cv_results_.keys()
    order = [
        actual.cv_results_["params"].index(params) for params in expected.cv_results_["params"]
    ]
    for key in expected.cv_results_:
        if not key.endswith("time") and key != "params":
            assert actual.cv_results_[key][order].tolist() == pytest.approx(
                expected.cv_results_[key].tolist()
            )
    assert actual.best_params_ == expected.best_params_
    assert actual.score(X, y) == expected.score(X, y)


def test_pipelines_and_scipy_distributions():
    pipeline = Pipeline([("scale", StandardScaler()), ("svc", SVC())])
    space = {
        "scale": [StandardScaler(), "passthrough"],
        "svc__C": stats.loguniform(1e-3, 100),
        "svc__gamma": stats.expon(scale=0.1),
        "svc__degree": stats.randint(2, 4),
        "svc__max_iter": stats.poisson(5000),
        "svc__coef0": stats.uniform(3, 2),
    }
    search = ef.SearchCV(pipeline, space, 15, cv=3, random_state=0).fit(X, y)
    assert search.best_score_ > 0.95 and not hasattr(space["scale"][0], "mean_")
    assert set(search.cv_results_["param_svc__degree"]) == {2, 3}
    assert all(3 <= value <= 5 for value in search.cv_results_["param_svc__coef0"])


def test_failures_rank_last_or_raise():
    with pytest.warns(FitFailedWarning):
        search = ef.SearchCV(Ridge(), {"alpha": [-1, 1]}, error_score=5).fit(X, y)
    assert search.best_params_ == {"alpha": 1}
    with pytest.raises(ValueError, match="alpha"):
        ef.SearchCV(Ridge(), {"alpha": [-1, 1]}, error_score="raise").fit(X, y)


def test_search_cv_resumes_and_rejects_changed_data(tmp_path):
    search = ef.SearchCV(Ridge(), {"alpha": ef.Float(0.1, 9)}, 3, run_dir=tmp_path)
    times = search.fit(X, y).cv_results_["mean_fit_time"]
    assert (
        search.set_params(n_trials=5).fit(X, y).cv_results_["mean_fit_time"][:3].tolist()
        == times.tolist()
    )
    with pytest.raises(ef.EvofitError, match="data was"):
        search.fit(X + 1, y)


def test_metadata_routing_reaches_workers():
    weights = np.random.default_rng(0).exponential(size=len(y)) ** 3
    options = {"cv": GroupKFold(3)}
    metadata = {"sample_weight": weights, "groups": np.arange(len(y)) % 7}
    with config_context(enable_metadata_routing=True):
        ridge = Ridge().set_fit_request(sample_weight=False).set_score_request(sample_weight=True)
        expected = GridSearchCV(ridge, {"alpha": [1.0]}, **options).fit(X, y, **metadata)
        actual = ef.SearchCV(ridge, {"alpha": [1.0]}, n_jobs=2, **options).fit(X, y, **metadata)
    assert actual.best_score_ == pytest.approx(expected.best_score_)
    assert actual.best_estimator_.coef_ == pytest.approx(expected.best_estimator_.coef_)


def test_a_scorer_may_return_a_dict():
    def scoring(estimator, X, y):
        return {"r2": estimator.score(X, y), "alpha": estimator.alpha}

    options = {"scoring": scoring, "refit": "alpha", "cv": 2}
    actual = ef.SearchCV(Ridge(), {"alpha": [1.0, 9.0]}, **options).fit(X, y)
    expected = GridSearchCV(Ridge(), {"alpha": [1.0, 9.0]}, **options).fit(X, y)
    assert actual.best_params_ == expected.best_params_ == {"alpha": 9.0}
    assert actual.score(X, y) == expected.score(X, y)


def test_resume_rejects_a_changed_distribution(tmp_path):
    def fit(mean):
        ef.SearchCV(Ridge(), {"alpha": stats.norm(mean)}, 1, cv=2, run_dir=tmp_path).fit(X, y)

    fit(10)
    with pytest.raises(ef.EvofitError, match="quartiles"):
        fit(20)


class TaskLogger(FitCallback):
    def __init__(self):
        self.events = []

    def setup(self, estimator, context):
        self.events.append("setup")

    def teardown(self, estimator, context):
        self.events.append("teardown")

    def on_fit_task_begin(self, estimator, context, *, X=None):
        self.events.append(("begin", context.task_name, context.task_id, np.shape(X)))

    def on_fit_task_end(self, estimator, context, *, X=None):
        self.events.append(("end", context.task_name, context.task_id, np.shape(X)))


def test_callbacks_receive_the_same_tasks_as_from_grid_search():
    actual, expected, grid = TaskLogger(), TaskLogger(), {"alpha": [1.0, 2.0, 3.0]}
    ef.SearchCV(Ridge(), grid, cv=2).set_callbacks(actual).fit(X, y)
    GridSearchCV(Ridge(), grid, cv=2).set_callbacks(expected).fit(X, y)
    assert actual.events == expected.events and len(actual.events) == 20


def test_an_estimators_callback_reports_from_worker_processes():
    monitor = ScoringMonitor(scoring_train="accuracy")
    estimator = LogisticRegression(solver="lbfgs", max_iter=2).set_callbacks(monitor)
    splits = GroupKFold(2).split(X, groups=np.arange(150) % 7)  # a generator
    with pytest.warns(ConvergenceWarning):
        ef.SearchCV(estimator, {"tol": [0.1, 0.01]}, cv=splits, n_jobs=2).fit(X, y)
    tasks = {tuple(row["task_id_path"][1:3]) for row in monitor.get_logs().train_scores}
    assert {(0, 0), (0, 1), (0, 2), (0, 3)} <= tasks
