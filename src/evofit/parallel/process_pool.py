"""A pool with one process per worker, so that a crash or a timeout fails only one task.

Workers are plain subprocesses. Unlike `multiprocessing` children they need no `__main__` guard, can
be started by a daemon process such as a Dask worker, and leave no resource tracker behind.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import cloudpickle

from evofit.parallel.pool import Pool, TaskFailure, TaskResults, drain_queue
from evofit.parallel.worker import receive_message, send_message, serve_requests
from evofit.utils.concurrency import THREAD_VARIABLES
from evofit.utils.errors import EvofitError

_BOOTSTRAP_CODE = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    f"from {serve_requests.__module__} import {serve_requests.__name__} as main; main()"
)


def serialize_function(function: Callable[[Any], Any]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(function, protocol=5))
    except Exception as error:
        raise EvofitError(
            f"The function cannot be pickled for a worker process ({error}). Create such objects "
            "inside it, or run it inline: n_jobs=1, with no trial_timeout or executor."
        ) from error


class WorkerProcess:
    """A single-threaded process that receives the function once, and then calls it on request."""

    def __init__(self, pickled_function: bytes) -> None:
        self._unsent_function: bytes | None = pickled_function
        self._timed_out = False
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP_CODE, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | dict.fromkeys(THREAD_VARIABLES, "1"),
            # A new process group: Ctrl-C reaches only the parent, and a kill includes descendants.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run_task(self, argument: bytes, timeout: float | None) -> bytes:
        """Return the pickled result or TaskFailure. `timeout` excludes the process's start-up."""
        to_worker, from_worker = self._process.stdin, self._process.stdout
        assert to_worker and from_worker
        timer = threading.Timer(timeout or 0, self._handle_timeout)
        timer.daemon = True
        try:
            if self._unsent_function is not None:
                send_message(to_worker, self._unsent_function)
                self._unsent_function = None
                receive_message(from_worker)
            if timeout is not None:
                timer.start()
            send_message(to_worker, argument)
            return receive_message(from_worker)
        except EOFError, OSError, ValueError:
            self.close()
            if self._timed_out:
                return pickle.dumps(TaskFailure(f"Killed after the timeout of {timeout:g} s"))
            return pickle.dumps(TaskFailure(_describe_exit(self._process.returncode), crashed=True))
        finally:
            timer.cancel()

    def _handle_timeout(self) -> None:
        self._timed_out = True
        self._kill_process()

    def _kill_process(self) -> None:
        if self._process.returncode is None:
            with suppress(OSError):
                if sys.platform == "win32":
                    kill_process_tree(self._process.pid)
                else:
                    os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._kill_process()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()


def kill_process_tree(pid: int) -> None:
    """Kill a process and its descendants. Windows cannot kill a process group."""
    import psutil

    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"The worker process exited with code {code}"
    hint = ", which usually means that memory ran out" if code == -9 else ""
    return f"The worker process was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


def deserialize_result(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        return TaskFailure.from_exception(error)


class ProcessPool(Pool):
    def __init__(self, pickled_function: bytes, worker_count: int, timeout: float | None) -> None:
        self.worker_count = worker_count
        self._pickled_function, self._timeout = pickled_function, timeout
        self._idle: list[WorkerProcess] = []
        self._running: set[WorkerProcess] = set()
        self._finished: SimpleQueue[tuple[WorkerProcess, Any, bytes]] = SimpleQueue()

    def submit_task(self, key: Any, argument: Any) -> None:
        data = cloudpickle.dumps(argument)
        while self._idle and not self._idle[-1].is_alive:
            self._idle.pop().close()
        worker = self._idle.pop() if self._idle else WorkerProcess(self._pickled_function)
        self._running.add(worker)
        self.running_count += 1

        def await_result() -> None:
            self._finished.put((worker, key, worker.run_task(data, self._timeout)))

        threading.Thread(target=await_result, daemon=True).start()

    def collect_results(self) -> TaskResults:
        results = []
        for worker, key, data in drain_queue(self._finished):
            self._idle.append(worker)
            self._running.remove(worker)
            self.running_count -= 1
            results.append((key, deserialize_result(data)))
        return results

    def close(self) -> None:
        for worker in [*self._running, *self._idle]:
            worker.close()
        self._running, self._idle, self._pickled_function, self.running_count = set(), [], b"", 0
