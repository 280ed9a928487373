"""The service tree: start in order, drain, then tear down in reverse.

Each service sits in a shielded scope. A plain cancel would stop siblings in any order, so
cancellation reaches only the coordinator, which passes it on one service at a time.
"""

from __future__ import annotations

import enum
import logging
from typing import Any, Protocol

import attrs
import trio

from zlink_trio.contracts import InvalidOperation
from zlink_trio.contracts.errors import sole_cause
from zlink_trio.hosting.lifecycle import FAULTS, ForceReason, HostState, Lifecycle

log = logging.getLogger("zlink.runtime.host")

PATIENCE = 10.0  # Seconds after which a service that is slow to start or to end is named.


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


# The share of the stop's time after which the next stage begins to drain, done or not. A stage
# that overruns carries on beside the later ones: only the deadline cuts work off.
_SHARES = {Stage.EDGE: 0.4, Stage.USER: 0.4, Stage.OBJECTS: 0.9}


@attrs.define
class _Entry:
    """One service, and the ``task_status`` that it is given.

    ``nursery.start`` will not do: a task that reports itself ready just as its starter is cancelled
    stays under the starter, where a shielded one would never end.
    """

    stage: Stage
    name: str
    service: Any
    scope: trio.CancelScope = attrs.Factory(lambda: trio.CancelScope(shield=True))
    settled: trio.Event = attrs.Factory(trio.Event)
    drained: trio.Event = attrs.Factory(trio.Event)
    ended: trio.Event = attrs.Factory(trio.Event)
    ready: bool = False
    draining: bool = False
    failed: bool = False

    def started(self, value: object = None) -> None:
        self.ready = True
        self.settled.set()


class ServiceTree:
    def __init__(self, lifecycle: Lifecycle, shutdown_timeout: float, drain_delay: float) -> None:
        self._lifecycle = lifecycle
        self._timeout = shutdown_timeout
        self._delay = drain_delay
        self._entries: list[_Entry] = []
        self._launched: list[_Entry] = []
        self._drain_scope = trio.CancelScope()
        self.crash: BaseException | None = None

    def add(self, stage: Stage, name: str, service: HostedService) -> None:
        self._entries.append(_Entry(stage, name, service))

    def force(self) -> None:
        """Stop without waiting for accepted work."""
        self._lifecycle.mark_forced(ForceReason.INTERRUPTED)
        self._lifecycle.request_stop()
        self._drain_scope.cancel()

    def fail(self, name: str, error: BaseException) -> None:
        """A service broke. The others still drain, so that it loses no room."""
        if self.crash is not None or self._lifecycle.state is not HostState.PREPARING:
            log.error("service %s failed", name, exc_info=error)  # A failed start raises instead.
        self.crash = self.crash or error
        self._lifecycle.mark_forced(ForceReason.SERVICE_FAILED)
        self._lifecycle.request_stop()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Serve until stopped. A failed start unwinds, and raises its cause."""
        lifecycle = self._lifecycle
        failed_start = None
        async with trio.open_nursery() as nursery:
            try:
                await lifecycle.unless_stopped(self._start, nursery)
                if (failed_start := self.crash) is None:
                    if not lifecycle.stop_requested.is_set():
                        lifecycle.enter(HostState.SERVING)
                    task_status.started()
                    await lifecycle.stop_requested.wait()
                    await self._drain()
            except BaseException:
                lifecycle.mark_forced(ForceReason.INTERRUPTED)
                lifecycle.request_stop()
                raise
            finally:
                with trio.CancelScope(shield=True):
                    for entry in reversed(self._launched):
                        await self._tear_down(entry)
        if failed_start is not None:
            raise failed_start

    async def _start(self, nursery: trio.Nursery) -> None:
        for entry in sorted(self._entries, key=lambda entry: entry.stage):
            if self._lifecycle.stop_requested.is_set():
                return
            self._launched.append(entry)
            nursery.start_soon(self._run_service, entry, name=entry.name)
            if not await _in_good_time(entry.settled):
                log.warning("%s has not called task_status.started() yet", entry.name)
                await entry.settled.wait()

    async def _run_service(self, entry: _Entry) -> None:
        try:
            with entry.scope:
                await entry.service.run(task_status=entry)
                if not entry.ready:
                    raise InvalidOperation(
                        f"{entry.name}.run returned without calling task_status.started()"
                    )
        except FAULTS as error:
            entry.failed = True
            if entry.scope.cancel_called:
                log.error("service %s failed to close", entry.name, exc_info=sole_cause(error))
                self._lifecycle.mark_forced(ForceReason.TEARDOWN_FAILED)
            else:
                self.fail(entry.name, sole_cause(error))
        finally:
            entry.settled.set()
            entry.ended.set()

    async def _tear_down(self, entry: _Entry) -> None:
        entry.scope.cancel()
        if not await _in_good_time(entry.ended):
            log.warning("%s has not ended though cancelled; closing the others", entry.name)
            self._lifecycle.mark_forced(ForceReason.TEARDOWN_FAILED)

    async def _drain(self) -> None:
        lifecycle = self._lifecycle
        timeout = self._timeout if lifecycle.stop_timeout is None else lifecycle.stop_timeout
        delay = min(self._delay, timeout / 2) if lifecycle.state is not HostState.PREPARING else 0
        lifecycle.drain_began = trio.current_time() + delay
        lifecycle.deadline = self._drain_scope.deadline = trio.current_time() + timeout
        for entry in self._launched:
            if not entry.ready:  # The stop came while it was starting.
                await self._tear_down(entry)
        lifecycle.enter(HostState.DRAINING)
        running = [e for e in self._launched if e.ready and hasattr(e.service, "drain")]
        with self._drain_scope:
            await trio.sleep_until(lifecycle.drain_began)
            async with trio.open_nursery() as nursery:
                for stage in reversed(Stage):
                    entries = [entry for entry in reversed(running) if entry.stage is stage]
                    # Every listener closes its intake at once; other services go one by one.
                    for step in [entries] if stage is Stage.EDGE else [[e] for e in entries]:
                        for entry in step:
                            await nursery.start(self._drain_service, entry)
                        with trio.move_on_at(lifecycle.time_at(_SHARES.get(stage, 0.95))):
                            for entry in step:
                                await entry.drained.wait()
        if self._drain_scope.cancelled_caught:
            lifecycle.mark_forced(ForceReason.DEADLINE_EXCEEDED)
            stuck = ", ".join(entry.name for entry in running if entry.draining)
            log.warning("forcing the stop; still at work: %s", stuck or "nothing")

    async def _drain_service(self, entry: _Entry, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        entry.draining = True
        try:
            if not entry.failed:
                await entry.service.drain()
        except (Exception, SystemExit) as error:
            log.error("service %s failed to drain", entry.name, exc_info=sole_cause(error))
            self._lifecycle.mark_forced(ForceReason.TEARDOWN_FAILED)
        entry.draining = False
        entry.drained.set()


async def _in_good_time(event: trio.Event) -> bool:
    with trio.move_on_after(PATIENCE):
        await event.wait()
    return event.is_set()
