"""From a client's bytes to its session and its actors.

Packets that are only relayed, and heartbeats, are dealt with as their bytes arrive. Whatever has to
wait becomes an errand for the connection's task, and nothing is read until it is done. That is all
the back-pressure there is.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Final, TypeAlias

import trio

from zlink_trio import wire
from zlink_trio.contracts import CapacityExceeded, FrameworkError, ProtocolError
from zlink_trio.net.connection import READ_SIZE
from zlink_trio.wire import REQUEST, CloseReason
from zlink_trio.wire.websocket import WebSocketReader, pong_frame

if TYPE_CHECKING:
    from zlink_trio.streams.client import Client

Errand: TypeAlias = Callable[[], Awaitable[object]]

_PACKETS_PER_PASS: Final = 8
# A read's WebSocket frames are parsed without a break, so only large ones earn a long read.
_SHORT_READ: Final = 4096
_LARGE_FRAME: Final = 512

_checkpoint: Final = trio.lowlevel.checkpoint


class Reader:
    __slots__ = (
        "_budget",
        "_client",
        "_counted",
        "_decoder",
        "_errand",
        "_size",
        "_stopped",
        "listening",
        "pinged",
        "silent_beats",
        "websocket",
    )

    def __init__(self, client: Client) -> None:
        self._client = client
        self._decoder = wire.FrameDecoder(client.max_payload)
        self._size = _SHORT_READ
        self._budget = 0
        self._counted = 0  # Bytes, towards the node's unread input.
        self._errand: Errand | None = None
        self._stopped = False
        self.websocket = WebSocketReader(self._pong) if client.outbox.framing.websocket else None
        self.listening = False  # Silence counts against a client only while we listen.
        self.silent_beats = 0
        self.pinged = False  # The client has, since the last beat.

    async def run(self) -> None:
        """Returns once the session is closed or finishing, and nothing more will be read."""
        client, connection = self._client, self._client.outbox.connection
        while not self._stopped:
            self.listening = True
            more = await connection.feed(self._take, self._size)
            self.listening = False
            if not more:
                if connection.closing:
                    client.close(CloseReason.TransportError)
                else:  # It may have closed only its own half, and still want its replies.
                    client.finish(CloseReason.ClientClose)
                return
            while self._errand is not None:
                await self._errand()
                self._errand = self._advance()
                if self._counted:
                    self._count_input(moved_on=True)

    def discard(self) -> None:
        """The session has closed, though its handler may run on: let go of what has arrived."""
        self._decoder = wire.FrameDecoder()
        self._count_input(moved_on=True)

    def _count_input(self, *, moved_on: bool) -> None:
        """Past the node's limit, the clients whose input has lain longest are cut off."""
        unread, connection = self._client.node.unread, self._client.outbox.connection
        size = self._counted = self._decoder.footprint()
        if moved_on or not size:
            unread.release(connection)
        if size:
            unread.hold(connection, size)

    def _take(self, data: bytes) -> bool:
        self.silent_beats = 0
        websocket = self.websocket
        if websocket is not None:
            data = websocket.feed(data)
        self._decoder.feed(data)
        self._budget = _PACKETS_PER_PASS
        errand = self._errand = self._advance()
        if self._counted or self._decoder.footprint():
            self._count_input(moved_on=self._budget < _PACKETS_PER_PASS or errand is _checkpoint)
        large = len(data) > _SHORT_READ // 2 and (
            websocket is None or len(data) > websocket.frames * _LARGE_FRAME
        )
        size, self._size = self._size, READ_SIZE if large else _SHORT_READ
        return errand is None and size == self._size and not self._stopped

    def _advance(self) -> Errand | None:
        """Deal with the packets that have arrived, up to the first thing that needs waiting."""
        client = self._client
        node, relay = client.node, client.relay
        while client.close_reason is None and not self._stopped:
            if relay.outstanding and relay.is_full():
                return self._wait_for_actors
            if not self._budget:
                self._budget = _PACKETS_PER_PASS
                return _checkpoint
            try:
                frame = self._decoder.next_frame()
            except ProtocolError as error:
                self._reject(error)
                break
            if frame is None:
                if self.websocket is not None and self.websocket.close_code:
                    self._websocket_ended(self.websocket.error)
                break
            self._budget -= 1
            if frame.kind > REQUEST:
                self._control(frame)
            elif (
                node.sessions.only_relays
                and frame.name not in node.sessions.routes
                and client.last_word is None
                and not node.telemetry.tracing
                and not (client.outbox.connection.unsent and client.outbox.is_well_behind())
            ):
                try:
                    relay.forward(frame)
                except CapacityExceeded as error:
                    client.turn_down(frame, error, "backpressure")
                except FrameworkError as error:
                    client.turn_down(frame, error, "no_handler")
            else:
                return functools.partial(self._hand_to_session, frame)
        return None

    async def _wait_for_actors(self) -> None:
        client = self._client
        client.outbox.connection.keeps_input = True  # It may leave, having sent more.
        while client.relay.outstanding and client.relay.is_full() and client.close_reason is None:
            await client.pause()

    async def _hand_to_session(self, frame: wire.Frame) -> None:
        outbox = self._client.outbox
        outbox.connection.keeps_input = False  # A handler may wait for ever.
        if frame.kind == REQUEST and outbox.is_well_behind():
            await outbox.connection.drained()  # Its own requests must not get a client closed.
        await self._client.dispatch(frame)

    def _control(self, frame: wire.Frame) -> None:
        if frame.kind == wire.RESPONSE:
            self._reject(ProtocolError("the server asked nothing, so it takes no response"))
        elif frame.name == wire.PING_NAME:
            self.pinged = True
            self._client.outbox.send(wire.PONG)
        elif frame.name == wire.CLOSING_NAME:
            self._client.finish(CloseReason.ClientClose)

    def _pong(self, payload: bytes) -> None:
        self._client.outbox.write(pong_frame(payload))

    def _websocket_ended(self, error: ProtocolError | None) -> None:
        if error is None:
            self._client.close(CloseReason.ClientClose)
        else:
            self._reject(error)

    def _reject(self, error: ProtocolError) -> None:
        client, self._stopped = self._client, True
        client.node.telemetry.dispatch_error("stream", "invalid_frame", "drop", error=error.message)
        client.finish(CloseReason.ProtocolError, error.message)
