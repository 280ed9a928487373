"""How the framework takes a turn for its own work."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Final

import trio

from zlink_trio.contracts import DeadlineExceeded, Unavailable
from zlink_trio.contracts.origin import current_origin
from zlink_trio.hosting.lifecycle import ForceReason
from zlink_trio.objects.records import label
from zlink_trio.objects.turns import Turn, Turns

if TYPE_CHECKING:
    from zlink_trio.objects.cells import Cell

log = logging.getLogger("zlink.objects")

_FIRST_HOLD: Final = 0.05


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

    The queue is held back meanwhile, but never for long: a released turn may be waiting for a job
    in it. From ``overrule_at`` on, turns that the application has released do not count. The state
    is whole at a release, and a stop must not lose it to them.
    """

    def is_half_done(turns: Turns) -> bool:
        overruled = turns.released if trio.current_time() >= overrule_at else None
        return turns.away > len(overruled or ()) and not turns.closed

    patience = _FIRST_HOLD
    with trio.move_on_at(by) as waiting:
        while True:
            turns = cell.turns
            turns.held += 1
            try:
                await _wait_while(partial(is_half_done, turns), trio.current_time() + patience)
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
            patience = await _let_queue_run(cell, patience, overrule_at)
    raise DeadlineExceeded(f"a turn of {label(cell.key)} did not end in time")


def longest_hold(cell: Cell) -> float:
    """For how long a queue may be held back without its callers timing out."""
    return cell.home.timeout / 3


async def _let_queue_run(cell: Cell, patience: float, until: float) -> float:
    """Until the turns that are released now are back. Gives for how long to hold it next."""
    turns, began = cell.turns, trio.current_time()
    for turn in list(turns.released or ()):
        await _wait_while(partial(_is_out, turn), until)
    took = trio.current_time() - began
    with trio.move_on_after(patience):
        async with hold(cell, urgent=False):
            pass
    if took > longest_hold(cell):
        return _FIRST_HOLD
    return min(2 * max(patience, took), longest_hold(cell))


def _is_out(turn: Turn) -> bool:
    return turn.is_released and not turn.turns.closed


async def _wait_while(condition: Callable[[], bool], until: float) -> None:
    pause = 0.002
    while condition() and trio.current_time() < until:
        await trio.sleep(pause)
        pause = min(pause * 1.2, 0.1)
