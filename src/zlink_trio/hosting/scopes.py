"""The owner of what one message, session, object or host has had built, and of its clean-up."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import trio

from zlink_trio.contracts import DeadlineExceeded, InvalidOperation
from zlink_trio.contracts.errors import sole_cause
from zlink_trio.hosting.signatures import name_of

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


class Keeper:
    """Owns the tasks that hold async context managers open, and the host's own scope."""

    def __init__(
        self,
        on_failure: Callable[[str, BaseException], None],
        left_running: Callable[[float], list[trio.Event]],
    ) -> None:
        self.root = Scope(self)
        self._on_failure = on_failure
        self._left_running = left_running
        self._put_off: dict[Scope, BaseException] = {}
        self._nursery: trio.Nursery | None = None
        self._held: dict[_Held, None] = {}

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        self._context = contextvars.copy_context()
        async with trio.open_nursery() as self._nursery:
            try:
                task_status.started()
                await trio.sleep_forever()
            finally:
                self._nursery = None
                # Scopes that a forced stop left open go first: they may be using the singletons.
                for scope, error in list(self._put_off.items()):
                    await scope.leave_all(error)
                for held in reversed(list(self._held)):
                    if not held.vital:
                        await held.leave(RuntimeError("cancelled"))
                await self.root.aclose()

    async def hold(self, manager: Any, *, vital: bool) -> _Held:
        if self._nursery is None:
            raise InvalidOperation("a service was asked for while its host was not running")
        held = _Held(manager, vital)
        self._held[held] = None
        # A singleton's tasks must not carry on as the request or turn that first asked for it.
        context = self._context if vital else contextvars.copy_context()
        context.run(functools.partial(self._nursery.start_soon, name=held.name), self._keep, held)
        try:
            await held.settled.wait()
        except BaseException as error:
            await held.leave(error)
            raise
        if held.failure is not None:
            raise held.failure
        return held

    def put_off(self, scope: Scope, error: BaseException) -> bool:
        """Take over the closing of ``scope`` if a thread may still be using its services."""
        if self._nursery is None or not (jobs := self._left_running(scope.since)):
            return False
        self._put_off[scope] = error
        self._nursery.start_soon(self._close_after, scope, jobs)
        return True

    async def _close_after(self, scope: Scope, jobs: list[trio.Event]) -> None:
        for ended in jobs:
            await ended.wait()
        await scope.leave_all(self._put_off.pop(scope))

    async def _keep(self, held: _Held) -> None:
        await held.run()
        del self._held[held]
        if held.vital and held.entered and held.failure and not held.leaving.is_set():
            failure, held.failure = held.failure, None
            self._on_failure(held.name, failure)


class Scope:
    """Holds scoped services. ``aclose`` can be skipped while ``exits`` is ``None``.

    One with a ``parent`` holds only transient services, and leaves the scoped ones to that.
    """

    __slots__ = ("_keeper", "closed", "exits", "instances", "parent", "since")

    since: float  # When it first entered something.

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self.parent: Scope | None = None
        self.instances: dict[object, Any] = {}
        self.exits: list[Any] | None = None
        self.closed = False

    async def enter(self, manager: Any) -> Any:
        """Enter a context manager until the scope closes."""
        if not isinstance(manager, contextlib.AbstractAsyncContextManager):
            return self.enter_now(manager)
        self._check_open()
        held = await self._keeper.hold(manager, vital=self is self._keeper.root)
        if self.closed:
            await held.leave(None)
            self._check_open()
        return self._push(held, manager, held.value)

    def enter_now(self, manager: contextlib.AbstractContextManager[Any]) -> Any:
        self._check_open()
        return self._push(manager, manager, manager.__enter__())

    async def aclose(self, error: BaseException | None = None) -> None:
        """Close now; or, after an ``error``, once the worker jobs that it cut off have ended."""
        self.closed = True
        if not (self.exits and error is not None and self._keeper.put_off(self, error)):
            await self.leave_all(error)

    async def leave_all(self, error: BaseException | None) -> None:
        """Leave what was entered, last first, even when cancelled.

        Each context manager sees ``error``, or an earlier clean-up's failure, so that a transaction
        can roll back. It cannot swallow either. The first failure is raised at the end, unless
        there is an ``error`` for the caller to go on with; the others are logged.
        """
        exits, self.exits = self.exits or [], None
        failure: BaseException | None = None
        for entered in reversed(exits):
            cause = error or failure
            try:
                if isinstance(entered, _Held):
                    await entered.leave(cause)
                    if entered.failure is not None:
                        raise entered.failure
                elif cause is None:
                    entered.__exit__(None, None, None)
                else:
                    entered.__exit__(type(cause), cause, cause.__traceback__)
            except Exception as raised:
                if cause is None:
                    failure = raised
                elif raised is not cause:
                    log.error("a service's clean-up failed", exc_info=raised)
        if failure is not None:
            raise failure

    def _push(self, entered: object, manager: object, value: object) -> object:
        if self.exits is None:
            self.exits, self.since = [], time.perf_counter()
        self.exits.append(entered)
        return manager if value is None else value

    def _check_open(self) -> None:
        if self.closed:
            raise InvalidOperation("a service was asked for after its scope had closed")


