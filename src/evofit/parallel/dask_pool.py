"""A pool on a Dask cluster.

The function and its data are sent as a worker plugin. The scheduler sends a plugin to each worker
once, including workers that join later, whereas scattered data is lost with its worker. Each Dask
thread runs its tasks in a subprocess, because Dask can neither time out nor cancel a running task.
A worker plugin outlives its client, so a scheduler plugin removes it if the client disconnects.
"""

import asyncio
import threading
import time
import uuid
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import cloudpickle

from evofit.parallel.pool import Pool, TaskFailure, TaskResults, drain_queue
from evofit.parallel.process_pool import WorkerProcess, deserialize_result
from evofit.utils.errors import EvofitError, import_extra

if TYPE_CHECKING:
    import distributed
else:
    distributed = import_extra("distributed", "dask")

# A plugin is sent on its own connection, so it can arrive after its client has disconnected.
_CLEANUP_DELAY_SECONDS = 1.0


class _FunctionPlugin(distributed.WorkerPlugin):
    def __init__(self, pickled_function: bytes) -> None:
        self.pickled_function = pickled_function
        self.processes: dict[int, WorkerProcess] = {}
        self.is_removed = False

    def run_task(self, argument: bytes, timeout: float | None) -> bytes:
        thread_id = threading.get_ident()
        if thread_id not in self.processes or not self.processes[thread_id].is_alive:
            self.processes[thread_id] = WorkerProcess(self.pickled_function)
        if self.is_removed:  # while the process was starting, so `teardown` may have missed it
            self.processes[thread_id].close()
        return self.processes[thread_id].run_task(argument, timeout)

    def teardown(self, worker: Any) -> None:
        self.is_removed = True
        for process in list(self.processes.values()):
            process.close()


class _CleanupPlugin(distributed.SchedulerPlugin):
    """Removes the worker plugin of the same name, then itself, when the client disconnects."""

    def __init__(self, name: str, client_id: str) -> None:
        self.name, self._client_id = name, client_id

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client_id:
            # The event loop keeps only a weak reference to a task.
            self._removal_task = asyncio.create_task(self._remove_plugins(scheduler))

    async def _remove_plugins(self, scheduler: Any) -> None:
        await asyncio.sleep(_CLEANUP_DELAY_SECONDS)
        if self.name in scheduler.worker_plugins:
            await scheduler.unregister_worker_plugin(None, self.name)
        if self.name in scheduler.plugins:
            scheduler.remove_plugin(self.name)


def _run_plugin_task(plugin_name: str, argument: bytes, timeout: float | None) -> bytes:
    plugin = distributed.get_worker().plugins[plugin_name]
    assert isinstance(plugin, _FunctionPlugin)
    return plugin.run_task(argument, timeout)


class DaskPool(Pool):
    def __init__(self, client: Any, pickled_function: bytes, timeout: float | None) -> None:
        if not isinstance(client, distributed.Client):
            raise EvofitError(f"executor must be a dask.distributed.Client; got {client!r}.")
        self._client, self._timeout = client, timeout
        self._name = f"evofit-{uuid.uuid4().hex}"
        self._keys: dict[Any, Any] = {}
        self._finished: SimpleQueue[Any] = SimpleQueue()
        client.register_plugin(_CleanupPlugin(self._name, client.id), name=self._name)
        client.register_plugin(_FunctionPlugin(pickled_function), name=self._name)
        self._update_worker_count()

    def _update_worker_count(self) -> None:
        # With no workers yet, one task queues at the scheduler, so an adaptive cluster scales up.
        thread_count = max(1, sum(self._client.nthreads().values()))
        # A quarter more tasks queue there, so that no worker idles while a trial is proposed.
        self.worker_count = thread_count + thread_count // 4
        self._update_time = time.monotonic()

    def submit_task(self, key: Any, argument: Any) -> None:
        data = cloudpickle.dumps(argument)
        future = self._client.submit(_run_plugin_task, self._name, data, self._timeout, pure=False)
        self._keys[future] = key
        self.running_count += 1
        future.add_done_callback(self._fetch_result)

    def _fetch_result(self, future: Any) -> None:
        """Runs in Dask's callback thread, so recomputing a lost result does not block the loop."""
        try:
            result = deserialize_result(future.result())
        except distributed.KilledWorker as error:
            result = TaskFailure(f"The Dask worker died: {error}", crashed=True)
        except Exception as error:
            result = TaskFailure.from_exception(error)
        self._finished.put((future, result))

    def collect_results(self) -> TaskResults:
        results = [(self._keys.pop(future), value) for future, value in drain_queue(self._finished)]
        self.running_count = len(self._keys)
        if time.monotonic() - self._update_time > 0.5:
            if self._client.status != "running":
                raise EvofitError("The connection to the Dask scheduler was lost.")
            self._update_worker_count()
        return results

    def close(self) -> None:
        if self._name and self._client.status == "running":
            self._client.cancel(list(self._keys))
            self._client.unregister_worker_plugin(self._name)
            self._client.unregister_scheduler_plugin(self._name)
        self._name, self.running_count = "", 0
