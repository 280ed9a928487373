"""One connection, from its first frame to its last: replies, pushes and the heartbeat."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Final

import outcome
import trio

from zlink_trio import wire
from zlink_trio.connector.inbox import Inbox, log, notify
from zlink_trio.connector.settings import Heartbeat, Settings
from zlink_trio.connector.states import Disconnected
from zlink_trio.contracts import DeadlineExceeded, FrameworkError, ProtocolError
from zlink_trio.net.alarms import Alarm, Alarms
from zlink_trio.net.connection import Connection
from zlink_trio.wire import RESPONSE, SEND, CloseReason, Frame
from zlink_trio.wire import websocket as ws

_FRAMES_PER_CHECKPOINT: Final = 256
_MASKS_PER_DRAW: Final = 64


class Link:
    """``ended`` is set by the first thing that ends it, and ``run`` then returns."""

    def __init__(
        self,
        connection: Connection,
        settings: Settings,
        inbox: Inbox,
        alarms: Alarms,
        *,
        websocket: bool,
    ) -> None:
        self.connection = connection
        self.ended: Disconnected | None = None
        self._settings = settings
        self._inbox = inbox
        self._alarms = alarms
        self._websocket = ws.WebSocketReader(self._pong, from_server=True) if websocket else None
        self._masks = b""
        self._calls: dict[int, _Call] = {}
        self._reading = trio.CancelScope()
        self._pulse = _Pulse(alarms, self, settings.heartbeat or Heartbeat())

    def write(self, frame: bytes) -> None:
        """Queue a frame for the end of this loop pass."""
        self.connection.write(ws.binary_message(frame, self._mask()) if self._websocket else frame)

    async def call(self, frame: bytes, name: str, sequence: int, deadline: float) -> Frame:
        """Send a request and wait for its answer. One that comes too late is dropped."""
        if self._calls:
            self.write(frame)
        else:  # Nothing to share a system call with.
            send = self.connection.send
            send(ws.binary_message(frame, self._mask()) if self._websocket else frame)
        call = self._calls[sequence] = _Call(self._alarms, self._calls, name, sequence)
        call.set(deadline)
        answer: Frame = await trio.lowlevel.wait_task_rescheduled(call.abandon)
        return answer

    def refusal(self) -> Disconnected:
        """Why nothing can be sent. Behind a full inbox, a broken link has yet to end."""
        if self.ended is not None:
            return self.ended.copy()
        return Disconnected(CloseReason.TransportError, str(self.connection.error))

    def end(self, reason: CloseReason, text: str = "") -> None:
        if self.ended is None:
            self.ended = ended = Disconnected(reason, text)
            self._pulse.clear()
            self._reading.cancel()
            self._fail_calls(lambda: ended.copy(may_have_run=True))

    async def run(self) -> None:
        """Read until the link has ended. ``aclose`` must follow."""
        if self._settings.heartbeat is not None:
            self._pulse.start()
        try:
            with self._reading:
                await self._read()
        except ProtocolError as error:
            self.end(CloseReason.ProtocolError, error.message)
        error_text = str(self.connection.error or "the server closed the connection")
        self.end(CloseReason.TransportError, error_text)

    async def aclose(self) -> None:
        """Send what was written, then close."""
        self.end(CloseReason.ClientClose)
        assert self.ended is not None
        # Only a client that leaves of its own accord has last words worth waiting for.
        self.connection.linger = leaving = self.ended.reason is CloseReason.ClientClose
        if self._websocket:
            code = self._websocket.close_code or ws.CloseCode.NORMAL
            self.connection.write(ws.close_frame(code, self._mask()))
        with trio.move_on_after(self._settings.connect_timeout if leaving else 0):
            await self.connection.aclose()

    async def _read(self) -> None:
        decoder = wire.FrameDecoder(self._settings.max_payload)
        websocket, offer, calls = self._websocket, self._inbox.offer, self._calls
        while data := await self.connection.receive():
            self._pulse.silence = 0
            decoder.feed(websocket.feed(data) if websocket else data)
            count = 0
            while (frame := decoder.next_frame()) is not None:
                if frame.kind == SEND:
                    if not offer(frame):
                        await self._hold(frame)
                elif frame.kind == RESPONSE:
                    if call := calls.get(frame.sequence):
                        call.finish(outcome.Value(frame))
                else:
                    self._take_other(frame)
                    if self.ended is not None:
                        return
                count += 1
                if not count % _FRAMES_PER_CHECKPOINT:
                    await trio.lowlevel.checkpoint()
            if websocket and websocket.close_code:
                if websocket.error is not None:
                    raise websocket.error
                return

    async def _hold(self, frame: Frame) -> None:
        self._pulse.listening = False
        reported = False
        while not self._inbox.offer(frame):
            if not await self._inbox.wait_for_room():
                self._fail_calls(self._inbox.jam)
                if not reported:
                    reported = True
                    self._report(self._inbox.jam())
        self._pulse.listening = True

    def _take_other(self, frame: Frame) -> None:
        if frame.kind == wire.ERROR:
            error = wire.decode_error(frame.payload)
            if not frame.sequence:
                self._report(error)
            elif call := self._calls.get(frame.sequence):
                call.finish(outcome.Error(error))
        elif frame.kind == wire.REQUEST:
            raise ProtocolError("a server cannot send requests")
        elif frame.name == wire.PING_NAME:
            self._answer(self.write, wire.PONG)
        elif frame.name == wire.CLOSING_NAME:
            self.end(*wire.decode_closing(frame.payload))

    def _report(self, error: FrameworkError) -> None:
        notify(self._settings.on_error or _log_error, error)

    def _pong(self, payload: bytes) -> None:
        self._answer(self.connection.write, ws.pong_frame(payload, self._mask()))

    def _answer(self, write: Callable[[bytes], None], pong: bytes) -> None:
        # A server that pings without reading must not fill our memory with answers.
        if self.connection.unsent <= self._settings.max_unsent:
            write(pong)

    def _mask(self) -> bytes:
        masks = self._masks or os.urandom(4 * _MASKS_PER_DRAW)
        self._masks = masks[4:]
        return masks[:4]

    def _fail_calls(self, error: Callable[[], FrameworkError]) -> None:
        for call in list(self._calls.values()):
            call.finish(outcome.Error(error()))


class _Call(Alarm):
    """The present task, asleep until its answer, its deadline or its cancellation."""

    __slots__ = ("_calls", "_name", "_sequence", "_task")

    def __init__(self, alarms: Alarms, calls: dict[int, _Call], name: str, sequence: int) -> None:
        Alarm.__init__(self, alarms)
        self._calls = calls
        self._name = name
        self._sequence = sequence
        self._task = trio.lowlevel.current_task()

    def finish(self, result: outcome.Outcome[Frame]) -> None:
        self.abandon(None)
        trio.lowlevel.reschedule(self._task, result)

    def abandon(self, _: object) -> trio.lowlevel.Abort:
        del self._calls[self._sequence]
        self.clear()
        return trio.lowlevel.Abort.SUCCEEDED

    def ring(self) -> None:
        late = DeadlineExceeded(f"no reply to {self._name!r} in time", may_have_run=True)
        self.finish(outcome.Error(late))


class _Pulse(Alarm):
    """Counts silence in beats, not by the clock, so a pause of our own is not the server's."""

    __slots__ = ("_heartbeat", "_link", "listening", "silence")

    def __init__(self, alarms: Alarms, link: Link, heartbeat: Heartbeat) -> None:
        super().__init__(alarms)
        self._link = link
        self._heartbeat = heartbeat
        self.listening = True
        self.silence = 0

    def start(self) -> None:
        self.set(self._alarms.now() + self._heartbeat.interval)

    def ring(self) -> None:
        if self.silence * self._heartbeat.interval >= self._heartbeat.timeout:
            text = f"nothing from the server for {self._heartbeat.timeout:g} s"
            self._link.end(CloseReason.HeartbeatTimeout, text)
            return
        self.silence = self.silence + 1 if self.listening else 0
        self._link.write(wire.PING)
        self.start()


def _log_error(error: FrameworkError) -> None:
    log.warning("%s outside any request: %r", error.kind.name, error.message)
