"""The service tree, dependency injection, handler invocation, workers, health and telemetry."""

from zlink_trio.hosting.config import Config
from zlink_trio.hosting.flows import FlowLevel
from zlink_trio.hosting.health import Health, HealthCheck, HealthReport, HealthStatus
from zlink_trio.hosting.lifecycle import ForceReason, HostState, ShutdownResult
from zlink_trio.hosting.logs import Logging
from zlink_trio.hosting.marks import handler
from zlink_trio.hosting.metrics import Counter, Histogram, Metrics
from zlink_trio.hosting.monitoring import Monitoring, MonitoringEvent
from zlink_trio.hosting.observers import Observed, Observer
from zlink_trio.hosting.runtime import BlockedReason, FrameworkRuntime, HostStatus, RelocationResult
from zlink_trio.hosting.services import Services
from zlink_trio.hosting.tree import HostedService
from zlink_trio.hosting.workers import WorkerOptions, Workers

__all__ = [
    "BlockedReason",
    "Config",
    "Counter",
    "FlowLevel",
    "ForceReason",
    "FrameworkRuntime",
    "Health",
    "HealthCheck",
    "HealthReport",
    "HealthStatus",
    "Histogram",
    "HostState",
    "HostStatus",
    "HostedService",
    "Logging",
    "Metrics",
    "Monitoring",
    "MonitoringEvent",
    "Observed",
    "Observer",
    "RelocationResult",
    "Services",
    "ShutdownResult",
    "WorkerOptions",
    "Workers",
    "handler",
]
