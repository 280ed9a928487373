"""One host's metrics, kept as plain numbers until an exporter reads them."""

from __future__ import annotations

import enum
import logging
import re
from bisect import bisect_left
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import attrs

from zlink_trio.contracts import ConfigurationError

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

log = logging.getLogger("zlink.metrics")

Labels: TypeAlias = tuple[tuple[str, str], ...]

MAX_SERIES = 2000
_OVERFLOW: Labels = (("otel.metric.overflow", "true"),)
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.]{0,254}")
_SECONDS = (
    1e-4,
    2.5e-4,
    5e-4,
    1e-3,
    2.5e-3,
    5e-3,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
)
_SIZES = tuple(4.0**power for power in range(13))


class Kind(enum.StrEnum):
    COUNTER = "counter"
    UP_DOWN = "up_down"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class Counter:
    """A number to add to, from the host's own thread: ``counter.value += 1``."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: float = 0


class Histogram:
    """``counts[i]`` values were at most ``bounds[i]`` and above the bound before it."""

    __slots__ = ("bounds", "counts", "forward", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0
        self.forward: Callable[[float], None] | None = None

    def record(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value
        if self.forward is not None:
            self.forward(value)


@attrs.define
class Family:
    """All series of one name."""

    name: str
    kind: Kind
    unit: str
    series: dict[Labels, Any] = attrs.Factory(dict)

    @property
    def bounds(self) -> tuple[float, ...]:
        return _SECONDS if self.unit == "s" else _SIZES

    def read(self) -> dict[Labels, float]:
        """The value of each series; for a histogram, how many it has recorded."""
        values = {}
        for labels, series in self.series.copy().items():
            if self.kind is Kind.HISTOGRAM:
                values[labels] = sum(series.counts)
            elif self.kind is not Kind.GAUGE:
                values[labels] = series.value
            else:
                try:
                    values[labels] = float(series())
                except Exception:
                    log.exception("gauge %s could not be read", self.name)
        return values


class Metrics:
    """``app.metrics()``: the framework's instruments and the application's own. Injectable.

    Asking again for a name and labels gives the same instrument. Past ``MAX_SERIES`` label sets of
    one name, new ones share a single overflow series.
    """

    def __init__(self, on_enable: Callable[[], None]) -> None:
        self._on_enable = on_enable
        self._families: dict[str, Family] = {}
        self._provider: MeterProvider | None = None
        self._on_series: Callable[[Family, Labels], None] | None = None

    def enable(self) -> Self:
        """Measure durations too, which otherwise happens only once there is an exporter."""
        self._on_enable()
        return self

    def use_meter_provider(self, provider: MeterProvider) -> Self:
        """Export through this OpenTelemetry provider, not the global one. Call before the start."""
        self._provider = provider
        return self

    def counter(self, name: str, unit: str = "", /, **labels: str) -> Counter:
        """A total that only rises."""
        counter: Counter = self._series(name, Kind.COUNTER, unit, labels, lambda _: Counter())
        return counter

    def up_down(self, name: str, unit: str = "", /, **labels: str) -> Counter:
        """A count that rises and falls."""
        counter: Counter = self._series(name, Kind.UP_DOWN, unit, labels, lambda _: Counter())
        return counter

    def gauge(self, name: str, unit: str, read: Callable[[], float], /, **labels: str) -> None:
        """Report ``read()``. An OpenTelemetry SDK calls it from a thread, so keep it simple."""
        self._series(name, Kind.GAUGE, unit, labels, lambda _: read)

    def histogram(self, name: str, unit: str = "s", /, **labels: str) -> Histogram:
        histogram: Histogram = self._series(
            name, Kind.HISTOGRAM, unit, labels, lambda family: Histogram(family.bounds)
        )
        return histogram

    def value(self, name: str, /, **labels: str) -> float:
        """The sum of the series of ``name`` that have these labels. A histogram gives its count."""
        values = self._families[name].read() if name in self._families else {}
        return sum(value for key, value in values.items() if labels.items() <= set(key))

    def prometheus(self) -> Callable[[], tuple[str, bytes]]:
        """A function that gives the content type and body of a Prometheus scrape."""
        try:
            from zlink_trio.hosting.prometheus import scraper
        except ImportError as error:
            raise ConfigurationError(
                "Prometheus text needs an extra: pip install 'zlink-trio[prometheus]'"
            ) from error
        self.enable()
        return scraper(self._families)

    def _series(
        self,
        name: str,
        kind: Kind,
        unit: str,
        labels: dict[str, str],
        make: Callable[[Family], Any],
    ) -> Any:
        family = self._families.get(name)
        if family is None:
            if not _NAME.fullmatch(name):
                raise ValueError(f"metric name {name!r} must be letters, digits, '_' and '.'")
            family = self._families[name] = Family(name, kind, unit)
        if family.kind is not kind:
            raise ValueError(f"metric {name!r} is a {family.kind}, not a {kind}")
        key = tuple(sorted((label, str(value)) for label, value in labels.items()))
        if key not in family.series and len(family.series) >= MAX_SERIES:
            key = _OVERFLOW
        if key not in family.series or kind is Kind.GAUGE:
            family.series[key] = make(family)
            if self._on_series is not None:
                self._on_series(family, key)
        return family.series[key]
