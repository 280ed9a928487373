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

from zlink_trio.contracts import (
    DataLost,
    DeadlineExceeded,
    FrameworkError,
    NotFound,
    TypeMismatch,
    Unavailable,
)
from zlink_trio.locations.store import ABSENT, Put, Record, pages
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


@attrs.frozen
class Pool:
    """One listing in the store serves every mesh, but an actor joins only within its own."""

    mesh: str
    spot_type: str
    key: str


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
        self._lines: dict[Pool, _Line] = {}
        self._updating: dict[SpotCell, trio.Event] = {}

    async def seat(
        self, pool: Pool, knock: Callable[[str, bool], Awaitable[T | None]], deadline: float
    ) -> T:
        """Call ``knock(spot_id, create)`` until it does not answer ``None``."""
        if pool.key:
            checked_name("matchmaking key", pool.key)
        line = self._lines.setdefault(pool, _Line())
        line.joiners += 1
        try:
            with trio.move_on_at(deadline) as waiting:
                await line.lock.acquire()
            if waiting.cancelled_caught:
                raise DeadlineExceeded("too many joins wait for a seat")
            try:
                return await self._search(pool, line, knock)
            finally:
                line.lock.release()
        finally:
            line.joiners -= 1
            if not line.joiners:
                del self._lines[pool]

    async def _search(
        self, pool: Pool, line: _Line, knock: Callable[[str, bool], Awaitable[T | None]]
    ) -> T:
        name = _name(pool.spot_type, pool.key)
        tried: set[str] = set()
        unreachable: set[str] = set()  # Hosts. Each of their other rooms would cost the same wait.
        while True:
            spot_id, line.current = line.current, None
            listing, host, made = None, None, False
            if spot_id is None:
                listing, host, made = await self._candidate(name, pool.mesh, tried, unreachable)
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
                if host is not None and isinstance(error, Unavailable) and not self._reaches(host):
                    unreachable.add(host)

    def _reaches(self, host_id: str) -> bool:
        links = self._objects.links.remote()
        return host_id == self._objects.host_id or any(
            link.open and link.peer.host_id == host_id for link in links
        )

    async def _candidate(
        self, name: str, mesh: str, tried: set[str], unreachable: set[str]
    ) -> tuple[Record, str | None, bool]:
        """The listing and host of a Spot not yet tried, or of a new one, and whether it is new."""
        while True:
            (gate,) = await self._store.read([name])
            async with contextlib.aclosing(pages(self._store, f"{name}/", _PAGE)) as listed:
                async for page in listed:
                    fresh = {
                        SPOT + i: r for r in page if (i := r.key[len(name) + 1 :]) not in tried
                    }
                    for key, record in (await self._objects.claims.read_many(fresh)).items():
                        if record is None:
                            return fresh[key], None, False
                        if record.mesh == mesh and record.host not in unreachable:
                            return fresh[key], record.host, False
            # Of the hosts that find every room full at once, only one gets through the gate.
            key = f"{name}/{uuid.uuid4()}"
            # The listing expires unless the Spot comes about and writes its own.
            puts = [Put(name, _VALUE, _GATE_SECONDS), Put(key, _COMING, _GATE_SECONDS)]
            if version := await self._store.commit({name: gate.version if gate else ABSENT}, puts):
                return Record(key, _COMING, version), None, True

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
