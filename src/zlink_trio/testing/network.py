"""TCP in memory, for HTTP and stream clients. Each node has its own ports, as a machine does."""

from __future__ import annotations

import collections
import errno
import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any

import trio

from zlink_trio.net.network import Acceptor, Address, Socket

_BUFFER_BYTES = 256 * 1024
_FIRST_PORT = 49152


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class _Waitable:
    def __init__(self) -> None:
        self.changed = trio.lowlevel.ParkingLot()
        self.interrupts = 0

    async def wait(self, ready: Callable[[], object]) -> None:
        interrupts = self.interrupts
        if ready():
            await trio.lowlevel.checkpoint()
        while interrupts == self.interrupts and not ready():
            await self.changed.park()
        if interrupts != self.interrupts:
            raise trio.ClosedResourceError


class _Socket(_Waitable):
    other: _Socket

    def __init__(self, owner: dict[_Socket, None]) -> None:
        super().__init__()
        self._owner = owner
        self._input = bytearray()
        self._input_ended = self._reset = self._closed = self._muted = False
        owner[self] = None

    def readable(self) -> bool:
        return bool(self._input) or self._input_ended or self._reset

    def writable(self) -> bool:
        return len(self.other._input) < _BUFFER_BYTES or self._reset

    def recv(self, size: int, /) -> bytes:
        if not self.readable():
            raise _error(errno.EAGAIN)
        if self._reset and not self._input:
            raise _error(errno.ECONNRESET)
        data = bytes(self._input[:size])
        del self._input[:size]
        self.other.changed.unpark_all()
        return data

    def send(self, data: bytes | memoryview, /) -> int:
        if self._reset:
            raise _error(errno.EPIPE)
        if not self.writable():
            raise _error(errno.EAGAIN)
        taken = data[: _BUFFER_BYTES - len(self.other._input)]
        if self.other._closed and not self.other._muted:
            self.reset()
        elif not self._muted:
            self.other._input += taken
            self.other.changed.unpark_all()
        return len(taken)

    def shutdown(self, how: int, /) -> None:
        if not self._muted:
            self.other._input_ended = True
            self.other.changed.unpark_all()

    def close(self) -> None:
        self._closed = True
        self._owner.pop(self, None)
        if self._input and not self._muted:  # As in TCP, unread input turns a close into a reset.
            self.other.reset()
        self.shutdown(0)

    def reset(self) -> None:
        self._reset = True
        self.changed.unpark_all()

    def mute(self) -> None:
        self._muted = True


class _Acceptor(_Waitable):
    def __init__(self, network: MemoryNetwork, port: int) -> None:
        super().__init__()
        self.network = network
        self.port = port
        self.waiting: collections.deque[tuple[_Socket, Address]] = collections.deque()

    def readable(self) -> bool:
        return bool(self.waiting)

    def getsockname(self) -> Address:
        return "127.0.0.1", self.port

    def close(self) -> None:
        self.network.acceptors.pop(self.port, None)
        while self.waiting:
            self.waiting.pop()[0].close()


class MemoryNetwork:
    """``connect`` tries the networks that ``targets`` gives, in order; by default, only itself."""

    def __init__(self, targets: Callable[[], Iterable[MemoryNetwork]] | None = None) -> None:
        self.acceptors: dict[int, _Acceptor] = {}
        self._targets = targets or (lambda: [self])
        self._sockets: dict[_Socket, None] = {}
        self._client_ports = itertools.cycle(range(32768, _FIRST_PORT))

    async def listen(self, host: str, port: int) -> list[Acceptor]:
        await trio.lowlevel.checkpoint()
        port = port or next(p for p in itertools.count(_FIRST_PORT) if p not in self.acceptors)
        if port in self.acceptors:
            raise _error(errno.EADDRINUSE)
        self.acceptors[port] = _Acceptor(self, port)
        return [self.acceptors[port]]

    def accept(self, acceptor: _Acceptor) -> tuple[Socket, Address]:
        if not acceptor.waiting:
            raise _error(errno.EAGAIN)
        return acceptor.waiting.popleft()

    async def connect(self, host: str, port: int) -> tuple[Socket, Address]:
        await trio.lowlevel.checkpoint()
        for target in self._targets():
            if acceptor := target.acceptors.get(port):
                client, server = _Socket({}), _Socket(target._sockets)
                client.other, server.other = server, client
                acceptor.waiting.append((server, ("127.0.0.1", next(self._client_ports))))
                acceptor.changed.unpark_all()
                return client, acceptor.getsockname()
        raise _error(errno.ECONNREFUSED)

    async def wait_readable(self, sock: Any, /) -> None:
        await sock.wait(sock.readable)

    async def wait_writable(self, sock: Any, /) -> None:
        await sock.wait(sock.writable)

    def interrupt(self, sock: Any, /) -> None:
        sock.interrupts += 1
        sock.changed.unpark_all()

    def crash(self, *, silent: bool) -> None:
        """Nothing more leaves. Clients see a reset, or with ``silent`` nothing at all."""
        self.acceptors.clear()
        for sock in self._sockets:
            sock.mute()
            sock.reset()
            if not silent:
                sock.other.reset()
