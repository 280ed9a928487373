"""The mesh's transport in memory, with links that can be cut and slowed.

Nodes are told apart by port alone, whatever host they name. A node whose fixed port another node
has taken gets a free one, so that one configuration can start any number of nodes.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import AsyncIterator
from math import inf
from typing import NoReturn

import trio

from zlink_trio.mesh.transport import Connection, Receiver, Socket, SocketSettings, Transport
from zlink_trio.mesh.wakeup import Wakeup
from zlink_trio.net.endpoints import Endpoint


class Fabric:
    """All that lies between the nodes. A cut holds messages back, as TCP would, until it heals."""

    def __init__(self) -> None:
        self.sockets: dict[_Socket, None] = {}
        self.ports = itertools.count(20000)
        self.cuts: set[tuple[MemoryTransport, MemoryTransport]] = set()
        self.delays: dict[tuple[MemoryTransport, MemoryTransport], float] = {}

    def listener(self, port: int) -> _Socket | None:
        return next((s for s in self.sockets if s.port == port and not s.node.crashed), None)

    def wake(self) -> None:
        for sock in self.sockets:
            sock.wakeup.set()


class MemoryTransport(Transport):
    """One node's way into the fabric."""

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self.crashed = False

    @contextlib.asynccontextmanager
    async def open(self, settings: SocketSettings) -> AsyncIterator[Socket]:
        port = settings.bind.port if settings.bind else 0
        while settings.bind and (not port or self.fabric.listener(port)):
            port = next(self.fabric.ports)
        sock = _Socket(self, settings, port)
        self.fabric.sockets[sock] = None
        try:
            yield sock
        finally:
            del self.fabric.sockets[sock]
            for end in list(sock.ends):
                end.close()

    def drop(self, peer: MemoryTransport) -> None:
        """End each connection with ``peer`` at both ends, losing what is on its way."""
        for end in self._ends():
            if end.other.socket.node is peer:
                end.reset()
                end.other.reset()

    def crash(self, *, silent: bool) -> None:
        self.crashed = True
        for end in self._ends():
            end.reset()
            if not silent:
                end.other.arrive("the connection was reset")

    def _ends(self) -> list[_End]:
        return [end for sock in self.fabric.sockets if sock.node is self for end in sock.ends]


class _End:
    """One end of a connection. In ``inbox``, text stands for its close, and gives the reason."""

    other: _End

    def __init__(self, socket: _Socket) -> None:
        self.socket = socket
        self.inbox: collections.deque[tuple[float, bytes | str]] = collections.deque()
        self._sending = True
        socket.ends[self] = None

    @property
    def way_in(self) -> tuple[MemoryTransport, MemoryTransport]:
        return self.other.socket.node, self.socket.node

    def send(self, message: bytes) -> bool:
        if self._sending and len(message) > self.other.socket.settings.max_message_bytes:
            self.other.arrive("a message was too large")
        elif self._sending:
            self.other.arrive(message)
        return self._sending

    def close(self) -> None:
        if self._sending:
            self.other.arrive("the connection was closed")
        self._sending = False
        self.socket.ends.pop(self, None)
        self.inbox.clear()

    def reset(self) -> None:
        self._sending = False
        self.inbox.clear()
        self.arrive("the connection was reset")

    def arrive(self, item: bytes | str) -> None:
        if self in self.socket.ends:
            delay = self.socket.node.fabric.delays.get(self.way_in, 0.0)
            self.inbox.append((trio.current_time() + delay, item))
            self.socket.wakeup.set()


class _Socket:
    def __init__(self, node: MemoryTransport, settings: SocketSettings, port: int) -> None:
        self.node = node
        self.settings = settings
        self.port = port
        self.ends: dict[_End, None] = {}
        self.wakeup = Wakeup()

    async def dial(self, endpoint: Endpoint) -> Connection:
        await trio.lowlevel.checkpoint()
        listener = self.node.fabric.listener(endpoint.port)
        if listener is None or self.node.crashed:
            raise ConnectionRefusedError(0, "nothing accepts connections there")
        if listener.settings.secret != self.settings.secret:
            raise ConnectionRefusedError(0, "the handshake failed: secret= is missing or differs")
        ours, theirs = _End(self), _End(listener)
        ours.other, theirs.other = theirs, ours
        return ours

    async def serve(self, receiver: Receiver) -> NoReturn:
        while True:
            due = min([self._deliver(end, receiver) for end in list(self.ends)], default=inf)
            with trio.move_on_at(due):
                await self.wakeup.wait()

    def _deliver(self, end: _End, receiver: Receiver) -> float:
        """Hand over what is due, and say when more will be."""
        if end.way_in in self.node.fabric.cuts and not self.node.crashed:
            return inf
        now = trio.current_time()
        while end.inbox:
            if end.inbox[0][0] > now:
                return end.inbox[0][0]
            _, item = end.inbox.popleft()
            if isinstance(item, str):
                end.close()
                receiver.closed(end, item)
            else:
                receiver.received(end, item)
        return inf
