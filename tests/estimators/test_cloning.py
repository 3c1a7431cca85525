import threading

import pytest
import sklearn
from sklearn.base import clone
from sklearn.linear_model import Ridge

import evofit as ef


@pytest.mark.parametrize("kind", ["automl", "search"])
def test_a_clone_shares_only_the_executor(kind):
    executor = threading.Lock()  # like a client, it cannot be copied
    if kind == "automl":
        model = ef.AutoRegressor(learners=["linear"], executor=executor)
    else:
        model = ef.SearchCV(Ridge(), {"alpha": ef.Float(0, 1)}, executor=executor)
    model.fitted_ = True
    copy = clone(model)
    assert copy.executor is executor and model.executor is executor
    assert not hasattr(copy, "fitted_")
    part = "learners" if kind == "automl" else "estimator"
    assert getattr(copy, part) is not getattr(model, part)


def test_a_clone_keeps_metadata_requests():
    with sklearn.config_context(enable_metadata_routing=True):
        model = ef.AutoRegressor(executor=threading.Lock()).set_fit_request(sample_weight="w")
        assert clone(model).get_metadata_routing().fit.requests["sample_weight"] == "w"
