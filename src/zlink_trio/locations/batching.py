"""The part that the SQLite and Redis stores share: all waiting calls go in one exchange.

One exchange is under way at a time, and whatever arrives meanwhile forms the next. So a lone caller
waits for no timer, and a hundred callers share one round trip and one fsync. Nothing is ever sent
twice unless the store says that it did not get to it.

A request is one of these, with keys as UTF-8, and is answered by a list that begins with a status:

    (READ, keys)                     [DONE, version, value, version, value, ...]
    (SCAN, start, end, limit)        [DONE, key, version, value, key, version, value, ...]
    (COMMIT, expect, puts, deletes)  [DONE, version], or 0 for the version if ``expect`` failed
    any                              [REFUSED, reason] if nothing was applied, else [BROKE, reason]

``expect`` holds (key, version) and ``puts`` (key, value, ttl in ms or 0). A store stops answering,
and a scan stops adding rows, once the values come to ``BATCH_BYTES``.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
from collections import OrderedDict
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Final, Protocol, Self, TypeAlias

import attrs
import trio

from zlink_trio.contracts import CapacityExceeded, ConfigurationError, Unavailable
from zlink_trio.contracts.errors import sole_cause
from zlink_trio.locations.store import URGENT, Put, Record

READ, SCAN, COMMIT = "read", "scan", "commit"
DONE, REFUSED, BROKE = 0, 1, 2

BATCH_BYTES: Final = 4 << 20
BATCH_KEYS: Final = 2000
MAX_CALL_BYTES: Final = 256 << 20
MAX_WAITING: Final = 250_000
_SLOWEST_BYTES_PER_SECOND: Final = 4 << 20
_KEY_OVERHEAD: Final = 256

Request: TypeAlias = tuple[Any, ...]
Answer: TypeAlias = list[Any]


class LinkError(Exception):
    """The way to the store failed. The text is fit for a log."""

    def __init__(self, reason: str, *, may_have_run: bool = True) -> None:
        super().__init__(reason)
        self.may_have_run = may_have_run


class Link(Protocol):
    """One connection to a store."""

    @property
    def usable(self) -> bool: ...

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Connect or raise ``LinkError``, then hold the connection until cancelled."""

    async def exchange(self, requests: list[Request]) -> list[Answer]:
        """Answer the first request at least, in order. The unanswered ones have not run."""


@attrs.define(eq=False)
class _Call:
    request: Request
    keys: int
    size: int
    queue: OrderedDict[_Call, None]
    done: trio.Event = attrs.Factory(trio.Event)
    answer: Answer | None = None
    abandoned: bool = False

    def finish(self, answer: Answer) -> None:
        self.answer = answer
        self.done.set()


