"""The hosted service: listeners, the cap on connections, and the drain."""

from __future__ import annotations

import logging

import trio

from zlink_trio.contracts import FrameworkError
from zlink_trio.hosting.health import HealthStatus
from zlink_trio.hosting.host import Host
from zlink_trio.http.bodies import Uploads
from zlink_trio.http.builder import HttpBuilder
from zlink_trio.http.errors import HttpError
from zlink_trio.http.heads import Parser, choose_parser, parse_with_h11
from zlink_trio.http.middleware import Middleware, Pipeline
from zlink_trio.http.observing import Observer
from zlink_trio.http.request import HttpRequest
from zlink_trio.http.router import Router
from zlink_trio.http.routes import Route, Upgrade, compile_route
from zlink_trio.http.runtime import HttpRuntime
from zlink_trio.http.session import Session
from zlink_trio.http.site import Site
from zlink_trio.net.backlogs import Backlogs
from zlink_trio.net.connection import Connection
from zlink_trio.net.listener import Capacity, Listener
from zlink_trio.net.network import Network, SocketNetwork

log = logging.getLogger("zlink.http")

# The share of a stop's time within which a request that has begun must have arrived.
_READ_SHARE = 0.4


class HttpServer:
    _site: Site

    def __init__(self, host: Host, builder: HttpBuilder, upgrades: dict[str, Upgrade]) -> None:
        self._host = host
        self._builder = builder
        self._upgrades = upgrades
        self._network: Network = host.provide(Network, SocketNetwork())
        self._runtime = host.provide(HttpRuntime, HttpRuntime())
        self._listeners = self._runtime._listeners
        self._capacity = Capacity(builder._limits.max_connections, self._make_room)
        self._backlogs = Backlogs(builder._limits.max_unsent_bytes)
        self._sessions: set[Session] = set()
        self._lingering: set[Session] = set()
        self._progress = trio.lowlevel.ParkingLot()

    def prepare(self) -> None:
        """Compile what the builder holds by now, which includes other packages' routes."""
        host, builder = self._host, self._builder
        limits = builder._limits
        parse: Parser = parse_with_h11
        with host.problems.collect("http"):
            parse = choose_parser(builder._parser)
        middleware = []
        for target in builder._middleware:
            with host.problems.collect("http middleware"):
                middleware.append(Middleware(target, host))
        self._site = Site(
            host.alarms,
            limits,
            parse,
            self._compile_routes(),
            Pipeline(middleware, host, limits.handler_timeout) if middleware else None,
            Observer(host.telemetry, host.alarms, log_access=builder._access_log),
            builder._proxies,
            Uploads(max(limits.max_upload_bytes, limits.max_body_bytes)),
        )
        host.telemetry.gauge("http.connections.active", "{connection}", self._sessions.__len__)
        for endpoint, tls in builder._listeners():
            with host.problems.collect(str(endpoint)):
                listener = Listener(
                    self._network,
                    endpoint,
                    self._serve,
                    capacity=self._capacity,
                    tls=tls._context() if endpoint.secure else None,
                    handshake_timeout=limits.handshake_timeout,
                    refuse=self._turn_away,
                )
                self._listeners.append(listener)

    def _compile_routes(self) -> Router:
        host = self._host
        router = Router(host.codecs)
        for spec in self._builder._route_specs(host, self._runtime._routes):
            with host.problems.collect(f"{spec.method} {spec.path}"):
                route, description = compile_route(spec, host)
                if spec.stream_node is not None:
                    route.upgrade = self._upgrades.get(spec.stream_node)
                    if route.upgrade is None:
                        host.problems.add(
                            f"map_stream({spec.path!r}) names no stream node; call "
                            f"options.add_stream_node({spec.stream_node!r})"
                        )
                router.add(route)
                self._runtime._routes.append(description)
        return router

    def health(self) -> tuple[HealthStatus, str]:
        if all(listener.accepting for listener in self._listeners):
            return HealthStatus.HEALTHY, ""
        return HealthStatus.UNHEALTHY, "not listening"

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        async with trio.open_nursery() as nursery:
            for listener in self._listeners:
                await nursery.start(listener.run, name=str(listener.endpoint))
                log.info("listening on %s", listener.endpoint)
            task_status.started()

    async def drain(self) -> None:
        self._site.draining = True
        self._site.reads_end = self._host.lifecycle.time_at(_READ_SHARE)
        for listener in self._listeners:
            listener.stop_accepting()
        # Clients that were accepted just now get their sessions in the next loop pass.
        for _ in range(2):
            await trio.lowlevel.checkpoint()
        for session in list(self._sessions):
            session.hurry()
        while self._sessions:
            await self._progress.park()
        with trio.move_on_at(self._site.reads_end):
            while self._lingering:
                await self._progress.park()

    async def _serve(self, connection: Connection) -> None:
        session = Session(self._site, connection)
        connection.stall_timeout = self._site.limits.write_timeout
        connection.backlogs = self._backlogs
        self._site.observer.opened.value += 1
        self._sessions.add(session)
        try:
            await session.run()
            if connection.unsent:
                await connection.drained()
        finally:
            self._leave(self._sessions, session)
        if session.upgrade is not None:
            await self._hand_over(session, *session.upgrade)
        elif connection.linger:
            self._lingering.add(session)
            try:
                await connection.aclose()
            finally:
                self._leave(self._lingering, session)

    def _leave(self, group: set[Session], session: Session) -> None:
        group.remove(session)
        if self._site.draining:
            self._progress.unpark_all()

    async def _hand_over(
        self, session: Session, route: Route, request: HttpRequest, leftover: bytes
    ) -> None:
        connection = session.connection
        self._capacity.release(connection)
        connection.backlogs = None
        assert route.upgrade is not None
        try:
            await route.upgrade(request, connection, leftover)
        except (HttpError, FrameworkError) as error:
            session.refuse(error, request)

    async def _turn_away(self, connection: Connection) -> None:
        self._site.observer.refused.value += 1
        Session(self._site, connection).refuse(self._capacity.refusal())

    def _make_room(self) -> bool:
        while self._site.idle:
            session = next(iter(self._site.idle))
            if session.close_if_idle():
                self._capacity.release(session.connection)
                return True
        return False
