"""The endpoints that a node keeps dialling: those it was given, and those that the store lists.

A node dials whomever it knows of and has no link with, whatever their ids. So a newcomer links at
once, before the others have polled the store; the handshake settles it when both sides dial.
"""

from __future__ import annotations

import contextlib
import logging
import random
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import trio

from zlink_trio.contracts import ConfigurationError, FrameworkError
from zlink_trio.locations.layout import Descriptor
from zlink_trio.locations.runtime import Locations
from zlink_trio.mesh.link import Ending, Link
from zlink_trio.mesh.settings import peer_endpoint
from zlink_trio.mesh.transport import OwnAddress
from zlink_trio.net.endpoints import Endpoint

if TYPE_CHECKING:
    from zlink_trio.mesh.node import MeshNode

_FIRST_RETRY = 0.02
_LONGEST_RETRY = 0.5
_SELF_RETRY = 30.0  # An address that led back to this node may yet come to mean another.


class Dialer:
    """Keeps one endpoint linked."""

    def __init__(self, node: MeshNode, endpoint: Endpoint, expected_id: str | None) -> None:
        self.endpoint = endpoint
        self.expected_id = expected_id
        self.node_id = expected_id  # Or who last answered there.
        self.failure = ""
        self.tried = trio.Event()
        self.scope = trio.CancelScope()
        self._node = node

    @property
    def is_self(self) -> bool:
        return self.node_id == self._node.node_id and not self.failure

    async def run(self) -> None:
        node, delay = self._node, _FIRST_RETRY
        with self.scope:
            while True:
                if self.node_id not in node.peers:
                    await self._dial()
                self.tried.set()
                node.dialers.changed()
                if self.node_id in node.peers:
                    self.failure = ""
                    linked_at = trio.current_time()
                    await node.peers[self.node_id].link.ended.wait()
                    if trio.current_time() > linked_at + _LONGEST_RETRY:
                        delay = _FIRST_RETRY
                await trio.sleep(_SELF_RETRY if self.is_self else delay * random.uniform(0.5, 1))
                delay = min(delay * 2, _LONGEST_RETRY)
        self.tried.set()

    async def _dial(self) -> None:
        node = self._node
        try:
            link = node.link_for(await node.socket.dial(self.endpoint), self.expected_id)
        except OwnAddress:
            self.node_id, self.failure = node.node_id, ""
            return
        except OSError as error:
            self._failed(error.strerror or str(error))
            return
        try:
            await link.settled.wait()
        finally:
            if not link.settled.is_set():
                link.end(Ending.STOPPED, "the link is no longer wanted")
        self._note(link)

    def _note(self, link: Link) -> None:
        if link.hello is not None and link.ending in (None, Ending.REDUNDANT):
            self.node_id, self.failure = link.hello.node_id, ""
        elif link.ending is Ending.LOST:
            self._failed(link.reason)
        else:
            self.failure = link.reason

    def _failed(self, reason: str) -> None:
        # One failure is usual: the peer is still starting, or has just stopped.
        if self.failure:
            self._node.complain(logging.WARNING, f"cannot link with {self.endpoint}: {reason}")
        self.failure = reason


