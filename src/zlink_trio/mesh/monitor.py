"""Watches the nodes of one topology, for its snapshots, health check, log events and gauges."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from datetime import datetime
from types import MappingProxyType
from typing import Any, TypeVar

from zlink_trio.hosting.health import HealthStatus
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.lifecycle import HostState
from zlink_trio.hosting.observers import StatusFeed
from zlink_trio.locations.runtime import Locations
from zlink_trio.mesh.channel import Channel
from zlink_trio.mesh.link import Ending
from zlink_trio.mesh.node import MeshNode, Role
from zlink_trio.mesh.peer import Peer
from zlink_trio.mesh.status import (
    ChannelStatus,
    PeerState,
    PeerStatus,
    TopologyReason,
    TopologyState,
)

Status = TypeVar("Status")

_BY_HOST_STATE = {
    HostState.PREPARING: (TopologyState.STARTING, TopologyReason.RUNTIME_NOT_READY),
    HostState.RELOCATING: (TopologyState.STOPPING, TopologyReason.DRAINING),
    HostState.RELOCATED: (TopologyState.STOPPING, TopologyReason.DRAINING),
    HostState.DRAINING: (TopologyState.STOPPING, TopologyReason.DRAINING),
    HostState.STOPPED: (TopologyState.STOPPED, None),
    HostState.ERROR: (TopologyState.FAILED, TopologyReason.INTERNAL_FAILURE),
}
_PEER_EVENTS = {
    Role.MESH: "mesh_node.peer_changed",
    Role.CLIENT: "client_server.server_changed",
    Role.SUBSCRIBER: "fanout.publisher_changed",
}


class Monitor:
    """``family`` is "mesh_node", "client_server" or "fanout"."""

    def __init__(
        self,
        host: Host,
        locations: Locations,
        family: str,
        nodes: Sequence[MeshNode],
        channels: Sequence[Channel],
    ) -> None:
        self._host = host
        self._locations = locations
        self._family = family
        self._name = nodes[0].name
        self._nodes = nodes
        self._channels = channels
        self._feeds: list[StatusFeed[Any]] = []
        self._state = TopologyState.STARTING
        self._peer_states: dict[Peer, PeerState] = {}
        self._ready_servers = dict.fromkeys(channels, 0)
        for node in nodes:
            node.watch_peers(functools.partial(self._peer_changed, node))
            node.watch_self(self._changed)
            node.dialers.on_change.append(self._changed)
            self._add_gauges(node)
        for channel in channels:
            host.telemetry.gauge(
                "mesh_node.channels.ready_members",
                "{member}",
                functools.partial(self._ready_servers.__getitem__, channel),
                mesh_name=self._name,
                channel_name=channel.channel,
            )
        host.lifecycle.watch(lambda state: self._changed())
        host.health._add_built_in(f"{family}:{self._name}", self._health)

    def feed(
        self, kind: str, source: str, build: Callable[..., Status], details: Callable[[], Any]
    ) -> StatusFeed[Status]:
        """A feed of ``build(the common fields, *details())``."""

        def snapshot(sequence: int, observed_at: datetime) -> Status:
            endpoint = max(node.endpoint for node in self._nodes)
            return build(self._name, sequence, observed_at, *self._judge(), endpoint, *details())

        feed = self._host.telemetry.feed(kind, source, snapshot)
        self._feeds.append(feed)
        return feed

    def _judge(self) -> tuple[TopologyState, TopologyReason | None]:
        if (state := self._host.lifecycle.state) in _BY_HOST_STATE:
            return _BY_HOST_STATE[state]
        if self._locations.shared and not self._locations.available:
            return TopologyState.DEGRADED, TopologyReason.LOCATION_UNAVAILABLE
        if any(one.node_id not in node.peers for node in self._nodes for one in node.dialers):
            return TopologyState.DEGRADED, TopologyReason.NO_READY_PEER
        if any(not channel.candidates for channel in self._channels):
            return TopologyState.DEGRADED, TopologyReason.NO_READY_TARGET
        return TopologyState.READY, None

    def _health(self) -> tuple[HealthStatus, str]:
        state, reason = self._judge()
        if state is TopologyState.DEGRADED:
            return HealthStatus.DEGRADED, str(reason)
        return HealthStatus.HEALTHY, ""

    def _peer_changed(self, node: MeshNode, peer: Peer) -> None:
        state = _state_of(peer)
        if self._peer_states.get(peer) is not state and node.plan.role in _PEER_EVENTS:
            lost = not peer.ready and peer.link.ending is not Ending.STOPPED
            self._host.telemetry.event(
                _PEER_EVENTS[node.plan.role],
                logging.WARNING if lost else logging.INFO,
                name=self._name,
                peer=peer.node_id,
                endpoint=peer.endpoint,
                state=state,
                reason=peer.link.reason or None,
            )
        self._peer_states[peer] = state
        if not peer.ready:
            del self._peer_states[peer]
        self._changed()

    def _changed(self) -> None:
        event = self._host.telemetry.event
        for channel, before in self._ready_servers.items():
            if (count := len(channel.candidates)) != before:
                self._ready_servers[channel] = count
                if self._family == "mesh_node":
                    fields = {"name": self._name, "channel": channel.channel}
                    event("mesh_node.channel_changed", logging.INFO, **fields, ready_servers=count)
        state, reason = self._judge()
        if state is not self._state:
            self._state = state
            event(f"{self._family}.state_changed", name=self._name, state=state, reason=reason)
        for feed in self._feeds:
            feed.changed(final=state in (TopologyState.STOPPED, TopologyState.FAILED))

    def _add_gauges(self, node: MeshNode) -> None:
        if node.plan.role not in _PEER_EVENTS:
            return

        def count(states: Sequence[PeerState]) -> int:
            return sum(peer.state in states for peer in peer_statuses(node))

        source = "manual"
        if node.plan.discovers:
            source = "manual_and_redis" if node.dialers.manual else "redis"
        for name, states in (
            ("configured", tuple(PeerState)),
            ("connected", (PeerState.READY, PeerState.DRAINING)),
            ("ready", (PeerState.READY,)),
        ):
            self._host.telemetry.gauge(
                f"mesh_node.peers.{name}",
                "{peer}",
                functools.partial(count, states),
                mesh_name=self._name,
                source=source,
            )


def peer_statuses(node: MeshNode | None) -> tuple[PeerStatus, ...]:
    if node is None:
        return ()
    found = {
        peer.node_id: PeerStatus(
            peer.node_id, peer.endpoint, _state_of(peer), MappingProxyType(peer.weights)
        )
        for peer in node.peers.values()
    }
    for dialer in node.dialers:
        state = PeerState.NOT_CONNECTED if dialer.tried.is_set() else PeerState.CONNECTING
        status = PeerStatus(dialer.node_id, str(dialer.endpoint), state, reason=dialer.failure)
        found.setdefault(dialer.node_id or status.endpoint, status)
    return tuple(found[key] for key in sorted(found))


def channel_status(channel: Channel) -> ChannelStatus:
    weight = None if channel.server is None else channel.server.weights[channel.channel]
    return ChannelStatus(channel.channel, weight, len(channel.candidates))


def _state_of(peer: Peer) -> PeerState:
    if not peer.ready:
        return PeerState.NOT_CONNECTED
    return PeerState.DRAINING if peer.draining else PeerState.READY
