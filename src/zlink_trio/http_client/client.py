"""The client that applications hold."""

from __future__ import annotations

import base64
import contextlib
import functools
import ssl
from collections.abc import Mapping
from typing import Any, Protocol, Self, TypeVar, Unpack, overload

import httpx
import trio

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.base import JSON
from zlink_trio.contracts import ConfigurationError, ProtocolError, Request
from zlink_trio.contracts.messages import UNDECLARED, reply_type
from zlink_trio.http_client.exchange import Exchange
from zlink_trio.http_client.pool import Pool
from zlink_trio.http_client.replies import Call, Download, HttpReply, HttpStatusError
from zlink_trio.http_client.requests import CallOptions, RequestBuilder, checked_headers
from zlink_trio.net.tls import FilePath, load_certificate, trust

T = TypeVar("T")


class Verb(Protocol):
    """A typed call. The reply's type is ``reply``, or the ``T`` of a ``zl.Request[T]`` message.

    With neither, the result is the ``HttpReply``. A status other than 2xx raises
    ``HttpStatusError``.
    """

    @overload
    async def __call__(
        self, path: str, message: Any = None, *, reply: type[T], **options: Unpack[CallOptions]
    ) -> T: ...
    @overload
    async def __call__(  # type: ignore[overload-overlap]
        self, path: str, message: Request[T], **options: Unpack[CallOptions]
    ) -> T: ...
    @overload
    async def __call__(
        self, path: str, message: object = None, **options: Unpack[CallOptions]
    ) -> HttpReply: ...
    @overload
    async def __call__(
        self, path: str, message: Any = None, *, reply: Any, **options: Unpack[CallOptions]
    ) -> Any: ...


class _Method:
    def __set_name__(self, owner: type, name: str) -> None:
        self._method = name.upper()

    def __get__(self, client: HttpClient, owner: type) -> Verb:
        async def call(
            path: str, message: Any = None, *, reply: Any = UNDECLARED, **options: Any
        ) -> Any:
            return await client._typed(self._method, path, message, reply, options)

        return call


