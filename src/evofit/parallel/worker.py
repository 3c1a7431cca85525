"""The main loop of a worker process, and its length-prefixed messages."""

import ctypes
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import IO

import cloudpickle

from evofit.parallel.pool import TaskFailure
from evofit.utils.concurrency import register_fork_handler

_PR_SET_PDEATHSIG = 1

# Called in a child, to get SIGKILL when its parent exits. It is resolved at import, because symbol
# lookup is not safe between fork and exec.
set_parent_death_signal: Callable[[], object] | None = None
if sys.platform == "linux":
    set_parent_death_signal = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)


def send_message(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8))
    pipe.write(data)
    pipe.flush()


def receive_message(pipe: IO[bytes]) -> bytes:
    header = pipe.read(8)
    data = pipe.read(size := int.from_bytes(header))
    if len(header) < 8 or len(data) < size:
        raise EOFError
    return data


def serve_requests() -> None:
    """Load the function from the first message, and call it on each later one."""
    # The pipes move to private descriptors, so that the function can use stdin and stdout.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    register_fork_handler(partial(_redirect_to_null, [requests.fileno(), replies.fileno()]))
    if set_parent_death_signal is not None:
        # Exit with the parent even if native code holds the GIL, and be the OOM killer's target.
        set_parent_death_signal()
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    queue: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_forward_requests, args=(requests, queue), daemon=True).start()

    function, load_failure = None, None
    try:
        function = pickle.loads(queue.get())
    except Exception as error:
        load_failure = TaskFailure.from_exception(error)
    send_message(replies, b"")
    while True:
        request = queue.get()
        try:
            reply = cloudpickle.dumps(
                load_failure if function is None else function(pickle.loads(request))
            )
        except Exception as error:
            reply = pickle.dumps(TaskFailure.from_exception(error))
        sys.stdout.flush()
        send_message(replies, reply)


def _redirect_to_null(descriptors: list[int]) -> None:
    """A forked child that kept the pipes open would hide this process's exit from the parent."""
    while descriptors:
        os.dup2(0, descriptors.pop(), inheritable=False)


def _forward_requests(requests: IO[bytes], queue: SimpleQueue[bytes]) -> None:
    """Queue each request, and exit the process when the parent closes the pipe."""
    with suppress(EOFError):
        while True:
            queue.put(receive_message(requests))
    os._exit(0)
