"""``Join.any``: finds a free seat among the Spots of one type and key, or makes the next Spot.

Each Spot with a free seat lists itself in the store. The list is only a hint: the Spot decides.
"""

from __future__ import annotations

import contextlib
import hashlib
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING, Final, NamedTuple, TypeAlias, TypeVar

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
    ObjectRecord,
    checked_name,
    split_image,
)

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects
    from zlink_trio.objects.spot_cell import SpotCell

T = TypeVar("T")
Knock: TypeAlias = Callable[[str, bool], Awaitable[T | None]]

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
    unreachable: set[str] = attrs.Factory(set)  # Hosts, each of whose rooms would cost a wait.


class _Candidate(NamedTuple):
    spot_id: str
    listing: Record | None = None
    host: str | None = None
    made: bool = False


def _name(spot_type: str, key: str) -> str:
    return SEATS_PREFIX + hashlib.sha256(orjson.dumps((spot_type, key))).hexdigest()[:32]


def stored_listing(key: str, spot_type: str, image: bytes, *, open_only: bool = False) -> list[Put]:
    """The listing, if any, that goes with the stored ``image`` of a Spot."""
    with contextlib.suppress(DataLost):
        header, _ = split_image(key, image)
        if isinstance(pool := header.get("pool"), str) and not (open_only and header.get("locked")):
            return [Put(f"{_name(spot_type, pool)}/{key.removeprefix(SPOT)}", _VALUE)]
    return []


class Pools:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._store = objects.locations.store
        self._lines: dict[Pool, _Line] = {}
        self._updating: dict[SpotCell, trio.Event] = {}

    async def seat(self, pool: Pool, knock: Knock[T], refused: list[str], deadline: float) -> T:
        """Call ``knock(spot_id, create)`` until it does not answer ``None``.

        It adds to ``refused`` the nodes that cannot take the actor at all.
        """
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
                return await self._search(pool, line, knock, refused)
            finally:
                line.lock.release()
        finally:
            line.joiners -= 1
            if not line.joiners:
                del self._lines[pool]

    async def _search(self, pool: Pool, line: _Line, knock: Knock[T], refused: list[str]) -> T:
        async with contextlib.aclosing(self._candidates(pool, line, refused)) as candidates:
            while True:
                spot_id, listing, host, made = await anext(candidates)
                # A Spot that closed or died may still be listed. Its id never goes to a new one.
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
                    if host is not None and isinstance(error, Unavailable):
                        line.unreachable.add(host)

    async def _candidates(
        self, pool: Pool, line: _Line, refused: list[str]
    ) -> AsyncGenerator[_Candidate, None]:
        """The last Spot that had a seat, then the listed ones, then a new one, and so on."""
        name = _name(pool.spot_type, pool.key)
        seen: set[str] = set()
        if (current := line.current) is not None:
            line.current = None
            seen.add(current)
            yield _Candidate(current)
        while True:
            (gate,) = await self._store.read([name])
            async with contextlib.aclosing(pages(self._store, f"{name}/", _PAGE)) as listed:
                async for page in listed:
                    listings = {listing.key[len(name) + 1 :]: listing for listing in page}
                    fresh = [SPOT + spot_id for spot_id in listings if spot_id not in seen]
                    seen.update(listings)
                    for key, record in (await self._objects.claims.read_many(fresh)).items():
                        if record is None or self._is_worth_a_knock(record, pool, line, refused):
                            spot_id = key.removeprefix(SPOT)
                            yield _Candidate(
                                spot_id, listings[spot_id], record.host if record else None
                            )
            # Of the hosts that find every room full at once, only one gets through the gate.
            spot_id = str(uuid.uuid4())
            key = f"{name}/{spot_id}"
            # The listing expires unless the Spot comes about and writes its own.
            puts = [Put(name, _VALUE, _GATE_SECONDS), Put(key, _COMING, _GATE_SECONDS)]
            if version := await self._store.commit({name: gate.version if gate else ABSENT}, puts):
                seen.add(spot_id)
                yield _Candidate(spot_id, Record(key, _COMING, version), made=True)

    def _is_worth_a_knock(
        self, record: ObjectRecord, pool: Pool, line: _Line, refused: list[str]
    ) -> bool:
        if record.mesh != pool.mesh or record.node in refused:
            return False
        if record.host not in line.unreachable:
            return True
        link = self._objects.links.find(record.mesh, record.node)
        return link is not None and link.open

    def update(self, spot: SpotCell) -> None:
        """List or unlist the Spot, in the background, if its seats or its lock call for it."""
        if spot.pool is not None and spot not in self._updating and spot.listed != _is_open(spot):
            self._updating[spot] = trio.Event()
            key = f"{_name(spot.blueprint.type, spot.pool)}/{spot.id}"
            self._objects.spawn(self._write, spot, key)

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
