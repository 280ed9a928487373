"""An object as its owner holds it: the instance, its mailbox, its state and its records."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING, Any, ClassVar

from zlink_trio.contracts import CapacityExceeded, FrameworkError, TypeMismatch, Unavailable
from zlink_trio.hosting.scopes import Scope
from zlink_trio.locations.store import ABSENT
from zlink_trio.net.alarms import Alarm
from zlink_trio.objects import dispatch, orders
from zlink_trio.objects.blueprints import Blueprint
from zlink_trio.objects.letters import EVENT, REFUSABLE, SEND, Letter
from zlink_trio.objects.links import Link, Op
from zlink_trio.objects.records import join_image, label, split_image
from zlink_trio.objects.strays import Strays
from zlink_trio.objects.turns import Turns

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects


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

    def idle_for(self) -> float:
        return self.objects.alarms.now() - self.ran_until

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

    @property
    def has_unsaved_state(self) -> bool:
        if self.token == ABSENT:  # It has yet to become ours.
            return False
        if self.durable:
            return self.image != (self.saved or b"")
        return self.blueprint.state is not None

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

    def companions(self) -> Iterable[Cell]:
        """The objects whose turns are its own, itself among them."""
        return (self,)

    def adopt(self, header: dict[str, Any], *, rolling_back: bool = False) -> None:
        """Take over what ``header`` gave."""

    def enrol(self) -> None:
        """Have the present turns commit this object's state."""
        if self.durable:
            self.turns.gate().cells[self] = None

    def withdraw(self, *, lost: bool = False) -> None:
        if self.turns.ledger is not None:
            self.turns.ledger.forget(self, lost=lost)
