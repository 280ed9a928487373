"""An object as its owner holds it: the instance, its mailbox, its state and its records."""

from __future__ import annotations

from collections import deque
from math import inf
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

from zlink_trio.contracts import CapacityExceeded, FrameworkError, TypeMismatch, Unavailable
from zlink_trio.hosting.scopes import Scope
from zlink_trio.locations.store import ABSENT
from zlink_trio.net.alarms import Alarm
from zlink_trio.objects import dispatch, endings, orders
from zlink_trio.objects.blueprints import ENTRY, Blueprint
from zlink_trio.objects.letters import EVENT, EXPIRE, REFUSABLE, SEND, Letter
from zlink_trio.objects.links import Link, Op
from zlink_trio.objects.records import join_image, label, split_image
from zlink_trio.objects.strays import Strays
from zlink_trio.objects.timers import Timers
from zlink_trio.objects.turns import Turn, Turns

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects
    from zlink_trio.objects.seats import Seat


class Cell(Alarm):
    """What Spots and actors share. Its alarm is a Spot's idle timeout or an actor's grace period.

    A cell is in the host's table from before its claim until after its release. It is ``starting``
    until initialized, ``live`` while it serves, and ``owned`` while its record is ours and not
    changing hands.
    """

    __slots__ = (
        "blueprint",
        "durable",
        "generation",
        "gone",
        "handlers",
        "id",
        "image",
        "image_version",
        "inbox",
        "instance",
        "key",
        "live",
        "objects",
        "owned",
        "paused",
        "ran_until",
        "recent_turns",
        "saved",
        "scope",
        "starting",
        "stay",
        "strays",
        "token",
        "turns",
        "unsure",
        "waiting_bytes",
    )

    is_actor: ClassVar[bool] = False

    def __init__(self, objects: Objects, blueprint: Blueprint, key: str, stay: str) -> None:
        super().__init__(objects.alarms)
        self.objects = objects
        self.blueprint = blueprint
        self.handlers = blueprint.handlers  # An actor has those of the Spot it is in.
        self.key = key
        self.id = key.partition("/")[2]
        self.stay = stay
        self.generation = stay
        self.instance: Any = None
        self.scope: Scope | None = None
        self.turns = Turns(objects)
        self.starting = self.live = self.owned = self.gone = False
        self.inbox: deque[Letter] | None = None
        self.waiting_bytes = 0
        self.ran_until = -inf  # When its last letter was done.
        self.recent_turns = 0  # Since the last census.
        self.paused: dict[Link, None] | None = None
        self.strays: Strays | None = None
        self.durable = blueprint.factory.durable
        self.token = self.image_version = ABSENT
        self.image = b""  # At the last commit point.
        self.saved: bytes | None = None  # As the store last acknowledged it.
        self.unsure = False

    @property
    def home(self) -> Link:
        return self.objects.links.local[self.blueprint.mesh]

    def idle_in(self) -> float:
        return self.ran_until + (self.blueprint.factory.linger or 0) - self.objects.alarms.now()

    def ref_fields(self) -> tuple[str, str, str, str, str]:
        return self.id, self.blueprint.type, self.generation, self.blueprint.mesh, self.home.node

    def accept(self, letter: Letter) -> None:
        """Put a letter in the mailbox, or answer it on the spot."""
        letter.cell = self
        verb = letter.verb
        objects = self.objects
        factory = self.blueprint.factory
        inbox = self.inbox
        try:
            if letter.activate is not None and letter.activate != factory.type:
                raise TypeMismatch(f"{label(self.key)} is of type {factory.type!r}")
            if verb >= EVENT and orders.answer_at_once(self, letter):
                return
            if letter.args and (chain := letter.args.get("chain")):
                self.refuse_cycle(chain)
            if objects.fence.frozen and verb in REFUSABLE:
                raise self._frozen()
            if inbox and (
                len(inbox) >= factory.max_queued or self.waiting_bytes >= factory.max_queued_bytes
            ):
                self._overflow(letter)
        except FrameworkError as error:
            letter.fail(error)
            return
        if inbox is None:
            inbox = self.inbox = deque()
        inbox.append(letter)
        self.waiting_bytes += len(letter.payload)
        self.offer()

    def enqueue(self, letter: Letter, *, first: bool = False) -> None:
        """Add a letter that no limit applies to."""
        letter.cell, letter.sender = self, getattr(letter, "sender", self.home)
        if self.inbox is None:
            self.inbox = deque()
        (self.inbox.appendleft if first else self.inbox.append)(letter)
        self.waiting_bytes += len(letter.payload)
        self.offer()

    def offer(self) -> None:
        """Ask for a turn for a letter that has just come."""
        self.turns.push(self)

    run = dispatch.run
    """The job behind ``offer``."""

    def next_letter(self) -> Letter:
        inbox = self.inbox
        assert inbox is not None
        letter = inbox.popleft()
        self.waiting_bytes -= len(letter.payload)
        if not inbox:
            self.inbox = None
        if self.paused is not None:
            factory = self.blueprint.factory
            if 2 * len(inbox) <= factory.max_queued and (
                2 * self.waiting_bytes <= factory.max_queued_bytes
            ):
                self.resume_senders()
        return letter

    def refuse_waiting(self) -> None:
        """The host has frozen. Callers can be told now that nothing ran; the rest keeps."""
        waiting = self.inbox or ()
        if refused := [letter for letter in waiting if letter.verb in REFUSABLE]:
            self.inbox = deque(letter for letter in waiting if letter.verb not in REFUSABLE) or None
            self.waiting_bytes -= sum(len(letter.payload) for letter in refused)
            if self.inbox is None:
                self.resume_senders()
            for letter in refused:
                letter.fail(self._frozen())

    def _frozen(self) -> Unavailable:
        return Unavailable(f"{label(self.key)} is frozen until the store is back")

    def resume_senders(self) -> None:
        links, self.paused = self.paused, None
        for link in links or ():
            link.tell(Op.RESUME, (self.key, self.stay))

    def refuse_cycle(self, chain: str) -> None:
        if self.turns.current is not None:
            self.turns.current.refuse_cycle(chain, self.key)

    def _overflow(self, letter: Letter) -> None:
        if letter.verb in REFUSABLE or letter.verb == EVENT:
            self.objects.meters.dropped(self, letter, "backpressure")
            raise CapacityExceeded(f"the mailbox of {label(self.key)} is full")
        if letter.verb == SEND:
            # It is kept, like all that are under way: the sender's credit bounds those.
            # Said each time, because a sender forgets a route that it has not used for a while.
            self.paused = {**(self.paused or {}), letter.sender: None}
            letter.sender.tell(Op.PAUSE, (self.key, self.stay))

    def header(self) -> dict[str, Any]:
        """What is stored of the object beside its state."""
        return {}

    def capture(self) -> bytes:
        """The object's image. Raises ``FrameworkError`` if the state cannot be written."""
        state = self.blueprint.state
        if state is None:
            return join_image(self.header(), b"")
        text = state.write(self.key, getattr(self.instance, "state", None), self.strays)
        if header := self.header():
            return join_image({"version": state.version, **header}, text)
        return state.usual_header + text

    def snapshot(self) -> bytes:
        """An image that is sure to read back."""
        image = self.capture()
        self.verify(image)
        return image

    def verify(self, image: bytes) -> None:
        if self.blueprint.state is not None:
            self.blueprint.state.verify(self.key, image)

    def roll_back(self) -> None:
        """Return to ``image``, if the state is no longer that."""
        try:
            if not self.image or self.capture() == self.image:
                return
        except FrameworkError:
            pass
        assert self.blueprint.state is not None
        header, text = split_image(self.key, self.image)
        self.instance.state, self.strays = self.blueprint.state.read(
            self.key, header["version"], text
        )
        self.adopt(header, rolling_back=True)

    def rolls_back_whole(self) -> bool:
        """Whether all the state that shares its turns is durable."""
        return True

    def adopt(self, header: dict[str, Any], *, rolling_back: bool = False) -> None:
        """Take over what ``header`` gave."""

    def enrol(self) -> None:
        """Have the present turns commit this object's state."""
        if self.durable:
            self.turns.gate().cells[self] = None

    def withdraw(self, *, lost: bool = False) -> None:
        if self.turns.ledger is not None:
            self.turns.ledger.forget(self, lost=lost)


