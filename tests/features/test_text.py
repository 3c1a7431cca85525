"""Features of free text, and of categories with informative spelling."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.feature_extraction.text import CountVectorizer

import evofit as ef
from evofit.features.generator import IndexedMatrix
from evofit.features.text.embeddings import SentenceEmbedder
from evofit.features.text.generator import transform_text_fold
from evofit.features.text.ngrams import NgramVectorizer
from evofit.features.text.ridge import RidgeSolver

QUICK = {"max_trials": 2, "cv": 2, "random_state": 0, "verbose": 0}
RANKS = {"Trainee": 0, "Junior": 10, "Senior": 30, "Principal": 50, "Deputy": 60, "Chief": 90}
TRADES = ["Nurse", "Engineer", "Clerk", "Driver", "Analyst", "Inspector", "Librarian", "Welder"]


def make_staff(n=300):
    rng = np.random.default_rng(0)
    rank, trade = rng.choice(list(RANKS), n), rng.integers(len(TRADES), size=n)
    titles = [f"{a} {TRADES[b]}" for a, b in zip(rank, trade, strict=True)]
    pay = pd.Series(rank).map(RANKS) + 5 * trade + rng.normal(size=n)
    return pd.DataFrame({"title": titles, "age": rng.integers(20, 60, n)}), pay


def test_ngram_counts_match_scikit_learn():
    texts = ["The cat sat on the mat!", "the cat, the CAT", "A mat? sat on", "", "on the mat"]
    vectorizer, matrix = NgramVectorizer.fit(texts * 2)
    cleaned = [" ".join(text.replace(",", "").replace("!", " !").split()) for text in texts]
    cleaned = [text.replace("?", " ?") for text in cleaned]
    words = CountVectorizer(ngram_range=(1, 3), token_pattern=r"\S+").fit_transform(cleaned)
    characters = CountVectorizer(analyzer="char_wb", ngram_range=(3, 4)).fit_transform(cleaned)
    expected = (words > 0).sum(axis=1).A1 + (characters > 0).sum(axis=1).A1
    assert np.diff(matrix.indptr)[:5] == pytest.approx(expected, abs=1)  # hashes may collide
    assert vectorizer.transform(texts).toarray() == pytest.approx(matrix[:5].toarray(), abs=1e-6)


@pytest.mark.parametrize("precondition", [False, True])
def test_ridge_solver_matches_scikit_learn(precondition):
    rng = np.random.default_rng(0)
    words = sparse.random_array((20, 15), density=0.3, rng=rng, dtype=np.float32).tocsr()
    index, numbers = rng.integers(20, size=80), rng.normal(size=(80, 3)).astype(np.float32)
    y, weights = rng.normal(size=(80, 2)), rng.uniform(0.1, 2, (80, 2))
    ridge = RidgeSolver(
        [IndexedMatrix(words, index), IndexedMatrix(numbers, np.arange(80))], [0.7, 0.7], 2
    )
    for _ in range(3):
        ridge.solve(y, weights, 20, precondition)
    dense = np.hstack([words.toarray()[index], numbers])
    for k in range(2):
        exact = linear_model.Ridge(0.7, fit_intercept=False).fit(dense, y[:, k], weights[:, k])
        assert np.vstack(ridge.coefficients)[:, k] == pytest.approx(exact.coef_, abs=2e-3)


@pytest.mark.parametrize("options", [{}, {"cv": "time"}, {"groups": np.arange(300) % 15}])
def test_text_scores_use_only_visible_labels(options, make_worker_data):
    X, y = make_staff()
    X["title"] += " grade " + (X.index % 7).astype(str)  # too many levels for indicators
    dataset = make_worker_data(X, y, **options)
    train, valid = dataset.plan.get_fold_indices(dataset.plan.fold_count - 1)
    inner = dataset.plan.make_inner_folds(train)

    def compute_features(y):
        labels = replace(dataset, y=y).get_labels(train)
        return transform_text_fold(
            dataset.rows.text_matrices, dataset.text_projections, labels, valid
        )[0]

    in_fold, y = inner.fold_ids == 3, dataset.y.copy()
    y[train[~inner.visibility[3][inner.fold_ids]]] = y[valid] = 9
    before, after = compute_features(dataset.y), compute_features(y)
    assert before[in_fold] == pytest.approx(after[in_fold], abs=1e-3)
    assert np.corrcoef(before[-100:, -1], dataset.y[train[-100:]])[0, 1] > 0.9


def test_frequent_texts_get_no_expanding_scores(make_worker_data):
    dataset = make_worker_data(*make_staff(), cv="time")
    train, valid = dataset.plan.get_fold_indices(0)
    texts = dataset.rows.text_matrices, dataset.text_projections
    for features in transform_text_fold(*texts, dataset.get_labels(train), valid):
        assert features[:, 0].any() and not features[:, -1].any()


@pytest.mark.parametrize("learner", ["sparse_linear", "lightgbm"])
def test_text_features_generalize_to_typos_and_unseen_titles(learner, tmp_path):
    X, y = make_staff()
    known = X["title"] != "Chief Welder"
    model = ef.AutoRegressor(learners=[learner], **QUICK).fit(X[known], y[known])
    titles = ["Chief Welder", "Trainee Nurse", "Traineee Nures", "TRAINEE  nurse", None]
    new = pd.DataFrame({"title": titles, "age": 40})
    unseen, seen, typo, uppercase, missing = model.predict(new)
    assert unseen > 95 and seen < 10 and typo < 30 and 30 < missing < 85
    assert uppercase == pytest.approx(seen)
    model.save(tmp_path / "model")
    assert np.array_equal(ef.load(tmp_path / "model").predict(new), model.predict(new))
    assert model.explain(new).sum(axis=1).tolist() == pytest.approx(model.predict(new), 1e-3)


def test_ngrams_capture_word_order_and_unspaced_scripts():
    rng, filler = (
        np.random.default_rng(0),
        ["app", "game", "phone", "update", "screen", "music", "photo", "map"],
    )
    verdicts = ["not good but bad", "not bad but good", "とても良い"]
    y = rng.integers(3, size=240)
    reviews = [" ".join([*rng.choice(filler, 8), verdicts[k]]) for k in y]
    X = pd.DataFrame({"review": reviews})
    model = ef.AutoClassifier(learners=["sparse_linear"], **QUICK).fit(X, y)
    ends = ["is not good but bad", "is not bad but good", "これはとても良いです"]
    new = pd.DataFrame({"review": [f"the music app and the photo map {end}" for end in ends]})
    assert model.predict_proba(new).argmax(axis=1).tolist() == [0, 1, 2]


def test_text_model_generalizes_to_unseen_words(tmp_path, monkeypatch):
    from huggingface_hub import constants

    # The client overflows poll() on a slow connection if the environment's timeout is very large.
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, 10**6))
    name, rng = "Xenova/all-MiniLM-L6-v2", np.random.default_rng(0)
    nouns = [["dog", "cat", "horse", "cow", "sheep", "pig"], ["car", "bus", "van", "tram", "ship"]]
    y = rng.integers(2, size=80)
    colours = rng.choice(["red", "big", "old", "slow", "new", "dirty"], 80)
    X = pd.DataFrame(
        {"seen": [f"a {a} {rng.choice(nouns[k])}" for a, k in zip(colours, y, strict=True)]}
    )
    options = QUICK | {"learners": ["sparse_linear"], "column_types": {"seen": "text"}}
    ef.AutoClassifier(text_model=name, run_dir=tmp_path, **options).fit(X, y)
    model, new = (
        ef.load(tmp_path),
        pd.DataFrame({"seen": ["a goat", "a truck", "a rabbit", "a taxi"]}),
    )
    assert model.predict(new).tolist() == [0, 1, 0, 1]

    with monkeypatch.context() as patched:  # a resumed run has the embeddings already
        patched.setattr(SentenceEmbedder, "transform", None)
        ef.AutoClassifier(text_model=name, run_dir=tmp_path, **options).fit(X, y)
    with pytest.raises(ef.EvofitError, match="needs about"):
        ef.AutoClassifier(1e-3, text_model=name, **options).fit(X, y)
    other_probe = -SentenceEmbedder.from_model(name).probe
    monkeypatch.setattr("evofit.features.text.embeddings._embed_probe", lambda *_: other_probe)
    with pytest.raises(ef.EvofitError, match="differs from the one"):
        model.predict(new)


def test_unusable_text_model_is_rejected(houses, tmp_path):
    with pytest.raises(ef.EvofitError, match=r"lacks tokenizer\.json and model\.onnx"):
        ef.AutoRegressor(text_model=tmp_path, **QUICK).fit(*make_staff())
    with pytest.raises(ef.EvofitError, match="needs a text column"):
        ef.AutoRegressor(text_model=tmp_path, **QUICK).fit(*houses)


def test_text_example_routes_misspelled_tickets():
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "text.py"))
    assert names["accuracy"] > 0.9
    assert names["routed"]["team"].tolist() == ["billing", "delivery", "account"]


def test_explain_covers_a_category_that_only_the_sparse_learner_reads():
    X, y = make_staff()
    X["shift"] = np.where(X.index % 2, "night", "day")
    model = ef.AutoRegressor(learners=["sparse_linear"], **QUICK).fit(X, y + 40 * (X.index % 2))
    assert model.explain(X[:2])["shift"].tolist() == pytest.approx([-20, 20], abs=5)
