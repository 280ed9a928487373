"""A session class, compiled at startup into direct calls."""

from __future__ import annotations

import inspect
import logging
import operator
from typing import TYPE_CHECKING, Any

import attrs

from zlink_trio import wire
from zlink_trio.contracts import ConfigurationError, FrameworkError, packet_name
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.hosting.handlers import Getter, Handler, failure_of
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.marks import HandlerMark, marked, warn_of_misspelt_callbacks
from zlink_trio.hosting.problems import Problems
from zlink_trio.hosting.scopes import Scope
from zlink_trio.hosting.signatures import name_of
from zlink_trio.mesh.context import DispatchKind, MessageContext
from zlink_trio.objects import presets
from zlink_trio.streams.packets import StreamPacket
from zlink_trio.streams.session import Session, SessionContext
from zlink_trio.wire.frames import name_fault

if TYPE_CHECKING:
    from zlink_trio.streams.client import Client

log = logging.getLogger("zlink.streams")

_CALLBACKS = {"on_connected": (), "on_packet": ("packet",), "on_disconnected": ()}
_SESSION: Getter = operator.attrgetter("_client.session")
_GIVEN: dict[Any, Getter] = {
    StreamPacket: lambda packet: packet,
    MessageContext: lambda packet: MessageContext(
        packet_name=packet.name,
        content_type=packet.content_type,
        metadata=packet.metadata,
        kind=DispatchKind.REQUEST if packet.is_request else DispatchKind.SEND,
        correlation_id=packet._frame.correlation_id,
    ),
}


@attrs.frozen
class _Route:
    handler: Handler
    reply_type: Any


class SessionType:
    """Raises ``ConfigurationError`` with all that is wrong with ``cls``."""

    def __init__(self, cls: type[Session], host: Host) -> None:
        self.name = name_of(cls)
        self.routes: dict[str, _Route] = {}
        self.only_relays = cls.on_packet is Session.on_packet
        self._cls = cls
        self._host = host
        problems = Problems()
        with problems.collect():
            self._constructor = host.container.constructor(cls)
        for method, mark in marked(cls, object):
            with problems.collect():
                if not isinstance(mark, HandlerMark):
                    raise ConfigurationError(
                        f"{name_of(method)}: a session's methods can be marked only @zl.handler; "
                        "move it to a Spot"
                    )
                self._add(host.invoker.method(method, _SESSION, _GIVEN), mark.name)
        warn_of_misspelt_callbacks(cls, _CALLBACKS)
        for callback, parameters in _CALLBACKS.items():
            try:
                inspect.signature(getattr(cls, callback)).bind(cls, *parameters)
            except TypeError:
                wanted = ", ".join(("self", *parameters))
                problems.add(f"{self.name}.{callback} must be declared as {callback}({wanted})")
        problems.raise_all()

    def _add(self, handler: Handler, name: str | None) -> None:
        message = handler.message_type
        if name is None:
            if not isinstance(message, type) or message is bytes:
                raise ConfigurationError(
                    f"{handler.name} has no message class to name its packet; add a parameter "
                    "for the message, or use @zl.handler(name=...)"
                )
            name = packet_name(message)
        if fault := name_fault(wire.SEND, name, len(name.encode())):
            raise ConfigurationError(f"{handler.name}: {fault}")
        if name in self.routes:
            raise ConfigurationError(
                f"{self.routes[name].handler.name} and {handler.name} both handle {name!r}; "
                "remove one, or rename a packet"
            )
        route = self.routes[name] = _Route(handler, handler.reply_type())
        problems = Problems()
        for carried in (message, route.reply_type):
            if carried is not UNDECLARED:
                with problems.collect(handler.name):
                    wire_type = self._host.codecs.for_type(carried).content_type
                    if wire_type not in wire.CONTENT_TYPES:
                        raise ConfigurationError(f"a stream cannot carry {wire_type!r}")
        problems.raise_all()

    async def build(self, scope: Scope, context: SessionContext) -> Session:
        session: Session = await presets.build(
            self._cls, self._constructor, scope, {"context": context}
        )
        return session

    async def handle(self, client: Client, frame: wire.Frame) -> FrameworkError | None:
        """Run the session's code for one packet, and answer it unless that relayed it.

        Returns the failure, if there was one.
        """
        packet = StreamPacket(client, frame)
        route = self.routes.get(frame.name)
        message = None
        if route is not None and route.handler.message_type is not UNDECLARED:
            try:
                message = packet.decode(route.handler.message_type)
            except FrameworkError as error:
                client.turn_down(frame, error, "decode_error")
                return error
        try:
            if route is None:
                result = await called(client.session.on_packet(packet))
            else:
                result = route.handler.invoke(message, packet, client.scope)
                if route.handler.awaits:
                    result = await result
            if frame.sequence and not packet._answered:
                reply_type = type(result) if route is None else route.reply_type
                self._answer(client, frame, reply_type, result)
        except Exception as error:
            name = f"{self.name}.on_packet" if route is None else route.handler.name
            failure = failure_of(error, log, name)
            if not (packet._answered and frame.sequence):
                client.turn_down(frame, failure, "handler_exception")
            return failure
        finally:
            packet._answered = True
        return None

    def _answer(self, client: Client, frame: wire.Frame, reply_type: Any, result: object) -> None:
        try:
            codec = self._host.codecs.for_reply(reply_type, frame.content_type)
            number, payload = wire.codec_of(codec.content_type), codec.encode(result)
        except FrameworkError as error:  # The server's mistake, whatever kind the codec names.
            raise TypeError(f"the reply to {frame.name!r} cannot be encoded: {error}") from error
        client.reply(frame, number, payload)


async def called(result: Any) -> Any:
    """The result of a callback that may be sync or async."""
    return await result if inspect.isawaitable(result) else result
