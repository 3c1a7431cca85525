import itertools
import threading

import numpy as np
import pytest

import evofit as ef
from evofit.optimizers import OPTIMIZER_NAMES

SPACE = {"x": ef.Float(-5, 5), "n": ef.Int(0, 20)}


def compute_loss(params):
    return (params["x"] - 1) ** 2 + abs(params["n"] - 7)


def minimize(objective=compute_loss, space=SPACE, n_trials=30, **options):
    return ef.minimize(objective, space, n_trials, **{"seed": 0, "verbose": 0} | options)


def test_result_lists_every_trial(capfd):
    result = minimize()
    assert result.trials["number"].tolist() == list(range(30))
    assert result.trials["value"].tolist() == [
        compute_loss(row) for _, row in result.trials.iterrows()
    ]
    assert result.best_value == result.trials["value"].min() == compute_loss(result.best_params)
    assert result.stopped == "trial budget"
    assert capfd.readouterr() == ("", "")


def test_maximize_mirrors_minimize():
    result = ef.maximize(lambda p: -compute_loss(p), SPACE, 30, seed=0, verbose=0)
    assert (result.best_params, result.best_value) == (
        minimize().best_params,
        -minimize().best_value,
    )


def test_seed_zero_is_reproducible_and_none_is_random():
    def get_third_params(seed):
        return minimize(n_trials=3, seed=seed).history[-1].params

    assert get_third_params(0) == get_third_params(0)
    assert get_third_params(None) != get_third_params(None)


@pytest.mark.parametrize("optimizer", OPTIMIZER_NAMES)
def test_minimize_exhausts_a_small_space_without_duplicates(optimizer):
    space = {"kind": ef.Choice(list("ab")), "n": ef.Int(1, 9, log=True, when={"kind": "b"})}
    calls = []
    result = minimize(lambda p: calls.append(p) or p.get("n", 0), space, 500, optimizer=optimizer)
    assert sorted(p.get("n", 0) for p in calls) == list(range(10))
    assert result.stopped == "space exhausted"


def test_failures_are_recorded_and_never_best():
    def fail_in_regions(params):
        if params["x"] < -2:
            raise RuntimeError("too far left")
        return np.nan if params["x"] > 3 else None if params["n"] > 17 else compute_loss(params)

    result = minimize(fail_in_regions, n_trials=80, optimizer="random")
    failed = result.trials.query("state == 'failed'")
    assert len(failed) == len(result.trials.query("x < -2 or x > 3 or n > 17")) > 0
    assert failed.query("x < -2")["traceback"].str.contains("in fail_in_regions").all()
    assert failed.query("x > 3")["error"].str.contains("NaN").all()
    assert result.best_value == compute_loss(result.best_params)


def test_minimize_raises_the_cause_if_initial_trials_all_fail():
    calls = itertools.count(1)
    with pytest.raises(ef.EvofitError, match="KeyError: 'typo'"):
        minimize(lambda p: next(calls) + p["typo"], n_trials=1000)
    assert next(calls) == 11


def test_starting_points_run_first_with_exact_values():
    points = [{"x": 0.1, "n": 7}, {"x": 0.1, "n": 7}, {"n": 3}]
    first, second = minimize(starting_points=points).history[:2]
    assert first.params == points[0] and second.params["n"] == 3
    with pytest.raises(ef.EvofitError, match="'x' cannot be 9"):
        minimize(starting_points=[{"x": 9}])


def test_callbacks_and_patience_stop_the_search():
    stopped = minimize(callbacks=[lambda search, trial: trial.number == 4])
    assert (len(stopped.history), stopped.stopped) == (5, "callback")
    stagnant = minimize(lambda p: 1.0, patience=6)
    assert (len(stagnant.history), stagnant.stopped) == (7, "no improvement")


def test_time_budget_interrupts_a_blocked_trial():
    calls = itertools.count()
    result = minimize(
        lambda p: threading.Event().wait() if next(calls) else 1.0, time_budget=1, optimizer="sse"
    )
    assert (len(result.history), result.stopped) == (1, "time budget")


def test_objective_may_mutate_params_and_use_reserved_names():
    result = minimize(lambda p: p.pop("value"), {"value": ef.Float(1, 2)}, 5)
    assert result.best_params == {"value": result.best_value}
    assert result.trials["param_value"].equals(result.trials["value"])


def test_keyboard_interrupt_keeps_finished_trials():
    calls = itertools.count()

    def raise_interrupt(params):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return compute_loss(params)

    with pytest.warns(UserWarning, match="Interrupted"):
        assert len(minimize(raise_interrupt).history) == 5


