"""The nodes that share this host's objects, this one included, and what they say to each other.

The local node is a link like any other, so that each rule is written once for near and far.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, Any, TypeAlias

import orjson
import trio

from zlink_trio.contracts import FrameworkError
from zlink_trio.locations.layout import Descriptor
from zlink_trio.mesh.node import MeshNode
from zlink_trio.mesh.peer import Inbound, Peer
from zlink_trio.mesh.waiter import ReplyTo, Waiter
from zlink_trio.objects import forms
from zlink_trio.objects.letters import NO_ARGS, Letter

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects

FACTS = "objects"
_LETTER = 64
_BARRIER_SECONDS = 1.0
_KEPT_HEADS = 4096
_KEPT_HEAD_BYTES = 256


class Op(enum.IntEnum):
    """What is said to a node rather than to an object. ``docs/object-wire.md`` has the fields."""

    STALE = 65
    PAUSE = 66
    RESUME = 67
    LEAVING = 68
    BARRIER = 69
    PART = 70
    ARRIVE = 71
    UNSEAT = 72
    PUSH = 73
    UNBOUND = 74
    REBOUND = 75
    PUBLISH = 76
    CENSUS = 77


Receiver: TypeAlias = Callable[["Link", Any, bytes, ReplyTo], None]
"""Takes the link, the JSON arguments, the body and where to answer. It must not block."""


class _Nobody:
    def reply(self, head: bytes, body: bytes) -> None: ...
    def fail(self, error: FrameworkError) -> None: ...


NOBODY = _Nobody()


class Link:
    """This node itself. ``open`` says whether letters may be addressed to it."""

    peer: Peer | None = None

    def __init__(self, objects: Objects, mesh: MeshNode, node: str) -> None:
        self.objects = objects
        self.mesh = mesh
        self.node = node
        self.timeout = objects.request_timeouts[mesh.name]
        self.open = True
        self.leaving: trio.Event | None = None  # Set once all its STALE notices are in.
        self.facts: Mapping[str, Any] = {}

    @property
    def alive(self) -> bool:
        return self.peer is None or self.peer.ready

    @property
    def broken(self) -> bool:
        """Whether it was lost without warning, and the other side has written off what it sent."""
        return not self.alive and self.leaving is None

    def receive(self, letter: Letter, stay: str, place: bool = False) -> None:
        """Take a letter that came by this link."""
        letter.sender = self
        cell = self.objects.cells.get(letter.key)
        if cell is not None and cell.stay == stay:
            cell.accept(letter)
        else:
            self.objects.router.missed(letter, stay, place and cell is None)

    deliver = receive
    """Send a letter by this link."""

    def tell(self, op: Op, args: Any, body: bytes = b"") -> None:
        """Say something once. If the link is lost, its loss is dealt with instead."""
        self.objects.links.receivers[op](self, args, body, NOBODY)

    def ask(self, op: Op, args: Any, body: bytes, deadline: float, reply_to: ReplyTo) -> None:
        self.objects.links.receivers[op](self, args, body, reply_to)

    async def call(self, op: Op, args: Any, body: bytes = b"", deadline: float = inf) -> bytes:
        waiter = Waiter(self.objects.alarms, deadline)
        self.ask(op, args, body, deadline, waiter)
        return (await waiter.wait())[1]


class RemoteLink(Link):
    peer: Peer

    def __init__(self, objects: Objects, mesh: MeshNode, peer: Peer) -> None:
        super().__init__(objects, mesh, peer.node_id)
        self.peer = peer
        self.unlisted: Callable[[], None] | None = None  # The decision that is pending.

    def deliver(self, letter: Letter, stay: str, place: bool = False) -> None:
        head = orjson.dumps(
            (
                letter.verb,
                letter.key,
                letter.name,
                letter.content_type,
                letter.activate,
                letter.args or None,
                stay,
                place,
            )
        )
        try:
            if letter.reply_to is None:
                self.peer.post(_LETTER, head, letter.payload)
            else:
                self.peer.ask(_LETTER, head, letter.payload, letter.deadline, letter.reply_to)
        except FrameworkError as error:
            letter.fail(error)

    def tell(self, op: Op, args: Any, body: bytes = b"") -> None:
        if self.peer.ready:
            self.peer.post(op, orjson.dumps(args), body)

    def ask(self, op: Op, args: Any, body: bytes, deadline: float, reply_to: ReplyTo) -> None:
        try:
            self.peer.ask(op, orjson.dumps(args), body, deadline, reply_to)
        except FrameworkError as error:
            reply_to.fail(error)


class Links:
    """``changed`` is set, and replaced, whenever a link comes, goes or announces something."""

    def __init__(self, objects: Objects, meshes: Mapping[str, MeshNode]) -> None:
        self._objects = objects
        self.local = {name: Link(objects, mesh, mesh.node_id) for name, mesh in meshes.items()}
        self.receivers: dict[Op, Receiver] = {}
        self.on_loss: list[Callable[[Link], None]] = []
        self.changed = trio.Event()
        self._heads: dict[bytes, list[Any]] = {}
        self._remote: dict[Peer, RemoteLink] = {}
        for mesh in meshes.values():
            mesh.watch_peers(functools.partial(self._peer_changed, mesh))
            if objects.locations.shared:
                listed = functools.partial(self._listing_changed, mesh, set())
                objects.locations.watch(mesh.plan.role, mesh.name, listed)
            mesh.serve(_LETTER, self._letter_came)
            for op in Op:
                mesh.serve(op, functools.partial(self._op_came, op))
        self.receivers[Op.BARRIER] = lambda link, args, body, reply_to: reply_to.reply(b"", b"")

    def remote(self) -> list[RemoteLink]:
        """The peers that use the same store."""
        store_id = self._objects.locations.store_id
        return [link for peer, link in self._remote.items() if peer.store_id == store_id]

    def __iter__(self) -> Iterator[Link]:
        return iter((*self.local.values(), *self.remote()))

    def find(self, mesh: str, node: str | None) -> Link | None:
        local = self.local.get(mesh)
        if local is None or local.node == node:
            return local
        peer = local.mesh.peers.get(node or "")
        return None if peer is None else self._remote.get(peer)

    def of(self, peer: Peer) -> Link:
        return self._remote[peer]

    def note_change(self) -> None:
        self.changed.set()
        self.changed = trio.Event()

    async def wait_for_discovered(self, deadline: float) -> None:
        for link in self.local.values():
            await link.mesh.wait_for_discovered(deadline)

    async def barrier(self, links: Iterable[Link]) -> None:
        """Wait for one round trip on each link."""
        deadline = self._objects.alarms.now() + _BARRIER_SECONDS
        waiters = []
        for link in links:
            waiters.append(Waiter(self._objects.alarms, deadline))
            link.ask(Op.BARRIER, None, b"", deadline, waiters[-1])
        for waiter in waiters:
            with contextlib.suppress(FrameworkError):
                await waiter.wait()

    def _peer_changed(self, mesh: MeshNode, peer: Peer) -> None:
        if peer.ready:
            if peer not in self._remote:
                self._remote[peer] = RemoteLink(self._objects, mesh, peer)
            if forms.FACTS(facts := peer.facts.get(FACTS)):
                self._remote[peer].facts = facts or {}
            elif facts is not None:
                peer.link.doom("its facts about objects have the wrong shape")
        elif (link := self._remote.pop(peer, None)) is not None:
            link.open = False
            if link.leaving is not None:
                link.leaving.set()
            for react in self.on_loss:
                react(link)
        self.note_change()

    def _listing_changed(
        self, mesh: MeshNode, hosts: set[str], listing: Sequence[Descriptor]
    ) -> None:
        now = {descriptor.host_id for descriptor in listing}
        for peer, link in self._remote.items():
            if link.mesh is mesh and link.leaving is None:
                if peer.host_id in now:
                    link.open, link.unlisted = True, None
                elif peer.host_id in hosts:
                    self._doubt(link)
        hosts.clear()
        hosts.update(now)
        self.note_change()

    def _doubt(self, link: RemoteLink) -> None:
        """A peer that has lost only the store stays linked, but frozen: stop addressing it.

        After an outage that we shared, it has half a lease to come back and keep its objects.
        """
        objects = self._objects
        lease = objects.locations.lease
        term = lease.term if lease.held and objects.locations.available else None

        def decide() -> None:
            if link.unlisted is not decide or not link.open:
                return
            if term == lease.term and lease.held and objects.locations.available:
                link.open = False
                objects.gateway.owner_lost(link)
            else:
                self._doubt(link)

        link.unlisted = decide
        objects.later(lease.seconds / 2, decide)

    def _letter_came(self, message: Inbound) -> None:
        head = message.head
        fields = self._heads.get(head) or self._read_head(head)
        verb, key, name, content_type, activate, args, stay, place = fields
        letter = Letter(
            verb,
            key,
            name,
            content_type,
            message.body,
            activate,
            args or NO_ARGS,
            message if message.is_request else None,
            message.deadline,
        )
        self._remote[message.peer].receive(letter, stay, place)

    def _read_head(self, head: bytes) -> list[Any]:
        """A busy object gets the same few heads again and again, so the short ones are kept."""
        fields = forms.read_letter(head)
        if len(head) <= _KEPT_HEAD_BYTES:
            if len(self._heads) >= _KEPT_HEADS:
                self._heads.clear()
            self._heads[head] = fields
        return fields

    def _op_came(self, op: Op, message: Inbound) -> None:
        link = self._remote[message.peer]
        args = forms.read(message.head, forms.OPS.get(op.name))
        self.receivers[op](link, args, message.body, message)
