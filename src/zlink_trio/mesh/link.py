"""One connection's life: batching, the handshake, probes and the goodbye.

Both sides send a hello. The side with the smaller node id then decides whether this connection
becomes the pair's link, and says ``ACCEPT`` or ``BYE``. So when both sides dial at once, a link
that was ready is never given up for its twin.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING

import trio

from zlink_trio.mesh import wire
from zlink_trio.mesh.peer import Peer
from zlink_trio.mesh.tally import Receipt, Tally
from zlink_trio.mesh.transport import Connection
from zlink_trio.mesh.waiter import ReplyTo
from zlink_trio.mesh.wire import (
    BATCH_BYTES,
    BATCH_FRAMES,
    BODY_FOLLOWS,
    HEADER_BYTES,
    MESSAGE_OPS,
    Hello,
    WireError,
    frames,
    pack_header,
)

if TYPE_CHECKING:
    from zlink_trio.mesh.node import MeshNode


_PARTS_PER_BATCH = 3 * BATCH_FRAMES
_PARTS_IF_AWAITED = _PARTS_PER_BATCH // 2  # Or callers and their server take turns to idle.


class Ending(enum.StrEnum):
    """Why a link ended. A goodbye carries one."""

    LOST = "lost"
    STOPPED = "stopped"
    REDUNDANT = "redundant"
    CONFLICT = "conflict"
    REFUSED = "refused"


class Link:
    def __init__(self, node: MeshNode, connection: Connection, expected_id: str | None) -> None:
        self.node = node
        self.connection = connection
        self.expected_id = expected_id
        self.hello: Hello | None = None
        self.peer: Peer | None = None
        self.ending: Ending | None = None
        self.reason = ""
        self.settled = trio.Event()  # Ready, or ended.
        self.ended = trio.Event()
        self.tally = Tally()
        self.last_written = 0  # Request ids, which rise by one.
        self._last_sent = 0
        self._last_read = 0
        self._outbox: list[bytes] = []
        self._outbox_bytes = 0
        self._flush_is_due = False
        self._deferred: list[Callable[[], None]] = []
        self._reading = False
        self._begun: tuple[int, int, float, bytes] | None = None  # Its body comes next.
        self._missed_probes = 0
        self._on_frame: Callable[[int, int, float, bytes, bytes], None] = self._before_ready

    def write(
        self, op: int, number: int, seconds: float, head: bytes, body: bytes, alone: bool = False
    ) -> None:
        """Add a frame to the batch that leaves in this loop pass or the next.

        ``alone`` says that no company is coming, so that it may leave now and save the pass.
        """
        head_size, body_size = len(head), len(body)
        if head_size >= BATCH_BYTES:  # With others before it, it might be too large a batch.
            self.flush()
        if not number and op in MESSAGE_OPS:
            self.tally.written += 1
        if body_size >= BATCH_BYTES:
            self._outbox += (pack_header(op + BODY_FOLLOWS, number, seconds, head_size, 0), head)
            self.flush(bytes(body))
            return
        self._outbox += (pack_header(op, number, seconds, head_size, body_size), head, body)
        self._outbox_bytes += HEADER_BYTES + head_size + body_size
        if (
            (alone and not self._reading)
            or self._outbox_bytes >= BATCH_BYTES
            or len(self._outbox) >= (_PARTS_IF_AWAITED if number else _PARTS_PER_BATCH)
        ):
            self.flush()
        elif not self._flush_is_due:
            self._flush_soon()

    def flush(self, last_body: bytes = b"") -> None:
        if self._outbox:
            batch = b"".join(self._outbox)
            self._outbox.clear()
            self._outbox_bytes = 0
            if self.ending is None:
                last_sent, self._last_sent = self._last_sent, self.last_written
                if not self.connection.send(batch):
                    self._last_sent = last_sent
                    return
                if last_body:
                    self.connection.send(last_body)
                self.tally.sent = self.tally.written

    def defer(self, action: Callable[[], None]) -> None:
        """Do ``action`` before the flush that ends this loop pass or the next."""
        self._deferred.append(action)
        self._flush_soon()

    def doom(self, reason: str) -> None:
        """End the link in the next loop pass: the caller cannot take the callbacks now."""
        self.defer(lambda: self.end(Ending.LOST, reason))

    def end_pass(self) -> None:
        while self._deferred:
            self._deferred.pop()()
        self._flush_is_due = False
        self.flush()

    def _flush_soon(self) -> None:
        if not self._flush_is_due:
            self._flush_is_due = True
            self.node.flush_soon(self)

    def receive(self, message: bytes) -> None:
        self._missed_probes = 0
        was_reading, self._reading = self._reading, True
        try:
            if self.hello is None:
                self.hello = Hello.decode(message)
                self.node.consider(self, self.hello)
                return
            begun, self._begun = self._begun, None
            for op, number, seconds, head, body in (
                [(*begun, message)] if begun else frames(message)
            ):
                if op >= BODY_FOLLOWS:
                    self._begun = op - BODY_FOLLOWS, number, seconds, head
                elif op == wire.BYE:
                    self._on_goodbye(number, head, body)
                elif self.ending is None:
                    if not number:
                        self.tally.read += op in MESSAGE_OPS
                    elif op >= wire.CHANNEL:
                        self._last_read = number
                    self._on_frame(op, number, seconds, head, body)
        except WireError as error:
            self.end(Ending.REFUSED, str(error))
        finally:
            self._reading = was_reading
        if self._outbox and self._begun is None:
            self.flush()

    def become_ready(self, hello: Hello) -> Peer:
        self.peer = Peer(self, hello)
        self._on_frame = self.peer.receive
        self.settled.set()
        return self.peer

    def probe(self) -> None:
        """Count silence in probes, not seconds, so that a pause of our own condemns nobody."""
        settings = self.node.settings
        if self._missed_probes * settings.probe_interval >= settings.peer_timeout:
            self.end(Ending.LOST, f"nothing was heard for {settings.peer_timeout:g} s")
        else:
            self.ping()
        self._missed_probes += 1

    def ping(self, waiter: ReplyTo | None = None) -> None:
        """Its answer shows that the peer has read all that was written before."""
        if self.peer is not None and self.ending is None:
            self.peer.write_request(wire.PING, b"", b"", inf, Receipt(self.tally, waiter))

    def end(self, ending: Ending, reason: str) -> None:
        """Say goodbye after all that was written, and close."""
        self.say_goodbye(ending, reason)
        if not self.ended.is_set():
            self.ended.set()
            self.connection.close()
            self.node.forget(self)

    def say_goodbye(self, ending: Ending, reason: str, *, last_run: int | None = None) -> None:
        """Stop using the link, which ends when the peer answers or falls silent.

        Our requests after ``last_run`` surely did not run.
        """
        if self.ending is not None:
            return
        self.flush()
        self.ending, self.reason = ending, reason
        head, body = wire.dump(ending, reason), wire.dump(self.tally.read)
        header = pack_header(wire.BYE, self._last_read, 0.0, len(head), len(body))
        self.connection.send(header + head + body)
        self.settled.set()
        if self.peer is not None:
            self.peer.lose(reason, self._last_sent if last_run is None else last_run)

    def _on_goodbye(self, last_read: int, head: bytes, body: bytes) -> None:
        code, reason = wire.load(head, str, str)
        ending = Ending(code) if code in tuple(Ending) else Ending.LOST
        self.say_goodbye(ending, f"the other side said {reason!r}", last_run=last_read)
        if body:
            self.tally.settle(*wire.load(body, int))
        self.end(ending, reason)

    def _before_ready(self, op: int, number: int, seconds: float, head: bytes, body: bytes) -> None:
        assert self.hello is not None
        if op == wire.FACTS:
            self.hello.facts.update(wire.load_facts(head))
        elif op == wire.ACCEPT:
            self.node.adopt(self, self.hello)
        else:
            raise WireError(f"op {op} came before the handshake was over")
