"""The seam under all TCP traffic, and its implementation on the system's sockets."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from collections.abc import Awaitable
from typing import Any, Protocol

import trio

Address = tuple[str, int]

BACKLOG = 0xFFFF  # The kernel lowers it to its own maximum.


class Socket(Protocol):
    """The part of a non-blocking ``socket.socket`` that a connection uses.

    ``recv`` and ``send`` raise ``BlockingIOError`` rather than wait, and ``OSError`` when broken.
    """

    def recv(self, size: int, /) -> bytes: ...
    def send(self, data: bytes | memoryview, /) -> int: ...
    def shutdown(self, how: int, /) -> None: ...
    def close(self) -> None: ...


class Acceptor(Protocol):
    """A listening socket. It is readable while a client waits."""

    def getsockname(self) -> Any: ...
    def close(self) -> None: ...


class Network(Protocol):
    """Makes sockets and waits on them. Failures are ``OSError``."""

    async def listen(self, host: str, port: int) -> list[Acceptor]:
        """Listen on every address of ``host``, all on one port."""

    def accept(self, acceptor: Any) -> tuple[Socket, Address]:
        """The next client and its address, or ``BlockingIOError``."""

    async def connect(self, host: str, port: int) -> tuple[Socket, Address]:
        """A connected socket and the server's address."""

    def wait_readable(self, sock: Any, /) -> Awaitable[None]:
        """A checkpoint that ends once ``recv`` or ``accept`` may succeed. One waiter at a time."""

    def wait_writable(self, sock: Any, /) -> Awaitable[None]:
        """The same for ``send``."""

    def interrupt(self, sock: Any, /) -> None:
        """Make the present waits on ``sock`` raise ``trio.ClosedResourceError``."""


class _Listening(socket.socket):
    # ``accept`` reads both for each client, and making enums of them costs more than its own work.
    family: Any = socket.SocketType.family
    type: Any = socket.SocketType.type


class SocketNetwork:
    wait_readable = staticmethod(trio.lowlevel.wait_readable)
    wait_writable = staticmethod(trio.lowlevel.wait_writable)
    interrupt = staticmethod(trio.lowlevel.notify_closing)

    async def listen(self, host: str, port: int) -> list[Acceptor]:
        found = await trio.socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        addresses = {address: family for family, _, _, _, address in found}
        acceptors: list[Acceptor] = []
        absent = OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))
        with contextlib.ExitStack() as opened:
            for address, family in addresses.items():
                where: Any = (address[0], port, *address[2:])
                try:
                    sock = socket.create_server(where, family=family, backlog=BACKLOG)
                except OSError as error:
                    # "localhost" may name ::1 on a machine that has no IPv6.
                    if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                        raise
                    absent = error
                    continue
                sock = opened.enter_context(_Listening(fileno=sock.detach()))
                sock.setblocking(False)
                port = sock.getsockname()[1]
                acceptors.append(sock)
            if not acceptors:
                raise absent
            opened.pop_all()
        return acceptors

    def accept(self, acceptor: socket.socket) -> tuple[Socket, Address]:
        sock, address = acceptor.accept()
        return _prepared(sock), address[:2]

    async def connect(self, host: str, port: int) -> tuple[Socket, Address]:
        async with await trio.open_tcp_stream(host, port) as stream:
            address = stream.socket.getpeername()
            return _prepared(socket.socket(fileno=stream.socket.detach())), address[:2]


def _prepared(sock: socket.socket) -> socket.socket:
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    except OSError:
        sock.close()
        raise
    return sock
