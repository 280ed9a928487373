"""``Join.any``: finds a free seat among the Spots of one type and key, or makes the next Spot.

Each Spot with a free seat lists itself in the store. The list is only a hint: the Spot decides.
"""

from __future__ import annotations

import contextlib
import hashlib
import uuid
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Final, TypeVar

import attrs
import orjson
import trio

from zlink_trio.contracts import DataLost, DeadlineExceeded, FrameworkError, NotFound, TypeMismatch
from zlink_trio.locations.store import ABSENT, Put, Record
from zlink_trio.objects.records import (
    FORMAT,
    SEATS_PREFIX,
    SPOT,
    STATE_PREFIX,
    checked_name,
    split_image,
)

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects
    from zlink_trio.objects.spot_cell import SpotCell

T = TypeVar("T")

_VALUE: Final = orjson.dumps({"format": FORMAT})
_COMING: Final = orjson.dumps({"format": FORMAT, "coming": True})
_GATE_SECONDS: Final = 60.0
_PAGE: Final = 16


@attrs.define
class _Line:
    """The joiners of one pool on this host. They go one at a time, so none tries a full room."""

    lock: trio.StrictFIFOLock = attrs.Factory(trio.StrictFIFOLock)
    joiners: int = 0
    current: str | None = None


def _name(spot_type: str, key: str) -> str:
    return SEATS_PREFIX + hashlib.sha256(orjson.dumps((spot_type, key))).hexdigest()[:32]


class Pools:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._store = objects.locations.store
        self._lines: dict[str, _Line] = {}
        self._updating: dict[SpotCell, trio.Event] = {}

    async def seat(
        self,
        spot_type: str,
        key: str,
        knock: Callable[[str, bool], Awaitable[T | None]],
        deadline: float,
    ) -> T:
        """Call ``knock(spot_id, create)`` until it does not answer ``None``."""
        name = _name(spot_type, key and checked_name("matchmaking key", key))
        line = self._lines.setdefault(name, _Line())
        line.joiners += 1
        try:
            with trio.move_on_at(deadline) as waiting:
                await line.lock.acquire()
            if waiting.cancelled_caught:
                raise DeadlineExceeded("too many joins wait for a seat")
            try:
                return await self._search(name, line, knock)
            finally:
                line.lock.release()
        finally:
            line.joiners -= 1
            if not line.joiners:
                del self._lines[name]

    async def _search(
        self, name: str, line: _Line, knock: Callable[[str, bool], Awaitable[T | None]]
    ) -> T:
        tried: set[str] = set()
        while True:
            spot_id, line.current = line.current, None
            listing, made = None, False
            if spot_id is None:
                listing, made = await self._candidate(name, tried)
                spot_id = listing.key[len(name) + 1 :]
            tried.add(spot_id)
            # A Spot that closed or died may still be listed. Its id is never given to a new one.
            create = listing is not None and listing.value == _COMING
            try:
                if (answer := await knock(spot_id, create)) is not None:
                    line.current = spot_id
                    return answer
            except FrameworkError as error:
                gone = isinstance(error, NotFound) and not (create or error.may_have_run)
                stale = gone or isinstance(error, TypeMismatch)
                if listing and (stale or (made and not error.may_have_run)):
                    with contextlib.suppress(FrameworkError):
                        expect = {listing.key: listing.version}
                        await self._store.commit(expect, deletes=[listing.key])
                passing = error.is_retriable and not isinstance(error, DeadlineExceeded)
                if made or not (passing or stale or isinstance(error, DataLost)):
                    raise

    async def _candidate(self, name: str, tried: set[str]) -> tuple[Record, bool]:
        """The listing of a Spot not yet tried, or else of a new one, and whether it is new."""
        while True:
            (gate,) = await self._store.read([name])
            for record in await self._store.scan(f"{name}/", limit=len(tried) + _PAGE):
                if record.key[len(name) + 1 :] not in tried:
                    return record, False
            # Of the hosts that find every room full at once, only one gets through the gate.
            key = f"{name}/{uuid.uuid4()}"
            # The listing expires unless the Spot comes about and writes its own.
            puts = [Put(name, _VALUE, _GATE_SECONDS), Put(key, _COMING, _GATE_SECONDS)]
            if version := await self._store.commit({name: gate.version if gate else ABSENT}, puts):
                return Record(key, _COMING, version), True

    def update(self, spot: SpotCell) -> None:
        """List or unlist the Spot, in the background, if its seats or its lock call for it."""
        if spot.pool is not None and spot not in self._updating and spot.listed != _is_open(spot):
            self._updating[spot] = trio.Event()
            key = f"{_name(spot.blueprint.type, spot.pool)}/{spot.id}"
            self._objects.spawn(self._write, spot, key)

    async def stored_listing(self, key: str, spot_type: str) -> list[str]:
        """The key, if any, that may list a Spot that is only stored."""
        (image,) = await self._store.read([STATE_PREFIX + key])
        with contextlib.suppress(DataLost):
            if image and isinstance(pool := split_image(key, image.value)[0].get("pool"), str):
                return [f"{_name(spot_type, pool)}/{key.removeprefix(SPOT)}"]
        return []

    async def withdraw(self, spot: SpotCell) -> None:
        """Unlist a Spot that is closing, and wait for that."""
        spot.withdrawn = True
        self.update(spot)
        if spot in self._updating:
            await self._updating[spot].wait()

    async def _write(self, spot: SpotCell, key: str) -> None:
        while not spot.gone and spot.listed != (wanted := _is_open(spot)):
            try:
                await self._store.commit({}, *(([Put(key, _VALUE)], []) if wanted else ([], [key])))
                spot.listed = wanted
            except FrameworkError:
                spot.listed = None
                await trio.sleep(0.25)
        self._updating.pop(spot).set()


def _is_open(spot: SpotCell) -> bool:
    limit = spot.blueprint.factory.max_actors
    return (limit is None or len(spot.seats) < limit) and not (spot.locked or spot.withdrawn)
