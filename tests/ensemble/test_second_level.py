import numpy as np
import onnxruntime
import pytest
from sklearn.datasets import make_classification

import evofit as ef
from evofit.ensemble.meta_learner import OutOfFoldData, fit_stack
from evofit.ensemble.second_level import fit_second_level
from evofit.objectives.links import softmax
from evofit.objectives.losses import Classification


def test_second_level_corrects_a_class_that_is_overconfident():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (6000, 3))
    logits -= logits.mean(axis=1, keepdims=True)
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    member = softmax(logits * [2.5, 1, 0.5] + [0, 1, 0])
    data = OutOfFoldData(Classification(np.arange(3)), member[None], y, np.ones(len(y)))
    train, test = data.select_rows(np.arange(3000)), data.select_rows(np.arange(3000, 6000))
    stack, best_loss = fit_stack(train), test.compute_loss(softmax(logits[3000:]))
    assert test.compute_loss(stack(test.predictions)) > 1.05 * best_loss
    assert test.compute_loss(fit_second_level(stack, train)(test.predictions)) < 1.01 * best_loss


def test_second_level_survives_saving_and_export(tmp_path, monkeypatch):
    monkeypatch.setattr("evofit.automl.selection._MIN_RELATIVE_IMPROVEMENT", 1)  # the stack wins
    X, y = make_classification(400, 5, n_informative=3, n_classes=3, random_state=0)
    options = {"learners": ["linear", "knn"], "cv": 3, "n_jobs": 1, "random_state": 0, "verbose": 0}
    model = ef.AutoClassifier(max_trials=3, **options).fit(X, y)
    assert model.model_.meta_learner.class_matrix is not None
    model.save(tmp_path / "model.evofit")
    model.to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = {each.name: X[:, j] for j, each in enumerate(session.get_inputs())}
    assert session.run(["probabilities"], inputs)[0] == pytest.approx(
        model.predict_proba(X), abs=1e-4
    )
    assert np.array_equal(
        ef.load(tmp_path / "model.evofit").predict_proba(X), model.predict_proba(X)
    )
    assert model.refit(X, y).model_.meta_learner.class_matrix is not None
