"""What a cluster watches for the test: unexpected errors, and threads that the clock must await."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from math import inf

import trio
import trio.testing


class HandlerErrors(logging.Handler):
    """Hears of each exception that a handler did not raise on purpose, and cancels the test."""

    def __init__(self, test: trio.CancelScope) -> None:
        super().__init__()
        self.unexpected: list[BaseException] = []
        self._test = test
        self._expected: list[tuple[type[BaseException], list[BaseException]]] = []

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if error is None or not getattr(record, "zlink_handler_error", False):
            return
        for kind, caught in reversed(self._expected):
            if isinstance(error, kind):
                caught.append(error)
                return
        error.add_note(f"in the test cluster, {record.getMessage()}")
        self.unexpected.append(error)
        self._test.cancel()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        log = logging.getLogger("zlink")
        log.addHandler(self)
        try:
            yield
        finally:
            log.removeHandler(self)

    @contextlib.contextmanager
    def expecting(self, kind: type[BaseException]) -> Iterator[list[BaseException]]:
        caught: list[BaseException] = []
        self._expected.append((kind, caught))
        try:
            yield caught
        finally:
            self._expected = [entry for entry in self._expected if entry[1] is not caught]
        if not caught:
            raise AssertionError(f"no handler raised {kind.__name__}")


class _ClockBrake(trio.abc.Instrument):
    def __init__(self, clock: trio.testing.MockClock, busy: Callable[[], bool]) -> None:
        self._clock = clock
        self._busy = busy
        self._threads = trio.to_thread.current_default_thread_limiter()
        self._released_to: float | None = None

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self.hold(self._threads.borrowed_tokens > 0 or self._busy())

    def hold(self, held: bool) -> None:
        if held and self._released_to is None:
            self._released_to, self._clock.autojump_threshold = self._clock.autojump_threshold, inf
        elif not held and self._released_to is not None:
            self._clock.autojump_threshold, self._released_to = self._released_to, None


@contextlib.contextmanager
def clock_held_while(busy: Callable[[], bool]) -> Iterator[None]:
    """A task that waits for a thread looks idle, and a virtual clock would jump to its timeout."""
    clock = trio.lowlevel.current_clock()
    if not isinstance(clock, trio.testing.MockClock):
        yield
        return
    brake = _ClockBrake(clock, busy)
    trio.lowlevel.add_instrument(brake)
    try:
        yield
    finally:
        trio.lowlevel.remove_instrument(brake)
        brake.hold(False)
