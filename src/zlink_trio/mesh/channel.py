"""Which peer a call goes to: one of a channel's servers, or the node with a given id."""

from __future__ import annotations

from collections.abc import Iterator

from zlink_trio.contracts import NotFound, ShuttingDown, Unavailable
from zlink_trio.mesh.calls import Caller
from zlink_trio.mesh.context import MetadataPolicy
from zlink_trio.mesh.intake import Intake
from zlink_trio.mesh.node import MeshNode
from zlink_trio.mesh.peer import Peer
from zlink_trio.mesh.wire import NODE_DIRECT


class Channel(Caller):
    """Chooses among the ready servers, the host's own included, by smooth weighted round robin.

    ``node`` links with the other servers, and ``server`` is the node that serves here, if any.
    """

    def __init__(
        self,
        name: str,
        node: MeshNode,
        server: MeshNode | None,
        intake: Intake,
        policy: MetadataPolicy,
        request_timeout: float,
    ) -> None:
        super().__init__(node, name, intake, policy, request_timeout)
        self.server = server
        self.candidates: list[Peer] = []
        self._scores: dict[Peer, int] = {}
        node.watch_peers(self._peer_changed)
        for own in dict.fromkeys((node, server or node)):
            own.watch_self(self._refresh)

    def servers(self) -> Iterator[Peer]:
        """Every linked server, whether or not it can be chosen."""
        if self.server is not None and self.server.local.ready:
            yield self.server.local
        for peer in self.node.peers.values():
            if self.channel in peer.weights and peer.host_id != self.node.host_id:
                yield peer

    def _peer_changed(self, peer: Peer) -> None:
        self._refresh()
        if peer.ready and peer.draining:
            peer.refuse_waiting(self.channel, ShuttingDown("the server is stopping"))

    def _refresh(self) -> None:
        weighted = [peer for peer in self.servers() if peer.weights.get(self.channel, 0) > 0]
        chosen = [peer for peer in weighted if not peer.draining]
        # While this host drains, its own server still takes the calls that no other can.
        chosen = chosen or [peer for peer in weighted if peer.host_id == self.node.host_id]
        self.candidates = sorted(chosen, key=lambda peer: peer.node_id)
        self._scores = {peer: self._scores.get(peer, 0) for peer in self.candidates}
        self.wake_waiting()

    def _pick(self, target: str, lane: str) -> Peer | None:
        candidates = self.candidates
        if len(candidates) == 1:
            return candidates[0]
        # A server with no room is passed over, unless none has any.
        candidates = [peer for peer in candidates if peer.credit(lane).open] or candidates
        scores, channel = self._scores, self.channel
        best, best_score, total = None, 0, 0
        for peer in candidates:
            weight = peer.weights[channel]
            total += weight
            score = scores[peer] = scores[peer] + weight
            if best is None or score > best_score:
                best, best_score = peer, score
        if best is not None:
            scores[best] -= total
        return best

    async def _wait_for_peer(self, target: str, lane: str, deadline: float) -> Peer:
        deadline = min(deadline, self._now() + self.node.settings.server_wait)
        if peer := await self._wait_until(lambda: self._pick(target, lane), deadline):
            return peer
        servers = list(self.servers())
        reason = "not_ready" if servers or any(self.node.dialers) else "no_member"
        self._telemetry.counter(
            "mesh_node.channel.selection_failures",
            "{failure}",
            mesh_name=self.node.name,
            channel_name=self.channel,
            reason="draining" if any(peer.draining for peer in servers) else reason,
        ).value += 1
        causes = [f"{one.endpoint}: {one.failure}" for one in self.node.dialers if one.failure]
        raise Unavailable(
            "no server is ready", detail="; ".join([f"channel {self.channel!r}", *causes[:3]])
        )

    def _may_reroute(self, peer: Peer) -> bool:
        return peer not in self._scores


class Direct(Caller):
    """Calls a mesh's nodes by id. Weights do not count, and a call never changes its target."""

    def __init__(
        self, node: MeshNode, intake: Intake, policy: MetadataPolicy, request_timeout: float
    ) -> None:
        super().__init__(node, NODE_DIRECT, intake, policy, request_timeout)
        node.watch_peers(self._peer_changed)
        node.watch_self(self.wake_waiting)

    def _peer_changed(self, peer: Peer) -> None:
        self.wake_waiting()
        if peer.ready and "closed" in peer.facts:
            peer.refuse_waiting(NODE_DIRECT, ShuttingDown("the node is stopping"))

    def _pick(self, target: str, lane: str) -> Peer | None:
        node = self.node
        if target == node.node_id:
            return node.local if node.local.ready else None
        peer = node.peers.get(target)
        if peer is not None and "closed" in peer.facts:
            raise ShuttingDown("the node is stopping", detail=f"node {target!r}")
        return peer

    async def _wait_for_peer(self, target: str, lane: str, deadline: float) -> Peer:
        node = self.node
        self._check_running()
        deadline = min(deadline, self._now() + node.settings.send_timeout)
        await node.wait_for_discovered(deadline)
        detail = f"node {target!r} of {node.label}"
        if target not in node.peers and all(one.node_id != target for one in node.dialers):
            raise NotFound("no such node", detail=detail)
        if peer := await self._wait_until(lambda: self._pick(target, lane), deadline):
            return peer
        raise Unavailable("the node cannot be reached", detail=detail)

    def _may_reroute(self, peer: Peer) -> bool:
        return not peer.ready
