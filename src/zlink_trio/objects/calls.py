"""What every call to an object does on its way out."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from typing import Any, Final

import trio

from zlink_trio.codecs.base import TypeCodec
from zlink_trio.contracts import DeadlineExceeded, FrameworkError, ProtocolError, ShuttingDown
from zlink_trio.contracts.messages import UNDECLARED, no_reply_declared
from zlink_trio.contracts.metadata import checked_metadata
from zlink_trio.contracts.origin import current_origin
from zlink_trio.mesh.waiter import Waiter, call_deadline
from zlink_trio.objects.letters import NO_ARGS, REQUEST, SEND, Letter
from zlink_trio.objects.meters import WatchedCall
from zlink_trio.objects.records import key_of, label
from zlink_trio.objects.runtime import Objects
from zlink_trio.objects.turns import Turn

_SENDS_PER_YIELD: Final = 32


class Caller:
    """The base of the clients and managers."""

    __zlink_needs__ = "a mesh: call options.add_route_mesh()"
    _namespace = ""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._surface = self._namespace[:-1]
        self._decoders: dict[tuple[Any, bytes], TypeCodec[Any]] = {}
        self._sends = 0

    async def _leave_turn(self, args: Mapping[str, Any], *, waits: bool) -> Mapping[str, Any]:
        """Pass the commit point that an outgoing call is, and add what ``args`` say of the turn."""
        objects = self._objects
        if not objects.running:
            raise ShuttingDown("the host is not running")
        origin = current_origin.get()
        if origin is None:
            return args
        if origin.gated:
            await origin.commit()
        if objects.placement.closed_for_good and isinstance(origin, Turn):
            args = {**args, "parting": objects.placement.parting(origin.cell)}
        return {**args, "chain": chain} if waits and (chain := origin.chain()) else args

    def _deadline(self, timeout: float | None) -> float:
        if timeout is None:
            timeout = self._objects.request_timeout
        elif not timeout > 0:
            raise ValueError(f"timeout must be above 0, not {timeout!r}")
        return call_deadline(self._objects.alarms.now(), timeout)

    async def _ask(self, letter: Letter, timeout: float | None) -> tuple[bytes, bytes]:
        """Send one of the framework's own letters, and wait for the answer."""
        await trio.lowlevel.checkpoint_if_cancelled()
        args = await self._leave_turn(letter.args, waits=True)
        letter.args = {**args, **self._objects.meters.carrier(self._surface, letter.name)}
        letter.deadline = self._deadline(timeout)
        return await self._objects.router.ask(letter)

    async def _request(
        self,
        object_id: str,
        message: object,
        activate: str | None,
        reply: Any,
        timeout: float | None,
        metadata: Mapping[str, str] | None,
        mesh: str | None,
    ) -> Any:
        objects = self._objects
        packet = objects.packets.get(type(message)) or objects.packet(type(message))
        if reply is UNDECLARED and (reply := packet.reply) is UNDECLARED:
            raise no_reply_declared(message)
        key = self._namespace + object_id if type(object_id) is str else self._key(object_id)
        route = objects.router.routes.young.get(key) or objects.router.route(self._key(object_id))
        name, payload = packet.name, packet.encode(message)
        args = _arguments(metadata, mesh) if metadata or mesh else NO_ARGS
        if current_origin.get() is not None or not objects.running:
            args = await self._leave_turn(args, waits=True)
            route = objects.router.route(key)
        span = None
        if objects.telemetry.tracing or objects.telemetry.metering:
            span = WatchedCall(objects, self._surface, name, object_id, route.link)
            args = {**args, **span.arguments}
        link = route.link
        if timeout is None and link is not None:
            deadline = call_deadline(objects.alarms.now(), link.timeout)
        else:
            deadline = self._deadline(timeout)
        if deadline == -inf:
            await trio.lowlevel.checkpoint()
        # A peer times what it is asked, so a second alarm would only cost time.
        timed = link is None or link.peer is None or not route.is_direct
        waiter = Waiter(objects.alarms, deadline if timed else inf)
        shared = message if packet.shareable else None
        form = packet.content_type
        letter = Letter(REQUEST, key, name, form, payload, activate, args, waiter, deadline, shared)
        route.send(letter)
        try:
            head, body = await waiter.wait()
        except BaseException as error:
            letter.deadline = -inf
            if span is not None:
                span.end(error)
            raise
        if span is not None:
            span.end()
        return letter.result if type(letter.result) is reply else self._decode(reply, head, body)

    async def _send(
        self,
        object_id: str,
        message: object,
        activate: str | None,
        timeout: float | None,
        metadata: Mapping[str, str] | None,
        mesh: str | None,
    ) -> None:
        objects = self._objects
        key = self._key(object_id)
        name, content_type, payload = objects.encode(message)
        given = _arguments(metadata, mesh) | objects.meters.carrier(self._surface, name)
        self._sends += 1
        if self._sends % _SENDS_PER_YIELD:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()
        args = await self._leave_turn(given, waits=False)
        await self._wait_for_room(key, objects.send_timeout if timeout is None else timeout)
        letter = Letter(SEND, key, name, content_type, payload, activate, args)
        route = objects.router.route(key)
        if route.is_direct:
            route.send(letter)
            return
        posted = Waiter(objects.alarms, self._deadline(timeout))
        route.send(letter, posted)
        try:
            await posted.wait()
        except BaseException as error:
            letter.deadline = -inf  # It is still held here, and must never go out now.
            if isinstance(error, FrameworkError):
                error.may_have_run = False
            raise

    async def _wait_for_room(self, key: str, timeout: float) -> None:
        objects = self._objects
        deadline = None
        while True:
            route = objects.router.route(key)
            link = route.link
            if link is None or not link.open:
                return
            if route.paused is None and (link.peer is None or link.peer.writable):
                return
            if deadline is None:
                deadline = objects.alarms.now() + timeout
            elif objects.alarms.now() >= deadline:
                raise DeadlineExceeded(f"{label(key)} has had no room for {timeout:g} s")
            if route.paused is not None:
                with trio.move_on_at(min(deadline, objects.alarms.now() + 0.25)):
                    await route.paused.wait()
            elif link.peer is not None:
                try:
                    await link.peer.wait_writable(deadline)
                except FrameworkError:
                    if link.open:
                        raise

    def _key(self, object_id: str) -> str:
        return key_of(self._namespace, object_id)

    def _decode(self, reply: Any, content_type: bytes, body: bytes, of: str = "") -> Any:
        try:
            codec = self._decoders.get((reply, content_type))
            if codec is None:
                wanted = type(None) if reply is None else reply
                codec = self._objects.codecs.for_content(wanted, content_type.decode())
                self._decoders[reply, content_type] = codec
            return codec.decode(body)
        except ProtocolError as error:
            raise ProtocolError(f"the reply{of}: {error.message}", may_have_run=True) from None


def _arguments(metadata: Mapping[str, str] | None, mesh: str | None) -> dict[str, Any]:
    args: dict[str, Any] = {"mesh": mesh} if mesh else {}
    if metadata:
        args["metadata"] = checked_metadata(metadata)
    return args
