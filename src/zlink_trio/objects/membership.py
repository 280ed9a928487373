"""Which Spot an actor is in, and the steps by which it changes rooms on one node."""

from __future__ import annotations

import contextlib
from math import inf
from typing import TYPE_CHECKING

from zlink_trio.contracts import FrameworkError, Unavailable
from zlink_trio.objects import callbacks
from zlink_trio.objects.edge import Unbound
from zlink_trio.objects.holding import hold
from zlink_trio.objects.letters import LEAVE, Letter
from zlink_trio.objects.records import label
from zlink_trio.objects.seats import Seat, free_seat
from zlink_trio.objects.turns import Turn

if TYPE_CHECKING:
    from zlink_trio.objects.actor_cell import ActorCell
    from zlink_trio.objects.spot_cell import SpotCell


def attach(actor: ActorCell, spot: SpotCell) -> None:
    actor.spot = spot
    actor.handlers = spot.blueprint.actor_handlers[actor.blueprint]
    actor.turns = actor.own if spot.is_entry else spot.turns
    spot.members[actor.id] = actor
    spot.seats[actor.id] = None
    actor.enrol()
    actor.objects.sessions.tune_in(actor)
    actor.offer()


def detach(actor: ActorCell) -> None:
    """Take the actor off its Spot's lists. Its state is still with that Spot's turns."""
    spot = actor.spot
    assert spot is not None
    actor.objects.sessions.tune_out(actor)
    actor.spot = None
    del spot.members[actor.id]
    if spot.seats[actor.id] is None:
        free_seat(spot, actor.id)


def strand(actor: ActorCell) -> None:
    """The actor's room has left this node without it. Its client must connect and join again."""
    objects = actor.objects
    detach(actor)
    attach(actor, objects.entries[actor.blueprint.mesh])
    objects.sessions.cut(actor, Unbound.LOST)


async def depart(
    turn: Turn, actor: ActorCell, *, tell_spot: bool = True, keep_seat: bool = False
) -> Seat | None:
    """Leave the Spot, in the actor's own turn, and end that turn. If it raises, nothing changed.

    The actor is then in no Spot, and nothing moves it until ``enter``.
    """
    await turn.commit()
    spot = actor.spot
    if spot is None:
        raise Unavailable(f"{label(actor.key)} is no longer on this node")
    way_back = None
    if keep_seat:
        way_back = Seat(spot, actor.id, actor.blueprint.type, inf)
        way_back.way_back = True
    detach(actor)
    if tell_spot:
        leavers = spot.leavers = spot.leavers or {}
        leavers[actor] = None
        await callbacks.notify(turn, spot, "on_actor_left", actor)
        try:
            await turn.commit()
        except FrameworkError as error:
            turn.undo()
            callbacks.report(spot, "on_actor_left", error)
        del leavers[actor]
    actor.withdraw()
    actor.turns = actor.own
    actor.own.away += 1
    turn.end()
    return way_back


async def enter(
    actor: ActorCell, spot: SpotCell, seat: Seat | None = None, *, tell_spot: bool = True
) -> None:
    """Arrive from between two Spots, in a room or, if that has gone, in the Entry Spot."""
    try:
        if not spot.is_entry:
            with contextlib.suppress(Unavailable):
                async with hold(spot) as turn:
                    await _arrive(turn, actor, spot, seat, tell_spot)
                return
        entry = actor.objects.entries[actor.blueprint.mesh]
        with contextlib.suppress(Unavailable):
            async with hold(actor) as turn:
                await _arrive(turn, actor, entry, seat if spot is entry else None, tell_spot)
        if spot is not entry:
            actor.objects.sessions.cut(actor, Unbound.LOST)
    finally:
        actor.own.away -= 1


async def _arrive(
    turn: Turn, actor: ActorCell, spot: SpotCell, seat: Seat | None, tell_spot: bool
) -> None:
    if actor.gone:
        if seat is not None:
            seat.withdraw()
            await callbacks.notify(turn, spot, "on_actor_left", actor)
        return
    attach(actor, spot)
    if seat is not None:
        seat.close()
        for push in seat.missed:
            if actor.attachment is not None and len(push.payload) <= actor.attachment.max_payload:
                actor.objects.sessions.push(turn, actor.attachment, push)
    if tell_spot:
        await callbacks.notify(turn, spot, "on_actor_joined", actor)


def dismiss(spot: SpotCell, actor: ActorCell) -> None:
    """Have a member leave before its next letter."""
    if actor.spot is spot and not (actor.inbox and actor.inbox[0].verb == LEAVE):
        actor.enqueue(Letter(LEAVE, actor.key, args={"spot": spot.key}), first=True)


def dismiss_once_saved(turn: Turn, spot: SpotCell, actor: ActorCell) -> None:
    """Have a member leave if ``turn`` stands. Until that is known, its letters wait."""

    def decided(failure: FrameworkError | None = None) -> None:
        actor.leaving -= 1
        if failure is None:
            dismiss(spot, actor)
        actor.offer()

    actor.leaving += 1
    turn.emit(decided, (), decided)


async def send_home(turn: Turn, actor: ActorCell) -> None:
    assert actor.spot is not None
    if not actor.spot.is_entry:
        await depart(turn, actor)
        await enter(actor, actor.objects.entries[actor.blueprint.mesh])


async def report_absence(spot: SpotCell, actor: ActorCell) -> None:
    with contextlib.suppress(Unavailable):
        async with hold(spot) as turn:
            await callbacks.notify(turn, spot, "on_actor_left", actor)