class SpotCell(Cell):
    __slots__ = (
        "admitting",
        "audience",
        "catching_up",
        "heard",
        "listed",
        "locked",
        "max_payload",
        "members",
        "pinned",
        "pool",
        "seats",
        "timers",
        "withdrawn",
    )

    def __init__(self, objects: Objects, blueprint: Blueprint, key: str, stay: str) -> None:
        super().__init__(objects, blueprint, key, stay)
        self.members: dict[str, ActorCell] = {}
        self.seats: dict[str, Seat | None] = {}  # Members, and with a Seat those on their way.
        self.admitting = 0
        self.audience: dict[Link, dict[str, int]] = {}  # Each member's binding, by gateway.
        self.max_payload: float = inf
        self.timers: Timers | None = None
        self.pool: str | None = None
        self.listed: bool | None = None
        self.locked = self.withdrawn = False
        self.pinned = False  # The application holds off a move.
        self.catching_up: list[Letter] | None = None
        self.heard: dict[str, int] | None = None

    @property
    def is_entry(self) -> bool:
        return self.blueprint.kind == ENTRY

    @property
    def has_free_seat(self) -> bool:
        limit = self.blueprint.factory.max_actors
        return limit is None or len(self.seats) + self.admitting < limit

    def next_turn(self, turns: Turns) -> Turn | None:
        return None if self.inbox is None else Turn(self, turns, "", True)

    def rolls_back_whole(self) -> bool:
        return all(c.durable or not c.blueprint.state for c in (self, *self.members.values()))

    def start_idling(self) -> None:
        if (linger := self.blueprint.factory.linger) is not None and not self.gone:
            self.set(self.objects.alarms.now() + linger)

    def ring(self) -> None:
        if (left := self.idle_in()) > 0:
            self.set(self.objects.alarms.now() + left)
        else:
            self.objects.spawn(endings.end_if_idle, self)

    def clock(self) -> Timers:
        if self.timers is None:
            self.timers = Timers(self)
        return self.timers

    def header(self) -> dict[str, Any]:
        header = self.timers.header() if self.timers else {}
        if self.pool is not None:
            header["pool"] = self.pool
        if self.locked:
            header["locked"] = True
        return header

    def adopt(self, header: dict[str, Any], *, rolling_back: bool = False) -> None:
        self.pool = header.get("pool")
        self.locked = header.get("locked", False)
        if self.timers or "timers" in header:
            self.clock().adopt(header, rolling_back)
        self.objects.pools.update(self)


