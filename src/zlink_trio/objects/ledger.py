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
        self._writing = False
        self._spoiled: FrameworkError | None = None

    def hold(self, output: Output, in_turn: bool) -> None:
        if in_turn and self.cells:
            self._open.append(output)
        else:
            self._sealed.append(output)
            self._advance()

    def settle(self) -> None:
        """Take the images. If one cannot be saved, raise and change nothing."""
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
        self._advance()

    def undo(self) -> None:
        dropped, self._open = self._open, []
        _refuse(dropped, self._spoiled or Unavailable("the turn failed", may_have_run=True))
        self._spoiled = None
        for cell in self.cells:
            cell.roll_back()

    def forget(self, cell: Cell) -> None:
        self.cells.pop(cell, None)
        self._dirty.pop(cell, None)
        if not self.cells:
            dropped, self._open = self._open, []
            self._sealed += dropped
            self._advance()

    def close(self) -> None:
        dropped, self._sealed, self._open = self._sealed + self._open, [], []
        self._dirty.clear()
        self.cells.clear()
        _refuse(dropped, _lost())

    def _advance(self) -> None:
        if self._writing:
            return
        objects = self._turns.objects
        if self._dirty or (self._sealed and not objects.fence.is_open):
            self._writing = True
            objects.spawn(self._write)
            return
        outputs, self._sealed = self._sealed, []
        for action, arguments, _ in outputs:
            action(*arguments)
        if not (self.cells or self._sealed or self._writing or self._turns.closed):
            self._turns.ledger = None

    async def _write(self) -> None:
        objects = self._turns.objects
        while self._dirty or self._sealed:
            outputs, self._sealed = self._sealed, []
            images, self._dirty = self._dirty, {}
            try:
                if images:
                    await objects.claims.save(images)
                    for cell, image in images.items():
                        cell.saved, cell.unsure = image, False
                await objects.fence.wait_open()
                if self._turns.closed:
                    raise _lost()
            except FrameworkError as error:
                self._fail(outputs, images, error)
            else:
                for action, arguments, _ in outputs:
                    action(*arguments)
        self._writing = False
        self._advance()

    def _fail(
        self, outputs: list[Output], images: dict[Cell, bytes], cause: FrameworkError
    ) -> None:
        """Every turn since the last good write built on state that is not saved: all fail."""
        error = Unavailable("the state could not be saved", detail=str(cause), may_have_run=True)
        if self._turns.closed:
            error = _lost()
        else:
            log.warning("a durable write failed, and its turns with it: %s", cause)
        outputs, self._sealed = outputs + self._sealed, []
        for cell in (*images, *self._dirty):
            cell.image = cell.saved or cell.image
            cell.unsure = cell.unsure or cause.may_have_run
        self._dirty.clear()
        if self._turns.current is None:
            self.undo()
        elif self.cells:
            self._spoiled = error
        _refuse(outputs, error)


def _lost() -> Unavailable:
    return Unavailable("another node has taken the object over", may_have_run=True)


def _refuse(outputs: list[Output], error: FrameworkError) -> None:
    for _, _, otherwise in outputs:
        if otherwise is not None:
            otherwise(error.copy())
