"""Health checks, and the report that merges them: the worst one wins."""

from __future__ import annotations

import enum
import logging
from collections.abc import Callable, Iterable
from typing import Self, TypeAlias

import attrs

from zlink_trio.hosting.signatures import is_async

log = logging.getLogger("zlink.health")


class HealthStatus(enum.StrEnum):
    HEALTHY = "healthy"
    DEGRADED = "degraded"
    UNHEALTHY = "unhealthy"


Probe: TypeAlias = Callable[[], HealthStatus | bool | tuple[HealthStatus, str]]


@attrs.frozen
class HealthCheck:
    name: str
    status: HealthStatus
    message: str
    readiness: bool
    liveness: bool


@attrs.frozen
class HealthReport:
    status: HealthStatus
    readiness: HealthStatus
    liveness: HealthStatus
    checks: tuple[HealthCheck, ...]


class Health:
    """The host's checks. Only ``UNHEALTHY`` fails a probe. Messages are shown to HTTP clients."""

    def __init__(self) -> None:
        self._checks: dict[str, tuple[Probe, bool, bool]] = {}
        self._built_in: dict[str, tuple[Probe, bool, bool]] = {}

    def add_check(
        self, name: str, probe: Probe, *, readiness: bool = True, liveness: bool = True
    ) -> Self:
        """Ask ``probe`` at each report. It must not block; if it raises, it is unhealthy."""
        if is_async(probe):
            raise TypeError(
                f"health check {name!r} cannot be async; run it in a hosted service and call set()"
            )
        self._checks[name] = (probe, readiness, liveness)
        return self

    def _add_built_in(self, name: str, probe: Probe) -> None:
        """Kept apart, so that an application's check of the same name hides neither."""
        self._built_in[name] = (probe, True, False)

    def set(
        self,
        name: str,
        status: HealthStatus,
        message: str = "",
        *,
        readiness: bool = True,
        liveness: bool = True,
    ) -> Self:
        """State the result of a check that the application runs itself."""
        return self.add_check(
            name, lambda: (status, message), readiness=readiness, liveness=liveness
        )

    def report(self) -> HealthReport:
        checks = tuple(
            HealthCheck(name, *_ask(name, probe), readiness, liveness)
            for name, (probe, readiness, liveness) in (
                *self._checks.items(),
                *self._built_in.items(),
            )
        )
        return HealthReport(
            _worst(checks),
            _worst(check for check in checks if check.readiness),
            _worst(check for check in checks if check.liveness),
            checks,
        )


def _ask(name: str, probe: Probe) -> tuple[HealthStatus, str]:
    try:
        answer = probe()
        if isinstance(answer, bool):
            return (HealthStatus.HEALTHY if answer else HealthStatus.UNHEALTHY), ""
        status, message = answer if isinstance(answer, tuple) else (answer, "")
        return HealthStatus(status), message
    except Exception:
        log.exception("health check %r failed", name)
        return HealthStatus.UNHEALTHY, "the check failed"


def _worst(checks: Iterable[HealthCheck]) -> HealthStatus:
    statuses = (check.status for check in checks)
    return max(statuses, key=list(HealthStatus).index, default=HealthStatus.HEALTHY)