class Attempt:
    """Enters context managers into a scope, and can take them back if the building fails.

    The scope may live long, and each new try would open more.
    """

    def __init__(self, scope: Scope) -> None:
        self.parent = scope
        self._entered: list[Any] = []

    async def enter(self, manager: Any) -> Any:
        return self._note(await self.parent.enter(manager))

    def enter_now(self, manager: Any) -> Any:
        return self._note(self.parent.enter_now(manager))

    async def undo(self, error: BaseException) -> None:
        exits, undone = self.parent.exits or [], Scope(self.parent._keeper)
        own = set(map(id, self._entered))
        undone.exits = [entered for entered in exits if id(entered) in own]
        exits[:] = (entered for entered in exits if id(entered) not in own)
        await undone.leave_all(error)

    def undo_now(self, error: BaseException) -> None:
        """After ``enter_now`` alone, ``undo`` has nothing to wait for."""
        with contextlib.suppress(StopIteration):
            self.undo(error).send(None)

    def _note(self, value: Any) -> Any:
        self._entered += (self.parent.exits or [])[-1:]
        return value


class _Held:
    """An async context manager, entered and left in a task of its own so it may hold a nursery."""

    def __init__(self, manager: contextlib.AbstractAsyncContextManager[Any], vital: bool) -> None:
        self.name = name_of(getattr(manager, "gen", type(manager)))
        self.vital = vital
        self.value: Any = None
        self.entered = False
        self.failure: BaseException | None = None
        self.settled = trio.Event()
        self.leaving = trio.Event()
        self._manager = manager
        self._scope = trio.CancelScope(shield=True)
        self._left = trio.Event()
        self._cause: BaseException | None = None

    async def run(self) -> None:
        try:
            with self._scope:
                async with self._manager as self.value:
                    self.entered = True
                    self.settled.set()
                    await self.leaving.wait()
                    if self._cause is not None:
                        raise self._cause
        except Exception as error:
            if self._cause is None or sole_cause(error) is not sole_cause(self._cause):
                self.failure = sole_cause(error)
        finally:
            if not self.entered and self.failure is None:
                self.failure = InvalidOperation(f"{self.name} was stopped while it was starting")
            elif self.entered and self._scope.cancelled_caught:
                # It may have been a commit, so the call must not look as if it had succeeded.
                self.failure = DeadlineExceeded(
                    "a service's clean-up took too long",
                    detail=f"{self.name} was cut off after {CLEAN_UP_SECONDS:g} s",
                    may_have_run=True,
                )
                log.warning("%s", self.failure)
            self.settled.set()
            self._left.set()

    async def leave(self, error: BaseException | None) -> None:
        if error is not None:
            # Cancelled belongs to the task that got it; raised here it would end the wrong scope.
            self._cause = error if isinstance(error, Exception) else RuntimeError("cancelled")
        self.leaving.set()
        if self.entered:
            self._scope.deadline = trio.current_time() + CLEAN_UP_SECONDS
        else:
            self._scope.cancel()
        with trio.CancelScope(shield=True):
            await self._left.wait()
