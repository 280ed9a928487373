"""``self.context``: a Spot's or an actor's way to the framework."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, KeysView, Mapping
from typing import TYPE_CHECKING, Any, final

from zlink_trio.contracts import InvalidOperation
from zlink_trio.contracts.origin import current_origin
from zlink_trio.objects import membership
from zlink_trio.objects.base import Actor
from zlink_trio.objects.letters import CLOSE, DELETE, DISCONNECT, Letter
from zlink_trio.objects.marks import Overrun, TimerMark
from zlink_trio.objects.records import checked_name, label
from zlink_trio.objects.refs import ActorRef, SpotRef
from zlink_trio.objects.turns import Turn

if TYPE_CHECKING:
    from zlink_trio.objects.actor_cell import ActorCell
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.spot_cell import SpotCell


def _turn_for(cell: Cell) -> Turn:
    """The turn that output belongs to: the running one, or else the object's own queue."""
    origin = current_origin.get()
    if isinstance(origin, Turn) and origin.holding:
        return origin
    return Turn(cell, cell.turns)


def _running_turn(what: str) -> Turn:
    origin = current_origin.get()
    if not (isinstance(origin, Turn) and origin.holding):
        raise InvalidOperation(f"{what} works only inside a turn that is not released")
    return origin


def _id_of(actor: Actor | str) -> str:
    return actor if isinstance(actor, str) else actor.context.id


class _Context:
    __slots__ = ()
    _cell: Cell

    @property
    def id(self) -> str:
        return self._cell.id

    async def commit(self) -> None:
        """Save the durable state as it is now. A later failure of this turn goes back to here."""
        turn = _running_turn("commit()")
        if turn.cell.starting:
            turn.cell.enrol()  # A start otherwise stores nothing until it has succeeded.
        await turn.commit()


@final
class _Members(Mapping[str, Any]):
    def __init__(self, spot: SpotCell) -> None:
        self._members = spot.members

    def __getitem__(self, actor_id: str) -> Any:
        return self._members[actor_id].instance

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


