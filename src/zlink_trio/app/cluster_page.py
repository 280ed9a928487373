"""``http.map_cluster_page``: one route, which gives the page or, with ``?json``, its figures."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from importlib import resources
from typing import Any, Final, TypeAlias

from zlink_trio.contracts import ConfigurationError, Rejected
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.signatures import name_of
from zlink_trio.http.builder import HttpBuilder
from zlink_trio.http.builtin import Builtin
from zlink_trio.http.request import HttpRequest
from zlink_trio.http.response import HttpResponse
from zlink_trio.http.routes import HttpRoute
from zlink_trio.net.endpoints import parse_endpoint
from zlink_trio.streams.options import StreamOptions

_Check: TypeAlias = Callable[[HttpRequest], Awaitable[bool]]

_HEADERS: Final = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
# Proxies add all but the last. Browsers add that when a script of another site is asking.
_FROM_ELSEWHERE: Final = ("forwarded", "x-forwarded-", "x-real-ip", "via", "origin")


def install(options: StreamOptions) -> None:
    http = options.http()
    for path, guard in http._cluster_pages:
        generate = functools.partial(_routes, options, path, guard)
        http._generated.append(("map_cluster_page", generate))


def _routes(
    options: StreamOptions,
    path: str,
    guard: Callable[..., Any] | None,
    host: Host,
    routes: Sequence[HttpRoute],
) -> dict[str, Builtin]:
    objects = options._objects
    if objects is None:
        raise ConfigurationError("the page needs a mesh: call options.add_route_mesh()")
    allows = _without_guard(options.http()) if guard is None else _with_guard(host, guard)
    refusal = "the cluster page is " + ("not for you" if guard else "only for its own machine")
    page = _page()

    async def cluster_page(request: HttpRequest) -> HttpResponse:
        if not await allows(request):
            raise Rejected(refusal)
        if "json" in request.query_values:
            return HttpResponse(200, await objects.census.of_cluster(), headers=_HEADERS)
        return page

    return {path: cluster_page}


def _with_guard(host: Host, guard: Callable[..., Any]) -> _Check:
    handler = host.invoker.node_handler(guard, {HttpRequest: lambda request: request})
    if handler.message_type is not UNDECLARED:
        raise ConfigurationError(
            f"the guard {handler.name} cannot be given a {name_of(handler.message_type)}; it takes "
            "zl.HttpRequest and services"
        )

    async def allows(request: HttpRequest) -> bool:
        return await handler.invoke(None, request, None) is True

    return allows


def _without_guard(http: HttpBuilder) -> _Check:
    exposed = [f"listens on {endpoint}" for endpoint in http._endpoints if not endpoint.is_loopback]
    if exposed or http._proxies:
        raise ConfigurationError(
            f"the page shows ids and addresses, and http {(exposed or ['is behind a proxy'])[0]}; "
            "pass guard=, a function that takes the zl.HttpRequest and returns True to let it in"
        )
    return _is_local


async def _is_local(request: HttpRequest) -> bool:
    """A site that points its own name at 127.0.0.1 still has to send that name as the Host."""
    if not any(name.startswith(_FROM_ELSEWHERE) for name in request.headers):
        with contextlib.suppress(ConfigurationError):
            return parse_endpoint(f"http://{request.headers.get('host', '')}", ["http"]).is_loopback
    return False


def _page() -> HttpResponse:
    from zlink_trio.http.openapi import _digest

    markup, style, script = (
        resources.files(__package__).joinpath(f"cluster_page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
    headers = {**_HEADERS, "Content-Security-Policy": policy, "Referrer-Policy": "no-referrer"}
    body = markup.format(style=style, script=script).encode()
    return HttpResponse(200, body, "text/html; charset=utf-8", headers)
