"""What the application may know about its running HTTP server."""

from __future__ import annotations

from typing import final

from zlink_trio.contracts import InvalidOperation
from zlink_trio.http.routes import HttpRoute
from zlink_trio.net.listener import Listener


@final
class HttpRuntime:
    """Injectable, or ``app.get(zl.HttpRuntime)``. Its addresses have the ports really bound."""

    __zlink_needs__ = "an HTTP listener: call options.http().listen()"

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._routes: list[HttpRoute] = []

    @property
    def routes(self) -> tuple[HttpRoute, ...]:
        """Every route, in the order it was mapped."""
        return tuple(self._routes)

    @property
    def urls(self) -> tuple[str, ...]:
        """One for each ``listen``, such as ``http://127.0.0.1:8080``."""
        return tuple(str(listener.endpoint) for listener in self._bound())

    @property
    def url(self) -> str:
        return self.urls[0]

    @property
    def port(self) -> int:
        return self._bound()[0].endpoint.port

    def _bound(self) -> list[Listener]:
        if not all(listener.endpoint.port for listener in self._listeners) or not self._listeners:
            raise InvalidOperation("HTTP has no port yet: it starts after the other services")
        return self._listeners
