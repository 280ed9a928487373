"""Holds back what turns produce until it may be seen: state committed, and the lease in force.

A commit point only takes an image of the durable state; the next turn can start at once. One write
at a time carries the latest images to the store, and then lets out all that was produced before
them, in order. So turns in a row share a write.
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
    """``cells`` are the durable objects that these turns may change."""

    __slots__ = ("_dirty", "_open", "_sealed", "_spoiled", "_turns", "_writing", "cells")

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self.cells: dict[Cell, None] = {}
        self._open: list[Output] = []  # Produced since the running turn's last commit point.
        self._sealed: list[Output] = []
        self._dirty: dict[Cell, bytes] = {}
        self._writing: list[Output] | None = None  # What waits for the write under way.
        self._spoiled: FrameworkError | None = None

    def hold(self, output: Output, in_turn: bool) -> None:
        if in_turn and (self.cells or self._spoiled):
            self._open.append(output)
        else:
            self._sealed.append(output)
            self._advance()

    def settle(self, last: Output | None = None) -> None:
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
        _refuse(dropped, _lost())

    @property
    def closed(self) -> bool:
        return self._turns.closed

    @property
    def dirty_bytes(self) -> int:
        return sum(map(len, self._dirty.values()))

    def begin_write(self) -> dict[Cell, bytes]:
        """The images to save. All that was sealed by now waits for them."""
        self._writing, self._sealed = self._sealed, []
        images, self._dirty = self._dirty, {}
        return images

    def written(self) -> None:
        outputs = self._writing or []
        if self._turns.closed:
            _refuse(outputs, _lost())
        else:
            for action, arguments, _ in outputs:
                action(*arguments)
        self._writing = None
        self._advance()

    def write_failed(self, images: dict[Cell, bytes], cause: FrameworkError | None) -> None:
        """Every turn since the last good write built on state that is not saved: all fail."""
        if self.closed:
            self.written()
            return
        error = _lost()
        if cause is not None:
            log.warning("a durable write failed, and its turns with it: %s", cause)
            error = Unavailable(
                "the state could not be saved", detail=str(cause), may_have_run=True
            )
        outputs, self._sealed = (self._writing or []) + self._sealed, []
        for cell in (*images, *self._dirty):
            cell.image = cell.saved or cell.image
            cell.unsure = cell.unsure or (cause is not None and cause.may_have_run)
        self._dirty.clear()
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
        outputs, self._sealed = self._sealed, []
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
