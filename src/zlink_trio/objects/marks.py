"""The decorators of Spot methods."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any, overload

import attrs

from zlink_trio.hosting.marks import Method, marking


class Overrun(enum.StrEnum):
    """What a periodic timer does about the ticks that fell due while the Spot was busy."""

    SKIP_LATE_TICKS = "skip_late_ticks"
    CATCH_UP_BOUNDED = "catch_up_bounded"
    DELAY_NEXT_TICK = "delay_next_tick"


@attrs.frozen
class Tick:
    """One run of a timer. ``index`` counts runs and ``slot`` counts periods, both from 1."""

    name: str
    index: int
    slot: int
    skipped: int
    lateness: float


def _positive(_: object, field: attrs.Attribute[Any], value: float | None) -> None:
    if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ValueError(f"a timer's {field.name} must be above 0, as a number, not {value!r}")


@attrs.frozen
class TimerMark:
    period: float | None = attrs.field(validator=_positive)  # None for a one-shot.
    overrun: Overrun = attrs.field(default=Overrun.SKIP_LATE_TICKS, converter=Overrun)
    max_catch_up: int = attrs.field(default=1, validator=_positive)
    stop_on_error: bool = False


@attrs.frozen
class ActorHandlerMark:
    name: str | None
    client: bool


@attrs.frozen
class SubscriptionMark:
    channel: str
    topic: str


@overload
def actor_handler(method: Method, /) -> Method: ...
@overload
def actor_handler(
    *, client: bool = False, name: str | None = None
) -> Callable[[Method], Method]: ...
def actor_handler(method: Any = None, /, *, client: bool = False, name: str | None = None) -> Any:
    """Mark a handler of messages to the Spot's members. Clients reach it only with ``client``."""
    decorate = marking(ActorHandlerMark(name, client))
    return decorate if method is None else decorate(method)


def timer(
    period: float,
    *,
    overrun: Overrun = Overrun.SKIP_LATE_TICKS,
    max_catch_up: int = 1,
    stop_on_error: bool = False,
) -> Callable[[Method], Method]:
    """Run the method every ``period`` seconds, as a turn. It may take a ``Tick``."""
    if callable(period):
        raise TypeError("zl.timer needs a period: @zl.timer(0.05)")
    return marking(TimerMark(period, overrun, max_catch_up, stop_on_error))


def subscription(channel: str, topic: str) -> Callable[[Method], Method]:
    """Give the method what ``SpotPublisher`` publishes on exactly this channel and topic."""
    return marking(SubscriptionMark(channel, topic))
