"""How the store and the lease are doing, as health, status, log events and metrics."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import TypeVar

import attrs
import trio

from zlink_trio.contracts import ConfigurationError, FrameworkError
from zlink_trio.hosting.health import HealthStatus
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.telemetry import Telemetry
from zlink_trio.locations.lease import Lease
from zlink_trio.locations.store import LocationStore, Put, Record

log = logging.getLogger("zlink.runtime.location")

T = TypeVar("T")


@attrs.frozen
class LocationStatus:
    """``lease_term`` counts how often this host took its lease: above 1, it had been lost."""

    sequence: int
    observed_at: datetime
    store_id: str
    reachable: bool
    lease_held: bool
    lease_term: int
    error: str | None


class Reporter:
    """An outage is logged when it begins and when it ends, however many calls fail in between."""

    def __init__(self, host: Host, store: LocationStore, lease: Lease) -> None:
        self._host = host
        self._telemetry = host.telemetry
        self._store = store
        self._lease = lease
        self._failing: dict[str, str] = {}
        self._reported = self._facts()

    @property
    def reachable(self) -> bool:
        return not self._failing

    def install(self) -> None:
        telemetry, renew = self._telemetry, "location.owner_lease.renew"
        self._host.health._add_built_in("location_store", self._health)
        self._feed = telemetry.feed("location", "store", self._snapshot)
        self._failures = telemetry.counter(f"{renew}.failures", "{failure}", scope_kind="host")
        self._lateness = telemetry.histogram(f"{renew}.lateness", scope_kind="host")

    def succeeded(self, operation: str) -> None:
        self._failing.pop(operation, None)
        self._report()

    def failed(self, operation: str, error: Exception) -> None:
        if self.reachable and not isinstance(error, FrameworkError | ConfigurationError):
            log.error("the location store %r failed unexpectedly", self._store, exc_info=error)
        self._failing[operation] = str(error)
        self._report()

    def renewed(self, due: float) -> None:
        if self._telemetry.metering:
            self._lateness.record(max(0.0, trio.current_time() - due))
        self.succeeded("lease_renew")

    def renewal_failed(self, error: Exception) -> None:
        self._failures.value += 1
        _count_error(self._telemetry, "lease_renew")
        self.failed("lease_renew", error)

    def released(self) -> None:
        self._feed.changed()

    def release_failed(self) -> None:
        _count_error(self._telemetry, "release")
        self._feed.changed()
        if self._lease.term:
            log.warning("could not release the lease; it ends within %g s", self._lease.seconds)

    def _facts(self) -> tuple[str, bool, bool, int]:
        return self._lease.store_id, self.reachable, self._lease.held, self._lease.term

    def _error(self) -> str | None:
        return next(iter(self._failing.values()), None)

    def _snapshot(self, sequence: int, observed_at: datetime) -> LocationStatus:
        return LocationStatus(sequence, observed_at, *self._facts(), self._error())

    def _report(self) -> None:
        if (facts := self._facts()) == self._reported:
            return
        _, reachable, held, term = facts
        retaken = term > max(self._reported[3], 1)
        self._reported = facts
        self._feed.changed()
        self._telemetry.event(
            "location.store_changed",
            logging.INFO if reachable and held and not retaken else logging.WARNING,
            store=repr(self._store),
            state="ready" if reachable else "unavailable",
            lease="lapsed" if not held else "taken_anew" if retaken else "held",
            **({} if reachable else {"error": self._error()}),
        )

    def _health(self) -> tuple[HealthStatus, str]:
        if not self.reachable:
            return HealthStatus.DEGRADED, "the location store is unavailable"
        if not self._lease.held:
            return HealthStatus.DEGRADED, "the lease is not held"
        return HealthStatus.HEALTHY, ""


class StoreView:
    """One host's view of a store, which counts failed calls and may take durability on trust."""

    def __init__(self, store: LocationStore, telemetry: Telemetry, trusted: bool) -> None:
        self._store = store
        self._trusted = trusted
        self._telemetry = telemetry

    def __repr__(self) -> str:
        return repr(self._store)

    def open(self) -> AbstractAsyncContextManager[object]:
        return self._store.open()

    async def read(self, keys: Sequence[str]) -> list[Record | None]:
        return await self._count("read", self._store.read(keys))

    async def commit(
        self, expect: Mapping[str, int], puts: Sequence[Put] = (), deletes: Sequence[str] = ()
    ) -> int | None:
        return await self._count("compare_exchange", self._store.commit(expect, puts, deletes))

    async def scan(self, prefix: str, *, after: str = "", limit: int = 1000) -> list[Record]:
        return await self._count("read", self._store.scan(prefix, after=after, limit=limit))

    async def durability_problem(self) -> str | None:
        return None if self._trusted else await self._store.durability_problem()

    async def _count(self, operation: str, call: Awaitable[T]) -> T:
        try:
            return await call
        except Exception:
            _count_error(self._telemetry, operation)
            raise


def _count_error(telemetry: Telemetry, operation: str) -> None:
    telemetry.counter("location.store.errors", "{error}", operation=operation).value += 1
