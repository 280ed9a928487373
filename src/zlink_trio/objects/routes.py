"""One ordered path to one object.

A letter is addressed to a *stay*: one stretch of an object's life on one node. When a stay ends,
its node keeps a route that passes letters on to a later stay, and tells each sender that it is
stale. The sender then holds new letters, sends FLUSH down the old path, and switches when that is
answered: the old path is empty by then. A route only ever points to a later stay than its own, so
paths have no loops, even when an object comes back to a node that it has left.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Final

import trio

from zlink_trio.contracts import CapacityExceeded, DeadlineExceeded, FrameworkError, Unavailable
from zlink_trio.mesh.waiter import Waiter
from zlink_trio.mesh.wire import WireError
from zlink_trio.objects import forms
from zlink_trio.objects.letters import FLUSH, Letter
from zlink_trio.objects.records import label

if TYPE_CHECKING:
    from zlink_trio.objects.links import Link
    from zlink_trio.objects.runtime import Objects

MAX_HELD: Final = 65536
_FLUSH_SECONDS: Final = 60.0


class Held:
    """A letter that waits for an address. ``posted`` tells the caller of ``send`` how it went."""

    __slots__ = ("give_up", "letter", "posted")

    def __init__(self, letter: Letter, give_up: float, posted: Waiter | None) -> None:
        self.letter = letter
        self.give_up = give_up
        self.posted = posted

    def fail(self, error: FrameworkError) -> None:
        (self.posted or self.letter).fail(error)


class Route:
    """While ``held`` is not ``None``, a task is finding the address and letters wait there."""

    __slots__ = (
        "_flush",
        "followed",
        "forwarded",
        "held",
        "key",
        "link",
        "objects",
        "passing",
        "paused",
        "stay",
    )

    def __init__(self, objects: Objects, key: str) -> None:
        self.objects = objects
        self.key = key
        self.link: Link | None = None
        self.stay = ""
        self.held: deque[Held] | None = None
        self.paused: trio.Event | None = None  # The object's mailbox is full of one-way messages.
        self.forwarded = False  # It carries letters that were accepted for an ended stay.
        self.passing: Letter | None = None  # The one that it is forwarding just now.
        # Its letters may wait at this stay under the name of the node that passed them on.
        self.followed = False
        self._flush: Waiter | None = None

    @property
    def is_direct(self) -> bool:
        return self.held is None and self.link is not None and self.link.open

    def send(self, letter: Letter, posted: Waiter | None = None) -> None:
        link = self.link
        if self.held is None and link is not None and link.open:
            link.deliver(letter, self.stay)
            if posted is not None:
                posted.reply(b"", b"")
            return
        held = Held(letter, self.objects.resolver.give_up_at(letter, posted), posted)
        queue = self._hold()
        if len(queue) >= MAX_HELD and not self.forwarded:
            held.fail(CapacityExceeded(f"too many messages wait for {label(self.key)}"))
        else:
            queue.append(held)

    def went_stale(self) -> None:
        """The stay that this route points to has ended."""
        if self._flush is None and self.link is not None:
            self._hold()
            deadline = self.objects.alarms.now() + _FLUSH_SECONDS
            self._flush = Waiter(self.objects.alarms, deadline)
            flush = Letter(FLUSH, self.key, reply_to=self._flush, deadline=deadline)
            self.link.deliver(flush, self.stay)

    def point(self, link: Link | None, stay: str = "") -> None:
        self.link, self.stay, self.followed = link, stay, False
        self.resume()

    def resume(self) -> None:
        if self.paused is not None:
            self.paused.set()
            self.paused = None

    def pass_on(self, place: bool = False) -> None:
        """Deliver the first held letter, unless its caller has given up."""
        assert self.held is not None
        assert self.link is not None
        held = self.held.popleft()
        if held.letter.deadline <= self.objects.alarms.now():
            held.fail(DeadlineExceeded(f"time ran out on the way to {label(self.key)}"))
            return
        if self.forwarded and held.letter.verb != FLUSH and held.letter.sender.broken:
            # The sender has found the object by itself by now: this would arrive out of order.
            held.fail(Unavailable("the link to its sender was lost"))
            return
        self.link.deliver(held.letter, self.stay, place)
        if held.posted is not None:
            held.posted.reply(b"", b"")

    def _hold(self) -> deque[Held]:
        if self.held is None:
            self.held = deque()
            self.objects.router.repairing[self] = None
            self.objects.spawn(self._repair, self.held)
        return self.held

    async def _repair(self, held: deque[Held]) -> None:
        while held or self._flush is not None:
            link = self.link
            if self._flush is not None:
                await self._follow_flush(self._flush)
            elif link is not None and link.open:
                self.pass_on()
            elif link is not None and link.leaving is not None and not link.leaving.is_set():
                await link.leaving.wait()
            else:
                self.point(None)
                await self.objects.resolver.resolve(self, held)
        self.held = None
        self.objects.router.repaired(self)

    async def _follow_flush(self, flush: Waiter) -> None:
        flushed = self.stay
        try:
            _, address = await flush.wait()
            mesh, node, stay = forms.read(address, forms.ADDRESS)
        except (FrameworkError, WireError):
            self.point(None)
        else:
            self.point(self.objects.links.find(mesh, node), stay)
            self.followed = True
        self._flush = None
        if self.link is not None and self.link.leaving is not None and self.stay != flushed:
            self.went_stale()
