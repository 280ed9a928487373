"""Measures the loop's lag from a thread, and logs the stack of code that blocks the loop.

The path of a busy loop is untouched. When the loop is idle the thread rests too, and an instrument
that lasts for one task step wakes it.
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
from zlink_trio.net.alarms import clock_is_virtual

log = logging.getLogger("zlink.runtime.loop")

_TICKS = 5  # Looks taken within the threshold.


class Watchdog(trio.abc.Instrument):
    def __init__(self, threshold: float, telemetry: Telemetry) -> None:
        self._threshold = threshold
        self._lag = telemetry.histogram("host.loop.lag")
        self._blocked = telemetry.counter("host.loop.blocked", "{event}")
        self._loop_thread = threading.get_ident()
        self._token = trio.lowlevel.current_trio_token()
        self._stopping = threading.Event()
        self._unanswered = 0.0  # Ticks since the loop was asked for a sign of life.
        self._awake = threading.Event()
        self._awake.set()
        self._next_rest = 0.0
        self._since = _clocks()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        if clock_is_virtual():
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
                self._since = _clocks()
                if self._stopping.wait(tick):
                    return
                self._awake.wait()
                # We wake late if the process was suspended, which is nobody's fault and counts as
                # one tick, or if C code held the GIL, which shows as CPU time.
                spent = min(now - then for now, then in zip(_clocks(), self._since, strict=True))
                self._look(max(1, spent / tick))

    def _look(self, ticks: float) -> None:
        frame = sys._current_frames().get(self._loop_thread)
        if frame is None or _waits_for_io(frame):
            # Asking wakes the loop, and one with light work would end each rest at once.
            if (now := time.perf_counter()) >= self._next_rest:
                self._next_rest = now + self._threshold
                self._token.run_sync_soon(self._rest)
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

    def _rest(self) -> None:
        self._awake.clear()
        trio.lowlevel.add_instrument(self)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        trio.lowlevel.remove_instrument(self)
        self._since = _clocks()
        self._awake.set()


def _clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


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
