"""Sends one request to its end: through the pool, its retries and its redirects."""

from __future__ import annotations

import contextlib
import random
from collections.abc import AsyncIterator

import attrs
import httpx
import trio

from zlink_trio.contracts import ProtocolError, Unavailable
from zlink_trio.contracts.origin import current_origin
from zlink_trio.http_client.pool import Line, Pool
from zlink_trio.http_client.replies import Call, Download, HttpReply

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE", "TRACE"})
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_BODY_HEADERS = frozenset({"content-type", "content-length", "transfer-encoding"})
# Any other header may be a credential, as X-Api-Key is.
_HARMLESS_HEADERS = _BODY_HEADERS | {"accept", "accept-encoding", "accept-language", "user-agent"}
_MAX_COOKIES = 128


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


@attrs.define(kw_only=True)
class Exchange:
    pool: Pool
    max_response_bytes: int
    retries: int
    redirects: int
    has_certificate: bool
    cookies: httpx.Cookies | None

    async def fetch(self, request: httpx.Request, call: Call) -> HttpReply:
        """The whole reply. An idempotent request that fails on the network is tried again."""
        retries = self.retries if request.method in _IDEMPOTENT and _can_repeat(request) else 0
        attempt = 0
        while True:
            try:
                async with self.open(request, call) as download:
                    return await download.read()
            except Unavailable:
                pause = random.uniform(0, min(1, 0.05 * 2 ** min(attempt, 5)))
                if attempt >= retries or trio.current_time() + pause >= call.deadline:
                    raise
            await trio.sleep(pause)
            attempt += 1

    @contextlib.asynccontextmanager
    async def open(self, request: httpx.Request, call: Call) -> AsyncIterator[Download]:
        """The final response, with its body unread."""
        origin = current_origin.get()
        if origin is not None and origin.gated:
            await origin.commit()
        async with self.pool.borrow(call) as line:
            home = _origin(request.url)
            for _ in range(self.redirects + 1):
                cookies = self.cookies if _origin(request.url) == home else None
                response = await _send(line, request, call, cookies)
                download = Download(response, call, self.max_response_bytes)
                async with contextlib.aclosing(download):
                    moved = response.status_code in _REDIRECTS and "location" in response.headers
                    if not (moved and self.redirects):
                        yield download
                        return
                request = self._redirected(request, response, call)
        raise call.error(ProtocolError, f"an HTTP call was redirected over {self.redirects} times")

    def _redirected(
        self, request: httpx.Request, response: httpx.Response, call: Call
    ) -> httpx.Request:
        def refusal(why: str) -> ProtocolError:
            return call.error(ProtocolError, f"a redirect was not followed: {why}")

        try:
            url = request.url.join(response.headers["location"])
            usable = url.host and url.scheme in ("https", request.url.scheme)
        except (httpx.InvalidURL, ValueError):
            usable = False
        if not usable or (url.port or 0) > 65535:
            raise refusal("its location is malformed or leaves HTTPS")
        kept = set(request.headers) - {"host"}
        if _origin(url) != _origin(request.url):
            if self.has_certificate:
                raise refusal("another origin would be shown the client certificate")
            kept &= _HARMLESS_HEADERS
        status, method = response.status_code, request.method
        to_get = method != "HEAD" if status == 303 else status in (301, 302) and method == "POST"
        if to_get:
            kept -= _BODY_HEADERS
        elif not _can_repeat(request):
            raise refusal("a streamed body cannot be sent again")
        headers = httpx.Headers({"host": url.netloc.decode()})
        headers.update({name: value for name, value in request.headers.items() if name in kept})
        if to_get:
            return httpx.Request("GET", url, headers=headers)
        return _copy(request, url, headers)


async def _send(
    line: Line, request: httpx.Request, call: Call, cookies: httpx.Cookies | None
) -> httpx.Response:
    if cookies is not None:
        request = _copy(request, request.url, request.headers)
        cookies.set_cookie_header(request)
    earlier, call.may_have_run = call.may_have_run, True
    with call.step():
        try:
            response = await line.send(request)
        except (httpx.ConnectError, httpx.ProxyError):
            call.may_have_run = earlier
            raise
    response.request = request
    if cookies is not None:
        cookies.extract_cookies(response)
        for cookie in list(cookies.jar)[:-_MAX_COOKIES]:
            cookies.jar.clear(cookie.domain, cookie.path, cookie.name)
    return response


def _copy(request: httpx.Request, url: httpx.URL, headers: httpx.Headers) -> httpx.Request:
    return httpx.Request(request.method, url, headers=headers, stream=request.stream)


def _can_repeat(request: httpx.Request) -> bool:
    return isinstance(request.stream, httpx.ByteStream)