@final
class SpotContext(_Context):
    __slots__ = ("_cell",)
    _cell: SpotCell

    def __init__(self, cell: SpotCell) -> None:
        self._cell = cell

    @property
    def ref(self) -> SpotRef:
        return SpotRef(*self._cell.ref_fields())

    @property
    def key(self) -> str | None:
        """The key under which ``Join.any`` finds this Spot, if it does."""
        return self._cell.pool

    @property
    def actors(self) -> KeysView[str]:
        """The ids that have a seat, in order: members, and the accepted who are on their way."""
        spot = self._cell
        if len(spot.seats) == len(spot.members):
            return spot.seats.keys()
        return {id: None for id, seat in spot.seats.items() if not (seat and seat.way_back)}.keys()

    @property
    def members(self) -> Mapping[str, Any]:
        """The actors that are here, by id."""
        return _Members(self._cell)

    def broadcast(
        self,
        message: object,
        *,
        exclude: Actor | str | Iterable[Actor | str] | None = None,
        latest: bool = False,
        compress: bool = False,
    ) -> None:
        """Push to the session of every member. It never blocks.

        With ``latest``, the packet replaces one of its name that a slow client has yet to be sent.
        """
        spot = self._cell
        objects = spot.objects
        skipped: set[str] | tuple[str, ...] = ()
        if isinstance(exclude, Actor | str):
            skipped = (_id_of(exclude),)
        elif exclude is not None:
            skipped = set(map(_id_of, exclude))
        push = objects.encode_push(message, latest, compress)
        objects.sessions.broadcast(_turn_for(spot), spot, push, skipped)

    @contextlib.asynccontextmanager
    async def release_turn(self) -> AsyncIterator[None]:
        """Let other turns run during the block. Leave the state alone in it, and re-read it after.

        An actor's own next message still waits.
        """
        turn = _running_turn("release_turn()")
        spot = self._cell
        if spot.is_entry:
            raise InvalidOperation("an Entry Spot's actors run side by side: no turn to release")
        if turn.turns is not spot.turns or not spot.live:
            raise InvalidOperation(
                f"only a turn of {label(spot.key)} can be released, and not as it starts or ends"
            )
        async with turn.released(by_application=True):
            yield

    def start_timer(
        self,
        name: str,
        method: Callable[..., Any],
        *,
        period: float | None = None,
        delay: float | None = None,
        overrun: Overrun = Overrun.SKIP_LATE_TICKS,
        max_catch_up: int = 1,
        stop_on_error: bool = False,
    ) -> None:
        """Run a method of this Spot once after ``delay``, or every ``period``, or both.

        It replaces a timer of the same name. Timers move with the Spot and are stored with it.
        """
        spot = self._cell
        first = period if delay is None else delay
        if not (isinstance(first, int | float) and 0 <= first < math.inf):
            raise ValueError(f"a timer needs period= or delay= in seconds, not {first!r}")
        function = getattr(method, "__func__", None)
        method_name = getattr(function, "__name__", "")
        if (
            function is None
            or getattr(spot.blueprint.factory.cls, method_name, None) is not function
        ):
            raise TypeError(
                "a timer calls a public or single-underscore method of its Spot, such as "
                "self.expire, so that it can move with it"
            )
        mark = TimerMark(period, overrun, max_catch_up, stop_on_error)
        if not spot.gone:
            spot.clock().start(checked_name("timer name", name), method_name, mark, first)

    def cancel_timer(self, name: str) -> bool:
        """Stop a timer; a declared one is named after its method. Gives whether it was running."""
        return self._cell.clock().cancel(name)

    def lock(self) -> None:
        """Withdraw this Spot from ``Join.any``. Joins by id still reach ``on_actor_join``."""
        self._set_locked(True)

    def unlock(self) -> None:
        self._set_locked(False)

    @property
    def locked(self) -> bool:
        return self._cell.locked

    def _set_locked(self, locked: bool) -> None:
        self._cell.locked = locked
        self._cell.objects.pools.update(self._cell)

    def leave(self, actor: Actor | str) -> None:
        """Return a member to the Entry Spot, after this turn."""
        spot = self._cell
        member = spot.members.get(_id_of(actor))
        if member is None:
            raise InvalidOperation(f"actor {_id_of(actor)!r} is not in {label(spot.key)}")
        membership.dismiss_once_saved(_turn_for(spot), spot, member)

    def close(self, *, delete: bool = False) -> None:
        """Close this Spot once the messages already queued have run. Members leave first.

        A durable Spot is only unloaded, unless ``delete`` erases what is stored of it.
        """
        spot = self._cell
        if spot.is_entry:
            raise InvalidOperation("an Entry Spot closes only with its host")
        args = {"evict": True, "generation": spot.generation}
        order = Letter(DELETE if delete else CLOSE, spot.key, args=args)

        def give_order() -> None:
            spot.erased |= delete  # It may be closing already, and never get to the order.
            spot.home.receive(order, spot.stay)

        _turn_for(spot).emit(give_order, ())

    def hold_relocation(self) -> None:
        """Stay on this node until ``allow_relocation``, or until a stop runs out of time."""
        self._cell.pinned = True

    def allow_relocation(self) -> None:
        """Mark a safe point: a move that is waiting happens right after this turn."""
        self._cell.objects.relocator.reach_safe_point(self._cell)


@final
class ActorContext(_Context):
    __slots__ = ("_cell",)
    _cell: ActorCell

    def __init__(self, cell: ActorCell) -> None:
        self._cell = cell

    @property
    def ref(self) -> ActorRef:
        return ActorRef(*self._cell.ref_fields())

    @property
    def spot_id(self) -> str | None:
        """The room that the actor is in; ``None`` in the Entry Spot."""
        spot = self._cell.spot
        return None if spot is None or spot.is_entry else spot.id

    @property
    def connected(self) -> bool:
        """Whether a session is bound."""
        return self._cell.attachment is not None or self._cell.rebinding

    def push(self, message: object, *, latest: bool = False, compress: bool = False) -> bool:
        """Send to the actor's session, without blocking. Gives false if it has none."""
        actor = self._cell
        push = actor.objects.encode_push(message, latest, compress)
        if actor.attachment is not None:
            actor.objects.sessions.push(_turn_for(actor), actor.attachment, push)
        return actor.attachment is not None

    def disconnect(self, text: str = "") -> None:
        """Close the actor's session after this turn, and after what was pushed so far."""
        actor = self._cell
        order = Letter(DISCONNECT, actor.key, args={"text": text})
        _turn_for(actor).emit(actor.home.receive, (order, actor.stay))
