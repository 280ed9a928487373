"""The part of ``Options`` that declares meshes, channels and their handlers."""

from __future__ import annotations

from zlink_trio.hosting.host import Host
from zlink_trio.locations.options import LocationOptions
from zlink_trio.mesh.assembly import Assembly
from zlink_trio.mesh.builders import ClientServerBuilder, FanoutBuilder, RouteMeshBuilder
from zlink_trio.mesh.context import MetadataPolicy
from zlink_trio.mesh.handlers import HandlerOptions
from zlink_trio.mesh.intake import Intake
from zlink_trio.mesh.node import MeshNode
from zlink_trio.mesh.settings import MessagingOptions, checked_name


class MeshOptions(LocationOptions):
    _nodes: dict[str, MeshNode]

    def __init__(self) -> None:
        super().__init__()
        self._messaging = MessagingOptions()
        self._handler_options = HandlerOptions(self._problems)
        self._metadata_policy = MetadataPolicy()
        self._mesh_builders: dict[str, RouteMeshBuilder] = {}
        self._client_server_builders: list[tuple[str, ClientServerBuilder]] = []
        self._fanout_builders: list[tuple[str, FanoutBuilder]] = []

    def messaging(self) -> MessagingOptions:
        """The timeouts, limits and listener defaults of every mesh and channel."""
        return self._messaging

    def handlers(self) -> HandlerOptions:
        return self._handler_options

    def metadata(self) -> MetadataPolicy:
        return self._metadata_policy

    def add_route_mesh(self, name: str) -> RouteMeshBuilder:
        """Join a mesh, whose nodes link with each other and share those links among channels."""
        with self._problems.collect("add_route_mesh"):
            checked_name("a mesh's name", name)
        if name in self._mesh_builders:
            self._problems.add(f"mesh {name!r} is added twice; keep the first call's builder")
        builder = self._mesh_builders[name] = self._new_mesh_builder(name)
        return builder

    def add_client_server_channel(self, name: str) -> ClientServerBuilder:
        """Declare a channel whose clients link with its servers, and never with each other."""
        builder = ClientServerBuilder(f"channel {name!r}", self._problems)
        self._client_server_builders.append((name, builder))
        return builder

    def add_fanout_channel(self, name: str) -> FanoutBuilder:
        """Declare a channel on which each event goes to every subscriber that keeps up."""
        builder = FanoutBuilder(f"channel {name!r}", self._problems)
        self._fanout_builders.append((name, builder))
        return builder

    def _new_mesh_builder(self, name: str) -> RouteMeshBuilder:
        return RouteMeshBuilder(name, self._problems)

    def _request_timeout(self, mesh_name: str) -> float:
        return self._mesh_builders[mesh_name]._request_timeout or self._messaging.request_timeout

    @property
    def _send_timeout(self) -> float:
        return self._messaging.send_timeout

    def _install(self, host: Host) -> None:
        super()._install(host)
        settings = self._messaging._validated(host.problems)
        handlers = self._handler_options
        intake = Intake(host, handlers, self.worker().max_threads)
        assembly = Assembly(host, self._locations, settings, handlers, self.metadata(), intake)
        for mesh in self._mesh_builders.values():
            assembly.add_mesh(mesh)
        for name, channel in self._client_server_builders:
            assembly.add_client_server(name, channel)
        for name, fanout in self._fanout_builders:
            assembly.add_fanout(name, fanout)
        assembly.finish()
        self._nodes = assembly.meshes
