"""One thing at a time: the queue of a Spot with its members, or of an actor that is in no room."""

from __future__ import annotations

import contextlib
import itertools
import logging
import uuid
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from math import inf
from typing import TYPE_CHECKING, Any, Final

import trio

from zlink_trio.contracts import FrameworkError, InvalidOperation, Unavailable
from zlink_trio.contracts.origin import Origin
from zlink_trio.mesh.waiter import ReplyTo, Waiter
from zlink_trio.objects.ledger import Ledger
from zlink_trio.objects.records import label

if TYPE_CHECKING:
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.runtime import Objects

log = logging.getLogger("zlink.objects")

MAX_RELEASED: Final = 16384

_TOKEN_PREFIX: Final = uuid.uuid4().hex[:12]
_tokens = itertools.count()


class Turns:
    """A lock with a queue of jobs: objects with a letter, due timers, tasks that want a turn.

    ``away`` counts work that is half done and will be back: a released turn, a seat held for an
    actor, an actor between two Spots. An object moves or ends only when there is none. ``released``
    has those that the application released. ``held`` keeps ordinary jobs waiting.
    """

    __slots__ = (
        "away",
        "busy",
        "closed",
        "current",
        "held",
        "ledger",
        "objects",
        "queue",
        "released",
        "urgent",
    )

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.queue: deque[Any] | None = None
        self.urgent: deque[Grant] | None = None
        self.busy = False
        self.current: Turn | None = None
        self.away = self.held = 0
        self.released: dict[Turn, None] | None = None
        self.closed = False
        self.ledger: Ledger | None = None

    def push(self, job: Any) -> None:
        if self.queue is None:
            self.queue = deque()
        self.queue.append(job)
        if not self.busy:
            self.wake()

    def push_urgent(self, job: Grant) -> None:
        if self.urgent is None:
            self.urgent = deque()
        self.urgent.append(job)
        self.wake()

    def wake(self) -> None:
        if not self.busy and (self.urgent or (self.queue and not self.held)):
            self.busy = True
            self.objects.scheduler.wake(self)

    def let_run(self) -> None:
        """Take back one ``held``."""
        self.held -= 1
        self.wake()

    @contextlib.contextmanager
    def one_away(self, turn: Turn | None) -> Iterator[None]:
        """Count a released turn, given if it is the application's. Too many hold the queue."""
        self.away += 1
        if turn is not None:
            self.released = self.released or {}
            self.released[turn] = None
            if len(self.released) == MAX_RELEASED:
                self.held += 1
        try:
            yield
        finally:
            self.away -= 1
            if turn is not None and self.released:
                if len(self.released) == MAX_RELEASED:
                    self.let_run()
                del self.released[turn]
                self.released = self.released or None

    def next_job(self) -> Any:
        if self.urgent:
            return self.urgent.popleft()
        if self.queue:
            return None if self.held else self.queue.popleft()
        self.queue = self.urgent = None
        return None

    def gate(self) -> Ledger:
        if self.ledger is None:
            self.ledger = Ledger(self)
        return self.ledger

    def close(self) -> None:
        """Run nothing more, and let nothing more out."""
        self.closed = True
        self.held += 1
        jobs = [*(self.urgent or ()), *(self.queue or ())]
        self.queue = self.urgent = None
        for job in jobs:
            if type(job) is Grant:
                job.refuse()
        self.gate().close()  # With a ledger, nothing takes the short way out.


class Grant:
    """A task's place in the queue. The turn is handed to it when it comes up."""

    __slots__ = ("refused", "task", "turn")

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.task: trio.lowlevel.Task | None = trio.lowlevel.current_task()
        self.refused = False

    def hand_over(self) -> bool:
        if self.task is None:
            return False
        self.turn.holding = True
        self.turn.turns.current = self.turn
        self._wake(self.task)
        return True

    def refuse(self) -> None:
        if self.task is not None:
            self.refused = True
            self._wake(self.task)

    def withdraw(self, raise_cancel: object) -> trio.lowlevel.Abort:
        self.task = None
        return trio.lowlevel.Abort.SUCCEEDED

    def _wake(self, task: trio.lowlevel.Task) -> None:
        self.task = None
        trio.lowlevel.reschedule(task)


