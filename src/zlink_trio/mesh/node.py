"""A node: one socket, and the links that run over it.

A mesh member, either side of a ClientServer channel and either side of a fanout channel are all
nodes. They differ in their role, which says whom they link with.
"""

from __future__ import annotations

import contextlib
import enum
import logging
from collections.abc import Callable
from typing import Any

import attrs
import trio

from zlink_trio.contracts import FrameworkError
from zlink_trio.hosting.host import Host
from zlink_trio.locations.runtime import Locations
from zlink_trio.mesh import wire
from zlink_trio.mesh.complaints import Complaints
from zlink_trio.mesh.dialers import Dialers
from zlink_trio.mesh.link import Ending, Link
from zlink_trio.mesh.meters import dropped
from zlink_trio.mesh.peer import Inbound, Peer
from zlink_trio.mesh.settings import Listener, MessagingOptions
from zlink_trio.mesh.transport import Connection, Socket, SocketSettings, Transport
from zlink_trio.mesh.waiter import Waiter
from zlink_trio.mesh.wakeup import Wakeup

log = logging.getLogger("zlink.mesh")

_GOODBYE_SECONDS = 1.0


class Role(enum.StrEnum):
    MESH = "mesh"
    SERVER = "server"
    CLIENT = "client"
    PUBLISHER = "publisher"
    SUBSCRIBER = "subscriber"


_PARTNERS = {
    Role.MESH: Role.MESH,
    Role.SERVER: Role.CLIENT,
    Role.CLIENT: Role.SERVER,
    Role.PUBLISHER: Role.SUBSCRIBER,
    Role.SUBSCRIBER: Role.PUBLISHER,
}


@attrs.frozen
class NodePlan:
    role: Role
    name: str
    node_id: str
    listener: Listener | None
    secret: str | None = attrs.field(repr=False)
    discovers: bool

    @property
    def partner(self) -> Role:
        return _PARTNERS[self.role]