class HttpClient:
    """Calls one service over pooled connections, inside ``async with``.

    A subclass gives a client a type of its own to be injected by. ``timeout`` covers a whole call:
    waiting for a connection, every attempt and redirect, and the body.
    """

    get = _Method()
    post = _Method()
    put = _Method()
    patch = _Method()
    delete = _Method()
    head = _Method()
    options = _Method()

    def __init__(
        self,
        base_url: str,
        *,
        timeout: float = 3.0,
        headers: Mapping[str, str] | None = None,
        bearer: str | None = None,
        basic: tuple[str, str] | None = None,
        retries: int = 0,
        redirects: int = 0,
        cookies: bool = False,
        compression: bool = False,
        max_response_bytes: int = 16 * 1024 * 1024,
        max_connections: int = 100,
        max_waiting: int = 10_000,
        ca_file: FilePath | None = None,
        certificate: tuple[FilePath, FilePath] | None = None,
        proxy: str | None = None,
        codecs: Codecs | None = None,
    ) -> None:
        url = _parse_url("base_url", base_url, ("http", "https"))
        for name, value, holds in (
            ("timeout", timeout, timeout > 0),
            ("retries", retries, retries >= 0),
            ("redirects", redirects, redirects >= 0),
            ("max_response_bytes", max_response_bytes, max_response_bytes >= 0),
            ("max_connections", max_connections, max_connections > 0),
            ("max_waiting", max_waiting, max_waiting >= 0),
        ):
            if not holds:
                raise ConfigurationError(f"HttpClient: {name}={value!r} is too small")
        defaults = httpx.Headers({"Accept": JSON, "User-Agent": "zlink-trio"})
        defaults["Accept-Encoding"] = "gzip, deflate" if compression else "identity"
        try:
            defaults.update(
                checked_headers({**_authorization(url, bearer, basic), **(headers or {})})
            )
        except ProtocolError as error:
            raise ConfigurationError(f"HttpClient: {error}") from None
        self._url = url.copy_with(userinfo=b"")
        self._timeout = timeout
        self._codecs = codecs or Codecs()
        self._builder = RequestBuilder(self._url, defaults, self._codecs)
        transport = functools.partial(
            httpx.AsyncHTTPTransport,
            verify=_tls(ca_file, certificate, with_roots=url.scheme == "https" or redirects > 0),
            limits=httpx.Limits(max_connections=1),
            proxy=_parse_url("proxy", proxy, ("http",)) if proxy else None,
        )
        self._pool = Pool(transport, max_connections, max_waiting)
        self._exchange = Exchange(
            pool=self._pool,
            max_response_bytes=max_response_bytes,
            retries=retries,
            redirects=redirects,
            has_certificate=certificate is not None,
            cookies=httpx.Cookies() if cookies else None,
        )

    async def __aenter__(self) -> Self:
        self._pool.is_open = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._pool.aclose()

    async def send(
        self, method: str, path: str, message: Any = None, **options: Unpack[CallOptions]
    ) -> HttpReply:
        """The reply as it is, whatever its status."""
        return await self._exchange.fetch(*self._begin(method, path, message, options))

    def stream(
        self, method: str, path: str, message: Any = None, **options: Unpack[CallOptions]
    ) -> contextlib.AbstractAsyncContextManager[Download]:
        """The reply in chunks, whatever its status. It is never retried."""
        return self._exchange.open(*self._begin(method, path, message, options))

    def _begin(
        self, method: str, path: str, message: Any, options: CallOptions
    ) -> tuple[httpx.Request, Call]:
        self._pool.check_open()
        request = self._builder.build(method, path, message, options)
        # Without the query or the values of placeholders, which may be secrets.
        label = f"{request.method} {self._url.netloc.decode()} {path.partition('?')[0]!r}"
        return request, Call(label, trio.current_time() + options.get("timeout", self._timeout))

    async def _typed(self, method: str, path: str, message: Any, tp: Any, options: Any) -> Any:
        cls: type = type(message)
        if tp is UNDECLARED and isinstance(message, Request):
            tp = reply_type(cls)
        # Before sending, so that a type that cannot be read has no effect on the server.
        codec = None if tp in (UNDECLARED, None, type(None)) else self._codecs.for_type(tp)
        request, call = self._begin(method, path, message, options)
        reply = await self._exchange.fetch(request, call)
        if not 200 <= reply.status < 300:
            raise HttpStatusError(reply, call.label)
        if codec is None:
            return reply if tp is UNDECLARED else None
        if tp is bytes:
            return reply.body
        try:
            if not reply.body and codec.content_type == JSON:
                return codec.decode(b"null")
            if content_type := reply.headers.get("content-type"):
                codec = self._codecs.for_reply(tp, content_type)
            return codec.decode(reply.body)
        except ProtocolError as error:
            why = error.message if reply.body else "it has no body"
            raise call.error(ProtocolError, f"an HTTP response does not fit: {why}") from error


def _parse_url(name: str, text: str, schemes: tuple[str, ...]) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text.strip())
        fits = url.scheme in schemes and url.host and 0 <= (url.port or 0) <= 65535
        if fits and not (url.query or url.fragment):
            return url
    forms = " or ".join(f"{scheme}://host[:port]" for scheme in schemes)
    raise ConfigurationError(f"HttpClient: {name} must be {forms}, without a query")


def _authorization(
    url: httpx.URL, bearer: str | None, basic: tuple[str, str] | None
) -> dict[str, str]:
    if sum(map(bool, (url.userinfo, bearer, basic))) > 1:
        raise ConfigurationError("HttpClient: give one of bearer=, basic= and a user in base_url")
    if bearer:
        return {"Authorization": f"Bearer {bearer.strip()}"}
    if basic or url.userinfo:
        pair = ":".join(basic or (url.username, url.password))
        return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
    return {}


def _tls(
    ca_file: FilePath | None, certificate: tuple[FilePath, FilePath] | None, *, with_roots: bool
) -> ssl.SSLContext:
    # Loading the system's roots is slow, and a plain HTTP client never needs them.
    context = (
        ssl.create_default_context() if with_roots else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    )
    try:
        if ca_file:
            trust(context, ca_file)
        if certificate:
            load_certificate(context, *certificate)
    except ConfigurationError as error:
        raise ConfigurationError(f"HttpClient: {error}") from error
    return context
