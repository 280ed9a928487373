"""The owner of what one message, session, object or host has had built, and of its clean-up."""

from __future__ import annotations

import contextlib
import logging
import threading
from typing import Any

import trio

from zlink_trio.contracts import InvalidOperation
from zlink_trio.contracts.errors import sole_cause

log = logging.getLogger("zlink.services")

CLEAN_UP_SECONDS = 5.0

# Context managers that guard a block, not a lifetime: entering one would hold it for good.
_LOCKS = (
    trio.Lock,
    trio.StrictFIFOLock,
    trio.Semaphore,
    trio.CapacityLimiter,
    trio.Condition,
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Semaphore,
    threading.Condition,
)


def needs_entering(cls: type) -> bool:
    managers = (contextlib.AbstractAsyncContextManager, contextlib.AbstractContextManager)
    return issubclass(cls, managers) and not issubclass(cls, _LOCKS)


class Scope:
    """Holds scoped services. ``aclose`` can be skipped while ``exits`` is ``None``."""

    __slots__ = ("_nursery", "_vital", "closed", "exits", "instances")

    def __init__(self, nursery: trio.Nursery, *, vital: bool = False) -> None:
        self._nursery = nursery
        self._vital = vital
        self.instances: dict[object, Any] = {}
        self.exits: contextlib.AsyncExitStack | None = None
        self.closed = False

    async def enter(self, manager: Any) -> Any:
        """Enter a context manager until the scope closes."""
        if self.closed:
            raise InvalidOperation("a service was asked for after its scope had closed")
        if self.exits is None:
            self.exits = contextlib.AsyncExitStack()
        exits = self.exits
        if isinstance(manager, contextlib.AbstractAsyncContextManager):
            held = _Held(manager, self._vital)
            value = await self._nursery.start(held.run)
            exits.push_async_exit(held.leave)
        else:
            value = exits.enter_context(manager)
        return manager if value is None else value

    async def aclose(self, error: BaseException | None = None) -> None:
        """Leave what was entered, last first, even when cancelled.

        Each context manager sees ``error``, so that a transaction can roll back, but cannot
        swallow it. A failed clean-up is raised after the others have run.
        """
        self.closed = True
        exits, self.exits = self.exits, None
        if exits is not None:
            if error is None:
                await exits.aclose()
            else:
                await exits.__aexit__(type(error), error, error.__traceback__)


class _Held:
    """An async context manager, entered and left in a task of its own so it may hold a nursery."""

    def __init__(self, manager: contextlib.AbstractAsyncContextManager[Any], vital: bool) -> None:
        self._manager = manager
        self._vital = vital
        self._scope = trio.CancelScope()
        self._leaving = trio.Event()
        self._left = trio.Event()
        self._cause: BaseException | None = None
        self._failure: BaseException | None = None

    async def run(self, task_status: trio.TaskStatus[Any]) -> None:
        entered = False
        try:
            with self._scope:
                async with self._manager as value:
                    entered = self._scope.shield = True
                    task_status.started(value)
                    await self._leaving.wait()
                    if self._cause is not None:
                        raise self._cause
        except Exception as error:
            if not entered or (self._vital and not self._leaving.is_set()):
                raise
            if sole_cause(error) is not self._cause:
                self._failure = sole_cause(error)
        finally:
            self._left.set()

    async def leave(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            # Cancelled belongs to the task that got it; raised here it would end the wrong scope.
            self._cause = error if isinstance(error, Exception) else RuntimeError("cancelled")
        self._leaving.set()
        self._scope.relative_deadline = CLEAN_UP_SECONDS
        with trio.CancelScope(shield=True):
            await self._left.wait()
        if self._scope.cancelled_caught:
            log.warning(
                "the clean-up of %r was cut off after %g s", self._manager, CLEAN_UP_SECONDS
            )
        if self._failure is not None:
            raise self._failure
