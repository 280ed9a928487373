"""``options.http()``: records listeners, routes, middleware and limits."""

from __future__ import annotations

import ipaddress
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack, final

import attrs

from zlink_trio.contracts import ConfigurationError
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.problems import Problems
from zlink_trio.http import builtin
from zlink_trio.http.limits import Limits
from zlink_trio.http.proxies import IpNetwork
from zlink_trio.http.routes import HttpRoute, RouteSpec
from zlink_trio.net.endpoints import Endpoint, parse_endpoint
from zlink_trio.net.tls import FilePath, TlsOptions


class _Limits(TypedDict, total=False):
    max_header_bytes: int
    max_body_bytes: int
    max_upload_bytes: int
    max_unsent_bytes: int
    max_connections: int
    head_timeout: float
    body_timeout: float
    write_timeout: float
    handshake_timeout: float
    handler_timeout: float
    idle_timeout: float


@final
class HttpBuilder:
    """Mistakes are reported together when the host starts."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._listened = False
        self._endpoints: list[Endpoint] = []
        self._tls: dict[int, TlsOptions] = {}  # By the number of listens that came before it.
        self._routes: list[RouteSpec] = []
        self._generated: list[tuple[str, builtin.Generator]] = []
        self._cluster_pages: list[tuple[str, Callable[..., Any] | None]] = []
        self._middleware: list[Any] = []
        self._proxies: list[IpNetwork] = []
        self._limits = Limits()
        self._parser = "auto"
        self._access_log = False

    def listen(self, endpoint: str | int) -> Self:
        """Add a listener: ``http://host:port``, ``https://host:port``, or a port on loopback.

        Port 0 takes a free one, which ``HttpRuntime`` then tells.
        """
        self._listened = True
        text = f"http://127.0.0.1:{endpoint}" if isinstance(endpoint, int) else endpoint
        with self._problems.collect("http"):
            parsed = parse_endpoint(text, ("http", "https"))
            if parsed.path:
                raise ConfigurationError(f"endpoint {text!r} cannot have a path; map routes to it")
            self._endpoints.append(parsed)
        return self

    def configure_tls(
        self,
        configure: Callable[[TlsOptions], object] | None = None,
        *,
        certificate_file: FilePath | None = None,
        private_key_file: FilePath | None = None,
        password: str = "",
    ) -> Self:
        """Give a certificate to the ``https`` listeners added since the last such call.

        Pass the files, or a function that sets them. Later listeners without one share the last.
        """
        tls = self._tls.setdefault(len(self._endpoints), TlsOptions())
        tls._apply(configure, certificate_file, private_key_file, password)
        return self

    def parser(self, name: Literal["auto", "h11", "httptools"]) -> Self:
        """``auto`` takes httptools if it is installed."""
        self._parser = name
        return self

    def limits(self, **limits: Unpack[_Limits]) -> Self:
        """Change sizes (bytes), counts and timeouts (seconds; ``math.inf`` for none)."""
        known = attrs.fields_dict(Limits)
        for name, value in limits.items():
            whole = name.startswith("max_")
            if name not in known:
                self._problems.add(f"http limit {name!r} is unknown; there are {', '.join(known)}")
            elif not isinstance(value, int if whole else (int, float)) or not value > 0:
                kind = "a whole number" if whole else "a number of seconds"
                self._problems.add(f"http limit {name} must be {kind} above 0, not {value!r}")
            else:
                setattr(self._limits, name, value)
        return self

    def trust_proxies(self, *networks: str) -> Self:
        """Believe ``X-Forwarded-For`` and ``X-Forwarded-Proto`` from these IPs or networks."""
        for network in networks:
            try:
                self._proxies.append(ipaddress.ip_network(str(network).strip(), strict=False))
            except ValueError:
                self._problems.add(
                    f"trusted proxy {network!r} is no IP address or network, such as '10.0.0.0/8'"
                )
        return self

    def access_log(self, enabled: bool = True) -> Self:
        """Log one line for each request to ``zlink.http.access``, at INFO."""
        self._access_log = enabled
        return self

    def use(self, middleware: object) -> Self:
        """Add middleware: a class, built for each request, or an object that requests share.

        Its ``before`` and ``after`` take the ``HttpContext`` and any services. Both run on the
        loop, so a plain ``def`` must not block.
        """
        self._middleware.append(middleware)
        return self

    def map_get(self, path: str, handler: Callable[..., Any]) -> Self:
        """It answers HEAD too."""
        return self._map(RouteSpec("GET", path, handler))

    def map_post(self, path: str, handler: Callable[..., Any]) -> Self:
        return self._map(RouteSpec("POST", path, handler))

    def map_put(self, path: str, handler: Callable[..., Any]) -> Self:
        return self._map(RouteSpec("PUT", path, handler))

    def map_patch(self, path: str, handler: Callable[..., Any]) -> Self:
        return self._map(RouteSpec("PATCH", path, handler))

    def map_delete(self, path: str, handler: Callable[..., Any]) -> Self:
        return self._map(RouteSpec("DELETE", path, handler))

    def map_health(self, path: str) -> Self:
        """The health report, with 503 if any check is unhealthy."""
        return self._map_builtin(path, builtin.health_handler("status"))

    def map_readiness(self, path: str) -> Self:
        """The health report, with 503 if the host should get no traffic."""
        return self._map_builtin(path, builtin.health_handler("readiness"))

    def map_liveness(self, path: str) -> Self:
        """The health report, with 503 if the host should be restarted."""
        return self._map_builtin(path, builtin.health_handler("liveness"))

    def map_metrics(self, path: str) -> Self:
        """Prometheus text. Needs the ``prometheus`` extra."""
        self._generated.append(("map_metrics", builtin.metrics_routes(path)))
        return self

    def map_openapi(
        self,
        path: str = "/openapi.json",
        *,
        docs: str | None = "/docs",
        title: str = "API",
        version: str = "1.0.0",
    ) -> Self:
        """The OpenAPI 3.1 document of the routes, and at ``docs`` a page for trying them."""
        self._generated.append(("map_openapi", builtin.openapi_routes(path, docs, title, version)))
        return self

    def map_connector(self, path: str = "/zlink.js") -> Self:
        """The stream connector for browsers."""
        self._generated.append(("map_connector", builtin.connector_routes(path)))
        return self

    def map_cluster_page(
        self, path: str = "/cluster", *, guard: Callable[..., Any] | None = None
    ) -> Self:
        """A live, read-only view of the cluster.

        Off loopback it needs a ``guard``: a handler that returns ``True`` to let a request in.
        """
        self._cluster_pages.append((path, guard))
        return self

    def map_content(self, path: str, body: bytes | str, content_type: str) -> Self:
        """Serve a fixed page or script, with an ``ETag``."""
        return self._map_builtin(path, builtin.content_handler(body, content_type))

    def map_stream(self, path: str, node_name: str) -> Self:
        """Hand WebSocket handshakes on ``path`` to a stream node, after the middleware."""
        return self._map(RouteSpec("GET", path, builtin.stream, True, node_name))

    def _map_builtin(self, path: str, handler: Callable[..., Any]) -> Self:
        """Add a GET route that OpenAPI leaves out. Packages may do so during ``_install``."""
        return self._map(RouteSpec("GET", path, handler, builtin=True))

    def _map(self, spec: RouteSpec) -> Self:
        self._routes.append(spec)
        return self

    def _route_specs(self, host: Host, compiled: Sequence[HttpRoute]) -> Iterator[RouteSpec]:
        """Generated routes come last, when ``compiled`` has all the others."""
        yield from self._routes
        for name, generate in self._generated:
            handlers = {}
            with self._problems.collect(name):
                handlers = generate(host, compiled)
            for path, handler in handlers.items():
                yield RouteSpec("GET", path, handler, builtin=True)

    def _listeners(self) -> Iterator[tuple[Endpoint, TlsOptions]]:
        if self._tls and not any(endpoint.secure for endpoint in self._endpoints):
            self._problems.add("http has a certificate but no TLS listener; listen on https://")
        last = next(reversed(self._tls.values()), TlsOptions())
        for index, endpoint in enumerate(self._endpoints):
            yield endpoint, next((tls for seen, tls in self._tls.items() if seen > index), last)
