"""The ways in which an object leaves this node, other than by a move."""

from __future__ import annotations

import contextlib
import logging
from math import inf
from typing import TYPE_CHECKING, Any

import trio

from zlink_trio.contracts import FrameworkError, Unavailable
from zlink_trio.hosting.lifecycle import ForceReason
from zlink_trio.locations.store import ABSENT
from zlink_trio.objects import callbacks, membership
from zlink_trio.objects.base import Closing, ClosingReason
from zlink_trio.objects.blueprints import INSTANCE
from zlink_trio.objects.edge import Unbound
from zlink_trio.objects.holding import seize
from zlink_trio.objects.letters import Letter
from zlink_trio.objects.records import label
from zlink_trio.objects.turns import Turn

if TYPE_CHECKING:
    from zlink_trio.objects.cells import ActorCell, Cell, SpotCell
    from zlink_trio.objects.links import Link

log = logging.getLogger("zlink.objects")

CLOSING_SECONDS = 10.0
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
            _unload(other)
    else:
        _silence(cell)
    if not cell.gone:
        retire(cell)
    objects.spawn(dispose, cell)


def _silence(cell: Cell) -> None:
    """End the turns of ``cell`` at once. Its durable members cannot be trusted after that."""
    members: list[Any] = [other for other in cell.turns.gate().cells if other is not cell]
    cell.live = False
    cell.turns.close()
    for actor in members:
        if actor.spot is not None:
            membership.detach(actor)
        _unload(actor)


def _unload(cell: Cell) -> None:
    """Drop a durable object that may hold half of a turn. The store has all of it, or none."""
    if not cell.gone:
        lose(cell)
        cell.objects.spawn(cell.objects.claims.disown, cell)


async def abandon(cell: Cell, image: bytes | None, ttl: float | None = None) -> None:
    """Undo an activation that failed, putting back the image that it was resumed from."""
    if cell.owned:
        cell.withdraw()
        await _release_patiently(cell, image, ttl)
    await _gone(cell)


async def expire(turn: Turn, actor: ActorCell) -> None:
    """The grace period is over. A durable actor without a session goes only if it is idle."""
    if actor.had_session or not actor.durable:
        await end_actor(turn, actor, tell_spot=True)
    elif actor.turns is not actor.own or actor.inbox or actor.idle_in() > 0:
        actor.start_grace()
    else:
        await end_actor(turn, actor, tell_spot=False)


async def end_actor(turn: Turn, actor: ActorCell, *, tell_spot: bool, erase: bool = False) -> None:
    """Destroy an actor in its own turn. A durable one is only unloaded, unless erased."""
    actor.live = actor.had_session = False
    try:
        await membership.depart(turn, actor, tell_spot=tell_spot)
    except FrameworkError:
        actor.live = not actor.gone
        if actor.attachment is None and actor.deadline == inf and (tell_spot or actor.durable):
            actor.start_grace(_RETRY_SECONDS * 4)
        raise
    actor.objects.sessions.cut(actor, Unbound.DESTROYED)
    await _finish(actor, actor.saved if actor.durable and not erase else None)


async def close_spot(spot: SpotCell, reason: ClosingReason, order: Letter) -> None:
    """Send the members home, then close. The caller has added one to ``spot.turns.held``."""
    held = True
    with contextlib.suppress(Unavailable):
        while not spot.gone:
            # Members, and a turn that is released, may need the queue to run before they are done.
            if held and (spot.seats or spot.turns.away):
                held = False
                spot.turns.held -= 1
            async with seize(spot, upstream=order.args.get("chain", "")) as turn:
                if not spot.seats:
                    keep = spot.durable and reason is not ClosingReason.DELETED
                    await _close(turn, spot, reason, keep=keep)
                    order.reply(b"ended")
                    return
                for actor in spot.members.values():
                    membership.dismiss(spot, actor)
            await trio.sleep(0.002)
    order.sender.receive(order, spot.stay)


async def end_if_idle(spot: SpotCell) -> None:
    """The idle timeout has passed: park or close the Spot, unless something keeps it awake."""
    parks = spot.blueprint.state is not None
    if not (parks or spot.blueprint.kind == INSTANCE):
        return
    turns = spot.turns
    ran_until = spot.ran_until
    if spot.live and not (spot.seats or spot.inbox or turns.away):
        with contextlib.suppress(Unavailable):
            async with seize(spot) as turn:
                waits = spot.timers is not None and spot.timers.has_one_shot
                used = spot.ran_until != ran_until or spot.deadline != inf
                if spot.live and not (used or spot.seats or spot.inbox or waits):
                    if parks:
                        await _park_idle(turn, spot)
                    else:
                        await _close(turn, spot, ClosingReason.IDLE, keep=False)
    spot.start_idling()


