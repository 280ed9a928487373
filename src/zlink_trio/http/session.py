"""One connection's requests, one after another.

The session is its own alarm. While it reads, the alarm answers and closes the connection directly;
only a running handler is cancelled. One cancel scope serves every request until that happens.
"""

from __future__ import annotations

import trio

from zlink_trio.contracts import FrameworkError, ProtocolError, ShuttingDown
from zlink_trio.hosting.flows import correlation_id
from zlink_trio.http.context import SWITCHING, HttpContext, context_of
from zlink_trio.http.errors import HttpError
from zlink_trio.http.middleware import fail, time_out
from zlink_trio.http.reader import Phase, RequestReader
from zlink_trio.http.rendering import CLOSE, PLAIN_REPLY, render
from zlink_trio.http.request import HttpRequest
from zlink_trio.http.routes import Route
from zlink_trio.http.site import Site
from zlink_trio.net.alarms import Alarm
from zlink_trio.net.connection import Connection

# At a drain, a client that has connected or begun a head gets this long to finish it.
_LAST_CALL_SECONDS = 0.5

IDLE, HEAD, BODY, HANDLER, WRITE = Phase


class Session(Alarm):
    __slots__ = ("_phase", "_reader", "_scope", "_site", "connection", "overdue", "upgrade")

    _scope: trio.CancelScope

    def __init__(self, site: Site, connection: Connection) -> None:
        super().__init__(site.alarms)
        self._site = site
        self._reader = RequestReader(site, connection)
        self._phase = IDLE
        self.overdue = False
        self.connection = connection
        self.upgrade: tuple[Route, HttpRequest, bytes] | None = None

    async def run(self) -> None:
        """Serve until the connection is closing, or ``upgrade`` is set."""
        site, connection, reader = self._site, self.connection, self._reader
        limits, idle = site.limits, site.idle
        task = trio.lowlevel.current_task()
        try:
            while not (connection.closing or self.upgrade):
                self.overdue = False
                with trio.CancelScope() as self._scope:
                    while not (connection.closing or self.upgrade or self.overdue):
                        task.context = site.variables.copy()  # In force after the next wait.
                        if connection.unsent or reader.buffer:
                            # A client that pipelines gets one request for each loop pass, and
                            # none while it is not reading the replies.
                            self._phase = WRITE
                            await connection.drained()
                        if not reader.buffer:
                            self._phase = IDLE
                            wait = limits.idle_timeout if reader.count else limits.head_timeout
                            self.set(site.alarms.now() + wait)
                            idle[self] = None
                            if site.draining:
                                self.hurry()
                            reader.buffer = await connection.receive()
                            idle.pop(self, None)
                            if not reader.buffer:
                                return
                        await self._exchange()
        finally:
            idle.pop(self, None)
            self.clear()

    def ring(self) -> None:
        limits = self._site.limits
        if self._phase is HANDLER:
            self.overdue = True
            self._scope.cancel()
        elif self._phase is IDLE:
            self.close_if_idle()
        elif self._phase is not WRITE:
            seconds = limits.head_timeout if self._phase is HEAD else limits.body_timeout
            self.refuse(
                ShuttingDown("the server is stopping")
                if self._site.draining
                else HttpError(408, f"the {self._phase.name.lower()} took over {seconds:g} s")
            )

    def close_if_idle(self) -> bool:
        """Close, unless a request has begun to arrive."""
        self._site.idle.pop(self, None)
        if self._phase is not IDLE or self.connection.has_input():
            return False
        self.connection.linger = False
        self.connection.close()
        return True

    def hurry(self) -> None:
        """The server is draining: wait less for what has not arrived."""
        site = self._site
        if self._phase is IDLE and self._reader.count:
            self.close_if_idle()
        elif self._phase in (IDLE, HEAD):
            self.set(min(self.deadline, site.alarms.now() + _LAST_CALL_SECONDS, site.reads_end))
        elif self._phase is BODY:
            self.set(min(self.deadline, site.reads_end))

    def refuse(self, error: HttpError | FrameworkError, request: HttpRequest | None = None) -> None:
        """Answer without the handler, and close: there is no telling where the next request is."""
        if not self.connection.closing:
            request = request or self._reader.stand_in()
            context = HttpContext(request, self._site.router.find(request))
            context._fail(error, error)
            self._reply(context, self._site.alarms.now(), close=True)

    def _expect(self, phase: Phase, seconds: float) -> None:
        self._phase = phase
        self.set(self._site.alarms.now() + seconds)
        if self._site.draining:
            self.hurry()

    async def _exchange(self) -> None:
        """Read the request that begins in the buffer, and answer it."""
        site, reader = self._site, self._reader
        try:
            request = reader.take() or await reader.read(self._expect)
        except (HttpError, ProtocolError) as error:
            self.refuse(error)
            return
        if request is None or self.connection.closing:
            return
        correlation_id.set(request.correlation_id)
        route = site.router.find(request)
        observer = site.observer
        span = observer.begin(request, route) if observer.telemetry.tracing else None
        began = site.alarms.now()
        self._phase = HANDLER
        self.set(began + site.limits.handler_timeout)
        observer.active.value += 1
        try:
            if site.pipeline is not None:
                await site.pipeline.run(context_of(request, route), self)
            else:
                result = await route.invoke(route.bind(request), request, None)
                if (
                    type(result) is route.plain_reply
                    and request._context is None
                    and request.method != "HEAD"
                    and not (site.draining or span)
                ):
                    body = route.encode(result)
                    tag, size = request.correlation_id.encode(), len(body)
                    date, persistence = site.date.at(began), reader.persistence
                    self.connection.send(PLAIN_REPLY % (size, tag, date, persistence, body))
                    observer.count(request, route, 200, size, began)
                    if persistence is CLOSE:
                        self._close(read_to_the_end=True)
                    return
                context_of(request, route)._settle(result)
        except Exception as error:
            fail(context_of(request, route), error, route.name)
        except BaseException as error:
            self._cut_off(context_of(request, route), began)
            if span:
                span.end(error)
            raise
        finally:
            observer.active.value -= 1
        context = context_of(request, route)
        if route.upgrade is not None and context._status == SWITCHING:
            self.upgrade = (route, request, reader.buffer)
            observer.count(request, route, SWITCHING, 0, began)
        else:
            self._reply(context, began)
            request._context = None  # A cycle would leave each request to the garbage collector.
        if span:
            span.set("http.response.status_code", context._status)
            span.end(context.error if context._status >= 500 else None)
        context.error = None  # Its traceback holds this frame, and so the context.

    def _cut_off(self, context: HttpContext, began: float) -> None:
        """The handler was cancelled, by our alarm or by a forced stop."""
        if self.overdue:
            if self._site.pipeline is None:  # It does this itself, for the hooks to see.
                time_out(context, self._site.limits.handler_timeout)
            self._reply(context, began)
        else:
            self.refuse(ShuttingDown("the server stopped", may_have_run=True), context.request)

    def _reply(self, context: HttpContext, began: float, *, close: bool = False) -> None:
        site, connection, request = self._site, self.connection, context.request
        persistence = self._reader.persistence
        own = context.response_headers._lines.get("connection")
        if close or site.draining or (own and b"close" in own.lower()):
            persistence = CLOSE
        connection.send(render(context, site.date.at(began), persistence))
        size = 0 if request.method == "HEAD" else len(context._body or b"")
        site.observer.count(request, context._route, context._status, size, began)
        if persistence is CLOSE:
            self._close(read_to_the_end=not close)

    def _close(self, *, read_to_the_end: bool) -> None:
        # A client that asked for this, and was read to the end, has nothing more on its way.
        reader = self._reader
        done = read_to_the_end and reader.persistence is CLOSE and not reader.buffer
        self.connection.linger = not done
        self.connection.close()
