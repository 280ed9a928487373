"""How the framework takes a turn for its own work."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncIterator
from math import inf
from typing import TYPE_CHECKING

import trio

from zlink_trio.contracts import DeadlineExceeded, Unavailable
from zlink_trio.contracts.origin import current_origin
from zlink_trio.hosting.lifecycle import ForceReason
from zlink_trio.objects.records import label
from zlink_trio.objects.turns import Turn, Turns

if TYPE_CHECKING:
    from zlink_trio.objects.cells import Cell

log = logging.getLogger("zlink.objects")


@contextlib.asynccontextmanager
async def hold(cell: Cell, *, urgent: bool = True, upstream: str = "") -> AsyncIterator[Turn]:
    """Take a turn of ``cell`` for the framework's own work."""
    while True:
        turn = Turn(cell, cell.turns, upstream)
        try:
            await turn.take(urgent=urgent)
        except Unavailable:
            if cell.gone or turn.turns is cell.turns:
                raise
        if turn.turns is cell.turns:
            break
        turn.end()  # The actor changed rooms meanwhile.
    outer = current_origin.set(turn)
    try:
        yield turn
    except BaseException:
        turn.undo()
        raise
    else:
        turn.conclude()
    finally:
        current_origin.reset(outer)
        turn.end()


@contextlib.asynccontextmanager
async def seize(
    cell: Cell, *, by: float = inf, overrule_at: float = inf, upstream: str = ""
) -> AsyncIterator[Turn]:
    """Take a turn of ``cell`` when no other is half done. At ``by``, raise ``DeadlineExceeded``.

    A released turn may itself be waiting for a job in the queue, so the queue is held back only
    for a while, and for longer each time. From ``overrule_at`` on, turns that the application has
    released do not count: the state is whole at a release, and a stop must not lose it to them.
    """

    def is_half_done(turns: Turns) -> bool:
        return turns.away > (turns.released if trio.current_time() >= overrule_at else 0)

    patience = 0.05
    with trio.move_on_at(by) as waiting:
        while True:
            turns = cell.turns
            turns.held += 1
            try:
                ends = trio.current_time() + patience
                while is_half_done(turns) and not turns.closed and trio.current_time() < ends:
                    await trio.sleep(min(patience / 25, 0.1))
                async with hold(cell, upstream=upstream) as turn:
                    if not (is_half_done(turn.turns) or waiting.cancel_called):
                        waiting.deadline = inf
                        if turn.turns.released:
                            log.warning("a released turn of %s is cut off", label(cell.key))
                            cell.objects.lifecycle.mark_forced(ForceReason.DEADLINE_EXCEEDED)
                        yield turn
                        return
            finally:
                turns.let_run()
            with trio.move_on_at(max(overrule_at, trio.current_time() + patience)):
                async with hold(cell, urgent=False):
                    patience *= 2
    raise DeadlineExceeded(f"a turn of {label(cell.key)} did not end in time")
