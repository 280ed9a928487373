"""One host of a test cluster."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, Unpack, final

import trio

from zlink_trio.app import App
from zlink_trio.codecs import Codecs
from zlink_trio.connector import Connector, ConnectorOptions, open_connector
from zlink_trio.contracts import InvalidOperation, NotConfigured
from zlink_trio.hosting import FrameworkRuntime, ShutdownResult
from zlink_trio.http.runtime import HttpRuntime
from zlink_trio.locations.store import LocationStore
from zlink_trio.mesh.transport import Transport
from zlink_trio.net.endpoints import Endpoint, parse_endpoint
from zlink_trio.net.network import Network
from zlink_trio.net.pump import Pump
from zlink_trio.streams.runtime import StreamRuntime
from zlink_trio.testing.http import Http, trusting_context
from zlink_trio.testing.network import MemoryNetwork
from zlink_trio.testing.store import FaultyStore
from zlink_trio.testing.transport import Fabric, MemoryTransport

T = TypeVar("T")

_SCHEMES = ("http", "https", "tcp", "tls", "ws", "wss")


@final
class Node:
    """``app`` is its real ``zl.App``; ``http`` calls it; ``store`` is its way to the store."""

    def __init__(
        self, name: str, fabric: Fabric, store: LocationStore, nursery: trio.Nursery
    ) -> None:
        self.name = name
        self.app = App()
        self.store = FaultyStore(store, nursery)
        self.http = Http(self._http_target)
        self._nursery = nursery
        self._network = MemoryNetwork()
        self._transport = MemoryTransport(fabric)
        self._pump = Pump(self._network)
        self._life = trio.CancelScope()
        self._ended = trio.Event()
        self._options = self.app.advanced().zlink()
        self._options._store_override = self.store
        self._options.services().replace(Network, self._network).replace(Transport, self._transport)

    def __repr__(self) -> str:
        return f"<Node {self.name}>"

    @property
    def alive(self) -> bool:
        """Whether it has started, and has neither crashed nor begun to stop."""
        stopping = self.app._lifecycle.stop_requested.is_set() or self._life.cancel_called
        return self.app._host is not None and not stopping

    def get(self, service: Callable[..., T]) -> T:
        """One of its services, such as ``zl.SpotClient``."""
        return self.app.get(service)

    async def connect(
        self, stream: str | None = None, *, path: str = "", **options: Unpack[ConnectorOptions]
    ) -> Connector:
        """Connect the real connector to a stream node, until it or the cluster is closed.

        With ``path`` it goes through that ``map_stream`` route, query and all. Unless ``options``
        say so, it does not reconnect.
        """
        return await self._connect(self._network, stream, path, options)

    async def stop(self, *, relocate: bool = True, timeout: float | None = None) -> ShutdownResult:
        """Stop gracefully, as at a deploy."""
        result = await self.get(FrameworkRuntime).shutdown(relocate=relocate, timeout=timeout)
        await self._ended.wait()
        return result

    async def crash(self, *, silent: bool = False) -> None:
        """End it as ``kill -9`` would: nothing more reaches its peers, clients or the store.

        They see its connections reset. With ``silent``, as after a power cut, they see nothing.
        """
        self.store._crashed = True
        self._transport.crash(silent=silent)
        self._network.crash(silent=silent)
        self._life.cancel()
        await self._ended.wait()

    async def _run(self, task_status: trio.TaskStatus[None]) -> None:
        try:
            with self._life:
                async with self.app.running():
                    task_status.started()
                    await self.app._lifecycle.stopped.wait()
        finally:
            self._ended.set()

    def _has(self, service: type) -> bool:
        return service in self.app._running_host().container

    def _http_target(self) -> tuple[Pump, Endpoint, Codecs]:
        url = self.get(HttpRuntime).url
        return self._pump, parse_endpoint(url, _SCHEMES), self._options.codecs()

    def _stream_url(self, stream: str | None, path: str) -> str:
        runtime = self.get(StreamRuntime)
        if not path and (urls := runtime.urls(stream)):
            return urls[0]
        mapped = {route.stream_node: route.path for route in self._options.http()._routes}
        path = path or mapped[stream or runtime.names[0]]
        if "{" in path:
            raise InvalidOperation(f"{path} has a placeholder; pass path= with it filled in")
        if not self._has(HttpRuntime):
            raise NotConfigured("path= needs a map_stream route")
        return "ws" + self.get(HttpRuntime).url.removeprefix("http") + path

    async def _connect(
        self, network: MemoryNetwork, stream: str | None, path: str, options: ConnectorOptions
    ) -> Connector:
        url = self._stream_url(stream, path)
        settings: dict[str, Any] = {"reconnect": False, "codecs": self._options.codecs()}
        if parse_endpoint(url, _SCHEMES).secure and "ca_file" not in options:
            settings["ssl_context"] = trusting_context()

        async def hold(task_status: trio.TaskStatus[Connector]) -> None:
            async with open_connector(url, **{**settings, **options, "network": network}) as client:
                task_status.started(client)
                await trio.sleep_forever()

        connector: Connector = await self._nursery.start(hold)
        return connector
