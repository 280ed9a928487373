"""What session code sees of a client's packets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar, final

from zlink_trio import wire
from zlink_trio.codecs import TypeCodec

if TYPE_CHECKING:
    from zlink_trio.streams.client import Client

T = TypeVar("T")


@final
class StreamPacket:
    """One packet from a client, not yet decoded."""

    __slots__ = ("_answered", "_client", "_frame")

    def __init__(self, client: Client, frame: wire.Frame) -> None:
        self._client = client
        self._frame = frame
        self._answered = False  # Or relayed, which leaves the answer to the actor.

    @property
    def name(self) -> str:
        return self._frame.name

    @property
    def content_type(self) -> str:
        return self._frame.content_type

    @property
    def payload(self) -> bytes:
        """The bytes of the message, decompressed."""
        return self._frame.payload

    @property
    def metadata(self) -> Mapping[str, str]:
        return self._frame.metadata

    @property
    def is_request(self) -> bool:
        return self._frame.kind == wire.REQUEST

    def decode(self, cls: type[T]) -> T:
        """Read the payload as ``cls``, or raise ``ProtocolError`` naming the field."""
        codecs = self._client.node.host.codecs.from_clients
        codec: TypeCodec[T] = codecs.for_content(cls, self.content_type)
        return codec.decode(self.payload)

    def __repr__(self) -> str:
        return f"<StreamPacket {self.name!r}, {len(self.payload)} bytes of {self.content_type}>"
