"""The streams' part of ``Options``."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from zlink_trio.hosting.host import Host
from zlink_trio.hosting.tree import Stage
from zlink_trio.http.options import HttpOptions
from zlink_trio.objects.options import ObjectOptions
from zlink_trio.streams.builder import StreamNodeBuilder
from zlink_trio.streams.node import StreamNode
from zlink_trio.streams.outbox import deliver
from zlink_trio.streams.runtime import StreamRuntime
from zlink_trio.streams.settings import Settings
from zlink_trio.wire import MAX_PAYLOAD_BYTES


class StreamOptions(HttpOptions, ObjectOptions):
    def __init__(self) -> None:
        super().__init__()
        self._stream_nodes: list[StreamNodeBuilder] = []

    def add_stream_node(
        self,
        name: str,
        *,
        origins: Iterable[str] = (),
        bind_timeout: float | None = None,
        heartbeat_interval: float = 1.0,
        heartbeat_timeout: float | None = 5.0,
        handshake_timeout: float = 10.0,
        max_payload_bytes: int = MAX_PAYLOAD_BYTES,
        max_unsent_bytes: int = 1024 * 1024,
        max_outstanding: int = 64,
        max_connections: int = 10_000,
        max_buffered_bytes: int = 256 * 1024 * 1024,
    ) -> StreamNodeBuilder:
        """Add a node that clients connect to. Times are in seconds.

        Args:
            origins: Sites, besides the server's own host name, whose pages may connect.
            bind_timeout: Closes a session that has bound no actor by then.
            heartbeat_interval: How often a client is pinged, unless it pings by itself.
            heartbeat_timeout: Closes a session that has sent nothing for this long.
            handshake_timeout: For the TLS handshake, and again for the WebSocket's.
            max_payload_bytes: Of a packet either way, compressed or not.
            max_unsent_bytes: Closes a session that is further behind.
            max_outstanding: Relayed packets that are not yet handled. Reading pauses there.
            max_connections: Over all listeners and ``map_stream`` routes of the node.
            max_buffered_bytes: Of all clients together, for each of: unsent output, unread input
                and relayed packets. The slowest clients are closed, or relaying slows down.
        """
        if not (isinstance(name, str) and name.strip()):
            self._problems.add(f"a stream node needs a name, not {name!r}")
        elif any(node._name == name for node in self._stream_nodes):
            self._problems.add(f"stream node {name!r} is added twice; rename or remove one")
        settings = Settings(
            bind_timeout,
            heartbeat_interval,
            heartbeat_timeout,
            handshake_timeout,
            max_payload_bytes,
            max_unsent_bytes,
            max_outstanding,
            max_connections,
            max_buffered_bytes,
        )
        self._stream_nodes.append(StreamNodeBuilder(name, settings, origins, self._problems))
        return self._stream_nodes[-1]

    def _install(self, host: Host) -> None:
        super()._install(host)
        if not self._stream_nodes:
            return
        gateway = self._gateway
        if gateway is not None:
            gateway.deliver = deliver
        nodes: dict[str, StreamNode] = {}
        numbers = itertools.count(1)
        for builder in self._stream_nodes:
            name = str(builder._name)
            builder._check(mapped=name in self._mapped_streams())
            if gateway is None and builder._settings.bind_timeout is not None:
                host.problems.add(
                    f"{builder._where} has a bind_timeout, but no session can bind without a "
                    "mesh; call options.add_route_mesh()"
                )
            node = nodes[name] = StreamNode(host, builder, gateway, numbers, self._http._proxies)
            self._add_upgrade(name, node.upgrade)
            host.prepare(node.prepare)
            host.tree.add(Stage.EDGE, builder._where, node)
            host.health._add_built_in(f"stream:{name}", node.health)
        host.provide(StreamRuntime, StreamRuntime(nodes))
