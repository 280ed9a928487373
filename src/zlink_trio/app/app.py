"""The composition root: gathers the declarations, then runs the host once."""

from __future__ import annotations

import contextlib
import inspect
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar, final

import trio

from zlink_trio.app.options import Options
from zlink_trio.contracts import InvalidOperation
from zlink_trio.contracts.errors import sole_cause
from zlink_trio.hosting.health import Health
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.lifecycle import HostState, Lifecycle, ShutdownResult
from zlink_trio.hosting.metrics import Metrics
from zlink_trio.hosting.signatures import name_of
from zlink_trio.hosting.telemetry import Telemetry
from zlink_trio.hosting.tree import HostedService, Stage

T = TypeVar("T")
Configure = TypeVar("Configure", bound=Callable[[Options], Awaitable[object] | object])


@final
class App:
    """One host. Declare it, then ``trio.run(app.run)`` or ``async with app.running()``."""

    def __init__(self) -> None:
        self._options = Options()
        self._health = Health()
        self._telemetry = Telemetry()
        self._lifecycle = Lifecycle()
        self._configurers: list[Callable[[Options], object]] = []
        self._hosted: list[Any] = []
        self._token: trio.lowlevel.TrioToken | None = None
        self._stop_wanted = False
        self._host: Host | None = None

    def add_zlink_framework(self, configure: Configure) -> Configure:
        """Declare the host with a function of ``Options``. Works as a decorator."""
        self._configurers.append(configure)
        return configure

    def add_hosted_service(self, service: HostedService | type[HostedService]) -> None:
        """Run ``service`` with the host. A class is built with injected arguments."""
        self._hosted.append(service)

    def metrics(self) -> Metrics:
        return self._telemetry.metrics

    def health(self) -> Health:
        return self._health

    def get(self, service: type[T]) -> T:
        """A service of the running host, for code outside any handler."""
        return self._running_host().container.get(service)

    async def resolve(self, service: type[T]) -> T:
        """Like ``get``, for a service whose factory is async or a context manager."""
        return await self._running_host().container.resolve(service)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> int:
        """Serve until stopped. Returns 0 after a clean stop, 1 after a forced one."""
        with _unwrapped():
            async with trio.open_nursery() as nursery:
                if threading.current_thread() is threading.main_thread():
                    await nursery.start(self._watch_signals)
                await self._serve(task_status)
                nursery.cancel_scope.cancel()
        return self._lifecycle.result.exit_code

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[App]:
        """Serve for the length of the block, then drain. Signals are left alone."""
        with _unwrapped():
            async with trio.open_nursery() as nursery:
                await nursery.start(self._serve)
                try:
                    yield self
                finally:
                    await self.stop()
        if (crash := self._running_host().tree.crash) is not None:
            raise crash

    def request_stop(self) -> None:
        """Begin a graceful stop. Safe from any thread."""
        self._stop_wanted = True
        if self._token is not None:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._lifecycle.request_stop)

    async def stop(self) -> ShutdownResult:
        """Stop gracefully and wait. Concurrent calls share one result."""
        self._lifecycle.request_stop()
        if self._token is not None:
            await self._lifecycle.stopped.wait()
        return self._lifecycle.result

    async def _serve(self, task_status: trio.TaskStatus[None]) -> None:
        if self._token is not None:
            raise InvalidOperation("a host never starts twice; make a new App")
        self._token = trio.lowlevel.current_trio_token()
        if self._stop_wanted:
            self._lifecycle.request_stop()
        state = HostState.ERROR
        try:
            self._host = await self._build()
            await self._host.tree.run(task_status)
            if self._host.tree.crash is None:
                state = HostState.STOPPED
        finally:
            self._lifecycle.enter(state)
            self._lifecycle.stopped.set()

    async def _build(self) -> Host:
        options = self._options
        for configure in self._configurers:
            if inspect.isawaitable(pending := configure(options)):
                await pending
        host = Host(options, self._lifecycle, self._health, self._telemetry)
        options._install(host)
        for service in self._hosted:
            if isinstance(service, type):
                host.tree.add(Stage.USER, name_of(service), _Injected(host, service))
            else:
                host.tree.add(Stage.USER, name_of(type(service)), service)
        host.validate()
        return host

    def _running_host(self) -> Host:
        if self._host is None:
            raise InvalidOperation("the host has not started")
        return self._host

    async def _watch_signals(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            task_status.started()
            async for _ in signals:
                if self._lifecycle.stop_requested.is_set() and self._host is not None:
                    self._host.tree.force()
                self._lifecycle.request_stop()


class _Injected:
    """A hosted service given as a class, built when its turn to start comes."""

    def __init__(self, host: Host, cls: type) -> None:
        self._host = host
        self._cls = cls
        host.prepare(lambda: host.container.constructor(cls))

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        container = self._host.container
        self._service = await container.constructor(self._cls).build(container.root)
        await self._service.run(task_status=task_status)

    async def drain(self) -> None:
        if hasattr(self._service, "drain"):
            await self._service.drain()


@contextlib.contextmanager
def _unwrapped() -> Any:
    try:
        yield
    except BaseExceptionGroup as group:
        cause = sole_cause(group)
        context = cause.__context__
        try:
            raise cause
        finally:
            cause.__context__ = context
