"""Runs one letter as one turn."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from zlink_trio.contracts import DeadlineExceeded, FrameworkError, NotFound, Unavailable
from zlink_trio.contracts.origin import current_origin
from zlink_trio.hosting.handlers import failure_of
from zlink_trio.objects import joins, orders
from zlink_trio.objects.base import Join
from zlink_trio.objects.blueprints import Blueprint, Endpoint
from zlink_trio.objects.letters import CLIENT_SEND, EVENT, Letter
from zlink_trio.objects.records import label

if TYPE_CHECKING:
    from zlink_trio.objects.turns import Turn, Turns

log = logging.getLogger("zlink.objects")


async def run(cell: Any, turns: Turns, now: float) -> bool:
    """Answer the next letter of ``cell``. Gives whether the runner still has the turn."""
    turn = cell.next_turn(turns)
    if turn is None:
        return True
    letter: Letter = cell.next_letter()
    objects = turns.objects
    verb = letter.verb
    turn.has_caller = letter.reply_to is not None and verb != CLIENT_SEND
    if letter.args:
        turn.upstream = letter.args.get("chain", "")
    current_origin.set(turn)
    span = objects.meters.receive(letter) if objects.telemetry.tracing else None
    failure = None
    try:
        if letter.deadline <= now:
            raise DeadlineExceeded(f"time ran out in the mailbox of {label(cell.key)}")
        if verb > EVENT:
            await orders.carry_out(turn, letter)
        else:
            endpoint = (verb < CLIENT_SEND and cell.handlers.get(letter.name)) or _endpoint(letter)
            handler = endpoint.handler
            decode, encode, content_type, shareable = endpoint.formats.get(
                letter.content_type
            ) or endpoint.format(objects.codecs, letter.content_type)
            message = letter.message
            if type(message) is not handler.message_type:
                message = decode(letter.payload)
            try:  # Only from here on may the letter have run.
                scope = cell.spot.scope if endpoint.of_room else cell.scope
                result = handler.invoke(message, letter, scope)
                if handler.awaits:
                    result = await result
                if type(result) is Join:
                    await joins.follow(turn, letter, result)
                elif letter.reply_to is None:
                    turn.settle()
                elif verb == CLIENT_SEND:
                    turn.answer(letter.reply_to, b"", b"")
                else:
                    try:
                        body = encode(result)
                    except FrameworkError as error:
                        problem = f"the reply, a {type(result).__name__}, cannot be encoded"
                        raise TypeError(f"{problem}: {error}") from None
                    if shareable:
                        letter.result = result
                    turn.answer(letter.reply_to, content_type, body)
            except Exception as error:
                raise failure_of(error, log, handler.name) from None
    except Exception as error:
        failure = error if isinstance(error, FrameworkError) else failure_of(error, log, "an order")
        _refuse(turn, letter, failure)
    if span is not None:
        span.end(failure)
    if objects.after_turn is not None and verb <= EVENT:
        objects.after_turn(cell)
    if cell.is_actor:
        cell.turn = None
        cell.offer()
    kept: bool = turn.step_aside()
    return kept


def _refuse(turn: Turn, letter: Letter, failure: FrameworkError) -> None:
    turn.undo()
    if turn.holding:
        turn.emit(letter.fail, (failure,), letter.fail, settled=True)
    else:
        letter.fail(failure)


def _endpoint(letter: Letter) -> Endpoint:
    cell = letter.cell
    blueprint: Blueprint = cell.blueprint
    verb = letter.verb
    endpoint: Endpoint | None
    if verb == EVENT:
        args = letter.args
        endpoint = blueprint.subscriptions.get((args["channel"], args["topic"], letter.name))
    else:
        endpoint = cell.handlers.get(letter.name)
        if verb >= CLIENT_SEND:
            attachment = cell.attachment
            if attachment is None or attachment.id != letter.args["binding"]:
                raise Unavailable("this session is no longer bound to its actor")
            if endpoint is not None and not endpoint.client:
                name = endpoint.handler.name
                blueprint.hint(f"a client was refused {name}, which is not marked client=True")
                endpoint = None
    if endpoint is None:
        cell.objects.meters.dropped(cell, letter, "no_handler")
        raise NotFound(
            f"nothing here handles the packet {letter.name[:255]!r}",
            detail=f"{label(cell.key)} has marked handlers for {sorted(cell.handlers)}",
        )
    return endpoint
