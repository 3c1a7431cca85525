"""Run an experiment's independent tasks in workers, and store each result in its run directory."""

from collections.abc import Callable, Mapping
from typing import Any

from evofit.parallel import TaskFailure, open_pool
from evofit.search.budget import Budget, show_progress
from evofit.storage import RunDirectory
from evofit.utils.errors import EvofitError


def run_tasks(
    function: Callable[[Any], dict[str, Any]],
    tasks: Mapping[str, Any],
    run_directory: RunDirectory,
    workers: int,
) -> dict[str, dict[str, Any]]:
    """Return results by task name. Tasks with a stored result are not run again."""
    results = {
        name: stored
        for name in tasks
        if (stored := run_directory.load_archive(f"tasks/{name}.zip"))
    }
    pending = [name for name in reversed(list(tasks)) if name not in results]
    with (
        open_pool(function, worker_count=workers) as pool,
        show_progress(
            1, Budget(len(tasks)), results.__len__, lambda: f"{len(results)} of {len(tasks)} fits"
        ),
    ):
        while pending or pool.running_count:
            while pending and pool.running_count < pool.worker_count:
                pool.submit_task(pending[-1], tasks[pending.pop()])
            for name, result in pool.collect_results():
                if isinstance(result, TaskFailure):
                    raise EvofitError(f"{name} failed: {result.message}")
                run_directory.save_archive(f"tasks/{name}.zip", result)
                results[name] = result
    return results
