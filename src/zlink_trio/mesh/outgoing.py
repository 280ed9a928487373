"""Turns a message into the head and body of a frame, and a reply back into a value."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import Any

from zlink_trio.codecs import Codecs
from zlink_trio.contracts import ProtocolError, packet_name
from zlink_trio.contracts.messages import UNDECLARED, reply_type
from zlink_trio.contracts.metadata import checked_metadata
from zlink_trio.hosting.signatures import name_of
from zlink_trio.mesh import wire
from zlink_trio.mesh.context import MetadataPolicy
from zlink_trio.mesh.handling import current_call


class Outgoing:
    """All that a message's class settles on one channel, worked out once."""

    def __init__(self, codecs: Codecs, policy: MetadataPolicy, channel: str, cls: Any) -> None:
        codec = codecs.for_type(cls)
        self.packet = packet_name(cls)
        self.encode: Callable[[Any], bytes] = codec.encode
        self._content_type = codec.content_type
        self._codecs = codecs
        self._policy = policy
        self._channel = channel
        self._cls = cls
        self._addresses: dict[int, tuple[str, bytes]] = {}
        self._readers: dict[Any, ReplyReader] = {}

    def address(
        self, metadata: Mapping[str, str] | None, carrier: str, chain: str = "", topic: str = ""
    ) -> tuple[str, bytes]:
        """The credit lane and the head.

        A handler's own calls use the lane one deeper than its message did. So they never wait for
        credit that the calls waiting on them hold, however two nodes call each other.
        """
        depth = 0
        if (call := current_call.get()) is not None:
            depth = (call.target.route.depth + 1) % wire.DEPTHS
            if call.metadata:
                metadata = {**self._policy.forwarded(call.metadata), **(metadata or {})}
        address = self._addresses.get(depth)
        if address is None:
            head = wire.dump(self._channel, self.packet, self._content_type, depth)
            address = self._addresses[depth] = wire.lane_name(self._channel, depth), head
        if metadata or carrier or chain or topic:
            extras = wire.dump(
                checked_metadata(metadata) if metadata else {}, carrier, chain, topic
            )
            return address[0], b"%b\n%b" % (address[1], extras)
        return address

    def reader(self, reply: Any) -> ReplyReader:
        reader = self._readers.get(reply)
        if reader is None:
            expected = reply_type(self._cls) if reply is UNDECLARED else reply
            if expected is UNDECLARED:
                raise TypeError(
                    f"{name_of(self._cls)} does not declare its reply; inherit from "
                    "zl.Request[Reply], or pass reply="
                )
            expected = types.NoneType if expected is None else expected
            reader = self._readers[reply] = ReplyReader(self._codecs, expected)
        return reader


class ReplyReader:
    def __init__(self, codecs: Codecs, expected: Any) -> None:
        codec = codecs.for_type(expected)
        self._codecs = codecs
        self._expected = expected
        self._head = codec.content_type.encode()
        self._decode = codec.decode

    def read(self, head: bytes, body: bytes) -> Any:
        try:
            if head != self._head:
                self._decode = self._codecs.for_content(
                    self._expected, head.decode("latin-1")
                ).decode
                self._head = head
            return self._decode(body)
        except ProtocolError as error:
            raise ProtocolError(
                f"the reply is malformed: {error.message}", detail=error.detail, may_have_run=True
            ) from None
