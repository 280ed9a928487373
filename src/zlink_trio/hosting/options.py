"""The settings that every host has. Each feature package extends the class with its own."""

from __future__ import annotations

import os

from zlink_trio.codecs import Codecs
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
        self._problems = Problems()
        self._services = Services(self._problems)
        self._codecs = Codecs()
        self._worker = WorkerOptions()

    def services(self) -> Services:
        return self._services

    def codecs(self) -> Codecs:
        return self._codecs

    def worker(self) -> WorkerOptions:
        return self._worker

    def _install(self, host: Host) -> None:
        """Add this feature to ``host``. An override calls ``super()._install(host)`` first."""
        if not self.shutdown_timeout > 0:
            host.problems.add("options.shutdown_timeout must be above 0")
        if not self.drain_delay >= 0:
            host.problems.add("options.drain_delay cannot be negative")
