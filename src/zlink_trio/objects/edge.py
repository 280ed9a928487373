"""What objects need of client sessions, and what sessions get of objects. ``streams`` plugs in."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import attrs

from zlink_trio.contracts import FrameworkError

if TYPE_CHECKING:
    from zlink_trio.objects.refs import ActorRef


@attrs.define
class Push:
    """One encoded packet on its way to one or many clients."""

    name: str
    content_type: str
    payload: bytes
    latest: bool = False
    compress: bool = False
    trace: str | None = None


class Unbound(enum.StrEnum):
    """Why a session no longer has its actor."""

    REPLACED = "replaced"  # Another session bound it.
    DESTROYED = "destroyed"
    CLOSED = "closed"  # The actor asked for its session to be closed.
    LOST = "lost"  # Its node crashed, parked it or lost it: the client must connect again.


class Client(Protocol):
    """A connected session."""

    max_payload: int

    def unbound(self, actor_id: str, reason: Unbound, text: str) -> None: ...


Deliver: TypeAlias = Callable[[Push, Sequence[Any]], None]
"""Writes one packet to many clients, without blocking or raising."""


class Relayed(Protocol):
    """Hears, exactly once, how a relayed packet ended. A one-way packet gets an empty reply."""

    def reply(self, content_type: bytes, payload: bytes) -> None: ...
    def fail(self, error: FrameworkError) -> None: ...


class Binding(Protocol):
    """One session's hold on one actor."""

    actor_id: str

    def relay(
        self,
        name: str,
        content_type: str,
        payload: bytes,
        metadata: Mapping[str, str] | None,
        is_request: bool,
        done: Relayed,
    ) -> None:
        """Queue a client's packet for the actor, in order. It neither blocks nor raises."""

    def close(self) -> None:
        """The session has ended or let go: the actor's grace period begins."""


class Gateway(Protocol):
    """The objects' side. ``ObjectOptions._gateway`` has one after ``_install``, given any mesh."""

    deliver: Deliver

    async def bind(self, client: Client, actor: ActorRef, *, replace: bool) -> Binding:
        """Bind ``actor``; with ``replace=False`` a bound one raises ``AlreadyExists``."""
