"""Measures the loop's lag from a thread, and logs the stack of code that blocks the loop.

The loop's own path is untouched, and a loop that is waiting for I/O is not even woken.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
import traceback
from types import FrameType, TracebackType

import trio

from zlink_trio.hosting.telemetry import Telemetry

log = logging.getLogger("zlink.runtime.loop")

_TICKS = 5  # Looks taken within the threshold.


class Watchdog:
    def __init__(self, threshold: float, telemetry: Telemetry) -> None:
        self._threshold = threshold
        self._lag = telemetry.histogram("host.loop.lag")
        self._blocked = telemetry.counter("host.loop.blocked", "{event}")
        self._loop_thread = threading.get_ident()
        self._token = trio.lowlevel.current_trio_token()
        self._stopping = threading.Event()
        self._unanswered = 0.0  # Ticks since the loop was asked for a sign of life.

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        if hasattr(trio.lowlevel.current_clock(), "autojump_threshold"):
            return  # On a virtual clock real time means nothing, and pings would upset its order.
        thread = threading.Thread(target=self._watch, name="zlink watchdog", daemon=True)
        thread.start()
        try:
            await trio.sleep_forever()
        finally:
            self._stopping.set()
            thread.join(1)  # It ends at once; it could linger only inside a log handler.

    def _watch(self) -> None:
        tick = self._threshold / _TICKS
        with contextlib.suppress(trio.RunFinishedError):
            while True:
                wall, cpu = time.perf_counter(), time.process_time()
                if self._stopping.wait(tick):
                    return
                # We wake late if the process was suspended, which is nobody's fault and counts as
                # one tick, or if C code held the GIL, which shows as CPU time.
                spent = min(time.perf_counter() - wall, time.process_time() - cpu)
                self._look(max(1, spent / tick))

    def _look(self, ticks: float) -> None:
        frame = sys._current_frames().get(self._loop_thread)
        if frame is None or _waits_for_io(frame):
            return
        before = self._unanswered
        self._unanswered += ticks
        if not before:
            self._token.run_sync_soon(self._answer, time.perf_counter())
        if before < _TICKS <= before + ticks:
            self._blocked.value += 1
            log.warning(
                "the loop has been blocked for about %.0f ms; move this work to Workers.run",
                self._threshold * 1000,
                exc_info=_where(frame),
            )

    def _answer(self, asked: float) -> None:
        self._unanswered = 0
        self._lag.record(time.perf_counter() - asked)


class LoopBlocked(Exception):
    """Never raised: it carries the blocked stack, which every log handler shows as a traceback."""


def _where(frame: FrameType) -> LoopBlocked:
    stack = None
    for caller, line in traceback.walk_stack(frame):
        if caller.f_globals.get("__name__") == "trio._core._run":
            break
        stack = TracebackType(stack, caller, caller.f_lasti, line or 0)
    return LoopBlocked("the loop was here").with_traceback(stack)


def _waits_for_io(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return frame.f_code.co_name == "get_events" and module.startswith("trio.")
