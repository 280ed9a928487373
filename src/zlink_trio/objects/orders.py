"""The letters that are the framework's own: what each verb does to an object."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING, Any

import orjson

from zlink_trio.contracts import AlreadyExists, InvalidOperation, NotFound
from zlink_trio.objects import endings, joins, letters, membership
from zlink_trio.objects.base import ClosingReason, Join
from zlink_trio.objects.letters import Letter
from zlink_trio.objects.records import label

if TYPE_CHECKING:
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.turns import Turn

_TIME_TO_BIND = 5.0


def describe(cell: Cell, **more: Any) -> bytes:
    """The fields of a ref to ``cell``."""
    return orjson.dumps({"ref": cell.ref_fields(), **more})


def answer_at_once(cell: Any, letter: Letter) -> bool:
    """Deal with a letter that needs no turn, so that a turn may ask about its own Spot."""
    verb = letter.verb
    if verb == letters.EVENT:
        return cell.is_actor or not cell.objects.multicast.is_news(cell, letter)
    if verb == letters.FLUSH:
        letter.reply(body=orjson.dumps((cell.blueprint.mesh, cell.home.node, cell.stay)))
    elif verb == letters.FIND:
        if cell.starting and cell.generation == cell.stay:  # New, rather than resumed.
            raise NotFound(f"{label(cell.key)} is not ready")
        letter.reply(describe(cell))
    elif verb == letters.CREATE and cell.live and cell.objects.fence.is_open:
        _exists(cell, letter)
    elif verb == letters.CHECK and cell.live:
        cell.objects.sessions.check(cell, letter)
    elif verb == letters.CAUGHT_UP:
        cell.objects.multicast.caught_up(cell, letter.args)
    else:
        return False
    return True


async def carry_out(turn: Turn, letter: Letter) -> None:
    cell = letter.cell
    sessions = cell.objects.sessions
    match letter.verb:
        case letters.CREATE:
            _exists(cell, letter)
        case letters.CLOSE | letters.DELETE:
            await _close(turn, letter)
        case letters.JOIN:
            join: Join[Any] = Join(letter.args["spot"])
            join.spot_type, join.key = letter.args.get("any", ("", ""))
            await joins.join(turn, letter, join, (letter.name, letter.content_type, letter.payload))
        case letters.ADMIT:
            await joins.admit(turn, letter)
        case letters.LEAVE:
            if letter.args["spot"] == cell.spot.key:
                await membership.send_home(turn, cell)
        case letters.PING:
            turn.emit(letter.reply, (), letter.fail, settled=True)
        case letters.BIND:
            await sessions.bind(turn, cell, letter)
        case letters.UNBIND:
            await sessions.unbind(turn, cell, letter.args["binding"])
        case letters.CHECK:
            sessions.check(cell, letter)
        case letters.EXPIRE:
            if cell.attachment is None and cell.deadline == inf:
                await endings.expire(turn, cell)
        case letters.PUSH | letters.DISCONNECT:
            await sessions.reach(turn, cell, letter)


def _exists(cell: Any, letter: Letter) -> None:
    if letter.args.get("only_new"):
        raise AlreadyExists(f"{label(cell.key)} exists already")
    # The caller is about to use the object, so it should not end just now.
    if not cell.is_actor:
        cell.start_idling()
    elif cell.attachment is None and cell.had_session and cell.blueprint.factory.linger:
        least = min(_TIME_TO_BIND, cell.blueprint.factory.linger)
        if not cell.objects.alarms.now() + least < cell.deadline < inf:
            cell.start_grace(least)
    letter.reply(describe(cell, created=False))


async def _close(turn: Turn, letter: Letter) -> None:
    cell = letter.cell
    erase = letter.verb == letters.DELETE
    if letter.args.get("generation", cell.generation) != cell.generation:
        raise InvalidOperation(f"the ref is to an earlier life of {label(cell.key)}")
    if cell.is_actor:
        if not erase and not cell.spot.is_entry:
            raise InvalidOperation(f"{label(cell.key)} is in a room; have it leave first")
        await endings.end_actor(turn, cell, tell_spot=not cell.spot.is_entry, erase=erase)
        letter.reply(b"ended")
    elif cell.is_entry:
        raise InvalidOperation("an Entry Spot closes only with its host")
    elif cell.seats and not erase and not letter.args.get("evict"):
        letter.reply()
    else:
        # It has to wait for released turns and for members, which need this turn to end first.
        cell.live = False
        reason = ClosingReason.DELETED if erase else ClosingReason.CLOSED
        cell.turns.held += 1
        cell.objects.spawn(endings.close_spot, cell, reason, letter)
