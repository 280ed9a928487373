"""``options.add_stream_node()``: records a node's listeners and its session class."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Self, final

from zlink_trio.contracts import ConfigurationError
from zlink_trio.hosting.problems import Problems
from zlink_trio.hosting.signatures import name_of
from zlink_trio.net.endpoints import Endpoint, parse_endpoint
from zlink_trio.net.tls import FilePath, TlsOptions
from zlink_trio.streams.session import Session
from zlink_trio.streams.settings import Settings
from zlink_trio.streams.upgrade import Origins


@final
class StreamNodeBuilder:
    """Mistakes are reported together when the host starts."""

    def __init__(
        self, name: str, settings: Settings, origins: Iterable[str], problems: Problems
    ) -> None:
        self._name = name
        self._where = f"stream node {name!r}"
        self._problems = problems
        self._listened = False
        self._endpoints: list[Endpoint] = []
        self._tls: TlsOptions | None = None
        self._session: type[Session] | None = None
        self._session_given = False
        self._origins = Origins(())
        with problems.collect(self._where):
            self._origins = Origins(origins)
        self._settings = settings.checked(lambda fault: problems.add(f"{self._where}: {fault}"))

    def listen(self, endpoint: str) -> Self:
        """Add a ``tcp://``, ``tls://``, ``ws://`` or ``wss://`` listener.

        A WebSocket listener takes any path, unless its endpoint has one. Port 0 takes a free port,
        which ``StreamRuntime`` then tells.
        """
        self._listened = True
        with self._problems.collect(self._where):
            parsed = parse_endpoint(endpoint, ("tcp", "tls", "ws", "wss"))
            if "?" in parsed.path or (parsed.path and parsed.scheme in ("tcp", "tls")):
                raise ConfigurationError(
                    f"endpoint {endpoint!r} cannot have a query, nor a path without WebSocket"
                )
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
        """Give the ``tls`` and ``wss`` listeners a certificate: its files, or a function."""
        self._tls = self._tls or TlsOptions()
        self._tls._apply(configure, certificate_file, private_key_file, password)
        return self

    def session(self, cls: type[Session]) -> Self:
        """Serve each connection with a new ``cls``."""
        if self._session_given:
            self._problems.add(
                f"{self._where} takes one session class; give {name_of(cls)} a node of its own"
            )
        elif isinstance(cls, type) and issubclass(cls, Session):
            self._session = cls
        else:
            self._problems.add(
                f"{self._where}: session() takes a subclass of zl.Session, not {name_of(cls)}"
            )
        self._session_given = True
        return self

    def _check(self, *, mapped: bool) -> None:
        if not self._session_given:
            self._problems.add(f"{self._where} has no session class; call .session(MySession)")
        if not (self._listened or mapped):
            self._problems.add(
                f"{self._where} has no endpoint; call .listen(url), or "
                f"options.http().map_stream(path, {self._name!r})"
            )
        if self._tls is not None and not any(endpoint.secure for endpoint in self._endpoints):
            self._problems.add(
                f"{self._where} has a certificate but no TLS listener; listen on tls:// or wss://"
            )
