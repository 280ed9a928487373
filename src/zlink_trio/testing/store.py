"""One node's way to the cluster's store, which a test can cut, slow down or make fail."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Literal, TypeAlias, TypeVar, final

import attrs
import trio

from zlink_trio.contracts import Unavailable
from zlink_trio.locations.store import LocationStore, Put, Record

T = TypeVar("T")
When: TypeAlias = Literal["before", "after", "late"]


@attrs.frozen
class StoreCall:
    """``keys`` are those read, those that a commit writes or deletes, or a scan's prefix."""

    operation: Literal["read", "commit", "scan"]
    keys: tuple[str, ...]


@attrs.frozen(kw_only=True)
class Fault:
    """What happens to one call: it waits ``before`` seconds, applies, and waits ``after``.

    It ``fails`` with ``Unavailable`` "before" it applies, or "after" it has. A "late" one fails
    first and applies ``after`` seconds later, like a write that timed out but was on its way.
    """

    before: float = 0.0
    after: float = 0.0
    fails: When | None = attrs.field(
        default=None, validator=attrs.validators.in_((None, "before", "after", "late"))
    )


@final
class FaultyStore:
    """``node.store``. Each method replaces the rule before it; ``inject`` takes any rule."""

    def __init__(self, store: LocationStore, nursery: trio.Nursery) -> None:
        self._store = store
        self._nursery = nursery
        self._rule: Callable[[StoreCall], Fault | None] = lambda call: None
        self._crashed = False

    def inject(self, rule: Callable[[StoreCall], Fault | None]) -> None:
        """Ask ``rule`` what happens to each call. A seeded ``Random`` makes a simulation."""
        self._rule = rule

    def heal(self) -> None:
        self.inject(lambda call: None)

    def cut(self) -> None:
        self.inject(lambda call: Fault(fails="before"))

    def delay(self, before: float = 0.0, after: float = 0.0) -> None:
        self.inject(lambda call: Fault(before=before, after=after))

    def fail_commits(self, when: When = "before", *, times: int = 1, prefix: str = "") -> None:
        """Fail the next commits that change a key under ``prefix``. A late one takes a second."""
        faults = [Fault(fails=when, after=1.0 if when == "late" else 0.0)] * times

        def rule(call: StoreCall) -> Fault | None:
            hit = call.operation == "commit" and any(key.startswith(prefix) for key in call.keys)
            return faults.pop() if hit and faults else None

        self.inject(rule)

    def open(self) -> contextlib.AbstractAsyncContextManager[object]:
        return contextlib.nullcontext(self)  # The cluster keeps the store itself open.

    async def read(self, keys: Sequence[str]) -> list[Record | None]:
        return await self._call(StoreCall("read", tuple(keys)), lambda: self._store.read(keys))

    async def commit(
        self, expect: Mapping[str, int], puts: Sequence[Put] = (), deletes: Sequence[str] = ()
    ) -> int | None:
        call = StoreCall("commit", (*(put.key for put in puts), *deletes))
        apply = functools.partial(self._store.commit, dict(expect), list(puts), list(deletes))
        return await self._call(call, apply)

    async def scan(self, prefix: str, *, after: str = "", limit: int = 1000) -> list[Record]:
        apply = functools.partial(self._store.scan, prefix, after=after, limit=limit)
        return await self._call(StoreCall("scan", (prefix,)), apply)

    async def durability_problem(self) -> str | None:
        return None

    async def _call(self, call: StoreCall, apply: Callable[[], Awaitable[T]]) -> T:
        fault = self._rule(call) or Fault()
        await trio.sleep(0 if self._crashed else fault.before)
        if fault.fails == "before" or self._crashed:
            raise Unavailable("the store cannot be reached")
        if fault.fails == "late":
            self._nursery.start_soon(_apply_late, apply, fault.after)
        else:
            result = await apply()
            await trio.sleep(fault.after)
            if fault.fails is None and not self._crashed:
                return result
        raise Unavailable("the store did not answer", may_have_run=call.operation == "commit")


async def _apply_late(apply: Callable[[], Awaitable[object]], seconds: float) -> None:
    await trio.sleep(seconds)
    await apply()