@attrs.frozen
class Attachment:
    """The session that an actor is bound to: its gateway, and its number there."""

    link: Link
    id: int
    max_payload: int


class ActorCell(Cell):
    """An actor asks for one turn at a time, so a join or a released turn holds back its mailbox.

    ``turns`` is its room's, or ``own`` in the Entry Spot and between two Spots (``spot is None``).
    """

    __slots__ = (
        "attachment",
        "had_session",
        "leaving",
        "own",
        "queued_in",
        "rebinding",
        "spot",
        "turn",
    )

    is_actor = True

    def __init__(self, objects: Objects, blueprint: Blueprint, key: str, stay: str) -> None:
        super().__init__(objects, blueprint, key, stay)
        self.own = self.turns
        self.spot: SpotCell | None = None
        self.turn: Turn | None = None
        self.queued_in: Turns | None = None
        self.attachment: Attachment | None = None
        self.had_session = False
        self.rebinding = False  # It is moving here, and has a session to attach.
        self.leaving = 0  # Its room's orders to leave that wait for a write, and its letters too.

    def offer(self) -> None:
        if self.inbox and self.turn is None and self.queued_in is not self.turns:
            self.queued_in = self.turns
            self.turns.push(self)

    def next_turn(self, turns: Turns) -> Turn | None:
        """``None`` if the actor has changed rooms since it asked ``turns``."""
        if self.queued_in is not turns:
            return None
        self.queued_in = None
        if self.inbox is None or self.turn is not None or self.leaving or self.turns is not turns:
            return None
        self.turn = Turn(self, turns, "", True)
        return self.turn

    def refuse_cycle(self, chain: str) -> None:
        super().refuse_cycle(chain)
        if self.turn is not None:
            self.turn.refuse_cycle(chain, self.key)

    def rolls_back_whole(self) -> bool:
        return self.spot is None or self.spot.is_entry or self.spot.rolls_back_whole()

    def start_grace(self, seconds: float | None = None) -> None:
        if seconds is None:
            seconds = self.blueprint.factory.linger
        if seconds is not None:
            self.set(self.objects.alarms.now() + seconds)

    def ring(self) -> None:
        if self.durable and not self.had_session and (left := self.idle_in()) > 0:
            self.start_grace(left)
        else:
            self.home.receive(Letter(EXPIRE, self.key), self.stay)

    def header(self) -> dict[str, Any]:
        return {"session": True} if self.had_session else {}

    def adopt(self, header: dict[str, Any], *, rolling_back: bool = False) -> None:
        if not rolling_back:
            self.had_session = header.get("session", False)
