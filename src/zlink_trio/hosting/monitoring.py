"""``app.monitoring()``: which sources of status to follow, and how much to trace."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any, Self

import attrs
import trio
from opentelemetry import trace as otel

from zlink_trio.contracts import InvalidOperation
from zlink_trio.hosting.flows import FlowLevel
from zlink_trio.hosting.observers import Observed, Observer, StatusFeed
from zlink_trio.hosting.problems import Problems
from zlink_trio.hosting.telemetry import Telemetry

log = logging.getLogger("zlink.monitoring")

_REMEDIES = {
    "mesh": "it must be a name given to options.add_route_mesh()",
    "socket": "it must be <channel>.<server|client|publisher|subscriber>, for a role that this "
    "host has",
    "location": "this host runs no location store; call options.add_location_store()",
}


@attrs.frozen
class MonitoringEvent:
    """A snapshot of one source. ``kind`` is "host", "mesh", "socket" or "location"."""

    kind: str
    name: str
    status: Any
    merged: int = 0
    discarded: int = 0


class Monitoring:
    """Sources are fixed at the start; flow level and sampling change at any time. Injectable."""

    def __init__(self, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._sources: dict[tuple[str, str], float | None] = {("host", "host"): None}
        self._callbacks: list[Callable[[MonitoringEvent], object]] = []
        self._tracer_provider: otel.TracerProvider | None = None
        self._started = False

    def add_mesh_source(self, mesh_name: str) -> Self:
        return self._add("mesh", mesh_name)

    def add_socket_source(self, name: str) -> Self:
        """Follow one role of one channel, such as "play.server"."""
        return self._add("socket", name)

    def add_location_source(self, *, interval: float) -> Self:
        """Report the location store's status every ``interval`` seconds, and when it changes."""
        return self._add("location", "store", interval)

    def on_event(self, callback: Callable[[MonitoringEvent], object]) -> Self:
        """Call ``callback``, sync or async, for the host and each source. Without one, they log."""
        self._check_not_started()
        self._callbacks.append(callback)
        return self

    def set_flow_level(self, level: FlowLevel | str) -> Self:
        if isinstance(level, str):
            if level.strip().upper() not in FlowLevel.__members__:
                raise ValueError(f"no flow level {level!r}; use off, errors, normal or detailed")
            level = FlowLevel[level.strip().upper()]
        self._telemetry.level = FlowLevel(level)
        self._telemetry.retune()
        return self

    def set_flow_sampling(self, share: float) -> Self:
        """Log this share of whole flows. Failures are always logged."""
        if not 0 <= share <= 1:
            raise ValueError(f"flow sampling must be from 0 to 1, not {share!r}")
        self._telemetry.sampling = share
        return self

    def use_tracer_provider(self, provider: otel.TracerProvider) -> Self:
        """Record spans with this OpenTelemetry provider, not the global one."""
        self._check_not_started()
        self._tracer_provider = provider
        return self

    def _add(self, kind: str, name: str, interval: float | None = None) -> Self:
        self._check_not_started()
        self._sources[kind, name] = interval
        return self

    def _check_not_started(self) -> None:
        if self._started:
            raise InvalidOperation("monitoring sources are fixed once the host has started")

    def _prepare(self, problems: Problems) -> None:
        self._started = True
        feeds = self._telemetry.feeds
        for (kind, name), interval in self._sources.items():
            if kind == "location":
                problems.check_number("add_location_source: interval", interval)
            if (kind, name) not in feeds:
                known = ", ".join(sorted(other for of, other in feeds if of == kind))
                choices = f" ({known})" if known else ""
                problems.add(f"monitoring: no {kind} source {name!r}; {_REMEDIES[kind]}{choices}")
        provider = self._tracer_provider or otel.get_tracer_provider()
        if not isinstance(provider, otel.ProxyTracerProvider | otel.NoOpTracerProvider):
            self._telemetry.tracer = provider.get_tracer("zlink.framework")
            self._telemetry.retune()

    def _attach(self, nursery: trio.Nursery) -> None:
        """Follow the sources until their feeds close."""
        for (kind, name), interval in self._sources.items():
            feed = self._telemetry.feeds[kind, name]
            for callback in self._callbacks or [_log_event] * (kind != "host"):
                deliver = functools.partial(_deliver, callback, kind, name)
                nursery.start_soon(_follow, feed, feed.observe(), interval, deliver)


async def _follow(
    feed: StatusFeed[Any],
    observer: Observer[Any],
    interval: float | None,
    deliver: Callable[[Observed[Any]], Any],
) -> None:
    seen: Observed[Any] | None = await anext(observer)
    while seen is not None:
        await deliver(seen)
        with trio.move_on_after(interval or float("inf")) as waited:
            seen = await anext(observer, None)
        if waited.cancelled_caught and seen is not None:
            seen = attrs.evolve(seen, status=feed.snapshot())


async def _deliver(
    callback: Callable[[MonitoringEvent], object], kind: str, name: str, seen: Observed[Any]
) -> None:
    try:
        result = callback(MonitoringEvent(kind, name, seen.status, seen.merged, seen.discarded))
        if inspect.isawaitable(result):
            await result
    except Exception:
        log.exception("a monitoring callback failed")


def _log_event(event: MonitoringEvent) -> None:
    log.info("%s %r: %r", event.kind, event.name, event.status)
