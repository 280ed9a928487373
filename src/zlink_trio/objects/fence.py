"""Whether this host may act as an owner just now.

It may until its lease could have run out. From then on no turn starts and nothing leaves. If the
lease turns out to have had a gap, every object is checked against the store before any runs again.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING

import orjson
import trio

from zlink_trio.contracts import FrameworkError
from zlink_trio.locations.store import Put
from zlink_trio.net.alarms import Alarm
from zlink_trio.objects import retirement
from zlink_trio.objects.records import EVICTION_MEMORY, FORMAT, OWNER_PREFIX, label

if TYPE_CHECKING:
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.runtime import Objects

log = logging.getLogger("zlink.objects")

_CHECKED_AT_ONCE = 256


class Fence(Alarm):
    """``frozen`` trails ``is_open`` by a moment, and serves only to refuse calls early."""

    def __init__(self, objects: Objects) -> None:
        super().__init__(objects.alarms)
        self.frozen = True
        self._objects = objects
        self._lease = objects.locations.lease
        self.open_until = -inf
        self._last_open = inf
        self.checked_term = 0
        self._checking = self._closed = False
        self._opened = trio.Event()

    @property
    def is_open(self) -> bool:
        return self._objects.alarms.now() < self.open_until

    async def start(self) -> None:
        await self._register()
        self.checked_term = self._lease.term
        self._lease.watch(self._renewed)
        self._renewed()

    async def wait_open(self) -> None:
        while not self.is_open:
            await self._opened.wait()

    def drop(self, cells: Iterable[Cell]) -> None:
        """Let go of objects that belong to another node now."""
        for cell in cells:
            if not cell.gone:
                log.warning("%s was taken over by another node, and is dropped", label(cell.key))
                retirement.lose(cell)

    def ring(self) -> None:
        self.frozen = True

    def close(self) -> None:
        """For good. A handover that was cancelled halfway must not give its object another turn."""
        self._closed = self.frozen = True
        self.open_until = -inf

    def _renewed(self) -> None:
        if self._closed:
            return
        if self._lease.term != self.checked_term:
            self.open_until, self.frozen = -inf, True
            if not self._checking:
                self._checking = True
                self._objects.spawn(self._check)
            return
        self.open_until = self._last_open = self._lease.held_until
        self.frozen = False
        self.set(self.open_until)
        self._opened.set()
        self._opened = trio.Event()
        self._objects.scheduler.thaw()

    async def _check(self) -> None:
        objects = self._objects
        while (term := self._lease.term) != self.checked_term:
            # Past this, a mark that says we were evicted may have expired.
            reclaim = objects.alarms.now() - self._last_open < EVICTION_MEMORY
            cells = list(objects.cells.values())
            try:
                for start in range(0, len(cells), _CHECKED_AT_ONCE):
                    # One that is changing hands is checked by whoever is moving it.
                    some = [cell for cell in cells[start : start + _CHECKED_AT_ONCE] if cell.owned]
                    lost = await objects.claims.restore(some, reclaim)
                    self.drop(cell for cell in lost if cell.owned)
                await self._register()
            except FrameworkError:
                await trio.sleep(0.1)
            else:
                self.checked_term = term
        for link in objects.links.local.values():
            link.mesh.announce("store_id", objects.locations.store_id)  # A wipe can change it.
        self._checking = False
        self._renewed()

    async def _register(self) -> None:
        """Say that this host may own objects, so that its records are swept if it never returns."""
        objects = self._objects
        if objects.blueprints or objects.entry_blueprints:
            marker = Put(OWNER_PREFIX + objects.host_id, orjson.dumps({"format": FORMAT}))
            await objects.locations.store.commit({}, [marker])
