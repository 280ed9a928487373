"""Finds the address for a route: the present owner's, or a node to activate the object on."""

from __future__ import annotations

import contextlib
import itertools
import uuid
from collections import deque
from typing import TYPE_CHECKING, Final

import trio

from zlink_trio.contracts import FrameworkError, NotFound, ShuttingDown, Unavailable
from zlink_trio.hosting.lifecycle import ForceReason
from zlink_trio.mesh.waiter import Waiter
from zlink_trio.objects.letters import ADMIT, CLOSE, SEND, WAKING, Letter
from zlink_trio.objects.links import Link
from zlink_trio.objects.placement import NoNode
from zlink_trio.objects.records import ObjectRecord, label
from zlink_trio.objects.routes import Held, Route

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects

WAIT_SECONDS: Final = 5.0
"""How long a call waits for the store, the owner or a node with the type to become reachable."""

_MATCH_SECONDS: Final = 0.25  # Any other room will do for Join.any, so it hardly waits for one.
_MAX_PLACEMENTS: Final = 16


class Resolver:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    def give_up_at(self, letter: Letter, posted: Waiter | None) -> float:
        now = self._objects.alarms.now()
        if letter.reply_to is None and posted is None:
            # Its sender was told that it is on its way, so it outlasts a dead owner's lease.
            return now + WAIT_SECONDS + 2 * self._objects.locations.lease.seconds
        if letter.verb == ADMIT and "pool" in letter.args and letter.activate is None:
            return now + _MATCH_SECONDS
        # Just ahead of the caller's own timeout, which could not say that nothing ran.
        return min(now + WAIT_SECONDS, (posted or letter).deadline - 0.03)

    async def resolve(self, route: Route, held: deque[Held]) -> None:
        """Return once ``route`` has an address, or some held letter has been dealt with."""
        pause = 0.01
        while held:
            changed = self._objects.links.changed
            try:
                await self._look_up(route, held)
                return
            except Unavailable as error:
                self._give_up(held, error)
            except FrameworkError as error:
                while held:
                    held.popleft().fail(error.copy())
            if held:
                wake = min(self._objects.alarms.now() + pause, min(h.give_up for h in held))
                with trio.move_on_at(wake):
                    await changed.wait()
                pause = min(pause * 2, 0.25)

    def _give_up(self, held: deque[Held], error: FrameworkError) -> None:
        now = self._objects.alarms.now()
        # Nothing that this host could wait for would let it finish its own stop any sooner.
        last_call = self._objects.placement.closed_for_good
        for _ in range(len(held)):
            waiting = held.popleft()
            if waiting.give_up <= now or (last_call and isinstance(error, NoNode)):
                waiting.fail(Unavailable(error.message, detail=error.detail))
                if last_call and waiting.letter.verb == SEND and waiting.posted is None:
                    self._objects.lifecycle.mark_forced(ForceReason.DEADLINE_EXCEEDED)
            else:
                held.append(waiting)

    async def _look_up(self, route: Route, held: deque[Held]) -> None:
        objects = self._objects
        key = route.key
        orphan = None
        while True:
            if (cell := objects.cells.get(key)) is not None:
                route.point(cell.home, cell.stay)
                return
            # A letter that comes during the read may be for an object made during the read.
            judged = len(held)
            record = await objects.claims.read(key)
            if key in objects.cells:
                continue
            if record is None or record.host != objects.host_id or record == orphan:
                break
            orphan = record  # Ours, yet not here: unless it left just now, it is anyone's to take.
        if record is not None and record.host not in (None, objects.host_id):
            link = objects.links.find(record.mesh, record.node)
            if link is not None and link.open:
                route.point(link, record.claim)
                return
            if await objects.claims.is_alive(record):
                objects.locations.refresh()
                raise Unavailable(
                    f"the owner of {label(key)} cannot be reached",
                    detail=f"node {record.node} of mesh {record.mesh!r}",
                )
        await self._wake(route, held, judged, record)

    async def _wake(
        self, route: Route, held: deque[Held], judged: int, record: ObjectRecord | None
    ) -> None:
        """Nobody owns the object. Place it for the first letter that may bring it about."""
        stored = record if record is not None and record.stored else None
        for waiting in list(itertools.islice(held, judged)):
            letter = waiting.letter
            try:
                await self._place(route, letter, stored, record)
            except Unavailable:
                raise
            except FrameworkError as error:
                held.popleft().fail(error)
            else:
                route.pass_on(place=True)
                return

    async def _place(
        self, route: Route, letter: Letter, stored: ObjectRecord | None, record: ObjectRecord | None
    ) -> None:
        objects = self._objects
        wakes = letter.verb in WAKING and not (letter.verb == CLOSE and stored and stored.durable)
        object_type = stored.type if stored else letter.activate
        if object_type is None or not wakes:
            raise NotFound(
                f"there is no {label(route.key)}",
                detail="create it first, or start an Instance Spot with activate=",
            )
        placements = letter.args.get("placements", 0)
        if placements >= _MAX_PLACEMENTS:
            raise ShuttingDown(f"no node would take {label(route.key)}")
        args = {"placements": placements + 1, "type": object_type, "new": record is None}
        try:
            link = await self._choose(route.key, object_type, letter, record)
        except NoNode:
            if (last_resort := objects.placement.revive(letter, object_type)) is None:
                raise
            link, args["revive"] = last_resort, objects.host_id
        letter.args = {**letter.args, **args}
        route.point(link, uuid.uuid4().hex)

    async def _choose(
        self, key: str, object_type: str, letter: Letter, record: ObjectRecord | None
    ) -> Link:
        objects = self._objects
        mesh, refused = letter.args.get("mesh"), letter.args.get("refused", ())
        if record is not None and record.host == objects.host_id:
            # Others see a live owner in this record, so only this host can take it.
            link = objects.links.local.get(record.mesh)
            if link is not None and link.node not in refused:
                return link
        if record is not None and record.stored and mesh is None:
            mesh = record.mesh if objects.placement.hosts(key, object_type, record.mesh) else None
        with contextlib.suppress(NotFound):
            return objects.placement.choose(key, object_type, mesh, refused)
        await objects.links.wait_for_discovered(objects.alarms.now() + 1)
        try:
            return objects.placement.choose(key, object_type, mesh, refused)
        except NotFound as error:
            if record is not None and record.stored:
                raise NoNode(error.message) from None
            raise
