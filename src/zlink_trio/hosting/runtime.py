"""What application code may ask of its own host: move the objects away, or stop."""

from __future__ import annotations

import contextlib
import enum
import logging
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Protocol

import attrs
import trio

from zlink_trio.hosting.lifecycle import HostState, Lifecycle, ShutdownResult
from zlink_trio.hosting.observers import Observer
from zlink_trio.hosting.telemetry import Telemetry

_ENDED = (HostState.STOPPED, HostState.ERROR)


class BlockedReason(enum.StrEnum):
    TARGET_UNAVAILABLE = "target_unavailable"
    STORE_UNAVAILABLE = "store_unavailable"
    STATE_INCOMPATIBLE = "state_incompatible"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    RUNTIME_NOT_READY = "runtime_not_ready"
    SHUTDOWN_REQUESTED = "shutdown_requested"
    OPERATION_IN_PROGRESS = "operation_in_progress"


@attrs.frozen
class RelocationResult:
    """``moved`` Spots and lone actors left the host; ``reason`` says why ``remaining`` did not."""

    moved: int = 0
    remaining: int = 0
    reason: BlockedReason | None = None

    @property
    def blocked(self) -> bool:
        return self.reason is not None


@attrs.frozen
class HostStatus:
    """``deadline`` is that of a stop; ``relocation`` and ``shutdown`` are the latest results."""

    sequence: int
    observed_at: datetime
    state: HostState
    deadline: datetime | None
    relocation: RelocationResult | None
    shutdown: ShutdownResult | None

    @property
    def ready(self) -> bool:
        return self.state is HostState.SERVING

    @property
    def accepting_work(self) -> bool:
        return self.state in (HostState.SERVING, HostState.RELOCATING, HostState.RELOCATED)


class Relocator(Protocol):
    async def relocate(self, version: int | None, timeout: float) -> RelocationResult: ...


class FrameworkRuntime:
    """The running host."""

    def __init__(self, lifecycle: Lifecycle, telemetry: Telemetry) -> None:
        self._lifecycle = lifecycle
        self._telemetry = telemetry
        self._relocator: Relocator | None = None
        self._relocation: RelocationResult | None = None
        self._drain_began: float | None = None
        self._deadline: datetime | None = None
        self._feed = telemetry.feed("host", "host", self._snapshot)
        lifecycle.watch(self._entered)
        for state in HostState:
            telemetry.gauge("host.state", "{runtime}", partial(self._is_in, state), state=state)

    @property
    def state(self) -> HostState:
        return self._lifecycle.state

    def status(self) -> HostStatus:
        return self._feed.snapshot()

    def observe(self) -> Observer[HostStatus]:
        """The present status, then each change; the iteration ends after the final result."""
        return self._feed.observe()

    async def relocate(
        self, *, version: int | None = None, timeout: float = 30.0
    ) -> RelocationResult:
        """Move every movable object to peers, and keep running.

        With ``version``, only peers of exactly that application version take them. Concurrent
        calls for one version share a result, and cancelling a call ends only its wait.
        """
        _check_timeout(timeout)
        began = trio.current_time()
        result = await self._relocate(version, timeout)
        if result is not self._relocation:  # Calls that share a result report it once.
            self._relocation = result
            mode = "planned_maintenance" if version is None else "rolling_update"
            outcome = "blocked" if result.blocked else "relocated"
            self._report("relocation", began, outcome, result.reason, mode=mode)
            self._telemetry.event(
                "host.relocation_changed", outcome=outcome, **attrs.asdict(result)
            )
            self._feed.changed(final=True)
        return result

    async def _relocate(self, version: int | None, timeout: float) -> RelocationResult:
        await trio.lowlevel.checkpoint()
        if self._lifecycle.stop_requested.is_set():
            return RelocationResult(reason=BlockedReason.SHUTDOWN_REQUESTED)
        if self.state is HostState.PREPARING:
            return RelocationResult(reason=BlockedReason.RUNTIME_NOT_READY)
        if self._relocator is None:
            return RelocationResult()
        return await self._relocator.relocate(version, timeout)

    def request_shutdown(self, *, relocate: bool = True, timeout: float | None = None) -> None:
        """Begin the stop without waiting: the form for handlers, which the stop waits for."""
        if timeout is not None:
            _check_timeout(timeout)
        self._lifecycle.request_stop(relocate=relocate, timeout=timeout)

    async def shutdown(
        self, *, relocate: bool = True, timeout: float | None = None
    ) -> ShutdownResult:
        """Stop the host and wait. ``relocate=False`` parks objects instead of moving them.

        The first call settles the options; all calls get the same result.
        """
        self.request_shutdown(relocate=relocate, timeout=timeout)
        await self._lifecycle.stopped.wait()
        return self._lifecycle.result

    def _is_in(self, state: HostState) -> bool:
        return self.state is state

    def _snapshot(self, sequence: int, observed_at: datetime) -> HostStatus:
        shutdown = self._lifecycle.result if self.state in _ENDED else None
        return HostStatus(
            sequence, observed_at, self.state, self._deadline, self._relocation, shutdown
        )

    def _entered(self, state: HostState) -> None:
        reason = self._lifecycle.result.reason if state in _ENDED else None
        if state is HostState.DRAINING:
            self._drain_began = trio.current_time()
            with contextlib.suppress(OverflowError):  # No limit at all.
                left = timedelta(seconds=self._lifecycle.deadline - self._drain_began)
                self._deadline = datetime.now(UTC) + left
        elif state in _ENDED and self._drain_began is not None:
            outcome = "force_stopped" if reason else "stopped"
            self._report("shutdown", self._drain_began, outcome, reason)
        if self._drain_began is not None:
            level = logging.WARNING if reason else logging.INFO
            self._telemetry.event("host.termination_changed", level, state=state, reason=reason)
        elif state not in _ENDED:  # A failed start speaks through its exception.
            self._telemetry.event("host.state_changed", state=state)
        self._feed.changed(final=state in _ENDED)

    def _report(
        self, operation: str, began: float, outcome: str, reason: str | None, **labels: str
    ) -> None:
        durations = self._telemetry.histogram(
            f"host.{operation}.duration", "s", outcome=outcome, **labels
        )
        durations.record(trio.current_time() - began)
        if reason is not None:
            name = "host.shutdown.forced" if operation == "shutdown" else "host.relocation.blocked"
            self._telemetry.counter(name, "{operation}", reason=reason, **labels).value += 1


def _check_timeout(timeout: object) -> None:
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}")
