"""Hands metrics to an OpenTelemetry meter provider.

An instrument can be made only once for a provider and never removed, so all hosts of a process that
export through one provider share a bridge, which adds their series up.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from opentelemetry import metrics as otel

from zlink_trio.hosting.metrics import Family, Kind, Labels, Metrics

_bridges: weakref.WeakKeyDictionary[otel.MeterProvider, _Bridge] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def exporting(metrics: Metrics) -> Iterator[None]:
    """Export for the length of the block, if the application has set a provider up."""
    provider = metrics._provider or otel.get_meter_provider()
    if type(provider).__module__.startswith("opentelemetry.metrics"):  # The API's stand-ins.
        yield
        return
    if provider not in _bridges:
        _bridges[provider] = _Bridge(provider.get_meter("zlink.framework"))
    bridge = _bridges[provider]
    metrics.enable()
    bridge.attach(metrics)
    try:
        yield
    finally:
        bridge.detach(metrics)


class _Bridge:
    def __init__(self, meter: otel.Meter) -> None:
        self._meter = meter
        self._hosts: list[Metrics] = []
        self._instruments: dict[str, Any] = {}
        # What stopped hosts counted: a total must not fall, and the last export comes after a stop.
        self._retired: dict[str, collections.Counter[Labels]] = {}

    def attach(self, metrics: Metrics) -> None:
        self._hosts.append(metrics)
        metrics._on_series = self._connect
        for family in metrics._families.values():
            for labels in family.series:
                self._connect(family, labels)

    def detach(self, metrics: Metrics) -> None:
        self._hosts.remove(metrics)
        metrics._on_series = None
        for family in metrics._families.values():
            if family.kind is Kind.COUNTER:
                self._retired.setdefault(family.name, collections.Counter()).update(family.read())

    def _connect(self, family: Family, labels: Labels) -> None:
        if family.name not in self._instruments:
            self._instruments[family.name] = self._instrument(family)
        if family.kind is Kind.HISTOGRAM:
            record = self._instruments[family.name].record
            family.series[labels].forward = functools.partial(record, attributes=dict(labels))

    def _instrument(self, family: Family) -> object:
        if family.kind is Kind.HISTOGRAM:
            return self._meter.create_histogram(
                family.name, family.unit, explicit_bucket_boundaries_advisory=family.bounds
            )
        create: Any = {
            Kind.COUNTER: self._meter.create_observable_counter,
            Kind.UP_DOWN: self._meter.create_observable_up_down_counter,
            Kind.GAUGE: self._meter.create_observable_gauge,
        }[family.kind]
        return create(family.name, [functools.partial(self._observe, family.name)], family.unit)

    def _observe(self, name: str, options: otel.CallbackOptions) -> list[otel.Observation]:
        totals = collections.Counter(self._retired.get(name))
        for metrics in self._hosts.copy():
            if name in metrics._families:
                totals.update(metrics._families[name].read())
        return [otel.Observation(value, dict(labels)) for labels, value in totals.items()]
