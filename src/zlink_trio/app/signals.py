"""SIGINT and SIGTERM: the first drains, the second forces, and a later one ends the process."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

import trio

_FORCED_STOP_SECONDS = 1.0  # What a forced stop gets before another signal counts.


@contextlib.contextmanager
def stopping_on_signals(drain: Callable[[], None], force: Callable[[], None]) -> Iterator[None]:
    """Take both signals for the length of the block, if this is the main thread.

    trio's own receiver needs the loop, and so could not end a process whose loop is stuck.
    """
    token = trio.lowlevel.current_trio_token()
    arrivals: list[float] = []

    def on_signal(number: int, frame: object) -> None:
        now = time.monotonic()
        if len(arrivals) < 2:
            token.run_sync_soon(force if arrivals else drain)
            arrivals.append(now)
        elif now - arrivals[1] >= _FORCED_STOP_SECONDS:
            with contextlib.suppress(OSError):
                os.write(2, b"zlink-trio: the forced stop is stuck; exiting\n")
            os._exit(1)

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, on_signal)
                undo.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield
