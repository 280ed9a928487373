"""Moves a Spot with its members, or one actor, to another node while it is in use.

The source holds the turn and sends images and ownership tokens. The target builds the objects, then
switches all their records in one conditional batch: that batch is the move. A source that gets no
answer changes the tokens, and so learns from the store which of the two owns them.
"""

from __future__ import annotations

import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Sequence
from math import inf
from typing import TYPE_CHECKING, Any, Final

from zlink_trio.contracts import (
    FrameworkError,
    Unavailable,
)
from zlink_trio.contracts.origin import current_origin
from zlink_trio.mesh.waiter import ReplyTo
from zlink_trio.objects import activation, endings, retirement, seats
from zlink_trio.objects.actor_cell import ActorCell
from zlink_trio.objects.arrivals import Arrival
from zlink_trio.objects.base import ClosingReason
from zlink_trio.objects.cells import Cell
from zlink_trio.objects.letters import Letter
from zlink_trio.objects.links import Link, Op
from zlink_trio.objects.records import ACTOR, label
from zlink_trio.objects.spot_cell import SpotCell
from zlink_trio.objects.turns import Turn

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects

log = logging.getLogger("zlink.objects")

_PART_BYTES: Final = 2**20


class Moves:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._parts: dict[Link, dict[str, list[bytes]]] = {}
        receivers = objects.links.receivers
        receivers[Op.PART] = self._part_came
        receivers[Op.ARRIVE] = self._parcel_came
        receivers[Op.UNSEAT] = seats.unseat
        objects.links.on_loss.append(self._forget_parts)

    async def send(
        self,
        turn: Turn,
        cells: Sequence[Cell],
        target: Link,
        deadline: float,
        *,
        seat: Any = None,
        first: Letter | None = None,
    ) -> int:
        """Move ``cells`` within ``turn``, and give the bytes sent. If it raises, none has moved."""
        objects = self._objects
        await turn.commit()
        await self._flush_pushes(cells, target)
        if any(cell.gone or not cell.owned for cell in cells):
            raise Unavailable(f"{label(cells[0].key)} is no longer on this node")
        images = [cell.saved if cell.durable and cell.saved else cell.snapshot() for cell in cells]
        entries = [_entry(cell, image) for cell, image in zip(cells, images, strict=True)]
        parcel = {"cells": entries, "seat": seat, "chain": turn.chain()}
        term = objects.fence.checked_term
        for cell in cells:
            cell.live = cell.owned = False
        try:
            await self._ship(target, parcel, b"".join(images), deadline)
        except FrameworkError as error:
            lost = await objects.claims.keep(cells, term, revoke=error.may_have_run)
            moved = lost and await self._has_arrived(cells[0], entries[0]["stay"])
            if not moved:
                for cell in cells:
                    cell.live = cell.owned
                objects.fence.drop(lost)
                raise
        if cells[0].blueprint.subscriptions:
            # An event that reached the target before the Spot did may still be on its way here.
            await objects.links.barrier(objects.links.remote())
        if first is not None:
            cells[0].enqueue(first, first=True)
        self._depart(cells, entries, target)
        return sum(map(len, images))

    async def try_out(self, turn: Turn, actor: ActorCell, target: Link, deadline: float) -> None:
        """Have ``target`` build the actor and throw it away. Raises what a move would."""
        image = actor.snapshot()
        parcel = {"cells": [_entry(actor, image)], "trial": True, "chain": turn.chain()}
        await self._ship(target, parcel, image, deadline)

    async def clean_up(self, cells: Sequence[Cell]) -> None:
        """Close the instances that a move has left behind."""
        outer = current_origin.set(None)
        for cell in cells:
            if isinstance(cell, SpotCell):
                await endings.say_closing(cell, ClosingReason.RELOCATED)
        current_origin.reset(outer)
        for cell in reversed(cells):
            await retirement.dispose(cell)

    @contextlib.asynccontextmanager
    async def stand_in(self, actor_type: str, actor_id: str) -> AsyncIterator[ActorCell]:
        """A blank actor of this id, for telling a Spot about one that never came."""
        objects = self._objects
        actor = ActorCell(objects, objects.blueprints[ACTOR + actor_type], ACTOR + actor_id, "")
        actor.gone = True
        with contextlib.suppress(FrameworkError):
            await activation.construct(actor)
        yield actor
        await retirement.dispose(actor)

    async def _flush_pushes(self, cells: Sequence[Cell], target: Link) -> None:
        """Wait until the gateways have what was pushed from here, before the target can push."""
        gateways = [c.attachment.link for c in cells if isinstance(c, ActorCell) and c.attachment]
        near = (target, cells[0].home)
        await self._objects.links.barrier(
            link for link in dict.fromkeys(gateways) if link not in near
        )

    async def _ship(
        self, target: Link, parcel: dict[str, Any], body: bytes, deadline: float
    ) -> None:
        assert target.peer is not None
        size = min(_PART_BYTES, target.mesh.max_message_bytes)
        name = parcel["cells"][0]["stay"]
        try:
            for start in range(size, len(body), size):
                await target.peer.wait_writable(deadline)
                target.tell(Op.PART, name, body[start : start + size])
            await target.peer.wait_writable(deadline)
        except FrameworkError as error:
            target.tell(Op.PART, name)
            raise error.copy(may_have_run=False) from None
        await target.call(Op.ARRIVE, parcel, body[:size], deadline)

    async def _has_arrived(self, cell: Cell, stay: str) -> bool:
        """Whether the object is lost to us because the target took it."""
        record = await self._objects.claims.read_for_certain(cell.key)
        return record is not None and record.claim == stay

    def _depart(self, cells: Sequence[Cell], entries: list[dict[str, Any]], target: Link) -> None:
        objects = self._objects
        for cell, entry in reversed(list(zip(cells, entries, strict=True))):
            if cell.gone:
                continue
            if isinstance(cell, SpotCell):
                cell.pool = None
                if cell.blueprint.subscriptions:
                    cell.enqueue(objects.multicast.last_heard(cell))
            retirement.retire(cell, target, entry["stay"])

    def _part_came(self, link: Link, name: str, body: bytes, reply_to: ReplyTo) -> None:
        """Keep a piece of a large parcel. An empty one calls the parcel off."""
        parcels = self._parts.setdefault(link, {})
        if body:
            parcels.setdefault(name, []).append(body)
        else:
            parcels.pop(name, None)

    def _forget_parts(self, link: Link) -> None:
        self._parts.pop(link, None)

    def _parcel_came(self, link: Link, parcel: Any, body: bytes, reply_to: ReplyTo) -> None:
        parts = self._parts.get(link, {}).pop(parcel["cells"][0]["stay"], ())
        arrival = Arrival(link, parcel, b"".join((body, *parts)))
        self._objects.spawn(arrival.run, reply_to)


def _entry(cell: Cell, image: bytes) -> dict[str, Any]:
    entry = {
        "key": cell.key,
        "type": cell.blueprint.type,
        "generation": cell.generation,
        "stay": uuid.uuid4().hex,
        "token": cell.token,
        "image_version": cell.image_version,
        "size": len(image),
    }
    if isinstance(cell, SpotCell):
        entry["timers"] = cell.timers.progress() if cell.timers else {}
        entry["subscribes"] = bool(cell.blueprint.subscriptions)
    elif isinstance(cell, ActorCell):
        if (bound := cell.attachment) is not None:
            entry["session"] = (bound.link.node, bound.id, bound.max_payload, bound.link.alive)
        if cell.deadline < inf:
            entry["grace"] = cell.deadline - cell.objects.alarms.now()
    return entry
