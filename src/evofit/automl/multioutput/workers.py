"""One pool of workers, which the targets use in sequence."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import numpy as np

from evofit.automl.multioutput.joint import JOINT_FORMS
from evofit.automl.worker_dataset import WorkerDataset
from evofit.features.generator import FeatureBatch
from evofit.parallel.interrupts import InterruptHandler
from evofit.parallel.pool import Pool, TaskResults
from evofit.utils.arrays import Array

JOINT, PRINCIPAL, _WARM_UP = -1, -2, -3  # used in place of a target's index
_STALE_JOB_TIMEOUT = 4.0  # seconds after its target ended; about twice the cost of a restart


@dataclass
class JobRouter:
    """Runs (target index, job) in a worker. The table is sent once, as part of `joint`.

    `targets` has each target's dataset after `strip_rows`, and its row indices in `joint`.
    """

    joint: WorkerDataset
    targets: dict[int, tuple[WorkerDataset, Array]]
    _active: tuple[int, WorkerDataset] | None = None

    def __call__(self, task: tuple[int, Any]) -> Any:
        index, job = task
        if index == JOINT and JOINT_FORMS[job.config.learner].is_single_output:
            index = PRINCIPAL
        if index == JOINT:
            return self.joint(job)
        if index == _WARM_UP:
            for learner in self.joint.learners.values():
                if not learner.is_optional:
                    learner.import_libraries()
            return None
        if self._active is None or self._active[0] != index:
            (data, indices), rows = self.targets[index], self.joint.rows
            data = replace(data, rows=rows if len(indices) == len(rows) else rows[indices])
            self._active = index, data
        return self._active[1](job)


def strip_rows(data: WorkerDataset) -> WorkerDataset:
    return replace(data, rows=FeatureBatch(np.empty(0)))


class SharedWorkers(Pool):
    """Sends jobs for the selected target. It restarts the workers only to kill a stale job."""

    def __init__(self, open_pool: Callable[[], Pool]) -> None:
        self._open_pool, self._index = open_pool, JOINT
        self._pool: Pool | None = None
        # By the key of each running job: when its target ended, if it has.
        self._end_times: dict[object, float | None] = {}

    def select_target(self, index: int) -> Pool:
        now, self._index = monotonic(), index
        self._end_times = {key: time or now for key, time in self._end_times.items()}
        if any(now - (time or now) > _STALE_JOB_TIMEOUT for time in self._end_times.values()):
            self.stop_workers()
        self._pool = self._pool or self._open_pool()
        self._copy_state(self._pool)
        return self

    def submit_task(self, key: object, argument: Any) -> None:
        assert self._pool is not None
        self._pool.submit_task(key, (self._index, argument))
        self._end_times[key] = None
        self._copy_state(self._pool)

    def collect_results(self) -> TaskResults:
        assert self._pool is not None
        results = self._pool.collect_results()
        for key, _ in results:
            self._end_times.pop(key, None)
        self._copy_state(self._pool)
        return results

    def _copy_state(self, pool: Pool) -> None:
        self.worker_count, self.running_count = pool.worker_count, pool.running_count
        self.is_blocking = pool.is_blocking

    def preload_libraries(self, timeout: float, interrupts: InterruptHandler) -> None:
        """Otherwise the first target would spend its time waiting for imports."""
        self.select_target(_WARM_UP)
        deadline = monotonic() + timeout
        for slot in range(self.worker_count - self.running_count):
            self.submit_task(slot, None)
        while self.running_count and monotonic() < deadline and not interrupts.stop_reason:
            self.collect_results()

    def close(self) -> None:
        """The workers go on to the next target."""

    def stop_workers(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool, self._end_times = None, {}
