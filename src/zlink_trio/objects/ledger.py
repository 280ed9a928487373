"""Holds back what turns produce until it may be seen: state committed, and the lease in force.

A commit point only takes an image of the durable state; the next turn can start at once. One write
at a time carries the latest images to the store, and then lets out all that was produced before
them, in order. So turns in a row share a write.

A failed write undoes its turns only if that loses nothing: each has a caller to tell, and all the
state that they could change rolls back. Any other write is repeated.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from zlink_trio.contracts import FrameworkError, Unavailable

if TYPE_CHECKING:
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.turns import Turns

log = logging.getLogger("zlink.objects")

Output: TypeAlias = tuple[
    Callable[..., object], tuple[Any, ...], Callable[[FrameworkError], object] | None
]


class Ledger:
    """``cells`` are the durable objects that these turns may change.

    ``images`` is the write under way, and ``sending`` says that the store has it just now.
    """

    __slots__ = (
        "_dirty",
        "_open",
        "_sealed",
        "_sealed_untold",
        "_spoiled",
        "_turns",
        "_writing",
        "_writing_untold",
        "cells",
        "images",
        "sending",
    )

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self.cells: dict[Cell, None] = {}
        self._open: list[Output] = []  # Produced since the running turn's last commit point.
        self._sealed: list[Output] = []
        self._dirty: dict[Cell, bytes] = {}
        self._writing: list[Output] | None = None  # What waits for the write under way.
        self._spoiled: FrameworkError | None = None
        self._sealed_untold = self._writing_untold = False  # Nobody would hear of their failure.
        self.images: dict[Cell, bytes] = {}
        self.sending = False

    def hold(self, output: Output, in_turn: bool) -> None:
        if in_turn and (self.cells or self._spoiled):
            self._open.append(output)
        else:
            self._sealed.append(output)
            self._advance()

    def settle(self, last: Output | None = None, told: bool = False, recurs: bool = False) -> None:
        """Take the images, with ``last`` to follow. If one cannot be saved, raise, unchanged."""
        if self._spoiled is not None:
            raise self._spoiled.copy()
        changed = []
        for cell in self.cells:
            image = cell.capture()
            if image != cell.image:
                cell.verify(image)
                changed.append((cell, image))
            elif cell.unsure:  # The store may hold a write that was reported as failed.
                changed.append((cell, image))
        for cell, image in changed:
            cell.image = self._dirty[cell] = image
        # Even a turn that changed nothing may rest on what is yet to be saved, bar a tick.
        if not told and (changed or not recurs):
            self._sealed_untold = True
        if self._open:
            self._sealed += self._open
            self._open = []
        if last is not None:
            self._sealed.append(last)
        if self._writing is None:
            self._advance()

    def undo(self) -> None:
        dropped, self._open = self._open, []
        _refuse(dropped, self._spoiled or Unavailable("the turn failed", may_have_run=True))
        self._spoiled = None
        for cell in self.cells:
            cell.roll_back()

    def forget(self, cell: Cell, *, lost: bool = False) -> None:
        """Stop committing ``cell``. If it is ``lost``, so is the turn that may have changed it."""
        if cell in self.cells:
            del self.cells[cell]
            if lost and self._turns.current is not None:
                self._spoiled = _lost()
            elif not self.cells:
                self._sealed += self._open
                self._open = []
                self._advance()

    def close(self) -> None:
        dropped, self._sealed, self._open = self._sealed + self._open, [], []
        self._dirty.clear()
        self.cells.clear()
        self.images = {}  # Its room's members may commit newer ones from here on.
        _refuse(dropped, _lost())

    def in_doubt_with(self, cell: Cell) -> list[Cell]:
        """The others that were in one write with ``cell``, which the store may or may not hold."""
        doubted = [c for c in self.cells if c.unsure or (self.sending and c in self.images)]
        return [other for other in doubted if other is not cell] if cell in doubted else []

    @property
    def dirty_bytes(self) -> int:
        return sum(map(len, self._dirty.values()))

    @property
    def can_be_undone(self) -> bool:
        running = self._turns.current
        if running is not None and not running.has_caller:
            return False
        if self._writing_untold or self._sealed_untold:
            return False
        sharing = next(iter(self.cells)).companions() if self.cells else ()
        return all(cell.durable or not cell.blueprint.state for cell in sharing)

    def begin_write(self) -> None:
        """Set ``images``. All that was sealed by now waits for them."""
        self._writing, self._sealed = self._sealed, []
        self._writing_untold, self._sealed_untold = self._sealed_untold, False
        self.images, self._dirty = self._dirty, {}

    def landed(self) -> None:
        for cell, image in self.images.items():
            cell.saved, cell.unsure = image, False
        self.images = {}

    def written(self) -> None:
        outputs = self._writing or []
        if self._turns.closed:
            _refuse(outputs, _lost())
        else:
            for action, arguments, _ in outputs:
                action(*arguments)
        self._writing = None
        self._advance()

    def write_failed(self, cause: FrameworkError | None) -> None:
        """Every turn since the last good write built on state that is not saved: all fail."""
        if self._turns.closed:
            self.written()
            return
        error = _lost()
        if cause is not None:
            log.warning("a durable write failed, and its turns with it: %s", cause)
            error = Unavailable(
                "the state could not be saved", detail=str(cause), may_have_run=True
            )
        outputs, self._sealed = (self._writing or []) + self._sealed, []
        for cell in (*self.images, *self._dirty):
            cell.image = cell.saved or cell.image
        self.images, self._dirty = {}, {}
        if self._turns.current is None:
            self.undo()
        elif self.cells:
            self._spoiled = error
        _refuse(outputs, error)
        self._writing = None
        self._advance()

    def _advance(self) -> None:
        if self._writing is not None:
            return
        objects = self._turns.objects
        if self._dirty or (self._sealed and not objects.fence.is_open):
            self._writing = []
            objects.saver.add(self)
            return
        outputs, self._sealed, self._sealed_untold = self._sealed, [], False
        for action, arguments, _ in outputs:
            action(*arguments)
        needed = self.cells or self._sealed or self._spoiled or self._turns.closed
        if not needed and self._writing is None:
            self._turns.ledger = None


def _lost() -> Unavailable:
    return Unavailable("another node has taken the object over", may_have_run=True)


def _refuse(outputs: list[Output], error: FrameworkError) -> None:
    for _, _, otherwise in outputs:
        if otherwise is not None:
            otherwise(error.copy())
