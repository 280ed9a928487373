"""Carries the ledgers' images to the store. Those of one loop pass go in one batch."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

import trio

from zlink_trio.contracts import FrameworkError, Unavailable
from zlink_trio.objects.ledger import Ledger

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects

log = logging.getLogger("zlink.objects")

_FIRST_PAUSE: Final = 0.05
_LONGEST_PAUSE: Final = 0.5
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
        if ledgers is self._gathering:
            self._gathering = None
        for ledger in ledgers:
            ledger.begin_write()
        if (error := await self._try(ledgers)) is None:
            await self._release(ledgers)
            return
        _fail(ledgers, [ledger for ledger in ledgers if _is_given_up(ledger, error)], error)
        if ledgers:
            log.warning("a durable write failed, and is repeated: %s", error)
            await self._insist(ledgers)

    async def _release(self, ledgers: list[Ledger]) -> None:
        for ledger in ledgers:
            ledger.landed()
        if ledgers:
            await self._objects.fence.wait_open()
        for ledger in ledgers:
            ledger.written()

    async def _try(self, ledgers: list[Ledger]) -> FrameworkError | None:
        """Write their images, after failing and removing the ledgers with lost cells."""
        while images := {c: image for ledger in ledgers for c, image in ledger.images.items()}:
            try:
                with _sending(ledgers):
                    lost = await self._objects.claims.save(images)
            except FrameworkError as error:
                for cell in images:
                    cell.unsure |= error.may_have_run
                return error
            if lost is None:
                break
            _fail(ledgers, [ledger for ledger in ledgers if ledger.images.keys() & lost], None)
            self._objects.fence.drop(lost)
        return None

    async def _insist(self, ledgers: list[Ledger]) -> None:
        """Repeat writes that cannot be undone: through an outage, or else for one lease.

        In an outage the host freezes, so that no more turns pile up behind them.
        """
        fence, lease = self._objects.fence, self._objects.locations.lease
        give_up_at, pause = trio.current_time() + lease.seconds, _FIRST_PAUSE
        renewed_until = lease.held_until
        while ledgers:
            await trio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            if not fence.is_open:
                await fence.wait_open()
                give_up_at = trio.current_time() + lease.seconds
            store_works = lease.held_until > renewed_until
            if (error := await self._try(ledgers)) is None:
                await self._release(ledgers)
                return
            late = fence.is_open and trio.current_time() >= give_up_at
            _fail(ledgers, [each for each in ledgers if late or _is_given_up(each, error)], error)
            while store_works and len(ledgers) > 1:  # It may refuse only one of them.
                self._objects.spawn(self._insist, [ledgers.pop()])


def _is_given_up(ledger: Ledger, error: FrameworkError) -> bool:
    return ledger.can_be_undone or not isinstance(error, Unavailable)


@contextlib.contextmanager
def _sending(ledgers: list[Ledger]) -> Iterator[None]:
    for ledger in ledgers:
        ledger.sending = True
    try:
        yield
    finally:
        for ledger in ledgers:
            ledger.sending = False


def _fail(ledgers: list[Ledger], failed: list[Ledger], cause: FrameworkError | None) -> None:
    for ledger in failed:
        ledgers.remove(ledger)
        ledger.write_failed(cause)
