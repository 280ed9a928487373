"""The class that applications extend to serve a connection, and its way to the framework."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Literal, final

from zlink_trio.contracts import InvalidOperation, packet_name
from zlink_trio.objects.edge import Push
from zlink_trio.objects.presets import Preset
from zlink_trio.objects.refs import ActorRef
from zlink_trio.streams.handshake import Handshake
from zlink_trio.streams.packets import StreamPacket
from zlink_trio.wire import CloseReason

if TYPE_CHECKING:
    from zlink_trio.streams.client import Client


class Session(Preset):
    """One client's connection. The constructor is injected, from a scope that lasts as long.

    Callbacks and ``@zl.handler`` methods run one at a time, in the order of the packets. Each may
    be ``async def`` or a plain ``def``, which runs on the event loop and must not block.
    The constructor can already use ``context``.
    """

    context: SessionContext

    def on_connected(self) -> Awaitable[None] | None:
        """Runs before the first packet. Raising, as with ``zl.Rejected``, turns the client away."""
        return None

    def on_packet(self, packet: StreamPacket) -> object:
        """Takes each packet that no handler matches, and by default relays it to the bound actor.

        An override relays it with ``context.relay``, or returns the reply.
        """
        self.context.relay(packet)
        return None

    def on_disconnected(self) -> Awaitable[None] | None:
        """Runs last, if ``on_connected`` succeeded. ``context.close_reason`` says why."""
        return None


@final
class SessionContext:
    """A session's connection and bindings. Any task of the host may use it."""

    __slots__ = ("_client", "handshake")

    def __init__(self, client: Client, handshake: Handshake) -> None:
        self._client = client
        self.handshake = handshake

    @property
    def id(self) -> str:
        """Unique among the sessions of all hosts."""
        return f"{self._client.node.host.id}-{self._client.number}"

    @property
    def actors(self) -> tuple[str, ...]:
        """The ids of the bound actors. In ``on_disconnected``, those that were bound at the end."""
        return tuple(self._client.relay.bindings)

    @property
    def close_reason(self) -> CloseReason | None:
        """Why the connection ended, or ``None`` while it is open."""
        return self._client.close_reason

    def push(
        self,
        message: object,
        *,
        name: str | None = None,
        latest: bool = False,
        compress: bool = False,
    ) -> None:
        """Send ``message`` to the client, without waiting. After the end it goes nowhere.

        With ``latest``, it replaces a packet of that name that a slow client has yet to be sent.
        Raises ``CapacityExceeded`` if it is over the payload limit.
        """
        host, outbox = self._client.node.host, self._client.outbox
        if name is None and isinstance(message, bytes):
            raise InvalidOperation("raw bytes have no packet name; pass name=")
        name = packet_name(type(message)) if name is None else name
        codec = host.codecs.for_type(type(message))
        push = Push(name, codec.content_type, codec.encode(message), compress=compress)
        if host.telemetry.tracing:
            push.trace = host.telemetry.send("stream", name)
        outbox.write(outbox.framing.frame_push(push), name if latest else None)

    def close(self, text: str = "") -> None:
        """End the session and tell the client ``text``. Requests under way are answered first."""
        self._client.finish(CloseReason.ClientClose, text)

    async def bind(
        self, actor: ActorRef, *, on_conflict: Literal["replace", "reject"] = "replace"
    ) -> None:
        """Let the client reach ``actor``'s ``client=True`` handlers, and get its pushes.

        A session that holds the actor is closed with the text ``replaced``; with
        ``on_conflict="reject"`` this call raises ``AlreadyExists`` instead. Repeating is harmless.
        """
        if on_conflict not in ("replace", "reject"):
            raise ValueError(f"on_conflict must be 'replace' or 'reject', not {on_conflict!r}")
        if not isinstance(actor, ActorRef):
            raise TypeError(f"bind takes an ActorRef, such as created.ref, not {actor!r}")
        await self._client.relay.bind(actor, replace=on_conflict == "replace")

    def unbind(self, actor_id: str) -> bool:
        """Let go of an actor, which sees a disconnect, and stay connected. False if not bound."""
        return self._client.relay.unbind(actor_id)

    def relay(self, packet: StreamPacket, actor_id: str | None = None) -> None:
        """Queue ``packet`` for a bound actor, whose reply answers the client.

        ``actor_id`` is needed when several are bound. Raises ``NotFound`` if it is not bound.
        """
        if packet._client is not self._client:
            raise InvalidOperation("a packet can be relayed only by the session that received it")
        if packet._answered and packet.is_request:
            raise InvalidOperation("a request is answered once, so it is relayed at most once")
        self._client.relay.forward(packet._frame, actor_id)
        packet._answered = True