class Turn(Origin):
    """One job's hold on its ``Turns``. All that the job sends out passes through here.

    ``has_caller`` says that somebody hears if it fails, and ``recurs`` that it is a periodic tick.
    """

    __slots__ = ("cell", "has_caller", "holding", "is_released", "recurs", "token", "turns")

    def __init__(self, cell: Cell, turns: Turns, upstream: str = "", holding: bool = False) -> None:
        self.upstream = upstream
        self.cell = cell
        self.turns = turns
        self.token = ""
        self.holding = holding
        self.has_caller = self.is_released = self.recurs = False
        if holding:
            turns.current = self
            cell.recent_turns += 1
            cell.blueprint.recent_turns += 1

    def end(self) -> None:
        """Let the next job run."""
        if self.holding:
            self.holding = self.turns.busy = False
            self.turns.current = None
            self.turns.wake()

    async def take(self, *, urgent: bool = True) -> None:
        """Wait for the turn. Raises ``Unavailable`` if the object has gone from this node."""
        turns = self.turns
        grant = Grant(self)
        if not turns.closed:
            (turns.push_urgent if urgent else turns.push)(grant)
            await trio.lowlevel.wait_task_rescheduled(grant.withdraw)
        if turns.closed:
            raise self._gone()

    @contextlib.asynccontextmanager
    async def released(self, *, by_application: bool = False) -> AsyncIterator[None]:
        """Let other jobs run during the block. Nothing after it runs without the turn."""
        await self.commit()
        if not self.holding:
            raise InvalidOperation("another task has released this turn already")
        turns = self.turns
        self.is_released = True
        with turns.one_away(self if by_application else None):
            self.end()
            try:
                yield
            finally:
                with turns.objects.scheduler.shielded():
                    await self.take()
                self.is_released = False

    def chain(self) -> str:
        if not self.token:
            self.token = f"{_TOKEN_PREFIX}{next(_tokens):x}:"
        return f"{self.upstream}{self.token}{label(self.cell.key)}\n"

    def refuse_cycle(self, chain: str, key: str) -> None:
        """Raise if the call with this ``chain`` was made, directly or not, by this turn."""
        if self.token and (start := chain.find(self.token)) >= 0:
            names = [line.partition(":")[2] for line in chain[start:].split("\n")[:-1]]
            raise InvalidOperation(
                "this call would wait for a turn that its own chain holds: "
                + " -> ".join([*names, label(key)])
                + "; use send, or call inside release_turn()"
            )

    @property
    def gated(self) -> bool:
        turns = self.turns
        if turns.closed or self.cell.gone or not turns.objects.fence.is_open:
            return self.holding or self.is_released
        return self.holding and turns.ledger is not None

    def emit(
        self,
        action: Callable[..., object],
        arguments: tuple[Any, ...],
        otherwise: Callable[[FrameworkError], object] | None = None,
        *,
        settled: bool = False,
    ) -> None:
        """Do ``action`` once it may be seen outside; if it never may, tell ``otherwise`` why.

        Unless ``settled``, it stands or falls with the changes since the last commit point.
        """
        turns = self.turns
        objects = turns.objects
        if turns.closed or self.cell.gone:
            if otherwise is not None:
                otherwise(self._gone())
        elif turns.ledger is None and objects.alarms.now() < objects.fence.open_until:
            action(*arguments)
        else:
            turns.gate().hold((action, arguments, otherwise), self.holding and not settled)

    def answer(self, reply_to: ReplyTo, head: bytes, body: bytes) -> None:
        """End with a commit point, and reply once that is saved."""
        turns = self.turns
        objects = turns.objects
        ledger, here = turns.ledger, not self.cell.gone
        if ledger is None and here and objects.alarms.now() < objects.fence.open_until:
            reply_to.reply(head, body)
        elif ledger is not None and here and self.holding and not turns.closed:
            ledger.settle((reply_to.reply, (head, body), reply_to.fail), self.has_caller)
        else:
            self.emit(reply_to.reply, (head, body), reply_to.fail, settled=True)

    def settle(self) -> None:
        """A commit point: from here on the changes so far stand, or fail, with their output."""
        if self.turns.ledger is not None and self.holding:
            self.turns.ledger.settle(recurs=self.recurs)

    def undo(self) -> None:
        """Go back to the last commit point."""
        if self.turns.ledger is not None and self.holding:
            self.turns.ledger.undo()

    def conclude(self) -> None:
        """A commit point with nobody to tell if it fails."""
        try:
            self.settle()
        except FrameworkError as error:
            log.error("a turn of %s was undone: %s", label(self.cell.key), error)
            self.undo()

    def step_aside(self) -> bool:
        """End a job that a runner started. Gives whether the runner may start the next one."""
        if not self.holding:
            return False
        self.holding = False
        self.turns.current = None
        return True

    async def commit(self) -> None:
        """A commit point that is waited for."""
        if self.gated:
            saved = Waiter(self.turns.objects.alarms, inf)
            self.answer(saved, b"", b"")
            await saved.wait()

    def _gone(self) -> FrameworkError:
        return Unavailable(f"{label(self.cell.key)} is no longer on this node", may_have_run=True)
