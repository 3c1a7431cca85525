"""Signal handling that turns SIGINT, SIGTERM, SIGHUP and the deadline into a graceful stop."""

import signal
import sys
import threading
from typing import Any, ClassVar, Self

from evofit.utils.concurrency import register_fork_handler

_TERMINATION_SIGNALS = [signal.SIGTERM] + ([] if sys.platform == "win32" else [signal.SIGHUP])


class StopRequested(BaseException):
    """Not an Exception, so that an objective's `except Exception` does not catch it."""


class InterruptHandler:
    """Within this context a signal only sets `stop_reason`, so no record is partly written.

    While `raise_on_signal` is set, it also raises `StopRequested`. A second SIGINT raises
    KeyboardInterrupt. No handler is installed outside the main thread, or over the user's own.
    """

    # After one, the caller gets its result and may save it, but cannot start another search.
    _termination_signal = 0
    _active_handlers: ClassVar[list[InterruptHandler]] = []

    def __init__(self) -> None:
        self.stop_reason: str | None = None
        self.raise_on_signal = self.has_raised = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if InterruptHandler._termination_signal:
            raise SystemExit(128 + InterruptHandler._termination_signal)
        InterruptHandler._active_handlers.append(self)
        self._install_handler(signal.SIGINT, signal.default_int_handler)
        for signum in _TERMINATION_SIGNALS:
            self._install_handler(signum, signal.SIG_DFL)
        return self

    def set_alarm(self, seconds: float) -> None:
        if sys.platform != "win32" and self._install_handler(signal.SIGALRM, signal.SIG_DFL):
            signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3))

    def _install_handler(self, signum: int, default_handler: Any) -> bool:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signum) == default_handler:
            self._previous_handlers[signum] = signal.signal(signum, self._handle_signal)
        return signum in self._previous_handlers

    def _handle_signal(self, signum: int, _frame: object) -> None:
        if signum in _TERMINATION_SIGNALS:
            InterruptHandler._termination_signal = signum
        if signum not in (signal.SIGINT, *_TERMINATION_SIGNALS):
            self.stop_reason = self.stop_reason or "time budget"
        # A closing terminal sends SIGHUP twice: from the shell, and from the kernel.
        elif self.stop_reason == "interrupted" and signum in (signal.SIGINT, signal.SIGTERM):
            raise KeyboardInterrupt
        else:
            self.stop_reason = "interrupted"
        if self.raise_on_signal:
            self.raise_on_signal, self.has_raised = False, True
            raise StopRequested

    def __exit__(self, *_: object) -> None:
        if sys.platform != "win32" and signal.SIGALRM in self._previous_handlers:
            signal.setitimer(signal.ITIMER_REAL, 0)
        self._restore_handlers()
        InterruptHandler._active_handlers.remove(self)

    def _restore_handlers(self) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    @classmethod
    def _reset_after_fork(cls) -> None:
        """A child forked during a search takes no part in it, so it gets the default handlers."""
        cls._termination_signal = 0
        for handler in cls._active_handlers:
            handler._restore_handlers()


register_fork_handler(InterruptHandler._reset_after_fork)
