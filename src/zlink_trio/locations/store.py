"""The contract of a location store. Leases, discovery and ownership are written once above it."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Final, Protocol

import attrs

ABSENT: Final = 0
"""The version of a key that holds nothing."""

MAX_TTL: Final = 100 * 365 * 86400

URGENT: Final = ContextVar("zlink_store_urgent", default=False)
"""Set by a task whose few, small calls must not wait behind the others: the lease's."""


@attrs.frozen
class Record:
    key: str
    value: bytes
    version: int


@attrs.frozen
class Put:
    """A value to write. With ``ttl`` it vanishes after that many seconds on the store's clock."""

    key: str
    value: bytes
    ttl: float | None = None

    def __attrs_post_init__(self) -> None:
        if self.ttl is not None and not 0 < self.ttl <= MAX_TTL:
            raise ValueError(f"ttl must be above 0 and at most 100 years, not {self.ttl!r}")


class LocationStore(Protocol):
    """Versioned records under text keys.

    Any call may raise ``Unavailable``, within a bounded time. From ``commit``, that error has
    ``may_have_run`` unless the batch surely was not applied; such a batch may even land later, if
    what it expects still holds. So may one whose caller was cancelled. Hosts may share one store
    object.
    """

    def open(self) -> AbstractAsyncContextManager[object]:
        """Connect for the length of the block, which is entered and left in one task."""

    async def read(self, keys: Sequence[str]) -> list[Record | None]:
        """The records of ``keys`` at one moment, in order."""

    async def commit(
        self, expect: Mapping[str, int], puts: Sequence[Put] = (), deletes: Sequence[str] = ()
    ) -> int | None:
        """Apply all writes at once if each key in ``expect`` has that version, else give ``None``.

        Returns the version that every put now has. A key never has one version twice, even after
        it was deleted or the store was wiped. Deletes apply after puts.
        """

    async def scan(self, prefix: str, *, after: str = "", limit: int = 1000) -> list[Record]:
        """Records under ``prefix`` with keys past ``after``, in the order of their UTF-8 bytes.

        Fewer than ``limit`` means that there are no more. The cost follows the page, not the store.
        """

    async def durability_problem(self) -> str | None:
        """If a commit might not survive a restart of the store: why, and the remedy."""


async def pages(
    store: LocationStore, prefix: str, size: int = 1000
) -> AsyncGenerator[list[Record], None]:
    """Everything under ``prefix``, a page at a time. Iterate to the end, or use ``aclosing``."""
    after = ""
    while page := await store.scan(prefix, after=after, limit=size):
        yield page
        if len(page) < size:
            return
        after = page[-1].key
