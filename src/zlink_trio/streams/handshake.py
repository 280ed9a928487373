"""How a client connected, as its session sees it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, final

from zlink_trio.http.request import HttpRequest


@final
class Handshake:
    """Over ``tcp`` and ``tls`` there is no request: all but the transport and address is empty."""

    __slots__ = ("_request", "transport")

    def __init__(self, transport: str, request: HttpRequest) -> None:
        self.transport = transport
        """``tcp``, ``tls``, ``ws`` or ``wss``."""
        self._request = request

    @property
    def client_address(self) -> str:
        """The client's IP address, looking through ``http().trust_proxies`` on a WebSocket."""
        return self._request.client_address

    @property
    def path(self) -> str:
        return self._request.path

    @property
    def query(self) -> Mapping[str, str]:
        return self._request.query_values

    @property
    def headers(self) -> Mapping[str, str]:
        """Names ignore case."""
        return self._request.headers

    @property
    def cookies(self) -> Mapping[str, str]:
        return self._request.cookies

    @property
    def route_values(self) -> Mapping[str, str]:
        """The placeholders of a ``map_stream`` path."""
        return self._request.route_values

    @property
    def state(self) -> dict[str, Any]:
        """What HTTP middleware put into ``request.state``, such as the user it authenticated."""
        return self._request.state

    def __repr__(self) -> str:
        return f"<Handshake {self.transport} {self.path!r} from {self.client_address}>"
