"""One connection's life: one task that runs the session, and one alarm for all that is timed.

A session ends in two steps. ``finish`` takes no more packets and waits for those under way;
``close`` sends the last word and lets go of the actors.
"""

from __future__ import annotations

import errno
import logging
from math import inf
from typing import TYPE_CHECKING, Final

import trio

from zlink_trio import wire
from zlink_trio.contracts import (
    CapacityExceeded,
    FrameworkError,
    InternalFailure,
    ShuttingDown,
    Unavailable,
)
from zlink_trio.hosting.flows import ORIGINS, Span, carrier_of
from zlink_trio.hosting.handlers import failure_of
from zlink_trio.net.alarms import Alarm
from zlink_trio.net.connection import Connection
from zlink_trio.objects.edge import Unbound
from zlink_trio.streams.dispatch import called
from zlink_trio.streams.handshake import Handshake
from zlink_trio.streams.outbox import Framing, Outbox
from zlink_trio.streams.reader import Reader
from zlink_trio.streams.relay import Relay
from zlink_trio.streams.session import Session, SessionContext
from zlink_trio.wire import CloseReason
from zlink_trio.wire.websocket import CloseCode, close_frame

if TYPE_CHECKING:
    from zlink_trio.streams.node import StreamNode

log = logging.getLogger("zlink.streams")

PARTING_SECONDS: Final = 2.0  # For work under way to end, and again for the client to read it.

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
        connection.backlogs = node.unsent
        self.outbox = Outbox(connection, framing, settings, self._overflow)
        self.relay = Relay(self)
        self.scope = node.host.container.new_scope()
        self.close_reason: CloseReason | None = None
        self._connection = connection
        self._reader = Reader(self)
        self.last_word: tuple[CloseReason, str] | None = None
        self._close_at = inf
        self._bind_by = self._alarms.now() + (settings.bind_timeout or inf)
        self._in_callback = False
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
                await self._reader.run()
            while self.close_reason is None:
                await self.pause()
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
        if self.last_word is not None:
            return False
        self._in_callback = True
        sessions = self.node.sessions
        step = f"the constructor of {sessions.name}"
        try:
            self.session = await sessions.build(self.scope, SessionContext(self, handshake))
            step = f"{sessions.name}.on_connected"
            await called(self.session.on_connected())
        except Exception as error:
            failure = failure_of(error, log, step)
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

    async def dispatch(self, frame: wire.Frame) -> None:
        """Run the session's code for a packet, unless the session is ending."""
        if self.close_reason is not None or self.last_word is not None:
            kind = Unavailable if self.ending else ShuttingDown
            self.turn_down(frame, kind("the session is closing"), "shutdown")
            return
        span = self._span(frame) if self.node.telemetry.tracing else None
        failure: BaseException | None = None
        self._in_callback = True
        try:
            failure = await self.node.sessions.handle(self, frame)
        except BaseException as error:
            failure = error
            raise
        finally:
            if span is not None:
                span.end(failure)
        self._in_callback = False
        self._close_if_finished()

    def _span(self, frame: wire.Frame) -> Span:
        carrier = carrier_of(
            traceparent=frame.metadata.get("traceparent"),
            tracestate=frame.metadata.get("tracestate"),
            flow_id=frame.flow_id,
            origin=ORIGINS[(frame.flow_origin or 1) - 1],
        )
        return self.node.telemetry.receive("stream", frame.name, carrier, corr=frame.correlation_id)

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
            if self._connection.unsent:
                self.outbox.make_room_for_reply(len(response))
            self.outbox.send(response)

    def refuse(self, frame: wire.Frame, error: FrameworkError) -> None:
        """Answer with an error. That of a one-way packet has no sequence number."""
        self.outbox.send(wire.encode_error(error, frame.sequence))

    def turn_down(self, frame: wire.Frame, error: FrameworkError, reason: str) -> None:
        self.node.telemetry.dispatch_error("stream", reason, "reply_error", packet=frame.name)
        self.refuse(frame, error)

    def relay_done(self, size: int) -> None:
        self.node.relayed_bytes -= size
        self.relay.outstanding -= 1
        if self._resume is not None:
            self._resume.set()
        if self.last_word is not None:
            self._close_if_finished()

    def unbound(self, actor_id: str, reason: Unbound, text: str) -> None:
        if self.close_reason is None:
            self.relay.forget(actor_id)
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
        self.last_word = reason, str(text)  # The application's; ``close`` must not fail on it.
        if reason is not CloseReason.ServerDrain:
            self._close_at = self._alarms.now() + PARTING_SECONDS
            self._schedule()
        self._close_if_finished()

    def _close_if_finished(self) -> None:
        if self.last_word is not None and not (self._in_callback or self.relay.outstanding):
            self.close(*self.last_word)

    def close(self, reason: CloseReason, text: str = "") -> None:
        if self.close_reason is not None:
            return
        self.close_reason = reason
        websocket, connection = self._reader.websocket, self._connection
        if (error := connection.error) is not None and error.errno == errno.ENOBUFS:
            log.warning("closed the session from %s: %s", connection.peer[0], error.strerror)
        self._reader.discard()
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
        cause = f"over {self.node.settings.max_unsent_bytes} bytes wait for it to read them"
        # This is the middle of a broadcast, so the alarm does the rest, such as telling the room.
        self._connection.abort(OSError(errno.ENOBUFS, cause))
        self.set(self._alarms.now())

    async def pause(self) -> None:
        """Wait until a relayed packet is done, or the session is closed."""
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
        elif self.last_word is not None and now >= self._close_at:
            self.close(*self.last_word)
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
        settings, reader = self.node.settings, self._reader
        if not reader.pinged:  # Otherwise our pong has just shown it that we are here.
            self.outbox.send(wire.PING)
        reader.pinged = False
        reader.silent_beats += reader.listening
        silence = (reader.silent_beats - 1) * settings.heartbeat_interval
        return silence < (settings.heartbeat_timeout or inf)