def test_ask_and_tell_in_any_order():
    search = ef.Search(SPACE, optimizer="sse", seed=0)
    trials = [search.ask() for _ in range(45)]
    assert len({tuple(trial.params.values()) for trial in trials}) == 45
    for trial in reversed(trials):
        search.tell(trial, compute_loss(trial.params))
    assert search.result().best_value == min(compute_loss(trial.params) for trial in trials)
    with pytest.raises(ef.EvofitError, match="told already"):
        search.tell(trials[0], 1.0)


def test_pruning_saves_most_steps_and_keeps_a_good_result():
    steps = itertools.count()

    def report_curve(params, monitor):
        for step in range(1, 28):
            next(steps)
            monitor.report(compute_loss(params) + 1 / step)
        return compute_loss(params)

    result = minimize(report_curve, n_trials=80, optimizer="random")
    assert next(steps) < 80 * 27 / 3
    assert set(result.trials["state"]) == {"complete", "pruned"}
    assert result.best_params == minimize(n_trials=80, optimizer="random").best_params


def test_constraints_on_parameters_and_on_results():
    def check_constraints(params, monitor):
        assert params["x"] >= 2
        monitor.constrain(params["n"] - 5)
        return compute_loss(params)

    result = minimize(check_constraints, n_trials=80, constraints=lambda p: 2 - p["x"])
    assert set(result.trials["state"]) == {"complete", "infeasible"}
    assert 3 <= result.best_value < 4


@pytest.mark.parametrize(("optimizer", "trials"), [("auto", 60), ("sse", 300), ("es", 500)])
def test_several_objectives_give_the_pareto_front(optimizer, trials):
    def compute_two_losses(p):
        return np.nan if p["n"] > 17 else (p["x"] ** 2 + p["n"], -((p["x"] - 2) ** 2) - p["n"])

    result = minimize(
        compute_two_losses, n_trials=trials, optimizer=optimizer, direction=["minimize", "maximize"]
    )
    front = result.pareto_front
    assert len(front) >= 5 and front["x"].between(-0.6, 2.6).all() and front["n"].median() == 0
    assert front["value_1"].is_monotonic_increasing
    with pytest.raises(ef.EvofitError, match="pareto_front"):
        _ = result.best_params


def test_compare_ranks_optimisers():
    comparison = ef.compare(
        compute_loss, SPACE, ["random", "auto"], n_trials=25, repeats=6, seed=0, verbose=0
    )
    table, curves = comparison.table, comparison.curves()
    assert table.index.tolist() == ["auto", "random"]
    assert table.loc["random", "p_value"] < 0.05
    assert table.loc["auto", "mean"] == pytest.approx(
        np.mean([r.best_value for r in comparison.results["auto"]])
    )
    assert len(curves) == 50 and (curves["low"] <= curves["mean"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "SSE"}, "Did you mean 'sse'"),
        ({"n_trials": 0}, "n_trials must be an integer >= 1; got 0"),
        ({"time_budget": -1}, "time_budget"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"seed": -1}, "seed"),
    ],
)
def test_invalid_option_error_names_the_parameter(options, message):
    with pytest.raises(ef.EvofitError, match=message):
        minimize(**options)


def test_constraints_may_mix_booleans_and_numbers():
    result = minimize(optimizer="random", constraints=lambda p: [p["n"] <= 8, p["x"] - 0.5])
    trials = result.trials
    assert (trials["state"] == "complete").equals((trials["n"] <= 8) & (trials["x"] <= 0.5))


def test_ranges_inside_choices_and_containers_are_sampled():
    tree = {"kind": "tree", "sizes": (ef.Int(1, 3), ef.Int(1, 2))}
    start = {"model": {"kind": "tree", "sizes": (3, 1)}}
    space = {"model": ef.Choice([tree, {"kind": "line"}])}
    result = minimize(lambda p: len(p["model"]), space, starting_points=[start])
    assert result.history[0].params == start
    sizes = {trial.params["model"].get("sizes") for trial in result.history}
    assert sizes == {None, *itertools.product([1, 2, 3], [1, 2])} and len(result.history) == 7


def test_a_starting_point_may_name_an_equal_estimator():
    from sklearn.linear_model import Ridge

    space = {"model": ef.Choice([Ridge(alpha) for alpha in range(9)])}
    result = minimize(lambda p: p["model"].alpha, space, 1, starting_points=[{"model": Ridge(7)}])
    assert result.best_value == 7
    with pytest.raises(ef.EvofitError, match="inside a Ridge"):
        minimize(space={"model": Ridge(ef.Float(0, 1))})
