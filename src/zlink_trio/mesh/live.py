"""The settings that can change while the host runs: weights and manual peers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from zlink_trio.contracts import ConfigurationError, NotConfigured, NotFound
from zlink_trio.mesh.node import MeshNode
from zlink_trio.mesh.settings import checked_weight, peer_endpoint

T = TypeVar("T")
Given = TypeVar("Given")


class PeerConnections:
    """The endpoints that one node dials by hand. A bad endpoint is a ``ValueError``."""

    def __init__(self, node: MeshNode) -> None:
        self._dialers = node.dialers

    @property
    def endpoints(self) -> tuple[str, ...]:
        return tuple(map(str, self._dialers.manual))

    def connect(self, endpoint: str, *, node_id: str | None = None) -> None:
        """Keep ``endpoint`` linked. With ``node_id``, any other node there is refused."""
        self._dialers.connect(_argument(peer_endpoint, endpoint), node_id)

    def disconnect(self, endpoint: str) -> None:
        """Stop dialling ``endpoint``, and end its link unless the store lists that node too."""
        self._dialers.disconnect(_argument(peer_endpoint, endpoint))


class ChannelRuntimeOptions:
    """Changes take effect at once, and reach peers over their links."""

    def __init__(
        self,
        meshes: Mapping[str, MeshNode],
        servers: Mapping[str, MeshNode],
        dialling: Mapping[str, MeshNode],
    ) -> None:
        self._meshes = meshes
        self._servers = servers
        self._dialling = dialling

    def weight(self, channel: str) -> int:
        return self._server(channel).weights[channel]

    def set_weight(self, channel: str, weight: int) -> None:
        """Set this host's share of a channel's calls. At 0 it gets none, but keeps its links."""
        self._server(channel).set_weight(channel, _argument(checked_weight, weight))

    def mesh_peers(self, mesh: str) -> PeerConnections:
        if mesh not in self._meshes:
            raise NotFound(f"this host has not joined a mesh {mesh!r}")
        return PeerConnections(self._meshes[mesh])

    def channel_peers(self, channel: str) -> PeerConnections:
        """The servers of a ClientServer client, or the publishers of a fanout subscriber."""
        if channel not in self._dialling:
            raise NotConfigured(f"this host is no ClientServer client or subscriber of {channel!r}")
        return PeerConnections(self._dialling[channel])

    def _server(self, channel: str) -> MeshNode:
        if channel not in self._servers:
            raise NotConfigured(f"this host does not serve a channel {channel!r}")
        return self._servers[channel]


def _argument(check: Callable[[Given], T], given: Given) -> T:
    try:
        return check(given)
    except ConfigurationError as error:
        raise ValueError(str(error)) from None
