"""Cross-origin requests, as middleware."""

from __future__ import annotations

from collections.abc import Iterable
from typing import final

from zlink_trio.contracts import ConfigurationError, Rejected
from zlink_trio.http.context import HttpContext
from zlink_trio.http.response import HttpResponse
from zlink_trio.net.endpoints import parse_endpoint

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")


@final
class Cors:
    """``http.use(zl.Cors(["https://game.example"]))``. Put it first, so that it sees every reply.

    ``origins=["*"]`` admits any site, and cannot go with ``credentials``. ``headers=None`` admits
    whatever request headers an admitted origin asks for.
    """

    def __init__(
        self,
        origins: Iterable[str],
        *,
        methods: Iterable[str] = _METHODS,
        headers: Iterable[str] | None = None,
        expose: Iterable[str] = (),
        credentials: bool = False,
        max_age: int = 600,
    ) -> None:
        self._origins = frozenset(map(_as_browsers_send, _listed(origins)))
        if credentials and "*" in self._origins:
            raise ConfigurationError(
                "Cors: with credentials=True, '*' would let any site act as your users; "
                "list the origins"
            )
        self._methods = [method.upper() for method in _listed(methods)]
        self._headers = None if headers is None else {name.lower() for name in _listed(headers)}
        self._expose = ", ".join(("X-Correlation-Id", *_listed(expose)))
        self._credentials = credentials
        self._max_age = str(int(max_age))

    def before(self, context: HttpContext) -> HttpResponse | None:
        if context.method != "OPTIONS":
            return None
        asked = context.request_headers
        if "origin" not in asked or "access-control-request-method" not in asked:
            return None
        wanted = asked.get("access-control-request-headers", "").lower().replace(",", " ").split()
        if self._admitted(context) is None:
            raise Rejected("this origin is not allowed")
        if asked["access-control-request-method"].upper() not in self._methods:
            raise Rejected("this method is not allowed from another origin")
        if self._headers is not None and not self._headers.issuperset(wanted):
            raise Rejected("these headers are not allowed from another origin")
        answer = HttpResponse(204).header("Access-Control-Max-Age", self._max_age)
        answer.header("Access-Control-Allow-Methods", ", ".join(self._methods))
        answer.header("Vary", "Access-Control-Request-Method, Access-Control-Request-Headers")
        if wanted:
            answer.header("Access-Control-Allow-Headers", ", ".join(wanted))
        return answer

    def after(self, context: HttpContext) -> None:
        headers = context.response_headers
        if "*" not in self._origins:
            headers["Vary"] = ", ".join((*headers.get_all("vary"), "Origin"))
        if (origin := self._admitted(context)) is not None:
            headers["Access-Control-Allow-Origin"] = origin
            headers.add("Access-Control-Expose-Headers", self._expose)
            if self._credentials:
                headers["Access-Control-Allow-Credentials"] = "true"

    def _admitted(self, context: HttpContext) -> str | None:
        if "*" in self._origins:
            return "*"
        origin = context.request_headers.get("origin", "")
        return origin if origin.lower() in self._origins else None


def _listed(values: Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _as_browsers_send(origin: str) -> str:
    """Lower case, with no default port and no closing slash."""
    origin = origin.strip().lower().removesuffix("/")
    if origin == "*" or ("://" in origin and not origin.startswith("http")):
        return origin  # Apps in a web view have schemes of their own.
    endpoint = parse_endpoint(origin, ("https", "http"))
    if endpoint.path or "*" in origin:
        raise ConfigurationError(f"Cors: origin {origin!r} cannot have a path or a wildcard")
    return str(endpoint).removesuffix(":443" if endpoint.secure else ":80")