async def put_away(turn: Turn, cell: Any, closing_deadline: float) -> None:
    """At the host's stop: park what has state and close the rest. Raises if state is lost."""
    keep = cell.blueprint.state is not None
    cell.live = False
    if cell.is_actor:
        await _park_at_stop(cell, await _final_image(turn, cell) if keep else None)
    else:
        await _close(turn, cell, ClosingReason.SHUTDOWN, keep=keep, deadline=closing_deadline)


async def salvage(cell: Cell) -> None:
    """A turn outlasts the stop. Keep the state as if that turn had raised where it waits."""
    if cell.durable:
        _unload(cell)
        return
    image = cell.image or None
    if cell.blueprint.state is not None and not cell.starting:
        image = cell.snapshot()
    _silence(cell)
    await _park_at_stop(cell, image)


async def _park_at_stop(cell: Any, image: bytes | None) -> None:
    ttl = None
    if cell.is_actor:
        cell.objects.sessions.cut(cell, Unbound.LOST)
        if cell.had_session and not cell.durable and cell.blueprint.factory.linger is not None:
            left = cell.deadline - cell.objects.alarms.now()
            ttl = max(0.001, min(left, cell.blueprint.factory.linger))
    await _finish(cell, image, ttl)


async def say_closing(spot: SpotCell, reason: ClosingReason, deadline: float = inf) -> bool:
    """Run ``on_closing``. Gives whether it went well."""
    if "on_closing" not in spot.blueprint.callbacks:
        return True
    objects = spot.objects
    deadline = min(deadline, objects.alarms.now() + CLOSING_SECONDS)
    try:
        with trio.move_on_at(deadline):
            await callbacks.run(spot, "on_closing", Closing(reason, deadline))
            return True
        log.warning("on_closing of %s was cut off at its deadline", label(spot.key))
    except FrameworkError as error:
        callbacks.report(spot, "on_closing", error)
    if objects.lifecycle.stop_requested.is_set():
        objects.lifecycle.mark_forced(ForceReason.TEARDOWN_FAILED)
    return False


async def _close(
    turn: Turn, spot: SpotCell, reason: ClosingReason, *, keep: bool, deadline: float = inf
) -> None:
    spot.live = False
    if not await say_closing(spot, reason, deadline):
        turn.undo()
    image = await _final_image(turn, spot) if keep else None
    if not keep:
        with contextlib.suppress(FrameworkError):
            await turn.commit()
    if not (keep and reason is ClosingReason.SHUTDOWN):
        await spot.objects.pools.withdraw(spot)
    await _finish(spot, image)


async def _park_idle(turn: Turn, spot: SpotCell) -> None:
    """Park, or carry on if the state cannot be stored."""
    objects = spot.objects
    term = objects.fence.checked_term
    try:
        spot.snapshot()
    except FrameworkError as error:
        log.error("%s stays in memory: %s", label(spot.key), error)
        return
    spot.live = False
    if not await say_closing(spot, ClosingReason.IDLE):
        turn.undo()
    try:
        image = await _final_image(turn, spot)
        spot.owned = False
        await objects.claims.release(spot, image)
    except FrameworkError as error:
        log.warning("%s stays in memory: %s", label(spot.key), error)
        objects.fence.drop(await objects.claims.keep([spot], term))
        spot.live = not spot.gone
        if "on_closing" in spot.blueprint.callbacks and spot.live:
            try:
                await callbacks.run(spot, "on_initialize")
            except FrameworkError as failure:
                callbacks.report(spot, "on_initialize", failure)
    else:
        await _gone(spot)


async def _final_image(turn: Turn, cell: Cell) -> bytes | None:
    try:
        await turn.commit()
    except FrameworkError as error:
        log.warning("the last changes of %s are undone: %s", label(cell.key), error)
        turn.undo()
        if cell.objects.placement.closed_for_good:
            cell.objects.lifecycle.mark_forced(ForceReason.STATE_NOT_SAVED)
    return cell.saved if cell.durable else cell.snapshot()


async def _finish(cell: Cell, image: bytes | None, ttl: float | None = None) -> None:
    if not cell.gone:
        await _release_patiently(cell, image, ttl)
    await _gone(cell)


async def _gone(cell: Cell) -> None:
    if not cell.gone:
        retire(cell)
    await dispose(cell)


async def _release_patiently(cell: Cell, image: bytes | None, ttl: float | None = None) -> None:
    cell.owned = False
    complained = False
    while cell.token != ABSENT or image is not None:
        try:
            await cell.objects.claims.release(cell, image, ttl)
            return
        except FrameworkError as error:
            if not complained:
                complained = True
                log.warning("%s waits for the store to let it go: %s", label(cell.key), error)
        await trio.sleep(_RETRY_SECONDS)
