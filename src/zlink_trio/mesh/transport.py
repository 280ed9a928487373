"""All the I/O that the mesh does, as an interface that another transport can stand behind."""

from __future__ import annotations

import abc
from contextlib import AbstractAsyncContextManager
from typing import NoReturn, Protocol

import attrs

from zlink_trio.net.endpoints import Endpoint


class OwnAddress(Exception):
    """``Socket.dial`` may raise this for the socket's own listener."""


class Connection(Protocol):
    """Carries whole messages in order, both ways. It is never re-established."""

    def send(self, message: bytes) -> bool:
        """Queue ``message`` without blocking or calling back. False if it surely will not leave."""

    def close(self) -> None:
        """Hear no more of this connection. What was sent still goes out."""


class Receiver(Protocol):
    def received(self, connection: Connection, message: bytes) -> None:
        """A message arrived. An accepted connection is first seen here."""

    def closed(self, connection: Connection, reason: str) -> None:
        """The connection has ended, and all that it brought has been received."""


class Socket(Protocol):
    """One node's listener, and its outgoing connections."""

    port: int

    async def dial(self, endpoint: Endpoint) -> Connection:
        """Begin to connect. A failure is an ``OSError`` now, or ``Receiver.closed`` later.

        An address that already has a connection may give that one again.
        """

    async def serve(self, receiver: Receiver) -> NoReturn:
        """Deliver what arrives, from the first message since the socket was opened."""


@attrs.frozen
class SocketSettings:
    owner: str  # For log lines and errors, such as "mesh 'games'".
    bind: Endpoint | None
    secret: str | None = attrs.field(repr=False)
    max_message_bytes: int
    patience: float  # How long an accepted connection may stay without being in use.


class Transport(abc.ABC):
    @abc.abstractmethod
    def open(self, settings: SocketSettings) -> AbstractAsyncContextManager[Socket]:
        """Open a socket that connects only with holders of the same secret."""
