"""The target's side of a move."""

from __future__ import annotations

import collections
import logging
from typing import Any, Final

import trio

from zlink_trio.contracts import (
    CapacityExceeded,
    FrameworkError,
    NotFound,
    ShuttingDown,
    Unavailable,
)
from zlink_trio.contracts.origin import current_origin
from zlink_trio.hosting.handlers import failure_of
from zlink_trio.mesh.waiter import ReplyTo
from zlink_trio.objects import activation, membership, retirement
from zlink_trio.objects.actor_cell import ActorCell, Attachment
from zlink_trio.objects.blueprints import Blueprint
from zlink_trio.objects.cells import Cell
from zlink_trio.objects.letters import UNBIND, Letter
from zlink_trio.objects.links import Link, Op
from zlink_trio.objects.placement import OPEN
from zlink_trio.objects.records import label
from zlink_trio.objects.seats import Seat, find_seat
from zlink_trio.objects.spot_cell import SpotCell
from zlink_trio.objects.turns import Turn

log = logging.getLogger("zlink.objects")

_SETTLE_SECONDS: Final = 1.0


class Arrival:
    """One parcel: a Spot followed by its members, a lone actor, or an actor with a seat here."""

    def __init__(self, source: Link, parcel: dict[str, Any], body: bytes) -> None:
        self._objects = source.objects
        self._source = source
        self._parcel = parcel
        self._entries: list[dict[str, Any]] = parcel["cells"]
        self._body = body
        self._came = self._objects.alarms.now()
        self._turns: list[Turn] = []
        self._seat: Seat | None = None

    async def run(self, reply_to: ReplyTo) -> None:
        if self._parcel.get("trial"):
            await self._try_out(reply_to)
            return
        failure: FrameworkError | None = None
        try:
            await self._let_things_settle()
            self._make_room()
            with activation.time_to_start(self._turns[0].cell):
                await self._build()
            if self._seat and self._seat.spot.gone and self._objects.placement.closed_for_good:
                raise ShuttingDown("the target node is stopping")  # With no time left to park it.
            cells = [turn.cell for turn in self._turns]
            tokens = [entry["token"] for entry in self._entries]
            if not await self._objects.claims.take_over(cells, tokens):
                # The source's tokens are no good either, so it has to ask the store.
                failure = Unavailable(f"{label(cells[0].key)} changed hands", may_have_run=True)
        except Exception as error:  # The records are surely unchanged.
            failure = failure_of(error, log, "a move").copy(may_have_run=False)
        if failure is None:
            reply_to.reply(b"", b"")
            await self._start(cells)
        else:
            reply_to.fail(failure)
            await self._undo()

    async def _try_out(self, reply_to: ReplyTo) -> None:
        (entry,) = self._entries
        try:
            blueprint = self._blueprint(entry)
            self._check_room([blueprint])
            cell = ActorCell(self._objects, blueprint, entry["key"], entry["stay"])
            cell.gone = True
            self._turns.append(Turn(cell, cell.turns, self._parcel["chain"]))
            with activation.time_to_start(self._turns[0].cell):
                await self._build()
        except Exception as error:
            reply_to.fail(failure_of(error, log, "a move").copy(may_have_run=False))
        else:
            reply_to.reply(b"", b"")
        await self._undo()

    async def _let_things_settle(self) -> None:
        """Wait a moment for a stay here that is just ending, or a gateway not yet linked."""
        deadline = self._came + _SETTLE_SECONDS
        while (obstacle := self._obstacle()) is not None:
            if self._objects.alarms.now() >= deadline:
                raise Unavailable(obstacle)
            await trio.sleep(0.005)

    def _obstacle(self) -> str | None:
        if not self._objects.fence.is_open:
            return "the target node has no lease"
        for entry in self._entries:
            if entry["key"] in self._objects.cells:
                return f"the target node is busy with {label(entry['key'])}"
            if "session" in entry and entry["session"][3] and self._gateway(entry) is None:
                return "the target node has no link to a client's gateway"
        return None

    def _gateway(self, entry: dict[str, Any]) -> Link | None:
        return self._objects.links.find(self._source.mesh.name, entry["session"][0])

    def _make_room(self) -> None:
        objects = self._objects
        if self._parcel["seat"] is not None:
            # A held seat is a promise, so even a node that is stopping takes the actor.
            self._seat = find_seat(self._source, self._parcel["seat"])
            if self._seat is None:
                raise Unavailable("the seat was not taken in time")
            self._seat.take()
        elif objects.placement.willing != OPEN:
            raise ShuttingDown("the target node is stopping")
        blueprints = [self._blueprint(entry) for entry in self._entries]
        self._check_room(blueprints)
        for blueprint, entry in zip(blueprints, self._entries, strict=True):
            cell = activation.new_cell(objects, blueprint, entry["key"], entry["stay"])
            cell.generation, cell.image_version = entry["generation"], entry["image_version"]
            self._turns.append(activation.occupy(cell, self._parcel["chain"]))
            if entry.get("subscribes"):
                objects.multicast.expect(cell)

    def _check_room(self, blueprints: list[Blueprint]) -> None:
        for blueprint, count in collections.Counter(blueprints).items():
            alike = sum(other.namespace is blueprint.namespace for other in blueprints)
            if not self._objects.placement.has_room(blueprint, count, alike):
                raise CapacityExceeded(f"the target node has no room for {blueprint.type!r}")

    def _blueprint(self, entry: dict[str, Any]) -> Blueprint:
        blueprint = self._objects.placement.blueprint_for(entry["key"], entry["type"])
        if blueprint is None or blueprint.mesh != self._source.mesh.name:
            raise NotFound(f"the target node has no type {entry['type']!r}")
        return blueprint

    async def _build(self) -> None:
        headers = []
        offset = 0
        for turn, entry in zip(self._turns, self._entries, strict=True):
            cell = turn.cell
            image = self._body[offset : (offset := offset + entry["size"])]
            header, state = activation.read_image(cell, image)
            headers.append(header)
            if cell.durable and cell.image_version:
                cell.image = cell.saved = image
            if isinstance(cell, ActorCell) and "session" in entry:
                cell.rebinding = entry["session"][3]
            current_origin.set(turn)
            await activation.construct(cell, state)
        self._body = b""
        spot = self._turns[0].cell
        if isinstance(spot, SpotCell):
            for turn in self._turns[1:]:
                assert isinstance(turn.cell, ActorCell)
                spot.members[turn.cell.id], spot.seats[turn.cell.id] = turn.cell, None
                turn.cell.spot = spot
        for turn, header in reversed(list(zip(self._turns, headers, strict=True))):
            current_origin.set(turn)
            await activation.initialize(turn.cell, header)
        if isinstance(spot, SpotCell) and spot.timers is not None:
            spot.timers.carry_on(self._entries[0]["timers"], self._came)

    async def _undo(self) -> None:
        if self._seat is not None:
            self._seat.give_up()
        for turn in reversed(self._turns):
            if isinstance(turn.cell, SpotCell):
                turn.cell.pool = None
            if not turn.cell.gone:
                retirement.retire(turn.cell)
        for turn in reversed(self._turns):
            await retirement.dispose(turn.cell)

    async def _start(self, cells: list[Cell]) -> None:
        objects = self._objects
        head = cells[0]
        room = head if isinstance(head, SpotCell) else objects.entries[head.blueprint.mesh]
        rebound: dict[Link, list[int]] = {}
        for cell, entry in zip(cells, self._entries, strict=True):
            cell.live = True
            if not isinstance(cell, ActorCell):
                cell.enrol()
                continue
            if self._seat is None:
                membership.attach(cell, room)
            if "grace" in entry:
                cell.start_grace(entry["grace"])
            if "session" in entry:
                cell.rebinding = False
                _, binding, max_payload, _ = entry["session"]
                gateway = self._gateway(entry)
                objects.sessions.attach(
                    cell, Attachment(gateway or cell.home, binding, max_payload)
                )
                if gateway is not None and entry["session"][3]:
                    rebound.setdefault(gateway, []).append(binding)
                else:
                    cell.enqueue(Letter(UNBIND, cell.key, args={"binding": binding}))
        for gateway, bindings in rebound.items():
            gateway.tell(Op.REBOUND, bindings)
        if self._seat is not None and isinstance(head, ActorCell):
            head.turn = self._turns[0]
            head.own.away += 1
        for turn in self._turns:
            turn.conclude()
            turn.end()
        if self._seat is not None and isinstance(head, ActorCell):
            await membership.enter(head, self._seat.spot, self._seat)
            head.turn = None
            head.offer()
