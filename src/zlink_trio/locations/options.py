"""``options.add_location_store``."""

from __future__ import annotations

from typing import Self

from zlink_trio.contracts import ConfigurationError
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.options import HostOptions
from zlink_trio.locations.memory import MemoryStore
from zlink_trio.locations.runtime import Locations
from zlink_trio.locations.store import LocationStore
from zlink_trio.locations.urls import store_from_url

_METHODS = ("open", "read", "commit", "scan", "durability_problem")
_DAY = 86400


class LocationOptions(HostOptions):
    _locations: Locations

    def __init__(self) -> None:
        super().__init__()
        self._store: LocationStore | None = None
        self._store_added = self._store_trusted = False
        # The test kit's: used in place of whatever the application added.
        self._store_override: LocationStore | None = None
        self._lease_seconds = 15.0
        self._poll_interval = 1.0

    def add_location_store(
        self,
        url_or_store: str | LocationStore,
        lease: float = 15.0,
        *,
        trust_persistence: bool = False,
        poll_interval: float = 1.0,
    ) -> Self:
        """Share discovery and object ownership with the hosts that use the same store.

        A host that has not renewed its lease for ``lease`` seconds counts as dead. Descriptors are
        read every ``poll_interval`` seconds, and at least three times per lease.
        ``trust_persistence`` admits durable objects to a store that fails its durability check.
        """
        with self._problems.collect("add_location_store"):
            if self._store_added:
                raise ConfigurationError("a host has one store: remove the second call")
            self._store_added = True
            self._store_trusted = trust_persistence
            if self._store_override is None:
                self._store = _as_store(url_or_store)
        check = self._problems.check_number
        if check("add_location_store: lease", lease, most=_DAY):
            self._lease_seconds = float(lease)
        if check("add_location_store: poll_interval", poll_interval):
            self._poll_interval = float(poll_interval)
        return self

    def _install(self, host: Host) -> None:
        super()._install(host)
        store = self._store if self._store_override is None else self._store_override
        self._locations = Locations(
            host,
            MemoryStore() if store is None else store,
            shared=store is not None,
            trusted=self._store_trusted,
            lease=self._lease_seconds,
            poll_interval=min(self._poll_interval, self._lease_seconds / 3),
        )
        if store is not None:
            self._locations.require()


def _as_store(given: str | LocationStore) -> LocationStore:
    if isinstance(given, str):
        return store_from_url(given)
    if isinstance(given, type) or not all(hasattr(given, method) for method in _METHODS):
        raise ConfigurationError(
            f"expected a URL or an instance of zl.LocationStore, not {type(given).__name__}"
        )
    return given
