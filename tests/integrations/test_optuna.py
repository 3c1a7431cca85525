import pickle

import optuna
import pytest
from optuna.testing import pytest_samplers

from evofit.integrations.optuna import SSESampler

optuna.logging.set_verbosity(optuna.logging.ERROR)


class TestOptunasOwnSuite(
    pytest_samplers.BasicSamplerTestCase,
    pytest_samplers.RelativeSamplerTestCase,
    pytest_samplers.MultiObjectiveSamplerTestCase,
):
    @pytest.fixture
    def sampler(self):
        return lambda: SSESampler(seed=0)


def evaluate_conditional(trial):
    x = trial.suggest_float("x", -5, 5)
    if x > 4:
        raise ArithmeticError
    trial.report(x * x, 0)
    if x < -4:
        raise optuna.TrialPruned
    if trial.suggest_categorical("kind", ["flat", "bowl"]) == "flat":
        return x * x + 3 + trial.suggest_int("n", 0, 3)
    return x * x + (trial.suggest_float("y", 1e-3, 100, log=True) - 1) ** 2


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_a_conditional_study_is_solved_across_a_reload(direction, sign, tmp_path):
    storage = optuna.storages.JournalStorage(
        optuna.storages.journal.JournalFileBackend(str(tmp_path / "log"))
    )
    for _ in range(2):
        sampler = pickle.loads(pickle.dumps(SSESampler(seed=0)))
        study = optuna.create_study(
            storage=storage,
            study_name="s",
            sampler=sampler,
            direction=direction,
            load_if_exists=True,
        )
        study.optimize(lambda trial: sign * evaluate_conditional(trial), 35, catch=ArithmeticError)
    assert sign * study.best_value < 0.02
    inferred = sampler._states["s"]._entries
    assert (inferred["n"].when, inferred["y"].when) == ({"kind": [0]}, {"kind": [1]})


def test_running_trials_get_different_points():
    study = optuna.create_study(sampler=SSESampler(seed=0))
    study.optimize(lambda trial: trial.suggest_int("n", 0, 99) ** 2, 8)
    assert len({study.ask().suggest_int("n", 0, 99) for _ in range(10)}) == 10


def test_sampler_works_with_hyperband():
    def objective(trial):
        x = trial.suggest_float("x", -5, 5)
        for step in range(1, 10):
            trial.report((x - 1) ** 2 + 1 / step, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return (x - 1) ** 2

    pruner = optuna.pruners.HyperbandPruner(1, 9)
    study = optuna.create_study(study_name="fixed", sampler=SSESampler(seed=0), pruner=pruner)
    study.optimize(objective, 25)
    assert study.best_value < 0.05


def test_sampler_respects_constraints():
    def objective(trial):
        x = trial.suggest_float("x", -5, 5)
        trial.set_constraint("minimum", 2 - x)
        return x * x

    study = optuna.create_study(sampler=SSESampler(seed=0))
    study.optimize(objective, 25)
    assert 2 <= study.best_params["x"] < 2.1
