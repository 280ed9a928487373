"""The service tree: start in order, drain, then tear down in reverse.

Each started service sits in a shielded scope. A plain cancel would stop siblings in any order, so
cancellation reaches only the coordinator, which passes it on one service at a time.
"""

from __future__ import annotations

import enum
import logging
from typing import Any, Protocol

import attrs
import trio

from zlink_trio.contracts.errors import sole_cause
from zlink_trio.hosting.lifecycle import ForceReason, HostState, Lifecycle

log = logging.getLogger("zlink.runtime.host")


class HostedService(Protocol):
    """Runs for as long as the host. It may also have ``async def drain(self)``.

    ``run`` calls ``task_status.started()`` once ready and is cancelled at tear-down. ``drain``
    closes the service's intake and returns when accepted work is done.
    """

    async def run(self, task_status: trio.TaskStatus[None]) -> None: ...


class Stage(enum.IntEnum):
    """Start order. Services of one stage start in the order they were added."""

    RESOURCES = enum.auto()
    MESH = enum.auto()
    LOCATIONS = enum.auto()
    CHANNELS = enum.auto()
    OBJECTS = enum.auto()
    ANNOUNCE = enum.auto()
    USER = enum.auto()
    EDGE = enum.auto()
    MONITORING = enum.auto()


# The share of the stop's time after which the next stage begins to drain, done or not. A stage
# that overruns carries on beside the later ones: only the deadline cuts work off.
_SHARES = {Stage.MONITORING: 0.4, Stage.EDGE: 0.4, Stage.USER: 0.4, Stage.OBJECTS: 0.9}


@attrs.define
class _Entry:
    stage: Stage
    name: str
    service: Any
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    ended: trio.Event = attrs.Factory(trio.Event)
    started: bool = False
    draining: bool = False


class ServiceTree:
    def __init__(self, lifecycle: Lifecycle, shutdown_timeout: float, drain_delay: float) -> None:
        self._lifecycle = lifecycle
        self._timeout = shutdown_timeout
        self._delay = drain_delay
        self._entries: list[_Entry] = []
        self._drain_scope = trio.CancelScope()
        self.crash: BaseException | None = None

    def add(self, stage: Stage, name: str, service: HostedService) -> None:
        self._entries.append(_Entry(stage, name, service))

    def force(self) -> None:
        """Stop without waiting for accepted work."""
        self._lifecycle.mark_forced(ForceReason.INTERRUPTED)
        self._lifecycle.request_stop()
        self._drain_scope.cancel()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        lifecycle = self._lifecycle
        self._entries.sort(key=lambda entry: entry.stage)
        async with trio.open_nursery() as nursery:
            try:
                if await self._start(nursery):
                    lifecycle.enter(HostState.SERVING)
                elif self.crash is not None:
                    raise self.crash
                task_status.started()
                await lifecycle.stop_requested.wait()
                await self._drain()
            except trio.Cancelled:
                lifecycle.mark_forced(ForceReason.INTERRUPTED)
                raise
            finally:
                with trio.CancelScope(shield=True):
                    for entry in reversed(self._entries):
                        if entry.started:
                            entry.scope.cancel()
                            await entry.ended.wait()

    async def _start(self, nursery: trio.Nursery) -> bool:
        """Start every service, unless a stop is asked for first."""

        async def abort_on_stop() -> None:
            await self._lifecycle.stop_requested.wait()
            starting.cancel_scope.cancel()

        async with trio.open_nursery() as starting:
            starting.start_soon(abort_on_stop)
            for entry in self._entries:
                await nursery.start(self._run_service, entry, name=entry.name)
                entry.started = entry.scope.shield = True
            starting.cancel_scope.cancel()
        return not self._lifecycle.stop_requested.is_set()

    async def _run_service(self, entry: _Entry, task_status: trio.TaskStatus[None]) -> None:
        try:
            with entry.scope:
                await entry.service.run(task_status=task_status)
        except Exception as error:
            if not entry.started:
                raise
            log.error("hosted service %s failed", entry.name, exc_info=sole_cause(error))
            if entry.scope.cancel_called:
                self._lifecycle.mark_forced(ForceReason.TEARDOWN_FAILED)
            else:
                # The others still drain, so that one broken service loses no room.
                self.crash = self.crash or sole_cause(error)
                self._lifecycle.mark_forced(ForceReason.SERVICE_FAILED)
                self._lifecycle.request_stop()
        finally:
            entry.ended.set()

    async def _drain(self) -> None:
        lifecycle = self._lifecycle
        timeout = self._timeout if lifecycle.stop_timeout is None else lifecycle.stop_timeout
        delay = min(self._delay, timeout / 2) if lifecycle.state is not HostState.PREPARING else 0
        lifecycle.drain_began = trio.current_time() + delay
        lifecycle.deadline = self._drain_scope.deadline = trio.current_time() + timeout
        lifecycle.enter(HostState.DRAINING)
        running = [e for e in self._entries if e.started and hasattr(e.service, "drain")]
        with self._drain_scope:
            await trio.sleep_until(lifecycle.drain_began)
            async with trio.open_nursery() as nursery:
                for stage in reversed(Stage):
                    entries = [entry for entry in reversed(running) if entry.stage is stage]
                    # Every listener closes its intake at once; other services go one by one.
                    steps = [entries] if stage is Stage.EDGE else [[e] for e in entries]
                    for step in steps:
                        done = [await nursery.start(self._drain_service, e) for e in step]
                        with trio.move_on_at(lifecycle.time_at(_SHARES.get(stage, 0.95))):
                            for event in done:
                                await event.wait()
        if self._drain_scope.cancelled_caught:
            lifecycle.mark_forced(ForceReason.DEADLINE_EXCEEDED)
            stuck = ", ".join(entry.name for entry in running if entry.draining)
            log.warning("forcing the stop; still at work: %s", stuck or "nothing")

    async def _drain_service(self, entry: _Entry, task_status: trio.TaskStatus[trio.Event]) -> None:
        done = trio.Event()
        task_status.started(done)
        entry.draining = True
        try:
            if not entry.ended.is_set():
                await entry.service.drain()
        except Exception as error:
            log.error("hosted service %s failed to drain", entry.name, exc_info=sole_cause(error))
            self._lifecycle.mark_forced(ForceReason.TEARDOWN_FAILED)
        entry.draining = False
        done.set()
