"""``host.telemetry``: how a package reports on itself, at next to no cost while nobody listens.

Counts are plain integers, read only when an exporter asks. Make instruments once (a repeated call
finds the same one), name them without the ``zlink.`` prefix, and never use an id as a label::

    opened = telemetry.counter("stream.connections.opened", "{connection}", transport="tcp")
    opened.value += 1
    telemetry.gauge("actor.count", "{actor}", lambda: len(actors), mesh_name=name)

Whatever needs a clock or builds an object hides behind one of two plain attributes::

    if telemetry.metering:
        durations.record(now() - began)          # durations = telemetry.histogram(...)

    # Running a handler, in the task that runs it. With no carrier, a new flow begins.
    span = telemetry.receive("channel", packet, carrier) if telemetry.tracing else None
    ...
    if span:
        span.end(error)                          # None on success; spans also work in ``with``

    # A request: send ``span.carrier`` beside it, and end the span when the answer comes.
    span = telemetry.call("channel", packet, channel=name) if telemetry.tracing else None
    # A one-way message or a push.
    carrier = telemetry.send("channel", packet) if telemetry.tracing else None

A carrier is ASCII text of at most 640 characters. A ``traceparent`` header is
one, and a malformed one counts as none. ``flows.carrier_of`` and ``flows.flow_of`` convert to and
from the headers of HTTP and the flow field of a stream packet. ``flows.correlation_id.set(text)``
puts a correlation id on this task's log records, tracing or not. Start a long-lived task with an
empty ``contextvars.Context``, or it keeps the ids of the request that happened to start it.

The cold paths need no guard::

    telemetry.dispatch_error("channel", "no_handler", "reply_error", packet=packet)
    telemetry.event("mesh_node.peer_changed", mesh=name, peer=node_id, state="ready")
    feed = telemetry.feed("mesh", name, take_snapshot)      # see ``observers.StatusFeed``
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from zlink_trio.hosting.flows import Flows, pairs
from zlink_trio.hosting.metrics import Counter, Histogram, Metrics
from zlink_trio.hosting.observers import StatusFeed

Status = TypeVar("Status")


class Telemetry(Flows):
    def __init__(self) -> None:
        super().__init__()
        self.metering = False
        self.metrics = Metrics(self._begin_metering)
        self.feeds: dict[tuple[str, str], StatusFeed[Any]] = {}

    def counter(self, name: str, unit: str, /, **labels: str) -> Counter:
        return self.metrics.counter(f"zlink.{name}", unit, **labels)

    def up_down(self, name: str, unit: str, /, **labels: str) -> Counter:
        return self.metrics.up_down(f"zlink.{name}", unit, **labels)

    def gauge(self, name: str, unit: str, read: Callable[[], float], /, **labels: str) -> None:
        self.metrics.gauge(f"zlink.{name}", unit, read, **labels)

    def histogram(self, name: str, unit: str = "s", /, **labels: str) -> Histogram:
        return self.metrics.histogram(f"zlink.{name}", unit, **labels)

    def prometheus(self) -> Callable[[], tuple[str, bytes]]:
        """Switch metering on, and give a function for the content type and text of a scrape.

        Raises ``ConfigurationError`` without the ``prometheus`` extra.
        """
        return self.metrics.prometheus()

    def event(self, name: str, level: int = logging.INFO, /, **fields: object) -> None:
        """Log a change of state under ``zlink.runtime.<name>``."""
        log = logging.getLogger(f"zlink.runtime.{name}")
        if log.isEnabledFor(level):
            log.log(level, "%s", pairs(fields), extra={"zlink_fields": fields})

    def feed(
        self, kind: str, name: str, snapshot: Callable[[int, datetime], Status]
    ) -> StatusFeed[Status]:
        """A source of status, which ``app.monitoring()`` can name. It closes with the host.

        ``kind`` is "mesh" (named after it), "socket" (``<channel>.<server|client|publisher|
        subscriber>``) or "location" (named "store"). Make it during ``_install``.
        """
        overflow = self.counter("observability.events.overflow", "{event}", source=kind)
        feed = self.feeds[kind, name] = StatusFeed(snapshot, overflow)
        return feed

    def _begin_metering(self) -> None:
        self.metering = True
