"""Fanout's publishing side. It never waits: a subscriber that has no credit misses the event."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from typing import Any

from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from zlink_trio.contracts.origin import current_origin
from zlink_trio.mesh import wire
from zlink_trio.mesh.calls import Sender
from zlink_trio.mesh.context import MetadataPolicy
from zlink_trio.mesh.intake import Intake
from zlink_trio.mesh.meters import dropped
from zlink_trio.mesh.node import MeshNode
from zlink_trio.mesh.peer import Peer, too_large

_MAX_TOPIC_BYTES = 255


def checked_topic(topic: str) -> str:
    if not (isinstance(topic, str) and 1 <= len(topic.encode()) <= _MAX_TOPIC_BYTES):
        raise ValueError(f"a topic is text of 1 to {_MAX_TOPIC_BYTES} bytes, not {topic!r:.80}")
    return topic


class _Subscriber:
    __slots__ = ("everything", "missed", "names", "peer", "prefixes", "told")

    def __init__(self, peer: Peer) -> None:
        topics = peer.facts.get("topics", ["*"])
        self.peer = peer
        self.everything = "*" in topics
        self.names = frozenset(topics)
        self.prefixes = tuple(topic[:-1] for topic in topics if topic.endswith("*"))
        self.missed = self.told = 0


class Publisher(Sender):
    def __init__(self, node: MeshNode, intake: Intake, policy: MetadataPolicy) -> None:
        super().__init__(node, node.name, intake, policy)
        self._subscribers: dict[Peer, _Subscriber] = {}
        self._dropped = dropped(
            self._telemetry, node.name, "classic_fanout", "publish", "backpressure"
        )
        self.dropped = 0
        node.watch_peers(self.track)

    def track(self, peer: Peer) -> None:
        if not peer.ready or "closed" in peer.facts:
            self._subscribers.pop(peer, None)
        elif peer not in self._subscribers:
            self._subscribers[peer] = _Subscriber(peer)

    async def publish(
        self, event: Any, topic: str | None, metadata: Mapping[str, str] | None
    ) -> None:
        outgoing = self._outgoing.get(type(event)) or self._prepare(type(event))
        body = outgoing.encode(event)
        if len(body) > self.node.max_message_bytes:
            raise too_large(len(body), self.node.max_message_bytes)
        named = "" if topic is None else checked_topic(topic)
        lane, head = outgoing.address(metadata, "", topic=named)
        topic = topic or outgoing.packet
        size = len(head) + len(body)
        if (origin := current_origin.get()) is not None and origin.gated:
            await origin.commit()
        await (checkpoint() if self._must_yield(size) else checkpoint_if_cancelled())
        self._check_running()
        for one in self._subscribers.values():
            if one.everything or topic in one.names or topic.startswith(one.prefixes):
                peer = one.peer
                credit = peer.credit(lane)
                if not credit.open or len(body) > peer.max_message_bytes:
                    one.missed += 1
                    self.dropped += 1
                    self._dropped.value += 1
                    continue
                if one.missed != one.told:
                    one.told = one.missed
                    peer.link.write(wire.FACTS, 0, 0.0, wire.dump_fact("missed", one.missed), b"")
                credit.spend(size)
                peer.link.write(wire.CHANNEL, 0, inf, head, body)


class Gaps:
    """Counts the events that publishers say a subscriber has missed."""

    def __init__(self, node: MeshNode) -> None:
        self._node = node
        self._of_lost_peers = 0
        node.watch_peers(self._peer_changed)

    @property
    def missed(self) -> int:
        peers = (self._node.local, *self._node.peers.values())
        return self._of_lost_peers + sum(map(_missed, peers))

    def _peer_changed(self, peer: Peer) -> None:
        if not peer.ready:
            self._of_lost_peers += _missed(peer)


def _missed(peer: Peer) -> int:
    count = peer.facts.get("missed")
    return count if isinstance(count, int) else 0
