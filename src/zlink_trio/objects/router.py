"""The routes of one host, and the door through which letters reach its objects."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Final, Generic, TypeVar

import trio

from zlink_trio.contracts import FrameworkError
from zlink_trio.mesh.waiter import ReplyTo, Waiter
from zlink_trio.net.alarms import Alarm
from zlink_trio.objects import activation
from zlink_trio.objects.letters import EVENT, FLUSH, Letter
from zlink_trio.objects.links import Link, Op
from zlink_trio.objects.routes import Route

if TYPE_CHECKING:
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.runtime import Objects

Key = TypeVar("Key")

_KEEP_SECONDS: Final = 120.0


class _Cache(Alarm, Generic[Key]):
    """Routes used lately. Two generations, so that forgetting the rest needs no search."""

    def __init__(self, objects: Objects) -> None:
        super().__init__(objects.alarms)
        self.young: dict[Key, Route] = {}
        self._old: dict[Key, Route] = {}
        self._objects = objects

    def get(self, key: Key) -> Route | None:
        route = self.young.get(key)
        if route is None and (route := self._old.pop(key, None)) is not None:
            self.add(key, route)
        return route

    def add(self, key: Key, route: Route) -> Route:
        if not self.young and not self._old:
            self.set(self._objects.alarms.now() + _KEEP_SECONDS)
        self.young[key] = route
        return route

    def __iter__(self) -> Iterator[Route]:
        return iter((*self.young.values(), *self._old.values()))

    def discard(self, key: Key) -> None:
        self.young.pop(key, None)
        self._old.pop(key, None)

    def ring(self) -> None:
        forgotten, self._old, self.young = self._old, self.young, {}
        if self._objects.router.repairing:
            self._old |= {key: route for key, route in forgotten.items() if route.held is not None}
        if self._old:
            self.set(self._objects.alarms.now() + _KEEP_SECONDS)


class _Relay:
    """Counts a forwarded request until it is answered, because its answer needs this node."""

    __slots__ = ("_reply_to", "_router")

    def __init__(self, router: Router, reply_to: ReplyTo) -> None:
        self._router = router
        self._reply_to = reply_to
        router.relays += 1

    def reply(self, head: bytes, body: bytes) -> None:
        self._router.relays -= 1
        self._reply_to.reply(head, body)

    def fail(self, error: FrameworkError) -> None:
        self._router.relays -= 1
        self._reply_to.fail(error)


class Router:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self.routes: _Cache[str] = _Cache(objects)
        self.repairing: dict[Route, None] = {}
        self.relays = 0
        self._forwarders: _Cache[tuple[str, str]] = _Cache(objects)  # By key and ended stay.
        receivers = objects.links.receivers
        receivers[Op.STALE] = self._stale
        receivers[Op.PAUSE] = self._pause
        receivers[Op.RESUME] = self._resume
        receivers[Op.LEAVING] = self._peer_leaving

    def route(self, key: str) -> Route:
        return self.routes.get(key) or self.routes.add(key, Route(self._objects, key))

    async def ask(self, letter: Letter) -> tuple[bytes, bytes]:
        """Send ``letter`` and wait for its answer, until its deadline."""
        waiter = letter.reply_to = Waiter(self._objects.alarms, letter.deadline)
        self.route(letter.key).send(letter)
        try:
            return await waiter.wait()
        except trio.Cancelled:
            letter.deadline = 0.0
            raise

    def has_parting(self) -> bool:
        """Whether a letter that a turn wrote during the stop still waits for an address."""
        return any("parting" in h.letter.args for r in self.repairing for h in r.held or ())

    def repaired(self, route: Route) -> None:
        del self.repairing[route]
        if route.link is None and self.routes.young.get(route.key) is route:
            self.routes.discard(route.key)

    def missed(self, letter: Letter, stay: str, place: bool) -> None:
        """A letter came for a stay that is not here: begin it, or pass the letter on."""
        if not (place and activation.begin(self._objects, letter, stay)):
            self._forward(self._forwarder(letter.key, stay), stay, (letter,))

    def hand_over(
        self, cell: Cell, letters: Iterable[Letter], link: Link | None, stay: str
    ) -> None:
        """The stay of ``cell`` has ended. Its letters follow it to ``link``, or look it up."""
        # Only a move tells the next stay which events have been heard.
        letters = [letter for letter in letters if link is not None or letter.verb != EVENT]
        if letters or link is not None:
            forwarder = self._forwarder(cell.key, cell.stay)
            forwarder.point(link, stay)
            self._forward(forwarder, cell.stay, letters)

    def _forwarder(self, key: str, stay: str) -> Route:
        return self._forwarders.get((key, stay)) or self._forwarders.add(
            (key, stay), Route(self._objects, key)
        )

    def _forward(self, forwarder: Route, stay: str, letters: Iterable[Letter]) -> None:
        senders: dict[Link, None] = {}
        for letter in letters:
            forwarder.forwarded = True
            if letter.verb != FLUSH:
                senders[letter.sender] = None
            if letter.reply_to is not None and type(letter.reply_to) is not _Relay:
                letter.reply_to = _Relay(self, letter.reply_to)
            if forwarder.passing is letter:  # A loop: some peer has used one stay's name twice.
                forwarder.point(None)
            forwarder.passing = letter
            forwarder.send(letter)
            forwarder.passing = None
        # Only now, so that the FLUSH which the notice sets off comes after all of them.
        for sender in senders:
            sender.tell(Op.STALE, (forwarder.key, stay))

    async def leave(self) -> None:
        """Have peers stop addressing this node, then see through what it still passes on."""
        async with trio.open_nursery() as nursery:
            for link in self._objects.links.remote():
                nursery.start_soon(_announce_leaving, link)
        self._flush_forwarders(None)
        while self.repairing or self.relays:
            await trio.sleep(0.005)

    def _flush_forwarders(self, towards: Link | None) -> None:
        for forwarder in self._forwarders:
            if forwarder.forwarded and towards in (None, forwarder.link):
                forwarder.went_stale()

    def _peer_leaving(self, link: Link, args: Any, body: bytes, reply_to: ReplyTo) -> None:
        link.open = False
        link.leaving = trio.Event()
        self._flush_forwarders(link)
        for route in self.routes:
            if route.link is link and route.followed:  # No STALE would come for it.
                route.went_stale()
        self._objects.spawn(_let_go, link, link.leaving, reply_to)

    def _pointing(self, link: Link, args: Any) -> Route | None:
        key, stay = args
        route = self.routes.get(key)
        return route if route and route.link is link and route.stay == stay else None

    def _stale(self, link: Link, args: Any, body: bytes, reply_to: ReplyTo) -> None:
        if route := self._pointing(link, args):
            route.went_stale()

    def _pause(self, link: Link, args: Any, body: bytes, reply_to: ReplyTo) -> None:
        if (route := self._pointing(link, args)) and route.paused is None:
            route.paused = trio.Event()

    def _resume(self, link: Link, args: Any, body: bytes, reply_to: ReplyTo) -> None:
        if route := self._pointing(link, args):
            route.resume()


async def _announce_leaving(link: Link) -> None:
    with contextlib.suppress(FrameworkError):
        await link.call(Op.LEAVING, None)


async def _let_go(link: Link, settled: trio.Event, reply_to: ReplyTo) -> None:
    # After one round trip, each route with a letter still inside that node has been told STALE
    # and has sent its FLUSH. The others are empty, and can look their object up afresh.
    with contextlib.suppress(FrameworkError):
        await link.call(Op.BARRIER, None)
    settled.set()
    reply_to.reply(b"", b"")
