"""What application code may ask of its own host: move the objects away, or stop."""

from __future__ import annotations

import enum
from typing import Protocol

import attrs
import trio

from zlink_trio.hosting.lifecycle import HostState, Lifecycle, ShutdownResult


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


class Relocator(Protocol):
    async def relocate(self, version: int | None, timeout: float) -> RelocationResult: ...


class FrameworkRuntime:
    """The running host."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._relocator: Relocator | None = None

    @property
    def state(self) -> HostState:
        return self._lifecycle.state

    async def relocate(
        self, *, version: int | None = None, timeout: float = 30.0
    ) -> RelocationResult:
        """Move every movable object to peers, and keep running.

        With ``version``, only peers of exactly that application version take them. Concurrent
        calls for one version share a result, and cancelling a call ends only its wait.
        """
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
