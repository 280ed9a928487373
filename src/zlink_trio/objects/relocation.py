"""Moves all that can move to the newest peers, for ``relocate()`` and for a graceful stop."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncIterator
from math import inf
from typing import TYPE_CHECKING, Final

import attrs
import trio

from zlink_trio.contracts import DataLost, FrameworkError, InternalFailure, Unavailable
from zlink_trio.hosting.lifecycle import HostState
from zlink_trio.hosting.runtime import BlockedReason, RelocationResult
from zlink_trio.objects.cells import Cell
from zlink_trio.objects.holding import longest_hold, seize
from zlink_trio.objects.links import Link
from zlink_trio.objects.placement import CLOSED, OPEN
from zlink_trio.objects.records import label
from zlink_trio.objects.spot_cell import SpotCell
from zlink_trio.objects.state import StateTooLarge
from zlink_trio.objects.turns import Turn
from zlink_trio.objects.units import heads_unit, in_waves, is_pinned, unit_of

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects

log = logging.getLogger("zlink.objects")

ATTEMPT_SECONDS: Final = 10.0
_RETRY_SECONDS: Final = 6.0  # Long enough for a gateway that has fallen silent to count as lost.


def is_lasting(error: FrameworkError) -> bool:
    """Whether a move failed because of the state or the code, rather than the moment."""
    return isinstance(error, DataLost | InternalFailure | StateTooLarge)


async def move_unit(turn: Turn, target: Link, deadline: float) -> list[Cell]:
    """Move the unit whose ``turn`` this is. Gives the cells left behind, to be cleaned up."""
    objects = target.objects
    cells = unit_of(turn.cell)
    began = trio.current_time()
    try:
        size = await objects.moves.send(turn, cells, target, deadline)
    except FrameworkError:
        objects.meters.relocated(turn.cell, "failed", began, 0)
        raise
    objects.meters.relocated(turn.cell, "completed", began, size)
    return cells


@attrs.define
class Departure:
    """One attempt to move every unit. ``stuck`` has those that stay, with the reason."""

    objects: Objects
    version: int | None
    deadline: float
    safe_points_by: float
    overrule_at: float = inf  # When released turns stop holding a move up.
    overtime: float = 1.0  # For a handover that is under way at the deadline.
    called_off: trio.Event = attrs.Factory(trio.Event)
    moved: int = 0
    stuck: dict[Cell, BlockedReason] = attrs.Factory(dict)

    @property
    def is_over(self) -> bool:
        return self.called_off.is_set() or trio.current_time() >= self.deadline

    def waiting(self) -> list[Cell]:
        cells = self.objects.cells.values()
        return [c for c in cells if c.blueprint.movable and heads_unit(c) and c not in self.stuck]

    async def run(self) -> None:
        async def until_over(scope: trio.CancelScope) -> None:
            await self.called_off.wait()
            scope.deadline = min(scope.deadline, trio.current_time() + self.overtime)

        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.deadline = self.deadline
            nursery.start_soon(until_over, nursery.cancel_scope)
            while (units := self.waiting()) and not self.is_over:
                await in_waves(units, self._move)
            nursery.cancel_scope.cancel()

    async def _move(self, cell: Cell) -> None:
        objects = self.objects
        refused: set[Link] = set()
        may_pass: set[Link] = set()
        retry_until = trio.current_time() + _RETRY_SECONDS
        reason = BlockedReason.TARGET_UNAVAILABLE
        while not cell.gone and heads_unit(cell):
            targets = objects.placement.targets(unit_of(cell), self.version)
            target = next((link for link in targets if link not in refused), None)
            if target is None and may_pass:
                refused, may_pass = refused - may_pass, set()
                await trio.sleep(0.25)
                continue
            if self.is_over or target is None:
                self.stuck[cell] = BlockedReason.DEADLINE_EXCEEDED if self.is_over else reason
                return
            early = trio.current_time() < retry_until
            try:
                await self._attempt(cell, target)
            except FrameworkError as error:
                if cell.gone:
                    return
                log.warning("%s did not move to %s: %s", label(cell.key), target.node, error)
                refused.add(target)
                if is_lasting(error):
                    reason = BlockedReason.STATE_INCOMPATIBLE
                elif not objects.locations.available:
                    reason = BlockedReason.STORE_UNAVAILABLE
                elif isinstance(error, Unavailable) and error.is_retriable and early:
                    may_pass.add(target)

    async def _attempt(self, cell: Cell, target: Link) -> None:
        async with self._safe_point(cell):
            if self.is_over or self._must_wait(cell):
                return
            async with seize(cell, by=self.deadline, overrule_at=self.overrule_at) as turn:
                if self.is_over or self._must_wait(cell) or not heads_unit(cell):
                    return
                deadline = min(self.deadline + self.overtime, trio.current_time() + ATTEMPT_SECONDS)
                left_behind = await move_unit(turn, target, deadline)
        self.moved += 1
        await self.objects.moves.clean_up(left_behind)

    def _must_wait(self, cell: Cell) -> bool:
        return is_pinned(cell) and trio.current_time() < self.safe_points_by

    @contextlib.asynccontextmanager
    async def _safe_point(self, cell: Cell) -> AsyncIterator[None]:
        """Wait until a Spot allows its move. Its queue stays held from that very turn on."""
        reached = trio.Event()
        if self._must_wait(cell):
            awaited = self.objects.relocator.awaited
            awaited[cell] = reached
            while self._must_wait(cell) and not (reached.is_set() or cell.gone or self.is_over):
                with trio.move_on_at(min(self.safe_points_by, trio.current_time() + 0.1)):
                    await reached.wait()
            awaited.pop(cell, None)
        with contextlib.ExitStack() as held:
            if reached.is_set():
                held.callback(cell.turns.let_run)
                self.objects.later(longest_hold(cell), held.close)
            yield


class Relocator:
    """``FrameworkRuntime.relocate()``."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._departure: Departure | None = None
        self._result = RelocationResult()
        self._done = trio.Event()
        self.awaited: dict[Cell, trio.Event] = {}  # Spots whose safe point a move waits for.

    async def relocate(self, version: int | None, timeout: float) -> RelocationResult:
        objects = self._objects
        if self._departure is None:
            deadline = trio.current_time() + timeout
            stopping = objects.lifecycle.stop_requested
            self._departure = Departure(objects, version, deadline, deadline, called_off=stopping)
            self._done = trio.Event()
            objects.placement.set_willing(CLOSED)
            objects.lifecycle.enter(HostState.RELOCATING)
            objects.spawn(self._run, self._departure)
        elif self._departure.version != version:
            return RelocationResult(reason=BlockedReason.OPERATION_IN_PROGRESS)
        await self.wait()
        return self._result

    async def wait(self) -> None:
        if self._departure is not None:
            await self._done.wait()

    def reach_safe_point(self, spot: SpotCell) -> None:
        spot.pinned = False
        if (waiting := self.awaited.pop(spot, None)) is not None:
            spot.turns.held += 1
            waiting.set()

    async def _run(self, departure: Departure) -> None:
        objects = self._objects
        reasons = await self._move_as_targets_appear(departure)
        if departure.waiting():
            reasons.append(BlockedReason.DEADLINE_EXCEEDED)
        if departure.called_off.is_set():
            reasons.insert(0, BlockedReason.SHUTDOWN_REQUESTED)
        else:
            objects.placement.set_willing(OPEN if reasons else CLOSED)
            objects.lifecycle.enter(HostState.SERVING if reasons else HostState.RELOCATED)
        remaining = sum(map(heads_unit, objects.cells.values()))
        self._result = RelocationResult(departure.moved, remaining, next(iter(reasons), None))
        self._departure = None
        self._done.set()

    async def _move_as_targets_appear(self, departure: Departure) -> list[BlockedReason]:
        while True:
            changed = self._objects.links.changed
            await departure.run()
            stuck = {cell: reason for cell, reason in departure.stuck.items() if not cell.gone}
            if BlockedReason.TARGET_UNAVAILABLE in stuck.values():
                with trio.move_on_at(min(departure.deadline, trio.current_time() + 0.25)):
                    await changed.wait()
            if BlockedReason.TARGET_UNAVAILABLE not in stuck.values() or departure.is_over:
                return list(stuck.values())
            departure.stuck = {
                c: r for c, r in stuck.items() if r is BlockedReason.STATE_INCOMPATIBLE
            }
