"""Messaging between hosts: meshes, their channels, ClientServer and fanout."""

from zlink_trio.mesh.builders import (
    ChannelServerBuilder,
    ClientBuilder,
    ClientServerBuilder,
    FanoutBuilder,
    MeshChannelBuilder,
    RouteMeshBuilder,
    ServerBuilder,
)
from zlink_trio.mesh.clients import ChannelClient, FanoutClient, RouteClient
from zlink_trio.mesh.context import DispatchKind, MessageContext, MetadataPolicy
from zlink_trio.mesh.filters import Next
from zlink_trio.mesh.handlers import HandlerGroup, HandlerOptions, UnknownPacket, handler_group
from zlink_trio.mesh.live import ChannelRuntimeOptions, PeerConnections
from zlink_trio.mesh.settings import MessagingOptions
from zlink_trio.mesh.status import (
    ChannelStatus,
    ClientServerRuntime,
    ClientServerStatus,
    FanoutRuntime,
    FanoutStatus,
    MeshStatus,
    PeerState,
    PeerStatus,
    RouteMeshRuntime,
    TopologyReason,
    TopologyState,
)

__all__ = [
    "ChannelClient",
    "ChannelRuntimeOptions",
    "ChannelServerBuilder",
    "ChannelStatus",
    "ClientBuilder",
    "ClientServerBuilder",
    "ClientServerRuntime",
    "ClientServerStatus",
    "DispatchKind",
    "FanoutBuilder",
    "FanoutClient",
    "FanoutRuntime",
    "FanoutStatus",
    "HandlerGroup",
    "HandlerOptions",
    "MeshChannelBuilder",
    "MeshStatus",
    "MessageContext",
    "MessagingOptions",
    "MetadataPolicy",
    "Next",
    "PeerConnections",
    "PeerState",
    "PeerStatus",
    "RouteClient",
    "RouteMeshBuilder",
    "RouteMeshRuntime",
    "ServerBuilder",
    "TopologyReason",
    "TopologyState",
    "UnknownPacket",
    "handler_group",
]
