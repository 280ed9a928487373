"""The state of a host, which every part may read and watch."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Awaitable, Callable, Iterator
from math import inf
from typing import Any, Final

import attrs
import trio

FAULTS: Final = (Exception, SystemExit, KeyboardInterrupt, BaseExceptionGroup)
"""What ends a service or an embedding block, and still leaves the host able to drain."""


class HostState(enum.StrEnum):
    PREPARING = "preparing"
    SERVING = "serving"
    RELOCATING = "relocating"
    RELOCATED = "relocated"
    DRAINING = "draining"
    STOPPED = "stopped"
    ERROR = "error"


class ForceReason(enum.StrEnum):
    DEADLINE_EXCEEDED = "deadline_exceeded"
    TEARDOWN_FAILED = "teardown_failed"
    STATE_NOT_SAVED = "state_not_saved"
    SERVICE_FAILED = "service_failed"
    INTERRUPTED = "interrupted"


@attrs.frozen
class ShutdownResult:
    """How a host stopped. ``reason`` is ``None`` if all accepted work finished."""

    reason: ForceReason | None = None

    @property
    def forced(self) -> bool:
        return self.reason is not None

    @property
    def exit_code(self) -> int:
        return int(self.forced)


class Lifecycle:
    def __init__(self) -> None:
        self.state = HostState.PREPARING
        self.stop_requested = trio.Event()
        self.stopped = trio.Event()
        self.result = ShutdownResult()
        # These describe the stop, and are settled by whoever asks for it first.
        self.relocate_on_stop = True
        self.stop_timeout: float | None = None
        self.drain_began = inf
        self.deadline = inf
        self._watchers: list[Callable[[HostState], None]] = []

    def watch(self, watcher: Callable[[HostState], None]) -> None:
        """Call ``watcher`` at each change of state, before anything else runs."""
        self._watchers.append(watcher)

    def enter(self, state: HostState) -> None:
        self.state = state
        for watcher in self._watchers:
            watcher(state)

    def request_stop(self, *, relocate: bool = True, timeout: float | None = None) -> None:
        if not self.stop_requested.is_set():
            self.relocate_on_stop = relocate
            self.stop_timeout = timeout
            self.stop_requested.set()

    async def unless_stopped(self, work: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        """Do ``work``, but cancel it if a stop is asked for."""

        async def cancel_on_stop() -> None:
            await self.stop_requested.wait()
            nursery.cancel_scope.cancel()

        with unwrapped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(cancel_on_stop)
                await work(*arguments)
                nursery.cancel_scope.cancel()

    def mark_forced(self, reason: ForceReason) -> None:
        """Record that the stop is not clean. The first reason stands, unless it hides a loss."""
        late = self.result.reason in (ForceReason.DEADLINE_EXCEEDED, ForceReason.TEARDOWN_FAILED)
        if not self.result.forced or (late and reason is ForceReason.STATE_NOT_SAVED):
            self.result = ShutdownResult(reason)

    def time_at(self, share: float) -> float:
        """When ``share`` of the time for draining has passed."""
        return self.drain_began + share * (self.deadline - self.drain_began)


@contextlib.contextmanager
def unwrapped() -> Iterator[None]:
    """Take a lone error out of the group that the nursery in this block puts around it."""
    try:
        yield
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        cause = group.exceptions[0]
        context = cause.__context__
        try:
            raise cause
        finally:
            cause.__context__ = context
