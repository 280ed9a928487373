"""The other end of a ready link: what can be sent to it, and what arrives from it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from math import inf
from typing import TYPE_CHECKING, Any, Final

from zlink_trio.contracts import CapacityExceeded, FrameworkError, NotConfigured, Unavailable
from zlink_trio.hosting.handlers import failure_of
from zlink_trio.mesh import wire
from zlink_trio.mesh.credit import OBJECT_LANE, Credit, Debt
from zlink_trio.mesh.waiter import ReplyTo, no_reply_in_time
from zlink_trio.mesh.wire import CHANNEL, ERROR, FIRST_OBJECT_OP, HEAD_ROOM, REPLY, WireError
from zlink_trio.net.alarms import Alarm

if TYPE_CHECKING:
    from zlink_trio.mesh.link import Link

log = logging.getLogger("zlink.mesh")

MAX_OBJECT_BACKLOG: Final = 256 * 1024 * 1024
_ANSWERS = (REPLY, ERROR)


class Peer:
    """One life of one link. Once lost, ``ready`` stays false, and a reconnect makes a new one.

    Everything sent to a peer arrives in the order it was sent.
    """

    def __init__(self, link: Link, hello: wire.Hello) -> None:
        node = link.node
        self.link = link
        self.node_id = hello.node_id
        self.host_id = hello.host_id
        self.endpoint = hello.endpoint
        self.store_id = hello.store_id
        self.facts: Mapping[str, Any] = {}
        self.draining = False
        self.weights: Mapping[str, int] = {}
        self._learn(hello.facts)
        self.ready = True
        self.max_message_bytes = min(hello.max_message_bytes, node.max_message_bytes)
        self.pending: dict[int, ReplyTo] = {}
        self.unanswered = 0
        self._node = node
        self._alarms = node.alarms
        self._now = node.alarms.now
        self._window = hello.credit_messages, hello.credit_bytes
        self._credits: dict[str, Credit] = {}
        self._debts: dict[str, Debt] = {}
        self._object_credit = self.credit(OBJECT_LANE)
        self._object_debt = self.debt(OBJECT_LANE)

    def __repr__(self) -> str:
        return f"<Peer {self.node_id!r}{'' if self.ready else ', lost'}>"

    def post(self, op: int, head: bytes, body: bytes) -> None:
        """Send one-way. Raises ``CapacityExceeded`` over the size cap, ``Unavailable`` if lost."""
        self._charge_objects(head, body)
        self.link.write(op, 0, inf, head, body)

    def ask(self, op: int, head: bytes, body: bytes, deadline: float, reply_to: ReplyTo) -> None:
        """Send a request. Unless this raises, as ``post`` does, ``reply_to`` is answered once."""
        self._charge_objects(head, body)
        if deadline != inf:
            reply_to = _Timed(self, self.link.last_written + 1, deadline, reply_to)
        self.write_request(op, head, body, deadline - self._now(), reply_to)

    @property
    def writable(self) -> bool:
        """Whether the objects' lane has credit. ``post`` and ``ask`` do not insist on it."""
        return self._object_credit.open

    async def wait_writable(self, deadline: float) -> None:
        """Raises ``DeadlineExceeded`` or ``Unavailable``, both not run."""
        if not self.ready:
            raise self.unavailable()
        if not self.writable:
            await self._object_credit.wait(deadline, lambda: None)

    def write_request(
        self, op: int, head: bytes, body: bytes, seconds: float, reply_to: ReplyTo
    ) -> int:
        """Send a request whose size, credit and timeout are the caller's concern. Gives its id."""
        link, pending = self.link, self.pending
        number = link.last_written = link.last_written + 1
        pending[number] = reply_to
        link.write(op, number, seconds, head, body, len(pending) == 1)
        return number

    def credit(self, lane: str) -> Credit:
        credit = self._credits.get(lane)
        if credit is None:
            credit = self._credits[lane] = Credit(self._alarms, *self._window)
        return credit

    @property
    def waiting(self) -> int:
        """How many calls wait for credit."""
        return sum(credit.waiting for credit in self._credits.values())

    def refuse_waiting(self, channel: str, error: FrameworkError) -> None:
        """Fail the calls that wait for credit on ``channel``."""
        for lane, credit in self._credits.items():
            if lane.partition("/")[1:] == ("/", channel):
                credit.fail_waiting(error)

    def debt(self, lane: str) -> Debt:
        debt = self._debts.get(lane)
        if debt is None:
            settings = self._node.settings
            debt = Debt(self.link, lane, settings.credit_messages, settings.credit_bytes)
            self._debts[lane] = debt
        return debt

    def unavailable(self, reason: str = "", *, may_have_run: bool = False) -> Unavailable:
        detail = f"node {self.node_id!r}: {reason or self.link.reason}"
        return Unavailable("the peer cannot be reached", detail=detail, may_have_run=may_have_run)

    def receive(self, op: int, number: int, seconds: float, head: bytes, body: bytes) -> None:
        if op >= CHANNEL:
            deadline = self._now() + seconds if seconds != inf else inf
            inbound = Inbound(self, number, deadline, head, body)
            try:
                if receiver := self._node.receivers.get(op):
                    receiver(inbound)
                else:
                    detail = f"node {self._node.node_id!r}, op {op}"
                    inbound.fail(NotConfigured("the peer takes no such messages", detail=detail))
            except WireError:
                raise
            except Exception as failure:
                inbound.fail(failure_of(failure, log, f"the receiver of op {op}"))
            if op >= FIRST_OBJECT_OP:
                self._object_debt.incur(inbound.size)
                self._object_debt.finish(inbound.size)
        elif op in _ANSWERS:
            error = wire.load_error(head) if op == ERROR else None
            reply_to = self.pending.pop(number, None)
            if reply_to is not None:
                _answer(reply_to, head, body, error)
        elif op == wire.CREDIT:
            lane, messages, size = wire.load(head, str, int, int)
            if lane not in self._credits:
                raise WireError("credit came back for a lane that was never used")
            self._credits[lane].refund(messages, size)
        elif op == wire.PING:
            self.link.write(REPLY, number, 0.0, b"", b"")
        elif op == wire.FACTS:
            self._learn(wire.load_facts(head))
            self._node.peer_changed(self)
        else:
            raise WireError(f"op {op} is unknown")

    def lose(self, reason: str, last_run: int) -> None:
        """Fail all that waits on this peer. Requests after ``last_run`` surely did not run."""
        self.ready = False
        self._node.peer_lost(self)
        for credit in self._credits.values():
            credit.fail_waiting(self.unavailable(reason))
        pending, self.pending = self.pending, {}
        for number, reply_to in pending.items():
            _answer(reply_to, b"", b"", self.unavailable(reason, may_have_run=number <= last_run))

    def _charge_objects(self, head: bytes, body: bytes) -> None:
        if not self.ready:
            raise self.unavailable()
        size = len(head) + len(body)
        if size > self.max_message_bytes + HEAD_ROOM:
            raise too_large(size, self.max_message_bytes)
        credit = self._object_credit
        credit.spend(size)
        if not credit.open and credit.bytes + credit.messages * 256 < -MAX_OBJECT_BACKLOG:
            self.link.doom("the peer fell too far behind")

    def _learn(self, facts: dict[str, Any]) -> None:
        self.facts = {**self.facts, **facts}
        self.draining = bool(self.facts.get("draining"))
        self.weights = self.facts.get("channels", {})
        self.store_id = str(self.facts.get("store_id", self.store_id))


