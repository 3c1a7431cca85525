import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.utils.estimator_checks import check_estimator

import evofit as ef


@pytest.fixture
def sensors():
    """Six columns in very different units, driven by two latent factors."""
    rng = np.random.default_rng(0)
    signals = rng.uniform(-1, 1, (400, 2)) @ rng.normal(size=(2, 6))
    return pd.DataFrame(
        signals * [1, 1e4, 1e-4, 5, 1, 1] + [0, 1e6, 0, -50, 0, 0], columns=list("abcdef")
    )


def make_autoencoder(n_hidden=2, **options):
    return ef.Autoencoder(
        n_hidden, **{"generations": 300, "random_state": 0, "n_jobs": 1} | options
    )


def compute_unexplained_variance(model, X):
    return float((((model.inverse_transform(model.transform(X)) - X) ** 2).mean() / X.var()).max())


@pytest.mark.parametrize("optimizer", ["auto", "es"])
def test_estimator_passes_scikit_learn_checks(optimizer):
    check_estimator(make_autoencoder(generations=5, optimizer=optimizer), on_skip=None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "mae"},
        {"activation": "tanh"},
        {"activation": "relu", "n_hidden": 5},
        {"activation": "linear", "output_activation": "linear"},
        {"n_hidden": [0.7, 2]},
        {"optimizer": "ga"},
        {"optimizer": ef.ES(sigma=0.05)},
        {"loss": lambda X, R: np.abs(X - R) / [1, 1e4, 1e-4, 5, 1, 1]},
        {"loss": lambda X, R: (np.abs(X - R) / [1, 1e4, 1e-4, 5, 1, 1]).max(axis=1)},
        {"loss": lambda X, R: np.mean(((X - R) / [1, 1e4, 1e-4, 5, 1, 1]) ** 2)},
    ],
)
def test_inverse_transform_reconstructs_in_original_units(options, sensors):
    assert compute_unexplained_variance(make_autoencoder(**options).fit(sensors), sensors) < 0.15


def test_fit_minimizes_a_piecewise_constant_loss(sensors):
    X = ((sensors - sensors.min()) / np.ptp(sensors, axis=0)).to_numpy()
    model = make_autoencoder(loss=lambda X, R: np.abs(X - R) > 0.1).fit(X)
    assert -model.score(X) < 0.05 < 0.5 < (np.abs(X - X.mean(axis=0)) > 0.1).mean()


def test_step_units_give_a_useful_binary_code():
    X = load_digits().data / 16
    model = make_autoencoder(16, activation="step").fit(X)
    assert set(model.transform(X).ravel()) == {0, 1}
    assert -model.score(X) < 0.5 * X.var(axis=0).mean()


def test_fit_generalizes_from_a_small_table():
    X = np.random.default_rng(0).permutation(load_digits().data) / 16
    model = make_autoencoder(32, loss="mae", generations=None).fit(X[:100])
    assert np.array_equal(model.layers_[0].scale_inputs(X), X)
    assert -model.score(X[100:]) < 0.055
    assert model.history_["generation"].max() < 10_000


def test_anomalies_score_lowest(sensors):
    model = make_autoencoder().fit(sensors)
    sensors.loc[7, "c"] += 3 * sensors["c"].std()
    assert model.score_samples(sensors).argmin() == 7


@pytest.mark.parametrize("optimizer", ["auto", "ga", "es"])
def test_threads_do_not_change_the_result(optimizer, sensors):
    def fit_genome(n_jobs):
        return (
            make_autoencoder(generations=30, optimizer=optimizer, n_jobs=n_jobs)
            .fit(sensors)
            .layers_[0]
            .genome
        )

    with ThreadPoolExecutor(2) as pool:
        assert np.array_equal(*pool.map(fit_genome, (1, 2)))


@pytest.mark.parametrize("optimizer", ["auto", "es"])
def test_warm_start_continues_from_the_weights(optimizer, sensors):
    model = make_autoencoder(optimizer=optimizer, warm_start=True).fit(sensors)
    assert (
        compute_unexplained_variance(model.set_params(generations=1).fit(sensors), sensors) < 0.15
    )


def test_load_restores_parameters_and_supports_pandas_output(sensors, tmp_path):
    model = make_autoencoder([4, 2], optimizer=ef.ES(parents=3), generations=20).fit(sensors)
    model.save(tmp_path / "m")
    loaded = ef.load(tmp_path / "m").set_output(transform="pandas")
    assert loaded.optimizer == ef.ES(parents=3) and loaded.history_.equals(model.history_)
    assert loaded.transform(sensors).columns.tolist() == ["autoencoder0", "autoencoder1"]
    assert np.array_equal(loaded.score_samples(sensors), model.score_samples(sensors))


def test_custom_loss_must_be_set_again_after_loading(sensors, tmp_path):
    make_autoencoder(loss=lambda X, R: np.abs(X - R), generations=2).fit(sensors).save(
        tmp_path / "m"
    )
    loaded = ef.load(tmp_path / "m")
    assert loaded.transform(sensors).shape == (400, 2)
    with pytest.raises(ef.EvofitError, match="set_params"):
        loaded.score_samples(sensors)


def test_time_budget_alone_ends_training(sensors):
    assert (
        make_autoencoder(generations=None, time_budget=0.3, early_stopping=False)
        .fit(sensors)
        .n_evaluations_
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("optimizer", ["auto", "ga", "es"])
def test_interrupted_fit_resumes_to_the_same_weights(optimizer, sensors, tmp_path, monkeypatch):
    from evofit.autoencoder.trainers.loop import LayerTrainingLoop

    model = make_autoencoder([4, 2], generations=60, optimizer=optimizer)
    expected, run_generation = (
        model.fit(sensors).transform(sensors),
        LayerTrainingLoop.run_generation,
    )

    def run_and_interrupt(self, time_fraction):
        if self.progress.generation == 27:
            os.kill(os.getpid(), signal.SIGINT)
        return run_generation(self, time_fraction)

    monkeypatch.setattr(LayerTrainingLoop, "run_generation", run_and_interrupt)
    for _ in range(2):  # once in each layer
        with pytest.warns(UserWarning, match="Interrupted"):
            assert model.set_params(run_dir=tmp_path).fit(sensors).transform(sensors).shape == (
                400,
                2,
            )
    assert np.array_equal(model.fit(sensors).transform(sensors), expected)


def test_errors_name_the_invalid_parameter_or_cell(sensors):
    for options, message in (
        ({"n_hidden": 0}, "n_hidden"),
        ({"loss": "MAE"}, "'mae'"),
        ({"optimizer": "sse"}, "sse"),
        ({"contamination": 5}, "0, 0.5"),
        ({"anomaly_score": "loss"}, "anomaly_score"),
    ):
        with pytest.raises(ef.EvofitError, match=message):
            make_autoencoder(**options).fit(sensors)
    sensors.loc[3, "d"] = np.inf
    with pytest.raises(ef.EvofitError, match=r"Column 'd'.*row 4"):
        make_autoencoder().fit(sensors)
