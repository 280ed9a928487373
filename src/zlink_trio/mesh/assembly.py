"""Builds a host's nodes, channels and services from what its builders recorded."""

from __future__ import annotations

import functools
from types import MappingProxyType
from typing import Any

import trio

from zlink_trio.hosting.host import Host
from zlink_trio.hosting.observers import StatusFeed
from zlink_trio.hosting.tree import Stage
from zlink_trio.locations.runtime import Locations
from zlink_trio.mesh.builders import (
    ChannelServerBuilder,
    ClientServerBuilder,
    FanoutBuilder,
    NodeSpec,
    RouteMeshBuilder,
    _Handles,
)
from zlink_trio.mesh.channel import Channel, Direct
from zlink_trio.mesh.clients import ChannelClient, FanoutClient, RouteClient
from zlink_trio.mesh.context import MetadataPolicy
from zlink_trio.mesh.dispatch import Dispatcher
from zlink_trio.mesh.fanout import Gaps, Publisher
from zlink_trio.mesh.handlers import HandlerOptions
from zlink_trio.mesh.intake import Intake
from zlink_trio.mesh.live import ChannelRuntimeOptions
from zlink_trio.mesh.monitor import Monitor, channel_status, peer_statuses
from zlink_trio.mesh.node import MeshNode, NodePlan, Role
from zlink_trio.mesh.settings import MessagingOptions, checked_name, plan_listener
from zlink_trio.mesh.status import (
    ClientServerRuntime,
    ClientServerStatus,
    FanoutRuntime,
    FanoutStatus,
    MeshStatus,
    RouteMeshRuntime,
)
from zlink_trio.mesh.table import HandlerTable
from zlink_trio.mesh.transport import Transport
from zlink_trio.mesh.wire import NODE_DIRECT


