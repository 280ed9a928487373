"""The state of a host, which every part may read and watch."""

from __future__ import annotations

import enum
import logging
from collections.abc import Callable
from math import inf

import attrs
import trio

log = logging.getLogger("zlink.runtime.host")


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
        log.debug("host is %s", state)
        for watcher in self._watchers:
            watcher(state)

    def request_stop(self, *, relocate: bool = True, timeout: float | None = None) -> None:
        if not self.stop_requested.is_set():
            self.relocate_on_stop = relocate
            self.stop_timeout = timeout
            self.stop_requested.set()

    def mark_forced(self, reason: ForceReason) -> None:
        """Record that the stop is not clean. The first reason stands."""
        if not self.result.forced:
            self.result = ShutdownResult(reason)

    def time_at(self, share: float) -> float:
        """When ``share`` of the time for draining has passed."""
        return self.drain_began + share * (self.deadline - self.drain_began)
