"""The settings that every host has. Each feature package extends the class with its own."""

from __future__ import annotations

import os

from zlink_trio.codecs import Codecs
from zlink_trio.hosting.config import Config
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.problems import Problems
from zlink_trio.hosting.services import Services
from zlink_trio.hosting.workers import WorkerOptions


class HostOptions:
    """Builders only record; mistakes go to ``_problems`` and are reported together at start."""

    def __init__(self) -> None:
        self.shutdown_timeout = 25.0
        # Kubernetes takes a pod out of its Service only after it has sent SIGTERM.
        self.drain_delay = 5.0 if "KUBERNETES_SERVICE_HOST" in os.environ else 0.0
        self.application_version = 0
        self.blocked_loop_threshold: float | None = 0.25
        self._problems = Problems()
        self._services = Services(self._problems)
        self._codecs = Codecs()
        self._config = Config(self._codecs)
        self._worker = WorkerOptions()

    def services(self) -> Services:
        return self._services

    def codecs(self) -> Codecs:
        return self._codecs

    def config(self) -> Config:
        return self._config

    def worker(self) -> WorkerOptions:
        return self._worker

    def _install(self, host: Host) -> None:
        """Add this feature to ``host``. An override calls ``super()._install(host)`` first."""
        check = host.problems.check_number
        check("options.shutdown_timeout", self.shutdown_timeout)
        check("options.drain_delay", self.drain_delay, least=0)
        check("options.application_version", self.application_version, least=0, whole=True)
        if self.blocked_loop_threshold is not None:
            check("options.blocked_loop_threshold", self.blocked_loop_threshold, least=0.01)
        self._worker._check(host.problems)
        host.provide(Config, self._config)
        for cls, bind in self._config.bindings():
            section = None  # A section that will not bind is one problem, not one for each user.
            if cls not in host.container:
                with host.problems.collect():
                    section = bind()
            host.provide(cls, section)
