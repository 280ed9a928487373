"""What is on its way to one client. Writing never blocks, so a slow client slows nobody."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs

from zlink_trio import wire
from zlink_trio.contracts import FrameworkError
from zlink_trio.hosting.flows import ORIGINS, flow_of
from zlink_trio.net.connection import Connection
from zlink_trio.objects.edge import Push
from zlink_trio.streams.settings import Settings
from zlink_trio.wire.frames import match_flow
from zlink_trio.wire.websocket import binary_message

if TYPE_CHECKING:
    from zlink_trio.streams.client import Client

log = logging.getLogger("zlink.streams")


@attrs.frozen(eq=False)
class Framing:
    """Shared by the clients for whom a packet becomes the same bytes."""

    websocket: bool
    max_payload: int

    def wrap(self, frame: bytes) -> bytes:
        return binary_message(frame) if self.websocket else frame

    def frame_push(self, push: Push) -> bytes:
        """Raises ``CapacityExceeded`` over the cap, or ``ProtocolError`` if it is unreadable."""
        frame = wire.encode_frame(
            wire.SEND,
            wire.codec_of(push.content_type),
            push.name,
            push.payload,
            # What will not shrink grows by a byte, which must not take it over the cap.
            compress=push.compress and len(push.payload) < self.max_payload,
            flow=_flow_field(push.trace) if push.trace else b"",
            max_payload=self.max_payload,
        )
        return self.wrap(frame)


def _flow_field(carrier: str) -> bytes:
    flow_id, origin = flow_of(carrier) or ("", ORIGINS[0])
    field = flow_id.encode() + bytes([ORIGINS.index(origin) + 1])
    return field if match_flow(field) else b""


class Outbox:
    """Keeps what is unsent within a limit, and lets a newer ``latest`` packet replace an older.

    Bytes go straight to the connection until a ``latest`` packet meets a client that is behind.
    From then until it catches up, everything waits in ``_held``, so that the order is kept.
    """

    __slots__ = (
        "_held",
        "_held_bytes",
        "_limit",
        "_overflow",
        "_settings",
        "connection",
        "framing",
        "room",
    )

    def __init__(
        self,
        connection: Connection,
        framing: Framing,
        settings: Settings,
        overflow: Callable[[], None],
    ) -> None:
        self.connection = connection
        self.framing = framing
        self._settings = settings
        self._limit = settings.max_unsent_bytes
        self.room = self._limit  # How much may be unsent after a direct write; none behind _held.
        self._overflow = overflow
        self._held: dict[object, bytes] | None = None
        self._held_bytes = 0

    def is_well_behind(self) -> bool:
        """Whether the client's next request must wait until it has caught up."""
        return 4 * (self.connection.unsent + self._held_bytes) > self._settings.max_unsent_bytes

    def make_room_for_reply(self, size: int) -> None:
        """The requests that were taken before a client fell behind must not get it closed."""
        if not self.is_well_behind():
            return
        self.connection.flush()
        if self.connection.stalled:
            settings = self._settings
            replies = settings.max_outstanding * settings.max_payload_bytes
            self._limit = min(self._limit + size, settings.max_unsent_bytes + replies)
            self.connection.on_drained = self.release

    def send(self, frame: bytes) -> None:
        """Write a STREAM frame."""
        data = binary_message(frame) if self.framing.websocket else frame
        connection = self.connection
        if connection.unsent + len(data) <= self.room:
            connection.write(data)
        else:
            self.write(data)

    def write(self, data: bytes, latest: str | None = None) -> None:
        """Write bytes that are ready for the transport, as the ``latest`` of a name if given."""
        connection = self.connection
        if connection.unsent + len(data) > self._limit:
            connection.flush()  # A burst is not the client's fault until the socket refuses it.
        if connection.closing:
            return
        if self._held is None and latest is not None and connection.stalled:
            self._held, self.room, connection.on_drained = {}, -1, self.release
        if self._held is None:
            connection.write(data)
        else:
            self._held_bytes += len(data) - len(self._held.pop(latest, b""))
            self._held[latest or object()] = data
            connection.withhold(self._held_bytes)
        if connection.unsent + self._held_bytes > self._limit:
            self._held, self._held_bytes = None, 0
            self._overflow()

    def release(self) -> None:
        """Hand what was held to the connection, and go back to the usual limit."""
        held, self._held, self._held_bytes = self._held, None, 0
        self.room = self._settings.max_unsent_bytes
        self.connection.withhold(0)
        if held is not None:
            self.connection.write(b"".join(held.values()))
        if not self.is_well_behind():
            self._limit = self.room


def deliver(push: Push, clients: Sequence[Client]) -> None:
    """Frame ``push`` once for each kind of client, and queue it for all of them."""
    latest = push.name if push.latest else None
    framed: dict[Framing, bytes] = {}
    framing, data, size = None, b"", 0
    for client in clients:
        outbox = client.outbox
        if outbox.framing is not framing:
            framing = outbox.framing
            if framing not in framed:
                framed[framing] = _frame_or_nothing(framing, push)
            data = framed[framing]
            size = len(data)
        if not size:
            continue
        connection = outbox.connection
        if latest is None and connection.unsent + size <= outbox.room:
            connection.write(data)
        else:
            outbox.write(data, latest)


def _frame_or_nothing(framing: Framing, push: Push) -> bytes:
    try:
        return framing.frame_push(push)
    except FrameworkError as error:
        log.error("the push %r was dropped: %s", push.name, error)
        return b""
