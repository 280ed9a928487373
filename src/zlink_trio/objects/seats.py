"""The places that a room holds for actors that are not in it yet."""

from __future__ import annotations

import contextlib
import uuid
from collections import deque
from typing import TYPE_CHECKING, Any, Final

from zlink_trio.contracts import Unavailable
from zlink_trio.mesh.waiter import ReplyTo
from zlink_trio.net.alarms import Alarm
from zlink_trio.objects import callbacks
from zlink_trio.objects.edge import Push
from zlink_trio.objects.holding import hold
from zlink_trio.objects.links import Link

if TYPE_CHECKING:
    from zlink_trio.objects.spot_cell import SpotCell

MAX_MISSED: Final = 4096


class Seat(Alarm):
    """A place held for an accepted actor. It keeps the room on this node until the actor is in.

    Broadcasts made meanwhile are kept, so that the join's reply and the later pushes leave no gap.
    """

    __slots__ = ("actor_id", "actor_type", "missed", "spot", "taken", "token", "way_back")

    def __init__(self, spot: SpotCell, actor_id: str, actor_type: str, deadline: float) -> None:
        super().__init__(spot.objects.alarms)
        self.spot = spot
        self.actor_id = actor_id
        self.actor_type = actor_type
        self.token = uuid.uuid4().hex
        self.missed: deque[Push] = deque(maxlen=MAX_MISSED)
        self.taken = False
        self.way_back = False  # It is kept for a member that has left, in case its move fails.
        spot.seats[actor_id] = self
        spot.turns.away += 1
        self.set(deadline)

    def take(self) -> None:
        """The actor is coming: from here on, the seat does not time out."""
        self.taken = True
        self.clear()

    def close(self) -> None:
        self.spot.turns.away -= 1

    def withdraw(self) -> None:
        """Free the seat without a word to the room."""
        self.take()
        self.close()
        free_seat(self.spot, self.actor_id)

    def ring(self) -> None:
        self.give_up()

    def give_up(self) -> None:
        self.take()
        self.spot.objects.spawn(self._abort)

    async def _abort(self) -> None:
        spot = self.spot
        with contextlib.suppress(Unavailable):
            async with hold(spot) as turn:
                self.withdraw()
                async with spot.objects.moves.stand_in(self.actor_type, self.actor_id) as actor:
                    await callbacks.notify(turn, spot, "on_actor_left", actor)


def free_seat(spot: SpotCell, actor_id: str) -> None:
    del spot.seats[actor_id]
    spot.objects.pools.update(spot)
    if not spot.seats:
        spot.start_idling()


def find_seat(link: Link, args: Any) -> Seat | None:
    """The free seat that ``[spot key, actor id, token]`` names."""
    spot: Any = link.objects.cells.get(args[0])
    seat: Seat | None = spot and spot.seats.get(args[1])
    return seat if seat and seat.token == args[2] and not seat.taken else None


def unseat(link: Link, args: Any, body: bytes, reply_to: ReplyTo) -> None:
    if seat := find_seat(link, args):
        seat.give_up()
