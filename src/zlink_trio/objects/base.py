"""The classes that an application's Spots and actors extend.

Each callback may be ``def`` or ``async def`` and takes what it needs by annotation: services, the
actor (its class), the actor's id (``str``), the request (its class).
"""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import attrs

from zlink_trio.contracts import Request
from zlink_trio.objects.presets import Preset

if TYPE_CHECKING:
    from zlink_trio.objects.contexts import ActorContext, SpotContext

Reply_co = TypeVar("Reply_co", covariant=True)


class Relocation(enum.StrEnum):
    """What a graceful stop does with an object that has no ``state``."""

    CLOSE = "close"
    RECREATE = "recreate"


class ClosingReason(enum.StrEnum):
    CLOSED = "closed"
    DELETED = "deleted"
    IDLE = "idle"
    SHUTDOWN = "shutdown"
    RELOCATED = "relocated"


@attrs.frozen
class Closing:
    """Given to ``on_closing``, which is cancelled at ``deadline`` (on trio's clock)."""

    reason: ClosingReason
    deadline: float


class _Object(Preset):
    state_version: ClassVar[int] = 1
    """Raise it when stored state needs ``migrate_state``. Older code refuses a newer version."""

    def migrate_state(self, version: int, data: dict[str, Any]) -> dict[str, Any]:
        """Rewrite the JSON of an older ``version``. It runs before the constructor does."""
        return data

    def on_initialize(self, *args: Any, **kwargs: Any) -> Any:
        """The instance is about to serve: after a creation, a resume or a move."""


class Actor(_Object):
    """One user's or agent's state. It is in one Spot at a time, which handles its messages."""

    context: ActorContext


class _AnySpot(_Object):
    context: SpotContext

    def on_closing(self, *args: Any, **kwargs: Any) -> Any:
        """The instance serves no more. May take a ``Closing``."""

    def on_actor_joined(self, *args: Any, **kwargs: Any) -> Any:
        """The actor has arrived."""

    def on_actor_left(self, *args: Any, **kwargs: Any) -> Any:
        """The actor has gone, or was accepted and never came."""

    def on_actor_disconnected(self, *args: Any, **kwargs: Any) -> Any:
        """A member's session has ended, and its grace period runs."""

    def on_actor_reconnected(self, *args: Any, **kwargs: Any) -> Any:
        """A member that had a session before has a new one."""


class Spot(_AnySpot):
    """A room: state, members and timers that run one turn at a time."""

    def on_create(self, *args: Any, **kwargs: Any) -> Any:
        """The id is new. Raise ``Rejected`` to refuse; the result is the creator's reply."""

    def on_actor_join(self, *args: Any, **kwargs: Any) -> Any:
        """An actor, known by id, asks to join. Raise ``Rejected``, or return the join's reply."""


class EntrySpot(_AnySpot):
    """Where a node's actors are while they are in no room. They run side by side here."""

    def on_create_actor(self, *args: Any, **kwargs: Any) -> Any:
        """The actor is new. Raise ``Rejected`` to refuse; the result is the creator's reply."""


class Join(Generic[Reply_co]):
    """Returned by an actor handler: join after this turn, and answer with the room's reply."""

    __slots__ = ("key", "request", "spot_id", "spot_type")

    def __init__(self, spot_id: str, request: Request[Reply_co] | object = None) -> None:
        self.spot_id = spot_id
        self.request = request
        self.spot_type = ""
        self.key = ""

    @classmethod
    def any(cls, spot_type: str, request: object = None, *, key: str = "") -> Join[Any]:
        """Take a free seat in a Spot of this type and key, creating one if all are full."""
        join: Join[Any] = cls("", request)
        join.spot_type, join.key = spot_type, key
        return join
