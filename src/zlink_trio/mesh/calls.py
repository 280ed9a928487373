"""The calling side of channels: one request or send, from its encoding to its answer."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

import trio
from trio.lowlevel import ParkingLot, checkpoint, checkpoint_if_cancelled

from zlink_trio.contracts import DeadlineExceeded, ShuttingDown, Unavailable
from zlink_trio.contracts.origin import current_origin
from zlink_trio.mesh.context import MetadataPolicy
from zlink_trio.mesh.intake import Intake
from zlink_trio.mesh.meters import RequestMeters
from zlink_trio.mesh.node import MeshNode, Role
from zlink_trio.mesh.outgoing import Outgoing
from zlink_trio.mesh.peer import Peer, too_large
from zlink_trio.mesh.waiter import Waiter, call_deadline
from zlink_trio.mesh.wire import CHANNEL

# A one-way call that need not wait yields only this often, so that a loop of them fills batches.
_SENDS_PER_PASS = 64
_BYTES_PER_SEND = 4096


class Sender:
    """What channels, node-direct calls and publishers share."""

    def __init__(self, node: MeshNode, channel: str, intake: Intake, policy: MetadataPolicy):
        self.node = node
        self.channel = channel
        self._host = intake.host
        self._telemetry = intake.host.telemetry
        self._policy = policy
        self._now = node.alarms.now
        self._outgoing: dict[type, Outgoing] = {}
        self._sends_left = _SENDS_PER_PASS

    def _prepare(self, cls: type) -> Outgoing:
        outgoing = Outgoing(self._host.codecs, self._policy, self.channel, cls)
        self._outgoing[cls] = outgoing
        return outgoing

    def _must_yield(self, size: int) -> bool:
        self._sends_left -= 1 + size // _BYTES_PER_SEND
        if self._sends_left > 0:
            return False
        self._sends_left = _SENDS_PER_PASS
        return True

    def _check_running(self) -> None:
        if not self.node.local.ready:
            raise ShuttingDown("the host has stopped")


class Caller(Sender, abc.ABC):
    """Subclasses say which peer a call goes to. ``target`` is theirs to interpret."""

    def __init__(
        self,
        node: MeshNode,
        channel: str,
        intake: Intake,
        policy: MetadataPolicy,
        request_timeout: float,
    ) -> None:
        super().__init__(node, channel, intake, policy)
        self._alarms = node.alarms
        self._request_timeout = request_timeout
        self._changes = ParkingLot()
        self._surface = "channel" if channel else "node"
        self._fields = {
            "mesh": node.name if node.plan.role is Role.MESH else None,
            "channel": channel or None,
        }
        self._meters = RequestMeters(self._telemetry, node.name, self._surface)

    @abc.abstractmethod
    def _pick(self, target: str, lane: str) -> Peer | None:
        """The peer to call, if one is at hand."""

    @abc.abstractmethod
    async def _wait_for_peer(self, target: str, lane: str, deadline: float) -> Peer:
        """The peer to call, or the error that says why there is none."""

    @abc.abstractmethod
    def _may_reroute(self, peer: Peer) -> bool:
        """Whether a call that ``peer`` surely did not run should be offered again."""

    async def request(
        self,
        target: str,
        message: Any,
        reply: Any,
        timeout: float | None,
        metadata: Mapping[str, str] | None,
    ) -> Any:
        outgoing = self._outgoing.get(type(message)) or self._prepare(type(message))
        reader = outgoing.reader(reply)
        body = outgoing.encode(message)
        chain = ""
        if (origin := current_origin.get()) is not None:
            if origin.gated:
                await origin.commit()
            chain = origin.chain()
        now = began = self._now()
        deadline = call_deadline(now, self._request_timeout if timeout is None else timeout)
        telemetry = self._telemetry
        span = failure = None
        if telemetry.tracing:
            span = telemetry.call(self._surface, outgoing.packet, kind="request", **self._fields)
        self._meters.in_flight.value += 1
        try:
            lane, head = outgoing.address(metadata, span.carrier if span else "", chain)
            while True:
                if not now < deadline:
                    await checkpoint()
                    raise DeadlineExceeded("no time was left for the request")
                peer = self._pick(target, lane)
                if peer is None:
                    peer = await self._wait_for_peer(target, lane, deadline)
                    now = self._now()
                if len(body) > peer.max_message_bytes:
                    raise too_large(len(body), peer.max_message_bytes)
                credit, number = peer.credit(lane), 0
                try:
                    if credit.open:
                        waiter = Waiter(self._alarms, deadline)
                        credit.spend(len(head) + len(body))
                        number = peer.write_request(CHANNEL, head, body, deadline - now, waiter)
                    else:
                        waiter, number = await self._queue_request(peer, lane, head, body, deadline)
                    return reader.read(*await waiter.wait())
                except (Unavailable, ShuttingDown) as error:
                    if error.may_have_run or not self._may_reroute(peer):
                        raise
                except BaseException:
                    peer.pending.pop(number, None)
                    raise
                now = self._now()
        except BaseException as error:
            failure = error
            raise
        finally:
            self._meters.in_flight.value -= 1
            if telemetry.metering:
                self._meters.record(self._now() - began, failure)
            if span is not None:
                span.end(failure)
            failure = None  # The traceback holds this frame.

    async def send(
        self, target: str, message: Any, timeout: float | None, metadata: Mapping[str, str] | None
    ) -> None:
        outgoing = self._outgoing.get(type(message)) or self._prepare(type(message))
        body = outgoing.encode(message)
        if (origin := current_origin.get()) is not None and origin.gated:
            await origin.commit()
        await (checkpoint() if self._must_yield(len(body)) else checkpoint_if_cancelled())
        carrier = ""
        if self._telemetry.tracing:
            carrier = self._telemetry.send(
                self._surface, outgoing.packet, kind="send", **self._fields
            )
        lane, head = outgoing.address(metadata, carrier)
        deadline = inf if timeout is None else self._now() + timeout
        while True:
            peer = self._pick(target, lane) or await self._wait_for_peer(target, lane, deadline)
            if len(body) > peer.max_message_bytes:
                raise too_large(len(body), peer.max_message_bytes)
            credit = peer.credit(lane)
            if credit.open:
                credit.spend(len(head) + len(body))
                peer.link.write(CHANNEL, 0, inf, head, body)
                return
            if timeout is None:
                deadline = min(deadline, self._now() + self.node.settings.send_timeout)
            try:
                return await self._queue_send(peer, lane, head, body, deadline)
            except (Unavailable, ShuttingDown):
                if not self._may_reroute(peer):
                    raise

    async def _queue_request(
        self, peer: Peer, lane: str, head: bytes, body: bytes, deadline: float
    ) -> tuple[Waiter, int]:
        credit = peer.credit(lane)
        written: list[tuple[Waiter, int]] = []

        def write() -> None:
            credit.spend(len(head) + len(body))
            waiter = Waiter(self._alarms, deadline)
            seconds = deadline - self._now()
            written.append((waiter, peer.write_request(CHANNEL, head, body, seconds, waiter)))

        await credit.wait(deadline, write)
        return written[0]

    async def _queue_send(
        self, peer: Peer, lane: str, head: bytes, body: bytes, deadline: float
    ) -> None:
        credit = peer.credit(lane)

        def write() -> None:
            credit.spend(len(head) + len(body))
            peer.link.write(CHANNEL, 0, inf, head, body)

        await credit.wait(deadline, write)

    async def _wait_until(self, find: Callable[[], Peer | None], deadline: float) -> Peer | None:
        with trio.move_on_at(deadline):
            while (peer := find()) is None:
                self._check_running()
                await self._changes.park()
            return peer
        return None

    def wake_waiting(self) -> None:
        self._changes.unpark_all()