class MeshNode:
    """``peers`` has the ready links by node id: draining ones too, and never the node itself."""

    socket: Socket

    def __init__(
        self,
        plan: NodePlan,
        host: Host,
        locations: Locations,
        transport: Transport,
        settings: MessagingOptions,
    ) -> None:
        self.plan = plan
        self.name = plan.name
        self.node_id = plan.node_id
        self.label = f"{plan.role} {plan.name!r}"
        self.endpoint = ""
        self.host_id = host.id
        self.alarms = host.alarms
        self.settings = settings
        self.max_message_bytes = settings.max_message_bytes
        self.peers: dict[str, Peer] = {}
        self.receivers: dict[int, Callable[[Inbound], None]] = {}
        self.weights: dict[str, int] = {}
        self.called_channels: set[str] = set()
        self.dialers = Dialers(self, locations)
        self._telemetry = host.telemetry
        self._locations = locations
        self._store_id = ""
        self._transport = transport
        self._facts: dict[str, Any] = {}
        self._links: dict[Connection, Link] = {}
        self._watchers: list[Callable[[Peer], None]] = []
        self._self_watchers: list[Callable[[], None]] = []
        self._unflushed: list[Link] = []
        self._flush_due = Wakeup()
        self._opened = trio.Event()
        self.complaints = Complaints(self.label, host.alarms.now)
        self._loop = _Loop(self)
        self.local = self._loop.link.become_ready(self._hello())
        """This node as its own peer. A local call takes the path that a remote one takes."""

    def announce(self, key: str, value: Any) -> None:
        """Set ``facts[key]`` at every peer, present and future, in order with what is posted."""
        record = wire.dump_fact(key, value)
        self._facts.update(wire.load_facts(record))
        for link in (*self._links.values(), self._loop.link):
            link.write(wire.FACTS, 0, 0.0, record, b"")
        self._loop.link.flush()

    def watch_peers(self, callback: Callable[[Peer], None]) -> None:
        """Call back when a peer becomes ready, changes its facts, drains or is lost."""
        self._watchers.append(callback)

    def watch_self(self, callback: Callable[[], None]) -> None:
        """Call back when this node's own facts change, and when it stops."""
        self._self_watchers.append(callback)

    def serve(self, op: int, receiver: Callable[[Inbound], None]) -> None:
        """Hand ``receiver`` each message of ``op``, in arrival order. It must not block."""
        self.receivers[op] = receiver

    def channel_peers(self, channel: str) -> list[Peer]:
        """The ready servers of ``channel`` whose weight is above 0, draining ones included."""
        return [peer for peer in self.peers.values() if peer.weights.get(channel, 0) > 0]

    def serves(self, channel: str) -> bool:
        return self.weights.get(channel, 0) > 0

    def joined(self, channel: str) -> bool:
        return channel in self.weights or channel in self.called_channels

    def set_weight(self, channel: str, weight: int) -> None:
        self.weights[channel] = weight
        self.announce("channels", self.weights)

    async def wait_for_discovered(self, deadline: float) -> None:
        """Wait until each node that the store lists now is linked, or has failed a dial.

        The same goes for manual peers.
        """
        with trio.move_on_at(deadline):
            await self._opened.wait()
            await self.dialers.catch_up()

    async def wait_for_peers_to_read(self, deadline: float) -> None:
        """Wait until every peer has read what was sent, and we what it had sent by then."""
        waiters = []
        for peer in list(self.peers.values()):
            waiters.append(Waiter(self.alarms, deadline))
            peer.link.ping(waiters[-1])
        for waiter in waiters:
            with contextlib.suppress(FrameworkError):
                await waiter.wait()

    def open(self) -> None:
        """Begin to link. Until now, a peer's hello has waited unread."""
        self._opened.set()
        self._store_id = self._locations.store_id
        self._locations.lease.watch(self._follow_store)

    def _follow_store(self) -> None:
        if self._store_id != self._locations.store_id:  # The store was wiped.
            self._store_id = self._locations.store_id
            self.announce("store_id", self._store_id)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        plan, listener = self.plan, self.plan.listener
        limit = wire.largest_batch(self.max_message_bytes)
        bind = listener.bind if listener else None
        settings = SocketSettings(self.label, bind, plan.secret, limit, self.settings.peer_timeout)
        async with self._transport.open(settings) as self.socket, trio.open_nursery() as nursery:
            if listener is not None:
                port = listener.advertise.port or self.socket.port
                self.endpoint = str(attrs.evolve(listener.advertise, port=port))
                self.local.endpoint = self.endpoint
                log.info("%s listens on %s as %r", self.label, self.endpoint, self.node_id)
            # Reading outlives our cancellation, to hear the answers to our goodbyes.
            reading = trio.CancelScope(shield=True)
            nursery.start_soon(self._read, reading)
            nursery.start_soon(self._flush)
            try:
                task_status.started()
                await self._opened.wait()
                nursery.start_soon(self.dialers.run)
                while True:
                    await trio.sleep(self.settings.probe_interval)
                    for link in list(self._links.values()):
                        link.probe()
            finally:
                await self._say_goodbye()
                reading.cancel()

    async def _read(self, scope: trio.CancelScope) -> None:
        with scope:
            await self._opened.wait()
            await self.socket.serve(self)

    async def _flush(self) -> None:
        while True:
            await self._flush_due.wait()
            links, self._unflushed = self._unflushed, []
            for link in links:
                link.end_pass()

    async def _say_goodbye(self) -> None:
        """Closing with input unread would reset the connection, and could lose our last output."""
        self._loop.link.end(Ending.STOPPED, "the node has stopped")
        links = list(self._links.values())
        for link in links:
            link.say_goodbye(Ending.STOPPED, "the node has stopped")
        with trio.move_on_after(_GOODBYE_SECONDS, shield=True):
            for link in links:
                if link.peer is not None:
                    await link.ended.wait()
        for link in links:
            link.end(Ending.STOPPED, "the node has stopped")

    # What links, peers, dialers and the socket call.

    def flush_soon(self, link: Link) -> None:
        self._unflushed.append(link)
        self._flush_due.set()

    def link_for(self, connection: Connection, expected_id: str | None = None) -> Link:
        link = self._links.get(connection)
        if link is None:
            link = self._links[connection] = Link(self, connection, expected_id)
            connection.send(self._hello().encode())
            if not self.local.ready:
                link.end(Ending.STOPPED, "the node has stopped")
        return link

    def received(self, connection: Connection, message: bytes) -> None:
        (self._links.get(connection) or self.link_for(connection)).receive(message)

    def closed(self, connection: Connection, reason: str) -> None:
        if connection in self._links:
            self._links[connection].end(Ending.LOST, reason)

    def consider(self, link: Link, hello: wire.Hello) -> None:
        """Judge a peer's hello."""
        holder = self.local if hello.node_id == self.node_id else self.peers.get(hello.node_id)
        if (hello.role, hello.name) != (self.plan.partner, self.name):
            link.end(Ending.REFUSED, f"{self.label} cannot link with {hello.role!r} {hello.name!r}")
        elif link.expected_id not in (None, hello.node_id):
            link.end(Ending.REFUSED, f"expected node {link.expected_id!r}, not {hello.node_id!r}")
        elif holder is not None and holder.host_id != hello.host_id:
            link.end(
                Ending.CONFLICT,
                f"two live nodes have the id {hello.node_id!r}, at {holder.endpoint!r} and "
                f"{hello.endpoint!r}; give each its own",
            )
        elif self.node_id <= hello.node_id and link.ending is None:
            if holder is None:
                link.write(wire.ACCEPT, 0, 0.0, b"", b"")
                self.adopt(link, hello)
            else:
                link.end(Ending.REDUNDANT, "the nodes are linked already")

    def adopt(self, link: Link, hello: wire.Hello) -> None:
        if (stale := self.peers.get(hello.node_id)) is not None:
            stale.link.end(Ending.LOST, "the peer has linked anew")
        peer = self.peers[hello.node_id] = link.become_ready(hello)
        self.peer_changed(peer)

    def peer_lost(self, peer: Peer) -> None:
        if peer is not self.local:
            del self.peers[peer.node_id]
        self.peer_changed(peer)

    def peer_changed(self, peer: Peer) -> None:
        if peer is self.local:
            for callback in self._self_watchers:
                callback()
            return
        for watcher in self._watchers:
            try:
                watcher(peer)
            except Exception:
                log.exception("%s: a watcher of peers failed", self.label)

    def forget(self, link: Link) -> None:
        self._links.pop(link.connection, None)
        if link.ending is Ending.CONFLICT:
            self.complaints.say(link.reason, logging.ERROR)
        elif link.ending is Ending.REFUSED:
            self.complaints.say(f"a link was refused: {link.reason}")
        if link.peer not in (None, self.local):
            self._report_losses(link)

    def _report_losses(self, link: Link) -> None:
        assert link.peer is not None
        lost, doubtful = link.tally.losses()
        if lost or doubtful:
            kind = "publish" if self.plan.role is Role.PUBLISHER else "send"
            for reason, count in ("link_ended", lost), ("unconfirmed", doubtful):
                dropped(self._telemetry, self.name, "link", kind, reason).value += count
            log.warning(
                "%s: one-way messages to %r: %d lost, and %d that may be, because %s",
                *(self.label, link.peer.node_id, lost, doubtful, link.reason),
            )

    def _hello(self) -> wire.Hello:
        return wire.Hello(
            self.plan.role.value,
            self.name,
            self.node_id,
            self.host_id,
            self._locations.store_id,
            self.endpoint,
            self.max_message_bytes,
            self.settings.credit_messages,
            self.settings.credit_bytes,
            self._facts,
        )


class _Loop:
    """A connection from a node to itself."""

    def __init__(self, node: MeshNode) -> None:
        self.link = Link(node, self, None)
        self.link.hello = node._hello()

    def send(self, message: bytes) -> bool:
        if self.link.ending is None:
            self.link.receive(message)
        return True

    def close(self) -> None:
        pass
