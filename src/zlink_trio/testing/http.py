"""HTTP calls into a cluster: real HTTP/1.1, on a connection each."""

from __future__ import annotations

import dataclasses
import functools
import json as jsonlib
import ssl
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, final
from urllib.parse import quote, urlencode

import attrs
import h11
import trio

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.base import JSON
from zlink_trio.contracts import Unavailable
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.net.connection import Connection, dial
from zlink_trio.net.endpoints import Endpoint
from zlink_trio.net.pump import Pump

T = TypeVar("T")


@attrs.frozen
class Response:
    """``headers`` has lower-case names; ``raw_headers`` keeps each line of a repeated one."""

    status: int
    raw_headers: Sequence[tuple[str, str]] = attrs.field(repr=False)
    body: bytes
    _codecs: Codecs = attrs.field(repr=False, eq=False)

    @property
    def headers(self) -> dict[str, str]:
        return dict(self.raw_headers)

    @property
    def text(self) -> str:
        return self.body.decode()

    def json(self) -> Any:
        return jsonlib.loads(self.body)

    def decode(self, reply: type[T]) -> T:
        """The body as a message. A status other than 2xx is an ``AssertionError``."""
        if not 200 <= self.status < 300:
            raise AssertionError(f"expected a reply, but got {self.status}: {self.body!r}")
        codec = self._codecs.for_content(reply, self.headers.get("content-type", JSON))
        message: T = codec.decode(self.body)
        return message


class Verb(Protocol):
    async def __call__(
        self,
        path: str,
        json: Any = ...,
        *,
        body: bytes = ...,
        query: Mapping[str, Any] | None = ...,
        headers: Mapping[str, str] | None = ...,
    ) -> Response: ...


@final
class Http:
    """``get``, ``post`` and the others are ``request`` with the method filled in."""

    def __init__(self, target: Callable[[], tuple[Pump, Endpoint, Codecs]]) -> None:
        self._target = target
        self.get: Verb = functools.partial(self.request, "GET")
        self.head: Verb = functools.partial(self.request, "HEAD")
        self.post: Verb = functools.partial(self.request, "POST")
        self.put: Verb = functools.partial(self.request, "PUT")
        self.patch: Verb = functools.partial(self.request, "PATCH")
        self.delete: Verb = functools.partial(self.request, "DELETE")

    async def request(
        self,
        method: str,
        path: str,
        json: Any = UNDECLARED,
        *,
        body: bytes = b"",
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Response:
        """Send a message or plain data as ``json``, or a raw ``body``. Any status is a result.

        A node that cannot be reached, or is lost before it has answered, raises ``Unavailable``.
        """
        pump, endpoint, codecs = self._target()
        fields = {"host": endpoint.authority, "connection": "close"}
        if json is not UNDECLARED:
            typed = attrs.has(type(json)) or dataclasses.is_dataclass(json)
            body = codecs.json(type(json)).encode(json) if typed else jsonlib.dumps(json).encode()
            fields["content-type"] = JSON
        if body:
            fields["content-length"] = str(len(body))
        fields |= {name.lower(): value for name, value in (headers or {}).items()}
        if query:
            path += ("&" if "?" in path else "?") + urlencode(query, doseq=True)
        target = quote(path, safe=string.punctuation)
        request = h11.Request(method=method, target=target, headers=list(fields.items()))
        try:
            connection = await dial(pump, endpoint, trusting_context() if endpoint.secure else None)
        except OSError as error:
            raise Unavailable(f"cannot connect to {endpoint}: {error}") from None
        try:
            with trio.move_on_after(3600):  # A node that crashed in silence never says so.
                return await _exchange(connection, request, body, codecs)
        except h11.RemoteProtocolError:
            pass
        finally:
            connection.abort()
        raise Unavailable("the connection ended before the response did", may_have_run=True)


async def _exchange(
    connection: Connection, request: h11.Request, body: bytes, codecs: Codecs
) -> Response:
    http = h11.Connection(h11.CLIENT)
    connection.send(http.send(request) + body)
    head, parts = None, []
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            http.receive_data(await connection.receive())
        elif isinstance(event, h11.Response):
            head = event
        elif isinstance(event, h11.Data):
            parts.append(event.data)
    assert head is not None
    fields = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]
    return Response(head.status_code, fields, b"".join(parts), codecs)


def trusting_context() -> ssl.SSLContext:
    """TLS without verification, for connections that never leave this process's memory."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
