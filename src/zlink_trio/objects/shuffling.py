"""The test kit's switch: move each unit after every turn, or with no peer rebuild it in place."""

from __future__ import annotations

import logging

import trio

from zlink_trio.contracts import FrameworkError
from zlink_trio.objects import activation, retirement
from zlink_trio.objects.actor_cell import ActorCell
from zlink_trio.objects.cells import Cell
from zlink_trio.objects.holding import hold
from zlink_trio.objects.records import label
from zlink_trio.objects.relocation import ATTEMPT_SECONDS, is_lasting, move_unit
from zlink_trio.objects.spot_cell import SpotCell
from zlink_trio.objects.turns import Turn, Turns
from zlink_trio.objects.units import heads_unit, is_pinned, unit_of

log = logging.getLogger("zlink.objects")


def shuffle(cell: Cell) -> None:
    if isinstance(cell, ActorCell) and cell.spot is not None and not cell.spot.is_entry:
        cell = cell.spot
    stopping = cell.objects.lifecycle.stop_requested.is_set()
    if cell.live and cell.blueprint.state and not (cell.turns.held or stopping):
        cell.turns.held += 1
        cell.objects.spawn(_shuffle, cell, cell.turns)


async def _shuffle(cell: Cell, held: Turns) -> None:
    objects = cell.objects
    left_behind = []
    try:
        async with hold(cell) as turn:
            if cell.live and heads_unit(cell) and not (turn.turns.away or is_pinned(cell)):
                if targets := objects.placement.targets(unit_of(cell), None):
                    deadline = trio.current_time() + ATTEMPT_SECONDS
                    left_behind = await move_unit(turn, targets[0], deadline)
                else:
                    await _rebuild(turn)
    except FrameworkError as error:
        if is_lasting(error):
            extra = {"zlink_handler_error": True}
            log.error("%s cannot move", label(cell.key), exc_info=error, extra=extra)
    finally:
        held.let_run()
    await objects.moves.clean_up(left_behind)


async def _rebuild(turn: Turn) -> None:
    await turn.commit()
    for cell in reversed(unit_of(turn.cell)):
        header, state = activation.read_image(cell, cell.capture())
        timers = cell.timers if isinstance(cell, SpotCell) else None
        progress = timers.progress() if timers else {}
        await retirement.dispose(cell)
        await activation.construct(cell, state)
        await activation.initialize(cell, header)
        if timers is not None:
            timers.carry_on(progress, trio.current_time())
