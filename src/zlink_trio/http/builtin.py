"""The handlers of the routes that the framework brings."""

from __future__ import annotations

import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from importlib import resources

import attrs
import orjson

from zlink_trio.hosting.health import Health, HealthStatus
from zlink_trio.hosting.host import Host
from zlink_trio.http.context import SWITCHING, HttpContext
from zlink_trio.http.errors import HttpError
from zlink_trio.http.request import HttpRequest
from zlink_trio.http.response import HttpResponse
from zlink_trio.http.routes import HttpRoute

Builtin = Callable[..., Awaitable[HttpResponse | None]]
Generator = Callable[[Host, Sequence[HttpRoute]], dict[str, Builtin]]
"""Makes handlers, by path, once the application's routes are compiled."""

_FRESH = {"Cache-Control": "no-store"}


def health_handler(verdict: str) -> Builtin:
    """Gives the whole report, with 503 if its field ``verdict`` is unhealthy."""

    async def health(checks: Health) -> HttpResponse:
        report = checks.report()
        failed = getattr(report, verdict) is HealthStatus.UNHEALTHY
        body = orjson.dumps(attrs.asdict(report))
        return HttpResponse(503 if failed else 200, body, headers=_FRESH)

    return health


def metrics_routes(path: str) -> Generator:
    def generate(host: Host, routes: Sequence[HttpRoute]) -> dict[str, Builtin]:
        scrape = host.telemetry.prometheus()

        async def metrics() -> HttpResponse:
            content_type, body = scrape()
            return HttpResponse(200, body, content_type, _FRESH)

        return {path: metrics}

    return generate


def openapi_routes(path: str, docs: str | None, title: str, version: str) -> Generator:
    def generate(host: Host, routes: Sequence[HttpRoute]) -> dict[str, Builtin]:
        from zlink_trio.http.openapi import openapi_pages

        pages = openapi_pages(
            routes, host.codecs, path=path, docs=docs, title=title, version=version
        )
        return {
            where: content_handler(page.body, page.content_type, page.headers)
            for where, page in pages.items()
        }

    return generate


def connector_routes(path: str) -> Generator:
    def generate(host: Host, routes: Sequence[HttpRoute]) -> dict[str, Builtin]:
        script = resources.files("zlink_trio").joinpath("connector/zlink.js").read_bytes()
        return {path: content_handler(script, "text/javascript; charset=utf-8")}

    return generate


def content_handler(
    body: bytes | str, content_type: str, extra: Mapping[str, str] | None = None
) -> Builtin:
    data = body.encode() if isinstance(body, str) else body
    tag = f'"{len(data):x}-{zlib.crc32(data):x}"'
    headers = {"ETag": tag, "Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
    headers.update(extra or {})
    whole = HttpResponse(200, data, content_type, headers)
    unchanged = HttpResponse(304, headers=headers)

    async def content(request: HttpRequest) -> HttpResponse:
        return unchanged if tag in request.headers.get("if-none-match", "") else whole

    return content


async def stream(request: HttpRequest, context: HttpContext) -> None:
    """Lets a WebSocket handshake through to the stream node."""
    if request.method != "GET" or request.headers.get("upgrade", "").lower() != "websocket":
        raise HttpError(426, "this route takes only WebSocket", headers={"Upgrade": "websocket"})
    context._status = SWITCHING
