"""Carries the ledgers' images to the store. Those of one loop pass go in one batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from zlink_trio.contracts import FrameworkError
from zlink_trio.objects.ledger import Ledger

if TYPE_CHECKING:
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.runtime import Objects

_BATCH_LEDGERS: Final = 64
_SHARED_BYTES: Final = 64 * 1024  # A larger write goes alone: a full store may refuse only it.


class Saver:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._gathering: list[Ledger] | None = None

    def add(self, ledger: Ledger) -> None:
        if ledger.dirty_bytes > _SHARED_BYTES:
            self._objects.spawn(self._write, [ledger])
            return
        if self._gathering is None or len(self._gathering) >= _BATCH_LEDGERS:
            self._gathering = []
            self._objects.spawn(self._write, self._gathering)
        self._gathering.append(ledger)

    async def _write(self, ledgers: list[Ledger]) -> None:
        objects = self._objects
        if ledgers is self._gathering:
            self._gathering = None
        pending = {ledger: ledger.begin_write() for ledger in ledgers}
        try:
            await self._save(pending)
        except FrameworkError as error:
            for ledger, images in pending.items():
                ledger.write_failed(images, error)
            return
        for cell, image in _images(pending).items():
            cell.saved, cell.unsure = image, False
        await objects.fence.wait_open()
        for ledger in pending:
            ledger.written()

    async def _save(self, pending: dict[Ledger, dict[Cell, bytes]]) -> None:
        """Write what ``pending`` holds, after failing and removing the ledgers with lost cells."""
        while images := _images(pending):
            lost = await self._objects.claims.save(images)
            if lost is None:
                return
            self._objects.fence.drop(lost)
            for ledger in [ledger for ledger in pending if pending[ledger].keys() & lost]:
                ledger.write_failed(pending.pop(ledger), None)


def _images(pending: dict[Ledger, dict[Cell, bytes]]) -> dict[Cell, bytes]:
    """A closed ledger's are left out: its room's members may have committed newer ones by now."""
    return {
        cell: image
        for ledger, images in pending.items()
        if not ledger.closed
        for cell, image in images.items()
    }