class BatchingStore(abc.ABC):
    """A ``LocationStore`` over links. Each ``open`` adds one, and all of them serve every call."""

    def __init__(self, timeout: float) -> None:
        if not 0 < timeout < math.inf:
            raise ConfigurationError("the store's timeout must be a number of seconds above 0")
        self._timeout = timeout
        self._urgent: OrderedDict[_Call, None] = OrderedDict()
        self._waiting: OrderedDict[_Call, None] = OrderedDict()
        self._idle = trio.lowlevel.ParkingLot()
        self._open = 0

    @abc.abstractmethod
    def _new_link(self) -> Link: ...

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Self]:
        try:
            async with trio.open_nursery() as nursery:
                await nursery.start(self._work)
                yield self
                nursery.cancel_scope.cancel()
            return
        except BaseExceptionGroup as group:
            error = sole_cause(group)
        raise error

    async def read(self, keys: Sequence[str]) -> list[Record | None]:
        encoded = [key.encode() for key in keys]
        answer = await self._call((READ, encoded), len(keys), sum(map(len, encoded)))
        return [
            Record(key, value, version) if version else None
            for key, version, value in zip(keys, answer[1::2], answer[2::2], strict=True)
        ]

    async def commit(
        self, expect: Mapping[str, int], puts: Sequence[Put] = (), deletes: Sequence[str] = ()
    ) -> int | None:
        request = (
            COMMIT,
            [(key.encode(), int(version)) for key, version in expect.items()],
            [(p.key.encode(), bytes(p.value), math.ceil((p.ttl or 0) * 1000)) for p in puts],
            [key.encode() for key in deletes],
        )
        size = sum(len(put.key) + len(put.value) for put in puts)
        answer = await self._call(request, len(expect) + len(puts) + len(deletes), size)
        return answer[1] or None

    async def scan(self, prefix: str, *, after: str = "", limit: int = 1000) -> list[Record]:
        records: list[Record] = []
        end = prefix.encode() + b"\xff"
        while (wanted := min(limit - len(records), BATCH_KEYS)) > 0:
            start = max(prefix, after + "\0").encode()
            answer = await self._call((SCAN, start, end, wanted), wanted // 10, len(start))
            keys, versions, values = answer[1::3], answer[2::3], answer[3::3]
            records += map(Record, map(bytes.decode, keys), values, versions)
            if len(keys) < wanted and sum(map(len, values)) < BATCH_BYTES:
                break
            after = records[-1].key
        return records

    async def _call(self, request: Request, keys: int, size: int) -> Answer:
        size += keys * _KEY_OVERHEAD
        urgent = URGENT.get()
        if size > MAX_CALL_BYTES:
            raise CapacityExceeded(f"a store call is limited to {MAX_CALL_BYTES >> 20} MiB")
        if not self._open:
            raise self._unavailable("it is not open")
        if len(self._waiting) >= MAX_WAITING and not urgent:
            raise self._unavailable(f"{MAX_WAITING} calls are waiting already")
        call = _Call(request, max(keys, 1), size, self._urgent if urgent else self._waiting)
        call.queue[call] = None
        self._idle.unpark()
        try:
            await call.done.wait()
        except BaseException:
            call.abandoned = True
            call.queue.pop(call, None)
            raise
        assert call.answer is not None
        if call.answer[0] != DONE:
            in_doubt = call.answer[0] == BROKE and request[0] == COMMIT
            raise self._unavailable(call.answer[1], may_have_run=in_doubt)
        return call.answer

    def _unavailable(self, reason: object, *, may_have_run: bool = False) -> Unavailable:
        return Unavailable(
            "the location store is unavailable",
            detail=f"{self!r}: {reason}",
            may_have_run=may_have_run,
        )

    async def _work(self, task_status: trio.TaskStatus[None]) -> None:
        """Serve calls over one link after another. A new one is made only when a call needs it."""
        started = False
        try:
            while True:
                async with trio.open_nursery() as nursery:
                    try:
                        link = await self._connect(nursery)
                        if not started:
                            started = True
                            self._open += 1
                            task_status.started()
                        await self._serve(link)
                    except LinkError as error:
                        failure = str(error)
                        self._refuse_waiting(failure)
                    nursery.cancel_scope.cancel()
                if not started:
                    raise self._unavailable(failure)
                await self._wait_for_calls()
        finally:
            self._open -= started
            self._idle.unpark()
            if not self._open:
                self._refuse_waiting("it was closed")

    async def _connect(self, nursery: trio.Nursery) -> Link:
        link = self._new_link()
        with trio.move_on_after(self._timeout):
            await nursery.start(link.run)
            return link
        raise LinkError(f"no answer within {self._timeout:g} s")

    async def _serve(self, link: Link) -> None:
        while True:
            await self._wait_for_calls()
            if link.usable:
                await self._exchange(link, self._take_batch())
            if not link.usable:
                return

    async def _wait_for_calls(self) -> None:
        while not (self._urgent or self._waiting):
            await self._idle.park()

    def _take_batch(self) -> list[_Call]:
        batch: list[_Call] = []
        keys = size = 0
        for call in itertools.chain(self._urgent, self._waiting):
            keys += call.keys
            size += call.size
            if batch and (keys > BATCH_KEYS or size > BATCH_BYTES):
                break
            batch.append(call)
        for call in batch:
            del call.queue[call]
        return batch

    async def _exchange(self, link: Link, batch: list[_Call]) -> None:
        timeout = self._timeout + sum(call.size for call in batch) / _SLOWEST_BYTES_PER_SECOND
        try:
            with trio.move_on_after(timeout) as waited:
                answers = await link.exchange([call.request for call in batch])
            if waited.cancelled_caught:
                raise LinkError(f"no answer within {timeout:.3g} s")
        except BaseException as error:
            failure = error if isinstance(error, LinkError) else LinkError("it was closed")
            for call in batch:
                call.finish([BROKE if failure.may_have_run else REFUSED, str(failure)])
            raise
        for call, answer in zip(batch, answers, strict=False):
            call.finish(answer)
        for call in reversed(batch[len(answers) :]):
            if not call.abandoned:
                call.queue[call] = None
                call.queue.move_to_end(call, last=False)

    def _refuse_waiting(self, reason: str) -> None:
        for queue in (self._urgent, self._waiting):
            for call in queue:
                call.finish([REFUSED, reason])
            queue.clear()
