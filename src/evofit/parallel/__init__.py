"""Run one function on many arguments: inline, in worker processes or on Dask."""

from collections.abc import Callable
from typing import Any

from evofit.parallel.pool import InlinePool, Pool, RetryingPool, TaskFailure
from evofit.parallel.process_pool import ProcessPool, serialize_function


def open_pool(
    function: Callable[[Any], Any],
    *,
    worker_count: int = 1,
    executor: Any = None,
    timeout: float | None = None,
    force_subprocess: bool = False,
    max_retries: int = 0,
) -> Pool:
    """Return the cheapest pool that meets the options. `timeout`, in seconds, needs a subprocess.

    A task is retried up to `max_retries` times if its worker dies, but not if it raises or times
    out.
    """
    pool: Pool
    if executor is not None:
        from evofit.parallel.dask_pool import DaskPool

        pool = DaskPool(executor, serialize_function(function), timeout)
    elif worker_count > 1 or timeout is not None or force_subprocess:
        pool = ProcessPool(serialize_function(function), worker_count, timeout)
    else:
        return InlinePool(function)
    return RetryingPool(pool, max_retries) if max_retries else pool


__all__ = ["Pool", "TaskFailure", "open_pool"]
