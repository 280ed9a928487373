"""Client sessions over TCP, TLS and WebSocket."""

from zlink_trio.streams.builder import StreamNodeBuilder
from zlink_trio.streams.handshake import Handshake
from zlink_trio.streams.packets import StreamPacket
from zlink_trio.streams.runtime import StreamRuntime
from zlink_trio.streams.session import Session, SessionContext
from zlink_trio.wire import CloseReason

__all__ = [
    "CloseReason",
    "Handshake",
    "Session",
    "SessionContext",
    "StreamNodeBuilder",
    "StreamPacket",
    "StreamRuntime",
]