class Dialers:
    def __init__(self, node: MeshNode, locations: Locations) -> None:
        self.manual: dict[Endpoint, Dialer] = {}
        self.discovered: dict[tuple[str, Endpoint], Dialer] = {}
        self.on_change: list[Callable[[], None]] = []
        self._node = node
        self._locations = locations
        self._nursery: trio.Nursery | None = None

    def __iter__(self) -> Iterator[Dialer]:
        everyone = (*self.manual.values(), *self.discovered.values())
        return (dialer for dialer in everyone if not dialer.is_self)

    def connect(self, endpoint: Endpoint, node_id: str | None) -> None:
        if endpoint in self.manual and self.manual[endpoint].expected_id != node_id:
            self.disconnect(endpoint)
        if endpoint not in self.manual:
            self.manual[endpoint] = self._start(endpoint, node_id)
            self.changed()

    def disconnect(self, endpoint: Endpoint) -> None:
        dialer = self.manual.pop(endpoint, None)
        if dialer is not None:
            dialer.scope.cancel()
            peer = self._node.peers.get(dialer.node_id or "")
            if peer is not None and all(other.node_id != peer.node_id for other in self):
                peer.link.end(Ending.STOPPED, "the link is no longer wanted")
            self.changed()

    def changed(self) -> None:
        for callback in self.on_change:
            callback()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            self._nursery = nursery
            try:
                for dialer in (*self.manual.values(), *self.discovered.values()):
                    nursery.start_soon(dialer.run)
                if self._node.plan.discovers:
                    self._locations.watch(self._node.plan.partner, self._node.name, self._listed)
                await trio.sleep_forever()
            finally:
                self._nursery = None

    async def catch_up(self) -> None:
        """Read the store now, and wait for a first dial to each known endpoint."""
        if self._node.plan.discovers:
            with contextlib.suppress(FrameworkError):
                self._listed(await self._locations.live(self._node.plan.partner, self._node.name))
        for dialer in list(self):
            await dialer.tried.wait()

    async def register(self) -> None:
        """List this node in the store, unless that would mislead the others."""
        node, plan = self._node, self._node.plan
        if plan.listener is None or not self._locations.shared:
            return
        listed = await self._locations.live(plan.role, node.name)
        for other in listed:
            if other.member == node.node_id and other.host_id != node.host_id:
                raise ConfigurationError(
                    f"{node.label}: a live node at {other.data.get('endpoint')!r} has the id "
                    f"{node.node_id!r}; give each its own. If that node crashed, its id is free "
                    f"when its lease ends, within {self._locations.lease.seconds:g} s"
                )
            if plan.listener.advertise.is_loopback and _is_elsewhere(other):
                raise ConfigurationError(
                    f"{node.label} advertises {node.endpoint}, but the store lists a node on the "
                    f"machine {other.data['machine']!r}, which cannot reach that; listen on an "
                    "address that it can, with secret="
                )
        if plan.discovers and plan.partner == plan.role:
            self._listed(listed)
        data = {"endpoint": node.endpoint, "machine": socket.gethostname()}
        self._locations.publish(plan.role, node.name, node.node_id, data)

    def _listed(self, descriptors: Sequence[Descriptor]) -> None:
        """Follow the listing. A link outlives its record: only silence or a goodbye ends it."""
        listed = set(self._reachable(descriptors))
        for key in self.discovered.keys() - listed:
            self.discovered.pop(key).scope.cancel()
        for node_id, endpoint in listed - self.discovered.keys():
            self.discovered[node_id, endpoint] = self._start(endpoint, node_id)
        self.changed()

    def _reachable(self, descriptors: Sequence[Descriptor]) -> Iterator[tuple[str, Endpoint]]:
        node = self._node
        for other in descriptors:
            if other.host_id == node.host_id:
                continue
            try:
                endpoint = peer_endpoint(other.data.get("endpoint", ""))
                if other.member == node.node_id:
                    raise ConfigurationError("it has our id; give each node its own")
                if endpoint.is_loopback and _is_elsewhere(other):
                    raise ConfigurationError(f"it advertises {endpoint} on another machine")
            except ConfigurationError as error:
                node.complain(logging.ERROR, f"cannot link with node {other.member!r}: {error}")
            else:
                yield other.member, endpoint

    def _start(self, endpoint: Endpoint, node_id: str | None) -> Dialer:
        dialer = Dialer(self._node, endpoint, node_id)
        if self._nursery is not None:
            self._nursery.start_soon(dialer.run)
        return dialer


def _is_elsewhere(descriptor: Descriptor) -> bool:
    here = socket.gethostname()
    return bool(descriptor.data.get("machine", here) != here)
