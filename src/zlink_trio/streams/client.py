"""One connection's life: one task that reads and runs the session, and one alarm.

Nothing is read while session code runs or too many relayed packets are outstanding, which is all
the back-pressure there is. The alarm goes on pinging meanwhile, and does not hold the silence
against the client.

A session ends in two steps. ``finish`` takes no more packets and waits for those under way;
``close`` sends the last word and lets go of the actors.
"""

from __future__ import annotations

import logging
from math import inf
from typing import TYPE_CHECKING, Final

import trio

from zlink_trio import wire
from zlink_trio.contracts import (
    CapacityExceeded,
    FrameworkError,
    InternalFailure,
    ProtocolError,
    ShuttingDown,
    Unavailable,
)
from zlink_trio.hosting.flows import ORIGINS, carrier_of
from zlink_trio.hosting.handlers import failure_of
from zlink_trio.net.alarms import Alarm
from zlink_trio.net.connection import READ_SIZE, Connection
from zlink_trio.objects.edge import Unbound
from zlink_trio.streams.dispatch import called
from zlink_trio.streams.handshake import Handshake
from zlink_trio.streams.outbox import Framing, Outbox
from zlink_trio.streams.relay import Relay
from zlink_trio.streams.session import Session, SessionContext
from zlink_trio.wire import CloseReason
from zlink_trio.wire.websocket import CloseCode, WebSocketReader, close_frame, pong_frame

if TYPE_CHECKING:
    from zlink_trio.streams.node import StreamNode

log = logging.getLogger("zlink.streams")

PARTING_SECONDS: Final = 2.0  # For work under way to end, and again for the client to read it.
_PACKETS_PER_PASS: Final = 16
# A read may be all control frames, which are parsed without a break; only payload earns a long one.
_SHORT_READ: Final = 4096

_CLOSE_CODES: Final = {
    CloseReason.ServerDrain: CloseCode.GOING_AWAY,
    CloseReason.ProtocolError: CloseCode.PROTOCOL_ERROR,
}


