"""One thread budget for workers, BLAS, OpenMP and Numba, and fork safety.

A forked child inherits its parent's locks, handlers and thread pools, but none of its threads.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

from evofit.utils.errors import EvofitError

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "LOKY_MAX_CPU_COUNT",
)
_IMPORTING_PID = os.getpid()
_PF_FORKNOEXEC = 0x40  # Linux process flag: forked, and has not called exec since


def register_fork_handler(handler: Callable[[], object]) -> None:
    """Call `handler` in every child that is forked from now on."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=handler)


def is_forked() -> bool:
    return os.getpid() != _IMPORTING_PID or _was_forked_before_import()


@cache
def _was_forked_before_import() -> bool:
    with suppress(OSError):
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
        _state, _parent, _group, _session, _terminal, _foreground, flags, *_ = after_name.split()
        return bool(int(flags) & _PF_FORKNOEXEC)
    return False


@cache
def count_usable_cores() -> int:
    """Count the cores allowed by CPU affinity, container limits and OMP_NUM_THREADS."""
    from joblib import cpu_count

    limit = os.environ.get("OMP_NUM_THREADS", "")
    core_count = int(cpu_count())
    return min(core_count, int(limit)) if limit.isdigit() and int(limit) else core_count


def resolve_n_jobs(n_jobs: int | None) -> int:
    """Return `n_jobs` as a core count: None and -1 mean all cores, -2 all but one."""
    if n_jobs is None:
        return count_usable_cores()
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise EvofitError(f"n_jobs must be a nonzero integer (-1 for all cores); got {n_jobs!r}.")
    return int(n_jobs) if n_jobs > 0 else max(1, count_usable_cores() + 1 + int(n_jobs))


class _ForkSafeLock:
    """A reentrant `lock` that a forked child replaces, since its owner may not exist there."""

    def __init__(self) -> None:
        self._reset_lock()
        register_fork_handler(self._reset_lock)

    def _reset_lock(self) -> None:
        self.lock = threading.RLock()


class _BlasThreadLimiter(_ForkSafeLock):
    """Limits BLAS to one thread. The limit is process-wide, so it is reference-counted."""

    _reference_count = 0
    _controller: Any = None
    _limiter: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if self._controller is None:
                import scipy.linalg  # noqa: F401  SciPy's own BLAS must be loaded to be found.
                from threadpoolctl import ThreadpoolController

                self._controller = ThreadpoolController().select(user_api="blas")
            if not self._reference_count:
                self._limiter = self._controller.limit(limits=1)
            self._reference_count += 1
        try:
            yield
        finally:
            with self.lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._limiter.restore_original_limits()


limit_blas_threads = _BlasThreadLimiter()
# Serialises short calls from several threads. Such a call releases the GIL hundreds of times, and
# under contention each release is a context switch, which halves the total throughput.
short_call_mutex = _ForkSafeLock()
