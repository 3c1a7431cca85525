"""Adding or removing other rows must not change what a fold learns or predicts."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import evofit as ef
from evofit.automl.genome import make_default_config
from evofit.automl.jobs import FoldJob
from evofit.features.expressions import deserialize_expressions
from evofit.learners import get_builtin_learners
from evofit.model_selection.validation import Split

TRAIN, VALID = np.arange(400), np.arange(460, 500)
KEY = ("by", 0)
EXPRESSIONS = deserialize_expressions(
    [("count", KEY), ("mean", 1, KEY), ("distinct", 2, KEY), ("target", KEY, 0)]
)


def make_purchases(row_count, seed):
    """Many customers occur once or twice, so other rows decide which of them the encoder knows."""
    rng = np.random.default_rng(seed)
    customers = rng.integers(300, size=row_count)
    X = pd.DataFrame({"customer": [f"C{code:04d}" for code in customers]})
    X = X.assign(amount=rng.normal(size=row_count), shop=rng.choice(list("abcde"), row_count))
    return X.assign(y=X["amount"] + customers % 3 + rng.normal(size=row_count))


def predict_fold(make_worker_data, table, valid, cv, learner, categories, features):
    dataset = make_worker_data(table.drop(columns="y"), table["y"], cv=cv)
    config = make_default_config(get_builtin_learners()[learner], dataset.shape)
    params = config.params | {"prep.categories": categories}
    split = Split(TRAIN, valid, np.zeros(len(valid), int))
    job = FoldJob(replace(config, params=params, features=features), split, 1.0, fixed_step=1)
    return dataset.objective.decode(dataset(job).out_of_fold[:, 0])


@pytest.mark.parametrize("change", ["add later", "remove earlier", "replace earlier"])
@pytest.mark.parametrize(("learner", "categories"), [("linear", "both"), ("knn", "onehot")])
def test_temporal_fold_ignores_other_validation_and_later_rows(
    change, learner, categories, make_worker_data
):
    table, other = make_purchases(500, 0), make_purchases(300, 1)
    changed, valid = {
        "add later": (pd.concat([table, other]), VALID),
        "remove earlier": (pd.concat([table[:400], table[460:]]), VALID - 60),
        "replace earlier": (pd.concat([table[:400], other[:60], table[460:]]), VALID),
    }[change]
    expected, actual = (
        predict_fold(make_worker_data, rows, indices, "time", learner, categories, EXPRESSIONS)
        for rows, indices in ((table, VALID), (changed, valid))
    )
    assert actual == pytest.approx(expected, abs=1e-3) and expected.std() > 0.3


@pytest.mark.parametrize("categories", ["onehot", "target", "both"])
def test_random_fold_ignores_the_levels_of_other_validation_rows(categories, make_worker_data):
    table = make_purchases(500, 0)
    changed = pd.concat([table[:400], make_purchases(60, 1), table[460:]])
    expected, actual = (
        predict_fold(make_worker_data, rows, VALID, 3, "linear", categories, ())
        for rows in (table, changed)
    )
    assert actual == pytest.approx(expected, abs=1e-3) and expected.std() > 0.3


def make_visits(prefix, seed):
    """The label marks a customer's last visit, which geometric visit counts make unpredictable."""
    rng = np.random.default_rng(seed)
    customers = np.repeat(np.arange(1500), rng.geometric(0.55, 1500))
    X = pd.DataFrame({"customer": [f"{prefix}{code:05d}" for code in customers]})
    return X.assign(amount=rng.normal(size=len(X))), np.append(np.diff(customers), 1)


def test_group_score_does_not_reveal_which_levels_recur():
    (X, y), (X_new, y_new) = make_visits("C", 0), make_visits("N", 1)
    options = {"max_trials": 1, "learners": ["lightgbm"], "cv": 3, "n_jobs": 1, "verbose": 0}
    model = ef.AutoClassifier(metric="auc", column_types={"customer": "category"}, **options)
    model.set_params(random_state=0).fit(X, y, groups=X["customer"])
    assert model.score_ == pytest.approx(0.5, abs=0.08)
    assert roc_auc_score(y_new, model.predict_proba(X_new)[:, 1]) == pytest.approx(0.5, abs=0.05)
