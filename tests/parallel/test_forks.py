"""Forked children, each test in a process of its own."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")


def read_output(process):
    output, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return output.split()


def test_forked_child_runs_while_a_parent_thread_holds_locks(start_script):
    source = """
        import multiprocessing, threading, numpy as np, evofit as ef
        from evofit.utils.jit import KernelThreadScope
        from evofit.utils.concurrency import limit_blas_threads

        def run_job():
            space = {"x": ef.Float(-1, 1), "z": ef.Float(-1, 1)}
            result = ef.minimize(lambda p: p["x"] ** 2, space, 300, optimizer="es", seed=0)
            X = np.random.default_rng(0).random((50, 6))
            model = ef.Autoencoder(2, generations=20, n_jobs=2, random_state=0, verbose=0).fit(X)
            return len(result.trials), result.best_value, model.transform(X).tolist()

        def hold_locks():
            with KernelThreadScope(2), limit_blas_threads.lock:
                holding.set()
                threading.Event().wait()

        expected, holding = run_job(), threading.Event()
        threading.Thread(target=hold_locks, daemon=True).start()
        holding.wait()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(expected[0], pool.apply_async(run_job).get(200) == expected)
        """
    assert read_output(start_script(source, NUMBA_NUM_THREADS="2")) == ["300", "True"]


def test_evofit_may_be_imported_only_after_the_fork(start_script):
    source = """
        import os, numba
        numba.get_num_threads()  # starts OpenMP, as any parallel function does
        if os.fork():
            os.wait()
        else:
            import evofit as ef
            space = {"x": ef.Float(-1, 1), "z": ef.Float(-1, 1)}
            print(len(ef.minimize(lambda p: p["x"], space, 300, optimizer="es").trials))
        """
    assert read_output(start_script(source)) == ["300"]


def test_an_objectives_child_can_be_terminated(start_script):
    source = """
        import multiprocessing, time, evofit as ef
        forks = multiprocessing.get_context("fork")
        def objective(_):
            started = forks.Event()
            child = forks.Process(target=lambda: (started.set(), time.sleep(100)))
            child.start()
            started.wait()
            child.terminate()
            child.join()
            return child.exitcode
        print(ef.minimize(objective, {"x": ef.Float(0, 1)}, 1).best_value)
        """
    assert float(*read_output(start_script(source))) == -15


def test_worker_exit_is_detected_while_its_child_runs(start_script):
    source = """
        import os, time
        from evofit.parallel import open_pool
        def run_job(_):
            if not os.fork():
                time.sleep(100)
            os._exit(3)
        with open_pool(run_job, timeout=30) as pool:
            pool.submit_task("key", None)
            while not (finished := pool.collect_results()):
                pass
        print(finished[0][1].crashed)
        """
    assert read_output(start_script(source)) == ["True"]
