"""Opens connections: TCP, then TLS and the WebSocket handshake where the scheme asks for them."""

from __future__ import annotations

import base64
import os
import string
from urllib.parse import quote

import h11
import trio

from zlink_trio.connector.settings import Settings
from zlink_trio.contracts import ConfigurationError, DeadlineExceeded, Rejected, Unavailable
from zlink_trio.net.connection import Connection, dial
from zlink_trio.net.endpoints import format_address, parse_endpoint
from zlink_trio.net.pump import Pump
from zlink_trio.net.tls import client_context
from zlink_trio.wire.websocket import accept_key

_SUBPROTOCOL = b"sec-websocket-protocol"


class Dialer:
    def __init__(self, url: str, settings: Settings, pump: Pump) -> None:
        self._endpoint = endpoint = parse_endpoint(url, ("tcp", "tls", "ws", "wss"))
        self._settings = settings
        self._pump = pump
        self.websocket = endpoint.scheme in ("ws", "wss")
        # The query may hold a token, so errors leave it out.
        self._where = str(endpoint).partition("?")[0]
        self._tls = settings.ssl_context
        if settings.ssl_context and settings.ca_file:
            raise ConfigurationError("give ca_file or ssl_context, not both")
        if not endpoint.secure and (settings.ssl_context or settings.ca_file):
            raise ConfigurationError(f"{self._where} is not encrypted; use tls:// or wss://")
        if not self.websocket and (settings.headers or endpoint.path):
            raise ConfigurationError(f"{self._where} takes no path or headers; use ws:// or wss://")
        if endpoint.secure and self._tls is None:
            self._tls = client_context(settings.ca_file)

    async def connect(self) -> Connection:
        timeout = self._settings.connect_timeout
        try:
            with trio.move_on_after(timeout):
                connection = await dial(self._pump, self._endpoint, self._tls)
                try:
                    if self.websocket:
                        await self._upgrade(connection)
                except BaseException:
                    connection.abort()
                    raise
                return connection
        except (OSError, h11.RemoteProtocolError) as error:
            # trio reports "all attempts failed", with the attempts as the cause.
            cause = error.__cause__ or error
            cause = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause
            raise Unavailable(f"cannot connect to {self._where}: {cause}") from error
        raise DeadlineExceeded(f"cannot connect to {self._where} within {timeout:g} s")

    async def _upgrade(self, connection: Connection) -> None:
        http, nonce = h11.Connection(h11.CLIENT), base64.b64encode(os.urandom(16))
        request = self._request(nonce)
        connection.send(http.send(request) + http.send(h11.EndOfMessage()))
        while (answer := http.next_event()) is h11.NEED_DATA:
            if not (data := await connection.receive()):
                raise connection.error or ConnectionError("it closed during the handshake")
            http.receive_data(data)
        assert isinstance(answer, h11.Response | h11.InformationalResponse)
        if answer.status_code in (401, 403):
            raise Rejected(f"{self._where} refused the connection with HTTP {answer.status_code}")
        if answer.status_code != 101:
            raise ConnectionError(f"it answered HTTP {answer.status_code}")
        # RFC 6455, section 4.1.
        if (
            _listed(answer, b"upgrade") != {b"websocket"}
            or b"upgrade" not in _listed(answer, b"connection")
            or (b"sec-websocket-accept", accept_key(nonce)) not in answer.headers
            or _listed(answer, b"sec-websocket-extensions")
            or _listed(answer, _SUBPROTOCOL) - _listed(request, _SUBPROTOCOL)
        ):
            raise ConnectionError("its answer is not the WebSocket handshake that was asked for")
        connection.unread(http.trailing_data[0])

    def _request(self, nonce: bytes) -> h11.Request:
        try:
            host = self._endpoint.host.encode("idna").decode()
            headers = {
                "host": format_address(host, self._endpoint.port).encode(),
                **{name.lower(): text.encode() for name, text in self._settings.headers.items()},
                "connection": b"Upgrade",
                "upgrade": b"websocket",
                "sec-websocket-version": b"13",
                "sec-websocket-key": nonce,
            }
            target = quote(self._endpoint.path or "/", safe=string.punctuation)
            fields = [(name.encode(), value) for name, value in headers.items()]
            return h11.Request(method="GET", target=target, headers=fields)
        except (h11.LocalProtocolError, UnicodeError):
            # h11's own message would quote the value, which may be a credential.
            raise ConfigurationError("a header has a character that HTTP forbids") from None


def _listed(
    head: h11.Request | h11.InformationalResponse | h11.Response, name: bytes
) -> set[bytes]:
    """The tokens of a header, in lower case."""
    values = b",".join(value for field, value in head.headers if field == name)
    return {token.strip() for token in values.lower().split(b",")} - {b""}
