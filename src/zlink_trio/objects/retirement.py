"""Takes an object off this node, and its record with it. No callback of the application runs."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import trio

from zlink_trio.contracts import FrameworkError, Unavailable
from zlink_trio.locations.store import ABSENT
from zlink_trio.objects import membership
from zlink_trio.objects.edge import Unbound
from zlink_trio.objects.records import label

if TYPE_CHECKING:
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.links import Link

log = logging.getLogger("zlink.objects")

_RETRY_SECONDS = 0.25


def retire(cell: Any, link: Link | None = None, stay: str = "") -> None:
    """End the stay. Its letters go on to ``stay`` at ``link``, or to wherever the store says."""
    objects = cell.objects
    cell.gone = True
    cell.starting = cell.live = cell.owned = False
    cell.clear()
    objects.placement.remove(cell)
    if not cell.is_actor:
        cell.turns.close()
        if cell.timers is not None:
            cell.timers.stop()
        if not cell.is_entry:
            for actor in list(cell.members.values()):
                membership.strand(actor)
        for actor in cell.leavers or ():
            actor.turns = actor.own
        for seat in cell.seats.values():
            if seat is not None:
                seat.clear()
    else:
        objects.sessions.detach(cell)
        if cell.spot is not None:
            membership.detach(cell)
        cell.withdraw()
        cell.own.close()
    letters, cell.inbox = cell.inbox or (), None
    objects.router.hand_over(cell, letters, link, stay)
    cell.resume_senders()


async def dispose(cell: Cell) -> None:
    """Close the services of this activation, once."""
    scope, cell.scope = cell.scope, None
    if scope is not None:
        try:
            await scope.aclose()
        except Exception:
            log.exception("the services of %s failed to close", label(cell.key))


def lose(cell: Any) -> None:
    """Another node has the object, or may have. Nothing more of it is saved or sent."""
    objects = cell.objects
    if cell.is_actor:
        ledger = cell.turns.ledger
        tainted = ledger.in_doubt_with(cell) if ledger else []
        cell.withdraw(lost=True)
        objects.sessions.cut(cell, Unbound.LOST)
        if cell.spot is not None:
            objects.spawn(membership.report_absence, cell.spot, cell)
        for other in tainted:
            unload(other)
    else:
        silence(cell)
    if not cell.gone:
        retire(cell)
    objects.spawn(dispose, cell)


def silence(cell: Cell) -> None:
    """End the turns of ``cell`` at once. Its durable members cannot be trusted after that."""
    members: list[Any] = [other for other in cell.turns.gate().cells if other is not cell]
    cell.live = False
    cell.turns.close()
    for actor in members:
        if actor.spot is not None:
            membership.detach(actor)
        unload(actor)


def unload(cell: Cell) -> None:
    """Drop a durable object that may hold half of a turn. The store has all of it, or none."""
    if not cell.gone:
        lose(cell)
        cell.objects.spawn(cell.objects.claims.disown, cell)


async def abandon(cell: Cell, image: bytes | None, ttl: float | None = None) -> None:
    """Undo an activation that failed, putting back the image that it was resumed from."""
    if cell.owned:
        cell.withdraw()
        await _release_patiently(cell, image, ttl)
    await clear_away(cell)


async def finish(cell: Cell, image: bytes | None, ttl: float | None = None) -> bool:
    """Give the object up, leaving ``image`` in the store. False if it was no longer ours."""
    released = not cell.gone and await _release_patiently(cell, image, ttl)
    await clear_away(cell)
    return released


async def erase(cell: Cell) -> None:
    """Leave nothing of the object. Raises ``Unavailable`` if another node has kept it alive."""
    if not await finish(cell, None):
        record = await cell.objects.claims.read_for_certain(cell.key)
        if record is not None and record.generation == cell.generation:
            raise Unavailable(f"another node has taken {label(cell.key)} over", may_have_run=True)


async def clear_away(cell: Cell) -> None:
    if not cell.gone:
        retire(cell)
    await dispose(cell)


async def _release_patiently(cell: Cell, image: bytes | None, ttl: float | None = None) -> bool:
    cell.owned = False
    complained = False
    while cell.token != ABSENT or image is not None:
        try:
            return await cell.objects.claims.release(cell, image, ttl)
        except FrameworkError as error:
            if not complained:
                complained = True
                log.warning("%s waits for the store to let it go: %s", label(cell.key), error)
        await trio.sleep(_RETRY_SECONDS)
    return True
