"""A unit is what moves as one: a Spot with its members, or an actor that is in no room."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from math import inf
from typing import Final

import trio

from zlink_trio.objects.actor_cell import ActorCell
from zlink_trio.objects.blueprints import ENTRY
from zlink_trio.objects.cells import Cell
from zlink_trio.objects.spot_cell import SpotCell

_AT_ONCE: Final = 48
_STRAGGLER_SECONDS: Final = 0.1  # After this, slow objects no longer count towards _AT_ONCE.


def has_own_turns(cell: Cell) -> bool:
    return not isinstance(cell, ActorCell) or cell.turns is cell.own


def heads_unit(cell: Cell) -> bool:
    return has_own_turns(cell) and cell.blueprint.kind != ENTRY


def unit_of(head: Cell) -> list[Cell]:
    return [head, *head.members.values()] if isinstance(head, SpotCell) else [head]


def is_pinned(cell: Cell) -> bool:
    return isinstance(cell, SpotCell) and cell.pinned


async def in_waves(
    cells: Sequence[Cell], work: Callable[[Cell], Awaitable[None]], patience: float = inf
) -> None:
    """Work on a few at a time, so that each is paused briefly. A slow one holds up no other.

    It returns when all are done, or none has finished for ``patience`` seconds. The work runs apart
    from this task and outlives the call, since it must not be cancelled halfway through a handover.
    """
    active = 0
    recent: set[Cell] = set()
    progress = trio.Event()

    async def one(cell: Cell) -> None:
        nonlocal active
        try:
            await work(cell)
        finally:
            active -= 1
            recent.discard(cell)
            if len(recent) <= _AT_ONCE // 2:
                progress.set()

    async def progressed(seconds: float) -> bool:
        nonlocal progress
        progress = trio.Event()
        with trio.move_on_after(seconds):
            await progress.wait()
        return progress.is_set()

    for cell in cells:
        if len(recent) >= _AT_ONCE and not await progressed(_STRAGGLER_SECONDS):
            recent.clear()
        active += 1
        recent.add(cell)
        cell.objects.spawn(one, cell)
    recent.clear()
    while active and await progressed(patience):
        pass
