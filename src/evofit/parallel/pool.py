"""The pool interface, the inline pool, and retries."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Self

type TaskResults = list[tuple[Any, Any]]

# Waits are short, because on Windows Ctrl-C does not interrupt a wait on a lock.
POLL_TIMEOUT_SECONDS = 0.1


@dataclass(frozen=True)
class TaskFailure:
    """The result of a task that raised or timed out, or whose worker died (`crashed`)."""

    message: str
    traceback: str = ""
    crashed: bool = False

    @classmethod
    def from_exception(cls, error: BaseException) -> TaskFailure:
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


class Pool(ABC):
    """Runs up to `worker_count` tasks at a time."""

    worker_count = 1
    running_count = 0
    is_blocking = False  # whether `collect_results` runs the task itself, for any length of time

    def has_capacity(self) -> bool:
        return self.running_count < self.worker_count

    @abstractmethod
    def submit_task(self, key: Any, argument: Any) -> None:
        """Start a task. Call this only while `has_capacity()` is true."""

    @abstractmethod
    def collect_results(self) -> TaskResults:
        """Return (key, result or TaskFailure) of finished tasks; empty after a short timeout."""

    @abstractmethod
    def close(self) -> None:
        """Stop all running tasks."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class InlinePool(Pool):
    """Runs each task in the caller's thread."""

    is_blocking = True

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def submit_task(self, key: Any, argument: Any) -> None:
        self._key, self._argument, self.running_count = key, argument, 1

    def collect_results(self) -> TaskResults:
        self.running_count = 0
        try:
            return [(self._key, self._function(self._argument))]
        except Exception as error:
            return [(self._key, TaskFailure.from_exception(error))]

    def close(self) -> None:
        self.running_count = 0


class _Attempt(NamedTuple):
    key: Any
    argument: Any
    retries_left: int


class RetryingPool(Pool):
    """Resubmits a task whose worker died. Its argument must not change until it finishes."""

    def __init__(self, pool: Pool, max_retries: int) -> None:
        self._pool, self._max_retries = pool, max_retries
        self.worker_count = pool.worker_count

    def submit_task(self, key: Any, argument: Any) -> None:
        self._submit_attempt(_Attempt(key, argument, self._max_retries))

    def _submit_attempt(self, attempt: _Attempt) -> None:
        self._pool.submit_task(attempt, attempt.argument)
        self.running_count = self._pool.running_count

    def collect_results(self) -> TaskResults:
        results = []
        for attempt, result in self._pool.collect_results():
            if isinstance(result, TaskFailure) and result.crashed and attempt.retries_left:
                self._submit_attempt(attempt._replace(retries_left=attempt.retries_left - 1))
            else:
                results.append((attempt.key, result))
        self.worker_count, self.running_count = self._pool.worker_count, self._pool.running_count
        return results

    def close(self) -> None:
        self._pool.close()
        self.running_count = 0


def drain_queue[T](queue: SimpleQueue[T]) -> list[T]:
    """Return all queued items, waiting up to POLL_TIMEOUT_SECONDS for the first."""
    try:
        items = [queue.get(timeout=POLL_TIMEOUT_SECONDS)]
    except Empty:
        return []
    while not queue.empty():
        items.append(queue.get())
    return items
