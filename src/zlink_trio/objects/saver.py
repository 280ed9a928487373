"""Carries the ledgers' images to the store. Those of one loop pass go in one batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from zlink_trio.contracts import FrameworkError
from zlink_trio.objects.ledger import Ledger

if TYPE_CHECKING:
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
            while images := {cell: i for some in pending.values() for cell, i in some.items()}:
                if not (lost := await objects.claims.save(images)):
                    break
                objects.fence.drop(lost)
                for ledger in [ledger for ledger in pending if pending[ledger].keys() & lost]:
                    ledger.write_failed(pending.pop(ledger), None)
        except FrameworkError as error:
            for ledger, some in pending.items():
                ledger.write_failed(some, error)
            return
        for cell, image in images.items():
            cell.saved, cell.unsure = image, False
        await objects.fence.wait_open()
        for ledger in pending:
            ledger.written()
