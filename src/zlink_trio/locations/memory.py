"""The store of one process."""

from __future__ import annotations

import bisect
import contextlib
import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import final

import trio

from zlink_trio.locations.store import ABSENT, Put, Record

_RUN = 512


@final
class MemoryStore:
    """A location store on trio's clock. Hosts of one process may share it.

    Its records end with the process, so it refuses durable objects unless ``trust_persistence``
    says that this is understood, as in a test.
    """

    def __init__(self, *, trust_persistence: bool = False) -> None:
        self._trusted = trust_persistence
        self._records: dict[str, Record] = {}
        self._index = _SortedKeys()
        self._expiries: list[tuple[float, int, str]] = []
        self._version = ABSENT

    def __repr__(self) -> str:
        return "MemoryStore()"

    def open(self) -> contextlib.AbstractAsyncContextManager[object]:
        return contextlib.nullcontext(self)

    async def read(self, keys: Sequence[str]) -> list[Record | None]:
        await self._catch_up()
        return [self._records.get(key) for key in keys]

    async def commit(
        self, expect: Mapping[str, int], puts: Sequence[Put] = (), deletes: Sequence[str] = ()
    ) -> int | None:
        await self._catch_up()
        if any(self._version_of(key) != version for key, version in expect.items()):
            return None
        self._version += 1
        for put in puts:
            if put.key not in self._records:
                self._index.add(put.key)
            self._records[put.key] = Record(put.key, put.value, self._version)
        for key, ttl in {put.key: put.ttl for put in puts}.items():
            if ttl is not None:
                heapq.heappush(self._expiries, (trio.current_time() + ttl, self._version, key))
        for key in deletes:
            self._delete(key)
        return self._version

    async def scan(self, prefix: str, *, after: str = "", limit: int = 1000) -> list[Record]:
        await self._catch_up()
        keys = self._index.starting_at(max(prefix, after + "\0"))
        under = itertools.takewhile(lambda key: key.startswith(prefix), keys)
        return [self._records[key] for key in itertools.islice(under, max(limit, 0))]

    async def durability_problem(self) -> str | None:
        if self._trusted:
            return None
        return (
            "the memory store ends with its process: call options.add_location_store() with "
            "sqlite:///file or redis://host"
        )

    async def _catch_up(self) -> None:
        await trio.lowlevel.checkpoint()
        now = trio.current_time()
        while self._expiries and self._expiries[0][0] <= now:
            _, version, key = heapq.heappop(self._expiries)
            if self._version_of(key) == version:
                self._delete(key)

    def _version_of(self, key: str) -> int:
        record = self._records.get(key)
        return ABSENT if record is None else record.version

    def _delete(self, key: str) -> None:
        if self._records.pop(key, None) is not None:
            self._index.remove(key)


class _SortedKeys:
    """Keys in order, held in short runs so that a change never shifts them all.

    Code points sort as their UTF-8 bytes do. Run ``i`` holds the keys from ``_floors[i]`` on.
    """

    def __init__(self) -> None:
        self._floors = [""]
        self._runs: list[list[str]] = [[]]

    def add(self, key: str) -> None:
        at = self._run_of(key)
        run = self._runs[at]
        bisect.insort(run, key)
        if len(run) >= 2 * _RUN:
            self._floors.insert(at + 1, run[_RUN])
            self._runs[at : at + 1] = run[:_RUN], run[_RUN:]

    def remove(self, key: str) -> None:
        at = self._run_of(key)
        run = self._runs[at]
        del run[bisect.bisect_left(run, key)]
        if at and not run:
            del self._runs[at], self._floors[at]

    def starting_at(self, key: str) -> Iterator[str]:
        for at in range(self._run_of(key), len(self._runs)):
            run = self._runs[at]
            yield from run[bisect.bisect_left(run, key) :]

    def _run_of(self, key: str) -> int:
        return bisect.bisect_right(self._floors, key) - 1
