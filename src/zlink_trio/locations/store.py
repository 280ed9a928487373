"""The contract of a location store. Leases, discovery and ownership are written once above it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Final, Protocol

import attrs

ABSENT: Final = 0
"""The version of a key that holds nothing."""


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


class LocationStore(Protocol):
    """Versioned records under text keys.

    Any call may raise ``Unavailable``, within a bounded time. From ``commit``, that error has
    ``may_have_run`` unless the batch surely was not applied. Hosts may share one store object.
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
        it was deleted or the store was wiped.
        """

    async def scan(self, prefix: str, *, after: str = "", limit: int = 1000) -> list[Record]:
        """Records under ``prefix`` with keys past ``after``, in the order of their UTF-8 bytes.

        Fewer than ``limit`` means that there are no more. The cost follows the page, not the store.
        """

    async def durability_problem(self) -> str | None:
        """If a commit might not survive a restart of the store: why, and the remedy."""
