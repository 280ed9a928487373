"""The endpoints that a node keeps dialling: those it was given, and those that the store lists.

A node dials whomever it knows of and has no link with, whatever their ids. So a newcomer links at
once, before the others have polled the store; the handshake settles it when both sides dial.
"""

from __future__ import annotations

import contextlib
import logging
import random
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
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
_USUAL_FAILURES = 4  # The peer may be still starting, or have just stopped.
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
        self.dialling: Link | None = None
        self._node = node
        self._failures = 0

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
                    self.failure, self._failures = "", 0
                    linked_at = trio.current_time()
                    await node.peers[self.node_id].link.ended.wait()
                    node.dialers.link_ended()
                    if trio.current_time() > linked_at + _LONGEST_RETRY:
                        delay = _FIRST_RETRY
                await trio.sleep(_SELF_RETRY if self.is_self else delay * random.uniform(0.5, 1))
                delay = min(delay * 2, _LONGEST_RETRY)
        self.tried.set()
        node.dialers.forget(self)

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
        self.dialling = link
        try:
            await link.settled.wait()
        finally:
            self.dialling = None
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
        self._failures += 1
        if self._failures > _USUAL_FAILURES:
            self._node.complaints.say(f"cannot link with {self.endpoint}: {reason}")
        self.failure = reason


class Dialers:
    def __init__(self, node: MeshNode, locations: Locations) -> None:
        self.manual: dict[Endpoint, Dialer] = {}
        self.discovered: dict[tuple[str, Endpoint], Dialer] = {}
        self.on_change: list[Callable[[], None]] = []
        self._node = node
        self._locations = locations
        self._nursery: trio.Nursery | None = None
        self._listed_as_draining: bool | None = None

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
            # Its link may be ready though it has yet to wake and note who answered.
            hello = dialer.dialling and dialer.dialling.hello
            peer = self._node.peers.get((hello.node_id if hello else dialer.node_id) or "")
            if peer is not None and all(other.node_id != peer.node_id for other in self):
                peer.link.say_goodbye(Ending.STOPPED, "the link is no longer wanted")
            self.changed()

    def link_ended(self) -> None:
        if self._node.plan.discovers:
            self._locations.refresh()  # A peer that stopped has already left the listing.

    def forget(self, dialer: Dialer) -> None:
        if self.discovered.get(key := (dialer.expected_id or "", dialer.endpoint)) is dialer:
            del self.discovered[key]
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
                listed = await self._locations.live(self._node.plan.partner, self._node.name)
                for dialer in self._discover(self._reachable(listed)):
                    # It lapses unless a poll confirms it: the watcher may never see this node.
                    dialer.scope.deadline = trio.current_time() + self._locations.lease.seconds
        for dialer in list(self):
            await dialer.tried.wait()

    async def register(self) -> None:
        """List this node in the store, unless that would mislead the others."""
        node, plan = self._node, self._node.plan
        if plan.listener is None or not self._locations.shared:
            return
        for other in await self._locations.live(plan.role, node.name):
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
        self._publish()
        node.watch_self(self._publish)

    def _publish(self) -> None:
        node = self._node
        if node.local.ready and self._listed_as_draining is not node.local.draining:
            draining = self._listed_as_draining = node.local.draining
            data = {
                "endpoint": node.endpoint,
                "machine": socket.gethostname(),
                "draining": draining,
            }
            self._locations.publish(node.plan.role, node.name, node.node_id, data)

    def _listed(self, descriptors: Sequence[Descriptor]) -> None:
        """Follow the listing. A link outlives its record: only silence or a goodbye ends it."""
        listed = dict.fromkeys(self._reachable(descriptors))
        for key, dialer in list(self.discovered.items()):
            if key in listed and not dialer.scope.cancel_called:
                dialer.scope.deadline = inf
            elif key in listed or dialer.scope.deadline == inf:
                self.discovered.pop(key).scope.cancel()
        self._discover(listed)
        self.changed()

    def _discover(self, listed: Iterable[tuple[str, Endpoint]]) -> list[Dialer]:
        """Start the dialers that are missing, and give them."""
        new = {key: self._start(key[1], key[0]) for key in listed if key not in self.discovered}
        self.discovered.update(new)
        return list(new.values())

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
                node.complaints.say(f"cannot link with {other.member!r}: {error}", logging.ERROR)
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
