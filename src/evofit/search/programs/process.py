"""Start a program so that neither it nor its descendants outlive the trial.

The program leads a new session, which its descendants stay in when they are orphaned. Those that
leave the session are found by a tag in their environment. The watchdog runs this module.
"""

import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

_TAG_VARIABLE = "EVOFIT_PROCESS_TAG"
_TERMINATION_TIMEOUT = 3  # seconds between SIGTERM and SIGKILL
# Reads the program's pid, then a line at the trial's end. End of file means that evofit was killed.
_WATCHDOG_SCRIPT = 'read pid; read _ || { kill -9 "-$pid"; exec "$@" "${pid:-0}"; }'


@contextmanager
def launch_program(
    arguments: Sequence[str],
    directory: Path,
    environment: Mapping[str, str],
    stdout: IO[bytes],
    stderr: IO[bytes],
) -> Iterator[subprocess.Popen[bytes]]:
    """Yield the running program, and then terminate whatever it has left running.

    A daemon, which has left the session, survives a program that succeeds: other trials may use it.
    """
    tag = uuid.uuid4().hex
    with _run_watchdog(tag) as watchdog:
        process = subprocess.Popen(
            arguments,
            cwd=directory,
            env={**environment, _TAG_VARIABLE: tag},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        has_succeeded = False
        try:
            watchdog.write(b"%d\n" % process.pid)
            yield process
            has_succeeded = process.poll() == 0
        finally:
            _terminate_processes(process.pid, None if has_succeeded else tag, _TERMINATION_TIMEOUT)
            process.wait()
            watchdog.write(b"\n")


@contextmanager
def _run_watchdog(tag: str) -> Iterator[IO[bytes]]:
    """Yield a pipe to a process that kills the program's processes if the pipe closes early."""
    if sys.platform == "win32":
        with Path(os.devnull).open("wb") as null:
            yield null
        return
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "evofit-watchdog", sys.executable, "-P", __file__, tag],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    ) as watchdog:
        assert watchdog.stdin
        yield watchdog.stdin


def _terminate_processes(leader_pid: int, tag: str | None, timeout: float) -> None:
    """Send SIGTERM, and SIGKILL to what is left after `timeout` seconds or a second interrupt."""
    if not (processes := _find_processes(leader_pid, tag)):
        return
    try:
        for process in processes:
            with suppress(psutil.Error):
                process.terminate()
        deadline = time.monotonic() + timeout
        while any(map(_is_running, processes)) and time.monotonic() < deadline:
            time.sleep(0.005)
    finally:
        for process in processes | _find_processes(leader_pid, tag):  # which may have forked since
            with suppress(psutil.Error):
                process.kill()


def _find_processes(leader_pid: int, tag: str | None) -> set[psutil.Process]:
    """Return the session's members. With a `tag`, add tagged processes and all descendants."""
    processes = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            session = pid if sys.platform == "win32" else os.getsid(pid)
            is_member = leader_pid and session == leader_pid
            if is_member or (tag and psutil.Process(pid).environ().get(_TAG_VARIABLE) == tag):
                processes.add(process := psutil.Process(pid))
                processes.update(process.children(recursive=True) if tag else ())
    return processes


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _terminate_processes(int(sys.argv[2]), sys.argv[1], timeout=0)
