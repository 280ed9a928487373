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
from zlink_trio.objects.letters import CLIENT_REQUEST, CLIENT_SEND, EVENT, REQUEST, Letter
from zlink_trio.objects.records import SPOT, label

if TYPE_CHECKING:
    from zlink_trio.objects.turns import Turn

log = logging.getLogger("zlink.objects")


async def run(letter: Letter, turn: Turn, now: float) -> None:
    """Answer ``letter`` in one way or another. Only what a handler raised may have run."""
    cell = letter.cell
    objects = cell.objects
    verb = letter.verb
    turn.begin()
    if letter.deadline <= now:
        letter.fail(DeadlineExceeded(f"time ran out in the mailbox of {label(cell.key)}"))
        return
    if letter.args:
        turn.upstream = letter.args.get("chain", "")
    current_origin.set(turn)
    span = objects.meters.receive(letter) if objects.telemetry.tracing else None
    failure = None
    try:
        if verb > EVENT:
            await orders.carry_out(turn, letter)
        else:
            endpoint = _endpoint(letter)
            handler = endpoint.handler
            codec = objects.codecs.for_content(handler.message_type, letter.content_type)
            message = codec.decode(letter.payload)
            try:
                owner = cell.spot if endpoint.of_room else cell
                result = handler.invoke(message, letter, owner.scope)
                if handler.awaits:
                    result = await result
                if type(result) is Join:
                    await joins.follow(turn, letter, result)
                else:
                    _answer(turn, letter, endpoint, result)
            except Exception as error:
                raise failure_of(error, log, handler.name) from None
    except Exception as error:
        failure = error if isinstance(error, FrameworkError) else failure_of(error, log, "an order")
        turn.undo()
        if turn.holding:
            turn.emit(letter.fail, (failure,), letter.fail, settled=True)
        else:
            letter.fail(failure)
    if span is not None:
        span.end(failure)
    if objects.move_between_turns and verb <= EVENT:
        objects.evacuation.shuffle(cell)


def _answer(turn: Turn, letter: Letter, endpoint: Endpoint, result: Any) -> None:
    reply_to = letter.reply_to
    if reply_to is None:
        turn.settle()
        return
    head = body = b""
    if letter.verb in (REQUEST, CLIENT_REQUEST):
        codec = letter.cell.objects.codecs.for_reply(endpoint.reply_type, letter.content_type)
        try:
            head, body = codec.content_type.encode(), codec.encode(result)
        except FrameworkError as error:
            raise TypeError(f"the reply cannot be encoded: {error}") from None
    turn.answer(reply_to, head, body)


def _endpoint(letter: Letter) -> Endpoint:
    cell = letter.cell
    blueprint: Blueprint = cell.blueprint
    verb = letter.verb
    endpoint: Endpoint | None
    if verb == EVENT:
        args = letter.args
        endpoint = blueprint.subscriptions.get((args["channel"], args["topic"], letter.name))
    elif blueprint.namespace is SPOT:
        endpoint = blueprint.handlers.get(letter.name)
    else:
        room: Blueprint = cell.spot.blueprint
        endpoint = room.actor_handlers[blueprint].get(letter.name)
        if verb >= CLIENT_SEND:
            attachment = cell.attachment
            if attachment is None or attachment.id != letter.args["binding"]:
                raise Unavailable("this session is no longer bound to its actor")
            if endpoint is not None and not endpoint.client:
                endpoint = None
    if endpoint is None:
        cell.objects.meters.dropped(cell, letter, "no_handler")
        raise NotFound(f"nothing here handles the packet {letter.name[:255]!r}")
    return endpoint