class Client(Alarm):
    session: Session

    def __init__(self, node: StreamNode, connection: Connection, framing: Framing) -> None:
        super().__init__(node.host.alarms)
        settings = node.settings
        self.node = node
        self.number = next(node.numbers)
        self.max_payload = settings.max_payload_bytes
        self.outbox = Outbox(connection, framing, settings.max_unsent_bytes, self._overflow)
        self.relay = Relay(self)
        self.scope = node.host.container.new_scope()
        self.close_reason: CloseReason | None = None
        self._connection = connection
        self._websocket = WebSocketReader(self._answer_ping) if framing.websocket else None
        self._last_word: tuple[CloseReason, str] | None = None
        self._close_at = inf
        self._bind_by = self._alarms.now() + (settings.bind_timeout or inf)
        self._in_callback = False
        self._reading = False
        self._silent_beats = 0
        self._pinged = False  # Since the last beat.
        self._resume: trio.Event | None = None

    @property
    def ending(self) -> bool:
        """Whether the client is gone, or is being sent away other than by a drain."""
        return self._connection.closing or self._close_at != inf

    async def run(self, handshake: Handshake) -> None:
        self._schedule()
        try:
            opened = await self._open(handshake)
            if opened:
                await self._read()
            while self.close_reason is None:
                await self._pause()
            async with trio.open_nursery() as nursery:  # The client need not wait for our code.
                nursery.start_soon(self._connection.aclose)
                if opened:
                    await self._disconnected()
        finally:
            self.close(CloseReason.ServerDrain)  # Only a forced stop gets here with it open.
            self.clear()
            try:
                await self.scope.aclose()
            except Exception as error:
                failure_of(error, log, f"the clean-up of {self.node.sessions.name}")

    async def _open(self, handshake: Handshake) -> bool:
        if self._last_word is not None:
            return False
        self._in_callback = True
        try:
            self.session = await self.node.sessions.constructor.build(self.scope)
            self.session.context = SessionContext(self, handshake)
            await called(self.session.on_connected())
        except Exception as error:
            failure = failure_of(error, log, f"{self.node.sessions.name}.on_connected")
            self.outbox.send(wire.encode_error(failure))
            self.finish(CloseReason.ClientClose, failure.message)
            return False
        finally:
            self._in_callback = False
            self._close_if_finished()
        return True

    async def _disconnected(self) -> None:
        try:
            await called(self.session.on_disconnected())
        except Exception as error:
            failure_of(error, log, f"{self.node.sessions.name}.on_disconnected")

    async def _read(self) -> None:
        connection, websocket, relay = self._connection, self._websocket, self.relay
        sessions, settings, telemetry = self.node.sessions, self.node.settings, self.node.telemetry
        max_outstanding, well_behind = settings.max_outstanding, settings.max_unsent_bytes // 4
        decoder = wire.FrameDecoder(self.max_payload)
        size = _SHORT_READ
        while True:
            self._reading = True
            data = await connection.receive(size)
            self._reading, self._silent_beats = False, 0
            if not data:
                break
            if websocket is not None:
                data = websocket.feed(data)
            size = READ_SIZE if 2 * len(data) > _SHORT_READ else _SHORT_READ
            decoder.feed(data)
            del data  # Or an idle session would keep its last read.
            budget = _PACKETS_PER_PASS
            while self.close_reason is None:
                try:
                    frame = decoder.next_frame()
                except ProtocolError as error:
                    self._reject_stream(error)
                    return
                if frame is None:
                    break
                if frame.kind > wire.REQUEST:
                    self._control(frame)
                elif self._last_word is not None:
                    self._refuse_while_finishing(frame)
                elif telemetry.tracing:
                    await self._dispatch_traced(frame)
                elif sessions.only_relays and frame.name not in sessions.routes:
                    try:
                        relay.forward(frame)
                    except FrameworkError as error:
                        self.turn_down(frame, error, "no_handler")
                else:
                    await self._handle(frame)
                while relay.outstanding >= max_outstanding and self.close_reason is None:
                    await self._pause()
                if frame.sequence and connection.unsent > well_behind:
                    await connection.drained()  # Its own requests must not get a client closed.
                budget -= 1
                if not budget:
                    budget = _PACKETS_PER_PASS
                    await trio.lowlevel.checkpoint()
            if websocket is not None and websocket.close_code:
                if websocket.error is None:
                    self.close(CloseReason.ClientClose)
                else:
                    self._reject_stream(websocket.error)
                return
        if connection.closing:
            self.close(CloseReason.TransportError)
        else:  # It may have closed only its own half, and still want its replies.
            self.finish(CloseReason.ClientClose)

    async def _handle(self, frame: wire.Frame) -> FrameworkError | None:
        self._in_callback = True
        failure = await self.node.sessions.handle(self, frame)
        self._in_callback = False
        self._close_if_finished()
        return failure

    async def _dispatch_traced(self, frame: wire.Frame) -> None:
        carrier = carrier_of(
            traceparent=frame.metadata.get("traceparent"),
            tracestate=frame.metadata.get("tracestate"),
            flow_id=frame.flow_id,
            origin=ORIGINS[(frame.flow_origin or 1) - 1],
        )
        span = self.node.telemetry.receive("stream", frame.name, carrier, corr=frame.correlation_id)
        failure: BaseException | None = None
        try:
            failure = await self._handle(frame)
        except BaseException as error:
            failure = error
            raise
        finally:
            span.end(failure)

    def _control(self, frame: wire.Frame) -> None:
        if frame.name == wire.PING_NAME:
            self._pinged = True
            self.outbox.send(wire.PONG)
        elif frame.name == wire.CLOSING_NAME:
            self.finish(CloseReason.ClientClose)
        elif frame.kind == wire.RESPONSE:
            self._reject_stream(ProtocolError("the server asked nothing, so it takes no response"))

    def _answer_ping(self, payload: bytes) -> None:
        self.outbox.write(pong_frame(payload))

    def _reject_stream(self, error: ProtocolError) -> None:
        self.node.telemetry.dispatch_error("stream", "invalid_frame", "drop", error=error.message)
        self.finish(CloseReason.ProtocolError, error.message)

    def _refuse_while_finishing(self, frame: wire.Frame) -> None:
        if self.ending:
            self.turn_down(frame, Unavailable("the session is closing"), "shutdown")
        else:
            self.turn_down(frame, ShuttingDown("the server is stopping"), "shutdown")

    def reply(self, request: wire.Frame, codec: int, payload: bytes) -> None:
        try:
            response = wire.encode_frame(
                wire.RESPONSE,
                codec,
                "",
                payload,
                request.sequence,
                compress=request.compressed and len(payload) < self.max_payload,
                max_payload=self.max_payload,
            )
        except FrameworkError as error:
            log.error("the reply to %r cannot be sent: %s", request.name, error)
            too_large = isinstance(error, CapacityExceeded)
            self.refuse(request, error if too_large else InternalFailure("internal error"))
        else:
            self.outbox.send(response)

    def refuse(self, frame: wire.Frame, error: FrameworkError) -> None:
        """Answer with an error. That of a one-way packet has no sequence number."""
        self.outbox.send(wire.encode_error(error, frame.sequence))

    def turn_down(self, frame: wire.Frame, error: FrameworkError, reason: str) -> None:
        self.node.telemetry.dispatch_error("stream", reason, "reply_error", packet=frame.name)
        self.refuse(frame, error)

    def relay_done(self) -> None:
        self.relay.outstanding -= 1
        if self._resume is not None:
            self._resume.set()
        if self._last_word is not None:
            self._close_if_finished()

    def unbound(self, actor_id: str, reason: Unbound, text: str) -> None:
        if self.close_reason is None:
            self.relay.bindings.pop(actor_id, None)
        if reason is Unbound.REPLACED:
            self.finish(CloseReason.ClientClose, wire.REPLACED)
        elif reason is Unbound.CLOSED:
            self.finish(CloseReason.ClientClose, text)
        elif reason is Unbound.LOST:
            self.finish(CloseReason.TransportError, text)

    def finish(self, reason: CloseReason, text: str = "") -> None:
        """Close once the packets under way are answered. Only a drain waits long for that."""
        if self.close_reason is not None or self._close_at != inf:
            return
        self._last_word = reason, text
        if reason is not CloseReason.ServerDrain:
            self._close_at = self._alarms.now() + PARTING_SECONDS
            self._schedule()
        self._close_if_finished()

    def _close_if_finished(self) -> None:
        if self._last_word is not None and not (self._in_callback or self.relay.outstanding):
            self.close(*self._last_word)

    def close(self, reason: CloseReason, text: str = "") -> None:
        if self.close_reason is not None:
            return
        self.close_reason = reason
        websocket, connection = self._websocket, self._connection
        self.outbox.release()
        if websocket is None or websocket.error is not None or not websocket.close_code:
            connection.write(self.outbox.framing.wrap(wire.encode_closing(reason, text)))
        if websocket is not None:
            code = websocket.close_code or _CLOSE_CODES.get(reason, CloseCode.NORMAL)
            connection.write(close_frame(code))
        connection.close()
        self.set(self._alarms.now() + PARTING_SECONDS)
        if self._resume is not None:
            self._resume.set()
        self.relay.release()

    def _overflow(self) -> None:
        log.warning(
            "closing the session from %s: over %d bytes wait for it to read them",
            self._connection.peer[0],
            self.node.settings.max_unsent_bytes,
        )
        # This is the middle of a broadcast, so the alarm does the rest, such as telling the room.
        self._connection.abort()
        self.set(self._alarms.now())

    async def _pause(self) -> None:
        self._resume = trio.Event()
        await self._resume.wait()
        self._resume = None

    def _schedule(self) -> None:
        beat = self._alarms.now() + self.node.settings.heartbeat_interval
        self.set(min(beat, self._close_at, self._bind_by))

    def ring(self) -> None:
        now = self._alarms.now()
        if self.close_reason is not None:
            self._connection.abort()
        elif self._last_word is not None and now >= self._close_at:
            self.close(*self._last_word)
        elif self._connection.closing:
            self.close(CloseReason.TransportError)
        elif now >= self._bind_by and not self.relay.ever_bound:
            self.close(CloseReason.IdleTimeout, "no login in time")
        elif not self._beat():
            self.close(CloseReason.HeartbeatTimeout)
        else:
            if self.relay.ever_bound:
                self._bind_by = inf
            self._schedule()

    def _beat(self) -> bool:
        """Ping, and say whether the client is alive.

        Silence is counted in beats, not seconds, so that a stall of our own loop ends no session.
        """
        settings = self.node.settings
        if not self._pinged:  # Otherwise our pong has just shown it that we are here.
            self.outbox.send(wire.PING)
        self._pinged = False
        self._silent_beats += self._reading
        silence = (self._silent_beats - 1) * settings.heartbeat_interval
        return silence < (settings.heartbeat_timeout or inf)
