"""What every feature is built on."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from zlink_trio.hosting.container import Container
from zlink_trio.hosting.handlers import Invoker
from zlink_trio.hosting.health import Health, HealthStatus
from zlink_trio.hosting.lifecycle import HostState, Lifecycle
from zlink_trio.hosting.metrics import Metrics
from zlink_trio.hosting.runtime import FrameworkRuntime
from zlink_trio.hosting.scopes import Keeper
from zlink_trio.hosting.telemetry import Telemetry
from zlink_trio.hosting.tree import ServiceTree, Stage
from zlink_trio.hosting.watchdog import Watchdog
from zlink_trio.hosting.workers import Pool, Workers
from zlink_trio.net.alarms import Alarms

if TYPE_CHECKING:
    from zlink_trio.hosting.options import HostOptions

T = TypeVar("T")


class Host:
    """The shared parts of one running host.

    A feature's ``_install`` provides its injectable services and adds its hosted ones. It compiles
    handlers in a ``prepare`` step, which runs once every service is known and before any bind.
    """

    def __init__(
        self, options: HostOptions, lifecycle: Lifecycle, health: Health, telemetry: Telemetry
    ) -> None:
        self.id = uuid.uuid4().hex
        self.lifecycle = lifecycle
        self.telemetry = telemetry
        self.problems = options._problems
        self.codecs = options.codecs()
        self.alarms = Alarms()
        self.pool = Pool(options.worker())
        self.tree = ServiceTree(lifecycle, options.shutdown_timeout, options.drain_delay)
        keeper = Keeper(self.tree.fail, self.pool.left_running)
        self.container = Container(options.services()._recipes(), keeper)
        self.health = self.provide(Health, health)
        self.workers = self.provide(Workers, Workers(self.pool))
        self.runtime = self.provide(FrameworkRuntime, FrameworkRuntime(lifecycle, telemetry))
        self.invoker = Invoker(self.container, self.workers)
        self._steps: list[Callable[[], object]] = []
        self.provide(Metrics, telemetry.metrics)
        self.tree.add(Stage.RESOURCES, "timeouts", self.alarms)
        self.tree.add(Stage.RESOURCES, "workers", self.pool)
        self.tree.add(Stage.RESOURCES, "services", keeper)
        if options.blocked_loop_threshold is not None:
            watchdog = Watchdog(options.blocked_loop_threshold, telemetry)
            self.tree.add(Stage.RESOURCES, "watchdog", watchdog)
        telemetry.gauge("host.workers.jobs", "{job}", lambda: self.pool.jobs)
        health._add_built_in("runtime", self._readiness)

    def provide(self, service: type[T] | Any, instance: T) -> T:
        """Make ``instance`` injectable. Returns the application's own instance if it has one."""
        return self.container.provide(service, instance)  # type: ignore[no-any-return]

    def prepare(self, step: Callable[[], object]) -> None:
        """Run ``step`` during validation. It may raise ``ConfigurationError``."""
        self._steps.append(step)

    def check(self) -> None:
        """Plan every service and run the ``prepare`` steps. Mistakes go to ``problems``."""
        self.container.validate(self.problems)
        for step in self._steps:
            with self.problems.collect():
                step()

    def _readiness(self) -> tuple[HealthStatus, str]:
        state = self.lifecycle.state
        ready = state is HostState.SERVING
        return (HealthStatus.HEALTHY if ready else HealthStatus.UNHEALTHY), state.value
