"""What all of a host's channel handlers share: the runner, the filters, and the drain."""

from __future__ import annotations

import trio

from zlink_trio.hosting.handlers import Handler
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.lifecycle import HostState
from zlink_trio.mesh.filters import compile_filter
from zlink_trio.mesh.handlers import HandlerOptions
from zlink_trio.mesh.node import MeshNode
from zlink_trio.mesh.runner import Runner
from zlink_trio.mesh.wakeup import Wakeup

_LAST_SHARE = 0.9  # Of the time to stop, by which peers must have read our last messages.
_LEAVING = (HostState.RELOCATING, HostState.RELOCATED, HostState.DRAINING)


class Intake:
    """Peers stop choosing this host as soon as it begins to leave, but it serves until drained."""

    def __init__(self, host: Host, handlers: HandlerOptions, max_threads: int) -> None:
        self.host = host
        self.nodes: list[MeshNode] = []
        self.runner = Runner(host.alarms.now)
        self.filters: list[Handler] = []
        self.unknown = handlers._unknown
        # Plain-def handlers wait here, under credit, where the worker queue would refuse them.
        self.threads = trio.Semaphore(max(1, max_threads))
        self.open = True
        self.unfinished = 0
        self.active_bytes = 0
        self.finished = Wakeup()
        self._handlers = handlers
        self._leaving = False
        host.prepare(self._compile_filters)
        host.lifecycle.watch(self._tell_peers)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        await self.runner.run(task_status, self._announce_closed)

    async def drain(self) -> None:
        """Refuse new work only once all that peers had sent is in, so that none of it is lost.

        A peer is waited for as long as its link lasts and there is time.
        """
        lifecycle = self.host.lifecycle
        self._announce_closed()
        await self._wait_for_peers_to_read((trio.current_time() + lifecycle.deadline) / 2)
        self.open = False
        await self._finish_work()
        if any(peer.link.tally.unconfirmed for node in self.nodes for peer in node.peers.values()):
            await self._wait_for_peers_to_read(lifecycle.time_at(_LAST_SHARE))
            await self._finish_work()

    def add_gauges(self) -> None:
        def queued() -> int:
            return sum(job.size for job in self.runner.queue)

        def waiting() -> int:
            peers = (peer for node in self.nodes for peer in (node.local, *node.peers.values()))
            return sum(peer.waiting for peer in peers)

        gauge = self.host.telemetry.gauge
        gauge("host.inbound.pending_payload", "By", queued, state="queued")
        gauge("host.inbound.pending_payload", "By", lambda: self.active_bytes, state="active")
        gauge("host.completion.pending_sends", "{request}", waiting)

    def _announce_closed(self) -> None:
        """A host that is cancelled never drains, and its links may last for seconds more."""
        self._tell_peers(HostState.DRAINING)
        for node in self.nodes:
            if "closed" not in node.local.facts:
                node.announce("closed", True)

    async def _wait_for_peers_to_read(self, deadline: float) -> None:
        async with trio.open_nursery() as nursery:
            for node in self.nodes:
                nursery.start_soon(node.wait_for_peers_to_read, deadline)
        self._take_local_sends()

    async def _finish_work(self) -> None:
        while self.unfinished:
            await self.finished.wait()
            self._take_local_sends()

    def _take_local_sends(self) -> None:
        for node in self.nodes:
            node.local.link.flush()

    def _compile_filters(self) -> None:
        for target in self._handlers._filters:
            with self.host.problems.collect():
                self.filters.append(compile_filter(self.host, target))

    def _tell_peers(self, state: HostState) -> None:
        if state in (*_LEAVING, HostState.SERVING) and self._leaving != (state in _LEAVING):
            self._leaving = not self._leaving
            for node in self.nodes:
                node.announce("draining", self._leaving)
