"""Prometheus text for one host. Needs the ``prometheus`` extra."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from zlink_trio.hosting.metrics import Family, Kind, Labels

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SUFFIXES = {"s": "_seconds", "By": "_bytes"}


def scraper(families: Mapping[str, Family]) -> Callable[[], tuple[str, bytes]]:
    registry = CollectorRegistry()
    registry.register(_Families(families))
    ProcessCollector(registry=registry)
    return lambda: (_CONTENT_TYPE, generate_latest(registry))


class _Families(Collector):
    def __init__(self, families: Mapping[str, Family]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        for family in list(self._families.values()):
            suffix = _SUFFIXES.get(family.unit, "")
            name = (
                family.name.replace(".", "_").removesuffix("_total").removesuffix(suffix) + suffix
            )
            kind = Kind.GAUGE if family.kind is Kind.UP_DOWN else family.kind
            metric = Metric(name, family.name, kind.value)
            for labels, value in family.read().items():
                if kind is Kind.HISTOGRAM:
                    _add_histogram(metric, family, labels)
                else:
                    metric.add_sample(
                        name + "_total" * (kind is Kind.COUNTER), _plain(labels), value
                    )
            yield metric


def _add_histogram(metric: Metric, family: Family, labels: Labels) -> None:
    histogram, plain = family.series[labels], _plain(labels)
    bounds = (*histogram.bounds, float("inf"))
    for bound, count in zip(bounds, itertools.accumulate(histogram.counts), strict=True):
        text = floatToGoString(bound)  # type: ignore[no-untyped-call]
        metric.add_sample(f"{metric.name}_bucket", plain | {"le": text}, count)
    metric.add_sample(f"{metric.name}_count", plain, sum(histogram.counts))
    metric.add_sample(f"{metric.name}_sum", plain, histogram.total)


def _plain(labels: Labels) -> dict[str, str]:
    return {label.replace(".", "_"): value for label, value in labels}
