"""Pushes that have arrived and wait to be read.

None is ever dropped. A full inbox stops the reading of the connection; if nobody then makes room,
whoever waits for something behind the unread pushes is told so.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any, Final, TypeVar, final

import trio

from zlink_trio.codecs import Codecs
from zlink_trio.contracts import CapacityExceeded, FrameworkError
from zlink_trio.wire import CONTENT_TYPES, Frame

log = logging.getLogger("zlink.connector")

T = TypeVar("T")

JAM_SECONDS: Final = 2.0


@final
class Packet:
    """One push, not yet decoded."""

    __slots__ = ("_codecs", "_frame", "_number", "name")

    def __init__(self, frame: Frame, codecs: Codecs, number: int) -> None:
        self.name = frame.name
        self._frame = frame
        self._codecs = codecs
        self._number = number

    @property
    def payload(self) -> bytes:
        return self._frame.payload

    @property
    def content_type(self) -> str:
        return self._frame.content_type

    @property
    def metadata(self) -> Mapping[str, str]:
        return self._frame.metadata

    def decode(self, cls: type[T]) -> T:
        """The payload as a ``cls``, or ``ProtocolError`` naming the field that does not fit."""
        message: T = decode(self._codecs, cls, self._frame)
        return message

    def __repr__(self) -> str:
        return f"<Packet {self.name!r}, {len(self.payload)} bytes of {self.content_type}>"


def decode(codecs: Codecs, cls: Any, frame: Frame) -> Any:
    if cls is bytes:
        return frame.payload
    return codecs.for_content(cls, CONTENT_TYPES[frame.codec]).decode(frame.payload)


def notify(callback: Callable[[T], object], value: T) -> None:
    """Call the application. A fault of its own is logged and ends nothing."""
    try:
        callback(value)
    except Exception:
        log.exception("a connector's callback failed")


class Inbox:
    def __init__(self, codecs: Codecs, limit: int) -> None:
        self._codecs = codecs
        self._limit = limit
        self._queues: dict[str, deque[Packet]] = {}  # By name; none is empty.
        self._arrivals = 0
        self._jams = 0
        self._readers = trio.lowlevel.ParkingLot()
        self._writer = trio.lowlevel.ParkingLot()
        self._callbacks: dict[str, Callable[[Packet], object]] = {}
        self.size = 0
        self.ended: FrameworkError | None = None
        self.closed_here = False

    def divert(self, name: str, callback: Callable[[Packet], object] | None) -> None:
        """Hand packets of this name to ``callback``, the unread ones first; or queue them again."""
        if callback is None:
            self._callbacks.pop(name, None)
            return
        self._callbacks[name] = callback
        while packet := self._pop((name,)):
            notify(callback, packet)
        self._writer.unpark()  # The push that waits for room may be of this name.

    def offer(self, frame: Frame) -> bool:
        """Take a push, unless the inbox is full."""
        if callback := self._callbacks.get(frame.name):
            notify(callback, Packet(frame, self._codecs, 0))
            return True
        if self.size >= self._limit:
            return False
        self.size += 1
        self._arrivals += 1
        queue = self._queues.get(frame.name)
        if queue is None:
            queue = self._queues[frame.name] = deque()
        queue.append(Packet(frame, self._codecs, self._arrivals))
        if self._readers:
            self._readers.unpark_all()
        return True

    async def wait_for_room(self) -> bool:
        """False if nothing was read for a while, which fails the readers that wait."""
        with trio.move_on_after(JAM_SECONDS):
            await self._writer.park()
            return True
        if self.size < self._limit:
            return True
        self._jams += 1
        self._readers.unpark_all()
        return False

    def jam(self) -> CapacityExceeded:
        name = max(self._queues, key=lambda name: len(self._queues[name]), default="")
        return CapacityExceeded(
            f"{self._limit} pushes are unread, mostly {name!r}, and hold up all behind them; "
            "read them, ignore() them, or raise max_unread",
            may_have_run=True,
        )

    def end(self, error: FrameworkError, *, closed_here: bool) -> None:
        """No more will come: once nothing suits a reader, it gets ``error``."""
        self.ended, self.closed_here = error, closed_here
        self._readers.unpark_all()

    async def take(
        self, names: Collection[str] | None, accept: Callable[[Packet], bool] | None = None
    ) -> Packet:
        """The oldest packet that suits. The others stay. Cancelling loses nothing."""
        jams, judged = self._jams, 0
        while True:
            packet = self._pop(names) if accept is None else self._find(names or (), accept, judged)
            if packet is not None:
                return packet
            if self.ended is not None:
                await trio.lowlevel.checkpoint()
                raise self.ended.copy()
            if jams != self._jams:
                raise self.jam()
            judged = self._arrivals
            await self._readers.park()

    def _pop(self, names: Collection[str] | None) -> Packet | None:
        oldest = None
        for name in self._queues if names is None else names:
            queue = self._queues.get(name)
            if queue and (oldest is None or queue[0]._number < oldest[0]._number):
                oldest = queue
        return None if oldest is None else self._taken(oldest.popleft(), oldest)

    def _find(
        self, names: Collection[str], accept: Callable[[Packet], bool], judged: int
    ) -> Packet | None:
        for queue in filter(None, map(self._queues.get, names)):
            for packet in queue:
                if packet._number > judged and accept(packet):
                    queue.remove(packet)
                    return self._taken(packet, queue)
        return None

    def _taken(self, packet: Packet, queue: deque[Packet]) -> Packet:
        if not queue:
            del self._queues[packet.name]
        if self.size == self._limit:
            self._writer.unpark()
        self.size -= 1
        return packet
