"""What each node holds and how busy it is, for the cluster page. It never reads any ``state``.

Turns are counted all the time, which is two additions each. The objects are walked only when
somebody asks, and one walk serves all who ask soon after it.
"""

from __future__ import annotations

import collections
import heapq
import time
from collections.abc import Awaitable, Callable
from math import inf
from typing import TYPE_CHECKING, Any, Final

import orjson
import trio

from zlink_trio.contracts import FrameworkError
from zlink_trio.mesh.waiter import ReplyTo
from zlink_trio.objects.actor_cell import ActorCell
from zlink_trio.objects.blueprints import Blueprint
from zlink_trio.objects.cells import Cell
from zlink_trio.objects.links import Link, Op
from zlink_trio.objects.spot_cell import SpotCell

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects

MAX_SPOTS: Final = 50
_STEP: Final = 2000  # Objects walked before the loop gets a pass.
_FRESH_SECONDS: Final = 0.4
_SECONDS_PER_OBJECT: Final = 5e-5  # A larger node is walked less often.
_RATE_WINDOW: Final = 10.0  # Over much longer than usual, an average says nothing about now.
_ANSWER_SECONDS: Final = 2.0


class _Shared:
    """A result that serves every caller until it is ``lifetime()`` seconds old."""

    def __init__(self, make: Callable[[], Awaitable[bytes]], lifetime: Callable[[], float]) -> None:
        self._make = make
        self._lifetime = lifetime
        self._lock = trio.Lock()
        self._value = b""
        self._stale_at = -inf

    async def get(self) -> bytes:
        async with self._lock:
            if trio.current_time() >= self._stale_at:
                self._value = await self._make()
                self._stale_at = trio.current_time() + self._lifetime()
            return self._value


class _Count:
    """One walk. A member's waiting messages and turns count towards its Spot's."""

    def __init__(self) -> None:
        self.queued: collections.Counter[Blueprint | Cell] = collections.Counter()
        self.turns: collections.Counter[Cell] = collections.Counter()
        self.sessions = 0
        self.busiest: list[SpotCell] = []

    async def walk(self, cells: list[Cell]) -> None:
        steps = [cells[start : start + _STEP] for start in range(0, len(cells), _STEP)]
        for step in steps:
            for cell in step:
                self._add(cell)
            await trio.lowlevel.checkpoint()
        for step in steps:
            spots = [cell for cell in step if isinstance(cell, SpotCell) and not cell.gone]
            self.busiest = heapq.nlargest(MAX_SPOTS, self.busiest + spots, self._load)
            await trio.lowlevel.checkpoint()

    def _add(self, cell: Cell) -> None:
        spot = cell
        if isinstance(cell, ActorCell):
            spot = cell.spot or cell
            self.sessions += cell.attachment is not None
        if cell.inbox:
            self.queued[cell.blueprint] += len(cell.inbox)
            self.queued[spot] += len(cell.inbox)
        if cell.recent_turns:
            self.turns[spot] += cell.recent_turns
            cell.recent_turns = 0

    def _load(self, spot: SpotCell) -> tuple[int, int, int]:
        return self.queued.get(spot, 0), self.turns.get(spot, 0), len(spot.seats)


class Census:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._counted_at = -inf
        self._own = _Shared(self._count, self._interval)
        self._cluster = _Shared(self._gather, lambda: _FRESH_SECONDS)
        objects.links.receivers[Op.CENSUS] = self._asked

    async def of_cluster(self) -> bytes:
        """JSON with the figures of this host and of each that it shares a mesh and a store with."""
        return await self._cluster.get()

    def _interval(self) -> float:
        return _FRESH_SECONDS + _SECONDS_PER_OBJECT * len(self._objects.cells)

    def _asked(self, link: Link, args: Any, body: bytes, reply_to: ReplyTo) -> None:
        async def answer() -> None:
            reply_to.reply(b"", await self._own.get())

        self._objects.spawn(answer)

    async def _gather(self) -> bytes:
        objects = self._objects
        hosts: dict[str, Link] = {}
        for link in objects.links:
            hosts.setdefault(link.peer.host_id if link.peer else objects.host_id, link)
        deadline = objects.alarms.now() + _ANSWER_SECONDS
        nodes = []

        async def ask(link: Link) -> None:
            try:
                figures = orjson.loads(await link.call(Op.CENSUS, None, deadline=deadline))
            except FrameworkError:
                figures = {"state": "silent", "types": [], "spots": []}
            nodes.append({"id": link.node, "here": link.peer is None, **figures})

        async with trio.open_nursery() as nursery:
            for link in hosts.values():
                nursery.start_soon(ask, link)
        return orjson.dumps({"nodes": sorted(nodes, key=lambda node: node["id"])})

    async def _count(self) -> bytes:
        objects = self._objects
        now = objects.alarms.now()
        elapsed, self._counted_at = now - self._counted_at, now
        recent = elapsed < _RATE_WINDOW + self._interval()

        def rate(turns: int) -> float | None:
            return round(turns / elapsed, 2) if recent else None

        turns = {}
        for blueprint in (*objects.entry_blueprints, *objects.blueprints.values()):
            turns[blueprint], blueprint.recent_turns = blueprint.recent_turns, 0
        count = _Count()
        await count.walk(list(objects.cells.values()))
        facts = next(iter(objects.links.local.values())).facts
        return orjson.dumps(
            {
                "state": objects.lifecycle.state.value if objects.fence.is_open else "frozen",
                "meshes": {name: link.mesh.endpoint for name, link in objects.links.local.items()},
                "version": facts["version"],
                "uptime": round(time.time() - facts["started"]),
                "sessions": count.sessions,
                "rate": rate(sum(turns.values())),
                "types": [
                    {
                        "type": blueprint.type,
                        "kind": blueprint.kind,
                        "count": len(blueprint.cells),
                        "queued": count.queued[blueprint],
                        "rate": rate(number),
                    }
                    for blueprint, number in turns.items()
                ],
                "spots": [
                    {
                        "id": spot.id,
                        "type": spot.blueprint.type,
                        "kind": spot.blueprint.kind,
                        "members": len(spot.seats),
                        "seats": spot.blueprint.factory.max_actors,
                        "locked": spot.locked,
                        "queued": count.queued[spot],
                        "rate": rate(count.turns[spot]),
                    }
                    for spot in count.busiest
                ],
            }
        )
