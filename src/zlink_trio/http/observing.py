"""HTTP's metrics, spans and access log."""

from __future__ import annotations

import logging

from zlink_trio.codecs.base import shortened
from zlink_trio.hosting.flows import Span, carrier_of, pairs
from zlink_trio.hosting.metrics import Counter, Histogram
from zlink_trio.hosting.telemetry import Telemetry
from zlink_trio.http.request import HttpRequest
from zlink_trio.http.routes import Route
from zlink_trio.net.alarms import Alarms

access_log = logging.getLogger("zlink.http.access")


class Observer:
    def __init__(self, telemetry: Telemetry, alarms: Alarms, *, log_access: bool) -> None:
        self.telemetry = telemetry
        self._now = alarms.now
        self.log_access = log_access
        self.opened = telemetry.counter("http.connections.opened", "{connection}")
        self.refused = telemetry.counter("http.connections.refused", "{connection}")
        self.active = telemetry.up_down("http.requests.active", "{request}")
        self.received = telemetry.counter("http.request.body", "By")
        self.sent = telemetry.counter("http.response.body", "By")
        self._durations: dict[Route, Histogram] = {}

    def begin(self, request: HttpRequest, route: Route) -> Span:
        """Call only while ``telemetry.tracing``."""
        headers = request.headers
        # A carrier's parts are separated by spaces, and the client may set only this one.
        parent = headers.get("traceparent", "").partition(" ")[0]
        carrier = carrier_of(traceparent=parent, tracestate=headers.get("tracestate"))
        labels = _labels(route)
        span = self.telemetry.receive("http", f"{labels['method']} {labels['route']}", carrier)
        span.set("http.request.method", labels["method"])
        span.set("http.route", labels["route"])
        return span

    def count(
        self, request: HttpRequest, route: Route, status: int, size: int, began: float
    ) -> None:
        """A request has been answered, with a body of ``size`` bytes."""
        counter = route.counters.get(status) or self._counter(route, status)
        counter.value += 1
        self.received.value += len(request.body)
        self.sent.value += size
        if self.log_access or self.telemetry.metering:
            self._report(request, route, status, size, self._now() - began)

    def _report(
        self, request: HttpRequest, route: Route, status: int, size: int, seconds: float
    ) -> None:
        if self.telemetry.metering:
            if route not in self._durations:
                histogram = self.telemetry.histogram("http.request.duration", **_labels(route))
                self._durations[route] = histogram
            self._durations[route].record(seconds)
        if self.log_access and access_log.isEnabledFor(logging.INFO):
            # The query and the headers stay out: they carry tokens.
            fields = {
                "method": shortened(request.method, 20),
                "route": route.template,
                "path": shortened(request._path, 200) if route.template is None else None,
                "status": status,
                "bytes": size,
                "duration": f"{seconds:.6f}",
                "peer": request.client_address,
                "corr": request.correlation_id,
            }
            access_log.info("%s", pairs(fields), extra={"zlink_fields": fields})

    def _counter(self, route: Route, status: int) -> Counter:
        labels = _labels(route) | {"status": str(status)}
        route.counters[status] = self.telemetry.counter("http.requests", "{request}", **labels)
        return route.counters[status]


def _labels(route: Route) -> dict[str, str]:
    """Nothing that a client chose, so that clients cannot multiply the series."""
    return {"method": route.method or "other", "route": route.template or "unmatched"}
