import numpy as np
import pytest

import evofit as ef

SPACE = {"x": ef.Float(0, 1)}


def minimize(objective, n_trials=30, **options):
    defaults = {"seed": 0, "verbose": 0, "optimizer": "random"}
    return ef.minimize(objective, SPACE, n_trials, **defaults | options)


def report_decreasing_loss(params, monitor):
    for step in range(1, 21):
        monitor.report(loss := params["x"] + 1 / step)
    return loss


def select_pruned(result):
    return [trial for trial in result.history if trial.state == "pruned"]


def test_pruning_keeps_slowly_converging_trials():
    """The curves cross: the worse a trial starts, the better it ends."""

    def report_crossing_curves(params, monitor):
        x = params["x"]
        for step in range(1, 41):
            monitor.report(loss := 1 - x + 3 * x * np.exp(-step / 8))
        return loss

    result = minimize(report_crossing_curves, 40)
    assert result.best_params["x"] == result.trials["x"].max()
    assert len(select_pruned(result)) > 15


def test_steps_may_have_any_spacing_and_grace_is_in_their_unit():
    def report_uneven_steps(params, monitor):
        for step in np.geomspace(100, 10_000, 12 + monitor.number % 5):
            monitor.report(loss := params["x"] + 100 / step, step)
        return loss

    ends = [trial.steps[-1] for trial in select_pruned(minimize(report_uneven_steps))]
    ends_with_grace = [
        trial.steps[-1] for trial in select_pruned(minimize(report_uneven_steps, grace=3000))
    ]
    assert min(ends) < 1000 and min(ends_with_grace) >= 3000 and len(ends_with_grace) > 15


def test_maximizing_prunes_the_same_trials():
    def report_increasing_score(params, monitor):
        for step in range(1, 21):
            monitor.report(score := -params["x"] - 1 / step)
        return score

    mirrored = minimize(report_increasing_score, direction="maximize")
    assert mirrored.trials["state"].equals(minimize(report_decreasing_loss).trials["state"])


def test_pruning_keeps_the_pareto_front():
    def report_two_losses(params, monitor):
        x = params["x"]
        for step in range(1, 21):
            monitor.report(losses := (x + 1 / step, abs(x - 0.3) + 1 / step))
        return losses

    result = minimize(report_two_losses, 40)
    assert (
        len(select_pruned(result)) > 10 and min(t.params["x"] for t in select_pruned(result)) > 0.3
    )


def test_a_resumed_study_prunes_and_proposes_as_an_uninterrupted_one(tmp_path):
    minimize(report_decreasing_loss, 9, optimizer="auto", run_dir=tmp_path)
    resumed = minimize(report_decreasing_loss, 16, optimizer="auto", run_dir=tmp_path)
    uninterrupted = minimize(report_decreasing_loss, 16, optimizer="auto")
    columns = ["x", "value", "state"]
    assert select_pruned(uninterrupted) and resumed.trials[columns].equals(
        uninterrupted.trials[columns]
    )


def test_pruning_works_in_worker_processes():
    def report_local_loss(params, monitor):  # pickled by value, so workers need not import tests
        for step in range(1, 21):
            monitor.report(loss := params["x"] + 1 / step)
        return loss

    assert len(select_pruned(minimize(report_local_loss, n_jobs=2))) > 10


def test_monitor_rejects_non_increasing_steps():
    with pytest.raises(ef.EvofitError, match="step must increase; got 1 after 1"):
        minimize(lambda params, monitor: [monitor.report(0.5, 1) for _ in range(2)], 1)


def test_default_optimizer_converges_with_pruning():
    def report_quadratic_loss(params, monitor):
        final = sum((x - 1) ** 2 for x in params.values())
        for step in range(1, 21):
            monitor.report(final + 5 / step)
        return final

    result = ef.minimize(
        report_quadratic_loss, dict.fromkeys("abc", ef.Float(-5, 5)), 50, seed=0, verbose=0
    )
    assert result.best_value < 0.01 and len(select_pruned(result)) > 20