class Inbound:
    """A message from a peer, and the ``ReplyTo`` for it. Answering a post does nothing."""

    __slots__ = ("_answered", "_number", "body", "deadline", "head", "is_request", "peer", "size")

    def __init__(self, peer: Peer, number: int, deadline: float, head: bytes, body: bytes) -> None:
        self.peer = peer
        self.deadline = deadline
        self.head = head
        self.body = body
        self.size = len(head) + len(body)
        self._number = number
        self._answered = not number
        self.is_request = number != 0
        if number:
            peer.unanswered += 1

    @property
    def correlation_id(self) -> str | None:
        return f"{self.peer.host_id[:8]}-{self._number}" if self.is_request else None

    def reply(self, head: bytes, body: bytes) -> None:
        limit = self.peer.max_message_bytes
        if len(head) + len(body) > limit + HEAD_ROOM:
            self.fail(too_large(len(head) + len(body), limit).copy(may_have_run=True))
        else:
            self._answer(REPLY, head, body)

    def fail(self, error: FrameworkError) -> None:
        self._answer(ERROR, wire.dump_error(error), b"")

    def _answer(self, op: int, head: bytes, body: bytes) -> None:
        if not self._answered:
            self._answered = True
            peer = self.peer
            peer.unanswered -= 1
            peer.link.write(op, self._number, 0.0, head, body, not peer.unanswered)


class _Timed(Alarm):
    """Gives a pending request a deadline."""

    __slots__ = ("_number", "_peer", "_reply_to")

    def __init__(self, peer: Peer, number: int, deadline: float, reply_to: ReplyTo) -> None:
        Alarm.__init__(self, peer._alarms)
        self._peer = peer
        self._number = number
        self._reply_to = reply_to
        self.set(deadline if deadline > 0 else 0)

    def reply(self, head: bytes, body: bytes) -> None:
        self.clear()
        self._reply_to.reply(head, body)

    def fail(self, error: FrameworkError) -> None:
        self.clear()
        self._reply_to.fail(error)

    def ring(self) -> None:
        del self._peer.pending[self._number]
        self._reply_to.fail(no_reply_in_time())


def _answer(reply_to: ReplyTo, head: bytes, body: bytes, error: FrameworkError | None) -> None:
    try:
        if error is None:
            reply_to.reply(head, body)
        else:
            reply_to.fail(error)
    except Exception:
        log.exception("taking an answer failed")


def too_large(size: int, limit: int) -> CapacityExceeded:
    return CapacityExceeded(f"the message takes {size} bytes; the limit is {limit}")
