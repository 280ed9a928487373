"""Snapshots of meshes and channels, and the services that give them."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from datetime import datetime
from typing import Generic, TypeVar

import attrs

from zlink_trio.contracts import NotFound
from zlink_trio.hosting.observers import Observer, StatusFeed

Status = TypeVar("Status")


class TopologyState(enum.StrEnum):
    STARTING = "starting"
    READY = "ready"
    DEGRADED = "degraded"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FAILED = "failed"


class TopologyReason(enum.StrEnum):
    RUNTIME_NOT_READY = "runtime_not_ready"
    NO_READY_PEER = "no_ready_peer"
    NO_READY_TARGET = "no_ready_target"
    LOCATION_UNAVAILABLE = "location_unavailable"
    DRAINING = "draining"
    INTERNAL_FAILURE = "internal_failure"


class PeerState(enum.StrEnum):
    CONNECTING = "connecting"
    READY = "ready"
    DRAINING = "draining"
    NOT_CONNECTED = "not_connected"


@attrs.frozen
class PeerStatus:
    """``node_id`` is ``None`` for an endpoint that has never answered; ``reason`` says why."""

    node_id: str | None
    endpoint: str
    state: PeerState
    weights: Mapping[str, int] = attrs.field(factory=dict, hash=False)
    reason: str = ""


@attrs.frozen
class ChannelStatus:
    """``weight`` is this host's own, or ``None`` if it only calls."""

    name: str
    weight: int | None
    ready_servers: int


@attrs.frozen
class TopologyStatus:
    """``endpoint`` is what peers should dial, with the real port. It is empty with no listener."""

    name: str
    sequence: int
    observed_at: datetime
    state: TopologyState
    reason: TopologyReason | None
    endpoint: str


@attrs.frozen
class MeshStatus(TopologyStatus):
    node_id: str
    peers: tuple[PeerStatus, ...]
    channels: Mapping[str, ChannelStatus] = attrs.field(hash=False)


@attrs.frozen
class ClientServerStatus(TopologyStatus):
    """``servers`` are the other hosts; ``ready_servers`` counts this host's own server too."""

    weight: int | None
    ready_servers: int
    servers: tuple[PeerStatus, ...]
    clients: int


@attrs.frozen
class FanoutStatus(TopologyStatus):
    """``missed`` counts events lost to this subscriber, and ``dropped`` by this publisher."""

    publishers: tuple[PeerStatus, ...]
    subscribers: int
    missed: int
    dropped: int


class _Runtime(Generic[Status]):
    def __init__(self, feeds: Mapping[str, StatusFeed[Status]]) -> None:
        self._feeds = feeds

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._feeds)

    def status(self, name: str) -> Status:
        return self._feed(name).snapshot()

    def observe(self, name: str) -> Observer[Status]:
        """The present status, then each change. A slow observer gets the newest, and a count."""
        return self._feed(name).observe()

    def _feed(self, name: str) -> StatusFeed[Status]:
        if name not in self._feeds:
            raise NotFound(f"{type(self).__name__} has no {name!r}, only {sorted(self._feeds)}")
        return self._feeds[name]


class RouteMeshRuntime(_Runtime[MeshStatus]):
    """The status of each mesh that this host has joined."""

    __zlink_needs__ = "a mesh: call options.add_route_mesh()"


class ClientServerRuntime(_Runtime[ClientServerStatus]):
    """The status of each ClientServer channel."""

    __zlink_needs__ = "a ClientServer channel: call options.add_client_server_channel()"


class FanoutRuntime(_Runtime[FanoutStatus]):
    """The status of each fanout channel."""

    __zlink_needs__ = "a fanout channel: call options.add_fanout_channel()"
