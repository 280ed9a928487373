"""A session's bindings, and the packets that are on their way to its actors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

import trio

from zlink_trio import wire
from zlink_trio.contracts import (
    CapacityExceeded,
    FrameworkError,
    InvalidOperation,
    NotConfigured,
    NotFound,
    Unavailable,
)
from zlink_trio.objects.edge import Binding
from zlink_trio.objects.refs import ActorRef

if TYPE_CHECKING:
    from zlink_trio.streams.client import Client

_CODECS = {content_type.encode(): codec for codec, content_type in enumerate(wire.CONTENT_TYPES)}

# About what the objects around a packet take, and those of each entry of its metadata.
_PACKET_BYTES: Final = 512
_ENTRY_BYTES: Final = 192
_ALWAYS_TAKEN: Final = 16 * 1024  # A packet up to this size is relayed however full the node is.


class Relay:
    __slots__ = ("_awaited", "_bind_done", "_client", "bindings", "ever_bound", "outstanding")

    def __init__(self, client: Client) -> None:
        self._client = client
        self._bind_done: trio.Event | None = None  # Only while a bind is under way.
        self._awaited: str | None = None  # Its actor, unless the session has lost that already.
        self.bindings: dict[str, Binding] = {}
        self.ever_bound = False
        self.outstanding = 0

    async def bind(self, actor: ActorRef, *, replace: bool) -> None:
        client = self._client
        if client.node.gateway is None:
            raise NotConfigured("this host has no actors", detail="call options.add_route_mesh()")
        while self._bind_done is not None:
            await self._bind_done.wait()
        # A client that has left must not take the actor from the session that followed it.
        if not client.ending:
            replace = replace and not client.outbox.connection.hung_up
            self._bind_done, self._awaited = trio.Event(), actor.id
            try:
                binding = await client.node.gateway.bind(client, actor, replace=replace)
            finally:
                self._bind_done.set()
                self._bind_done = None
            if client.close_reason is None:
                self.ever_bound = True
                if self._awaited is not None:
                    self.bindings[actor.id] = binding
                return
            binding.close()
        raise Unavailable("the session has ended")

    def forget(self, actor_id: str) -> None:
        """The actor has let go of the session. That news may overtake the end of ``bind``."""
        self.bindings.pop(actor_id, None)
        if self._awaited == actor_id:
            self._awaited = None

    def unbind(self, actor_id: str) -> bool:
        binding = self.bindings.pop(actor_id, None)
        if binding is not None and self._client.close_reason is None:
            binding.close()
        return binding is not None

    def release(self) -> None:
        """The session has ended. The ids stay, for ``on_disconnected`` to see."""
        for binding in list(self.bindings.values()):
            binding.close()

    def is_full(self) -> bool:
        """Whether a client that has packets under way must wait before it sends another."""
        node = self._client.node
        return (
            self.outstanding >= node.settings.max_outstanding
            or node.relayed_bytes > node.settings.max_buffered_bytes
        )

    def forward(self, frame: wire.Frame, actor_id: str | None = None) -> None:
        if self._client.close_reason is not None:
            raise Unavailable("the session has ended")
        if actor_id is not None:
            if (binding := self.bindings.get(actor_id)) is None:
                raise NotFound(f"the actor {actor_id!r} is not bound to this session")
        elif len(self.bindings) == 1:
            (binding,) = self.bindings.values()
        elif self.bindings:
            raise InvalidOperation(
                "several actors are bound, and the session picked none",
                detail="override on_packet, and call context.relay(packet, actor_id)",
            )
        else:
            raise NotFound(f"no handler for {frame.name!r}, and no actor is bound")
        node, size = self._client.node, _PACKET_BYTES + len(frame.payload)
        if metadata := frame.metadata or None:
            size += sum(_ENTRY_BYTES + len(key) + len(value) for key, value in metadata.items())
        if size > _ALWAYS_TAKEN and node.relayed_bytes > node.settings.max_buffered_bytes:
            raise CapacityExceeded("the server is too far behind to take a large packet")
        node.relayed_bytes += size
        self.outstanding += 1
        binding.relay(
            frame.name,
            wire.CONTENT_TYPES[frame.codec],
            frame.payload,
            metadata,
            frame.kind == wire.REQUEST,
            _Relayed(self._client, frame, size),
        )


class _Relayed:
    __slots__ = ("_client", "_frame", "_size")

    def __init__(self, client: Client, frame: wire.Frame, size: int) -> None:
        self._client = client
        self._frame = frame
        self._size = size

    def reply(self, content_type: bytes, payload: bytes) -> None:
        if self._frame.sequence:
            self._client.reply(self._frame, _CODECS.get(content_type, -1), payload)
        self._client.relay_done(self._size)

    def fail(self, error: FrameworkError) -> None:
        self._client.refuse(self._frame, error)
        self._client.relay_done(self._size)
