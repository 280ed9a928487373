"""Accepts clients and gives each a task whose faults end only that connection."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import socket
import ssl
import sys
from collections.abc import Awaitable, Callable
from math import inf
from typing import ClassVar, TypeAlias

import attrs
import trio

from zlink_trio.contracts.errors import CapacityExceeded, sole_cause
from zlink_trio.net.connection import Connection
from zlink_trio.net.endpoints import Endpoint
from zlink_trio.net.network import BACKLOG, Acceptor, Network
from zlink_trio.net.pump import Pump

log = logging.getLogger("zlink.net")

Serve: TypeAlias = Callable[[Connection], Awaitable[None]]

_ACCEPTS_PER_PASS = 128
_REFUSALS_AT_ONCE = 32
_SPARE_DESCRIPTORS = 256
_ALWAYS_ADMITTED = 16  # So that a crowd of stream clients cannot lock out a health probe.
_EXHAUSTED = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS})
_RETRY_SECONDS = 0.05
_COMPLAINT_SECONDS = 60.0


class Capacity:
    """A cap on open connections, which listeners may share.

    All the caps of a process together stay below its limit on descriptors, so that clients cannot
    take those that the store and the mesh need. ``make_room`` is asked to ``release`` and close one
    connection, and says whether it did.
    """

    _in_process: ClassVar[set[Connection]] = set()

    def __init__(self, limit: int, make_room: Callable[[], bool] = lambda: False) -> None:
        self._process_limit = _usable_descriptors()
        self.limit = min(limit, self._process_limit)
        self.make_room = make_room
        self.held: set[Connection] = set()

    def admit(self, connection: Connection) -> bool:
        crowded = len(self._in_process) >= self._process_limit
        limit = min(self.limit, _ALWAYS_ADMITTED) if crowded else self.limit
        if len(self.held) >= limit and not self.make_room():
            return False
        self.held.add(connection)
        self._in_process.add(connection)
        return True

    def release(self, connection: Connection) -> None:
        if connection in self.held:
            self.held.remove(connection)
            self._in_process.discard(connection)

    def refusal(self) -> CapacityExceeded:
        return CapacityExceeded(f"the server is at its limit of {len(self.held)} connections")


def _usable_descriptors() -> int:
    if sys.platform != "win32":
        import resource

        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if descriptors != resource.RLIM_INFINITY:
            return max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2)
    return sys.maxsize


class Listener:
    """Runs ``serve`` for each client, after the TLS handshake, and then closes the connection.

    A client past the cap is given to ``refuse``, or just closed. Cancelling ``run`` ends them all.
    """

    def __init__(
        self,
        network: Network,
        endpoint: Endpoint,
        serve: Serve,
        *,
        capacity: Capacity,
        tls: ssl.SSLContext | None = None,
        handshake_timeout: float = 10.0,
        refuse: Serve | None = None,
    ) -> None:
        self.endpoint = endpoint  # Has the real port once started.
        self.accepting = False
        self._network = network
        self._serve = serve
        self._capacity = capacity
        self._tls = tls
        self._handshake_timeout = handshake_timeout
        self._refuse = refuse
        self._pump = Pump(network, many=True)
        self._acceptors: list[Acceptor] = []
        self._refusing = 0
        self._complained = -inf

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Bind and serve. A failed bind is an ``OSError`` that names the endpoint."""
        try:
            self._acceptors = await self._network.listen(self.endpoint.host, self.endpoint.port)
        except OSError as error:
            by_number = error.errno and not isinstance(error, socket.gaierror)
            cause = os.strerror(error.errno or 0) if by_number else error.strerror
            raise OSError(error.errno, f"cannot listen on {self.endpoint}: {cause}") from None
        try:
            self.endpoint = attrs.evolve(self.endpoint, port=self._acceptors[0].getsockname()[1])
            async with self._pump.running(), trio.open_nursery() as self._nursery:
                self.accepting = True
                for acceptor in self._acceptors:
                    self._nursery.start_soon(self._accept_forever, acceptor)
                task_status.started()
        finally:
            self._close_acceptors()

    def stop_accepting(self) -> None:
        """Free the port. Clients that the kernel has already let in are still served."""
        for acceptor in self._acceptors:
            for _ in range(BACKLOG // _ACCEPTS_PER_PASS + 1):  # A flood would never run dry.
                if self._accept_some(acceptor) != _ACCEPTS_PER_PASS:
                    break
        self._close_acceptors()

    def _close_acceptors(self) -> None:
        self.accepting = False
        while self._acceptors:
            acceptor = self._acceptors.pop()
            self._network.interrupt(acceptor)
            acceptor.close()

    async def _accept_forever(self, acceptor: Acceptor) -> None:
        with contextlib.suppress(trio.ClosedResourceError):
            while self.accepting:
                await self._network.wait_readable(acceptor)
                if self.accepting and self._accept_some(acceptor) is None:
                    await trio.sleep(_RETRY_SECONDS)

    def _accept_some(self, acceptor: Acceptor) -> int | None:
        """How many clients it took, or ``None`` if the process is out of descriptors."""
        for count in range(_ACCEPTS_PER_PASS):
            try:
                connection = Connection(self._pump, *self._network.accept(acceptor))
            except BlockingIOError:
                return count
            except OSError as error:
                if error.errno not in _EXHAUSTED:  # accept(2): the client's own network error.
                    return count
                self._complain(f"cannot accept: {error.strerror}")
                self._capacity.make_room()
                return None
            if self._capacity.admit(connection):
                self._nursery.start_soon(self._attend, connection, self._serve, name="connection")
                continue
            self._complain(f"is at its limit of {len(self._capacity.held)} connections")
            if self._refuse is None or self._refusing >= _REFUSALS_AT_ONCE:
                connection.abort()
            else:
                self._refusing += 1
                self._nursery.start_soon(self._turn_away, connection, self._refuse)
        return _ACCEPTS_PER_PASS

    async def _turn_away(self, connection: Connection, refuse: Serve) -> None:
        try:
            await self._attend(connection, refuse)
        finally:
            self._refusing -= 1

    async def _attend(self, connection: Connection, serve: Serve) -> None:
        try:
            if self._tls is None or await self._shake_hands(connection, self._tls):
                await serve(connection)
            await connection.aclose()
        except Exception as error:
            log.error("a connection to %s failed", self.endpoint, exc_info=sole_cause(error))
        finally:
            connection.flush()
            connection.abort()
            self._capacity.release(connection)

    async def _shake_hands(self, connection: Connection, tls: ssl.SSLContext) -> bool:
        try:
            with trio.move_on_after(self._handshake_timeout):
                await connection.start_tls(tls)
                return True
            connection.abort()
        except OSError as error:
            log.debug("TLS handshake with %s failed: %s", connection.peer[0], error)
        return False

    def _complain(self, trouble: str) -> None:
        if trio.current_time() - self._complained >= _COMPLAINT_SECONDS:
            self._complained = trio.current_time()
            log.warning("%s %s", self.endpoint, trouble)
