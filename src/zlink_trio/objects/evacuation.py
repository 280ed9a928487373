"""Empties a node: ``relocate()``, and the objects' part of a graceful stop."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Final

import attrs
import trio

from zlink_trio.contracts import (
    DataLost,
    FrameworkError,
    InternalFailure,
)
from zlink_trio.hosting.lifecycle import ForceReason, HostState
from zlink_trio.hosting.runtime import BlockedReason, RelocationResult
from zlink_trio.objects import activation, endings
from zlink_trio.objects.cells import ActorCell, Cell, SpotCell
from zlink_trio.objects.links import Link
from zlink_trio.objects.placement import CLOSED, OPEN, RELUCTANT
from zlink_trio.objects.records import label
from zlink_trio.objects.state import StateTooLarge
from zlink_trio.objects.turns import Turn, hold, seize

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects

log = logging.getLogger("zlink.objects")

_AT_ONCE: Final = 48
_STRAGGLER_SECONDS: Final = 0.1  # After this, slow objects no longer count towards _AT_ONCE.
_ATTEMPT_SECONDS: Final = 10.0
_SETTLING_ROUNDS: Final = 8
# Shares of the stop's time.
_SAFE_POINTS_BY: Final = 0.6
_MOVED_BY: Final = 0.7
_SETTLED_BY: Final = 0.76
_SETTLING: Final = 0.08  # The longest that busy queues keep idle objects from being parked.
_CLOSED_BY: Final = 0.82
_PARKED_BY: Final = 0.9


@attrs.define
class _Run:
    """One attempt to move everything that can move."""

    version: int | None
    deadline: float
    safe_points_by: float
    overtime: float = 1.0  # For a handover that is under way at the deadline.
    moved: int = 0
    stuck: dict[Cell, BlockedReason] = attrs.Factory(dict)
    result: RelocationResult = attrs.Factory(RelocationResult)
    done: trio.Event = attrs.Factory(trio.Event)


class Evacuation:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._relocation: _Run | None = None
        self._settled_by: float | None = None
        self.awaited: dict[Cell, trio.Event] = {}  # Spots whose safe point a move waits for.
        objects.lifecycle.watch(self._host_changed)

    async def relocate(self, version: int | None, timeout: float) -> RelocationResult:
        run = self._relocation
        if run is None:
            deadline = trio.current_time() + timeout
            run = self._relocation = _Run(version, deadline, deadline)
            self._objects.placement.set_willing(CLOSED)
            self._objects.lifecycle.enter(HostState.RELOCATING)
            self._objects.spawn(self._relocate, run)
        elif run.version != version:
            return RelocationResult(reason=BlockedReason.OPERATION_IN_PROGRESS)
        await run.done.wait()
        return run.result

    async def drain(self) -> None:
        """Move what can move, then park or close the rest: rooms, their actors, Entry Spots."""
        objects = self._objects
        lifecycle = objects.lifecycle
        objects.placement.set_willing(CLOSED)
        objects.placement.closed_for_good = True
        if self._relocation is not None:
            await self._relocation.done.wait()
        overtime = min(1.0, lifecycle.time_at(0.04) - lifecycle.drain_began)
        run = _Run(None, lifecycle.time_at(_MOVED_BY), lifecycle.time_at(_SAFE_POINTS_BY), overtime)
        if lifecycle.relocate_on_stop and self._units(run):
            await objects.links.wait_for_discovered(min(run.deadline, trio.current_time() + 2))
        with trio.move_on_at(lifecycle.time_at(_PARKED_BY)):
            for kinds in (("user", "instance"), ("actor",), ("entry",)):
                if lifecycle.relocate_on_stop:
                    await self._move_all(run)
                await self._let_queues_settle()
                with trio.move_on_at(lifecycle.time_at(_CLOSED_BY + 0.025 * _STEP[kinds[0]])):
                    await self._put_away(kinds)
        self._report_losses()
        await objects.router.leave()

    async def _let_queues_settle(self) -> None:
        """Give accepted work a moment to reach the objects that it calls, before any is parked."""
        objects = self._objects
        lifecycle = objects.lifecycle
        if self._settled_by is None:
            moment = lifecycle.time_at(_SETTLING) - lifecycle.drain_began
            self._settled_by = min(trio.current_time() + moment, lifecycle.time_at(_SETTLED_BY))

        async def finish_queue(cell: Cell) -> None:
            with contextlib.suppress(FrameworkError):
                await _run_dry(cell)
                async with hold(cell, urgent=False):
                    pass

        for _ in range(_SETTLING_ROUNDS):
            busy = [cell for cell in objects.cells.values() if _is_alone(cell) and cell.turns.busy]
            if trio.current_time() >= self._settled_by or not busy:
                return
            await self._in_waves(busy, finish_queue, self._settled_by)

    def _report_losses(self) -> None:
        objects = self._objects
        cells = objects.cells.values()
        unsaved = [cell for cell in cells if cell.blueprint.state and not cell.durable]
        for cell in unsaved[:20]:
            log.error("the state of %s was not saved", label(cell.key))
        if unsaved:
            log.error("the state of %d objects was not saved", len(unsaved))
            objects.lifecycle.mark_forced(ForceReason.STATE_NOT_SAVED)
        elif cells:
            objects.lifecycle.mark_forced(ForceReason.DEADLINE_EXCEEDED)

    def _host_changed(self, state: HostState) -> None:
        if state is HostState.DRAINING:
            placement = self._objects.placement
            placement.set_willing(min(placement.willing, RELUCTANT))
            self._objects.links.note_change()
            for waiting in self.awaited.values():
                waiting.set()

    async def _relocate(self, run: _Run) -> None:
        objects = self._objects
        stopping = objects.lifecycle.stop_requested
        reasons: list[BlockedReason] = []
        while not stopping.is_set():
            changed = objects.links.changed
            await self._move_all(run)
            reasons = [reason for cell, reason in run.stuck.items() if not cell.gone]
            if BlockedReason.TARGET_UNAVAILABLE not in reasons:
                break
            with trio.move_on_at(min(run.deadline, trio.current_time() + 0.25)):
                await changed.wait()
            if trio.current_time() >= run.deadline:
                break
            run.stuck = {
                c: r for c, r in run.stuck.items() if r is BlockedReason.STATE_INCOMPATIBLE
            }
        if self._units(run):
            reasons.append(BlockedReason.DEADLINE_EXCEEDED)
        if stopping.is_set():
            reasons.insert(0, BlockedReason.SHUTDOWN_REQUESTED)
        else:
            objects.placement.set_willing(OPEN if reasons else CLOSED)
            objects.lifecycle.enter(HostState.SERVING if reasons else HostState.RELOCATED)
        remaining = sum(map(_is_unit, objects.cells.values()))
        run.result = RelocationResult(run.moved, remaining, next(iter(reasons), None))
        self._relocation = None
        run.done.set()

    def _units(self, run: _Run) -> list[Cell]:
        cells = self._objects.cells.values()
        return [c for c in cells if c.blueprint.movable and _is_unit(c) and c not in run.stuck]

    def _is_over(self, run: _Run) -> bool:
        interrupted = run is self._relocation and self._objects.lifecycle.stop_requested.is_set()
        return interrupted or trio.current_time() >= run.deadline

    async def _move_all(self, run: _Run) -> None:
        while (units := self._units(run)) and not self._is_over(run):
            await self._in_waves(units, lambda cell: self._move(cell, run), run.deadline)

    async def _put_away(self, kinds: tuple[str, ...]) -> None:
        objects = self._objects
        failed: set[Cell] = set()

        async def put_away(cell: Cell) -> None:
            try:
                await _run_dry(cell)
                async with seize(cell) as turn:
                    if _is_alone(cell):
                        await endings.put_away(turn, cell, objects.lifecycle.time_at(_CLOSED_BY))
            except FrameworkError as error:
                if not cell.gone:
                    log.error("%s cannot be parked: %s", label(cell.key), error)
                    failed.add(cell)
                    await self._give_up(cell)

        while cells := [
            cell
            for cell in objects.cells.values()
            if cell.blueprint.kind in kinds and cell not in failed and _is_alone(cell)
        ]:
            await self._in_waves(cells, put_away, float("inf"))

    async def _give_up(self, cell: Cell) -> None:
        self._objects.lifecycle.mark_forced(ForceReason.STATE_NOT_SAVED)
        await endings.abandon(cell, cell.saved)

    async def _in_waves(
        self, cells: Iterable[Cell], work: Callable[[Cell], Awaitable[None]], deadline: float
    ) -> None:
        """Work on a few at a time, so that each is paused briefly. A slow one holds up no other.

        The work runs apart from this task: it must not be cancelled halfway through a handover.
        """
        active: set[Cell] = set()
        recent: set[Cell] = set()
        progress = trio.Event()

        async def one(cell: Cell) -> None:
            try:
                await work(cell)
            finally:
                active.discard(cell)
                recent.discard(cell)
                if not active or len(recent) == _AT_ONCE // 2:
                    progress.set()

        with trio.move_on_at(deadline):
            for cell in cells:
                if len(recent) >= _AT_ONCE:
                    progress = trio.Event()
                    with trio.move_on_after(_STRAGGLER_SECONDS) as waiting:
                        await progress.wait()
                    if waiting.cancelled_caught:
                        recent.clear()
                active.add(cell)
                recent.add(cell)
                self._objects.spawn(one, cell)
            while active:
                progress = trio.Event()
                await progress.wait()

    async def _move(self, cell: Cell, run: _Run) -> None:
        """Move one unit to the newest peer that takes it, or note in ``run`` why it stays."""
        objects = self._objects
        refused: set[Link] = set()
        reason = BlockedReason.TARGET_UNAVAILABLE
        while not cell.gone and _is_unit(cell):
            if self._is_over(run):
                reason = BlockedReason.DEADLINE_EXCEEDED
                break
            targets = objects.placement.targets(_unit(cell), run.version)
            target = next((link for link in targets if link not in refused), None)
            if target is None:
                break
            try:
                if await self._move_at_safe_point(cell, target, run):
                    run.moved += 1
            except FrameworkError as error:
                if cell.gone:
                    return
                log.warning("%s did not move to %s: %s", label(cell.key), target.node, error)
                refused.add(target)
                if _is_lasting(error):
                    reason = BlockedReason.STATE_INCOMPATIBLE
                elif not objects.locations.available:
                    reason = BlockedReason.STORE_UNAVAILABLE
        else:
            return
        run.stuck[cell] = reason

    async def _move_at_safe_point(self, cell: Cell, target: Link, run: _Run) -> bool:
        async with contextlib.AsyncExitStack() as stack:
            if (
                isinstance(cell, SpotCell)
                and cell.pinned
                and trio.current_time() < run.safe_points_by
            ):
                await stack.enter_async_context(self._safe_point(cell, run))
                if cell.pinned:
                    return False
            turn = await stack.enter_async_context(seize(cell))
            pinned = isinstance(cell, SpotCell) and cell.pinned
            if not _is_unit(cell) or self._is_over(run):
                return False
            if pinned and trio.current_time() < run.safe_points_by:
                return False
            deadline = min(run.deadline + run.overtime, trio.current_time() + _ATTEMPT_SECONDS)
            cells = _unit(cell)
            await self._send(turn, cells, target, deadline)
        await self._objects.moves.clean_up(cells)
        return True

    async def _send(self, turn: Turn, cells: list[Cell], target: Link, deadline: float) -> None:
        objects = self._objects
        began = trio.current_time()
        try:
            size = await objects.moves.send(turn, cells, target, deadline)
        except FrameworkError:
            objects.meters.relocated(cells[0], "failed", began, 0)
            raise
        objects.meters.relocated(cells[0], "completed", began, size)

    @contextlib.asynccontextmanager
    async def _safe_point(self, spot: SpotCell, run: _Run) -> Any:
        """Wait until the Spot allows its move. Its queue stays held from that very turn on."""
        reached = self.awaited[spot] = trio.Event()
        with trio.move_on_at(run.safe_points_by):
            while not (reached.is_set() or spot.gone or self._is_over(run)):
                with trio.move_on_after(0.1):
                    await reached.wait()
        held = self.awaited.pop(spot, None) is None
        try:
            yield
        finally:
            if held:
                spot.turns.held -= 1
                spot.turns.wake()

    def reach_safe_point(self, spot: SpotCell) -> None:
        spot.pinned = False
        if (waiting := self.awaited.pop(spot, None)) is not None:
            spot.turns.held += 1
            waiting.set()

    def shuffle(self, cell: Any) -> None:
        """For tests: move the unit of ``cell`` before its next turn, or rebuild it in place."""
        if isinstance(cell, ActorCell) and cell.spot is not None and not cell.spot.is_entry:
            cell = cell.spot
        stopping = self._objects.lifecycle.stop_requested.is_set()
        if cell.live and cell.blueprint.state and not (cell.turns.held or stopping):
            cell.turns.held += 1
            self._objects.spawn(self._shuffle, cell, cell.turns)

    async def _shuffle(self, cell: Cell, turns: Any) -> None:
        objects = self._objects
        cells = []
        try:
            async with hold(cell) as turn:
                pinned = isinstance(cell, SpotCell) and cell.pinned
                if cell.live and _is_unit(cell) and not (turn.turns.away or pinned):
                    if targets := objects.placement.targets(_unit(cell), None):
                        unit = _unit(cell)
                        await self._send(turn, unit, targets[0], trio.current_time() + 10)
                        cells = unit
                    else:
                        await _rebuild(turn, _unit(cell))
        except FrameworkError as error:
            if _is_lasting(error):
                extra = {"zlink_handler_error": True}
                log.error("%s cannot move", label(cell.key), exc_info=error, extra=extra)
        finally:
            turns.held -= 1
            turns.wake()
        await objects.moves.clean_up(cells)


_STEP: Final = {"user": 1, "actor": 2, "entry": 3}


def _is_alone(cell: Cell) -> bool:
    """Whether ``cell`` has turns of its own: any Spot, or an actor that is in no room."""
    return not isinstance(cell, ActorCell) or cell.turns is cell.own


def _is_unit(cell: Cell) -> bool:
    return _is_alone(cell) and cell.blueprint.kind != "entry"


def _unit(cell: Cell) -> list[Cell]:
    return [cell, *cell.members.values()] if isinstance(cell, SpotCell) else [cell]


def _is_lasting(error: FrameworkError) -> bool:
    """Whether a move failed because of the state or the code, rather than the moment."""
    return isinstance(error, DataLost | InternalFailure | StateTooLarge)


async def _run_dry(cell: Cell) -> None:
    """Let the letters that are waiting now have their turns. A member gets one in each round."""
    members = _unit(cell)[1:] if _is_unit(cell) else []
    actors = [cell] if isinstance(cell, ActorCell) else members
    for _ in range(max([bool(cell.inbox), *(len(actor.inbox or ()) for actor in actors)])):
        async with hold(cell, urgent=False):
            pass


async def _rebuild(turn: Turn, cells: list[Cell]) -> None:
    await turn.commit()
    for cell in reversed(cells):
        header, state = activation.read_image(cell, cell.capture())
        timers = cell.timers if isinstance(cell, SpotCell) else None
        progress = timers.progress() if timers else {}
        await endings.dispose(cell)
        await activation.construct(cell, state)
        await activation.initialize(cell, header)
        if timers is not None:
            timers.carry_on(progress, trio.current_time())
