"""Ends the connections that libzmq has accepted and that carry no link.

libzmq accepts without limit and cannot be told to close one connection. It would keep one that
never says hello, one that was refused, and that of a peer which fell silent, with all that is
queued for it. And before it asks for any key, it buffers a frame as large as the largest message.
So they are shut down by descriptor, which libzmq takes as the peer having left.

libzmq's reports lag, and by then a number may be another connection's. That can cost a newcomer its
dial, but never a link: a descriptor that is in use is no stranger's, whatever was reported.
"""

from __future__ import annotations

import contextlib
import socket
import sys
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import attrs
import trio

from zlink_trio.mesh.complaints import Complaints
from zlink_trio.mesh.wakeup import Wakeup

T = TypeVar("T")

MOST_STRANGERS = 64
MOST_BYTES = 1024 * 1024
_ROUND_SECONDS = 0.05
_BYTES_RECEIVED = slice(128, 136)  # In Linux's struct tcp_info.


@attrs.define
class _Stranger:
    host: str
    had_link: bool
    rounds: int = 0


class Strangers:
    """Each has ``patience`` seconds, counted in rounds so that our own pause condemns nobody."""

    def __init__(self, port: int, patience: float, complaints: Complaints) -> None:
        self._port = port
        self._most_rounds = patience / _ROUND_SECONDS
        self._complaints = complaints
        self._accepted: set[int] = set()
        self._users: Counter[int] = Counter()
        self._strangers: dict[int, _Stranger] = {}  # The oldest is first.
        self._some_came = Wakeup()

    def came(self, descriptor: int) -> None:
        self._accepted.add(descriptor)
        self._suspect(descriptor, had_link=False)

    def left(self, descriptor: int) -> None:
        self._accepted.discard(descriptor)
        self._strangers.pop(descriptor, None)

    def hold(self, descriptor: int) -> None:
        """Spare a connection until it is released."""
        self._users[descriptor] += 1
        self._strangers.pop(descriptor, None)

    def release(self, descriptor: int) -> None:
        self._users[descriptor] -= 1
        self._suspect(descriptor, had_link=True)

    async def run(self) -> None:
        while True:
            await self._some_came.wait()
            while self._strangers:
                await trio.sleep(_ROUND_SECONDS)
                for descriptor, stranger in list(self._strangers.items()):
                    stranger.rounds += 1
                    received = 0 if stranger.had_link else self._borrow(descriptor, _bytes_received)
                    if stranger.rounds > self._most_rounds or (received or 0) > MOST_BYTES:
                        self._shut(descriptor)

    def _suspect(self, descriptor: int, *, had_link: bool) -> None:
        if descriptor not in self._accepted or self._users[descriptor]:
            return
        host = self._borrow(descriptor, lambda sock: sock.getpeername()[0])
        self._strangers[descriptor] = _Stranger(host or "", had_link)
        self._some_came.set()
        if len(self._strangers) > MOST_STRANGERS:
            self._make_room()

    def _make_room(self) -> None:
        """End the oldest of the address that has most, so that a crowd pushes out only its own."""
        strangers = self._strangers
        crowds = Counter([stranger.host for stranger in strangers.values()])
        host = max(crowds, key=crowds.__getitem__)
        self._shut(next(number for number, one in strangers.items() if one.host == host))
        self._complaints.say(f"over {MOST_STRANGERS} connections carry no link; closing some")

    def _shut(self, descriptor: int) -> None:
        del self._strangers[descriptor]
        self._borrow(descriptor, lambda sock: sock.shutdown(socket.SHUT_RDWR))

    def _borrow(self, descriptor: int, use: Callable[[socket.socket], T]) -> T | None:
        # libzmq's thread may have closed it just now, and the number may be another socket's. It
        # is not duplicated, because descriptors may be what has run out.
        with contextlib.suppress(OSError):
            sock = socket.socket(fileno=descriptor)
            try:
                internet = sock.family in (socket.AF_INET, socket.AF_INET6)
                if internet and sock.getsockname()[1] == self._port:
                    return use(sock)
            finally:
                sock.detach()
        return None


def _bytes_received(sock: socket.socket) -> int:
    if sys.platform != "linux":
        return 0
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.stop)
    return int.from_bytes(info[_BYTES_RECEIVED], sys.byteorder)