class Assembly:
    """It is also the hosted service that announces the nodes, once their handlers are ready."""

    def __init__(
        self,
        host: Host,
        locations: Locations,
        settings: MessagingOptions,
        handlers: HandlerOptions,
        policy: MetadataPolicy,
        intake: Intake,
    ) -> None:
        self.meshes: dict[str, MeshNode] = {}
        self._host = host
        self._locations = locations
        self._settings = settings
        self._handlers = handlers
        self._policy = policy
        self._intake = intake
        self._owners: dict[str, str] = {}
        self._channels: dict[str, Channel] = {}
        self._direct: dict[str, Direct] = {}
        self._publishers: dict[str, Publisher] = {}
        self._servers: dict[str, MeshNode] = {}
        self._dialling: dict[str, MeshNode] = {}
        self._feeds: dict[Any, dict[str, StatusFeed[Any]]] = {}

    def add_mesh(self, builder: RouteMeshBuilder) -> None:
        name = builder.name
        node = self.meshes[name] = self._node(Role.MESH, name, builder._spec)
        timeout = builder._request_timeout or self._settings.request_timeout
        dispatcher = Dispatcher(node, self._intake)
        self._serve(dispatcher, NODE_DIRECT, builder)
        self._direct[name] = Direct(node, self._intake, self._policy, timeout)
        channels = []
        for channel, roles in builder._channels.items():
            self._claim(channel, node.label)
            if not roles._done:
                self._host.problems.add(f"channel {channel!r} needs a role: server() or client()")
            node.called_channels.add(channel)
            channels.append(self._channel(channel, node, dispatcher, roles._server, timeout))

        def details() -> tuple[Any, ...]:
            statuses = {one.channel: channel_status(one) for one in channels}
            return node.node_id, peer_statuses(node), MappingProxyType(statuses)

        monitor = Monitor(self._host, self._locations, "mesh_node", [node], channels)
        feed = monitor.feed("mesh", name, MeshStatus, details)
        self._feeds.setdefault(RouteMeshRuntime, {})[name] = feed
        for one in channels:
            role = Role.CLIENT if one.server is None else Role.SERVER
            monitor.feed("socket", f"{one.channel}.{role}", MeshStatus, details)

    def add_client_server(self, name: str, builder: ClientServerBuilder) -> None:
        self._claim(name, "ClientServer")
        server = client = dispatcher = None
        timeout = self._settings.request_timeout
        if builder._server is not None:
            server = self._node(Role.SERVER, name, builder._server._spec)
            dispatcher = Dispatcher(server, self._intake)
        if builder._client is not None:
            client = self._dialling[name] = self._node(Role.CLIENT, name, builder._client._spec)
            timeout = builder._client._request_timeout or timeout
        nodes = [node for node in (client, server) if node is not None]
        if not nodes:
            self._host.problems.add(f"channel {name!r} needs a role: server() or client()")
            return
        channel = self._channel(name, nodes[0], dispatcher, builder._server, timeout)

        def details() -> tuple[Any, ...]:
            own = channel_status(channel)
            clients = len(server.peers) if server else 0
            return own.weight, own.ready_servers, peer_statuses(client), clients

        monitor = Monitor(self._host, self._locations, "client_server", nodes, [channel])
        for node in nodes:
            feed = monitor.feed("socket", f"{name}.{node.plan.role}", ClientServerStatus, details)
            self._feeds.setdefault(ClientServerRuntime, {})[name] = feed

    def add_fanout(self, name: str, builder: FanoutBuilder) -> None:
        self._claim(name, "fanout")
        publisher = subscriber = gaps = None
        if builder._publisher is not None:
            node = self._node(Role.PUBLISHER, name, builder._publisher)
            publisher = self._publishers[name] = Publisher(node, self._intake, self._policy)
        if builder._subscriber is not None:
            subscriber = self._subscriber(name, builder, builder._subscriber, publisher)
            gaps = Gaps(subscriber)
        elif builder._groups or builder._handlers:
            self._host.problems.add(f"channel {name!r} has handlers; call enable_subscriber()")
        nodes = [node for node in (subscriber, publisher.node if publisher else None) if node]
        if not nodes:
            self._host.problems.add(
                f"channel {name!r} needs a role: enable_publisher() or enable_subscriber()"
            )
            return

        def details() -> tuple[Any, ...]:
            subscribers = len(publisher.node.peers) if publisher else 0
            missed, dropped = gaps.missed if gaps else 0, publisher.dropped if publisher else 0
            return peer_statuses(subscriber), subscribers, missed, dropped

        monitor = Monitor(self._host, self._locations, "fanout", nodes, [])
        for node in nodes:
            feed = monitor.feed("socket", f"{name}.{node.plan.role}", FanoutStatus, details)
            self._feeds.setdefault(FanoutRuntime, {})[name] = feed

    def finish(self) -> None:
        host = self._host
        host.provide(MetadataPolicy, self._policy)
        host.provide(ChannelClient, ChannelClient(self._channels))
        host.provide(RouteClient, RouteClient(self._direct))
        host.provide(FanoutClient, FanoutClient(self._publishers))
        live = ChannelRuntimeOptions(self.meshes, self._servers, self._dialling)
        host.provide(ChannelRuntimeOptions, live)
        for runtime, feeds in self._feeds.items():
            host.provide(runtime, runtime(feeds))
        if self._intake.nodes:
            self._intake.add_gauges()
            host.tree.add(Stage.CHANNELS, "channel handlers", self._intake)
            host.tree.add(Stage.ANNOUNCE, "announcement to peers", self)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        for node in self._intake.nodes:
            await node.dialers.register()
        for node in self._intake.nodes:
            node.open()
        task_status.started()

    @functools.cached_property
    def _transport(self) -> Transport:
        from zlink_trio.mesh.zeromq import ZmqTransport  # A host with no node never loads zmq.

        return self._host.provide(Transport, ZmqTransport())

    def _node(self, role: Role, name: str, spec: NodeSpec, *, discovers: bool = True) -> MeshNode:
        host, settings = self._host, self._settings
        where = f"{role} {name!r}"
        secret = settings.secret if spec.secret is None else spec.secret
        if secret is not None and not (isinstance(secret, str) and secret.strip()):
            host.problems.add(f"{where}: secret= must be text, and not blank")
            secret = "?"
        listener = None
        if spec.listen is not None:
            protected = secret is not None or spec.insecure or settings.insecure
            with host.problems.collect(where):
                listener = plan_listener(spec.listen, spec.advertise, settings, protected=protected)
        discovers &= self._locations.shared and role not in (Role.SERVER, Role.PUBLISHER)
        # A secret read from a file ends in a newline on one machine and not on the next.
        plan = NodePlan(role, name, spec.node_id, listener, secret and secret.strip(), discovers)
        node = MeshNode(plan, host, self._locations, self._transport, settings)
        for endpoint, node_id in spec.peers.items():
            node.dialers.connect(endpoint, node_id)
        self._intake.nodes.append(node)
        host.tree.add(Stage.MESH, where, node)
        return node

    def _channel(
        self,
        name: str,
        node: MeshNode,
        dispatcher: Dispatcher | None,
        role: ChannelServerBuilder | None,
        timeout: float,
    ) -> Channel:
        server = dispatcher.node if dispatcher and role else None
        channel = Channel(name, node, server, self._intake, self._policy, timeout)
        self._channels[name] = channel
        if dispatcher and role:
            self._serve(dispatcher, name, role)
            self._servers[name] = dispatcher.node
            dispatcher.node.set_weight(name, role._weight)
            # A mesh channel's server may be there only for the subscriptions of its Spots.
            if dispatcher.node.plan.role is Role.SERVER:
                self._require_handlers(name, role)
        return channel

    def _subscriber(
        self, name: str, builder: FanoutBuilder, spec: NodeSpec, publisher: Publisher | None
    ) -> MeshNode:
        node = self._node(Role.SUBSCRIBER, name, spec, discovers=not spec.peers)
        self._dialling[name] = node
        self._serve(Dispatcher(node, self._intake), name, builder)
        self._require_handlers(name, builder)
        if builder._topics is not None:
            node.announce("topics", builder._topics)
        if publisher is not None and not spec.peers:
            publisher.track(node.local)
        return node

    def _serve(self, dispatcher: Dispatcher, channel: str, builder: _Handles) -> None:
        events = dispatcher.node.plan.role is Role.SUBSCRIBER
        table = dispatcher.tables[channel] = HandlerTable(events=events)
        declared = list(builder._handlers)
        for group in builder._groups:
            with self._host.problems.collect(builder._where):
                declared += self._handlers._members(group)
        self._host.prepare(lambda: table.compile(self._host, builder._where, declared))

    def _require_handlers(self, name: str, builder: _Handles) -> None:
        if not (builder._groups or builder._handlers):
            self._host.problems.add(
                f"channel {name!r} has no handler; call add_handler() or add_handler_group()"
            )

    def _claim(self, channel: str, owner: str) -> None:
        with self._host.problems.collect(owner):
            checked_name("a channel's name", channel)
        if channel in self._owners:
            self._host.problems.add(
                f"channel {channel!r} is declared in {self._owners[channel]} and in {owner}; "
                "callers give only the name, so rename one"
            )
        self._owners[channel] = owner
