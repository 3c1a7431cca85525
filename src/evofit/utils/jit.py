"""Numba compilation, with parallel kernels that are safe under threads and forks."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from types import FunctionType
from typing import Any, cast

import numba

from evofit.utils.concurrency import is_forked

# Every `fastmath` flag except those that assume no NaN or infinity.
_FASTMATH_FLAGS = {"contract", "reassoc", "nsz", "arcp"}
# Numba's fallback thread pool aborts the process when two threads enter it at once.
_THREAD_POOL_LOCK = threading.RLock()


def compile_kernel[F: Callable[..., Any]](
    *, parallel: bool = False, inline: bool = False
) -> Callable[[F], F]:
    """Return an `njit` decorator that caches on disk if a cache directory is writable.

    A parallel kernel must be called from Python, not from another kernel. A kernel that another
    calls should be `inline`, or it may round differently once it is loaded from the cache.
    """

    def wrap_function(function: F) -> F:
        return cast(F, _ParallelKernel(function) if parallel else _apply_njit(function, inline))

    return wrap_function


class _ParallelKernel:
    """Falls back to a serial version in a forked process, where GNU OpenMP cannot run."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._parallel = _apply_njit(function, parallel=True)

    @cached_property
    def _serial(self) -> Any:
        # Numba's cache key is the function's name, without the compile options.
        function = self._parallel.py_func
        copy = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
        copy.__qualname__ = f"{function.__qualname__}_serial"
        return _apply_njit(copy)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._serial if is_forked() else self._parallel)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Forward the dispatcher's attributes, such as `signatures` and `inspect_asm`."""
        return getattr(self._parallel, name)


def _apply_njit(function: Callable[..., Any], inline: bool = False, parallel: bool = False) -> Any:
    options = {"nogil": True, "fastmath": _FASTMATH_FLAGS, "error_model": "numpy"}
    dispatcher = numba.njit(parallel=parallel, forceinline=inline, **options)(function)
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return dispatcher


class KernelThreadScope:
    """Locks Numba's thread pool and sets its size. Every parallel kernel is called inside one."""

    def __init__(self, count: int) -> None:
        self._thread_count = min(count, numba.config.NUMBA_NUM_THREADS)
        self._uses_pool = not is_forked()

    def __enter__(self) -> None:
        if self._uses_pool:
            self._previous_count = numba.get_num_threads()
            if self._thread_count != self._previous_count:
                numba.set_num_threads(self._thread_count)
            _THREAD_POOL_LOCK.acquire()

    def __exit__(self, *_: object) -> None:
        if self._uses_pool:
            _THREAD_POOL_LOCK.release()
            if self._thread_count != self._previous_count:
                numba.set_num_threads(self._previous_count)
