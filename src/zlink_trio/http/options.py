"""HTTP's part of ``Options``."""

from __future__ import annotations

from zlink_trio.hosting.host import Host
from zlink_trio.hosting.options import HostOptions
from zlink_trio.hosting.tree import Stage
from zlink_trio.http.builder import HttpBuilder
from zlink_trio.http.routes import Upgrade
from zlink_trio.http.server import HttpServer


class HttpOptions(HostOptions):
    def __init__(self) -> None:
        super().__init__()
        self._http = HttpBuilder(self._problems)
        self._upgrades: dict[str, Upgrade] = {}

    def http(self) -> HttpBuilder:
        """The host's one HTTP server. Every call gives the same builder."""
        return self._http

    def _mapped_streams(self) -> set[str]:
        """The stream nodes that ``map_stream`` names."""
        return {spec.stream_node for spec in self._http._routes if spec.stream_node is not None}

    def _add_upgrade(self, node_name: str, upgrade: Upgrade) -> None:
        self._upgrades[node_name] = upgrade

    def _install(self, host: Host) -> None:
        super()._install(host)
        http = self._http
        if not (http._listened or http._routes or http._generated):
            return
        if not http._listened:
            host.problems.add("http has routes but no listener; call options.http().listen(url)")
        server = HttpServer(host, http, self._upgrades)
        host.prepare(server.prepare)
        host.tree.add(Stage.EDGE, "http", server)
        host.health._add_built_in("http", server.health)
