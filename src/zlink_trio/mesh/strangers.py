"""Ends the connections that libzmq has accepted and that carry no link.

libzmq would keep them for as long as the other side liked: one that never says hello, one that was
refused, and that of a peer which fell silent, with all that is queued for it. So they are shut down
by descriptor, which libzmq takes as the peer having left.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable

import trio

_ROUNDS = 5
_MOST = 64


class Strangers:
    """``linked`` gives the descriptors that are in use. Others last for ``patience`` seconds.

    Time is counted in rounds, so that a pause of our own condemns nobody. A crowd gets one round.
    """

    def __init__(self, port: int, linked: Callable[[], set[int]], patience: float) -> None:
        self._port = port
        self._linked = linked
        self._period = patience / _ROUNDS
        self._rounds: dict[int, int] = {}

    def came(self, descriptor: int) -> None:
        self._rounds[descriptor] = 0

    def left(self, descriptor: int) -> None:
        self._rounds.pop(descriptor, None)

    async def run(self) -> None:
        while self._port:
            await trio.sleep(self._period)
            linked = self._linked()
            allowed = 1 if len(self._rounds.keys() - linked) > _MOST else _ROUNDS
            for descriptor, rounds in self._rounds.items():
                self._rounds[descriptor] = 0 if descriptor in linked else rounds + 1
                if self._rounds[descriptor] > allowed:
                    self._shut(descriptor)

    def _shut(self, descriptor: int) -> None:
        # libzmq's thread may have closed it just now, and the number may be another socket's. This
        # borrows it rather than duplicate it, because descriptors may be what has run out.
        with contextlib.suppress(OSError):
            sock = socket.socket(fileno=descriptor)
            try:
                internet = sock.family in (socket.AF_INET, socket.AF_INET6)
                if internet and sock.getsockname()[1] == self._port:
                    sock.shutdown(socket.SHUT_RDWR)
            finally:
                sock.detach()
