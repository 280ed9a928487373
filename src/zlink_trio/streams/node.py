"""The hosted service: listeners, the cap on connections, and the drain."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Sequence

import trio

from zlink_trio import wire
from zlink_trio.contracts import FrameworkError, NotFound, ShuttingDown
from zlink_trio.hosting.health import HealthStatus
from zlink_trio.hosting.host import Host
from zlink_trio.http import proxies
from zlink_trio.http.errors import HttpError
from zlink_trio.http.request import HttpRequest
from zlink_trio.net.backlogs import Backlogs
from zlink_trio.net.connection import Connection
from zlink_trio.net.endpoints import Endpoint
from zlink_trio.net.listener import Capacity, Listener
from zlink_trio.net.network import Network, SocketNetwork
from zlink_trio.net.tls import TlsOptions
from zlink_trio.objects.edge import Gateway
from zlink_trio.streams.builder import StreamNodeBuilder
from zlink_trio.streams.client import Client
from zlink_trio.streams.dispatch import SessionType
from zlink_trio.streams.handshake import Handshake
from zlink_trio.streams.outbox import Framing
from zlink_trio.streams.upgrade import acceptance, read_request, refusal
from zlink_trio.wire import CloseReason

log = logging.getLogger("zlink.streams")

# The share of a stop's time after which sessions are closed, with their requests answered or not.
_DRAIN_SHARE = 0.4

_REASON_LABELS = {
    CloseReason.ClientClose: "client_close",
    CloseReason.IdleTimeout: "idle_timeout",
    CloseReason.HeartbeatTimeout: "heartbeat_timeout",
    CloseReason.ServerDrain: "server_shutdown",
    CloseReason.ProtocolError: "protocol_error",
    CloseReason.TransportError: "transport_error",
}


class StreamNode:
    sessions: SessionType

    def __init__(
        self,
        host: Host,
        builder: StreamNodeBuilder,
        gateway: Gateway | None,
        numbers: Iterator[int],
        trusted_proxies: Sequence[proxies.IpNetwork],
    ) -> None:
        self.host = host
        self.telemetry = host.telemetry
        self.settings = settings = builder._settings
        self.gateway = gateway
        self.numbers = numbers
        self.listeners: list[Listener] = []
        self.clients: dict[Client, None] = {}
        self._builder = builder
        self._proxies = trusted_proxies
        self._network: Network = host.provide(Network, SocketNetwork())
        self._capacity = Capacity(settings.max_connections)
        self._framings = [Framing(ws, settings.max_payload_bytes) for ws in (False, True)]
        self.unsent = Backlogs(settings.max_buffered_bytes)
        self.unread = Backlogs(settings.max_buffered_bytes)
        self.relayed_bytes = 0
        self._draining = False
        self._emptied = trio.Event()

    def prepare(self) -> None:
        builder, problems = self._builder, self.host.problems
        if builder._session is not None:
            with problems.collect():
                self.sessions = SessionType(builder._session, self.host)
        for endpoint in builder._endpoints:
            with problems.collect(f"{builder._where}, {endpoint}"):
                websocket = endpoint.scheme in ("ws", "wss")
                listener = Listener(
                    self._network,
                    endpoint,
                    functools.partial(self._serve_ws, endpoint) if websocket else self._serve_tcp,
                    capacity=self._capacity,
                    tls=(builder._tls or TlsOptions())._context() if endpoint.secure else None,
                    handshake_timeout=self.settings.handshake_timeout,
                    refuse=functools.partial(self._turn_away, websocket),
                )
                self.listeners.append(listener)

    def health(self) -> tuple[HealthStatus, str]:
        if all(listener.accepting for listener in self.listeners):
            return HealthStatus.HEALTHY, ""
        return HealthStatus.UNHEALTHY, "not listening"

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        async with trio.open_nursery() as nursery:
            for listener in self.listeners:
                await nursery.start(listener.run, name=str(listener.endpoint))
                log.info("%s listening on %s", self._builder._where, listener.endpoint)
            task_status.started()
            await trio.sleep_forever()  # With no listener of its own, it still has to drain.

    async def drain(self) -> None:
        self._draining = True
        for listener in self.listeners:
            listener.stop_accepting()
        for client in list(self.clients):
            client.finish(CloseReason.ServerDrain)
        if self.clients:
            with trio.move_on_at(self.host.lifecycle.time_at(_DRAIN_SHARE)):
                await self._emptied.wait()
        for client in list(self.clients):
            client.close(CloseReason.ServerDrain)
        while self.clients:
            self._emptied = trio.Event()
            await self._emptied.wait()

    async def upgrade(self, request: HttpRequest, connection: Connection, leftover: bytes) -> None:
        """Take over a connection of the HTTP server."""
        response = self._accept(request)
        if not self._capacity.admit(connection):
            raise self._capacity.refusal()
        try:
            connection.unread(leftover)
            connection.send(response)
            await self._attend(connection, request, websocket=True)
        finally:
            self._capacity.release(connection)

    async def _serve_ws(self, endpoint: Endpoint, connection: Connection) -> None:
        seconds = self.settings.handshake_timeout
        try:
            with trio.move_on_after(seconds) as patience:
                request = await read_request(connection, self._proxies)
            if patience.cancelled_caught:
                raise HttpError(408, f"the handshake took over {seconds:g} s")
            if endpoint.path not in ("", request.path):
                raise NotFound("there is no stream at this path")
            connection.send(self._accept(request))
        except (HttpError, FrameworkError) as error:
            connection.send(refusal(error))
            return
        del patience
        await self._attend(connection, request, websocket=True)

    async def _serve_tcp(self, connection: Connection) -> None:
        blank = HttpRequest(b"", b"", {}, proxies.Client(connection.peer, connection.secure))
        await self._attend(connection, blank, websocket=False)

    def _accept(self, request: HttpRequest) -> bytes:
        response = acceptance(request, self._builder._origins)
        if self._draining:
            raise ShuttingDown("the server is stopping")
        return response

    async def _attend(self, connection: Connection, request: HttpRequest, websocket: bool) -> None:
        transport = (("tcp", "tls"), ("ws", "wss"))[websocket][connection.secure]
        counter = functools.partial(self.telemetry.counter, transport=transport)
        active = self.telemetry.up_down(
            "stream.connections.active", "{connection}", transport=transport
        )
        counter("stream.connections.opened", "{connection}").value += 1
        active.value += 1
        client = Client(self, connection, self._framings[websocket])
        self.clients[client] = None
        if self._draining:
            client.finish(CloseReason.ServerDrain)
        try:
            await client.run(Handshake(transport, request))
        finally:
            active.value -= 1
            reason = _REASON_LABELS[client.close_reason or CloseReason.TransportError]
            counter("stream.connections.closed", "{connection}", close_reason=reason).value += 1
            del self.clients[client]
            if self._draining and not self.clients:
                self._emptied.set()

    async def _turn_away(self, websocket: bool, connection: Connection) -> None:
        full = self._capacity.refusal()
        notice = wire.encode_closing(CloseReason.TransportError, full.message)
        connection.send(refusal(full) if websocket else notice)
