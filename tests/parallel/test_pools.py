"""Real processes: crashes, hangs, signals, nesting and Dask."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from joblib import Parallel, delayed

import evofit as ef
from evofit.parallel import open_pool
from evofit.parallel.process_pool import kill_process_tree

SPACE = {"x": ef.Float(-5, 5), "n": ef.Int(0, 5)}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def minimize(objective, n_trials, space=SPACE, **options):
    return ef.minimize(objective, space, n_trials, **{"seed": 0, "verbose": 0} | options)


@pytest.mark.parametrize("optimizer", ["sse", "ga", "es", "cmaes", "random"])
def test_generations_give_the_same_trials_on_any_number_of_workers(optimizer):
    def sleep_unevenly(params):
        time.sleep(0.002 * (params["n"] == 0))
        return round(params["x"]) ** 2 + params["n"]

    serial, parallel = (
        minimize(sleep_unevenly, 230, optimizer=optimizer, n_jobs=n).trials for n in (1, 3)
    )
    assert serial[["x", "n", "value"]].equals(parallel[["x", "n", "value"]])


@posix
def test_crash_kill_or_native_hang_fails_only_one_trial():
    def crash_or_hang(params):
        print("output does not disturb the protocol")
        if params["n"] == 1:
            ctypes.string_at(0)
        if params["n"] == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if params["n"] == 3:
            ctypes.PyDLL(None).sleep(1000)  # holds the GIL
        return params["n"]

    result = minimize(
        crash_or_hang, 6, {"n": SPACE["n"]}, n_jobs=2, trial_timeout=2, optimizer="random"
    )
    trials = result.trials.set_index("n").sort_index()
    assert trials["value"].dropna().tolist() == [0, 4, 5]
    for n, message in ((1, "signal 11"), (2, "memory"), (3, "timeout")):
        assert message in trials["error"][n]


def run_tasks(directory, tasks, **options):
    """Run each (name, crash_count) task, which crashes that often, then does what its name says."""

    def run_task(task):
        name, crash_count = task
        with (directory / name).open("a") as log:
            log.write("x")
        if len((directory / name).read_text()) <= crash_count:
            os._exit(3)
        time.sleep(1000 * (name == "hangs"))
        return 1 / (name != "raises")

    results, queue = {}, list(tasks)
    with open_pool(run_task, **options) as pool:
        while queue or pool.running_count:
            while queue and pool.has_capacity():
                pool.submit_task(queue[-1][0], queue.pop())
            results.update(pool.collect_results())
    return {name: len((directory / name).read_text()) for name, _ in tasks}, results


def test_only_a_task_whose_worker_died_is_retried(tmp_path):
    tasks = [("crashes_once", 1), ("always_crashes", 9), ("raises", 0), ("hangs", 0)]
    attempts, results = run_tasks(tmp_path, tasks, worker_count=2, timeout=1, max_retries=1)
    assert attempts == {"crashes_once": 2, "always_crashes": 2, "raises": 1, "hangs": 1}
    assert results.pop("crashes_once") == 1
    assert [name for name, failure in results.items() if failure.crashed] == ["always_crashes"]


def test_workers_are_single_threaded():
    def count_threads(_):
        import numpy  # noqa: F401
        import threadpoolctl

        return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())

    assert minimize(count_threads, 2, n_jobs=2).trials["value"].tolist() == [1, 1]


def test_minimize_runs_inside_joblib_and_in_threads():
    def run_search(seed, n_jobs=2):
        space, options = {"x": ef.Float(0, 1)}, {"optimizer": "ga", "verbose": 0, "n_jobs": n_jobs}
        return ef.minimize(lambda p: p["x"], space, 30, seed=seed, **options).best_value

    expected = [run_search(seed, 1) for seed in (0, 1)]
    assert Parallel(n_jobs=2)(delayed(run_search)(seed) for seed in (0, 1)) == expected
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run_search, (0, 1))) == expected


def test_unpicklable_objective_error_gives_the_remedy():
    lock = threading.Lock()
    with pytest.raises(ef.EvofitError, match="n_jobs=1"):
        minimize(lambda p: lock.locked(), 2, n_jobs=2)


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_leaves_no_process_behind(name, start_script, wait_until, have_exited, tmp_path):
    process = start_script(
        """
        import pathlib, time, evofit as ef
        def objective(p):
            if p["n"] > 2:
                pathlib.Path(f"stuck-{p['n']}").touch()
                time.sleep(1000)
            return p["n"]
        points = [{"n": n} for n in range(5)]
        result = ef.minimize(objective, {"n": ef.Int(0, 4)}, n_jobs=2, starting_points=points)
        print(result.stopped, len(result.history))
        print(ef.minimize(len, {"n": 1}).stopped)
        """
    )
    wait_until(lambda: len(list(tmp_path.glob("stuck-*"))) == 2)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(getattr(signal, name))
    output, _ = process.communicate()
    expected = {"SIGINT": "interrupted 3\nspace exhausted\n", "SIGTERM": "interrupted 3\n"}
    assert output == expected.get(name, "")
    assert len(workers) >= 2
    wait_until(lambda: have_exited(workers))


def test_kill_process_tree_kills_descendants(wait_until, have_exited):
    sleeper = [sys.executable, "-c", "import time; time.sleep(100)"]
    with subprocess.Popen(
        [sys.executable, "-c", f"import subprocess as s; s.run({sleeper})"]
    ) as top:
        wait_until(psutil.Process(top.pid).children)
        tree = [psutil.Process(top.pid), *psutil.Process(top.pid).children(recursive=True)]
        kill_process_tree(top.pid)
        wait_until(lambda: have_exited(tree))


@pytest.fixture(scope="module")
def cluster():
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


def list_evofit_resources(client):
    def list_worker_resources(dask_worker):
        return [*dask_worker.plugins, *["evofit task"] * dask_worker.state.executing_count]

    scheduler = client.cluster.scheduler
    names = [*scheduler.plugins, *scheduler.worker_plugins, *["evofit task"] * len(scheduler.tasks)]
    names += [name for found in client.run(list_worker_resources).values() for name in found]
    return [name for name in names if name.startswith("evofit")]


@posix
def test_dask_retries_a_crash_and_cleans_up_after_a_killed_client(
    cluster, start_script, wait_until, have_exited, tmp_path
):
    process = start_script(
        """
        import os, pathlib, sys, time, distributed, evofit as ef
        directory = pathlib.Path.cwd()
        def objective(p):
            (directory / f"stuck-{os.getpid()}").touch()
            time.sleep(1000)
        client = distributed.Client(sys.argv[1])
        ef.minimize(objective, {"x": ef.Float(0, 1)}, executor=client, optimizer="random")
        """,
        cluster.scheduler_address,
    )
    wait_until(lambda: len(list(tmp_path.glob("stuck-*"))) == 2)
    running = [psutil.Process(int(path.name[6:])) for path in tmp_path.glob("stuck-*")]
    with cluster.get_client() as client:
        assert list_evofit_resources(client)
        process.kill()
        wait_until(lambda: have_exited(running) and not list_evofit_resources(client))

        attempts, results = run_tasks(
            tmp_path, [("crashes_once", 1)], executor=client, max_retries=1
        )
        assert (attempts, results) == ({"crashes_once": 2}, {"crashes_once": 1})


@posix
def test_dask_workers_may_die_and_join(cluster, houses, wait_until):
    def get_parent_pid(params):
        time.sleep(0.03)
        return os.getppid()

    with cluster.get_client() as client:
        original = set(client.run(os.getpid).values())

        def kill_one_worker(run_search, trial):
            if len(run_search.trials) == 6:
                os.kill(min(original), signal.SIGKILL)  # its nanny starts another
            return trial.value not in original and len(run_search.trials) > 12

        result = minimize(
            get_parent_pid, 3000, executor=client, optimizer="random", callbacks=[kill_one_worker]
        )
        assert result.stopped == "callback"
        assert set(result.trials["state"]) == {"complete"}

        model = ef.AutoRegressor(max_trials=1, executor=client, verbose=0).fit(*houses)
        assert model.score(*houses) > 0.9
        wait_until(lambda: not list_evofit_resources(client))
