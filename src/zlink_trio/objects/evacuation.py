"""The objects' part of a graceful stop: move what can move, then park or close the rest."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection
from math import inf
from typing import TYPE_CHECKING, Final

import trio

from zlink_trio.contracts import DeadlineExceeded, FrameworkError
from zlink_trio.hosting.lifecycle import ForceReason
from zlink_trio.objects import endings, retirement
from zlink_trio.objects.actor_cell import ActorCell
from zlink_trio.objects.blueprints import ACTOR_KIND, ENTRY, INSTANCE, USER
from zlink_trio.objects.cells import Cell
from zlink_trio.objects.holding import hold, seize
from zlink_trio.objects.placement import CLOSED
from zlink_trio.objects.records import label
from zlink_trio.objects.relocation import Departure
from zlink_trio.objects.units import has_own_turns, heads_unit, in_waves, unit_of

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects

log = logging.getLogger("zlink.objects")

_SETTLING_ROUNDS: Final = 8
# Points in the stop's time, as shares of it.
_SAFE_POINTS_BY: Final = 0.6
_MOVED_BY: Final = 0.7
_SETTLED_BY: Final = 0.76
_CLOSED_BY: Final = 0.82
_PARKED_BY: Final = 0.87
_ENDED_BY: Final = 0.9
# Lengths of time, likewise.
_SETTLING: Final = 0.08  # Busy queues keep idle objects from being parked for at most this.
_PATIENCE: Final = 0.04  # And rooms that are stuck keep actors from it for this.
_MOMENT: Final = 0.01


class Evacuation:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._at = objects.lifecycle.time_at
        self._settled_by: float | None = None
        self._begun: set[Cell] = set()
        self._dropped: list[Cell] = []  # Durable ones, whose last write may not have landed.

    async def run(self) -> None:
        """Rooms go first, since their ``on_closing`` may use actors; Entry Spots go last."""
        objects = self._objects
        objects.placement.set_willing(CLOSED)
        objects.placement.closed_for_good = True
        await objects.relocator.wait()
        overtime = min(1.0, self._seconds(_PATIENCE))
        waits_until = self._at(_SAFE_POINTS_BY)
        departure = Departure(
            objects, None, self._at(_MOVED_BY), waits_until, waits_until, overtime
        )
        moves = objects.lifecycle.relocate_on_stop
        if moves and departure.waiting():
            await objects.links.wait_for_discovered(
                min(departure.deadline, trio.current_time() + 2)
            )
        objects.placement.revives_until = self._at(_SETTLED_BY)
        with trio.move_on_at(self._at(_PARKED_BY)):
            for kinds in ((USER, INSTANCE), (ACTOR_KIND,)):
                if moves:
                    await departure.run()
                await self._let_queues_settle()
                await self._put_away(kinds)
            await self._put_away_stragglers()
        with trio.move_on_at(self._at(_ENDED_BY)):
            await self._put_away((ENTRY,), patient=True)
            await self._put_away_stragglers()
        objects.placement.revives_until = -inf
        self._report_losses()
        await objects.router.leave()

    def _seconds(self, share: float) -> float:
        return self._at(share) - self._at(0)

    def _by(self, share: float) -> float:
        """That point, but a moment from now at the soonest."""
        return max(self._at(share), trio.current_time() + self._seconds(_MOMENT))

    async def _let_queues_settle(self) -> None:
        """Give accepted work a moment to reach the objects that it calls, before any is parked."""
        if self._settled_by is None:
            soon = trio.current_time() + self._seconds(_SETTLING)
            self._settled_by = min(soon, self._at(_SETTLED_BY))

        async def finish_queue(cell: Cell) -> None:
            with contextlib.suppress(FrameworkError):
                await _run_dry(cell)
                async with hold(cell, urgent=False):
                    pass

        cells = self._objects.cells.values()
        with trio.move_on_at(self._settled_by):
            for _ in range(_SETTLING_ROUNDS):
                await trio.lowlevel.checkpoint_if_cancelled()
                busy = [cell for cell in cells if has_own_turns(cell) and cell.turns.busy]
                await in_waves(busy, finish_queue)

    async def _put_away(self, kinds: Collection[str], *, patient: bool = False) -> None:
        while cells := [
            cell
            for cell in self._objects.cells.values()
            if cell.blueprint.kind in kinds and cell not in self._begun and has_own_turns(cell)
        ]:
            self._begun.update(cells)
            await in_waves(cells, self._end, self._seconds(1 if patient else _PATIENCE))

    async def _put_away_stragglers(self) -> None:
        cells, router = self._objects.cells.values(), self._objects.router
        while any(cell.blueprint.kind != ENTRY for cell in cells) or router.has_parting():
            await self._put_away((USER, INSTANCE, ACTOR_KIND))
            await trio.sleep(0.01)

    async def _end(self, cell: Cell) -> None:
        try:
            await self._end_in_time(cell)
        except FrameworkError as error:
            if not cell.gone:
                log.error("%s cannot be parked: %s", label(cell.key), error)
                self._objects.lifecycle.mark_forced(ForceReason.STATE_NOT_SAVED)
                await retirement.abandon(cell, cell.saved)
        self._begun.discard(cell)

    async def _end_in_time(self, cell: Cell) -> None:
        with trio.move_on_at(self._by(_SETTLED_BY)):
            await _run_dry(cell)
        overrule_at = self._at(_SETTLED_BY)
        try:
            async with seize(cell, by=self._by(_CLOSED_BY), overrule_at=overrule_at) as turn:
                if has_own_turns(cell):
                    await endings.put_away(turn, cell, self._at(_CLOSED_BY))
        except DeadlineExceeded as error:
            if cell.owned and has_own_turns(cell):
                log.error("%s; it is cut off", error)
                self._objects.lifecycle.mark_forced(ForceReason.DEADLINE_EXCEEDED)
                self._dropped += [c for c in unit_of(cell) if c.durable]
                await endings.salvage(cell)

    def _report_losses(self) -> None:
        objects = self._objects
        cells = objects.cells.values()
        unsaved = [cell for cell in (*cells, *self._dropped) if cell.has_unsaved_state]
        for cell in unsaved[:20]:
            log.error("the state of %s was not saved", label(cell.key))
        if unsaved:
            log.error("the state of %d objects was not saved", len(unsaved))
            objects.lifecycle.mark_forced(ForceReason.STATE_NOT_SAVED)
        elif cells:
            objects.lifecycle.mark_forced(ForceReason.DEADLINE_EXCEEDED)


async def _run_dry(cell: Cell) -> None:
    """Let the letters that are waiting now have their turns. An actor gets one in each round."""
    if cell.starting:  # The letter that starts it is put in its mailbox only afterwards.
        async with hold(cell):
            pass
    unit = unit_of(cell) if heads_unit(cell) else []
    waiting = [len(actor.inbox or ()) for actor in unit if isinstance(actor, ActorCell)]
    for _ in range(max([bool(cell.inbox), *waiting])):
        async with hold(cell, urgent=False):
            pass
