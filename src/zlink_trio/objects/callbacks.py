"""Calls the application's lifecycle callbacks."""

from __future__ import annotations

import logging
import types
from typing import TYPE_CHECKING, Any

from zlink_trio.codecs.base import JSON
from zlink_trio.contracts import FrameworkError, InternalFailure, ProtocolError, packet_name
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.hosting.handlers import failure_of
from zlink_trio.objects.blueprints import Call, Callback
from zlink_trio.objects.records import label

if TYPE_CHECKING:
    from zlink_trio.objects.actor_cell import ActorCell
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.letters import Letter
    from zlink_trio.objects.spot_cell import SpotCell
    from zlink_trio.objects.turns import Turn

log = logging.getLogger("zlink.objects")


async def invoke(cell: Cell, callback: Callback, call: Call) -> Any:
    """Whatever escapes is raised as the ``FrameworkError`` that a caller may see."""
    handler = callback.handler
    try:
        result = handler.invoke(None, call, cell.scope)
        return await result if handler.awaits else result
    except Exception as error:
        raise failure_of(error, log, handler.name) from None


async def run(cell: Cell, name: str, given: object = None) -> None:
    if (callback := cell.blueprint.callbacks.get(name)) is not None:
        await invoke(cell, callback, Call(cell.instance, given=given))


async def ask(
    spot: Cell, name: str, letter: Letter, actor: Cell | None = None, actor_id: str = ""
) -> tuple[bytes, bytes]:
    """Give a callback the request in ``letter``. Gives the content type and body of its reply."""
    codecs = spot.objects.codecs
    callback = spot.blueprint.callbacks.get(name)
    if callback is None or (actor and not isinstance(actor.instance, callback.actor_class)):
        return JSON.encode(), b"null"
    call = Call(spot.instance, actor and actor.instance, actor.id if actor else actor_id)
    wanted = callback.request_type
    if wanted is not None and letter.name == packet_name(wanted):
        call.request = codecs.for_content(wanted, letter.content_type).decode(letter.payload)
    elif wanted is not None and not callback.request_optional:
        sent = repr(letter.name) if letter.name else "none"
        raise ProtocolError(
            f"{name} needs the request {packet_name(wanted)!r}, and got {sent}",
            detail="pass it to the call or the zl.Join, or type the parameter `T | None`",
        )
    result = await invoke(spot, callback, call)
    returns = callback.handler.returns
    if returns is UNDECLARED:
        returns = types.NoneType if result is None else type(result)
    try:
        codec = codecs.for_reply(returns, letter.args.get("accept", letter.content_type or JSON))
        return codec.content_type.encode(), codec.encode(result)
    except Exception as error:
        raise failure_of(TypeError(f"bad reply: {error}"), log, callback.handler.name) from None


async def notify(turn: Turn, spot: SpotCell, name: str, actor: ActorCell) -> None:
    """Tell a Spot about an actor. A failure undoes the callback's changes and is logged."""
    callback = spot.blueprint.callbacks.get(name)
    if callback is None or not isinstance(actor.instance, callback.actor_class):
        return
    turn.conclude()
    try:
        await invoke(spot, callback, Call(spot.instance, actor.instance, actor.id))
        turn.settle()
    except FrameworkError as error:
        turn.undo()
        report(spot, name, error)


def report(cell: Cell, what: str, error: FrameworkError) -> None:
    """Log a failure that has no caller, unless its traceback is in the log already."""
    if not (isinstance(error, InternalFailure) and not error.detail):
        log.warning("%s of %s failed: %r", what, label(cell.key), str(error))
