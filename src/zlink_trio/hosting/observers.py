"""Streams of status snapshots. A slow observer neither holds up the source nor is cut off."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Generic, Self, TypeVar

import attrs
import trio

from zlink_trio.hosting.metrics import Counter

Status = TypeVar("Status")

MAX_BACKLOG = 64


@attrs.frozen
class Observed(Generic[Status]):
    """A whole snapshot, and what this observer has missed so far by being slow.

    ``merged`` counts snapshots that a newer one replaced. ``discarded`` counts final ones, which
    are never merged, that fell out of the backlog.
    """

    status: Status
    merged: int = 0
    discarded: int = 0


class StatusFeed(Generic[Status]):
    """One source. ``snapshot(sequence, observed_at)`` builds its immutable status."""

    def __init__(self, snapshot: Callable[[int, datetime], Status], overflow: Counter) -> None:
        self._snapshot = snapshot
        self._overflow = overflow
        self._sequence = 1
        self._observers: weakref.WeakSet[Observer[Status]] = weakref.WeakSet()
        self._closed = False

    def snapshot(self) -> Status:
        return self._snapshot(self._sequence, datetime.now(UTC))

    def changed(self, *, final: bool = False) -> None:
        """Tell the observers, if any. ``final`` marks a result that a later change may not hide."""
        self._sequence += 1
        if self._observers:
            status = self.snapshot()
            for observer in self._observers:
                self._overflow.value += observer._put(status, final)

    def observe(self) -> Observer[Status]:
        """The present status, then each change, until the host has stopped."""
        observer = Observer(self.snapshot())
        if self._closed:
            observer.close()
        else:
            self._observers.add(observer)
        return observer

    def close(self) -> None:
        self._closed = True
        for observer in self._observers:
            observer.close()
        self._observers.clear()


class Observer(Generic[Status]):
    """An async iterator of ``Observed``. Dropping it is enough to stop observing."""

    def __init__(self, first: Status) -> None:
        self._backlog = collections.deque([first])
        self._last_is_final = False
        self._merged = self._discarded = 0
        self._closed = False
        self._waiting = trio.lowlevel.ParkingLot()

    def close(self) -> None:
        """End the iteration once what has already arrived is read."""
        self._closed = True
        self._waiting.unpark_all()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Observed[Status]:
        await trio.lowlevel.checkpoint()
        while not self._backlog:
            if self._closed:
                raise StopAsyncIteration
            await self._waiting.park()
        return Observed(self._backlog.popleft(), self._merged, self._discarded)

    def _put(self, status: Status, final: bool) -> bool:
        """Returns whether a final status had to be discarded."""
        if self._closed:
            return False
        if self._backlog and not self._last_is_final:
            self._backlog.pop()
            self._merged += 1
        self._backlog.append(status)
        self._last_is_final = final
        self._waiting.unpark_all()
        if overflowed := len(self._backlog) > MAX_BACKLOG:
            self._backlog.popleft()
            self._discarded += 1
        return overflowed
