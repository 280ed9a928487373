"""The service tree, dependency injection, handler invocation, workers and health."""

from zlink_trio.hosting.health import Health, HealthCheck, HealthReport, HealthStatus
from zlink_trio.hosting.lifecycle import ForceReason, HostState, ShutdownResult
from zlink_trio.hosting.marks import handler
from zlink_trio.hosting.runtime import BlockedReason, FrameworkRuntime, RelocationResult
from zlink_trio.hosting.services import Services
from zlink_trio.hosting.tree import HostedService
from zlink_trio.hosting.workers import WorkerOptions, Workers

__all__ = [
    "BlockedReason",
    "ForceReason",
    "FrameworkRuntime",
    "Health",
    "HealthCheck",
    "HealthReport",
    "HealthStatus",
    "HostState",
    "HostedService",
    "RelocationResult",
    "Services",
    "ShutdownResult",
    "WorkerOptions",
    "Workers",
    "handler",
]
