"""How an object ends in its own turn: closed, destroyed, idle, expired, or parked at a stop."""

from __future__ import annotations

import contextlib
import logging
from math import inf
from typing import TYPE_CHECKING, Any

import trio

from zlink_trio.contracts import FrameworkError, Unavailable
from zlink_trio.hosting.lifecycle import ForceReason
from zlink_trio.objects import callbacks, membership, retirement
from zlink_trio.objects.base import Closing, ClosingReason
from zlink_trio.objects.blueprints import INSTANCE
from zlink_trio.objects.edge import Unbound
from zlink_trio.objects.holding import seize
from zlink_trio.objects.letters import Letter
from zlink_trio.objects.records import label
from zlink_trio.objects.turns import Turn

if TYPE_CHECKING:
    from zlink_trio.objects.actor_cell import ActorCell
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.spot_cell import SpotCell

log = logging.getLogger("zlink.objects")

CLOSING_SECONDS = 10.0
_RETRY_SECONDS = 1.0


async def expire(turn: Turn, actor: ActorCell) -> None:
    """The grace period is over. A durable actor without a session goes only if it is idle."""
    if not actor.unloads_when_idle:
        await end_actor(turn, actor, tell_spot=True)
    elif actor.turns is not actor.own or actor.inbox or actor.idle_for() < (actor.grace or 0):
        actor.start_grace()
    else:
        await end_actor(turn, actor, tell_spot=False)


async def end_actor(turn: Turn, actor: ActorCell, *, tell_spot: bool, erase: bool = False) -> None:
    """Destroy an actor in its own turn. A durable one is only unloaded, unless erased."""
    had_session = actor.had_session
    actor.live = actor.had_session = False
    try:
        await membership.depart(turn, actor, tell_spot=tell_spot)
    except FrameworkError:
        actor.live, actor.had_session = not actor.gone, had_session
        if actor.attachment is None and actor.deadline == inf and (tell_spot or actor.durable):
            actor.start_grace(_RETRY_SECONDS)
        raise
    actor.objects.sessions.cut(actor, Unbound.DESTROYED)
    if erase:
        await retirement.erase(actor)
    else:
        await retirement.finish(actor, actor.saved if actor.durable else None)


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


async def salvage(cell: Any) -> None:
    """A turn outlasts the stop. Keep the state as if that turn had raised where it waits."""
    if not cell.is_actor and cell.erased:
        retirement.silence(cell)
        await cell.objects.pools.withdraw(cell)
        await retirement.finish(cell, None)
        return
    if cell.durable:
        if cell.is_actor and cell.spot is not None:
            membership.detach(cell)  # A stop is no cause for on_actor_left.
        retirement.unload(cell)
        return
    image = cell.image or None
    if cell.blueprint.state is not None and not cell.starting:
        image = cell.snapshot()
    retirement.silence(cell)
    await _park_at_stop(cell, image)


async def _park_at_stop(cell: Any, image: bytes | None) -> None:
    ttl = None
    if cell.is_actor:
        cell.objects.sessions.cut(cell, Unbound.LOST)
        if cell.had_session and not cell.durable and cell.blueprint.factory.linger is not None:
            left = cell.deadline - cell.objects.alarms.now()
            ttl = max(0.001, min(left, cell.blueprint.factory.linger))
    await retirement.finish(cell, image, ttl)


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
    if spot.erased:
        image = None
    if not (image and reason is ClosingReason.SHUTDOWN):
        await spot.objects.pools.withdraw(spot)
    if reason is ClosingReason.DELETED:
        await retirement.erase(spot)
    else:
        await retirement.finish(spot, image)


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
        if spot.erased:
            image = None
            await objects.pools.withdraw(spot)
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
        await retirement.clear_away(spot)


async def _final_image(turn: Turn, cell: Cell) -> bytes | None:
    try:
        await turn.commit()
    except FrameworkError as error:
        log.warning("the last changes of %s are undone: %s", label(cell.key), error)
        turn.undo()
        if cell.objects.placement.closed_for_good:
            cell.objects.lifecycle.mark_forced(ForceReason.STATE_NOT_SAVED)
    return cell.saved if cell.durable else cell.snapshot()
