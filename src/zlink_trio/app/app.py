"""The composition root: gathers the declarations, then runs the host once."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar, final

import trio

from zlink_trio.app import hosted
from zlink_trio.app.modules import Advanced, Module
from zlink_trio.app.options import Options
from zlink_trio.app.registration import Registration, registration_of
from zlink_trio.app.signals import stopping_on_signals
from zlink_trio.contracts import ConfigurationError, FrameworkError, InvalidOperation
from zlink_trio.hosting.config import Config
from zlink_trio.hosting.health import Health
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.lifecycle import (
    FAULTS,
    ForceReason,
    HostState,
    Lifecycle,
    ShutdownResult,
    unwrapped,
)
from zlink_trio.hosting.logs import Logging
from zlink_trio.hosting.meters import exporting
from zlink_trio.hosting.metrics import Metrics
from zlink_trio.hosting.monitoring import Monitoring
from zlink_trio.hosting.telemetry import Telemetry
from zlink_trio.hosting.tree import HostedService

T = TypeVar("T")
Configure = TypeVar(
    "Configure", bound=Callable[[Options], Awaitable[object] | object] | Module | type[Module]
)

_PLUMBING = ("zlink_trio", "trio", "contextlib")
_LAST_EVENTS_SECONDS = 1.0  # What monitoring callbacks get to hear the final result.


@final
class App:
    """One host. Declare it, then ``trio.run(app.run)`` or ``async with app.running()``."""

    def __init__(self) -> None:
        self._options = Options()
        self._health = Health()
        self._logging = Logging()
        self._telemetry = Telemetry()
        self._monitoring = Monitoring(self._telemetry)
        self._lifecycle = Lifecycle()
        self._steps: list[Callable[[], object]] = []
        self._hosted: list[Any] = []
        self._token: trio.lowlevel.TrioToken | None = None
        self._stop_wanted = False
        self._declaring = True
        self._host: Host | None = None

    def add_zlink_framework(self, configure: Configure) -> Configure:
        """Declare the host with a function of ``Options``, or a ``Module``. Works as a decorator.

        Functions, sync or async, run at the start in the order they were added.
        """
        given: Any = configure
        if isinstance(given, Module) or (isinstance(given, type) and issubclass(given, Module)):
            self.add_module(given)
        elif callable(given):
            self._check_declaring()
            self._steps.append(lambda: given(self._options))
        else:
            raise TypeError(f"pass a function of zl.Options or a zl.Module, not {given!r}")
        return configure

    def add_module(self, module: Module | type[Module]) -> None:
        self._check_declaring()
        built = module() if isinstance(module, type) else module
        if not isinstance(built, Module):
            raise TypeError(f"{module!r} is no subclass of zl.Module, nor an instance of one")
        self._steps += [
            lambda: built.configure_services(self._options.services()),
            lambda: built.configure_zlink(self._options),
            lambda: built.configure_handlers(self._options.handlers()),
            lambda: built.configure_monitoring(self._monitoring),
        ]

    def add_hosted_service(self, service: HostedService | type[HostedService]) -> None:
        """Run ``service`` with the host. A class is built with injected arguments."""
        self._check_declaring()
        self._hosted.append(service)

    def config(self) -> Config:
        return self._options.config()

    def logging(self) -> Logging:
        return self._logging

    def monitoring(self) -> Monitoring:
        return self._monitoring

    def metrics(self) -> Metrics:
        return self._telemetry.metrics

    def health(self) -> Health:
        return self._health

    def advanced(self) -> Advanced:
        self._check_declaring()
        return Advanced(self._options)

    def get(self, service: Callable[..., T]) -> T:
        """A service of the running host, for code outside any handler."""
        # Not type[T], to which mypy passes no protocol or abstract class.
        return self._running_host().container.get(service)

    async def resolve(self, service: Callable[..., T]) -> T:
        """Like ``get``, for a service whose factory is async or an async context manager."""
        return await self._running_host().container.resolve(service)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> int:
        """Serve until stopped. Returns 0 after a clean stop, 1 after a forced one.

        A failed start raises its cause, with nothing left open.
        """
        _require_trio()
        try:
            with stopping_on_signals(self._lifecycle.request_stop, self._force):
                await self._serve(task_status, owns_process=True)
        except (ConfigurationError, FrameworkError, OSError) as error:
            _shorten(error)
            raise
        return self._lifecycle.result.exit_code

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[App]:
        """Serve for the length of the block, then drain. Signals are left alone.

        If a hosted service fails, the host stops, the block is cancelled and the error is raised.
        """
        _require_trio()

        async def serve(task_status: trio.TaskStatus[None]) -> None:
            await self._serve(task_status, owns_process=False)
            if self._host is not None and self._host.tree.crash is not None:
                raise self._host.tree.crash

        with unwrapped():
            async with trio.open_nursery() as nursery:
                await nursery.start(serve)
                try:
                    yield self
                except FAULTS:
                    # Wait here: once the error reaches the nursery, it would cancel the drain.
                    with contextlib.suppress(trio.Cancelled):
                        await self.stop()
                    raise
                self._lifecycle.request_stop()

    def request_stop(self) -> None:
        """Begin a graceful stop. Safe from any thread."""
        self._stop_wanted = True
        if self._token is not None:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._lifecycle.request_stop)

    async def stop(self) -> ShutdownResult:
        """Stop gracefully and wait. Concurrent calls share one result.

        The stop waits for running handlers, so a handler calls ``request_stop`` instead.
        """
        self._lifecycle.request_stop()
        if self._token is not None:
            await self._lifecycle.stopped.wait()
        return self._lifecycle.result

    async def _serve(self, task_status: trio.TaskStatus[None], *, owns_process: bool) -> None:
        if self._token is not None:
            raise InvalidOperation("a host never starts twice; make a new App")
        self._token = trio.lowlevel.current_trio_token()
        lifecycle = self._lifecycle
        if self._stop_wanted:
            lifecycle.request_stop()
        with contextlib.ExitStack() as attached, unwrapped():
            attached.callback(lifecycle.stopped.set)
            async with trio.open_nursery() as monitors:
                state = HostState.ERROR
                try:
                    await lifecycle.unless_stopped(self._configure)
                    if lifecycle.stop_requested.is_set():
                        task_status.started()
                        state = HostState.STOPPED
                        return
                    problems = self._options._problems
                    attached.enter_context(
                        self._logging._attached(problems, owns_process=owns_process)
                    )
                    attached.enter_context(exporting(self._telemetry.metrics))
                    host = self._host = self._build()
                    self._monitoring._attach(monitors)
                    with unwrapped():
                        await host.tree.run(task_status)
                    if host.tree.crash is None:
                        state = HostState.STOPPED
                    elif not isinstance(host.tree.crash, Exception):
                        raise host.tree.crash  # sys.exit() keeps its code.
                except BaseException as error:
                    # Each task that was cancelled adds a Cancelled of its own to the group.
                    if BaseExceptionGroup("", [error]).split(trio.Cancelled)[1] is None:
                        lifecycle.mark_forced(ForceReason.INTERRUPTED)
                        state = HostState.STOPPED
                    raise
                finally:
                    if state is HostState.ERROR:
                        lifecycle.mark_forced(ForceReason.SERVICE_FAILED)
                    lifecycle.enter(state)
                    for feed in self._telemetry.feeds.values():
                        feed.close()
                    monitors.cancel_scope.deadline = trio.current_time() + _LAST_EVENTS_SECONDS

    async def _configure(self) -> None:
        for step in self._steps:
            with self._options._problems.collect():
                if inspect.isawaitable(pending := step()):
                    await pending

    def _build(self) -> Host:
        self._declaring = False
        options = self._options
        host = Host(options, self._lifecycle, self._health, self._telemetry)
        options._report_unknown_settings()
        try:
            options._install(host)
        except Exception:
            host.problems.raise_all()  # A setting that is known to be bad is the likelier cause.
            raise
        for service in self._hosted:
            hosted.install(host, service)
        host.provide(Logging, self._logging)
        host.provide(Monitoring, self._monitoring)
        host.provide(Registration, registration_of(options, host, self._hosted))
        host.check()
        self._monitoring._prepare(host.problems)
        host.problems.raise_all()
        return host

    def _check_declaring(self) -> None:
        if not self._declaring:
            raise InvalidOperation("the host has started; declare everything before it runs")

    def _running_host(self) -> Host:
        if self._host is None:
            raise InvalidOperation("the host has not started")
        return self._host

    def _force(self) -> None:
        if self._host is not None:
            self._host.tree.force()


def _require_trio() -> None:
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("a host runs on trio, not asyncio: call trio.run(app.run)")


def _shorten(error: Exception) -> None:
    """Drop our own frames from a failed start's traceback. They would bury the one useful line."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        frames = frames.tb_next
    error.__traceback__ = frames
    if frames is None:
        error.__cause__ = None
