"""The hosted service that keeps the store open, the lease alive and the listings fresh."""

from __future__ import annotations

import contextlib
from typing import Any

import trio

from zlink_trio.contracts import CapacityExceeded, Unavailable
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.tree import Stage
from zlink_trio.locations import layout
from zlink_trio.locations.discovery import Discovery, Watcher
from zlink_trio.locations.layout import Descriptor
from zlink_trio.locations.lease import Lease
from zlink_trio.locations.status import Reporter, StoreView
from zlink_trio.locations.store import URGENT, LocationStore

_RELEASE_TIMEOUT = 2.0


class Locations:
    """A host's use of its location store. ``shared`` says that the application added the store."""

    def __init__(
        self,
        host: Host,
        store: LocationStore,
        *,
        shared: bool,
        trusted: bool,
        lease: float,
        poll_interval: float,
    ) -> None:
        self.store: LocationStore = StoreView(store, host.telemetry, trusted)
        self.shared = shared
        self.lease = Lease(store, host.id, lease)
        self._host = host
        self._discovery = Discovery(self.store, self.lease, host.id)
        self._poll_interval = poll_interval
        self._retry_interval = min(0.25, lease / 10)
        self._renew_now = trio.Event()
        self._poll_now = trio.Event()
        self._required = False
        self._reporter = Reporter(host, store, self.lease)

    @property
    def store_id(self) -> str:
        """The store's identity: empty before the start, and it may change after a wipe."""
        return self.lease.store_id

    @property
    def available(self) -> bool:
        """Whether the store answered when last asked, and the lease is held."""
        return self._reporter.reachable and self.lease.held

    def require(self) -> None:
        """Have the store opened and the lease kept. Called while features are installed."""
        if not self._required:
            self._required = True
            self._host.tree.add(Stage.LOCATIONS, "location store", self)
            self._reporter.install()

    def publish(self, kind: str, name: str, member: str, data: dict[str, Any]) -> None:
        """List ``member`` for as long as this host lives, in place of what it said before."""
        descriptor = Descriptor(kind, name, member, self._host.id, data)
        value = descriptor.encode()
        if len(value) > layout.MAX_DESCRIPTOR_BYTES:
            raise CapacityExceeded(f"the descriptor of {kind} {name!r} is over 1 MiB")
        self.lease.attach(descriptor.key, value)
        self._renew_now.set()

    def withdraw(self, kind: str, name: str, member: str) -> None:
        self.lease.attach(Descriptor(kind, name, member, self._host.id, {}).key, None)
        self._renew_now.set()

    def watch(self, kind: str, name: str, callback: Watcher) -> None:
        """Call ``callback`` with the live descriptors, ours too: once, then at each change."""
        self._discovery.watch(kind, name, callback)
        self.refresh()

    def refresh(self) -> None:
        """Poll now."""
        self._poll_now.set()

    async def live(self, kind: str, name: str) -> list[Descriptor]:
        """Read the live descriptors now."""
        return await layout.read_descriptors(self.store, layout.descriptor_prefix(kind, name))

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        async with trio.open_nursery() as nursery:
            connection = trio.CancelScope()
            await nursery.start(self._hold_open, connection)
            # The store stays open past our own cancellation, so that the lease can be released.
            connection.shield = True
            URGENT.set(True)
            try:
                self._renew_now, self._poll_now = trio.Event(), trio.Event()
                await self.lease.renew()
                await self._discovery.poll()
                self._reporter.succeeded("lease_renew")
                async with trio.open_nursery() as loops:
                    loops.start_soon(self._keep_lease)
                    loops.start_soon(self._keep_polling)
                    task_status.started()
            finally:
                try:
                    await self._release()
                finally:
                    connection.cancel()

    async def _hold_open(self, scope: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
        with scope:
            async with self.store.open():
                task_status.started()
                await trio.sleep_forever()

    async def _keep_lease(self) -> None:
        lease = self.lease
        while True:
            due = lease.held_until - lease.seconds / 3
            with trio.move_on_at(due):
                await self._renew_now.wait()
            asked, term = self._renew_now.is_set(), lease.term
            while not await self._renew():
                await trio.sleep(self._retry_interval)
            self._reporter.renewed(due)
            if asked or lease.term != term:
                self.refresh()

    async def _renew(self) -> bool:
        self._renew_now = trio.Event()
        try:
            await self.lease.renew()
        except Exception as error:
            self._reporter.renewal_failed(error)
            return False
        return True

    async def _keep_polling(self) -> None:
        while True:
            with trio.move_on_after(self._poll_interval):
                await self._poll_now.wait()
            self._poll_now = trio.Event()
            try:
                leased = await self._discovery.poll()
            except Exception as error:
                self._reporter.failed("read", error)
                await trio.sleep(self._retry_interval)
                self.refresh()
                continue
            if not leased:
                self._renew_now.set()
            self._reporter.succeeded("read")

    async def _release(self) -> None:
        with trio.move_on_after(_RELEASE_TIMEOUT, shield=True), contextlib.suppress(Unavailable):
            await self.lease.release()
            self._reporter.released()
            return
        self._reporter.release_failed()
